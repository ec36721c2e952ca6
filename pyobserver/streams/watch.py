"""The life of one tapped stream: however it stops, its reply ends once, and before its turn."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import AsyncGeneratorType, FrameType, GeneratorType
from typing import Any

from pyobserver import _later
from pyobserver.events.values import describe_error
from pyobserver.host.handles import CANCELLED
from pyobserver.host.steps import Step, call_all
from pyobserver.streams.billing import model_of_source, provider_of_source
from pyobserver.streams.closing import aclose_quietly, close_quietly
from pyobserver.streams.failures import event_behind
from pyobserver.streams.fold import NO_SKIM
from pyobserver.streams.google.automatic_calls import frame_of_sdk, note_unanswered_request
from pyobserver.streams.guard import CancelGuard
from pyobserver.streams.reply import Reply, set_default_outcome
from pyobserver.streams.request import report_request
from pyobserver.streams.sdk_ends import aread_briefly, items_left_by, read_briefly
from pyobserver.streams.sdk_tail import SdkTail

_GENERATORS = (GeneratorType, AsyncGeneratorType)


class TapGuard(CancelGuard):
    """Its reader is the tap's frame that has it as `guard`, so a sync read registers nothing."""

    def _is_reader(self, frame: FrameType) -> bool:
        is_of_tap = frame.f_globals.get("__name__") == "pyobserver.streams.tapping"
        return is_of_tap and frame.f_locals.get("guard") is self


def _skip(item: object) -> None:
    pass


def _place_of_drop(finaliser: FrameType) -> tuple[int, int]:
    """The frame and instruction that set off a finaliser."""
    frame = finaliser.f_back
    return id(frame), frame.f_lasti if frame else 0


