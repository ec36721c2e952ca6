"""`pyobserver watch`, on programs that know nothing of us."""

import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import urllib.request
import venv
from collections import Counter
from pathlib import Path

import pytest

from pyobserver import TurnStartContext, attach, list_hubs, read_events
from pyobserver.control import Control
from tests.integrations.frameworks.conftest import model  # noqa: F401
from tests.integrations.frameworks.scripted import Say
from tests.streams.sdks import LITELLM_DOWNLOADS
from tests.support import cli_command, doc_examples, python_command, require, wait_until

ASK = """
import sys

def ask(prompt):
    import openai
    with openai.OpenAI() as client:
        for _ in client.responses.create(model="m", input=prompt, stream=True):
            pass
"""


def watch(*words, timeout=110, **options):
    command = cli_command("watch", *words)
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def write(name, *parts):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(map(textwrap.dedent, parts)))


def script(model, *prompts):  # noqa: F811
    return [model.script(prompt, Say(("Hi ", "there"))) for prompt in prompts]


def queries(events):
    return sorted(seen.event.query for seen in events if type(seen.event) is TurnStartContext)


@pytest.fixture(autouse=True)
def nothing_is_left():
    yield
    wait_until(lambda: not list_hubs())


def test_the_program_keeps_its_streams_arguments_and_exit_code():
    code = "import sys; print(input(), sys.argv[1:]); print('oh', file=sys.stderr); sys.exit(7)"
    done = watch("--hub", "app", "--", *python_command(code, "--", "--hub", "-I"), input="in\n")
    assert (done.returncode, done.stdout) == (7, "in ['--', '--hub', '-I']\n")
    notice, own = done.stderr.splitlines()
    assert ("pyobserver tail app" in notice, own) == (True, "oh")


def test_a_program_without_an_sdk_finds_its_surroundings_as_they_were():
    code = """
        import os, sys
        print(sys.path, sorted(os.listdir("/proc/self/fd")))
        print(*(name for name in sorted(sys.modules) if name != "__future__"))
        try:
            os.wait()
        except ChildProcessError:
            print("no child")
    """
    plain = subprocess.check_output(python_command(code), text=True)
    assert watch(*python_command(code)).stdout == plain


def test_the_program_inherits_no_ignored_signal():
    command = ["grep", "^Sig[IB]", "/proc/self/status"]
    assert watch("--", *command).stdout == subprocess.check_output(command, text=True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_reaches_the_program_and_readers_end_with_it(number, start_cli):
    code = "import os, time; print(os.getpid(), flush=True); time.sleep(100)"
    process = start_cli("watch", "--", *python_command(code))
    assert int(process.stdout.readline()) == process.pid
    with attach(f"watch-{process.pid}", timeout=0) as events:
        process.send_signal(number)
        assert list(events) == []
    assert process.wait() == -number


def test_a_sitecustomize_of_the_programs_own_runs(monkeypatch):
    write("site/sitecustomize.py", "print('mine')")
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"), prepend=os.pathsep)
    done = watch("--", *python_command("import sitecustomize as s; print(s.__file__)"))
    # The command is a Python program too, and so runs it first.
    assert done.stdout.split()[-2:] == ["mine", os.path.abspath("site/sitecustomize.py")]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--hub", "a b", "--", sys.executable], "'a b' cannot name a hub"),
        (["--journal", "app.py/runs", "--", sys.executable], "app.py/runs: Not a directory"),
        (["--", sys.executable, "-I"], "`python -I`, which ignores PYTHONPATH"),
        (["--", sys.executable, "-W", "ignore", "-uS"], "`python -S`, which loads no"),
        (["--", "env", "A=1", sys.executable, "-Xutf8", "-E"], "`python -E`"),
        (["--", "./isolated"], "`python -I`"),
        (["--", "no-such-command"], "no-such-command: there is no such command"),
        (["--", "app.py"], "write: python app.py"),
    ],
)
def test_it_says_why_it_cannot_watch_and_runs_nothing(words, cause):
    write("app.py", "print('ran')")
    write("isolated", f"#!{sys.executable} -I\nprint('ran')")
    os.chmod("isolated", 0o700)
    done = watch(*words, "app.py")
    assert (done.returncode, done.stdout) == (1, "")
    [line] = done.stderr.splitlines()
    assert cause in line


