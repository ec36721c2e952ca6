"""Turn the results of a run into a Markdown table."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator

from bench.race import OURS, Result


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _ratio(value: float) -> str:
    return f"1/{figure(1 / value)}" if 0 < value < 0.25 else f"{value:.2f}"


def _spread(values: list[float]) -> tuple[float, float]:
    if len(values) < 4:
        return min(values), max(values)
    low, _, high = statistics.quantiles(values)
    return low, high


def _rows(result: Result) -> Iterator[tuple[str, ...]]:
    ours = f"{figure(result.median())} {result.unit}"
    peers = [name for name in result.costs if name != OURS]
    if not peers:
        yield result.work, ours, "", "", "", ""
    for position, peer in enumerate(peers):
        ratios = result.ratios(peer)
        ratio = statistics.median(ratios)
        low, high = _spread(ratios)
        verdict = ""
        if (target := result.targets.get(peer)) is not None:
            verdict = f"{_ratio(target)}: {'met' if ratio <= target else '**missed**'}"
        yield (
            *((result.work, ours) if position == 0 else ("", "")),
            peer,
            f"{figure(result.median(peer))} {result.unit}",
            f"{_ratio(ratio)} ({_ratio(low)} to {_ratio(high)})",
            verdict,
        )


def table(results: Iterable[Result]) -> str:
    heading = ("work", OURS, "peer", "its cost", "ratio (spread)", "target")
    rows = [heading, ("---",) * len(heading), *(row for one in results for row in _rows(one))]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)
