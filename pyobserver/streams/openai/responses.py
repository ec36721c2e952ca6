"""OpenAI's Responses. It says everything up to four times, and some servers only once."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from pyobserver.events.skim import Skim
from pyobserver.streams import tokens
from pyobserver.streams.calls import PendingCall, qualified
from pyobserver.streams.failures import PENDING, WITHOUT_ERROR
from pyobserver.streams.fold import Emit, Fold, Shape, Usage, openai_usage
from pyobserver.streams.shapes import Fields, count, error_message, fields, items, string

_TEXT, _REASONING, _SUMMARY = "text", "reasoning", "summary"
_STRANDS = {
    "response.output_text": _TEXT,
    "response.refusal": _TEXT,
    "response.audio.transcript": _TEXT,
    "response.reasoning_text": _REASONING,
    "response.reasoning": _REASONING,
    "response.reasoning_summary_text": _SUMMARY,
}
_DELTAS = {f"{prefix}.delta": strand for prefix, strand in _STRANDS.items()}
_WHOLE_PARTS = {f"{prefix}.done": strand for prefix, strand in _STRANDS.items()}
_CALL_EVENTS = ("response.function_call_arguments.", "response.custom_tool_call_input.")
_LAST_EVENTS = ("completed", "incomplete", "failed", "cancelled", "done")
# The items that the client must run, and where each keeps its input.
_INPUT_FIELDS = {
    "function_call": "arguments",
    "custom_tool_call": "input",
    "computer_call": "action",
    "local_shell_call": "action",
    "shell_call": "action",
    "apply_patch_call": "operation",
    "tool_search_call": "arguments",
}
# The client runs these only if they say so. Their input is all their fields but the labels.
_VIDEO_CALLS = ("video_metadata_call", "video_read_call")
_LABELS = ("id", "call_id", "type", "status", "execution")
_COMPACTION = "response.compaction"
_CONTAINERS = ("container_reference", "container_auto")  # A shell in one runs on the server.

_Part = tuple[str, int, int]  # strand, index of the item, index in the item


class ResponsesFold(Fold):
    format = "openai-responses"
    goes_on_after_error = True

    def __init__(self, emit_text: Emit, emit_thinking: Emit, emit_tokens: Emit) -> None:
        super().__init__(emit_text, emit_thinking, emit_tokens)
        self._parts: dict[_Part, list[str]] = {}
        self._last_streamed: dict[bool, list[str]] = {}
        self._calls: dict[Hashable, PendingCall] = {}
        self._done: set[PendingCall] = set()
        self._tools: object = None  # The reply repeats the tools of its request.

    @staticmethod
    def recognizes(event: Fields) -> bool:
        return string(event.get("type")).startswith("response.") or (
            event.get("object") in ("response", _COMPACTION)
        )

    def take(self, event: Fields) -> None:
        kind = string(event.get("type"))
        if strand := _DELTAS.get(kind):
            self._take_delta(event, kind, strand)
        elif strand := _WHOLE_PARTS.get(kind):
            self._settle(_part_of(event, strand), _text_of(event))
        elif kind.startswith(_CALL_EVENTS):
            self._take_arguments(event)
        elif kind in ("response.output_item.added", "response.output_item.done"):
            item, index = fields(event.get("item")), count(event.get("output_index"))
            self._take_call(item, index, is_done=kind.endswith("done"))
            if kind.endswith("done"):
                self._note_result(item)
                for part, text in _parts_of(item, index or 0):
                    self._settle(part, text)
        elif (status := kind.removeprefix("response.")) in _LAST_EVENTS:
            self._take_last(fields(event.get("response")), status)
            self.saw_last_event = True
        elif "response" in event:
            self._take_head(fields(event["response"]))

    def _take_delta(self, event: Fields, kind: str, strand: str) -> None:
        _, item, place = part = _part_of(event, strand)
        pieces = self._last_streamed[strand is _TEXT] = self._parts.setdefault(part, [])
        if logprobs := event.get("logprobs"):
            self._tokens = tokens.of_entries(logprobs)
        self._add(strand, pieces, string(event.get("delta")))
        if logprobs:
            self.pass_tokens()
            return
        shape: Shape = {"type": kind, "delta": str, "logprobs": None, **WITHOUT_ERROR}
        shape |= {"output_index": item or None, _index_in_item(strand): place or None}
        (self.skim_text if strand is _TEXT else self.skim_thinking)(shape, pieces)

    def take_whole(self, reply: Fields) -> None:
        if reply.get("object") == _COMPACTION:
            reply = {**reply, "output": ()}  # Its output is the history that it has kept.
        self._take_last(reply, string(reply.get("status")))
        self.is_pending = self.stop_reason in PENDING

    def _take_head(self, reply: Fields) -> None:
        self.model = string(reply.get("model")) or self.model
        self.job_id = string(reply.get("id"))
        self._tools = reply.get("tools") or self._tools

    def _take_last(self, reply: Fields, status: str) -> None:
        """`status` is the one that the event's name gives, which may differ from the reply's."""
        self._take_head(reply)
        self.sent_usage = dict(fields(reply.get("usage")))
        if status not in ("failed", "cancelled") and reply.get("status") not in PENDING:
            status = string(reply.get("status")) or status
        self.stop(string(fields(reply.get("incomplete_details")).get("reason")) or status)
        if reply.get("error"):
            self.fail(error_message(reply["error"]))
        elif status in ("failed", "cancelled"):
            self.fail(f"the response has the status {status!r}")
        output = [fields(item) for item in items(reply.get("output"))]
        # The closing list may leave items out, so its positions do not match the stream's.
        parts = [(part[0], text) for item in output for part, text in _parts_of(item, 0)]
        thinking = "".join(dict.fromkeys(text for strand, text in parts if strand is not _TEXT))
        self.add_thinking(_rest(thinking, self.thinking))
        self.add_text(_rest("".join(t for strand, t in parts if strand is _TEXT), self.text))
        for item in output:
            self._note_result(item)
        calls = [(item, self._find(item)) for item in output if _is_for_client(item)]
        found = {call for _, call in calls}
        # Some gateways make up new ids for the closing list.
        renamed = iter([call for call in self.calls if call not in found])
        for item, call in calls:
            self._take_call(item, None, is_done=True, call=call or next(renamed, None))

    def _add(self, strand: str, pieces: list[str], delta: str) -> None:
        pieces.append(delta)
        if strand is _TEXT:
            self.add_text(delta)
        else:
            self.add_thinking(delta)

    def _settle(self, part: _Part, whole: str) -> None:
        """Pass on whatever of a finished part did not come as deltas."""
        strand = part[0]
        if part not in self._parts:
            # Its deltas may have come under another index, or as the other kind of reasoning.
            streamed = self._last_streamed.get(strand is _TEXT, [])
            self._parts[part] = [whole] if whole == "".join(streamed) else []
        pieces = self._parts[part]
        self._add(strand, pieces, _rest(whole, pieces))

    def _note_result(self, item: Fields) -> None:
        if string(item.get("type")).endswith("_output"):
            self.answered.add(string(item.get("call_id")))

    def _find(self, item: Fields) -> PendingCall | None:
        call_id = string(item.get("call_id"))
        call = self._calls.get(call_id) or self._calls.get(string(item.get("id")))
        # Adapters from Chat Completions give every item the same id.
        return None if call and call_id and call.call_id not in ("", call_id) else call

    def _take_call(
        self, item: Fields, index: int | None, *, is_done: bool, call: PendingCall | None = None
    ) -> None:
        if not _is_for_client(item):
            return
        kind, call_id = item["type"], string(item.get("call_id"))
        call = call or self._find(item)
        at_index = self._calls.get(index)
        if call is None and at_index and is_done:
            # An item that is done may have a new id, but it is done only once.
            is_another = call_id and at_index.call_id and at_index in self._done
            call = None if is_another else at_index
        call = call or self.add_call(call_id, "")
        if is_done:
            self._done.add(call)
            call.is_for_client &= item.get("status") != "incomplete"
        # The client answers the id of the finished response, so a later id wins.
        call.call_id = call_id or call.call_id
        name = qualified(item.get("namespace"), item.get("name"))
        if name and not call.name.endswith(f".{name}"):
            call.name = name
        call.name = call.name or kind.removesuffix("_call")
        call.is_free_text = kind == "custom_tool_call"
        arguments = _input_of(item)
        if is_done or arguments != "{}":
            call.replace(arguments)
        item_id = string(item.get("id"))
        for key in (index, call_id, item_id, (item_id, index)):
            if key not in (None, ""):
                self._calls[key] = call

    def _take_arguments(self, event: Fields) -> None:
        item_id, index = string(event.get("item_id")), count(event.get("output_index"))
        call = next(filter(None, map(self._calls.get, [(item_id, index), item_id, index])), None)
        if call is None:
            call = self.add_call("", string(event.get("name")))
            self._calls[item_id or index] = call
            if index is not None:
                self._calls[index] = call
        call.add(event.get("delta"))
        call.replace(event.get("arguments") or event.get("input"))
        if index is not None and (kind := string(event["type"])).endswith(".delta"):
            shape = {"type": kind, "item_id": item_id or None, "output_index": index, "delta": str}
            self.skim = Skim(shape | WITHOUT_ERROR, (call.pieces,))

    def usage(self) -> Usage:
        return openai_usage(self.sent_usage, self.model)

    def tool_calls(self) -> list[PendingCall]:
        """xAI shows the steps of its own search as calls of custom tools that nobody declared."""
        if not any(call.is_free_text for call in self.calls):
            return self.calls
        tools = list(map(fields, items(self._tools)))
        declared = {string(tool.get("name")) for tool in tools}
        has_search = any(tool.get("type") == "x_search" for tool in tools)
        for call in self.calls:
            if call.is_free_text and call.name.partition(".")[0] not in declared:
                call.is_for_client &= not (has_search or call.call_id.startswith("xs_call"))
        return self.calls


def _input_of(item: Fields) -> object:
    if item["type"] in _VIDEO_CALLS:
        return {name: one for name, one in item.items() if name not in _LABELS and one is not None}
    return item.get(_INPUT_FIELDS[item["type"]]) or item.get("actions")


def _is_for_client(item: Fields) -> bool:
    if item.get("type") in _VIDEO_CALLS:
        return item.get("execution") == "client"
    return (
        string(item.get("type")) in _INPUT_FIELDS
        and item.get("execution") != "server"
        and fields(item.get("environment")).get("type") not in _CONTAINERS
    )


def _index_in_item(strand: str) -> str:
    return "summary_index" if strand is _SUMMARY else "content_index"


def _part_of(event: Fields, strand: str) -> _Part:
    item = event.get("output_index")
    part = event.get(_index_in_item(strand))
    return strand, item if type(item) is int else 0, part if type(part) is int else 0


def _text_of(part: Fields) -> str:
    return string(part.get("text") or part.get("refusal"))


def _parts_of(item: Fields, index: int) -> Iterator[tuple[_Part, str]]:
    if item.get("type") == "message":
        lists = {_TEXT: item.get("content")}
    elif item.get("type") == "reasoning":
        lists = {_REASONING: item.get("content"), _SUMMARY: item.get("summary")}
    else:
        return
    for strand, parts in lists.items():
        for position, part in enumerate(items(parts)):
            yield (strand, index, position), _text_of(fields(part))


def _rest(whole: str, pieces: list[str]) -> str:
    so_far = "".join(pieces)
    return whole[len(so_far) :] if whole.startswith(so_far) else ""
