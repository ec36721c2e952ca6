"""Reports the steps of one gated call: to the host, the action observers and the audit."""

from __future__ import annotations

import hashlib
import json
import time
from functools import partial
from typing import TYPE_CHECKING, Any

from pyobserver.events.contexts import GateDecisionContext, ToolPostContext, ToolPreContext
from pyobserver.events.convert import to_json_value
from pyobserver.events.kinds import Verdict
from pyobserver.events.payload import copy_of
from pyobserver.events.values import ToolCall, describe_error, forgive_value
from pyobserver.host.handles import (
    INTERRUPTED,
    Run,
    Span,
    Turn,
    current_run,
    outcome_of,
    why_cut_short,
)
from pyobserver.host.host import ObserverHost
from pyobserver.host.questions import Question
from pyobserver.host.steps import Step, call_all, once, together
from pyobserver.tools.context import ToolContext
from pyobserver.tools.control_flow import Flow, flow_of
from pyobserver.tools.joint_token import JointToken
from pyobserver.tools.report import Report
from pyobserver.tools.texts import TEXTS

if TYPE_CHECKING:
    from pyobserver.redaction.events import EventRedaction
    from pyobserver.tools.audit import Audit, JournalAudit
    from pyobserver.tools.framework_call import FrameworkCall

_NO_HOST = ObserverHost()
# This avoids `jsontext`, since an auditor must be able to compute the digest again and orjson
# spells floats its own way.
_canonical = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, sort_keys=True, separators=(",", ":")
).encode


