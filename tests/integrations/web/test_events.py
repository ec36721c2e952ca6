"""/events of a real `pyobserver serve`."""

import json

import pytest

from pyobserver import (
    CustomContext,
    EventHub,
    EventLedgerObserver,
    ObservedEvent,
    ObserverHost,
    RunEndContext,
    RunStartContext,
    TextDeltaContext,
    deliver,
)
from tests.feed.test_run_feed import OPEN_RUN, speak
from tests.integrations.bridges.nats_server import NatsServer
from tests.integrations.web.client import Reply, counted, text_of
from tests.support import cli_command, wait_until


def metric(server, name):
    lines = Reply(server.port, "/metrics").text().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"pyobserver_{name}"))


def resume(server, path, last_id):
    return Reply(server.port, path, {"Last-Event-ID": last_id})


def write_ledger(path, events):
    path.write_text("".join(f"{seen.to_json()}\n" for seen in events), encoding="utf-8")
    return path


def test_all_events_come_as_rows_from_the_oldest_or_from_now(serve, hub, host):
    speak(host, "a", ["one\n\ndata: two", "\u2028\udc00"])
    server = serve("chat")
    with Reply(server.port, "/events") as oldest:
        assert oldest.headers["content-type"].startswith("text/event-stream")
        published = hub.subscribe(start="oldest").recv_batch()
        assert oldest.rows(6) == [json.loads(seen.to_json()) for seen in published]
        with Reply(server.port, "/events?start=now") as now:
            speak(host, "b", "x")
            assert now.rows(5) == oldest.rows(5)


def test_kinds_filter_and_a_reconnect_loses_and_repeats_nothing(serve, host):
    server = serve("chat")
    speak(host, "a", "abc")
    path = "/events?kind=text.delta,run.end&kind=usage"
    with Reply(server.port, path) as first:
        assert text_of(first.rows(2)) == "ab"
    speak(host, "b", "de")
    with resume(server, path, first.last_id) as second:
        rows = second.rows(5)
    assert (text_of(rows), counted(rows)) == ("cde", 5)
    assert [row["run_id"] for row in rows if row["kind"] == "run.end"] == ["a", "b"]


def test_an_id_resumes_on_another_server_and_tells_of_a_gap(serve):
    host = ObserverHost()
    with EventHub(8, name="chat") as hub:
        host.register(hub)
        turn = host.run().turn()
        with Reply(serve("chat").port, "/events") as first:
            first.rows(1)
            early_id = first.last_id
            for delta in "abcdefghijkl":
                turn.text(delta)
                first.rows(1)
        other = serve("chat")
        with resume(other, "/events", first.last_id) as second:
            assert text_of(second.rows(1)) == "l"
        with resume(other, "/events", early_id) as second:
            rows = second.rows(8)
        assert (text_of(rows), rows[0]["missed"]) == ("efghijkl", 5)


def test_one_run_streams_to_its_end_and_then_tells_a_browser_to_stop(serve, host):
    server = serve("chat")
    turn = host.run(run_id="a/b c").turn()
    turn.text("1")
    path = "/events?run=a%2Fb%20c"
    with Reply(server.port, path) as first:
        rows = first.rows(3)
    assert first.last_id == "3"
    speak(host, "other", "xyz")
    with resume(server, path, first.last_id) as second:
        turn.text("2")
        turn.run.end()
        rows += second.rows()
    assert (text_of(rows), len(rows), rows[-1]["kind"]) == ("12", 6, "run.end")
    with resume(server, path, second.last_id) as third:
        assert third.status == 204
    with Reply(server.port, f"{path}&kind=text.delta") as deltas:
        assert len(deltas.rows()) == 2
    assert deltas.last_id == second.last_id


