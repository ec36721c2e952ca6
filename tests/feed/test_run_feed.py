import asyncio
import functools
import gc
import threading
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyobserver import (
    EventHub,
    EventLedgerObserver,
    HubClosed,
    ObservedEvent,
    ObserverHost,
    RunEndContext,
    RunEvicted,
    RunFeed,
    RunNotFound,
    RunStartContext,
    TextDeltaContext,
    attach,
    read_ledger,
)
from tests.support import wait_until

OPEN_RUN = """
    import sys
    from pyobserver import EventHub, ObserverHost
    host = ObserverHost()
    host.register(hub := EventHub(name="chat"))
    host.run(run_id="theirs").turn().text("so far")
    print(flush=True)
    sys.stdin.read()
"""


def in_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 60))

    return run


async def collect(stream):
    return [seen async for seen in stream]


async def catch_up(feed):
    """A run is declared unknown only once all that was published before has been read."""
    with pytest.raises(RunNotFound):
        await anext(feed.stream("no such run", timeout=0))


def speak(host, run_id, deltas):
    with host.run(run_id=run_id) as run, run.turn() as turn:
        for delta in deltas:
            turn.text(delta)


def text_of(events):
    return "".join(seen.event.delta for seen in events if seen.kind == "text.delta")


def counted(events):
    return sum(1 + seen.missed for seen in events)


def numbered(events, producer="p"):
    return [ObservedEvent(event, producer, seq, 0) for seq, event in enumerate(events, 1)]


@in_loop
async def test_listeners_get_their_own_run_from_its_beginning_whenever_they_come(hub, host):
    async with RunFeed(hub.subscribe()) as feed:
        early = asyncio.create_task(collect(feed.stream("a", timeout=30)))
        await asyncio.sleep(0.01)
        a, b = host.run(run_id="a").turn(), host.run(run_id="b").turn()
        a.text("1"), b.text("x")
        midway = feed.stream("a")
        first = await anext(midway)
        a.text("2"), b.run.end(), a.run.end()
        whole = [first, *await collect(midway)]
        assert [str(seen.kind) for seen in whole] == [
            *("run.start", "turn.start", "text.delta", "text.delta", "turn.end", "run.end")
        ]
        assert text_of(whole) == "12"
        assert whole == await early == await collect(feed.stream("a"))


@in_loop
async def test_resuming_after_any_seq_gives_exactly_the_rest(hub, host):
    async with RunFeed(hub.subscribe()) as feed:
        speak(host, "before", "xyz")
        speak(host, "a", "hello")
        whole = await collect(feed.stream("a"))
        for index, seen in enumerate(whole):
            assert await collect(feed.stream("a", after=seen.seq)) == whole[index + 1 :]


@in_loop
async def test_resuming_on_a_feed_that_lags_repeats_nothing(hub, host):
    async with RunFeed(hub.subscribe()) as feed:
        turn = host.run(run_id="a").turn()
        rest = asyncio.create_task(collect(feed.stream("a", after=4)))
        await catch_up(feed)
        for delta in "abcd":
            turn.text(delta)
        turn.run.end()
        assert text_of(await rest) == "cd"


@in_loop
async def test_a_run_with_two_producers_resumes_by_seq_or_by_mapping():
    start, one, end = numbered(
        [
            RunStartContext(run_id="a"),
            TextDeltaContext(0, "1", run_id="a"),
            RunEndContext(True, run_id="a"),
        ]
    )
    x, y = numbered([TextDeltaContext(0, delta, run_id="a") for delta in "xy"], "child")
    async with RunFeed([start, x, one, y, end]) as feed:
        await feed.wait_ended()
        assert await collect(feed.stream("a", after=one.seq)) == [y, end]
        assert await collect(feed.stream("a", after={"p": 1, "child": 2})) == [one, end]


@in_loop
async def test_what_another_process_adds_to_a_run_falls_between_its_start_and_end(hub, host):
    with EventHub(name="chat") as second_ring:
        (child := ObserverHost()).register(second_ring)
        subscription = hub.subscribe()
        for starter, other in ((host, child), (child, host)):
            with starter.run(run_id=str(starter is host)) as run:
                other.emit(TextDeltaContext(0, "x", run_id=run.id))
        async with RunFeed(subscription) as feed:
            for run_id in ("True", "False"):
                kinds = [seen.kind for seen in await collect(feed.stream(run_id))]
                assert kinds == ["run.start", "text.delta", "run.end"]


