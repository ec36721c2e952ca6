"""Time pyobserver beside its peers, round by round, and keep the ratios."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

# One round of work. It returns None to be timed by the clock, or a cost that it measured itself.
Contestant = Callable[[], float | None]
OURS = "pyobserver"


@dataclass
class Result:
    """The cost of each round for each contestant. Lower is always better."""

    work: str
    unit: str
    targets: Mapping[str, float]
    point: tuple[str, int] | None = None
    headline: tuple[int, str] | None = None
    costs: dict[str, list[float]] = field(default_factory=dict)

    def median(self, name: str = OURS) -> float:
        return statistics.median(self.costs[name])

    def ratios(self, peer: str) -> list[float]:
        """Our cost over the peer's within each round, so that drift of the machine cancels."""
        pairs = zip(self.costs[OURS], self.costs[peer], strict=True)
        return [ours / theirs for ours, theirs in pairs]


class Race:
    """The `race` fixture. pytest-benchmark keeps our costs, so its compare flags work."""

    def __init__(self, benchmark: Any, results: list[Result]) -> None:
        self._benchmark = benchmark
        self._results = results

    def __call__(
        self,
        work: str,
        ours: Contestant,
        peers: Mapping[str, Contestant],
        *,
        per: int = 1,
        unit: str = "ns",
        targets: Mapping[str, float] | None = None,
        rounds: int = 15,
        warm_up: bool = True,
        point: tuple[str, int] | None = None,
        headline: tuple[int, str] | None = None,
    ) -> Result:
        """Run every peer and then `ours`, `rounds` times. Call it once in a test.

        A round timed by the clock costs its nanoseconds divided by `per`. A target is the highest
        ratio of our cost to that peer's that we accept: 0.05 means "20 times less". A missed
        target is reported, and fails nothing. A `point`, such as ("readers", 4), puts the result
        on a chart. A `headline`, such as (2, "SQLite"), makes that peer's row the second of those
        that open the benchmarks' page.
        """
        result = Result(work, unit, targets or {}, point, headline)

        def play(name: str, contestant: Contestant) -> None:
            began = time.perf_counter_ns()
            cost = contestant()
            elapsed = time.perf_counter_ns() - began
            result.costs.setdefault(name, []).append(elapsed / per if cost is None else cost)

        def play_peers() -> None:
            for name, peer in peers.items():
                play(name, peer)

        # Otherwise a full collection walks every SDK that other rows have loaded.
        gc.collect()
        gc.freeze()
        if warm_up:
            for contestant in (*peers.values(), ours):
                contestant()
        self._benchmark.pedantic(lambda: play(OURS, ours), setup=play_peers, rounds=rounds)
        if self._benchmark.stats:
            # It has timed whole rounds. What should be compared between commits is their cost.
            self._benchmark.stats.stats.data[:] = [cost / 1e9 for cost in result.costs[OURS]]
        self._benchmark.extra_info.update(work=work, unit=unit, cost=result.median())
        self._results.append(result)
        return result
