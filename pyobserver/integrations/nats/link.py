"""Runs work for NATS on a thread of its own, waits out outages, and raises refusals."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import random
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from nats import errors

from pyobserver import HubError
from pyobserver.integrations.nats.connection import Connection
from pyobserver.integrations.nats.dialer import Dialer
from pyobserver.integrations.nats.failures import FAILURES, Outlook, explain, outlook_of

Result = TypeVar("Result")
Work = Callable[[Connection], Awaitable[Result]]

# An election takes up to about 10 s. It may need a second round, and requests time out meanwhile.
_ELECTION_S = 30.0
_MOMENT_S = 2.0
_logger = logging.getLogger("pyobserver")


def _lacks_jetstream(error: Exception) -> bool:
    return isinstance(error, errors.NoRespondersError)


class Link:
    """Runs coroutines that need a connection. `shown` is the URL without its credentials."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._dialer = Dialer(url, options)
        self.shown = self._dialer.shown
        self._has_worked = False
        self._complaint = ""
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="pyobserver-nats", daemon=True)
        self._thread.start()

    def submit(self, coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def call_soon(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # The link has been closed.
            self._loop.call_soon_threadsafe(callback)

    def run(self, work: Work[Result], patience_s: float | None = _ELECTION_S) -> Result:
        """Block until `insist` is done."""
        return self.submit(self.insist(work, patience_s)).result()

    async def conclude(self, work: Work[Result]) -> Result:
        """Do the last `work` before closing. It waits for an election, not for a dead server."""
        return await self.insist(work, _ELECTION_S, is_last=True)

    async def insist(
        self, work: Work[Result], patience_s: float | None = None, is_last: bool = False
    ) -> Result:
        """Try `work` until it succeeds.

        Raises HubError if the server refuses it, or if an outage lasts longer than `patience_s`.
        """
        pause_s, failing_since, doubting_since = 0.05, None, None
        while True:
            try:
                result = await self._attempt(work)
            except HubError:
                raise
            except FAILURES as error:
                problem, now = f"NATS at {self.shown}: {explain(error)}", time.monotonic()
                outlook = self._outlook_of(error)
                if is_last and outlook is Outlook.OUTAGE and not self._dialer.is_connected:
                    outlook = Outlook.DOUBTFUL
                failing_since = failing_since or now
                # The rest of its cluster may take over from such a server, but only by an election.
                is_lost = _lacks_jetstream(error) and self._dialer.has_lost_jetstream
                is_doubtful = is_lost or outlook is Outlook.DOUBTFUL
                doubting_since = (doubting_since or now) if is_doubtful else None
                doubt_s = _ELECTION_S if is_lost else _MOMENT_S
                if (
                    outlook is Outlook.REFUSAL
                    or (doubting_since is not None and now - doubting_since >= doubt_s)
                    or (patience_s is not None and now - failing_since >= patience_s)
                ):
                    raise HubError(problem) from None
                if outlook is Outlook.OUTAGE and problem != self._complaint:
                    _logger.warning("%s; trying again", problem)
                    self._complaint = problem
                # The pause is random, or a thousand bridges would all come back in one instant.
                await asyncio.sleep(pause_s * random.uniform(0.5, 1))
                pause_s = min(pause_s * 2, 1.0)
            else:
                if self._complaint:
                    _logger.warning("NATS at %s works again", self.shown)
                self._complaint, self._has_worked = "", True
                return result

    def _outlook_of(self, error: Exception) -> Outlook:
        # If no server or no JetStream is there at the start, the URL is most likely wrong.
        if (_lacks_jetstream(error) and not self._has_worked) or not self._dialer.has_connected:
            return Outlook.REFUSAL
        return outlook_of(error)

    async def _attempt(self, work: Work[Result]) -> Result:
        while True:
            connection = await self._dialer.connection()
            try:
                return await connection.watch(work(connection))
            except FAILURES:
                if not connection.needs_smaller_messages:
                    raise

    def _serve(self) -> None:
        try:
            self._loop.run_forever()
            self._loop.run_until_complete(self._wind_up())
        finally:
            self._loop.close()

    async def _wind_up(self) -> None:
        for step in (asyncio.sleep(0), self._dialer.hang_up()):
            await step
            if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=1.0)

    def close(self, last_work: Work[object] | None = None) -> None:
        """Try `last_work`, then cancel all other work and disconnect."""

        async def finish() -> None:
            try:
                if last_work is not None:
                    await self.conclude(last_work)
            except HubError as error:
                _logger.warning("could not save where to go on from: %s", error)
            finally:
                self._loop.stop()

        if self._thread.is_alive():
            self.submit(finish())
            # The garbage collector may close a subscription from this very thread.
            if threading.current_thread() is not self._thread:
                self._thread.join()