class Watch:
    is_over = False
    is_open = True
    is_async = False
    loop_was_left = False
    source: Any = None
    _outlives_turn = False
    _left_at: tuple[int, int] | None = None
    _tail: SdkTail | None = None
    _sdk_frame: FrameType | None = None
    _refusal: str | None = None  # It is what a helper raised at a reply that came well.

    def __init__(self, reply: Reply, requests: bool) -> None:
        self._reply, turn = reply, reply.turn
        self.guard = TapGuard(turn.run.cancel_token)
        self._owes_request = requests
        self._siblings = turn._children
        # Each item is given to this. While the fold has a skim, only the rest reaches `_see`.
        self.push: Callable[[object], None] = self._see
        # This comes last, since the turn may end the watch as soon as it is listed.
        self._siblings[self] = None

    def attach(self, source: Any) -> None:
        self.source = source
        self.is_async = not hasattr(source, "__iter__")
        self.guard.hold(source=source, is_async=self.is_async)
        self._reply.provider = self._reply.provider or provider_of_source(source)
        self._reply.asked_model = self._reply.asked_model or model_of_source(source)
        self._report_request(source)
        if type(source) in _GENERATORS:
            self._sdk_frame = frame_of_sdk(source)

    def listen_to_bytes(self, stream: object) -> None:
        """Call this before reading an `openai` stream, which hides its `[DONE]` and some errors."""
        self._tail = SdkTail.of(stream) or self._tail

    def read_closing_events(self, helper: object, items: object = None) -> None:
        """If a `.stream()` helper has raised on its own, read the end that it did not get to.

        `items` is where to read it, if not from the helper's raw stream.
        """
        if not (self.is_over or self.is_async) and (left := items_left_by(helper)):
            self._note_refusal()
            read_briefly(helper, items or left, self._see_closing_event, self.guard.token)

    async def aread_closing_events(self, helper: object, items: object = None) -> None:
        if not self.is_over and (left := items_left_by(helper)):
            self._note_refusal()
            await aread_briefly(items or left, self._see_closing_event, self.guard.token)

    def _note_refusal(self) -> None:
        """The caller gets an exception in place of the reply, and so runs none of its calls."""
        error = sys.exc_info()[1]
        self._refusal = describe_error(error) if error else "the SDK's helper refused the reply"
        self._reply.announces_calls = False

    def _see_closing_event(self, item: object) -> bool:
        """Returns whether to read on. More output means that the end is not near, so we stop."""
        pieces = self._reply.fold.count_pieces()
        self._see(item)
        return not self.is_over and self._reply.fold.count_pieces() <= pieces

    def read_async(self) -> None:
        """A stream that can be read both ways shows only at its first read that it is async."""
        if not self.is_async and self.is_open:
            self.guard.hold(source=self.source, is_async=True)
        self.is_async, self.loop_was_left = True, False

    def fail_to_open(self, error: BaseException) -> None:
        try:
            self._report_request(error)
        finally:
            self.stop(error)
            if self.guard.token.cancelled:
                self.close_soon()

    def _report_request(self, source: object) -> None:
        if self._owes_request:
            self._owes_request = False
            report_request(source, self._reply.turn)

    def _see(self, item: object) -> None:
        if self.is_over and not self._outlives_turn:
            return
        if self._reply.take(item):
            self.stop(None)
        elif not self.is_over or self._outlives_turn:  # An observer may have closed the stream.
            skim = self._reply.fold.skim
            self.push = self._see if skim is NO_SKIM else partial(skim.or_else, self._see)

    def run_dry(self) -> None:
        self.stop(None)
        self._let_go()

    def stop(self, error: BaseException | None) -> None:
        """The source has ended, or has raised."""
        reply = self._reply
        if self.is_over and not self._outlives_turn:
            # The reply's events went out at its last event, so only its turn can still fail.
            if error and event_behind(error) is not None and reply.turn.outcome == (None, None):
                set_default_outcome(reply.turn, describe_error(error), None)
            return
        if self._tail is not None and not reply.fold.saw_last_event:
            self._tail.show_to(reply, error)
        if self._sdk_frame is not None:
            note_unanswered_request(self._sdk_frame, reply.fold)
        self._end(reply.end if error is None else partial(reply.interrupt, error))

    def cancel(self) -> None:
        """The caller wants no more."""
        self._end(self._reply.cancel)

    def cancel_to_close(self) -> None:
        """The caller is about to close the source itself."""
        try:
            self.read_closing_events(self.source)
        finally:
            self._let_go()
            self.cancel()

    async def acancel_to_close(self) -> None:
        try:
            await self.aread_closing_events(self.source)
        finally:
            self._let_go()
            self.cancel()

    def _let_go(self) -> None:
        """The source needs no closing, so the finalisers have no work."""
        self.is_open, self._sdk_frame = False, None
        # Python drops an exception that arrives in a finaliser, but none arrives in a builtin.
        self.abandon = self.leave_loop = int  # type: ignore[method-assign,assignment]
        self.guard.release()

    def leave_loop(self, finaliser: FrameType | None = None) -> None:
        """Note where a loop over the tap was left. Its iterator calls this as it is dropped."""
        self.loop_was_left, self._left_at = True, _place_of_drop(finaliser or sys._getframe())

    def abandon(self) -> None:
        """The finaliser of a tap that was read from, as after `for chunk in tap(...): break`."""
        if sys.is_finalizing():
            return
        if not _later.is_in_finaliser() and self._left_at == _place_of_drop(sys._getframe()):
            # The tap is dropped by the loop that has just read it, so emitting now is safe.
            self.cancel()
        else:
            _later.holding_events(self.cancel)
        self.close_soon()

    def _end(self, end_reply: Step) -> None:
        leave = self._tell_late_usage if self._outlives_turn else self._leave_turn
        try:
            end_reply()
            leave()
        except BaseException:
            call_all(end_reply, leave)
            raise

    def _leave_turn(self) -> None:
        if self.is_over:
            return
        ending, turn = self._reply.ending, self._reply.turn
        if self._refusal is not None:
            set_default_outcome(turn, self._refusal, None)
        elif ending and ending.was_cancelled:
            set_default_outcome(turn, None, CANCELLED)
        elif ending and ending.failure is not None:
            set_default_outcome(turn, ending.failure, None)
        self.push = _skip
        self._siblings.pop(self, None)
        self.is_over = True

    def _tell_late_usage(self) -> None:
        self._reply.tell_late_usage()
        self.push, self._outlives_turn = _skip, False

    def _end_with_parent(self, error: str | None, stop_reason: str | None) -> None:
        reply = self._reply
        is_cut = reply.ending is None
        self.cancel()
        if self.is_open and self.loop_was_left:
            self.close_soon()
        elif self.is_open and is_cut:
            # Its owner may still be reading. Closing it would change their run, and what they go
            # on to read is paid for.
            reply.fold.mute()
            self.push, self._outlives_turn = self._see, True

    def fail(self, error: BaseException) -> None:
        """A read has raised. If that is the work of a cancellation, this raises `Cancelled`."""
        cause = self.guard.cause_of(error)
        try:
            self.read_closing_events(self.source)
        finally:
            self.stop(cause)
        self.close_soon()
        if cause is not error:
            raise cause

    async def afail(self, error: BaseException) -> None:
        cause = self.guard.cause_of(error)
        try:
            await self.aread_closing_events(self.source)
        finally:
            self.stop(cause)
        self._let_go()
        await aclose_quietly(self.source)
        if cause is not error:
            raise cause

    def close_soon(self) -> None:
        """Close the source from where nothing can be awaited and no error is of use."""
        self._let_go()
        if _later.is_collecting() and not self.is_async:
            # Closing a response takes the lock of its pool of connections.
            _later.leave(partial(close_quietly, self.source, False))
        else:
            close_quietly(self.source, self.is_async)
