"""A handler that answers from a recording."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any, Literal

from pyobserver.effects import matching
from pyobserver.effects.codec import decode, encode_request
from pyobserver.effects.credentials import masked_again
from pyobserver.effects.dispatch import Dispatch
from pyobserver.effects.errors import ReplayCutShort, ReplayMismatch
from pyobserver.effects.record import ANSWER, CUT_SHORT, Record
from pyobserver.effects.recording import Recording, records_lock
from pyobserver.effects.redacting import redacted_request
from pyobserver.effects.values import Effect
from pyobserver.events.jsontext import dumps
from pyobserver.redaction.cleaning import REDACTED

_MAX_LISTED = 10

_Comparison = Callable[[Record], list[matching.Difference]]


class Replayer:
    """Answers each effect with a record, once. Threads and tasks may share it.

    With `match="request"` calls may come in any order, and equal ones get their records in the
    recorded order. With `match="order"` only the family must agree. `ignore` names fields that do
    not count, such as `"metadata.user"` or `"messages.*.id"`. With `pace` a stream's items come at
    their recorded times. A call that no record matches raises `ReplayMismatch`, which is also kept
    in `mismatches`.
    """

    def __init__(
        self,
        recording: Recording,
        *,
        match: Literal["request", "order"] = "request",
        ignore: Iterable[str] = (),
        pace: bool = False,
    ) -> None:
        if not isinstance(recording, Recording):
            raise TypeError(f"expected a Recording, such as Recording.load(path): {recording!r}")
        if match not in ("request", "order"):
            raise ValueError(f"match must be 'request' or 'order', not {match!r}")
        self.mismatches: list[ReplayMismatch] = []
        self._by_order = match == "order"
        self._ignored = matching.parse_ignored(ignore)
        self._pace = pace
        self._censor, self._is_redacted = recording._censor, recording._is_redacted
        self._records = recording.records
        self._used: set[str] = set()
        self._waiting: dict[object, deque[Record]] = {}
        # A replayed handler does not run, so the calls that it made are not expected again.
        self._by_rank = sorted(self._records, key=lambda record: record._stored.within is not None)
        for record in self._by_rank:
            stored = record._stored
            if stored.within is None or not self._by_order:
                key = self._key(stored.family, masked_again(stored.family, stored.request))
                self._waiting.setdefault(key, deque()).append(record)

    @property
    def unused(self) -> list[Record]:
        """The records not yet replayed, except those made inside another record's handler."""
        return [r for r in self._records if r.id not in self._used and r._stored.within is None]

    def assert_all_used(self) -> None:
        """Raise AssertionError, naming them, if records are `unused`."""
        if unused := self.unused:
            lines = [
                f"record {stored.id}: {stored.family} {dumps(stored.request).decode()[:200]}"
                for stored in (record._stored for record in unused[:_MAX_LISTED])
            ]
            raise AssertionError("\n  ".join([f"{len(unused)} unused records:", *lines]))

    def __call__(self, effect: Effect, dispatch: Dispatch) -> Any:
        record = self._take(effect, dispatch._world._remask)
        stored = record._stored
        if stored.origin is not None:
            dispatch.origin(*stored.origin)
        if stored.published is not None:
            dispatch.publish(record.published)
        if not dispatch.streamed:
            if stored.returned is not None:
                dispatch.resolve(record.outcome)
                return decode(stored.returned)
            _raise_ending(record, dispatch)
            return record.outcome
        if not self._pace:
            return _play(record, dispatch)
        due = [time.monotonic() + at_ms / 1000 for at_ms in stored.at_ms]
        return (_paced_async if dispatch.is_async else _paced)(_play(record, dispatch), due)

    def _key(self, family: str, request: Any) -> object:
        if self._by_order:
            return None
        return family, dumps(matching.without(request, self._ignored), sort_keys=True)

    def _redacted(self, family: str, request: Any) -> Any:
        return request if self._censor is None else redacted_request(family, request, self._censor)

    def _take(self, effect: Effect, remask: Callable[[Any], Any]) -> Record:
        family, given = effect.family, encode_request(effect.request)
        request = self._redacted(family, given)
        key = self._key(family, request)

        def differences(record: Record) -> list[matching.Difference]:
            stored = self._redacted(family, remask(record._stored.request))
            return self._differences(stored, request, given)

        with records_lock:
            waiting = self._waiting.get(key)
            while waiting and waiting[0].id in self._used:
                waiting.popleft()
            if waiting:
                record = waiting[0] if waiting[0]._stored.family == family else None
            else:
                record = None if self._by_order else self._search(family, differences)
            if record is not None:
                self._used.add(record.id)
                return record
            mismatch = self._explain(effect, differences, waiting)
            self.mismatches.append(mismatch)
        raise mismatch

    def _differences(self, stored: Any, request: Any, given: Any) -> list[matching.Difference]:
        """The differences that redaction does not explain.

        `given` is `request` before redaction.
        """
        sides = (matching.without(side, self._ignored) for side in (stored, request))
        found = list(matching.differences(*sides))
        # Without the redactor we cannot know what a "[redacted]" replaced, so anything fits there.
        if self._is_redacted and self._censor is None:
            found = [one for one in found if not matching.fits(one.recorded, one.asked)]
        # A request may quote a replayed answer, and so have "[redacted]" where the recorded request
        # had the secret.
        if self._is_redacted and found and REDACTED.encode() in dumps(given):
            found = [one for one in found if not matching.fits(one.asked, one.recorded)]
        return found

    def _search(self, family: str, differences: _Comparison) -> Record | None:
        """Compare with every record, to find one that matches only when masked as this call was."""
        left = (r for r in self._by_rank if r._stored.family == family and r.id not in self._used)
        fitting = (record for record in left if not differences(record))
        if not self._is_redacted:
            return next(fitting, None)
        # If several fit, take the longest, since more of it matched as text and less as
        # "[redacted]".
        return max(fitting, key=lambda record: len(dumps(record._stored.request)), default=None)

    def _explain(
        self, effect: Effect, differences: _Comparison, waiting: deque[Record] | None
    ) -> ReplayMismatch:
        lead = f"no record for this {effect.family!r} call"
        if waiting:
            stored = waiting[0]._stored
            cause = f"the next record, {stored.id}, is of family {stored.family!r}"
            return ReplayMismatch(f"{lead}: {cause}", effect, stored.id)
        if waiting is not None and self._by_order:
            return ReplayMismatch(f"{lead}: every record has been replayed already", effect)
        nearest = min(
            (record for record in self._records if record._stored.family == effect.family),
            key=lambda record: (matching.distance(differences(record)), record.id in self._used),
            default=None,
        )
        if nearest is None:
            return ReplayMismatch(f"{lead}: the recording has none of that family", effect)
        if (first := next(iter(differences(nearest)), None)) is None:
            cause = "every record of this request has been replayed already"
            return ReplayMismatch(f"{lead}: {cause}", effect)
        message = f"{lead}: the nearest, record {nearest.id}, first differs at {first}"
        return ReplayMismatch(message, effect, nearest.id, first.path)


