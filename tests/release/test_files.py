"""What the last release writes is read whole today. Its own code writes each file, afresh."""

import json
import textwrap

import pytest

import pyobserver as po
from pyobserver.effects import Dispatcher, Effect, Recording, Replayer
from pyobserver.runs import read_runs
from tests.integrations.bridges.conftest import clean_environment, server, start_server  # noqa: F401
from tests.ledger.helpers import rows
from tests.support import released, run_python

# The release's own tests have a run with an event of every kind that it knew.
EVERY_KIND = """
        import sys
        import pyobserver as po
        from tests.ledger.helpers import one_of_each_kind

        events = one_of_each_kind()
        assert {seen.kind for seen in events} == set(po.EventKind)
        print(*(seen.to_json() for seen in events), sep="\\n")
"""


def write_every_kind(code, destination):
    """Run `code` in the release, and return the rows of the `events` that it was given."""
    printed = run_python(EVERY_KIND + code, destination, **released()).stdout
    return [json.loads(line) for line in printed.splitlines()]


def holds(new, old):
    """Whether `new` has every value of `old`. Its objects may have more keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def test_a_rotated_ledger_and_its_trajectory(tmp_path):
    code = """
        with po.EventLedgerObserver(sys.argv[1], max_bytes=2000) as ledger:
            po.deliver(events, ledger)
        with po.TrajectoryObserver(sys.argv[1]) as trajectory:
            po.deliver(events, trajectory)
    """
    written = write_every_kind(code, tmp_path)
    assert len(list(tmp_path.glob("events.*.jsonl"))) > 1
    reader = po.read_ledger(tmp_path, strict=True)
    assert [json.loads(seen.to_json()) for seen in reader] == written
    assert reader.missed == 0

    # Nothing of ours reads a trajectory, so what matters is that it can be continued in its form.
    with po.TrajectoryObserver(tmp_path) as trajectory:
        po.deliver(po.read_ledger(tmp_path), trajectory)
    old, new = rows(tmp_path, "trajectory.jsonl")
    assert holds(new, old)
    assert [run.outcome for run in read_runs(tmp_path)] == [old["outcome"]]


def test_a_ledger_with_losses_and_cuts_is_read_and_continued(tmp_path):
    code = """
        import sys
        import pyobserver as po
        first, second = (po.TextDeltaContext(0, text, run_id="r") for text in "ab")
        with po.EventLedgerObserver(sys.argv[1]) as ledger:
            events = [po.ObservedEvent(first, "p", 4, 1000, missed=3)]
            events += [po.ObservedEvent(second, "p", 5, 2000, truncated=True)]
            po.deliver(events, ledger)
            ledger.on_missed(7)
    """
    run_python(code, tmp_path, **released())
    assert sum(row.get("missed", 0) for row in rows(tmp_path)) == 10
    with po.EventLedgerObserver(tmp_path) as ledger:
        po.deliver([po.ObservedEvent(po.TextDeltaContext(0, "c"), "q", 1, 3000)], ledger)
    reader = po.read_ledger(tmp_path, strict=True)
    deltas = [seen for seen in reader if seen.kind == "text.delta"]
    marks = [(seen.event.delta, seen.missed, seen.truncated) for seen in deltas]
    assert marks == [("a", 3, False), ("b", 0, True), ("c", 0, False)]
    assert reader.missed == 10


def test_a_nats_stream(server):  # noqa: F811
    code = """
        from pyobserver.integrations import nats
        with nats.Forwarder(sys.argv[1], "chat") as forwarder:
            forwarder.send(events)
    """
    written = write_every_kind(code, server.url)
    with po.read_events(f"{server.url}/chat") as reader:
        assert [json.loads(seen.to_json()) for seen in reader] == written
        assert reader.missed == 0


def test_a_recording_with_streams_errors_and_values_that_json_lacks(tmp_path):
    values = """
        import datetime, decimal, pathlib, uuid
        values = [
            "é\\udc00", b"\\xff", 2**70, float("inf"), (1, {2}), {3: None}, decimal.Decimal("0.10"),
            uuid.UUID(int=7), pathlib.Path("a/b"), datetime.datetime(2026, 1, 2, 3, 4),
        ]
    """
    code = """
        import contextlib, sys
        from pyobserver.effects import Dispatcher, Effect, Recording

        def breaks_off(effect, dispatch):
            yield from values
            raise ConnectionError("the line went dead")

        recording = Recording()
        Dispatcher(lambda *_: values, recording=recording).call(Effect("tool", {"of": values}))
        with contextlib.suppress(ConnectionError):
            list(Dispatcher(breaks_off, recording=recording).stream(Effect("model", "Hi")))
        recording.save(sys.argv[1])
    """
    run_python(values + code, tmp_path / "old.jsonl", **released())
    exec(textwrap.dedent(values), names := {})
    replayer = Replayer(Recording.load(tmp_path / "old.jsonl"))
    dispatcher, items = Dispatcher(replayer), []
    assert dispatcher.call(Effect("tool", {"of": names["values"]})) == names["values"]
    with pytest.raises(ConnectionError, match="the line went dead"):
        items.extend(dispatcher.stream(Effect("model", "Hi")))
    assert items == names["values"]
    replayer.assert_all_used()
