import pytest

from pyobserver import EventHub, ObserverHost


@pytest.fixture
def open_hub():
    """Opens a hub on a host of its own, and returns it with a turn that has emitted nothing."""
    hubs = []

    def open_hub(*args, name="chat", **options):
        host = ObserverHost(raise_errors=True)
        turn = host.run().turn()
        hubs.append(EventHub(*args, name=name, **options))
        host.register(hubs[-1])
        return hubs[-1], turn

    yield open_hub
    for hub in hubs:
        hub.close()
