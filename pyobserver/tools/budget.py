"""Measures a tool's output, and cuts a long text into pages."""

from __future__ import annotations

from pyobserver.events import jsontext

# This mark is used if the budget has no room for one in words.
_BARE_MARK = "[{offset}]"


def size_of(output: object) -> int:
    """The length of a string, or of the compact JSON of anything else, in characters."""
    if output is None:
        return 0
    return len(output if type(output) is str else _as_text(output))


def _as_text(output: object) -> str:
    return str.__str__(output) if issubclass(type(output), str) else jsontext.dumps(output).decode()


def page_of(text: str, offset: int, budget: int | None, mark: str) -> str:
    """At most `budget` characters from `offset`. If more remain, it ends in `mark`."""
    if not isinstance(text, str):
        raise TypeError(f"only a str can be truncated, not {type(text).__name__}")
    if not isinstance(offset, int) or offset < 0:
        raise ValueError(f"offset must be a whole number from 0 up, not {offset!r}")
    if budget is None or len(text) - offset <= budget:
        return text[offset:]
    for form in mark, _BARE_MARK:
        # The mark's length depends on the offset in it. The real offset is below the one used here,
        # so its mark will fit.
        end = offset + budget - len(form.format(offset=offset + budget))
        if end > offset:
            return text[offset:end] + form.format(offset=end)
    raise ValueError(f"max_output_chars={budget} leaves no room for text beside the next offset")
