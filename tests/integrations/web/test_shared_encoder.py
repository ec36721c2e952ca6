"""Clients that share an Encoder get what each would get from its own."""

import dataclasses
import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyobserver import ObserverHost
from pyobserver.encoders import Encoder, encode
from pyobserver.testing import EventLog
from tests.feed.test_run_feed import speak
from tests.support import require

FORMATS = ["ag-ui", "ai-sdk", "openai-chat"]


def run_of(deltas):
    host = ObserverHost()
    host.register(log := EventLog())
    speak(host, "a", deltas)
    return log.events


def clients(format, events, count):
    module = require("pyobserver.integrations.web.shared_encoder")
    new, key = functools.partial(Encoder, format), object()
    return [module.SharedEncoder(new, key, events[0]) for _ in range(count)]


@pytest.mark.parametrize("format", FORMATS)
@given(turns=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 150))))
def test_clients_at_any_pace_get_the_same_bytes(format, turns):
    events = run_of([f"{index}," for index in range(500)])
    views, places, texts = clients(format, events, 3), [0] * 3, [b""] * 3
    for who, count in [*turns, (0, 999), (1, 999), (2, 999)]:
        texts[who] += views[who].add(events[places[who] : places[who] + count])
        places[who] += count
    assert texts == [b"".join(encode(events, format))] * 3
    assert all(view.ended for view in views)


def test_each_event_is_encoded_once(monkeypatch):
    events, add, calls = run_of("x" * 100), Encoder.add, []
    monkeypatch.setattr(Encoder, "add", lambda self, seen: calls.append(seen) or add(self, seen))
    views = clients("ai-sdk", events, 50)
    for seen in events:
        assert len({view.add([seen]) for view in views}) == 1
    assert calls == events


@pytest.mark.parametrize("format", FORMATS)
def test_a_gap_an_end_or_a_long_stall_fails_one_client_and_no_other(format):
    events = run_of(["x" * 100_000] * 100)
    quick, gapped, stopped, stalled = views = clients(format, events, 4)
    text, *_ = [view.add(events[:5]) for view in views]
    assert b"EventsLost" in gapped.add([events[5], dataclasses.replace(events[9], missed=3)])
    assert b"Stopped" in stopped.end("Stopped: by the test")
    text += b"".join(quick.add([seen]) for seen in events[5:])
    assert b"EventsLost" in stalled.add(events[5:])
    assert text == b"".join(encode(events, format))
    assert all(view.ended for view in views)
