"""Small replies in each wire format."""

from pyobserver import ResponseContext, UsageContext
from pyobserver.streams import read_sse
from tests.model_server import sse

FORMATS = ["openai-chat", "openai-responses", "anthropic", "gemini"]


def chat(finish=None, usage=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    head = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    return {**head, "choices": [choice], "usage": usage}


def responses(kind, **fields):
    return {"type": f"response.{kind}", "sequence_number": 0, **fields}


def gemini(*parts, finish=None, **fields):
    candidate = {"content": {"role": "model", "parts": list(parts)}}
    candidate |= {"finishReason": finish} if finish else {}
    return {"candidates": [candidate], "modelVersion": "m", **fields}


def message_start(**fields):
    message = {"id": "a", "type": "message", "role": "assistant", "model": "m", "content": []}
    usage = {"input_tokens": 5, "output_tokens": 1}
    return {"type": "message_start", "message": {**message, "usage": usage, **fields}}


def block(index, kind, **fields):
    start = {"type": kind, **fields}
    return {"type": "content_block_start", "index": index, "content_block": start}


def block_delta(index, kind, **fields):
    return {"type": "content_block_delta", "index": index, "delta": {"type": kind, **fields}}


def message_end(reason="end_turn", **usage):
    delta = {"type": "message_delta", "delta": {"stop_reason": reason}}
    return [{**delta, "usage": {"output_tokens": 7, **usage}}, {"type": "message_stop"}]


def output_message(text):
    content = [{"type": "output_text", "text": text, "annotations": []}] if text else []
    return {"type": "message", "id": "i", "role": "assistant", "content": content}


def text_reply(format, pieces):
    """(the events up to the last piece of text, those after). Usage is 5 in and 7 out."""
    if format == "anthropic":
        deltas = [block_delta(0, "text_delta", text=piece) for piece in pieces]
        stop = {"type": "content_block_stop", "index": 0}
        return [message_start(), block(0, "text", text=""), *deltas], [stop, *message_end()]
    if format == "gemini":
        usage = {"promptTokenCount": 5, "candidatesTokenCount": 7, "totalTokenCount": 12}
        end = gemini({"text": ""}, finish="STOP", usageMetadata=usage)
        return [gemini({"text": piece}) for piece in pieces], [end]
    if format == "openai-responses":
        place = {"item_id": "i", "output_index": 0, "content_index": 0}
        response = {"id": "r", "object": "response", "model": "m", "output": []}
        usage = {"input_tokens": 5, "output_tokens": 7, "total_tokens": 12}
        end = {"status": "completed", "output": [output_message("".join(pieces))], "usage": usage}
        return [
            responses("created", response=response),
            responses("output_item.added", output_index=0, item=output_message("")),
            responses("content_part.added", part={"type": "output_text", "text": ""}, **place),
            *(
                responses("output_text.delta", delta=piece, logprobs=[], **place)
                for piece in pieces
            ),
        ], [responses("completed", response=response | end)]
    usage = {"prompt_tokens": 5, "completion_tokens": 7, "total_tokens": 12}
    deltas = [chat(role="assistant", content=""), *(chat(content=piece) for piece in pieces)]
    return deltas, [chat("stop"), {**chat(usage=usage), "choices": []}]


def text_body(format, pieces):
    before, after = text_reply(format, pieces)
    return sse(*before, *after, done=format in ("openai-chat", "litellm"))


def read(turn, *events, done=False):
    return read_sse(sse(*events, done=done), turn)


def calls(response):
    return [(call.call_id, call.name, call.input) for call in response.tool_calls]


def counts(log):
    """(input, output, cached, written, reasoning) of the one usage event."""
    (usage,) = log.of(UsageContext)
    cache = usage.cached_input_tokens, usage.cache_write_tokens
    return usage.input_tokens, usage.output_tokens, *cache, usage.reasoning_tokens


def outcome(log):
    """(text, stop reason) of the one response."""
    (response,) = log.of(ResponseContext)
    return response.text, response.stop_reason
