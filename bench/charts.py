"""Draws cost against observers, readers, producers and event size."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench.race import OURS, Result


def draw(results: Iterable[Result], path: Path) -> None:
    sweeps: dict[str, list[Result]] = {}
    for result in results:
        if result.point:
            sweeps.setdefault(result.point[0], []).append(result)
    if not sweeps:
        return
    figure = Figure(figsize=(9, 6.5), layout="constrained")
    for place, (quantity, sweep) in enumerate(sweeps.items(), 1):
        axes = figure.add_subplot((len(sweeps) + 1) // 2, 2, place)
        steps = [f"{result.point[1]:,}" for result in sweep if result.point]
        in_all = [name for name in sweep[0].costs if all(name in one.costs for one in sweep)]
        for name in sorted(in_all, key=lambda name: name != OURS):
            costs = [one.median(name) for one in sweep]
            axes.plot(steps, costs, marker="o", label=name.strip("`"))
        low, high = axes.dataLim.intervaly
        axes.set(yscale="log") if high > 20 * low else axes.set(ylim=(0, high * 1.2))
        axes.set(xlabel=quantity, ylabel=f"{sweep[0].unit} for an event")
        axes.grid(alpha=0.3)
        axes.legend()
    # Text stays text and ids stay fixed, which keeps the file small and its diffs short.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "pyobserver"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
