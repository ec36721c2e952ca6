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
