import json
import os
import re
import typing

import pytest

import pyobserver as po
from pyobserver.cli.sources import Source
from tests.cli.helpers import Output, run_process, stamped, write_ledger

NASTY = "a\x1b]0;title\x07\x1b[2J\r\x9b\x7f\u202e\u2028\udc00\x00z"
HARMFUL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e\u2028]")


def text(delta, run_id="r", turn=0):
    return po.TextDeltaContext(turn, delta, run_id=run_id)


def bodies(done):
    """The lines without their times."""
    return [" ".join(line[13:].split()) for line in done.out.splitlines()]


def one_of_each_kind(value):
    """With `value` in every field that a row can give it to."""
    for context in typing.get_args(po.LoopEvent):
        if context is po.Unknown:
            yield po.Unknown(f"new{NASTY}", {"data": value})
        elif context is po.UserEventContext:
            shown = (
                po.Progress(value),
                po.PartialResult(value, value, True),
                po.Structured(value, 1),
            )
            yield from (context(po.SubAgent(value, event), run_id=NASTY) for event in shown)
        else:
            values = dict.fromkeys(context.__dataclass_fields__, value)
            values.pop("kind", None)
            fixed = {"turn": 0, "run_id": NASTY, "delta": NASTY, "tool_calls": ()}
            fixed |= {"token_ids": (7,), "logprobs": (-0.5,)}
            yield context(**(values | {key: fixed[key] for key in fixed.keys() & values.keys()}))


def test_deltas_join_into_lines_between_the_other_events(cli, tmp_path):
    events = stamped(
        po.TurnStartContext(0, query="Why?", run_id="r"),
        po.ThinkingDeltaContext(0, "Hm", run_id="r"),
        text("Be"),
        text("cause."),
        po.ResponseContext(0, "Because.", stop_reason="stop", run_id="r"),
        po.GateDecisionContext(0, "c", "rm", "denied", reason="no", rule="ro", run_id="r"),
        po.UserEventContext(po.Progress("half way"), run_id="r"),
        po.ResponseContext(1, "Not streamed.", run_id="r"),
        po.RunEndContext(False, error="KeyError: x", run_id="r"),
    )
    assert bodies(cli("tail", write_ledger(tmp_path, events))) == [
        "r turn 0 Why?",
        "r thinking Hm",
        "r text Because.",
        "r response stop",
        "r gate rm denied no rule ro",
        "r progress half way",
        "r text Not streamed.",
        "r response ended",
        "r run failed KeyError: x",
    ]


def test_a_retry_that_does_not_stream_shows_its_text(cli, tmp_path):
    reset, response = po.AttemptResetContext(0, run_id="r"), po.ResponseContext(0, "Hi", run_id="r")
    assert bodies(cli("tail", write_ledger(tmp_path, stamped(text("Hel"), reset, response)))) == [
        "r text Hel",
        "r retry the turn's text so far is void",
        "r text Hi",
        "r response ended",
    ]


def test_runs_that_stream_at_once_keep_their_text_together(cli, tmp_path):
    events = [text(word, run) for word in ("one", " two", " three") for run in "ab"]
    done = cli("tail", write_ledger(tmp_path, stamped(*events)))
    assert bodies(done) == ["a text one two three", "b text one two three"]


def test_held_text_appears_though_nothing_follows_it(start_cli):
    with po.EventHub(name="chat") as hub:
        po.deliver(stamped(text("first", "a"), text("second", "b")), hub)
        assert "first" in Output(start_cli("tail", "chat").stdout.fileno()).until("second")


def test_a_models_lines_cannot_pass_for_ours(cli, tmp_path):
    done = cli("tail", write_ledger(tmp_path, stamped(text("a\n09:00:00.000 r gate allowed"))))
    assert done.out.splitlines()[1].startswith(" " * 34 + "09:00")


@pytest.mark.parametrize("command", ["tail", "stats", "audit"])
@pytest.mark.parametrize("form", [[], ["--json"]])
@pytest.mark.parametrize("value", [NASTY, None, -1, 10**400, [{}], float("nan")], ids=type)
def test_no_value_in_any_field_reaches_the_terminal_raw_or_breaks_a_command(
    cli, tmp_path, command, form, value
):
    events = stamped(*one_of_each_kind(value), producer=NASTY)
    code, out, err = cli(command, write_ledger(tmp_path, events), *form)
    assert code == 0
    assert out
    assert not HARMFUL.search(out + err)


def test_json_rows_read_back_as_the_events_in_any_encoding(tmp_path):
    events = stamped(text(NASTY + "日本🙂é"), po.CustomContext("n", {"big": 2**70}))
    path = write_ledger(tmp_path, events)
    for encoding in "utf-8", "ascii":
        done = run_process("tail", path, "--json", env=os.environ | {"PYTHONIOENCODING": encoding})
        assert [po.ObservedEvent.from_json(row) for row in done.stdout.splitlines()] == events


