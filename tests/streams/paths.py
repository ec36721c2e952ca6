"""Every way in which the bytes of one reply can reach a host."""

import asyncio
import contextlib
import dataclasses
import re

from pyobserver import ObserverHost, StreamContext, StreamFailureContext, UsageContext
from pyobserver.integrations import observe_client
from pyobserver.streams import StreamError, read_reply, read_sse, tap
from pyobserver.testing import EventLog
from tests.streams.sdks import SDK_OF_FORMAT

STREAMED = ["read_sse", "tap", "observe_client"]
WHOLE = ["read_reply", "sdk object", "observe_client"]
_SDK_PACKAGES = ("openai", "anthropic", "google", "botocore", "httpx")


class Paths:
    """Reads replies of one format. Each path returns the contexts that the reply gave."""

    def __init__(self, format, server):
        self._format, self._server = format, server
        self._host, self._log = ObserverHost(), EventLog()
        self._host.register(self._log)
        self._plain = self._sdk()
        self._observed = self._sdk()
        observe_client(self._observed.client, self._host)
        self._model = getattr(self._plain, "MODEL", "m")

    def _sdk(self, **options):
        beta = {"beta": True} if self._format == "anthropic" else {}
        return SDK_OF_FORMAT[self._format](self._server.url, **beta, **options)

    def read(self, path, body):
        self._log.reset()
        is_whole = body.startswith(b"{")
        if not path.startswith("read_"):
            self._server.queue(body)
        with _suppress_reported_failure():
            if path == "observe_client" and is_whole:
                self._observed.create()
            elif path == "observe_client":
                list(self._observed.stream())
            elif path == "observe_client, async":
                asyncio.run(self._read_async())
            elif path == "observe_client, as bytes":
                with self._observed.create.func.__self__.with_streaming_response.create(
                    **self._observed.create.keywords, stream=True
                ) as response:
                    list(response.iter_bytes(7))
            else:
                with self._host.run() as run, run.turn() as turn:
                    self._read_in(turn, path, body)
        kinds = self._log.kinds
        assert (kinds[:2], kinds[-2:]) == (["run.start", "turn.start"], ["turn.end", "run.end"])
        events = [seen.event for seen in self._log.events]
        assert not (events[-2].success and "stream.failure" in kinds)
        self._turn_end = events[-2].success, events[-2].stop_reason
        return events[2:-2]

    async def _read_async(self):
        sdk = self._sdk(is_async=True)
        observe_client(sdk.client, self._host)
        async for _ in await sdk.stream():
            pass

    def _read_in(self, turn, path, body):
        if path == "read_sse":
            read_sse(body, turn, model=self._model)
        elif path == "tap":
            with _suppress_reported_failure():
                list(tap(self._plain.stream(), turn, model=self._model))
        else:
            reply = body if path == "read_reply" else self._plain.create()
            read_reply(reply, turn, model=self._model)

    def agreed(self, body, paths=None):
        """The contexts of the first path, after a check that the other paths give the same."""
        first, *others = paths or (WHOLE if body.startswith(b"{") else STREAMED)
        events = self.read(first, body)
        turn_ends = set()
        for path in others:
            told, expected = comparable(self.read(path, body)), comparable(events)
            assert told == expected, (path, told, expected)
            # After `read_sse` and `read_reply`, it is their caller who ends the turn.
            if path == "tap" or path.startswith("observe_client"):
                turn_ends.add(self._turn_end)
        assert len(turn_ends) <= 1, turn_ends
        return events


@contextlib.contextmanager
def _suppress_reported_failure():
    try:
        yield
    except StreamError:
        pass
    except Exception as error:
        if not type(error).__module__.startswith(_SDK_PACKAGES):
            raise


def comparable(events):
    """The contexts without times, the ids that we made up, and each SDK's words for errors."""

    def plain(event):
        if isinstance(event, StreamContext):
            event = dataclasses.replace(
                event, duration_ms=None, first_token_ms=None, since_sent_ms=None
            )
        elif isinstance(event, StreamFailureContext):
            event = dataclasses.replace(event, error="", since_sent_ms=None)
        text = repr(dataclasses.replace(event, run_id=""))
        return re.sub(r"'call_[0-9a-f]{12,32}'", "'made up'", text)

    return list(map(plain, events))


def of(events, kind):
    return [event for event in events if event.kind == kind]


def billed(events):
    """(model, input, output) of each usage."""
    usages = [event for event in events if isinstance(event, UsageContext)]
    return [(usage.model, usage.input_tokens, usage.output_tokens) for usage in usages]


def announced(events):
    return [(call.call_id, call.tool, call.input) for call in of(events, "tool.received")]
