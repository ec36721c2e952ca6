"""A run as plain data: a summary for lists, and a document that holds everything else whole."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from pyobserver import ObservedEvent
from pyobserver.runs import CallState, RunState, TurnState
from pyobserver.runs.internal import (
    FirstTokens,
    billed_models,
    has_partial_reply,
    preview,
    request_since,
    role_and_content,
)

Data = dict[str, Any]

_SUMMARY_CHARS = 200


def time_key(time_ns: int) -> str:
    """The start of a key. Keys sort by it, to the microsecond that a ledger keeps."""
    return f"{min(max(time_ns // 1000, 0), 10**16 - 1):016d}"


def run_key(first: ObservedEvent) -> str:
    """It is made of the run's first event, so that any server gives a run the same key."""
    names = f"{first.producer}\0{first.run_id}".encode(errors="surrogatepass")
    mark = hashlib.blake2s(names, digest_size=4).hexdigest()
    # A leading length makes the numbers of one microsecond sort in order.
    seq = f"{first.seq:x}"
    return f"{time_key(first.time_ns)}-{len(seq):x}{seq}-{mark}"


def at(time_ns: int | None) -> float | None:
    """Unix milliseconds. JavaScript cannot hold nanoseconds."""
    return None if time_ns is None else time_ns // 1000 / 1000


def short(value: object) -> str | None:
    return None if value is None else preview(value, _SUMMARY_CHARS)


def _name(value: object) -> str | None:
    return preview(value, None) if value else None


@dataclass(slots=True)
class TurnNote:
    """What the index knows of a turn beside the fold."""

    began_ns: int
    last_ns: int
    ended_ns: int | None = None
    is_streaming: bool = False


@dataclass(slots=True)
class RunNote:
    """What the index knows of a run beside the fold."""

    key: str
    last_ns: int
    """The time of its latest event, except for deltas that follow another."""
    changes: int = 0
    """It rises with each event, except a delta that follows another."""
    deltas: int = 0
    size: int = 0
    """An estimate of the bytes that the run holds."""
    turn: int | None = None
    """The latest that has had an event."""
    gaps: list[Data] = field(default_factory=list)
    notes: list[tuple[int | None, Data]] = field(default_factory=list)
    shed: Data | None = None
    """If its text was let go: what the summary would have of the parts that went."""
    progress: dict[CallState, object] = field(default_factory=dict)
    """The latest that each call has told of."""
    waits: list[float] = field(default_factory=list)
    first_tokens: FirstTokens = field(init=False)

    def __post_init__(self) -> None:
        self.first_tokens = FirstTokens(self.waits.append)


def waits_of(run: RunState) -> list[float]:
    """The time to the first token of each reply that `stats` counts."""
    return [*run.note.waits, *run.note.first_tokens.pending.values()]


def note_of(seen: ObservedEvent, *, with_data: bool) -> Data:
    data = json.loads(seen.to_json()).get("data") if with_data else None
    return {"at": at(seen.time_ns), "kind": str(seen.kind), "cut": seen.truncated, "data": data}


def contents_of(run: RunState) -> Data:
    """The part of a summary that comes from the turns and calls, with those that were shed."""
    turns, calls = run.turns, run.calls
    waits = (turn.first_token_ms for turn in turns if turn.first_token_ms is not None)
    models = [turn.model for turn in turns]
    models += [reply["model"] for turn in turns for reply in turn.replies]
    models += [model for turn in turns for model in billed_models(turn)]
    contents: Data = {
        "query": short(run.query),
        "first_token_ms": next(waits, None),
        "turns": len(turns),
        "calls": len(calls),
        "failed_calls": sum(call.has_failed for call in calls),
        "models": [short(model) for model in models if model],
        "tools": [short(call.tool) for call in calls],
    }
    if shed := run.note.shed:
        for name in ("turns", "calls", "failed_calls", "models", "tools"):
            contents[name] += shed[name]
        for name in ("query", "first_token_ms"):
            contents[name] = shed[name] or contents[name]
    for name in ("models", "tools"):
        contents[name] = sorted(set(contents[name]))
    return contents


