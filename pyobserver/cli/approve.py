"""Let a tool call that waits for an answer run. The first answer wins."""

from __future__ import annotations

import argparse

from pyobserver.cli import controlling
from pyobserver.control import Control

add_arguments = controlling.add_answer


def run(args: argparse.Namespace) -> None:
    controlling.answer(args, Control.approve, "approved")
