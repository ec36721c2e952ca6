"""The rows of audited calls."""

from __future__ import annotations

from collections.abc import Collection

from pyobserver import ObservedEvent
from pyobserver.integrations.web.index.database import (
    Database,
    Where,
    encode,
    marks,
    pack,
    unpack,
)
from pyobserver.integrations.web.index.documents import Data, at, time_key
from pyobserver.runs import Audit, CallState
from pyobserver.runs.internal import traits_of

_LET_GO = object()
_PUT_BODY = """
INSERT INTO call_bodies VALUES (?, ?, ?, ?) ON CONFLICT (key) DO UPDATE SET
record = excluded.record,
input = coalesce(excluded.input, input), output = coalesce(excluded.output, output)
"""


def calls_where(since_us: int | None, until_us: int | None, **wanted: Collection[str]) -> Where:
    """`wanted` are the filters of `has_traits`, and `run_id`."""
    where = Where()
    for name, values in wanted.items():
        if name == "tool" and any(sign in value for value in values for sign in "*?["):
            where = where.any_of("fits(tool, ?)", {encode(value) for value in values})
        else:
            where = where.marked(name, values)
    return where.if_given("began_us >= ?", since_us).if_given("began_us <= ?", until_us)


class CallTable:
    """Once a call's input and output are in its row, memory holds them no longer."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.audit = Audit()
        self._changed: dict[CallState, None] = {}
        self._open: set[CallState] = set()
        self._sweep_at = 0

    def add(self, seen: ObservedEvent, run_key: str | None) -> None:
        if call := self.audit.add(seen):
            if call.note is None:
                call.note = f"{time_key(call.began_ns or 0)}-{self.audit.count:012d}", run_key
            if call.note is not _LET_GO:
                self._changed[call] = None

    def forget_until(self, last: str) -> None:
        """Call it when the rows up to that key have gone, so that none comes back in part."""
        for call in [call for call in self._open if call.note[0] <= last]:
            self._open.remove(call)
            self._changed.pop(call, None)
            call.note = _LET_GO

    def write(self, *, sweep: bool = False) -> None:
        """`sweep` also finds the calls that the end of their run or producer has cut short."""
        changed, self._changed = self._changed, {}
        if sweep or len(self._open) > self._sweep_at:
            changed |= {call: None for call in self._open if call.is_over}
            self._sweep_at = 2 * len(self._open - changed.keys()) + 1024
        for call in changed:
            self._put(call)

    def _put(self, call: CallState) -> None:
        key, run_key = call.note
        values = [None if one in (None, "") else pack(one) for one in (call.input, call.output)]
        call.input = call.output = None
        if call.is_over:
            self._open.discard(call)
        else:
            self._open.add(call)
        record = self.audit.record(call) | {"began_at": at(call.began_ns), "run_key": run_key}
        del record["ts"]
        traits = traits_of(call) | {"run_id": [str(record["run_id"])]}
        marked = b"".join(marks(name, own) for name, own in traits.items())
        row = key, (call.began_ns or 0) // 1000, encode(call.tool), marked
        self._database.execute(_PUT_BODY, (key, pack(record), *values))
        self._database.execute("REPLACE INTO calls VALUES (?, ?, ?, ?)", row)

    def keys(self, where: Where, limit: int) -> list[str]:
        rows = self._database.select("key FROM calls", where, f"ORDER BY key DESC LIMIT {limit}")
        return [key for (key,) in rows]

    def record(self, key: str) -> Data | None:
        query = "SELECT record, input, output FROM call_bodies WHERE key = ?"
        if (row := self._database.execute(query, [key]).fetchone()) is None:
            return None
        values = zip(("input", "output"), row[1:], strict=True)
        return {**unpack(row[0]), **{name: unpack(value) for name, value in values if value}}
