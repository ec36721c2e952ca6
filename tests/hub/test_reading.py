import asyncio
import os
import signal
import threading
import time

import psutil
import pytest

from pyobserver import (
    CustomContext,
    EventKind,
    HubClosed,
    HubNotFound,
    TextDeltaContext,
    aattach,
    attach,
    deliver,
    list_hubs,
)
from pyobserver.hub import roster
from pyobserver.testing import EventLog
from tests.hub.helpers import drain, numbers, publish
from tests.samples import EVERY_KIND
from tests.support import require, run_python, wait_until


def test_now_starts_at_the_call_and_oldest_at_the_oldest_held(open_hub):
    hub, turn = open_hub()
    publish(turn, range(5))
    now, oldest = attach("chat"), attach("chat", start="oldest")
    publish(turn, [5])
    hub.close()
    assert (numbers(now), numbers(oldest)) == ([5], [*range(6)])
    assert now.missed == oldest.missed == 0


def test_a_slow_reader_gets_each_event_or_its_count(open_hub):
    hub, turn = open_hub(64)
    sub, events = hub.subscribe(), []
    for start in range(0, 100_000, 100):
        publish(turn, range(start, start + 100))
        events += sub.recv_batch(10)
    hub.close()
    events += sub
    assert len(events) + sub.missed == 100_000
    assert numbers(events) == [seen.seq - 1 for seen in events]
    steps = zip([0, *(seen.seq for seen in events)], events, strict=False)
    assert all(seen.seq == before + seen.missed + 1 for before, seen in steps)


def test_empty_is_not_closed(open_hub):
    hub, turn = open_hub()
    sub = hub.subscribe()
    assert (sub.try_recv(), sub.recv_batch(timeout=0.01)) == (None, [])
    assert len(sub.recv_columns(timeout=0)) == 0
    with pytest.raises(TimeoutError):
        sub.recv(0.01)
    turn.text("1")
    hub.close()
    assert numbers([sub.recv()]) == [1]
    for receive in sub.recv, sub.try_recv, sub.recv_batch, sub.recv_columns, hub.subscribe:
        with pytest.raises(HubClosed):
            receive()
    for receive in sub.arecv, sub.arecv_batch:
        with pytest.raises(HubClosed):
            asyncio.run(receive())


def test_under_a_filter_losses_of_every_kind_ride_on_the_next_event(open_hub):
    hub, turn = open_hub(4)
    sub = hub.subscribe(kinds=[EventKind.CUSTOM])
    publish(turn, range(10))
    assert (sub.try_recv(), sub.missed) == (None, 6)
    turn.emit(CustomContext("n", 1))
    assert [(seen.seq, seen.missed) for seen in drain(sub)] == [(11, 6)]


def test_deliver_reports_a_loss_that_no_event_carries(open_hub):
    hub, turn = open_hub(4)
    sub = hub.subscribe(kinds="custom")
    publish(turn, range(10))
    hub.close()
    deliver(sub, log := EventLog())
    assert (log.events, log.missed) == ([], 6)


def test_a_run_filter_and_a_kind_filter_that_sees_sub_agents(open_hub):
    hub, turn = open_hub()
    by_run, by_kind = hub.subscribe(run_id=turn.run.id), hub.subscribe(kinds={"text.delta"})
    with turn.run.host.run(parent=turn.run) as child:
        publish(child.turn(), [1])
    publish(turn, [2])
    assert [seen.event for seen in drain(by_run)] == [TextDeltaContext(0, "2")]
    assert [seen.event.delta for seen in drain(by_kind)] == ["1", "2"]


def test_more_runs_than_the_cache_of_names_holds(open_hub):
    hub, turn = open_hub()
    sub = hub.subscribe()
    run_ids = [f"{'é' * (number % 2)}run-{number % 5000}" for number in range(12_000)]
    for run_id in run_ids:
        turn.emit(TextDeltaContext(0, "", run_id=run_id))
    assert [seen.run_id for seen in drain(sub)] == run_ids


def test_another_process_resumes_from_a_cursor(open_hub):
    hub, turn = open_hub()
    with hub.subscribe() as sub:
        publish(turn, range(10))
        sub.recv_batch(4)
    code = """
        import sys, pyobserver
        sub = pyobserver.attach("chat", start=sys.argv[1])
        print(*(seen.event.delta for seen in sub.recv_batch()), sub.missed)
    """
    done = run_python(code, sub.cursor)
    assert (done.stdout.split(), done.stderr) == ([*"456789", "0"], "")


