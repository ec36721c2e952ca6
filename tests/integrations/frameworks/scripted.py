"""A loopback model that says what a test scripts, in the format and manner that it is asked in."""

import json
import re
from dataclasses import dataclass, field

from tests.model_server import ModelServer, Reply, sse

MODEL = "test-model-1"  # as the server names it; requests ask for "test-model"


@dataclass
class Say:
    """One reply. `calls` holds (id, tool, input). It uses 20 + 7 tokens, 4 cached, 3 reasoning."""

    text: tuple = ()
    calls: tuple = ()
    thinking: tuple = ()
    stall: bool = False  # after the text, until the client leaves
    drop: bool = False  # the connection, after the text
    billing: dict = field(default_factory=dict)  # more fields of the usage, in OpenAI's formats
    items: tuple = ()  # more output items, as the Responses format has them


@dataclass
class Refuse:
    status: int


class ScriptedModel(ModelServer):
    def __init__(self):
        super().__init__(self._respond)
        self.scripts = {}

    def script(self, prompt, *replies):
        """Give `replies` in order to the conversation that holds `prompt`, and return that."""
        self.scripts[prompt] = list(replies)
        return prompt

    def reply_to(self, request):
        # The Agents SDK has one HTTP client for the whole process. A connection left in its pool
        # would belong to this test's event loop, and fail the next test that uses the client.
        reply = super().reply_to(request)
        reply.headers["connection"] = "close"
        return reply

    def _respond(self, request):
        body = request.json
        history = json.dumps(body.get("messages") or body["input"])
        prompt = next(word for word in re.findall(r'"([^"\\]+)"', history) if word in self.scripts)
        say = self.scripts[prompt].pop(0)
        if isinstance(say, Refuse):
            error = {"error": {"message": "not now", "type": "api_error"}}
            return Reply(error, status=say.status, headers={"retry-after-ms": "1"})
        path = request.path.partition("?")[0].rpartition("/")[2]
        whole, events = {"completions": chat, "responses": responses, "messages": anthropic}[path](
            say
        )
        if not body.get("stream"):
            return whole
        reply = Reply(sse(*events, done=path == "completions"))
        if say.stall or say.drop:
            last = json.dumps(say.text[-1])
            count = next(n for n, event in enumerate(events, 1) if last in json.dumps(event))
            setattr(reply, "pause_after" if say.stall else "drop_after", count)
        return reply


def chat(say):
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(input)}}
        for id, name, input in say.calls
    ]
    usage = {
        "prompt_tokens": 20,
        "completion_tokens": 7,
        "total_tokens": 27,
        "prompt_tokens_details": {"cached_tokens": 4},
        "completion_tokens_details": {"reasoning_tokens": 3},
        **say.billing,
    }
    head = {"id": "chat_1", "created": 1, "model": MODEL, "object": "chat.completion.chunk"}
    end = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
    deltas = [{"role": "assistant"}, *({"content": piece} for piece in say.text)]
    deltas += [{"tool_calls": [{"index": n, **call}]} for n, call in enumerate(calls)]
    events = [{**head, "choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events += [{**head, "choices": [{**end, "delta": {}}]}, {**head, "choices": [], "usage": usage}]
    message = {"role": "assistant", "content": "".join(say.text), "tool_calls": calls or None}
    choices = [{**end, "message": message}]
    return {**head, "object": "chat.completion", "choices": choices, "usage": usage}, events


def responses(say):
    output, events = [], []

    def add(item, empty, kind, pieces):
        where = {"output_index": len(output), "item_id": item["id"]}
        where |= {"content_index": 0, "summary_index": 0}
        events.append({"type": "response.output_item.added", **where, "item": {**item, **empty}})
        if kind == "output_text":
            part = {"type": kind, "text": "", "annotations": []}
            events.append({"type": "response.content_part.added", **where, "part": part})
        events.extend({"type": f"response.{kind}.delta", **where, "delta": p} for p in pieces)
        events.append({"type": "response.output_item.done", **where, "item": item})
        output.append(item)

    if say.thinking:
        summary = [{"type": "summary_text", "text": "".join(say.thinking)}]
        item = {"type": "reasoning", "id": "rs_1", "summary": summary}
        add(item, {"summary": []}, "reasoning_summary_text", say.thinking)
    if say.text:
        content = [{"type": "output_text", "text": "".join(say.text), "annotations": []}]
        item = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
        add({**item, "content": content}, {"content": []}, "output_text", say.text)
    for id, name, input in say.calls:
        item = {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name}
        text = json.dumps(input)
        add({**item, "arguments": text}, {"arguments": ""}, "function_call_arguments", [text])
    for item in say.items:
        add(item, {}, "", ())
    # LangGraph takes a reply with a known id for a new version of the earlier one.
    head = {
        "id": "_".join(["resp", *(call[0] for call in say.calls)]),
        "object": "response",
        "created_at": 1,
        "model": MODEL,
    }
    head |= {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    usage = {
        "input_tokens": 20,
        "output_tokens": 7,
        "total_tokens": 27,
        "input_tokens_details": {"cached_tokens": 4, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 3},
        **say.billing,
    }
    whole = {**head, "status": "completed", "output": output, "usage": usage}
    created = {**head, "status": "in_progress", "output": []}
    events = [{"type": "response.created", "response": created}, *events]
    events.append({"type": "response.completed", "response": whole})
    return whole, [{**event, "sequence_number": n} for n, event in enumerate(events)]


def anthropic(say):
    content, events = [], []

    def add(block, empty, kind, key, pieces):
        index = {"index": len(content)}
        events.append({"type": "content_block_start", **index, "content_block": {**block, **empty}})
        for piece in pieces:
            delta = {"type": f"{kind}_delta", key: piece}
            events.append({"type": "content_block_delta", **index, "delta": delta})
        events.append({"type": "content_block_stop", **index})
        content.append(block)

    if say.thinking:
        block = {"type": "thinking", "thinking": "".join(say.thinking), "signature": "s"}
        add(block, {"thinking": ""}, "thinking", "thinking", say.thinking)
    if say.text:
        add({"type": "text", "text": "".join(say.text)}, {"text": ""}, "text", "text", say.text)
    for id, name, input in say.calls:
        block = {"type": "tool_use", "id": id, "name": name, "input": input}
        add(block, {"input": {}}, "input_json", "partial_json", [json.dumps(input)])
    usage = {"input_tokens": 14, "cache_read_input_tokens": 4, "cache_creation_input_tokens": 2}
    end = {"stop_reason": "tool_use" if say.calls else "end_turn", "stop_sequence": None}
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": MODEL}
    start = {**head, "content": [], "usage": {**usage, "output_tokens": 1}}
    usage["output_tokens"] = 7
    return {**head, **end, "content": content, "usage": usage}, [
        {"type": "message_start", "message": start},
        *events,
        {"type": "message_delta", "delta": end, "usage": usage},
        {"type": "message_stop"},
    ]
