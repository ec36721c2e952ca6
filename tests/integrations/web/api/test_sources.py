"""Each kind of source, restarts, and the bounds on memory."""

import asyncio
import os
import tracemalloc

import pytest

import pyobserver as po
from tests.cli.helpers import START_NS
from tests.integrations.bridges.nats_server import NatsServer
from tests.integrations.web.api.asking import published
from tests.integrations.web.api.test_runs import emit_runs
from tests.support import cli_command, require, wait_until

WRITER = """
    import sys
    import pyobserver as po
    host = po.ObserverHost()
    make = {"ledger": po.EventLedgerObserver, "journal": lambda path: po.EventHub(journal=path)}
    host.register(sink := make.get(sys.argv[1], lambda name: po.EventHub(name=name))(sys.argv[2]))
    host.run(run_id="theirs").turn().tool("sleep", {})
    sink.flush()
    print(flush=True)
    input()
"""


def stamped(*events):
    return [po.ObservedEvent(e, "p", n, START_NS + 1000 * n) for n, e in enumerate(events, 1)]


def fill_journal(folder, runs):
    host = po.ObserverHost()
    with po.EventHub(name="chat", journal=folder) as hub:
        host.register(hub)
        emit_runs(host, runs)
        return published()


@pytest.mark.parametrize("kind", ["ledger", "journal", "hub"])
def test_the_run_of_a_killed_writer_is_lost(served, start_process, tmp_path, kind):
    source = "chat" if kind == "hub" else tmp_path / "runs"
    writer = start_process(WRITER, kind, source)
    writer.stdout.readline()
    api = served(source).after(3)
    assert api.run("theirs")["run"]["outcome"] == api.all("api/calls")[0]["outcome"] == "running"
    version = api.get("api/status")["version"]
    writer.kill()
    wait_until(lambda: api.ids(outcome="lost") == ["theirs"])
    assert api.all("api/calls")[0]["outcome"] == "unfinished"
    assert api.get("api/stats")["outcomes"]["lost"] == 1
    assert api.get("api/status")["version"] != version


def test_a_restart_gives_the_same_keys_and_figures_and_the_ends_that_came_meanwhile(served, host):
    emit_runs(host, 3)
    run = host.run(run_id="open")
    first = served("chat").after(published())
    before, version = first.all("api/runs"), first.get("api/status")["version"]
    first.server.kill()
    run.end()
    second = served("chat").after(published())
    after = second.all("api/runs")
    assert (after[0]["key"], after[0]["outcome"]) == (before[0]["key"], "success")
    assert after[1:] == before[1:]
    assert second.get("api/stats")["cost"] == 1.5
    assert second.get("api/status")["version"] != version


def test_standard_input_with_prices(served, tmp_path):
    (prices := tmp_path / "prices.json").write_text('{"m": {"input_mtok": 2, "output_mtok": 0}}')
    api = served("-", "--prices", prices)
    usage = po.UsageContext(0, 10**6, 0, model="m", run_id="r")
    rows = [seen.to_json() for seen in stamped(po.RunStartContext(run_id="r"), usage)]
    api.server.stdin.write("\n".join([*rows, "torn", ""]))
    api.server.stdin.close()
    wait_until(lambda: api.get("api/status")["ended"])
    assert [(run["outcome"], run["cost"]) for run in api.all("api/runs")] == [("lost", 2)]
    assert (api.get("api/stats")["cost"], api.get("api/status")["damaged"]) == (2, 1)


def test_nats(served, host, start_process, tmp_path):
    nats = NatsServer(tmp_path)
    try:
        emit_runs(host, 3)
        start_process(cli_command("bridge", "chat", "--nats", nats.url))
        api = served(f"{nats.url}/chat").after(published())
        assert api.ids(search="question") == ["r2", "r1", "r0"]
        assert api.get("api/lag") == {"readers": [], "consumers": [], "unsaved_rings": 0}
    finally:
        nats.kill()


@pytest.mark.parametrize("opens_first", [True, False])
def test_a_hubs_name_reaches_all_of_its_journal(app, tmp_path, opens_first):
    events = fill_journal(tmp_path, 200)
    api = None if opens_first else app("chat").after(0)
    host = po.ObserverHost()
    with po.EventHub(name="chat", journal=tmp_path) as hub:
        host.register(hub)
        host.run(run_id="new")
        api = (api or app("chat")).after(events + 1)
        assert api.ids() == ["new", *(f"r{n}" for n in reversed(range(200)))]
        with po.read_events(tmp_path, consumer="billing") as billing:
            billing.recv_batch(3)
            billing.commit()
        lag = api.get("api/lag")
        assert [(one["name"], one["events_behind"]) for one in lag["consumers"]] == [
            ("billing", events - 2)
        ]
        assert lag["readers"]


