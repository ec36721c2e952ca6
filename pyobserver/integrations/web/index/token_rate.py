"""Output tokens for each second, of all runs."""

from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import Any

import pyobserver as po
from pyobserver.integrations.web.index.documents import Data
from pyobserver.runs import as_amount

_WINDOW_S = 120
_KEPT_SECONDS = 8 * _WINDOW_S
# A reply that never gets a usage is forgotten after this many newer ones.
_MAX_REPLIES = 10_000
_SECOND_NS = 10**9
_BEGINNINGS = (po.TurnStartContext, po.AttemptResetContext)


@dataclass(slots=True)
class _Reply:
    """`tokens` are those of its deltas. Until the first of them, `began_ns` is a guess."""

    began_ns: int
    ended_ns: int | None = None
    tokens: int = 0


class TokenRate:
    """A delta counts as one token, or as its token ids, until the provider's own count comes.

    What the deltas fell short of that count is spread over the time of the reply.
    """

    def __init__(self) -> None:
        self._by_second: dict[int, float] = collections.defaultdict(float)
        self._replies: collections.OrderedDict[object, _Reply] = collections.OrderedDict()

    def add(self, batch: list[po.ObservedEvent]) -> None:
        text, by_second, replies = po.TextDeltaContext, self._by_second, self._replies
        for seen in batch:
            event: Any = seen.event
            if (kind := type(event)) is text or kind is po.ThinkingDeltaContext:
                reply = replies.get(_key(seen))
                if reply is None or not reply.tokens:
                    reply = replies[_key(seen)] = _Reply(seen.time_ns)
                reply.tokens += (tokens := (kind is text and len(event.token_ids)) or 1)
                by_second[seen.time_ns // _SECOND_NS] += tokens
            elif kind in _BEGINNINGS:
                replies[_key(seen)] = _Reply(seen.time_ns)
            elif kind is po.StreamContext:
                self._end_reply(seen, event)
            elif kind is po.UsageContext:
                self._add_usage(seen, event)
        while len(replies) > _MAX_REPLIES:
            replies.popitem(last=False)
        if len(by_second) > 2 * _KEPT_SECONDS:
            for second in sorted(by_second)[:-_KEPT_SECONDS]:
                del by_second[second]

    def _end_reply(self, seen: po.ObservedEvent, event: po.StreamContext) -> None:
        reply = self._replies.setdefault(_key(seen), _Reply(seen.time_ns))
        reply.ended_ns = seen.time_ns
        if not reply.tokens and (whole_ms := as_amount(event.duration_ms)) is not None:
            streamed_ms = whole_ms - (as_amount(event.first_token_ms) or 0)
            reply.began_ns = seen.time_ns - int(streamed_ms) * 10**6

    def _add_usage(self, seen: po.ObservedEvent, event: po.UsageContext) -> None:
        reply = self._replies.pop(_key(seen), None) or _Reply(seen.time_ns)
        if (rest := (as_amount(event.output_tokens) or 0) - reply.tokens) > 0:
            last = (reply.ended_ns or seen.time_ns) // _SECOND_NS
            seconds = max(last - reply.began_ns // _SECOND_NS, 0) + 1
            for age in range(min(seconds, _WINDOW_S)):
                self._by_second[last - age] += rest / seconds

    def report(self, now_ns: int) -> Data:
        """The last two minutes, or if those had no token, the last two that had."""
        now, by_second = now_ns // _SECOND_NS, self._by_second
        # A producer whose clock is ahead must not hide the others.
        latest = max([one for one in by_second if one <= now] or by_second, default=now)
        is_live = now - _WINDOW_S <= latest <= now
        # The present second is still being counted.
        end = now if is_live else latest + 1
        points = [
            {"at": 1000 * second, "tokens": round(by_second.get(second, 0), 3)}
            for second in range(end - _WINDOW_S, end)
        ]
        return {
            "step_ms": 1000,
            "points": points,
            "now": points[-1]["tokens"] if is_live else None,
            "peak": max(point["tokens"] for point in points),
        }


def _key(seen: po.ObservedEvent) -> object:
    return seen.run_id or seen.producer, seen.turn
