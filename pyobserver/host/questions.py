"""What a gate asks before it runs a tool, and what it is told."""

from __future__ import annotations

from dataclasses import dataclass, field

from pyobserver.events.values import ToolCall
from pyobserver.host.cancellation import CancellationToken
from pyobserver.host.handles import Run
from pyobserver.host.host import ObserverHost


@dataclass(frozen=True, slots=True)
class Question:
    """May this call run? `reason` is the policy's, and `turn` is the turn's index.

    `run` is the handle of the run `run_id`, if the gate has it, and `host` is the host that the
    call reports to. Once `cancel_token` is cancelled, no answer counts, so stop waiting for one.
    """

    call: ToolCall
    reason: str
    run_id: str = ""
    turn: int | None = None
    cancel_token: CancellationToken = field(default_factory=CancellationToken)
    run: Run | None = None
    host: ObserverHost | None = None


@dataclass(frozen=True, slots=True)
class Answer:
    """Yes or no. `by` and `reason` become the decision's `decided_by` and `reason`."""

    approved: bool
    by: str = ""
    reason: str = ""

    def __post_init__(self) -> None:
        # `approved` must be a real bool, since a string such as "no" would count as true.
        for name, kind in (("approved", bool), ("by", str), ("reason", str)):
            if not isinstance(value := getattr(self, name), kind):
                raise TypeError(f"{name} must be a {kind.__name__}, not {value!r:.80}")

    def __bool__(self) -> bool:
        # Otherwise `if answer:` would take a rejection for a yes.
        return self.approved
