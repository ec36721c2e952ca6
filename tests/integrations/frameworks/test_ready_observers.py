import dataclasses

import pytest

from pyobserver import (
    BudgetWarnContext,
    ConvergenceDetectedContext,
    LoopDetectedContext,
    ObservedEvent,
    ObserverHost,
    ProducerLostContext,
    ResponseContext,
    RunStartContext,
    ToolCallReceivedContext,
    ToolPreContext,
    UsageContext,
    deliver,
)
from pyobserver.integrations import (
    ConvergenceDetector,
    LoopDetector,
    TimeBudget,
    TokenBudget,
    text_similarity,
)
from pyobserver.testing import EventLog


def warnings(log):
    return [(warning.run_id, warning.used) for warning in log.of(BudgetWarnContext)]


def test_a_token_budget_warns_once_near_the_limit_and_once_at_it(host, log):
    host.register(TokenBudget(host, 100))
    with host.run(run_id="a") as run, host.run(run_id="b") as other:
        other.turn().usage(79, None)
        for _ in range(12):
            run.turn().usage(7, 3)
    assert warnings(log) == [("a", 80), ("a", 100)]
    assert log.of(BudgetWarnContext)[0] == BudgetWarnContext("tokens", 80, 100, turn=7)


def test_one_call_past_both_marks_warns_once(host, log):
    host.register(TokenBudget(host, 100))
    with host.run(run_id="a") as run:
        run.turn().usage(500, 1)
    assert warnings(log) == [("a", 501)]


def test_a_sub_agents_tokens_count_for_its_parent(host, log):
    host.register(TokenBudget(host, 100, warn_at=1))
    with host.run(run_id="parent") as parent:
        for _ in range(2):
            with host.run(parent=parent) as child:
                child.turn().usage(50, 10)
    assert warnings(log) == [("parent", 120)]


def test_a_time_budget_goes_by_the_times_of_the_events(host, log):
    source, past = ObserverHost(), EventLog()
    source.register(past)
    with source.run(run_id="a") as run, run.turn() as turn:
        for _ in range(12):
            turn.text("x")
    events = [seen.__replace__(time_ns=(n + 1) * 10**9) for n, seen in enumerate(past.events)]
    deliver(events, TimeBudget(host, 10))
    assert warnings(log) == [("a", 8), ("a", 10)]


def test_a_time_budget_inline_does_not_feed_on_its_own_warning(host, log):
    host.register(TimeBudget(host, 0.001, warn_at=1))
    with host.run() as run, run.turn() as turn:
        while "budget.warn" not in log.kinds:
            turn.text("x")
    assert log.kinds.count("budget.warn") == 1


@pytest.mark.parametrize(
    ("calls", "patterns"),
    [
        ("aa", []),
        ("aaa", ["a"]),
        ("a" * 30, ["a"]),
        ("aaabaaa", ["a", "a"]),
        ("abacadae", []),
        ("ababa", []),
        ("ab" * 15, ["a -> b"]),
        ("xaabaabaab", ["a -> a -> b"]),
    ],
)
@pytest.mark.parametrize("told", ["received", "called", "both"])
def test_a_repeated_call_or_cycle_is_reported_once(told, calls, patterns, host, log):
    host.register(LoopDetector(host))
    with host.run() as run:
        for tool in calls:
            with run.turn() as turn:
                if told != "called":
                    turn.emit(ToolCallReceivedContext(turn.index, "call_0", tool, input={}))
                if told != "received":
                    turn.tool(tool, {}, call_id="call_0").result("")
    assert [loop.pattern for loop in log.of(LoopDetectedContext)] == patterns


@dataclasses.dataclass
class Point:
    x: int


@pytest.mark.parametrize(
    ("first", "second", "is_loop"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, True),
        ({"n": 2**70}, {"n": 2**70 + 1}, False),
        ({1: Point(1), "s": "x\udc00"}, {1: Point(1), "s": "x\udc00"}, True),
    ],
)
def test_inputs_are_compared_by_value(first, second, is_loop, host, log):
    host.register(LoopDetector(host, 2))
    with host.run() as run, run.turn() as turn:
        turn.tool("t", first)
        turn.tool("t", second)
    assert ("loop.detected" in log.kinds) == is_loop


def test_runs_do_not_add_up_and_are_forgotten(host, log):
    observers = [LoopDetector(host, 2), ConvergenceDetector(host, 2), TokenBudget(host, 10)]
    for observer in [*observers, TimeBudget(host, 600)]:
        host.register(observer)
    for _ in range(3):
        with host.run(run_id="same") as run, run.turn() as turn:
            turn.emit(ResponseContext(0, "Again."))
            turn.usage(3, 3)
            turn.tool("t", {})
    assert not {"loop.detected", "convergence.detected", "budget.warn"} & set(log.kinds)
    assert not any(observer._runs for observer in observers)


