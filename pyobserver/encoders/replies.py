"""Which of a run's text the client has, and what a retry does to it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from pyobserver.encoders.writer import Part, Writer, as_text
from pyobserver.events.contexts import ResponseContext, TextDeltaContext
from pyobserver.events.stop_reasons import is_failure
from pyobserver.redaction.cleaning import REDACTED

REPLY_BROKE_OFF = "StreamError: the reply broke off"


class Incomplete(Exception):
    """The client can no longer be given a whole answer."""

    def __init__(self, code: str, error: str) -> None:
        self.code, self.error = code, error


def truncated(what: str) -> Incomplete:
    return Incomplete("truncated", f"Truncated: {what} was too large for the hub, and was cut")


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _rest_of(whole: str, sent: str) -> str | None:
    """The part of `whole` after `sent`, or None if `whole` does not start with it.

    White space is ignored in comparing, since loops trim and join texts.
    """
    if whole.startswith(sent):
        return whole[len(sent) :]
    start, letters = _squeezed(sent), _squeezed(whole)
    if letters in start:
        return ""
    if not letters.startswith(start):
        return None
    ends = [0, *(letter.end() for letter in re.finditer(r"\S", whole))]
    rest = whole[ends[len(start)] :]
    return rest.lstrip() if sent[-1].isspace() else rest


@dataclass(eq=False, slots=True)
class _Reply:
    """One model call's reply. `text` and `thinking` are its parts that are still open."""

    turn: int
    parts: list[Part] = field(default_factory=list)
    text: Part | None = None
    thinking: Part | None = None
    response: ResponseContext | None = None
    # How many of its parts came before the turn's latest tool call.
    before_call: int = 0

    def sent(self, is_thinking: bool, first: int = 0) -> str:
        return "".join(part.text for part in self.parts[first:] if part.is_thinking == is_thinking)

    def rest(self, is_thinking: bool, whole: str) -> str | None:
        """The part of `whole` that is not sent yet, or None if it does not follow what was sent.

        A loop may report only the turn's last model call, so the text sent since the latest tool
        call is tried too.
        """
        rest = _rest_of(whole, self.sent(is_thinking))
        if rest is None and self.before_call:
            return _rest_of(whole, self.sent(is_thinking, self.before_call))
        return rest


