"""A gate's `confirm` that waits for an answer from another process."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from pyobserver.control.checks import check_timeout, lacks_control
from pyobserver.events.values import ToolCall
from pyobserver.host.questions import Answer, Question
from pyobserver.hub.controlled.desk import HUB_CLOSED
from pyobserver.hub.hub import EventHub


class RemoteConfirm:
    """Puts each question on the hub's list, where `Control` and the command line find it.

    The call is rejected if no answer comes in `timeout` seconds, or if the hub closes first.
    Threads, tasks and forked children may share a `RemoteConfirm`. If the call's host has a
    `Redactor`, the listed question is redacted.
    """

    def __init__(self, hub: EventHub, *, timeout: float | None = 300.0) -> None:
        if not isinstance(hub, EventHub):
            raise TypeError(f"hub must be the agent's EventHub, not {hub!r:.80}")
        if not hub.control:
            raise lacks_control(hub.name)
        self.hub = hub
        self.timeout = check_timeout(timeout)

    def ask(self, question: Question) -> Answer:
        """Block until the first answer, the timeout, the hub's closing or a cancellation."""
        with self._listing(question) as wait:
            return wait()

    def _listing(self, question: Question) -> AbstractContextManager[Callable[[], Answer]]:
        desk = self.hub._publisher.desk()
        if desk is None:
            return nullcontext(lambda: HUB_CLOSED)
        return desk.listing(_redacted(question), self.timeout)

    def __repr__(self) -> str:
        return f"<RemoteConfirm on the hub {self.hub.name!r}>"


def _redacted(question: Question) -> Question:
    host = question.host or (question.run.host if question.run else None)
    if host is None or host._redaction is None:
        return question
    call, field = question.call, host._redaction.field
    shown = ToolCall(call.call_id, field("tool", call.name), field("input", call.input))
    return dataclasses.replace(question, call=shown, reason=field("reason", question.reason))
