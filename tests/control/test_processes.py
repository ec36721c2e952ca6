"""Producers and clients in processes of their own. No tool runs without a recorded yes."""

import asyncio
import contextlib
import os
import signal
import socket
import time

import psutil
import pytest

from pyobserver import list_hubs, read_ledger
from pyobserver.control import Control
from tests.control.helpers import stop, waiting
from tests.support import doc_examples, run_python, wait_until


@pytest.fixture
def ran(tmp_path):
    """The runs whose tool ran, which must be those with a yes in the audit."""

    def ran():
        runs = (tmp_path / "ran").read_text().split() if (tmp_path / "ran").exists() else []
        audit = read_ledger(tmp_path / "audit")
        assert runs == [seen.run_id for seen in audit if seen.event.verdict == "confirmed"]
        return runs

    return ran


def test_the_manuals_example(start_process):
    agent, approver = map(start_process, doc_examples("docs/control.md"))
    assert [agent.stdout.read()] == doc_examples("docs/control.md", "text")
    assert (agent.wait(), approver.wait()) == (0, 0)


def test_of_two_answers_at_once_one_wins(start_agent, start_process, control, ran, tmp_path):
    agent = start_agent("for n in range(20): ask(f'r{n}')")
    script = """
        import sys
        from pyobserver.control import Control
        answer = getattr(Control("chat", timeout=30), sys.argv[1])
        print(flush=True)
        for line in sys.stdin:
            print(answer(line.strip(), by=sys.argv[1]), flush=True)
    """
    rivals = {verb: start_process(script, verb) for verb in ("approve", "reject")}
    for rival in rivals.values():
        rival.stdout.readline()
    winners = []
    for number in range(20):
        [ask] = waiting(control)
        for verb in sorted(rivals, reverse=number % 2):
            print(ask.id, file=rivals[verb].stdin, flush=True)
        [winner] = [verb for verb, rival in rivals.items() if rival.stdout.readline() == "True\n"]
        winners.append(winner)
    assert agent.wait() == 0
    assert ran() == [f"r{number}" for number, verb in enumerate(winners) if verb == "approve"]
    deciders = [seen.event.decided_by for seen in read_ledger(tmp_path / "audit")]
    assert list(filter(None, deciders)) == winners


def test_an_answer_after_the_timeout_is_refused_though_the_asker_slept_through_it(
    start_agent, control, pool, ran
):
    agent = start_agent("ask('r', timeout=2); input()")
    [ask] = waiting(control)
    stop(agent)
    late = pool.submit(control.approve, ask.id, by="ada")
    wait_until(lambda: time.time_ns() > ask.deadline_ns)
    agent.send_signal(signal.SIGCONT)
    assert late.result() is False
    assert "timeout" in agent.stdout.readline()
    assert control.approve(ask.id, by="ada") is False
    assert ran() == []


def test_a_stopped_producer_times_out_and_later_ignores_those_requests(
    start_agent, control, caplog, ran
):
    stopped, _ = start_agent("ask('stopped')"), start_agent("ask('other'); input()")
    asks = {ask.run_id: ask for ask in waiting(control, 2)}
    stop(stopped)
    hasty = Control("chat", timeout=0.05)
    with pytest.raises(TimeoutError, match=f"pid {stopped.pid}"):
        hasty.approve(asks["stopped"].id, by="ada")
    with pytest.raises(TimeoutError):
        asyncio.run(hasty.acancel("stopped"))
    assert waiting(hasty) == [asks["other"]]
    assert "did not answer" in caplog.text
    assert Control("chat", timeout=None).cancel("other")
    stopped.send_signal(signal.SIGCONT)
    assert control.pending() == [asks["stopped"]]
    assert control.reject(asks["stopped"].id, by="ada")
    assert stopped.wait() == 0
    assert ran() == []


