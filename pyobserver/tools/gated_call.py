"""Reports the steps of one gated call: to the host, the action observers and the audit."""

from __future__ import annotations

import hashlib
import json
import time
from typing import TYPE_CHECKING, Any

from pyobserver.events.contexts import GateDecisionContext, ToolPostContext, ToolPreContext
from pyobserver.events.convert import to_json_value
from pyobserver.events.kinds import Verdict
from pyobserver.events.payload import copy_of
from pyobserver.events.values import ToolCall
from pyobserver.host.handles import Turn, _Span, current_run, why_cut_short
from pyobserver.host.host import ObserverHost
from pyobserver.tools.actions import announce
from pyobserver.tools.context import ToolContext
from pyobserver.tools.texts import TEXTS

if TYPE_CHECKING:
    from pyobserver.tools.audit import Audit, JournalAudit

_NO_HOST = ObserverHost()
# Not `jsontext`: an auditor must be able to compute a digest again, and orjson has its own
# spelling of floats.
_canonical = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, sort_keys=True, separators=(",", ":")
).encode


class GatedCall(_Span):
    """Starts with `tool.call` and ends with one last decision and one `tool.result`.

    It is a child of its turn, so a turn that ends first stops the call.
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
        self._result: ToolPostContext | None = None
        self._stop_reason: str | None = None
        self.token = bound.cancel_token
        start = ToolPreContext(*self._subject, input=copy_of(call.input), run_id=self._run_id)
        self._begin(turn, start, self._host)

    def step(self, verdict: Verdict, reason: str = "") -> str | None:
        """Report a decision that is not the last. Returns why the audit lacks it, if it does."""
        return self._decide(verdict, reason) if self._open else None

    def _decide(self, verdict: Verdict, reason: str) -> str | None:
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
            run_id=self._run_id,
        )
        announce(decision)
        if self._audit is not None:
            return self._audit.record(decision, self._host)
        self._host.on_gate_decision(decision)
        return None

    def finish(self, verdict: Verdict, reason: str, output: Any) -> ToolPostContext:
        """Report the last decision and the result, unless the call has ended already."""
        if self._claim_end():
            self._report_end(verdict, reason, output)
        return self._result or self._post(self._stopped_text(), is_error=True)

    def refuse(self, verdict: Verdict, reason: str, text: str, **values: object) -> ToolPostContext:
        """Finish with one of `texts` as the output."""
        return self.finish(verdict, reason, text.format(tool=self.tool, reason=reason, **values))

    def stop(self, reason: str = "cancelled") -> ToolPostContext:
        self.token.cancel()
        return self.finish(Verdict.STOPPED, reason, self._stopped_text())

    def _end_with_parent(self, error: str | None, stop_reason: str | None) -> None:
        if self._claim_end():
            self._stop_reason = why_cut_short(error, stop_reason)
            self._emit_end(error, stop_reason)

    def _emit_end(self, error: str | None, stop_reason: str | None) -> None:
        self.token.cancel()
        reason = stop_reason or error or "its turn ended first"
        self._report_end(Verdict.STOPPED, reason, self._stopped_text())

    def _report_end(self, verdict: Verdict, reason: str, output: Any) -> None:
        self._result = self._post(output, is_error=verdict is not Verdict.EXECUTED)
        try:
            self._decide(verdict, reason)
        finally:
            self._host.on_tool_post(self._result)

    def _stopped_text(self) -> str:
        text = self.texts.stopped_during if self.has_started else self.texts.stopped_before
        return text.format(tool=self.tool)

    def _post(self, output: Any, *, is_error: bool) -> ToolPostContext:
        return ToolPostContext(
            *self._subject,
            output=output,
            is_error=is_error,
            duration_ms=self._elapsed_ms(),
            stop_reason=self._stop_reason,
            run_id=self._run_id,
        )


def _digest(given: object) -> str:
    try:
        text = _canonical(given)
    except Exception:  # it is no JSON
        text = _canonical(to_json_value(given))
    return hashlib.sha256(text.encode("utf-8", "backslashreplace")).hexdigest()


def _bind(ctx: ToolContext, call_id: str, turn: Turn | None) -> ToolContext:
    bound = ctx.clone()
    bound.call_id = call_id
    bound.cancel_token = ctx.cancel_token.child()
    if turn is not None:
        bound.host, bound.run_id, bound.turn = turn.run.host, turn.run.id, turn.index
    elif not bound.run_id:
        # Looked up now: the tool's own threads, and action observers, are outside the `with`.
        if bound.host is not None:
            bound.run_id = bound.host._implied_run_id()
        elif (run := current_run()) is not None:
            bound.run_id = run.id
    return bound
