"""The one fold of events into runs, turns and calls. Whatever shows a run asks it."""

from typing import TYPE_CHECKING

from pyobserver.runs.audit import Audit
from pyobserver.runs.calls import CallState
from pyobserver.runs.prices import Prices
from pyobserver.runs.reading import RunFilter, read_runs
from pyobserver.runs.state import OUTCOMES, RunState
from pyobserver.runs.tracker import MAX_OPEN_RUNS, RunTracker
from pyobserver.runs.turns import TurnState
from pyobserver.runs.usage import Usage, as_amount, sum_costs

if TYPE_CHECKING:
    from pyobserver.runs.totals import Totals

__all__ = [
    "MAX_OPEN_RUNS",
    "OUTCOMES",
    "Audit",
    "CallState",
    "Prices",
    "RunFilter",
    "RunState",
    "RunTracker",
    "Totals",
    "TurnState",
    "Usage",
    "as_amount",
    "read_runs",
    "sum_costs",
]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> type:
        # Totals needs numpy, which the other users of the fold should not have to load.
        if name != "Totals":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from pyobserver.runs.totals import Totals

        return Totals
