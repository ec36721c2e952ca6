"""The one fold of events into runs, turns and calls. Whatever shows a run asks it."""

from pyobserver.runs.calls import CallState
from pyobserver.runs.prices import Prices
from pyobserver.runs.reading import RunFilter, read_runs
from pyobserver.runs.state import RunState
from pyobserver.runs.tracker import MAX_OPEN_RUNS, RunTracker
from pyobserver.runs.turns import TurnState
from pyobserver.runs.usage import Usage, as_amount, sum_costs

__all__ = [
    "MAX_OPEN_RUNS",
    "CallState",
    "Prices",
    "RunFilter",
    "RunState",
    "RunTracker",
    "TurnState",
    "Usage",
    "as_amount",
    "read_runs",
    "sum_costs",
]
