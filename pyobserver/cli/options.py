"""Arguments that several commands take, and the types that check them."""

from __future__ import annotations

import argparse
import math
import re
import time
from datetime import datetime, timedelta, timezone

from pyobserver.cli.errors import UserError
from pyobserver.runs import Prices

_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def add_json(parser: argparse._ActionsContainer, what: str = "one JSON document") -> None:
    parser.add_argument("--json", action="store_true", help=f"print {what}")


def add_strict(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--strict", action="store_true", help="fail on damage to a ledger or journal, not skip it"
    )


def add_start(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--start", metavar="WHERE", default="oldest", help="oldest (the default), now or a cursor"
    )


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--run", metavar="ID", help="only this run: its id, or 7 or more characters from either end"
    )


def add_filters(parser: argparse.ArgumentParser) -> None:
    when = "this time: ISO 8601 (UTC unless it says otherwise), or an age such as 15m, 2h or 7d"
    parser.add_argument("--session", metavar="ID", help="only the runs of this session")
    parser.add_argument("--since", metavar="TIME", type=moment, help=f"from {when}")
    parser.add_argument("--until", metavar="TIME", type=moment, help=f"up to {when}")


def add_prices(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prices", metavar="FILE", help="a JSON file with your own models' prices")


def prices(args: argparse.Namespace) -> Prices:
    try:
        return Prices(args.prices)
    except ValueError as error:
        raise UserError(str(error)) from None


def add_list(parser: argparse.ArgumentParser, flag: str, metavar: str, help: str) -> None:
    """An option that may be repeated, or hold several values with commas between them."""
    parser.add_argument(flag, metavar=metavar, type=_split, action="extend", help=help)


def _split(text: str) -> list[str]:
    return [value.strip() for value in text.split(",")]


def positive(text: str) -> float:
    try:
        if 1e-6 <= (value := float(text)) <= math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"wanted a number above 0, not {text!r}")


def count(text: str) -> int:
    if re.fullmatch(r"[0-9]{1,18}", text) and int(text):
        return int(text)
    raise argparse.ArgumentTypeError(f"wanted a whole number above 0, not {text!r}")


def moment(text: str) -> int:
    """Unix nanoseconds of an ISO 8601 time, UTC unless it says otherwise, or of an age: `15m`."""
    if age := re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([smhdw])", text.strip()):
        return time.time_ns() - int(float(age[1]) * _UNIT_S[age[2]] * 1e9)
    # Python 3.10 takes no "Z", no offset without a colon, and only three or six decimals.
    plain = re.sub(r" ?(Z|UTC)$", "+00:00", text.strip().upper())
    plain = re.sub(r"(:.*[+-]\d\d)(\d\d)$", r"\1:\2", plain)
    plain = re.sub(r"\.(\d+)", lambda match: f".{match[1][:6]:0<6}", plain)
    try:
        when = datetime.fromisoformat(plain)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"wanted a time like 2026-12-25 or 2026-12-25T09:00:00Z, or an age like 15m, "
            f"not {text!r}"
        ) from None
    when = when.replace(tzinfo=when.tzinfo or timezone.utc)
    return (when - _EPOCH) // timedelta(microseconds=1) * 1000


def as_datetime(time_ns: int | None) -> datetime | None:
    """A time from `moment` as the `datetime` that the library's filters take."""
    if time_ns is None:
        return None
    return _EPOCH + timedelta(microseconds=max(0, min(time_ns, 1 << 63)) // 1000)
