"""Which of the reasons that providers give for the end of a reply say that it failed."""

from __future__ import annotations

_FAILED = frozenset(
    {"error", "failed", "cancelled", "aborted", "timeout"}
    | {"abort"}  # vLLM, SGLang
    | {"insufficient_system_resource"}  # DeepSeek
    | {"schema_enforcement_failed"}  # Anthropic
    | {"malformed_model_output", "malformed_tool_use"}  # Bedrock
    | {"malformed_function_call", "malformed_response", "missing_thought_signature"}  # Gemini
    | {"unexpected_tool_call", "too_many_tool_calls", "no_image"}  # Gemini
)


def is_failure(finish_reason: object) -> bool:
    """Whether a provider's finish reason, stop reason or final status says that the reply failed.

    A stop at a limit, a refusal and a content filter are no failures.
    """
    if not isinstance(finish_reason, str):
        return False
    # Gemini's Chat Completions endpoint writes "function_call_filter: MALFORMED_FUNCTION_CALL".
    reason = finish_reason.rpartition(" ")[2].lower()
    return reason in _FAILED or reason.endswith("_error")
