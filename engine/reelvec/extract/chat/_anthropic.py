"""Anthropic's messages API."""

from collections.abc import Sequence
from typing import Any

import anthropic

from reelvec.errors import InputError
from reelvec.extract.chat import JsonSchema, Refused, Reply, Unanswered, as_base64
from reelvec.extract.chat.server import Server
from reelvec.extract.images import EncodedImage
from reelvec.extract.settings import Model, Settings

_INPUT = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


class AnthropicChat:
    def __init__(self, model: Model, settings: Settings) -> None:
        self._server = server = Server(model, settings)
        if not model.name:
            raise InputError(f"name a model for {server.place} with --model")
        self.name, self.identity, self.place = model.name, server.identity(model.name), server.place
        path = server.url.path.rstrip("/").removesuffix("/messages").removesuffix("/v1")
        # Its own class turns TCP keep-alive on, which a reply that takes minutes needs.
        options = server.client_options("x-api-key", anthropic.DefaultAsyncHttpxClient)
        self._client = anthropic.AsyncAnthropic(base_url=self.place + path, **options)
        self._options: dict[str, Any] = {"max_tokens": settings.max_tokens}
        if settings.thinking is not None:
            self._options["thinking"] = {"type": "adaptive" if settings.thinking else "disabled"}

    async def reply(self, parts: Sequence[str | EncodedImage], format: JsonSchema | None) -> Reply:
        content: list[Any] = list(map(_block, parts))
        content[0]["cache_control"] = {"type": "ephemeral"}  # nothing is cached unasked
        shape = {"output_config": {"format": {"type": "json_schema", "schema": format}}}
        options: dict[str, Any] = self._options | (shape if format else {})
        request = self._client.messages.create(
            model=self.name, messages=[{"role": "user", "content": content}], **options
        )
        message: Any = await self._server.call(request, anthropic.APIError)
        try:
            reply = Reply(
                self._server.redact("".join(b.text for b in message.content if b.type == "text")),
                message.stop_reason in ("max_tokens", "model_context_window_exceeded"),
                sum(getattr(message.usage, name, 0) or 0 for name in _INPUT),
                getattr(message.usage, "output_tokens", 0) or 0,
            )
        except (TypeError, AttributeError):
            raise Unanswered(f"the reply of {self.place} is not a message") from None
        if message.stop_reason == "refusal":
            raise Refused("the model declined to answer", reply)
        if message.stop_reason == "schema_enforcement_failed":  # the API says to discard it
            raise Unanswered("the answer broke its JSON schema", reply)
        return reply

    async def close(self) -> None:
        await self._client.close()


def _block(part: str | EncodedImage) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "base64", "media_type": part.media_type, "data": as_base64(part)}
    return {"type": "image", "source": source}
