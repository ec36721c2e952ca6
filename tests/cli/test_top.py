import asyncio
import logging
import os
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pyobserver as po
from pyobserver.cli.demo.agent import run_agent
from pyobserver.cli.sources import Source
from pyobserver.cli.top import board as board_module
from pyobserver.cli.top.board import Board
from pyobserver.cli.top.feed import BoardFeed
from tests.cli.helpers import Output, stamped, write_ledger
from tests.cli.test_tail import HARMFUL, NASTY, one_of_each_kind
from tests.support import require, wait_until


@pytest.fixture
def watch(monkeypatch):
    """Run an async scenario, which gets a `Screen`, against the dashboard."""
    require("textual")
    from pyobserver.cli.top.dashboard import Dashboard

    monkeypatch.setattr("pyobserver.cli.top.dashboard._REFRESH_S", 0.3)

    async def play(source, scenario, size):
        with source.open(follow=True) as events, BoardFeed(events) as feed:
            async with Dashboard(source, feed).run_test(size=size) as pilot:
                await scenario(Screen(pilot))
        assert feed.error is None

    def watch(text, scenario, size=(140, 44)):
        asyncio.run(play(Source.parse(str(text)), scenario, size))

    return watch


class Screen:
    def __init__(self, pilot):
        self.press, self._app = pilot.press, pilot.app

    def text(self, pane):
        widget = self._app.query_one(f"#{pane}")
        lines = widget.render_lines(widget.region.reset_offset)
        return " ".join(" ".join(line.text for line in lines).split())

    async def shows(self, pane, *parts, without=None):
        deadline = time.monotonic() + 40
        while time.monotonic() < deadline:
            text = self.text(pane)
            if all(part in text for part in parts) and (without is None or without not in text):
                return text
            await asyncio.sleep(0.05)
        raise AssertionError(f"{parts} is not in {text!r}")


def test_it_shows_producers_runs_calls_and_rates(watch):
    async def scenario(screen):
        run_agent(host, speed=100)
        await screen.shows("summary", "missed 0", "runs 1 (0 live)", "tool calls 3", "denied 1")
        await screen.shows("producers", f"{os.getpid()} live", "%", " MB")
        await screen.shows("runs", "done 3 47")
        await screen.shows("tool-calls", "write_file confirmed ok", "delete_file denied refused")
        await screen.shows("stream", "I may not delete files")
        await screen.shows("rates", " 0 tokens/s", without="peak 0")

    host = po.ObserverHost()
    with po.EventHub(name="chat") as hub:
        host.register(hub)
        watch("chat", scenario)


def test_it_shows_a_journal_and_follows_it(watch):
    async def scenario(screen):
        await screen.shows("summary", "runs 1 (0 live)", "tool calls 3")
        run_agent(host, speed=1000)
        await screen.shows("summary", "missed 0", "runs 2 (0 live)", "tool calls 6")

    host = po.ObserverHost()
    with po.EventHub(journal="runs") as hub:
        host.register(hub)
        run_agent(host, speed=1000)
        watch("./runs", scenario)


def test_every_pane_shows_rows_on_a_terminal_of_80_by_24(watch):
    async def scenario(screen):
        run_agent(host, speed=100)
        await screen.shows("producers", f"{os.getpid()} live", " MB")
        await screen.shows("runs", "done")
        await screen.shows("tool-calls", "delete_file denied")

    host = po.ObserverHost()
    with po.EventHub(name="chat") as hub:
        host.register(hub)
        watch("chat", scenario, size=(80, 24))


def test_a_run_is_not_live_once_its_producer_has_closed(watch):
    async def scenario(screen):
        host.emit(po.RunStartContext(run_id="left"))
        await screen.shows("runs", "left live")
        hub.close()
        await screen.shows("runs", "left lost")
        await screen.shows("summary", "(0 live)")

    host = po.ObserverHost()
    with po.EventHub(name="chat") as hub:
        host.register(hub)
        watch("chat", scenario)


def test_a_warning_of_the_source_is_on_the_screen(watch, tmp_path):
    async def scenario(screen):
        logging.getLogger("pyobserver").warning("NATS at %s: closed", "[/x]\x1b")
        await screen.shows("summary", "NATS at [/x]\\x1b: closed")

    watch(write_ledger(tmp_path, stamped(po.TextDeltaContext(0, "Hello"))), scenario)


def test_lost_producers_stay_counted_when_they_are_forgotten():
    board = Board()
    board.add_events(po.ObservedEvent(po.ProducerLostContext(n), str(n), 0, 1) for n in range(500))
    assert len(board.producers) < board.lost_producers == 500


def test_a_chosen_run_stays_chosen_as_others_come(watch, tmp_path):
    def say(run_id):
        po.deliver(stamped(po.TextDeltaContext(0, f"[b]{run_id} speaks", run_id=run_id)), ledger)

    async def scenario(screen):
        await screen.shows("stream", "[b]two speaks")
        await screen.press("down")
        await screen.shows("stream", "one speaks")
        say("three")
        await screen.shows("runs", "three")
        assert "one speaks" in screen.text("stream")
        await screen.press("up")
        await screen.shows("stream", "two speaks")
        await screen.press("n")
        say("four")
        await screen.shows("stream", "four speaks")

    with po.EventLedgerObserver(tmp_path) as ledger:
        say("one")
        say("two")
        watch(tmp_path, scenario)


