import json
import random
from datetime import datetime, timezone

import pytest

import pyobserver as po
from pyobserver.runs import Prices, read_runs
from tests.cli.helpers import START_NS, stamped, write_ledger
from tests.support import require, run_python

OURS = {"Ours": {"input_mtok": 2, "output_mtok": 10, "cache_read_mtok": 0.5}}


def usage(given=1000, made=100, **fields):
    return po.UsageContext(0, given, made, run_id="r", **fields)


def test_costs_are_those_of_the_library_for_every_model():
    library, chance, compared = require("genai_prices"), random.Random(0), 0
    for provider in require("genai_prices.data").providers:
        for model in provider.models[:: 1 if provider.id in ("google", "deepseek") else 9]:
            for given in chance.randrange(100, 9999), 200_000, 200_001, 900_000:
                time_ns = START_NS - chance.randrange(500 * 86_400) * 10**9
                counts = {"cached_input_tokens": 60, "cache_write_tokens": 7, "reasoning_tokens": 9}
                event = usage(given, 50, model=model.id, provider=provider.id, **counts)
                if (ours := Prices().cost(event, time_ns)) is None:
                    continue
                counts = {
                    "cache_read_tokens": 60,
                    "cache_write_tokens": 7,
                    "output_reasoning_tokens": 9,
                }
                theirs = library.calc_price(
                    library.Usage(input_tokens=given, output_tokens=50, **counts),
                    model.id,
                    provider_id=provider.id,
                    genai_request_timestamp=datetime.fromtimestamp(time_ns / 1e9, timezone.utc),
                )
                assert ours == pytest.approx(float(theirs.total_price)), model.id
                compared += 1
    assert compared > 500


@pytest.mark.parametrize(
    ("event", "cost"),
    [
        (usage(model="gpt-4o"), 0.0035),
        (usage(model="openai/gpt-4o"), 0.0035),
        (usage(model="claude-sonnet-4-5-distill-local"), 0.0045),
        (usage(model="gpt-4o", cost=0.5), 0.5),
        (usage(model="gpt-4o", cost=float("nan")), 0.0035),
        (usage(model="gpt-4o", provider="ollama"), None),
        (usage(model="gpt-4o", cached_input_tokens=1001), None),
        (usage(None, model="gpt-4o"), None),
        (usage(model="unheard-of"), None),
        (usage(), None),
    ],
)
def test_a_reported_cost_wins_and_an_unknown_one_is_none(event, cost):
    require("genai_prices")
    assert Prices().cost(event, START_NS) == cost


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_total_has_our_own_models_and_says_what_it_leaves_out(cli, tmp_path, encoding):
    (tmp_path / "prices.json").write_text(json.dumps(OURS), encoding=encoding)
    events = [po.StreamContext(0, model="ours", run_id="r"), usage(cached_input_tokens=400)]
    events += [usage(model="unheard-of"), po.ResponseContext(1, "no usage", run_id="r")]
    path = write_ledger(tmp_path, stamped(*events))
    [run] = read_runs(path, prices=Prices("prices.json"))
    assert (run.cost, run.unpriced_calls) == (0.0024, 2)
    for command in ["stats", path], ["show", path, "r"]:
        report = cli(*command, "--prices", "prices.json", "--json").json
        assert (report["cost"], report["unpriced_calls"]) == (0.0024, 2)
        assert "$0.0024 (2 model calls could not" in cli(*command, "--prices", "prices.json").out
    assert "$0.0024+" in cli("runs", path, "--prices", "prices.json").out


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "no JSON"),
        (json.dumps(OURS | {"OURS": OURS["Ours"]}), "both 'Ours' and 'OURS'"),
        ("[]", "a key for each model"),
        ('{"m": {"input_mtok": 1}}', "output_mtok"),
        ('{"m": {"input_mtok": 1, "output_mtok": "2"}}', "a number of dollars"),
        ('{"m": {"input_mtok": 1, "output_mtok": 2, "cached": 1}}', "'cached'"),
    ],
)
def test_a_bad_file_names_its_fault(cli, tmp_path, text, cause):
    (tmp_path / "prices.json").write_text(text)
    code, _, err = cli("runs", write_ledger(tmp_path, []), "--prices", "prices.json")
    assert (code, cause in err, "prices.json" in err) == (1, True, True)


def test_without_the_extra_the_cost_is_unknown(tmp_path):
    write_ledger(tmp_path, stamped(usage(model="gpt-4o")))
    done = run_python(
        """
        import sys
        sys.modules["genai_prices"] = None
        from pyobserver.cli import main
        sys.stderr = sys.stdout
        main(["stats", "."])
        """,
        cwd=tmp_path,
    )
    assert "unknown (1 model call could not be priced)" in done.stdout
    assert ".[cost]" in done.stdout
