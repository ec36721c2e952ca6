"""Refuse a tool call that waits for an answer. The model is told the reason."""

from __future__ import annotations

import argparse

from pyobserver.cli import controlling
from pyobserver.control import Control

add_arguments = controlling.add_answer


def run(args: argparse.Namespace) -> None:
    controlling.answer(args, Control.reject, "rejected")
