"""The parts of `reelvec bench gpu` that read no files: the image towers and the fused kernel.

Each figure has a target, and the report says whether it is met.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import normalize

from reelvec.errors import ReelvecError, first_line
from reelvec.models import probes
from reelvec.models.model import EmbeddingModel
from reelvec.progress import Progress
from reelvec.runtimes import Backend
from reelvec.runtimes.encoder import open_runtime
from reelvec.runtimes.gpus import Gpu
from reelvec.system import usable_cores
from reelvec_bench.fixtures.footage import short_clips
from reelvec_bench.fixtures.models import VIT_B_16, save_random_clip
from reelvec_bench.harness import Timing, race, timings_to_json
from reelvec_bench.report import Figures
from reelvec_bench.workload import open_reference
from reelvec_kernels import fused, unit_length

FRAMES = 16  # of each video
_CHECKED_FRAMES = 8
_TEXTS = 101
_K = 5
_INPUT_SETS = 8  # used in turn, since one would stay in the L2 cache

# From frame vectors, each video's offset in them, and text vectors, to the best scores and texts.
_Scorer = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Any]


@dataclass(frozen=True)
class GpuSizes:
    """How much work the scenarios do. The defaults suit an H100."""

    vision: dict[str, int] = field(default_factory=VIT_B_16.copy)  # of the random model
    width: int = 512  # of the vectors
    batches: int = 20  # in a timed run of an image tower
    files: int = 512
    large_files: int = 128
    large_seconds: int = 10
    matrix_side: int = 8192  # of the product that sets the ceiling
    scored_videos: int = 1024
    pooled_videos: int = 100_000
    text_counts: tuple[int, ...] = (512, 2048)  # at which the two ways of scoring are compared
    launches: int = 64  # in a timed run of a kernel
    repeats: int = 3


@dataclass(frozen=True)
class GpuSetup:
    """What the GPU scenarios share."""

    gpu: Gpu
    sizes: GpuSizes
    scratch: Path
    named_model: str | None
    named_clips: Sequence[str]

    @cached_property
    def model(self) -> str:
        """The model that was named, or else CLIP with random weights."""
        if self.named_model:
            return self.named_model
        return str(save_random_clip(self.scratch / "model", self.sizes.vision, self.sizes.width))

    @cached_property
    def clips(self) -> list[str]:
        """Videos from the paths that were named, or else one that is drawn."""
        count = self.sizes.files if self.named_clips else 1
        folder = self.scratch / "drawn"
        folder.mkdir()
        return short_clips(self.named_clips, count, folder)

    def repeated(self, launch: Callable[[int], Any], times: int) -> Callable[[], Any]:
        """Return a rival that queues `launch(0)`, `launch(1)` and so on, and waits for the GPU."""

        def run() -> Any:
            for number in range(times):
                output = launch(number)
            torch.get_device_module(self.gpu.device).synchronize(self.gpu.device)
            return output

        return run


def against_target(value: float, least: float) -> Figures:
    """Return a figure for the report, with its target, which it meets from `least` up."""
    return {"value": round(value, 6), "target": least, "met": bool(value >= least)}


def measure_image_tower(setup: GpuSetup, runtime_name: str) -> Figures:
    """Time one runtime in fp16, from uint8 frames on the host to vectors on the host.

    Its ceiling is the rate of one large matrix product, in the same race.
    """
    sizes = setup.sizes
    model = EmbeddingModel(setup.model, Progress())
    backend = Backend(runtime_name, "fp16", setup.gpu)
    runtime = open_runtime(backend, model, usable_cores(), Progress())
    reference = open_reference(model)
    try:
        runtime.load_image_tower()
    except ReelvecError as error:
        return {"refused": first_line(error)}
    pictures = map(probes.picture, range(runtime.batch_size))
    batch = np.stack([model.card.preprocess.apply(picture) for picture in pictures])
    side = sizes.matrix_side
    matrix = torch.randn(side, side, dtype=torch.float16, device=setup.gpu.device)
    with ThreadPoolExecutor(runtime.concurrency) as pool:
        rivals = {
            "encode": lambda: list(pool.map(runtime.encode_images, [batch] * sizes.batches))[-1],
            "multiply": setup.repeated(lambda _: matrix @ matrix.T, sizes.batches),
        }
        timings = race(rivals, sizes.repeats)

    vectors = unit_length(timings["encode"].output[-_CHECKED_FRAMES:])
    expected = unit_length(reference.encode_images(batch[-_CHECKED_FRAMES:]))
    lowest_cosine = float((vectors * expected).sum(axis=1).min())
    frame_rate = len(batch) * sizes.batches / timings["encode"].median
    ceiling_rate = 2 * side**3 * sizes.batches / timings["multiply"].median
    share = frame_rate * model.load().frame_operations() / ceiling_rate
    return {
        "targets": {
            "frames_per_second": against_target(frame_rate, 11_000),
            "share_of_ceiling": against_target(share, 0.5),
            "lowest_cosine_to_fp32": against_target(lowest_cosine, 0.999),
        },
        "batch_size": len(batch),
        "teraflops_ceiling": round(ceiling_rate / 1e12, 1),
        "seconds": timings_to_json(timings),
    }


@torch.inference_mode()
def measure_kernel(setup: GpuSetup) -> Figures:
    """Time the fused kernel against eager and compiled torch, and against the card's bandwidth."""
    scoring = _measure_scoring(setup)
    pooling = _measure_pooling(setup)
    targets = scoring.pop("targets") | pooling.pop("targets")
    return {"targets": targets, **scoring, **pooling}


