"""Finding runs and sessions, and the address that keeps the way to them."""

import re

import pytest

import pyobserver as po
from tests.integrations.web.page.steps import (
    choose,
    expect,
    fact,
    open_run,
    recording,
    short_run,
    show_view,
    stats_of,
    titles,
    write_script,
)
from tests.support import shared


@pytest.fixture
def three_runs(tmp_path):
    script = [
        *short_run(0, "a", session="s1", model="small"),
        *short_run(60, "b", session="s1", model="large", success=False),
        *short_run(120, "c", session="s2", model="large", cost=None),
    ]
    return write_script(tmp_path / "events.jsonl", script)


def test_each_of_2000_runs_can_be_reached_and_the_totals_are_those_of_stats(page, serve, tmp_path):
    runs = (short_run(n, f"r{n}", success=n % 7 > 0, tokens=(n, 3)) for n in range(2000))
    script = [step for run in runs for step in run]
    script[-1] = 2000, po.RunEndContext(False, stop_reason="cancelled", run_id="r1999")
    script += [(2001, po.UsageContext(0, 500, 5, cost=9)), (2001, po.ToolPostContext(0, "c", "t"))]
    script += [(2002, po.StreamContext(n, first_token_ms=100 * n)) for n in range(3)]
    path = write_script(tmp_path / "events.jsonl", script)
    page.goto(serve(path).url)
    stats = stats_of(path)
    keys = {
        "Runs": "runs",
        "Failed": "failure",
        "Tool calls": "tool_calls",
        "Tokens in": "input_tokens",
        "Tokens out": "output_tokens",
    }
    for name, key in keys.items():
        expect(fact(page, name)).to_have_text(f"{(stats | stats['outcomes'])[key]:,}")
    expect(fact(page, "Cost")).to_have_text(f"≥ ${stats['cost']:,.2f}")
    expect(fact(page, "First token p50")).to_have_text("100 ms")
    expect(fact(page, "Duration p50")).to_have_text("1.0 s")
    expect(page.locator(".summary")).to_have_text("50 of 2,000 runs")

    older = page.locator(".pager").get_by_role("link", name="Older")
    for newest in range(1999, 0, -50):
        expect(titles(page)).to_have_text(
            [f"question r{n}" for n in range(newest, newest - 50, -1)]
        )
        if newest > 50:
            older.press("Enter")
    expect(older).to_be_disabled()
    page.reload()
    open_run(page, "question r0")
    expect(titles(page)).to_have_count(50)


def test_a_search_leads_to_the_turn_of_its_match(page, serve, host):
    with host.run() as run:
        for index in range(60):
            run.turn(f"query {index}").end()
    page.goto(f"{serve('chat').url}#/runs?search=query+55+")
    open_run(page, "query 0")
    expect(page.locator(".details h3")).to_have_text("Turn 55")


def test_an_absent_hub_and_odd_addresses_are_explained(page, serve):
    url = serve("typo").url
    page.goto(f"{url}#/runs?run=.")
    expect(page.get_by_text("No hub named typo is open")).to_be_visible()
    expect(page.get_by_text("there is no such run")).to_be_visible()
    with page.expect_request(re.compile(r"api/runs\?since=")):
        page.goto(f"{url}#/runs?last=2h")
    expect(page.get_by_role("combobox", name="Time")).to_have_value("2h")


def test_a_word_late_in_a_long_prompt_is_found(page, serve, host):
    for query in ("padding " * 5000 + "the Needle, at last", "another"):
        with host.run() as run, run.turn(query):
            pass
    page.goto(serve("chat").url)
    expect(titles(page)).to_have_count(2)
    page.get_by_role("searchbox", name="Search").press_sequentially("needle")
    expect(page.locator("mark")).to_have_text(["Needle"])
    expect(titles(page)).to_have_count(1)
    page.reload()
    expect(page.get_by_role("searchbox", name="Search")).to_have_value("needle")
    expect(page.locator("mark")).to_have_text(["Needle"])


def test_a_search_shows_what_it_has_found_while_it_goes_on(page, serve, three_runs):
    held = []

    def one_run_at_a_time(route):
        if "before=" in route.request.url:
            held.append(route)
        else:
            route.continue_(url=route.request.url.replace("limit=50", "limit=1"))

    page.goto(serve(three_runs).url)
    expect(titles(page)).to_have_count(3)
    page.route(re.compile("api/runs.*search="), one_run_at_a_time)
    page.get_by_role("searchbox", name="Search").fill("question")
    expect(titles(page)).to_have_text(["question c"])
    expect(page.locator(".summary")).to_contain_text("searching")
    while not held:
        page.wait_for_timeout(10)
    held[0].continue_()
    expect(titles(page)).to_have_count(3)
    expect(page.locator(".summary")).to_have_text("3 found in 3 runs")


