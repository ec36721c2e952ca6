"""What a spawned child can import."""

import json
import os
import threading
import time
from pathlib import Path

from pyobserver import CustomContext


class Tally:
    """Writes what it got when it is closed."""

    def __init__(self, path, seconds_each=0):
        self.path, self.seconds_each = Path(path), seconds_each
        self.tally = {"deltas": 0, "missed": 0}

    def on_text_delta(self, ctx):
        if ctx.delta == "die":
            os.kill(os.getpid(), 9)
        if self.seconds_each:
            time.sleep(self.seconds_each)
        self.tally["deltas"] += 1

    def on_missed(self, count):
        self.tally["missed"] += count

    def close(self):
        self.path.with_suffix(".new").write_text(json.dumps(self.tally))
        self.path.with_suffix(".new").rename(self.path)


class ToQueue:
    def __init__(self, queue):
        self.on_event = queue.put


def broken():
    raise LookupError("no such database")


def emit_in_child(hub):
    """From a thread that outlives the target of the process."""
    threading.Timer(0.05, hub.on_custom, [CustomContext("child", os.getpid())]).start()
