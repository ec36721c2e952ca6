"""Sums over the runs that a filter keeps: by session, and over time."""

from __future__ import annotations

import asyncio
import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyobserver.integrations.web.index.database import Database, Where, decode
from pyobserver.integrations.web.index.documents import Data
from pyobserver.integrations.web.index.run_table import FIGURES, RunTable
from pyobserver.runs import OUTCOMES, sum_costs

Figures = NDArray[np.float64]
"""It has a row for each of `FIGURES`, and a column for each run."""

_ROWS = {name: row for row, name in enumerate(FIGURES)}
_CHUNK_ROWS = 8192
_MAX_FAMILY = 1000
_DAY_S = 86_400
_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200)


class _Runs(NamedTuple):
    """`waits` has a row of times at which runs began, and a row of their replies' first tokens."""

    figures: Figures
    waits: NDArray[np.float64]


def _unpacked(figures: bytes, waits: bytes) -> _Runs:
    pairs = (figures, len(FIGURES)), (waits, 2)
    return _Runs(*(np.frombuffer(one, np.float64).reshape(-1, rows).T for one, rows in pairs))


async def _read(database: Database, where: Where) -> _Runs:
    """The event loop turns between chunks."""
    figures, waits, before = bytearray(), bytearray(), None
    while True:
        head, tail = "key, figures, waits FROM runs", f"ORDER BY key DESC LIMIT {_CHUNK_ROWS}"
        rows = database.select(head, where.before(before), tail).fetchall()
        figures += b"".join([row[1] for row in rows])
        waits += b"".join([row[2] for row in rows])
        if len(rows) < _CHUNK_ROWS:
            return _unpacked(bytes(figures), bytes(waits))
        before = rows[-1][0]
        await asyncio.sleep(0)


def _known(runs: Figures, name: str) -> NDArray[np.float64]:
    values: NDArray[np.float64] = runs[_ROWS[name]][~np.isnan(runs[_ROWS[name]])]
    return values


def _sums(runs: Figures) -> Data:
    outcomes = np.bincount(runs[_ROWS["outcome"]].astype(np.intp), minlength=len(OUTCOMES)).tolist()
    sums: Data = {"runs": runs.shape[1], "outcomes": dict(zip(OUTCOMES, outcomes, strict=True))}
    sums |= {
        name: int(runs[_ROWS[name]].sum()) for name in ("calls", "failed_calls", "unpriced_calls")
    }
    for name in ("input_tokens", "output_tokens"):
        sums[name] = int(known.sum()) if len(known := _known(runs, name)) else None
    sums["cost"] = round(float(known.sum()), 10) if len(known := _known(runs, "cost")) else None
    return sums


def _with_latency(runs: Figures, waits: NDArray[np.float64]) -> Data:
    sums = _sums(runs)
    for name, known in (("duration_ms", _known(runs, "duration_ms")), ("first_token_ms", waits[1])):
        p50, p99 = np.percentile(known, [50, 99]).round(6).tolist() if len(known) else (None, None)
        sums[name] = {"p50": p50, "p99": p99}
    return sums


async def series(
    table: RunTable, where: Where, since_us: int | None, until_us: int | None, points: int
) -> Data:
    if where.clauses:
        runs, waits = await _read(table.database, where)
    else:
        runs, waits = _unpacked(table.all_of("figures"), table.all_of("waits"))
    if not runs.size:
        return {"step_ms": 1000, "points": [], "total": _with_latency(runs, waits)}
    runs = runs.take(np.argsort(runs[_ROWS["began_at"]], kind="stable"), axis=1)
    first_ms = int(runs[_ROWS["began_at"]][0] if since_us is None else since_us // 1000)
    last_ms = int(runs[_ROWS["began_at"]][-1] if until_us is None else until_us // 1000)
    first_ms, last_ms = max(first_ms, 0), max(last_ms, 0)
    steps_s = itertools.chain(_STEPS_S, (_DAY_S << doubled for doubled in itertools.count()))
    steps_ms = (1000 * step for step in steps_s)
    step = next(step for step in steps_ms if last_ms // step - first_ms // step < points)
    times = range(first_ms - first_ms % step, last_ms + 1, step)
    waits = waits.take(np.argsort(waits[0], kind="stable"), axis=1)
    parts = zip(
        np.split(runs, runs[_ROWS["began_at"]].searchsorted(times[1:]), axis=1),
        np.split(waits, waits[0].searchsorted(times[1:]), axis=1),
        strict=True,
    )
    shown = [{"at": at, **_with_latency(*part)} for at, part in zip(times, parts, strict=False)]
    return {"step_ms": step, "points": shown, "total": _with_latency(runs, waits)}


def with_sub_agents(table: RunTable, run: Data) -> Data:
    """The cost of a run and of all that descend from it, as far as `_MAX_FAMILY` runs."""
    family, keys = [run], {run["key"]}
    for one in family:
        if len(family) > _MAX_FAMILY:
            break
        children = table.summaries(table.children_of(one), _MAX_FAMILY + 1 - len(family))
        family += [child for child in children if child["key"] not in keys]
        keys.update(child["key"] for child in children)
    return {
        "sub_agents": len(family) - 1,
        "cost": sum_costs(one["cost"] for one in family),
        "unpriced_calls": sum(one["unpriced_calls"] for one in family),
        "is_whole": len(family) <= _MAX_FAMILY,
    }


async def sessions(
    table: RunTable, where: Where, before: str | None, limit: int
) -> tuple[list[Data], int, str | None]:
    """The sessions whose latest run is before that key, the count of all, and the next key."""
    database, where = table.database, where.also("session IS NOT NULL")
    total = database.select("count(DISTINCT session) FROM runs", where).fetchone()[0]
    tail = f"GROUP BY session HAVING max(key) < ? ORDER BY 3 DESC LIMIT {limit + 1}"
    with_cursor = Where(where.clauses, (*where.values, before or "~"))
    rows = database.select("session, min(key), max(key) FROM runs", with_cursor, tail).fetchall()
    # The summaries are taken before the loop turns, since a run may be let go meanwhile.
    queries = [table.summary(first)["query"] for _, first, _ in rows[:limit]]
    found = []
    for (session, _, _), query in zip(rows, queries, strict=False):
        if (runs := (await _read(database, where.also("session = ?", session))).figures).size:
            times = {
                "began_at": runs[_ROWS["began_at"]].min(),
                "latest_at": runs[_ROWS["began_at"]].max(),
            }
            found.append({"id": decode(session), "query": query, **times, **_sums(runs)})
    return found, total, rows[limit - 1][2] if len(rows) > limit else None
