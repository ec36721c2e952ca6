"""The tools of examples/agent.py, and their descriptions for a model."""

import codecs
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path

from pyobserver.tools import ToolContext


def read_file(ctx: ToolContext, path: str, offset: int = 0) -> str:
    """Read a text file under the working folder. A long one comes in pages."""
    file = Path(path).resolve()
    if not file.is_relative_to(Path.cwd()):
        raise PermissionError(f"{path} is outside the working folder")
    ctx.emit_progress(f"reading {path}")
    return ctx.truncate(file.read_text(encoding="utf-8-sig", errors="replace"), offset)


def run_command(ctx: ToolContext, argv: list[str]) -> str:
    """Run a program, without a shell. Returns its exit code and the end of its output."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    output = ""
    keep = (ctx.max_output_chars or 100_000) - len("exit code -255\n")
    process = subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        bufsize=0,
        start_new_session=True,
    )

    def kill() -> None:
        # Kill the whole group, since a child of the program would keep the pipe open.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    with process, ctx.cancel_token.on_cancel(kill):
        assert process.stdout is not None
        try:
            while chunk := process.stdout.read(65_536):
                text = decoder.decode(chunk)
                ctx.emit_partial_result(ctx.call_id, text, True)
                output = (output + text)[-keep:]
            process.wait()
        except BaseException:
            kill()
            raise
    ctx.cancel_token.raise_if_cancelled()
    ctx.emit_partial_result(ctx.call_id, "", False)
    return f"exit code {process.returncode}\n{output}"


TOOLS: dict[str, Callable[..., str]] = {"read_file": read_file, "run_command": run_command}
_PARAMETERS = {
    "read_file": {
        "properties": {"path": {"type": "string"}, "offset": {"type": "integer"}},
        "required": ["path"],
    },
    "run_command": {
        "properties": {"argv": {"type": "array", "items": {"type": "string"}}},
        "required": ["argv"],
    },
}
SCHEMAS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": tool.__doc__,
            "parameters": {"type": "object", **_PARAMETERS[name]},
        },
    }
    for name, tool in TOOLS.items()
]
