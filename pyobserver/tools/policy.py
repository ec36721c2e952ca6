"""What a policy answers, and a ready policy."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from pyobserver.events.values import ToolCall


@dataclass(frozen=True, slots=True)
class Allow:
    """Run the tool. `rule` names what decided, for the audit."""

    rule: str = ""


@dataclass(frozen=True, slots=True)
class Deny:
    """Do not run the tool. The model is told `reason`."""

    reason: str
    rule: str = ""


@dataclass(frozen=True, slots=True)
class Ask:
    """Run the tool only if the gate's `confirm`, which is shown `reason`, says yes."""

    reason: str
    rule: str = ""


Ruling: TypeAlias = Allow | Deny | Ask

_UNMATCHED = Deny("no rule allows this tool", rule="default")


class PatternPolicy:
    """Decides by the tool's name, with case-sensitive shell patterns such as `read_*`.

    `deny` wins over `ask`, and `ask` over `allow`. A name that matches nothing gets `default`,
    which denies. The rule in the audit is the list and the pattern, as in `deny:delete_*`.
    """

    def __init__(
        self,
        *,
        allow: Iterable[str] | str = (),
        ask: Iterable[str] | str = (),
        deny: Iterable[str] | str = (),
        default: Ruling = _UNMATCHED,
    ) -> None:
        if not isinstance(default, Ruling):
            raise TypeError(f"default must be Allow(), Deny(...) or Ask(...), not {default!r}")
        rulings: list[tuple[str, Ruling]] = [
            *((one, Deny("this tool is not permitted", f"deny:{one}")) for one in _listed(deny)),
            *((one, Ask("this tool needs confirmation", f"ask:{one}")) for one in _listed(ask)),
            *((one, Allow(f"allow:{one}")) for one in _listed(allow)),
        ]
        self._rules = [(re.compile(fnmatch.translate(one)), ruling) for one, ruling in rulings]
        self._default = default

    def __call__(self, call: ToolCall) -> Ruling:
        for pattern, ruling in self._rules:
            if pattern.match(call.name):
                return ruling
        return self._default


def _listed(patterns: Iterable[str] | str) -> list[str]:
    listed = [patterns] if isinstance(patterns, str) else list(patterns)
    for pattern in listed:
        if not isinstance(pattern, str):
            raise TypeError(f"a pattern must be a str such as 'read_*', not {pattern!r}")
    return listed
