"""A background job, whose reply may be read more than once and is billed once."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, ClassVar

from pyobserver.events.contexts import UsageContext
from pyobserver.streams.failures import PENDING
from pyobserver.streams.fold import Fold, Usage


class BackgroundJob:
    """Pass one as `job=` to each read of a job's reply, so that no token is reported twice.

    A job of Responses or Interactions goes on when its stream drops, and its finished reply then
    repeats the usage that the stream had shown. Each read updates `id` and `is_finished`.
    """

    PENDING: ClassVar[tuple[str, ...]] = PENDING

    def __init__(self, id: str = "") -> None:
        self.id = id
        self.is_finished = False
        self._told: list[UsageContext] = []

    def _untold(self, fold: Fold, usages: list[UsageContext]) -> list[UsageContext]:
        """Note how far a read has come, and return the part of its usage that is new."""
        self.id, self.is_finished = fold.job_id or self.id, fold.saw_last_event
        if rest := beyond(usages, self._told):
            self._told = usages
        return rest


def beyond(usages: list[UsageContext], told: list[UsageContext]) -> list[UsageContext]:
    """What running totals hold beyond the earlier ones that were reported."""
    return list(filter(None, itertools.starmap(_beyond, itertools.zip_longest(usages, told))))


def _beyond(whole: UsageContext | None, told: UsageContext | None) -> UsageContext | None:
    if whole is None or told is None:
        return whole
    rest: dict[str, Any] = {}
    for name in (*Usage._fields, "cost"):
        amount = getattr(whole, name)
        rest[name] = amount and max(amount - (getattr(told, name) or 0), 0)
    return dataclasses.replace(whole, **rest) if any(rest.values()) else None
