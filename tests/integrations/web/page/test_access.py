"""The page by keyboard, under axe's checks, and on a phone."""

import pytest

import pyobserver as po
from tests.integrations.web.page.steps import CONTROL, expect, open_run, show_view, titles
from tests.support import require

COLOUR_RULES = ["color-contrast", "link-in-text-block"]
LONG = "a_name_with_no_place_to_break_" * 5

VIOLATIONS = """async (options) => {
  const { violations } = await axe.run({ resultTypes: ["violations"], ...options });
  return violations.flatMap(({ id, nodes }) => nodes.map((n) => [id, n.html, n.failureSummary]));
}"""

# Gives the elements past the window's edge, except in a clipped line or a plot's table.
TOO_WIDE = """() => [...document.querySelectorAll("body *")]
  .filter((node) => !node.parentElement.closest(".clip, .source, .badge, .row-label, .figures"))
  .filter((node) => node.getBoundingClientRect().right > innerWidth + 1)
  .map((node) => node.outerHTML.slice(0, 80))"""


@pytest.fixture
def url(serve, agent):
    """A server with something of each kind to show."""
    host = agent.host
    host.run(session_id=LONG).end(stop_reason="cancelled", error="ada stopped it")
    with host.run(session_id="s1") as run, run.turn(LONG) as turn:
        turn.usage(1_200_000, 30_000, model=LONG, cost=12.5)
        run.end("ValueError: no")
    run = host.run(session_id="s1", metadata={"user": "ada", "tries": 2})
    turn = run.turn("ship it")
    turn.request(model="m", system="Be brief.", messages=[{"role": "user", "content": "ship it"}])
    turn.emit(po.StreamFailureContext(0, "Overloaded: later"))
    turn.emit(po.ResponseContext(0, "Shipping.", thinking="Hm.", stop_reason="max_tokens"))
    agent.call(turn, "read_file", {"path": LONG})
    agent.call(turn, "delete_file", {"path": "/"}, "c2")
    with host.run(parent=run) as child, child.turn("check") as inner:
        inner.text("Fine.")
    agent.ask(turn, {"version": 2, "note": f"\u202e{LONG}"}, "c3")
    return serve("chat", *CONTROL).url


def each_screen(page, url):
    """Go to each screen in turn, and yield its name once it is drawn."""

    def drawn(selector):
        expect(page.locator(selector).first).to_be_visible()
        return selector

    page.goto(url)
    expect(titles(page)).to_have_count(4)
    page.locator(".rate").get_by_role("button", name="Table").click()
    drawn(".rate td")
    yield drawn(".totals .figure:text-is('4')")
    page.get_by_role("button", name="Follow newest").click()
    drawn(".run [aria-pressed=true]")
    yield drawn(".reply")
    page.get_by_role("button", name="Close").click()
    page.get_by_role("searchbox", name="Search").fill("ship")
    drawn("mark")
    open_run(page, "ship it")
    page.get_by_role("button", name="Stop run").click()
    yield drawn(".reply")
    page.get_by_role("treeitem", name="Turn 0").first.click()
    yield drawn(".message")
    page.get_by_role("treeitem", name="delete_file").click()
    yield drawn(".decision")
    show_view(page, "Sessions")
    yield drawn(".sessions td")
    show_view(page, "Plots")
    page.get_by_role("region", name="Runs", exact=True).get_by_role("button").click()
    yield drawn(".breakdowns td")
    show_view(page, "Audit")
    page.get_by_role("button", name="delete_file").click()
    yield drawn(".below")
    show_view(page, "Lag")
    yield drawn(".lag td")
    show_view(page, "Approvals")
    yield drawn(".code-point")
    page.goto(url.replace("dummy", "wrong"))
    yield drawn(".sign-in")


def violations(page, **options):
    if not page.evaluate("'axe' in window"):
        page.evaluate(require("axe_playwright_python.sync_playwright").Axe().axe_script)
    return page.evaluate(VIOLATIONS, options)


def test_axe_finds_nothing_on_any_screen_in_light_or_dark(page, url):
    for screen in each_screen(page, url):
        page.emulate_media(color_scheme="light")
        assert violations(page) == [], screen
        page.emulate_media(color_scheme="dark")
        assert violations(page, runOnly=COLOUR_RULES) == [], screen


def test_every_screen_fits_a_phone(page, url):
    page.set_viewport_size({"width": 320, "height": 640})
    for screen in each_screen(page, url):
        assert page.evaluate(TOO_WIDE) == [], screen
        assert violations(page, rules={"target-size": {"enabled": True}}) == [], screen


def test_a_run_is_found_opened_walked_and_closed_by_keyboard(page, url):
    def tab_to(target):
        for _ in range(30):
            page.keyboard.press("Tab")
            if target.evaluate("node => node === document.activeElement"):
                return
        raise AssertionError(f"Tab does not reach {target}")

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    page.goto(url)
    expect(titles(page)).to_have_count(4)
    press("Tab", "Enter")
    expect(page.get_by_role("main")).to_be_focused()
    tab_to(titles(page).first)
    press("ArrowDown", "Enter")
    expect(page.locator(".run")).to_be_focused()
    expect(page.get_by_role("treeitem")).to_have_count(7)
    tab_to(page.get_by_role("treeitem").first)
    press("ArrowDown", "ArrowRight", "ArrowDown")
    expect(page.get_by_role("treeitem", name="delete_file", selected=True)).to_be_focused()
    expect(page.locator(".details h3")).to_have_text("delete_file")
    press("ArrowLeft", "ArrowLeft")
    expect(page.get_by_role("treeitem")).to_have_count(2)
    press("Enter")
    expect(page.locator(".details")).to_be_focused()
    press("Escape")
    expect(page.get_by_role("link", name="ship it")).to_be_focused()

    tab_to(page.get_by_role("link", name="Approvals"))
    press("Enter")
    tab_to(page.get_by_role("button", name="Approve"))
    press("Space")
    expect(page.locator("article .badge")).to_have_text("approved")
