"""Helpers that tests of every area share."""

import atexit
import functools
import importlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest

RELEASE = "da1a628"
ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"


def unavailable(reason):
    """Skip the test, or fail it in CI, where nothing may be missing."""
    if os.environ.get("PYOBSERVER_REQUIRE_ALL"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def shared(*parts):
    """A path under ../shared, which is test input kept outside the repository."""
    path = SHARED.joinpath(*parts)
    if not path.exists():
        unavailable(f"needs the test data in ../shared/{'/'.join(parts)}")
    return path


def require(module):
    """Import an optional package that the test needs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        unavailable(f"needs the package {error.name}")


def doc_examples(page, language="python"):
    """The fenced blocks of one language in a Markdown page of the repository."""
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```$", text, flags=re.DOTALL | re.MULTILINE)


def python_command(code, *args):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]


def run_python(code, *args, timeout=60, **options):
    """Run `code` in a new interpreter, which must exit with 0."""
    done = subprocess.run(
        python_command(code, *args), capture_output=True, text=True, timeout=timeout, **options
    )
    assert done.returncode == 0, done.stderr
    return done


def cli_command(*args):
    return [sys.executable, "-m", "pyobserver", *map(str, args)]


def wait_until(condition, timeout=60.0):
    """Poll `condition` and return its first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.005)
    return value


def released():
    """The options for a subprocess that is to import the last release, which is built once."""
    folder = str(_build_release())
    return {"cwd": folder, "env": os.environ | {"PYTHONPATH": folder}}


@functools.cache
def release_folder():
    """The files of the last release, taken from git once."""
    scratch = tempfile.TemporaryDirectory(prefix="pyobserver-release-")
    atexit.register(scratch.cleanup)
    archive = Path(scratch.name, "release.tar")
    command = ["git", "archive", "-o", archive, RELEASE]
    if not shutil.which("git") or subprocess.run(command, cwd=ROOT, capture_output=True).returncode:
        unavailable(f"needs git, and the commit {RELEASE} in the repository's history")
    shutil.unpack_archive(archive, scratch.name)
    return archive.parent


@functools.cache
def _build_release():
    folder = release_folder()
    environment = os.environ | {"PYTHONPATH": str(folder), "CFLAGS": "-O0 -g0"}
    build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    subprocess.run(build, cwd=folder, env=environment, check=True)
    is_old = "import pyobserver; assert not hasattr(pyobserver, 'Journal'), 'not the release'"
    run_python(is_old, cwd=folder, env=environment)
    return folder
