import asyncio
import gzip
import json
from urllib.parse import quote, urlencode

import pytest

from pyobserver import EffectContext, EventHub, ObserverHost
from pyobserver.effects import (
    Recording,
    ReplayCutShort,
    Replayer,
    ReplayMismatch,
    async_http_client,
    http_client,
)
from pyobserver.streams import tap
from tests.model_server import ModelServer, sse
from tests.support import require, shared

KEY = "sk-dummy-0123456789"
QUESTION = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "hi"}]}
CHUNK = b"data: 1\n\n"


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture(params=["httpx2", "httpx"])
def library(request):
    return require(request.param)


def sdk_create(provider, is_async, source, url):
    name = {"openai": "OpenAI", "anthropic": "Anthropic"}[provider]
    sdk = getattr(require(provider), f"Async{name}" if is_async else name)
    client = (async_http_client if is_async else http_client)(source)
    made = sdk(base_url=url, api_key=KEY, max_retries=0, http_client=client)
    return made, (made.chat.completions if provider == "openai" else made.messages).create


def converse(provider, is_async, source, url):
    """The SDK's objects, its error, and what a hub's reader sees of one streamed call."""
    sdk, create = sdk_create(provider, is_async, source, url)
    host, objects, error = ObserverHost(), [], None

    async def read(turn):
        async with sdk:
            async for item in tap(await create(**QUESTION, stream=True), turn):
                objects.append(item)

    with EventHub() as hub, hub.subscribe() as subscription:
        host.register(hub)
        try:
            with host.run() as run, run.turn() as turn:
                if is_async:
                    asyncio.run(read(turn))
                else:
                    with sdk:
                        objects.extend(tap(create(**QUESTION, stream=True), turn))
        except Exception as caught:
            error = type(caught), str(caught)
        rows = [seen.event for seen in subscription.recv_batch()]
    events = [
        [row.kind, *(getattr(row, name) for name in row.__dataclass_fields__ if is_stable(name))]
        for row in rows
    ]
    return objects, error, events


def is_stable(field):
    return field != "run_id" and not field.endswith("_ms")


def real_stream(provider):
    """The longest of a provider's streams that its chat endpoint sends."""
    mark = b"chat.completion.chunk" if provider == "openai" else b"message_start"
    bodies = (path.read_bytes() for path in sorted(shared("streams", provider).glob("*.sse")))
    return max((body for body in bodies if mark in body), key=len)


@pytest.mark.parametrize("drop_after", [None, 5])
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_an_sdk_gets_the_same_objects_and_events_with_the_server_stopped(
    server, recording, reloaded, provider, is_async, drop_after
):
    server.queue(real_stream(provider), drop_after=drop_after)
    objects, error, events = live = converse(provider, is_async, recording, server.url)
    server.close()
    assert len(objects) >= 4
    assert (error is None) == (drop_after is None)
    assert ("stream.failure" if drop_after else "stream.success") in [kind for kind, *_ in events]
    [record] = recording.records
    assert (record.origin, record.cut_short) == (("127.0.0.1", "m"), False)
    loaded = reloaded(recording)
    for replay_async in (False, True):
        assert converse(provider, replay_async, Replayer(loaded), server.url) == live


def test_a_status_error_and_the_retry_after_it_replay(server, recording):
    openai = require("openai")
    server.queue({"error": {"message": "slow down"}}, status=429)
    server.queue({"id": "second", "choices": []})
    for source in (lambda: recording, lambda: Replayer(recording)):
        _, create = sdk_create("openai", False, source(), server.url)
        with pytest.raises(openai.RateLimitError, match="slow down"):
            create(**QUESTION)
        assert create(**QUESTION).id == "second"
    assert len(server.requests) == 2


def test_a_body_that_stays_open_streams_at_once_and_closing_marks_it(
    server, recording, reloaded, library
):
    reply = server.queue(CHUNK * 2, pause_after=1)
    with http_client(recording, library=library.__name__) as client:
        assert isinstance(client, library.Client)
        with client.stream("GET", server.url) as response:
            assert next(response.iter_bytes()) == CHUNK
        assert reply.hung_up.wait(20)
    assert recording.records[0].cut_short
    client = http_client(Replayer(reloaded(recording)), library=library.__name__)
    with client.stream("GET", server.url) as response:
        chunks = response.iter_bytes()
        assert next(chunks) == CHUNK
        with pytest.raises(ReplayCutShort):
            next(chunks)


