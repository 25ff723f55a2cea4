"""Put questions to models: each once, a bounded number at a time, and within the token cap."""

import asyncio
import math
import threading
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from typing import TypeVar, get_args

from anyio.from_thread import start_blocking_portal

from reelvec.errors import InputError, MediaError, ModelError
from reelvec.extract.answers import with_thoughts_marked
from reelvec.extract.cache import Once
from reelvec.extract.chat import Chat, ChatStopped, Question, Refused, Reply, Unanswered
from reelvec.extract.chat.local import LocalBackend, LocalChat
from reelvec.extract.chat.server import ANTHROPIC_HOST, parse_url
from reelvec.extract.images import Box, EncodedImage, Page, Tile, encode, sent_size
from reelvec.extract.settings import Model, ReaderName, Settings, is_chat
from reelvec.io.cache import ResultCache
from reelvec.models.names import canonical_name, checkpoint_file, digest_of, is_open_clip_tag

T = TypeVar("T")
_PATCH = 28  # pixels to a token's side for Claude; Qwen3.5 and GPT take 32, and so a little less
_FAILURES_IN_A_ROW = 100
_ENCODED_PAGES = 32


@dataclass
class Usage:
    """`cached` counts questions that were answered earlier; their tokens are not counted."""

    requests: int = 0
    cached: int = 0
    input_tokens: int = 0
    output_tokens: int = 0


def run_loop(work: Callable[[], Awaitable[T]]) -> T:
    """Run on an event loop of its own, since a notebook's thread has one already."""
    with start_blocking_portal() as portal:
        return portal.call(work)


def estimate_tokens(question: Question, max_side: int) -> int:
    text = question.instructions + question.subject + question.closing
    sizes = (sent_size(tile.box, max_side) for tile in question.tiles)
    patches = sum(math.ceil(width / _PATCH) * math.ceil(height / _PATCH) for width, height in sizes)
    return patches + len(text.encode(errors="replace")) // 3


