"""What crosses a control socket: requests and their replies in turn, each one line of JSON."""

from __future__ import annotations

from typing import NamedTuple

from pyobserver.events import jsontext

CANCEL, APPROVE, REJECT, PENDING = VERBS = "cancel", "approve", "reject", "pending"
MAX_REQUEST_BYTES = 65_536
END = b"\n"
YES, NO = b"true" + END, b"false" + END


class Request(NamedTuple):
    """`deadline_s` is by `time.monotonic`, which all processes of a machine share."""

    verb: str
    deadline_s: float
    id: str = ""
    by: str = ""
    reason: str = ""

    def is_for(self, producer: str) -> bool:
        return self.verb in (CANCEL, PENDING) or self.id.startswith(question_prefix(producer))

    def encode(self) -> bytes:
        line = jsontext.dumps(list(self)) + END
        if len(line) > MAX_REQUEST_BYTES:
            raise ValueError(
                f"the id, by and reason make a request of {len(line):,} bytes, "
                f"and the limit is {MAX_REQUEST_BYTES:,}"
            )
        return line

    @staticmethod
    def decode(line: bytes) -> Request:
        """Raises ValueError unless it is a request. Extra fields of a newer client are ignored."""
        match jsontext.loads(line):
            case [str(verb), float(deadline_s), str(id), str(by), str(reason), *_] if verb in VERBS:
                return Request(verb, deadline_s, id, by, reason)
        raise ValueError("it is no request")


def question_prefix(producer: str) -> str:
    """A question's id starts with its producer's random part, so an answer can find its way."""
    return producer.partition("-")[2]
