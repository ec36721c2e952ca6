"""The audit, the plots and the lag."""

import pyobserver as po
from tests.integrations.web.page.steps import (
    choose,
    expect,
    fact,
    recording,
    short_run,
    show_view,
    titles,
    write_script,
)


def test_all_denied_calls_are_found_with_who_refused_and_why(page, serve, tmp_path):
    with recording(tmp_path) as host, host.run() as run, run.turn("tidy up") as turn:
        for tool, verdict, who in [
            ("delete_file", "denied", {"rule": "paths", "reason": "outside the workspace"}),
            ("deploy", "rejected", {"decided_by": "ada", "reason": "not on a Friday"}),
        ]:
            call = turn.tool(tool, {"path": "/etc"})
            turn.emit(po.GateDecisionContext(0, call.id, tool, verdict, actor="bot", **who))
            call.result("refused", is_error=True)
        for number in range(400):
            turn.tool("search", number).result("")
    page.goto(serve(tmp_path).url)
    show_view(page, "Audit")
    expect(page.locator(".summary")).to_have_text("50 of 402 calls")
    choose(page, "Outcome", "refused")
    page.reload()
    expect(titles(page)).to_have_text(["deploy", "delete_file"])
    expect(page.locator("td.name")).to_have_text(
        ["rejected", "ada", "bot", "denied", "rule paths", "bot"]
    )
    expect(page.locator("td.reason")).to_have_text(["not on a Friday", "outside the workspace"])

    page.get_by_role("searchbox", name="Tool").fill("delete_*")
    expect(titles(page)).to_have_text(["delete_file"])
    titles(page).click()
    expect(page.locator(".below pre").first).to_contain_text('"path": "/etc"')
    fact(page, "Run").get_by_role("link").click()
    expect(page.locator(".run h2")).to_have_text("tidy up")


def test_plots_give_their_figures_as_tables_that_lead_to_the_runs(page, serve, tmp_path):
    script = [
        *short_run(0, "a", tokens=(1000, 50), cost=1.5),
        *short_run(3600, "b", tokens=(500, 20), cost=None, success=False),
    ]
    page.goto(serve(write_script(tmp_path / "events.jsonl", script)).url)
    show_view(page, "Plots")
    figures = {
        "Tokens": ["1,000", "50", "500", "20"],
        "Cost": ["$1.50", "–"],
        "Run duration": ["1.0 s"] * 4,
        "Errors": ["0", "0", "1", "0"],
    }
    for title, cells in figures.items():
        chart = page.get_by_role("region", name=title, exact=True)
        chart.get_by_role("button", name="Table").click()
        expect(chart.locator("td.number")).to_have_text(cells)
    bars = page.get_by_role("img", name="Tokens, in steps").locator(".bar")
    heights = bars.evaluate_all("bars => bars.map(bar => bar.style.height)")
    assert heights == ["50%", "2.5%", "25%", "1%"]
    expect(page.get_by_role("img", name="Time to first token")).to_contain_text("Unknown")
    chart.get_by_role("link").last.click()
    expect(titles(page)).to_have_text(["question b"])


def test_the_lag_of_readers_and_consumers_is_shown_and_kept_current(page, serve, agent, tmp_path):
    agent.host.run().end()
    with po.read_events(tmp_path / "journal", consumer="billing", follow=True) as billing:
        billing.recv(timeout=20)
        billing.commit()
        page.goto(serve("chat").url)
        show_view(page, "Lag")
        behind = page.get_by_role("row", name="billing").locator(".number").first
        expect(behind).to_have_text("1")
        expect(page.get_by_role("table", name="Readers").locator("td").first).to_be_visible()
        billing.recv(timeout=20)
        billing.commit()
        expect(behind).to_have_text("0")
