"""Chat models in this process, run by vLLM or by transformers.

`LocalChat` gives a model a thread, which feeds it requests and steps it until they end. A library
is imported only when its model loads. The backend for transformers is in `_transformers`.
"""

import asyncio
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from reelvec.errors import first_line
from reelvec.extract.chat import (
    LOOP_LIMITS,
    ChatStopped,
    JsonSchema,
    MessagePart,
    Refused,
    Reply,
    Unanswered,
    openai_messages,
)
from reelvec.extract.settings import Settings, images_per_request
from reelvec.models.names import fingerprint, split_revision

_CLOSE_SECONDS = 30


class LocalRequest(NamedTuple):
    """One message for a local model, with the future that its reply goes to."""

    parts: Sequence[MessagePart]
    format: JsonSchema | None
    outcome: Future[Reply]


class LocalBackend(Protocol):
    """A loaded model, which works on its requests a step at a time."""

    def step(self, new: list[LocalRequest]) -> Iterable[tuple[LocalRequest, Reply | Unanswered]]:
        """Take on new requests, do some work, and return the requests that ended."""


class LocalChat:
    """A model on a thread of its own. It loads at the first question, so a cached run never does.

    `load` is given an event that is set when the run ends.
    """

    def __init__(
        self, name: str, library: str, load: Callable[[threading.Event], LocalBackend]
    ) -> None:
        self.name = name
        self.identity = f"{library} {fingerprint(name)}"
        self.location = name
        self._load = load
        self._closing = threading.Event()
        self._queue: queue.SimpleQueue[LocalRequest | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    async def reply(self, parts: Sequence[MessagePart], format: JsonSchema | None) -> Reply:
        request = LocalRequest(parts, format, Future())
        request.outcome.set_running_or_notify_cancel()  # from here on it cannot be cancelled
        self._queue.put(request)
        return await asyncio.wrap_future(request.outcome)

    async def close(self) -> None:
        self._closing.set()
        self._queue.put(None)  # which wakes an idle thread
        self._thread.join(_CLOSE_SECONDS)

    def _serve(self) -> None:
        """Step the model until the chat closes. Once it has raised, every request fails."""
        backend = None
        failure = ""
        running: set[Future[Reply]] = set()
        while not self._closing.is_set():
            new = self._take_requests(wait=not running)
            running.update(request.outcome for request in new)
            try:
                if running and not failure:
                    backend = backend or self._load(self._closing)
                    for request, result in backend.step(new):
                        running.remove(request.outcome)
                        if isinstance(result, Reply):
                            request.outcome.set_result(result)
                        else:
                            request.outcome.set_exception(result)
            except Exception as error:  # noqa: BLE001  the libraries raise every kind
                action = "run" if backend else "load"
                failure = f"cannot {action} {self.name}: {first_line(error)}"
            while failure and running:
                running.pop().set_exception(ChatStopped(failure))

    def _take_requests(self, wait: bool) -> list[LocalRequest]:
        taken = [self._queue.get()] if wait else []
        taken += [self._queue.get() for _ in range(self._queue.qsize())]
        return [request for request in taken if request]


class VllmBackend:
    """A model in vLLM. Requests join its running batch as they come, and leave as they end.

    `LLM.chat` would hold every answer until the slowest is done, and fail all for one bad image.
    """

    def __init__(self, name: str, settings: Settings, gpu_memory_share: float) -> None:
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
        os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # stdout is for results
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # this process has threads
        # Or vLLM's processes talk to each other on the machine's outward address.
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        import vllm

        arguments: dict[str, Any] = {
            "limit_mm_per_prompt": {"image": images_per_request(settings), "video": 0},
            "max_model_len": -1,  # the longest that fits
            "gpu_memory_utilization": gpu_memory_share,
            "enable_prefix_caching": True,
            # The default may be 1,024, for which a hybrid model such as Qwen3.5 has no room.
            "max_num_seqs": settings.concurrency,
            # Given the choice, a model may write white space until its tokens run out.
            "structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": True},
        }
        location, revision = split_revision(name)
        if revision:
            arguments["revision"] = revision
        arguments.update(settings.vllm_args)
        self._llm = vllm.LLM(location, **arguments)
        self._running: dict[str, LocalRequest] = {}  # by vLLM's id

        self._thinks = bool(settings.thinking)
        # With no parser to find the end of the thoughts, a grammar would forbid them.
        self._may_constrain = not self._thinks or "reasoning_parser" in settings.vllm_args
        models_own = self._llm.model_config.get_diff_sampling_param
        self._sampling: dict[str, Any] = dict(models_own()) if self._thinks else {"temperature": 0}
        self._sampling["max_tokens"] = settings.max_tokens

    def step(self, new: list[LocalRequest]) -> Iterator[tuple[LocalRequest, Reply | Unanswered]]:
        from vllm.exceptions import VLLMClientError

        for request in new:
            try:
                request_id = self._enqueue(request)
            except (ValueError, VLLMClientError) as error:
                yield request, Refused(f"vLLM refused the request: {first_line(error)}")
            else:
                self._running[request_id] = request
        if not self._running:
            return
        for output in self._llm.llm_engine.step():
            if output.finished:
                yield self._running.pop(output.request_id), _vllm_result(output)

    def _enqueue(self, request: LocalRequest) -> str:
        """Add a request to the batch, and return the id that its output will have."""
        from vllm.sampling_params import (
            RepetitionDetectionParams,
            SamplingParams,
            StructuredOutputsParams,
        )

        grammar = None
        if request.format and self._may_constrain:
            grammar = StructuredOutputsParams(json=request.format)
        loops = RepetitionDetectionParams(**LOOP_LIMITS)
        [internal_id] = self._llm.enqueue_chat(
            [openai_messages(request.parts)],
            SamplingParams(
                **self._sampling, structured_outputs=grammar, repetition_detection=loops
            ),
            use_tqdm=False,
            chat_template_kwargs={"enable_thinking": self._thinks},
        )
        request_id, _, _random_tail = str(internal_id).partition("-")
        return request_id


def _vllm_result(output: Any) -> Reply | Unanswered:
    answer = output.outputs[0]
    if answer.finish_reason not in ("stop", "length", "repetition"):
        return Unanswered(f"vLLM gave the request up: {answer.finish_reason}")
    return Reply(
        text=answer.text,
        cut_off=answer.finish_reason != "stop",
        input_tokens=len(output.prompt_token_ids or ()),
        output_tokens=len(answer.token_ids),
        looped=answer.finish_reason == "repetition",
    )