def test_a_killed_producer_takes_its_question_along_and_is_swept(
    start_agent, control, pool, hub_folder, ran
):
    agent = start_agent("ask('r')")
    [ask] = waiting(control)
    stop(agent)
    on_its_way = pool.submit(control.approve, ask.id, by="ada")
    agent.kill()
    agent.wait()
    assert on_its_way.result() is False
    assert (control.pending(), control.cancel("r")) == ([], False)
    assert list_hubs() == list(hub_folder.iterdir()) == []
    start_agent("ask('r')")
    [again] = waiting(control)
    assert not control.approve(ask.id, by="ada")
    assert again.id != ask.id
    assert ran() == []


def test_each_forked_worker_has_its_own_runs_and_questions(start_agent, control, hub_folder, ran):
    parent = start_agent("""
import threading
threading.Thread(target=ask, args=["parent"]).start()
input()
for name in "a", "b", "idle":
    if not os.fork():
        os.write(1, b"forked\\n")
        if name != "idle":
            ask(name)
        os.read(0, 1)
        os._exit(0)
os.wait()
""")
    waiting(control)
    print(file=parent.stdin, flush=True)
    # Each child has its parent's socket until it first runs.
    assert [parent.stdout.readline() for _ in range(3)] == ["forked\n"] * 3
    asks = {ask.run_id: ask for ask in waiting(control, 3)}
    assert len(list(hub_folder.glob("*.sock"))) == 3
    parent.kill()
    parent.wait()
    # It would time out if a child had kept the parent's socket.
    assert control.approve(asks["parent"].id, by="ada") is False
    assert control.cancel("parent") is False
    assert control.cancel("a")
    assert "cancelled" in parent.stdout.readline()
    assert control.approve(asks["b"].id, by="ada")
    assert parent.stdout.readline() == "ran\n"
    assert ran() == ["b"]


def test_forked_clients_and_their_threads_each_get_their_own_replies(hub, host):
    runs = [host.run(run_id=f"r{number}") for number in range(0, 400, 2)]
    done = run_python("""
        import os
        from concurrent.futures import ThreadPoolExecutor
        from pyobserver.control import Control

        control = Control("chat", timeout=30)
        control.pending()
        numbers = range(200) if (child := os.fork()) else range(200, 400)
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda number: control.cancel(f"r{number}"), numbers))
        assert results == [True, False] * 100
        assert not child or os.wait()[1] == 0
    """)
    assert done.stderr == ""
    assert all(run.cancel_token.cancelled for run in runs)


def test_the_reply_leaves_before_a_cancelled_process_does(start_agent, control):
    agent = start_agent("""
run = host.run(run_id="r")
print(flush=True)
with run.cancel_token.on_cancel(lambda: os._exit(0)):
    input()
""")
    agent.stdout.readline()
    assert control.cancel("r")


RUBBISH = [
    *(b"", b"\n", b"\xff\x00" * 100 + b"\n", b"null\n", b"{}\n", b"[" * 60_000 + b"\n"),
    *(b"x" * 300_000, b'["cancel"]\n', b'["cancel",NaN,"r","",""]\n', b'["cancel",1e18,"r"'),
    *(b'["cancel",1e18,"r",7,""]\n', b'["cancel",0.5,"r","",""]\n', b'["halt",1e18,"r","",""]\n'),
]


def test_neither_rubbish_nor_a_flood_reaches_the_run(start_agent, control, hub_folder, ran):
    agent = start_agent("import signal; signal.signal(signal.SIGPIPE, signal.SIG_DFL); ask('r')")
    [ask] = waiting(control)
    [path] = hub_folder.glob("*.sock")
    descriptors = psutil.Process(agent.pid).num_fds()

    def connected(message):
        sock = socket.socket(socket.AF_UNIX)
        sock.connect(os.fspath(path))
        with contextlib.suppress(ConnectionError):
            sock.sendall(message)
        return sock

    for message in [*RUBBISH, b'["pending",1e18,"","",""]\n'] * 20:
        connected(message).close()
    with contextlib.ExitStack() as idle:
        for message in [b"", b'["appr'] * 150:
            idle.enter_context(connected(message))
        assert control.pending() == [ask]
        assert psutil.Process(agent.pid).num_fds() <= descriptors + 32
        assert ran() == []
        assert control.approve(ask.id, by="ada")
        assert agent.wait() == 0
    assert ran() == ["r"]
