"""What a model call cost, in US dollars."""

from __future__ import annotations

import bisect
import functools
import importlib.util
import json
import os
from collections.abc import Callable
from datetime import datetime, timezone
from typing import Any, NamedTuple

from pyobserver.events.contexts import UsageContext
from pyobserver.runs.usage import as_amount

_FILE_KEYS = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")


class _Rates(NamedTuple):
    """Dollars for a call and for each token. The last three are on top of input's or output's."""

    call: float
    input: float
    output: float
    cached: float
    cache_write: float
    reasoning: float


class Prices:
    """The prices of `genai-prices`, if that is installed, and those of a file, which win.

    The file is JSON, in dollars for a million tokens, with optional rates for the cache:
    `{"our-model": {"input_mtok": 1, "output_mtok": 4, "cache_read_mtok": 0.1}}`.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._own = {} if path is None else _read_file(os.path.expanduser(path))

    def cost(self, usage: UsageContext, time_ns: int, model: str = "") -> float | None:
        """The cost that the provider reported, else that by the prices at that time, else None.

        `model` stands in for a `usage` that names none.
        """
        if usage.cost is not None and (reported := reported_cost(usage)) is not None:
            return reported
        given, made = as_amount(usage.input_tokens), as_amount(usage.output_tokens)
        if given is None or made is None or not (model := str(usage.model or model).lower()):
            return None
        if (rates := self._own.get(model)) is None:
            if (listed := _listed(model, str(usage.provider or ""))) is None:
                return None
            rates = listed(int(given), time_ns)
        cached = as_amount(usage.cached_input_tokens) or 0
        written = as_amount(usage.cache_write_tokens) or 0
        if rates is None or cached + written > given:
            return None
        thought = min(as_amount(usage.reasoning_tokens) or 0, made)
        cost = rates.call + given * rates.input + made * rates.output + cached * rates.cached
        return round(cost + written * rates.cache_write + thought * rates.reasoning, 12)


def reported_cost(usage: UsageContext) -> float | None:
    return None if (cost := as_amount(usage.cost)) is None else float(cost)


def _read_file(path: str) -> dict[str, _Rates]:
    clashes: list[tuple[str, str]] = []

    def as_dict(pairs: list[tuple[str, object]]) -> dict[str, object]:
        names: dict[str, str] = {}
        for name, _ in pairs:
            if name.lower() in names:
                clashes.append((names[name.lower()], name))
            names[name.lower()] = name
        return dict(pairs)

    with open(path, "rb") as file:
        try:
            models = json.loads(file.read(), object_pairs_hook=as_dict)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the prices in {path} are no JSON: {error}") from None
    if not isinstance(models, dict):
        raise ValueError(f"the prices in {path} must be an object, with a key for each model")
    if clashes:
        first, second = clashes[0]
        raise ValueError(
            f"the prices in {path} have both {first!r} and {second!r}: "
            "keep one, since names match in any case"
        )
    return {name.lower(): _own_rates(one, f"{name!r} in {path}") for name, one in models.items()}


def _own_rates(prices: object, whose: str) -> _Rates:
    if not isinstance(prices, dict) or not prices.keys() >= set(_FILE_KEYS[:2]):
        raise ValueError(f"the price of {whose} must be an object with input_mtok and output_mtok")
    for key, value in prices.items():
        if key not in _FILE_KEYS:
            raise ValueError(f"the price of {whose} has {key!r}, none of {', '.join(_FILE_KEYS)}")
        if as_amount(value) is None:
            raise ValueError(f"{key} of {whose} must be a number of dollars, not {value!r:.40}")
    filled: dict[str, Any] = dict.fromkeys(_FILE_KEYS, prices["input_mtok"]) | prices
    given, made, cached, written = (filled[key] / 1e6 for key in _FILE_KEYS)
    return _Rates(0, given, made, cached - given, written - given, 0)


@functools.lru_cache(maxsize=1024)
def _listed(model: str, provider: str) -> Callable[[int, int], _Rates | None] | None:
    """The rates of a model, by the size of a call's input and its time."""
    if importlib.util.find_spec("genai_prices") is None:
        return None
    import genai_prices

    try:
        # Under this id the library takes the provider from a name such as `openai/gpt-4o`.
        provider_id = provider or ("litellm" if "/" in model else None)
        listing = genai_prices.calc_price(
            genai_prices.Usage(), model, provider_id=provider_id
        ).model
    except LookupError:
        return None
    by_tier: dict[tuple[int, int], _Rates | None] = {}

    @functools.lru_cache(maxsize=16)
    def price_at(minute: int) -> tuple[Any, list[int]]:
        price = listing.get_prices(datetime.fromtimestamp(minute * 60, timezone.utc))
        tiers = (tier for one in vars(price).values() for tier in getattr(one, "tiers", ()))
        return price, sorted({tier.start for tier in tiers})

    def rates(input_tokens: int, time_ns: int) -> _Rates | None:
        price, starts = price_at(time_ns // 60_000_000_000)
        if (key := (id(price), tier := bisect.bisect_left(starts, input_tokens))) not in by_tier:
            by_tier[key] = _rates_of(price, starts[tier - 1] + 1 if tier else 1)
        return by_tier[key]

    return rates


def _rates_of(price: Any, input_tokens: int) -> _Rates | None:
    """The library takes 80 µs for a call. Within a tier a price is linear, so it is asked once."""
    from genai_prices import Usage

    def cost(**counts: int) -> Any:
        return price.calc_price(Usage(**{"input_tokens": input_tokens, **counts}))["total_price"]

    call, plain, with_output = cost(input_tokens=0), cost(), cost(output_tokens=1)
    if not with_output and any(vars(price).values()):
        return None  # It is billed by something else, such as seconds of audio.
    rates = (
        *(call, (plain - call) / input_tokens, with_output - plain),
        *(cost(cache_read_tokens=1) - plain, cost(cache_write_tokens=1) - plain),
        cost(output_tokens=1, output_reasoning_tokens=1) - with_output,
    )
    return _Rates(*map(float, rates))
