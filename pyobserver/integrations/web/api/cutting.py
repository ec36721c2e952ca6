"""Cuts a document into Texts and Pages, each with the address of what is left out."""

from __future__ import annotations

from typing import Any

from pyobserver.integrations.web.api.asking import PAGE_ITEMS, Query, Refusal
from pyobserver.integrations.web.index.documents import Data, whole_messages
from pyobserver.runs.internal import preview

_TEXT_CHARS = 2000
# The keys under which a document holds a user's value. Each item of `attempts` is one too.
_VALUES = frozenset(
    {"error", "metadata", "query", "system", "tools", "params", "content"}
    | {"text", "thinking", "input", "output", "progress", "reason", "data"}
)
_LISTS = frozenset(
    {"turns", "calls", "gaps", "notes", "late"}
    | {"attempts", "replies", "messages", "decisions", "whole"}
)


def text(value: object, url: str | None = None) -> Data | None:
    """It is whole unless there is a `url` at which to get the rest."""
    if value is None or value == "":
        return None
    whole = preview(value, None)
    is_cut = url is not None and len(whole) > _TEXT_CHARS
    return {
        "text": whole[:_TEXT_CHARS] if is_cut else whole,
        "chars": len(whole),
        "is_json": not isinstance(value, str),
        "more": url if is_cut else None,
    }


def page(items: list[Any], total: int, url: str, offset: int, limit: int) -> Data:
    more = f"{url}?offset={offset + limit}&limit={limit}" if offset + limit < total else None
    return {"items": items, "total": total, "more": more}


def cut(node: Data, url: str) -> Data:
    return {name: _cut_value(name, value, f"{url}/{name}") for name, value in node.items()}


def _cut_value(name: str, value: Any, url: str) -> Any:
    if name in _VALUES:
        return text(value, url)
    if name in _LISTS:
        return _cut_list(name, value, url, 0, PAGE_ITEMS)
    if name == "request" and value:
        return cut(value, url) | {"whole": f"{url}/whole"}
    return value


def _cut_list(name: str, items: list[Any], url: str, offset: int, limit: int) -> Data:
    show = text if name == "attempts" else cut
    wanted = enumerate(items[offset : offset + limit], offset)
    shown = [show(item, f"{url}/{place}") for place, item in wanted]
    return page(shown, len(items), url, offset, limit)


def part(document: Data, path: str, url: str, query: Query) -> Data:
    """The whole Text or the Page that a `more` names. `url` is that of the document."""
    node: Any = document
    steps, kind = path.split("/"), "object"
    try:
        for before, step in zip(["", *steps], steps, strict=False):
            if kind == "list" and step.isdigit():
                node, kind = node[int(step)], "value" if before == "attempts" else "object"
            elif kind == "object" and step in {*_VALUES, *_LISTS, "request"}:
                is_whole = (before, step) == ("request", "whole")
                node = whole_messages(document["turns"], int(steps[1])) if is_whole else node[step]
                kind = "value" if step in _VALUES else "list" if step in _LISTS else "object"
            else:
                raise LookupError(step)
    except (LookupError, TypeError, ValueError):
        kind = "absent"
    if kind == "list":
        return _cut_list(steps[-1], node, f"{url}/{path}", query.offset, query.limit)
    if kind == "value" and (whole := text(node)):
        return whole
    raise Refusal(404, f"there is nothing at {path!r:.80}")
