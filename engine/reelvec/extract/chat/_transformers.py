"""transformers in this process, for machines where vLLM cannot run. It constrains no output."""

import io
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from PIL import Image

from reelvec.errors import first_line
from reelvec.extract.chat import Refused, Reply, Unanswered
from reelvec.extract.chat.local import LocalRequest
from reelvec.extract.settings import Settings
from reelvec.models._transformers import quietly, refuse_missing_weights
from reelvec.models.names import split_revision

_GPU_BATCH = 8


class TransformersRunner:
    def __init__(self, name: str, settings: Settings, closing: threading.Event) -> None:
        location, revision = split_revision(name)
        where = {"revision": revision, "trust_remote_code": False}
        on_gpu = torch.cuda.is_available()
        with quietly():
            config = transformers.AutoConfig.from_pretrained(location, **where)
            if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
                raise ValueError(f"its type, {config.model_type}, cannot chat about images")
            network, report = transformers.AutoModelForImageTextToText.from_pretrained(
                location,
                dtype=torch.bfloat16 if on_gpu else torch.float32,
                weights_only=True,
                output_loading_info=True,
                **where,
            )
            self._processor = transformers.AutoProcessor.from_pretrained(location, **where)
        refuse_missing_weights(report)
        if not getattr(self._processor, "chat_template", None):
            raise ValueError("it has no chat template")
        self._processor.tokenizer.padding_side = "left"
        self._network = network.eval().to("cuda" if on_gpu else "cpu")
        self._settings, self._closing = settings, closing
        self.batch_size = _GPU_BATCH if on_gpu else 1
        self._waiting: deque[LocalRequest] = deque()

    def step(self, new: list[LocalRequest]) -> Iterator[tuple[LocalRequest, Reply | Unanswered]]:
        self._waiting += new
        batch = [self._waiting.popleft() for _ in range(min(self.batch_size, len(self._waiting)))]
        try:
            with quietly(), torch.inference_mode():
                replies = self._generate(batch)
        except (ValueError, torch.OutOfMemoryError) as error:
            if len(batch) == 1:
                yield batch[0], Refused(f"the model cannot take the request: {first_line(error)}")
            else:  # to find the one at fault, or a size that fits
                self.batch_size = len(batch) // 2
                self._waiting.extendleft(reversed(batch))
        else:
            yield from zip(batch, replies, strict=True) if not self._closing.is_set() else ()

    def _generate(self, batch: list[LocalRequest]) -> list[Reply]:
        processor, network, thinking = self._processor, self._network, self._settings.thinking
        switch = {} if thinking is None else {"enable_thinking": thinking}
        texts = [
            processor.apply_chat_template(_messages(job), add_generation_prompt=True, **switch)
            for job in batch
        ]
        images = [
            [
                Image.open(io.BytesIO(p.data)).convert("RGB")
                for p in job.parts
                if not isinstance(p, str)
            ]
            for job in batch
        ]
        first = processor.tokenizer.bos_token
        inputs = processor(
            images=images if any(images) else None,
            text=texts,
            padding=True,
            add_special_tokens=not (first and texts[0].startswith(first)),
            return_tensors="pt",
        ).to(network.device, network.dtype)
        tokens = network.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=self._settings.max_tokens,
            stopping_criteria=[lambda *_, **__: self._closing.is_set()],
        )[:, inputs["input_ids"].shape[1] :]
        ends = torch.tensor(network.generation_config.eos_token_id or [], device=tokens.device)
        replies = []
        for row, mask in zip(tokens, inputs["attention_mask"], strict=True):
            stops = torch.isin(row, ends).nonzero()
            length = int(stops[0]) + 1 if len(stops) else len(row)
            text = processor.tokenizer.decode(row[:length], skip_special_tokens=True)
            replies.append(Reply(text, not len(stops), int(mask.sum()), length))
        return replies


def _messages(job: LocalRequest) -> list[dict[str, Any]]:
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
        for part in job.parts
    ]
    return [{"role": "user", "content": content}]
