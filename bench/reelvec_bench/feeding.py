"""`index` with an encoder that costs nothing, which shows what it takes to feed a real one.

Two sides do that work. The *decoders* are a process for each core. The *parent* is the one process
that lists the files, makes the batches and writes the store.
"""

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from reelvec.errors import ReelvecError
from reelvec.indexing.run import IndexRun
from reelvec.media.sampling import Sampling
from reelvec.models.model import EmbeddingModel
from reelvec.pipeline.run import LocalPipeline
from reelvec.progress import Progress
from reelvec.runtimes import Backend, Runtime
from reelvec.runtimes.encoder import Encoder
from reelvec.runtimes.gpus import Gpu
from reelvec.runtimes.onnx_runtime import OnnxRuntime
from reelvec.runtimes.selection import Plan, Preset, Request, cpu_plan
from reelvec.store.writer import open_writer
from reelvec.system import usable_cores
from reelvec_bench.harness import Timing, new_folder
from reelvec_bench.report import Figures

_NO_GPU = Gpu(0, "none", "0", 0)
_FRAMES_PER_SCENE = 6  # about as in real clips: each scene is one more row to pool and store
_DISTINCT_VECTORS = 4096


class ConstantRuntime:
    """A `Runtime` that looks at no pixel. It deals out rows of a fixed table, in turn."""

    def __init__(self, dimension: int, batch_size: int, concurrency: int) -> None:
        self.batch_size = batch_size
        self.concurrency = concurrency
        shape = (_DISTINCT_VECTORS // _FRAMES_PER_SCENE, dimension)
        scenes = np.random.default_rng(0).standard_normal(shape, np.float32)
        self._vectors = scenes.repeat(_FRAMES_PER_SCENE, axis=0)
        self._next_row = 0

    def load_image_tower(self) -> None:
        """There is none."""

    def encode_images(self, *parts: Any) -> NDArray[np.float32]:
        count = sum(map(len, parts))
        first_row = self._next_row % (len(self._vectors) - count)
        self._next_row = first_row + count
        return self._vectors[first_row : first_row + count].copy()

    def encode_tokens(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        return self._vectors[: len(ids)]


class _ConstantEncoder(Encoder):
    """A model's card on a `ConstantRuntime`, which the pipeline takes for a GPU's or a CPU's."""

    def __init__(self, model: EmbeddingModel, preset: Preset, as_gpu: bool) -> None:
        super().__init__(model, Request("cpu", preset=preset), Progress())
        dimension = model.card.dimension
        if as_gpu:
            from reelvec.runtimes._gpu import BATCH_SIZE, GpuRuntime

            self._backend = Backend("constant", gpu=_NO_GPU)
            self._runtime = ConstantRuntime(dimension, BATCH_SIZE, GpuRuntime.concurrency)
        else:
            self._backend = Backend("constant")
            self._runtime = ConstantRuntime(dimension, OnnxRuntime.batch_size, usable_cores())

    @property
    def plan(self) -> Plan:
        return replace(cpu_plan(self.request, "constants"), backends=(self._backend,))

    def runtime(self, backend: Backend) -> Runtime:
        return self._runtime


class Feed:
    """A rival that indexes some files into a new store, and notes each side's CPU seconds.

    Its first run is a warm-up, in which the decoders start. No other child process may be at work.

    Attributes:
        frames: How many frames a run encodes.
    """

    def __init__(
        self,
        model: EmbeddingModel,
        paths: Sequence[str],
        sampling: Sampling,
        scratch: Path,
        *,
        as_gpu: bool,
    ) -> None:
        self.frames = 0
        self._paths = paths
        self._sampling = sampling
        self._scratch = scratch
        self._encoder = _ConstantEncoder(model, "fast" if sampling.fast else "exact", as_gpu)
        self._pipeline = LocalPipeline({self._encoder.name: self._encoder})
        self._parent_seconds: list[float] = []
        self._decoder_seconds: list[float] = []

    def close(self) -> None:
        self._pipeline.close()

    def __call__(self) -> int:
        store = new_folder(self._scratch)
        with open_writer(store):
            pass  # a store is made once, however many files it gets
        decoders_start = children_cpu_seconds()
        parent_start = time.process_time()
        with open_writer(store) as writer:
            run = IndexRun(
                writer, self._encoder, self._pipeline, self._sampling, Progress(), resample=False
            )
            report = run.run(self._paths, prune=False, shard=None, metadata=None)
        self._parent_seconds.append(time.process_time() - parent_start)
        self._decoder_seconds.append(children_cpu_seconds() - decoders_start)
        if report.failed:
            raise ReelvecError(f"{report.failed[0].path}: {report.failed[0].reason}")
        self.frames = report.frames_encoded
        return self.frames

    @property
    def parent(self) -> Timing[None]:
        return Timing(self._parent_seconds[1:], None)

    @property
    def decoders(self) -> Timing[None]:
        return Timing(self._decoder_seconds[1:], None)

    @property
    def seconds(self) -> float:
        """The median CPU time of a run, in all processes together."""
        runs = zip(self.parent.seconds, self.decoders.seconds, strict=True)
        return statistics.median(map(sum, runs))

    def figures(self, cores: int) -> Figures:
        """Return each side's cost, and the rate that it implies on a machine with `cores`.

        The decoders share all the cores with the parent, which Python holds to about one.
        """
        rates = {"decoders": cores / self.seconds, "parent": 1 / self.parent.median}
        return {
            "frames": self.frames,
            "parent_seconds": self.parent.to_json(),
            "decoder_seconds": self.decoders.to_json(),
            "parent_ms": round(1000 * self.parent.median / self.frames, 4),
            "decoder_ms": round(1000 * self.decoders.median / self.frames, 4),
            "frames_per_second": round(self.frames * min(rates.values())),
            "bound_by": min(rates, key=rates.__getitem__),
        }


def children_cpu_seconds() -> float:
    """Return the CPU time that this process's living children have taken so far."""
    times = [child.cpu_times() for child in psutil.Process().children()]
    return float(sum(each.user + each.system for each in times))
