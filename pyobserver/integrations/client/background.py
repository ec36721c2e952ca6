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

from pyobserver import ObserverHost
from pyobserver.integrations._common import field, harmless
from pyobserver.integrations.client.turns import CallTurn

MAX_JOBS = 10_000
_PENDING = ("queued", "in_progress")
_jobs: dict[tuple[ObserverHost, str], CallTurn] = {}
os.register_at_fork(after_in_child=_jobs.clear)


def pending_id(reply: object) -> str | None:
    """The id of the job, if this reply or body says that it is not finished."""
    if isinstance(reply, bytes):
        with contextlib.suppress(ValueError, RecursionError):
            reply = json.loads(reply) if any(s.encode() in reply for s in _PENDING) else None
    return str(field(reply, "id")) if field(reply, "status") in _PENDING else None


def keep(job_id: str, call: CallTurn) -> None:
    _give_up_at_exit()
    _jobs[call.host, job_id] = call
    if len(_jobs) > MAX_JOBS:
        _give_up(list(_jobs)[:1])


def is_awaited(host: ObserverHost, job_id: str) -> bool:
    return (host, job_id) in _jobs


def take(host: ObserverHost, job_id: str) -> CallTurn | None:
    """The turn for the job's reply: the one that started it or, if that has ended, a new one."""
    call = _jobs.pop((host, job_id), None)
    if call is not None and call.turn.ended:
        return CallTurn(host, call.query, call.model, call.provider)
    return call


def end_or_keep(call: CallTurn, reply: object, error: BaseException | None = None) -> None:
    if (job_id := pending_id(reply)) is None:
        call.end_with_reply(reply, error)
    else:
        keep(job_id, call)


@harmless
def polled(host: ObserverHost, job_id: str, result: object) -> None:
    """Report the job's reply, if this answer to a request about it has one."""
    if (response := getattr(result, "http_response", None)) is not None:
        if not response.is_closed:
            return
        result = response.content
    if pending_id(result) is None and (call := take(host, job_id)):
        call.end_with_reply(result)


class StreamedJob:
    """A job goes on when its stream is dropped, so a later request may yet bring its reply."""

    def __init__(self, job_id: str | None = None) -> None:
        self._id = job_id

    def see(self, item: object) -> None:
        if (job := field(item, "response") or field(item, "interaction")) is not None:
            self._id = pending_id(job)

    def keep_if_unfinished(self, call: CallTurn) -> None:
        job_id, self._id = self._id, None
        if job_id is not None:
            keep(job_id, call)


def _give_up(keys: list[tuple[ObserverHost, str]]) -> None:
    for key in keys:
        if call := _jobs.pop(key, None):
            call.end(None, "queued")


@functools.cache
def _give_up_at_exit() -> None:
    """We register it only at the first job, so that it runs before the open hubs close."""
    atexit.register(lambda: _give_up(list(_jobs)))
