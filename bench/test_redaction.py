"""What redaction costs the producer."""

import random
import string

import pytest

from bench.tokens import EMPTY, empty_method, looping, tokens
from pyobserver import EventHub, ObserverHost, Redactor

COUNT = 200_000


def hundred_values():
    rng = random.Random(0)
    return ["".join(rng.choices(string.ascii_letters + string.digits, k=32)) for _ in range(100)]


@pytest.mark.parametrize(
    ("which", "arguments", "target"),
    [
        ("the default `Redactor`", {}, 10),
        ("`pii=True` and 100 `values`", {"pii": True, "values": hundred_values()}, 20),
    ],
    ids=["default", "pii-and-values"],
)
def test_a_redacted_token_into_a_hub(race, which, arguments, target):
    host, items = ObserverHost(redact=Redactor(**arguments)), tokens(COUNT)
    with EventHub() as hub, host.run() as run, run.turn() as turn:
        host.register(hub)
        work = f"`turn.text(token)` into a hub, with {which}"
        ours = looping("text", turn, items)
        race(work, ours, empty_method(items), per=COUNT, targets={EMPTY: target}, rounds=21)


def test_a_redacted_tool_call_into_a_hub(race):
    rows = [{"id": n, "city": "Zürich", "note": "a mild and sunny day"} for n in range(17)]
    calls = 500

    def calling(turn):
        def work():
            for _ in range(calls):
                turn.tool("search", {"query": "weather"}).result(rows)

        return work

    host, plain = ObserverHost(redact=Redactor()), ObserverHost()
    with EventHub() as hub, host.run() as run, plain.run() as other:
        for one in (host, plain):
            one.register(hub)
        work = "a tool call with a 1 KB result into a hub, with the default `Redactor`"
        race(work, calling(run.turn()), {"the same without one": calling(other.turn())}, per=calls)


def test_a_token_into_a_hub_while_another_host_redacts(race):
    other, host, items = ObserverHost(redact=Redactor()), ObserverHost(), tokens(COUNT)
    with EventHub() as hub, host.run() as run, run.turn() as turn:
        for one in (other, host):
            one.register(hub)
        work = "`turn.text(token)` into a hub, on a host without a `Redactor`"
        ours = looping("text", turn, items)
        race(work, ours, empty_method(items), per=COUNT, targets={EMPTY: 1.0}, rounds=21)
