"""The page, in Chromium."""

import shutil

import pytest

import pyobserver as po
from tests.feed.test_run_feed import OPEN_RUN
from tests.integrations.web.test_events import write_ledger
from tests.support import require, shared, unavailable

HTML = '<img src=x onerror="window.ran=1"><script>window.ran=1</script></p><b>&amp;'


def expect(locator):
    return require("playwright.sync_api").expect(locator)


@pytest.fixture(scope="module")
def browser():
    api = require("playwright.sync_api")
    if (chromium := shutil.which("chromium")) is None:
        unavailable("needs chromium")
    api.expect.set_options(timeout=30_000)
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """A page that must raise no error, break no policy and ask no other server for anything."""
    with browser.new_context() as context:
        page, faults, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "net::" in line.text or faults.append(line.text))
        page.on("request", lambda request: urls.append(request.url))
        yield page
        assert not faults
        assert {url.split("/")[2] for url in urls} == {page.url.split("/")[2]}


def test_a_run_streams_live_with_its_timeline_audit_and_plot(page, serve, host):
    page.goto(serve("chat", "--token", "dummy&token").url)
    expect(page.locator("#status")).to_have_text("connected")
    turn = host.run().turn("What is 2+2?")
    turn.text("a false start")
    expect(page.locator(".reply")).to_have_text("a false start")
    turn.emit(po.AttemptResetContext(0))
    turn.text("It is "), turn.text("4.")
    expect(page.locator(".reply")).to_have_text("It is 4.")
    expect(page.locator("#live-runs")).to_have_text("1")

    call = turn.tool("delete_file", {"id": 2**70 + 1})
    turn.emit(po.GateDecisionContext(0, call.id, call.name, "denied", reason="no", rule="paths"))
    call.result("not permitted", is_error=True)
    turn.usage(1200, 3)
    turn.run.end()
    expect(page.locator("#run-head .pill")).to_have_text("done")
    expect(page.locator("#timeline .lane > :first-child")).to_have_text(["Turn 0", "delete_file"])
    for part in ("delete_file", "denied", "no · rule paths", str(2**70 + 1)):
        expect(page.locator("#audit .row")).to_contain_text(part)
    expect(page.locator("#tokens-in")).to_have_text("1.2K")
    expect(page.locator("#rate")).not_to_contain_text("0 peak")
    page.locator("summary").click()
    expect(page.get_by_text("not permitted")).to_be_visible()


def test_html_from_a_model_a_tool_or_a_file_name_stays_text(page, serve, tmp_path):
    folder, host = tmp_path / "<img src=x>{{script}}", po.ObserverHost()
    with po.EventLedgerObserver(folder) as ledger:
        host.register(ledger)
        with host.run(run_id=HTML, session_id=HTML) as run, run.turn(HTML) as turn:
            turn.thinking(HTML), turn.text(HTML[:9]), turn.text(HTML[9:])
            call = turn.tool(HTML, HTML)
            turn.emit(po.GateDecisionContext(0, call.id, HTML, HTML, reason=HTML, actor=HTML))
            turn.emit(po.GateDecisionContext(0, call.id, HTML, "confirmed", decided_by=HTML))
            call.result(HTML)
            turn.emit(po.CustomContext(HTML, {"__proto__": HTML}))
            turn.emit(po.Unknown("constructor", {"data": HTML}))
            run.end(HTML)
    page.goto(serve(folder).url)
    for part in (".error", ".reply", ".thinking", ".query", "#runs b", "#audit b", "summary b"):
        expect(page.locator(part).first).to_have_text(HTML)
    expect(page.locator("#audit")).to_contain_text(f"decided by {HTML}")
    expect(page.locator("#source")).to_have_text(str(folder))
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    assert page.evaluate("window.ran") is None


