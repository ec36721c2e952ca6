"""A cancelled run stops its streams, also while the provider is silent."""

import asyncio
import contextlib
import gc
import socket
import ssl
import threading
import urllib.request
import weakref

import pytest

from pyobserver import Cancelled, ResponseContext, StreamFailureContext, TextDeltaContext
from pyobserver.streams import CancelGuard, aread_sse, read_sse, tap
from tests.model_server import sse
from tests.streams.sdks import SDKS, Anthropic, Chat, http_library
from tests.support import require, wait_until

pytestmark = pytest.mark.timeout(60)
CHUNK = {"id": "c", "model": "m", "choices": [{"index": 0, "delta": {"content": "Hel"}}]}
PLACE = {"output_index": 0, "content_index": 0, "item_id": "m"}
MESSAGE = {"id": "m", "role": "assistant", "content": [], "usage": {"input_tokens": 1}}
BEGINNINGS = {
    "openai-chat": [CHUNK],
    "litellm": [CHUNK],
    "openai-responses": [{"type": "response.output_text.delta", "delta": "Hel", **PLACE}],
    "anthropic": [
        {"type": "message_start", "message": MESSAGE},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hel"}},
    ],
    "gemini": [{"candidates": [{"content": {"parts": [{"text": "Hel"}]}}]}],
}


def stall(server, name="openai-chat"):
    events = BEGINNINGS[name]
    return server.queue(sse(*events, *events), pause_after=len(events))


@contextlib.contextmanager
def cancelled_in_the_silence(turn, log, reply=None):
    def cancel():
        wait_until(lambda: log.text)
        turn.run.cancel_token.cancel(by="ada", reason="bye")

    thread = threading.Thread(target=cancel)
    thread.start()
    with pytest.raises(Cancelled, match="by ada: bye"):
        yield
    thread.join()
    assert reply is None or reply.hung_up.wait(20)
    assert [(one.text, one.stop_reason) for one in log.of(ResponseContext)] == [
        ("Hel", "cancelled")
    ]
    assert [one.error for one in log.of(StreamFailureContext)] == [
        "Cancelled: the call was cancelled by ada: bye"
    ]


@pytest.mark.parametrize("name", SDKS)
def test_a_blocked_tap_wakes_and_hangs_up(name, server, turn, log):
    reply, sdk = stall(server, name), SDKS[name](server.url)
    stream = tap(sdk.stream(), turn)
    with cancelled_in_the_silence(turn, log, reply):
        list(stream)
    with pytest.raises(Cancelled):
        next(stream)


@pytest.mark.parametrize("name", SDKS)
def test_a_waiting_async_tap_wakes_and_its_task_goes_on(name, server, turn, log):
    reply, sdk = stall(server, name), SDKS[name](server.url, is_async=True)

    async def main():
        stream = tap(await sdk.stream(), turn)
        with cancelled_in_the_silence(turn, log):
            async for _ in stream:
                pass
        assert await asyncio.to_thread(reply.hung_up.wait, 20)

    asyncio.run(main())


def test_a_helper_wakes_too(server, turn, log):
    reply = stall(server, "anthropic")
    helper = Anthropic(server.url).helper()
    with cancelled_in_the_silence(turn, log, reply), tap(helper, turn) as stream:
        stream.get_final_text()


@contextlib.contextmanager
def by_httpx(url):
    with require("httpx").stream("POST", url, trust_env=False) as response:
        yield response.iter_bytes()


@contextlib.contextmanager
def by_requests(url):
    with require("requests").Session() as session:
        session.trust_env = False
        yield session.post(url, stream=True).iter_content(None)


def by_urllib(url):
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, b"")


@pytest.mark.parametrize("client", [by_httpx, by_requests, by_urllib])
def test_a_blocked_read_sse_wakes_and_hangs_up(client, server, turn, log):
    reply = stall(server)
    with client(server.url) as chunks, cancelled_in_the_silence(turn, log, reply):
        read_sse(chunks, turn)


def test_a_read_under_tls_wakes(server, turn, log):
    authority = require("trustme").CA()
    theirs, ours = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("127.0.0.1").configure_cert(theirs)
    authority.configure_trust(ours)
    server._http.socket = theirs.wrap_socket(server._http.socket, server_side=True)
    reply, http = stall(server), http_library("openai").Client(verify=ours, trust_env=False)
    stream = Chat(server.url.replace("http", "https"), http_client=http).stream()
    with cancelled_in_the_silence(turn, log, reply):
        list(tap(stream, turn))


