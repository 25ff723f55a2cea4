"""The chat backend that runs a model in this process, through the transformers library.

It is for machines where vLLM cannot run. It cannot hold a reply to a JSON schema.
"""

import io
import threading
from collections import deque
from collections.abc import Iterator

import torch
from PIL import Image

from reelvec.errors import ModelError, first_line
from reelvec.extract.chat import LOOP_LIMITS, Refused, Reply, Unanswered
from reelvec.extract.chat.local import LocalRequest
from reelvec.extract.settings import Settings
from reelvec.models._transformers import quietly
from reelvec.models.names import split_revision
from reelvec.models.vlm import VisionLanguageModel, without_prompt

_GPU_BATCH = 8


class TransformersRunner:
    """Answers waiting requests a batch at a time. It stops once `closing` is set."""

    def __init__(self, name: str, settings: Settings, closing: threading.Event) -> None:
        location, revision = split_revision(name)
        on_gpu = torch.cuda.is_available()
        self._model = VisionLanguageModel(location, revision, "cuda" if on_gpu else "cpu")
        if not self._model.has_chat_template:
            raise ModelError("it has no chat template")
        self.batch_size = _GPU_BATCH if on_gpu else 1
        self._settings = settings
        self._closing = closing
        self._waiting: deque[LocalRequest] = deque()

    def step(self, new: list[LocalRequest]) -> Iterator[tuple[LocalRequest, Reply | Unanswered]]:
        """Queue the new requests, run one batch, and yield the requests that it settled."""
        self._waiting += new
        count = min(self.batch_size, len(self._waiting))
        batch = [self._waiting.popleft() for _ in range(count)]
        try:
            with quietly(), torch.inference_mode():
                replies = self._generate(batch)
        except (ValueError, torch.OutOfMemoryError) as error:
            if len(batch) == 1:
                yield batch[0], Refused(f"the model cannot take the request: {first_line(error)}")
            else:  # halve the batch, to find the request at fault or a size that fits
                self.batch_size = len(batch) // 2
                self._waiting.extendleft(reversed(batch))
            return
        if not self._closing.is_set():  # or the replies may have been cut short
            yield from zip(batch, replies, strict=True)

    def _generate(self, batch: list[LocalRequest]) -> list[Reply]:
        thinks = bool(self._settings.thinking)
        messages = [_decode_images(request) for request in batch]
        inputs = self._model.prepare_chats(messages, enable_thinking=thinks)
        loops = _LoopStopper(prompt_length=inputs["input_ids"].shape[1])
        tokens = self._model.network.generate(
            **inputs,
            do_sample=thinks,
            max_new_tokens=self._settings.max_tokens,
            stopping_criteria=[lambda *_, **__: self._closing.is_set(), loops],
        )
        rows = zip(without_prompt(tokens, inputs), inputs["attention_mask"], strict=True)
        return [
            self._read_reply(row, int(mask.sum()), loops.lengths.get(index))
            for index, (row, mask) in enumerate(rows)
        ]

    def _read_reply(
        self, tokens: torch.Tensor, input_tokens: int, loop_length: int | None
    ) -> Reply:
        """Read one row up to its first end token. A row that has none was cut off."""
        tokens = tokens[:loop_length]  # the rest is padding, which may be end tokens
        end_ids = self._model.network.generation_config.eos_token_id or []
        ends = torch.isin(tokens, torch.tensor(end_ids, device=tokens.device)).nonzero()
        is_cut_off = len(ends) == 0
        length = len(tokens) if is_cut_off else int(ends[0]) + 1
        text = self._model.decode(tokens[:length])
        looped = is_cut_off and loop_length is not None
        return Reply(text, is_cut_off, input_tokens, length, looped=looped)


class _LoopStopper:
    """A stopping criterion that ends each row of a batch where vLLM would see it loop."""

    def __init__(self, prompt_length: int) -> None:
        self.lengths: dict[int, int] = {}  # of the answers that it ended, by row
        self._prompt_length = prompt_length

    def __call__(self, tokens: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        answers = tokens[:, self._prompt_length :].tolist()
        for row, answer in enumerate(answers):
            if row not in self.lengths and _ends_in_loop(answer):
                self.lengths[row] = len(answer)
        return torch.tensor([row in self.lengths for row in range(len(answers))]).to(tokens.device)


def _ends_in_loop(tokens: list[int]) -> bool:
    count = LOOP_LIMITS["min_count"]
    longest = min(LOOP_LIMITS["max_pattern_size"], len(tokens) // count)
    sizes = range(LOOP_LIMITS["min_pattern_size"], longest + 1)
    return any(tokens[-size * count :] == tokens[-size:] * count for size in sizes)


def _decode_images(request: LocalRequest) -> list[str | Image.Image]:
    """Return a request's texts and images in order, with the images decoded."""
    return [
        part if isinstance(part, str) else Image.open(io.BytesIO(part.data)).convert("RGB")
        for part in request.parts
    ]
