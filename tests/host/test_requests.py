"""`Turn.request`: what it leaves out, and what it masks."""

import json
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyobserver import EventLedgerObserver, ObserverHost, RequestContext, read_ledger
from pyobserver.testing import EventLog

SECRET = "opensesame"  # of no known form, so only its place can give it away


def user(text):
    return {"role": "user", "content": text}


def rebuilt(requests):
    """Each (system, messages, tools) whole again, by the rule in docs/events.md."""
    system, messages, tools = None, [], None
    for request in requests:
        system = system if request.system is None else request.system
        tools = tools if request.tools is None else request.tools
        messages = [*messages[: request.kept], *request.messages]
        yield system, messages, tools


def reported(host, log, *args, **arguments):
    with host.run() as run, run.turn() as turn:
        turn.request(*args, **arguments)
    return log.of(RequestContext)[-1]


def test_a_request_says_only_what_is_new_and_each_run_begins_whole(host, log):
    a, b, c = map(user, "abc")
    same = {"model": "m", "system": "Be brief.", "tools": [{"name": "f"}]}
    with host.run() as run:
        run.turn().request([a], **same, temperature=0)
        run.turn().request([a, b], **same)
        run.turn().request([a, c], model="m")
    reported(host, log, [a, c], **same)
    assert log.of(RequestContext) == [
        RequestContext(0, messages=[a], **same, params={"temperature": 0}),
        RequestContext(1, model="m", messages=[b], kept=1),
        RequestContext(2, model="m", messages=[c], kept=1, system="", tools=[]),
        RequestContext(0, messages=[a, c], **same),
    ]


words = st.lists(st.sampled_from(["a", "b", "\ud800"]).map(user), max_size=4)


@given(st.lists(st.tuples(st.sampled_from(["", "x", "y"]), words, words), max_size=6))
def test_any_requests_can_be_made_whole_again(asked):
    host, log = ObserverHost(raise_errors=True), EventLog()
    host.register(log)
    with host.run() as run:
        for system, messages, tools in asked:
            run.turn().request(messages, system=system, tools=tools)
    assert list(rebuilt(log.of(RequestContext))) == asked


def test_a_message_that_is_changed_in_place_is_said_again(host, log):
    messages = [user("a"), user("a long result")]
    with host.run() as run:
        run.turn().request(messages)
        messages[1]["content"] = "cut"
        run.turn().request(messages)
    first, second = log.of(RequestContext)
    assert first.messages == [user("a"), user("a long result")]
    assert (second.kept, second.messages) == (1, [user("cut")])


def test_threads_that_share_a_run_leave_a_chain_that_can_be_followed(host, log):
    def talk(name):
        for length in range(50):
            run.turn().request([user(name)] * length, system=name, length=length)

    with host.run() as run:
        threads = [threading.Thread(target=talk, args=(name,)) for name in "abc"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    requests = log.of(RequestContext)
    assert len(requests) == 150
    for request, (system, messages, _) in zip(requests, rebuilt(requests), strict=True):
        assert messages == [user(system)] * request.params["length"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"messages": [user("a")], "system": "s"},
        {"input": "a", "instructions": "s"},
        {"prompt": "a", "system": "s", "temperature": None},
        {"contents": "a", "config": {"system_instruction": "s"}},
    ],
)
def test_it_takes_each_sdks_names(host, log, arguments):
    expected = RequestContext(0, system="s", messages=[user("a")], tools=[])
    assert reported(host, log, **arguments) == expected


def test_an_iterator_is_left_for_the_sdk(host, log):
    messages, tools = iter([user("a")]), iter([{"name": "f"}])
    reported(host, log, messages, tools=tools)
    assert (list(messages), list(tools)) == ([user("a")], [{"name": "f"}])


@pytest.mark.parametrize(
    "arguments",
    [
        {"api_key": SECRET},
        {"aws_secret_access_key": SECRET},
        {"vertex_credentials": {"anything": SECRET}},
        {"extra_headers": {"X-Team": SECRET}},
        {"extra_query": {"k": SECRET}},
        {"extra_body": {"nested": [{"accessToken": SECRET}]}},
        {"api_base": f"https://me:{SECRET}@example.com/v1"},
        {"user": f"sk-{SECRET}"},
        {"mcp_servers": [{"url": "https://example.com", "authorization_token": SECRET}]},
        {"tools": [{"type": "mcp", "authorization": SECRET, "headers": {"X-Team": SECRET}}]},
        {"tools": [{"type": "mcp", "server_url": f"https://example.com/s/{SECRET}/mcp"}]},
        {"contents": "a", "config": {"http_options": {"headers": {"X-Team": SECRET}}}},
    ],
    ids=lambda arguments: next(reversed(arguments)),
)
def test_a_credential_is_masked_in_the_event_alone(host, log, arguments):
    before = json.dumps(arguments)
    shown = repr(reported(host, log, **arguments))
    assert SECRET not in shown
    assert "[redacted]" in shown
    assert json.dumps(arguments) == before


def test_what_only_sounds_like_a_credential_stays(host, log):
    schema = {"type": "object", "properties": {"password": {"type": "string"}}}
    tools = [{"name": "log_in", "description": "Takes a token: anything.", "parameters": schema}]
    params = {"max_tokens": 9, "prompt_cache_key": "k", "api_base": "https://example.com/"}
    request = reported(host, log, tools=tools, **params)
    assert (request.tools, request.params) == (tools, params)


def test_a_ledger_grows_with_the_conversation_and_not_with_its_square(tmp_path):
    def stored(turns):
        host, messages, folder = ObserverHost(), [], tmp_path / str(turns)
        with EventLedgerObserver(folder) as ledger:
            host.register(ledger)
            with host.run() as run:
                for index in range(turns):
                    messages.append(user(f"{index} " + "word " * 50))
                    with run.turn() as turn:
                        turn.request(messages, system="s")
        requests = [seen.event for seen in read_ledger(folder, kinds=["request"])]
        assert list(rebuilt(requests))[-1] == ("s", messages, [])
        return (folder / "events.jsonl").stat().st_size

    assert stored(200) <= 12 * stored(20)
