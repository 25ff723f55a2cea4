"""The caller's side of a chat: `open_chat` picks a model's backend, and `ChatClient` asks it."""

import asyncio
import math
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import TypeVar, get_args

from anyio.from_thread import start_blocking_portal

from reelvec.errors import InputError, MediaError, ModelError
from reelvec.extract.answers import mark_unfinished_thoughts
from reelvec.extract.cache import SingleFlight
from reelvec.extract.chat import (
    Chat,
    ChatStopped,
    MessagePart,
    Question,
    Refused,
    Reply,
    Unanswered,
)
from reelvec.extract.chat.local import LocalBackend, LocalChat, VllmBackend
from reelvec.extract.chat.server import open_server_chat
from reelvec.extract.chat.throttle import Throttle
from reelvec.extract.images import Box, EncodedImage, Page, Tile, encode_tiles, sent_size
from reelvec.extract.settings import Model, ReaderName, Settings, chat_models
from reelvec.io.cache import ResultCache
from reelvec.models.names import canonical_name, checkpoint_file, digest_of, is_open_clip_tag

T = TypeVar("T")
_GPU_MEMORY_SHARE = 0.9  # for all of a run's local models together
_MAX_FAILURES_IN_A_ROW = 100
_ENCODED_PAGES_KEPT = 32
# For estimates. An image token is 28 pixels square for Claude; Qwen3.5 and GPT take 32, and so
# need a few less.
_PIXELS_PER_TOKEN_SIDE = 28
_PROMPT_BYTES_PER_TOKEN = 3
_ANSWER_CHARS_PER_TOKEN = 2


def run_loop(work: Callable[[], Awaitable[T]]) -> T:
    """Run a coroutine function on an event loop of its own, since a notebook's thread has one."""
    with start_blocking_portal() as portal:
        return portal.call(work)


async def open_chat(model: Model, settings: Settings) -> Chat:
    """Open a model with the backend that it names, or with the one that fits."""
    if model.reader not in get_args(ReaderName):
        raise InputError(f"unknown reader {model.reader!r}: choose from {get_args(ReaderName)}")
    if model.url:
        if model.reader in ("vllm", "transformers"):
            raise InputError(
                f"--reader {model.reader} runs in this process; leave it out with --url"
            )
        return await open_server_chat(model, settings)
    if model.reader in ("openai", "anthropic") or model.api_key_env:
        raise InputError("name the server with --url")
    return _open_local_chat(model, settings)


def _open_local_chat(model: Model, settings: Settings) -> Chat:
    """Choose the library for a model, and return a chat that has not loaded it yet."""
    name = _chat_model_name(model)
    uses_vllm = _uses_vllm(model)
    if settings.vllm_args and not uses_vllm:
        cause = "transformers would run this model"
        raise InputError(f"--vllm-args is for vLLM, and {cause}: name --reader vllm")
    local_models = {model, *(other for other in chat_models(settings) if not other.url)}

    def load(closing: threading.Event) -> LocalBackend:
        if uses_vllm:
            return VllmBackend(name, settings, _GPU_MEMORY_SHARE / len(local_models))
        from reelvec.extract.chat._transformers import TransformersRunner

        return TransformersRunner(name, settings, closing)

    return LocalChat(name, "vllm" if uses_vllm else "transformers", load)


def _chat_model_name(model: Model) -> str:
    try:
        name = canonical_name(model.name)
    except ModelError as error:
        advice = "give a chat model's hub id or folder, or its server with --url"
        raise ModelError(f"unknown model {model.name!r}: {advice}") from error
    if checkpoint_file(name) or is_open_clip_tag(name):
        advice = "name a chat model that takes images"
        raise ModelError(f"{model.name!r} is a dual encoder, which writes no text: {advice}")
    return name


def _uses_vllm(model: Model) -> bool:
    is_installed = find_spec("vllm") is not None
    if model.reader == "vllm":
        if not is_installed:
            raise ModelError("vLLM is not installed: install reelvec[vllm], or use --url")
        return True
    if model.reader != "auto" or not is_installed:
        return False
    import torch

    return torch.cuda.device_count() > 0


@dataclass
class Usage:
    """What a run spent on chat models.

    Attributes:
        requests: How many replies were paid for.
        cached: How many questions were answered from the cache. Their tokens are not counted.
        input_tokens: The tokens of the prompts and images.
        output_tokens: The tokens of the answers.
    """

    requests: int = 0
    cached: int = 0
    input_tokens: int = 0
    output_tokens: int = 0


