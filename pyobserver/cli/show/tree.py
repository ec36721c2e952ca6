"""A run and its sub-agents as the lines of a tree."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from pyobserver import RequestContext
from pyobserver.cli.describe import OUTCOME_STYLES, RUN_STYLES, verdict_style
from pyobserver.cli.formats import counted, duration, preview, tokens, total_cost, utc_time
from pyobserver.cli.show.family import Member
from pyobserver.runs import CallState, RunState, TurnState, sum_costs
from pyobserver.runs.internal import role_and_content

# Sub-agents that are deeper than this are not indented further.
_MAX_DEPTH = 30


class Line(NamedTuple):
    depth: int
    label: str
    text: str
    style: str = "dim"


def tree(family: list[Member], limit: int | None) -> Iterator[Line]:
    """Each of the user's values is cut to `limit` characters."""
    waiting = [(family[0], 0)]
    while waiting:
        member, depth = waiting.pop()
        yield from _Writer(limit).run(member.run, depth)
        waiting += [(child, min(depth + 1, _MAX_DEPTH)) for child in reversed(member.children)]
    if len(family) > 1:
        unpriced = sum(member.run.unpriced_calls for member in family)
        total = total_cost(sum_costs(member.run.cost for member in family), unpriced)
        yield Line(0, "total", f"cost {total}, with {counted(len(family) - 1, 'sub-agent')}")


def _joined(*parts: object) -> str:
    return "  ".join(str(part) for part in parts if part)


def _took(ms: float | None) -> str:
    return "" if ms is None else f"in {duration(ms)}"


def _spent(state: RunState | TurnState) -> str:
    counts = tokens(state.usage.input_tokens, state.usage.output_tokens)
    return f"tokens {counts}; cost {total_cost(state.cost, state.unpriced_calls)}"


class _Writer:
    """Of one run. A request shows only what differs from the one shown before it."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._asked = RequestContext(0)

    def _values(self, depth: int, **values: object) -> Iterator[Line]:
        for label, value in values.items():
            if value is not None and value != "":
                style = "red" if label == "error" else "dim"
                yield Line(depth, label, preview(value, self._limit), style)

    def run(self, run: RunState, depth: int) -> Iterator[Line]:
        began = "start not seen" if run.started_ns is None else f"{utc_time(run.started_ns)[:19]}Z"
        reason = run.stop_reason != run.outcome and run.stop_reason
        facts = _joined(run.id, run.outcome, reason, began, _took(run.duration_ms))
        yield Line(depth, "sub-agent" if depth else "run", facts, RUN_STYLES[run.outcome])
        parent = None if depth else run.parent_run_id
        depth += 1
        yield from self._values(depth, session=run.session_id, parent=parent, error=run.error)
        yield from self._values(depth, metadata=run.metadata, usage=_spent(run))
        if run.missed:
            lost = f"{counted(run.missed, 'event')} of its producer, so parts may be absent"
            yield Line(depth, "missed", lost, "red")
        for turn in run.turns:
            yield from self._turn(turn, depth)
        for call in run.calls:
            if call.turn is None:
                yield from self._call(call, depth)

    def _turn(self, turn: TurnState, depth: int) -> Iterator[Line]:
        first = turn.first_token_ms is not None and f"first token {duration(turn.first_token_ms)}"
        facts = _joined(turn.model, turn.stop_reason, _took(turn.duration_ms), first)
        yield Line(depth, f"turn {turn.index}", facts, "bold")
        depth += 1
        yield from self._values(depth, query=turn.query)
        if request := turn.request:
            yield from self._request(request, turn.request_is_incomplete, depth)
        for error in turn.failed_attempts:
            yield Line(depth, "attempt", f"failed: {preview(error, self._limit)}", "yellow")
        for reply in turn.replies:
            yield from self._values(depth, thinking=reply["thinking"], reply=reply["text"])
        for call in turn.calls:
            yield from self._call(call, depth)
        if turn.cost is not None or turn.unpriced_calls:
            yield from self._values(depth, usage=_spent(turn))
        yield from self._values(depth, error=turn.error)

    def _request(self, request: RequestContext, is_incomplete: bool, depth: int) -> Iterator[Line]:
        before, self._asked = self._asked, request
        same = 0
        if request.kept == before.kept:
            for old, new in zip(before.messages, request.messages, strict=False):
                if old is not new and old != new:
                    break
                same += 1
        facts = _joined(
            request.model,
            counted(request.kept + len(request.messages), "message"),
            same and f"(the first {same:,} as before)",
            is_incomplete and "incomplete: a request that it builds on was missed",
        )
        yield Line(depth, "request", facts, "yellow" if is_incomplete else "cyan")
        for name in ("system", "tools", "params"):
            value, earlier = getattr(request, name), getattr(before, name)
            if value and value != earlier:
                yield from self._values(depth + 1, **{name: value})
            elif earlier and not value and not is_incomplete:
                yield Line(depth + 1, f"no {name}", "", "yellow")
        for message in request.messages[same:]:
            role, content = role_and_content(message)
            yield Line(depth + 1, role, preview(content, self._limit))

    def _call(self, call: CallState, depth: int) -> Iterator[Line]:
        facts = _joined(call.tool, f"[{call.call_id}]", call.outcome, _took(call.duration_ms))
        yield Line(depth, "call", facts, OUTCOME_STYLES[call.outcome])
        yield from self._values(depth + 1, input=call.input)
        for one in call.decisions:
            who = one.rule and f"rule {one.rule}", one.actor and f"actor {one.actor}"
            decider = one.decided_by and f"decided by {preview(one.decided_by, self._limit)}"
            why = one.reason and f"({preview(one.reason, self._limit)})"
            style = verdict_style(str(one.verdict))
            yield Line(depth + 1, "gate", _joined(one.verdict, decider, why, *who), style)
        yield from self._values(depth + 1, output=call.output)