def test_refusals_have_a_status_and_a_cause(serve, host):
    server = serve("chat", "--history", 0.05)
    speak(host, "long", "x" * 2000)
    wait_until(lambda: metric(server, "runs_total"))
    for path, last_id, status, cause in [
        ("/events?run=long", "", 410, "evicted"),
        ("/events?run=%3Cb%3E", "", 404, "no run '<b>'"),
        ("/events?start=soon", "", 400, "oldest or now"),
        ("/events", "nonsense", 400, "Last-Event-ID"),
        ("/events?run=long", "-1", 400, "Last-Event-ID"),
        ("/events?run=long", "9" * 5000, 400, "Last-Event-ID"),
    ]:
        reply = resume(server, path, last_id)
        assert (reply.status, reply.headers.get_content_type()) == (status, "text/plain")
        assert cause in reply.text()
    assert Reply(server.port, "/events", method="POST").status == 405
    assert Reply(server.port, "/events", method="HEAD").text() == ""
    with Reply(server.port, "/events?run=long&after=0") as rest:
        assert counted(rest.rows()) == 2004


@pytest.mark.parametrize("path", ["/events", "/events?run=a"])
def test_a_stalled_client_loses_its_own_oldest_events_and_delays_no_other(serve, host, path):
    server = serve("chat", "--history", 4)
    turn = host.run(run_id="a").turn()
    with Reply(server.port, path) as stalled, Reply(server.port, path) as quick:
        received = quick.rows(2)
        for _ in range(100):  # 30 MB, far more than the sockets hold
            for _ in range(10):
                turn.text("x" * 30_000)
            received += [{**row, "data": None} for row in quick.rows(10)]
        turn.run.end()
        received += quick.rows_until("run.end")
        late = stalled.rows_until("run.end")
    assert len(received) == counted(received) == 1004
    assert len(late) < counted(late) == 1004
    assert [row["seq"] for row in late] == sorted({row["seq"] for row in late})
    wait_until(lambda: metric(server, "clients") == 0)


def test_a_loss_rides_past_a_filter_and_one_without_an_event_is_announced(serve, hub):
    server = serve("chat")
    events = [RunStartContext(run_id="a"), CustomContext("x", 1, run_id="a")]
    events += [TextDeltaContext(0, "y", run_id="a"), RunEndContext(True, run_id="a")]
    stamps = [(1, 0), (5, 3), (6, 0), (9, 2)]
    with Reply(server.port, "/events?kind=text.delta") as everything:
        deliver(
            [ObservedEvent(e, "p", seq, 0, n) for e, (seq, n) in zip(events, stamps, strict=True)],
            hub,
        )
        assert everything.rows(1)[0]["missed"] == 3
        with Reply(server.port, "/events?run=a&kind=text.delta") as one:
            assert [(m.event, m.data["missed"]) for m in one] == [("", 3), ("missed", 2)]
        hub.on_missed(7)
        hub.close()
        notice = next(iter(everything))
    assert (notice.event, notice.data) == ("missed", {"missed": 9})
    assert metric(server, "missed_events_total") == 12


def test_a_killed_producer_is_announced_and_its_run_fails(serve, start_process):
    server = serve("chat")
    producer = start_process(OPEN_RUN)
    producer.stdout.readline()
    with Reply(server.port, "/events?run=theirs") as one:
        one.rows(3)
        producer.kill()
        (end,) = one.rows()
    assert (end["kind"], end["data"]["success"]) == ("run.end", False)
    with Reply(server.port, "/events?kind=run.end") as ends:
        assert [(row["kind"], row["seq"]) for row in ends.rows(2)] == [
            ("producer.lost", 0),
            ("run.end", 0),
        ]


def test_a_ledger_is_served_and_followed(serve, tmp_path):
    host = ObserverHost()
    with EventLedgerObserver(tmp_path) as ledger:
        host.register(ledger)
        speak(host, "a", "old")
        server = serve(tmp_path)
        with Reply(server.port, "/events") as reply:
            assert text_of(reply.rows_until("run.end")) == "old"
            speak(host, "b", "new")
            assert text_of(reply.rows_until("run.end")) == "new"
    with Reply(server.port, "/events?run=a") as reply:
        assert text_of(reply.rows()) == "old"


