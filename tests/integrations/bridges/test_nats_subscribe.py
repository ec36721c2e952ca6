# ruff: noqa: E402
import asyncio
import shutil
import threading

import pytest

from pyobserver import (
    CustomContext,
    HubClosed,
    HubError,
    HubNotFound,
    ObservedEvent,
    deliver,
)
from pyobserver.testing import EventLog
from tests.integrations.bridges.helpers import deltas, lost, noise, numbers, take
from tests.samples import EVERY_KIND, KNOWN
from tests.support import require, run_python, wait_until

require("nats")

from pyobserver.integrations.nats import Forwarder, asubscribe, subscribe, wire


def forward(server, *batches, name="chat", **options):
    with Forwarder(server.url, name, **options) as forwarder:
        for batch in batches:
            forwarder.send(batch)
    return forwarder


def all_stored(server, name="chat", **options):
    return list(subscribe(server.url, name, "oldest", follow=False, **options))


def test_every_kind_crosses_in_its_envelope(server):
    events = [ObservedEvent(e, "p", seq, 10**18 + seq) for seq, e in enumerate(EVERY_KIND, 1)]
    forward(server, events)
    back = all_stored(server)
    assert back[: len(KNOWN)] == events[: len(KNOWN)]
    assert [(s.to_json(), s.time_ns) for s in back] == [(s.to_json(), s.time_ns) for s in events]


def test_now_is_the_moment_of_the_call_even_before_any_bridge(server):
    with subscribe(server.url, "chat") as early:
        forward(server, deltas(1, 3))
        with subscribe(server.url, "chat") as late:
            forward(server, deltas(4, 5))
            assert take(early, 5) == deltas(1, 5)
            assert take(late, 2) == deltas(4, 5)
            assert (late.try_recv(), late.recv_batch(timeout=0.01)) == (None, [])
            with pytest.raises(TimeoutError):
                late.recv(0.01)


def test_a_new_forwarder_stores_only_what_is_new(server):
    forward(server, deltas(1, 5) + deltas(1, 2, "q") + [lost("q")])
    second = forward(server, deltas(3, 8) + deltas(1, 2, "q") + [lost("q")])
    assert second.forwarded == 3
    assert all_stored(server) == [*deltas(1, 5), *deltas(1, 2, "q"), lost("q"), *deltas(6, 8)]


def test_losses_among_stored_events_do_not_count(server):
    forward(server, deltas(1, 10))
    forward(server, deltas(2, 3), [wire.with_missed(*deltas(13, 13), 9)], hub="chat")
    assert numbers(all_stored(server))[9:] == [(10, 0), (13, 2)]


def test_holes_of_a_filter_are_no_loss(server):
    forward(server, deltas(3, 3), deltas(7, 7))
    forward(server, deltas(20, 20))
    assert numbers(all_stored(server)) == [(3, 0), (7, 0), (20, 0)]


def test_losses_that_no_event_carries_reach_on_missed(server):
    with Forwarder(server.url, "chat") as forwarder:
        forwarder.send(deltas(1, 1), orphaned=4)
        forwarder.send([], orphaned=2)
    told = []
    log = EventLog()
    log.on_missed = told.append
    deliver(subscribe(server.url, "chat", "oldest", follow=False), log)
    assert (sum(told), log.text) == (6, "1")


def test_a_filter_keeps_losses_and_producer_lost(server):
    custom = ObservedEvent(CustomContext("n", 1, run_id="other"), "p", 9, 0)
    forward(server, [wire.with_missed(*deltas(5, 5), 4), custom, lost()])
    assert numbers(all_stored(server, kinds="custom")) == [(9, 4), (0, 0)]
    assert numbers(all_stored(server, run_id="r")) == [(5, 4), (0, 0)]


@pytest.mark.parametrize(("config", "size"), [("", 3_000_000), ("max_payload: 2048", 50_000)])
def test_events_over_the_payload_limit_arrive_whole(start_server, config, size):
    server = start_server(config)
    events = deltas(1, 2, "p", noise(size)) + deltas(1, 2, "q", noise(size))
    forward(server, events)
    assert server.stream().state.messages > 4
    assert sorted(all_stored(server), key=lambda seen: seen.producer) == events


def test_names_and_producers_never_act_as_wildcards(server):
    odd = [*deltas(1, 1, "a.* >\r\nPUB x"), *deltas(1, 1, "")]
    forward(server, odd, name="a.b")
    forward(server, deltas(1, 1), name="a")
    forward(server, deltas(1, 2), name="a_b")
    assert set(all_stored(server, "a.b")) == set(odd)
    assert all_stored(server, "a") == deltas(1, 1)
    with pytest.raises(ValueError, match="cannot name a hub"):
        subscribe(server.url, "a.>")