def test_users_text_is_neither_markup_nor_control(watch, tmp_path):
    async def scenario(screen):
        await screen.shows("summary", "[/oops]")
        for pane in "summary", "producers", "runs", "stream", "stream-pane", "tool-calls":
            assert not HARMFUL.search(screen.text(pane))

    events = stamped(*one_of_each_kind(f"[/oops]{NASTY}"), producer=NASTY)
    watch(write_ledger(tmp_path, events), scenario)


def test_in_a_flood_keys_work_and_every_event_is_counted_or_missed(watch, start_process):
    flood = """
        import os, select, sys, pyobserver as po
        host, count = po.ObserverHost(), 4
        host.register(po.EventHub(4096, name="chat"))
        turns = [host.run(run_id=name).turn() for name in ("first", "second")] * 500
        while not select.select([sys.stdin], [], [], 0.0005)[0]:
            host.text_batch(turns, ["tick ", "tock "] * 500)
            count += 1000
        print(count, flush=True)
        os._exit(1)
    """

    async def scenario(screen):
        producer = start_process(flood)
        await screen.shows("runs", "first live", "second live")
        before = "tick tick" in await screen.shows("stream", "ck t")
        await screen.press("down")
        await screen.shows("stream", "tock tock" if before else "tick tick")
        producer.stdin.close()
        published = int(producer.stdout.readline())
        words = (await screen.shows("summary", "lost producers 1")).replace(",", "").split()
        missed, events = (int(words[words.index(name) + 1]) for name in ("missed", "events"))
        assert missed + events == published + 1
        await screen.shows("runs", "first lost", "second lost")

    watch("chat", scenario)


def test_it_runs_on_a_real_terminal_and_refuses_a_pipe(cli, start_cli, terminal, tmp_path):
    require("textual")
    path = write_ledger(tmp_path, stamped(po.TextDeltaContext(0, "Hello")))
    assert "needs a terminal" in cli("top", path).err
    ours, theirs = terminal
    process = start_cli("top", path, stdin=theirs, stdout=theirs, stderr=theirs)
    output = Output(ours)
    output.until("Hello")
    os.write(ours, b"q")
    output.until("\x1b[?1049l")  # back to the normal screen
    assert process.wait(60) == 0


def test_it_ends_when_its_terminal_goes_without_a_signal(start_cli, tmp_path):
    require("textual")
    path = write_ledger(tmp_path, stamped(po.TextDeltaContext(0, "Hello")))
    ours, theirs = os.openpty()
    with open(ours, "rb"), open(theirs, "rb"):
        process = start_cli("top", path, stdin=theirs, stdout=theirs, stderr=theirs)
        Output(ours).until("Hello")
    wait_until(lambda: process.poll() is not None)


_RUNS, _TURNS = st.sampled_from("abc"), st.integers(0, 1)
_EVENTS = st.one_of(
    st.builds(po.TextDeltaContext, _TURNS, st.text(max_size=4), run_id=_RUNS),
    st.builds(po.ThinkingDeltaContext, _TURNS, st.text(max_size=4), run_id=_RUNS),
    st.builds(po.TurnStartContext, _TURNS, run_id=_RUNS),
    st.builds(po.RunEndContext, st.booleans(), run_id=_RUNS),
)


@given(st.lists(st.tuples(_EVENTS, st.sampled_from([0, 0, 0, 5])), max_size=40), st.integers(1, 50))
def test_columns_and_events_give_the_same_board(events, rows):
    envelopes = stamped(*(event for event, _ in events), step_ms=300)
    by_events, by_columns = Board(), Board()
    with po.EventHub(64) as hub, hub.subscribe() as objects, hub.subscribe() as arrays:
        po.deliver(
            (s.__replace__(missed=n) for s, (_, n) in zip(envelopes, events, strict=True)), hub
        )
        by_events.add_events(objects.recv_batch(timeout=0))
        while len(columns := arrays.recv_columns(rows, 0)):
            by_columns.add_columns(columns)
    assert by_columns.events == len(events)
    assert list(by_columns.runs.items()) == list(by_events.runs.items())
    assert by_columns.producers == by_events.producers
    assert by_columns.token_rates(is_live=False) == by_events.token_rates(is_live=False)


def test_the_board_forgets_ended_runs_first_and_old_text(monkeypatch):
    monkeypatch.setattr(board_module, "MAX_RUNS", 5)
    board = Board()
    chatter = [po.TextDeltaContext(0, "x" * 999, run_id="long")] * 50
    ends = [po.RunEndContext(True, run_id=str(number)) for number in range(500)]
    board.add_events(stamped(*chatter, *ends))
    assert list(board.runs) == ["long", "496", "497", "498", "499"]
    assert sum(len(text) for _, text, _ in board.runs["long"].pieces) == board_module.KEPT_CHARS


def test_a_run_that_starts_again_under_its_id_is_live_and_is_kept_as_such(monkeypatch):
    monkeypatch.setattr(board_module, "MAX_RUNS", 5)
    board, start = Board(), po.RunStartContext(run_id="again")
    ends = [po.RunEndContext(True, run_id=str(number)) for number in range(20)]
    board.add_events(stamped(start, po.RunEndContext(False, run_id="again"), start, *ends))
    assert board.runs["again"].state.outcome == "running"
