"""Chat models that take images, on a server or in this process, behind the one protocol `Chat`.

`client` opens a model and puts questions to it. `server` has the backends that speak HTTP, and
`local` those that run in this process. `throttle` waits out rate limits. This module holds what
they all pass around.

A model that thinks is never decoded greedily, which makes it loop. It gets its own sampling.
"""

import base64
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from reelvec.extract.images import EncodedImage, Tile

JsonSchema = dict[str, Any]
MessagePart = str | EncodedImage

# An answer is ended once its last 8 to 128 tokens have come four times running. A shorter loop is
# caught as a multiple of itself, and a value such as 00000000 is not. The names are vLLM's.
LOOP_LIMITS = {"min_pattern_size": 8, "max_pattern_size": 128, "min_count": 4}


class Question(NamedTuple):
    """What a model is asked.

    It is sent in the order that prefix caching wants, from what never changes to what varies most.
    The names of its fields are part of the cache key of every reply.
    """

    instructions: str  # the same for every product
    subject: str  # about this product
    tiles: Sequence[Tile]
    format: JsonSchema  # of the answer
    closing: str = ""  # what follows the images


class Reply(NamedTuple):
    """What a model answered, and what that cost. It is cached as a list, in this order."""

    text: str
    cut_off: bool = False
    input_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0.0
    looped: bool = False  # whether it was cut off for repeating itself; see `LOOP_LIMITS`


class Unanswered(Exception):
    """A question got no reply, after the retries that the API's rules allow.

    `billed` is a reply that is of no use, and was paid for all the same.
    """

    def __init__(self, cause: str, billed: Reply | None = None) -> None:
        super().__init__(cause)
        self.billed = billed


class Refused(Unanswered):
    """The request itself is at fault, so it must not be sent again as it is."""


class RateLimited(Unanswered):
    """The server takes no more for now. `wait_seconds` is the pause that it asks for, if any."""

    def __init__(self, cause: str, wait_seconds: float | None = None) -> None:
        super().__init__(cause)
        self.wait_seconds = wait_seconds


class ChatStopped(Unanswered):
    """No other request would fare better: the key is wrong, say, or the credit is spent."""


class Chat(Protocol):
    """A model that is open, and answers one message at each call."""

    name: str
    identity: str  # what the cache knows the model by
    location: str  # chats with the same one, such as a server, share a limit on open requests

    async def reply(self, parts: Sequence[MessagePart], format: JsonSchema | None) -> Reply:
        """Return the answer to a message, or raise `Unanswered`. `format` constrains it."""

    async def close(self) -> None: ...


def as_base64(image: EncodedImage) -> str:
    return base64.b64encode(image.data).decode()


def openai_messages(parts: Sequence[MessagePart]) -> list[Any]:
    """Return the parts as one user message, since not every chat template has a system role."""
    content: list[dict[str, Any]] = []
    for part in parts:
        if isinstance(part, str):
            content.append({"type": "text", "text": part})
        else:
            url = f"data:{part.media_type};base64,{as_base64(part)}"
            content.append({"type": "image_url", "image_url": {"url": url}})
    return [{"role": "user", "content": content}]
