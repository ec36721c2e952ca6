"""The body that a provider would have sent for a recorded stream, had it not been streamed."""

import json

from tests.support import require


def whole_reply(row):
    if row.format == "bedrock-converse":
        frames = require("botocore.eventstream").EventStreamBuffer()
        frames.add_data(row.body)
        events = [(one.headers[":event-type"], json.loads(one.payload)) for one in frames]
    else:
        lines = row.body.splitlines()
        events = [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")]
    return json.dumps(_ASSEMBLERS[row.format](events)).encode()


def _extend(target, piece, *names):
    for name in names:
        if isinstance(piece.get(name), str):
            target[name] = (target.get(name) or "") + piece[name]


def _chat(chunks):
    reply, choice, message, calls = {}, {}, {}, {}
    for chunk in chunks:
        reply |= {name: value for name, value in chunk.items() if value}
        for sent in (one for one in chunk["choices"] if not one["index"]):
            choice |= {name: value for name, value in sent.items() if value}
            delta = sent.get("delta", {})
            if isinstance(delta.get("content"), list):
                message.setdefault("parts", []).extend(delta["content"])
            elif "parts" in message and delta.get("content"):
                message["parts"].append({"type": "text", "text": delta["content"]})
            _extend(message, delta, "content", "refusal", "reasoning", "reasoning_content")
            for piece in delta.get("tool_calls") or ():
                call = calls.setdefault(piece["index"], piece | {"function": {}})
                _extend(call["function"], piece.get("function", {}), "name", "arguments")
    message["content"] = message.pop("parts", message.get("content"))
    choice |= {"delta": None, "message": message | {"tool_calls": list(calls.values())}}
    return reply | {"object": "chat.completion", "choices": [choice]}


def _responses(events):
    """The closing list may leave items out, so we take those that the stream finished."""
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    reply = events[-1]["response"]
    return reply | {"output": done or reply["output"]}


def _anthropic(events):
    reply, blocks = events[0]["message"], {}
    for event in events:
        if event["type"] == "content_block_start":
            blocks[event["index"]] = event["content_block"]
        elif event["type"] == "content_block_delta":
            _extend(blocks[event["index"]], event["delta"], "text", "thinking", "partial_json")
        elif event["type"] == "message_delta":
            reply |= event["delta"] | {"usage": reply["usage"] | event["usage"]}
    for block in blocks.values():
        if arguments := block.pop("partial_json", ""):
            block["input"] = _parsed(arguments)
    return reply | {"content": [*reply["content"], *blocks.values()]}


def _gemini(chunks):
    candidates = [one for chunk in chunks for one in chunk.get("candidates", ())[:1]]
    parts = [part for one in candidates for part in one.get("content", {}).get("parts", ())]
    return chunks[-1] | {"candidates": [candidates[-1] | {"content": {"parts": parts}}]}


def _interactions(events):
    steps = []
    for event in events:
        delta = event.get("delta", {"type": None})
        if event["event_type"] == "step.start":
            steps.append(event["step"])
        elif delta["type"] == "text":
            steps[-1].setdefault("content", []).append(delta)
        elif delta["type"] == "thought_summary":
            steps[-1].setdefault("summary", []).append(delta["content"])
        elif delta["type"] == "arguments_delta":
            steps[-1]["arguments"] = json.loads(delta["arguments"])
    return events[-1]["interaction"] | {"steps": steps}


def _bedrock(events):
    reply, blocks = {}, {}
    for kind, event in events:
        if kind == "contentBlockStart":
            blocks[event["contentBlockIndex"]] = event["start"]
        elif kind == "contentBlockDelta":
            block, delta = blocks.setdefault(event["contentBlockIndex"], {}), event["delta"]
            _extend(block, delta, "text")
            _extend(block.get("toolUse"), delta.get("toolUse", {}), "input")
            if thought := delta.get("reasoningContent"):
                held = block.setdefault("reasoningContent", {"reasoningText": {}})
                _extend(held["reasoningText"], thought, "text")
        elif kind in ("messageStop", "metadata"):
            reply |= event
    for use in (block["toolUse"] for block in blocks.values() if "toolUse" in block):
        use["input"] = _parsed(use.get("input") or "{}")
    return reply | {"output": {"message": {"content": list(blocks.values())}}}


def _parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


_ASSEMBLERS = {
    "openai-chat": _chat,
    "openai-responses": _responses,
    "anthropic": _anthropic,
    "gemini": _gemini,
    "gemini-interactions": _interactions,
    "bedrock-converse": _bedrock,
}
