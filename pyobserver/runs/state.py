"""The state of a run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pyobserver.events import jsontext
from pyobserver.events.contexts import RunEndContext, TurnEndContext
from pyobserver.host.handles import CANCELLED
from pyobserver.runs.calls import CallIndex, CallState
from pyobserver.runs.record import full_record
from pyobserver.runs.requests import Request
from pyobserver.runs.texts import texts_in
from pyobserver.runs.turns import TurnState
from pyobserver.runs.usage import Usage, sum_costs

OUTCOMES = ("running", "success", "failure", "cancelled", "lost")


@dataclass(eq=False, slots=True)
class ProducerState:
    """What a tracker knows of a producer. `is_whole` says that it has seen all of its events."""

    name: str
    is_whole: bool
    missed: int = 0


@dataclass(eq=False, slots=True)
class RunState:
    """One run. `started_ns` is None if its start was not seen, and `ended_ns` if its end was not.

    `producer` is that of its start, or else of its first event, which came at `first_ns`.
    A lost run that `was_given_up` only made room under `max_open`, and may go on.
    """

    id: str
    producer: str
    first_ns: int
    outcome: str = "running"
    session_id: str | None = None
    parent_run_id: str | None = None
    metadata: Any = None
    error: str | None = None
    stop_reason: str | None = None
    started_ns: int | None = None
    ended_ns: int | None = None
    duration_ms: float | None = None
    total_turns: int | None = None
    calls: list[CallState] = field(default_factory=list, repr=False)
    note: Any = field(default=None, repr=False)
    was_given_up: bool = field(default=False, repr=False)
    _turns: dict[int, TurnState] = field(default_factory=dict, repr=False)
    # The sums of the turns that a tracker without history has let go.
    _forgotten: TurnState | None = field(default=None, repr=False)
    _reported_ms: float | None = field(default=None, repr=False)
    _index: CallIndex | None = field(default=None, repr=False)
    _request: Request | None = field(default=None, repr=False)
    _trim_at: int = field(default=0, repr=False)
    _shown_id: str | None = field(default=None, repr=False)
    # We have seen all of its producer's events and no start, so another producer will send that.
    _awaits_start: bool = field(default=False, repr=False)
    # What each of its producers had lost before the run, and the total once it has ended.
    _missed_before: dict[ProducerState, int] = field(default_factory=dict, repr=False)
    _missed: int = field(default=0, repr=False)

    @property
    def turns(self) -> list[TurnState]:
        return [turn for _, turn in sorted(self._turns.items())]

    @property
    def query(self) -> str:
        """That of the first turn which has one."""
        return next((turn.query for turn in self.turns if turn.query), "")

    def texts(self) -> Iterator[str]:
        """All that a search looks through, in no particular order."""
        values: list[Any] = [self.id, self.session_id, self.metadata, self.error]
        for turn in self._turns.values():
            values += turn.query, turn.error, turn.model, turn.failed_attempts
            values += [[reply["text"], reply["thinking"]] for reply in turn.replies]
            values += [[one._event.system, one._event.messages] for one in turn._requests]
        for call in self.calls:
            values += call.tool, call.input, call.output, [one.reason for one in call.decisions]
        return texts_in(values)

    def _summands(self) -> list[TurnState]:
        return [*self._turns.values(), *filter(None, [self._forgotten])]

    @property
    def usage(self) -> Usage:
        total = Usage()
        for turn in self._summands():
            total.add(turn.usage)
        return total

    @property
    def missed(self) -> int:
        """The events, of any run, that its producers lost while it was open."""
        since = (one.missed - before for one, before in list(self._missed_before.items()))
        return self._missed + sum(since)

    @property
    def cost(self) -> float | None:
        """In US dollars, of the model calls that can be priced. None if none can."""
        return sum_costs(turn.cost for turn in self._summands())

    @property
    def unpriced_calls(self) -> int:
        """The model calls that `cost` leaves out, for want of a price or of their usage."""
        return sum(turn.unpriced_calls for turn in self._summands())

    @property
    def calls_without_usage(self) -> int:
        return sum(turn.calls_without_usage for turn in self._summands())

    def to_json(self) -> str:
        """Its record in `trajectory.jsonl`, on one line, with cost, requests and outcomes too."""
        return jsontext.dumps(full_record(self)).decode()

    @staticmethod
    def outcome_of(end: RunEndContext | TurnEndContext) -> str:
        """What the end of a run or a turn means. Only a `RunFeed` makes one that says `lost`."""
        if end.success:
            return "success"
        return end.stop_reason if end.stop_reason in (CANCELLED, "lost") else "failure"
