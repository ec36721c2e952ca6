"""With a journal, a feed gives any kept run, whatever it holds itself."""

import asyncio
import contextlib
import shutil

import pytest

import pyobserver as po
from pyobserver.feed import sessions
from tests.feed.test_run_feed import catch_up, collect, counted, in_loop, speak, text_of

ENGINE = """
    import sys
    from pyobserver import EventHub, ObserverHost
    host = ObserverHost()
    host.register(hub := EventHub(64, name="chat", journal=sys.argv[1]))
    turn = host.run(run_id="a").turn()
    for index in range(500):
        turn.text(f"{index},")
    for index in range(500):
        host.run().end()
    print(flush=True)
    sys.stdin.readline()
"""


@contextlib.contextmanager
def engine(journal, name="chat"):
    host = po.ObserverHost()
    with po.EventHub(64, name=name, journal=journal) as hub:
        host.register(hub)
        yield host


def feed_of(name="chat", **options):
    return po.RunFeed(po.attach(name, follow=True), **options)


def numbers(count):
    return [f"{index}," for index in range(count)]


@in_loop
async def test_a_run_is_given_whole_or_after_a_seq_once_everything_has_restarted(tmp_path):
    with engine(tmp_path) as host:
        speak(host, "a", numbers(5000))
    with engine(tmp_path):
        async with feed_of() as feed:
            events = await collect(feed.stream("a"))
            assert events == list(po.read_events(tmp_path))
            assert await collect(feed.stream("a", after=4000)) == events[4000:]
            assert [batch async for batch in feed.batches("a", after=5004)] == []
            assert feed.producer_of("a") == events[0].producer
            assert feed.open_runs == 0
            with pytest.raises(po.RunNotFound):
                await collect(feed.stream("b", timeout=0))


@in_loop
async def test_a_feed_of_the_journals_path_needs_no_open_hub(tmp_path):
    with engine(tmp_path) as host:
        speak(host, "a", "abc")
    async with po.RunFeed(po.read_events(tmp_path, start="now", follow=True)) as feed:
        assert text_of(await collect(feed.stream("a"))) == "abc"


@pytest.mark.parametrize("max_bytes", [1, 20_000, 1 << 26])
@in_loop
async def test_nothing_is_lost_or_repeated_where_live_events_take_over(tmp_path, max_bytes):
    async def listen(naps):
        events = []
        async for batch in feed.batches("a"):
            events += batch
            await asyncio.sleep(naps)
        return events

    with engine(tmp_path) as host:
        turn, deltas = host.run(run_id="a").turn(), numbers(4000)
        for delta in deltas[:1000]:
            turn.text(delta)
        async with feed_of(max_bytes=max_bytes) as feed:
            listeners = []
            for index, delta in enumerate(deltas[1000:]):
                if index % 500 == 0:
                    listeners += [asyncio.create_task(listen(naps)) for naps in (0, 0.03)]
                turn.text(delta)
                if index % 20 == 0:
                    await asyncio.sleep(0.001)
            turn.run.end()
            for events in await asyncio.gather(*listeners):
                assert [(seen.seq, seen.missed) for seen in events] == [
                    (seq, 0) for seq in range(1, 4005)
                ]


@in_loop
async def test_a_stalled_listener_gets_from_the_journal_what_the_feed_evicted(tmp_path):
    with engine(tmp_path) as host:
        async with feed_of(max_bytes=10_000) as feed:
            turn, stalled, events = host.run(run_id="a").turn(), feed.stream("a"), []
            for _ in range(2):
                events.append(await anext(stalled))
                for delta in numbers(2000):
                    turn.text(delta)
                await catch_up(feed)
            turn.run.end()
            events += await collect(stalled)
            assert (len(events), counted(events)) == (4004, 4004)
            assert text_of(events) == "".join(numbers(2000)) * 2


@pytest.mark.parametrize("listens_first", [True, False])
@pytest.mark.parametrize(("how", "error"), [("kill", "ProducerLost"), ("close", "ProducerClosed")])
@in_loop
async def test_a_silent_run_ends_as_lost_with_its_producer(
    tmp_path, start_process, how, error, listens_first
):
    process = start_process(ENGINE, tmp_path)
    process.stdout.readline()
    async with feed_of() as feed:
        batches, events = feed.batches("a"), []
        if listens_first:
            while len(events) < 502:
                events += await anext(batches)
            waiting = asyncio.ensure_future(anext(batches))
            while not feed.open_runs:
                await asyncio.sleep(0.005)
        process.kill() if how == "kill" else process.stdin.close()
        await asyncio.to_thread(process.wait)
        events += await waiting if listens_first else []
        events += [seen async for batch in batches for seen in batch]
        assert text_of(events) == "".join(numbers(500))
        end = events[-1]
        assert (end.seq, end.event.stop_reason) == (503, "lost")
        assert end.event.error.startswith(error)
        assert feed.open_runs == 0


@in_loop
async def test_a_run_that_retention_has_cut_is_told_from_an_unknown_one(tmp_path):
    with engine(po.Journal(tmp_path, max_bytes=1 << 20)) as host:
        speak(host, "gone", "abc")
        speak(host, "cut", [f"{index:0200}" for index in range(20_000)])
        async with feed_of() as feed:
            with pytest.raises(po.RunEvicted, match="after=0"):
                await collect(feed.stream("cut"))
            rest = await collect(feed.stream("cut", after=7))
            assert len(rest) < 20_004 == counted(rest)
            for run_id in ("gone", "never"):
                with pytest.raises(po.RunNotFound):
                    await collect(feed.stream(run_id, timeout=0))


