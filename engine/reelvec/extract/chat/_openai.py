"""OpenAI's chat completions, and every server that imitates them."""

from collections.abc import Sequence
from typing import Any

import openai

from reelvec.errors import InputError, ModelError
from reelvec.extract.chat.base import JsonSchema, Refused, Reply, Unanswered, openai_messages
from reelvec.extract.chat.server import Server
from reelvec.extract.pages import Picture
from reelvec.extract.settings import Model, Settings


class OpenAiChat:
    def __init__(self, model: Model, settings: Settings) -> None:
        self._server = server = Server(model, settings)
        self.name, self.identity, self.place = model.name, server.identity(model.name), server.place
        path = server.url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self._client = openai.AsyncOpenAI(base_url=self.place + path, **server.client_options())
        self._options: dict[str, Any] = {"max_tokens": settings.max_tokens, "temperature": 0}
        if server.is_vendor:  # its reasoning models refuse both of those
            self._options = {"max_completion_tokens": settings.max_tokens}
            self._options["store"] = False  # or a project's setting may keep the images
        if settings.thinking is not None and server.is_vendor:
            self._options["reasoning_effort"] = "medium" if settings.thinking else "none"
        elif settings.thinking is not None:
            self._options["chat_template_kwargs"] = {"enable_thinking": settings.thinking}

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

    async def reply(self, parts: Sequence[str | Picture], format: JsonSchema | None) -> Reply:
        body = {"model": self.name, "messages": openai_messages(parts), **self._options}
        if format:
            shape = {"name": "answer", "schema": format, "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": shape}
        # The typed call would spend milliseconds of the one event loop on each request.
        request = self._client.post("/chat/completions", body=body, cast_to=object)
        answer: Any = await self._server.call(request, openai.APIError)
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

    async def close(self) -> None:
        await self._client.close()
