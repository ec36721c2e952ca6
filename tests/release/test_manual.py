"""Every program in the README and the manual of the last release runs on today's code.

They run as written, except that servers on loopback take the place of the hosts that they name.
"""

import asyncio
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pyobserver import EventHub, EventLedgerObserver, ObserverHost, attach
from tests.integrations.bridges.conftest import clean_environment, server, start_server  # noqa: F401
from tests.integrations.frameworks.conftest import model  # noqa: F401
from tests.integrations.frameworks.scripted import Say
from tests.support import (
    doc_examples,
    release_folder,
    require,
    run_python,
    unavailable,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("terminal")

QUESTION, ANSWER = "What is 2+2?", Say(("It is ", "4."))


def examples(page, language="python"):
    name = "README.md" if page == "README" else f"docs/{page}.md"
    return doc_examples(release_folder() / name, language)


def command_lines(page):
    return "".join(examples(page, "sh")).splitlines()


def shell(script):
    done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done.stdout


def speak(observer, run_id="r1"):
    host = ObserverHost()
    host.register(observer)
    with host.run(run_id=run_id) as run, run.turn() as turn:
        turn.text("Hello")


@pytest.fixture
def start_line(start_process):
    return lambda line: start_process(shlex.split(line, comments=True))


def test_the_readmes_program_is_seen_by_its_commands(start_line):
    [program], (tail, stats) = examples("README"), command_lines("README")
    watcher = start_line(tail)
    run_python(program.replace("timeout=10", "timeout=60"))  # a loaded machine starts slowly
    assert "It is 4." in watcher.communicate(timeout=60)[0]
    assert re.search(r"events\D+7\b|\b7 events", shell(stats))


@pytest.mark.parametrize("page", ["background", "events", "hub", "observers", "tools"])
def test_a_pages_programs_print_what_it_shows(page):
    programs = examples(page)
    done = run_python("\n".join(programs))
    assert programs
    assert (done.stdout, done.stderr) == ("".join(examples(page, "text")), "")


def test_the_recipe_for_gunicorn_and_the_command_of_the_container(start_line):
    [recipe], [compose] = examples("hub", "py"), examples("hub", "yaml")
    watcher = start_line(re.search("command: (.*)", compose)[1])
    with EventHub(name="chat") as hub:
        speak(hub)
        assert any("Hello" in line for line in watcher.stdout)
    with attach("api", follow=True) as sub:
        run_python(f"from pyobserver import *\n{recipe}host.run().end()")
        assert [sub.recv(20).kind, sub.recv(20).kind] == ["run.start", "run.end"]


def test_the_command_lines():
    assert re.search("text +Hi", shell("".join(examples("cli", "sh"))))
    assert "write_file" in Path("writes.csv").read_text()


def test_the_ledgers_programs_and_queries():
    run_python("\n".join(examples("ledger")))
    assert require("duckdb").sql(*examples("ledger", "sql")).fetchall() == [("small", 12, 1)]
    if not shutil.which("jq"):
        unavailable("needs the program jq")
    assert shell(*examples("ledger", "sh")) == "4"


@pytest.mark.parametrize(
    ("index", "package"),
    list(enumerate(["openai", "langchain_openai", "agents", "pydantic_ai", "pyobserver"])),
)
def test_each_integration(index, package, model, capsys):  # noqa: F811
    require(package)
    set_up, *programs = examples("integrations")
    assert len(programs) == 5
    model.script(QUESTION, ANSWER)
    exec(set_up + programs[index], names := {})
    assert capsys.readouterr().out == ("It is 4.\n" if "print" in programs[index] else "")
    assert names["log"].kinds[-1] == "run.end"


def test_the_programs_for_newcomers(model, capsys):  # noqa: F811
    require("langchain_openai")
    model.script(QUESTION, ANSWER)
    for program in examples("migrating"):
        exec(program, {})
    assert capsys.readouterr().out == "search: ok\nIt is 4."


def test_the_programs_that_read_streams(model, capsys):  # noqa: F811
    require("anthropic")
    model.script("Hello", Say(("Hi", "!")))
    for program in examples("streams"):
        exec(program, {})
    assert capsys.readouterr().out == "Hi!" + "".join(examples("streams", "text"))


def test_recording_and_replaying(model):  # noqa: F811
    require("openai")
    in_pytest, *programs = examples("replay")
    run_python("\n".join(programs))
    model.respond = lambda request: {"choices": [{"message": {"content": "Mild."}}]}
    Path("test_agent.py").write_text(in_pytest)
    assert shell(*examples("replay", "sh")).count("1 passed") == 2
    assert len(model.requests) == 1


def test_nats(server, start_line, monkeypatch):  # noqa: F811
    monkeypatch.setenv("NATS_URL", server.url)
    for program in examples("nats"):
        assert run_python(program).stderr == ""
    _install, _start_server, *lines = command_lines("nats")
    _bridge, tail = (start_line(line.replace("nats://server:4222", server.url)) for line in lines)
    with EventHub(name="chat") as hub:
        speak(hub, "bridged")
        assert any("bridged" in line for line in tail.stdout)


def test_opentelemetry(start_line):
    require("opentelemetry.sdk")
    assert run_python(*examples("otel")).stderr == ""
    with require("tests.integrations.bridges.collector").Collector() as collector:
        _install, of_hub, of_ledger = (
            line.replace("http://collector:4318", collector.url) for line in command_lines("otel")
        )
        with EventLedgerObserver("runs") as ledger:
            speak(ledger)
        shell(of_ledger)
        assert len(collector.spans) == 2
        with EventHub(name="chat") as hub:
            start_line(of_hub)
            assert hub.wait_for_subscribers(timeout=60)
            speak(hub)
            wait_until(lambda: len(collector.spans) == 4)


def test_serving(start_line):
    require("uvicorn")
    httpx = require("httpx")
    _install, serve = command_lines("web")
    with EventHub(name="chat") as hub:
        speak(hub)
        serving = start_line(serve.replace("chat", "chat --port 0", 1))
        url = re.search(r"http://\S+", serving.stdout.readline())[0]
        with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
            assert client.get("/").status_code == client.get("/metrics").status_code == 200
            rows = re.findall("data: (.*)", client.get("/events?run=r1").text)
    shown = json.loads(re.search("data: (.*)", *examples("web", "text"))[1])
    assert json.loads(rows[2]).keys() == shown.keys()


def test_the_programs_that_stream_a_run():
    require("fastapi")
    httpx = require("httpx")
    mounting, feeding = examples("web")
    assert [run_python(feeding).stdout] == examples("web", "output")

    async def fetch_answer(app):
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app.test")
        async with app.router.lifespan_context(app), client:
            return (await client.get("/answers/r1")).text

    with EventHub(name="chat") as hub:
        speak(hub)
        exec(mounting, names := {})
        answer = asyncio.run(fetch_answer(names["app"]))
    assert re.findall('"kind":"(.*?)"', answer) == ["text.delta", "run.end"]


def test_the_agent_that_the_manual_links_to(model):  # noqa: F811
    Path("note.txt").write_text("four")
    model.script(QUESTION, Say(calls=[("c1", "read_file", {"path": "note.txt"})]), ANSWER)
    agent = release_folder() / "examples" / "agent.py"
    command = [sys.executable, agent, "--url", model.url, "--model", "m", QUESTION]
    assert "It is 4." in subprocess.check_output(command, text=True)
    assert re.search("ok +read_file", shell("pyobserver audit runs"))


def test_the_app_that_the_manual_links_to():
    require("fastapi")
    program = f"""
        import runpy
        from fastapi.testclient import TestClient

        app = runpy.run_path({str(release_folder() / "examples" / "fastapi_runs.py")!r})["app"]
        with TestClient(app) as client:
            run_id = client.post("/runs", json={{"prompt": "one two"}}).json()["run_id"]
            print(client.get(f"/runs/{{run_id}}/events").text)
    """
    assert re.search(r"(?s)one.*two.*run\.end", run_python(program).stdout)
