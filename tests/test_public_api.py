"""Pins the public names and signatures, so that a change to them is a diff that someone chose."""

import ast
import enum
import inspect
import os
import re

import pytest

import pyobserver
from tests.support import ROOT, require, run_python

SNAPSHOTS = ROOT / "tests" / "public_api"
INTEGRATIONS = ["langchain", "mcp", "nats", "openai_agents", "otel", "pydantic_ai", "web"]
# Exported for annotations. Users never construct them, so that may change.
MADE_BY_US = {"Call", "Columns", "LedgerReader", "Run", "Subscription", "Turn"}
MADE_BY_US |= {"ActionHandle", "AsyncEffectStream", "Dispatch", "EffectStream", "Record"}
MADE_BY_US |= {"Instrumentation"}
MADE_BY_US |= {"EventReader", "NatsSubscription", "CallState", "RunState", "TurnState"}
PROTOCOLS = {"__call__", "__enter__", "__aenter__", "__iter__", "__aiter__", "__len__"}


def signature(function):
    try:
        found = inspect.signature(function)
    except ValueError:
        return "(...)"
    bare = [one.replace(annotation=one.empty) for one in found.parameters.values()]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    return re.sub(r"<function (\w+) at \w+>", r"\1", text)


def is_ours(cls):
    return cls.__module__.startswith("pyobserver")


def describe_class(name, cls):
    bases = [b.__name__ for b in cls.__mro__[1:] if b.__name__ in pyobserver.__all__]
    if issubclass(cls, enum.Enum):
        yield f"enum {name}: {' '.join(f'{one.name}={one.value}' for one in cls)}"
    elif issubclass(cls, BaseException):
        yield f"exception {name}({', '.join(base.__name__ for base in cls.__bases__)})"
    elif issubclass(cls, dict):
        yield f"dict {name}: {' '.join(sorted(cls.__required_keys__ | cls.__optional_keys__))}"
    else:
        has_constructor = name not in MADE_BY_US and not getattr(cls, "_is_protocol", False)
        yield " < ".join([f"class {name}{signature(cls) if has_constructor else ''}", *bases])
        inherited = {member for base in bases for member in dir(getattr(pyobserver, base))}
        yield from describe_members(cls, inherited)


def describe_members(cls, inherited):
    members = {name for base in cls.__mro__ if is_ours(base) for name in vars(base)}
    fields = getattr(cls, "__dataclass_fields__", {}).keys()
    for name in sorted(members - inherited - fields):
        if name in PROTOCOLS:
            yield f"    {name}"
        elif name[0] != "_":
            member = getattr(cls, name)
            prefix = "async " if inspect.iscoroutinefunction(member) else ""
            is_method = inspect.isroutine(member) and callable(member)
            yield f"    {prefix}{name}{signature(member) if is_method else ''}"


def describe(module):
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if inspect.isclass(value) and is_ours(value):
            yield from describe_class(name, value)
        elif inspect.isfunction(value):
            yield f"{'async ' * inspect.iscoroutinefunction(value)}def {name}{signature(value)}"
        else:
            yield name


def check(name):
    text = "".join(f"{line}\n" for line in describe(require(name)))
    if os.environ.get("UPDATE_API"):
        (SNAPSHOTS / f"{name}.txt").write_text(text, encoding="utf-8")
    assert text == (SNAPSHOTS / f"{name}.txt").read_text(encoding="utf-8")


@pytest.mark.parametrize("module", ["", *(f".{name}" for name in pyobserver._SUBMODULES)])
def test_the_api_is_as_pinned(module):
    check(f"pyobserver{module}")


@pytest.mark.parametrize("module", INTEGRATIONS)
def test_the_api_of_each_extra_is_as_pinned(module):
    check(f"pyobserver.integrations.{module}")


def test_type_checkers_see_the_same_names():
    stub = ast.parse((ROOT / "pyobserver" / "__init__.pyi").read_bytes())
    homes = {
        alias.asname: node.module.removeprefix("pyobserver.")
        for node in stub.body
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    assert homes == pyobserver._MODULE_OF


def test_any_name_may_be_the_first_that_a_program_imports():
    done = run_python("""
        import os, pyobserver

        for name in {module: name for name, module in pyobserver._MODULE_OF.items()}.values():
            if not os.fork():
                getattr(pyobserver, name)
                os._exit(0)
            print(os.wait()[1])
    """)
    assert set(done.stdout.split()) == {"0"}, done.stderr
