"""Turns results into Markdown tables. Each ratio is shown as the peer's cost over ours."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from bench.race import OURS, Result


class Row(NamedTuple):
    """One result beside one of its peers, as text. A headline has a `place` from 1 on."""

    work: str
    cost: str
    peer: str = ""
    peer_cost: str = ""
    ratio: str = ""
    spread: str = ""
    target: str = ""
    place: int = 0


TITLES = {
    "work": "Work",
    "cost": OURS,
    "peer": "Peer",
    "peer_cost": "Its cost",
    "ratio": "Its cost ÷ ours",
    "spread": "Spread",
    "target": "Target",
}


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _cost(value: float, unit: str) -> str:
    if unit == "ns" and value >= 10_000:
        value, unit = (value / 1e6, "ms") if value >= 1e6 else (value / 1e3, "µs")
    return f"{figure(value)} {unit}"


def _times(ours_over_theirs: float) -> str:
    # A cost that is the difference of two noisy times can come out below zero.
    return f"{figure(1 / ours_over_theirs)}×" if ours_over_theirs > 0 else "too small to tell"


def _spread(values: list[float]) -> tuple[float, float]:
    if len(values) < 4:
        return min(values), max(values)
    low, _, high = statistics.quantiles(values)
    return low, high


def _beside(result: Result, peer: str, alone: Row) -> Row:
    ratios = result.ratios(peer)
    ratio, (best, worst) = statistics.median(ratios), _spread(ratios)
    target = result.targets.get(peer)
    place, headline_peer = result.headline or (0, "")
    verdict = "met" if target and ratio <= target else "**missed**"
    return alone._replace(
        peer=peer,
        peer_cost=_cost(result.median(peer), result.unit),
        ratio=_times(ratio),
        spread=f"{_times(worst)} to {_times(best)}" if len(ratios) > 1 else "",
        target=f"{_times(target)}: {verdict}" if target and ratio > 0 else "",
        place=place if peer == headline_peer else 0,
    )


def rows(results: Iterable[Result]) -> Iterator[Row]:
    for result in results:
        alone = Row(result.work, _cost(result.median(), result.unit))
        peers = [name for name in result.costs if name != OURS]
        yield from [_beside(result, peer, alone) for peer in peers] or [alone]


def table(shown: Iterable[Row], columns: Iterable[str] = tuple(TITLES)) -> str:
    lines = [[TITLES[name] for name in columns], ["---" for _ in columns]]
    last_work = None
    for row in shown:
        cells = row._replace(work="", cost="") if row.work == last_work else row
        lines.append([getattr(cells, name) for name in columns])
        last_work = row.work
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
