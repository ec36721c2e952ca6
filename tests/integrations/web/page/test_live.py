"""The plot of tokens/s, and following the newest run."""

import re

import pyobserver as po
from tests.integrations.web.page.steps import (
    choose,
    expect,
    open_run,
    show_view,
    titles,
    write_script,
)


def test_tokens_per_second_rise_while_a_reply_streams(page, serve, host):
    turn = host.run().turn("tell me")
    page.goto(serve("chat").url)
    legend = page.get_by_role("region", name="Tokens/s").get_by_role("listitem")
    expect(legend).to_have_text(["now 0", "peak 0"])
    # A batch has one time. Only the first of them changes the server's version.
    for tokens in (40, 70, 90):
        host.text_batch([turn] * tokens, ["word "] * tokens)
        expect(legend.last).to_have_text(f"peak {tokens}")


def test_an_old_ledger_shows_its_last_tokens_per_second_also_by_keyboard(page, serve, tmp_path):
    script = [
        (0, po.RunStartContext(run_id="r")),
        *[(second, po.TextDeltaContext(0, "a", run_id="r")) for second in (1, 1.5, 1.9, 3)],
        (3, po.RunEndContext(True, run_id="r")),
    ]
    page.goto(serve(write_script(tmp_path / "events.jsonl", script)).url)
    show_view(page, "Plots")
    plot = page.get_by_role("region", name="Tokens/s")
    expect(plot.get_by_role("listitem")).to_have_text(["peak 3"])
    heights = plot.locator(".bar").evaluate_all("bars => bars.map(bar => bar.style.height)")
    assert heights == ["75%", "25%"]
    plot.get_by_role("button", name="Table").press("Enter")
    cells = ["2023-11-15 12:00:01", "3", "2023-11-15 12:00:03", "1"]
    expect(plot.get_by_role("cell")).to_have_text(cells)


def begin(host, title, **options):
    (run := host.run(**options)).turn(title).text(f"on {title}")
    return run


def test_the_page_follows_each_run_to_its_end_and_then_the_newest(page, serve, host):
    page.goto(serve("chat").url)
    follow, shown = page.get_by_role("button", name="Follow newest"), page.locator(".run h2")
    follow.press("Enter")
    expect(follow).to_have_attribute("aria-pressed", "true")
    first = begin(host, "first")
    expect(page.locator(".reply")).to_contain_text("on first")
    expect(follow).to_be_focused()
    begin(host, "second").end()
    first.end()
    expect(shown).to_have_text("second")
    expect(follow).to_be_focused()

    page.reload()
    begin(host, "third")
    expect(shown).to_have_text("third")
    expect(page.locator(".rows [aria-current=true]")).to_have_text("third")
    # The runs that it went through are no steps of the browser's history.
    page.go_back()
    expect(follow).to_have_attribute("aria-pressed", "false")
    expect(shown).to_have_count(0)


def test_a_reload_stays_with_the_run_that_is_followed(page, serve, host):
    first = begin(host, "first")
    page.goto(f"{serve('chat').url}#/runs?follow=1")
    expect(page.locator(".run h2")).to_have_text("first")
    begin(host, "second")
    expect(titles(page)).to_have_count(2)
    # Leave first, so that the answer below cannot be one to the old page.
    address = page.url
    page.goto("about:blank")
    with page.expect_response(re.compile("api/follow")) as answered:
        page.goto(address)
    assert answered.value.json()["run"]["query"] == "first"
    first.end()
    expect(page.locator(".run h2")).to_have_text("second")


def test_following_keeps_to_the_filters_and_ends_with_a_choice_of_the_reader(page, serve, host):
    begin(host, "bad").end("ValueError: no")
    begin(host, "good").end()
    page.goto(f"{serve('chat').url}#/runs?follow=1")
    follow, shown = page.get_by_role("button", name="Follow newest"), page.locator(".run h2")
    expect(shown).to_have_text("good")
    for choice in (
        lambda: open_run(page, "bad"),
        page.get_by_role("treeitem", name="Turn 0").click,
        follow.click,
        page.get_by_role("button", name="Close").click,
    ):
        choice()
        expect(follow).to_have_attribute("aria-pressed", "false")
        expect(page).not_to_have_url(re.compile("follow"))
        follow.click()
        expect(shown).to_have_text("good")
    page.get_by_role("button", name="Filters").click()
    choose(page, "Outcome", "failure")
    expect(titles(page)).to_have_text(["bad"])
    expect(shown).to_have_text("bad")
