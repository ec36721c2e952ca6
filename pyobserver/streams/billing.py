"""Who served a model call, and what they say that it cost."""

from __future__ import annotations

import functools
import re
import urllib.parse
from typing import Any

from pyobserver.events.values import forgive_value
from pyobserver.streams.shapes import Fields, fields

_TICKS_PER_DOLLAR = 10**10
# The keys are the ids of genai-prices. Each domain also stands for the hosts under it.
_DOMAINS = {
    "anthropic": ("api.anthropic.com", "claude.googleapis.com"),
    "arcee": ("api.arcee.ai",),
    "avian": ("api.avian.io",),
    "azure": ("openai.azure.com", "cognitiveservices.azure.com", "services.ai.azure.com"),
    "baseten": ("inference.baseten.co",),
    "cerebras": ("api.cerebras.ai",),
    "cohere": ("api.cohere.ai", "api.cohere.com"),
    "deepseek": ("api.deepseek.com",),
    "fireworks": ("api.fireworks.ai",),
    "github-copilot": ("api.githubcopilot.com",),
    "google": ("googleapis.com",),
    "groq": ("api.groq.com",),
    "minimax": ("api.minimax.io", "api.minimaxi.com"),
    "mistral": ("api.mistral.ai",),
    "moonshotai": ("api.moonshot.ai", "api.moonshot.cn"),
    "novita": ("api.novita.ai",),
    "openai": ("api.openai.com",),
    "openrouter": ("openrouter.ai",),
    "ovhcloud": ("oai.endpoints.kepler.ai.cloud.ovh.net",),
    "perplexity": ("api.perplexity.ai",),
    "together": ("api.together.xyz",),
    "x-ai": ("api.x.ai",),
    "zai": ("api.z.ai",),
    "zhipuai": ("open.bigmodel.cn",),
}
# What LiteLLM, LangChain and pydantic-ai call them, where that differs.
_ALIASES = {
    "aws": ("bedrock", "bedrock_converse", "amazon_bedrock"),
    "azure": ("azure_ai", "azure_openai"),
    "fireworks": ("fireworks_ai",),
    "github-copilot": ("github_copilot",),
    "google": ("gemini", "vertex_ai", "vertex_ai_beta", "google_genai", "google_vertexai"),
    "mistral": ("mistralai",),
    "moonshotai": ("moonshot",),
    "together": ("together_ai",),
    "x-ai": ("xai",),
}
_ID_OF_NAME = {name: known for known, names in _ALIASES.items() for name in names}
_HOST = re.compile(r"\w+://(?:[^/?#]*@)?([^/?#:]*)")
_BEDROCK = re.compile(r"bedrock-runtime\.[\w-]+\.amazonaws\.com")
_BEDROCK_MODEL = re.compile(r"/model/([^/]+)/converse-stream")
# Fields of a usage object that only one provider sends.
_MARKS = {"is_byok": "openrouter", "cost_in_usd_ticks": "x-ai", "search_context_size": "perplexity"}


def provider_id(url_or_name: object) -> str | None:
    """The id by which genai-prices knows the provider at a URL, or of a framework's name for it.

    An unknown host gives None. An unknown name, such as `ollama`, is returned as it is.
    """
    # Spelling out a whole URL of httpx takes longer than folding several events.
    if type(host := getattr(url_or_name, "raw_host", None)) is bytes:
        url_or_name = f"https://{host.decode()}"
    return _provider_id(str(url_or_name).lower()) if url_or_name else None


@functools.lru_cache(maxsize=256)
def _provider_id(text: str) -> str | None:
    if (url := _HOST.match(text)) is None:
        return _ID_OF_NAME.get(text, text) if re.fullmatch(r"[\w-]+", text) else None
    if _BEDROCK.fullmatch(host := url[1]):
        return "aws"
    for known, domains in _DOMAINS.items():
        if any(f".{host}".endswith(f".{domain}") for domain in domains):
            return known
    return None


def provider_of_source(source: Any) -> str | None:
    """The provider that an SDK's stream, or LiteLLM's whole reply, came from."""
    if hidden := _litellm_facts(source):
        # LiteLLM calls every server that imitates OpenAI "openai", so the address comes first.
        name = hidden.get("custom_llm_provider") or getattr(source, "custom_llm_provider", None)
        return provider_id(hidden.get("api_base") or name)
    try:
        response = getattr(getattr(source, "_raw_stream", source), "response", None)
        return None if response is None else provider_id(response.url)
    except BaseException as error:  # it is the user's object, and may be anything
        forgive_value(error)
        return None


def model_of_source(source: Any) -> str:
    """Bedrock's replies do not name their model, but the address of boto3's stream does."""
    if type(source).__module__ != "botocore.eventstream":
        return ""
    return _bedrock_model(str(getattr(source._raw_stream, "url", "")))


@functools.lru_cache(maxsize=256)
def _bedrock_model(url: str) -> str:
    found = _BEDROCK_MODEL.search(url)
    return urllib.parse.unquote(found[1]) if found else ""


def provider_of_usage(usage: Fields) -> str | None:
    for mark, known in _MARKS.items():
        if usage.get(mark) is not None:
            return known
    return None


def reported_cost(usage: object) -> float | None:
    """The US dollars that a provider says a call cost, from its `usage`: a dict or SDK object."""
    get = fields(usage).get
    if (ticks := _amount(get("cost_in_usd_ticks"))) is not None:  # xAI
        return ticks / _TICKS_PER_DOLLAR
    if (sent := get("cost")) is None:
        return _amount(get("estimated_cost"))  # DeepInfra
    if (cost := _amount(sent)) is None:
        return _amount(fields(sent).get("total_cost"))  # Perplexity
    if get("is_byok"):
        # With the user's own key, OpenRouter's `cost` is only its fee.
        upstream = _amount(fields(get("cost_details")).get("upstream_inference_cost"))
        return None if upstream is None else cost + upstream
    return cost


def litellm_cost(reply: object) -> float | None:
    """What LiteLLM puts into the `usage` of its streams. It is 0 for a model without a price."""
    return _amount(_litellm_facts(reply).get("response_cost")) or None


def _litellm_facts(source: object) -> Fields:
    is_litellm = type(source).__module__.startswith("litellm.")
    return fields(getattr(source, "_hidden_params", None) if is_litellm else None)


def _amount(value: Any) -> float | None:
    is_amount = type(value) in (int, float) and 0 <= value < 2**63
    return float(value) if is_amount else None
