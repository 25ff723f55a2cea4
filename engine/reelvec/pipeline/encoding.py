"""One device's batches: from its decoders' queue, through its runtime's lanes, in order."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import MediaError
from reelvec.pipeline.decoding import Feed
from reelvec.pipeline.jobs import Frame, Handover, Message
from reelvec.runtimes.base import Runtime

_FP16_MAX = float(np.finfo(np.float16).max)
_MAX_WAITING_FRAMES = 8192  # whose vectors wait for a caller that is busy
_Vectors = Future[NDArray[np.float32]]


class Batcher:
    """`runtime` is not called until there is a frame to encode."""

    def __init__(
        self, feed: Feed, runtime: Callable[[], Runtime], backend: str, wake: threading.Event
    ) -> None:
        self._feed, self._open, self._backend, self._wake = feed, runtime, backend, wake
        self._batch: list[Message] = []
        self._frames = 0
        self._next: Message | None = None  # taken from the feed, but too much for the batch
        self._flights: deque[tuple[list[Message], _Vectors]] = deque()
        self._lanes: ThreadPoolExecutor | None = None

    def close(self) -> None:
        if self._lanes:
            self._lanes.shutdown(cancel_futures=True)

    @property
    def has_started(self) -> bool:
        """Whether the model is loaded, so that a step takes no time."""
        return self._lanes is not None

    def step(self, handover: Handover) -> None:
        """Add what is finished to `handover` and start what can start, without waiting."""
        while self._flights and self._flights[0][1].done():
            messages, vectors = self._flights.popleft()
            self._land(messages, vectors.result(), handover)
        while True:
            full = self._gather(handover)
            if not self._frames or len(self._flights) >= 2 * self._runtime.lanes:
                return
            # A short batch is better than an idle lane, and worse than waiting behind a busy one.
            if not full and sum(not f.done() for _, f in self._flights) >= self._runtime.lanes:
                return
            self._lanes = self._lanes or ThreadPoolExecutor(self._runtime.lanes)
            parts = [chunk.pixels for _, chunk in self._batch if chunk]
            vectors = self._lanes.submit(self._runtime.encode_images, *parts)
            vectors.add_done_callback(lambda _: self._wake.set())
            self._flights.append((self._batch, vectors))
            self._batch, self._frames = [], 0

    @cached_property
    def _runtime(self) -> Runtime:
        runtime = self._open()
        runtime.load_image_tower()  # here, where Ctrl-C can stop an export
        return runtime

    def _gather(self, handover: Handover) -> bool:
        """Fill the batch from the feed, and say whether it is full."""
        for _ in range(self._feed.qsize() + (self._next is not None)):
            message, self._next = self._next or self._feed.get(), None
            if isinstance(message, Exception):
                raise message
            if chunk := message[1]:
                if self._frames and self._frames + len(chunk.times_us) > self._runtime.batch_size:
                    self._next = message
                    return True
                self._frames += len(chunk.times_us)
            if self._frames:
                self._batch.append(message)
            elif self._flights:
                self._flights[-1][0].append(message)
            else:
                self._land([message], np.empty((0, 1), np.float32), handover)
        return bool(self._frames) and self._frames >= self._runtime.batch_size

    def _land(
        self, messages: list[Message], vectors: NDArray[np.float32], handover: Handover
    ) -> None:
        storable = np.abs(vectors).max(axis=1) <= _FP16_MAX  # false for NaN too
        rows = zip(vectors, storable.tolist(), strict=True)
        for job, chunk in messages:
            if chunk is None:
                job.ends_due -= 1
                if not job.ends_due:
                    handover.finished.append(job)
                    handover.files_done += 1 - job.frames_done / max(job.frames_due, 1)
                continue
            job.frames_done += len(chunk.times_us)
            handover.files_done += len(chunk.times_us) / job.frames_due
            for time_us, (vector, fits) in zip(chunk.times_us, rows, strict=False):
                if fits:
                    handover.frames.append(Frame(job, time_us, vector, self._backend, chunk.order))
                else:
                    reason = "the model's vector for one of its frames is not finite in 16 bits"
                    job.error = MediaError(job.path, reason, lasting=False)


@contextmanager
def dispatching(
    batchers: Sequence[Batcher], handover: Handover, wake: threading.Event
) -> Iterator[None]:
    """Step the batchers on another thread: a GPU empties its queue sooner than a store commits."""
    started = [batcher for batcher in batchers if batcher.has_started]
    stop = threading.Event()

    def dispatch() -> None:
        while not stop.is_set() and len(handover.frames) < _MAX_WAITING_FRAMES:
            for batcher in started:
                batcher.step(handover)
            wake.wait()
            wake.clear()

    with ThreadPoolExecutor(1) as thread:
        dispatcher = thread.submit(dispatch)
        try:
            yield
        finally:
            stop.set()
            wake.set()
    wake.set()  # the dispatcher may have taken news that was for the caller
    dispatcher.result()
