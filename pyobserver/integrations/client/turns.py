"""The turn of a client's model call, and the run of its own that it gets outside any other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pyobserver import AttemptResetContext, ObserverHost, StreamFailureContext, current_run
from pyobserver.integrations._model_call import CANCELLED
from pyobserver.streams import BackgroundJob, StreamError, read_reply


@dataclass
class Reporting:
    """Where a client's calls are reported, and whether with their requests."""

    client: Any
    host: ObserverHost
    requests: bool


class CallTurn:
    job: BackgroundJob | None = None

    def __init__(self, host: ObserverHost, query: str, model: str, provider: str | None) -> None:
        outer = current_run()
        run = outer if outer is not None and outer.host is host else host.run(parent=outer)
        self._own_run = None if run is outer else run
        self._attempt = 1
        self.host, self.query, self.model, self.provider = host, query, model, provider
        self.turn = run.turn(query)

    def retried(self, why: str) -> None:
        self._attempt += 1
        self.turn.emit(StreamFailureContext(self.turn.index, why, model=self.model))
        self.turn.emit(AttemptResetContext(self.turn.index, attempt=self._attempt))

    def end_with_reply(self, reply: object, error: BaseException | None = None) -> None:
        """Report a whole reply, even if the turn has ended: it is paid for all the same."""
        outcome: tuple[BaseException | None, str | None] = error, None
        try:
            self.read(reply)
        except StreamError as failure:
            is_cancelled = failure.response.stop_reason == CANCELLED
            outcome = (None, CANCELLED) if is_cancelled else (failure, None)
        finally:
            self.end(*outcome)

    def read(self, reply: object) -> None:
        read_reply(reply, self.turn, provider=self.provider, model=self.model, job=self.job)

    def end(self, error: BaseException | str | None, stop_reason: str | None = None) -> None:
        was_open = not self.turn.ended
        self.turn.end(error, stop_reason)
        if self._own_run is not None:
            is_given = was_open and (error or stop_reason)
            self._own_run.end(*((error, stop_reason) if is_given else self.turn.outcome))
