from concurrent.futures import ThreadPoolExecutor

import pytest

from pyobserver import EventHub
from pyobserver.control import Control
from tests.control.helpers import AGENT


@pytest.fixture
def control():
    return Control("chat", timeout=30)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as pool:
        yield pool


@pytest.fixture
def hub(host, pool):
    """It closes before the pool does, which ends every question."""
    with EventHub(name="chat", arena_bytes=1 << 18, control=True) as hub:
        host.register(hub)
        yield hub


@pytest.fixture
def start_agent(start_process, tmp_path):
    return lambda script: start_process(AGENT + script, cwd=tmp_path)
