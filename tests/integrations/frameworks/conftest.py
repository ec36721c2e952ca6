import logging
import os

import pytest

from pyobserver import ObserverHost
from pyobserver.testing import EventLog
from tests.integrations.frameworks.scripted import ScriptedModel

# Before any framework is imported: none of them may call home.
os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
    PYDANTIC_AI_NO_BANNER="1",
    DO_NOT_TRACK="1",
)


@pytest.fixture
def log():
    return EventLog()


@pytest.fixture
def host(log, caplog):
    """A host with `log`. Adapters log their faults in place of raising, so that fails the test."""
    host = ObserverHost()
    host.register(log)
    yield host
    watched = ("pyobserver", "langchain_core.callbacks")
    records = [record for record in caplog.get_records("call") if record.levelno >= logging.WARNING]
    faults = [r for r in records if r.name.startswith(watched) or "in callback" in r.getMessage()]
    assert not [fault.getMessage() for fault in faults]


@pytest.fixture
def model(monkeypatch):
    with ScriptedModel() as server:
        for provider in ("OPENAI", "ANTHROPIC"):
            monkeypatch.setenv(f"{provider}_BASE_URL", server.url)
            monkeypatch.setenv(f"{provider}_API_KEY", "test")
        yield server
