"""Carries a hub to other machines on NATS JetStream: a `Forwarder` stores, `subscribe` reads."""

try:
    import nats as _nats  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "NATS needs the package nats-py: in pyobserver's clone, pip install '.[nats]'",
        name=error.name,
    ) from None

from pyobserver.integrations.nats.forwarder import Forwarder
from pyobserver.integrations.nats.subscription import NatsSubscription, asubscribe, subscribe

__all__ = ["Forwarder", "NatsSubscription", "asubscribe", "subscribe"]