def test_the_newest_runs_and_any_that_is_asked_for_come_before_the_rest_is_indexed(
    app, tmp_path, monkeypatch
):
    from pyobserver.integrations.web.index.documents import run_key
    from pyobserver.integrations.web.index.run_index import RunIndex

    events = fill_journal(tmp_path, 500)
    with monkeypatch.context() as patch:
        # The main reading stands still, as if the journal were far longer.
        patch.setattr(RunIndex, "add", lambda *_: None)
        early = app(po.read_events(tmp_path, follow=True), origin=tmp_path)
        wait_until(lambda: early.ids()[:50] == [f"r{n}" for n in range(499, 449, -1)])
        assert early.get("api/status")["indexing"]
        assert "r7" not in early.ids()
        with po.read_events(tmp_path, run_id="r7") as reader:
            url = f"api/runs/{run_key(reader.recv())}"
        shown, newest = early.get(url), early.get("api/runs")["items"]
        assert early.client.get("api/runs/absent").status_code == 503
        early.client.portal.call(early.client.app.state.events.aclose)
    whole = app(po.read_events(tmp_path, follow=True), origin=tmp_path).after(events)
    assert (whole.get(url), whole.get("api/runs")["items"]) == (shown, newest)
    assert whole.ids() == [f"r{n}" for n in reversed(range(500))]


def test_the_oldest_runs_of_an_unstored_source_are_let_go_and_counted(app):
    events = []
    for run_id in map(str, range(300)):
        events.append(po.RunStartContext(run_id=run_id))
        events.append(po.ToolPostContext(0, "c", "read", output="x" * 5000, run_id=run_id))
        events.append(po.RunEndContext(True, run_id=run_id))
    api = app(stamped(*events), max_bytes=4 << 20).after(900)
    status, ids = api.get("api/status"), api.ids()
    assert 0 < status["let_go"] < 300
    assert ids == [str(n) for n in reversed(range(status["let_go"], 300))]
    assert status["calls_let_go"] + api.get("api/calls")["total"] == 300
    assert api.get("api/stats")["runs"] == 300
    assert api.get("api/series")["total"]["runs"] == len(ids)


@pytest.mark.parametrize("is_stored", [False, True])
def test_an_endless_run_loses_its_text_and_keeps_its_sums(tmp_path, is_stored):
    web = require("pyobserver.integrations.web")

    def events():
        yield po.RunStartContext(run_id="r")
        for turn in range(400):
            yield po.TurnStartContext(turn, query=f"q{turn}", run_id="r")
            yield po.UsageContext(turn, 3, 1, cost=0.25, run_id="r")
            yield po.ToolPostContext(turn, "c", "read", output=f"{turn:50000}", run_id="r")
            yield po.TurnEndContext(turn, True, run_id="r")

    async def slowly():
        for seq, event in enumerate(events(), 1):
            yield po.ObservedEvent(event, "p", seq, START_NS + 1000 * seq)
            await asyncio.sleep(0)
        await asyncio.Event().wait()

    async def serve():
        async with app.state.events as stream:
            while stream.index.report()["events"] < 1601:
                await asyncio.sleep(0.1)
            stream.index.sync()
            key = stream.index.key_of_open("r")
            return stream.index.runs.summary(key), tracemalloc.get_traced_memory()[0]

    app = web.create_app(slowly(), max_bytes=2 << 20, origin=tmp_path if is_stored else None)
    tracemalloc.start()
    try:
        run, held = asyncio.run(serve())
    finally:
        tracemalloc.stop()
    assert held < 6 << 20
    assert (run["turns"], run["calls"], run["cost"], run["query"]) == (400, 400, 100, "q0")
    assert (run["usage"]["input_tokens"], run["text_let_go"]) == (1200, True)


def test_a_large_run_is_stored_with_little_memory_and_is_whole_afterwards(app, host):
    api, outputs = app("chat"), [f"{number:50000}!" for number in range(200)]
    turn = host.run(run_id="r").turn()
    for output in outputs:
        turn.tool("read", {}).result(output)
        if output.endswith("9!"):
            api.after(published())
    tracemalloc.start()
    try:
        found_open = api.ids(search=" 100!")
        turn.run.end()
        api.after(published())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < sum(map(len, outputs)) // 4
    assert found_open == ["r"]
    for wanted in (" 0!", " 100!", " 199!", "!"):
        page = api.get("api/runs", search=wanted)
        assert [run["match"]["text"] for run in page["items"]] == [wanted]
    calls = api.items(api.run("r")["turns"]["items"][0]["calls"])
    assert [call["output"]["chars"] for call in calls] == list(map(len, outputs))
    assert api.whole(calls[-1]["output"]) == outputs[-1]