class ChatClient:
    """With `dry_run` it only counts, and a question that has no cached reply gets an empty one."""

    def __init__(self, memo: ResultCache, settings: Settings, dry_run: bool = False) -> None:
        self._memo, self._settings, self._dry_run = memo, settings, dry_run
        self.usage = Usage()
        self.stopped = ""  # why no more is sent
        self.capped = False
        self.cached_seconds = 0.0  # what the cached replies took
        slots = settings.concurrency
        self._slots: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(slots))
        # Some requests wait with their images ready, so that a slot is refilled at once.
        self._ready: dict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(slots + slots // 2 + 1)
        )
        self._once = Once()
        self._encoded = lru_cache(_ENCODED_PAGES)(self._encode)
        self._settled: dict[str, Unanswered | None] = {}  # in this run
        self._reserved = self._failures = 0
        self._room = asyncio.Condition()

    async def ask(
        self, chat: Chat, question: Question, usable: Callable[[Reply], bool] = lambda _: True
    ) -> Reply:
        """With `retry_failed`, a cached reply that is not `usable` is asked for again."""
        settings = self._settings
        tiles = [(tile.page.pixels, tile.box, settings.max_side) for tile in question.tiles]
        options = settings.max_tokens, settings.thinking, settings.constrain
        key = digest_of([chat.identity, question._asdict() | {"tiles": tiles}, options])
        if failure := self._settled.get(key):
            raise type(failure)(*failure.args)
        known = self._memo.get(key)
        again = settings.retry_failed and key not in self._settled
        if isinstance(known, str) and not again:
            raise Refused(f"{known} (in an earlier run; --retry-failed sends it again)")
        if isinstance(known, list) and not (again and not usable(self._marked(Reply(*known)))):
            self.usage.cached += 1
            self.cached_seconds += Reply(*known).seconds
            return self._marked(Reply(*known))
        if self._dry_run:
            if key not in self._settled:
                self._settled[key] = None
                self._count(Reply("", False, estimate_tokens(question, settings.max_side)))
            return Reply("{}")
        reply: Reply = await self._once(key, lambda: self._send(chat, question, key))
        return self._marked(reply)

    def _marked(self, reply: Reply) -> Reply:
        """A model that was cut off may still have been thinking, unless it was told not to."""
        if not reply.cut_off or self._settings.thinking is False:
            return reply
        return reply._replace(text=with_thoughts_marked(reply.text))

    async def _send(self, chat: Chat, question: Question, key: str) -> Reply:
        try:
            async with self._ready[chat.place]:
                self._check_running()
                parts = await self._parts(question)
                async with self._slots[chat.place]:
                    reply = await self._within_cap(chat, question, parts)
                    # Before the slot is refilled: no crash may cost more than what is in flight.
                    self._remember(key, reply)
        except Unanswered as error:
            if isinstance(error, Refused):
                self._remember(key, str(error))
            self._settled[key] = error.with_traceback(None)
            # Many images are refused together where few would pass, and are then halved.
            self._failures += not (isinstance(error, Refused) and len(question.tiles) > 1)
            if isinstance(error, ChatStopped):
                self.stopped = self.stopped or str(error)
            elif self._failures >= _FAILURES_IN_A_ROW and not self.stopped:
                self.stopped = f"{self._failures} requests in a row failed; the last: {error}"
            raise
        self._settled[key], self._failures = None, 0
        return reply

    async def _within_cap(
        self, chat: Chat, question: Question, parts: list[str | EncodedImage]
    ) -> Reply:
        """A request holds its largest possible cost until its real one is known."""
        settings = self._settings
        estimate, cap = estimate_tokens(question, settings.max_side), settings.token_cap or math.inf
        most = estimate + settings.max_tokens

        def left() -> float:
            return cap - self.usage.input_tokens - self.usage.output_tokens

        async with self._room:
            await self._room.wait_for(lambda: not self._reserved or self._reserved + most <= left())
            self._check_running()
            if most > left():
                self.capped = True
                raise ChatStopped(
                    f"the cap of {cap:,} tokens has no room for an answer of up to {most:,}"
                )
            self._reserved += most
        try:
            start = time.perf_counter()
            reply = await chat.reply(parts, question.format if settings.constrain else None)
            if not reply.input_tokens:  # the server does not say
                reply = reply._replace(input_tokens=estimate, output_tokens=len(reply.text) // 2)
            self._count(reply)
            return reply._replace(seconds=round(time.perf_counter() - start, 3))
        except Unanswered as error:
            if error.billed:
                self._count(error.billed)
            raise
        finally:
            self._reserved -= most
            async with self._room:
                self._room.notify_all()

    async def _parts(self, question: Question) -> list[str | EncodedImage]:
        parts: list[str | EncodedImage] = [f"{question.instructions}\n\n{question.subject}\n"]
        for number, tile in enumerate(question.tiles, 1):
            parts += [f"Image {number}:"] if len(question.tiles) > 1 else []
            parts.append(await self._picture(tile))
        parts += [question.closing] if question.closing else []
        # A lone surrogate, as in a file name that is not UTF-8, cannot be sent.
        return [p.encode(errors="replace").decode() if isinstance(p, str) else p for p in parts]

    async def _picture(self, tile: Tile) -> EncodedImage:
        boxes = tile.page.boxes if tile.box in tile.page.boxes else (tile.box,)
        try:
            return (await self._encoded(tile.page, boxes))[tile.box]
        except MediaError as error:
            raise Unanswered(error.reason) from None

    def _encode(
        self, page: Page, boxes: tuple[Box, ...]
    ) -> asyncio.Future[dict[Box, EncodedImage]]:
        """All tiles at once, or a banner would be decoded for each."""
        loop = asyncio.get_running_loop()
        return loop.run_in_executor(None, encode, page, boxes, self._settings.max_side)

    def _check_running(self) -> None:
        if self.stopped:
            raise ChatStopped(self.stopped)

    def _count(self, reply: Reply) -> None:
        self.usage.requests += 1
        self.usage.input_tokens += reply.input_tokens
        self.usage.output_tokens += reply.output_tokens

    def _remember(self, key: str, outcome: Reply | str) -> None:
        self._memo.put(outcome, key)
        self._memo.commit()


# MERGED: Open a model with the backend that was named, or with the one that fits.


async def open_chat(model: Model, settings: Settings) -> Chat:
    if model.reader not in get_args(ReaderName):
        raise InputError(f"unknown reader {model.reader!r}: choose from {get_args(ReaderName)}")
    if not model.url:
        if model.reader in ("openai", "anthropic") or model.api_key_env:
            raise InputError("name the server with --url")
        return _open_local(model, settings)
    if model.reader in ("vllm", "transformers"):
        raise InputError(f"--reader {model.reader} runs in this process; leave it out with --url")
    is_anthropic = parse_url(model.url).host == ANTHROPIC_HOST
    if model.reader == "anthropic" or (model.reader == "auto" and is_anthropic):
        from reelvec.extract.chat._anthropic import AnthropicChat

        return AnthropicChat(model, settings)
    from reelvec.extract.chat._openai import OpenAiChat

    chat = OpenAiChat(model, settings)
    if not model.name:
        await chat.find_model()
    return chat


def _open_local(model: Model, settings: Settings) -> Chat:
    try:
        name = canonical_name(model.name)
    except ModelError as error:
        ways = "give a chat model's hub id or folder, or its server with --url"
        raise ModelError(f"unknown model {model.name!r}: {ways}") from error
    if checkpoint_file(name) or is_open_clip_tag(name):
        way = "name a chat model that takes images"
        raise ModelError(f"{model.name!r} is a dual encoder, which writes no text: {way}")
    has_vllm = find_spec("vllm") is not None
    if model.reader == "vllm" and not has_vllm:
        raise ModelError("vLLM is not installed: install reelvec[vllm], or use --url")
    use_vllm = model.reader == "vllm" or (model.reader == "auto" and has_vllm and _has_gpu())
    if settings.vllm_args and not use_vllm:
        cause = "transformers would run this model"
        raise InputError(f"--vllm-args is for vLLM, and {cause}: name --reader vllm")
    others = [*settings.models, *filter(None, [settings.auditor])]
    neighbours = len({model, *(other for other in others if is_chat(other) and not other.url)})

    def load(closing: threading.Event) -> LocalBackend:
        if use_vllm:
            from reelvec.extract.chat._vllm import VllmRunner

            return VllmRunner(name, settings, neighbours)
        from reelvec.extract.chat._transformers import TransformersRunner

        return TransformersRunner(name, settings, closing)

    return LocalChat(name, "vllm" if use_vllm else "transformers", load)


def _has_gpu() -> bool:
    import torch

    return torch.cuda.device_count() > 0
