"""A named captioning model, whose weights load on demand."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import ModelError, first_line
from reelvec.models.names import (
    EMBEDDING_FAMILIES,
    canonical_name,
    digest_of,
    find_configuration,
    fingerprint,
)
from reelvec.progress import Progress
from reelvec.runtimes.gpus import NoGpu
from reelvec.runtimes.selection import Request

Video = Sequence[NDArray[np.uint8]]  # RGB frames [H, W, 3], at any size
POOLED_FAMILIES = ("blip-2", "instructblip", "pix2struct")
MAX_NEW_TOKENS = 30
_POOLED_PROMPT = "A video of"
_CHAT_PROMPT = "These are frames of one video. Say what happens in it, in one short sentence."
_GPU_BATCH = 8


class Captioner:
    """`prompt`, when left out, is the paper's, or an instruction for a chat model."""

    def __init__(
        self, name: str, request: Request, progress: Progress, prompt: str | None = None
    ) -> None:
        self.name = canonical_name(name)
        self._progress = progress
        self._source, self._revision, self.family, _ = find_configuration(self.name)
        if not is_captioner(self.family):
            way = "name BLIP-2, or a chat model that takes images"
            raise ModelError(f"{name!r} cannot write captions: {way}")
        self.prompt = prompt or (_POOLED_PROMPT if self.family in POOLED_FAMILIES else _CHAT_PROMPT)
        try:
            self.device, self.batch_size = request.gpus()[0].device, _GPU_BATCH
        except NoGpu:
            self.device, self.batch_size = "cpu", 1

    @cached_property
    def recipe(self) -> str:
        """All that decides a caption, besides the frames."""
        weights = self._revision or digest_of(fingerprint(self.name))
        parts = {"weights": weights, "prompt": self.prompt, "max_new_tokens": MAX_NEW_TOKENS}
        return json.dumps(parts | {"device": self.device.partition(":")[0]}, sort_keys=True)

    @cached_property
    def write(self) -> Callable[[Sequence[Video]], list[str]]:
        """Caption videos of equally many frames, greedily. A caption leaves out the prompt."""
        with self._progress.stage(f"Loading {self.name}", 1, "model") as advance:
            from reelvec.models.vlm import load_writer

            try:
                writer = load_writer(self._source, self._revision, self.device, self.prompt)
            except Exception as error:  # the library raises every kind
                raise ModelError(f"cannot load model {self.name!r}: {first_line(error)}") from error
            advance(1)

        def write(videos: Sequence[Video]) -> list[str]:
            try:
                return [" ".join(caption.split()) for caption in writer(videos)]
            except (RuntimeError, ValueError, IndexError) as error:
                cause = f"cannot caption {len(videos[0])} frames: {first_line(error)}"
                raise ModelError(f"model {self.name!r} {cause}") from error

        return write


def is_captioner(family: str | None) -> bool:
    if family is None or family in EMBEDDING_FAMILIES or family in POOLED_FAMILIES:
        return family in POOLED_FAMILIES  # known without the seconds that the import takes
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    return family in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


# MERGED: Models that write a sentence about a video's frames.
