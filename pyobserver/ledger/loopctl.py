"""Turns the rows of the Rust crate loopctl into our events."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pyobserver.events import contexts
from pyobserver.events.contexts import LoopEvent
from pyobserver.events.kinds import Verdict
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.payload import event_from, is_known
from pyobserver.events.timestamps import parse_time
from pyobserver.ledger.spelling import unix_ns

_MAX_RUNS = 10_000

_KINDS = {
    "run.started": "run.start",
    "run.ended": "run.end",
    "turn.started": "turn.start",
    "turn.ended": "turn.end",
    "compaction": "compaction.end",
    "fallback": "fallback.model",
}
_DETECTORS = {"loop": "loop.detected", "convergence": "convergence.detected"}
_FIELDS = {"tool_call_id": "call_id", "from": "from_model", "to": "to_model", "rule_id": "rule"}
_VERDICTS = {
    "allow": Verdict.ALLOWED,
    "deny": Verdict.DENIED,
    "ask": Verdict.CONFIRMATION_REQUESTED,
    "ask_allowed": Verdict.CONFIRMED,
    "ask_denied": Verdict.REJECTED,
    "cancelled": Verdict.STOPPED,
}
# These verdicts say more than ours do, so their name is used as the reason if the row gives none.
_FINER_VERDICTS = {
    "allow_modified": Verdict.ALLOWED,
    "ask_unresolved": Verdict.REJECTED,
    "ask_expired": Verdict.REJECTED,
}


def is_loopctl(row: Any) -> bool:
    return isinstance(row, dict) and "session_id" in row and "kind" in row and "producer" not in row


@dataclass
class _TurnEnd:
    end: contexts.TurnEndContext
    tokens: tuple[int | None, int | None]
    time_ns: int


@dataclass
class _Run:
    id: str
    seq: int = 0
    held: _TurnEnd | None = None

    def stamp(self, event: LoopEvent, time_ns: int) -> ObservedEvent:
        self.seq += 1
        return ObservedEvent(event, f"loopctl-{self.id}", self.seq, time_ns)

    def release(self) -> list[ObservedEvent]:
        if (held := self.held) is None:
            return []
        self.held = None
        usage = contexts.UsageContext(held.end.turn, *held.tokens, run_id=self.id)
        events: list[LoopEvent] = [usage, held.end] if any(held.tokens) else [held.end]
        return [self.stamp(event, held.time_ns) for event in events]


class LoopctlRows:
    """Each run becomes a producer of its own, since loopctl's `seq` starts again with each run.

    Older versions of loopctl end a turn with tools twice. So a turn's end is held until the run
    moves on, and the two are merged.
    """

    def __init__(self) -> None:
        self._runs: dict[str, _Run] = {}
        self._starts: dict[str, int] = {}

    def events(self, row: dict[str, Any]) -> list[ObservedEvent]:
        """Raises ValueError if the row is damaged."""
        try:
            return self._events(row)
        except KeyError as error:
            raise ValueError(f"the loopctl row has no {error}") from None
        except (TypeError, OverflowError) as error:
            raise ValueError(f"the row has a value of the wrong type or size: {error}") from None

    def release(self) -> Iterator[ObservedEvent]:
        """The turn ends that are still held. Call it when there are no more rows."""
        for run in self._runs.values():
            yield from run.release()

    def _events(self, row: dict[str, Any]) -> list[ObservedEvent]:
        time_ns, kind = parse_time(row["ts"]), _kind_of(row)
        if abs(time_ns) >= 1 << 63:
            raise ValueError(f"ts is out of range: {row['ts']}")
        key = f"{row['session_id']}-{row['run_id']}"
        run = earlier = self._runs.get(key)
        if run is None or kind == "run.start":
            run = _Run(self._new_id(key, time_ns))
        event = _event_of(kind, row, run.id)
        events = []
        if run is not earlier:
            if earlier is None and len(self._runs) >= _MAX_RUNS:
                earlier = self._runs.pop(next(iter(self._runs)))
            events += earlier.release() if earlier else []
            self._runs[key] = run
        if run.held is not None and run.held.end.turn != row.get("turn"):
            events += run.release()
        if isinstance(event, contexts.TurnEndContext):
            run.held = _joined(run.held, _TurnEnd(event, _tokens(row["data"]), time_ns))
        else:
            events.append(run.stamp(event, time_ns))
        if kind == "run.end" and run.held is None:
            del self._runs[key]
        return events

    def _new_id(self, key: str, time_ns: int) -> str:
        """A resumed session counts its runs from 1 again, so the start's time is part of the id."""
        name = f"{key}-{time_ns // 1_000_000_000}"
        count = self._starts[name] = self._starts.get(name, 0) + 1
        if len(self._starts) > _MAX_RUNS:
            del self._starts[next(iter(self._starts))]
        return name if count == 1 else f"{name}-{count}"


def _kind_of(row: dict[str, Any]) -> str:
    if not isinstance(kind := row["kind"], str):
        raise ValueError(f"kind must be a string, not {type(kind).__name__}")
    if kind == "detection" and isinstance(data := row.get("data"), dict):
        return _DETECTORS.get(str(data.get("detector")), kind)
    return _KINDS.get(kind, kind)


def _event_of(kind: str, row: dict[str, Any], run_id: str) -> LoopEvent:
    if not is_known(kind):
        return contexts.Unknown(kind, row, turn=row.get("turn"), run_id=run_id)
    if not isinstance(row["data"], dict):
        raise ValueError(f"the data of a {row['kind']} row must be an object")
    given: dict[str, Any] = row["data"]
    data = {_FIELDS.get(name, name): value for name, value in given.items()}
    if kind in ("run.start", "gate.decision"):
        data["session_id"] = row["session_id"]
    if kind == "gate.decision":
        verdict = data["verdict"]
        data["verdict"] = _VERDICTS.get(verdict) or _FINER_VERDICTS.get(verdict, verdict)
        data["reason"] = data.get("reason") or (verdict if verdict in _FINER_VERDICTS else "")
        data["time_ns"] = unix_ns(data.get("ts"))
    return event_from(kind, row.get("turn"), run_id, data)


def _tokens(data: dict[str, Any]) -> tuple[int | None, int | None]:
    """The input and output tokens. In loopctl's rows, 0 means that the provider did not say."""
    return data.get("input_tokens") or None, data.get("output_tokens") or None


def _joined(first: _TurnEnd | None, last: _TurnEnd) -> _TurnEnd:
    """Merge two ends of one turn. The durations add up, and the last reported counts win."""
    if first is None:
        return last
    duration_ms = (first.end.duration_ms or 0) + (last.end.duration_ms or 0)
    end = last.end.__replace__(duration_ms=duration_ms)
    return _TurnEnd(end, last.tokens if any(last.tokens) else first.tokens, last.time_ns)
