"""What the tests of the page do again and again."""

import contextlib
import json
import subprocess

import pyobserver as po
from tests.support import cli_command, require

CONTROL = ("--control", "--token", "dummy&token")
NOON = 1_700_049_600  # This is 2023-11-15 12:00:00 UTC.


def expect(locator):
    return require("playwright.sync_api").expect(locator)


@contextlib.contextmanager
def recording(folder):
    """A host that writes a ledger."""
    host = po.ObserverHost(raise_errors=True)
    with po.EventLedgerObserver(folder) as ledger:
        host.register(ledger)
        yield host


def write_script(path, script):
    """Write a ledger from (seconds after noon, event), or (seconds, event, missed before it)."""
    seq = 0
    with path.open("w", encoding="utf-8") as file:
        for second, event, *missed in script:
            seq += 1 + sum(missed)
            time_ns = NOON * 10**9 + round(second * 10**9)
            print(
                po.ObservedEvent(event, "p", seq, time_ns, missed=sum(missed)).to_json(), file=file
            )
    return path


def short_run(second, name, *, session="", model="m", success=True, tokens=(10, 2), cost=0.5):
    """The script of a run with one turn, which takes a second."""
    return [
        (second, po.RunStartContext(session_id=session, run_id=name)),
        (second, po.TurnStartContext(0, query=f"question {name}", run_id=name)),
        (second + 1, po.UsageContext(0, *tokens, model=model, cost=cost, run_id=name)),
        (second + 1, po.TurnEndContext(0, success, run_id=name)),
        (second + 1, po.RunEndContext(success, run_id=name)),
    ]


def stats_of(source):
    command = cli_command("stats", "--json", source)
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def titles(page):
    return page.locator(".rows .main-link")


def tree_rows(page):
    return page.get_by_role("treeitem").locator(".row-label")


def show_view(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()


def open_run(page, title):
    page.locator(".rows").get_by_role("link", name=title, exact=True).click()
    expect(page.get_by_role("tree")).to_be_visible()


def choose(page, label, option):
    page.get_by_role("combobox", name=label).select_option(option)


def fact(scope, name):
    """The value beside a name in a list of facts or totals."""
    return scope.locator(f"dt:text-is('{name}') + dd")