class _VideoFrames(NamedTuple):
    """The kernel's input: video i has the rows of `frames` from `offsets[i]` to the next."""

    frames: torch.Tensor
    offsets: torch.Tensor


def _random_videos(setup: GpuSetup, count: int) -> _VideoFrames:
    device = setup.gpu.device
    frames = torch.randn(count * FRAMES, setup.sizes.width, dtype=torch.float16, device=device)
    return _VideoFrames(frames, torch.arange(count + 1, device=device) * FRAMES)


def _torch_scores(frames: torch.Tensor, texts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Score in plain torch. It may assume videos of equal length, which spares it a ragged mean."""
    pooled = frames.view(-1, FRAMES, frames.shape[1]).mean(dim=1, dtype=torch.float32)
    best = (normalize(pooled, dim=1) @ texts.T).topk(_K)
    return best.values, best.indices


def _measure_scoring(setup: GpuSetup) -> Figures:
    """Time pooling, scoring and taking the best texts, and check that all ways score alike."""
    sizes = setup.sizes
    inputs = [_random_videos(setup, sizes.scored_videos) for _ in range(_INPUT_SETS)]

    def race_scorers(scorers: dict[str, _Scorer], text_count: int) -> dict[str, Timing[Any]]:
        texts = normalize(torch.randn(text_count, sizes.width, device=setup.gpu.device), dim=1)

        def rival(score: _Scorer) -> Callable[[], Any]:
            return setup.repeated(lambda n: score(*inputs[n % _INPUT_SETS], texts), sizes.launches)

        return race({name: rival(score) for name, score in scorers.items()}, sizes.repeats)

    def microseconds(timings: dict[str, Timing[Any]]) -> Figures:
        return {name: round(timings[name].median / sizes.launches * 1e6, 1) for name in timings}

    compiled_scores = torch.compile(_torch_scores)
    ours: dict[str, _Scorer] = {
        "fused": lambda frames, offsets, texts: fused.score_videos(frames, offsets, texts, _K),
        "chunked": lambda frames, offsets, texts: fused.top_k(
            fused.pool_videos(frames, offsets), texts, _K
        ),
    }
    baselines: dict[str, _Scorer] = {
        "eager": lambda frames, _, texts: _torch_scores(frames, texts),
        "compiled": lambda frames, _, texts: compiled_scores(frames, texts),
    }
    timings = race_scorers(ours | baselines, _TEXTS)
    expected_scores, _ = timings["eager"].output
    for timing in timings.values():
        scores, _ = timing.output
        torch.testing.assert_close(scores, expected_scores, rtol=0, atol=1e-5)
    by_text_count = {str(_TEXTS): microseconds(timings)}
    for count in sizes.text_counts:
        by_text_count[str(count)] = microseconds(race_scorers(ours, count))
    seconds = {name: timing.median for name, timing in timings.items()}
    return {
        "targets": {
            "speedup_over_eager": against_target(seconds["eager"] / seconds["fused"], 3),
            "speedup_over_compiled": against_target(seconds["compiled"] / seconds["fused"], 1),
        },
        "microseconds_by_text_count": by_text_count,
    }


def _measure_pooling(setup: GpuSetup) -> Figures:
    """Measure the bytes a second that pooling moves, against a plain copy's."""
    frames, offsets = _random_videos(setup, setup.sizes.pooled_videos)
    copy = torch.empty_like(frames)
    launches = max(1, setup.sizes.launches // 8)
    rivals = {
        "pool": setup.repeated(lambda _: fused.pool_videos(frames, offsets), launches),
        "copy": setup.repeated(lambda _: copy.copy_(frames), launches),
    }
    timings = race(rivals, setup.sizes.repeats)
    pooled = timings["pool"].output
    expected_last = normalize(frames[-FRAMES:].float().mean(dim=0), dim=0)
    torch.testing.assert_close(pooled[-1], expected_last, rtol=0, atol=1e-5)
    bytes_moved = {"pool": frames.nbytes + pooled.nbytes, "copy": 2 * frames.nbytes}
    rates = {name: bytes_moved[name] * launches / timings[name].median / 1e9 for name in rivals}
    return {
        "targets": {"share_of_bandwidth": against_target(rates["pool"] / rates["copy"], 0.7)},
        "gigabytes_per_second": {name: round(rate, 1) for name, rate in rates.items()},
    }
