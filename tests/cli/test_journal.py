"""Journals on the command line."""

import json
import os
import time

import pytest

import pyobserver as po
from pyobserver.cli.demo.agent import run_agent
from pyobserver.cli.demo.consumer import KilledConsumer
from pyobserver.cli.errors import UserError
from pyobserver.cli.sources import Source
from tests.cli.helpers import Output, run_process, stamped, write_ledger
from tests.cli.test_tail import one_of_each_kind
from tests.support import shared


def host_of(hub):
    host = po.ObserverHost()
    host.register(hub)
    return host


def say(hub, count):
    po.deliver(stamped(*[po.TextDeltaContext(0, "x", run_id="r")] * count), hub)


@pytest.fixture
def events(tmp_path):
    """What the journal `runs` holds."""
    with po.EventHub() as hub, hub.subscribe() as live:
        run_agent(host_of(hub), 1000)
        # A ledger keeps no nanoseconds, so these times are round.
        given = stamped(*[seen.event for seen in live.recv_batch()])
    with po.EventHub(journal="runs") as hub:
        po.deliver(given, hub)
    return given


def test_tail_turns_a_journal_into_a_ledger_that_reads_back_whole(cli, tmp_path):
    given = stamped(*one_of_each_kind("a\n\x1b\udc00é"))
    with po.EventHub(journal="runs") as hub:
        po.deliver(given, hub)
    (tmp_path / "out.jsonl").write_text(cli("tail", "runs", "--json").out, encoding="utf-8")
    expected = list(po.read_ledger(write_ledger(tmp_path, given)))
    assert list(po.read_ledger("out.jsonl", strict=True)) == expected
    assert len(expected) == len(given)


@pytest.mark.parametrize("command", ["stats", "audit", "tail", "runs"])
@pytest.mark.parametrize("narrow", [False, True])
def test_a_command_says_of_a_journal_what_it_says_of_a_ledger(
    cli, events, tmp_path, command, narrow
):
    options = ["--json", *["--run", events[0].run_id[:8]] * (narrow and command != "runs")]
    of_ledger = cli(command, write_ledger(tmp_path, events), *options)
    assert (of_ledger.code, bool(of_ledger.out)) == (0, True)
    assert cli(command, "runs", *options) == of_ledger


def test_tail_starts_at_a_cursor_or_now(cli, events):
    with po.read_events("runs") as reader:
        reader.recv_batch(10)
    assert len(cli("tail", "runs", "--json", "--start", reader.cursor).rows) == len(events) - 10
    assert cli("tail", "runs", "--json", "--start", "now").rows == []


@pytest.mark.parametrize("line", ["./later", "./later --strict", "later"])
def test_a_followed_path_may_turn_out_to_be_a_journal(start_cli, line):
    tail = start_cli("tail", "-f", *line.split())
    Output(tail.stderr.fileno()).until("waiting")
    with po.EventHub(journal="later") as hub, host_of(hub).run() as run:
        run.turn().text("at last")
    Output(tail.stdout.fileno()).until("at last")


@pytest.mark.parametrize("strict", [False, True])
def test_a_journal_that_appears_after_its_path_was_located_is_read(strict):
    source = Source.parse("./later")
    with po.EventHub(journal="later") as hub:
        say(hub, 1)
    with po.read_events(source, follow=True) as reader:
        assert reader.recv(20).kind == "text.delta"
    with source.open(follow=True, strict=strict) as events:
        assert events.reader.recv(20).kind == "text.delta"


@pytest.mark.parametrize("narrow", [{"run_id": "r"}, {"since": 0}])
def test_a_filter_reaches_back_from_a_hub_into_its_journal(narrow):
    with po.EventHub(64, name="chat", journal="runs") as hub:
        say(hub, 1000)
        events = Source.parse("chat").open(**narrow)
    with events:
        assert len(list(events)) == 1000


@pytest.mark.parametrize("catch_up", [True, False])
def test_a_lapped_command_catches_up_unless_it_is_to_skip(catch_up):
    with po.EventHub(64, name="chat", journal="runs") as hub:
        events = Source.parse("chat").open(catch_up=catch_up)
        say(hub, 1000)
    with events:
        assert len(list(events)) == (1000 if catch_up else 64)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("tail runs --start journal:1:00000000", "cut or changed"),
        ("tail runs --start yesterday", "cursor"),
        ("ls .", "there is no journal"),
        ("ls runs --forget nobody", "no consumer 'nobody'"),
        ("ls runs --forget ../x", "cannot name a consumer"),
        ("ls runs --forget busy", "live reader"),
        ("feed - --journal /dev/null/x", "/dev/null/x"),
    ],
)
def test_bad_input_gets_one_line(cli, events, line, cause):
    with po.read_events("runs", consumer="busy"):
        code, out, err = cli(*line.split())
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert cause in err


def test_a_journal_is_not_replayed_into_itself(cli, events):
    code, _, err = cli("replay", "runs", "--journal", "./runs/")
    assert (code, "into itself" in err) == (2, True)


@pytest.mark.parametrize("line", ["tail", "stats", "runs", "audit"])
def test_strict_fails_on_a_damaged_block(cli, events, tmp_path, line):
    assert cli(line, "runs", "--strict").code == 0
    damage_a_block(tmp_path / "runs")
    assert cli(line, "runs").code == 0
    code, _, err = cli(line, "runs", "--strict")
    assert (code, "the journal is damaged" in err) == (1, True)


def damage_a_block(folder):
    [part] = folder.glob("*.journal")
    stored = bytearray(part.read_bytes())
    stored[600] ^= 0xFF
    part.write_bytes(stored)


