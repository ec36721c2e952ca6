"""Redacts a whole record with a `Censor`.

The keys that our own clients and tools add, such as "name" and "input", are not taken for the
user's `fields`.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from pyobserver.effects.censor import Censor
from pyobserver.effects.credentials import is_head, is_http_request
from pyobserver.effects.record import Stored
from pyobserver.effects.values import Origin


def redacted_record(stored: Stored, censor: Censor) -> Stored:
    heads = [_head(item, censor) for item in stored.sent[:1] if is_head(item)]
    return dataclasses.replace(
        stored,
        request=redacted_request(stored.family, stored.request, censor),
        origin=stored.origin and Origin(*map(censor.value, stored.origin)),
        sent=heads + censor.stream(stored.sent[len(heads) :]),
        answer=censor.value(stored.answer),
        returned=censor.value(stored.returned),
        error=censor.value(stored.error),
        published=_published(stored.published, censor),
    )


def redacted_request(family: str, request: Any, censor: Censor) -> Any:
    if is_http_request(family, request):
        return {
            name: censor.url(part) if name == "url" else censor.value(part)
            for name, part in request.items()
        }
    if family == "tool" and _has_keys(request, "name", "input"):
        return {name: censor.value(part) for name, part in request.items()}
    return censor.value(request)


def _head(head: dict[str, Any], censor: Censor) -> dict[str, Any]:
    headers = [
        [name, censor.url(value) if name.endswith("location") else censor.value([name, value])[1]]
        for name, value in head["headers"]
    ]
    return head | {"headers": headers}


def _published(published: Any, censor: Censor) -> Any:
    if _has_keys(published, "call_id", "events") and type(published["events"]) is list:
        return published | {"events": censor.stream(published["events"])}
    return censor.value(published)


def _has_keys(value: Any, *names: str) -> bool:
    return type(value) is dict and value.keys() == set(names)
