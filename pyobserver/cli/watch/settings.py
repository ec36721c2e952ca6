"""What the command tells the processes that it watches."""

from __future__ import annotations

import json
from typing import NamedTuple

import pyobserver


class Settings(NamedTuple):
    hub: str
    journal: str | None
    requests: bool
    redact: bool

    def to_text(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def from_text(cls, text: str) -> Settings:
        return cls(**json.loads(text))

    def open_hub(self) -> pyobserver.EventHub:
        return pyobserver.EventHub(name=self.hub, journal=self.journal, control=True)
