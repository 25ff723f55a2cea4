"""OpenAI's chat completions, and every server that imitates them."""

import re
from collections.abc import Sequence
from typing import Any

import openai

from reelvec.errors import InputError, ModelError
from reelvec.extract.chat import (
    ChatStopped,
    JsonSchema,
    Refused,
    Reply,
    Unanswered,
    openai_messages,
)
from reelvec.extract.chat.server import Server
from reelvec.extract.images import EncodedImage
from reelvec.extract.settings import Model, Settings

# OpenAI's reasoning models refuse these, also on Azure or behind a gateway. Only the refusal
# tells: other servers may ignore OpenAI's own options, and the answer would have no limit.
_COMMON_OPTION = re.compile(r"(parameter|value|supplied): '?(max_tokens|temperature|chat_template)")


class OpenAiChat:
    def __init__(self, model: Model, settings: Settings) -> None:
        self._server = server = Server(model, settings)
        self.name, self.identity, self.place = model.name, server.identity(model.name), server.place
        path = server.url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self._client = openai.AsyncOpenAI(base_url=self.place + path, **server.client_options())
        common: dict[str, Any] = {"max_tokens": settings.max_tokens, "temperature": 0}
        self._vendors_options: dict[str, Any] = {"max_completion_tokens": settings.max_tokens}
        self._vendors_options["store"] = False  # or a project's setting may keep the images
        if settings.thinking is not None:
            common["chat_template_kwargs"] = {"enable_thinking": settings.thinking}
            self._vendors_options["reasoning_effort"] = "medium" if settings.thinking else "none"
        self._options = self._vendors_options if server.is_vendor else common

    async def find_model(self) -> None:
        """Take the one model that the server has."""
        try:
            listed = await self._server.call(
                self._client.get("/models", cast_to=object), openai.APIError
            )
            names = [str(item["id"]) for item in listed["data"]]  # type: ignore[index]
        except (Unanswered, KeyError, TypeError) as error:
            raise ModelError(f"cannot list the models of {self.place}: {error}") from error
        if len(names) != 1:
            raise InputError(f"name one of the models of {self.place}: {', '.join(names[:20])}")
        self.name, self.identity = names[0], self._server.identity(names[0])

    async def reply(self, parts: Sequence[str | EncodedImage], format: JsonSchema | None) -> Reply:
        body: dict[str, Any] = {"model": self.name, "messages": openai_messages(parts)}
        if format:
            shape = {"name": "answer", "schema": format, "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": shape}
        answer = await self._post(body)
        try:
            choice, usage = answer["choices"][0], answer.get("usage") or {}
            reason, message = choice.get("finish_reason"), choice["message"]
            text = message.get("content") or ""
            text = text if isinstance(text, str) else "".join(p.get("text", "") for p in text)
            used = [int(usage.get(name) or 0) for name in ("prompt_tokens", "completion_tokens")]
        except (LookupError, TypeError, AttributeError, ValueError, OverflowError):
            raise Unanswered(f"the reply of {self.place} is not a chat completion") from None
        reply = Reply(self._server.redact(text), reason in ("length", "repetition"), *used)
        if reason == "content_filter" or message.get("refusal"):
            raise Refused("the model declined to answer", reply)
        if reason in ("abort", "error"):
            raise Unanswered(f"{self.place} gave the request up", reply)
        return reply

    async def _post(self, body: dict[str, Any]) -> Any:
        options = self._options
        # The typed call would spend milliseconds of the one event loop on each request.
        request = self._client.post("/chat/completions", body=body | options, cast_to=object)
        try:
            return await self._server.call(request, openai.APIError)
        except ChatStopped as error:
            if options is self._vendors_options or not _COMMON_OPTION.search(str(error)):
                raise
        self._options = self._vendors_options
        return await self._post(body)

    async def close(self) -> None:
        await self._client.close()