def test_the_chosen_run_outlasts_a_reload_and_a_sent_address(new_page, serve, three_runs):
    page = new_page()
    page.goto(serve(three_runs).url)
    choose(page, "Model", "large")
    open_run(page, "question b")
    page.get_by_role("treeitem", name="Turn 0").click()
    page.reload()
    other = new_page()
    other.goto(page.url)
    for one in (page, other):
        expect(one.locator(".run h2")).to_have_text("question b")
        expect(one.locator(".details h3")).to_have_text("Turn 0")
        expect(titles(one)).to_have_text(["question c", "question b"])

    page.go_back()
    expect(page.locator(".run")).to_have_count(0)
    page.go_back()
    expect(titles(page)).to_have_count(3)
    expect(page.get_by_role("combobox", name="Model")).to_have_value("")


def test_filters_narrow_the_list_and_its_totals(page, serve, three_runs):
    page.goto(serve(three_runs).url)
    choose(page, "Outcome", "failure")
    expect(titles(page)).to_have_text(["question b"])
    expect(fact(page, "Tokens in")).to_have_text("10")
    page.get_by_role("link", name="Clear").click()
    choose(page, "Time", "1h")
    expect(page.get_by_text("No run matches")).to_be_visible()
    choose(page, "Time", "custom")
    page.get_by_label("From (UTC)").fill("2023-11-15T12:00:30")
    page.get_by_label("To (UTC)").fill("2023-11-15T12:01:30")
    expect(titles(page)).to_have_text(["question b"])
    expect(page.locator("td.time")).to_have_text("2023-11-15 12:01:00")


def test_a_session_sums_its_runs_and_leads_to_them(page, serve, three_runs):
    page.goto(serve(three_runs).url)
    show_view(page, "Sessions")
    expect(titles(page)).to_have_text(["s2", "s1"])
    row = page.get_by_role("row").last
    expect(row.locator(".badge")).to_have_text(["1 success", "1 failure"])
    expect(row.locator(".number")).to_have_text(["2", "20", "4", "$1.00"])
    row.click()
    expect(titles(page)).to_have_text(["question b", "question a"])


def test_what_is_unknown_is_a_dash_and_a_partial_cost_says_so(page, serve, tmp_path):
    with recording(tmp_path) as host:
        with host.run() as run, run.turn("priced") as turn:
            turn.usage(5, 1, cost=0.00123)
        with host.run() as run, run.turn("no usage") as turn:
            turn.text("Hello")
    page.goto(serve(tmp_path).url)
    cells = page.get_by_role("row").filter(has_text="no usage").locator(".number")
    expect(cells).to_have_text(["1", "0", "–", "–", "–", re.compile("s$")])
    expect(fact(page, "Cost")).to_have_text("≥ $0.0012")
    expect(page.locator(".totals")).to_contain_text("1 unpriced call")


def test_new_runs_do_not_push_away_the_row_that_has_the_focus(page, serve, host):
    first = host.run(run_id="first")
    page.goto(serve("chat").url)
    titles(page).press("Shift")
    for _ in range(60):
        host.run().end()
    first.end("broken")
    expect(page.locator(".rows .badge")).to_have_text(["failure"])
    expect(page.get_by_role("link", name="first")).to_be_focused()
    expect(page.locator(".summary")).to_have_text("1 of 61 runs")
    page.get_by_role("button", name="Show newer").click()
    expect(titles(page)).to_have_count(50)


def test_an_address_that_leads_nowhere_says_so(page, serve, three_runs):
    url = serve(three_runs).url
    page.goto(f"{url}#/runs?run=1-bm9uZQ")
    expect(page.locator(".run").get_by_role("alert")).to_contain_text("run")
    expect(titles(page)).to_have_count(3)
    page.goto(f"{url}#/runs?since=yesterday")
    expect(page.locator(".rows").get_by_role("alert")).to_contain_text("since")
    page.goto(f"{url}#/constructor")
    expect(page.get_by_text("There is no such view")).to_be_visible()


def test_a_ledger_of_loopctl_is_shown(page, serve):
    path = shared("ledgers", "loopctl", "events.jsonl")
    page.goto(serve(path).url)
    expect(titles(page)).to_have_count(len({seen.run_id for seen in po.read_ledger(path)}))
