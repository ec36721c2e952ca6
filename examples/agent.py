"""A small agent: it reads files freely, and asks before it runs a command.

    python examples/agent.py --url URL --model MODEL "How many tests does this project have?"

URL is the base of any server that speaks OpenAI's chat format; its key, if it needs one, comes
from OPENAI_API_KEY. Ctrl-C stops the running tool and the run. Watch with `pyobserver tail agent`,
and afterwards see `pyobserver audit runs`.
"""

import argparse
import getpass
import json
import os
import sys
import urllib.request
from typing import Any

from agent_tools import SCHEMAS, TOOLS

from pyobserver import EventHub, EventLedgerObserver, ObserverHost, TextDeltaContext, Turn
from pyobserver.streams import StreamError, read_sse
from pyobserver.tools import (
    PartialResult,
    PatternPolicy,
    Progress,
    ToolCall,
    ToolContext,
    ToolGate,
    UserEvent,
)

MAX_TURNS = 20
POLICY = PatternPolicy(allow="read_file", ask="run_command")


def show(text: str) -> None:
    """Print without control characters, which could let a model or a tool fake the prompt."""
    print("".join(c if c.isprintable() or c in "\n\t" else "?" for c in text), end="", flush=True)


class Printer:
    def on_text_delta(self, ctx: TextDeltaContext) -> None:
        show(ctx.delta)


def render(event: UserEvent) -> None:
    match event:
        case Progress(text):
            show(f"[{text}]\n")
        case PartialResult(content=content):
            show(content)


def confirm(call: ToolCall, reason: str) -> bool:
    show(f"\n{call.name} {json.dumps(call.input)}: {reason}. Run it? [y/N] ")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def no_such_tool(ctx: ToolContext, /, **arguments: object) -> str:
    raise LookupError(f"the tools are {', '.join(TOOLS)}")


def ask_model(url: str, model: str, messages: list[Any], turn: Turn) -> list[ToolCall]:
    """Stream one reply into `turn`, add it to `messages`, and return its tool calls."""
    body = {"model": model, "messages": messages, "tools": SCHEMAS, "stream": True}
    request = urllib.request.Request(
        f"{url.rstrip('/')}/chat/completions",
        json.dumps(body | {"stream_options": {"include_usage": True}}).encode(),
        {"Content-Type": "application/json"},
    )
    if key := os.environ.get("OPENAI_API_KEY"):
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    with urllib.request.urlopen(request, timeout=120) as reply:
        response = read_sse(iter(reply.read1, b""), turn)
    message: dict[str, Any] = {"role": "assistant", "content": response.text}
    for call in response.tool_calls:
        function = {"name": call.name, "arguments": json.dumps(call.input)}
        entry = {"id": call.call_id, "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(entry)
    messages.append(message)
    return list(response.tool_calls)


def run_agent(options: argparse.Namespace, host: ObserverHost, gate: ToolGate) -> None:
    ctx = ToolContext("example", user_event_tx=render, max_output_chars=options.page)
    messages: list[Any] = [{"role": "user", "content": options.task}]
    with host.run(session_id=ctx.session_id) as run:
        for index in range(MAX_TURNS):
            with run.turn("" if index else options.task) as turn:
                if not (calls := ask_model(options.url, options.model, messages, turn)):
                    return
                for call in calls:
                    tool = TOOLS.get(call.name, no_such_tool)
                    result = gate.run(tool, call, ctx, turn=turn, actor=getpass.getuser())
                    messages.append(
                        {"role": "tool", "tool_call_id": call.call_id, "content": result.output}
                    )
        run.end(stop_reason="max_turns")
        show(f"[stopped after {MAX_TURNS} turns]")


def main() -> int:
    parser = argparse.ArgumentParser(description="A small agent with gated tools.")
    parser.add_argument("task")
    parser.add_argument("--url", required=True, help="the base URL, which often ends in /v1")
    parser.add_argument("--model", required=True)
    parser.add_argument("--ledger", default="runs", help="the ledger's folder")
    parser.add_argument("--page", type=int, default=8000, help="characters in a tool's output")
    options = parser.parse_args()

    host = ObserverHost()
    try:
        with EventHub(name="agent") as hub, EventLedgerObserver(options.ledger) as ledger:
            for observer in Printer(), hub, ledger:
                host.register(observer)
            run_agent(options, host, ToolGate(POLICY, confirm=confirm, surface="cli", audit=ledger))
    except KeyboardInterrupt:
        return 130
    except (OSError, StreamError) as error:
        print(f"agent: {error}", file=sys.stderr)
        return 1
    finally:
        print()
    return 0


if __name__ == "__main__":
    sys.exit(main())
