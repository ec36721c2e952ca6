"""A private SQLite database, which lasts as long as its connection."""

from __future__ import annotations

import fnmatch
import functools
import pickle
import sqlite3
from collections.abc import Collection, Iterable
from dataclasses import dataclass

# Several readings may write the row of one run, and the highest of these ranks stands. A preview
# is ahead of the main reading, but only the latter has seen all that came before.
OPEN, OPEN_IN_PREVIEW, ENDED_IN_PREVIEW, ENDED = range(4)
_ENDED_RUNS = f"runs WHERE rank = {ENDED}"
# An ended run is stored in pieces, since writing a value takes several times its size in memory.
PIECE_TABLES = ("texts", "documents")

_SCHEMA = f"""
PRAGMA journal_mode = MEMORY;
PRAGMA synchronous = OFF;
PRAGMA cache_spill = OFF;
CREATE TABLE runs (
    key TEXT PRIMARY KEY, rank INT, id BLOB, session BLOB, parent BLOB, outcome TEXT,
    began_us INT, has_start INT, marks BLOB, figures BLOB, waits BLOB
) WITHOUT ROWID;
CREATE INDEX runs_by_id ON runs (id);
CREATE INDEX runs_by_outcome ON runs (outcome);
CREATE INDEX runs_by_session ON runs (session) WHERE session IS NOT NULL;
CREATE INDEX runs_by_parent ON runs (parent) WHERE parent IS NOT NULL;
CREATE INDEX runs_unsettled ON runs (key) WHERE rank < {ENDED};
CREATE TABLE summaries (key TEXT PRIMARY KEY, summary BLOB);
CREATE TABLE texts (key TEXT, piece BLOB);
CREATE INDEX texts_by_key ON texts (key);
CREATE TABLE documents (key TEXT, piece BLOB);
CREATE INDEX documents_by_key ON documents (key);
CREATE TABLE late_notes (key TEXT, note BLOB);
CREATE INDEX late_notes_by_key ON late_notes (key);
CREATE TABLE calls (key TEXT PRIMARY KEY, began_us INT, tool BLOB, marks BLOB) WITHOUT ROWID;
CREATE TABLE call_bodies (key TEXT PRIMARY KEY, record BLOB, input BLOB, output BLOB);
"""


def encode(text: str | None) -> bytes | None:
    """A user's text is stored as bytes, since SQLite refuses a lone surrogate."""
    return None if text is None else text.encode(errors="surrogatepass")


def decode(stored: bytes) -> str:
    return stored.decode(errors="surrogatepass")


# Unlike JSON, pickle stores a value that occurs twice only once. Nobody else can open the file.
pack, unpack = pickle.dumps, pickle.loads


def marks(name: str, values: Iterable[str]) -> bytes:
    """A row's values under one name, for `Where.marked`. UTF-8 never has the bytes around them."""
    return b"".join(b"\xfe%s=%s\xff" % (name.encode(), encode(value)) for value in values)


@functools.lru_cache(maxsize=4096)
def _fits(name: bytes, pattern: bytes) -> bool:
    return name == pattern or fnmatch.fnmatchcase(decode(name), decode(pattern))


@dataclass
class Where:
    """The conditions of a query."""

    clauses: tuple[str, ...] = ()
    values: tuple[object, ...] = ()

    def also(self, clause: str, *values: object) -> Where:
        return Where((*self.clauses, clause), self.values + values)

    def if_given(self, clause: str, value: object) -> Where:
        return self if value is None else self.also(clause, value)

    def any_of(self, clause: str, values: Collection[object]) -> Where:
        """The clause must hold for one of the values, if there are any."""
        return self.also(f"({' OR '.join([clause] * len(values))})", *values) if values else self

    def marked(self, name: str, values: Iterable[str]) -> Where:
        return self.any_of("instr(marks, ?)", {marks(name, [value]) for value in values})

    def before(self, key: str | None) -> Where:
        return self.if_given("key < ?", key)


class Database:
    """It stays in memory until `allow_file`. SQLite unlinks that file as soon as it is made."""

    def __init__(self) -> None:
        # A test client may run the app in another thread than the one that closes it.
        self.connection = sqlite3.connect("", check_same_thread=False)
        self.execute = self.connection.execute
        self.connection.executescript(_SCHEMA)
        self.connection.create_function("fits", 2, _fits)

    def allow_file(self, cache_bytes: int) -> None:
        self.execute(f"PRAGMA cache_size = {-(cache_bytes >> 10)}")
        self.execute("PRAGMA cache_spill = ON")

    def select(self, head: str, where: Where, tail: str = "") -> sqlite3.Cursor:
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

    def end_of_oldest_tenth(self) -> str | None:
        """The key up to which `drop_until` deletes a tenth of the rows, if it can delete any."""
        total = self.count("runs", Where()) + self.count("calls", Where())
        keys = f"SELECT key FROM {_ENDED_RUNS} UNION ALL SELECT key FROM calls ORDER BY key LIMIT ?"
        (last,) = self.execute(f"SELECT max(key) FROM ({keys})", [total // 10 + 1]).fetchone()
        return None if last is None else str(last)

    def drop_until(self, last: str) -> tuple[int, int]:
        """Delete the ended runs and all calls up to that key. Returns the count of each."""
        runs = f"FROM {_ENDED_RUNS} AND key <= ?"
        for table in ("summaries", "late_notes", *PIECE_TABLES):
            self.execute(f"DELETE FROM {table} WHERE key IN (SELECT key {runs})", [last])
        self.execute("DELETE FROM call_bodies WHERE key <= ?", [last])
        calls = self.execute("DELETE FROM calls WHERE key <= ?", [last]).rowcount
        return self.execute(f"DELETE {runs}", [last]).rowcount, calls
