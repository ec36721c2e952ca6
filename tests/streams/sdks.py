"""One way to ask each real SDK for a reply, from a server of the test's own."""

import functools
import os
import ssl

from tests.support import require

MESSAGES = [{"role": "user", "content": "Hello"}]
# LiteLLM fetches each of these from the internet unless told to use its own copy.
LITELLM_DOWNLOADS = [
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
]


class Sdk:
    """`create` is the SDK's own method with the request filled in, and so is `helper`."""

    def stream(self):
        return self.create(stream=True)


def http_library(sdk):
    """httpx or httpx2: the one whose clients this version of the SDK takes."""
    base = require(sdk).DefaultHttpxClient.__mro__[-3]
    return require(base.__module__.partition(".")[0])


def _client(module, name, url, is_async, http_client):
    kind = getattr(require(module), f"Async{name}" if is_async else name)
    if http_client is None:
        http = http_library(module)
        # Loading the certificates for each client would take longer than its test.
        options = {"verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), "trust_env": False}
        http_client = (http.AsyncClient if is_async else http.Client)(**options)
    return kind(base_url=url, api_key="test", max_retries=0, http_client=http_client)


class Chat(Sdk):
    def __init__(self, url, *, is_async=False, http_client=None):
        self.client = _client("openai", "OpenAI", url, is_async, http_client)
        api = self.client.chat.completions
        self.create = functools.partial(api.create, model="m", messages=MESSAGES)
        self.helper = functools.partial(api.stream, model="m", messages=MESSAGES)


class Responses(Sdk):
    def __init__(self, url, *, is_async=False, http_client=None):
        self.client = _client("openai", "OpenAI", url, is_async, http_client)
        api = self.client.responses
        self.create = functools.partial(api.create, model="m", input="Hello")
        self.helper = functools.partial(api.stream, model="m", input="Hello")


class Anthropic(Sdk):
    def __init__(self, url, *, is_async=False, http_client=None, beta=False):
        self.client = _client("anthropic", "Anthropic", url, is_async, http_client)
        api = (self.client.beta if beta else self.client).messages
        self.create = functools.partial(api.create, model="m", messages=MESSAGES, max_tokens=9)
        self.helper = functools.partial(api.stream, model="m", messages=MESSAGES, max_tokens=9)


class Gemini(Sdk):
    def __init__(self, url, *, is_async=False, http_client=None):
        http = require("httpx")
        options = {"base_url": url, "httpx_async_client": http.AsyncClient(trust_env=False)}
        if http_client:
            options["httpx_async_client" if is_async else "httpx_client"] = http_client
        self.client = require("google.genai").Client(api_key="test", http_options=options)
        self.api = api = self.client.aio.models if is_async else self.client.models
        self.create = functools.partial(api.generate_content, model="m", contents="Hello")
        self.stream = functools.partial(api.generate_content_stream, model="m", contents="Hello")


class Interactions(Sdk):
    def __init__(self, url, *, is_async=False):
        self.client = Gemini(url).client
        self.api = (self.client.aio if is_async else self.client).interactions

    def create(self, **options):
        return self.api.create(model="m", input="Hello", **options)


class Bedrock(Sdk):
    MODEL = "us.amazon.nova-micro-v1:0"

    def __init__(self, url, *, attempts=1):
        # Without these, boto3 would read the user's files and ask for an instance's metadata.
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull
        retries = {"mode": "standard", "total_max_attempts": attempts}
        self.client = require("boto3").client(
            "bedrock-runtime",
            endpoint_url=url,
            region_name="us-east-1",
            aws_access_key_id="test",
            aws_secret_access_key="test",
            config=require("botocore.config").Config(retries=retries, proxies={}),
        )
        messages = [{"role": "user", "content": [{"text": "Hello"}]}]
        self._request = {"modelId": self.MODEL, "messages": messages}

    def create(self, **options):
        return self.client.converse(**self._request, **options)

    def stream(self, **options):
        return self.client.converse_stream(**self._request, **options)["stream"]


class LiteLLM(Sdk):
    def __init__(self, url, *, is_async=False, model="openai/m"):
        os.environ["LITELLM_OFFLINE_MODE"] = "true"
        for table in LITELLM_DOWNLOADS:
            os.environ[f"LITELLM_LOCAL_{table}"] = "True"
        litellm = require("litellm")
        self.create = functools.partial(
            litellm.acompletion if is_async else litellm.completion,
            model=model,
            messages=MESSAGES,
            api_base=url,
            api_key="test",
            max_retries=0,
        )

    def stream(self):
        return self.create(stream=True, stream_options={"include_usage": True})


SDKS = {
    "openai-chat": Chat,
    "openai-responses": Responses,
    "anthropic": Anthropic,
    "gemini": Gemini,
    "litellm": LiteLLM,
}
SDK_OF_FORMAT = SDKS | {"gemini-interactions": Interactions, "bedrock-converse": Bedrock}
