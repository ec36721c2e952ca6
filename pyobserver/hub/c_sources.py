"""Where the sources of the C reader are installed."""

from pathlib import Path


def get_include() -> str:
    """The folder with `pyobserver.h`, and the `.c` files to compile with a program that uses it."""
    return str(Path(__file__).parents[1] / "include")
