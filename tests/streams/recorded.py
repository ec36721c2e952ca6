"""The recorded replies in ../shared/streams and more-streams, and what must come of each."""

import functools
import json
from dataclasses import dataclass

from pyobserver import (
    ResponseContext,
    TextDeltaContext,
    ThinkingDeltaContext,
    ToolCallReceivedContext,
    UsageContext,
)
from tests.support import shared


@dataclass
class Recording:
    file: str
    format: str
    text: str
    thinking: str
    tool_calls: list
    usage: dict | None
    sdk_confirmed: bool
    folder: str = "streams"

    @property
    def is_whole(self):
        return self.file.endswith(".json")

    @property
    def body(self):
        return shared(self.folder, self.file).read_bytes()

    def check(self, events):
        """Assert that the contexts of one run tell this reply."""

        def of(kind):
            return [event for event in events if isinstance(event, kind)]

        (response,) = of(ResponseContext)
        calls = [(call["name"], call["input"]) for call in self.tool_calls]
        received = [(e.call_id, e.tool, e.input) for e in of(ToolCallReceivedContext)]
        deltas = ["".join(e.delta for e in of(k)) for k in (TextDeltaContext, ThinkingDeltaContext)]
        assert deltas == (["", ""] if self.is_whole else [self.text, self.thinking]), self.file
        assert (response.text, response.thinking) == (self.text, self.thinking), self.file
        assert [call[1:] for call in received] == calls, self.file
        assert [(c.call_id, c.name, c.input) for c in response.tool_calls] == received, self.file
        # The file has 0 for a count that was not sent.
        usages = [{k: getattr(e, k) or 0 for k in self.usage or ()} for e in of(UsageContext)]
        assert usages == ([self.usage] if self.usage else []), self.file
        ending = ["stream.success", "response", *["tool.received"] * len(calls)]
        told = [e.kind for e in events if not e.kind.startswith(("run.", "turn."))]
        assert told[told.index("stream.success") :] == ending + ["usage"] * len(usages), self.file


@functools.cache
def recordings(folder="streams"):
    lines = shared(folder, "expected.jsonl").read_bytes().splitlines()
    return [Recording(**json.loads(line), folder=folder) for line in lines]
