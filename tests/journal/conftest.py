import pytest

from tests.hub.conftest import open_hub  # noqa: F401


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def open_journal(open_hub, folder):  # noqa: F811
    """As `open_hub`, with a journal in `folder`."""

    def open_journal(*args, journal=folder, **options):
        return open_hub(*args, journal=journal, **options)

    return open_journal
