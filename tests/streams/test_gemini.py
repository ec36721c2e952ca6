"""Gemini and Vertex AI."""

from tests.streams.wire import calls, counts, gemini, read


def test_calls_without_an_id_get_one_that_is_unique_in_the_run(turn):
    event = gemini(*[{"functionCall": {"name": "f"}}] * 2, finish="STOP")
    found = calls(read(turn, event)) + calls(read(turn.run.turn(), event))
    assert [call[1:] for call in found] == [("f", {})] * 4
    assert len({call[0] for call in found}) == 4


def test_arguments_streamed_by_path_are_assembled(turn):
    def partial(path, **value):
        call = {"partialArgs": [{"jsonPath": path, **value}], "willContinue": True}
        return gemini({"functionCall": call})

    response = read(
        turn,
        gemini({"functionCall": {"id": "a", "name": "f", "willContinue": True}}),
        partial("$.stops[0].city", stringValue="Os", willContinue=True),
        partial("$.stops[0].city", stringValue="lo"),
        partial("$.stops[1]['max km']", numberValue=0),
        partial("$.fast", boolValue=False),
        partial("$.note", nullValue="NULL_VALUE"),
        gemini({"functionCall": {}}, finish="STOP"),
    )
    value = {"stops": [{"city": "Oslo"}, {"max km": 0}], "fast": False, "note": None}
    assert calls(response) == [("a", "f", value)]


def test_a_blocked_prompt_is_a_whole_reply_that_says_why(turn, log):
    blocked = {
        "promptFeedback": {"blockReason": "SAFETY"},
        "usageMetadata": {"promptTokenCount": 5},
    }
    assert read(turn, blocked).stop_reason == "SAFETY"
    assert counts(log)[:2] == (5, 0)


def test_usage_survives_a_later_chunk_without_counts(turn, log):
    usage = {"promptTokenCount": 5, "candidatesTokenCount": 7, "thoughtsTokenCount": 3}
    empty = {"usageMetadata": {"trafficType": "ON_DEMAND"}}
    read(turn, gemini({"text": "a"}, finish="STOP", usageMetadata=usage), empty)
    assert counts(log) == (5, 10, None, None, 3)