class ChatClient:
    """The one way by which a run's questions reach its models.

    It pays for each question once: replies and refusals are cached as they arrive. It keeps at most
    `concurrency` requests open at each location, stays within the token cap, and stops sending
    when no request can succeed.

    With `dry_run` it only counts, and a question that has no cached reply gets an empty one.
    """

    def __init__(self, cache: ResultCache, settings: Settings, dry_run: bool = False) -> None:
        self.usage = Usage()
        self.stopped = ""  # why no more is sent, once that is so
        self.capped = False  # whether the reason is the token cap
        self.cached_seconds = 0.0  # how long the cached replies took when they were new

        self._cache = cache
        self._settings = settings
        self._dry_run = dry_run
        self._in_flight = SingleFlight()
        self._asked: set[str] = set()  # the keys of the questions that have ended in this run
        self._failures: dict[str, Unanswered] = {}  # of those, by key
        self._failures_in_a_row = 0
        self._encode_cached = lru_cache(_ENCODED_PAGES_KEPT)(self._start_encoding)

        # Some requests wait with their images ready, so that a free slot is refilled at once.
        open_limit = settings.concurrency
        ready_limit = open_limit + open_limit // 2 + 1
        self._throttles: dict[str, Throttle] = defaultdict(partial(Throttle, open_limit))
        self._ready_slots: dict[str, asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, ready_limit)
        )

        self._token_cap = settings.token_cap or math.inf
        self._reserved_tokens = 0
        self._tokens_released = asyncio.Condition()

    async def ask(
        self, chat: Chat, question: Question, is_usable: Callable[[Reply], bool] = lambda _: True
    ) -> Reply:
        """Return the reply to a question, from the cache if it is there, or raise `Unanswered`.

        With `retry_failed`, a cached refusal or a cached reply that is not usable is asked again.
        """
        key = self._cache_key(chat, question)
        if failure := self._failures.get(key):
            raise type(failure)(*failure.args)
        if cached := self._cached_reply(key, is_usable):
            self.usage.cached += 1
            self.cached_seconds += cached.seconds
            return cached
        if self._dry_run:
            if key not in self._asked:
                self._asked.add(key)
                self._count(Reply("", input_tokens=self._estimate_input_tokens(question)))
            return Reply("{}")
        reply = await self._in_flight.run(key, lambda: self._send(chat, question, key))
        return self._with_thoughts_marked(reply)

    def _cache_key(self, chat: Chat, question: Question) -> str:
        """Return a digest of all that decides a reply. An image counts only by its pixels."""
        settings = self._settings
        tiles = [(tile.page.pixel_hash, tile.box, settings.max_side) for tile in question.tiles]
        options = [settings.max_tokens, settings.thinking, settings.constrain]
        return digest_of([chat.identity, question._asdict() | {"tiles": tiles}, options])

    def _cached_reply(self, key: str, is_usable: Callable[[Reply], bool]) -> Reply | None:
        """Return the cached reply, or None if the question must be sent. Raise a cached refusal."""
        cached = self._cache.get(key)
        may_retry = self._settings.retry_failed and key not in self._asked
        if isinstance(cached, str) and not may_retry:
            raise Refused(f"{cached} (in an earlier run; --retry-failed sends it again)")
        if not isinstance(cached, list):
            return None
        reply = self._with_thoughts_marked(Reply(*cached))
        if may_retry and not is_usable(reply):
            return None
        return reply

    def _with_thoughts_marked(self, reply: Reply) -> Reply:
        """Mark a cut-off reply that starts with prose as thoughts, unless thinking is off."""
        if not reply.cut_off or self._settings.thinking is False:
            return reply
        return reply._replace(text=mark_unfinished_thoughts(reply.text))

    async def _send(self, chat: Chat, question: Question, key: str) -> Reply:
        try:
            async with self._ready_slots[chat.location]:
                self._raise_if_stopped()
                parts = await self._message_parts(question)

                async def request_and_save() -> Reply:
                    reply = await self._request(chat, question, parts)
                    # Before the slot is refilled: no crash may cost more than what is in flight.
                    self._save(key, reply)
                    return reply

                reply = await self._throttles[chat.location].send(request_and_save)
        except Unanswered as error:
            self._record_failure(key, question, error)
            raise
        self._asked.add(key)
        self._failures_in_a_row = 0
        return reply

    def _record_failure(self, key: str, question: Question, error: Unanswered) -> None:
        """Remember a failure, and stop the run if it shows that others would fail too."""
        is_refusal = isinstance(error, Refused)
        if is_refusal:
            self._save(key, str(error))
        self._asked.add(key)
        self._failures[key] = error.with_traceback(None)
        # Many images are refused together where few would pass, and are then halved.
        will_be_halved = is_refusal and len(question.tiles) > 1
        if not will_be_halved:
            self._failures_in_a_row += 1
        if self.stopped:
            return
        if isinstance(error, ChatStopped):
            self.stopped = str(error)
        elif self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW:
            self.stopped = f"{self._failures_in_a_row} requests in a row failed; the last: {error}"

    def _raise_if_stopped(self) -> None:
        if self.stopped:
            raise ChatStopped(self.stopped)

    def _save(self, key: str, reply_or_refusal: Reply | str) -> None:
        self._cache.put(reply_or_refusal, key)
        self._cache.commit()

    async def _request(self, chat: Chat, question: Question, parts: list[MessagePart]) -> Reply:
        """Make one request within the token cap, and count what it costs."""
        answer_format = question.format if self._settings.constrain else None
        input_estimate = self._estimate_input_tokens(question)
        async with self._reserve_tokens(input_estimate + self._settings.max_tokens):
            started = time.perf_counter()
            try:
                reply = await chat.reply(parts, answer_format)
            except Unanswered as error:
                if error.billed:
                    self._count(error.billed)
                raise
            if not reply.input_tokens:  # the server does not say
                output_estimate = len(reply.text) // _ANSWER_CHARS_PER_TOKEN
                reply = reply._replace(input_tokens=input_estimate, output_tokens=output_estimate)
            self._count(reply)
            return reply._replace(seconds=round(time.perf_counter() - started, 3))

    @asynccontextmanager
    async def _reserve_tokens(self, tokens: int) -> AsyncIterator[None]:
        """Set a request's largest possible cost aside under the cap, until its real one is known.

        If it does not fit, it waits for the open requests, which may cost less than they set aside.
        """

        def need_not_wait() -> bool:
            reserved = self._reserved_tokens
            return not reserved or reserved + tokens <= self._tokens_left()

        async with self._tokens_released:
            await self._tokens_released.wait_for(need_not_wait)
            self._raise_if_stopped()
            if tokens > self._tokens_left():
                self.capped = True
                raise ChatStopped(
                    f"the cap of {self._token_cap:,} tokens has no room for an answer of up to "
                    f"{tokens:,}"
                )
            self._reserved_tokens += tokens
        try:
            yield
        finally:
            self._reserved_tokens -= tokens
            async with self._tokens_released:
                self._tokens_released.notify_all()

    def _tokens_left(self) -> float:
        return self._token_cap - self.usage.input_tokens - self.usage.output_tokens

    def _count(self, reply: Reply) -> None:
        self.usage.requests += 1
        self.usage.input_tokens += reply.input_tokens
        self.usage.output_tokens += reply.output_tokens

    def _estimate_input_tokens(self, question: Question) -> int:
        text = question.instructions + question.subject + question.closing
        tokens = len(text.encode(errors="replace")) // _PROMPT_BYTES_PER_TOKEN
        for tile in question.tiles:
            width, height = sent_size(tile.box, self._settings.max_side)
            columns = math.ceil(width / _PIXELS_PER_TOKEN_SIDE)
            rows = math.ceil(height / _PIXELS_PER_TOKEN_SIDE)
            tokens += columns * rows
        return tokens

    async def _message_parts(self, question: Question) -> list[MessagePart]:
        parts: list[MessagePart] = [_sendable(f"{question.instructions}\n\n{question.subject}\n")]
        for number, tile in enumerate(question.tiles, 1):
            if len(question.tiles) > 1:
                parts.append(f"Image {number}:")
            parts.append(await self._encode(tile))
        if question.closing:
            parts.append(_sendable(question.closing))
        return parts

    async def _encode(self, tile: Tile) -> EncodedImage:
        # All the tiles of a page are encoded at once, or a banner would be decoded for each.
        boxes = tile.page.boxes if tile.box in tile.page.boxes else (tile.box,)
        try:
            encoded = await self._encode_cached(tile.page, boxes)
        except MediaError as error:
            raise Unanswered(error.reason) from None
        return encoded[tile.box]

    def _start_encoding(
        self, page: Page, boxes: tuple[Box, ...]
    ) -> asyncio.Future[dict[Box, EncodedImage]]:
        loop = asyncio.get_running_loop()
        return loop.run_in_executor(None, encode_tiles, page, boxes, self._settings.max_side)


def _sendable(text: str) -> str:
    """Replace any lone surrogate, as in a file name that is not UTF-8, since it cannot be sent."""
    return text.encode(errors="replace").decode()