def test_an_old_ledger_without_deltas_is_drawn_by_its_own_times(page, serve, tmp_path):
    script = [
        (0, po.RunStartContext(run_id="a")),
        (0, po.TurnStartContext(0, query="first", run_id="a")),
        (4, po.ResponseContext(0, "the old reply", run_id="a")),
        (4, po.UsageContext(0, 10, 500, run_id="a")),
        (5, po.ToolPreContext(0, "c", "search", run_id="a")),
        (10, po.ToolPostContext(0, "c", "search", run_id="a")),
        (10, po.RunEndContext(True, run_id="a")),
        (11, po.RunStartContext(run_id="b")),
    ]
    events = [
        po.ObservedEvent(event, "p", seq, (1_700_000_000 + second) * 10**9)
        for seq, (second, event) in enumerate(script, 1)
    ]
    page.goto(serve(write_ledger(tmp_path / "events.jsonl", events)).url)
    expect(page.locator("#runs .row")).to_have_count(2)
    page.locator("#search").fill("FIRST")
    page.locator("#runs .row").click()
    expect(page.locator(".reply")).to_have_text("the old reply")
    expect(page.locator("#rate")).to_have_text("100 peak")
    expect(page.locator("#plot")).to_contain_text("Nov 2023")
    expect(page.locator("#timeline small")).to_have_text(["10.0 s", "5.0 s"])
    bar = page.locator(".of-call .bar").last
    assert bar.evaluate("bar => [bar.style.left, bar.style.width]") == ["50%", "50%"]


def test_a_ledger_of_loopctl_is_shown(page, serve):
    path = shared("ledgers", "loopctl", "events.jsonl")
    runs = {seen.run_id for seen in po.read_ledger(path)}
    page.goto(serve(path).url)
    expect(page.locator("#runs .row")).to_have_count(len(runs))


def test_losses_are_shown_and_a_restart_repeats_nothing(page, serve, hub, host, start_process):
    server = serve("chat")
    page.goto(server.url)
    producer = start_process(OPEN_RUN)
    expect(page.locator(".reply")).to_have_text("so far")
    host.emit(po.CustomContext("the last id is of another producer", None))
    expect(page.locator("#runs .row")).to_have_count(2)
    server.kill()
    expect(page.locator("#status")).to_have_text("reconnecting")
    server.wait()
    serve("chat", "--port", server.port)
    expect(page.locator("#status")).to_have_text("connected")
    producer.kill()
    hub.on_event(po.ObservedEvent(po.CustomContext("x", 1), "other", 8, 1, missed=7))
    expect(page.locator("#loss")).to_have_text("7 events missed · 1 producer lost")
    expect(page.locator("#run-head .error")).to_contain_text("died before the run ended")
    expect(page.locator(".reply")).to_have_text("so far")


def test_a_lost_producer_is_counted_once_across_a_restart(page, serve, tmp_path):
    def append(*event):
        with path.open("a") as file:
            print(po.ObservedEvent(*event).to_json(), file=file)

    path = tmp_path / "events.jsonl"
    append(po.ProducerLostContext(5), "dead", 0, 1)
    server = serve(path)
    page.goto(server.url)
    expect(page.locator("#loss")).to_have_text("1 producer lost")
    server.kill(), server.wait()
    append(po.TextDeltaContext(0, "later", run_id="r"), "other", 1, 2)
    serve(path, "--port", server.port)
    expect(page.locator(".reply")).to_have_text("later")
    assert page.locator("#loss").inner_text() == "1 producer lost"


def test_the_page_stays_small_however_many_runs_pass(page, serve, host):
    for index in range(1500):
        with host.run() as run, run.turn(f"question {index}") as turn:
            turn.tool("search", index).result("")
    page.goto(serve("chat").url)
    expect(page.locator("#run-head b")).to_have_text("question 1499")
    expect(page.locator("#run-count")).to_have_text("200 of 1.5K")
    expect(page.locator("#audit .row")).to_have_count(300)
    page.locator("#search").fill("question 0")
    expect(page.locator("#runs .row")).to_have_count(0)
