"""Readers that are not our Python one: the C sources, the specification, and the last release."""

import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import pyobserver as po
from tests.evidence.toolchain import STRICT, program, run
from tests.hub import plain_reader
from tests.hub.helpers import PRODUCER, drain, publish
from tests.samples import EVERY_KIND
from tests.support import ROOT, doc_examples, python_command, released, run_python

INCLUDE = Path(po.get_include())


def compiled(source, output):
    flags = "-O1", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error", *STRICT
    run(program("cc"), *flags, f"-I{INCLUDE}", source, *INCLUDE.glob("*.c"), "-o", output)
    return output


@pytest.fixture(scope="module")
def read_hub(tmp_path_factory):
    return compiled(ROOT / "examples" / "read_hub.c", tmp_path_factory.mktemp("c") / "read_hub")


@pytest.fixture
def c_reader(read_hub, start_process):
    return lambda name="chat": start_process([read_hub, name], stderr=subprocess.PIPE)


def outcome(process):
    """Its lines as (producer, seq, missed, run, kind, payload, tokens), and its last words."""
    output, errors = process.communicate(timeout=60)
    rows = []
    for line in output.splitlines():
        raw = (one.encode().decode("unicode_escape").encode("latin-1") for one in line.split("\t"))
        producer, seq, missed, *rest = (one.decode() for one in raw)
        rows.append((producer, int(seq), int(missed), *rest))
    return rows, errors.strip()


def stop(process):
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)


def emit_all_forms(hub, turn):
    for event in EVERY_KIND[:-1]:
        turn.run.host.emit(event)
    turn.token("é", 5)
    turn.run.host.text_batch([turn], [""], logprobs=[-0.5, -2], counts=[2])
    hub.on_missed(2)
    hub.on_event(po.ObservedEvent(po.TextDeltaContext(1, "far", token_ids=[9]), "other", 7, 1, 3))


def test_the_c_reader_gets_what_a_subscription_gets(open_hub, c_reader):
    reader = c_reader()
    hub, turn = open_hub()
    hub.wait_for_subscribers(timeout=30)
    with hub.subscribe() as sub:
        emit_all_forms(hub, turn)
        hub.close()
        events = list(sub)
    rows, last_words = outcome(reader)
    assert [row[:5] for row in rows] == [
        (seen.producer, seen.seq, seen.missed, seen.run_id, seen.kind) for seen in events
    ]
    assert [row[5:] for row in rows[-3:]] == [
        ("é", "5:nan "),
        ("", "-1:-0.5 -1:-2 "),
        ("far", "9:nan "),
    ]
    assert json.loads(rows[0][5])["session_id"] == events[0].event.session_id
    assert (last_words, reader.returncode) == ("missed 3", 0)


def test_a_lapped_c_reader_counts_what_it_lost(open_hub, c_reader):
    hub, turn = open_hub(16)
    reader = c_reader()
    hub.wait_for_subscribers(timeout=30)
    stop(reader)
    hub.on_event(po.ObservedEvent(po.TextDeltaContext(0, "overwritten"), "other", 7, 1, 5))
    publish(turn, range(100))
    hub.close()
    reader.send_signal(signal.SIGCONT)
    rows, last_words = outcome(reader)
    assert [int(row[5]) for row in rows] == [*range(84, 100)]
    assert (rows[0][2], last_words) == (85, "missed 90")


def test_the_c_reader_merges_producers_and_tells_of_a_death(open_hub, c_reader):
    hub, turn = open_hub()
    reader = c_reader()
    hub.wait_for_subscribers(timeout=30)
    publish(turn, range(3))
    run_python(PRODUCER + "turn.text('closed')")
    dying = PRODUCER + "turn.text('died'); os.kill(os.getpid(), 9)"
    subprocess.run(python_command(dying))
    hub.close()
    rows, last_words = outcome(reader)
    by_producer = {row[0]: [one[5] for one in rows if one[0] == row[0]] for row in rows}
    [dead] = [row[0] for row in rows if row[4] == "producer.lost"]
    notice = f'{{"pid":{dead.partition("-")[0]}}}'
    assert sorted(by_producer.values()) == [["0", "1", "2"], ["closed"], ["died", notice]]
    assert last_words == "missed 0"