def test_a_waiting_aread_sse_wakes(server, turn, log):
    reply = stall(server)

    async def main():
        async with require("aiohttp").request("POST", server.url) as response:
            await aread_sse(response.content.iter_any(), turn)

    with cancelled_in_the_silence(turn, log, reply):
        asyncio.run(main())


def test_a_source_without_a_socket_is_woken_by_its_close(turn, log):
    class Source:
        closed = threading.Event()
        close = closed.set

        def __iter__(self):
            yield CHUNK
            self.closed.wait()

    with cancelled_in_the_silence(turn, log):
        list(tap(Source(), turn))


def test_a_stream_that_nobody_is_reading_is_closed(server, turn):
    reply = stall(server)
    stream = tap(Chat(server.url).stream(), turn)
    next(stream)
    turn.run.cancel_token.cancel()
    assert reply.hung_up.wait(20)


def test_nothing_is_read_after_the_chunk_in_hand(turn, log):
    class Canceller:
        def on_text_delta(self, ctx):
            turn.run.cancel_token.cancel()

    turn.run.host.register(Canceller())
    chunks = (sse(CHUNK) for _ in range(9))
    with pytest.raises(Cancelled):
        read_sse(chunks, turn)
    assert (len(log.of(TextDeltaContext)), list(chunks)) == (1, [])


def test_a_request_that_was_not_yet_sent_is_never_sent(server, turn):
    turn.run.cancel_token.cancel()
    with pytest.raises(Cancelled), tap(Chat(server.url).helper(), turn):
        pass
    with pytest.raises(Cancelled):
        list(tap(SDKS["gemini"](server.url).stream(), turn))
    assert server.requests == []


def test_the_socket_of_an_observer_is_left_alone(server, turn):
    reply, bodies = server.queue(sse(CHUNK, CHUNK), pause_after=1), []

    class Fetcher:
        def on_text_delta(self, ctx):
            with by_urllib(server.url) as response:
                turn.run.cancel_token.cancel()
                bodies.append(response.read())

    class Source(list):
        # It is closed only after the reader's stack has been looked at twice.
        close = staticmethod(reply.resume)

    turn.run.host.register(Fetcher())
    with pytest.raises(Cancelled):
        list(tap(Source([CHUNK]), turn))
    assert bodies == [reply.body]


def test_the_cancellation_of_the_task_still_arrives(turn):
    async def main():
        with CancelGuard(turn.run.cancel_token):
            turn.run.cancel_token.cancel()
            asyncio.current_task().cancel()
            await asyncio.Event().wait()

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())


def test_a_long_lived_parent_keeps_nothing_of_its_childrens_streams(host):
    with host.run() as parent:
        list(tap([CHUNK], host.run(parent=parent).turn()))
        abandoned = host.run(parent=parent)
        tap([CHUNK], abandoned.turn())
        reference = weakref.ref(abandoned)
        del abandoned
        gc.collect()
        assert (reference(), parent.cancel_token._callbacks) == (None, {})


def test_a_cancel_leaves_the_applications_own_connection_alone(turn):
    ours, database = socket.socketpair()

    def source():
        yield CHUNK
        threading.Timer(0.05, turn.run.cancel_token.cancel).start()
        threading.Timer(0.3, database.sendall, [b"row\n"]).start()
        rows.append(file.readline())
        yield CHUNK

    rows = []
    with ours, database, ours.makefile("rb") as file, pytest.raises(Cancelled):
        list(tap(source(), turn))
    assert rows == [b"row\n"]


def test_a_shield_keeps_one_runs_cancel_from_a_wait_that_runs_share(host):
    async def main():
        step, runs = asyncio.get_running_loop().create_future(), [host.run(), host.run()]

        async def source():
            yield CHUNK
            await asyncio.shield(step)
            yield {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}

        async def read(run):
            return len([item async for item in tap(source(), run.turn())])

        first, second = (asyncio.create_task(read(run)) for run in runs)
        await asyncio.sleep(0)
        runs[0].cancel_token.cancel()
        with pytest.raises(Cancelled):
            await first
        step.set_result(None)
        return await second

    assert asyncio.run(main()) == 2
