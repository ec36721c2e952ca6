"""What can go wrong with a hub, a journal or a reader. Emitting never raises these."""


class HubError(OSError):
    """A hub cannot be made, trusted or read."""


class HubNotFound(HubError):
    """No producer opened a hub of that name in time."""


class HubClosed(HubError):
    """No more events will come: the subscription is closed, or its hub has ended and is drained."""
