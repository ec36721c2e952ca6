"""Tokens per second, the run to follow, and how soon the index has an event."""

import math

import pytest

import pyobserver as po
from tests.feed.test_run_feed import in_loop
from tests.support import require, wait_until

NOON = 1_700_049_600


def stamped(script):
    """Envelopes for (seconds after noon, event)."""
    return [
        po.ObservedEvent(event, "p", seq, NOON * 10**9 + round(second * 10**9))
        for seq, (second, event) in enumerate(script, 1)
    ]


def text(second, run_id="r", **fields):
    return second, po.TextDeltaContext(0, "a", run_id=run_id, **fields)


def usage(second, tokens, run_id="r"):
    return second, po.UsageContext(0, 1000, tokens, run_id=run_id)


def tokens_in(report):
    return {one["at"] // 1000 - NOON: one["tokens"] for one in report["points"] if one["tokens"]}


START = 0, po.TurnStartContext(0, run_id="r")
SUCCESS = 5, po.StreamContext(0, duration_ms=4000, first_token_ms=3000, run_id="r")
RETRY = 2, po.AttemptResetContext(0, run_id="r")


@pytest.mark.parametrize(
    ("script", "tokens"),
    [
        ([text(1), (1, po.ThinkingDeltaContext(0, "hm")), text(2, "other")], {1: 2, 2: 1}),
        ([text(1, token_ids=[4, 5, 6]), usage(1, 3)], {1: 3}),
        ([START, text(1), text(2), usage(2, 10)], {1: 5, 2: 5}),
        ([START, text(1), text(1), usage(1, 1), usage(1, None)], {1: 2}),
        ([START, text(1, "other"), usage(3, 8)], {0: 2, 1: 3, 2: 2, 3: 2}),
        ([START, SUCCESS, usage(9, 8)], {4: 4, 5: 4}),
        ([START, text(1), text(1), RETRY, text(3), usage(3, 4)], {1: 2, 3: 4}),
        ([(-(10**8), START[1]), usage(-1, 10**8)], dict.fromkeys(range(-120, 0), 1)),
    ],
    ids=["deltas", "ids", "more", "fewer", "no-deltas", "no-stream", "retry", "years"],
)
def test_a_delta_is_a_token_until_the_usage_tells_of_more(app, script, tokens):
    api = app(stamped(script))
    wait_until(lambda: api.get("api/status")["ended"])
    report = api.get("api/rate")
    assert tokens_in(report) == tokens
    assert (report["now"], report["peak"]) == (None, max(tokens.values()))


def test_the_rate_is_of_whole_seconds_up_to_now_or_else_up_to_the_last_token():
    require("starlette")
    rate = require("pyobserver.integrations.web.index.token_rate").TokenRate()
    rate.add(stamped([*map(text, range(-5000, 0)), text(0), text(0), text(1), text(9999, "ahead")]))

    def at(second):
        report = rate.report(round((NOON + second) * 10**9))
        return report["now"], report["points"][-1]["at"] // 1000 - NOON, len(tokens_in(report))

    assert at(1.5) == (2, 0, 120)
    assert at(61) == (0, 60, 61)
    assert at(500) == (None, 1, 120)


def test_a_run_is_followed_until_it_ends_or_is_left_behind(app, hub):
    api, script = app("chat"), []

    def publish(*steps):
        script.extend(steps)
        po.deliver(stamped(script)[-len(steps) :], hub)
        api.after(len(script))

    def followed(shown=None, **filters):
        key = shown and api.run(shown)["run"]["key"]
        run = api.get("api/follow", shown=key, **filters)["run"]
        return run and run["id"]

    assert followed() is None
    publish((0, po.RunStartContext(run_id="orphan", parent_run_id="unseen")))
    assert followed() == "orphan"
    publish((1, po.RunStartContext(run_id="a", session_id="s")), text(1, "a"))
    publish((2, po.RunStartContext(run_id="b")), text(2, "b"))
    publish((3, po.RunStartContext(run_id="child", parent_run_id="b")))
    assert (followed(), followed("a"), followed("b", session="s")) == ("b", "a", "a")
    publish(text(70, "b"))
    assert followed("a") == "b"
    publish(text(71, "a"))
    assert followed("a") == "a"
    publish((72, po.RunEndContext(True, run_id="a")))
    assert followed("a") == "b"
    assert api.get("api/follow", shown="no such key")["run"]["id"] == "b"


@in_loop
async def test_small_batches_gather_until_the_index_or_the_metrics_are_asked(hub, monkeypatch):
    require("prometheus_client")
    web, httpx = require("pyobserver.integrations.web"), require("httpx")
    index_type, sizes = require("pyobserver.integrations.web.index.run_index").RunIndex, []
    add = index_type.add
    monkeypatch.setattr(
        index_type, "add", lambda self, batch: sizes.append(len(batch)) or add(self, batch)
    )
    gathering_s = "pyobserver.integrations.web.index.indexed_stream._GATHERING_S"
    monkeypatch.setattr(gathering_s, math.inf)
    app = web.create_app("chat")
    events = iter(stamped([text(0)] * 1000))
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
    async with client, app.state.events as stream:
        for _ in range(300):
            stream.feed.on_batch([next(events)])
        assert sizes == [256]
        assert (await client.get("api/stats")).json()["events"] == 300
        stream.feed.on_batch([next(events)])
        assert 'events_total{kind="text.delta"} 301' in (await client.get("metrics")).text
        monkeypatch.setattr(gathering_s, 0)
        stream.feed.on_batch([next(events), next(events)])
        assert sizes[-1] == 2
