"""An answer that is not whole never reads as one."""

import json
from dataclasses import replace

import pytest

from pyobserver import (
    ObservedEvent,
    ProducerLostContext,
    ResponseContext,
    RunStartContext,
    StreamFailureContext,
    TextDeltaContext,
    ToolCall,
)
from pyobserver.streams import StreamError, read_sse


@pytest.fixture
def events(host, log):
    """The start of a run and a turn, two deltas, and the two ends."""
    with host.run() as run, run.turn() as turn:
        turn.text("Hel")
        turn.text("lo")
    return list(log.events)


def check_broken(shown, text, error):
    assert (shown.text, shown.finish_reason) == (text, None)
    assert shown.error.startswith(error)


@pytest.mark.parametrize(
    ("ending", "error", "code"),
    [
        ({"error": "OSError: a\nb"}, "OSError: a\nb", "failure"),
        ({"error": "Cancelled: by ada", "stop_reason": "cancelled"}, "Cancelled: by", "cancelled"),
        ({"stop_reason": "cancelled"}, "The run was cancelled", "cancelled"),
    ],
)
def test_a_failed_or_cancelled_run_says_why(client, host, log, ending, error, code):
    run = host.run()
    turn = run.turn()
    turn.text("Hel")
    turn.thinking("Hm")
    run.end(**ending)
    check_broken(shown := client.read(log.events), "Hel", error)
    if client.format == "openai-chat":
        assert shown.raw["error"].code == code
    elif client.format == "ag-ui":
        last = shown.raw["events"][-1]
        assert (last["outcome"]["type"] if code == "cancelled" else last["code"]) == code


@pytest.mark.parametrize("streamed", ["", "Hel"])
def test_a_reply_that_broke_off_is_an_error_in_a_run_that_succeeds(client, host, log, streamed):
    with host.run() as run, run.turn() as turn:
        turn.text(streamed)
        turn.emit(StreamFailureContext(0, "ReadError: reset"))
        turn.emit(ResponseContext(0, "Hel", stop_reason="error"))
    check_broken(client.read(log.events), "Hel", "ReadError: reset")


@pytest.mark.parametrize(("count", "text"), [(0, ""), (1, ""), (5, "Hello")])
def test_events_that_stop_before_the_end_are_an_error(client, events, count, text):
    check_broken(client.read(events[:count]), text, "SourceEnded: ")


def test_a_gap_is_an_error_with_its_count(client, events):
    shown = client.read([*events[:3], replace(events[4], missed=1), events[5]])
    check_broken(shown, "Hel", "EventsLost: events were missed while the run was open (1)")


def test_a_gap_may_be_told_by_another_run(client, events):
    other = replace(events[3], event=TextDeltaContext(0, "x", run_id="other"), missed=1)
    check_broken(client.read([*events[:3], other, *events[4:]]), "Hel", "EventsLost: ")


def test_a_loss_before_the_start_or_of_another_producer_is_no_gap(client, events):
    other = ObservedEvent(TextDeltaContext(0, "x", run_id="other"), "stranger", 9, 1, missed=8)
    shown = client.read([replace(events[0], missed=3), other, *events[1:]])
    assert (shown.text, shown.finish_reason) == ("Hello", "stop")


def test_a_run_without_its_start_is_an_error(client, events):
    check_broken(client.read(events[3:]), "lo", "EventsLost: ")


def test_a_lost_producer_or_a_restart_is_an_error(client, events):
    lost = replace(events[0], event=ProducerLostContext(4242), seq=0)
    check_broken(client.read([*events[:3], lost, *events[3:]]), "Hel", "ProducerLost: process 4242")
    again = replace(events[3], event=RunStartContext(run_id=events[0].run_id))
    check_broken(client.read([*events[:3], again, *events[3:]]), "Hel", "Restarted: ")


def test_what_the_hub_cut_is_an_error_only_if_the_client_needs_it(client, events):
    def with_cut(count, event):
        cut = replace(events[3], event=replace(event, run_id=events[0].run_id), truncated=True)
        return client.read([*events[:count], cut, *events[4:]])

    check_broken(with_cut(3, TextDeltaContext(0, "l")), "Hel", "Truncated: a delta")
    check_broken(with_cut(2, ResponseContext(0, "He")), "", "Truncated: the reply")
    asking = ResponseContext(0, "He", tool_calls=[ToolCall("c1", "write", {"text": "cu"})])
    check_broken(with_cut(4, asking), "Hello", "Truncated: the input")
    assert with_cut(4, ResponseContext(0, "He")).finish_reason == "stop"


@pytest.mark.parametrize("reason", ["abort", "error"])
def test_a_stream_that_its_server_gave_up_is_a_failure(client, host, log, reason):
    chunk = {"choices": [{"index": 0, "delta": {"content": "Hel"}, "finish_reason": reason}]}
    with host.run() as run, run.turn() as turn, pytest.raises(StreamError, match=reason):
        read_sse(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode(), turn)
    assert [response.stop_reason for response in log.of(ResponseContext)] == ["error"]
    check_broken(client.read(log.events), "Hel", "StreamError: the provider stopped")


@pytest.mark.parametrize("where", ["response", "turn", "run"])
def test_an_engine_that_passes_an_abort_on_gives_no_whole_answer(client, host, log, where):
    with host.run() as run, run.turn() as turn:
        turn.text("Hel")
        if where == "response":
            turn.emit(ResponseContext(0, "Hel", stop_reason="abort"))
        turn.end(stop_reason="abort" if where == "turn" else None)
        run.end(stop_reason="abort" if where == "run" else None)
    check_broken(client.read(log.events), "Hel", "StreamError: the reply broke off")


def test_a_cut_response_cannot_complete_its_deltas(client, events):
    response = ResponseContext(0, "Hello, wor", run_id=events[0].run_id)
    cut = replace(events[4], event=response, truncated=True)
    check_broken(client.read([*events[:4], cut, *events[4:]]), "Hello", "Truncated: ")
