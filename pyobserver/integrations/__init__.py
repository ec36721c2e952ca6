"""Ways in and out of a host for other packages. Importing this imports none of them."""

from pyobserver.integrations.budgets import TimeBudget, TokenBudget
from pyobserver.integrations.client import observe_client
from pyobserver.integrations.detectors import ConvergenceDetector, LoopDetector, text_similarity
from pyobserver.integrations.instrumenting import Instrumentation, instrument

__all__ = [
    "ConvergenceDetector",
    "Instrumentation",
    "LoopDetector",
    "TimeBudget",
    "TokenBudget",
    "instrument",
    "observe_client",
    "text_similarity",
]
