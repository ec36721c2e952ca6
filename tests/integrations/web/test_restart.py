"""Several uvicorn workers serve the runs of a journal, through restarts of every process."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

from pyobserver import list_hubs
from tests.integrations.web.client import Reply, counted, text_of
from tests.integrations.web.test_workers import stopped, words
from tests.support import require, wait_until

WORKERS = 3
# It writes its pid where the test finds it, and holds so little that it evicts all the time.
APP = """
import os, pathlib
from pyobserver.integrations.web import EventStream

app = EventStream("chat", max_bytes=40_000)
pathlib.Path(f"{os.getpid()}.pid").touch()
"""
# Each line is a run's id and a count of tokens for it, or 0 to end it.
ENGINE = """
    import collections, sys
    from pyobserver import EventHub, ObserverHost
    host, turns, counts = ObserverHost(), {}, collections.Counter()
    host.register(EventHub(256, name="chat", journal=sys.argv[1]))
    for name, count in map(str.split, sys.stdin):
        if name not in turns:
            turns[name] = host.run(run_id=name, session_id=f"of-{name}").turn()
        for _ in range(int(count)):
            turns[name].text(f"{name}.{counts[name]} ")
            counts[name] += 1
        if count == "0":
            turns[name].run.end()
        print(flush=True)
"""


def tell(engine, *lines):
    for line in lines:
        print(line, file=engine.stdin, flush=True)
        engine.stdout.readline()


@contextlib.contextmanager
def server(folder):
    """Gives a function that asks each worker in turn, and returns their replies."""
    require("starlette"), require("uvicorn")
    folder.mkdir()
    (folder / "app.py").write_text(APP)

    def ask_each(query):
        pids, replies = {int(path.stem) for path in folder.glob("*.pid")}, []
        assert len(pids) == WORKERS
        for pid in pids:
            with stopped(pids - {pid}):
                replies.append(Reply(listener.getsockname()[1], f"/?{query}"))
        return replies

    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "uvicorn", "app:app", "--workers", str(WORKERS)]
        command += ["--fd", str(listener.fileno()), "--log-level", "warning"]
        command += ["--timeout-worker-healthcheck", "100"]
        options = {"cwd": folder, "pass_fds": [listener.fileno()], "start_new_session": True}
        with subprocess.Popen(command, **options) as uvicorn:
            try:
                wait_until(lambda: [hub.subscribers for hub in list_hubs()] == [WORKERS], 90)
                yield ask_each
            finally:
                os.killpg(uvicorn.pid, signal.SIGKILL)


def rows_of(replies):
    """What they all give."""
    streams = []
    for reply in replies:
        with reply:
            streams.append(reply.rows())
    assert streams == [streams[0]] * WORKERS
    return streams[0]


def test_any_worker_streams_any_kept_run_after_every_process_was_killed(tmp_path, start_process):
    engine = start_process(ENGINE, tmp_path / "runs")
    tell(engine, "done 3000", "cut 1000", "done 0")
    with server(tmp_path / "first") as ask_each:
        before = rows_of(ask_each("run=done"))
        assert (text_of(before), len(before), counted(before)) == (words("done", 3000), 3004, 3004)
        engine.kill(), engine.wait()
    engine = start_process(ENGINE, tmp_path / "runs")
    tell(engine, "live 2000")
    with server(tmp_path / "second") as ask_each:
        assert rows_of(ask_each("run=done")) == before
        assert rows_of(ask_each("session=of-done")) == before
        resumed = ask_each(f"run=done&after={before[2499]['seq']}")
        assert rows_of(resumed) == before[2500:]
        assert {reply.last_id for reply in resumed} == {str(before[-1]["seq"])}
        for reply in ask_each(f"run=done&after={before[-1]['seq']}"):
            assert (reply.status, reply.text()) == (204, "")

        for reply in ask_each("run=cut"):
            with reply:
                rows = reply.rows()
            assert text_of(rows) == words("cut", 1000)
            assert rows[-1]["data"]["error"].startswith("ProducerLost")

        following = ask_each("session=of-live")
        tell(engine, *["live 100"] * 20, "live 0")
        rows = rows_of(following)
        assert (text_of(rows), len(rows), counted(rows)) == (words("live", 4000), 4004, 4004)
