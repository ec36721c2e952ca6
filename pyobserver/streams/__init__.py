"""Turn a model's reply, as bytes or as an SDK's objects, into the events of a turn."""

from pyobserver.events.stop_reasons import is_failure
from pyobserver.streams.billing import provider_id, reported_cost
from pyobserver.streams.guard import CancelGuard
from pyobserver.streams.jobs import BackgroundJob
from pyobserver.streams.reading import aread_sse, read_reply, read_sse
from pyobserver.streams.reply import StreamError
from pyobserver.streams.tapping import tap

__all__ = [
    "BackgroundJob",
    "CancelGuard",
    "StreamError",
    "aread_sse",
    "is_failure",
    "provider_id",
    "read_reply",
    "read_sse",
    "reported_cost",
    "tap",
]
