"""Puts a gate's question by LangGraph's `interrupt`, and gives each call its own answer.

LangGraph hands a node its answers in the order that they are asked for, and the calls of a
`ToolNode` race. So we keep which call each pause has shown.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from langgraph.errors import GraphInterrupt
from langgraph.types import interrupt

from pyobserver.integrations._common import field as field_of
from pyobserver.tools import Answer, Question

# Nothing tells us that a pause will never be resumed, so the oldest are forgotten.
_MAX_TASKS = 4096


@dataclass
class _Task:
    """What one node has asked at one step of its graph."""

    shown: dict[int, dict[str, Any]] = field(default_factory=dict)  # by the answer's place
    # The rest is of one execution: each resuming runs the node anew.
    execution: object = None
    answers: dict[str, object] = field(default_factory=dict)
    taken: int = 0
    pause: tuple[Any, ...] | None = None


_tasks: OrderedDict[str, _Task] = OrderedDict()
_lock = threading.Lock()


class Pausing:
    """The pause of one call."""

    def __init__(self, request: Any) -> None:
        config = getattr(request.runtime, "config", None) or {}
        metadata = config.get("metadata") or {}
        self._call_id = request.tool_call["id"] or ""
        self._key = metadata.get("langgraph_checkpoint_ns", "")
        self._execution = getattr(config.get("callbacks"), "parent_run_id", None)
        # `create_agent` sends each call to a task of its own.
        is_sent = "__pregel_push" in metadata.get("langgraph_path", ())
        self._is_alone = is_sent or _count_calls(request.state) == 1

    def known_answer(self) -> Answer | None:
        """The answer to an earlier pause. A no must stand even if the policy no longer asks."""
        with _lock:
            task = _tasks.get(self._key)
            shown = task.shown.values() if task else ()
            value = next((one for one in shown if one["call_id"] == self._call_id), None)
            if task is None or value is None:
                return None
            try:
                return _answer_in(self._take(task, value))
            except GraphInterrupt:
                return None  # `ask` raises it again, once the gate has reported the request

    def ask(self, question: Question) -> Answer:
        call = question.call
        value = {"call_id": call.call_id, "tool": call.name, "input": call.input}
        with _lock:
            task = _tasks.setdefault(self._key, _Task())
            _tasks.move_to_end(self._key)
            if len(_tasks) > _MAX_TASKS:
                _tasks.popitem(last=False)
            return _answer_in(self._take(task, value | {"reason": question.reason}))

    def _take(self, task: _Task, value: dict[str, Any]) -> object:
        if task.execution != self._execution:
            task.execution, task.answers, task.taken, task.pause = self._execution, {}, 0, None
        while self._call_id not in task.answers:
            if task.pause is not None:
                # Only one pause of a node is shown, so all must be the same.
                raise GraphInterrupt(*task.pause)
            try:
                reply = interrupt(value)
            except GraphInterrupt as pause:
                task.shown[task.taken], task.pause = value, pause.args
                raise
            named = reply.get("call_id") if isinstance(reply, Mapping) else None
            shown = task.shown.get(task.taken, value if self._is_alone else {})
            owner = named or shown.get("call_id")
            task.taken += 1
            if owner is not None:
                task.answers[owner] = reply
        return task.answers[self._call_id]


def _count_calls(state: Any) -> int:
    messages = state if isinstance(state, list) else field_of(state, "messages")
    calls = (getattr(message, "tool_calls", None) for message in reversed(messages or ()))
    return len(next(filter(None, calls), ()))


def _answer_in(reply: Any) -> Answer:
    """Only a real yes will do: the reply "no" is truthy as well."""
    match reply:
        case Answer():
            return reply
        case bool():
            return Answer(reply)
        case {"approved": bool(approved)}:
            return Answer(approved, str(reply.get("by") or ""), str(reply.get("reason") or ""))
        case {"decisions": [{"type": "approve" | "reject" as kind, **rest}]}:
            # As LangChain's own `HumanInTheLoopMiddleware` is answered.
            return Answer(kind == "approve", reason=str(rest.get("message") or ""))
    reason = f'the answer must be True, False or {{"approved": True}}, not {reply!r:.80}'
    return Answer(False, reason=reason)
