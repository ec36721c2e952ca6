import os
import re
import subprocess
import sys

from pyobserver.cli import COMMANDS
from tests.cli.helpers import stamped, write_ledger
from tests.cli.test_tail import one_of_each_kind
from tests.support import ROOT, doc_examples


def test_the_examples_run(tmp_path):
    script = 'pyobserver() { "$PYTHON" -m pyobserver "$@"; }\n'
    script += "".join(doc_examples("docs/cli.md", "sh"))
    environment = os.environ | {"PYTHON": sys.executable}
    done = subprocess.run(["sh", "-ec", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search("text +Hi", done.stdout)
    assert "write_file" in (tmp_path / "writes.csv").read_text()


def test_every_command_and_every_key_of_a_report_is_in_the_manual(cli, tmp_path):
    path = write_ledger(tmp_path, stamped(*one_of_each_kind("x")))
    names = {*COMMANDS, *cli("stats", path, "--json").json, *cli("audit", path, "--json").json[0]}
    manual = (ROOT / "docs" / "cli.md").read_text(encoding="utf-8")
    assert {name for name in names if f"`{name}`" not in manual} == set()
