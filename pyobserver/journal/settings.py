"""Journal: where a hub keeps its events, and for how long."""

from __future__ import annotations

import math
import numbers
import os
from dataclasses import KW_ONLY, dataclass

from pyobserver._core import lib
from pyobserver._log import logger

# Nanoseconds up to this fit 64 bits, and no process waits that long.
_MAX_SECONDS = 9e9
_LEAST_BYTES = 4096


@dataclass(frozen=True)
class Journal:
    """What `EventHub(journal=...)` takes where a bare folder is not enough.

    `max_bytes` bounds the whole folder and spares nothing. `max_age_s` spares what a consumer has
    not committed. `fsync` is an interval in seconds. A producer that is a whole ring ahead of its
    journal waits for it, until the journal has freed no room for `wait_s` seconds.
    """

    directory: str | os.PathLike[str]
    _: KW_ONLY
    max_bytes: int | None = None
    max_age_s: float | None = None
    fsync: float | None = None
    wait_s: float = 1.0

    def __post_init__(self) -> None:
        # It is made absolute now, so that neither a chdir nor a child process can move it.
        object.__setattr__(self, "directory", journal_path(self.directory))
        if self.max_bytes is not None:
            _check("max_bytes", self.max_bytes, numbers.Integral, "a number of bytes")
            if self.max_bytes < _LEAST_BYTES:
                logger.warning("max_bytes=%d is in bytes, and keeps almost nothing", self.max_bytes)
        if self.max_age_s is not None:
            _check("max_age_s", self.max_age_s, numbers.Real, "a time in seconds")
        if self.fsync is not None:
            _check("fsync", self.fsync, numbers.Real, "an interval in seconds", may_be_zero=True)
        _check("wait_s", self.wait_s, numbers.Real, "a time in seconds", may_be_zero=True)


def _check(
    argument: str, value: float, kind: type, meaning: str, may_be_zero: bool = False
) -> None:
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(f"{argument} must be {meaning}, not {value!r:.40}")
    if math.isnan(value) or value < 0 or (value == 0 and not may_be_zero):
        least = "0 or more" if may_be_zero else "above 0"
        raise ValueError(f"{argument} must be {meaning}, {least}, not {value!r:.40}")


def journal_path(directory: str | os.PathLike[str]) -> str:
    if not isinstance(directory, str | os.PathLike):
        raise TypeError(f"a journal's directory must be a path, not {type(directory).__name__}")
    if not (given := os.fsdecode(directory)) or "\0" in given:
        raise ValueError(f"a journal's directory must be a path, such as 'runs', not {given!r:.80}")
    path = os.path.abspath(os.path.expanduser(given))
    if len(os.fsencode(path)) >= lib.JOURNAL_MAX_FOLDER_BYTES:
        raise ValueError(f"a journal's path must be under {lib.JOURNAL_MAX_FOLDER_BYTES:,} bytes")
    return path


def native_settings(journal: Journal) -> dict[str, int]:
    """The fields of a `struct journal_settings`."""
    return {
        "max_bytes": min(int(journal.max_bytes or 0), 2**62),
        "max_age_ns": _to_ns(journal.max_age_s or 0),
        "fsync_ns": -1 if journal.fsync is None else _to_ns(journal.fsync),
    }


def _to_ns(seconds: float) -> int:
    return math.ceil(min(seconds, _MAX_SECONDS) * 1e9)
