"""Token ids and log probabilities, in the fields where each provider puts them."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyobserver import ObserverHost, TextDeltaContext, ThinkingDeltaContext
from pyobserver.integrations import observe_client
from pyobserver.streams import read_reply, read_sse, tap, tokens
from pyobserver.testing import EventLog
from tests.model_server import sse
from tests.streams.sdks import SDKS, Chat
from tests.support import require

HEAD = {"id": "c", "created": 1, "model": "m", "object": "chat.completion.chunk"}


def chunk(delta=None, **more):
    return {**HEAD, "choices": [{"index": 0, "delta": delta or {}, **more}]}


def scored(*logprobs, **more):
    entries = [{"token": "t", "logprob": one, "top_logprobs": [], **more} for one in logprobs]
    return {"content": entries}


STOP = chunk(finish_reason="stop")
VLLM = [
    {**chunk({"role": "assistant", "content": ""}, token_ids=None), "prompt_token_ids": [1, 2]},
    chunk({"reasoning": "Hm"}, token_ids=[3], logprobs=scored(-1.0)),
    chunk({"content": "A"}, token_ids=[0], logprobs=scored(-0.5)),
    chunk({"content": ""}, token_ids=[5], logprobs=None),
    chunk({"content": "日本"}, token_ids=[6, 7], logprobs=scored(-2.0, 0)),
    chunk({"content": "!"}, token_ids=[8]),
    chunk({"tool_calls": [{"index": 0, "id": "c", "function": {"name": "f"}}]}, token_ids=[9]),
    chunk({"content": ""}, token_ids=[10], finish_reason="stop"),
]
OF_VLLM = [
    ("", (3,), (-1.0,)),
    ("A", (0,), (-0.5,)),
    ("", (5,), ()),
    ("日本", (6, 7), (-2.0, 0.0)),
    ("!", (8,), ()),
    ("", (9,), ()),
    ("", (10,), ()),
]
SGLANG_END = {**HEAD, "choices": [], "sglext": {"input_ids": [1], "output_ids": [[4, 5], [6]]}}
TEXT = {"type": "response.output_text.delta", "output_index": 0, "content_index": 0}
CHOSEN = [{"token": "A", "tokenId": 4, "logProbability": -0.5}]
CASES = {
    "vllm": ("openai-chat", VLLM, OF_VLLM),
    "vllm, ids in place of tokens": (
        "openai-chat",
        [chunk({"content": "A"}, logprobs=scored(-0.5, token="token_id:4")), STOP],
        [("A", (4,), (-0.5,))],
    ),
    "completions of vllm and sglang": (
        "openai-chat",
        [
            {
                **HEAD,
                "choices": [
                    {
                        "index": 0,
                        "text": "AB",
                        "token_ids": [4, 5],
                        "logprobs": {"tokens": ["A", "B"], "token_logprobs": [-0.5, -1.0]},
                        "finish_reason": "length",
                    }
                ],
            }
        ],
        [("AB", (4, 5), (-0.5, -1.0))],
    ),
    "sglang": (
        "openai-chat",
        [chunk({"content": "A"}), STOP, SGLANG_END],
        [("A", (), ()), ("", (4, 5), ())],
    ),
    "sglang, with ids in both places": (
        "openai-chat",
        [chunk({"content": "A"}, token_ids=[4, 5]), STOP, SGLANG_END],
        [("A", (4, 5), ())],
    ),
    "llama.cpp": (
        "openai-chat",
        [
            chunk({"content": "A"}, logprobs=scored(-0.5, id=4)),
            chunk({"content": "B"}, logprobs={"content": [{"id": 5, "token": "B", "prob": 1.0}]}),
            STOP,
        ],
        [("A", (4,), (-0.5,)), ("B", (5,), (0.0,))],
    ),
    "openai chat": (
        "openai-chat",
        [*(chunk({"content": text}, logprobs=scored(-0.5)) for text in "AB"), STOP],
        [("A", (), (-0.5,)), ("B", (), (-0.5,))],
    ),
    "openai responses": (
        "openai-responses",
        [
            *({**TEXT, "delta": text, "logprobs": scored(-0.5)["content"]} for text in "AB"),
            {**TEXT, "delta": "C", "logprobs": []},
            {"type": "response.completed", "response": {"status": "completed"}},
        ],
        [("A", (), (-0.5,)), ("B", (), (-0.5,)), ("C", (), ())],
    ),
    "gemini": (
        "gemini",
        [
            {
                "candidates": [
                    {
                        "content": {"parts": [{"text": "A"}]},
                        "logprobsResult": {"chosenCandidates": CHOSEN},
                        "finishReason": "STOP",
                    }
                ]
            }
        ],
        [("A", (4,), (-0.5,))],
    ),
}


@pytest.fixture(autouse=True)
def fresh_throttle(monkeypatch):
    monkeypatch.setattr(tokens, "_throttle", type(tokens._throttle)())


def deltas(log):
    return [(one.delta, one.token_ids, one.logprobs) for one in log.of(TextDeltaContext)]


@pytest.mark.parametrize("case", CASES)
def test_read_sse_fills_them(case, turn, log, caplog):
    _, events, expected = CASES[case]
    response = read_sse(sse(*events), turn)
    assert deltas(log) == expected
    assert response.text == "".join(delta for delta, _, _ in expected)
    assert not caplog.records


@pytest.mark.parametrize("case", CASES)
def test_a_tap_of_the_sdk_fills_them(case, server, turn, log):
    name, events, expected = CASES[case]
    server.queue(sse(*events))
    sdk = SDKS[name](server.url)
    list(tap(sdk.stream(), turn))
    assert deltas(log) == expected


def test_an_observed_client_fills_them(server, host, log):
    server.queue(sse(*VLLM, done=True))
    with observe_client(require("openai").OpenAI(base_url=server.url, api_key="k"), host) as client:
        list(client.chat.completions.create(model="m", messages=[], stream=True))
    assert deltas(log) == OF_VLLM
    assert [one.delta for one in log.of(ThinkingDeltaContext)] == ["Hm"]


def test_the_sdks_helper_gives_each_once(server, turn, log):
    server.queue(sse(*VLLM[:6], STOP, done=True))
    with tap(Chat(server.url).helper(), turn) as stream:
        stream.until_done()
    assert deltas(log) == OF_VLLM[:5]


@pytest.mark.parametrize(
    ("sent", "kept", "warning"),
    [
        ({"token_ids": [4, 5], "logprobs": scored(-1.0)}, ((4, 5), ()), "1 for 2 token ids"),
        ({"token_ids": [-1, 5], "logprobs": scored(-1.0, -2.0)}, ((5,), (-2.0,)), "whole numbers"),
        ({"token_ids": [2**31, True, "4"]}, ((), ()), "whole numbers"),
        ({"token_ids": "45"}, ((), ()), "whole numbers"),
    ],
)
def test_what_cannot_be_kept_is_logged_and_the_text_stays(sent, kept, warning, turn, log, caplog):
    read_sse(sse(chunk({"content": "A"}, **sent), STOP), turn)
    assert deltas(log) == [("A", *kept)]
    assert warning in caplog.text


def test_a_token_without_a_log_probability_has_nan(turn, log):
    read_sse(sse(chunk({"content": "A"}, token_ids=[4, 5], logprobs=scored(None, -1)), STOP), turn)
    ((_, ids, (first, second)),) = deltas(log)
    assert (ids, math.isnan(first), second) == ((4, 5), True, -1.0)


def test_the_ids_of_a_whole_reply_are_not_lost_in_silence(turn, log, caplog):
    choice = {"message": {"content": "A"}, "token_ids": [4], "finish_reason": "stop"}
    assert read_reply({"choices": [choice]}, turn).text == "A"
    assert not deltas(log)
    assert "it was not streamed" in caplog.text


KEYS = st.sampled_from(["content", "token", "id", "logprob", "prob", "tokens", "token_logprobs"])
GARBAGE = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "token_id:9"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@settings(deadline=None)
@given(GARBAGE, GARBAGE)
def test_garbage_costs_neither_the_text_nor_the_run(ids, logprobs):
    host, log = ObserverHost(raise_errors=True), EventLog()
    host.register(log)
    odd = chunk({"content": "A"}, token_ids=ids, logprobs=logprobs)
    with host.run() as run, run.turn() as turn:
        list(tap([odd, odd, {**HEAD, "choices": [], "sglext": {"output_ids": ids}}, STOP], turn))
    assert (log.text, "stream.success" in log.kinds) == ("AA", True)
