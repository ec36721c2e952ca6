"""Fold a reply whose reader hands us each item, where `tap` would fetch it."""

from __future__ import annotations

from pyobserver.host.cancellation import ToolCancelled
from pyobserver.host.handles import Turn
from pyobserver.streams.blame import forgive
from pyobserver.streams.jobs import BackgroundJob
from pyobserver.streams.reply import Reply
from pyobserver.streams.watch import Watch


class ReplyFeed:
    """Emits the events of a streamed reply that you read yourself, as `tap` would.

    Push each of its items, or else each chunk of its bytes, and then call `end`. The source stays
    yours to close, and to wake with a `CancelGuard`.
    """

    def __init__(
        self,
        turn: Turn,
        *,
        provider: str | None = None,
        model: str = "",
        job: BackgroundJob | None = None,
    ) -> None:
        self._watch = Watch(Reply(turn, None, provider, model=model, job=job), requests=False)
        self._token = turn.run.cancel_token

    def push(self, item: object) -> None:
        """Take a dict or an SDK's object. Once the run is cancelled, this ends the reply."""
        watch = self._watch
        if self._token.cancelled:
            self.end()
            return
        try:
            try:
                is_taken = watch.skim(item)
            except Exception as error:
                forgive(error)
                is_taken = False
            if not is_taken:
                watch.see(item)
        except BaseException as error:
            self.end(error)
            raise

    def push_bytes(self, chunk: bytes) -> None:
        """Take a chunk of the body, cut anywhere."""
        self._watch.see_bytes(chunk)

    def end(self, error: BaseException | None = None) -> None:
        """The source has run dry, or has raised `error`. `GeneratorExit` means that you left it."""
        if isinstance(error, GeneratorExit):
            self._watch.cancel_to_close()
            return
        try:
            self._token.raise_if_cancelled()
        except ToolCancelled as cancelled:
            error = cancelled
        self._watch.stop(error)

    def listen_to(self, stream: object) -> None:
        """Call this before reading an `openai` stream, which hides its `[DONE]` and some errors."""
        self._watch.listen_to_bytes(stream)

    def read_rest(self, helper: object, items: object) -> None:
        """If an SDK's `.stream()` helper has raised on its own, read the usage left in `items`."""
        self._watch.read_closing_events(helper, items)

    async def aread_rest(self, helper: object, items: object) -> None:
        """`read_rest` for async items."""
        await self._watch.aread_closing_events(helper, items)