@in_loop
async def test_an_unknown_run_is_told_from_an_evicted_one(hub, host):
    async with RunFeed(hub.subscribe(), max_bytes=20_000) as feed:
        for index in range(50):
            speak(host, f"run-{index}", "abc")
        await catch_up(feed)
        with pytest.raises(RunEvicted, match="run-0"):
            await collect(feed.stream("run-0"))
        with pytest.raises(RunNotFound, match="run-50"):
            await collect(feed.stream("run-50", timeout=0.05))
        assert text_of(await collect(feed.stream("run-49"))) == "abc"


@in_loop
async def test_a_long_run_loses_its_own_start_and_spares_the_short_ones(hub, host):
    async with RunFeed(hub.subscribe(), max_bytes=50_000) as feed:
        speak(host, "short", "abc")
        speak(host, "long", "x" * 5000)
        await catch_up(feed)
        assert feed.held_bytes <= 50_000
        assert text_of(await collect(feed.stream("short"))) == "abc"
        with pytest.raises(RunEvicted, match="after=0"):
            await collect(feed.stream("long"))
        rest = await collect(feed.stream("long", after=0))
        assert rest[0].missed > 0
        assert counted(rest) == 5004


@in_loop
async def test_a_run_that_began_before_the_feed_is_not_passed_off_as_whole(hub, host):
    turn = host.run(run_id="a").turn()
    async with RunFeed(hub.subscribe()) as feed:
        turn.text("late")
        turn.run.end()
        with pytest.raises(RunEvicted):
            await collect(feed.stream("a"))
        assert [seen.missed for seen in await collect(feed.stream("a", after=0))] == [2, 0, 0]


@in_loop
async def test_an_ended_run_expires_and_an_open_one_does_not(hub, host):
    async with RunFeed(hub.subscribe(), keep_s=0.05) as feed:
        host.run(run_id="open")
        speak(host, "ended", "abc")
        await catch_up(feed)
        await asyncio.sleep(0.06)
        with pytest.raises(RunEvicted):
            await collect(feed.stream("ended"))
        assert (await anext(feed.stream("open"))).kind == "run.start"


@in_loop
async def test_a_stalled_listener_loses_its_oldest_events_and_a_quick_one_none(hub, host):
    async with RunFeed(hub.subscribe(), max_bytes=10_000) as feed:
        turn = host.run(run_id="a").turn()
        stalled = feed.stream("a")
        first = await anext(stalled)
        quick = asyncio.create_task(collect(feed.stream("a")))
        await catch_up(feed)
        for _ in range(5000):
            turn.text("x")
        turn.run.end()
        assert text_of(await quick) == "x" * 5000
        late = [first, *await collect(stalled)]
        assert len(late) < 5004 == counted(late)
        assert late[-1].event.success


@in_loop
async def test_a_loss_in_the_ring_is_told_to_every_run_that_was_open():
    host = ObserverHost()
    with EventHub(8) as hub:
        host.register(hub)
        async with RunFeed(hub.subscribe()) as feed:
            a, b = host.run(run_id="a").turn(), host.run(run_id="b").turn()
            await catch_up(feed)
            a.text("overwritten")
            for _ in range(20):
                b.text("x")
            await catch_up(feed)
            a.run.end(), b.run.end(), speak(host, "later", "")
            losses = [
                sum(seen.missed for seen in await collect(feed.stream(run_id)))
                for run_id in ("a", "b", "later")
            ]
            assert losses == [13, 13, 0]


@in_loop
async def test_a_run_whose_end_was_overwritten_does_not_hang_its_listeners():
    host = ObserverHost()
    with EventHub(8) as hub:
        host.register(hub)
        async with RunFeed(hub.subscribe(), keep_s=0.5) as feed:
            run = host.run()
            listener = asyncio.create_task(collect(feed.stream(run.id)))
            await catch_up(feed)
            run.end()
            speak(host, "other", "x" * 20)
            end = (await listener)[-1]
            assert end.event.error.startswith("EventsLost")
            assert end.missed == 17


