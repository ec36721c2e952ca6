"""The state of a tool call, and which call an event belongs to."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from pyobserver.events import jsontext
from pyobserver.events.contexts import GateDecisionContext
from pyobserver.host.handles import INTERRUPTED, UNFINISHED

# The stages that a call has been through, as bits. A `response` asks, and a gate concludes.
ASKED, RECEIVED, STARTED, RULED, ANSWERED, CONCLUDED, FINISHED = (1 << bit for bit in range(7))
REQUESTED = ASKED | RECEIVED
_OVER = CONCLUDED | FINISHED

AUDITED_OUTCOMES = ("ok", "error", "refused", "stopped", "waiting", "running", "unfinished")
"""Each `outcome` of a call, except that of one which was only requested."""

_LAST_WORDS = dict.fromkeys(("denied", "rejected", "policy_failed"), "refused")
_LAST_WORDS |= {"executed": "ok", "failed": "error", "stopped": "stopped"}
_ENDINGS = ("executed", "failed", "stopped")
VERDICT_STAGES = dict.fromkeys(_LAST_WORDS, CONCLUDED) | {"confirmed": ANSWERED}
# When many calls share an id, only this many of the oldest open and of the newest are ranked.
_WINDOW = 16


@dataclass(eq=False, slots=True)
class CallState:
    """One tool call. `began_ns` is when the loop took it up, and `note` is for your own use."""

    call_id: str
    tool: str
    turn: int | None
    producer: str
    input: Any = None
    output: Any = None
    is_error: bool | None = None
    stop_reason: str | None = None
    duration_ms: float | None = None
    began_ns: int | None = None
    decisions: list[GateDecisionContext] = field(default_factory=list)
    note: Any = field(default=None, repr=False)
    # Events find their call by these, since the fields above may have been redacted or left out.
    _key: str = field(default="", repr=False)
    _tool: str = field(default="", repr=False)
    _input: int | None = field(default=None, repr=False)
    _verdict: str = field(default="", repr=False)
    _stages: int = field(default=0, repr=False)
    _latest_ns: int = field(default=0, repr=False)
    _cut_short: str = field(default="", repr=False)
    _reported_ms: float | None = field(default=None, repr=False)
    # The ids of its run and of that run's session, once an `Audit` has it.
    _run: tuple[str, str] | None = field(default=None, repr=False)

    @property
    def outcome(self) -> str:
        """requested, waiting, running, ok, error, refused, stopped or unfinished."""
        word = _LAST_WORDS.get(self._verdict)
        if not self._stages & FINISHED:
            if not self._stages & ~REQUESTED:
                return "requested"
            is_asking = self._verdict == "confirmation_requested"
            return word or self._cut_short or ("waiting" if is_asking else "running")
        if self.stop_reason == INTERRUPTED:
            return "waiting"
        if not self.is_error and self.stop_reason != UNFINISHED:
            return "ok"
        if word in ("refused", "stopped"):
            return word
        return UNFINISHED if self.stop_reason == UNFINISHED else "error"

    @property
    def rulings(self) -> list[GateDecisionContext]:
        """The decisions that say why it ran or did not, without the one that says how it ended."""
        first, later = self.decisions[:1], self.decisions[1:]
        return first + [one for one in later if one.verdict not in _ENDINGS]

    @property
    def has_failed(self) -> bool:
        """Whether its result is an error, such as a refusal. A pause is none."""
        return bool(self.is_error) and self.stop_reason != INTERRUPTED

    @property
    def is_over(self) -> bool:
        """Whether no more of it is to be expected."""
        # A gate's own audit file has decisions, but neither starts nor results.
        is_concluded = self._stages & (CONCLUDED | STARTED) == CONCLUDED
        return bool(self._stages & FINISHED or is_concluded or self._cut_short)


def fingerprint(given: object) -> int:
    """Stands for an input in comparisons, so that the input itself need not be held."""
    return hash(jsontext.dumps(given, sort_keys=True))


@dataclass(slots=True)
class Step:
    """One event of a call. `detail` is a verdict, a start's input, or a request's fingerprint."""

    stage: int
    key: str
    call_id: str
    tool: str
    turn: int | None
    time_ns: int
    detail: Any
    follows_loss: bool

    def rank(self, call: CallState) -> tuple[int, ...] | None:
        """How well the event fits the call, where least is best. None if it is another's."""
        stage, stages, is_other_tool = self.stage, call._stages, call._tool != self.tool
        is_other_turn = call.turn != self.turn
        is_near = not is_other_turn or call.turn is None or self.turn is None
        fits: object
        if stage & REQUESTED:
            is_same = self.detail is None or call._input in (None, self.detail)
            # The very same request before it is taken up is a retried reply, or a second tap.
            is_said_again = self.call_id and is_same and not stages & ~REQUESTED
            fits = is_said_again if stages & stage else is_same or not stages & _OVER
            # A resumed run ends its paused call in no turn, and a later reply may reuse the id.
            is_later = is_other_turn and stages & _OVER and self.time_ns > call._latest_ns
            fits = fits and is_near and not is_other_tool and not is_later
            return (stages & stage, is_other_turn, not is_same) if fits else None
        if stage == STARTED:
            # A hub keeps no order between producers, so a result may be read before its start.
            fits = not stages & STARTED and (not stages & _OVER or self.time_ns < call._latest_ns)
            return (stages & _OVER, is_other_turn, is_other_tool) if fits and is_near else None
        if is_other_tool and not is_near:
            return None
        if not stages & (FINISHED if stage == FINISHED else _OVER):
            # Where starts are not recorded, only the same ruling again shows another call.
            if not stages & STARTED and stage == RULED and call._verdict == self.detail:
                return None
            is_due = stages & CONCLUDED if stage == FINISHED else self._is_next_verdict(call)
            return 0, is_other_turn, is_other_tool, not stages & ~REQUESTED, not is_due
        if stage == FINISHED:
            fits = call.stop_reason is not None
        else:
            fits = is_near and not stages & CONCLUDED and (stage == CONCLUDED or not call._verdict)
        # Only a new start makes another call, but after a loss that start may be missing.
        is_repeat = is_near and self.call_id and stages & STARTED and not self.follows_loss
        return (
            (1 if fits else 2, -call._latest_ns)
            if (fits or is_repeat) and not is_other_tool
            else None
        )

    def choose(self, calls: list[CallState]) -> CallState:
        """Of calls that fit equally well, the oldest, unless a start has another's input."""
        # A retried reply may use an id again. Calls without an id pair up in order.
        if len(calls) > 1 and self.stage == STARTED and self.call_id and self.detail is not None:
            own = fingerprint(self.detail)
            return next((call for call in calls if call._input == own), calls[0])
        return calls[0]

    def _is_next_verdict(self, call: CallState) -> bool:
        if self.detail in ("confirmed", "rejected"):
            return call._verdict == "confirmation_requested"
        if self.detail in ("executed", "failed"):
            return call._verdict in ("allowed", "confirmed")
        return self.detail == "stopped" or not call._verdict


