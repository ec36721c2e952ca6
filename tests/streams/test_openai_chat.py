"""Chat Completions as its many servers speak it."""

import json

import pytest

from tests.streams.wire import calls, chat, counts, read


def piece(index, call_id, name, arguments):
    fields = {"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}
    return chat(tool_calls=[{key: value for key, value in fields.items() if value is not None}])


N1, N2 = '{"n":1}', '{"n":2}'
A1, B2 = ("a", "f", {"n": 1}), ("b", "f", {"n": 2})
_ = None
CALLS = {
    "a new id starts a new call": ([(0, "a", "f", N1), (0, "b", "f", N2)], [A1, B2]),
    "a new id without a name": ([(0, "a", "f", N1), (0, "b", _, N2)], [A1, ("b", "", {"n": 2})]),
    "a stray index joins the open call": ([(0, "a", "f", '{"n":'), (1, _, _, "1}")], [A1]),
    "a stray index passes a whole call": (
        [(0, "a", "f", '{"n":'), (1, "b", "f", N2), (7, _, _, "1}")],
        [A1, B2],
    ),
    "a piece with no open call is kept": (
        [(0, "a", "f", N1), (1, _, _, "3}")],
        [A1, (_, "", "3}")],
    ),
    "no index": (
        [(_, "a", "f", '{"n"'), (_, _, _, ":1}"), (_, "b", "f", ""), (_, _, _, N2)],
        [A1, B2],
    ),
    "interleaved": (
        [(1, "b", "f", '{"n"'), (0, "a", "f", '{"n"'), (1, _, _, ":2}"), (0, "", "", ":1}")],
        [A1, B2],
    ),
    "interleaved under one index": (
        [(0, "a", "f", '{"n"'), (0, "b", "f", N2), (0, "a", "f", ":1}")],
        [A1, B2],
    ),
    "id and name on every piece": ([(0, "a", "f", '{"n"'), (0, "a", "f", ":1}")], [A1]),
    "a fresh id on every piece": ([(0, "a", "f", '{"n"'), (0, "x", _, ":1}")], [A1]),
    "the name comes late": ([(0, "a", _, '{"n"'), (0, _, "f", ":1}")], [A1]),
    "the id comes late": ([(0, _, "f", '{"n"'), (0, "a", "f", ":1}")], [A1]),
    "the name in pieces": ([(0, "a", "ge", ""), (0, _, "t", N1)], [("a", "get", {"n": 1})]),
    "a placeholder first": ([(0, "a", "f", "{}"), (0, _, _, N1)], [A1]),
    "a placeholder last": ([(0, "a", "f", N1), (0, _, _, "{}")], [A1]),
    "sent again whole": ([(0, "a", "f", '{"n"'), (0, _, _, ":1}"), (0, "a", "f", N1)], [A1]),
    "sent again under another index": ([(0, "a", "f", N1), (1, "a", "f", N1)], [A1]),
    "one id for all": ([(0, "a", "f", N1), (1, "a", "f", N2)], [A1, ("a", "f", {"n": 2})]),
    "one id and index for all": (
        [(0, "a", "f", N1), (0, "a", "f", N2)],
        [A1, ("a", "f", {"n": 2})],
    ),
    "no ids, one index": ([(0, "", "f", N1), (0, "", "f", N1)], [(_, "f", {"n": 1})] * 2),
    "an object for arguments": ([(0, "a", "f", {"n": 1})], [A1]),
    "no arguments": ([(0, "a", "f", _), (1, "b", "g", "null")], [("a", "f", {}), ("b", "g", {})]),
    "cut short": ([(0, "a", "f", '{"n":')], [("a", "f", '{"n":')]),
    "a huge integer": ([(0, "a", "f", f'{{"n":{2**70 + 1}}}')], [("a", "f", {"n": 2**70 + 1})]),
}


@pytest.mark.parametrize("case", CALLS)
def test_pieces_of_tool_calls_find_their_call(case, turn):
    pieces, expected = CALLS[case]
    found = calls(read(turn, *(piece(*fields) for fields in pieces), chat("tool_calls")))
    assert [(_ if id.startswith("call_") else id, *rest) for id, *rest in found] == expected
    assert len({call[0] for call in found if call[0] not in "ab"}) == [
        c[0] for c in expected
    ].count(_)


def test_brackets_and_escapes_in_strings_do_not_close_a_call(turn):
    value = {"code": '}{ "}{ \\', "more": [{"a": "\\\\}{"}, {}]}
    pieces = [piece(0, "a", "f", char) for char in json.dumps(value)]
    assert calls(read(turn, *pieces, done=True)) == [("a", "f", value)]


def test_older_and_free_text_calls_are_read(turn):
    first, second = {"name": "f", "arguments": '{"n"'}, {"arguments": ":1}"}
    response = read(turn, chat(function_call=first), chat("function_call", function_call=second))
    assert calls(response)[0][1:] == ("f", {"n": 1})
    custom = {"index": 0, "id": "a", "custom": {"name": "sql", "input": "12"}}
    assert calls(read(turn, chat("tool_calls", tool_calls=[custom]))) == [("a", "sql", "12")]


@pytest.mark.parametrize(
    "delta",
    [
        {"reasoning_content": "hm"},
        {"reasoning": "hm", "reasoning_content": "hm"},
        {"reasoning": "hm", "reasoning_details": [{"text": "hm"}]},
        {"reasoning_details": [{"summary": "hm"}, {"data": "secret"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}]},
    ],
)
def test_reasoning_comes_once_under_any_name(delta, turn):
    response = read(turn, chat(**delta), chat("stop", content=[{"type": "text", "text": "a"}]))
    assert (response.thinking, response.text) == ("hm", "a")


def test_only_the_first_choice_counts(turn):
    other = {"choices": [{"index": 1, "delta": {"content": "x"}, "finish_reason": "length"}]}
    filter_results = {"choices": [], "model": "", "prompt_filter_results": []}
    response = read(turn, filter_results, other, chat("", content="a"), chat("stop"), other)
    assert (response.text, response.stop_reason, response.model) == ("a", "stop", "m")


def test_usage_after_the_finish_reason_gives_one_response_and_one_usage(turn, log):
    usage = {"prompt_tokens": 5, "completion_tokens": 7}
    read(turn, chat("stop", content="a"), {"choices": [], "usage": usage}, done=True)
    assert log.kinds == ["text.delta", "stream.success", "response", "usage"]
    assert counts(log) == (5, 7, None, None, None)


BASE = {"prompt_tokens": 5, "completion_tokens": 7}
REASONED = {**BASE, "completion_tokens_details": {"reasoning_tokens": 3}}


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        ({"usage": {**REASONED, "total_tokens": 12}}, (5, 7, _, _, 3)),
        ({"usage": {**REASONED, "total_tokens": 15}}, (5, 10, _, _, 3)),
        ({"usage": {**REASONED, "total_tokens": 99}}, (5, 7, _, _, 3)),
        ({"usage": {**BASE, "prompt_cache_hit_tokens": 2}}, (5, 7, 2, _, _)),
        ({"usage": {**BASE, "prompt_tokens_details": {"cache_write_tokens": 4}}}, (5, 7, _, 4, _)),
        ({"usage": {"input_tokens": 5, "output_tokens": 7}}, (5, 7, _, _, _)),
        ({"x_groq": {"usage": BASE}}, (5, 7, _, _, _)),
        ({"choices": [{"index": 0, "delta": {}, "usage": BASE}]}, (5, 7, _, _, _)),
    ],
)
def test_usage_is_found_where_providers_put_it(event, expected, turn, log):
    zeros = {"prompt_tokens": 0, "completion_tokens": 0}
    read(turn, chat(content="a", usage=zeros), chat(content="b") | event, chat("stop", zeros))
    assert counts(log) == expected
