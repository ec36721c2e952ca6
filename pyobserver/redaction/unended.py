"""Tells at exit how much held text was lost because no event ended it."""

from __future__ import annotations

from pyobserver import _core
from pyobserver._exit import Stage, close_at_exit
from pyobserver._log import logger


class _Report:
    def close(self) -> None:
        # The text is not let go, since a thread that still runs may be in the middle of a secret.
        if count := _core.take_lost_characters():
            logger.warning(
                "%d characters that a Redactor held back never reached an observer, since their "
                "turn or run was not ended: call end(), or use `with`",
                count,
            )


_report = _Report()


def report_unended_at_exit() -> None:
    close_at_exit(_report, Stage.SINKS)
