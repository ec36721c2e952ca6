"""What a request does in the producer: it cancels a run, or lists or answers questions."""

from __future__ import annotations

import contextlib
import math
import os
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pyobserver.events import jsontext
from pyobserver.events.deadline import Deadline
from pyobserver.host.cancellation import Cause
from pyobserver.host.host import ObserverHost
from pyobserver.host.questions import Answer, Question
from pyobserver.host.steps import together
from pyobserver.hub.controlled import wire

# The list has one reference for each registration of a hub.
Hosts = list[weakref.ref[ObserverHost]]

HUB_CLOSED = Answer(False, reason="the hub was closed before anyone answered")
_CANCELLED = Answer(False, reason="the call was cancelled before anyone answered")


class Outcome(NamedTuple):
    """The reply is sent before `wake` is called, since a woken thread may end the process."""

    reply: Sequence[bytes]
    wake: Callable[[], object] | None = None


_NO_EFFECT = Outcome([wire.NO])


class _Waiting:
    """A question that is waiting for its first answer."""

    def __init__(self, id: str, question: Question, timeout: float | None) -> None:
        self.timeout, self.deadline = timeout, Deadline(timeout)
        self.woken = question.cancel_token.child()
        self.answers: list[Answer] = []
        # The JSON is made here on the asker's thread, so that listing runs none of the user's code.
        self.listing = jsontext.dumps(
            {
                "id": id,
                "run_id": question.run_id,
                "call_id": question.call.call_id,
                "tool": question.call.name,
                "input": jsontext.loads(jsontext.dumps(question.call.input)),
                "reason": question.reason,
                "deadline_ns": None if timeout is None else time.time_ns() + int(timeout * 1e9),
            }
        )

    @property
    def is_open(self) -> bool:
        # The asker may not have noticed its timeout yet, as when the process was stopped.
        return not (self.answers or self.woken.cancelled or self.deadline.has_passed())

    def settle(self, answer: Answer) -> bool:
        """Returns whether this answer is the first. Appending is atomic, so only one can be."""
        self.answers.append(answer)
        return self.answers[0] is answer

    def end(self, answer: Answer) -> None:
        self.settle(answer)
        self.woken.cancel()

    def wait(self) -> Answer:
        """Block until the first answer. Anything else that ends the wait is a rejection."""
        if self.woken.wait(self.deadline.at_most(math.inf)):
            self.settle(_CANCELLED)
        else:
            self.settle(Answer(False, reason=f"timeout: nobody answered in {self.timeout:g} s"))
        return self.answers[0]


class Desk:
    """The runs and questions of one hub in one process. It takes no lock."""

    def __init__(self, producer: str, hosts: Hosts) -> None:
        self._prefix, self._hosts = wire.question_prefix(producer), hosts
        self._waiting: dict[str, _Waiting] = {}
        self._is_closed = False

    @contextlib.contextmanager
    def listing(self, question: Question, timeout: float | None) -> Iterator[Callable[[], Answer]]:
        """List the question for the length of a `with`, and yield a function that waits for it."""
        id = self._prefix + os.urandom(6).hex()
        waiting = _Waiting(id, question, timeout)
        try:
            self._waiting[id] = waiting
            if self._is_closed:
                waiting.end(HUB_CLOSED)
            yield waiting.wait
        finally:
            self._waiting.pop(id, None)

    def close(self) -> None:
        self._is_closed = True
        for waiting in self._waiting.copy().values():
            waiting.end(HUB_CLOSED)

    def handle(self, request: wire.Request) -> Outcome:
        if request.verb == wire.CANCEL:
            return self._cancel(request.id, Cause.of(request.by, request.reason))
        if request.verb == wire.PENDING:
            return self._list()
        waiting = self._waiting.get(request.id)
        answer = Answer(request.verb == wire.APPROVE, request.by, request.reason)
        if waiting is not None and waiting.is_open and waiting.settle(answer):
            return Outcome([wire.YES], waiting.woken.cancel)
        return _NO_EFFECT

    def _cancel(self, run_id: str, cause: Cause) -> Outcome:
        wakers = [
            token._call_back
            for reference in self._hosts.copy()
            if (host := reference()) and (token := host._claim_run(run_id, cause))
        ]
        return Outcome([wire.YES], together(wakers)) if wakers else _NO_EFFECT

    def _list(self) -> Outcome:
        # The pieces stay apart, so that clients who do not read hold no copies of large inputs.
        listed = [one.listing for one in self._waiting.copy().values() if one.is_open]
        pieces = [piece for listing in listed for piece in (b",", listing)]
        return Outcome([b"[", *pieces[1:], b"]" + wire.END])
