"""Users' text stays text, and reads in its own direction."""

import pyobserver as po
from tests.integrations.web.page.steps import (
    CONTROL,
    expect,
    open_run,
    recording,
    show_view,
    titles,
)

HTML = '<img src=x onerror="window.ran=1"><script>window.ran=1</script></p><b>&amp;'

# Gives the left edge of each of some pieces of an element's text.
LEFT_EDGES = """(element, pieces) => pieces.map((piece) => {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  while (!walker.nextNode().data.includes(piece));
  const [range, start] = [new Range(), walker.currentNode.data.indexOf(piece)];
  range.setStart(walker.currentNode, start);
  range.setEnd(walker.currentNode, start + piece.length);
  return range.getBoundingClientRect().left;
})"""


def from_left_to_right(element, *pieces):
    edges = dict(zip(pieces, element.evaluate(LEFT_EDGES, pieces), strict=True))
    return sorted(pieces, key=edges.get)


def test_html_from_a_model_a_tool_or_a_file_name_stays_text(page, serve, tmp_path):
    folder = tmp_path / "<img src=x>{{title}}"
    with recording(folder) as host, host.run(run_id=HTML, session_id=HTML) as run:
        turn = run.turn(HTML)
        turn.emit(po.ResponseContext(0, HTML, thinking=HTML))
        turn.usage(1, 1, model=HTML)
        call = turn.tool(HTML, {"__proto__": HTML, "tag": "script"})
        turn.emit(po.GateDecisionContext(0, call.id, HTML, HTML, reason=HTML, decided_by=HTML))
        call.result(HTML)
        turn.emit(po.Unknown("constructor", {"data": HTML}))
        run.end(HTML)

    def shows_it_as_text(*selectors):
        for selector in selectors:
            expect(page.locator(selector).first).to_have_text(HTML)
        assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)

    page.goto(serve(folder).url)
    expect(page.locator(".source")).to_have_text(str(folder))
    open_run(page, HTML)
    shows_it_as_text(".run h2", ".query", ".reply", ".thinking .value", ".details .notice")
    page.locator("a.call").click()
    shows_it_as_text(".details h3", ".decision .badge", ".decision b", "pre.plain")
    page.get_by_role("searchbox", name="Search").fill(HTML)
    shows_it_as_text("mark")
    show_view(page, "Sessions")
    shows_it_as_text(".sessions .main-link")
    show_view(page, "Plots")
    shows_it_as_text(".plots td.main")
    show_view(page, "Audit")
    shows_it_as_text(".audit .main-link", "td.reason")
    assert page.evaluate("window.ran") is None


def test_each_paragraph_is_set_in_its_own_direction(page, serve, host):
    with host.run() as run, run.turn("מה השעה?") as turn:
        turn.text("الساعة الآن 12!\nIt is noon.")
    page.goto(serve("chat").url)
    open_run(page, "מה השעה?")
    for element in (titles(page), page.locator(".run h2"), page.locator(".query")):
        assert from_left_to_right(element, "מה", "השעה", "?") == ["?", "השעה", "מה"]
    order = from_left_to_right(page.locator(".reply"), "الساعة", "!", "It", ".")
    assert order == ["It", ".", "!", "الساعة"]


def test_no_character_can_disguise_a_call_that_is_to_be_approved(page, serve, agent):
    command = "cp אחד שתיים \u202etxt.sh\u202c\u200b\U000e0041 end"
    agent.ask(agent.host.run().turn(), {"command": command})
    page.goto(serve("chat", *CONTROL).url)
    show_view(page, "Approvals")
    shown = page.locator("article pre")
    expect(shown.locator(".code-point")).to_have_text(["U+202E", "U+202C", "U+200B", "U+E0041"])
    words = ["cp", "אחד", "שתיים", "txt", "sh", "end"]
    assert from_left_to_right(shown, *words) == words
