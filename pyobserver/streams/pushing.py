"""Fold a reply whose reader hands us each item, where `tap` would fetch it."""

from __future__ import annotations

from pyobserver.host.cancellation import ToolCancelled
from pyobserver.host.handles import Turn
from pyobserver.streams.body import BodyParser
from pyobserver.streams.jobs import BackgroundJob
from pyobserver.streams.reply import BROKE_OFF, NOT_A_MODEL, Reply
from pyobserver.streams.watch import Watch


class ReplyFeed(Watch):
    """Emits the events of a streamed reply that you read yourself, as `tap` would.

    Give each of its items to `push`, or else each chunk of its bytes to `push_bytes`, and then call
    `end`. Look `push` up for each item, since it changes. The source stays yours to close, and to
    wake with a `CancelGuard`.
    """

    # This is the error of a reply that stops too soon.
    BROKE_OFF = BROKE_OFF
    # The error of a reply in no known format begins with this.
    UNKNOWN_FORMAT = f"StreamError: {NOT_A_MODEL} "

    _body: BodyParser | None = None

    def __init__(
        self,
        turn: Turn,
        *,
        provider: str | None = None,
        model: str = "",
        job: BackgroundJob | None = None,
    ) -> None:
        super().__init__(Reply(turn, None, provider, model=model, job=job), requests=False)

    def push_bytes(self, chunk: bytes) -> None:
        """Take a chunk of the body, cut anywhere."""
        if self.is_over and not self._outlives_turn:
            return
        self._body = self._body or BodyParser(self._reply)
        if self._body.feed(chunk):
            self.stop(None)

    def end(self, error: BaseException | None = None) -> None:
        """The source has run dry, or has raised `error`. `GeneratorExit` means that you left it."""
        if isinstance(error, GeneratorExit):
            self.cancel_to_close()
            return
        try:
            self.guard.token.raise_if_cancelled()
        except ToolCancelled as cancelled:
            error = cancelled
        self.stop(error)
