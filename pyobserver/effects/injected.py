"""Knows the arguments that a framework hands to a tool, without importing any framework.

Those arguments hold credentials, connections and ids that differ in every run, so they must not be
recorded.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Annotated, Any, ForwardRef, Union, get_args, get_origin

from pyobserver._signals import suppress_own

# Classes are listed by package, since they move between modules. Their subclasses count too.
_CLASSES = {
    "agents": {"RunContextWrapper"},
    "fastmcp": {"Context"},
    "langchain_core": {
        *("BaseCallbackManager", "BaseRunManager", "RunnableConfig"),
        *("InjectedToolArg", "_DirectlyInjectedToolArg"),
    },
    "langgraph": {"BaseStore", "Runtime", "ToolRuntime"},
    "mcp": {"Context", "RequestContext", "Resolve", "ServerRequestContext"},
    "pydantic_ai": {"RunContext"},
    "pyobserver": {"ToolContext"},
}
# These annotations mark an argument whose value looks ordinary. If an annotation cannot be
# evaluated, we go by these names.
_MARKS = {
    *("InjectedState", "InjectedStore", "InjectedToolArg", "InjectedToolCallId"),
    *("RunnableConfig", "StreamWriter"),
}
_CONFIG_KEYS = {
    *("callbacks", "configurable", "max_concurrency", "metadata"),
    *("recursion_limit", "run_id", "run_name", "tags"),
}


def is_context(argument: object) -> bool:
    """Whether an argument's value shows that a framework passed it."""
    return _is_config(argument) or is_live_context(argument)


def _is_config(value: Any) -> bool:
    """Whether it looks like a RunnableConfig, which is a plain dict at run time."""
    return (
        type(value) is dict
        and isinstance(value.get("configurable"), dict)
        and value.keys() <= _CONFIG_KEYS
    )


def is_live_context(value: object) -> bool:
    """As `is_context`, for any part of a request.

    Plain JSON never counts, even if it looks like a config.
    """
    if type(value) is dict:
        return _is_config(value) and is_live_context(value.get("callbacks"))
    if isinstance(value, types.FunctionType):  # LangGraph's stream writer is a closure.
        return _package(value) == "langgraph"
    return _is_context_class(type(value))


def _package(defined: object) -> str:
    return str(getattr(defined, "__module__", "")).partition(".")[0]


def _is_context_class(kind: type[Any]) -> bool:
    return any(base.__name__ in _CLASSES.get(_package(base), ()) for base in kind.__mro__)


def injected_parameters(function: Callable[..., Any]) -> set[str]:
    """The parameters whose annotation says that a framework fills them in."""
    namespace = _globals_of(function)
    return {
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if _is_injected(parameter.annotation, namespace)
    }


def _globals_of(function: Any) -> dict[str, Any]:
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _globals_of(function.func)
    if not inspect.isroutine(function):
        function = inspect.unwrap(type(function).__call__)
    return getattr(function, "__globals__", {})


def _is_injected(annotation: Any, namespace: dict[str, Any]) -> bool:
    if isinstance(annotation, ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        # Each annotation is evaluated alone, since `get_type_hints` fails for all if one name is
        # undefined.
        with suppress_own(Exception):
            if _is_injected(eval(annotation, namespace), namespace):
                return True
        return any(name in _MARKS for name in _names_in(annotation))
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        marks = (mark if isinstance(mark, type) else type(mark) for mark in parts[1:])
        return any(map(_is_context_class, marks)) or _is_injected(parts[0], namespace)
    if origin in (Union, types.UnionType):
        return all(_is_injected(part, namespace) for part in parts if part is not type(None))
    kind = origin or annotation
    return isinstance(kind, type) and _is_context_class(kind)


def _names_in(annotation: str) -> Iterator[str]:
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse(annotation)):
            if isinstance(node, ast.Name | ast.Attribute):
                yield node.id if isinstance(node, ast.Name) else node.attr
