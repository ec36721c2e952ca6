"""Imports run one way, as docs/architecture.md says."""

import ast
import importlib
import re

import pytest

import pyobserver
from tests.support import ROOT, run_python

PACKAGE = ROOT / "pyobserver"
LAYERS = [
    *("_core", "_signals", "_log", "_later", "_exit", "events", "redaction", "host", "testing"),
    *("runs", "journal", "hub", "control", "ledger", "sources", "feed", "encoders"),
    *("streams", "tools"),
    *("effects", "_pytest_plugin", "integrations", "cli", "__main__"),
]
LOADED_ON_DEMAND = {"sources": "integrations.nats", "runs": "sources"}
MAY_USE_CORE = {"_later", "events", "redaction", "host", "journal", "hub", "ledger"}
PUBLIC_ONLY = {"integrations", "cli"}
# The adapters' side of the gate and of reading a reply, which is not promised to users.
FOR_ADAPTERS = {
    ("integrations", "pyobserver.tools.framework_call", "FrameworkCall"),
    ("integrations", "pyobserver.streams.pushing", "ReplyFeed"),
}
# What the commands and the web app share with the fold is not promised either.
FOR_VIEWS = "pyobserver.runs.internal"
SOURCES = [path for path in sorted(PACKAGE.rglob("*.py")) if path != PACKAGE / "__init__.py"]


def imports(source):
    """Each as (module, name or None, whether it is inside a function). `po.name` counts as one."""
    nodes = list(ast.walk(ast.parse(source)))
    inner = {one for node in nodes if isinstance(node, ast.FunctionDef) for one in ast.walk(node)}
    names = [one for node in nodes if isinstance(node, ast.Import) for one in node.names]
    aliases = {one.asname or one.name for one in names if one.name == "pyobserver"}
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((alias.name, None, node in inner) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield from ((module, alias.name, node in inner) for alias in node.names)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in aliases:
            yield "pyobserver", node.attr, node in inner


def is_public(module, name):
    if module == "pyobserver":
        return name is None or name in dir(pyobserver) or name in pyobserver._SUBMODULES
    layer, *rest = module.split(".")[1:]
    if module == FOR_VIEWS:
        return name in importlib.import_module(module).__all__
    if layer == "integrations":
        return len(rest) <= 1 and not any(part[0] == "_" for part in (*rest, name) if part)
    if rest or layer not in pyobserver._SUBMODULES:
        return False
    return name is None or name in importlib.import_module(module).__all__


def faults(layer, source):
    for module, name, is_on_demand in imports(source):
        if module.startswith("."):
            yield f"{module} is relative"
        if module.partition(".")[0] != "pyobserver":
            continue
        home = (
            pyobserver._MODULE_OF.get(name, name or "") if module == "pyobserver" else module[11:]
        )
        used = home.partition(".")[0]
        if used == layer or (
            is_on_demand and LOADED_ON_DEMAND.get(layer) in (home, f"{home}.{name}")
        ):
            continue
        if used in LAYERS and LAYERS.index(used) > LAYERS.index(layer):
            yield f"{used} comes after {layer}"
        elif used == "_core" and layer not in MAY_USE_CORE:
            yield f"{layer} may not use _core"
        elif (
            layer in PUBLIC_ONLY
            and used not in ("_later", "_signals")
            and (layer, module, name) not in FOR_ADAPTERS
            and not is_public(module, name)
        ):
            yield f"{module}.{name} is not public"


def test_no_import_runs_against_the_layers():
    found = [
        f"{path.relative_to(ROOT)}: {fault}"
        for path in SOURCES
        for fault in faults(
            path.relative_to(PACKAGE).parts[0].removesuffix(".py"), path.read_bytes()
        )
    ]
    assert found == []


@pytest.mark.parametrize(
    ("layer", "statement"),
    [
        ("host", "from pyobserver import EventHub"),
        ("events", "def f():\n import pyobserver.ledger.reading.reader"),
        ("feed", "from pyobserver import _core"),
        ("host", "import pyobserver as po\npo.EventHub"),
        ("cli", "import pyobserver\npyobserver._core"),
        ("runs", "from pyobserver.sources import locate"),
        ("sources", "def f():\n from pyobserver.integrations import otel"),
        ("cli", "from pyobserver.tools.framework_call import FrameworkCall"),
        ("cli", "from pyobserver.hub.hub import EventHub"),
        ("cli", "from pyobserver.integrations._common import x"),
    ],
)
def test_the_check_catches_a_wrong_import(layer, statement):
    assert len(list(faults(layer, statement))) == 1


def test_the_ring_needs_no_python():
    plain = [path for path in (ROOT / "csrc").rglob("*.[ch]") if path.parent.name != "python"]
    assert plain
    for path in plain:
        assert not re.search(r'Python\.h|"py_', path.read_text(encoding="utf-8")), path


def test_using_the_core_loads_no_heavy_package():
    done = run_python("""
        import sys
        before = set(sys.modules)
        import pyobserver
        print(*set(sys.modules) - before)
        from pyobserver import EventHub, EventLedgerObserver, ObserverHost, attach
        import pyobserver.effects, pyobserver.integrations, pyobserver.streams, pyobserver.tools
        loaded = {name.partition(".")[0] for name in set(sys.modules) - before}
        print(*sorted(loaded - sys.stdlib_module_names))
    """)
    assert done.stdout.splitlines() == ["pyobserver", "_cffi_backend orjson pyobserver"]
