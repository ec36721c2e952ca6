"""Background jobs of Responses and Interactions, whose reply comes with a later request.

The turn that started a job stays open until a request through any observed client finds the job
finished. Only jobs that we saw start are reported, and only once: fetching a stored reply again
costs no tokens.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import os
from collections.abc import AsyncIterator, Iterator
from typing import Any

from pyobserver import ObserverHost
from pyobserver.integrations._common import field, harmless
from pyobserver.integrations.client.turns import CallTurn
from pyobserver.streams import BackgroundJob, StreamError

MAX_JOBS = 10_000
_jobs: dict[tuple[ObserverHost, str], CallTurn] = {}
os.register_at_fork(after_in_child=_jobs.clear)


def _is_pending(reply: object) -> bool:
    pending = BackgroundJob.PENDING
    if isinstance(reply, bytes):
        with contextlib.suppress(ValueError, RecursionError):
            reply = json.loads(reply) if any(s.encode() in reply for s in pending) else None
    return field(reply, "status") in pending


def keep_if_unfinished(call: CallTurn) -> None:
    """A job goes on when its stream is dropped, so a later request may yet bring its reply."""
    if (job := call.job) is None or job.is_finished or not job.id:
        return
    _give_up_at_exit()
    if _jobs.get((call.host, job.id), call) is not call:
        _give_up([(call.host, job.id)])
    _jobs[call.host, job.id] = call
    if len(_jobs) > MAX_JOBS:
        _give_up(list(_jobs)[:1])


def is_awaited(host: ObserverHost, job_id: str) -> bool:
    return (host, job_id) in _jobs


def take(host: ObserverHost, job_id: str) -> CallTurn | None:
    """The turn for the job's reply: the one that started it or, if that has ended, a new one."""
    call = _jobs.pop((host, job_id), None)
    if call is None or not call.turn.ended:
        return call
    again = CallTurn(host, call.query, call.model, call.provider)
    # The ended call's stream may yet be closed or collected, which must not keep the job again.
    again.job, call.job = call.job, None
    return again


def end_or_keep(call: CallTurn, reply: object, error: BaseException | None = None) -> None:
    if not _is_pending(reply):
        call.end_with_reply(reply, error)
        return
    call.job = job = BackgroundJob()
    try:
        call.read(reply)  # This emits nothing, and makes `queued` the outcome of the turn.
    except StreamError as failure:
        call.end(failure)
        return
    if job.id:
        keep_if_unfinished(call)
    else:
        call.end(None)


@harmless
def polled(host: ObserverHost, job_id: str, result: object) -> None:
    """Report the job's reply, if this answer to a request about it has one."""
    if (response := getattr(result, "http_response", None)) is not None:
        if "event-stream" in response.headers.get("content-type", ""):
            return
        if not response.is_closed:
            _poll_when_read(host, job_id, response)
            return
        result = response.content
    if not _is_pending(result) and (call := take(host, job_id)):
        call.end_with_reply(result)


def _poll_when_read(host: ObserverHost, job_id: str, response: Any) -> None:
    """`with_streaming_response` leaves the body to its caller. Every way to read it uses these."""
    read, aread = response.iter_bytes, response.aiter_bytes

    def iter_bytes(*args: Any, **kwargs: Any) -> Iterator[bytes]:
        body = bytearray()
        for chunk in read(*args, **kwargs):
            body += chunk
            yield chunk
        polled(host, job_id, bytes(body))

    async def aiter_bytes(*args: Any, **kwargs: Any) -> AsyncIterator[bytes]:
        body = bytearray()
        async for chunk in aread(*args, **kwargs):
            body += chunk
            yield chunk
        polled(host, job_id, bytes(body))

    response.iter_bytes, response.aiter_bytes = iter_bytes, aiter_bytes


def _give_up(keys: list[tuple[ObserverHost, str]]) -> None:
    for key in keys:
        if call := _jobs.pop(key, None):
            call.end(None, "queued")


@functools.cache
def _give_up_at_exit() -> None:
    """We register it only at the first job, so that it runs before the open hubs close."""
    atexit.register(lambda: _give_up(list(_jobs)))
