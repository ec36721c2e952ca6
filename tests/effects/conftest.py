import pytest

from pyobserver import ObserverHost
from pyobserver.effects import Recording
from pyobserver.testing import EventLog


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
def log():
    return EventLog()


@pytest.fixture
def host(log):
    host = ObserverHost(raise_errors=True)
    host.register(log)
    return host
