"""Observers that notice an agent repeating its tool calls or its replies."""

from __future__ import annotations

import hashlib
import itertools
import json
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from pyobserver import (
    ConvergenceDetectedContext,
    EventKind,
    LoopDetectedContext,
    ObservedEvent,
    ObserverHost,
    ResponseContext,
    ToolCallReceivedContext,
    ToolPreContext,
    to_json_value,
)
from pyobserver.integrations._run_watcher import (
    BOUNDARIES,
    RunWatcher,
    check_fraction,
    check_whole_number,
)
from pyobserver.runs import CallState, RunState

__all__ = ["ConvergenceDetector", "LoopDetector", "text_similarity"]

# Thai, Lao, kana and Han put no spaces between words, so each character stands for one.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|[^\s.,;:!?\u3001\u3002\uff01\uff0c\uff1f]")


@dataclass
class _RecentCalls:
    recent: deque[tuple[str, bytes]]
    # For each length of cycle, how many calls in a row were the same as the call one cycle before.
    streaks: Counter[int] = field(default_factory=Counter)


class LoopDetector(RunWatcher[_RecentCalls]):
    """Emits `loop.detected` when a run makes one call `repetitions` times in a row.

    Calls are the same if tool and input are. A cycle of up to `max_cycle` calls counts too. Each
    streak is reported once, to `host`, and `pattern` names its tools.
    """

    only_kinds = (
        *(EventKind.TOOL_RECEIVED, EventKind.TOOL_CALL),
        *(EventKind.GATE_DECISION, EventKind.TOOL_RESULT, *BOUNDARIES),
    )
    _folded = frozenset(only_kinds) - {EventKind.TURN_START}

    def __init__(self, host: ObserverHost, repetitions: int = 3, *, max_cycle: int = 8) -> None:
        super().__init__(host)
        check_whole_number("repetitions", repetitions, 2)
        check_whole_number("max_cycle", max_cycle, 1)
        self._repetitions = repetitions
        self._max_cycle = max_cycle

    def _new_state(self, run: RunState, seen: ObservedEvent) -> _RecentCalls:
        return _RecentCalls(deque(maxlen=self._max_cycle))

    def _conclude(
        self, state: _RecentCalls, seen: ObservedEvent, call: CallState | None
    ) -> Iterator[LoopDetectedContext]:
        # A loop may report a call when it is asked for, when it is run, or both. The first counts.
        event = seen.event
        if not call or call.note or not isinstance(event, ToolCallReceivedContext | ToolPreContext):
            return
        call.note = True
        text = json.dumps(to_json_value(event.input), sort_keys=True)
        latest = event.tool, hashlib.sha256(text.encode()).digest()
        streaks = state.streaks
        for length, earlier in enumerate(reversed(state.recent), 1):
            streaks[length] = streaks[length] + 1 if earlier == latest else 0
        state.recent.append(latest)
        for length, streak in streaks.items():
            if streak == length * (self._repetitions - 1) and not _repeats_shorter(streaks, length):
                pattern = " -> ".join(tool for tool, _ in list(state.recent)[-length:])
                yield LoopDetectedContext(
                    pattern, self._repetitions, turn=event.turn, run_id=seen.run_id
                )


def _repeats_shorter(streaks: Counter[int], length: int) -> bool:
    """Whether the cycle of this length is only a shorter cycle repeated."""
    return any(length % part == 0 and streaks[part] >= length - part for part in range(1, length))


def text_similarity(first: str, second: str) -> float:
    """The share of pairs of neighbouring words that two texts have in common, from 0 to 1.

    Case, spacing and the marks that end a clause are ignored. It takes linear time.
    """
    ours, theirs = _word_pairs(first), _word_pairs(second)
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


def _word_pairs(text: str) -> Counter[tuple[str, str]]:
    return Counter(itertools.pairwise(["", *_WORD.findall(text.casefold()), ""]))


@dataclass
class _Replies:
    last: str = ""
    alike: int = 1


class ConvergenceDetector(RunWatcher[_Replies]):
    """Emits `convergence.detected` when `responses` replies in a row are each like the one before.

    Two texts are alike if `similarity` gives at least `threshold`. Replies without text, and those
    that failed, are passed over. Each streak is reported once, to `host`, with `action`.
    """

    only_kinds = (EventKind.RESPONSE, *BOUNDARIES)
    _shares_state = False  # Otherwise a slow `similarity` would hold up other runs.

    def __init__(
        self,
        host: ObserverHost,
        responses: int = 3,
        *,
        threshold: float = 0.9,
        similarity: Callable[[str, str], float] = text_similarity,
        action: str = "warn",
    ) -> None:
        super().__init__(host)
        check_whole_number("responses", responses, 2)
        check_fraction("threshold", threshold)
        if not callable(similarity):
            raise TypeError(f"similarity must be a function of two texts, not {similarity!r}")
        self._responses = responses
        self._threshold = threshold
        self._similarity = similarity
        self._action = action

    def _new_state(self, run: RunState, seen: ObservedEvent) -> _Replies:
        return _Replies()

    def _conclude(
        self, state: _Replies, seen: ObservedEvent, call: CallState | None
    ) -> Iterator[ConvergenceDetectedContext]:
        reply = seen.event
        if not isinstance(reply, ResponseContext) or not (reply.text or "").strip():
            return
        if reply.stop_reason in ("error", "cancelled"):
            return
        last, state.last = state.last, reply.text
        similarity = float(self._similarity(last, reply.text)) if last else 0.0
        state.alike = state.alike + 1 if similarity >= self._threshold else 1
        if state.alike == self._responses:
            yield ConvergenceDetectedContext(
                similarity=similarity, action=self._action, turn=reply.turn, run_id=seen.run_id
            )
