"""What a watched process does when it first imports an SDK."""

from __future__ import annotations

from pyobserver import ObserverHost
from pyobserver.cli.watch.settings import Settings
from pyobserver.integrations import instrument


def start(text: str) -> None:
    """The hub closes itself at exit, and the child of a fork inherits all of this."""
    settings = Settings.from_text(text)
    host = ObserverHost()
    host.register(settings.open_hub())
    instrument(host, requests=settings.requests)
