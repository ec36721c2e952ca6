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
from langgraph.types import interrupt

from pyobserver import ToolCall
from pyobserver.integrations._claims import setting
from pyobserver.integrations._gating import question_id
from pyobserver.integrations.langchain.answers import (
    FILED,
    Filed,
    answer_in,
    filed_in,
    filing,
    is_filed,
    is_plain_no,
    loops_of,
    question_in,
    rejects,
    reply_to,
)
from pyobserver.integrations.langchain.dropped import Checkpoints, dropped_noes
from pyobserver.tools import Answer, Question, ToolGate

_SCRATCHPAD = "__pregel_scratchpad"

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
        try:
            self._answer(is_async=False).send(None)
        except StopIteration as stop:
            answer: Answer | None = stop.value
            return answer
        raise AssertionError("reading a sync saver cannot suspend")

    async def aanswer(self) -> Answer | None:
        return await self._answer(is_async=True)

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

    def _checkpoint(self) -> dict[str, Any]:
        graph = self._task["checkpoint_ns"].rpartition("|")[0]
        where = {"checkpoint_ns": graph, "checkpoint_id": self._task["checkpoint_map"][graph]}
        return {"configurable": self._task | where}

    async def _answer(self, *, is_async: bool) -> Answer | None:
        if self._pad is None:
            return None
        # The scratchpad takes no weak reference, so one of its own functions is the key.
        execution = self._pad.get_null_resume
        saved, noes, loops = None, [], loops_of(self._task)
        if execution not in _executions:
            noes = await dropped_noes(loops, is_async)
            is_resumed = self._pad.resume or self._pad.get_null_resume(False) is not None
            if is_resumed and (saver := self._task.get("__pregel_checkpointer")) is not None:
                saved = await Checkpoints(saver, is_async).get(self._checkpoint())
        subject = question_id(self._gate, self._place, self._call)
        with _lock:
            if execution not in _executions:
                if saved is not None:
                    self._file(saved, loops)
                for no in noes:
                    if no not in filed_in(self._pad.resume):
                        self._keep(no)
                self._step_over_filed()
            twins = _executions.setdefault(execution, {}).setdefault(subject, [])
            if self._caller not in twins:
                twins.append(self._caller)
            self._id = f"{self._prefix}{subject}:{twins.index(self._caller)}"
            filed = filed_in(self._pad.resume)
        own = [one for one in filed if one["question_id"] == self._id]
        held = (one for one in own or filed if rejects(one, self._place, self._call))
        found = next(held, own[0] if own else None)
        return Answer(found["approved"], found["by"], found["reason"]) if found else None

    def _file(self, saved: Any, loops: list[Any]) -> None:
        """File the answer that this run was resumed with, unless it is for another's pause."""
        writes = (one for one in saved.pending_writes or () if f"{one[0]}:" == self._prefix)
        pauses = [pause for _, kind, some in writes if kind == "__interrupt__" for pause in some]
        if not pauses and is_plain_no(reply := reply_to(loops[:1])):
            # After `update_state` the calls may be others than were shown, so all are rejected.
            # This covers the next step alone. `dropped` finds the noes for the rest of the run.
            self._keep(filing(answer_in(reply)))
        for pause in pauses:
            shown = question_in(pause)
            # The pause of a sub-agent's gate comes up through this task too.
            if shown is None or not str(shown["question_id"]).startswith(self._prefix):
                continue
            if (reply := self._take(pause.id, reply_to(loops) is not None)) is not None:
                answer = answer_in(reply)
                named = reply.get("call_id") if isinstance(reply, Mapping) else None
                is_astray = answer.approved and named not in (None, shown["call_id"])
                self._keep(filing(answer, "" if is_astray else shown["question_id"], shown))

    def _take(self, pause_id: str, has_reply: bool) -> Any:
        """Take a pause's answer out of the reach of any `interrupt`."""
        bare, values = self._pad.get_null_resume(True), self._pad.resume
        if (by_id := self._task.get("__pregel_resume_map")) is None:
            # The checkpoint keeps the last bare answer, and offers it to a run that brought none.
            return bare if has_reply else None
        reply = by_id.get(pause_id)
        if values and values[-1] is reply:
            values.pop()
        return reply

    def _keep(self, filed: Filed) -> None:
        self._pad.resume.append({FILED: filed})

    def _step_over_filed(self) -> None:
        """Advance the task's resume counter past the filed answers, so no `interrupt` gets one."""
        values = self._pad.resume
        if filed := [one for one in values if is_filed(one)]:
            first, *_ = [self._pad.interrupt_counter() for _ in filed]
            others = [one for one in values if not is_filed(one)]
            values[:] = [*others[:first], *filed, *others[first:]]
            self._save()

    def _save(self) -> None:
        if self._pad.resume:
            self._task["__pregel_send"]([("__resume__", self._pad.resume)])
