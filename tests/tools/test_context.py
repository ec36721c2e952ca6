import asyncio
import queue
import re
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyobserver import UserEventContext
from pyobserver.tools import (
    Language,
    PartialResult,
    Progress,
    Structured,
    SubAgent,
    ToolContext,
    is_self_echo,
)


def test_an_event_goes_to_the_outlet_and_as_an_echo_to_the_host(host, log):
    outlet = queue.Queue()
    ctx = ToolContext("s", user_event_tx=outlet, host=host)
    ctx.emit_progress("half")
    ctx.emit_partial_result("c1", "abc", True)
    host.emit(UserEventContext(Progress("direct"), agent_id="other"))

    sent = [Progress("half"), PartialResult("c1", "abc", True)]
    assert list(outlet.queue) == sent
    assert [one.event for one in log.of(UserEventContext)] == [*sent, Progress("direct")]
    assert [is_self_echo(one) for one in log.of(UserEventContext)] == [True, True, False]


def test_a_sub_agent_has_its_id_inside_the_event(host, log):
    shown = []
    ctx = ToolContext("s", user_event_tx=shown.append, host=host)
    inner = ctx.for_sub_agent("a").for_sub_agent("b")
    inner.emit_progress("deep")
    assert shown == [SubAgent("a", SubAgent("b", Progress("deep")))]
    assert log.of(UserEventContext) == [UserEventContext(shown[0], agent_id=None)]
    ctx.cancel_token.cancel()
    assert inner.cancel_token.cancelled


def test_what_a_tap_saw_can_be_emitted_again():
    shown, tapped = [], []
    ctx = ToolContext("s", user_event_tx=shown.append).for_sub_agent("outer")
    ctx.tap(tapped.append).for_sub_agent("inner").emit_progress("x")
    assert tapped == [SubAgent("inner", Progress("x"))]
    ctx.emit_user_event(tapped[0])
    assert shown == [SubAgent("outer", tapped[0])] * 2
    assert len(tapped) == 1


def test_the_outlet_gets_data_as_it_was_when_emitted():
    outlet, data = queue.SimpleQueue(), {"rows": [1]}
    ToolContext("s", user_event_tx=outlet).emit_user_event(Structured("table", data))
    data["rows"].append(2)
    assert outlet.get_nowait().data == {"rows": [1]}


@pytest.mark.parametrize("made_on_loop", [True, False])
def test_an_asyncio_queue_wakes_for_events_from_threads(made_on_loop):
    outlet = asyncio.Queue()
    early = ToolContext("s", user_event_tx=outlet)

    async def main():
        ctx = ToolContext("s", user_event_tx=outlet) if made_on_loop else early
        threading.Timer(0.05, lambda: [ctx.emit_progress(str(n)) for n in range(200)]).start()
        return [(await outlet.get()).text for _ in range(200)]

    # Debug mode raises on a call from the wrong thread.
    assert asyncio.run(main(), debug=True) == [str(n) for n in range(200)]


def test_a_queue_whose_loop_has_closed_is_no_error(host, log):
    async def make():
        return ToolContext("s", user_event_tx=asyncio.Queue(), host=host)

    asyncio.run(make()).emit_progress("late")
    assert log.kinds == ["user.event"]


def closed(event):
    raise BrokenPipeError


@pytest.mark.parametrize(
    ("outlet", "dropped"),
    [(queue.Queue(1), 2), (asyncio.Queue(1), 2), (closed, 3), (lambda event: asyncio.sleep(0), 3)],
)
def test_a_full_or_closed_outlet_counts_and_logs(host, log, caplog, outlet, dropped):
    ctx = ToolContext("s", user_event_tx=outlet, host=host)
    for _ in range(3):
        ctx.clone().emit_progress("x")
    assert (ctx.dropped, len(log.events)) == (dropped, 3)
    assert "did not take an event" in caplog.text


def test_a_clone_shares_outlet_and_token_but_not_settings():
    ctx = ToolContext("s", user_event_tx=queue.Queue(), llm_client=object())
    clone = ctx.clone()
    clone.max_output_chars = 5
    assert ctx.max_output_chars is None
    for name in "user_event_tx", "cancel_token", "llm_client":
        assert getattr(clone, name) is getattr(ctx, name)


def test_a_context_for_tests_has_nothing_and_takes_everything():
    ctx = ToolContext.for_test()
    ctx.emit_progress("unheard")
    assert [ctx.user_event_tx, ctx.llm_client, ctx.session_store, ctx.host] == [None] * 4
    assert (ctx.language, ctx.dropped) == (Language.EN, 0)


@given(
    st.text("ab\n日🙂 9", max_size=1500),
    st.integers(7, 120),
    st.sampled_from(Language),
)
def test_pages_fit_the_budget_and_join_to_the_whole(text, budget, language):
    ctx = ToolContext("s", max_output_chars=budget, language=language)
    offset, joined = 0, ""
    while True:
        page = ctx.truncate(text, offset)
        assert len(page) <= budget
        if not (mark := re.search(r"\n\[[^[]*offset=(\d+)\D*$|\[(\d+)\]$", page)):
            break
        joined += page[: mark.start()]
        assert offset < len(joined) == int(mark[1] or mark[2])
        offset = len(joined)
    assert joined + page == text


def test_a_text_that_fits_has_no_mark():
    ctx = ToolContext("s", max_output_chars=50)
    assert ctx.truncate("x" * 50) == "x" * 50
    assert ctx.truncate("x" * 51) == "x" * 13 + "\n[truncated; continue with offset=13]"
    assert ctx.truncate("abc", 99) == ""
    assert ToolContext("s").truncate("abc", 1) == "bc"
    assert "截断" in ToolContext("s", max_output_chars=50, language="zh").truncate("x" * 51)


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        (lambda: ToolContext("s", max_output_chars=0), "max_output_chars"),
        (lambda: ToolContext("s", max_output_chars=3).truncate("abcd"), "no room"),
        (lambda: ToolContext("s").truncate("abc", -1), "offset"),
        (lambda: ToolContext("s").truncate("abc", "1"), "offset"),
        (lambda: ToolContext("s").truncate(b"abc"), "bytes"),
        (lambda: ToolContext("s", language="fr"), "en, zh"),
        (lambda: ToolContext("s", user_event_tx=[]), "user_event_tx"),
        (lambda: ToolContext("s", user_event_tx=asyncio.sleep), "not async"),
        (lambda: ToolContext("s", cancel_token=threading.Event()), "cancel_token"),
        (lambda: ToolContext("s").emit_user_event("text"), "Progress"),
    ],
)
def test_a_wrong_argument_is_named(mistake, named):
    with pytest.raises((TypeError, ValueError), match=named):
        mistake()


def test_an_event_from_the_loop_does_not_overtake_one_from_a_thread():
    async def main():
        ctx = ToolContext("s", user_event_tx=asyncio.Queue())
        thread = threading.Thread(target=ctx.emit_progress, args=["first"])
        thread.start()
        thread.join()
        ctx.emit_progress("second")
        return [(await ctx.user_event_tx.get()).text for _ in range(2)]

    assert asyncio.run(main()) == ["first", "second"]


def test_a_self_echo_is_known_in_its_envelope_too(host, log):
    ToolContext("s", host=host).emit_progress("echo")
    host.emit(UserEventContext(Progress("direct"), agent_id="a1"))
    assert [is_self_echo(seen) for seen in log.events] == [True, False]
