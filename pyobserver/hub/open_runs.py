"""The file beside a ring in which its producer shows which runs it has open."""

from __future__ import annotations

import fcntl

from pyobserver import _core
from pyobserver._core import ffi, lib
from pyobserver._signals import suppress_own
from pyobserver.hub.folder import RUNS, Address
from pyobserver.hub.segment import Segment


def create_table(address: Address, producer: str) -> _core.Mapping | None:
    """Returns None if it fails. Readers then cannot tell whether they missed a run's end."""
    path = address.path(RUNS, producer)
    with (
        suppress_own(OSError),
        Segment.draft(path, lib.OPEN_RUNS_BYTES, fcntl.LOCK_SH) as file,
    ):
        return file.map_apart()
    return None


class OpenRuns:
    """Answers `run_id in runs`, as of the moment of the question."""

    def __init__(self, table: _core.Mapping) -> None:
        self._table = ffi.from_buffer(table)

    @staticmethod
    def of(address: Address, producer: str) -> OpenRuns | None:
        with suppress_own(OSError), Segment.open(address.path(RUNS, producer)) as file:
            if file.size == lib.OPEN_RUNS_BYTES:
                return OpenRuns(file.map(writable=False))
        return None

    def __contains__(self, run_id: object) -> bool:
        if not isinstance(run_id, str):
            return False
        encoded = run_id.encode("utf-8", "surrogatepass")
        return bool(lib.open_runs_may_have(self._table, encoded, len(encoded)))