@in_loop
async def test_a_reused_id_gives_its_newest_run(tmp_path):
    for text in ("old", "new"):
        with engine(tmp_path) as host:
            speak(host, "a", text)
    with engine(tmp_path):
        async with feed_of() as feed:
            assert text_of(await collect(feed.stream("a"))) == "new"


@in_loop
async def test_a_run_of_two_producers_resumes_by_a_seq_or_by_both(tmp_path):
    with engine(tmp_path) as parent, engine(tmp_path) as child:
        with parent.run(run_id="a") as run, run.turn() as turn:
            for index in range(1500):
                turn.text(f"{index},")
                child.emit(po.TextDeltaContext(1, "child", run_id="a"))
        async with feed_of() as feed:
            events = await collect(feed.stream("a"))
            assert len(events) == 3004
            assert await collect(feed.stream("a", after=events[2500].seq)) == events[2501:]
            places = {seen.producer: seen.seq for seen in events[:2502]}
            assert await collect(feed.stream("a", after=places)) == events[2502:]


@in_loop
async def test_the_journal_shows_no_more_than_the_subscription_would(tmp_path):
    with engine(tmp_path, "admin") as admin, engine(tmp_path) as host:
        admin.run(run_id="secret", session_id="s").end()
        speak(host, "a", "abc"), speak(host, "b", "def")
        sub = po.attach("chat", kinds=["run.start", "run.end"], run_id="a")
        async with po.RunFeed(sub) as narrow, feed_of() as feed:
            assert [e.kind for e in await collect(narrow.stream("a"))] == ["run.start", "run.end"]
            for refused in (narrow.stream("b", timeout=0), feed.stream("secret", timeout=0)):
                with pytest.raises(po.RunNotFound):
                    await collect(refused)
            with pytest.raises(po.RunNotFound):
                await feed.newest_run("s", timeout=0)


@in_loop
async def test_a_session_is_found_however_many_came_after_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sessions, "_REMEMBERED_SESSIONS", 5)
    with engine(tmp_path) as host:
        host.run(run_id="old", session_id="s").end()
        new = host.run(run_id="new", session_id="s")
        for index in range(50):
            host.run(run_id=f"run-{index}", session_id=f"s{index}").end()
        host.run(run_id="child", session_id="s", parent=new).end()
    with engine(tmp_path) as host:
        async with feed_of() as feed:
            found = [await feed.newest_run(session) for session in ("s", "s0", "s49")]
            assert found == ["new", "run-0", "run-49"]
            with pytest.raises(po.RunNotFound):
                await feed.newest_run("nobody", timeout=0)
            host.run(run_id="newest", session_id="s")
            assert await feed.newest_run("s") == "newest"


@in_loop
async def test_a_run_among_a_thousand_others_is_read_in_slices(tmp_path):
    host = po.ObserverHost()
    with po.EventHub(name="chat", journal=tmp_path) as hub:
        host.register(hub)
        turns = [host.run(run_id=str(index)).turn() for index in range(1000)]
        for _ in range(2000):
            host.text_batch(turns, ["x"] * 1000)
        turns[0].run.end()
        async with feed_of() as feed:
            sizes = [len(batch) async for batch in feed.batches("0")]
    assert sum(sizes) == 2004
    assert max(sizes) < 1024


@in_loop
async def test_what_a_deleted_journal_lacks_is_counted_as_missed(tmp_path):
    with engine(tmp_path / "runs") as host:
        async with feed_of(max_bytes=10_000) as feed:
            turn, stalled = host.run(run_id="a").turn(), feed.stream("a")
            events = [await anext(stalled)]
            for _ in range(20):
                for _ in range(50):
                    turn.text("x")
                await feed._read_all()
            turn.run.end()
            await catch_up(feed)
            shutil.rmtree(tmp_path / "runs")
            events += await collect(stalled)
            assert len(events) < 1004 == counted(events)


@in_loop
async def test_a_run_whose_journal_is_replaced_midway_ends_as_lost(tmp_path, caplog):
    for folder in ("runs", "other"):
        with engine(tmp_path / folder) as host:
            speak(host, "a", "abc")
    async with po.RunFeed(po.read_events(tmp_path / "runs", start="now", follow=True)) as feed:
        stream = feed.stream("a")
        assert (await anext(stream)).kind == "run.start"
        shutil.copytree(tmp_path / "other", tmp_path / "runs", dirs_exist_ok=True)
        (end,) = await collect(stream)
        assert (end.event.stop_reason, end.event.error[:10]) == ("lost", "EventsLost")
        assert "could not read its journal" in caplog.text


@in_loop
async def test_a_replay_whose_journal_fails_does_not_go_on_with_a_later_run(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("no disk")

    with engine(tmp_path) as host:
        host.run(run_id="a", session_id="alice").turn().text("hers")
        async with feed_of() as feed:
            events = []
            async for seen in feed.stream("a", session_id="alice"):
                events.append(seen)
                if seen.kind == "text.delta" and seen.event.delta == "hers":
                    speak(host, "a", "his")
                    monkeypatch.setattr("pyobserver.feed.journal.Archive.open", fail)
    assert (text_of(events), events[-1].event.stop_reason) == ("hers", "lost")
