"""vLLM in this process. Requests join its running batch as they come, and leave as they end.

`LLM.chat` would hold every answer until the slowest is done, and fail all for one bad image.
"""

import os
from collections.abc import Iterator
from typing import Any

from reelvec.errors import first_line
from reelvec.extract.chat import Refused, Reply, Unanswered, openai_messages
from reelvec.extract.chat.local import LocalRequest
from reelvec.extract.settings import Settings
from reelvec.models.names import split_revision

_GPU_SHARE = 0.9


class VllmRunner:
    """`neighbours` counts the models that share the GPU, this one included."""

    def __init__(self, name: str, settings: Settings, neighbours: int) -> None:
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
        os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # stdout is for results
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # this process has threads
        import vllm

        images = settings.max_images if settings.strategy == "joint" else 1
        arguments: dict[str, Any] = {
            "limit_mm_per_prompt": {"image": images, "video": 0},
            "max_model_len": -1,  # the longest that fits
            "gpu_memory_utilization": _GPU_SHARE / neighbours,
            "enable_prefix_caching": True,
        }
        location, revision = split_revision(name)
        arguments |= {"revision": revision} if revision else {}
        self._llm = vllm.LLM(location, **arguments | dict(settings.vllm_args))
        self._max_tokens = settings.max_tokens
        # With no parser to find the end of the thoughts, a grammar would forbid them.
        can_do_both = "reasoning_parser" in settings.vllm_args
        self._thinking = settings.thinking if can_do_both else bool(settings.thinking)
        self._constrain = can_do_both or not self._thinking
        self._running: dict[str, LocalRequest] = {}

    def step(self, new: list[LocalRequest]) -> Iterator[tuple[LocalRequest, Reply | Unanswered]]:
        from vllm.exceptions import VLLMClientError

        for job in new:
            try:
                self._running[self._enqueue(job)] = job
            except (ValueError, VLLMClientError) as error:
                yield job, Refused(f"vLLM refused the request: {first_line(error)}")
        for output in self._llm.llm_engine.step() if self._running else ():
            if output.finished:
                yield self._running.pop(output.request_id), _reply(output)

    def _enqueue(self, job: LocalRequest) -> str:
        from vllm.sampling_params import SamplingParams, StructuredOutputsParams

        shape = StructuredOutputsParams(json=job.format) if job.format and self._constrain else None
        [internal_id] = self._llm.enqueue_chat(
            [openai_messages(job.parts)],
            SamplingParams(temperature=0, max_tokens=self._max_tokens, structured_outputs=shape),
            use_tqdm=False,
            chat_template_kwargs={}
            if self._thinking is None
            else {"enable_thinking": self._thinking},
        )
        return str(internal_id).partition("-")[0]  # outputs carry the id without its random tail


def _reply(output: Any) -> Reply | Unanswered:
    answer = output.outputs[0]
    if answer.finish_reason not in ("stop", "length", "repetition"):
        return Unanswered(f"vLLM gave the request up: {answer.finish_reason}")
    used = len(output.prompt_token_ids or ()), len(answer.token_ids)
    return Reply(answer.text, answer.finish_reason != "stop", *used)