def test_cancelling_an_async_read_hangs_up_and_marks_the_record(server, recording, library):
    reply = server.queue(CHUNK * 2, pause_after=1)

    async def read(client, got_one):
        async with client.stream("GET", server.url) as response:
            async for _ in response.aiter_bytes():
                got_one.set()

    async def main():
        async with async_http_client(recording, library=library.__name__) as client:
            task = asyncio.create_task(read(client, got_one := asyncio.Event()))
            await got_one.wait()
            task.cancel()
            assert await asyncio.to_thread(reply.hung_up.wait, 20)

    asyncio.run(main())
    [record] = recording.records
    assert (record.cut_short, record.items[1:]) == (True, [CHUNK])


def test_closing_from_another_task_hangs_up(server, recording, library):
    reply = server.queue(CHUNK * 2, pause_after=1)

    async def main():
        client = async_http_client(recording, library=library.__name__)
        async with client, client.stream("GET", server.url) as response:
            chunks = response.aiter_bytes()
            await anext(chunks)
            waiting = asyncio.ensure_future(anext(chunks))
            await asyncio.sleep(0.01)
            await response.aclose()
            assert await asyncio.to_thread(reply.hung_up.wait, 20)
            await asyncio.gather(waiting, return_exceptions=True)

    asyncio.run(main())
    assert recording.records[0].cut_short


def test_a_timeout_replays_as_the_librarys_own_error(server, recording, reloaded, library):
    server.queue(CHUNK, pause_after=0)
    for source in (lambda: recording, lambda: Replayer(reloaded(recording))):
        client = http_client(source(), library=library.__name__)
        with client, pytest.raises(library.ReadTimeout):
            client.get(server.url, timeout=library.Timeout(20, read=0.05))


@pytest.mark.parametrize("keep_events", [True, False])
def test_no_credential_is_stored_and_another_key_replays(server, tmp_path, keep_events):
    secrets = ["header-secret", "bearer-secret", "query-secret", "pass-secret", "jar-secret", "s3"]
    server.queue(
        {"error": "wrong key header-secret"},
        status=401,
        headers={"set-cookie": "id=jar-secret", "x-echo": "bearer-secret", "x-request-id": "r1"},
    )
    recording, path = Recording(keep_events=keep_events), tmp_path / "run.jsonl"
    with http_client(recording) as client:
        response = client.post(
            server.url.replace("//", "//me:pass-secret@") + "/v1?alt=sse&apiKey=query-secret",
            headers={
                "x-api-key": "header-secret",
                "proxy-authorization": "Bearer bearer-secret",
                "x-unheard-of": "s3",
            },
        )
    assert (response.json()["error"], response.cookies["id"]) == (
        "wrong key header-secret",
        "jar-secret",
    )
    recording.save(path)
    assert [secret for secret in secrets if secret in path.read_text()] == []
    replayed = http_client(Replayer(Recording.load(path))).post(f"{server.url}/v1?key=new&alt=sse")
    assert (replayed.status_code, replayed.headers["x-request-id"]) == (401, "r1")


def test_a_key_in_an_error_message_reaches_neither_file_nor_witness(server, recording, host, log):
    httpx2 = require("httpx2")
    client = http_client(recording, witness=host)
    with client, pytest.raises(httpx2.LocalProtocolError, match=KEY):
        client.get(server.url, headers={"authorization": f"Bearer {KEY}\n"})
    [event] = log.of(EffectContext)
    assert "Bearer <redacted>" in event.error
    assert KEY not in repr(recording.records)


def test_compressed_binary_and_multipart_bodies_replay(server, recording, reloaded):
    audio = bytes(range(256))
    server.queue(gzip.compress(audio), headers={"content-encoding": "gzip"})
    for source in (lambda: recording, lambda: Replayer(reloaded(recording))):
        with http_client(source()) as client:
            assert client.post(server.url, files={"file": ("a.wav", audio)}).content == audio


def test_a_redirect_to_a_signed_url_replays_without_the_signature(server, recording):
    server.queue("", status=307, headers={"location": "/file?X-Amz-Signature=abc123&part=1"})
    server.queue("content")
    for source in (lambda: recording, lambda: Replayer(recording)):
        with http_client(source()) as client:
            assert client.get(server.url).text == "content"
    assert "abc123" in server.requests[1].path
    assert "abc123" not in repr(recording.records)


