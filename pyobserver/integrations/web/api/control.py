"""Stops runs and answers waiting calls, through `pyobserver.control`."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Awaitable, Callable

from starlette.requests import Request

from pyobserver import HubError, attach
from pyobserver.control import Control
from pyobserver.integrations.web.api import cutting
from pyobserver.integrations.web.api.asking import Refusal
from pyobserver.integrations.web.index.documents import Data, at
from pyobserver.integrations.web.index.indexed_stream import IndexedStream
from pyobserver.integrations.web.origin import Origin
from pyobserver.runs import RunState

_MAX_BODY_BYTES = 64 << 10
_ANYONE = "the page"
_AMBIGUOUS = "another process of that hub has an open run of the same id, which might be stopped"


class ControlRoutes:
    def __init__(self, stream: IndexedStream, origin: Origin, is_on: bool) -> None:
        self._stream, self._origin, self._is_on = stream, origin, is_on
        self._controls: dict[str, Control] = {}

    def _check_is_on(self) -> None:
        if not self._is_on:
            raise Refusal(403, "this server only shows runs: start it with --control")

    def _open_hubs(self) -> list[Control]:
        names = [hub.name for hub in self._origin.hubs()]
        self._controls = {name: self._controls.get(name) or Control(name) for name in names}
        return list(self._controls.values())

    async def pending(self, request: Request) -> Data:
        self._check_is_on()
        questions, problems, is_whole = [], [], True
        for control in self._open_hubs():
            began = time.monotonic()
            try:
                questions += await control.apending()
            except HubError as error:
                problems.append(str(error))
            # Control waits out its timeout only for a silent producer, and leaves that one out.
            if time.monotonic() - began >= (control.timeout or math.inf):
                is_whole = False
                problems.append(f"an agent of the hub {control.name!r} does not answer")
        items = [
            {name: getattr(one, name) for name in ("id", "run_id", "call_id", "tool", "reason")}
            | {"run_key": self._stream.index.key_of_open(one.run_id)}
            | {"input": cutting.text(one.input), "deadline_at": at(one.deadline_ns)}
            for one in questions
        ]
        return {"items": items, "is_whole": is_whole, "problems": problems}

    async def cancel(self, request: Request) -> Data:
        key, words = await self._order(request, "key")
        too_late = "that run has ended, or has been stopped already"
        # Control knows only ids, and a later run may have the id of one that has ended.
        if (run := self._stream.index.open_run(key)) is None:
            raise Refusal(409, too_late)
        hubs = self._hubs_of(run)
        return await self._carry_out(hubs, lambda hub: hub.acancel(run.id, **words), too_late)

    def _hubs_of(self, run: RunState) -> list[Control]:
        """The hub of the run's producer, if that is alive. An order reaches the whole hub."""
        for hub in self._origin.hubs():
            live = {one.producer for one in hub.producers if one.state == "live"}
            if run.producer not in live:
                continue
            if others := live - {run.producer}:
                with attach(hub.name, follow=True) as reader:
                    if any(run.id in (reader.open_runs(other) or ()) for other in others):
                        raise Refusal(409, _AMBIGUOUS)
            return [control for control in self._open_hubs() if control.name == hub.name]
        return []

    async def approve(self, request: Request) -> Data:
        return await self._answer(request, Control.aapprove)

    async def reject(self, request: Request) -> Data:
        return await self._answer(request, Control.areject)

    async def _answer(self, request: Request, method: Callable[..., Awaitable[bool]]) -> Data:
        question, words = await self._order(request, "id")
        too_late = "that call no longer waits: it is over, or has been answered already"
        # Several hubs may write to one journal. No two questions have the same id.
        hubs = self._open_hubs()
        return await self._carry_out(hubs, lambda hub: method(hub, question, **words), too_late)

    async def _order(self, request: Request, subject: str) -> tuple[str, dict[str, str]]:
        """A browser sends neither header to another site unless that site allows it."""
        self._check_is_on()
        if not request.headers.get("authorization", "").lower().startswith("bearer "):
            raise Refusal(403, "a POST must give the token as Authorization: Bearer ...")
        content_type = request.headers.get("content-type", "").partition(";")[0]
        if content_type.strip().lower() != "application/json":
            raise Refusal(400, "a POST must have Content-Type: application/json")
        body = b""
        async for chunk in request.stream():
            if len(body := body + chunk) > _MAX_BODY_BYTES:
                raise Refusal(400, f"the body must be at most {_MAX_BODY_BYTES:,} bytes")
        try:
            order = {"by": "", "reason": "", **json.loads(body)}
        except (ValueError, TypeError, RecursionError):
            raise Refusal(400, "the body must be a JSON object") from None
        for name in (subject, "by", "reason"):
            if not isinstance(order.get(name), str):
                raise Refusal(400, f"{name} must be a string")
        return order[subject], {"by": order["by"] or _ANYONE, "reason": order["reason"]}

    @staticmethod
    async def _carry_out(
        hubs: list[Control], act: Callable[[Control], Awaitable[bool]], too_late: str
    ) -> Data:
        refusal = Refusal(409, too_late)
        for control in hubs:
            try:
                if await act(control):
                    return {"done": True}
            except TimeoutError as error:
                refusal = Refusal(504, str(error))
            except (HubError, ValueError) as error:
                refusal = Refusal(409 if isinstance(error, HubError) else 400, str(error))
        raise refusal