def test_a_stream_is_bounded_and_keeps_limits_that_were_set(server):
    def limits():
        config = server.stream().config
        return config.max_age, config.max_bytes

    forward(server)
    assert limits() == (86_400, 1 << 30)
    forward(server, max_age_s=60)
    forward(server, max_bytes=1 << 20)
    assert limits() == (60, 1 << 20)


def test_a_durable_subscription_goes_on_from_the_middle_of_a_batch(server):
    subscribe(server.url, "chat", durable="billing").close()
    forward(server, deltas(1, 10), [lost()])
    for expected in (deltas(1, 4), deltas(5, 10), [lost()]):
        with subscribe(server.url, "chat", durable="billing") as subscription:
            assert take(subscription, len(expected)) == expected
    assert all_stored(server, durable="billing") == []
    assert len(all_stored(server, durable="another")) == 11


def test_the_event_that_a_durable_reader_failed_on_comes_again(server):
    events = [*deltas(1, 4), lost()]
    forward(server, events[:2], events[2:])
    for place, failed_on in enumerate(events):
        reader = subscribe(server.url, "chat", "oldest", durable="d")
        if place:
            assert reader.recv(20) == events[place - 1]
        assert reader.recv(20) == failed_on
        with pytest.raises(ZeroDivisionError), reader:
            raise ZeroDivisionError
    assert all_stored(server, durable="d") == [lost()]


def test_the_batch_that_a_durable_reader_failed_on_comes_again(server):
    async def fail():
        async with await asubscribe(server.url, "chat", "oldest", durable="d") as reader:
            await reader.arecv(20)
            await asyncio.sleep(0.3)
            raise LookupError(await reader.arecv_batch(timeout=20))

    forward(server, deltas(1, 2), deltas(3, 4), deltas(5, 6))
    with pytest.raises(LookupError):
        asyncio.run(fail())
    assert all_stored(server, durable="d") == deltas(2, 6)


def test_a_durable_reader_that_fails_while_it_waits_gets_nothing_again(server):
    forward(server, deltas(1, 2))
    reader = subscribe(server.url, "chat", "oldest", durable="d")
    assert take(reader, 2) == deltas(1, 2)
    with pytest.raises(TimeoutError), reader:
        reader.recv(0.01)
    assert all_stored(server, durable="d") == []


def test_a_durable_subscription_saves_its_place_at_exit(server):
    forward(server, deltas(1, 3))
    code = """
        import sys
        from pyobserver.integrations import nats
        subscription = nats.subscribe(sys.argv[1], "chat", "oldest", durable="d")
        subscription.recv(20)
    """
    assert run_python(code, server.url).stderr == ""
    assert all_stored(server, durable="d") == deltas(2, 3)


def test_a_durable_subscription_saves_its_place_while_it_waits(server):
    async def revision(js):
        return (await (await js.key_value("pyobserver")).get("chat.reader.d")).revision

    forward(server, deltas(1, 3))
    with subscribe(server.url, "chat", "oldest", durable="d") as first:
        take(first, 3)
        wait_until(lambda: first.recv_batch(timeout=0.2) or server.jetstream(revision) > 1)
        assert all_stored(server, durable="d") == []


def test_what_the_stream_dropped_before_it_was_read_is_missed(server):
    forward(server, deltas(1, 5), max_bytes=1 << 16)
    subscribe(server.url, "chat", durable="d").close()
    forward(server, *(deltas(seq, seq, text=noise(10_000)) for seq in range(6, 51)))
    with subscribe(server.url, "chat", durable="d", follow=False) as subscription:
        events = list(subscription)
    assert events[0].missed == events[0].seq - 6 > 0
    assert len(events) + subscription.missed == 45
    assert all_stored(server)[0].missed == 0


def test_a_purged_tail_is_counted_too(server):
    forward(server, deltas(1, 1))
    subscribe(server.url, "chat", durable="d").close()
    forward(server, deltas(2, 2), deltas(3, 3))
    server.jetstream(lambda js: js.purge_stream("pyobserver_chat"))
    with subscribe(server.url, "chat", durable="d", follow=False) as subscription:
        assert list(subscription) == []
    assert subscription.orphaned == 2


def test_a_reader_ends_though_the_last_message_was_deleted(server):
    forward(server, deltas(1, 1), deltas(2, 2))
    server.jetstream(lambda js: js.delete_msg("pyobserver_chat", 2))
    with subscribe(server.url, "chat", "oldest", follow=False) as subscription:
        assert list(subscription) == deltas(1, 1)
    assert subscription.orphaned == 1


@pytest.mark.parametrize("keeps_its_store", [True, False])
def test_both_ends_outlast_a_restart_of_the_server(server, keeps_its_store):
    with Forwarder(server.url, "chat") as forwarder, subscribe(server.url, "chat") as subscription:
        forwarder.send(deltas(1, 3))
        assert take(subscription, 3) == deltas(1, 3)
        assert forwarder.flush(20)
        server.kill()
        forwarder.send(deltas(4, 6))
        assert not forwarder.flush(0.1)
        if not keeps_its_store:
            shutil.rmtree(server.store)
        server.start()
        assert take(subscription, 3) == deltas(4, 6)
        assert subscription.missed == 0


