"""The demo's agent. Its replies are a script and its files a dict: no model, network or disk."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from dataclasses import dataclass

import pyobserver as po
from pyobserver.tools import PatternPolicy, ToolContext, ToolGate

_MODEL = "scripted"
_QUERY = "Why did last night's build fail? Fix it and tidy up."
_FIRST_TOKEN_S = 0.12
_TOKEN_S = 0.02


@dataclass(frozen=True)
class _Reply:
    text: str
    call: po.ToolCall | None = None
    thinking: str = ""


_SCRIPT = (
    _Reply(
        "I'll start with the build log.",
        po.ToolCall("c1", "read_file", {"path": "build.log"}),
        thinking="The log should name the step that failed.",
    ),
    _Reply(
        "The tests timed out after 30 s. I'll raise the limit.",
        po.ToolCall("c2", "write_file", {"path": "ci.toml", "text": "timeout = 120"}),
    ),
    _Reply(
        "Now I'll remove the old log.",
        po.ToolCall("c3", "delete_file", {"path": "build.log"}),
    ),
    _Reply("The limit is now 120 s. I may not delete files, so build.log is still there."),
)


class _Files:
    """The tools."""

    def __init__(self) -> None:
        self._texts = {"build.log": "compile: ok\ntest: timed out after 30 s"}

    def read_file(self, ctx: ToolContext, path: str) -> str:
        lines = self._texts[path].splitlines()
        for number in range(1, len(lines) + 1):
            ctx.emit_progress(f"reading {path}: line {number} of {len(lines)}")
        return lines[-1]

    def write_file(self, ctx: ToolContext, path: str, text: str) -> str:
        self._texts[path] = text
        return f"wrote {len(text)} characters"

    def delete_file(self, ctx: ToolContext, path: str) -> str:
        del self._texts[path]
        return "deleted"


def _tokens(text: str) -> list[str]:
    return re.findall(r"\s*\S+", text)


def run_agent(
    host: po.ObserverHost, speed: float, after_token: Callable[[str], None] = lambda token: None
) -> str:
    """Run the script, and return the run's id."""
    policy = PatternPolicy(allow="read_*", ask="write_*", deny="delete_*")
    gate = ToolGate(policy, confirm=lambda call, reason: True, surface="demo")
    files, history = _Files(), _tokens(_QUERY)
    with host.run(session_id="demo") as run:
        ctx = ToolContext(run.session_id, host=host)
        for reply in _SCRIPT:
            with run.turn(_QUERY if reply is _SCRIPT[0] else "") as turn:
                spoken = _speak(turn, reply, speed, after_token)
                turn.usage(len(history), len(spoken), model=_MODEL)
                history += spoken
                if call := reply.call:
                    tool = getattr(files, call.name)
                    result = gate.run(tool, call, ctx, turn=turn, actor="scripted-agent")
                    history += _tokens(result.output)
    return run.id


def _speak(
    turn: po.Turn, reply: _Reply, speed: float, after_token: Callable[[str], None]
) -> list[str]:
    time.sleep(_FIRST_TOKEN_S / speed)
    for emit, text in (turn.thinking, reply.thinking), (turn.text, reply.text):
        for token in _tokens(text):
            emit(token)
            after_token(token)
            time.sleep(_TOKEN_S / speed)
    turn.emit(
        po.ResponseContext(
            turn.index,
            reply.text,
            thinking=reply.thinking,
            tool_calls=(reply.call,) if reply.call else (),
            stop_reason="tool_use" if reply.call else "end_turn",
            model=_MODEL,
        )
    )
    return _tokens(reply.thinking) + _tokens(reply.text)
