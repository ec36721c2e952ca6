"""A loopback HTTP server that stands in for a model provider.

    with ModelServer() as server:
        server.queue(shared("streams", "openai", "some.sse"))
        client = openai.OpenAI(base_url=server.url, api_key="test", max_retries=0)
        ...
        assert server.requests[0].json["stream"]

It answers any path and method with the next queued reply, so one server serves every SDK.
"""

import json
import select
import socket
import struct
import threading
import zlib
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def sse(*events, done=False):
    """The bytes of a stream of JSON events. One with a "type" gets its `event:` line too."""
    blocks = []
    for event in events:
        name = f"event: {event['type']}\n" if "type" in event else ""
        blocks.append(f"{name}data: {json.dumps(event, ensure_ascii=False)}\n\n")
    return "".join(blocks).encode() + (b"data: [DONE]\n\n" if done else b"")


def aws_frames(*events):
    """The bytes of an AWS event stream, from events as boto3 gives them: {type: body}."""
    frames = []
    for ((name, body),) in (event.items() for event in events):
        kind = "exception" if name.endswith("Exception") else "event"
        labels = {f":{kind}-type": name, ":content-type": "application/json", ":message-type": kind}
        headers = b"".join(
            bytes([len(key)]) + key.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
            for key, value in labels.items()
        )
        payload = json.dumps(body).encode()
        frame = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
        frame += struct.pack(">I", zlib.crc32(frame)) + headers + payload
        frames.append(frame + struct.pack(">I", zlib.crc32(frame)))
    return b"".join(frames)


@dataclass
class Request:
    method: str
    path: str
    headers: dict  # with names in lower case
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Reply:
    """One answer.

    `body` is a `Path`, bytes or a string, or a dict or list to send as JSON. The content type is
    JSON if the body starts like it, else SSE; `headers` can set another. `pause_after` and
    `drop_after` count SSE events or AWS frames: after so many the server waits for `resume()`, or
    closes the connection in the middle of the body.
    """

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)
    pause_after: int | None = None
    drop_after: int | None = None

    def __post_init__(self):
        if isinstance(self.body, Path):
            self.body = self.body.read_bytes()
        elif isinstance(self.body, dict | list):
            self.body = json.dumps(self.body).encode()
        elif isinstance(self.body, str):
            self.body = self.body.encode()
        self.paused = threading.Event()
        self.hung_up = threading.Event()  # the client closed the connection during the pause
        self.resumed = threading.Event()

    def resume(self):
        self.resumed.set()

    def offset_after(self, events):
        """Where the first `events` events of the body end."""
        offset = 0
        if self.body.startswith(b"\0"):
            for _ in range(events):
                offset += int.from_bytes(self.body[offset : offset + 4], "big")
            return offset
        for line in self.body.splitlines(keepends=True):
            if not events:
                break
            offset += len(line)
            events -= not line.strip()
        return offset


class ModelServer:
    """Serves queued replies in order, and keeps in `requests` what it was asked.

    With nothing queued it calls `respond(request)`, if given, for a `Reply` or a body: that suits
    clients that run at once. Otherwise it answers 400, which no SDK retries.
    """

    def __init__(self, respond=None):
        self.respond = respond
        self.requests = []
        self.closing = threading.Event()
        self._replies = deque()
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        self._thread = threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True)
        self._thread.start()

    def queue(self, body, **options):
        """Add a `Reply(body, **options)` to the queue, and return it."""
        reply = Reply(body, **options)
        self._replies.append(reply)
        return reply

    def reply_to(self, request):
        self.requests.append(request)
        with suppress(IndexError):
            return self._replies.popleft()
        if self.respond is None:
            return Reply({"error": {"message": "the test queued no reply"}}, status=400)
        answer = self.respond(request)
        return answer if isinstance(answer, Reply) else Reply(answer)

    def close(self):
        """Stop listening and drop every connection. Closing twice is harmless."""
        self.closing.set()
        self._http.shutdown()
        self._http.server_close()
        self._thread.join()
        for connection in list(self._http.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, *args):
        self.connections = set()
        super().__init__(*args)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self.connection)
        with suppress(ConnectionError):  # clients may leave at any time
            super().handle()
        self.server.connections.discard(self.connection)

    def answer(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, self.read_body())
        reply = self.server.owner.reply_to(request)
        is_json = reply.body.lstrip()[:1] in (b"{", b"[")
        sent = {"content-type": "application/json" if is_json else "text/event-stream"}
        sent |= {name.lower(): value for name, value in reply.headers.items()}
        self.send_response(reply.status)
        for name, value in (sent | {"transfer-encoding": "chunked"}).items():
            self.send_header(name, value)
        self.end_headers()
        if not self.send_body(reply):
            self.close_connection = True

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def read_body(self):
        if self.headers.get("transfer-encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        parts = []
        while size := int(self.rfile.readline(), 16):
            parts.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(parts)

    def send_body(self, reply):
        """Return whether the body was sent to its end."""
        body = reply.body
        if reply.drop_after is not None:
            body = body[: reply.offset_after(reply.drop_after)]
        if reply.pause_after is not None:
            offset = reply.offset_after(reply.pause_after)
            self.send_chunk(body[:offset])
            body = body[offset:]
            if not self.pause(reply):
                return False
        self.send_chunk(body)
        if reply.drop_after is not None:
            return False
        self.wfile.write(b"0\r\n\r\n")
        return True

    def send_chunk(self, data):
        if data:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def pause(self, reply):
        """Wait for `resume()`. Return False if the client or the server leaves first."""
        reply.paused.set()
        poller = select.poll()
        poller.register(self.connection, select.POLLIN)
        while not reply.resumed.wait(0.005):
            if self.server.owner.closing.is_set():
                return False
            if poller.poll(0):
                reply.hung_up.set()
                return False
        return True

    def log_message(self, *args):
        pass
