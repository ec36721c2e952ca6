"""The rows of runs: how they are written, filtered and related."""

from __future__ import annotations

import functools
import math
import pickle
import struct
from array import array
from collections.abc import Collection, Iterator
from types import SimpleNamespace
from typing import Any

from pyobserver.integrations.web.index.database import (
    ENDED,
    ENDED_IN_PREVIEW,
    PIECE_TABLES,
    Database,
    Where,
    encode,
    marks,
    pack,
    unpack,
)
from pyobserver.integrations.web.index.documents import Data, document_of, summary_of, waits_of
from pyobserver.runs import OUTCOMES, RunState

FIGURES = (
    *("began_at", "outcome", "calls", "failed_calls", "input_tokens", "output_tokens"),
    *("cost", "unpriced_calls", "duration_ms"),
)
"""The doubles in a row's `figures`. An outcome is its place in `OUTCOMES`, and unknown is NaN."""
_pack_figures = struct.Struct(f"{len(FIGURES)}d").pack

_PIECE_CHARS = 1 << 16
_PUT = "REPLACE INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"


def text_pieces(run: RunState) -> Iterator[str]:
    """All its texts, parted by NULs. No text is split between two pieces."""
    texts: list[str] = []
    chars = 0
    for text in run.texts():
        texts.append(text)
        if (chars := chars + len(text)) > _PIECE_CHARS:
            yield "\0".join(texts)
            texts, chars = [], 0
    yield "\0".join(texts)


def runs_where(
    *,
    outcomes: Collection[str] = (),
    models: Collection[str] = (),
    tools: Collection[str] = (),
    session: str | None = None,
    run_id: str | None = None,
    since_us: int | None = None,
    until_us: int | None = None,
) -> Where:
    where = Where().marked("model", models).marked("tool", tools)
    if outcomes:
        where = where.also(f"outcome IN ({', '.join('?' * len({*outcomes}))})", *{*outcomes})
    where = where.if_given("session = ?", encode(session)).if_given("id = ?", encode(run_id))
    # As in `RunFilter`, a run whose start was not seen may have begun at any earlier time.
    where = where.if_given("has_start AND began_us >= ?", since_us)
    return where.if_given("began_us <= ?", until_us)


