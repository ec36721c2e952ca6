import os
import subprocess
import sys
import textwrap

import pytest

from pyobserver.effects import Recording


@pytest.fixture
def recording():
    return Recording()


@pytest.fixture
def reloaded(tmp_path):
    """A recording as it comes back from its file."""

    def through_file(recording):
        recording.save(tmp_path / "run.jsonl")
        return Recording.load(tmp_path / "run.jsonl")

    return through_file


@pytest.fixture
def run_pytest(tmp_path):
    def run(code, *flags, inside=(), **environment):
        (tmp_path / "test_app.py").write_text(textwrap.dedent(code))
        # Other plugins would only slow it down.
        environment = os.environ | environment | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        command = [sys.executable, "-m", "pytest", "-q", "-p", "pyobserver._pytest_plugin", *flags]
        done = subprocess.run(
            [*inside, *command], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        return done.stdout + done.stderr

    return run
