"""The ids and log probabilities of a chunk's tokens, from wherever its provider puts them."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from pyobserver._log import Throttle
from pyobserver.streams.shapes import Fields, count, fields, items, string

_MAX_ID = 2**31 - 1
# How vLLM writes a token under `return_tokens_as_token_ids`.
_TOKEN_AS_ID = re.compile(r"token_id:([0-9]{1,20})")
_throttle = Throttle()


class Tokens(NamedTuple):
    """One of the two may be empty. Otherwise their lengths agree."""

    ids: Sequence[int]
    logprobs: Sequence[float | None]


def of_choice(choice: Fields) -> Tokens | None:
    """The tokens of a choice in Chat Completions or Completions."""
    ids = choice.get("token_ids")
    if found := _of_one_token(ids, choice.get("logprobs")):
        return found
    if not (sent := fields(choice.get("logprobs"))):
        return checked(ids, ())
    if logprobs := items(sent.get("token_logprobs")):
        return checked(ids or _if_any(list(map(_id_in, items(sent.get("tokens"))))), logprobs)
    return of_entries([*items(sent.get("content")), *items(sent.get("refusal"))], ids)


def _of_one_token(ids: Any, sent: Any) -> Tokens | None:
    """A short cut for the usual chunk of an inference engine, which is one well-formed token."""
    if type(ids) is not list or len(ids) != 1 or type(ids[0]) is not int:
        return None
    if not 0 <= ids[0] <= _MAX_ID:
        return None
    if sent is None:
        return Tokens(ids, ())
    try:
        (entry,) = sent["content"]
        logprob = entry["logprob"]
    except (LookupError, TypeError, ValueError):
        return None
    return Tokens(ids, (logprob,)) if type(logprob) is float else None


def of_entries(sent: object, ids: object = None) -> Tokens | None:
    """From OpenAI's list with an object for each token, to which llama.cpp adds an `id`."""
    entries = list(map(fields, items(sent)))
    ids = ids or _if_any([one.get("id", _id_in(one.get("token"))) for one in entries])
    return checked(ids, list(map(_logprob_in, entries)))


def of_candidate(candidate: Fields) -> Tokens | None:
    """The tokens of a candidate in Gemini."""
    result = fields(candidate.get("logprobsResult") or candidate.get("logprobs_result"))
    sent = result.get("chosenCandidates") or result.get("chosen_candidates")
    chosen = list(map(fields, items(sent)))
    return checked(
        _if_any([one.get("tokenId", one.get("token_id")) for one in chosen]),
        [one.get("logProbability", one.get("log_probability")) for one in chosen],
    )


def checked(sent_ids: Any, sent_logprobs: Sequence[object]) -> Tokens | None:
    """What an event can hold of them, or None for nothing. The rest is logged."""
    logprobs = _if_any(list(map(_as_logprob, sent_logprobs)))
    if not sent_ids:
        return Tokens((), logprobs) if logprobs else None
    ids = [_as_id(one) for one in items(sent_ids) or [None]]
    if logprobs and len(logprobs) != len(ids):
        lose("log probabilities", f"a chunk has {len(logprobs)} for {len(ids)} token ids")
        logprobs = []
    good = [one for one in ids if one is not None]
    if len(good) < len(ids):
        lose("token ids", f"a chunk has some that are no whole numbers from 0 to {_MAX_ID}")
        if good and logprobs:
            logprobs = [value for one, value in zip(ids, logprobs, strict=True) if one is not None]
    return Tokens(good, logprobs) if good or logprobs else None


def lose(what: str, why: str) -> None:
    _throttle.warning(what, "%s of a model's reply are left out: %s", what, why)


def _if_any(values: list[Any]) -> list[Any]:
    return [] if values.count(None) == len(values) else values


def _id_in(token: object) -> int | None:
    found = _TOKEN_AS_ID.fullmatch(string(token))
    return int(found[1]) if found else None


def _logprob_in(entry: Fields) -> object:
    # Under `post_sampling_probs`, llama.cpp sends the probability itself.
    if (logprob := entry.get("logprob")) is None and (p := _as_logprob(entry.get("prob"))):
        return math.log(p) if p > 0 else None
    return logprob


def _as_id(value: object) -> int | None:
    number = count(value)
    return number if number is not None and number <= _MAX_ID else None


def _as_logprob(value: object) -> float | None:
    if type(value) is float:
        return value
    return float(value) if type(value) is int and abs(value) < 2**63 else None
