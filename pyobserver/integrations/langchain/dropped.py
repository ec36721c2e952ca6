"""Finds the noes that `update_state` would lose.

An update makes a new checkpoint, whose tasks have new ids and none of the old tasks' pauses and
answers. Those are still in the checkpoints before it, so a run that resumes an update reads back.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from langgraph.types import Command

from pyobserver.integrations.langchain.answers import (
    Filed,
    answer_in,
    filed_in,
    filing,
    is_plain_no,
    question_in,
    reply_to,
)

_UNFINISHED_WRITES = ("__interrupt__", "__resume__", "__error__", "__error_source_node__")
_NO_TASK = "00000000-0000-0000-0000-000000000000"

_found: weakref.WeakKeyDictionary[object, list[Filed]] = weakref.WeakKeyDictionary()


class Checkpoints(NamedTuple):
    """Reads a saver. Unless `is_async`, its coroutines never suspend, so they need no loop."""

    saver: Any
    is_async: bool

    async def get(self, config: dict[str, Any]) -> Any:
        if self.is_async:
            return await self.saver.aget_tuple(config)
        return self.saver.get_tuple(config)

    async def matching(self, config: dict[str, Any], filter: dict[str, Any]) -> list[Any]:
        while True:
            try:
                if self.is_async:
                    return [one async for one in self.saver.alist(config, filter=filter)]
                return list(self.saver.list(config, filter=filter))
            except RuntimeError as error:
                # `InMemorySaver` lists without a lock, and fails if another task saves meanwhile.
                if "changed size during iteration" not in str(error):
                    raise


async def dropped_noes(loops: list[Any], is_async: bool) -> list[Filed]:
    """The noes that hold throughout the run of these loops. The innermost loop comes first."""
    noes = []
    for depth, loop in enumerate(loops):
        is_resumed = any(isinstance(one.input, Command | None) for one in loops[depth:])
        if not (is_resumed and loop._has_persisted_parent):
            continue
        if loop not in _found:
            # Only the first reading counts, since a later one could see this run's own pauses.
            _found.setdefault(loop, await _noes_of(loop, reply_to(loops[depth:]), is_async))
        noes += _found[loop]
    return noes


async def _noes_of(loop: Any, reply: Any, is_async: bool) -> list[Filed]:
    checkpoints = Checkpoints(loop.checkpointer, is_async)
    saved = await checkpoints.get(loop._initial_checkpoint_config)
    if saved is None or saved.metadata.get("source") == "loop":
        return []
    history, is_whole = [saved], True
    while saved is not None and (source := saved.metadata.get("source")) != "loop":
        saved = saved.parent_config and await checkpoints.get(saved.parent_config)
        history += [saved] if saved else []
        # A copy is not a child of its original, and a saver may have pruned an update's parent.
        is_whole &= source != "fork" and (source != "update" or saved is not None)
    by_id = loop.config["configurable"].get("__pregel_resume_map")
    noes = _replied(history, reply, by_id, is_whole)
    for saved in history:
        # A step that has finished is being replayed on purpose, so its questions are put anew.
        if _pauses(saved, only_waiting=True):
            noes += await _recorded(checkpoints, saved)
    return noes


def _replied(
    history: list[Any], bare: Any, by_id: dict[str, Any] | None, is_whole: bool
) -> list[Filed]:
    """The noes that this run brings for dropped pauses. `history` begins where the run did."""
    live = _pauses(history[0])
    dropped = {id: pause for saved in history[1:] for id, pause in _pauses(saved).items()}
    if by_id is not None:
        replies = {id: reply for id, reply in by_id.items() if id not in live}
    elif live or bare is None:
        replies = {}
    else:
        last = next((saved for saved in history if _pauses(saved)), history[0])
        replies = dict.fromkeys(_pauses(last, only_waiting=True) or _pauses(last) or [""], bare)
    noes = []
    for id, reply in replies.items():
        if (answer := answer_in(reply)).approved:
            continue
        if id in dropped and (question := question_in(dropped[id])):
            noes.append(no := filing(answer, question=question))
            no["input"] = question.get("input")
        elif id not in dropped and not is_whole and is_plain_no(reply):
            noes.append(filing(answer))  # Nothing tells which call it is for, so it is for all.
    return noes


async def _recorded(checkpoints: Checkpoints, saved: Any) -> list[Filed]:
    """The noes that the tasks of a checkpoint had filed, with those of their subgraphs."""
    noes = [
        one
        for task, kind, values in saved.pending_writes or ()
        if kind == "__resume__" and task != _NO_TASK
        for one in filed_in(values)
        if one["about"] and not one["approved"]
    ]
    if _pauses(saved):
        where = saved.config["configurable"]
        parents = saved.metadata.get("parents", {}) | {
            where["checkpoint_ns"]: where["checkpoint_id"]
        }
        thread = {"configurable": {"thread_id": where["thread_id"]}}
        for child in await checkpoints.matching(thread, {"parents": parents}):
            noes += await _recorded(checkpoints, child)
    return noes


def _pauses(saved: Any, only_waiting: bool = False) -> dict[str, Any]:
    """A checkpoint's pauses by id, with those that came up from subgraphs."""
    writes = saved.pending_writes or ()
    finished = {task for task, kind, _ in writes if kind not in _UNFINISHED_WRITES}
    return {
        pause.id: pause
        for task, kind, pauses in writes
        if kind == "__interrupt__" and not (only_waiting and task in finished)
        for pause in pauses
    }