def test_the_runs_of_a_lost_producer_are_forgotten(host):
    events = [
        ObservedEvent(dataclasses.replace(event, run_id=producer), producer, 1, 1)
        for producer in ("1-dead", "2-live")
        for event in (RunStartContext(), ResponseContext(0, "Hi"), ToolPreContext(0, "c", "t"))
    ]
    events.append(ObservedEvent(ProducerLostContext(1), "1-dead", 0, 2))
    budgets = TokenBudget(host, 10), TimeBudget(host, 10)
    for observer in LoopDetector(host), ConvergenceDetector(host), *budgets:
        deliver(events, observer)
        assert list(observer._runs) == ["2-live"]
        observer.on_producer_end("2-live")
        assert not observer._runs


@pytest.mark.parametrize("call_id", ["c", ""])
def test_calls_are_told_apart_as_in_the_fold(call_id, host, log):
    host.register(LoopDetector(host))
    with host.run(run_id="loop") as run:
        run.emit(ToolCallReceivedContext(0, call_id, "t", input={}))
        for turn in range(3):
            run.emit(ToolPreContext(turn, call_id, "t", input={}))
    with host.run(run_id="retried") as run:
        for _ in range(3):
            run.emit(ToolCallReceivedContext(0, "c", "t", input={}))
    assert [(loop.run_id, loop.turn) for loop in log.of(LoopDetectedContext)] == [("loop", 2)]


def test_an_id_that_starts_again_is_another_run(host, log):
    host.register(LoopDetector(host))
    host.register(ConvergenceDetector(host))
    for _ in range(3):
        host.emit(RunStartContext(run_id="r"))
        host.emit(ToolPreContext(0, "c", "t", run_id="r"))
        host.emit(ResponseContext(0, "Again.", run_id="r"))
    assert not {"loop.detected", "convergence.detected"} & set(log.kinds)


def test_events_outside_any_run_are_watched_too(host, log):
    host.register(LoopDetector(host))
    host.register(TokenBudget(host, 5, warn_at=1))
    for turn in range(3):
        host.emit(ToolPreContext(turn, "c", "t"))
        host.emit(UsageContext(turn, 1, 1))
    assert (len(log.of(LoopDetectedContext)), warnings(log)) == (1, [("", 6)])


def test_a_run_that_is_its_own_parent_counts_once(host, log):
    host.register(TokenBudget(host, 5, warn_at=1))
    host.emit(RunStartContext(run_id="r", parent_run_id="r"))
    host.emit(UsageContext(0, 3, 3, run_id="r"))
    assert warnings(log) == [("r", 6)]


def say(host, *texts):
    with host.run() as run:
        for text in texts:
            with run.turn() as turn:
                reason = "error" if text == "broken" else "stop"
                turn.emit(ResponseContext(turn.index, text, stop_reason=reason))


def test_near_identical_replies_converge_once_for_each_streak(host, log):
    host.register(ConvergenceDetector(host))
    text = " ".join(f"word{n}" for n in range(40))
    say(host, "Hello", text, "", text.upper(), "broken", text + " more", text, "", "", "")
    (found,) = log.of(ConvergenceDetectedContext)
    assert (found.turn, found.action) == (5, "warn")
    assert 0.9 < found.similarity < 1


def test_a_reply_whose_text_is_none_is_passed_over(host, log):
    host.register(ConvergenceDetector(host, 2))
    say(host, "Again.", None, "Again.")
    assert ([found.turn for found in log.of(ConvergenceDetectedContext)], host.errors) == ([2], 0)


def test_the_similarity_can_be_replaced(host, log):
    host.register(ConvergenceDetector(host, 2, similarity=lambda a, b: a[0] == b[0], action="stop"))
    say(host, "apple", "banana", "berry")
    assert log.of(ConvergenceDetectedContext) == [
        ConvergenceDetectedContext(similarity=1.0, action="stop", turn=2)
    ]


def test_text_similarity_minds_order_and_scripts_without_spaces():
    assert text_similarity("", "") == text_similarity("A  b", "a b") == 1
    assert text_similarity("Well, the answer is 42.", "well the answer is 42!") == 1
    assert text_similarity("x + y", "x - y") < 1
    assert text_similarity("dog bites man", "man bites dog") == 0
    assert 0.7 < text_similarity("今日は東京の天気を調べます", "今日は京都の天気を調べます") < 1


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (TokenBudget, {"limit": 0}),
        (TimeBudget, {"limit": float("nan")}),
        (TokenBudget, {"warn_at": 80, "limit": 5}),
        (LoopDetector, {"repetitions": 1}),
        (LoopDetector, {"max_cycle": 1.5}),
        (ConvergenceDetector, {"threshold": 90}),
        (ConvergenceDetector, {"similarity": 0.9}),
    ],
)
def test_a_bad_setting_is_named(kind, options, host):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))} must"):
        kind(host, **options)