def test_colour_is_for_terminals_only(cli, start_cli, terminal, tmp_path):
    path = write_ledger(tmp_path, stamped(po.RunEndContext(False)))
    assert "\x1b" not in cli("tail", path).out
    ours, theirs = terminal
    start_cli("tail", path, stdout=theirs).wait()
    assert "\x1b[31mfailed" in Output(ours).until("\n")
    start_cli("tail", path, stdout=theirs, env=os.environ | {"NO_COLOR": "1"}).wait()
    assert "\x1b" not in Output(ours).until("\n")


def test_long_values_are_cut_unless_asked_for(cli, tmp_path):
    path = write_ledger(tmp_path, stamped(po.ToolPostContext(0, "c", "t", output="x" * 5000)))
    assert "x" * 199 + "…" in cli("tail", path).out
    assert "x" * 5000 in cli("tail", path, "--full").out


def test_filters_choose_kinds_and_a_run(cli, tmp_path):
    ends = [po.RunEndContext(True, run_id=run) for run in "ab"]
    path = write_ledger(tmp_path, stamped(text("x", "a"), po.TurnStartContext(0), *ends))
    rows = cli("tail", path, "--json", "--kind", "run.end,turn.start", "--run", "a").rows
    assert [row["seq"] for row in rows] == [3]


def test_losses_are_shown_even_with_no_event_after_them(cli, tmp_path):
    first, last = stamped(text("x"), po.RunEndContext(True))
    path = write_ledger(tmp_path, [first.__replace__(missed=7), last.__replace__(missed=3)])
    lines = bodies(cli("tail", path, "--kind", "text.delta"))
    assert lines == ["- missed 7 events of the producer 1-a", "r text x", "- missed 3 events"]
    assert "missed 3 events" in cli("tail", path, "--kind", "text.delta", "--json").err


def test_a_damaged_line_is_named_and_skipped_unless_strict(cli, tmp_path):
    path = write_ledger(tmp_path, stamped(text("kept")))
    path.write_text("{oops\n" + path.read_text())
    code, out, err = cli("tail", path)
    assert (code, "kept" in out, err.count("events.jsonl:1")) == (0, True, 1)
    assert cli("tail", path, "--strict").code == 1


def test_it_waits_for_a_hub_and_ends_with_it(start_cli):
    process = start_cli("tail", "chat", "--json")
    assert "waiting for the hub" in process.stderr.readline()
    with po.EventHub(name="chat") as hub:
        assert hub.wait_for_subscribers(timeout=60)
        po.deliver(stamped(text("a"), text("b")), hub)
    assert [json.loads(row)["data"]["delta"] for row in process.stdout] == ["a", "b"]
    assert process.wait() == 0


def test_follow_outlasts_a_hub_and_reports_a_producer_that_died(start_cli, start_process):
    with po.EventHub(name="chat") as hub:
        po.deliver(stamped(text("before")), hub)
        output = Output(start_cli("tail", "chat", "--follow").stdout.fileno())
        output.until("before")
    dying = start_process(
        "import os, pyobserver; h = pyobserver.EventHub(name='chat'); os._exit(1)"
    )
    assert f"pid {dying.pid}" in output.until("died")


def test_follow_waits_for_a_ledger_and_reads_across_rotation(start_cli, tmp_path):
    process = start_cli("tail", "./runs", "--follow")
    assert "waiting for the ledger" in process.stderr.readline()
    words = [f"<{number}>" for number in range(20)]
    with po.EventLedgerObserver("runs", max_bytes=600) as ledger:
        for seen in stamped(*map(text, words)):
            ledger.on_event(seen)
            ledger.flush()
    assert len(os.listdir("runs")) > 2
    assert "".join(words) in Output(process.stdout.fileno()).until(words[-1])


def test_follow_waits_for_the_rest_of_a_first_row(tmp_path):
    [seen] = stamped(text("whole"))
    path, row = tmp_path / "events.jsonl", seen.to_json() + "\n"
    path.write_text(row[:30])
    with Source.parse(str(path)).open(follow=True) as events, path.open("a") as file:
        print(row[30:], end="", file=file, flush=True)
        assert next(iter(events)) == seen


def test_a_dash_reads_rows_from_standard_input():
    rows = "".join(seen.to_json() + "\n" for seen in stamped(text("pi"), text("ped")))
    assert run_process("tail", "-", "--follow", input=rows).stdout.endswith(" piped\n")


def test_following_a_bare_word_takes_a_ledger_that_appears_first(start_cli):
    process = start_cli("tail", "runs", "--follow", "--json")
    assert "waiting" in process.stderr.readline()
    with po.EventLedgerObserver("runs") as ledger:
        po.deliver(stamped(po.CustomContext("hello", 1)), ledger)
    assert '"hello"' in process.stdout.readline()
