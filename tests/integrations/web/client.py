"""A plain HTTP client for servers on loopback, which reads server-sent events one at a time."""

import http.client
import itertools
import json
from typing import NamedTuple


class Message(NamedTuple):
    id: str
    event: str
    data: dict


class Reply:
    def __init__(self, port, path, headers=None, method="GET", body=None):
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        if body is not None:
            body = json.dumps(body)
            headers = {"content-type": "application/json", **(headers or {})}
        self._connection.request(method, path, body, headers or {})
        self._response = self._connection.getresponse()
        self.status, self.headers = self._response.status, self._response.headers
        self.last_id = None

    def text(self):
        with self:
            return self._response.read().decode()

    def __iter__(self):
        fields = {}
        for line in self._response:
            if line != b"\n":
                name, _, value = line.decode().removesuffix("\n").partition(": ")
                assert name not in fields, "a field came twice in one message"
                fields[name] = value
                continue
            self.last_id = fields.get("id", self.last_id)
            if "data" in fields:
                yield Message(self.last_id, fields.get("event", ""), json.loads(fields["data"]))
            fields = {}

    def rows(self, count=None):
        """The next `count` rows, or all up to the end of the response."""
        return [message.data for message in itertools.islice(self, count)]

    def rows_until(self, kind):
        rows = []
        for message in self:
            rows.append(message.data)
            if message.data.get("kind") == kind:
                return rows
        raise AssertionError(f"the stream ended without a {kind}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._response.close()
        self._connection.close()


def text_of(rows):
    return "".join(row["data"]["delta"] for row in rows if row["kind"] == "text.delta")


def counted(rows):
    """Received + missed."""
    return sum(1 + row.get("missed", 0) for row in rows)