class CallIndex:
    """The calls of one run by id. Finding one takes the same time however many share an id."""

    __slots__ = ("_lists", "_passed")

    def __init__(self, calls: Iterable[CallState] = ()) -> None:
        self._lists: dict[object, list[CallState]] = {}
        self._passed: dict[tuple[object, int], int] = {}
        for call in calls:
            self.add(call)

    def add(self, call: CallState) -> None:
        self._lists.setdefault(call._key, []).append(call)
        self._lists.setdefault((call._key, call.turn), []).append(call)

    def find(self, step: Step) -> CallState | None:
        if (calls := self._lists.get(key := step.key)) is None:
            return None
        if len(calls) > _WINDOW:
            calls = self._likely((key, step.turn), step.stage) + self._likely(key, step.stage)
        best: list[CallState] = []
        best_rank = None
        for call in calls:
            if (rank := step.rank(call)) is None:
                continue
            if best_rank is None or rank < best_rank:
                best, best_rank = [call], rank
            elif rank == best_rank and call not in best:
                best.append(call)
        return step.choose(best) if best else None

    def _likely(self, key: object, stage: int) -> list[CallState]:
        calls, first = self._lists.get(key, []), self._passed.get((key, stage), 0)
        beyond = stage if stage & (REQUESTED | FINISHED) else stage | _OVER
        while first < len(calls) and calls[first]._stages & beyond:
            first += 1
        self._passed[key, stage] = first
        return calls[first : first + _WINDOW] + calls[-_WINDOW:]