def test_a_cursor_counts_what_was_overwritten_or_removed_since(open_hub):
    hub, turn = open_hub(4)
    early, early_turn = open_hub()
    with hub.subscribe() as sub:
        publish(early_turn, range(2))
        drain(sub)
    publish(early_turn, range(3))
    early.close()
    late, late_turn = open_hub()
    publish(late_turn, range(20))
    late.close()
    publish(turn, range(10))
    resumed = attach("chat", start=sub.cursor)
    assert (numbers(drain(resumed)), resumed.missed) == ([6, 7, 8, 9], 3 + 20 + 6)


def test_a_cursor_from_before_a_restart_reads_the_new_hub_from_its_start(open_hub, caplog):
    hub, _ = open_hub()
    with hub, hub.subscribe() as sub:
        cursor = sub.cursor
    publish(open_hub()[1], [1])
    assert numbers(drain(attach("chat", start=cursor))) == [1]
    assert "was restarted" in caplog.text


def test_a_bad_start_is_refused(open_hub):
    hub, _ = open_hub()
    cursor = hub.subscribe().cursor
    for name, start, words in [
        ("chat", "latest", "must be"),
        ("other", cursor, "from the hub 'chat'"),
        ("chat", cursor + "9", "ahead of the hub"),
    ]:
        with pytest.raises(ValueError, match=words):
            attach(name, start=start)


def test_a_missing_hub_lists_those_that_exist(open_hub):
    open_hub()
    with pytest.raises(HubNotFound, match=r"no hub named 'chta'.*hubs there: 'chat'"):
        attach("chta", timeout=0.05)


def test_list_hubs_and_waiting_for_subscribers(open_hub):
    hub, turn = open_hub(9)
    publish(turn, range(3))
    assert not hub.wait_for_subscribers(timeout=0.01)
    with attach("chat"), attach("absent", follow=True):
        assert hub.wait_for_subscribers()
        assert not hub.wait_for_subscribers(2, timeout=0)
        [info] = list_hubs()
    [producer] = info.producers
    assert (info.name, info.subscribers) == ("chat", 1)
    assert (producer.pid, producer.state, producer.published) == (os.getpid(), "live", 3)


def test_columns_hold_what_objects_would(open_hub):
    hub, turn = open_hub(3000)
    by_object, by_column = hub.subscribe(), hub.subscribe()
    publish(turn, range(3000))
    for ctx in EVERY_KIND:
        turn.emit(ctx)
    events, columns = drain(by_object), by_column.recv_columns()
    assert [columns.event(row) for row in range(len(columns))] == events
    assert columns.seq.tolist() == [seen.seq for seen in events]
    assert columns.turn.tolist() == [-1 if seen.turn is None else seen.turn for seen in events]
    assert [columns.kinds[code] for code in columns.kind] == [seen.kind for seen in events]
    assert columns.missed.sum() == by_column.missed == len(EVERY_KIND)


def test_arrow_takes_the_deltas_without_a_copy(open_hub):
    pa = require("pyarrow")
    hub, turn = open_hub()
    sub = hub.subscribe()
    for delta in "a", "", "日本🙂", "x\udc00\ud800y":
        turn.text(delta)
    turn.usage(1, 2)
    columns = sub.recv_columns()
    buffers = pa.py_buffer(columns.offsets), pa.py_buffer(columns.deltas)
    array = pa.StringArray.from_buffers(len(columns), *buffers)
    array.validate(full=True)
    assert array.to_pylist() == ["a", "", "日本🙂", "x\ufffd\ufffdy", ""]


def test_async_iteration_lets_the_loop_run_under_load(open_hub):
    hub, turn = open_hub()

    async def main():
        sub, ticks = await aattach("chat"), []
        publish(turn, range(200))
        hub.close()
        async with sub:
            async for seen in sub:
                time.sleep(0.0005)
                asyncio.get_running_loop().call_soon(ticks.append, seen)
                assert seen.seq - len(ticks) < 10
        return len(ticks)

    assert asyncio.run(main()) > 190


