"""What the commands and the web app share with the fold. None of it is promised to users."""

from __future__ import annotations

from typing import Any

from pyobserver.events.contexts import RequestContext
from pyobserver.runs.audit import AUDIT_FIELDS, AUDITED_KINDS, has_traits, traits_of
from pyobserver.runs.calls import AUDITED_OUTCOMES
from pyobserver.runs.first_tokens import FirstTokens
from pyobserver.runs.state import RunState
from pyobserver.runs.texts import preview, role_and_content, texts_in
from pyobserver.runs.tracker import SOURCE_ENDED, RunTracker
from pyobserver.runs.turns import TurnState

__all__ = [
    "AUDITED_KINDS",
    "AUDITED_OUTCOMES",
    "AUDIT_FIELDS",
    "SOURCE_ENDED",
    "FirstTokens",
    "billed_models",
    "has_partial_reply",
    "has_traits",
    "preview",
    "request_since",
    "role_and_content",
    "shed",
    "texts_in",
    "traits_of",
    "with_losses",
]


def billed_models(turn: TurnState) -> list[str]:
    """The model of each of its usages, as `stats` names it. It needs a tracker with history."""
    return [usage.model or model for usage, _, model in turn._bills]


def has_partial_reply(turn: TurnState) -> bool:
    """Whether the last of its `replies` is made of deltas that no `response` has followed."""
    return bool(turn._streamed)


def request_since(turn: TurnState, earlier: TurnState | None) -> RequestContext | None:
    return turn._request_since(earlier)


def shed(tracker: RunTracker, run: RunState) -> None:
    """Let go of a run's texts, and of most turns and calls that are over. Its sums stay."""
    tracker._folding.shed(run)


def with_losses(report: dict[str, Any], orphaned: int, damaged_lines: int) -> dict[str, Any]:
    """A report of `Totals`, with the losses that only the reader knows of."""
    return report | {"missed": report["missed"] + orphaned, "damaged_lines": damaged_lines}
