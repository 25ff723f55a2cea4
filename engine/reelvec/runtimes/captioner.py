"""`Captioner`, a named model that writes a sentence about a video's frames."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from reelvec.errors import ModelError, first_line
from reelvec.models.model import require_torch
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

if TYPE_CHECKING:
    from reelvec.models.vlm import CaptionWriter

Video = Sequence[NDArray[np.uint8]]  # RGB frames [H, W, 3], at any size
POOLED_FAMILIES = ("blip-2", "instructblip", "pix2struct")  # their frames are averaged
MAX_NEW_TOKENS = 30
_POOLED_PROMPT = "A video of"  # the paper's
_CHAT_PROMPT = "These are frames of one video. Say what happens in it, in one short sentence."
_GPU_BATCH = 8


class Captioner:
    """A captioning model, whose weights are loaded when they are first needed.

    It runs on the first GPU that `request` allows, or else on the CPU. Without a `prompt`, a chat
    model gets an instruction, and the paper's models get the words that their caption continues.
    """

    def __init__(
        self, name: str, request: Request, progress: Progress, prompt: str | None = None
    ) -> None:
        require_torch("captioning")
        self.name = canonical_name(name)
        self._progress = progress
        self._config = find_configuration(self.name)
        self._writer: CaptionWriter | None = None
        self.family = self._config.family
        if not is_captioner(self.family):
            advice = "name BLIP-2, or a chat model that takes images"
            raise ModelError(f"{name!r} cannot write captions: {advice}")
        self.prompt = prompt or (_POOLED_PROMPT if self.family in POOLED_FAMILIES else _CHAT_PROMPT)
        try:
            self.device = replace(request, precision="auto").gpus()[0].device
            self.batch_size = _GPU_BATCH
        except NoGpu:
            self.device = "cpu"
            self.batch_size = 1

    @cached_property
    def recipe(self) -> str:
        """All that decides a caption besides the frames, as JSON."""
        device_type, _, _ = self.device.partition(":")
        parts = {
            "weights": self._config.commit or digest_of(fingerprint(self.name)),
            "prompt": self.prompt,
            "max_new_tokens": MAX_NEW_TOKENS,
            "device": device_type,
        }
        return json.dumps(parts, sort_keys=True)

    def load(self) -> None:
        """Load the weights now, unless they are loaded. Raises `ModelError` if that fails."""
        if self._writer is not None:
            return
        with self._progress.stage(f"Loading {self.name}", 1, "model") as advance:
            from reelvec.models.vlm import CaptionWriter, VisionLanguageModel

            try:
                model = VisionLanguageModel(self._config.location, self._config.commit, self.device)
                self._writer = CaptionWriter(model, self.prompt, MAX_NEW_TOKENS)
            except Exception as error:  # the library raises every kind
                raise ModelError(f"cannot load model {self.name!r}: {first_line(error)}") from error
            advance(1)

    def write(self, videos: Sequence[Video]) -> list[str]:
        """Caption videos that have equally many frames. A caption leaves out the prompt."""
        self.load()
        assert self._writer
        try:
            pictures = [list(map(Image.fromarray, video)) for video in videos]
            captions = self._writer.write(pictures)
        except (RuntimeError, ValueError, IndexError) as error:
            cause = f"cannot caption {len(videos[0])} frames: {first_line(error)}"
            raise ModelError(f"model {self.name!r} {cause}") from error
        return [" ".join(caption.split()) for caption in captions]


def is_captioner(family: str | None) -> bool:
    """Say whether models of this transformers `model_type` can write about images."""
    # The common families are told apart without the seconds that the import takes.
    if family in POOLED_FAMILIES:
        return True
    if family is None or family in EMBEDDING_FAMILIES:
        return False
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    return family in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
