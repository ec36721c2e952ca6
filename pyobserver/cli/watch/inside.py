"""What a watched process does when it first imports an SDK."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING, Any

import pyobserver
from pyobserver.cli.watch.settings import Settings
from pyobserver.integrations import instrument

# A shorter value, such as "1" or "false", would match ordinary text.
_SHORTEST_SECRET = 6


def start(text: str) -> None:
    """Open the hub and instrument the SDKs.

    The hub closes itself at exit, and a forked child inherits the whole set-up.
    """
    settings = Settings.from_text(text)
    hub = settings.open_hub()
    if settings.redact:
        host: pyobserver.ObserverHost = _RedactingHost(hub)
    else:
        host = pyobserver.ObserverHost()
        host.register(hub)
    instrument(host, requests=settings.requests)


class _RedactingHost(pyobserver.ObserverHost):
    """Reads the environment at its first event, since `load_dotenv()` often follows the imports."""

    def __init__(self, hub: pyobserver.EventHub) -> None:
        super().__init__()
        self._waiting_hub: pyobserver.EventHub | None = hub
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._starting = threading.RLock()

    def _start(self) -> None:
        """The hub gets nothing until the redactor is in place."""
        if self._waiting_hub is None:
            return
        redactor = pyobserver.Redactor(values=_secret_values())
        with self._starting:
            if self._waiting_hub is not None:
                super().__init__(redact=redactor)
                self.register(self._waiting_hub)
                self._waiting_hub = None

    if not TYPE_CHECKING:

        def run(self, *args: Any, **kwargs: Any) -> Any:
            self._start()
            return super().run(*args, **kwargs)

        def emit(self, event: Any) -> None:
            self._start()
            super().emit(event)


def _secret_values() -> list[str]:
    redactor = pyobserver.Redactor()

    def says_secret(name: str) -> bool:
        # Ask the redactor whether it would hide a value under this name. A number may follow the
        # name, as in API_KEY_2.
        probe = {"_" + name.upper().rstrip("_0123456789"): "something"}
        return name != "PWD" and "something" not in redactor.value(probe).values()

    variables = os.environ.copy().items()
    return [text for name, text in variables if len(text) >= _SHORTEST_SECRET and says_secret(name)]