def test_a_stalled_c_reader_counts_the_rings_that_were_removed(open_hub, c_reader, monkeypatch):
    hub, _ = open_hub()
    reader = c_reader()
    hub.wait_for_subscribers(timeout=30)
    stop(reader)
    monkeypatch.setattr("pyobserver.hub.sweep.KEPT_RINGS", 2)
    monkeypatch.setattr("pyobserver.hub.sweep.KEPT_BYTES", 0)
    for number in range(5):
        other, turn = open_hub(16, arena_bytes=1024)
        publish(turn, [number] * 3)
        other.close()
    hub.close()
    reader.send_signal(signal.SIGCONT)
    rows, last_words = outcome(reader)
    assert ([row[5] for row in rows], last_words) == (["4"] * 3, "missed 12")


def test_a_c_reader_under_a_flood_accounts_for_every_event(open_hub, c_reader):
    hub, turn = open_hub(256)
    reader = c_reader()
    hub.wait_for_subscribers(timeout=30)
    for number in range(300_000):
        turn.token(str(number), number)
    hub.close()
    rows, last_words = outcome(reader)
    assert all((row[5], row[6]) == (str(row[1] - 1), f"{row[1] - 1}:nan ") for row in rows)
    assert [row[1] for row in rows] == list(itertools.accumulate(1 + row[2] for row in rows))
    assert last_words == f"missed {300_000 - len(rows)}"


def test_the_c_reader_names_what_is_wrong(open_hub, c_reader, hub_folder):
    assert "letters, digits" in outcome(c_reader("../chat"))[1]
    open_hub()
    [ring] = hub_folder.glob("*.ring")
    with ring.open("r+b") as file:
        os.pwrite(file.fileno(), b"\x63", 8)
    assert "has layout version 99" in outcome(c_reader())[1]
    assert not list(hub_folder.glob("*.reader"))
    hub_folder.chmod(0o755)
    assert "not this user's alone" in outcome(c_reader())[1]
    hub_folder.chmod(0o700)


def test_the_manuals_c_program_prints_the_text(open_hub, start_process, tmp_path):
    (tmp_path / "reader.c").write_text(*doc_examples("docs/ring.md", "c"))
    scripts = Path(sys.executable).parent
    environment = os.environ | {"PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}"}
    program("cc")
    run("sh", "-ec", *doc_examples("docs/ring.md", "sh"), cwd=tmp_path, env=environment)
    hub, turn = open_hub()
    publish(turn, range(3))
    reader = start_process([tmp_path / "reader"])
    hub.wait_for_subscribers(timeout=30)
    hub.close()
    assert (reader.stdout.read(), reader.wait()) == ("012", 0)


@pytest.mark.parametrize("has_journal", [False, True])
def test_the_specification_is_enough_to_read_a_ring(open_hub, hub_folder, tmp_path, has_journal):
    hub, turn = open_hub(100, arena_bytes=16384, journal=tmp_path if has_journal else None)
    for _ in range(9):
        emit_all_forms(hub, turn)
    turn.thinking("x" * 9000)
    turn.run.host.text_batch(
        [turn], ["ab"], token_ids=[1, 2**31 - 1], logprobs=[-1, -2], counts=[2]
    )
    [path] = hub_folder.glob("*.ring")
    records = [record for record in plain_reader.records(path) if record.kind]
    with hub.subscribe(start="oldest") as sub:
        events = drain(sub)[-len(records) :]
    assert len(records) > len(EVERY_KIND)
    for record, seen in zip(records, events, strict=True):
        stamp = seen.producer, seen.seq, seen.time_ns, seen.run_id, seen.turn, seen.kind
        assert (record[:6], record.truncated) == (stamp, seen.truncated)
        if seen.kind.endswith(".delta"):
            assert record.payload == seen.event.delta
        else:
            assert json.loads(seen.to_json())["data"].items() <= json.loads(record.payload).items()
    assert records[-1].tokens == [(1, -1), (2**31 - 1, -2)]
    assert (records[-2].truncated, records[-3].missed) == (True, 3)


def test_the_release_refuses_a_new_ring_by_name_and_its_own_ring_is_read(open_hub, start_process):
    open_hub()[1].token("a", 1)
    attach = "import pyobserver\ntry: pyobserver.attach('chat')\nexcept OSError as e: print(e)"
    refusal = run(*python_command(attach), **released()).stdout
    assert "has layout version 2" in refusal
    assert "use one release on both sides" in refusal
    old = PRODUCER.replace('"chat"', '"old"') + "turn.text('a'); print(flush=True); input()"
    start_process(old, **released()).stdout.readline()
    with po.attach("old", start="oldest") as sub:
        assert sub.recv(20).event == po.TextDeltaContext(0, "a")
