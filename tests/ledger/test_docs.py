import re
import shutil
import subprocess

import pytest

import pyobserver as po
from pyobserver.events.table import KINDS
from tests.ledger.helpers import host_of, lines, note, notes, one_of_each_kind, rows
from tests.support import ROOT, doc_examples, require, unavailable


def documented_kinds():
    page = (ROOT / "docs/events.md").read_text("utf-8")
    table = re.findall(r"^\|(.*`on_.*)\|$", page, flags=re.MULTILINE)
    cells = [[cell.strip(" `") for cell in line.split("|")] for line in table]
    return {kind: rest for kind, *rest in cells}


@pytest.fixture
def emitted_kinds(tmp_path):
    with po.EventLedgerObserver(tmp_path) as ledger:
        host = host_of(ledger)
        for seen in one_of_each_kind():
            getattr(host, KINDS[seen.kind].callback)(seen.event)
    return {row["kind"] for row in rows(tmp_path)}


def test_each_kind_that_is_emitted_has_a_row_in_the_table(emitted_kinds):
    assert emitted_kinds == set(po.EventKind)
    assert emitted_kinds <= documented_kinds().keys()


def test_each_row_of_the_table_is_emitted_with_the_fields_that_it_names(emitted_kinds):
    assert documented_kinds().keys() <= emitted_kinds
    for kind, (callback, context, required, optional, _) in documented_kinds().items():
        row = KINDS[kind]
        assert (callback, context) == (row.callback, row.context.__name__)
        fields = [one for one in row.fields if one.name != "run_id"]
        assert required == ", ".join(one.name for one in fields if not one.kw_only)
        assert optional == ", ".join(one.name for one in fields if one.kw_only)


@pytest.mark.parametrize("page", ["docs/events.md", "docs/ledger.md"])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = doc_examples(page)
    assert examples
    exec("\n".join(examples), {})


@pytest.fixture
def rotated_ledger(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with po.EventLedgerObserver("runs", max_bytes=2000) as ledger:
        po.deliver(one_of_each_kind() * 2, ledger)
        ledger.on_usage(po.UsageContext(0, 5, None, model="m1"))
    return ledger


def test_the_duckdb_query_sums_tokens_by_model(rotated_ledger):
    with rotated_ledger.path.open("ab") as file:
        file.write(b'{"v":1,"seq":\n')
    with po.EventLedgerObserver("runs") as ledger:
        ledger.on_custom(note("x\udc00"))
        ledger.on_usage(po.UsageContext(0, 2, None, model="m1"))
    (query,) = doc_examples("docs/ledger.md", "sql")
    assert require("duckdb").sql(query).fetchall() == [("m1", 7, None), ("m2", 240, 60)]


def test_the_jq_command_prints_the_text(rotated_ledger):
    if not shutil.which("jq"):
        unavailable("needs the program jq")
    (command,) = doc_examples("docs/ledger.md", "sh")
    assert subprocess.check_output(command, shell=True).decode() == "WrongOne\nmoment 🙂" * 2


def test_the_stated_depth_is_read(tmp_path):
    deep = lines(1).replace(b'"data":1', b'"data":' + b"[" * 898 + b"]" * 898)
    (tmp_path / "events.jsonl").write_bytes(deep)
    (value,) = notes(po.read_ledger(tmp_path, strict=True))
    for _ in range(897):
        (value,) = value
    assert value == []
