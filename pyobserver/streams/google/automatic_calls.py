"""google-genai may run a reply's calls itself, and ask the model again in the same stream."""

from __future__ import annotations

from types import FrameType

from pyobserver.streams.fold import Fold
from pyobserver.streams.google.generate_content import GeminiFold


def frame_of_sdk(stream: object) -> FrameType | None:
    """The frame of a generator of google-genai. It keeps its variables when the generator ends."""
    frame: FrameType | None = getattr(stream, "gi_frame", None) or getattr(stream, "ag_frame", None)
    is_of_sdk = frame and str(frame.f_globals.get("__name__")).startswith("google.genai.")
    return frame if is_of_sdk else None


def note_unanswered_request(frame: FrameType, fold: Fold) -> None:
    """If the SDK has asked again and got nothing, the finish reason is that of an earlier call.

    No item shows such a request. But the SDK empties its `model_output` before each one.
    """
    has_calls = isinstance(fold, GeminiFold) and fold.stopped_at_calls
    if has_calls and frame.f_locals.get("model_output") == []:
        fold.stop_reason = ""