def test_calls_without_an_end_give_way_too_and_stay_off_the_disk(app):
    calls = [po.ToolPreContext(0, str(n), "read", input={"text": f"{n:4000}"}) for n in range(2000)]
    ends = [po.ToolPostContext(0, "0", "read"), po.RunStartContext(run_id="r")]
    files = set(os.listdir("/proc/self/fd"))
    api = app(stamped(*calls, *ends, po.RunEndContext(True, run_id="r")), max_bytes=2 << 20)
    status = api.after(2003).get("api/status")
    assert (api.ids(), status["let_go"]) == (["r"], 0)
    assert status["calls_let_go"] + api.get("api/calls")["total"] == 2000
    assert api.client.app.state.events._index.database.size <= 1 << 20
    opened = [
        os.path.realpath(f"/proc/self/fd/{n}") for n in {*os.listdir("/proc/self/fd")} - files
    ]
    assert not [path for path in opened if "etilqs" in path]


def test_what_retention_has_deleted_is_let_go(app, tmp_path, monkeypatch):
    monkeypatch.setattr("pyobserver.integrations.web.index.journal._RETENTION_S", 0.1)
    host = po.ObserverHost()
    with po.EventHub(name="chat", journal=po.Journal(tmp_path, max_bytes=4 << 20)) as hub:
        host.register(hub)
        with host.run() as run:
            run.turn("a secret").tool("first", {}).result("")
        api = app("chat").after(published())
        assert api.ids(search="secret") == [run.id]
        for _ in range(100):
            host.emit(po.CustomContext("filler", os.urandom(50_000).hex()))
            hub.flush()
        wait_until(lambda: not api.ids(search="secret"))
        status = api.get("api/status")
        assert (status["let_go"], status["calls_let_go"], api.all("api/calls")) == (1, 1, [])


def test_a_fault_in_reading_a_journal_is_told(app, tmp_path, monkeypatch):
    fill_journal(tmp_path, 1)
    monkeypatch.setattr(
        "pyobserver.integrations.web.index.run_index.RunIndex.add", lambda *_: 1 / 0
    )
    api = app(po.read_events(tmp_path, follow=True), origin=tmp_path)
    assert "division by zero" in wait_until(lambda: api.get("api/status")["error"])


def test_a_full_disk_is_told_and_the_totals_go_on(app, host):
    api = app("chat").after(0)
    api.client.app.state.events._index.database.execute("PRAGMA max_page_count = 20")
    emit_runs(host, 200)
    assert api.after(published()).get("api/stats")["runs"] == 200
    assert "disk is full" in api.get("api/status")["error"]


def test_values_of_the_wrong_type_are_shown_as_text(app):
    odd = {"k": [float("nan"), b"\xff", object]}
    events = [
        po.RunStartContext(session_id=7, parent_run_id=odd, metadata=odd, run_id="\udc80"),
        po.TurnStartContext(0, query=odd, run_id="\udc80"),
        po.RequestContext(0, model=odd, messages=odd, kept="x", run_id="\udc80"),
        po.StreamFailureContext(0, odd, model=5, run_id="\udc80"),
        po.ResponseContext(0, odd, stop_reason=odd, model=odd, run_id="\udc80"),
        po.UsageContext(0, "many", float("inf"), cost=-1, run_id="\udc80"),
        po.GateDecisionContext(0, "c", "t", 5, reason=odd, rule=odd, actor=3, run_id="\udc80"),
        po.TurnEndContext(0, "yes", error=odd, duration_ms="long", run_id="\udc80"),
        po.RunEndContext(False, error=odd, stop_reason=odd, run_id="\udc80"),
    ]
    api = app(stamped(*events) * 2).after(18)
    assert api.get("api/status")["error"] is None
    runs = api.all("api/runs")
    assert [(run["id"], run["session_id"]) for run in runs] == [("\udc80", "7")] * 2
    (turn,) = api.get(f"api/runs/{runs[0]['key']}")["turns"]["items"]
    assert turn["query"]["is_json"]
    assert turn["error"] == turn["query"]
    assert api.all("api/sessions")[0]["input_tokens"] is None
    assert len(api.all("api/calls", actor="3")) == 2
