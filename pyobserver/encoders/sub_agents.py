"""The child runs of the run that is encoded. Their text is never part of its answer."""

from __future__ import annotations

from pyobserver.encoders.writer import Writer, as_text
from pyobserver.events.contexts import LoopEvent, ResponseContext, RunStartContext
from pyobserver.runs import RunState


class SubAgents:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._known = {writer.run.id}
        # The latest reply of each sub-agent that the client believes to be running.
        self._open: dict[RunState, str] = {}

    def __contains__(self, run_id: str) -> bool:
        return run_id in self._known

    def adopts(self, start: RunStartContext) -> bool:
        return start.parent_run_id in self._known and start.run_id not in self._known

    def add(self, event: LoopEvent, run: RunState | None, is_new: bool) -> None:
        if run is not None and is_new:
            self._known.add(run.id)
            self._open[run] = ""
            self._writer.show_sub_agent(run, "running", "")
        elif run in self._open and isinstance(event, ResponseContext):
            self._open[run] = as_text(event.text or "")
        if run is None or run.outcome != "running":
            self.settle(is_last=False)

    def settle(self, *, is_last: bool) -> None:
        """Report the sub-agents that have ended. At the parent's end, report the others too."""
        for run in reversed(list(self._open)):
            if is_last or run.outcome != "running":
                outcome = "unfinished" if run.outcome == "running" else run.outcome
                self._writer.show_sub_agent(run, outcome, self._open.pop(run))
