"""Joins the events of each tool call, in bounded memory."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

import pyobserver as po
from pyobserver.cli.formats import is_amount, preview

CallEvent = (
    po.ToolCallReceivedContext | po.ToolPreContext | po.GateDecisionContext | po.ToolPostContext
)

_MAX_PENDING = 50_000
# Calls that are over are kept a while, for an event that comes late.
_MAX_OVER = 4096
_MAX_WITH_ONE_ID = 64

_REFUSALS = frozenset({"denied", "rejected", "policy_failed"})
_ENDINGS = {"executed": "ok", "failed": "error", "stopped": "stopped"}


@dataclass(eq=False, slots=True)
class Call:
    """`verdict`, `reason` and `rule` say why it ran or did not; `verdicts` has every step."""

    time_ns: int
    producer: str
    run_id: str
    turn: int | None
    call_id: str
    tool: str
    input: str = ""
    actor: str = ""
    surface: str = ""
    session_id: str = ""
    args_digest: str = ""
    verdict: str = ""
    verdicts: list[str] = field(default_factory=list)
    reason: str = ""
    rule: str = ""
    output: str = ""
    is_error: bool = False
    duration_ms: float | None = None
    was_received: bool = False
    started_ns: int | None = None
    has_result: bool = False
    is_over: bool = False

    @property
    def was_started(self) -> bool:
        return self.started_ns is not None

    @property
    def is_decided(self) -> bool:
        """Whether the gate has had its last word."""
        last = self.verdicts[-1] if self.verdicts else ""
        return last in _REFUSALS or last in _ENDINGS

    @property
    def outcome(self) -> str:
        """One of ok, error, refused, stopped and unfinished."""
        last = self.verdicts[-1] if self.verdicts else ""
        if self.has_result and not self.is_error:
            return "ok"
        if last in _REFUSALS:
            return "refused"
        if self.has_result:
            return "stopped" if last == "stopped" else "error"
        return _ENDINGS.get(last, "unfinished")


class CallTracker:
    """Ids repeat across runs and turns, and a retry repeats one within its turn."""

    def __init__(self, value_chars: int | None) -> None:
        self._value_chars = value_chars
        self._by_id: dict[tuple[str, str], list[Call]] = {}
        self._pending: collections.OrderedDict[Call, None] = collections.OrderedDict()
        self._pending_by_run: dict[str, dict[Call, None]] = {}
        self._over: collections.deque[Call] = collections.deque()

    def add(self, seen: po.ObservedEvent, event: CallEvent) -> tuple[Call, bool]:
        """The call that the event belongs to, and whether this is the first seen of it."""
        given = ""
        if isinstance(event, po.ToolCallReceivedContext | po.ToolPreContext):
            given = self._text(event.input)
        fresh = Call(
            seen.time_ns,
            seen.producer,
            seen.run_id,
            event.turn,
            str(event.call_id),
            str(event.tool),
        )
        call = self._find(fresh, event, given) or self._begin(fresh)
        call.input = given or call.input
        if isinstance(event, po.ToolCallReceivedContext):
            call.was_received = True
        elif isinstance(event, po.ToolPreContext):
            call.started_ns = seen.time_ns
        elif isinstance(event, po.GateDecisionContext):
            self._decide(call, event)
        else:
            call.has_result, call.is_error = True, bool(event.is_error)
            call.output = self._text(event.output) or call.output
            call.duration_ms = event.duration_ms if is_amount(event.duration_ms) else None
        # The ledger of an audit alone has decisions, and neither starts nor results.
        if call.has_result or (call.is_decided and not call.was_started):
            self._end(call)
        return call, call is fresh

    def end_run(self, run_id: str) -> None:
        for call in list(self._pending_by_run.get(run_id, ())):
            self._end(call)

    def end_producer(self, producer: str) -> None:
        for call in [call for call in self._pending if call.producer == producer]:
            self._end(call)

    def _text(self, value: object) -> str:
        return "" if value is None else preview(value, self._value_chars)

    def _find(self, like: Call, event: CallEvent, given: str) -> Call | None:
        calls = self._by_id.get(_key(like))
        if not calls:
            return None
        in_turn = [call for call in calls if call.turn == like.turn]
        in_turn += [call for call in reversed(calls) if (call.turn is None) != (like.turn is None)]
        if isinstance(event, po.ToolCallReceivedContext):
            fitting = [
                call
                for call in in_turn
                if call.tool == like.tool
                and (_is_said_again(call, like, given) if call.was_received else call.was_started)
            ]
        elif isinstance(event, po.ToolPreContext):
            fitting = [c for c in in_turn if not (c.was_started or c.has_result or c.is_decided)]
        elif isinstance(event, po.GateDecisionContext):
            fitting = [call for call in in_turn if not (call.is_decided or call.has_result)]
            fitting = fitting or [call for call in in_turn[-1:] if not call.verdicts]
        else:
            # A tool that runs in the background may end in a later turn.
            later = [c for c in reversed(calls) if c.was_started and c.tool == like.tool]
            fitting = [call for call in in_turn + later if not call.has_result]
        return min(fitting, key=lambda call: (call.is_over, call.tool != like.tool), default=None)

    def _begin(self, call: Call) -> Call:
        calls = self._by_id.setdefault(_key(call), [])
        calls.append(call)
        del calls[:-_MAX_WITH_ONE_ID]
        self._pending[call] = None
        self._pending_by_run.setdefault(call.run_id, {})[call] = None
        if len(self._pending) > _MAX_PENDING:
            self._end(next(iter(self._pending)))
        return call

    def _decide(self, call: Call, decision: po.GateDecisionContext) -> None:
        verdict = str(decision.verdict)
        call.verdicts = [*call.verdicts[-15:], verdict]
        if call.verdict and verdict in _ENDINGS:
            call.output = call.output or self._text(decision.reason)
        else:
            call.verdict = verdict
            call.reason = self._text(decision.reason) or call.reason
            call.rule = str(decision.rule or call.rule)
        call.actor = str(call.actor or decision.actor or "")
        call.surface = str(call.surface or decision.surface or "")
        call.session_id = str(call.session_id or decision.session_id or "")
        call.args_digest = str(call.args_digest or decision.args_digest or "")

    def _end(self, call: Call) -> None:
        if call.is_over:
            return
        call.is_over = True
        del self._pending[call], self._pending_by_run[call.run_id][call]
        if not self._pending_by_run[call.run_id]:
            del self._pending_by_run[call.run_id]
        self._over.append(call)
        if len(self._over) > _MAX_OVER:
            self._forget(self._over.popleft())

    def _forget(self, call: Call) -> None:
        key = _key(call)
        if call in (calls := self._by_id.get(key, [])):
            calls.remove(call)
            if not calls:
                del self._by_id[key]


def _key(call: Call) -> tuple[str, str]:
    return call.run_id or call.producer, call.call_id or call.tool


def _is_said_again(call: Call, like: Call, given: str) -> bool:
    """The very same request, before the first was taken up: a retried reply, or two taps."""
    is_waiting = not (call.was_started or call.is_over)
    return is_waiting and bool(call.call_id) and (call.turn, call.input) == (like.turn, given)
