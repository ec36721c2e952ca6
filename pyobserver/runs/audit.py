"""The audit of tool calls: which calls it has, what it says of each, and how they are chosen."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Mapping
from typing import Any

from pyobserver.events.contexts import ToolCallReceivedContext
from pyobserver.events.convert import to_json_value
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.timestamps import format_time
from pyobserver.runs.calls import CallState
from pyobserver.runs.texts import preview
from pyobserver.runs.tracker import MAX_OPEN_RUNS, RunTracker

AUDITED_KINDS = (
    *("run.start", "run.end", "producer.lost"),
    *("tool.received", "tool.call", "gate.decision", "tool.result"),
)
AUDIT_FIELDS = (
    *("ts", "run_id", "turn", "call_id", "tool", "actor", "surface", "session_id"),
    *("verdict", "verdicts", "reason", "rule", "outcome", "duration_ms"),
    *("input", "output", "args_digest", "decided_by"),
)


class Audit:
    """Follows each call that was run or judged, also outside any run.

    Give `add` each event, and let `tracker` consult their reader. Each of the user's values
    is cut to `limit` characters.
    """

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit
        self.tracker = RunTracker(
            keep=to_json_value if limit is None else self._text,
            history=False,
            max_open=MAX_OPEN_RUNS,
        )
        self.count = 0
        """How many calls it has had."""

    def _text(self, value: object) -> str | None:
        return None if value is None else preview(value, self._limit)

    def add(self, seen: ObservedEvent) -> CallState | None:
        """Returns the event's call, unless a model has only asked for that so far."""
        run, call = self.tracker.add(seen)
        if run is None or not isinstance(call, CallState):
            return None
        if call._run is None:
            if type(seen.event) is ToolCallReceivedContext:
                return None
            self.count += 1
            call._run = run.id, str(run.session_id or "")
        return call

    def record(self, call: CallState) -> dict[str, Any]:
        """A call as `audit --json` prints them."""
        run_id, session_id = call._run or ("", "")
        limit, verdict, reason, rule = self._limit, "", "", ""
        for ruling in (rulings := call.rulings):
            verdict, rule = str(ruling.verdict), ruling.rule or rule
            # Beside a person's name, the policy's reason would read as that person's.
            reason = ruling.reason or ("" if ruling.decided_by else reason)
        # A ledger with decisions alone has no result, but the last one says what went wrong.
        ending = call.decisions[-1].reason if len(call.decisions) > len(rulings) else None
        values = (
            *(format_time(call.began_ns or 0), run_id, call.turn, call.call_id, call.tool),
            *(_first(call, "actor"), _first(call, "surface")),
            _first(call, "session_id") or session_id,
            *(verdict, [str(one.verdict) for one in call.decisions], preview(reason, limit)),
            *(str(rule), call.outcome, call.duration_ms, self._text(call.input) or ""),
            *(self._text(call.output) or preview(ending or "", limit), _first(call, "args_digest")),
            preview(_first(call, "decided_by"), limit),
        )
        return dict(zip(AUDIT_FIELDS, values, strict=True))


def traits_of(call: CallState) -> dict[str, list[str]]:
    """The values under which `has_traits` finds a call, for each of its filters."""
    return {
        "tool": [call.tool],
        "verdict": [str(one.verdict) for one in call.decisions],
        "actor": [_first(call, "actor")],
        # A call that is still open has not finished either.
        "outcome": [call.outcome] if call.is_over else [call.outcome, "unfinished"],
        "session": [_first(call, "session_id"), *filter(None, (call._run or ())[1:])],
    }


def has_traits(traits: Mapping[str, list[str]], **wanted: Collection[str] | None) -> bool:
    """Whether a call has one of the values of each filter. A `tool` may hold `*` and `?`."""
    return all(
        any(
            own == value or (name == "tool" and fnmatch.fnmatchcase(own, value))
            for value in values
            for own in traits[name]
        )
        for name, values in wanted.items()
        if values
    )


def _first(call: CallState, name: str) -> str:
    for decision in call.decisions:
        if value := getattr(decision, name):
            return str(value)
    return ""
