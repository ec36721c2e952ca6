"""What the gate and the queues cost the thread that runs the agent."""

from __future__ import annotations

import hashlib
import json
import logging
import logging.handlers
import queue
import threading
import time

from pyobserver import BackgroundObserver, ObserverHost
from pyobserver.tools import PatternPolicy, ToolCall, ToolContext, ToolGate, add_action_observer

CALLS = 1500
EVENTS = 5000
CALL = ToolCall("c1", "search", {"query": "ring buffers", "limit": 10, "sites": ["a", "b"]})
POLICY = PatternPolicy(allow="search", deny="delete_*")


def search(ctx, query, limit, sites):
    return query


def time_each(work, count):
    began = time.perf_counter_ns()
    for _ in range(count):
        work()
    return (time.perf_counter_ns() - began) / count


class Listener:
    def on_tool_pre(self, ctx): ...
    def on_gate_decision(self, ctx): ...
    def on_tool_post(self, ctx): ...
    def on_text_delta(self, ctx): ...


class Discard(logging.Handler):
    def emit(self, record): ...


def logger_with(handler):
    logger = logging.Logger("bench", logging.INFO)
    logger.addHandler(handler)
    return logger


def open_turn(observer):
    host = ObserverHost()
    host.register(observer)
    return host.run().turn()


def gated_call():
    gate, ctx, turn = ToolGate(POLICY), ToolContext("s"), open_turn(Listener())
    return lambda: gate.run(search, CALL, ctx, turn=turn)


def test_the_gate(race):
    logger = logger_with(Discard())

    def by_hand():
        """The same four records and digest, without the copies, the token or the context."""
        text = json.dumps(CALL.input, sort_keys=True, separators=(",", ":"))
        digest = hashlib.sha256(text.encode()).hexdigest()
        logger.info("call %s %s", CALL.call_id, CALL.input)
        logger.info("allowed %s %s %s", CALL.call_id, POLICY(CALL).rule, digest)
        output = search(None, **CALL.input)
        logger.info("executed %s %s", CALL.call_id, digest)
        logger.info("result %s %s", CALL.call_id, output)

    call = gated_call()
    race(
        "an allowed tool call, reported to one observer",
        lambda: time_each(call, CALLS),
        {"a check by hand, with logging": lambda: time_each(by_hand, CALLS)},
    )


def test_the_gate_beside_a_sleeping_action_observer(race, caplog):
    caplog.set_level(logging.ERROR, "pyobserver")
    call = gated_call()

    def cost_with(sleep_s):
        round_over = threading.Event()

        class Observer:
            def on_decision(self, decision, cancel_token):
                if sleep_s:
                    round_over.wait(sleep_s)

        with add_action_observer(Observer()):
            # Twice the decisions that the queue holds, so a sleeper also costs the dropping.
            cost = time_each(call, 10_000)
            round_over.set()
        return cost

    peer = "one that returns at once"
    race(
        "a tool call, with an action observer that sleeps 10 s",
        lambda: cost_with(10),
        {peer: lambda: cost_with(0)},
        targets={peer: 1.2},
        rounds=7,
    )


def test_a_background_observer(race):
    """Both sides are timed until their thread has handled the last event."""
    records = queue.SimpleQueue()
    logger = logger_with(logging.handlers.QueueHandler(records))
    listener = logging.handlers.QueueListener(records, Discard())

    def by_logging():
        listener.start()
        for _ in range(EVENTS):
            logger.info("token")
        listener.stop()

    def by_bare_queue():
        items = queue.SimpleQueue()
        thread = threading.Thread(target=lambda: [None for _ in iter(items.get, None)])
        thread.start()
        for _ in range(EVENTS):
            items.put("token")
        items.put(None)
        thread.join()

    with BackgroundObserver(Listener()) as background:
        turn = open_turn(background)

        def ours():
            for _ in range(EVENTS):
                turn.text("token")
            background.flush()

        peers = {"logging.QueueHandler": by_logging, "a bare `SimpleQueue`": by_bare_queue}
        race("a delta, to an observer on another thread", ours, peers, per=EVENTS)
        assert background.dropped == 0