def summary_of(run: RunState) -> Data:
    # A run that only made room for others is not known to be lost.
    is_open = run.was_given_up
    return {
        "key": run.note.key,
        "id": run.id,
        "session_id": _name(run.session_id),
        "parent_run_id": _name(run.parent_run_id),
        "outcome": "running" if is_open else run.outcome,
        "stop_reason": None if is_open else short(run.stop_reason),
        "error": short(run.error),
        "began_at": at(run.first_ns if run.started_ns is None else run.started_ns),
        "has_start": run.started_ns is not None,
        "ended_at": at(run.ended_ns),
        "last_at": at(
            max([run.note.last_ns, *(one.note.last_ns for one in run.turns if one.note)])
        ),
        "duration_ms": run.duration_ms,
        **contents_of(run),
        "usage": run.usage.to_record(),
        "cost": run.cost,
        "unpriced_calls": run.unpriced_calls,
        "missed": run.missed,
        "late_events": 0,
        "text_let_go": run.note.shed is not None,
    }


def is_streaming(run: RunState, turn: TurnState) -> bool:
    return run.outcome == "running" and turn.success is None and has_partial_reply(turn)


def document_of(run: RunState) -> Data:
    turns = run.turns
    # A note whose turn has had no other event stands at the top.
    notes: dict[int | None, list[Data]] = {turn.index: [] for turn in turns} | {None: []}
    for index, note in run.note.notes:
        notes.get(index, notes[None]).append(note)
    return {
        "error": run.error,
        "metadata": run.metadata,
        "turns": [
            _turn(run, turn) | {"request": request, "notes": notes[turn.index]}
            for turn, request in zip(turns, _requests(turns), strict=True)
        ],
        "calls": [_call(run, call) for call in run.calls if call.turn is None],
        "gaps": run.note.gaps,
        "notes": notes[None],
        "late": [],
    }


def _turn(run: RunState, turn: TurnState) -> Data:
    replies = [
        one | {"stop_reason": short(one["stop_reason"]), "model": short(one["model"] or "")}
        for one in turn.replies
    ]
    for reply in replies:
        reply["streaming"] = reply is replies[-1] and is_streaming(run, turn)
    # A turn that only a tool call has named has no note.
    times = (turn.note.began_ns, turn.note.ended_ns) if turn.note else (None, None)
    return {
        "index": turn.index,
        "began_at": at(times[0]),
        "ended_at": at(times[1]),
        "last_at": at(turn.note and turn.note.last_ns),
        "duration_ms": turn.duration_ms,
        "first_token_ms": turn.first_token_ms,
        # After a fallback, the model that was paid is not the one that was asked first.
        "model": short([turn.model, *billed_models(turn)][-1] or ""),
        "success": None if turn.success is None else bool(turn.success),
        "stop_reason": short(turn.stop_reason),
        "error": turn.error,
        "query": turn.query,
        "attempts": turn.failed_attempts,
        "replies": replies,
        "calls": [_call(run, call) for call in turn.calls],
        "usage": turn.usage.to_record(),
        "cost": turn.cost,
        "unpriced_calls": turn.unpriced_calls,
    }


def _requests(turns: list[TurnState]) -> list[Data | None]:
    """Each holds only its new messages, so that a long conversation is stored once."""
    requests: list[Data | None] = []
    earlier, standing = None, {"system": None, "tools": None}
    for turn in turns:
        if (request := request_since(turn, earlier)) is None:
            requests.append(None)
            continue
        is_incomplete, earlier = turn.request_is_incomplete, turn
        if is_incomplete:
            request, standing = turn.request or request, dict.fromkeys(standing)
        for name in standing:
            if (value := getattr(request, name)) is not None:
                standing[name] = value
        messages = map(role_and_content, request.messages)
        requests.append(
            {
                "model": short(request.model or ""),
                **standing,
                "params": request.params,
                "incomplete": is_incomplete,
                "count": request.kept + len(request.messages),
                "kept": request.kept,
                "messages": [{"role": role, "content": content} for role, content in messages],
            }
        )
    return requests


def whole_messages(turns: list[Data], place: int) -> list[Data]:
    """All the known messages of the request of `turns[place]`, from a document."""
    messages: list[Data] = []
    for request in filter(None, (turn["request"] for turn in turns[: place + 1])):
        # An incomplete request is stored with all that is known of it.
        messages[0 if request["incomplete"] else request["kept"] :] = request["messages"]
    return messages


def _call(run: RunState, call: CallState) -> Data:
    return {
        "call_id": call.call_id,
        "tool": call.tool,
        "turn": call.turn,
        "outcome": call.outcome,
        "began_at": at(call.began_ns),
        "duration_ms": call.duration_ms,
        "input": call.input,
        "output": call.output,
        "progress": run.note.progress.get(call),
        "decisions": [
            {"verdict": str(one.verdict), "reason": preview(one.reason or "", None)}
            | {name: _name(getattr(one, name)) or "" for name in ("rule", "actor", "decided_by")}
            for one in call.decisions
        ],
    }
