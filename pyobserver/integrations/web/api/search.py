"""Searches the text of runs, newest first, for a short while at a time."""

from __future__ import annotations

import asyncio
import bisect
import contextlib
import itertools
import operator
import time
from collections.abc import Iterable

from pyobserver.integrations.web.index.database import Where, decode
from pyobserver.integrations.web.index.documents import Data
from pyobserver.integrations.web.index.run_index import RunIndex
from pyobserver.integrations.web.index.run_table import text_pieces
from pyobserver.runs.internal import texts_in

# An answer comes sooner if it has something to show. The event loop turns after each slice.
_SLICE_S, _WITH_RESULTS_S, _LONGEST_S = 0.005, 0.03, 0.1
_CONTEXT_CHARS = 60


async def search(
    index: RunIndex, wanted: str, where: Where, before: str | None, limit: int
) -> tuple[list[Data], int, str | None]:
    """The runs found, how many were searched, and the key to go on from, if any are left."""
    wanted, began, searched = wanted.casefold(), time.monotonic(), 0
    found: list[Data] = []
    while True:
        slice_end = time.monotonic() + _SLICE_S
        head, tail = "key, piece FROM runs LEFT JOIN texts USING (key)", "ORDER BY key DESC"
        with contextlib.closing(index.database.select(head, where.before(before), tail)) as rows:
            for before, pieces in itertools.groupby(rows, operator.itemgetter(0)):
                searched += 1
                if text := _text_with(index, pieces, wanted):
                    match = _match(text, wanted) | {"turn": _turn_with(index, before, wanted)}
                    found.append(index.runs.summary(before) | {"match": match})
                if len(found) == limit or time.monotonic() > slice_end:
                    break
            else:
                return found, searched, None
        if len(found) == limit or slice_end - began > (_WITH_RESULTS_S if found else _LONGEST_S):
            return found, searched, before
        await asyncio.sleep(0)


def _text_with(index: RunIndex, pieces: Iterable[tuple[str, bytes | None]], wanted: str) -> str:
    """The first piece of a run's text that has it, or "". An open run has no stored pieces."""
    for key, stored in pieces:
        run = index.open_run(key) if stored is None else None
        for text in text_pieces(run) if run else [decode(stored or b"")]:
            if wanted in text.casefold():
                return text
    return ""


def _turn_with(index: RunIndex, key: str, wanted: str) -> int | None:
    """The index of the first turn that shows it."""
    for turn in (index.document(key) or {}).get("turns", ()):
        request = turn["request"] or {}
        values = [turn["query"], turn["error"], turn["attempts"], request.get("system")]
        values += [one["content"] for one in request.get("messages", ())]
        values += [one[name] for one in turn["replies"] for name in ("text", "thinking")]
        values += [one[name] for one in turn["calls"] for name in ("tool", "input", "output")]
        if any(wanted in text.casefold() for text in texts_in(values)):
            return int(turn["index"])
    return None


def _match(texts: str, wanted: str) -> Data:
    """The first place where it occurs within one of the texts, with what stands around it."""
    text = next((one for one in texts.split("\0") if wanted in one.casefold()), texts)
    start = (folded := text.casefold()).find(wanted)
    end = start + len(wanted)
    if len(folded) != len(text):
        # Folding has made some characters longer, as it makes "ss" of "ß".
        places = range(len(text) + 1)
        start = bisect.bisect_right(places, start, key=lambda at: len(text[:at].casefold())) - 1
        end = bisect.bisect_left(places, end, key=lambda at: len(text[:at].casefold()))
    around = text[max(start - _CONTEXT_CHARS, 0) : start], text[end : end + _CONTEXT_CHARS]
    return {"before": around[0], "text": text[start:end], "after": around[1]}
