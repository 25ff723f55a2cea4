"""What the GPU scenarios share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from reelvec.runtimes.gpus import Gpu
from reelvec_bench.fixtures.footage import short_clips
from reelvec_bench.fixtures.models import VIT_B_16, save_random_clip

Result = dict[str, Any]


@dataclass(frozen=True)
class GpuSizes:
    vision: dict[str, int] = field(default_factory=VIT_B_16.copy)
    width: int = 512
    batches: int = 20
    files: int = 512
    large_files: int = 128
    large_seconds: int = 10
    matrix_side: int = 8192
    scored_videos: int = 1024
    pooled_videos: int = 100_000
    text_counts: tuple[int, ...] = (512, 2048)  # at which the two ways of scoring are compared
    launches: int = 64
    repeats: int = 3


@dataclass(frozen=True)
class Setting:
    gpu: Gpu
    sizes: GpuSizes
    scratch: Path
    named_model: str | None = None
    named_clips: Sequence[str] = ()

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

    def repeated(self, work: Callable[[int], Any], times: int) -> Callable[[], Any]:
        """Return a rival that queues `work(0)`, `work(1)` and so on, and waits for the GPU."""

        def run() -> Any:
            for turn in range(times):
                result = work(turn)
            torch.get_device_module(self.gpu.device).synchronize(self.gpu.device)
            return result

        return run


def target(value: float, least: float) -> Result:
    return {"value": round(value, 6), "target": least, "met": bool(value >= least)}
