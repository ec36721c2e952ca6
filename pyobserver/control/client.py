"""Control: finds the producers of a hub, and asks them to act."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from pyobserver._log import Throttle, logger
from pyobserver.control.checks import FOREVER_S, check_timeout, lacks_control
from pyobserver.control.connections import Connections
from pyobserver.control.exchange import Exchange, Sockets
from pyobserver.events import jsontext
from pyobserver.events.names import check_name
from pyobserver.hub.controlled import wire
from pyobserver.hub.discovery import is_live
from pyobserver.hub.folder import RING, SOCKET, ensure_folder, hub_folder, list_files, pid_of
from pyobserver.hub.open_runs import OpenRuns


@dataclass(frozen=True, slots=True)
class PendingQuestion:
    """A tool call that waits for an answer.

    `input` is the call's whole input, as a JSON value. `id` is never used for another question.
    `deadline_ns` is Unix time, or None if the question has no timeout.
    """

    id: str
    run_id: str
    call_id: str
    tool: str
    input: Any
    reason: str
    deadline_ns: int | None


class Control:
    """Cancels runs and answers questions in the producers of the hub `name`.

    `cancel`, `approve` and `reject` block, and return whether this call took effect. They raise
    `TimeoutError` if a producer that might have the run or question does not reply in `timeout`
    seconds. All methods raise `HubError` for a hub without `control=True`.

    Threads, tasks and forked children may share a `Control`. It needs no closing, and keeps working
    when the hub restarts.
    """

    def __init__(self, name: str, *, timeout: float | None = 2.0) -> None:
        self.name = check_name(name)
        self.timeout = check_timeout(timeout)
        self._folder = hub_folder()
        self._known: Sockets = {}
        self._connections = Connections()
        self._throttle = Throttle()

    def cancel(self, run_id: str, *, by: str = "", reason: str = "") -> bool:
        """Cancel the run's token. False if the run is unknown, ended or cancelled already."""
        return self._took_effect(self._begin(wire.CANCEL, run_id, by, reason).finish(), run_id)

    def approve(self, id: str, *, by: str, reason: str = "") -> bool:
        """Let the call run.

        False if the question is unknown, no longer open or already answered.
        """
        return self._took_effect(self._begin(wire.APPROVE, id, by, reason).finish())

    def reject(self, id: str, *, by: str, reason: str = "") -> bool:
        """Refuse the call. The model is told `reason`. False as for `approve`."""
        return self._took_effect(self._begin(wire.REJECT, id, by, reason).finish())

    def pending(self) -> list[PendingQuestion]:
        """The open questions, soonest deadline first.

        Those of a producer that does not reply in time are left out, with a warning.
        """
        return self._questions(self._begin(wire.PENDING).finish())

    async def acancel(self, run_id: str, *, by: str = "", reason: str = "") -> bool:
        """`cancel` that leaves the event loop running."""
        exchange = self._begin(wire.CANCEL, run_id, by, reason)
        return self._took_effect(await exchange.afinish(), run_id)

    async def aapprove(self, id: str, *, by: str, reason: str = "") -> bool:
        """`approve` that leaves the event loop running."""
        return self._took_effect(await self._begin(wire.APPROVE, id, by, reason).afinish())

    async def areject(self, id: str, *, by: str, reason: str = "") -> bool:
        """`reject` that leaves the event loop running."""
        return self._took_effect(await self._begin(wire.REJECT, id, by, reason).afinish())

    async def apending(self) -> list[PendingQuestion]:
        """`pending` that leaves the event loop running."""
        return self._questions(await self._begin(wire.PENDING).afinish())

    def _begin(self, verb: str, id: str = "", by: str = "", reason: str = "") -> Exchange:
        subject = "run_id" if verb == wire.CANCEL else "id"
        for name, value in ((subject, id), ("by", by), ("reason", reason)):
            if not isinstance(value, str):
                raise TypeError(f"{name} must be a str, not {type(value).__name__}")
        deadline_s = time.monotonic() + (self.timeout or FOREVER_S)
        request = wire.Request(verb, deadline_s, id, by, reason)
        return Exchange(request, self._searches(), self._connections)

    def _searches(self) -> Iterator[Sockets]:
        # Listing the folder takes as long as a request, so the producers that we found last time
        # are asked first.
        yield self._known
        self._known = found = {
            producer: address.path(SOCKET, producer)
            for address, files in list_files(ensure_folder(self._folder), self.name).items()
            for producer in files[SOCKET]
        }
        self._connections.keep_only(set(found.values()))
        yield found

    def _took_effect(self, exchange: Exchange, run_id: str | None = None) -> bool:
        if wire.YES in exchange.replies:
            return True
        if exchange.silent:
            raise TimeoutError(self._silence(exchange))
        if not self._check_producers(run_id):
            self._throttle.warning("absent", "no hub named %r is open", self.name)
        return False

    def _questions(self, exchange: Exchange) -> list[PendingQuestion]:
        if exchange.silent:
            logger.warning("%s: its questions are left out", self._silence(exchange))
        elif not exchange.replies:
            self._check_producers()
        questions = [
            PendingQuestion(*(listing[field.name] for field in fields(PendingQuestion)))
            for reply in exchange.replies
            for listing in jsontext.loads(reply)
        ]
        return sorted(questions, key=lambda question: question.deadline_ns or math.inf)

    def _silence(self, exchange: Exchange) -> str:
        pids = ", ".join(str(pid_of(producer)) for producer in exchange.silent)
        return f"the hub {self.name!r} (pid {pids}) did not answer in {self.timeout} s"

    def _check_producers(self, run_id: str | None = None) -> bool:
        """Whether any producer is alive.

        Raises HubError if no live producer has control, or if the one that has `run_id` open lacks
        it.
        """
        has_control = has_other = False
        for address, files in list_files(self._folder, self.name).items():
            for producer in files[RING]:
                # A producer makes its socket before its ring and removes it after, so look for the
                # socket first.
                has_socket = os.path.exists(address.path(SOCKET, producer))
                if not is_live(address, producer):
                    continue
                if not has_socket and run_id in (OpenRuns.of(address, producer) or ()):
                    raise lacks_control(self.name)
                has_control, has_other = has_control or has_socket, has_other or not has_socket
        if has_other and not has_control:
            raise lacks_control(self.name)
        return has_control

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Control, timeout=self.timeout), (self.name,)

    def __repr__(self) -> str:
        return f"<Control of the hub {self.name!r}>"
