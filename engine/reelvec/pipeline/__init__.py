"""Decode, encode and hand over, all at once. Each device has a line of its own:

    decoders -> a bounded queue of frames -> batches on the runtime's lanes -> the caller

Lines take files from one list and hand over to one caller. Batches span files. A line keeps its
queue's order, so a file finishes after its last frame. With several models, a line has a queue
for each, and one decode fills them all.
"""

import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property

from reelvec.machine import usable_cores
from reelvec.media.decoder import Decoder
from reelvec.pipeline.decoding import Work, decoding
from reelvec.pipeline.encoding import Batcher, dispatching
from reelvec.pipeline.jobs import Admit, Handover, Hash, Job, Runner
from reelvec.runtimes.base import Runtime
from reelvec.runtimes.gpus import Gpu
from reelvec.runtimes.pool import RuntimePool

__all__ = ["Handover", "Hash", "Job", "Pipeline", "Runner"]

HANDOVER_SECONDS = 0.25  # the caller commits each handover, so this bounds what a kill loses
_MAX_DECODERS, _MAX_THREADS = 32, 8
_DALI_DECODERS = 8  # an H100 has seven NVDEC engines, and a file uses one


@dataclass(frozen=True)
class _Line:
    encoders: list[tuple[Callable[[], Runtime], str]]  # a way to open each, and its backend
    decoders: list[Decoder]


class Pipeline:
    """Keeps its decoder processes from one run to the next. One run at a time."""

    def __init__(self, models: Sequence[RuntimePool]) -> None:
        """No plan is settled, nor a model loaded, until there is a file to read."""
        self._models = models
        self._decoders: list[Decoder] = []
        weakref.finalize(self, _close_all, self._decoders)

    def close(self) -> None:
        _close_all(self._decoders)

    def run(self, jobs: Sequence[Job], admit: Admit) -> Generator[Handover, None, None]:
        """Finish every job once, with or without an error. Close the generator to stop early."""
        if not jobs:
            return
        work, lines = Work(deque(jobs), admit), self._lines[: len(jobs)]
        if self._decoder != "pyav":
            for line in lines:  # DALI's threads must not use a GPU while graphs are captured on it
                line.encoders[0][0]().load_image_tower()
        with ExitStack() as stack:
            batchers = []
            for line in lines:
                share = line.decoders[: -(-len(jobs) // len(lines))]
                for decoder in share:  # with few files, the idle decoders' cores go to these
                    decoder.threads = min(len(line.decoders) // len(share), _MAX_THREADS)
                feeds = stack.enter_context(decoding(work, share, len(line.encoders)))
                for feed, encoder in zip(feeds, line.encoders, strict=True):
                    batchers.append(
                        stack.enter_context(closing(Batcher(feed, *encoder, work.wake)))
                    )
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
                    ready, handover = handover, Handover()
                    with dispatching(batchers, handover, work.wake):
                        yield ready
                    handed_at = time.monotonic()

    @property
    def _decoder(self) -> str:
        return self._models[0].plan.decoder.name if len(self._models) == 1 else "pyav"

    @cached_property
    def _lines(self) -> list[_Line]:
        count = max((len(model.plan.backends) for model in self._models), default=1)
        cores, lines = min(max(1, usable_cores() // count), _MAX_DECODERS), []
        for place in range(count):
            pairs = [(m, m.plan.backends[place % len(m.plan.backends)]) for m in self._models]
            encoders = [(model.opener(backend), backend.name) for model, backend in pairs]
            gpus = [backend.gpu for _, backend in pairs]
            decoders = _decoders(gpus[0] if gpus and all(gpus) else None, self._decoder, cores)
            lines.append(_Line(encoders or [(_no_runtime, "")], decoders))
            self._decoders += decoders
        return lines


def _no_runtime() -> Runtime:
    raise AssertionError("a pipeline with no model takes orders for whole pictures only")


def _decoders(gpu: Gpu | None, kind: str, cores: int) -> list[Decoder]:
    """A DALI decoder gives what it cannot read to a PyAV process of its own."""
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
