"""examples/service, with real processes and the real OpenAI client."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
from urllib.request import Request, urlopen

import pytest

from pyobserver import list_hubs, read_events
from tests.support import ROOT, require, wait_until

SERVICE = ROOT / "examples" / "service"
WORKERS = 3
ENDLESS = 10**6


class Service:
    def __init__(self, folder, cleanup):
        self.folder, self.cleanup = folder, cleanup
        self.listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0), backlog=512))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}/v1"

    def start(self, *arguments, **options):
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=self.folder, start_new_session=True, **options)
        self.cleanup.enter_context(process)
        self.cleanup.callback(kill, process)
        return process

    def start_engine(self):
        engine = self.start(SERVICE / "engine.py", stdout=subprocess.PIPE)
        assert engine.stdout.readline() == b"ready\n"
        return engine

    def start_web(self):
        fd = self.listener.fileno()
        flags = ["--workers", WORKERS, "--fd", fd, "--app-dir", SERVICE, "--log-level", "warning"]
        # On a busy machine uvicorn would take a slow worker for a dead one.
        flags += ["--timeout-worker-healthcheck", 100]
        web = self.start("-m", "uvicorn", "web:app", *flags, pass_fds=[fd])
        wait_until(lambda: [hub.subscribers >= WORKERS for hub in list_hubs()] == [True], 90)
        return web

    def start_billing(self):
        return self.start(SERVICE / "billing.py")

    def billed(self):
        with (
            contextlib.closing(sqlite3.connect(self.folder / "billing.db", timeout=30)) as database,
            contextlib.suppress(sqlite3.OperationalError),
        ):  # It has no table yet.
            return dict(database.execute("SELECT * FROM tokens"))
        return {}

    def client(self):
        # The SDK's default leaves 5 s to connect, which is little for 256 clients on one loop.
        options = {"api_key": "none", "max_retries": 0, "timeout": 120}
        return require("openai").AsyncOpenAI(base_url=self.url, **options)


def kill(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@pytest.fixture
def service(tmp_path):
    require("fastapi"), require("uvicorn"), require("openai")
    with contextlib.ExitStack() as cleanup:
        yield Service(tmp_path, cleanup)


async def ask(client, prompt, max_tokens):
    messages = [{"role": "user", "content": prompt}]
    return await client.chat.completions.create(
        model="echo", messages=messages, max_tokens=max_tokens, stream=True
    )


async def answer(stream):
    """Its text, finish reason and output tokens."""
    chunks = [chunk async for chunk in stream]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    [usage] = [chunk.usage for chunk in chunks if chunk.usage]
    text = "".join(choice.delta.content or "" for choice in choices)
    return text, choices[-1].finish_reason, usage.completion_tokens


def test_256_requests_are_served_cancelled_and_billed_once(service):
    service.start_engine()
    service.start_web()
    billing = service.start_billing()

    def restart_billing():
        nonlocal billing
        before = sum(service.billed().values())
        wait_until(lambda: sum(service.billed().values()) > before, 60)
        kill(billing)
        billing = service.start_billing()

    async def crowd():
        async with service.client() as client:
            leavers = await asyncio.gather(*(ask(client, "on", ENDLESS) for _ in range(156)))
            for _ in range(3):
                await asyncio.to_thread(restart_billing)
            stayers = [ask(client, f"number {index}", 50) for index in range(100)]
            answers = await asyncio.gather(*map(answer, await asyncio.gather(*stayers)))
            for stream in leavers:
                await stream.close()
        return answers, {stream.response.headers["x-run-id"] for stream in leavers}

    answers, left = asyncio.run(crowd())
    assert answers == [(f" number {index}" * 25, "length", 50) for index in range(100)]

    journal = service.folder / "journal"
    wait_until(lambda: len(list(read_events(journal, kinds=["run.end"]))) == 256, 60)
    ends = {seen.run_id: seen.event for seen in read_events(journal, kinds=["run.end"])}
    assert {run for run, end in ends.items() if end.stop_reason == "cancelled"} == left
    assert all("the client left" in ends[run].error for run in left)
    usage = {one.run_id: one.event.output_tokens for one in read_events(journal, kinds=["usage"])}
    wait_until(lambda: sum(service.billed().values()) >= sum(usage.values()), 60)
    assert service.billed() == usage


def test_a_run_is_served_again_after_every_process_has_restarted(service):
    async def first_time():
        async with service.client() as client:
            stream = await ask(client, "a b", 6)
            return stream.response.headers["x-run-id"], await answer(stream)

    async def again(run_id):
        openai = require("openai")
        chunk = openai.types.chat.ChatCompletionChunk
        async with service.client() as client:
            options = {"cast_to": chunk, "stream": True, "stream_cls": openai.AsyncStream[chunk]}
            return await answer(await client.get(f"/runs/{run_id}", **options))

    processes = service.start_engine(), service.start_web()
    run_id, original = asyncio.run(first_time())
    assert original == (" a b a b a b", "length", 6)
    odd = {"messages": [{"content": [{"text": "\ud83d"}]}], "max_completion_tokens": 2}
    body = json.dumps(odd | {"stream": True, "max_tokens": None}).encode()
    request = Request(f"{service.url}/chat/completions", body, {"content-type": "application/json"})
    with urlopen(request) as reply:
        assert b'"completion_tokens":2' in reply.read()
    for process in processes:
        kill(process)
    service.start_engine()
    service.start_web()
    assert [asyncio.run(again(run_id)) for _ in range(2 * WORKERS)] == [original] * 2 * WORKERS
