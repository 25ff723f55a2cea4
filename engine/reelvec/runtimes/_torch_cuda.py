"""The torch backend for a GPU: the image tower, replayed from CUDA graphs at a few batch sizes.

A CUDA graph records all the kernels of one forward pass, so that a replay launches them at once.
"""

import gc
from collections.abc import Callable

import torch

from reelvec.media.preprocess import Preprocess
from reelvec.models.towers import ImageTower
from reelvec.runtimes import Backend
from reelvec.runtimes.padding import Padder

_Run = Callable[[torch.Tensor], torch.Tensor]
_WARM_UPS = 2  # cuBLAS, cuDNN and the compiler do their first-call work outside the capture


def open_tower(
    tower: ImageTower, backend: Backend, preprocess: Preprocess, batch_size: int
) -> _Run:
    """Call it, and what it returns, on one stream that is not the default one."""
    run: _Run = torch.compile(tower) if backend.runtime == "torch-compile" else tower
    device = tower.mean.device
    # At fp32 launches are not what is slow, and the last resort should not depend on a capture.
    if backend.precision == "fp32":
        return run
    shape = (batch_size, preprocess.height, preprocess.width, 3)
    return Graphs(run, torch.zeros(shape, dtype=torch.uint8, device=device))


class Graphs:
    """A tower that is captured as CUDA graphs, one for each size that a `Padder` gives.

    All graphs read the start of `inputs`.
    """

    def __init__(self, run: _Run, inputs: torch.Tensor) -> None:
        self._run = run  # a graph does not keep its weights alive
        self._padder = Padder(inputs)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        gc.collect()  # old graphs that were collected during a capture would spoil it
        pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.current_stream()
        # The largest first, so that the others fit in the memory that it leaves in the pool.
        for size in self._padder.sizes:
            for _ in range(_WARM_UPS):
                run(inputs[:size])
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                vectors = run(inputs[:size])
            self._graphs[size] = graph, vectors

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        padded = self._padder.pad(pixels)
        graph, vectors = self._graphs[len(padded)]
        graph.replay()
        return vectors[: len(pixels)].clone()  # the next replay of any graph may write here
