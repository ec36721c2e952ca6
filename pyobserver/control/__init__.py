"""Cancel a run, or answer its question, from any process of the same user."""

from pyobserver.control.client import Control, PendingQuestion
from pyobserver.control.remote_confirm import RemoteConfirm
from pyobserver.host.cancellation import CancellationToken, Cancelled, ToolCancelled
from pyobserver.host.questions import Answer, Question

__all__ = [
    "Answer",
    "CancellationToken",
    "Cancelled",
    "Control",
    "PendingQuestion",
    "Question",
    "RemoteConfirm",
    "ToolCancelled",
]
