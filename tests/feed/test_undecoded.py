"""A feed keeps the runs that nobody listens to undecoded, and nobody can tell."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pyobserver as po
from pyobserver.hub.subscription import Subscription
from pyobserver.hub.tapes import Tape
from pyobserver.testing import EventLog
from tests.feed.test_run_feed import catch_up, collect, counted, in_loop, speak, text_of


def rows(events):
    return [seen.to_json() for seen in events]


def backlog_of(feed):
    lost, events = 0, []
    while (more := feed.take_backlog()) != (0, []):
        lost, events = lost + more[0], events + more[1]
    return lost, events


@in_loop
async def test_of_a_run_without_a_listener_only_the_start_and_end_are_decoded(
    hub, host, monkeypatch
):
    decode, kinds = Subscription._decode, []

    def spy(kind, *rest):
        kinds.append(kind)
        return decode(kind, *rest)

    for decoder in (Subscription, Tape):
        monkeypatch.setattr(decoder, "_decode", staticmethod(spy))
    async with po.RunFeed(hub.subscribe()) as feed:
        speak(host, "a", [" token"] * 10_000)
        await catch_up(feed)
        assert kinds == ["run.start", "run.end"]
        assert feed.held_bytes < 10_000 * 60
        assert text_of(await collect(feed.stream("a"))) == " token" * 10_000
        assert kinds[2:] == ["turn.start", "turn.end"]


@pytest.mark.parametrize("is_relayed", [False, True])
@pytest.mark.parametrize("run_id", ["a", "x" * 40, "x" * 300, "né\ud800"])
@in_loop
async def test_every_kind_of_record_comes_back_as_a_subscription_gives_it(hub, run_id, is_relayed):
    host, plain = po.ObserverHost(), hub.subscribe()
    host.register(log := EventLog() if is_relayed else hub)
    async with po.RunFeed(hub.subscribe(), backlog_bytes=1 << 24) as feed:
        with host.run(run_id=run_id) as run, run.turn("why?") as turn:
            for text in [
                "",
                "é",
                "\0",
                "\ud800",
                "x" * 16,
                "x" * 17,
                "x" * 24,
                "x" * 25,
                "y" * 9999,
            ]:
                turn.text(text), turn.thinking(text), turn.token(text, 7, -0.5)
            host.text_batch([turn], ["ab"], token_ids=[1, 2, 3], logprobs=[0, -1, -2], counts=[3])
            turn.tool("search", {"q": "x" * (3 << 20)}).result("found")
        if is_relayed:
            po.deliver(log.events, hub)
        expected = plain.recv_batch()
        await catch_up(feed)
        assert any(seen.truncated for seen in expected)
        assert rows(await collect(feed.stream(run_id))) == rows(expected)
        assert rows(backlog_of(feed)[1]) == rows(expected)


STEPS = st.lists(
    st.tuples(
        st.sampled_from(["start", "end", "text", "text", "flood", "read", "listen", "leave"]),
        st.sampled_from("abc"),
        st.integers(0, 1),
    ),
    max_size=60,
)


@settings(deadline=None)
@given(steps=STEPS)
def test_it_gives_what_a_feed_that_decodes_everything_gives(steps):
    def shown(events):
        return [(e.producer, e.seq, e.missed, e.event) for e in events]

    async def play(hubs):
        everything = []
        lazy = po.RunFeed(po.attach("both"), backlog_bytes=1 << 24)
        eager = po.RunFeed(po.attach("both"), on_batch=everything.extend)
        hosts, listeners = [po.ObserverHost(), po.ObserverHost()], {}
        for host, hub in zip(hosts, hubs, strict=True):
            host.register(hub)
        for step, run_id, who in steps:
            if step == "start":
                hosts[who].emit(po.RunStartContext(run_id=run_id))
            elif step == "end":
                hosts[who].emit(po.RunEndContext(True, run_id=run_id))
            elif step in ("text", "flood"):
                for _ in range(20 if step == "flood" else 1):
                    hosts[who].emit(po.TextDeltaContext(0, "x", run_id=run_id))
            else:
                await lazy._read_all(), await eager._read_all()
                if run_id in listeners and step == "leave":
                    await listeners.pop(run_id).aclose()
                elif step == "listen" and run_id not in listeners and lazy.producer_of(run_id):
                    listeners[run_id] = lazy.batches(run_id, 0)
                    await anext(listeners[run_id])
        await lazy._read_all(), await eager._read_all()
        for hub in hubs:
            hub.close()
        await lazy.wait_ended(), await eager.wait_ended()
        for run_id in filter(eager.producer_of, "abc"):
            ours, theirs = [await collect(feed.stream(run_id, 0)) for feed in (lazy, eager)]
            assert shown(ours) == shown(theirs)
        assert shown(backlog_of(lazy)[1]) == shown(everything)
        assert lazy.missed == eager.missed
        await lazy.aclose(), await eager.aclose()

    with po.EventHub(16, name="both") as first, po.EventHub(16, name="both") as second:
        asyncio.run(play([first, second]))


@in_loop
async def test_a_loss_that_an_undecoded_event_tells_of_is_counted_when_that_is_evicted():
    host = po.ObserverHost()
    with po.EventHub(64) as hub:
        host.register(hub)
        async with po.RunFeed(hub.subscribe(), max_bytes=30_000) as feed:
            turn = host.run(run_id="a").turn()
            stalled = feed.stream("a")
            first = [await anext(stalled), await anext(stalled)]
            await stalled.aclose()
            for _ in range(100):
                host.on_custom(po.CustomContext("noise", 0, run_id="other"))
            for _ in range(20):
                await feed._read_all()
                for _ in range(50):
                    turn.text("x")
            turn.run.end()
            await catch_up(feed)
            rest = await collect(feed.stream("a", after=0))
            assert len(rest) < 1000
            assert counted(rest) == len(first) + 1000 + 2 + feed.missed


@in_loop
async def test_the_backlog_keeps_the_newest_events_that_no_on_batch_had(hub, host):
    async with po.RunFeed(hub.subscribe(), backlog_bytes=1 << 20) as feed:
        speak(host, "long", "x" * 9996)
        await catch_up(feed)
        lost, kept = backlog_of(feed)
        assert 0 < lost < 10_000
        assert [seen.seq for seen in kept] == list(range(lost + 1, 10_001))
        watched = []
        feed.on_batch = watched.extend
        speak(host, "watched", "abc")
        await catch_up(feed)
        feed.on_batch = None
        speak(host, "unwatched", "def")
        await catch_up(feed)
        assert (text_of(watched), text_of(backlog_of(feed)[1])) == ("abc", "def")


@in_loop
async def test_a_thousand_runs_that_come_and_go_each_keep_their_own_tokens(hub, host):
    async with po.RunFeed(hub.subscribe()) as feed:
        turns = [host.run(run_id=f"run-{index}").turn() for index in range(1000)]
        for step in range(10):
            host.text_batch(turns[: 1000 - 100 * step], [f"{i}," for i in range(1000 - 100 * step)])
            for turn in turns[900 - 100 * step : 1000 - 100 * step]:
                turn.run.end()
        await catch_up(feed)
        for index in range(1000):
            events = await collect(feed.stream(f"run-{index}"))
            assert text_of(events) == f"{index}," * (10 - index // 100)