def test_cancelling_an_async_wait_loses_nothing(open_hub):
    hub, turn = open_hub()
    sub = hub.subscribe()

    async def main():
        events = []
        for number in range(100):
            waiting = asyncio.create_task(sub.arecv())
            await asyncio.sleep(number % 3 / 1000)
            publish(turn, [number])
            for _ in range(number % 4):
                await asyncio.sleep(0)
            if waiting.cancel():
                await asyncio.wait([waiting])
            else:
                events.append(waiting.result())
        return events + await sub.arecv_batch(timeout=0)

    assert numbers(asyncio.run(main())) == [*range(100)]
    sub.close()
    wait_until(lambda: "pyobserver-wait" not in [thread.name for thread in threading.enumerate()])


@pytest.mark.parametrize("poll_interval", [None, 0.01])
def test_closing_from_another_thread_ends_a_wait(open_hub, poll_interval):
    sub = open_hub()[0].subscribe(poll_interval=poll_interval)
    threading.Timer(0.05, sub.close).start()
    assert list(sub) == []


def test_threads_share_a_hub_and_a_subscription(open_hub):
    hub, turn = open_hub()
    sub, shares = hub.subscribe(), [[], [], []]

    def emit(start):
        for number in range(start, start + 3000):
            turn.emit(CustomContext("n", {number})) if number % 2 else turn.text("")

    readers = [threading.Thread(target=share.extend, args=[sub]) for share in shares]
    writers = [threading.Thread(target=emit, args=[start]) for start in range(0, 12_000, 3000)]
    for thread in readers + writers:
        thread.start()
    for thread in writers:
        thread.join()
    hub.close()
    for thread in readers:
        thread.join()
    assert sorted(seen.seq for share in shares for seen in share) == [*range(1, 12_001)]


@pytest.mark.parametrize(
    "wait", ["sub.recv()", "list(sub)", "sub.recv_columns()", "asyncio.run(sub.arecv())"]
)
def test_a_waiting_reader_uses_almost_no_cpu_and_answers_ctrl_c(open_hub, start_process, wait):
    hub, turn = open_hub()
    reader = start_process(f"""
        import asyncio, numpy, pyobserver, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sub = pyobserver.attach("chat")
        try:
            print("waiting", flush=True)
            while True:
                {wait}
        except KeyboardInterrupt:
            print("interrupted")
    """)
    reader.stdout.readline()
    process = psutil.Process(reader.pid)
    time.sleep(0.1)
    before = sum(process.cpu_times()[:2])
    time.sleep(0.4)
    for _ in range(20):
        turn.text("a")
        time.sleep(0.02)
    assert sum(process.cpu_times()[:2]) - before < 0.1
    reader.send_signal(signal.SIGINT)
    assert reader.communicate(timeout=20)[0] == "interrupted\n"
    assert not hub.wait_for_subscribers(timeout=0)


def test_try_recv_finds_a_match_behind_any_number_of_filtered_events(open_hub):
    hub, turn = open_hub(1 << 20, arena_bytes=32 << 20)
    sub = hub.subscribe(kinds="usage")
    turn.run.host.text_batch([turn] * 600_000, ["a"] * 600_000)
    turn.usage(1, 2)
    assert sub.try_recv().seq == 600_001


def test_deliver_reports_the_losses_that_resuming_a_cursor_found(open_hub):
    hub, _ = open_hub()
    with hub.subscribe() as sub:
        gone, turn = open_hub()
    publish(turn, range(20))
    gone.close()
    resumed = attach("chat", start=sub.cursor)
    hub.close()
    deliver(resumed, log := EventLog())
    assert log.missed == 20


def test_a_signal_handler_may_close_it_in_the_middle_of_housekeeping(open_hub, monkeypatch):
    sub = open_hub()[0].subscribe()
    open_hub()
    listing = roster.files_of
    monkeypatch.setattr(roster, "files_of", lambda address: sub.close() or listing(address))
    assert list(sub) == []


def test_a_finalizer_cannot_close_it_in_the_middle_of_decoding():
    code = """
        import gc
        from pyobserver import *

        class Closer:
            def __del__(self):
                sub.close()

        hub = EventHub()
        for threshold in range(1, 30):
            sub = hub.subscribe()
            for _ in range(40):
                hub.on_text_delta(TextDeltaContext(0, "a\\udc00", run_id="r\\udc00"))
            sub.recv()
            gc.collect()
            closer = Closer()
            closer.cycle = closer
            del closer
            gc.set_threshold(threshold)
            assert all(seen.run_id == "r\\udc00" for seen in sub._take_batch(39))
            gc.collect()
    """
    assert run_python(code, env=os.environ | {"PYTHONMALLOC": "debug"}).stderr == ""
