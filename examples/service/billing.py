"""Counts the tokens of each run into SQLite. Kill it at any moment: each token counts once."""

import sqlite3

import numpy as np

from pyobserver import Columns, read_events

SCHEMA = """
CREATE TABLE IF NOT EXISTS tokens (run_id TEXT PRIMARY KEY, count INTEGER);
CREATE TABLE IF NOT EXISTS place (id INTEGER PRIMARY KEY, cursor TEXT);
INSERT OR IGNORE INTO place VALUES (1, 'oldest');
"""
ADD = "INSERT INTO tokens VALUES (?, ?) ON CONFLICT DO UPDATE SET count = count + excluded.count"


def tokens_by_run(columns: Columns) -> list[tuple[str, int]]:
    counts = np.bincount(columns.run, weights=np.diff(columns.token_offsets))
    return [(run, int(count)) for run, count in zip(columns.runs, counts, strict=True) if count]


def main() -> None:
    database = sqlite3.connect("billing.db")
    database.executescript(SCHEMA)
    [(cursor,)] = database.execute("SELECT cursor FROM place")
    with read_events("./journal", start=cursor, kinds=["text.delta"], follow=True) as reader:
        while True:
            columns = reader.recv_columns()
            if lost := columns.missed.sum():
                print(f"{lost} events were lost, and are not billed", flush=True)
            # One transaction stores the counts and the cursor, so a crash keeps both or neither.
            with database:
                database.executemany(ADD, tokens_by_run(columns))
                database.execute("UPDATE place SET cursor = ?", [reader.cursor])


if __name__ == "__main__":
    main()
