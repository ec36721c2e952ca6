"""LiteLLM, google-genai and boto3, whose functions return a whole reply or a stream for `tap`."""

from __future__ import annotations

import functools
import sys
from types import MethodType, ModuleType
from typing import Any

from pyobserver.integrations.client import bedrock, genai
from pyobserver.integrations.client.function_call import Asked, observed_call
from pyobserver.integrations.instrumenting.patches import Function, Patches

_NOT_SENT = ("litellm_", "api_", "base_url", "client", "metadata", "shared_session", "proxy_")


def patch_completion(module: Any, patches: Patches) -> None:
    _patch_litellm(module, patches, "completion", ("model", "messages"))


def patch_responses(module: Any, patches: Patches) -> None:
    _patch_litellm(module, patches, "responses", ("input", "model"))


def _patch_litellm(module: Any, patches: Patches, name: str, leading: tuple[str, ...]) -> None:
    def call(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        send = functools.partial(original, *args, **kwargs)
        # With these flags, LiteLLM's sync functions serve its async ones, and return a coroutine.
        if kwargs.get("acompletion") or kwargs.get("aresponses"):
            return send()
        sent = {key: value for key, value in kwargs.items() if not key.startswith(_NOT_SENT)}
        asked = Asked(dict(zip(leading, args, strict=False)) | sent)
        return observed_call(patches.listeners, asked, send)

    for each in (name, f"a{name}"):
        original = getattr(module, each)
        patches.wrap(module, each, call)
        # `from litellm import completion` may have run already, as it has in LiteLLM itself.
        for holder in list(sys.modules.values()):
            if issubclass(type(holder), ModuleType):
                # A module that loads lazily would wake at `vars`.
                for alias, value in list(object.__getattribute__(holder, "__dict__").items()):
                    if value is original:
                        patches.replace(holder, alias, getattr(module, each))


def patch_genai(module: Any, patches: Patches) -> None:
    for kind in (module.Models, module.AsyncModels):
        for name, observer in genai.MODELS.items():
            _patch_method(kind, name, observer, patches)


def patch_interactions(module: Any, patches: Patches) -> None:
    for kind in (module.GeminiNextGenInteractions, module.AsyncGeminiNextGenInteractions):
        for name, observer in genai.INTERACTIONS.items():
            _patch_method(kind, name, observer, patches)


def patch_botocore(module: Any, patches: Patches) -> None:
    _patch_method(module.BaseClient, "_make_api_call", bedrock.api_call, patches)


def _patch_method(kind: type, name: str, observer: Function, patches: Patches) -> None:
    def call(original: Function, owner: object, /, *args: Any, **kwargs: Any) -> Any:
        return observer(patches.listeners, owner, MethodType(original, owner), *args, **kwargs)

    patches.wrap(kind, name, call)