class GatedCall(Span):
    """One call through a gate. It emits `tool.call`, its decisions and one `tool.result`.

    If the gate runs no tool, or the call is the framework's call `outer`, it emits only decisions.
    It is a child of its turn, so a turn that ends first stops the call. Each report is prepared in
    Python and then made from C, so an exception cannot leave one half made.

    It is a child of its turn, so a turn that ends first stops the call. Each report is first
    prepared and then made from C, so an exception finds it either not begun or whole.
    """

    def __init__(
        self,
        call: ToolCall,
        ctx: ToolContext,
        turn: Turn | None,
        actor: str,
        surface: str,
        audit: Audit | JournalAudit | None,
        outer: FrameworkCall | None,
        runs_tool: bool,
    ) -> None:
        self.ctx = bound = _bind(ctx, call.call_id, turn, outer)
        self._run = run = outer.run if outer else _run_of(bound, turn)
        self._turn = turn
        self._decisions: list[GateDecisionContext] = []
        self._logs = [self._decisions]
        self._is_whole = runs_tool
        if outer is not None and outer.call.call_id == call.call_id:
            self._logs.append(outer._decisions)
            self._is_whole = False
        self.token = bound.cancel_token = (
            JointToken(ctx.cancel_token, run.cancel_token) if run else ctx.cancel_token.child()
        )
        self.texts = TEXTS[bound.language]
        self.tool = call.name
        self.rule = ""
        self.has_started = False
        self._host = bound.host or _NO_HOST
        self._audit = audit
        self._actor = actor
        self._surface = surface
        self._session_id = bound.session_id or (run.session_id if run else "")
        # A call that reports to no host is still audited, so it uses the redactor of its run's
        # host.
        self._redaction = (bound.host or (run.host if run else _NO_HOST))._redaction
        self._digest = _digest(call.input, self._redaction)
        # These are copied out of `ctx`, which the tool is free to change.
        self._subject = bound.turn, call.call_id, call.name
        self._run_id = bound.run_id
        self._results: list[ToolPostContext] = []
        self._siblings = {} if turn is None else turn._children
        # The report under way, of a decision that is not the last.
        self._unfinished: Report | None = None
        self._rest: list[Step] = []  # The steps of the call's end, while that is under way.

    @property
    def decision(self) -> GateDecisionContext:
        """The latest decision. A stop from another thread wins over a step that was under way."""
        stops = [one for one in self._decisions if one.verdict is Verdict.STOPPED]
        return (stops or self._decisions)[-1]

    def begin(self, call: ToolCall) -> None:
        if not self._is_whole:
            self._begin(self._turn, together([]))
            return
        start = ToolPreContext(*self._subject, input=copy_of(call.input), run_id=self._run_id)
        self._begin(self._turn, partial(self._host.emit, start))

    def question(self, call: ToolCall, reason: str) -> Question:
        turn, host = self._subject[0], None if self._host is _NO_HOST else self._host
        return Question(call, reason, self._run_id, turn, self.token, self._run, host)

    def step(self, verdict: Verdict, reason: str = "", decided_by: str = "") -> str | None:
        """Report a decision that is not the last. Returns why the audit lacks it, if it does."""
        self._unfinished = report = self._report(verdict, reason, decided_by, is_last=False)
        try:
            # If the call ends after this check, the ending finds `_unfinished` and completes that
            # report first.
            if not self.ended:
                call_all(*self._keeping(report), *report.steps())
        finally:
            self._unfinished = None
        return report.fault

    def _report(self, verdict: Verdict, reason: str, decided_by: str, *, is_last: bool) -> Report:
        decision = GateDecisionContext(
            *self._subject,
            verdict,
            reason=reason,
            rule=self.rule,
            actor=self._actor,
            surface=self._surface,
            session_id=self._session_id,
            args_digest=self._digest,
            time_ns=time.time_ns(),
            decided_by=decided_by,
            run_id=self._run_id,
        )
        return Report(decision, self._host, self._audit, self._redaction, is_last=is_last)

    def _keeping(self, report: Report) -> list[Step]:
        return [partial(log.append, report._decision) for log in self._logs]

    def finish(
        self, verdict: Verdict, reason: str, output: Any, decided_by: str = ""
    ) -> ToolPostContext:
        """Report the last decision and the result, unless the call has ended already."""
        if not self.ended:
            self._finish(self._ending(verdict, reason, output, decided_by=decided_by))
        return self._results[0] if self._results else self._post(self._stopped_text(), True)

    def refuse(
        self, verdict: Verdict, reason: str, text: str, *, decided_by: str = "", **values: object
    ) -> ToolPostContext:
        """Finish with one of `texts` as the output."""
        output = text.format(tool=self.tool, reason=reason, **values)
        return self.finish(verdict, reason, output, decided_by)

    def stop(self, reason: str = "cancelled") -> ToolPostContext:
        self.token.cancel()
        return self.finish(Verdict.STOPPED, reason, self._stopped_text())

    def end(self, error: BaseException) -> None:
        """End the call because `error` is passing through the gate."""
        if (flow := flow_of(error)) is None:
            self._cut_short(*outcome_of(error, None), None)
        elif flow is Flow.RETURN and self.has_started:
            self.finish(Verdict.EXECUTED, "", error.args[0] if error.args else None)
        else:
            self.release(describe_error(error), INTERRUPTED if flow is Flow.PAUSE else None)

    def release(self, output: str = "", why: str | None = None) -> None:
        """End without a last decision, since the caller or the framework decides what follows."""
        if not self.ended:
            self._finish(*self._telling(self._post(output, True, why)))

    def _telling(self, result: ToolPostContext) -> list[Step]:
        return [once(self._host.on_tool_post, result)] if self._is_whole else []

    def _end_with_parent(self, error: str | None, stop_reason: str | None) -> None:
        self._cut_short(error, stop_reason, why_cut_short(error, stop_reason))
        # If the turn's end has interrupted this call's own end, finish that before the turn goes
        # on.
        call_all(*self._rest)

    def _cut_short(self, error: str | None, stop_reason: str | None, why: str | None) -> None:
        if not self.ended:
            reason = stop_reason or error or "its turn ended first"
            report = self._ending(Verdict.STOPPED, reason, self._stopped_text(), why)
            # The token is cancelled twice in case the first try is interrupted, since the tool
            # would otherwise go on.
            self._finish(self.token.cancel, report, self.token.cancel)

    def _ending(
        self,
        verdict: Verdict,
        reason: str,
        output: Any,
        why: str | None = None,
        decided_by: str = "",
    ) -> Step:
        result = self._post(output, verdict is not Verdict.EXECUTED, why)
        report = self._report(verdict, reason, decided_by, is_last=True)
        earlier = once(GatedCall._complete_unfinished, self)
        tell = self._telling(result)
        return together(
            [
                partial(self._results.append, result),
                *self._keeping(report),
                partial(self._rest.extend, [earlier, report.complete, *tell]),
                # The call stays a child of its turn until everything is reported.
                partial(self._siblings.setdefault, self, None),
                earlier,
                *report.steps(),
                *tell,
                partial(self._siblings.pop, self, None),
                self._rest.clear,
            ]
        )

    def _complete_unfinished(self) -> None:
        if report := self._unfinished:
            report.complete()

    def _stopped_text(self) -> str:
        text = self.texts.stopped_during if self.has_started else self.texts.stopped_before
        return text.format(tool=self.tool)

    def _post(self, output: Any, is_error: bool, why: str | None = None) -> ToolPostContext:
        return ToolPostContext(
            *self._subject,
            output=output,
            is_error=is_error and why != INTERRUPTED,
            duration_ms=self._elapsed_ms(),
            stop_reason=why,
            run_id=self._run_id,
        )


def _digest(given: object, redaction: EventRedaction | None) -> str:
    try:
        text = _canonical(given)
    except BaseException as error:  # The input is not plain JSON.
        forgive_value(error)
        text = _canonical(to_json_value(given))
    data = text.encode("utf-8", "backslashreplace")
    return redaction.digest(data) if redaction else hashlib.sha256(data).hexdigest()


def _bind(
    ctx: ToolContext, call_id: str, turn: Turn | None, outer: FrameworkCall | None
) -> ToolContext:
    bound = ctx.clone()
    bound.call_id = call_id
    if turn is not None:
        bound.host, bound.run_id, bound.turn = turn.run.host, turn.run.id, turn.index
    elif outer is not None:
        bound.host, bound.run_id, bound.turn = outer.host, outer.run_id, outer.turn
    elif not bound.run_id:
        # The run is looked up now, since the tool's own threads and action observers run outside
        # its `with`.
        if bound.host is not None:
            bound.run_id = bound.host._implied_run_id()
        elif (run := current_run()) is not None:
            bound.run_id = run.id
    return bound


def _run_of(bound: ToolContext, turn: Turn | None) -> Run | None:
    if turn is not None:
        return turn.run
    if (run := current_run()) is not None and run.id == bound.run_id:
        return run
    return bound.host._open_run(bound.run_id) if isinstance(bound.host, ObserverHost) else None
