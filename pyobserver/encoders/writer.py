"""What a format is told of a run, and the framing that all formats share."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pyobserver.events import jsontext
from pyobserver.events.contexts import TextDeltaContext
from pyobserver.runs import CallState, RunState

DONE = b"data: [DONE]\n\n"


@dataclass(eq=False, slots=True)
class Part:
    """A stretch of a reply's text or reasoning. `number` counts the parts of the run."""

    number: int
    turn: int
    is_thinking: bool
    pieces: list[str] = field(default_factory=list)
    # The frame's bytes before the JSON of a piece. They are made once, so that a delta builds no
    # dict.
    head: bytes = b""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass(eq=False, slots=True)
class Call:
    """A tool call. `id` is the one that the client knows, and `told` the last outcome it was sent.

    `number` counts the calls of the run. `is_asked` is true while the model waits for the call's
    result. `is_taken_up` is true once the server has handled the call, even though the tracker
    recorded that as a separate call.
    """

    state: CallState
    number: int
    id: str = ""
    told: str = "requested"
    is_asked: bool = False
    is_taken_up: bool = False
    is_truncated: bool = False

    @property
    def input(self) -> Any:
        return {} if self.state.input is None else self.state.input

    @property
    def output_text(self) -> str:
        """Its output, or else how it ended."""
        if self.state.output is None and self.told != "ok":
            return f"The call ended as {self.told}"
        return as_text(self.state.output)

    @property
    def question(self) -> str:
        """The reason for which a gate asks about this call, or "" if no gate has decided on it."""
        return as_text(self.state.decisions[-1].reason) if self.state.decisions else ""


@dataclass(slots=True)
class Finish:
    """How a whole answer ends. `reason` is `stop`, `length`, `content_filter` or `tool_calls`."""

    reason: str
    is_paused: bool
    requested: list[Call]
    waiting: list[Call]


def as_text(value: object) -> str:
    """A string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else jsontext.dumps(value).decode()


def known(**fields: object) -> dict[str, Any]:
    """The fields that are not None, since clients refuse a null in an optional field."""
    return {name: value for name, value in fields.items() if value is not None}


def total_tokens(run: RunState) -> int | None:
    usage = run.usage
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    return usage.input_tokens + usage.output_tokens


def head_of(message: dict[str, Any], name: str) -> bytes:
    """The frame of `message` up to the value of one more field."""
    return b'data: %s,"%s":' % (jsontext.dumps(message)[:-1], name.encode())


class Writer(abc.ABC):
    """Appends frames to `frames`. It gets `start` first, and one of `finish` and `fail` last."""

    headers: ClassVar[Mapping[str, str]] = {}

    def __init__(self, run: RunState, request: Mapping[str, Any]) -> None:
        self.run, self.request = run, request
        self.frames: list[bytes] = []
        self.model = ""
        self.wants_tokens = False
        self.used_call_ids: set[str] = set()

    def send(self, message: dict[str, Any]) -> None:
        self.frames.append(b"data: %s\n\n" % jsontext.dumps(message))

    @abc.abstractmethod
    def start(self) -> None: ...

    @abc.abstractmethod
    def open_part(self, part: Part) -> None: ...

    def write(self, part: Part, piece: str, tokens: TextDeltaContext | None) -> None:
        """`tokens` is the delta itself, for a writer that `wants_tokens`."""
        self.frames.append(b"%s%s}\n\n" % (part.head, jsontext.dumps(piece)))

    @abc.abstractmethod
    def close_part(self, part: Part) -> None: ...

    @abc.abstractmethod
    def take_back(self, parts: list[Part]) -> bool:
        """Void these parts, and close the open ones.

        False if the format cannot take back their text.
        """

    def show_call(self, call: Call, before: str) -> None:  # noqa: B027
        """A call that the server runs has changed from the outcome `before` to `call.told`."""

    def show_data(self, name: str, value: Any, is_passing: bool) -> None:  # noqa: B027
        """A user event. One that `is_passing` is of no interest once the run has ended."""

    def show_sub_agent(self, run: RunState, outcome: str, text: str) -> None:  # noqa: B027
        """A child run is `running`, or is over. `text` is that of its last `response`."""

    @abc.abstractmethod
    def finish(self, finish: Finish) -> None: ...

    @abc.abstractmethod
    def fail(self, code: str, error: str) -> None:
        """End an answer that is not whole. Parts may still be open."""
