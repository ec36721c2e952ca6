"""The README and the core's pages. Other pages are tested beside what they describe."""

import re
import shlex
import subprocess

import pytest

from tests.support import ROOT, cli_command, doc_examples, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_readmes_example_is_seen_by_its_commands(tmp_path, start_process):
    [example], [commands] = doc_examples("README.md"), doc_examples("README.md", "sh")
    watch, look_back = (cli_command(*shlex.split(line)[1:]) for line in commands.splitlines())
    watcher = start_process(watch, cwd=tmp_path)
    run_python(example, cwd=tmp_path)
    assert "It is 4." in watcher.communicate(timeout=60)[0]
    assert re.search(
        r"events\D+7\b|\b7 events", subprocess.check_output(look_back, cwd=tmp_path, text=True)
    )


def test_the_readmes_make_targets_exist():
    [commands] = doc_examples("README.md", "console")
    for line in commands.splitlines():
        plan = subprocess.check_output(
            [*shlex.split(line, comments=True), "-nB"], cwd=ROOT, text=True
        )
        assert "-m venv" in plan


@pytest.mark.parametrize("page", ["docs/observers.md", "docs/hub.md", "docs/journal.md"])
def test_an_example_prints_what_its_page_says(page, tmp_path):
    [example], [output] = doc_examples(page), doc_examples(page, "text")
    assert run_python(example, cwd=tmp_path).stdout == output


def test_every_link_leads_to_a_file_and_every_page_is_listed():
    linked = {
        (page, (page.parent / target).resolve())
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    }
    assert [(page.name, target.name) for page, target in linked if not target.exists()] == []
    assert set(PAGES[1:]) <= {target for page, target in linked if page == PAGES[0]}
