"""The exceptions by which a framework steers its run. The gate must let them pass."""

from __future__ import annotations

import enum
import sys


class Flow(enum.Enum):
    PAUSE = "the call waits, and is made again when its run resumes"
    RETURN = "the tool has done its work, and the exception carries the outcome"
    LEAVE = "the framework decides what becomes of the call"


# Exceptions are listed by package and name, so that no framework is imported. The nearest base
# class decides.
_FLOWS = {
    ("langgraph", "GraphBubbleUp"): Flow.PAUSE,
    ("langgraph", "ParentCommand"): Flow.RETURN,
    ("pydantic_ai", "ApprovalRequired"): Flow.PAUSE,
    ("pydantic_ai", "CallDeferred"): Flow.PAUSE,
    ("pydantic_ai", "SkipToolExecution"): Flow.RETURN,
    ("pydantic_ai", "ModelRetry"): Flow.LEAVE,
    ("pydantic_ai", "ToolFailed"): Flow.LEAVE,
    ("pydantic_ai", "ToolRetryError"): Flow.LEAVE,
    ("pydantic_ai", "ToolFailedError"): Flow.LEAVE,
    ("pydantic_ai", "RunCancelled"): Flow.LEAVE,
}


def flow_of(error: BaseException) -> Flow | None:
    """How `error` steers a framework's run, or None for an ordinary exception."""
    for kind in type(error).__mro__:
        if flow := _FLOWS.get((str(kind.__module__).partition(".")[0], kind.__name__)):
            return flow
    # If the value that resumes a run is invalid, LangGraph marks the error so that the run can be
    # resumed again.
    is_invalid = getattr(sys.modules.get("langgraph.errors"), "is_invalid_resume", None)
    return Flow.PAUSE if is_invalid and is_invalid(error) else None
