"""What a chat backend is given, and what it gives back."""

import base64
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from reelvec.extract.images import EncodedImage, Tile

JsonSchema = dict[str, Any]


class Question(NamedTuple):
    """In the order that prefix caching wants: what never changes first, what varies last."""

    instructions: str
    subject: str
    tiles: Sequence[Tile]
    format: JsonSchema
    closing: str = ""


class Reply(NamedTuple):
    text: str
    cut_off: bool = False
    input_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0.0


class Unanswered(Exception):
    """A question got no reply, after the retries that the API's rules allow.

    `billed` is a reply that is of no use, and was paid for all the same.
    """

    def __init__(self, cause: str, billed: Reply | None = None) -> None:
        super().__init__(cause)
        self.billed = billed


class Refused(Unanswered):
    """The request itself is at fault, so it must not be sent again as it is."""


class ChatStopped(Unanswered):
    """No other request would fare better: the key is wrong, say, or the credit is spent."""


class Chat(Protocol):
    name: str
    identity: str  # what the cache knows the model by
    place: str  # chats in one place share its slots

    async def reply(
        self, parts: Sequence[str | EncodedImage], format: JsonSchema | None
    ) -> Reply: ...

    async def close(self) -> None: ...


def as_base64(picture: EncodedImage) -> str:
    return base64.b64encode(picture.data).decode()


def openai_messages(parts: Sequence[str | EncodedImage]) -> list[Any]:
    """All is in one user message, since not every chat template has a system role."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {
            "type": "image_url",
            "image_url": {"url": f"data:{part.media_type};base64,{as_base64(part)}"},
        }
        for part in parts
    ]
    return [{"role": "user", "content": content}]


# MERGED: Multimodal chat models, in this process or on a server, behind one protocol.
