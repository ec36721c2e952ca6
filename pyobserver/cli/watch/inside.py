"""What a watched process does when it first imports an SDK."""

from __future__ import annotations

import itertools
import os

import pyobserver
from pyobserver.cli.watch.settings import Settings
from pyobserver.integrations import instrument

# A shorter value, such as "1" or "false", would match ordinary text.
_SHORTEST_SECRET = 6


def start(text: str) -> None:
    """The hub closes itself at exit, and the child of a fork inherits all of this."""
    settings = Settings.from_text(text)
    redactor = pyobserver.Redactor(values=_secret_values()) if settings.redact else None
    host = pyobserver.ObserverHost(redact=redactor)
    host.register(settings.open_hub())
    instrument(host, requests=settings.requests)


def _secret_values() -> list[str]:
    redactor = pyobserver.Redactor()

    def says_secret(name: str) -> bool:
        words = name.split("_")
        # The telling word may be anywhere, as in API_KEY_2, and a redactor knows which those are.
        starts = dict.fromkeys(itertools.accumulate(words, "{}_{}".format), "something")
        return "KEY" in words or redactor.value(starts) != starts

    return [
        value
        for name, value in os.environ.items()
        if len(value) >= _SHORTEST_SECRET and name != "PWD" and says_secret(name.upper())
    ]
