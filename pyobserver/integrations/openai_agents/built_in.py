"""The calls that the Agents SDK carries out itself, and that are no functions.

They are read from the SDK's plan and not from the model's reply, since it is the SDK that decides
which tool gets an item. For example, it takes a function call named `apply_patch` for a patch.
"""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pyobserver import ToolCall
from pyobserver.integrations._common import field

COMPUTER = "computer_tool"
LOCAL_SHELL = "local_shell_tool"


class _Kind(NamedTuple):
    # The plan's list of such runs.
    runs: str
    # The fields that may hold the input. The SDK carries out the first that is filled.
    inputs: tuple[str, ...]


# By the field of a run that holds its tool.
_KINDS = {
    COMPUTER: _Kind("computer_actions", ("actions", "action")),
    "custom_tool": _Kind("custom_tool_calls", ("input",)),
    "shell_tool": _Kind("shell_calls", ("action",)),
    "apply_patch_tool": _Kind("apply_patch_calls", ("operations", "operation")),
    LOCAL_SHELL: _Kind("local_shell_calls", ("action",)),
}


def runs_in(plan: Any) -> Iterator[Any]:
    for kind in _KINDS.values():
        yield from getattr(plan, kind.runs)


def kind_of(run: Any) -> str:
    return next(name for name in _KINDS if hasattr(run, name))


def call_of(run: Any) -> ToolCall:
    kind, item = kind_of(run), run.tool_call
    if hasattr(item, "model_dump"):
        item = item.model_dump(mode="json", exclude_none=True, warnings=False)
    *batches, single = (field(item, name) for name in _KINDS[kind].inputs)
    input = next(filter(None, batches), single)
    input = input if isinstance(input, dict) else {"input": input}
    return ToolCall(field(item, "call_id"), getattr(run, kind).name, input)


def raiser_of(error: BaseException, runs: Sequence[Any]) -> Any:
    """The run that was being carried out when `error` was raised, or None."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") == "agents.run_internal.tool_actions":
            held = frame.f_locals.get("call") or frame.f_locals.get("action")
            if any(held is run for run in runs):
                return held
    return None