def test_a_changed_request_is_a_mismatch_and_never_reaches_the_server(server, recording):
    server.queue(sse({"n": 1}, done=True))
    with http_client(recording) as client:
        client.post(server.url, json=QUESTION | {"user": "a"})
    with ModelServer() as on_another_port:
        client = http_client(Replayer(recording, ignore=["user"]))
        with pytest.raises(ReplayMismatch, match=r'body.model: recorded "m", asked "x"'):
            client.post(on_another_port.url, json=QUESTION | {"model": "x"})
        assert client.post(on_another_port.url, json=QUESTION | {"user": "b"}).is_success
        assert on_another_port.requests == []


def test_a_stand_in_key_that_the_prompt_happens_to_hold_still_matches(server, recording):
    server.queue("ok")
    for key, source in [(KEY, lambda: recording), ("anything", lambda: Replayer(recording))]:
        with http_client(source(), headers={"x-api-key": key}) as client:
            assert client.post(server.url, json={"q": "anything new?"}).text == "ok"


@pytest.mark.parametrize("size", [1, 3, 11, 25, 40])
def test_a_key_that_a_body_repeats_is_masked_however_it_is_cut(recording, reloaded, size):
    httpx2 = require("httpx2")
    body = f"€ bad key {KEY}{KEY}, not {KEY}".encode()
    chunks = [body[at : at + size] for at in range(0, len(body), size)]
    transport = httpx2.MockTransport(lambda _: httpx2.Response(401, content=iter(chunks)))
    with http_client(recording, transport=transport, headers={"x-api-key": KEY}) as client:
        assert client.get("http://127.0.0.1/").content == body
    replayed = http_client(Replayer(reloaded(recording))).get("http://127.0.0.1/")
    assert replayed.text == "€ bad key <redacted><redacted>, not <redacted>"


def stored_and_replayed(tmp_path, reply, url="http://127.0.0.1/", body=b"", **options):
    """The file of one exchange, and what its replay answers."""
    httpx2 = require("httpx2")
    recording, path = Recording(), tmp_path / "run.jsonl"
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, content=iter([reply])))
    with http_client(recording, transport=transport, **options) as client:
        client.post(url, content=body)
    recording.save(path)
    with http_client(Replayer(Recording.load(path)), **options) as client:
        return path.read_text(), client.post(url, content=body).content


@pytest.mark.parametrize("secret", ["hunter2", "hunter2-twelve", "hunter2/é+1 longer than most"])
def test_a_named_secret_is_masked_however_short_and_however_spelled(tmp_path, secret):
    body = json.dumps({"password": secret}).encode()
    url = f"http://127.0.0.1/{quote(secret, safe='')}?{urlencode({'q': secret})}"
    text, _ = stored_and_replayed(tmp_path, body.replace(b"/", b"\\/"), url, body, secrets=[secret])
    assert "hunter2" not in text


def test_a_secret_in_the_origin_is_masked(tmp_path):
    body = b'{"model": "private-model"}'
    text, _ = stored_and_replayed(tmp_path, b"", body=body, secrets=["private-model", "127.0.0.1"])
    assert "private-model" not in text
    assert "127.0.0.1" not in text


def test_a_secret_that_is_a_word_of_the_format_damages_nothing(tmp_path):
    _, replayed = stored_and_replayed(tmp_path, b"in utf8", secrets=["utf8", "status", ""])
    assert replayed == b"in <redacted>"


@pytest.mark.parametrize(
    "how",
    [
        {"auth": ("me", KEY)},
        {"auth": (KEY, "")},
        {"url": f"http://{KEY}:@127.0.0.1/"},
        {"url": f"http://127.0.0.1/?page_access_token={KEY}"},
        {"url": f"http://127.0.0.1/?nextcloud_password={KEY}"},
        {"headers": {"x-pagerduty-token": KEY}},
        {"headers": {"authorization": f'Token token="{KEY}"'}},
    ],
)
def test_a_credential_is_found_in_whatever_form_it_was_sent(tmp_path, how):
    text, replayed = stored_and_replayed(tmp_path, f"bad key {KEY}".encode(), **how)
    assert KEY not in text
    assert replayed == b"bad key <redacted>"


@pytest.mark.parametrize("name", ["pageToken", "next_page_token", "continuation-token"])
def test_a_paging_token_is_part_of_the_request(tmp_path, name):
    assert f"{name}=2" in stored_and_replayed(tmp_path, b"", f"http://127.0.0.1/?{name}=2")[0]
