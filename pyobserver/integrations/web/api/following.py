"""Which run to show to a reader who follows the newest."""

from __future__ import annotations

from pyobserver.integrations.web.index.database import Where
from pyobserver.integrations.web.index.documents import Data, summary_of
from pyobserver.integrations.web.index.run_index import RunIndex

_LONGEST_SILENCE_MS = 60_000


def run_to_follow(index: RunIndex, where: Where, shown_key: str | None) -> Data | None:
    """The shown run until it ends, or is silent for long while the newest is not. Then that one."""

    def newest_of(where: Where) -> Data | None:
        for summary in index.runs.summaries(where, 1):
            # The row of an open run does not know of its latest deltas.
            return summary_of(run) if (run := index.open_run(summary["key"])) else summary
        return None

    # A sub-agent is seen in the tree of its parent.
    newest = newest_of(where.also("parent IS NULL")) or newest_of(where)
    shown = newest_of(where.also("key = ? AND outcome = 'running'", shown_key))
    if newest and shown and newest["last_at"] - shown["last_at"] <= _LONGEST_SILENCE_MS:
        return shown
    return newest
