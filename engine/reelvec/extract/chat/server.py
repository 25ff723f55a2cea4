"""Chat models on a server, through OpenAI's chat completions or Anthropic's messages API.

`ChatServer` holds what the two share: which key may go where, and what a status means. The vendors'
clients do the retrying: on connection errors, 408, 409 and 5xx, with a growing pause or the
server's Retry-After. A 429 is left to `throttle`. Each client takes long to import, so only its own
class imports it.
"""

import asyncio
import json
import os
import re
from collections.abc import Awaitable, Sequence
from typing import Any, TypeVar

import httpx2

from reelvec.errors import InputError, ModelError, first_line
from reelvec.extract.chat import (
    LOOP_LIMITS,
    Chat,
    ChatStopped,
    JsonSchema,
    MessagePart,
    RateLimited,
    Refused,
    Reply,
    Unanswered,
    as_base64,
    openai_messages,
)
from reelvec.extract.settings import Model, Settings

T = TypeVar("T")
_ANTHROPIC_HOST = "api.anthropic.com"
_VENDOR_KEY_VARIABLES = {"api.openai.com": "OPENAI_API_KEY", _ANTHROPIC_HOST: "ANTHROPIC_API_KEY"}
_HARMLESS_HEADERS = frozenset(
    ["host", "accept", "accept-encoding", "content-type", "content-length", "connection",
     "user-agent", "anthropic-version"]
)  # fmt: skip
_HUB_ID = re.compile(r"[\w-]+/[\w.-]+")
_CONNECT_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 120  # between two tries

_NO_CREDIT = re.compile(
    "insufficient_quota|billing_not_active|credit balance|spend_limit|API usage limits"
)
# A 400 that every request would get, such as for more --max-tokens than the model has.
_BAD_OPTION = re.compile(
    "unsupported_(parameter|value)|cannot be greater than max_|maximum allowed number of output"
    "|unknown_parameter|Unrecognized request argument|(max|completion)_tokens is too large"
    "|thinking is not supported"
)
_GENERIC_OPTION_REFUSED = re.compile(
    r"(parameter|value|supplied): '?(max_tokens|temperature|chat_template)"
)
_ANTHROPIC_INPUT_COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


async def open_server_chat(model: Model, settings: Settings) -> Chat:
    server = ChatServer(model, settings)
    is_anthropics_host = server.url.host == _ANTHROPIC_HOST
    if model.reader == "anthropic" or (model.reader == "auto" and is_anthropics_host):
        return AnthropicChat(server, model.name, settings)
    chat = OpenAiChat(server, model.name, settings)
    if not model.name:
        await chat.use_the_only_model()
    return chat


