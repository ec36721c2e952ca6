"""The gate: judges a tool call, runs it, and has every step reported."""

from __future__ import annotations

import copy
import types
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from pyobserver._log import Throttle
from pyobserver.events.contexts import GateDecisionContext, ToolPostContext
from pyobserver.events.kinds import Verdict
from pyobserver.events.values import ToolCall, describe_error, forgive_value
from pyobserver.host.cancellation import ToolCancelled
from pyobserver.host.handles import Turn, current_run
from pyobserver.host.questions import Answer, Question
from pyobserver.hub.hub import EventHub
from pyobserver.tools import enclosing
from pyobserver.tools.audit import AuditLedger, audit_of
from pyobserver.tools.budget import size_of
from pyobserver.tools.confirming import Confirm, Pause, answer_of, asking, takes_questions
from pyobserver.tools.context import ToolContext
from pyobserver.tools.control_flow import flow_of
from pyobserver.tools.gated_call import GatedCall
from pyobserver.tools.invoking.blocking import BLOCKING, Invoker, call_catching, complete
from pyobserver.tools.policy import Allow, Ask, Deny, Ruling

if TYPE_CHECKING:
    from pyobserver.tools.framework_call import FrameworkCall

_ATOMS = frozenset({str, int, float, bool, type(None)})
# However small the budget, this much of an exception's text is kept.
_MIN_ERROR_CHARS = 200
# Far from Python's own limit, so that an input that was copied once can be copied again.
_MAX_INPUT_DEPTH = 200


