"""The README and the core's pages. Other pages are tested beside what they describe."""

import json
import re
import shlex
import subprocess
import sys

import pytest

from pyobserver.cli import EXTRAS
from tests.readme_picture import ANSWER, watched_and_served
from tests.support import ROOT, cli_command, doc_examples, require, run_python, wait_until

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text(encoding="utf-8"))


def test_the_readmes_unchanged_agent_is_watched_and_served(tmp_path):
    require("langchain_openai")
    with (
        watched_and_served(tmp_path) as (printed, url),
        require("httpx").Client(base_url=url, trust_env=False) as client,
    ):
        calls = wait_until(lambda: client.get("api/calls?outcome=ok").json()["items"][1:])
        [run] = wait_until(lambda: client.get("api/runs?outcome=success").json()["items"])
    assert printed == ANSWER + "\n"
    assert (calls[0]["tool"], run["turns"], run["calls"]) == ("weather", 2, 2)
    assert run["cost"] > 0


def test_the_readmes_consumer_is_killed_and_gets_every_token(tmp_path, start_process):
    (_, agent, consumer), commands = doc_examples("README.md"), doc_examples("README.md", "sh")[1]
    first = start_process(consumer, cwd=tmp_path)
    producer = start_process(agent, cwd=tmp_path)
    before = [first.stdout.readline() for _ in range(10)]
    first.kill()
    before += [line for line in first.stdout if line.endswith("\n")]
    first.wait()
    after = []
    for line in start_process(consumer, cwd=tmp_path).stdout:
        after.append(line)
        if "RunEndContext" in line:
            break
    assert producer.wait() == 0
    assert len(before) + len(after) in (104, 105)
    tokens = re.findall(r"delta=' (\d+)'", "".join(dict.fromkeys(before + after)))
    assert tokens == [str(number) for number in range(1, 101)]

    tail, ls = (
        subprocess.check_output(
            cli_command(*shlex.split(line, comments=True)[1:]), cwd=tmp_path, text=True
        )
        for line in commands.splitlines()
    )
    assert "1 2 3" in tail
    assert re.search(r"(?s)104 events.*billing", ls)


def test_the_readmes_make_targets_exist():
    [commands] = doc_examples("README.md", "console")
    for line in commands.splitlines():
        plan = subprocess.check_output(
            [*shlex.split(line, comments=True), "-nB"], cwd=ROOT, text=True
        )
        assert "-m venv" in plan


@pytest.mark.parametrize(
    "page", [f"docs/{n}.md" for n in ("choosing", "observers", "hub", "journal", "serving")]
)
def test_an_example_prints_what_its_page_says(page, tmp_path):
    [example], [output] = doc_examples(page), doc_examples(page, "text")
    assert run_python(example, cwd=tmp_path).stdout == output


def test_every_link_leads_to_a_file_and_every_page_is_listed():
    linked = {
        (page, (page.parent / target).resolve())
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose(page))
    }
    assert [(page.name, target.name) for page, target in linked if not target.exists()] == []
    assert set(PAGES[1:]) <= {target for page, target in linked if page == PAGES[0]}


def test_every_link_to_a_heading_finds_it():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", prose(page))
        return {re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings}

    broken = [
        (page.name, target, anchor)
        for page in PAGES
        for target, anchor in re.findall(r"\]\(([\w./-]*)#(.*?)\)", prose(page))
        if anchor not in anchors(page.parent / (target or page.name))
    ]
    assert broken == []


def test_every_install_line_names_the_clone_and_extras_that_pip_finds_there():
    """The distribution is on no index, so a line that names it would fail or fetch a stranger's."""
    require("setuptools")
    command = [sys.executable, "-m", "pip", "install", ".", "--dry-run", "--report=-", "--quiet"]
    command += ["--no-index", "--no-deps", "--no-build-isolation"]
    [found] = json.loads(subprocess.check_output(command, cwd=ROOT))["install"]
    extras = set(found["metadata"]["provides_extra"])

    named = set(EXTRAS.values())
    for path in [*PAGES, *ROOT.glob("pyobserver/**/*.py"), *ROOT.glob("examples/**/*.py")]:
        text = path.read_text(encoding="utf-8")
        for line in re.findall(r"pip install ([^`#\n]*)", text):
            assert "pyobserver" not in line, f"{path.name}: pip install {line}"
            named.update(*(one.split(",") for one in re.findall(r"\.\[([\w,-]+)\]", line)))
        named.update(re.findall(r'needs_extra\("(.*?)"\)', text))
    assert {"serve", "cost", "langchain"} <= named <= extras
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [extra for extra in extras if f"`{extra}`" not in readme] == []