def test_every_id_resumes_a_run_of_two_producers_whatever_their_names(serve, tmp_path):
    odd = "x\n\ndata: {}\r,:é"
    events = [
        ObservedEvent(RunStartContext(run_id="a"), "p", 1, 0),
        ObservedEvent(TextDeltaContext(0, "1", run_id="a"), odd, 7, 0),
        ObservedEvent(TextDeltaContext(0, "2", run_id="a"), odd, 8, 0),
        ObservedEvent(TextDeltaContext(0, "3", run_id="a"), "p", 2, 0),
        ObservedEvent(RunEndContext(True, run_id="a"), "p", 3, 0),
    ]
    server = serve(write_ledger(tmp_path / "events.jsonl", events))
    for path in ("/events", "/events?run=a"):
        last_id = ""
        for seen in events:
            with resume(server, path, last_id) as reply:
                assert reply.rows(1) == [json.loads(seen.to_json())]
            last_id = reply.last_id


def test_a_hub_on_another_machine_is_served_through_nats(serve, host, start_process, tmp_path):
    nats = NatsServer(tmp_path)
    try:
        speak(host, "a", "old")
        start_process(cli_command("bridge", "chat", "--nats", nats.url))
        server = serve(f"{nats.url}/chat")
        with Reply(server.port, "/events") as reply:
            assert text_of(reply.rows_until("run.end")) == "old"
            speak(host, "b", "new")
            assert text_of(reply.rows_until("run.end")) == "new"
        server.terminate()
        assert "Traceback" not in server.communicate(timeout=30)[1]
    finally:
        nats.kill()


def test_a_bare_id_skips_no_event_of_a_producer_that_the_client_has_not_seen(serve, tmp_path):
    """The worker that sent the id 2 had yet to read the child's ring."""
    events = [
        ObservedEvent(RunStartContext(run_id="a"), "parent", 1, 0),
        ObservedEvent(TextDeltaContext(0, "child", run_id="a"), "child", 1, 0),
        ObservedEvent(TextDeltaContext(0, "parent", run_id="a"), "parent", 2, 0),
        ObservedEvent(RunEndContext(True, run_id="a"), "parent", 3, 0),
    ]
    server = serve(write_ledger(tmp_path / "events.jsonl", events))
    with resume(server, "/events?run=a", "2") as reply:
        assert text_of(reply.rows()) == "child"


def test_another_servers_id_is_told_only_of_what_was_lost_after_it(serve, tmp_path):
    delta = TextDeltaContext(0, "x", run_id="a")
    stamps = [(1, 0), (9, 0), (110, 100)]  # a filter left the first hole
    events = [ObservedEvent(delta, "p", seq, 0, missed) for seq, missed in stamps]
    server = serve(write_ledger(tmp_path / "events.jsonl", events))
    for after, expected in [(1, (9, 0)), (9, (110, 100)), (100, (110, 9))]:
        with resume(server, "/events", f"00000000-1-{after}-p") as reply:
            [row] = reply.rows(1)
        assert (row["seq"], row.get("missed", 0)) == expected


def test_a_damaged_line_is_a_loss_which_a_reconnect_does_not_repeat(serve, tmp_path):
    first, second = (ObservedEvent(TextDeltaContext(0, "x"), "p", seq, 0) for seq in (1, 3))
    path = write_ledger(tmp_path / "events.jsonl", [first])
    server = serve(path)
    with path.open("a", buffering=1) as file:
        with Reply(server.port, "/events") as reply:
            reply.rows(1)
            file.write("half a row\n")
            assert reply.rows(1) == [{"missed": 1}]
        file.write(f"{second.to_json()}\n")
    with resume(server, "/events", reply.last_id) as again:
        assert again.rows(1) == [json.loads(second.to_json())]
