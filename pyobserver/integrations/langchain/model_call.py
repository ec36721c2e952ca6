"""What LangChain's callbacks leave out of a model call: its frame, and the provider's own reply."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any
from uuid import UUID

from langchain_core.outputs import LLMResult

from pyobserver.integrations._overheard import BROKE_OFF, Body, overhear
from pyobserver.integrations._provider_reply import ProviderReply
from pyobserver.integrations.langchain import messages
from pyobserver.integrations.langchain.tree import Node, nodes_of

_MODELS_PACKAGE = "langchain_core.language_models."
# The `_llm_type`s of models that are not overheard, and whose streams always end with a reason.
_GIVE_STOP_REASONS = ("amazon_bedrock_converse_chat", "chat-google-generative-ai")
# The model call that began last, unless it is one of a batch, whose calls share their context.
_latest: ContextVar[UUID | None] = ContextVar("pyobserver_langchain_call", default=None)


def _callers() -> Iterator[tuple[str, FrameType]]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield str(frame.f_globals.get("__name__")), frame
        frame = frame.f_back


def frame_of_model() -> FrameType | None:
    """The method of the model, such as `stream` or `agenerate`, that is starting a call."""
    return next((frame for module, frame in _callers() if module.startswith(_MODELS_PACKAGE)), None)


def begin(node: Node, info: dict[str, Any]) -> None:
    """A model of the user's own is taken at its word, as it may make any use of an SDK."""
    frame = frame_of_model()
    classes = type(frame and frame.f_locals.get("self")).__mro__
    packages = {one.__module__.partition(".")[0] for one in classes} - {"langchain_core"}
    node.is_overheard = any(name.startswith("langchain_") for name in packages)
    node.owes_stop_reason = (info.get("invocation_params") or {}).get("_type") in _GIVE_STOP_REASONS
    _latest.set(node.id if info.get("batch_size", 1) == 1 else None)
    overhear(_listen)


def _listen(body: Body) -> None:
    for node in _asking():
        if node.is_overheard:
            node.body = body.listen()


def _asking() -> list[Node]:
    """The model call that the SDK is answering, as each host has it."""
    for module, frame in _callers():
        if module.startswith(_MODELS_PACKAGE):
            if manager := frame.f_locals.get("run_manager"):
                return nodes_of(manager.run_id)
        elif module.startswith("langchain_core."):
            return []  # A callback or a tool is asking.
    # To time a request, a model may send it from a task of its own, whose stack shows nothing.
    latest = _latest.get()
    return [node for node in nodes_of(latest) if not (node.body or node.chunks)] if latest else []


def reply_of(node: Node, result: LLMResult | None) -> ProviderReply:
    reply = messages.reply_of(result, node.chunks)
    if node.body is not None:
        node.body.correct(reply)
    elif node.owes_stop_reason and node.has_tokens and reply.stop_reason is None:
        reply.failure = BROKE_OFF
    return reply
