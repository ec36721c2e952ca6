"""What it costs to notify observers in the same process."""

import sys

import blinker
import pluggy
import psygnal
import pyee
import pytest

from bench.tokens import EMPTY, empty_method, looping, tokens
from pyobserver import LoopObserver, ObserverHost, TextDeltaContext
from tests.support import require

COUNT = 100_000
PYTHON_HOST = "a Python host"
IS_3_11 = sys.version_info[:2] == (3, 11)


class Listens(LoopObserver):
    def on_text_delta(self, ctx):
        pass


class Ignores(LoopObserver):
    def on_run_end(self, ctx):
        pass


class PythonHost:
    def __init__(self, observers):
        self.callbacks = tuple(observer.on_text_delta for observer in observers)

    def on_text_delta(self, ctx):
        for callback in self.callbacks:
            try:  # noqa: SIM105 - suppress() would slow the baseline down
                callback(ctx)
            except Exception:
                pass


def contexts(count):
    ready = [TextDeltaContext(0, token, run_id="run") for token in tokens(min(count, 10_000))]
    return ready * (count // len(ready))


def ours(observers, items):
    host = ObserverHost()
    for observer in observers:
        host.register(observer)
    return looping("on_text_delta", host, items)


@pytest.mark.parametrize("count", [0, 16])
def test_nobody_listens(race, count):
    items = contexts(COUNT)
    work = f"a delta to {count} observers that ignore it" if count else "a delta to an empty host"
    hosted = ours([Ignores() for _ in range(count)], items)
    race(work, hosted, empty_method(items), per=COUNT, targets={EMPTY: 0.8}, rounds=41)


@pytest.mark.parametrize("count", [0, 1, 4, 16, 64])
def test_python_observers(race, count):
    observers, items = [Listens() for _ in range(count)], contexts(COUNT // max(count // 4, 1))
    race(
        f"a delta to {count} Python observer{'s' * (count != 1)}",
        ours(observers, items),
        {PYTHON_HOST: looping("on_text_delta", PythonHost(observers), items)},
        per=len(items),
        targets={PYTHON_HOST: 0.8 if count <= 4 and IS_3_11 else 1.0} if count else {},
        rounds=31,
        point=("Python observers", count),
    )


def langchain_manager(count):
    callbacks = require("langchain_core.callbacks")

    class Handler(callbacks.BaseCallbackHandler):
        def on_llm_new_token(self, token, **_):
            pass

    return callbacks.CallbackManager([Handler() for _ in range(count)]).on_llm_start({}, ["q"])[0]


def pluggy_hook(count):
    class Spec:
        @pluggy.HookspecMarker("bench")
        def on_text_delta(self, ctx): ...

    class Plugin:
        @pluggy.HookimplMarker("bench")
        def on_text_delta(self, ctx):
            pass

    manager = pluggy.PluginManager("bench")
    manager.add_hookspecs(Spec)
    for _ in range(count):
        manager.register(Plugin())
    return manager.hook.on_text_delta


def plain_function():
    def on_text_delta(ctx):
        pass

    return on_text_delta


def test_a_bare_token_beside_langchain(race):
    """Its handlers get a string, so here we build the context too."""
    host, items = ObserverHost(), tokens(10_000)
    for _ in range(4):
        host.register(Listens())
    peer = "LangChain's manager"
    race(
        "`turn.text(token)` to 4 Python observers",
        looping("text", host.run().turn(), items),
        {peer: looping("on_llm_new_token", langchain_manager(4), items)},
        per=len(items),
        targets={peer: 1 / 20},
        headline=(9, peer),
    )


def test_four_observers_beside_other_libraries(race):
    observers, items = [Listens() for _ in range(4)], contexts(10_000)
    signal, blink, emitter = (
        psygnal.SignalInstance((object,)),
        blinker.Signal(),
        pyee.EventEmitter(),
    )
    for observer in observers:
        signal.connect(plain_function())  # which it calls faster than a bound method
        blink.connect(observer.on_text_delta, weak=False)
        emitter.on("delta", observer.on_text_delta)
    hook = pluggy_hook(4)

    def by_pyee():
        for ctx in items:
            emitter.emit("delta", ctx)

    def by_pluggy():
        for ctx in items:
            hook(ctx=ctx)

    peers = {
        "psygnal `emit_fast`": looping("emit_fast", signal, items),
        "blinker": looping("send", blink, items),
        "pyee": by_pyee,
        "pluggy": by_pluggy,
    }
    targets = {"psygnal `emit_fast`": 1 / 5}
    work = "4 Python observers, beside other libraries"
    race(work, ours(observers, items), peers, per=len(items), targets=targets)
