"""What a graph is resumed with, and the form in which a gate's answers stand in a checkpoint."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from langgraph.types import Command

from pyobserver import ToolCall
from pyobserver.tools import Answer

FILED = "pyobserver_answer"


class _Said(TypedDict):
    # The question that it answers, or "" if that can no longer be asked.
    question_id: str
    # The gate's place, the call's id and the tool. A no without them is for every call.
    about: list[Any] | None
    approved: bool
    by: str
    reason: str


class Filed(_Said, total=False):
    """An answer among a task's resume values."""

    # Only a no to a dropped pause has it, since that call may come again under another id.
    input: Any


def filing(answer: Answer, asked: str = "", question: Mapping[str, Any] | None = None) -> Filed:
    about = [question["gate"], question["call_id"], question["tool"]] if question else None
    return Filed(
        question_id=asked, about=about, approved=answer.approved, by=answer.by, reason=answer.reason
    )


def is_filed(value: object) -> bool:
    return isinstance(value, dict) and FILED in value


def filed_in(values: Iterable[Any]) -> list[Filed]:
    return [one[FILED] for one in values if is_filed(one)]


def rejects(filed: Filed, place: int, call: ToolCall) -> bool:
    """A no also holds for a call whose input has changed since."""
    if filed["approved"] or filed["about"] is None:
        return not filed["approved"]
    gate, call_id, tool = filed["about"]
    is_repeated = "input" in filed and filed["input"] == call.input
    return (gate, tool) == (place, call.name) and (call_id == call.call_id or is_repeated)


def question_in(pause: Any) -> Mapping[str, Any] | None:
    """What an `Interrupt` shows, if it is a gate's."""
    shown = pause.value
    is_ours = isinstance(shown, dict) and {"question_id", "gate", "call_id", "tool"} <= shown.keys()
    return shown if is_ours else None


def _stated_in(reply: Any) -> Answer | None:
    """The answer, if the reply has one of the forms that we know."""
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
    return None


def answer_in(reply: Any) -> Answer:
    """Only a real yes will do: the reply "no" is truthy as well."""
    if (answer := _stated_in(reply)) is not None:
        return answer
    reason = f'the answer must be True, False or {{"approved": True}}, not {reply!r:.80}'
    return Answer(False, reason=reason)


def is_plain_no(reply: Any) -> bool:
    """Whether a reply reads as a no even though its question is not known."""
    return (answer := _stated_in(reply)) is not None and not answer.approved


def loops_of(task: Mapping[str, Any]) -> list[Any]:
    """LangGraph's loop for the task's graph, and then for each graph above it."""
    loops = []
    while call := task.get("__pregel_call"):
        if inspect.isfunction(call):  # A node with a timeout has it wrapped.
            call = inspect.getclosurevars(call).nonlocals["call"]
        loops.append(call.keywords["schedule_task"].__self__)
        task = loops[-1].config["configurable"]
    return loops


def reply_to(loops: Iterable[Any]) -> Any:
    """The `resume` value of the innermost of these loops that has one, or None."""
    replies = (loop.input.resume for loop in loops if isinstance(loop.input, Command))
    return next((reply for reply in replies if reply is not None), None)
