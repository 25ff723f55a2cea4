"""Decode, encode and hand over, all at once.

    decoder processes -> a bounded queue of frames -> batches on the runtime's lanes -> the caller

Batches span files. Everything keeps the queue's order, so a file finishes after its last frame.
"""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import Empty, Full, Queue
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import MediaError
from reelvec.media.decoder import Decoder
from reelvec.media.files import Stamp
from reelvec.media.preprocess import Preprocess
from reelvec.media.sampling import Sampling, Window, distinct_times
from reelvec.runtimes.base import Runtime

HANDOVER_SECONDS = 0.25  # the caller commits each handover, so this bounds what a kill loses
_MAX_DECODERS = 32
_POLL_SECONDS = 0.005
_FP16_MAX = float(np.finfo(np.float16).max)


@dataclass(eq=False, slots=True)
class Job:
    """One file on its way through the pipeline."""

    path: str
    stamp: Stamp
    digest: bytes | None = None
    known_us: Collection[int] = ()  # frames whose vectors the caller has already
    windows: list[Window] | None = None  # stays None if the job was not decoded
    error: MediaError | None = None
    frames_due: int = 0
    frames_done: int = 0


class Frame(NamedTuple):
    job: Job
    time_us: int
    values: NDArray[Any]  # uint8 pixels before the encoder, a raw float32 vector after it


@dataclass
class Handover:
    """Take `frames` before `finished`. `files_done` counts unfinished files in part."""

    frames: list[Frame] = field(default_factory=list)
    finished: list[Job] = field(default_factory=list)
    files_done: float = 0.0


Admit = Callable[[Job, Decoder], bool]  # runs in a decoder's thread; False skips the decode
_Message = Frame | Job | BaseException
_Flight = tuple[list[Frame | Job], Future[NDArray[np.float32]] | None]


class _Stopped(Exception):
    pass


class Pipeline:
    """Keeps its decoder processes from one run to the next. One run at a time."""

    def __init__(self, runtime: Callable[[], Runtime], cores: int) -> None:
        """`runtime` is not called until there is a frame to encode."""
        self._runtime = runtime
        self._cores = cores
        self._decoders = [Decoder() for _ in range(min(cores, _MAX_DECODERS))]
        for decoder in self._decoders:
            weakref.finalize(self, decoder.close)

    def close(self) -> None:
        for decoder in self._decoders:
            decoder.close()

    def run(
        self, jobs: Sequence[Job], sampling: Sampling, preprocess: Preprocess, admit: Admit
    ) -> Generator[Handover, None, None]:
        """Finish every job once, with or without an error. Close the generator to stop early."""
        with self._decoding(jobs, sampling, preprocess, admit) as queue:
            yield from self._encoding(queue, len(jobs))

    @contextmanager
    def _decoding(
        self, jobs: Sequence[Job], sampling: Sampling, preprocess: Preprocess, admit: Admit
    ) -> Iterator[Queue[_Message]]:
        queue: Queue[_Message] = Queue(max(32, 8 * self._cores))
        waiting, stop = deque(jobs), threading.Event()

        def put(message: _Message) -> None:
            while not stop.is_set():
                with suppress(Full):
                    return queue.put(message, timeout=0.1)
            raise _Stopped

        def decode(job: Job, decoder: Decoder) -> None:
            if admit(job, decoder):
                job.windows, frames = decoder.decode(
                    job.path, job.stamp, sampling, preprocess, job.known_us
                )
                job.frames_due = sum(t not in job.known_us for t in distinct_times(job.windows))
                for time_us, pixels in frames:
                    put(Frame(job, time_us, pixels))

        def work(decoder: Decoder) -> None:
            with suppress(_Stopped, IndexError):  # the latter when no job is waiting
                while job := waiting.popleft():
                    try:
                        decode(job, decoder)
                    except MediaError as error:
                        job.error = error.with_traceback(None)
                    except Exception as error:  # noqa: BLE001 (raised again by the caller's thread)
                        put(error)
                    put(job)

        decoders = self._decoders[: len(jobs)]
        threads = [threading.Thread(target=work, args=(d,), daemon=True) for d in decoders]
        for thread in threads:
            thread.start()
        try:
            yield queue
        finally:
            stop.set()
            for decoder, thread in zip(decoders, threads, strict=True):
                while thread.is_alive():
                    decoder.abort()
                    thread.join(0.1)

    def _encoding(self, queue: Queue[_Message], unfinished: int) -> Iterator[Handover]:
        runtime: Runtime | None = None
        lanes: ThreadPoolExecutor | None = None
        flights: deque[_Flight] = deque()
        handover, handed_at = Handover(), time.monotonic()
        try:
            while unfinished or flights:
                has_room = unfinished and len(flights) < (2 * runtime.lanes if runtime else 1)
                batch_size = runtime.batch_size if runtime else 1
                if has_room and (taken := _take(queue, batch_size, block=not flights)):
                    pixels = [message.values for message in taken if isinstance(message, Frame)]
                    unfinished -= len(taken) - len(pixels)
                    if pixels and runtime is None:
                        runtime = self._runtime()
                        runtime.load_image_tower()  # here, where Ctrl-C can stop an export
                        lanes = ThreadPoolExecutor(runtime.lanes)
                    future = None
                    if pixels and runtime and lanes:
                        future = lanes.submit(runtime.encode_images, np.stack(pixels))
                    flights.append((taken, future))
                elif flights and (oldest := flights[0][1]):
                    wait([oldest], timeout=_POLL_SECONDS if has_room else HANDOVER_SECONDS)
                while flights and (flights[0][1] is None or flights[0][1].done()):
                    _land(*flights.popleft(), handover)
                due = time.monotonic() - handed_at > HANDOVER_SECONDS or not (unfinished or flights)
                if due and (handover.frames or handover.finished):
                    yield handover
                    handover, handed_at = Handover(), time.monotonic()
        finally:
            if lanes:
                lanes.shutdown(cancel_futures=True)


def _take(queue: Queue[_Message], batch_size: int, block: bool) -> list[Frame | Job]:
    """Take what is ready, up to a batch of frames. A short batch is better than an idle lane."""
    taken: list[Frame | Job] = []
    with suppress(Empty):
        while batch_size and len(taken) < queue.maxsize:
            message = queue.get(block and not taken, HANDOVER_SECONDS)
            if isinstance(message, BaseException):
                raise message
            taken.append(message)
            batch_size -= isinstance(message, Frame)
    return taken


def _land(
    taken: list[Frame | Job], future: Future[NDArray[np.float32]] | None, handover: Handover
) -> None:
    vectors: Iterator[NDArray[np.float32]] = iter(future.result() if future else ())
    for message in taken:
        if isinstance(message, Job):
            handover.finished.append(message)
            handover.files_done += 1 - message.frames_done / max(message.frames_due, 1)
            continue
        job, vector = message.job, next(vectors)
        job.frames_done += 1
        handover.files_done += 1 / job.frames_due
        if np.abs(vector).max() <= _FP16_MAX:  # false for NaN too
            handover.frames.append(message._replace(values=vector))
        else:
            reason = "the model's vector for one of its frames is not finite in 16 bits"
            job.error = MediaError(job.path, reason, lasting=False)
