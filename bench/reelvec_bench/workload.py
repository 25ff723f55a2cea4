"""A model and some clips, with the vectors that every faster way is held against."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reelvec.engine import Engine
from reelvec.errors import ReelvecError
from reelvec.media.reader import open_media
from reelvec.media.sampling import Sampling
from reelvec.models.model import Model
from reelvec.progress import Progress
from reelvec.runtimes.base import Backend
from reelvec.runtimes.encoder import open_runtime
from reelvec.runtimes.selection import Preset, RuntimeName
from reelvec.system import usable_cores
from reelvec_kernels import unit_length

Vectors = NDArray[np.float32]


@dataclass(frozen=True)
class Workload:
    model_name: str
    clips: list[str]
    frames: int
    device: str = "cpu"
    runtime: RuntimeName = "auto"

    def engine(self, preset: Preset = "exact", store: Path | None = None) -> Engine:
        options: dict[str, Any] = {"device": self.device, "runtime": self.runtime}
        return Engine(store, model=self.model_name, frames=self.frames, preset=preset, **options)

    @cached_property
    def model(self) -> Model:
        return Model(self.model_name, Progress())

    @cached_property
    def sampled(self) -> list[tuple[NDArray[np.uint8], NDArray[np.intp]]]:
        """Each clip's distinct frames at the model's size, and which of them each sample is."""
        clips = []
        for clip in self.clips:
            with open_media(clip) as media:
                [window] = Sampling(self.frames).windows(media.timeline)
                times, picks = np.unique(window.times_us, return_inverse=True)
                resized = map(self.model.card.preprocess.apply, media.pictures(times.tolist()))
                clips.append((np.stack(list(resized)), picks))
        return clips

    @property
    def frame_count(self) -> int:
        return sum(len(pixels) for pixels, _ in self.sampled)

    def reference(self, pixels: NDArray[np.uint8]) -> Vectors:
        """Return raw vectors from the model's own torch code, in fp32."""
        runtime = open_runtime(Backend("torch"), self.model, usable_cores(), Progress())
        return np.concatenate([runtime.encode_images(part) for part in batches(pixels, 8)])

    @cached_property
    def reference_vectors(self) -> Vectors:
        return np.stack([self.reference(pixels)[picks].mean(0) for pixels, picks in self.sampled])


def embed_all(engine: Engine, clips: Sequence[str]) -> Vectors:
    result = engine.embed(clips)
    if result.failed:
        raise ReelvecError(f"{result.failed[0].path}: {result.failed[0].reason}")
    return result.vectors


def batches(rows: NDArray[Any], size: int) -> list[NDArray[Any]]:
    return np.split(rows, range(size, len(rows), size))


def cosines(got: Vectors, want: Vectors) -> dict[str, float]:
    each = (unit_length(got) * unit_length(want)).sum(axis=1).clip(max=1)
    return {
        "mean_cosine": round(float(each.mean()), 5),
        "lowest_cosine": round(float(each.min()), 5),
    }
