"""A progress bar on stderr, if that is a terminal and the work takes a while."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_DELAY_S = 0.5
_REFRESH_S = 0.1


@contextlib.contextmanager
def progress(reader: Any) -> Iterator[Callable[[str], object]]:
    """Show how much of a ledger is read. Gives a `write` for stdout that first clears the bar."""
    if not (hasattr(reader, "bytes_read") and sys.stderr and sys.stderr.isatty()):
        yield sys.stdout.write
        return
    from tqdm import tqdm

    bar = tqdm(unit="B", unit_scale=True, delay=_DELAY_S, leave=False, dynamic_ncols=True)
    is_done, drawing = threading.Event(), threading.Lock()
    is_drawn = False

    # A thread updates the bar, so that the loop over the rows pays nothing for it.
    def follow() -> None:
        nonlocal is_drawn
        while not is_done.wait(_REFRESH_S):
            with drawing:
                bar.total = reader.total_bytes
                is_drawn |= bool(bar.update(reader.bytes_read - bar.n))

    def write(text: str) -> None:
        nonlocal is_drawn
        with drawing:
            if is_drawn:
                bar.clear()
                is_drawn = False
            sys.stdout.write(text)

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield write if sys.stdout.isatty() else sys.stdout.write
    finally:
        is_done.set()
        thread.join()
        bar.close()