@pytest.mark.parametrize(("fate", "error"), [("kill", "ProducerLost"), ("exit", "ProducerClosed")])
@in_loop
async def test_the_runs_of_a_producer_that_is_gone_end_as_failures(
    host, start_process, fate, error
):
    async with RunFeed(attach("chat", follow=True)) as feed:
        ours = host.run(run_id="ours")
        producer = start_process(OPEN_RUN)
        producer.stdout.readline()
        listener = asyncio.create_task(collect(feed.stream("theirs")))
        await catch_up(feed)
        producer.kill() if fate == "kill" else producer.stdin.close()
        *events, end = await listener
        assert text_of(events) == "so far"
        assert (end.event.success, end.event.stop_reason, end.run_id) == (False, "lost", "theirs")
        assert end.event.error.startswith(error)
        assert await collect(feed.stream("theirs", after=events[-1].seq)) == [end]
        assert await collect(feed.stream("theirs", after=end.seq)) == []
        ours.end()
        assert (await collect(feed.stream("ours")))[-1].event.success


@in_loop
async def test_open_runs_fail_when_the_source_ends(hub, host):
    async with RunFeed(hub.subscribe()) as feed:
        host.run(run_id="a")
        hub.close()
        assert not (await collect(feed.stream("a")))[-1].event.success


@in_loop
async def test_closing_the_feed_does_not_pretend_that_the_run_failed(hub, host):
    subscription = hub.subscribe()
    feed = RunFeed(subscription)
    host.run(run_id="a")
    listener = asyncio.create_task(collect(feed.stream("a")))
    await catch_up(feed)
    await feed.aclose()
    await feed.aclose()
    with pytest.raises(HubClosed):
        await listener
    with pytest.raises(HubClosed):
        subscription.try_recv()


def test_a_feed_made_outside_a_loop_serves_one_loop_after_another(hub, host):
    feed = RunFeed(hub.subscribe(), max_bytes=1 << 20, keep_s=60)
    for run_id in "ab":
        speak(host, run_id, run_id * 3)
        assert text_of(asyncio.run(collect(feed.stream(run_id)))) == run_id * 3
    feed.close()


@in_loop
async def test_a_followed_ledger_is_a_source_and_its_thread_ends_with_the_feed(tmp_path):
    host = ObserverHost()
    with EventLedgerObserver(tmp_path) as ledger:
        host.register(ledger)
        async with RunFeed(read_ledger(tmp_path, follow=True)) as feed:
            speak(host, "a", "x" * 3000)
            assert text_of(await collect(feed.stream("a", timeout=30))) == "x" * 3000
    wait_until(lambda: "pyobserver-feed" not in [one.name for one in threading.enumerate()])


@in_loop
async def test_a_source_that_raises_fails_its_runs_and_is_reported():
    async def source():
        for seen in numbered([RunStartContext(run_id="a")] + [TextDeltaContext(0, "x")] * 3000):
            yield seen
        raise ConnectionError("the line went dead")

    async with RunFeed(source()) as feed:
        assert not (await collect(feed.stream("a")))[-1].event.success
        with pytest.raises(ConnectionError, match="went dead"):
            await feed.wait_ended()


@in_loop
async def test_a_failing_on_batch_stops_nothing(hub, host, caplog):
    async with RunFeed(hub.subscribe(), on_batch=lambda batch: 1 / 0) as feed:
        speak(host, "a", "abc")
        assert text_of(await collect(feed.stream("a"))) == "abc"
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("ended", [True, False])
@in_loop
async def test_memory_stays_near_the_budget_however_many_runs_pass(hub, host, ended):
    async with RunFeed(hub.subscribe(), max_bytes=300_000) as feed:
        tracemalloc.start()
        try:
            for index in range(3000):
                host.emit(RunStartContext(run_id=f"run-{index}"))
                host.emit(TextDeltaContext(0, "x" * 2000, run_id=f"run-{index}"))
                if ended:
                    host.emit(RunEndContext(True, run_id=f"run-{index}"))
                if index % 1000 == 999:
                    await catch_up(feed)
            gc.collect()
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert feed.held_bytes <= 300_000
        assert held < 1_500_000  # of 6 MB of text


