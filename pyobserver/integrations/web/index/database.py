"""A private SQLite database, which lasts as long as its connection."""

from __future__ import annotations

import pickle
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# Several readings may write the row of one run, and the highest of these ranks stands. A preview
# is ahead of the main reading, but only the latter has seen all that came before.
OPEN, OPEN_IN_PREVIEW, ENDED_IN_PREVIEW, ENDED = range(4)

_SCHEMA = f"""
PRAGMA journal_mode = MEMORY;
PRAGMA synchronous = OFF;
CREATE TABLE runs (
    key TEXT PRIMARY KEY, rank INT, id BLOB, session BLOB, parent BLOB, outcome TEXT,
    began_us INT, has_start INT, names BLOB, figures BLOB
) WITHOUT ROWID;
CREATE INDEX runs_by_id ON runs (id);
CREATE INDEX runs_by_outcome ON runs (outcome);
CREATE INDEX runs_by_session ON runs (session) WHERE session IS NOT NULL;
CREATE INDEX runs_by_parent ON runs (parent) WHERE parent IS NOT NULL;
CREATE INDEX runs_unsettled ON runs (key) WHERE rank < {ENDED};
CREATE TABLE bodies (key TEXT PRIMARY KEY, summary BLOB, text BLOB, document BLOB);
CREATE TABLE calls (key TEXT PRIMARY KEY, began_us INT, is_over INT, traits BLOB) WITHOUT ROWID;
CREATE TABLE call_bodies (key TEXT PRIMARY KEY, record BLOB, input BLOB, output BLOB);
"""


def encode(text: str | None) -> bytes | None:
    """A user's text is stored as bytes, since SQLite refuses a lone surrogate."""
    return None if text is None else text.encode(errors="surrogatepass")


def decode(stored: bytes) -> str:
    return stored.decode(errors="surrogatepass")


# Unlike JSON, pickle stores a value that occurs twice only once. Nobody else can open the file.
pack, unpack = pickle.dumps, pickle.loads


@dataclass
class Where:
    """The conditions of a query. `test` is what `passes(column)` calls in them."""

    clauses: tuple[str, ...] = ()
    values: tuple[object, ...] = ()
    test: Callable[[bytes], bool] | None = None

    def also(self, clause: str, *values: object) -> Where:
        return Where((*self.clauses, clause), self.values + values, self.test)

    def before(self, key: str | None) -> Where:
        return self if key is None else self.also("key < ?", key)


class Database:
    """SQLite makes its file only once the cache is full, and unlinks that file at once."""

    def __init__(self, cache_bytes: int) -> None:
        # A test client may run the app in another thread than the one that closes it.
        self.connection = sqlite3.connect("", check_same_thread=False)
        self.execute = self.connection.execute
        self.set_cache(cache_bytes)
        self.connection.executescript(_SCHEMA)
        self._test: Any = None
        self.connection.create_function("passes", 1, lambda value: self._test(value))

    def set_cache(self, size: int) -> None:
        self.execute(f"PRAGMA cache_size = {-(size >> 10)}")

    def select(self, head: str, where: Where, tail: str = "") -> sqlite3.Cursor:
        """Read its rows before the next query begins."""
        self._test = where.test
        conditions = f"WHERE {' AND '.join(where.clauses)}" if where.clauses else ""
        return self.execute(f"SELECT {head} {conditions} {tail}", where.values)

    def count(self, table: str, where: Where) -> int:
        return int(self.select(f"count(*) FROM {table}", where).fetchone()[0])

    @property
    def size(self) -> int:
        used, free, page = (
            self.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_count", "freelist_count", "page_size")
        )
        return int((used - free) * page)

    def drop_oldest(self) -> tuple[int, int]:
        """Delete the oldest tenth of what is over. Returns the counts of runs and of calls."""
        runs, calls = f"runs WHERE rank = {ENDED}", "calls WHERE is_over"
        total = self.count("runs", Where()) + self.count("calls", Where())
        keys = f"SELECT key FROM {runs} UNION ALL SELECT key FROM {calls} ORDER BY key LIMIT ?"
        last = self.execute(f"SELECT max(key) FROM ({keys})", [total // 10 + 1]).fetchone()
        counts = []
        for rows, bodies in ((runs, "bodies"), (calls, "call_bodies")):
            oldest = f"FROM {rows} AND key <= ?"
            self.execute(f"DELETE FROM {bodies} WHERE key IN (SELECT key {oldest})", last)
            counts.append(self.execute(f"DELETE {oldest}", last).rowcount)
        return counts[0], counts[1]
