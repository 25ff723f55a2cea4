"""The workload of `bench speed`, `peers` and `embed`: a model and some clips to embed with it.

A way of doing that work is held against two yardsticks. Its vectors are compared with the
reference, which is the model's own torch code in fp32. Its speed is compared with the `ceiling`.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from reelvec.engine import Engine
from reelvec.errors import ReelvecError
from reelvec.media import check_frame_count
from reelvec.media.reader import open_media
from reelvec.media.resizing import resize
from reelvec.media.sampling import Sampling
from reelvec.models.model import EmbeddingModel
from reelvec.progress import Progress
from reelvec.runtimes import Backend, Runtime
from reelvec.runtimes.encoder import open_runtime
from reelvec.runtimes.prompts import label_words
from reelvec.runtimes.selection import PrecisionName, Preset, RuntimeName
from reelvec.system import usable_cores
from reelvec_bench.ceiling import export_operations
from reelvec_bench.fixtures.footage import short_clips
from reelvec_bench.fixtures.models import quieten_transformers
from reelvec_bench.report import Figures, shown_name
from reelvec_export import Fidelity

Pixels = NDArray[np.uint8]
Vectors = NDArray[np.float32]
PRESETS: tuple[Preset, ...] = get_args(Preset)

_REFERENCE_BATCH = 8


@dataclass(frozen=True)
class WorkloadOptions:
    """What the user asked for: `clips` videos from `paths`, or generated ones if there are none."""

    paths: list[str]
    clips: int
    repeats: int
    model: str
    frames: int
    runtime: RuntimeName
    precision: PrecisionName = "auto"

    def prepare(self, scratch: Path, device: str = "cpu") -> "Workload":
        """Choose or generate the clips, and return the workload."""
        check_frame_count(self.frames)
        quieten_transformers()
        clips = short_clips(self.paths, self.clips, scratch)
        backends = (device, self.runtime, self.precision)
        return Workload(self.model, clips, self.frames, *backends, self.repeats, scratch)

    def describe(self, work: "Workload", **more_settings: object) -> Figures:
        """Return a report's `settings` and `clips`. Reports get shared, so they name no folder."""
        settings = asdict(self) | {"model": shown_name(self.model)} | more_settings
        del settings["paths"]
        names = [Path(clip).name for clip in work.clips]
        return {"settings": settings, "clips": names if self.paths else "generated"}


class _SampledClip(NamedTuple):
    """One clip's sampled frames. A short clip's samples can repeat a frame, which is held once."""

    pixels: Pixels  # [N, H, W, 3]: the distinct sampled frames, at the model's size
    picks: NDArray[np.intp]  # for each sample, its frame's row in `pixels`


@dataclass(frozen=True)
class Workload:
    """A model, the clips that it embeds at `frames` frames each, and how often that is timed."""

    model_name: str
    clips: list[str]
    frames: int
    device: str
    runtime: RuntimeName
    precision: PrecisionName
    repeats: int
    scratch: Path

    @cached_property
    def model(self) -> EmbeddingModel:
        return EmbeddingModel(self.model_name, Progress())

    def engine(self, preset: Preset = "exact", store: Path | None = None) -> Engine:
        return Engine(
            store,
            model=self.model_name,
            frames=self.frames,
            preset=preset,
            device=self.device,
            runtime=self.runtime,
            precision=self.precision,
        )

    def command_options(self) -> list[str]:
        """Return the options that make a `reelvec` command use the same engine as `engine`."""
        return [
            *("--model", self.model_name),
            *("--frames", str(self.frames)),
            *("--device", self.device),
            *("--runtime", self.runtime),
            *("--precision", self.precision),
        ]

    def image_tower(self, backend: Backend) -> Runtime:
        """Return the model on one backend, with its image tower loaded and its batch size set."""
        runtime = open_runtime(backend, self.model, usable_cores(), Progress())
        runtime.load_image_tower()
        return runtime

    def pixels(self) -> Pixels:
        """Return the distinct sampled frames of all clips, [N, H, W, 3], at the model's size."""
        return np.concatenate([clip.pixels for clip in self._sampled_clips])

    @property
    def frame_count(self) -> int:
        """How many distinct frames the preset exact encodes."""
        return sum(len(clip.pixels) for clip in self._sampled_clips)

    @cached_property
    def _sampled_clips(self) -> list[_SampledClip]:
        sampled = []
        for clip in self.clips:
            with open_media(clip) as media:
                [window] = Sampling(self.frames).windows(media.timeline)
                times_us, picks = np.unique(window.times_us, return_inverse=True)
                rasters = media.rasters(times_us.tolist())
                preprocess = self.model.card.preprocess
                resized = [resize(raster, preprocess, with_pillow=True) for raster in rasters]
                sampled.append(_SampledClip(np.stack(resized), picks))
        return sampled

    def reference_frame_vectors(self, pixels: Pixels) -> Vectors:
        reference = open_reference(self.model)
        batches = split_batches(pixels, _REFERENCE_BATCH)
        return np.concatenate([reference.encode_images(batch) for batch in batches])

    @cached_property
    def reference_clip_vectors(self) -> Vectors:
        """The mean of each clip's reference frame vectors, [clips, D], not at unit length."""
        means = []
        for clip in self._sampled_clips:
            means.append(self.reference_frame_vectors(clip.pixels)[clip.picks].mean(axis=0))
        return np.stack(means)

    def frame_operations(self, backend: Backend) -> float:
        """Count what a backend really computes for a frame. Work that it skips is no credit."""
        if backend.gpu or backend.runtime == "torch":
            return self.model.load().frame_operations()
        return export_operations(self.model)


def embed_all(engine: Engine, clips: Sequence[str]) -> Vectors:
    """Return a vector for every clip, or raise for the first that fails."""
    result = engine.embed(clips)
    if result.failed:
        raise ReelvecError(f"{result.failed[0].path}: {result.failed[0].reason}")
    return result.vectors


def split_batches(rows: NDArray[Any], size: int) -> list[NDArray[Any]]:
    return np.split(rows, range(size, len(rows), size))


def encode_batches(
    encode: Callable[[Any], Any], rows: NDArray[Any], size: int, threads: int
) -> Vectors:
    """Encode `rows` in batches of `size`, several batches at once as under the pipeline."""
    with ThreadPoolExecutor(threads) as pool:
        return np.concatenate(list(pool.map(encode, split_batches(rows, size))))


def open_reference(model: EmbeddingModel) -> Runtime:
    """Return the runtime that others' vectors are held against: torch, in fp32 on the CPU."""
    return open_runtime(Backend("torch"), model, usable_cores(), Progress())


def class_names(labels: Sequence[str]) -> list[str]:
    """Return the distinct labels as lower-case words, which is how `class_of` gives them."""
    return list(dict.fromkeys(label_words(label).lower() for label in labels))


def class_of(path: str) -> str:
    """Return the class that a file's folder names."""
    [name] = class_names([Path(path).absolute().parent.name])
    return name


def cosines(vectors: Vectors, reference: Vectors) -> dict[str, float]:
    """Return the mean and the lowest cosine between the rows of two [N, D] arrays."""
    mean, lowest = Fidelity.of(vectors, reference)
    return {"mean_cosine": round(mean, 5), "lowest_cosine": round(lowest, 5)}
