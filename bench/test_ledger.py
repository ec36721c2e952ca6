"""Writing and reading a ledger, beside the usual ways to log JSON lines."""

import json
import time

import orjson
import pytest
import structlog

import pyobserver as po

# One token in ten needs an escape, and one in twenty is not ASCII.
WORDS = [" the", " quick", " brown", " fox", ",", " jumps", " over", " a", " dog", ".\n"]
TOKENS = [*WORDS, " café", *WORDS[1:]] * 1000
RUN_ID = "712674ec222800feb679239f"
CALL = {"call_id": "c1", "tool": "search", "input": {"query": "weather in Oslo", "limit": 5}}
BY_HAND = "json.dumps + write + flush"


def row_of(seq, kind, data):
    return {
        "v": 1,
        "seq": seq,
        "ts": time.time(),
        "producer": "4242-9f3c1a",
        "run_id": RUN_ID,
        "turn": 0,
        "kind": kind,
        "data": data,
    }


def write_by_hand(path, kind, payloads):
    with path.open("w", encoding="utf-8") as file:
        for seq, data in enumerate(payloads):
            file.write(json.dumps(row_of(seq, kind, data)) + "\n")
            file.flush()


def write_by_structlog(path, kind, payloads):
    """As its page on performance advises: orjson, bytes, and a bound logger without a proxy."""
    with path.open("wb") as file:
        log = structlog.wrap_logger(
            structlog.BytesLogger(file),
            processors=[
                structlog.processors.TimeStamper(),
                structlog.processors.JSONRenderer(orjson.dumps),
            ],
            wrapper_class=structlog.make_filtering_bound_logger(0),
        ).bind(v=1, producer="4242-9f3c1a", run_id=RUN_ID, turn=0)
        for seq, data in enumerate(payloads):
            log.info(kind, seq=seq, data=data)


def write_buffered(path, kind, payloads):
    """It promises nothing: what is in the buffer dies with the process."""
    with path.open("wb") as file:
        for seq, data in enumerate(payloads):
            file.write(orjson.dumps(row_of(seq, kind, data), option=orjson.OPT_APPEND_NEWLINE))


def peers(folder, kind, payloads):
    return {
        BY_HAND: lambda: write_by_hand(folder / "by-hand", kind, payloads),
        "structlog": lambda: write_by_structlog(folder / "structlog", kind, payloads),
        "orjson, never flushed": lambda: write_buffered(folder / "buffered", kind, payloads),
    }


def write_ledger(folder, work, **options):
    """Opening and closing are timed too, so no write is left out."""
    (folder / "events.jsonl").unlink(missing_ok=True)
    host = po.ObserverHost(raise_errors=True)
    with po.EventLedgerObserver(folder, **options) as ledger:
        host.register(ledger)
        with host.run(run_id=RUN_ID) as run:
            work(run)


def test_writing_a_delta(race, tmp_path):
    def stream(run):
        turn = run.turn()
        for token in TOKENS:
            turn.text(token)

    race(
        "a delta row in a ledger",
        lambda: write_ledger(tmp_path, stream),
        peers(tmp_path, "text.delta", [{"delta": token} for token in TOKENS]),
        per=len(TOKENS),
        targets={BY_HAND: 0.2},
        headline=(7, "orjson, never flushed"),
    )
    assert [seen.event.delta for seen in po.read_ledger(tmp_path, kinds="text.delta")] == TOKENS


def test_writing_a_tool_call(race, tmp_path):
    """Here a ledger also takes the lock and checks for rotation, which the peers do not."""
    count, call = 5000, po.ToolPreContext(0, **CALL, run_id=RUN_ID)

    def calls(run):
        for _ in range(count):
            run.host.emit(call)

    race(
        "a tool call row in a ledger",
        lambda: write_ledger(tmp_path, calls),
        peers(tmp_path, "tool.call", [CALL] * count),
        per=count,
        targets={BY_HAND: 1.0},
    )


@pytest.mark.parametrize(("deltas", "turns"), [(True, 200), (False, 2000)])
def test_reading(deltas, turns, race, tmp_path):
    def converse(run):
        asked = [po.ToolCall("c1", "search", CALL["input"])]
        for _ in range(turns):
            with run.turn("What is the weather?") as turn:
                for token in TOKENS[:200]:
                    turn.text(token)
                turn.emit(po.ResponseContext(turn.index, "".join(TOKENS[:200]), tool_calls=asked))
                turn.usage(1200, 200, model="small")
                turn.tool("search", CALL["input"], call_id="c1").result({"celsius": 4})

    def ours():
        for _ in po.read_ledger(tmp_path):
            pass

    def loop(loads, mode):
        with (tmp_path / "events.jsonl").open(mode) as file:
            for line in file:
                loads(line)

    write_ledger(tmp_path, converse, deltas=deltas)
    race(
        f"a row read from a ledger {'with' if deltas else 'without'} deltas",
        ours,
        {
            "json.loads loop": lambda: loop(json.loads, "r"),
            "orjson.loads loop": lambda: loop(orjson.loads, "rb"),
        },
        per=sum(1 for _ in po.read_ledger(tmp_path, strict=True)),
        targets={"json.loads loop": 1.0},
    )