def _play(record: Record, dispatch: Dispatch) -> Iterator[Any]:
    stored = record._stored
    items = stored.yielded()
    if stored.ending == ANSWER and not (stored.streamed and stored.verbatim):
        items = [stored.answer]
    for item in items[:-1]:
        yield decode(item)
    if stored.ending == ANSWER:
        dispatch.resolve(record.outcome)
    yield from map(decode, items[-1:])
    _raise_ending(record, dispatch)


def _raise_ending(record: Record, dispatch: Dispatch) -> None:
    stored = record._stored
    if stored.error is not None:
        raise decode(stored.error)
    if stored.ending == CUT_SHORT:
        # Ending quietly would pass off a part of the answer as the whole.
        dispatch.resolve(record.outcome)
        raise ReplayCutShort(
            f"record {stored.id} was cut short here: its caller was cancelled or stopped reading. "
            "Record it again to get the rest"
        )


def _paced(items: Iterator[Any], due: list[float]) -> Iterator[Any]:
    for moment in due:
        time.sleep(max(0.0, moment - time.monotonic()))
        yield from itertools.islice(items, 1)
    yield from items


async def _paced_async(items: Iterator[Any], due: list[float]) -> AsyncIterator[Any]:
    import asyncio

    for moment in due:
        await asyncio.sleep(moment - time.monotonic())
        for item in itertools.islice(items, 1):
            yield item
    for item in items:
        yield item
