"""examples/agent.py as a real process, against a model server on the loopback."""

import json
import re
import signal
import sys

import psutil
import pytest

from pyobserver import read_ledger
from tests.model_server import ModelServer, sse
from tests.support import ROOT, doc_examples, run_python, wait_until


def reply(delta, finish_reason):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return sse({"object": "chat.completion.chunk", "choices": [choice]}, done=True)


def says(text):
    return reply({"content": text}, "stop")


def calls(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return reply({"tool_calls": [{"index": 0, "id": "c", "function": function}]}, "tool_calls")


def runs_python(code):
    return calls("run_command", argv=[sys.executable, "-u", "-c", code])


@pytest.fixture
def start_agent(start_process, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "*")

    def start(server):
        options = ["--url", server.url, "--model", "m", "--page", "200"]
        command = [sys.executable, ROOT / "examples/agent.py", *options, "Do it"]
        return start_process(
            command, cwd=tmp_path, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        )

    return start


def tool_outputs(server):
    return [one["content"] for one in server.requests[-1].json["messages"] if one["role"] == "tool"]


def verdicts(tmp_path):
    return [seen.event.verdict for seen in read_ledger(tmp_path / "runs", kinds=["gate.decision"])]


def test_a_model_that_follows_the_marks_reads_the_whole_file(start_agent, tmp_path):
    text = "".join(f"line {n} 日本\n" for n in range(60))
    (tmp_path / "notes.txt").write_text(text, encoding="utf-8")
    mark = re.compile(r"\n\[truncated; continue with offset=(\d+)\]$")

    def respond(request):
        last = request.json["messages"][-1]
        if last["role"] == "user":
            return calls("read_file", path="notes.txt")
        if found := mark.search(last["content"]):
            return calls("read_file", path="notes.txt", offset=int(found[1]))
        return says("All read.")

    with ModelServer(respond) as server:
        shown, _ = start_agent(server).communicate(timeout=60)
    pages = tool_outputs(server)
    assert len(pages) > 2
    assert "".join(mark.sub("", page) for page in pages) == text
    assert shown == "[reading notes.txt]\n" * len(pages) + "All read.\n"


def test_a_command_runs_only_after_a_yes(start_agent, tmp_path):
    with ModelServer() as server:
        server.queue(runs_python("print(6 * 7)"))
        server.queue(runs_python("open('made', 'w')"))
        server.queue(calls("delete_file", path="x"))
        server.queue(calls("read_file", path="../beside.txt"))
        server.queue(says("Done."))
        agent = start_agent(server)
        shown, _ = agent.communicate("y\nn\n", timeout=60)

    assert agent.returncode == 0
    assert "[y/N] 42\n" in shown
    assert not (tmp_path / "made").exists()
    assert tool_outputs(server)[0] == "exit code 0\n42\n"
    assert "outside the working folder" in tool_outputs(server)[3]
    assert verdicts(tmp_path) == [
        *("confirmation_requested", "confirmed", "executed"),
        *("confirmation_requested", "rejected"),
        "denied",
        *("allowed", "failed"),
    ]


SLEEPER = "import os, time; print(os.getpid()); time.sleep(100)"


def test_output_streams_and_ctrl_c_kills_the_command(start_agent, tmp_path):
    with ModelServer() as server:
        server.queue(runs_python(SLEEPER))
        agent = start_agent(server)
        print("y", file=agent.stdin, flush=True)
        pid = next(int(line.split()[-1]) for line in agent.stdout if "[y/N]" in line)
        agent.send_signal(signal.SIGINT)
        assert agent.wait(60) == 130
    wait_until(lambda: not psutil.pid_exists(pid))
    assert verdicts(tmp_path)[-1] == "stopped"


def test_the_token_kills_the_command():
    code = """
        import sys
        from agent_tools import run_command
        from pyobserver.tools import Allow, ToolCall, ToolContext, ToolGate

        ctx = ToolContext("s", user_event_tx=lambda event: ctx.cancel_token.cancel())
        call = ToolCall("c", "run_command", {"argv": [sys.executable, "-u", "-c", sys.argv[1]]})
        print(ToolGate(lambda call: Allow()).run(run_command, call, ctx).output)
    """
    assert "cancelled while it ran" in run_python(code, SLEEPER, cwd=ROOT / "examples").stdout


@pytest.mark.parametrize("page", ["docs/tools.md", "docs/background.md"])
def test_the_examples_of_a_page_print_what_it_shows(page, tmp_path):
    printed = run_python("\n".join(doc_examples(page)), cwd=tmp_path)
    assert printed.stdout == "".join(doc_examples(page, "text")) != ""
    assert printed.stderr == ""