class ToolGate:
    """Runs a tool only if `policy` allows the call, or asks and `confirm` says yes.

    `confirm` is a function of call and reason that returns a bool, or has a method `ask` that
    takes a `Question` and returns an `Answer`.

    In any other case, such as a policy that raises, the tool does not run. With `audit`, the tool
    starts only once the decision is in the ledger's file or the hub's journal. `surface` says in
    each decision where the call came from, such as "cli". Threads and tasks may share a gate.
    """

    def __init__(
        self,
        policy: Callable[[ToolCall], Ruling | Awaitable[Ruling]],
        *,
        confirm: Confirm | None = None,
        surface: str = "",
        audit: AuditLedger | EventHub | None = None,
    ) -> None:
        if not callable(policy):
            raise TypeError(f"policy must be a function of the call, not {policy!r}")
        if confirm is not None and not callable(confirm) and not takes_questions(confirm):
            raise TypeError(
                "confirm must be a function of call and reason, or have a method ask(question), "
                f"not {confirm!r}"
            )
        self.policy = policy
        self.confirm = confirm
        self.surface = surface
        self._audit = None if audit is None else audit_of(audit)
        self._throttle = Throttle()

    def run(
        self,
        tool: Callable[..., Any],
        call: ToolCall,
        ctx: ToolContext,
        *,
        turn: Turn | None = None,
        actor: str = "",
    ) -> ToolPostContext:
        """Call `tool(bound_ctx, **call.input)` if the policy permits, and return the result.

        A refusal, a cancelled token or an `Exception` gives a result with `is_error` and a text for
        the model. Any other exception, such as Ctrl-C, is reported as `stopped` and passes on. A
        framework's control flow, such as LangGraph's `interrupt`, passes on too.

        Inside a tool of an observed framework, a call with the same id emits only decisions, since
        the framework emits its start and result.
        """
        return complete(self._run(BLOCKING, tool, call, ctx, turn, actor))

    async def arun(
        self,
        tool: Callable[..., Any],
        call: ToolCall,
        ctx: ToolContext,
        *,
        turn: Turn | None = None,
        actor: str = "",
    ) -> ToolPostContext:
        """`run` for asyncio. The tool, the policy and `confirm` may each be async.

        A sync tool or `confirm` runs on a thread. Cancelling the call's token cancels an async
        tool's task. Cancelling the task that awaits this cancels the token, reports `stopped`, and
        passes on.
        """
        from pyobserver.tools.invoking.awaiting import AsyncInvoker

        return await self._run(AsyncInvoker(), tool, call, ctx, turn, actor)

    def judge(
        self,
        call: ToolCall,
        ctx: ToolContext | None = None,
        *,
        turn: Turn | None = None,
        actor: str = "",
    ) -> GateDecisionContext:
        """Decide, run nothing, and return the last decision. Only decisions are emitted.

        The caller may run the tool if the verdict is `allowed` or `confirmed`. With neither `ctx`
        nor `turn`, the decisions go to the current run.
        """
        return complete(self._judge(BLOCKING, call, ctx, turn, actor))

    async def ajudge(
        self,
        call: ToolCall,
        ctx: ToolContext | None = None,
        *,
        turn: Turn | None = None,
        actor: str = "",
    ) -> GateDecisionContext:
        """`judge` for asyncio. The policy and `confirm` may each be async."""
        from pyobserver.tools.invoking.awaiting import AsyncInvoker

        return await self._judge(AsyncInvoker(), call, ctx, turn, actor)

    async def _judge(
        self,
        invoker: Invoker,
        call: ToolCall,
        ctx: ToolContext | None,
        turn: Turn | None,
        actor: str,
    ) -> GateDecisionContext:
        if ctx is None:
            run = None if enclosing.innermost() else current_run()
            ctx = ToolContext("", host=run.host if run else None)
        call, fault, gated = self._take_up(call, ctx, turn, actor)
        await self._decide(invoker, call, fault, gated)
        gated.release()
        return gated.decision

    async def _run(
        self,
        invoker: Invoker,
        tool: Callable[..., Any],
        call: ToolCall,
        ctx: ToolContext,
        turn: Turn | None,
        actor: str,
    ) -> ToolPostContext:
        if not callable(tool):
            raise TypeError(f"tool must be a function, not {type(tool).__name__}")
        call, fault, gated = self._take_up(call, ctx, turn, actor, runs_tool=True)
        try:
            refusal = await self._decide(invoker, call, fault, gated)
            return refusal or await _execute(invoker, tool, call, gated)
        except BaseException as error:
            gated.end(error)
            raise

    def _take_up(
        self,
        call: ToolCall,
        ctx: ToolContext,
        turn: Turn | None,
        actor: str,
        *,
        runs_tool: bool = False,
        outer: FrameworkCall | None = None,
    ) -> tuple[ToolCall, str | None, GatedCall]:
        """The gate's copy of the call, any fault of its input, and the call's reporter."""
        _check_arguments(call, ctx, turn)
        ctx._outlet.note_loop()
        try:
            # The caller, the observers, the policy and `confirm` each get their own copy of the
            # input, so none can change what another sees.
            call = _copy_call(call)
            is_object = type(call.input) is dict and all(isinstance(k, str) for k in call.input)
            fault = None if is_object else f"the input is {type(call.input).__name__}, no object"
        except RecursionError:
            fault = f"the input is nested too deeply: the limit is {_MAX_INPUT_DEPTH} levels"
        except BaseException as error:
            forgive_value(error)
            fault = f"the input cannot be read: {describe_error(error)}"
        if outer is None and turn is None:
            outer = enclosing.around(call, ctx.host, ctx.run_id)
        gated = GatedCall(call, ctx, turn, actor, self.surface, self._audit, outer, runs_tool)
        return call, fault, gated

    async def _decide(
        self,
        invoker: Invoker,
        call: ToolCall,
        fault: str | None,
        gated: GatedCall,
        pause: Pause | None = None,
        answer: Answer | None = None,
    ) -> ToolPostContext | None:
        """Returns the result if the call must not run, and None if it may run or has paused."""
        try:
            gated.begin(call)
            if gated.token.cancelled:
                return gated.stop()
            if fault:
                return gated.refuse(Verdict.FAILED, fault, gated.texts.not_an_object)
            ruling = await self._rule(invoker, call, gated)
            if isinstance(ruling, ToolPostContext):
                return ruling
            if answer is not None and not answer.approved:
                return _record(gated, answer, ruling.reason if isinstance(ruling, Ask) else "")
            if isinstance(ruling, Allow):
                return _step(gated, Verdict.ALLOWED)
            question = gated.question(_copy_call(call), ruling.reason)
            if self.confirm is not None or (pause is None and answer is None):
                return await self._ask(invoker, question, gated)
            if answer is not None:
                return _record(gated, answer, ruling.reason)
            return self._pause(cast(Pause, pause), question, gated)
        except BaseException as error:
            gated.end(error)
            raise

    async def _rule(
        self, invoker: Invoker, call: ToolCall, gated: GatedCall
    ) -> Allow | Ask | ToolPostContext:
        ruling, error = await invoker.policy(partial(self.policy, _copy_call(call)), gated.token)
        if _is_stopped(gated, error):
            return gated.stop()
        if error is None and not _is_ruling(ruling):
            error = TypeError(f"the policy must return Allow, Deny or Ask, not {ruling!r:.80}")
        if error is not None:
            self._throttle.error("policy", "a gate's policy failed", exc_info=error)
            reason = describe_error(error)
            return gated.refuse(Verdict.POLICY_FAILED, reason, gated.texts.policy_failed)
        gated.rule = ruling.rule
        if isinstance(ruling, Deny):
            return gated.refuse(Verdict.DENIED, ruling.reason, gated.texts.denied)
        return cast(Allow | Ask, ruling)

    async def _ask(
        self, invoker: Invoker, question: Question, gated: GatedCall
    ) -> ToolPostContext | None:
        confirm, reason = self.confirm, question.reason
        with asking(confirm, question) as ask:
            if refusal := _step(gated, Verdict.CONFIRMATION_REQUESTED, reason):
                return refusal
            if ask is None:
                return gated.refuse(Verdict.REJECTED, "nobody to ask", gated.texts.nobody_to_ask)
            reply, error = await invoker.confirm(ask, gated.token)
            if _is_stopped(gated, error):
                return gated.stop()
            answer = answer_of(confirm, reply) if error is None else error
            if not isinstance(answer, Answer):
                return self._unanswered(gated, answer)
            return _record(gated, answer, reason if isinstance(reply, bool) else "")

    def _pause(self, pause: Pause, question: Question, gated: GatedCall) -> ToolPostContext | None:
        answer, error = call_catching(partial(pause, question))
        if isinstance(answer, Answer):
            # `confirmation_requested` was already reported, by the run that paused.
            return _record(gated, answer, question.reason)
        if refusal := _step(gated, Verdict.CONFIRMATION_REQUESTED, question.reason):
            return refusal
        if _is_stopped(gated, error):
            return gated.stop()
        if error is None and answer is not None:
            error = TypeError(f"pause must return an Answer or None, not {answer!r:.80}")
        return None if error is None else self._unanswered(gated, error)

    def _unanswered(self, gated: GatedCall, error: BaseException) -> ToolPostContext:
        self._throttle.error("confirm", "a gate's confirm failed", exc_info=error)
        return gated.refuse(Verdict.REJECTED, describe_error(error), gated.texts.nobody_to_ask)