def test_a_command_is_needed(cli):
    done = cli("watch", "--")
    assert (done.code, "give the program to run" in done.err) == (2, True)


def test_an_interpreter_without_pyobserver_is_refused_but_may_be_a_child():
    venv.create("bare", symlinks=True)
    write("openai.py", "print('ran')")
    bare = ["bare/bin/python", "-c", "import openai"]
    refused = watch("--", *bare)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert re.search(r"bare/bin/python cannot import \w+", refused.stderr)
    child = watch("--", *python_command(f"import subprocess; subprocess.check_call({bare})"))
    assert (child.returncode, child.stdout) == (0, "ran\n")
    assert re.search(r"bare/bin/python\) runs unwatched: No module", child.stderr)


def test_threads_and_children_are_watched_by_one_reader(model, start_cli):  # noqa: F811
    require("openai")
    program = """
        import multiprocessing, threading

        def finish(worker):
            worker.start()
            worker.join()

        if __name__ == "__main__":
            input()
            # This child comes and goes before its parent has imported any SDK.
            finish(multiprocessing.get_context("spawn").Process(target=ask, args=["spawn"]))
            ask("main")
            finish(multiprocessing.get_context("fork").Process(target=ask, args=["fork"]))
            # This comes after the fork, since a joined thread can still hold a lock of OpenSSL's.
            finish(threading.Thread(target=ask, args=["thread"]))
    """
    write("app.py", ASK, program)
    prompts = script(model, "fork", "main", "spawn", "thread")
    process = start_cli("watch", "--hub", "app", "--", sys.executable, "app.py")
    with attach("app", timeout=60) as subscription:
        print(file=process.stdin, flush=True)
        events = list(subscription)
    assert queries(events) == prompts
    kinds = Counter(seen.kind for seen in events)
    assert (kinds["text.delta"], kinds["run.end"], kinds["producer.lost"]) == (8, 4, 0)
    assert len({seen.producer for seen in events}) == 3
    assert (process.wait(), len(process.stderr.readlines())) == (0, 1)


def test_a_run_can_be_cancelled_from_outside(model, start_cli):  # noqa: F811
    require("openai")
    write("app.py", ASK, "input(); ask('Slow')")
    model.script("Slow", Say(("Hm",), stall=True))
    process = start_cli("watch", "--hub", "app", "--", sys.executable, "app.py")
    control = Control("app", timeout=60)
    with attach("app", timeout=60) as events:
        assert (control.pending(), control.cancel("unknown")) == ([], False)
        print(file=process.stdin, flush=True)
        assert control.cancel(next(seen for seen in events if seen.kind == "text.delta").run_id)
        assert list(events)[-1].event.stop_reason == "cancelled"
    assert (process.wait(), "Cancelled" in process.stderr.read()) == (1, True)


def test_redact_hides_the_environments_secrets_from_readers_only(model):  # noqa: F811
    require("openai")
    secrets = {"DB_PASSWORD": "hunter2", "acme_key": "blue-moon", "API_TOKEN_2": "red-river"}
    secrets |= {"DB_PASS": "green-hill"}
    late = {"LATE_API_KEY": "kelp-forest"}
    others = {"PWD": os.getcwd(), "USE_AUTH": "true", "MONKEY": "capuchin"}
    others |= {"AUTH_PROVIDER": "google", "AUTH_ENABLED": "always", "TOKEN_MODEL": "cl100k"}
    said = " ".join([*secrets.values(), *late.values(), "sk-" + "a1B2" * 10, *others.values()])
    model.script("hunter2", Say(tuple(said)))
    program = f"""
        import openai, os
        os.environ.update({late})
        stream = openai.OpenAI().responses.create(model="m", input="hunter2", stream=True)
        print(*(getattr(event, "delta", "") for event in stream), sep="")
    """
    options = "--redact", "--requests", "--journal", "runs"
    done = watch(*options, *python_command(program), env=os.environ | secrets | others)
    assert done.stdout == said + "\n"
    events = list(read_events(Path("runs")))
    text = "".join(seen.event.delta for seen in events if seen.kind == "text.delta")
    assert text == " ".join(["[redacted]"] * 6 + [*others.values()])
    assert "hunter2" not in "".join(seen.to_json() for seen in events)


