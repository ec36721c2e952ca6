"""An agent whose one tool needs a yes, in this process or in another."""

import os
import signal

from pyobserver.control import RemoteConfirm
from pyobserver.tools import PatternPolicy, ToolCall, ToolContext, ToolGate
from tests.support import wait_until

CALL = ToolCall("c1", "deploy", {"version": "1.0"})
POLICY = PatternPolicy(ask="deploy")

# The start of a script. `ask(run_id)` prints what came of one call, which the ledger also has.
AGENT = """
import os, sys
from pyobserver import *
from pyobserver.control import *
from pyobserver.tools import *

def deploy(ctx):
    open("ran", "a").write(ctx.run_id + "\\n")
    return "ran"

def ask(run_id, timeout=300):
    with EventLedgerObserver("audit") as audit, host.run(run_id=run_id) as run:
        confirm = RemoteConfirm(hub, timeout=timeout)
        gate = ToolGate(PatternPolicy(ask="*"), confirm=confirm, audit=audit)
        result = gate.run(deploy, ToolCall("c1", "deploy", {}), ToolContext("s"), turn=run.turn())
        os.write(1, f"{result.output}\\n".encode())

host = ObserverHost()
hub = EventHub(name="chat", arena_bytes=1 << 18, control=True)
host.register(hub)
"""


def deploy(ctx, **input):
    return "ran"


def gated(hub, turn, call=CALL, timeout=300):
    gate = ToolGate(POLICY, confirm=RemoteConfirm(hub, timeout=timeout))
    return gate.run(deploy, call, ToolContext("s"), turn=turn)


def waiting(control, count=1):
    """The questions, once there are that many."""
    return wait_until(lambda: len(found := control.pending()) == count and found)


def stop(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
