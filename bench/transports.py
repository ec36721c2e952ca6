"""Ways to get a token to another process, each with its best set-up and the same work.

The work: the producer's `text(token)` sends the token with its run, turn and time, and the reader
gets those fields back as Python values.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import multiprocessing
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from time import time_ns

import msgspec
import orjson
import zmq

from pyobserver import EventHub, ObserverHost, attach
from tests.support import unavailable, wait_until

RUN_ID = "0123456789abcdef01234567"
BATCH = 256
FORK = multiprocessing.get_context("fork")


class Transport:
    """`reading` runs in each child, and yields an iterable that ends when `sending` is left."""

    def __init__(self) -> None:
        self.name = f"bench-{os.urandom(4).hex()}"

    def time_ns_of(self, event) -> int:
        return event[3]

    def count(self, events) -> tuple[int, int]:
        """Received and missed."""
        received = 0
        for _ in events:
            received += 1
        return received, 0


class Hub(Transport):
    def __init__(self, poll_interval: float | None = None, journal=None) -> None:
        super().__init__()
        self.poll_interval, self.journal = poll_interval, journal

    @contextlib.contextmanager
    def reading(self):
        with attach(self.name, start="oldest", timeout=60, poll_interval=self.poll_interval) as sub:
            yield sub

    @contextlib.contextmanager
    def sending(self, readers: int):
        host = ObserverHost()
        turn = host.run(run_id=RUN_ID).turn()
        with EventHub(name=self.name, journal=self.journal) as hub:
            host.register(hub)
            hub.wait_for_subscribers(readers)
            yield turn

    def time_ns_of(self, event) -> int:
        return event.time_ns

    def count(self, events) -> tuple[int, int]:
        return super().count(events)[0], events.missed


class JsonSender:
    def __init__(self, send: Callable[[bytes], object]) -> None:
        self.send = send

    def text(self, token: str) -> None:
        self.send(orjson.dumps((RUN_ID, 0, token, time_ns())))


def decoded(receive: Callable[[], bytes]) -> Iterator:
    """An empty message is the end."""
    return map(orjson.loads, iter(receive, b""))


class Zmq(Transport):
    """PUB over ipc with no high-water mark, so that it loses nothing. XPUB tells of readers."""

    @contextlib.contextmanager
    def reading(self):
        with zmq.Context() as context, context.socket(zmq.SUB) as socket:
            socket.rcvhwm, socket.reconnect_ivl = 0, 5
            socket.connect(f"ipc://{os.environ['PYOBSERVER_DIR']}/{self.name}")
            socket.subscribe(b"")
            yield self.received(socket)

    def received(self, socket) -> Iterator:
        return decoded(socket.recv)

    @contextlib.contextmanager
    def sending(self, readers: int):
        with zmq.Context() as context, context.socket(zmq.XPUB) as socket:
            socket.sndhwm, socket.xpub_verbose = 0, 1
            socket.bind(f"ipc://{os.environ['PYOBSERVER_DIR']}/{self.name}")
            for _ in range(readers):
                socket.recv()
            # The backend's own method, which skips a wrapper written in Python.
            yield JsonSender(zmq.backend.Socket.send.__get__(socket))
            socket.send(b"")


class Batched:
    """Gathers tokens, each with its run, turn and time, and hands on `BATCH` of them at once."""

    def __init__(self, row, store):
        self.row, self.store, self.rows = row, store, []

    def text(self, token):
        self.rows.append((*self.row, token, time_ns()))
        if len(self.rows) == BATCH:
            self.store(self.rows)
            self.rows = []


class BatchedColumns:
    """The same as one list for each field, with the run and the turn named once."""

    def __init__(self, row, store):
        self.row, self.store, self.deltas, self.times = row, store, [], []

    def text(self, token):
        self.deltas.append(token)
        self.times.append(time_ns())
        if len(self.deltas) == BATCH:
            self.store((*self.row, self.deltas, self.times))
            self.deltas, self.times = [], []


class ZmqBatches(Zmq):
    """One msgspec message for each batch. The last, incomplete batch is not sent or counted."""

    def __init__(self, as_columns: bool) -> None:
        super().__init__()
        self.as_columns = as_columns

    def received(self, socket) -> Iterator:
        row = tuple[str, int, str, int]
        decode = msgspec.msgpack.Decoder(tuple if self.as_columns else list[row]).decode
        batches = map(decode, iter(socket.recv, b""))
        return batches if self.as_columns else itertools.chain.from_iterable(batches)

    def count(self, events) -> tuple[int, int]:
        if self.as_columns:
            return sum(len(deltas) for _, _, deltas, _ in events), 0
        return super().count(events)

    @contextlib.contextmanager
    def sending(self, readers: int):
        encode = msgspec.msgpack.Encoder().encode
        with super().sending(readers) as unbatched:
            gather = BatchedColumns if self.as_columns else Batched
            yield gather((RUN_ID, 0), lambda batch: unbatched.send(encode(batch)))


class Pipe(Transport):
    def __init__(self) -> None:
        self.receiver, self.sender = FORK.Pipe(duplex=False)

    def reading(self):
        return contextlib.nullcontext(decoded(self.receiver.recv_bytes))

    @contextlib.contextmanager
    def sending(self, readers: int):
        yield JsonSender(self.sender.send_bytes)
        self.sender.send_bytes(b"")


class Queue(Transport):
    def __init__(self) -> None:
        self.queue = FORK.Queue(maxsize=30_000)

    def reading(self):
        return contextlib.nullcontext(iter(self.queue.get, None))

    def text(self, token: str) -> None:
        self.queue.put((RUN_ID, 0, token, time_ns()))

    @contextlib.contextmanager
    def sending(self, readers: int):
        yield self
        self.queue.put(None)
        self.queue.close()
        self.queue.join_thread()


class Redis(Transport):
    """Over a Unix socket, with hiredis, and with replies off so that a publish never waits."""

    def __init__(self, socket_path: str) -> None:
        import redis

        super().__init__()
        self.connect = lambda: redis.Redis(unix_socket_path=socket_path, protocol=2)

    @contextlib.contextmanager
    def reading(self):
        with self.connect().pubsub() as pubsub:
            pubsub.subscribe(self.name)
            read = pubsub.connection.read_response
            read()
            yield decoded(lambda: read()[2])

    @contextlib.contextmanager
    def sending(self, readers: int):
        with self.connect() as client:
            wait_until(lambda: client.pubsub_numsub(self.name)[0][1] == readers)
            connection = client.connection_pool.get_connection()
            connection.send_command("CLIENT", "REPLY", "OFF")
            sender = JsonSender(lambda data: connection.send_command("PUBLISH", self.name, data))
            yield sender
            sender.send(b"")


@contextlib.contextmanager
def redis_server(*more_options: str) -> Iterator[str]:
    program = shutil.which("redis-server") or unavailable("needs the program redis-server")
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/socket"
        options = [
            "--port",
            "0",
            "--unixsocket",
            path,
            "--save",
            "",
            "--dir",
            folder,
            *more_options,
        ]
        options += ["--client-output-buffer-limit", "pubsub 0 0 0"]
        with subprocess.Popen([program, *options], stdout=subprocess.DEVNULL) as server:
            try:
                wait_until(lambda: os.path.exists(path))
                yield path
            finally:
                server.kill()


class Token(ctypes.Structure):
    _fields_ = (
        ("time_ns", ctypes.c_int64),
        ("turn", ctypes.c_int32),
        ("run_id", ctypes.c_char * 24),
        ("delta", ctypes.c_char * 64),
    )


class Iceoryx(Transport):
    """A fixed struct instead of JSON, a reader that spins, and a publisher that waits for it."""

    def _service(self):
        import iceoryx2 as iox

        iox.set_log_level(iox.LogLevel.Error)
        self.node = iox.NodeBuilder.new().create(iox.ServiceType.Ipc)
        service = self.node.service_builder(iox.ServiceName.new(self.name)).publish_subscribe(Token)
        return (
            service.subscriber_max_buffer_size(65_536).enable_safe_overflow(False).open_or_create()
        )

    @contextlib.contextmanager
    def reading(self):
        receive = self._service().subscriber_builder().create().receive

        def events():
            while True:
                if (sample := receive()) is not None:
                    token = sample.payload().contents
                    if token.turn < 0:
                        return
                    yield token.run_id.decode(), token.turn, token.delta.decode(), token.time_ns

        yield events()

    def text(self, token: str) -> None:
        self.send(Token(time_ns(), 0, self.run_id, token.encode()))

    @contextlib.contextmanager
    def sending(self, readers: int):
        import iceoryx2 as iox

        service = self._service()
        wait_until(lambda: service.dynamic_config.number_of_subscribers == readers)
        waits = iox.BackpressureStrategy.RetryUntilDelivered
        self.send = service.publisher_builder().backpressure_strategy(waits).create().send_copy
        self.run_id = RUN_ID.encode()
        yield self
        self.send(Token(0, -1))


@contextlib.contextmanager
def link(transport, consume=None, readers: int = 1):
    """Yields the sender and a list, which on leaving gets what each reader's `consume` returned."""

    def read(results):
        with transport.reading() as events:
            results.send("ready")
            results.send((consume or transport.count)(events))

    pipes = [FORK.Pipe(duplex=False) for _ in range(readers)]
    children = [FORK.Process(target=read, args=[theirs], daemon=True) for _, theirs in pipes]
    outcomes: list = []
    try:
        for child, (_, theirs) in zip(children, pipes, strict=True):
            child.start()
            theirs.close()
        with transport.sending(readers) as sender:
            for ours, _ in pipes:
                ours.recv()
            time.sleep(0.01)
            yield sender, outcomes
        outcomes += [ours.recv() for ours, _ in pipes]
    finally:
        for child in children:
            child.join(0.5)
            child.kill()
