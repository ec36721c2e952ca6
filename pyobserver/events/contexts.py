"""Every kind of event, each defined once. Its callback, row and schema all follow from here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, field
from typing import Any, TypeAlias

from pyobserver import _core
from pyobserver.events.kinds import EventKind
from pyobserver.events.table import SPARSE, UNKNOWN, Context, Frozen, context, described
from pyobserver.events.values import ToolCall, UserEvent

new_id = _core.new_id


@described
class _InRun(Context):
    """`==` ignores the run, so that an event equals its copy with the run filled in."""

    run_id: str = field(default="", kw_only=True, compare=False)


@context(EventKind.RUN_START, "on_run_start")
class RunStartContext(_InRun):
    """A run began. Without a `run_id` it gets a fresh one."""

    _: KW_ONLY
    session_id: str = ""
    parent_run_id: str | None = None
    metadata: Any = None
    run_id: str = field(default_factory=new_id, compare=False)


@context(EventKind.RUN_END, "on_run_end")
class RunEndContext(_InRun):
    """A run ended. `stop_reason` is such as `cancelled` or `interrupted`."""

    success: bool
    _: KW_ONLY
    error: str | None = None
    stop_reason: str | None = None
    total_turns: int | None = None
    duration_ms: float | None = None


@context(EventKind.TURN_START, "on_turn_start")
class TurnStartContext(_InRun):
    """A turn began: one model call and the tool calls that it asks for."""

    turn: int
    _: KW_ONLY
    query: str = ""


@context(EventKind.TURN_END, "on_turn_end")
class TurnEndContext(_InRun):
    """A turn ended."""

    turn: int
    success: bool
    _: KW_ONLY
    error: str | None = None
    stop_reason: str | None = None
    duration_ms: float | None = None


@context(EventKind.REQUEST, "on_request")
class RequestContext(_InRun):
    """What the model was asked, without what the run's previous request has said already."""

    turn: int
    _: KW_ONLY
    model: str = ""
    system: Any = None
    messages: Sequence[Any] = field(default_factory=list)
    tools: Sequence[Any] | None = None
    params: Any = None
    kept: int = 0


@context(EventKind.TEXT_DELTA, "on_text_delta")
class TextDeltaContext(_InRun):
    """A piece of the reply, with the ids and float32 log probabilities of its tokens if known."""

    turn: int
    delta: str
    _: KW_ONLY
    token_ids: Sequence[int] = field(default=(), repr=False, metadata=SPARSE)
    logprobs: Sequence[float] = field(default=(), repr=False, metadata=SPARSE)


@context(EventKind.THINKING_DELTA, "on_thinking_delta")
class ThinkingDeltaContext(_InRun):
    """A piece of the model's reasoning."""

    turn: int
    delta: str


@context(EventKind.STREAM_SUCCESS, "on_stream_success")
class StreamContext(_InRun):
    """A reply came to its end."""

    turn: int
    _: KW_ONLY
    model: str = ""
    duration_ms: float | None = None
    first_token_ms: float | None = None
    since_sent_ms: float | None = field(default=None, metadata=SPARSE)


@context(EventKind.STREAM_FAILURE, "on_stream_failure")
class StreamFailureContext(_InRun):
    """A reply reported an error, or broke off."""

    turn: int
    error: str
    _: KW_ONLY
    model: str = ""
    since_sent_ms: float | None = field(default=None, metadata=SPARSE)


@context(EventKind.ATTEMPT_RESET, "on_attempt_reset")
class AttemptResetContext(_InRun):
    """The model call is tried again. This voids the turn's deltas so far, never its usage."""

    turn: int
    _: KW_ONLY
    attempt: int | None = None


@context(EventKind.RESPONSE, "on_response")
class ResponseContext(_InRun):
    """A whole reply, or as much of it as came."""

    turn: int
    text: str
    _: KW_ONLY
    thinking: str = ""
    tool_calls: Sequence[ToolCall] = ()
    stop_reason: str | None = None
    model: str = ""


@context(EventKind.USAGE, "on_usage")
class UsageContext(_InRun):
    """The tokens of one model call. Input includes the cache's, and output includes reasoning."""

    turn: int
    input_tokens: int | None
    output_tokens: int | None
    _: KW_ONLY
    cached_input_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    model: str = ""
    cost: float | None = field(default=None, metadata=SPARSE)
    provider: str | None = field(default=None, metadata=SPARSE)


@context(EventKind.TOOL_RECEIVED, "on_tool_call_received")
class ToolCallReceivedContext(_InRun):
    """The model asked for a tool call."""

    turn: int | None
    call_id: str
    tool: str
    _: KW_ONLY
    input: Any = None


@context(EventKind.TOOL_CALL, "on_tool_pre")
class ToolPreContext(_InRun):
    """The loop took up a tool call."""

    turn: int | None
    call_id: str
    tool: str
    _: KW_ONLY
    input: Any = None


