"""Puts a gate's question by LangGraph's `interrupt`, and gives each question its own answer.

LangGraph hands a task its answers in the order that they are asked for, whatever was asked. So an
answer is filed under the question that the checkpoint shows as pending, and is kept in that form
among the task's resume values, which outlive the process.
"""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Mapping
from typing import Any

from langchain_core.runnables.config import var_child_runnable_config
from langgraph.types import Command, interrupt

from pyobserver import ToolCall
from pyobserver.integrations._claims import setting
from pyobserver.integrations._gating import question_id
from pyobserver.tools import Answer, Question, ToolGate

_SCRATCHPAD = "__pregel_scratchpad"
_FILED = "pyobserver_answer"

# For each execution of a task whose answers are filed: the calls that share a question's id.
_executions: weakref.WeakKeyDictionary[object, dict[str, list[int]]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


class Pausing:
    """One gate's question about one call. `place` counts the call's gates before this one."""

    def __init__(self, request: Any, call: ToolCall, gate: ToolGate, place: int) -> None:
        self._config: Any = getattr(request.runtime, "config", None) or {}
        self._task = self._config.get("configurable") or {}
        self._pad: Any = self._task.get(_SCRATCHPAD)
        if self._pad is None and "langgraph_step" in (self._config.get("metadata") or ()):
            raise RuntimeError("this version of langgraph hides a task's answers: install 1.3")
        self._call, self._gate, self._place = call, gate, place
        # A `ToolNode` makes a runtime for each call, and each attempt at it has that same one.
        self._caller = id(request.runtime)
        self._prefix = f"{self._task.get('__pregel_task_id')}:"
        self._id = ""

    def answer(self) -> Answer | None:
        """The answer to an earlier pause. A no must stand even if the policy no longer asks."""
        saver = self._saver_to_read()
        return self._answer(saver.get_tuple(self._checkpoint()) if saver is not None else None)

    async def aanswer(self) -> Answer | None:
        saver = self._saver_to_read()
        saved = await saver.aget_tuple(self._checkpoint()) if saver is not None else None
        return self._answer(saved)

    def ask(self, question: Question) -> None:
        """Always pauses, and leaves alone the answers that are for a tool's own `interrupt`."""
        call, pad = question.call, self._pad
        if pad is None:
            raise RuntimeError("only a call that a graph makes can pause: give the gate a confirm")
        value = {
            "call_id": call.call_id,
            "tool": call.name,
            "input": call.input,
            "reason": question.reason,
            "gate": self._place,
            "question_id": self._id,
        }
        spent = dataclasses.replace(
            pad, interrupt_counter=lambda: len(pad.resume), get_null_resume=lambda consume: None
        )
        self._save()
        config = self._config | {"configurable": self._task | {_SCRATCHPAD: spent}}
        with setting(var_child_runnable_config, config):
            interrupt(value)

    def _saver_to_read(self) -> Any:
        """The checkpointer if the task is being resumed. Other calls need no read, and get None."""
        if self._pad is None or self._pad.get_null_resume in _executions:
            return None
        is_resumed = self._pad.resume or self._pad.get_null_resume(False) is not None
        return self._task.get("__pregel_checkpointer") if is_resumed else None

    def _checkpoint(self) -> dict[str, Any]:
        graph = self._task["checkpoint_ns"].rpartition("|")[0]
        where = {"checkpoint_ns": graph, "checkpoint_id": self._task["checkpoint_map"][graph]}
        return {"configurable": self._task | where}

    def _answer(self, saved: Any) -> Answer | None:
        if self._pad is None:
            return None
        subject = question_id(self._gate, self._place, self._call)
        with _lock:
            # The scratchpad takes no weak reference, so one of its own functions is the key.
            if (execution := self._pad.get_null_resume) not in _executions:
                if saved is not None:
                    self._file(saved)
                self._step_over_filed()
            twins = _executions.setdefault(execution, {}).setdefault(subject, [])
            if self._caller not in twins:
                twins.append(self._caller)
            self._id = f"{self._prefix}{subject}:{twins.index(self._caller)}"
            filed = [one[_FILED] for one in self._pad.resume if _is_filed(one)]
        about = [self._place, self._call.call_id, self._call.name]
        own = [one for one in filed if one["question_id"] == self._id]
        # A no also holds for a call whose input has changed since.
        noes = [one for one in own or filed if not one["approved"]]
        found = next((one for one in noes if one["about"] in (about, None)), own and own[0])
        return Answer(found["approved"], found["by"], found["reason"]) if found else None

    def _file(self, saved: Any) -> None:
        """File the answer that this run was resumed with, unless it is for another's pause."""
        writes = (one for one in saved.pending_writes or () if f"{one[0]}:" == self._prefix)
        pauses = [pause for _, kind, some in writes if kind == "__interrupt__" for pause in some]
        replies = _replies_to(self._task)
        if not pauses:
            # `update_state` has dropped the pause. A yes is ignored, and a no rejects every call.
            reply = replies[0]
            if reply is False or (isinstance(reply, Mapping) and reply.get("approved") is False):
                self._keep(_answer_in(reply), "", None)
        for pause in pauses:
            shown = pause.value if isinstance(pause.value, dict) else {}
            # The pause of a sub-agent's gate comes up through this task too.
            if not str(shown.get("question_id")).startswith(self._prefix):
                continue
            if (reply := self._take(pause.id, replies)) is not None:
                answer = _answer_in(reply)
                named = reply.get("call_id") if isinstance(reply, Mapping) else None
                is_astray = answer.approved and named not in (None, shown["call_id"])
                about = [shown["gate"], shown["call_id"], shown["tool"]]
                self._keep(answer, "" if is_astray else shown["question_id"], about)

    def _take(self, pause_id: str, replies: list[Any]) -> Any:
        """Take a pause's answer out of the reach of any `interrupt`."""
        bare, values = self._pad.get_null_resume(True), self._pad.resume
        if (by_id := self._task.get("__pregel_resume_map")) is None:
            # The checkpoint keeps the last bare answer, and offers it to a run that brought none.
            return bare if any(one is not None for one in replies) else None
        reply = by_id.get(pause_id)
        if values and values[-1] is reply:
            values.pop()
        return reply

    def _keep(self, answer: Answer, asked: str, about: list[Any] | None) -> None:
        said = {"approved": answer.approved, "by": answer.by, "reason": answer.reason}
        self._pad.resume.append({_FILED: {"question_id": asked, "about": about, **said}})

    def _step_over_filed(self) -> None:
        """Advance the task's resume counter past the filed answers, so no `interrupt` gets one."""
        values = self._pad.resume
        if filed := [one for one in values if _is_filed(one)]:
            first, *_ = [self._pad.interrupt_counter() for _ in filed]
            others = [one for one in values if not _is_filed(one)]
            values[:] = [*others[:first], *filed, *others[first:]]
            self._save()

    def _save(self) -> None:
        if self._pad.resume:
            self._task["__pregel_send"]([("__resume__", self._pad.resume)])


def _replies_to(task: Mapping[str, Any]) -> list[Any]:
    """The `resume` value, or None, of the task's graph and then of each graph above it."""
    replies = []
    while call := task.get("__pregel_call"):
        loop = call.keywords["schedule_task"].__self__
        replies.append(loop.input.resume if isinstance(loop.input, Command) else None)
        task = loop.config["configurable"]
    return replies


def _is_filed(value: object) -> bool:
    return isinstance(value, dict) and _FILED in value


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