def test_closing_says_so_if_events_were_not_stored(server):
    forwarder = Forwarder(server.url, "chat")
    forwarder.send(deltas(1, 1))
    forwarder.flush()
    server.kill()
    forwarder.send(deltas(2, 2))
    with pytest.raises(HubError, match="did not confirm"):
        forwarder.close(0.1)


def test_a_slow_reader_holds_a_bounded_amount_and_loses_nothing(server):
    events = deltas(1, 60, text=noise(800_000))
    forward(server, events)
    with subscribe(server.url, "chat", "oldest") as subscription:
        fetcher = subscription._reading._fetcher
        wait_until(fetcher._is_full)
        assert subscription.recv_batch(1) == events[:1]
        assert fetcher._bytes_in < 13 << 20 < server.stream().state.bytes
        assert take(subscription, 59) == events[1:]


def test_damaged_and_foreign_messages_are_counted_and_passed_over(server, caplog):
    async def spoil(js):
        await js.publish("pyobserver.chat.p", b"junk", headers=wire.Label(1, 4).headers())
        await js.publish("pyobserver.chat.other", b"hello")

    forward(server, deltas(1, 1))
    server.jetstream(spoil)
    forward(server, deltas(5, 5))
    with subscribe(server.url, "chat", "oldest", follow=False) as subscription:
        assert numbers(subscription) == [(1, 0), (5, 0)]
    assert subscription.missed == 4
    assert "skipped message 2" in caplog.text


def test_async_reading_yields_to_the_loop_and_survives_cancelling(server):
    async def read():
        async with await asubscribe(server.url, "chat") as subscription:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(subscription.arecv(), 0.01)
            await asyncio.to_thread(forward, server, deltas(1, 20_000))
            events, turns = [await subscription.arecv(20)], []
            asyncio.get_running_loop().call_soon(lambda: turns.append(len(events)))
            async for seen in subscription:
                events.append(seen)
                if seen.seq == 20_000:
                    subscription.close()
            return events, turns

    events, [turn] = asyncio.run(read())
    assert events == deltas(1, 20_000)
    assert turn < 20_000


def test_closing_from_another_thread_ends_iteration_and_the_thread(server):
    before = set(threading.enumerate())
    subscription = subscribe(server.url, "chat")
    closer = threading.Timer(0.05, subscription.close)
    closer.start()
    assert list(subscription) == []
    closer.join()
    subscription.close()
    with pytest.raises(HubClosed):
        subscription.recv()
    assert set(threading.enumerate()) <= before


def test_mistakes_are_named(server):
    with pytest.raises(HubNotFound, match="no bridge has forwarded 'chat'"):
        all_stored(server)
    with pytest.raises(ValueError, match="start must be"):
        subscribe(server.url, "chat", "yesterday")
    with pytest.raises(ValueError, match="has no path"):
        subscribe(f"{server.url}/chat", "chat")
    with pytest.raises(TypeError, match="'durible' is no option"):
        subscribe(server.url, "chat", durible="d")


@pytest.mark.parametrize(
    ("kinds", "stamps"),
    [
        pytest.param("custom", [(1, 0), (10, 8), (12, 0)], id="past a filter"),
        pytest.param(None, [(1, 0), (2, 8)], id="lost before it was numbered"),
    ],
)
def test_a_durable_subscription_that_stops_before_a_loss_is_told_it_exactly(server, kinds, stamps):
    events = [deltas(seq, seq)[0].__replace__(missed=missed) for seq, missed in stamps]
    for place in (0, -1):
        events[place] = events[place].__replace__(event=CustomContext("wanted", None))
    forward(server, events)
    with subscribe(server.url, "chat", "oldest", kinds=kinds, durable="d") as first:
        assert numbers(take(first, 1)) == [(1, 0)]
    assert numbers(all_stored(server, kinds=kinds, durable="d")) == [(events[-1].seq, 8)]


@pytest.mark.parametrize("wanted", [deltas(3, 3)[0], deltas(9, 9)[0], lost()])
def test_an_event_that_comes_again_tells_of_the_same_loss(server, wanted):
    unwanted = ObservedEvent(CustomContext("x", None), "p", 2, 0, missed=1)
    forward(server, [unwanted], [wanted.__replace__(missed=5)])
    reader = subscribe(server.url, "chat", "oldest", kinds="text.delta", durable="d")
    assert reader.recv(20).missed == 6
    with pytest.raises(ZeroDivisionError), reader:
        raise ZeroDivisionError
    assert numbers(all_stored(server, kinds="text.delta", durable="d")) == [(wanted.seq, 6)]