class ChatServer:
    """The server that the user named, with its key.

    Requests go to it alone: no redirect is followed. A vendor's key goes only to that vendor.
    """

    def __init__(self, model: Model, settings: Settings) -> None:
        self.url = _parse_url(model.url or "")
        self.origin = f"{self.url.scheme}://{self.url.netloc.decode()}"
        self.is_vendor = self.url.host in _VENDOR_KEY_VARIABLES and self.url.scheme == "https"
        self._key = self._find_key(model.api_key_env)
        self._key_header = ("authorization", f"Bearer {self._key}")
        self._settings = settings

    def identity_of(self, name: str) -> str:
        """Return what the cache knows a model on this server by.

        A hub id is the same model wherever it is served, but "default" or "/model" may be any.
        """
        if self.is_vendor or _HUB_ID.fullmatch(name):
            return name
        base_path = re.sub(r"(/v1(/chat/completions)?)?/*$", "", self.url.path)
        return f"{name} at {self.origin}{base_path}"

    def client_options(
        self,
        key_header: str | None = None,
        http_client_class: type[httpx2.AsyncClient] = httpx2.AsyncClient,
    ) -> dict[str, Any]:
        """Return a vendor client's arguments. The key goes in `key_header`, or as a bearer."""
        if key_header:
            self._key_header = (key_header, self._key)
        settings = self._settings
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=settings.concurrency)
        http_client = http_client_class(
            follow_redirects=False,
            limits=limits,
            trust_env=self.url.scheme == "https",  # or a proxy could read the images
            event_hooks={"request": [self._strip_headers], "response": [_correct_retry_signals]},
        )
        connect_seconds = min(settings.timeout_seconds, _CONNECT_SECONDS)
        return {
            "api_key": self._key or "none",  # or the client would take its vendor's key
            "http_client": http_client,
            "max_retries": settings.retries,
            "timeout": httpx2.Timeout(settings.timeout_seconds, connect=connect_seconds),
        }

    async def call(self, request: Awaitable[T], client_error: type[Exception]) -> T:
        """Await a client's request, and turn its `client_error` into a kind of `Unanswered`."""
        retries = self._settings.retries
        # The client's timeout is for each read, and a server may trickle.
        deadline = (retries + 1) * self._settings.timeout_seconds + retries * _LONGEST_PAUSE_SECONDS
        try:
            async with asyncio.timeout(deadline):
                return await request
        except TimeoutError:
            raise Unanswered(f"{self.origin} did not finish its reply in time") from None
        except client_error as error:
            raise self._explain(error) from None

    def redact(self, text: str) -> str:
        """Hide the key, which servers repeat when they refuse it. "EMPTY" is no secret."""
        return text.replace(self._key, "[key]") if len(self._key) > len("EMPTY") else text

    def _explain(self, error: Exception) -> Unanswered:
        response = getattr(error, "response", None)
        if response is None:
            cause = self.redact(first_line(error.__cause__ or error))
            return Unanswered(f"{self.origin} did not answer: {cause}")
        status = response.status_code
        if status == 401:  # the body is left out, since it may quote a part of the key
            advice = "it refuses the key" if self._key else "name a key with --api-key-env"
            return ChatStopped(f"{self.origin} answered 401: {advice}")
        body = " ".join(self.redact(response.text).split())
        message = f"{self.origin} answered {status}: {body[:300]}"
        if status < 400:
            return ChatStopped(f"{message} (redirects are not followed)")
        if status in (402, 403, 404, 405) or _NO_CREDIT.search(body):
            return ChatStopped(message)
        if status == 400 and _BAD_OPTION.search(body):
            return ChatStopped(f"{message} (see --max-tokens, --thinking and --no-constrain)")
        if status == 429:
            return RateLimited(message, _named_pause_seconds(response.headers))
        if status in (408, 409) or status >= 500:
            return Unanswered(message)
        return Refused(message)

    def _find_key(self, variable: str | None) -> str:
        """Return the key in the environment variable that was named, or else in the vendor's."""
        vendor_variable = _VENDOR_KEY_VARIABLES[self.url.host] if self.is_vendor else None
        variable = variable or vendor_variable
        if variable is None:
            return ""
        if variable != vendor_variable and variable in _VENDOR_KEY_VARIABLES.values():
            raise InputError(f"{variable} goes only to its vendor, and not to {self.origin}")
        key = os.environ.get(variable, "").strip()
        if not key:
            # What was given as a variable's name may be the key itself.
            shown = variable if re.fullmatch("[A-Z][A-Z_]*[0-9]?", variable) else "that is named"
            raise InputError(f"the environment variable {shown} holds no key for {self.origin}")
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"the key in {variable} has characters that no key has")
        return key

    async def _strip_headers(self, request: httpx2.Request) -> None:
        """Keep from other hosts the headers that the clients fill in from the environment."""
        if self.is_vendor:
            return
        for name in set(request.headers) - _HARMLESS_HEADERS:
            del request.headers[name]
        if self._key:
            request.headers.update([self._key_header])


def _parse_url(text: str) -> httpx2.URL:
    try:
        url = httpx2.URL(text)
    except (httpx2.InvalidURL, UnicodeError):
        url = httpx2.URL()
    if url.userinfo or url.query:
        raise InputError("a server's URL may hold no password and no query: use --api-key-env")
    if url.scheme not in ("http", "https") or not url.host:
        raise InputError("a server's URL must be such as http://127.0.0.1:8000/v1")
    return url


