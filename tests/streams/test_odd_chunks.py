"""Chunks that answer anything, or raise, when they are looked into."""

import asyncio
import signal

import pytest

from pyobserver.streams import tap


class RaisesKeyError(dict):
    __getattr__ = dict.__getitem__


class GivesNone(dict):
    __getattr__ = dict.get


class Unreadable:
    def __getattr__(self, name):
        raise RuntimeError("not loaded")


def reply(kind=dict):
    steps = (kind(content="Hel"), None), (kind(content="lo"), None), (kind(), "stop")
    return [kind(choices=[kind(index=0, delta=one, finish_reason=why)]) for one, why in steps]


def by_for(chunks, turn):
    return list(tap(iter(chunks), turn))


def by_next(chunks, turn):
    return list(iter(tap(iter(chunks), turn).__next__, None))


def by_async_for(chunks, turn):
    async def source():
        for chunk in chunks:
            yield chunk

    async def read():
        return [chunk async for chunk in tap(source(), turn)]

    return asyncio.run(read())


@pytest.mark.parametrize("read", [by_for, by_next, by_async_for])
@pytest.mark.parametrize(
    "chunks",
    [
        reply(RaisesKeyError),
        reply(GivesNone),
        [Unreadable(), reply()[0], Unreadable(), {"choices": [Unreadable()]}, *reply()[1:]],
        [*reply(), {"choices": [], "usage": {"prompt_tokens": 1, "cost": Unreadable()}}],
    ],
    ids=["KeyError", "None", "chunk", "usage"],
)
def test_every_chunk_passes_and_the_text_is_whole(chunks, read, host, log):
    got = read(chunks, host.run().turn())
    assert list(map(id, got)) == list(map(id, chunks))
    assert log.text == "Hello"
    assert "stream.success" in log.kinds


@pytest.mark.parametrize("text", ["Hel", "lo"])
def test_an_observers_error_still_passes_under_raise_errors(text, host):
    class Failing:
        def on_text_delta(self, ctx):
            if ctx.delta == text:
                raise ValueError(text)

    host.register(Failing())
    with pytest.raises(ValueError, match=text):
        by_for(reply(), host.run().turn())


def test_a_signal_handlers_error_is_not_taken_for_the_chunks(host):
    class Slow:
        def __getattr__(self, name):
            signal.raise_signal(signal.SIGUSR1)

    def time_out(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, time_out)
    try:
        with pytest.raises(TimeoutError):
            by_for([Slow()], host.run().turn())
    finally:
        signal.signal(signal.SIGUSR1, before)