class RunTable:
    def __init__(self, database: Database) -> None:
        self.database = database
        # The plots sum up all runs, so the figures and waits of ended ones are in memory as well.
        self._ended: dict[str, bytearray] = {"figures": bytearray(), "waits": bytearray()}

    def all_of(self, column: str) -> bytes:
        """The `figures` or the `waits` of all runs. Each wait follows its run's `began_at`."""

        def read(condition: str) -> bytes:
            rows = self.database.execute(f"SELECT {column} FROM runs WHERE {condition}")
            return b"".join([packed for (packed,) in rows])

        if column not in self._ended:
            self._ended[column] = bytearray(read(f"rank = {ENDED}"))
        return b"".join([self._ended[column], read(f"rank < {ENDED}")])

    def forget_figures(self) -> None:
        """Call it when rows of ended runs have gone."""
        self._ended.clear()

    def rank(self, key: str) -> int | None:
        row = self.database.execute("SELECT rank FROM runs WHERE key = ?", [key]).fetchone()
        return row and int(row[0])

    def put(self, run: RunState, rank: int) -> None:
        """An open run gets only its summary, since the rest is taken from its state."""
        if (earlier := self.rank(key := run.note.key) or 0) > rank:
            return
        summary = summary_of(run)
        values = summary | summary["usage"] | {"outcome": OUTCOMES.index(summary["outcome"])}
        figures = _pack_figures(*(math.nan if values[n] is None else values[n] for n in FIGURES))
        ids = (encode(summary[name]) for name in ("id", "session_id", "parent_run_id"))
        names = marks("model", summary["models"]) + marks("tool", summary["tools"])
        pairs = [number for wait in waits_of(run) for number in (summary["began_at"], wait)]
        sums = {"figures": figures, "waits": array("d", pairs).tobytes()}
        facts = summary["outcome"], round(summary["began_at"] * 1000), summary["has_start"]
        for table in PIECE_TABLES if earlier >= ENDED_IN_PREVIEW else ():
            self.database.execute(f"DELETE FROM {table} WHERE key = ?", [key])
        if rank >= ENDED_IN_PREVIEW:
            self._put_pieces(key, run)
        self._put_summary(key, summary)
        self.database.execute(_PUT, (key, rank, *ids, *facts, names, *sums.values()))
        if rank == ENDED:
            for column, held in self._ended.items():
                held += sums[column]

    def _put_summary(self, key: str, summary: Data) -> None:
        self.database.execute("REPLACE INTO summaries VALUES (?, ?)", (key, pack(summary)))

    def _put_pieces(self, key: str, run: RunState) -> None:
        def insert(table: str, piece: bytes | None) -> None:
            self.database.execute(f"INSERT INTO {table} VALUES (?, ?)", (key, piece))

        for text in text_pieces(run):
            insert("texts", encode(text))
        # Pickle writes about 64 kB at a time.
        pickle.dump(document_of(run), SimpleNamespace(write=functools.partial(insert, "documents")))

    def latest_ended(self, run_id: str) -> str | None:
        where = runs_where(run_id=run_id).also(f"rank = {ENDED}")
        key: str | None = self.database.select("max(key) FROM runs", where).fetchone()[0]
        return key

    def add_late_notes(self, key: str, notes: list[Data]) -> None:
        """They are of events that came after the end, when the run's document was written."""
        if summary := self.summary(key):
            summary["late_events"] += len(notes)
            rows = [(key, pack(note)) for note in notes]
            self.database.connection.executemany("INSERT INTO late_notes VALUES (?, ?)", rows)
            self._put_summary(key, summary)

    def document(self, key: str) -> Data | None:
        packed, query = bytearray(), "SELECT piece FROM documents WHERE key = ? ORDER BY rowid"
        for (piece,) in self.database.execute(query, [key]):
            packed += piece
        if not packed:
            return None
        late = self.database.execute(
            "SELECT note FROM late_notes WHERE key = ? ORDER BY rowid", [key]
        )
        return {**unpack(packed), "late": [unpack(note) for (note,) in late]}

    def delete(self, where: Where) -> None:
        keys = self.database.select("key FROM runs", where).fetchall()
        for table in ("runs", "summaries", *PIECE_TABLES):
            self.database.connection.executemany(f"DELETE FROM {table} WHERE key = ?", keys)

    def summary(self, key: str) -> Any:
        """None if there is no such run."""
        row = self.database.execute("SELECT summary FROM summaries WHERE key = ?", [key]).fetchone()
        return row and unpack(row[0])

    def summaries(self, where: Where, limit: int, order: str = "DESC", skip: int = 0) -> list[Data]:
        tail = f"ORDER BY key {order} LIMIT {limit} OFFSET {skip}"
        keys = self.database.select("key FROM runs", where, tail).fetchall()
        return [self.summary(key) for (key,) in keys]

    def parent_of(self, run: Data) -> Data | None:
        """An id may be reused, so it is the latest run of that id which began before the child."""
        if run["parent_run_id"] is None:
            return None
        named = runs_where(run_id=run["parent_run_id"])
        # The end of a run may be all that was seen of it, and that comes after its children.
        startless = named.also("NOT has_start AND key != ?", run["key"])
        found = self.summaries(named.before(run["key"]), 1) or self.summaries(startless, 1, "ASC")
        return found[0] if found else None

    def children_of(self, run: Data) -> Where:
        """The runs for which `parent_of` gives this one."""
        key, named = run["key"], runs_where(run_id=run["id"])

        def first_key(where: Where) -> str | None:
            found: str | None = self.database.select("min(key) FROM runs", where).fetchone()[0]
            return found

        later = first_key(named.also("key > ?", key)) or "~"
        adopts = not run["has_start"] and first_key(named.also("NOT has_start")) == key
        earliest = first_key(named) if adopts else ""
        clause = "parent = ? AND key != ? AND (key > ? AND key <= ? OR key <= ?)"
        return Where().also(clause, encode(run["id"]), key, key, later, earliest)
