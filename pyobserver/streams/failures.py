"""The ways in which a provider says that a reply went wrong, or is not there yet."""

from __future__ import annotations

import traceback

from pyobserver.events.values import forgive_value
from pyobserver.streams.shapes import Fields, error_message, fields

# The statuses of a background job, in Responses and Interactions, that has no reply yet.
PENDING = ("queued", "in_progress")
# `error_in` can find an error in these fields beside a delta, so every skim needs them empty.
WITHOUT_ERROR = dict.fromkeys(("error", "base_resp", "error_code"))


def stopped_with(finish_reason: str) -> str:
    return f"the provider stopped with the finish reason {finish_reason!r}"


def error_in(event: Fields) -> str:
    """The message, if this event or whole reply reports an error at its top level."""
    if error := event.get("error"):
        return error_message(error)
    if event.get("type") in ("error", "response.error") or event.get("object") == "error":
        return error_message(event)
    if "base_resp" in event and (status := fields(event["base_resp"])).get("status_code"):
        # MiniMax answers a failed request with HTTP 200 and this.
        return error_message({"message": status.get("status_msg"), "code": status["status_code"]})
    if "error_code" in event and event["error_code"] and event.get("message"):  # Databricks
        return error_message({"message": event["message"], "code": event["error_code"]})
    return ""


def event_behind(error: BaseException) -> Fields | None:
    """The provider's error event for which an SDK raised this. None if the provider sent none.

    A dropped connection has no such event. The event is empty if the SDK does not keep it.
    """
    try:
        attributes = vars(error)
        if attributes.get("body") is not None:  # openai, anthropic
            # The exception has only the event's error. Its usage is left in the frame that raised.
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            event = fields(frames[-1].f_locals.get("data") if frames else None)
            return event if event.get("error") is attributes["body"] else {}
        if "error" in fields(attributes.get("details")):  # google-genai
            return fields(attributes["details"])
        if type(error).__module__.startswith("litellm."):
            # LiteLLM raises its own exceptions while it handles those of the SDK under it.
            return None if error.__context__ is None else event_behind(error.__context__)
        # botocore raises for an exception frame, and its decoder for a damaged one.
        is_botocore = (
            "operation_name" in attributes or type(error).__module__ == "botocore.eventstream"
        )
        is_unfinished_interaction = "partial_interaction" in attributes
        return {} if is_botocore or is_unfinished_interaction else None
    except BaseException as failure:  # The exception is the user's object, and may be anything.
        forgive_value(failure)
        return None
