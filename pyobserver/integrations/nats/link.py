"""One connection to NATS, on a thread of its own, that is made anew whenever it breaks."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import random
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from nats import errors
from nats.aio.client import Client
from nats.js.errors import APIError

from pyobserver import HubError
from pyobserver.integrations.nats import settings

Result = TypeVar("Result")
Work = Callable[[Client], Awaitable[Result]]

REQUEST_TIMEOUT_S = 5.0
_FAILURES = (errors.Error, OSError, asyncio.TimeoutError)
_logger = logging.getLogger("pyobserver")


async def ask(client: Client, operation: str, request: object = None) -> dict[str, Any]:
    """Call the JetStream API. The typed calls of nats-py drop fields that we must read or keep."""
    payload = b"" if request is None else json.dumps(request).encode()
    reply = await client.request(f"$JS.API.{operation}", payload, REQUEST_TIMEOUT_S)
    answer: dict[str, Any] = json.loads(reply.data)
    if "error" in answer:
        APIError.from_error(answer["error"])
    return answer


class Link:
    """Runs coroutines that need a client. `shown` is the URL without its credentials."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        servers = settings.servers_of(url)
        self.shown = settings.without_credentials(servers)
        self._options = settings.connect_options(servers, options)
        self._client: Client | None = None
        self._broken = asyncio.Event()
        self._connecting = asyncio.Lock()
        self._reported: Exception | None = None
        self._complaint = ""
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="pyobserver-nats", daemon=True)
        self._thread.start()

    def submit(self, coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def call_soon(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # closed meanwhile
            self._loop.call_soon_threadsafe(callback)

    def run(self, work: Work[Result], patience_s: float | None = 0) -> Result:
        """Block until `insist` is done."""
        return self.submit(self.insist(work, patience_s)).result()

    async def insist(self, work: Work[Result], patience_s: float | None = None) -> Result:
        """Try `work` until it succeeds, or raise HubError after failing for `patience_s`."""
        pause_s, failing_since = 0.05, None
        while True:
            try:
                result = await self._attempt(work)
            except HubError:
                raise
            except _FAILURES as error:
                problem = f"NATS at {self.shown}: {self._explain(error)}"
                failing_since = failing_since or time.monotonic()
                if patience_s is not None and time.monotonic() - failing_since >= patience_s:
                    raise HubError(problem) from None
                if problem != self._complaint:
                    _logger.warning("%s; trying again", problem)
                self._complaint = problem
                # At random, or a thousand bridges would all come back in the same instant.
                await asyncio.sleep(pause_s * random.uniform(0.5, 1))
                pause_s = min(pause_s * 2, 1.0)
            else:
                if self._complaint:
                    _logger.warning("NATS at %s works again", self.shown)
                self._complaint = ""
                return result

    async def _attempt(self, work: Work[Result]) -> Result:
        client = await self._connected()
        # A request would otherwise sit out its timeout on a connection that is gone.
        task, broken = asyncio.ensure_future(work(client)), asyncio.create_task(self._broken.wait())
        try:
            await asyncio.wait([task, broken], return_when=asyncio.FIRST_COMPLETED)
            if not task.done() or task.cancelled():
                raise errors.ConnectionClosedError
            return task.result()
        finally:
            task.cancel()
            broken.cancel()

    async def _connected(self) -> Client:
        async with self._connecting:
            if self._client is None or not self._client.is_connected:
                await self._disconnect()
                self._client, self._broken = Client(), asyncio.Event()
                self._reported, broken = None, self._broken

                async def on_closed() -> None:
                    broken.set()

                async def on_error(error: Exception) -> None:
                    self._reported = error

                await self._client.connect(**self._options, error_cb=on_error, closed_cb=on_closed)
            return self._client

    def _explain(self, error: Exception) -> str:
        if isinstance(error, errors.NoServersError | asyncio.TimeoutError):
            # The cause of these, such as a missing permission, goes only to the callback.
            error, self._reported = self._reported or error, None
        if isinstance(error, errors.NoRespondersError):
            return "JetStream does not answer (is the server started with -js?)"
        if isinstance(error, APIError):
            return str(error.description or "JetStream is not available")
        return str(error).removeprefix("nats: ") or "no answer in time"

    async def _disconnect(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            # A client whose connecting failed half way may raise anything.
            with contextlib.suppress(Exception):
                await asyncio.wait_for(client.close(), 1.0)

    def _serve(self) -> None:
        try:
            self._loop.run_forever()
            self._loop.run_until_complete(self._wind_up())
        finally:
            self._loop.close()

    async def _wind_up(self) -> None:
        for step in (asyncio.sleep(0), self._disconnect()):
            await step
            if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=1.0)

    def close(self, last_work: Work[object] | None = None) -> None:
        """Try `last_work` for a moment, and cancel all else."""

        async def finish() -> None:
            try:
                if last_work is not None:
                    await asyncio.wait_for(self.insist(last_work, 2.0), REQUEST_TIMEOUT_S)
            except _FAILURES as error:
                _logger.warning("could not save where to go on from: %s", error or "no answer")
            finally:
                self._loop.stop()

        if self._thread.is_alive():
            self.submit(finish())
            # The garbage collector may close a subscription from this very thread.
            if threading.current_thread() is not self._thread:
                self._thread.join()