def test_a_ledger_that_tail_makes_keeps_a_loss_at_the_end(cli, tmp_path):
    with po.EventHub(journal="runs") as hub:
        say(hub, 50)
    damage_a_block(tmp_path / "runs")
    (tmp_path / "out.jsonl").write_text(cli("tail", "runs", "--json").out, encoding="utf-8")
    rows = list(po.read_ledger("out.jsonl"))
    assert sum(seen.missed + (seen.kind == "text.delta") for seen in rows) == 50


def of_version_2(stored):
    """The start of a journal's file is a magic number, a CRC-32C of the rest and a version."""
    rest, crc = (2).to_bytes(4, "little") + stored[16:256], 0xFFFFFFFF
    for byte in rest:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return (stored[:8] + (crc ^ 0xFFFFFFFF).to_bytes(4, "little") + rest) * 2 + stored[512:]


@pytest.mark.parametrize("line", ["tail", "stats", "audit", "ls", "replay --hub h"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [(of_version_2, "has journal format 2"), (lambda _: b"notes", "is not a file of a journal")],
)
def test_files_that_we_cannot_read_get_one_line(events, tmp_path, line, change, cause):
    for path in (tmp_path / "runs").iterdir():
        path.write_bytes(change(path.read_bytes()))
    done = run_process(*line.split(), "runs", timeout=30)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert cause in done.stderr


def test_ls_shows_how_far_behind_readers_and_consumers_are(cli):
    with po.EventHub(name="chat", journal="runs") as hub, hub.subscribe() as reader:
        turn = host_of(hub).run().turn()
        began = time.time()
        for _ in range(8):
            turn.text("x")
        with po.read_events("runs", consumer="billing") as billing:
            billing.recv_batch(3)
            billing.commit()
        [listed], lines = cli("ls", "--json").json, cli("ls").out.splitlines()
        reader.close()
    [reader], [consumer] = listed["readers"], listed["consumers"]
    assert (reader["pid"], reader["events_behind"]) == (os.getpid(), 10)
    assert (consumer["name"], consumer["events_behind"]) == ("billing", 7)
    assert 0 < consumer["seconds_behind"] <= time.time() - began
    assert listed["journal"] == os.path.abspath("runs")
    assert lines[4].split()[1::2] == [str(os.getpid()), "10"]
    assert lines[-1].split()[:3] == ["chat", "billing", "7"]


def test_ls_shows_a_ring_that_cannot_be_saved(cli, start_process):
    agent = start_process("""
        import sys, pyobserver as po
        host = po.ObserverHost()
        host.register(po.EventHub(name="chat", journal="runs"))
        host.run()
        print(flush=True)
        sys.stdin.read()
    """)
    agent.stdout.readline()
    agent.kill()
    agent.wait()
    os.rename("runs", "elsewhere")
    assert "unsaved" in cli("ls").out
    assert cli("ls", "--json").json[0]["producers"][0]["state"] == "unsaved"


def test_ls_shows_a_journal_and_forgets_a_consumer(cli, events):
    po.read_events("runs", consumer="billing").close()
    shown, text = cli("ls", "runs", "--json").json, cli("ls", "runs").out
    assert shown["events"] == shown["consumers"][0]["events_behind"] == len(events)
    assert (shown["first_ns"], shown["last_ns"]) == (events[0].time_ns, events[-1].time_ns)
    assert f"{len(events)} events in {shown['bytes']:,} bytes" in text
    assert text.splitlines()[-1].split()[:2] == ["billing", str(len(events))]
    assert cli("ls", "runs", "--forget", "billing", "--json").json["consumers"] == []
    assert cli("ls", "--forget", "billing").code == 2


def test_real_streams_come_out_of_a_journal_as_they_went_in(cli):
    folder = shared("streams")
    expected = [json.loads(line) for line in (folder / "expected.jsonl").read_bytes().splitlines()]
    files = [folder / case["file"] for case in expected]
    assert cli("feed", *files, "--journal", "runs", "--ledger", "fed", "--capacity", 256) == (
        0,
        "",
        "",
    )
    stored, fed = ([(one.seq, one.event) for one in po.read_events(at)] for at in ("runs", "fed"))
    assert stored == fed
    texts = {}
    for seen in po.read_events("runs", kinds=["run.start", "text.delta"]):
        texts[seen.run_id] = texts.get(seen.run_id, "") + getattr(seen.event, "delta", "")
    assert list(texts.values()) == [case["text"] for case in expected]


def test_replay_copies_between_ledgers_and_journals(cli, events, tmp_path):
    events[5] = events[5].__replace__(missed=3)
    for source, copy in (write_ledger(tmp_path, events), "one"), ("one", "two"):
        report = cli("replay", source, "--journal", copy, "--speed", "max", "--json").json
        assert (report["events"], report["missed"]) == (len(events), 3)
        assert list(po.read_events(copy)) == events


def test_the_demos_consumer_is_killed_and_has_every_token(events):
    done = run_process("demo", "--journal", "runs", "--speed", 1000, "--burst", 20_000, "--json")
    report = json.loads(done.stdout)
    deltas = po.read_events("runs", run_id=report["run_id"], kinds=["text.delta", "thinking.delta"])
    consumer, burst = report["consumer"], report["journal_burst"]
    assert 0 < consumer["tokens_before_the_kill"] < consumer["tokens"] == len(list(deltas))
    assert (burst["received"], burst["missed"]) == (20_000, 0)
    assert po.list_consumers("runs") == []


def test_the_demos_check_fails_if_a_token_is_missing():
    with po.EventHub(journal="runs") as hub, KilledConsumer("runs", 1, 2) as consumer:
        run = host_of(hub).run()
        run.turn().text("sent")
        consumer.after_token("sent")
        consumer.after_token("never sent")
        with pytest.raises(UserError, match="not the agent's"):
            consumer.check(run.id)
