"""The names that events and verdicts have in a hub and in a ledger."""

from __future__ import annotations

import enum


class StrEnum(str, enum.Enum):
    """Prints as its value, like `enum.StrEnum`, which Python 3.10 lacks."""

    __str__ = str.__str__
    __format__ = str.__format__  # type: ignore[assignment]


class EventKind(StrEnum):
    """The kind of an event. It is a `str`, and prints as its value."""

    RUN_START = "run.start"
    RUN_END = "run.end"
    TURN_START = "turn.start"
    TURN_END = "turn.end"
    REQUEST = "request"
    TEXT_DELTA = "text.delta"
    THINKING_DELTA = "thinking.delta"
    STREAM_SUCCESS = "stream.success"
    STREAM_FAILURE = "stream.failure"
    ATTEMPT_RESET = "attempt.reset"
    RESPONSE = "response"
    USAGE = "usage"
    TOOL_RECEIVED = "tool.received"
    TOOL_CALL = "tool.call"
    GATE_DECISION = "gate.decision"
    TOOL_RESULT = "tool.result"
    USER_EVENT = "user.event"
    COMPACTION_START = "compaction.start"
    COMPACTION_END = "compaction.end"
    COMPACTION_FAILED = "compaction.failed"
    FALLBACK_MODEL = "fallback.model"
    FALLBACK_TRANSPORT = "fallback.transport"
    MODEL_SWITCHED = "model.switched"
    BUDGET_WARN = "budget.warn"
    LOOP_DETECTED = "loop.detected"
    CONVERGENCE_DETECTED = "convergence.detected"
    EFFECT = "effect"
    CUSTOM = "custom"
    PRODUCER_LOST = "producer.lost"


class Verdict(StrEnum):
    """A step of the tool gate. It is a `str`, and prints as its value."""

    ALLOWED = "allowed"
    DENIED = "denied"
    CONFIRMATION_REQUESTED = "confirmation_requested"
    CONFIRMED = "confirmed"
    REJECTED = "rejected"
    STOPPED = "stopped"
    EXECUTED = "executed"
    FAILED = "failed"
    POLICY_FAILED = "policy_failed"