class Replies:
    """The run's replies. Turns may stream at the same time, each with at most one reply."""

    def __init__(self, writer: Writer, on_new: Callable[[int], None]) -> None:
        self._writer, self._on_new = writer, on_new
        self._numbers = itertools.count()
        self._by_turn: dict[int, list[_Reply]] = {}
        self._under_way: dict[int, _Reply] = {}
        self._broken: dict[_Reply, str] = {}

    @property
    def error(self) -> str | None:
        """The error of the latest reply that broke off and was not replaced by a retry."""
        return next(reversed(self._broken.values()), None)

    def add(
        self, turn: int, piece: str, is_thinking: bool, tokens: TextDeltaContext | None = None
    ) -> None:
        reply = self._under_way.get(turn) or self._begin(turn)
        self._write(reply, piece, is_thinking, tokens)

    def _write(
        self, reply: _Reply, piece: str, is_thinking: bool, tokens: TextDeltaContext | None
    ) -> None:
        # Text closes the open reasoning part. Reasoning does not close the text part.
        if reply.thinking and not is_thinking:
            self._writer.close_part(reply.thinking)
            reply.thinking = None
        part = (reply.thinking if is_thinking else reply.text) or self._open(reply, is_thinking)
        part.pieces.append(piece)
        self._writer.write(part, piece, tokens)

    def _begin(self, turn: int) -> _Reply:
        # A loop may try again without an `attempt.reset`, in this turn or in another.
        self._take_back(list(self._broken))
        self._under_way[turn] = reply = self._new(turn)
        return reply

    def _new(self, turn: int) -> _Reply:
        self._on_new(turn)
        self._by_turn.setdefault(turn, []).append(reply := _Reply(turn))
        return reply

    def _open(self, reply: _Reply, is_thinking: bool) -> Part:
        reply.parts.append(part := Part(next(self._numbers), reply.turn, is_thinking))
        if is_thinking:
            reply.thinking = part
        else:
            reply.text = part
        self._writer.open_part(part)
        return part

    def _close(self, reply: _Reply) -> None:
        for part in filter(None, (reply.thinking, reply.text)):
            self._writer.close_part(part)
        reply.thinking = reply.text = None

    def _unanswered(self, turn: int) -> _Reply | None:
        replies = self._by_turn.get(turn)
        return replies[-1] if replies and replies[-1].response is None else None

    def break_off(self, turn: int, error: str) -> _Reply:
        reply = self._unanswered(turn) or self._new(turn)
        self._under_way.pop(turn, None)
        self._broken.setdefault(reply, error)
        return reply

    def respond(self, response: ResponseContext, is_truncated: bool) -> bool:
        """Send what the deltas left out. Returns whether the reply is whole."""
        turn, text = response.turn, as_text(response.text or "")
        reply = self._unanswered(turn)
        is_broken = reply in self._broken
        sent = reply.sent(False) if reply else ""
        is_remnant = (
            is_broken and text == sent and not (response.stop_reason or response.tool_calls)
        )
        if is_remnant or is_failure(response.stop_reason):
            self.break_off(turn, REPLY_BROKE_OFF).response = response
            return False
        if reply is None or (is_broken and not text.startswith(sent)):
            reply = self._begin(turn)
        # A call without streaming may complete what a broken stream began.
        self._broken.pop(reply, None)
        self._take_back(list(self._broken))
        # A secret that spans deltas may be redacted only in the response. The mark can be longer
        # than the secret, so it does not count as text that the client lacks.
        lacks_text = len(_squeezed(text.replace(REDACTED, ""))) > len(_squeezed(reply.sent(False)))
        if not is_truncated:
            if lacks_text and reply.rest(False, text) is None:
                self._void_text(reply)
            self._send_rest(reply, response)
        elif lacks_text:
            raise truncated("the reply")
        reply.response = response
        self._under_way.pop(turn, None)
        self._close(reply)
        return True

    def _void_text(self, reply: _Reply) -> None:
        if not self._writer.take_back([part for part in reply.parts if not part.is_thinking]):
            raise Incomplete("failure", "StreamError: the text that was sent is not the reply's")
        reply.parts, reply.text = [part for part in reply.parts if part.is_thinking], None

    def _send_rest(self, reply: _Reply, response: ResponseContext) -> None:
        for is_thinking, given in ((True, response.thinking), (False, response.text)):
            if rest := reply.rest(is_thinking, as_text(given or "")):
                self._write(reply, rest, is_thinking, None)

    def round_off(self, turn: int | None, *, by_call: bool = False) -> None:
        """Close the reply's open parts, which are whole. Any more text opens a new part."""
        if turn in self._under_way:
            self._close(reply := self._under_way[turn])
            if by_call:
                reply.before_call = len(reply.parts)

    def fail_turn(self, turn: int, error: str) -> None:
        """Break off the turn's reply only if it is streaming.

        A turn also fails when a tool raises.
        """
        if (reply := self._under_way.get(turn)) and (reply.text or reply.thinking):
            self.break_off(turn, error)

    def reset(self, turn: int) -> None:
        self._under_way.pop(turn, None)
        self._take_back(self._by_turn.pop(turn, []))

    def _take_back(self, replies: list[_Reply]) -> None:
        parts = [part for reply in replies for part in reply.parts]
        errors = [self._broken.pop(reply) for reply in replies if reply in self._broken]
        if parts and not self._writer.take_back(parts):
            error = "Retried: the model call was tried again, and the text that was sent is void"
            raise Incomplete("retried", f"{error} ({errors[-1]})" if errors else error)
        for reply in replies:
            reply.parts, reply.text, reply.thinking = [], None, None
            if self._unanswered(reply.turn) is reply:
                self._by_turn[reply.turn].pop()

    def close_all(self) -> None:
        for reply in self._under_way.values():
            self._close(reply)

    def send_broken(self) -> None:
        """Send the text that broken replies have only in their response.

        This waits for the run's end, when no retry can void that text.
        """
        for reply in self._broken:
            if reply.response is not None:
                self._send_rest(reply, reply.response)
