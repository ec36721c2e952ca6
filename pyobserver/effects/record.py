"""One recorded dispatch. It is held in its stored form, so that no reader can change it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from pyobserver.effects.codec import decode, is_error
from pyobserver.effects.values import CutShort, Effect, Failure, Origin, fold

# How a dispatch ended. FOLD means that the answer is the joined items, and is not stored again.
ANSWER, FOLD, ERROR, CUT_SHORT = ENDINGS = ("answer", "fold", "error", "cut_short")


@dataclass(slots=True)
class Stored:
    """A record as JSON values, made by `codec.encode`."""

    id: str
    family: str
    request: Any
    within: str | None = None
    origin: Origin | None = None
    streamed: bool = False
    verbatim: bool = True  # If false, `sent` holds merged items.
    sent: list[Any] = field(default_factory=list)
    at_ms: list[float] = field(default_factory=list)
    ending: str = CUT_SHORT
    answer: Any = None
    returned: Any = None  # What the caller got, if the handler had resolved a different outcome.
    error: Any = None
    published: Any = None

    def yielded(self) -> list[Any]:
        """The items that were yielded: `sent`, without a last error that was raised."""
        was_raised = self.error is not None and self.sent and is_error(self.sent[-1])
        return self.sent[:-1] if was_raised else self.sent


@dataclass(frozen=True, slots=True, repr=False)
class Record:
    """What one dispatch asked and got. Each attribute gives a fresh copy."""

    _stored: Stored

    @property
    def id(self) -> str:
        """Unique in its recording."""
        return self._stored.id

    @property
    def effect(self) -> Effect:
        """What the handler served, after every patch."""
        return Effect(self._stored.family, decode(self._stored.request))

    @property
    def origin(self) -> Origin | None:
        """The provider and model, if the handler named them."""
        return self._stored.origin

    @property
    def items(self) -> list[Any]:
        """What a stream sent, with each error as a `Failure`. Empty without `keep_events`."""
        sent = self._stored.sent if self._stored.verbatim else []
        return [Failure(decode(item)) if is_error(item) else decode(item) for item in sent]

    @property
    def outcome(self) -> Any:
        """The answer or the stream's joined items, or else a `Failure` or a `CutShort`."""
        stored = self._stored
        if stored.ending == ANSWER:
            return decode(stored.answer)
        so_far = fold(decode(stored.yielded())) if stored.streamed else None
        if stored.ending == ERROR:
            return Failure(decode(stored.error), so_far)
        return CutShort(so_far) if stored.ending == CUT_SHORT else so_far

    @property
    def error(self) -> Exception | None:
        """What the handler raised."""
        error: Exception | None = decode(self._stored.error)
        return error

    @property
    def cut_short(self) -> bool:
        """Whether the caller cancelled or stopped reading, or the dispatch is still open."""
        return self._stored.ending == CUT_SHORT

    @property
    def published(self) -> Any:
        """The last output that the handler published, or None."""
        return decode(self._stored.published)

    def __repr__(self) -> str:
        shown = ("id", "effect", "origin", "items", "outcome", "published")
        return f"Record({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"