async def _correct_retry_signals(response: httpx2.Response) -> None:
    """Make the clients give up at a rate limit, and try again after a garbled 200."""
    await response.aread()
    if response.status_code == 429:
        response.headers["x-should-retry"] = "false"
    elif response.is_success and _is_garbled(response.content):
        response.status_code = 502


def _named_pause_seconds(headers: httpx2.Headers) -> float | None:
    for name, unit_seconds in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d{1,9}(\.\d+)?", headers.get(name, "")):
            return float(headers[name]) * unit_seconds
    return None


def _is_garbled(content: bytes) -> bool:
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        return True
    return not isinstance(body, dict) or bool(body.get("error"))


class OpenAiChat:
    """A model behind OpenAI's chat completions, or behind any server that imitates them.

    Most servers take the generic options, such as `max_tokens`. OpenAI's reasoning models refuse
    those, also on Azure or behind a gateway, and want OpenAI's own. So another host gets OpenAI's
    options only once it has refused the generic ones: a server that ignored them instead would
    give an answer with no limit. vLLM's own options go only to a server that says it is vLLM.
    """

    def __init__(self, server: ChatServer, name: str, settings: Settings) -> None:
        import openai

        self.name = name
        self.identity = server.identity_of(name)
        self.location = server.origin
        self._server = server
        path = server.url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self._client = openai.AsyncOpenAI(base_url=server.origin + path, **server.client_options())
        self._client_error = openai.APIError

        generic_options: dict[str, Any] = {"max_tokens": settings.max_tokens}
        if not settings.thinking:
            generic_options["temperature"] = 0
        self._vendor_options: dict[str, Any] = {
            "max_completion_tokens": settings.max_tokens,
            "store": False,  # or a project's setting may keep the images
        }
        if settings.thinking is not None:
            generic_options["chat_template_kwargs"] = {"enable_thinking": settings.thinking}
            self._vendor_options["reasoning_effort"] = "medium" if settings.thinking else "none"
        self._options = self._vendor_options if server.is_vendor else generic_options
        self._vllm_options = generic_options | {
            "chat_template_kwargs": {"enable_thinking": bool(settings.thinking)},
            "repetition_detection": LOOP_LIMITS,
        }
        self._may_be_vllm = not server.is_vendor  # until the server has been asked
        self._asking_server = asyncio.Lock()

    async def use_the_only_model(self) -> None:
        """Ask the server for its models, and take the one that it has."""
        try:
            names = [str(model["id"]) for model in await self._list_models(self._client)]
        except (Unanswered, KeyError, TypeError) as error:
            raise ModelError(f"cannot list the models of {self.location}: {error}") from error
        if len(names) != 1:
            raise InputError(f"name one of the models of {self.location}: {', '.join(names[:20])}")
        self.name = names[0]
        self.identity = self._server.identity_of(self.name)

    async def reply(self, parts: Sequence[MessagePart], format: JsonSchema | None) -> Reply:
        body: dict[str, Any] = {"model": self.name, "messages": openai_messages(parts)}
        if format:
            json_schema = {"name": "answer", "schema": format, "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        async with self._asking_server:
            if self._may_be_vllm and await self._is_vllm():
                self._options = self._vllm_options
            self._may_be_vllm = False
        return self._parse(await self._post(body))

    async def close(self) -> None:
        await self._client.close()

    async def _is_vllm(self) -> bool:
        """Ask the server who owns its models. Not every server can tell."""
        client = self._client.with_options(max_retries=0, timeout=_CONNECT_SECONDS)
        try:
            return any(model["owned_by"] == "vllm" for model in await self._list_models(client))
        except (Unanswered, KeyError, TypeError):
            return False

    async def _list_models(self, client: Any) -> Any:
        listing = await self._server.call(client.get("/models", cast_to=object), self._client_error)
        return listing["data"]

    async def _post(self, body: dict[str, Any]) -> Any:
        options = self._options
        # The typed call would spend milliseconds of the one event loop on each request.
        request = self._client.post("/chat/completions", body=body | options, cast_to=object)
        try:
            return await self._server.call(request, self._client_error)
        except ChatStopped as error:
            if options is self._vendor_options or not _GENERIC_OPTION_REFUSED.search(str(error)):
                raise
        self._options = self._vendor_options
        return await self._post(body)

    def _parse(self, completion: Any) -> Reply:
        try:
            choice = completion["choices"][0]
            finish_reason = choice.get("finish_reason")
            message = choice["message"]
            text = message.get("content") or ""
            if not isinstance(text, str):
                text = "".join(part.get("text", "") for part in text)
            usage = completion.get("usage") or {}
            reply = Reply(
                text=self._server.redact(text),
                cut_off=finish_reason in ("length", "repetition"),
                input_tokens=int(usage.get("prompt_tokens") or 0),
                output_tokens=int(usage.get("completion_tokens") or 0),
                looped=finish_reason == "repetition",
            )
        except (LookupError, TypeError, AttributeError, ValueError, OverflowError):
            raise Unanswered(f"the reply of {self.location} is not a chat completion") from None
        if finish_reason == "content_filter" or message.get("refusal"):
            raise Refused("the model declined to answer", reply)
        if finish_reason in ("abort", "error"):
            raise Unanswered(f"{self.location} gave the request up", reply)
        return reply


class AnthropicChat:
    """A model behind Anthropic's messages API."""

    def __init__(self, server: ChatServer, name: str, settings: Settings) -> None:
        if not name:
            raise InputError(f"name a model for {server.origin} with --model")
        import anthropic

        self.name = name
        self.identity = server.identity_of(name)
        self.location = server.origin
        self._server = server
        path = server.url.path.rstrip("/").removesuffix("/messages").removesuffix("/v1")
        # Anthropic's HTTP client turns TCP keep-alive on, which a reply that takes minutes needs.
        client_options = server.client_options("x-api-key", anthropic.DefaultAsyncHttpxClient)
        self._client = anthropic.AsyncAnthropic(base_url=server.origin + path, **client_options)
        self._client_error = anthropic.APIError
        self._options: dict[str, Any] = {"max_tokens": settings.max_tokens}
        if settings.thinking is not None:
            self._options["thinking"] = {"type": "adaptive" if settings.thinking else "disabled"}

    async def reply(self, parts: Sequence[MessagePart], format: JsonSchema | None) -> Reply:
        content: list[Any] = [_anthropic_block(part) for part in parts]
        content[0]["cache_control"] = {"type": "ephemeral"}  # no prefix is cached unasked
        options = dict(self._options)
        if format:
            options["output_config"] = {"format": {"type": "json_schema", "schema": format}}
        request = self._client.messages.create(
            model=self.name, messages=[{"role": "user", "content": content}], **options
        )
        return self._parse(await self._server.call(request, self._client_error))

    async def close(self) -> None:
        await self._client.close()

    def _parse(self, message: Any) -> Reply:
        try:
            text = "".join(block.text for block in message.content if block.type == "text")
            usage = message.usage
            reply = Reply(
                text=self._server.redact(text),
                cut_off=message.stop_reason in ("max_tokens", "model_context_window_exceeded"),
                input_tokens=sum(getattr(usage, name, 0) or 0 for name in _ANTHROPIC_INPUT_COUNTS),
                output_tokens=getattr(usage, "output_tokens", 0) or 0,
            )
        except (TypeError, AttributeError):
            raise Unanswered(f"the reply of {self.location} is not a message") from None
        if message.stop_reason == "refusal":
            raise Refused("the model declined to answer", reply)
        if message.stop_reason == "schema_enforcement_failed":  # the API says to discard it
            raise Unanswered("the answer broke its JSON schema", reply)
        return reply


def _anthropic_block(part: MessagePart) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "base64", "media_type": part.media_type, "data": as_base64(part)}
    return {"type": "image", "source": source}
