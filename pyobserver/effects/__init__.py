"""Record model and tool calls once, and replay them offline. docs/replay.md is the manual."""

from pyobserver.effects.cassette import Cassette
from pyobserver.effects.decorator import recorded
from pyobserver.effects.dispatch import Dispatch
from pyobserver.effects.dispatcher import Dispatcher
from pyobserver.effects.errors import RecordingError, ReplayCutShort, ReplayMismatch
from pyobserver.effects.http import async_http_client, http_client
from pyobserver.effects.observe import Observe, WorldObserver
from pyobserver.effects.record import Record
from pyobserver.effects.recording import Recording
from pyobserver.effects.replayer import Replayer
from pyobserver.effects.streaming import AsyncEffectStream, EffectStream
from pyobserver.effects.values import (
    CutShort,
    Decide,
    Effect,
    Failure,
    Layer,
    Origin,
    Patch,
    Subject,
)

__all__ = [
    "AsyncEffectStream",
    "Cassette",
    "CutShort",
    "Decide",
    "Dispatch",
    "Dispatcher",
    "Effect",
    "EffectStream",
    "Failure",
    "Layer",
    "Observe",
    "Origin",
    "Patch",
    "Record",
    "Recording",
    "RecordingError",
    "ReplayCutShort",
    "ReplayMismatch",
    "Replayer",
    "Subject",
    "WorldObserver",
    "async_http_client",
    "http_client",
    "recorded",
]
