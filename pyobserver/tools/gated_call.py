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
from pyobserver.events.values import ToolCall, forgive_value
from pyobserver.host.handles import Run, Span, Turn, current_run, outcome_of, why_cut_short
from pyobserver.host.host import ObserverHost
from pyobserver.host.questions import Question
from pyobserver.host.steps import Step, call_all, once, together
from pyobserver.tools.context import ToolContext
from pyobserver.tools.joint_token import JointToken
from pyobserver.tools.report import Report
from pyobserver.tools.texts import TEXTS

if TYPE_CHECKING:
    from pyobserver.tools.audit import Audit, JournalAudit

_NO_HOST = ObserverHost()
# Not `jsontext`: an auditor must be able to compute a digest again, and orjson has its own
# spelling of floats.
_canonical = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, sort_keys=True, separators=(",", ":")
).encode


class GatedCall(Span):
    """Starts with `tool.call` and ends with one last decision and one `tool.result`.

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
    ) -> None:
        self.ctx = bound = _bind(ctx, call.call_id, turn)
        self._run = run = _run_of(bound, turn)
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
        self._session_id = bound.session_id or (turn.run.session_id if turn else "")
        self._digest = _digest(call.input)
        # Kept apart from `ctx`, which the tool is free to change.
        self._subject = bound.turn, call.call_id, call.name
        self._run_id = bound.run_id
        self._results: list[ToolPostContext] = []
        self._siblings = {} if turn is None else turn._children
        self._unfinished: Report | None = None  # of a decision that is not the last
        self._rest: list[Step] = []  # of its end

    def begin(self, call: ToolCall, turn: Turn | None) -> None:
        start = ToolPreContext(*self._subject, input=copy_of(call.input), run_id=self._run_id)
        self._begin(turn, partial(self._host.emit, start))

    def question(self, call: ToolCall, reason: str) -> Question:
        return Question(call, reason, self._run_id, self._subject[0], self.token, self._run)

    def step(self, verdict: Verdict, reason: str = "", decided_by: str = "") -> str | None:
        """Report a decision that is not the last. Returns why the audit lacks it, if it does."""
        self._unfinished = report = self._report(verdict, reason, decided_by, is_last=False)
        try:
            # An end that comes after this test finds the report, and completes it first.
            if not self.ended:
                call_all(*report.steps())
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
        return Report(decision, self._host, self._audit, is_last=is_last)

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
        self._cut_short(*outcome_of(error, None), None)

    def _end_with_parent(self, error: str | None, stop_reason: str | None) -> None:
        self._cut_short(error, stop_reason, why_cut_short(error, stop_reason))
        # If the turn has come in the middle of this call's end, the rest of that goes first.
        call_all(*self._rest)

    def _cut_short(self, error: str | None, stop_reason: str | None, why: str | None) -> None:
        if not self.ended:
            reason = stop_reason or error or "its turn ended first"
            report = self._ending(Verdict.STOPPED, reason, self._stopped_text(), why)
            # Twice, since a tool that is not told would go on if the first is interrupted.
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
        tell = once(self._host.on_tool_post, result)
        return together(
            [
                partial(self._results.append, result),
                partial(self._rest.extend, [earlier, report.complete, tell]),
                # It stays a child of its turn until all is told.
                partial(self._siblings.setdefault, self, None),
                earlier,
                *report.steps(),
                tell,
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
            is_error=is_error,
            duration_ms=self._elapsed_ms(),
            stop_reason=why,
            run_id=self._run_id,
        )


def _digest(given: object) -> str:
    try:
        text = _canonical(given)
    except BaseException as error:  # it is no JSON
        forgive_value(error)
        text = _canonical(to_json_value(given))
    return hashlib.sha256(text.encode("utf-8", "backslashreplace")).hexdigest()


def _bind(ctx: ToolContext, call_id: str, turn: Turn | None) -> ToolContext:
    bound = ctx.clone()
    bound.call_id = call_id
    if turn is not None:
        bound.host, bound.run_id, bound.turn = turn.run.host, turn.run.id, turn.index
    elif not bound.run_id:
        # Looked up now: the tool's own threads, and action observers, are outside the `with`.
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
