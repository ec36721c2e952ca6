"""What can go wrong in loading and replaying."""

from __future__ import annotations

from pyobserver.effects.values import Effect


class RecordingError(ValueError):
    """A file is not a recording, is damaged, or was written by a newer version."""


class ReplayMismatch(Exception):
    """No record answers `effect`. `path` is where it first differs from the record `nearest`."""

    def __init__(
        self,
        message: str,
        effect: Effect | None = None,
        nearest: str | None = None,
        path: str | None = None,
    ) -> None:
        super().__init__(message)
        self.effect = effect
        self.nearest = nearest
        self.path = path


class ReplayCutShort(Exception):
    """The replay asked for more than was recorded, since the recorded caller had stopped early."""
