"""A tool call that a framework runs and reports, and to which a gate only adds decisions."""

from __future__ import annotations

from pyobserver.events.contexts import GateDecisionContext
from pyobserver.events.kinds import Verdict
from pyobserver.events.values import ToolCall
from pyobserver.host.handles import INTERRUPTED, Run, Turn, current_run
from pyobserver.host.host import ObserverHost
from pyobserver.host.questions import Answer
from pyobserver.tools import enclosing
from pyobserver.tools.confirming import Pause
from pyobserver.tools.context import ToolContext
from pyobserver.tools.gate import ToolGate
from pyobserver.tools.gated_call import GatedCall
from pyobserver.tools.invoking.blocking import BLOCKING, Invoker, complete

_PERMITS = (Verdict.ALLOWED, Verdict.CONFIRMED)
_NO_ERRORS = (*_PERMITS, Verdict.CONFIRMATION_REQUESTED, Verdict.EXECUTED)


class FrameworkCall:
    """What an adapter keeps for one call. The adapter emits its `tool.call` and `tool.result`.

    `turn` is the turn's index. Without `run`, events go to `host`, if there is one. After `judge`,
    the tool may run only if `may_run`; `refusal` is the text for the model, or None if the call
    has only paused.
    """

    def __init__(
        self,
        call: ToolCall,
        *,
        run: Run | None = None,
        turn: int | None = None,
        host: ObserverHost | None = None,
    ) -> None:
        self.call = call
        self.run = run
        self.run_id = run.id if run else ""
        self.turn = turn
        self.host = run.host if run else host
        self.ended = False
        self.is_joined = False
        self.may_run = False
        self.refusal: str | None = None
        # The decisions of every gate, including gates inside the tool.
        self._decisions: list[GateDecisionContext] = []
        self._gated: list[GatedCall] = []
        # What each gate has allowed in this attempt, for this call and for the outer call that it
        # joins.
        self._permits: dict[tuple[ToolGate, str, str], GateDecisionContext] = {}
        self._outer_permits: dict[tuple[ToolGate, str, str], GateDecisionContext] = {}

    @staticmethod
    def here(call: ToolCall, host: ObserverHost) -> FrameworkCall:
        """A call that begins now, for an adapter that knows no run or turn.

        The call takes the run and turn of the framework's call around it, or else the current run
        and its only open turn.

        Inside a call to the same tool, it `is_joined`: it has the outer call's id, and the
        framework emits its start and result. A gate that allowed the outer call with the same input
        allows this one once, with no new decision.
        """
        if (outer := enclosing.innermost()) is not None and outer.host is host:
            found = FrameworkCall(call, run=outer.run, turn=outer.turn, host=host)
            if outer.call.name == call.name:
                found.call = ToolCall(outer.call.call_id, call.name, call.input)
                found.is_joined, found._decisions = True, outer._decisions
                found._outer_permits = outer._permits
            return found
        if (run := current_run()) is None or run.host is not host:
            return FrameworkCall(call, host=host)
        turns = [child.index for child in list(run._children) if isinstance(child, Turn)]
        return FrameworkCall(call, run=run, turn=turns[0] if len(turns) == 1 else None)

    @property
    def is_error(self) -> bool:
        """Whether a gate has refused it or seen it fail, whatever its tool then returned."""
        return bool(self._decisions) and self._decisions[-1].verdict not in _NO_ERRORS

    def enter(self) -> None:
        """Until `end`, a gate that is used in this task or thread reports to this call."""
        enclosing.enter(self)

    def judge(
        self,
        gate: ToolGate,
        call: ToolCall | None = None,
        *,
        pause: Pause | None = None,
        answer: Answer | None = None,
    ) -> GateDecisionContext:
        """As `gate.judge`. Give `call` if the framework has changed the one that the model made.

        A gate without `confirm` puts its question to `pause(question)`. That returns the `Answer`
        if it has one, and otherwise raises the framework's pause or returns None.

        `answer` is an answer that came with a resumed run. A no always stands. A yes counts only
        for a gate without `confirm`.
        """
        return complete(self._judge(BLOCKING, gate, call, pause, answer))

    async def ajudge(
        self,
        gate: ToolGate,
        call: ToolCall | None = None,
        *,
        pause: Pause | None = None,
        answer: Answer | None = None,
    ) -> GateDecisionContext:
        """`judge` for asyncio."""
        from pyobserver.tools.invoking.awaiting import AsyncInvoker

        return await self._judge(AsyncInvoker(), gate, call, pause, answer)

    async def _judge(
        self,
        invoker: Invoker,
        gate: ToolGate,
        call: ToolCall | None,
        pause: Pause | None,
        answer: Answer | None,
    ) -> GateDecisionContext:
        self.may_run, self.refusal = False, None
        ctx = ToolContext("", host=self.host)
        call, fault, gated = gate._take_up(call or self.call, ctx, None, "", outer=self)
        subject = gate, call.name, gated._digest
        if not gated.token.cancelled and (permit := self._outer_permits.pop(subject, None)):
            self.may_run = True
            return permit
        self._gated.append(gated)
        refusal = await gate._decide(invoker, call, fault, gated, pause, answer)
        self.refusal = refusal.output if refusal else None
        self.may_run = refusal is None and gated.decision.verdict in _PERMITS
        if self.may_run:
            self._permits[subject] = gated.decision
        return gated.decision

    def conclude(self, error: str | None = None, stop_reason: str | None = None) -> None:
        """Report how the tool ended, if `judge` let it run: `executed`, `failed` or `stopped`.

        A pause, whose `stop_reason` is `interrupted`, is no end and gets no verdict.
        """
        gates, self._gated, self.may_run = self._gated, [], False
        self._permits.clear()
        for gated in reversed(gates):
            if stop_reason == INTERRUPTED or self.is_error:
                gated.release()
            elif stop_reason is not None:
                gated.stop(stop_reason)
            elif gated._decisions and gated.decision.verdict in _PERMITS:
                verdict = Verdict.EXECUTED if error is None else Verdict.FAILED
                gated.finish(verdict, error or "", None)

    def end(self, error: str | None = None, stop_reason: str | None = None) -> None:
        """`conclude` for the last time. Call it before emitting the `tool.result`."""
        self.ended = True
        enclosing.leave(self)
        self.conclude(error, stop_reason)

    def __repr__(self) -> str:
        return f"<FrameworkCall {self.call.call_id} of {self.call.name}>"
