"""What `cancel`, `pending`, `approve` and `reject` have in common."""

from __future__ import annotations

import argparse
import contextlib
import getpass
import os
from collections.abc import Callable, Iterator

from pyobserver import list_hubs
from pyobserver.cli import options, terminal
from pyobserver.cli.errors import UserError
from pyobserver.control import Control


def add_hub(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a hub that was opened with control=True")
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=options.positive,
        default=2.0,
        help="how long to wait for a producer (2 by default)",
    )


def add_by_and_reason(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--by", metavar="WHO", help="who decides (your login name by default)")
    parser.add_argument("--reason", metavar="TEXT", default="", help="why, for the record")


def add_answer(parser: argparse.ArgumentParser) -> None:
    add_hub(parser)
    parser.add_argument("id", metavar="ID", help="the question's whole id, from `pending`")
    add_by_and_reason(parser)


def by_and_reason(args: argparse.Namespace) -> dict[str, str]:
    return {"by": _login_name() if args.by is None else args.by, "reason": args.reason}


def _login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        return f"uid {os.getuid()}"


@contextlib.contextmanager
def controlling(args: argparse.Namespace) -> Iterator[Control]:
    """The `Control` of the named hub.

    If no such hub is open, that is an error here, since the name is most likely mistyped.
    """
    try:
        control = Control(args.name, timeout=args.timeout)
        if args.name not in (names := [hub.name for hub in list_hubs()]):
            others = ", ".join(map(repr, names)) or "none"
            raise UserError(f"no hub named {args.name!r} is open; open hubs: {others}")
        yield control
    except ValueError as error:
        raise UserError(str(error)) from None


def answer(args: argparse.Namespace, method: Callable[..., bool], done: str) -> None:
    with controlling(args) as control:
        if not method(control, args.id, **by_and_reason(args)):
            raise UserError(
                f"no question {args.id!r} waits in the hub {args.name!r}: "
                "it is unknown, over or answered already"
            )
    print(f"{done} {terminal.harmless(args.id)}")
