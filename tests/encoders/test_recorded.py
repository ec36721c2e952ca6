"""Real replies of eleven providers, from their bytes to each real client."""

from pyobserver.streams import read_sse
from tests.streams.recorded import recordings

CUT_SHORT = {"length", "max_tokens", "MAX_TOKENS", "max_output_tokens"}


def test_each_recorded_reply_reaches_the_client_whole(client, host, log):
    for row in recordings():
        log.events.clear()
        with host.run() as run, run.turn() as turn:
            stop_reason = read_sse(row.body, turn).stop_reason
        shown = client.read(log.events)
        assert (shown.text, shown.thinking, shown.error) == (row.text, row.thinking, None), row.file
        assert shown.to_run == [(call["name"], call["input"]) for call in row.tool_calls], row.file
        natural = "tool_calls" if row.tool_calls else "stop"
        assert shown.finish_reason == ("length" if stop_reason in CUT_SHORT else natural), row.file
        usage = row.usage or {}
        assert shown.usage == (usage.get("input_tokens"), usage.get("output_tokens")), row.file