@context(EventKind.GATE_DECISION, "on_gate_decision")
class GateDecisionContext(_InRun):
    """A step of the gate for a call. `verdict` is a `Verdict`, or any other string."""

    turn: int | None
    call_id: str
    tool: str
    verdict: str
    _: KW_ONLY
    reason: str = ""
    rule: str = ""
    actor: str = ""
    surface: str = ""
    session_id: str = ""
    args_digest: str = ""
    time_ns: int | None = None
    decided_by: str = field(default="", metadata=SPARSE)


@context(EventKind.TOOL_RESULT, "on_tool_post")
class ToolPostContext(_InRun):
    """A tool call ended."""

    turn: int | None
    call_id: str
    tool: str
    _: KW_ONLY
    output: Any = None
    is_error: bool = False
    duration_ms: float | None = None
    stop_reason: str | None = field(default=None, metadata=SPARSE)


@context(EventKind.USER_EVENT, "on_user_event")
class UserEventContext(_InRun):
    """A tool has something to show the user."""

    event: UserEvent
    _: KW_ONLY
    turn: int | None = None
    call_id: str = ""
    agent_id: str | None = None


@context(EventKind.COMPACTION_START, "on_pre_compaction")
class PreCompactionContext(_InRun):
    """The history is about to be shortened."""

    tokens_before: int | None
    _: KW_ONLY
    turn: int | None = None
    reason: str = ""


@context(EventKind.COMPACTION_END, "on_compaction")
class CompactedContext(_InRun):
    """The history was shortened."""

    tokens_before: int | None
    tokens_after: int | None
    _: KW_ONLY
    turn: int | None = None
    reason: str = ""


@context(EventKind.COMPACTION_FAILED, "on_compaction_failed")
class CompactionFailedContext(_InRun):
    """The history could not be shortened."""

    error: str
    _: KW_ONLY
    turn: int | None = None


@context(EventKind.FALLBACK_MODEL, "on_fallback")
class FallbackContext(_InRun):
    """The loop turned to another model because one failed."""

    from_model: str
    to_model: str
    _: KW_ONLY
    reason: str = ""
    turn: int | None = None


@context(EventKind.FALLBACK_TRANSPORT, "on_transport_fallback")
class TransportFallbackContext(_InRun):
    """The loop turned to another transport, such as a call without streaming."""

    turn: int
    _: KW_ONLY
    reason: str = ""


@context(EventKind.MODEL_SWITCHED, "on_model_switched")
class ModelSwitchedContext(_InRun):
    """The model was changed on purpose."""

    from_model: str
    to_model: str
    _: KW_ONLY
    turn: int | None = None


@context(EventKind.BUDGET_WARN, "on_budget_warn")
class BudgetWarnContext(_InRun):
    """A budget is nearly or wholly spent."""

    budget: str
    used: float
    limit: float
    _: KW_ONLY
    turn: int | None = None


@context(EventKind.LOOP_DETECTED, "on_loop_detected")
class LoopDetectedContext(_InRun):
    """The agent repeats itself."""

    pattern: str
    repetitions: int
    _: KW_ONLY
    turn: int | None = None


@context(EventKind.CONVERGENCE_DETECTED, "on_convergence_detected")
class ConvergenceDetectedContext(_InRun):
    """The replies have stopped changing."""

    _: KW_ONLY
    similarity: float | None = None
    action: str = ""
    turn: int | None = None


@context(EventKind.EFFECT, "on_effect")
class EffectContext(_InRun):
    """A dispatched effect was `patched`, `discarded` or `answered`."""

    effect_id: str
    family: str
    action: str
    _: KW_ONLY
    layer: str = ""
    error: str | None = None
    turn: int | None = None
    call_id: str = ""


@context(EventKind.CUSTOM, "on_custom")
class CustomContext(_InRun):
    """An event of the application's own."""

    name: str
    data: Any
    _: KW_ONLY
    turn: int | None = None


@context(EventKind.PRODUCER_LOST, "on_producer_lost")
class ProducerLostContext(_InRun):
    """A producer died without closing its hub."""

    pid: int


@context(UNKNOWN, "on_unknown")
class Unknown(Frozen):
    """An event of a kind that this version does not know. `envelope` is its whole row."""

    kind: str
    envelope: dict[str, Any]
    _: KW_ONLY
    turn: int | None = field(default=None, compare=False)
    run_id: str = field(default="", compare=False)


LoopEvent: TypeAlias = (
    RunStartContext
    | RunEndContext
    | TurnStartContext
    | TurnEndContext
    | RequestContext
    | TextDeltaContext
    | ThinkingDeltaContext
    | StreamContext
    | StreamFailureContext
    | AttemptResetContext
    | ResponseContext
    | UsageContext
    | ToolCallReceivedContext
    | ToolPreContext
    | GateDecisionContext
    | ToolPostContext
    | UserEventContext
    | PreCompactionContext
    | CompactedContext
    | CompactionFailedContext
    | FallbackContext
    | TransportFallbackContext
    | ModelSwitchedContext
    | BudgetWarnContext
    | LoopDetectedContext
    | ConvergenceDetectedContext
    | EffectContext
    | CustomContext
    | ProducerLostContext
    | Unknown
)
