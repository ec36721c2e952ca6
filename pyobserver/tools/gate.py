"""The gate: judges a tool call, runs it, and has every step reported."""

from __future__ import annotations

import copy
import types
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, cast

from pyobserver._log import Throttle
from pyobserver.events.contexts import ToolPostContext
from pyobserver.events.kinds import Verdict
from pyobserver.events.values import ToolCall, describe_error, forgive_value
from pyobserver.host.cancellation import ToolCancelled
from pyobserver.host.handles import Turn
from pyobserver.host.questions import Answer
from pyobserver.hub.hub import EventHub
from pyobserver.tools.audit import AuditLedger, audit_of
from pyobserver.tools.budget import size_of
from pyobserver.tools.confirming import Confirm, answer_of, asking, takes_questions
from pyobserver.tools.context import ToolContext
from pyobserver.tools.gated_call import GatedCall
from pyobserver.tools.invoking.blocking import Invoker
from pyobserver.tools.policy import Allow, Ask, Deny, Ruling

_BLOCKING = Invoker()
_ATOMS = frozenset({str, int, float, bool, type(None)})
# However small the budget, this much of an exception's text is kept.
_MIN_ERROR_CHARS = 200
# Far from Python's own limit, so that an input that was copied once can be copied again.
_MAX_INPUT_DEPTH = 200


class ToolGate:
    """Runs a tool only if `policy` allows the call, or asks and `confirm` says yes.

    `confirm` is a function of call and reason that returns a bool, or has a method `ask` that
    takes a `Question` and returns an `Answer`.

    Whatever else happens, the tool does not run. With `audit`, it also runs only once that
    decision is in the ledger's file. `surface` names the way in, such as "cli". Threads and tasks
    may share a gate.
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
        the model. Any other exception, such as Ctrl-C, is reported as `stopped` and passes on.
        """
        steps = self._run(_BLOCKING, tool, call, ctx, turn, actor)
        try:
            steps.send(None)
        except StopIteration as done:
            return cast(ToolPostContext, done.value)
        raise AssertionError("a blocking call was suspended")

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

        A sync tool or `confirm` runs on a thread. The token cancels an async tool's task.
        Cancelling this task cancels the call's token, reports `stopped`, and passes on.
        """
        from pyobserver.tools.invoking.awaiting import AsyncInvoker

        return await self._run(AsyncInvoker(), tool, call, ctx, turn, actor)

    async def _run(
        self,
        invoker: Invoker,
        tool: Callable[..., Any],
        call: ToolCall,
        ctx: ToolContext,
        turn: Turn | None,
        actor: str,
    ) -> ToolPostContext:
        _check_arguments(tool, call, ctx, turn)
        ctx._outlet.note_loop()
        try:
            # From here on the caller, the observers, the policy and `confirm` each have their own.
            call = _copy_call(call)
            is_object = type(call.input) is dict and all(isinstance(k, str) for k in call.input)
            fault = None if is_object else f"the input is {type(call.input).__name__}, no object"
        except RecursionError:
            fault = f"the input is nested too deeply: the limit is {_MAX_INPUT_DEPTH} levels"
        except BaseException as error:
            forgive_value(error)
            fault = f"the input cannot be read: {describe_error(error)}"
        gated = GatedCall(call, ctx, turn, actor, self.surface, self._audit)
        try:
            gated.begin(call, turn)
            if gated.token.cancelled:
                return gated.stop()
            if fault:
                return gated.refuse(Verdict.FAILED, fault, gated.texts.not_an_object)
            refusal = await self._judge(invoker, call, gated)
            return refusal or await _execute(invoker, tool, call, gated)
        except BaseException as error:
            gated.end(error)
            raise

    async def _judge(
        self, invoker: Invoker, call: ToolCall, gated: GatedCall
    ) -> ToolPostContext | None:
        """The result of a call that must not run, or else None."""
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
        if isinstance(ruling, Allow):
            unaudited = gated.step(Verdict.ALLOWED)
        else:
            with asking(self.confirm, gated.question(_copy_call(call), ruling.reason)) as ask:
                if not (unaudited := gated.step(Verdict.CONFIRMATION_REQUESTED, ruling.reason)):
                    answer = await self._ask(invoker, ask, ruling.reason, gated)
                    if not isinstance(answer, Answer):
                        return answer
                    unaudited = gated.step(Verdict.CONFIRMED, answer.reason, answer.by)
        if unaudited:
            reason = f"the audit record could not be written: {unaudited}"
            return gated.refuse(Verdict.STOPPED, reason, gated.texts.not_audited)
        return None

    async def _ask(
        self, invoker: Invoker, ask: Callable[[], Any] | None, reason: str, gated: GatedCall
    ) -> Answer | ToolPostContext:
        """A yes, or else the result of a call that must not run."""
        confirm, texts = self.confirm, gated.texts
        if ask is None:
            return gated.refuse(Verdict.REJECTED, "nobody to ask", texts.nobody_to_ask)
        reply, error = await invoker.confirm(ask, gated.token)
        if _is_stopped(gated, error):
            return gated.stop()
        answer = answer_of(confirm, reply, reason) if error is None else error
        if not isinstance(answer, Answer):
            self._throttle.error("confirm", "a gate's confirm failed", exc_info=answer)
            return gated.refuse(Verdict.REJECTED, describe_error(answer), texts.nobody_to_ask)
        if answer.approved:
            return answer
        # The reason of a plain False is only the policy's.
        text = texts.rejected_because if answer is reply and answer.reason else texts.rejected
        return gated.refuse(Verdict.REJECTED, answer.reason, text, decided_by=answer.by)


async def _execute(
    invoker: Invoker, tool: Callable[..., Any], call: ToolCall, gated: GatedCall
) -> ToolPostContext:
    # A turn that is ending on another thread ends the call before it cancels the token.
    if gated.ended or gated.token.cancelled:
        return gated.stop()
    budget = gated.ctx.max_output_chars
    gated.has_started = True
    output, error = await invoker.tool(partial(tool, gated.ctx, **call.input), gated.token)
    if _is_stopped(gated, error):
        return gated.stop()
    if issubclass(type(output), (types.GeneratorType, types.AsyncGeneratorType)):
        # Its body would run later, outside the gate.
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
    """Whether the call was cancelled. Raises an error that is not the gate's to keep."""
    if error is not None and not isinstance(error, Exception):
        raise error
    return isinstance(error, ToolCancelled) or gated.token.cancelled


def _is_ruling(ruling: object) -> bool:
    if isinstance(ruling, (Deny, Ask)):
        return isinstance(ruling.reason, str) and isinstance(ruling.rule, str)
    return isinstance(ruling, Allow) and isinstance(ruling.rule, str)


def _check_arguments(tool: object, call: object, ctx: object, turn: object) -> None:
    if not callable(tool):
        raise TypeError(f"tool must be a function, not {type(tool).__name__}")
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
    """A deep copy in which what cannot be copied, such as a connection, is still itself."""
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