def _record(gated: GatedCall, answer: Answer, default_reason: str) -> ToolPostContext | None:
    """Report an answer. The model is told the reason only if the answer itself gave one."""
    reason, texts = answer.reason or default_reason, gated.texts
    if answer.approved:
        return _step(gated, Verdict.CONFIRMED, reason, answer.by)
    text = texts.rejected_because if answer.reason else texts.rejected
    return gated.refuse(Verdict.REJECTED, reason, text, decided_by=answer.by)


def _step(
    gated: GatedCall, verdict: Verdict, reason: str = "", decided_by: str = ""
) -> ToolPostContext | None:
    """Report a decision that lets the call go on.

    Returns a result if the call must stop after all: the audit lacks the decision, or the call was
    cancelled.
    """
    if unaudited := gated.step(verdict, reason, decided_by):
        reason = f"the audit record could not be written: {unaudited}"
        return gated.refuse(Verdict.STOPPED, reason, gated.texts.not_audited)
    # Check `ended` too: a turn that ends on another thread ends the call before it cancels the
    # token.
    return gated.stop() if gated.ended or gated.token.cancelled else None


async def _execute(
    invoker: Invoker, tool: Callable[..., Any], call: ToolCall, gated: GatedCall
) -> ToolPostContext:
    budget = gated.ctx.max_output_chars
    gated.has_started = True
    output, error = await invoker.tool(partial(tool, gated.ctx, **call.input), gated.token)
    if _is_stopped(gated, error):
        return gated.stop()
    if issubclass(type(output), (types.GeneratorType, types.AsyncGeneratorType)):
        # A generator's body would run later, outside the gate.
        error = TypeError("a tool must return its output; it streams by ctx.emit_partial_result")
    if error is not None:
        text = describe_error(error)
        if budget is not None and len(text) > (limit := max(budget, _MIN_ERROR_CHARS)):
            text = text[: limit - 1] + "…"
        return gated.finish(Verdict.FAILED, text, text)
    if budget is not None and (size := size_of(output)) > budget:
        reason = f"the output of {size} characters exceeds the budget of {budget}"
        text = gated.texts.over_budget
        return gated.refuse(Verdict.FAILED, reason, text, size=size, budget=budget)
    return gated.finish(Verdict.EXECUTED, "", output)


def _is_stopped(gated: GatedCall, error: BaseException | None) -> bool:
    """Whether the call was cancelled. Raises `error` if the gate must let it pass."""
    if error is not None and (not isinstance(error, Exception) or flow_of(error)):
        raise error
    return isinstance(error, ToolCancelled) or gated.token.cancelled


def _is_ruling(ruling: object) -> bool:
    if isinstance(ruling, (Deny, Ask)):
        return isinstance(ruling.reason, str) and isinstance(ruling.rule, str)
    return isinstance(ruling, Allow) and isinstance(ruling.rule, str)


def _check_arguments(call: object, ctx: object, turn: object) -> None:
    if not isinstance(call, ToolCall):
        raise TypeError(f"call must be a ToolCall(call_id, name, input), not {type(call).__name__}")
    if not isinstance(ctx, ToolContext):
        raise TypeError(f"ctx must be a ToolContext, not {type(ctx).__name__}")
    if turn is not None and not isinstance(turn, Turn):
        raise TypeError(f"turn must be the handle from run.turn(), not {type(turn).__name__}")


def _copy_call(call: ToolCall) -> ToolCall:
    given = call.input
    if type(given) is not dict and isinstance(given, Mapping):
        given = dict(given)
    return ToolCall(call.call_id, call.name, _copy(given, _MAX_INPUT_DEPTH))


def _copy(value: Any, levels: int) -> Any:
    """A deep copy. What cannot be copied, such as a connection, is shared with the original."""
    if (levels := levels - 1) < 0:
        raise RecursionError
    if type(value) is dict:
        return {k: one if type(one) in _ATOMS else _copy(one, levels) for k, one in value.items()}
    if type(value) is list:
        return [one if type(one) in _ATOMS else _copy(one, levels) for one in value]
    try:
        return copy.deepcopy(value)
    except RecursionError:
        raise
    except BaseException as error:
        forgive_value(error)
        return value
