"""Only the client's own calls are announced, with their full names, and each bill counts once."""

import json

import pytest

from tests.model_server import sse
from tests.streams.paths import Paths, announced, billed
from tests.streams.wire import block, chat, message_end, message_start, responses


def call(kind, call_id, **fields):
    return {"type": kind, "id": f"i{call_id}", "call_id": call_id, **fields}


def test_responses_announces_only_what_the_client_runs(server):
    output = [
        call("function_call", "a", name="f", namespace="crm", arguments="{}"),
        call("function_call", "b", name="g", namespace="g", arguments="{}"),
        call("custom_tool_call", "c", name="sql", namespace="db", input="x"),
        call("video_metadata_call", "d", execution="client", video_id="v"),
        call("video_read_call", "e", execution="server"),
        call("custom_tool_call", "xs_call_1", name="x_user_search", input="{}"),
        call("shell_call", "f", action={"commands": ["ls"]}),
        call("shell_call_output", "f", output=[]),
        call("tool_search_call", "g", execution="server", arguments={}),
        call("clock_call", "h"),
    ]
    tools = [{"type": "x_search"}, {"type": "namespace", "name": "db", "tools": []}]
    reply = {"object": "response", "status": "completed", "output": output, "tools": tools}
    steps = [
        responses(f"output_item.{stage}", output_index=index, item=item)
        for index, item in enumerate(output)
        for stage in ("added", "done")
    ]
    paths = Paths("openai-responses", server)
    for body in (json.dumps(reply).encode(), sse(*steps, responses("completed", response=reply))):
        assert announced(paths.agreed(body)) == [
            ("a", "crm.f", {}),
            ("b", "g", {}),
            ("c", "db.sql", "x"),
            ("d", "video_metadata", {"video_id": "v"}),
        ]


def test_chat_announces_only_what_the_client_runs(server):
    empty = {"name": "", "arguments": ""}
    pieces = [
        {"index": 0, "id": "a", "type": "custom", "custom": {"name": "sql"}, "function": empty},
        {"index": 0, "custom": {"input": "x"}, "function": empty},
        {"index": 1, "id": "b", "type": "mcp", "mcp": {"name": "search"}},
        {"index": 2, "id": "srvtoolu_1", "type": "function", "function": {"name": "web_search"}},
    ]
    body = sse(*(chat(tool_calls=[piece]) for piece in pieces), chat("tool_calls"), done=True)
    assert announced(Paths("openai-chat", server).agreed(body)) == [("a", "sql", "x")]


@pytest.mark.parametrize(("incomplete_content", "ids"), [(None, ["a", "b"]), ([], ["b"])])
def test_anthropic_names_the_toolset_and_a_resumable_fallback_withdraws_calls(
    incomplete_content, ids, server
):
    body = sse(
        message_start(incomplete_content=incomplete_content),
        block(0, "tool_use", id="a", name="zoom", toolset_name="browser", input={}),
        block(1, "fallback", to={"model": "other"}),
        block(2, "mcp_tool_use", id="s", name="search", server_name="docs", input={}),
        block(3, "tool_use", id="b", name="zoom", toolset_name="browser", input={}),
        *message_end("tool_use"),
    )
    expected = [(call_id, "browser.zoom", {}) for call_id in ids]
    assert announced(Paths("anthropic", server).agreed(body)) == expected


def iteration(kind, model, input_tokens, output_tokens):
    counts = {"input_tokens": input_tokens, "output_tokens": output_tokens}
    return {"type": kind, "model": model, "cache_read_input_tokens": 0, **counts}


@pytest.mark.parametrize(
    ("output", "category", "declined"),
    [(3, None, [("m", 40, 3)]), (0, "bio", [("m", 40, 0)]), (0, "cyber", []), (0, None, [])],
)
def test_each_model_that_anthropic_bills_has_a_usage(output, category, declined, server):
    iterations = [
        iteration("message", "m", 40, output),
        iteration("message", "small", 2, 3),
        iteration("advisor_message", "wise", 100, 10),
        iteration("advisor_message", "wise", 200, 20),
        iteration("fallback_message", "small", 3, 4),
    ]
    trigger = {"type": "refusal", "category": category}
    fallback = block(0, "fallback", to={"model": "small"}, trigger=trigger)
    body = sse(message_start(), fallback, *message_end(iterations=iterations))
    events = Paths("anthropic", server).agreed(body)
    assert billed(events) == [("small", 5, 7), *declined, ("wise", 300, 30)]


@pytest.mark.parametrize(("model", "output"), [("models/gemini-3-pro", 97), ("voxtral-small", 7)])
def test_only_gemini_leaves_its_thoughts_to_the_total(model, output, server):
    usage = {"prompt_tokens": 5, "completion_tokens": 7, "total_tokens": 102}
    body = sse(chat("stop", usage=usage) | {"model": model}, done=True)
    assert billed(Paths("openai-chat", server).agreed(body)) == [(model, 5, output)]
