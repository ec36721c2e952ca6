"""One line of words for each event."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import pyobserver as po
from pyobserver.cli.formats import amount, duration, preview
from pyobserver.runs import RunState, as_amount

OUTCOME_STYLES = {
    "ok": "green",
    "error": "red",
    "refused": "yellow",
    "stopped": "yellow",
    "unfinished": "magenta",
    "running": "cyan",
    "waiting": "yellow",
    "requested": "dim",
}
RUN_WORDS = {"running": "live", "success": "done", "failure": "failed"}
RUN_STYLES = {
    "running": "green",
    "success": "bold",
    "failure": "red",
    "cancelled": "yellow",
    "lost": "red",
}
_VERDICT_STYLES = {
    "allowed": "green",
    "confirmed": "green",
    "executed": "dim",
    "confirmation_requested": "yellow",
}
_KIND_STYLES = {"compaction.failed": "red", "effect": "dim", "custom": "magenta"}


class Line(NamedTuple):
    """`text` may hold control characters. `style` is a colour that tail and top both know."""

    label: str
    text: str
    style: str = ""


def verdict_style(verdict: str) -> str:
    return _VERDICT_STYLES.get(verdict, "red")


def describe(event: po.LoopEvent, limit: int | None) -> Line:
    """Each of the user's values is cut to `limit` characters."""

    def cut(value: object) -> str:
        return "" if value is None else preview(value, limit)

    def line(label: str, style: str, *parts: object) -> Line:
        return Line(label, "  ".join(filter(None, map(cut, parts))), style)

    def named(name: str, value: object) -> str:
        return f"{name} {cut(value)}" if value else ""

    match event:
        case po.RunStartContext():
            facts = named("session", event.session_id), named("parent", event.parent_run_id)
            return line("run", "bold", f"started {event.run_id}", *facts, event.metadata)
        case po.RunEndContext():
            outcome = RunState.outcome_of(event)
            word = RUN_WORDS.get(outcome, outcome)
            reason = event.stop_reason != word and event.stop_reason
            return line("run", RUN_STYLES[outcome], word, _took(event), reason or "", event.error)
        case po.TurnEndContext():
            word = "done" if event.success else "" if event.stop_reason == "cancelled" else "failed"
            parts = word, _took(event), event.stop_reason, event.error
            return line(f"turn {event.turn}", "red" if word == "failed" else "dim", *parts)
        case po.TurnStartContext():
            return line(f"turn {event.turn}", "bold", event.query or "started")
        case po.StreamContext():
            first = event.first_token_ms is not None and duration(event.first_token_ms)
            return line("stream", "dim", event.model, _took(event), named("first token", first))
        case po.StreamFailureContext():
            return line("stream", "red", "failed", event.model, event.error)
        case po.AttemptResetContext():
            attempt = named("attempt", event.attempt)
            return line("retry", "yellow", attempt, "the turn's text so far is void")
        case po.ResponseContext():
            return line("response", "dim", event.stop_reason or "ended")
        case po.UsageContext():
            return line("usage", "dim", _tokens(event), event.model)
        case po.ToolCallReceivedContext():
            return line("request", "dim", event.tool, event.input, f"[{event.call_id}]")
        case po.ToolPreContext():
            return line("call", "cyan", event.tool, event.input, f"[{event.call_id}]")
        case po.GateDecisionContext():
            facts = named("rule", event.rule), named("actor", event.actor)
            decider = named("decided by", event.decided_by)
            style = verdict_style(str(event.verdict))
            return line("gate", style, event.tool, event.verdict, decider, event.reason, *facts)
        case po.ToolPostContext():
            outcome, style = ("error", "red") if event.is_error else ("ok", "green")
            said = event.tool, event.stop_reason or outcome, _took(event), event.output
            return line("result", style, *said, f"[{event.call_id}]")
        case po.UserEventContext():
            sort, *content = _user_event(event.event)
            return line(str(sort), "magenta", *content)
        case po.ProducerLostContext():
            return line("lost", "red", f"the producer with pid {event.pid} died unclosed")
        case po.Unknown():
            return line(event.kind, "dim", event.envelope.get("data"))
    fields = (field.name for field in dataclasses.fields(event) if field.name != "run_id")
    values = ((name, cut(getattr(event, name))) for name in fields)
    text = "  ".join(f"{name}={value}" for name, value in values if value)
    return Line(str(event.kind), text, _KIND_STYLES.get(event.kind, "yellow"))


def _took(event: object) -> str:
    ms = getattr(event, "duration_ms", None)
    return "" if as_amount(ms) is None else f"in {duration(ms)}"


def _tokens(usage: po.UsageContext) -> str:
    counts = {
        "in": usage.input_tokens,
        "out": usage.output_tokens,
        "cached": usage.cached_input_tokens or None,
        "cache write": usage.cache_write_tokens or None,
        "reasoning": usage.reasoning_tokens or None,
    }
    return ", ".join(f"{amount(n)} {name}" for name, n in counts.items() if n is not None)


def _user_event(event: object) -> tuple[object, ...]:
    """The label of a user event, followed by the values to show."""
    agents = []
    while isinstance(event, po.SubAgent):
        agents.append(f"{event.agent_id}:")
        event = event.event
    match event:
        case po.Progress():
            return "progress", *agents, event.text
        case po.PartialResult():
            return "output", *agents, event.content, f"[{event.tool_call_id}]"
        case po.Structured():
            return "data", *agents, event.name, event.data
    return "data", *agents, event
