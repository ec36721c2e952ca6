"""examples/fastapi_runs.py under uvicorn with four workers."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from pyobserver import list_hubs
from tests.integrations.web.client import Reply, counted, text_of
from tests.support import ROOT, require, wait_until


@pytest.fixture
def port():
    require("fastapi"), require("uvicorn")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "uvicorn", "examples.fastapi_runs:app", "--workers", "4"]
        command += ["--fd", str(listener.fileno()), "--log-level", "warning"]
        # On a busy machine uvicorn would take a slow worker for a dead one.
        command += ["--timeout-worker-healthcheck", "100"]
        options = {"cwd": ROOT, "pass_fds": [listener.fileno()], "start_new_session": True}
        with subprocess.Popen(command, **options) as server:
            try:
                wait_until(lambda: [hub.subscribers for hub in list_hubs()] == [4], timeout=90)
                yield listener.getsockname()[1]
            finally:
                os.killpg(server.pid, signal.SIGKILL)


def words(tag, count):
    return "".join(f"{tag}.{index} " for index in range(count))


def start_run(port, prompt, seconds_per_token):
    body = {"prompt": prompt, "seconds_per_token": seconds_per_token}
    return json.loads(Reply(port, "/runs", method="POST", body=body).text())


@contextlib.contextmanager
def stopped(pids):
    """The kernel chooses among the workers that accept, so the others are held for a moment."""
    psutil = require("psutil")
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: all(psutil.Process(pid).status() == "stopped" for pid in pids))
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def workers():
    return {producer.pid for producer in list_hubs()[0].producers}


def stream_from(worker, port, run, last_id=""):
    with stopped(workers() - {worker}):
        reply = Reply(port, f"/runs/{run['run_id']}/events", {"Last-Event-ID": last_id})
    assert (reply.status, reply.headers["x-worker"]) == (200, str(worker))
    return reply


async def crowd(port, count, meanwhile):
    """`count` clients, each of which starts a run and streams it while `meanwhile` runs."""
    streaming, may_end = [], asyncio.Event()

    async def request(head, body=""):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        fields = f"content-type: application/json\r\ncontent-length: {len(body)}"
        writer.write(
            f"{head} HTTP/1.1\r\nhost: x\r\nconnection: close\r\n{fields}\r\n\r\n".encode()
        )
        writer.write(body.encode())
        assert b" 20" in (await reader.readuntil(b"\r\n\r\n"))[:12]
        return reader, writer

    async def client(index):
        # One worker may accept all the prompts at once, so together they must fit in its ring.
        prompt = words(index, 800)
        question = json.dumps({"prompt": prompt, "seconds_per_token": 0.25})
        reader, writer = await request("POST /runs", question)
        run_id = json.loads(await reader.read())["run_id"]
        writer.close()
        reader, writer = await request(f"GET /runs/{run_id}/events")
        rows = []
        while len(rows) < 4 or not may_end.is_set():
            line = await reader.readline()
            assert line, "the stream ended early"
            if line.startswith(b"data: "):
                rows.append(json.loads(line[6:]))
                if len(rows) == 3:
                    streaming.append(index)
        writer.close()
        assert (rows[0]["kind"], counted(rows)) == ("run.start", len(rows))
        assert text_of(rows) == words(index, len(rows) - 2)

    async def lead():
        while len(streaming) < count:
            await asyncio.sleep(0.01)
        await asyncio.to_thread(meanwhile)
        may_end.set()

    await asyncio.gather(lead(), *map(client, range(count)))


def test_any_worker_streams_and_resumes_a_run_while_500_others_stream(port):
    def hop_over_all_workers():
        prompt = words("ours", 100)
        run = start_run(port, prompt, 0.01)
        rows, last_id = [], ""
        for worker in workers():
            with stream_from(worker, port, run, last_id) as reply:
                rows += reply.rows(15)
            last_id = reply.last_id
        with stream_from(run["worker"], port, run, last_id) as reply:
            rows += reply.rows()
        assert (text_of(rows), len(rows), counted(rows)) == (prompt, 104, 104)
        assert rows[-1]["data"]["success"]
        for worker in workers():
            with stream_from(worker, port, run) as reply:
                assert reply.rows() == rows
        answer = json.loads(Reply(port, f"/runs/{run['run_id']}").text())
        assert answer == {"text": prompt, "missed": 0, "success": True, "error": None}

    asyncio.run(crowd(port, 500, hop_over_all_workers))


def test_a_run_ends_as_a_failure_on_every_other_worker_when_its_own_is_killed(port):
    run = start_run(port, words("doomed", 10_000), 0.02)
    with contextlib.ExitStack() as stack:
        others = workers() - {run["worker"]}
        replies = [stack.enter_context(stream_from(worker, port, run)) for worker in others]
        beginnings = [reply.rows(5) for reply in replies]
        os.kill(run["worker"], signal.SIGKILL)
        streams = [rows + reply.rows() for rows, reply in zip(beginnings, replies, strict=True)]
    assert len(streams) == 3
    for *rows, end in streams:
        assert rows == streams[0][:-1]
        assert text_of(rows) == words("doomed", len(rows) - 2)
        assert (end["kind"], end["data"]["success"]) == ("run.end", False)
        assert f"process {run['worker']} died" in end["data"]["error"]
