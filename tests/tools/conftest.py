import asyncio

import pytest

from pyobserver import GateDecisionContext, ObserverHost
from pyobserver.testing import EventLog
from pyobserver.tools import add_action_observer


class Log(EventLog):
    @property
    def decisions(self):
        return self.of(GateDecisionContext)

    @property
    def verdicts(self):
        return [decision.verdict for decision in self.decisions]


@pytest.fixture
def log():
    return Log()


@pytest.fixture
def host(log):
    host = ObserverHost()
    host.register(log)
    return host


@pytest.fixture(params=["run", "arun"])
def run(request):
    """Call a gate by each of its two entry points."""
    if request.param == "run":
        return lambda gate, *args, **options: gate.run(*args, **options)
    return lambda gate, *args, **options: asyncio.run(gate.arun(*args, **options))


@pytest.fixture
def observe(release):
    """`add_action_observer`, undone after the test."""
    handles = []

    def add(obs, **options):
        handles.append(add_action_observer(obs, **options))
        return handles[-1]

    yield add
    release.set()
    for handle in handles:
        handle.remove()
