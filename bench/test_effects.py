"""Replay beside vcrpy, and how its time grows with the number of records."""

import pytest

from pyobserver.effects import Dispatcher, Effect, Recording, Replayer, http_client
from tests.model_server import ModelServer
from tests.support import require, shared

REPLIES = 40


def fetch(client, url, numbers):
    """Read each reply as an SDK does, and return the bytes."""
    bodies = []
    for number in numbers:
        question = {"model": "m", "messages": [{"role": "user", "content": f"question {number}"}]}
        with client.stream("POST", url, json=question) as response:
            bodies.append(b"".join(response.iter_bytes()))
    return bodies


def event_by_event(httpx):
    """A provider sends each event as it has it. Loopback would join them, and flatter us."""

    class Events(httpx.SyncByteStream):
        def __init__(self, body):
            self.body = body

        def __iter__(self):
            *events, rest = self.body.split(b"\n\n")
            return iter([*(event + b"\n\n" for event in events), rest])

    class Transport(httpx.HTTPTransport):
        def handle_request(self, request):
            response = super().handle_request(request)
            return httpx.Response(200, headers=response.headers, stream=Events(response.read()))

    return Transport()


@pytest.mark.parametrize("per_file", [1, REPLIES])
def test_replay_of_streamed_replies(race, tmp_path, per_file):
    vcr, httpx = require("vcr"), require("httpx")
    paths = sorted(shared("streams").glob("*/*.sse"))
    bodies = [path.read_bytes() for path in paths[:: len(paths) // REPLIES][:REPLIES]]
    files = [range(first, first + per_file) for first in range(0, REPLIES, per_file)]
    # vcrpy gets a client that is made once, since making one loads the TLS certificates.
    peer_client = httpx.Client(trust_env=False)

    def with_vcr(serializer, mode="none"):
        recorder = vcr.VCR(serializer=serializer, match_on=["method", "uri", "raw_body"])
        for numbers in files:
            path = str(tmp_path / f"{numbers.start}.{serializer}")
            with recorder.use_cassette(path, record_mode=mode):
                assert fetch(peer_client, url, numbers) == bodies[numbers.start : numbers.stop]

    def ours():
        for numbers in files:
            replayer = Replayer(Recording.load(tmp_path / f"{numbers.start}.jsonl"))
            with http_client(replayer, library="httpx") as client:
                assert fetch(client, url, numbers) == bodies[numbers.start : numbers.stop]

    with peer_client:
        with ModelServer() as server:
            url = f"{server.url}/v1/chat"
            for body in bodies * 3:
                server.queue(body)
            with_vcr("yaml", "once")
            with_vcr("json", "once")
            transport = event_by_event(httpx)
            for numbers in files:
                recording = Recording()
                fetch(http_client(recording, library="httpx", transport=transport), url, numbers)
                recording.save(tmp_path / f"{numbers.start}.jsonl")
            transport.close()
        peers = {"vcrpy (YAML)": lambda: with_vcr("yaml"), "vcrpy (JSON)": lambda: with_vcr("json")}
        work = f"load and replay a streamed reply, {per_file} to a file"
        race(work, ours, peers, per=REPLIES, targets=dict.fromkeys(peers, 1.0), rounds=7)


def test_replay_time_grows_with_the_records(race, tmp_path):
    def replay_of(count):
        effects = [Effect("tool", {"name": "search", "input": {"n": n}}) for n in range(count)]
        recording, path = Recording(), tmp_path / f"{count}.jsonl"
        for effect in effects:
            Dispatcher(lambda effect, _: effect.request, recording=recording).call(effect)
        recording.save(path)

        def replay():
            dispatcher = Dispatcher(Replayer(Recording.load(path)))
            for effect in reversed(effects):  # the worst order for a search from the front
                assert dispatcher.call(effect) == effect.request

        return replay

    peers = {"1,000 records": replay_of(1_000)}
    work = "load and replay 10,000 records"
    race(work, replay_of(10_000), peers, targets={"1,000 records": 12.0}, rounds=7)