def test_every_sdk_and_framework_is_watched(model, monkeypatch):  # noqa: F811
    for package in ("anthropic", "litellm", "langchain_openai", "agents", "pydantic_ai"):
        require(package)
    monkeypatch.setenv("LITELLM_OFFLINE_MODE", "true")
    for table in LITELLM_DOWNLOADS:
        monkeypatch.setenv(f"LITELLM_LOCAL_{table}", "True")
    program = """
        import agents, anthropic, pydantic_ai
        from langchain.agents import create_agent
        from litellm import completion

        def say(text):
            return [{"role": "user", "content": text}]

        agents.Runner.run_sync(agents.Agent(name="a", model="m"), "agents")
        anthropic.Anthropic().messages.create(model="m", max_tokens=9, messages=say("anthropic"))
        create_agent("openai:m").invoke({"messages": ["langgraph"]})
        completion(model="openai/m", messages=say("litellm"))
        pydantic_ai.Agent("openai:m").run_sync("pydantic")
    """
    prompts = script(model, "agents", "anthropic", "langgraph", "litellm", "pydantic")
    done = watch("--journal", "runs", "--requests", "--", *python_command(program))
    assert done.returncode == 0, done.stderr
    events = list(read_events(Path("runs")))
    assert queries(events) == prompts
    kinds = Counter(seen.kind for seen in events)
    assert (kinds["request"], kinds["usage"], kinds["run.end"]) == (5, 5, 5)
    # A framework names its agent, which a bare client could not.
    starts = [seen.event for seen in events if seen.kind == "run.start"]
    assert [bool(start.metadata) for start in starts] == [True, False, True, False, True]


def test_uvicorns_workers_are_watched(model, start_cli):  # noqa: F811
    require("uvicorn"), require("openai")
    program = """
        async def app(scope, receive, send):
            ask(scope["path"][1:])
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body"})
    """
    write("app.py", ASK, program)
    prompts = script(model, "a", "b", "c")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        uvicorn = f"-m uvicorn app:app --workers 2 --lifespan off --fd {listener.fileno()}"
        # A worker that is busy importing must not be taken for dead.
        words = [sys.executable, *uvicorn.split(), "--timeout-worker-healthcheck", "100"]
        process = start_cli("watch", "--journal", "runs", *words, pass_fds=[listener.fileno()])
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            for prompt in prompts:
                opener.open(f"http://127.0.0.1:{listener.getsockname()[1]}/{prompt}").close()
        finally:
            process.terminate()
            process.wait()
    events = list(read_events(Path("runs")))
    assert queries(events) == prompts
    assert [seen.event.success for seen in events if seen.kind == "run.end"] == [True] * 3


def test_the_manuals_examples_run(model):  # noqa: F811
    require("openai")
    app, in_code = doc_examples("docs/watch.md")
    write("app.py", app)
    model.script("What is 2+2?", *[Say(("It is ", "4."))] * 2)
    shell = 'python() { "$PYTHON" "$@"; }\npyobserver() { python -m pyobserver "$@"; }\n'
    shell += "".join(doc_examples("docs/watch.md", "sh")).replace("-- python", '-- "$PYTHON"')
    environment = os.environ | {"PYTHON": sys.executable}
    done = subprocess.run(["sh", "-ec", shell], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"(?s)^It is 4\..*text +It is 4\.", done.stdout)
    names = {}
    exec(in_code, names)
    assert names["log"].text == "It is 4."
