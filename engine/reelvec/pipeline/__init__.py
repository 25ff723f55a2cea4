"""Decode, encode and hand over, all at once. Each device has a line of its own:

    decoders -> a bounded queue of frames -> batches on the runtime's lanes -> the caller

Lines take files from one list and hand over to one caller. Batches span files. A line keeps its
queue's order, so a file finishes after its last frame.
"""

import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property

from reelvec.media.decoder import Decoder
from reelvec.media.preprocess import Preprocess
from reelvec.media.sampling import Sampling
from reelvec.pipeline.decoding import Work, decoding
from reelvec.pipeline.encoding import Batcher
from reelvec.pipeline.jobs import Admit, Handover, Job
from reelvec.runtimes.base import Backend, Runtime
from reelvec.runtimes.pool import RuntimePool

__all__ = ["Handover", "Job", "Pipeline"]

HANDOVER_SECONDS = 0.25  # the caller commits each handover, so this bounds what a kill loses
_MAX_DECODERS = 32
_DALI_DECODERS = 8  # an H100 has seven NVDEC engines, and a file uses one


@dataclass(frozen=True)
class _Line:
    backend: Backend
    runtime: Callable[[], Runtime]
    decoders: list[Decoder]


class Pipeline:
    """Keeps its decoder processes from one run to the next. One run at a time."""

    def __init__(self, runtimes: RuntimePool) -> None:
        """The plan is not settled, nor a model loaded, until there is a file to read."""
        self._runtimes = runtimes
        self._decoders: list[Decoder] = []
        weakref.finalize(self, _close_all, self._decoders)

    def close(self) -> None:
        _close_all(self._decoders)

    def run(
        self, jobs: Sequence[Job], sampling: Sampling, preprocess: Preprocess, admit: Admit
    ) -> Generator[Handover, None, None]:
        """Finish every job once, with or without an error. Close the generator to stop early."""
        if not jobs:
            return
        work, lines = Work(deque(jobs), sampling, preprocess, admit), self._lines[: len(jobs)]
        if self._runtimes.plan.decoder.name != "pyav":
            for line in lines:  # DALI's threads must not use a GPU while graphs are captured on it
                line.runtime().load_image_tower()
        with ExitStack() as stack:
            batchers = []
            for line in lines:
                share = line.decoders[: -(-len(jobs) // len(lines))]
                feed = stack.enter_context(decoding(work, share))
                batcher = Batcher(feed, line.runtime, line.backend.name, work.wake)
                batchers.append(stack.enter_context(closing(batcher)))
            unfinished, handover, handed_at = len(jobs), Handover(), time.monotonic()
            while unfinished:
                work.wake.wait(HANDOVER_SECONDS)
                work.wake.clear()
                for batcher in batchers:
                    batcher.step(handover)
                due = time.monotonic() - handed_at > HANDOVER_SECONDS
                if len(handover.finished) == unfinished or (
                    due and (handover.frames or handover.finished)
                ):
                    unfinished -= len(handover.finished)
                    yield handover
                    handover, handed_at = Handover(), time.monotonic()

    @cached_property
    def _lines(self) -> list[_Line]:
        plan = self._runtimes.plan
        cores = min(max(1, plan.cores // len(plan.backends)), _MAX_DECODERS)
        lines = [
            _Line(
                backend,
                self._runtimes.opener(backend),
                _decoders(backend, plan.decoder.name, cores),
            )
            for backend in plan.backends
        ]
        self._decoders += [decoder for line in lines for decoder in line.decoders]
        return lines


def _decoders(backend: Backend, kind: str, cores: int) -> list[Decoder]:
    """A DALI decoder gives what it cannot read to a PyAV process of its own."""
    gpu = backend.gpu
    by_pyav = [Decoder(bulk=gpu is not None) for _ in range(0 if kind == "dali" else cores)]
    if kind == "pyav":
        return by_pyav
    from reelvec.media._dali import DaliDecoder

    index = gpu.index if gpu else None
    count = cores if index is None else _DALI_DECODERS
    return [*(DaliDecoder(index, bulk=gpu is not None) for _ in range(count)), *by_pyav]


def _close_all(decoders: list[Decoder]) -> None:
    for decoder in decoders:
        decoder.close()
