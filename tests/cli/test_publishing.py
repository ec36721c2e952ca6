"""demo, feed and replay."""

import json
import os
import re
import signal
import time

import pyobserver as po
from tests.cli.helpers import Output, run_process, sse, stamped, write_ledger
from tests.support import shared


def test_real_streams_reach_another_process_and_the_ledger(cli, start_cli, tmp_path):
    folder = shared("streams")
    expected = [json.loads(line) for line in (folder / "expected.jsonl").read_bytes().splitlines()]
    with open("tailed.jsonl", "w") as tailed:
        tail = start_cli("tail", "chat", "--json", stdout=tailed)
    files = [folder / case["file"] for case in expected]
    assert cli("feed", *files, "--hub", "chat", "--ledger", "runs", "--wait").code == 0
    assert tail.wait() == 0
    for path in "tailed.jsonl", "runs":
        texts = {}
        for seen in po.read_ledger(path, kinds=["run.start", "text.delta"]):
            texts[seen.run_id] = texts.get(seen.run_id, "") + getattr(seen.event, "delta", "")
        assert list(texts.values()) == [case["text"] for case in expected]
    stats = cli("stats", "runs", "--json").json
    assert (stats["runs"], stats["missed"]) == (len(expected), 0)
    assert stats["tool_calls"] == sum(len(case["tool_calls"]) for case in expected)
    for name in "input_tokens", "output_tokens":
        assert stats[name] == sum((case["usage"] or {}).get(name) or 0 for case in expected)


def test_standard_input_streams_as_it_comes(start_cli):
    process = start_cli("feed", "-")
    output = Output(process.stdout.fileno())
    for word in "early", "late":
        process.stdin.write(sse(word, finished=word == "late"))
        process.stdin.flush()
        output.until(word)
    process.stdin.close()
    assert process.wait() == 0


def test_a_bad_stream_fails_its_own_run_and_the_rest_go_on(cli, tmp_path):
    files = {"page": "<html>", "cut": sse("so far", finished=False), "good": sse("fine")}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    code, _, err = cli("feed", *files, "--ledger", "runs")
    assert code == 1
    assert re.search("page: .*HTML.*\n.*cut: .*broke off.*\n.*2 of 3 streams", err)
    events = [seen.event for seen in po.read_ledger("runs")]
    assert [event.success for event in events if event.kind == "run.end"] == [False, False, True]
    assert [event.text for event in events if event.kind == "response"] == ["", "so far", "fine"]


def test_rate_spaces_the_deltas(cli, tmp_path):
    (tmp_path / "a.sse").write_text(sse(*"abcdef"))
    rows = cli("feed", "a.sse", "--rate", 20, "--json").rows
    seen = [po.ObservedEvent.from_json(json.dumps(row)) for row in rows]
    last_delta = [one for one in seen if one.kind == "text.delta"][5]
    assert last_delta.time_ns - seen[0].time_ns >= 0.29e9


def test_replay_gives_a_subscriber_the_very_events_of_the_ledger(start_cli, tmp_path):
    events = stamped(po.RunStartContext(), po.TextDeltaContext(0, "x"), po.RunEndContext(True))
    events[1] = events[1].__replace__(missed=4)
    events.append(po.ObservedEvent(po.ProducerLostContext(1), "1-a", 0, events[-1].time_ns))
    process = start_cli("replay", write_ledger(tmp_path, events), "--hub", "h", "--wait", "--json")
    assert list(po.attach("h", start="oldest", timeout=60)) == events
    summary = json.load(process.stdout)
    assert (summary["events"], summary["missed"], process.wait()) == (4, 4, 0)


def test_replay_scales_pauses_and_shortens_long_ones(cli, tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: clock.__setitem__(0, clock[0] + seconds))
    end = po.RunEndContext(True)
    path = write_ledger(tmp_path, stamped(end, 2000, end, 1000, end, 3000, end, 3_603_000, end))

    def seconds(*options):
        return cli("replay", path, "--hub", "h", "--json", *options).json["seconds"]

    assert seconds() == 2 + 1 + 5
    assert seconds("--speed", 4) == 0.5 + 0.25 + 5
    assert seconds("--max-pause", "inf") == 3603
    assert seconds("--speed", "max") == 0


def test_the_demo_shows_calls_subscribers_a_ledger_and_exact_losses(cli, hub_folder):
    done = run_process("demo", "--speed", 50, "--burst", 20_000, "--ledger", "runs")
    assert (done.returncode, done.stderr) == (0, "")
    for words in "scripted", "read_file  allowed", "confirmed", "denied", "progress", "events/s":
        assert words in done.stdout
    assert len(set(re.findall(r"process (\d+)", done.stdout))) == 5
    rows = len(list(po.read_ledger("runs")))
    assert f"counted {rows} events and missed 0" in done.stdout
    bursts = [line.replace(",", "").split() for line in done.stdout.splitlines() if "%" in line]
    assert [int(cells[4]) + int(cells[5]) for cells in bursts] == [20_000] * 3
    verdicts = [call["verdict"] for call in cli("audit", "runs", "--json").json]
    assert verdicts == ["allowed", "confirmed", "denied"]
    assert not os.listdir(hub_folder)


def test_the_demo_ends_quietly_when_its_reader_leaves(start_cli):
    process = start_cli("demo", "--speed", 50)
    process.stdout.readline()
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 0)


def test_ctrl_c_ends_the_demo_and_its_subscribers(start_cli, hub_folder):
    process = start_cli("demo", "--speed", 0.1, start_new_session=True)
    Output(process.stdout.fileno()).until("turn 0")
    os.killpg(process.pid, signal.SIGINT)
    assert (process.stderr.read(), process.wait()) == ("", 130)
    assert not os.listdir(hub_folder)


def test_the_demo_gives_its_figures_as_json():
    report = json.loads(run_process("demo", "--speed", 1000, "--burst", 2000, "--json").stdout)
    assert report["received"] == report["ledger_rows"] > 0
    assert [burst["received"] + burst["missed"] for burst in report["bursts"]] == [2000, 2000]
