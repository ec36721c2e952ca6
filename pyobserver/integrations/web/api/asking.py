"""What a request asks for, and how it is answered or refused."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import Response

from pyobserver.integrations.web.index.database import Where
from pyobserver.integrations.web.index.run_table import runs_where
from pyobserver.runs import OUTCOMES

PAGE_ITEMS, _MAX_ITEMS = 50, 1000
# SQLite refuses a condition that is nested 1,000 deep.
_MAX_REPEATS = 100
RUN_FILTERS = ("outcome", "model", "tool", "session", "id", "since", "until")
_MAX_MS = 9 * 10**12


class Refusal(Exception):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def answer(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # Escaping all but ASCII also carries a lone surrogate, which UTF-8 cannot.
    text = json.dumps(body, separators=(",", ":"))
    return Response(text, status, headers, media_type="application/json")


class Query:
    """The parameters of a request. A bad or unknown one raises a `Refusal` that names it."""

    def __init__(self, request: Request, *names: str) -> None:
        self._given = request.query_params
        for name in self._given:
            if name not in (*names, "token"):
                raise Refusal(400, f"this route takes {', '.join(names)}, and not {name!r:.40}")

    def text(self, name: str) -> str | None:
        return self._given.get(name) or None

    def texts(self, name: str, allowed: Collection[str] | None = None) -> list[str]:
        values = list(filter(None, self._given.getlist(name)))
        if len(values) > _MAX_REPEATS:
            raise Refusal(400, f"{name} may be given at most {_MAX_REPEATS} times")
        for value in values:
            if allowed is not None and value not in allowed:
                raise Refusal(400, f"{name} must be one of {', '.join(allowed)}, not {value!r:.40}")
        return values

    def number(self, name: str, default: int, least: int, most: int) -> int:
        text = self.text(name) or str(default)
        if text.isascii() and text.isdigit() and len(text) < 20 and least <= int(text) <= most:
            return int(text)
        raise Refusal(400, f"{name} must be from {least} to {most}, not {text!r:.40}")

    @property
    def limit(self) -> int:
        return self.number("limit", PAGE_ITEMS, 1, _MAX_ITEMS)

    @property
    def offset(self) -> int:
        return self.number("offset", 0, 0, 10**15)

    @property
    def before(self) -> str | None:
        if (key := self.text("before")) and not re.fullmatch(r"\d{16}-[0-9a-f-]+", key):
            raise Refusal(400, f"before must be as a `more` gave it, not {key!r:.40}")
        return key

    def time_us(self, name: str) -> int | None:
        if (text := self.text(name)) is None:
            return None
        try:
            if 0 <= (time_ms := float(text)) <= _MAX_MS:
                return round(time_ms * 1000)
        except ValueError:
            pass
        raise Refusal(400, f"{name} must be Unix milliseconds, not {text!r:.40}")

    def runs(self) -> Where:
        return runs_where(
            outcomes=self.texts("outcome", OUTCOMES),
            models=self.texts("model"),
            tools=self.texts("tool"),
            session=self.text("session"),
            run_id=self.text("id"),
            since_us=self.time_us("since"),
            until_us=self.time_us("until"),
        )

    def more(self, path: str, before: str | None) -> str | None:
        """The address of the same question from another place on. It never holds the token."""
        if before is None:
            return None
        kept = [pair for pair in self._given.multi_items() if pair[0] not in ("token", "before")]
        return f"api/{path}?{urlencode([*kept, ('before', before)])}"