@given(
    script=st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 60), st.booleans())),
    max_bytes=st.integers(1, 40_000),
)
def test_every_listener_accounts_for_each_event_of_its_run_once(script, max_bytes):
    async def play():
        queue, sent, seq = asyncio.Queue(), {run_id: [] for run_id in "abc"}, 0

        async def source():
            while True:
                yield await queue.get()

        async def send(*events):
            nonlocal seq
            for event in events:
                seq += 1
                sent[event.run_id].append(seq)
                queue.put_nowait(ObservedEvent(event, "p", seq, 0))
            for _ in range(6):
                await asyncio.sleep(0)

        async with RunFeed(source(), max_bytes=max_bytes) as feed:
            streams = {run_id: feed.batches(run_id) for run_id in sent}
            finding = [asyncio.ensure_future(anext(stream)) for stream in streams.values()]
            await send(*(RunStartContext(run_id=run_id) for run_id in sent))
            got = dict(zip(sent, await asyncio.gather(*finding), strict=True))
            for run_id, count, is_read in script:
                await send(*[TextDeltaContext(0, "x", run_id=run_id)] * count)
                if is_read and count:
                    got[run_id] += await anext(streams[run_id])
            await send(*(RunEndContext(True, run_id=run_id) for run_id in sent))
            for run_id, stream in streams.items():
                got[run_id] += [seen async for batch in stream for seen in batch]
                place = -1
                for seen in got[run_id]:
                    place += 1 + seen.missed
                    assert sent[run_id][place] == seen.seq
                assert place == len(sent[run_id]) - 1

    asyncio.run(asyncio.wait_for(play(), 30))


@in_loop
async def test_bad_arguments_name_their_cause(hub):
    with pytest.raises(TypeError, match="attach"):
        RunFeed("chat")
    with pytest.raises(ValueError, match="max_bytes"):
        RunFeed([], max_bytes=0)
    with pytest.raises(ValueError, match="keep_s"):
        RunFeed([], keep_s=float("nan"))
    async with RunFeed(hub.subscribe()) as feed:
        with pytest.raises(TypeError, match="after"):
            await collect(feed.stream("a", after="7"))
        with pytest.raises(TypeError, match="run_id"):
            await collect(feed.stream(7))


@in_loop
async def test_an_event_that_is_read_after_its_runs_end_is_logged(caplog):
    contexts = RunStartContext(run_id="r"), RunEndContext(True, run_id="r")
    contexts += (TextDeltaContext(0, "late", run_id="r"),)
    events = [ObservedEvent(ctx, "p", seq, seq) for seq, ctx in enumerate(contexts, 1)]
    async with RunFeed(events) as feed:
        await feed.wait_ended()
        assert await collect(feed.stream("r")) == events[:2]
    assert "a text.delta event after the end of its run 'r'" in caplog.text


@pytest.mark.parametrize("first_has_ended", [True, False])
@in_loop
async def test_a_reused_id_gives_the_newest_run_that_was_published(hub, host, first_has_ended):
    async with RunFeed(hub.subscribe()) as feed:
        first = host.run(run_id="job")
        first.turn().text("first")
        listener = asyncio.create_task(collect(feed.stream("job")))
        await catch_up(feed)
        if first_has_ended:
            first.end()
        speak(host, "busy", "x" * 5000)
        speak(host, "job", "second")
        assert text_of(await collect(feed.stream("job"))) == "second"
        *events, end = await listener
        assert (text_of(events), end.event.success) == ("first", first_has_ended)


@in_loop
async def test_a_reused_id_in_a_followed_ledger_gives_the_newest_run(tmp_path):
    host = ObserverHost()
    with EventLedgerObserver(tmp_path) as ledger:
        host.register(ledger)
        async with RunFeed(read_ledger(tmp_path, follow=True)) as feed:
            for text in "first", "second":
                speak(host, "job", text)
                assert text_of(await collect(feed.stream("job"))) == text


@in_loop
async def test_a_run_that_is_silent_through_a_loss_is_served_to_its_own_end():
    host = ObserverHost()
    with EventHub(8) as hub:
        host.register(hub)
        async with RunFeed(hub.subscribe(), keep_s=0) as feed:
            runs = host.run(), host.run()
            silent, unseen = (asyncio.create_task(collect(feed.stream(run.id))) for run in runs)
            await catch_up(feed)
            runs[1].end()
            speak(host, "other", "x" * 20)
            assert (await unseen)[-1].event.error.startswith("EventsLost")
            runs[0].end()
            assert (await silent)[-1].event.success


@in_loop
async def test_a_sessions_newest_run_is_not_that_of_a_sub_agent(hub, host):
    async with RunFeed(hub.subscribe()) as feed:
        waiting = asyncio.create_task(feed.newest_run("s", timeout=30))
        await asyncio.sleep(0.01)
        host.run(run_id="old", session_id="s").end()
        assert await waiting == "old"
        new = host.run(run_id="new", session_id="s")
        host.run(run_id="child", session_id="s", parent=new)
        host.run(run_id="only child", session_id="other", parent=new)
        assert await feed.newest_run("s") == "new"
        assert await feed.newest_run("other") == "only child"
        with pytest.raises(RunNotFound, match="session 'nobody'"):
            await feed.newest_run("nobody", timeout=0)
