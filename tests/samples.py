"""One context of every kind, with no field at its default."""

import dataclasses

from pyobserver import Progress, SubAgent, ToolCall, Unknown, Verdict
from pyobserver.events.table import KINDS, UNKNOWN

_VALUES = {
    "turn": 3,
    "tool_calls": (ToolCall("c1", "search", {"q": "x"}),),
    "messages": [{"role": "user", "content": "Hi"}],
    "tools": [{"name": "search"}],
    "event": SubAgent("helper", Progress("half way")),
    "token_ids": (7, 2**31 - 1),
    "logprobs": (-0.1, -2.5),
    "verdict": Verdict.DENIED,
}
_BY_TYPE = {"str": "é\n\0🙂", "int": 7, "float": 2.5, "bool": True, "Any": {"a": [1, None]}}


def _sample(row):
    values = {
        one.name: _VALUES.get(one.name) or _BY_TYPE[one.type.partition(" ")[0]]
        for one in dataclasses.fields(row.context)
    }
    return row.context(**values | {"run_id": "run-1"})


KNOWN = [_sample(row) for kind, row in KINDS.items() if kind != UNKNOWN]
EVERY_KIND = [*KNOWN, Unknown("new.kind", {"kind": "new.kind", "data": {"a": 1}}, run_id="run-1")]
