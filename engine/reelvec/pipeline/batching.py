"""Batches for one encoder on one device: from the decoders' queue to vectors, in order."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from queue import Queue
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from reelvec.errors import MediaError
from reelvec.media.requests import Chunk
from reelvec.pipeline import EncodedFrame, FileResult, Update
from reelvec.runtimes import Backend, Runtime
from reelvec.runtimes.encoder import Encoder
from reelvec.runtimes.precisions import MIN_POOLED_FRAMES

_FP16_MAX = float(np.finfo(np.float16).max)
_MAX_WAITING_FRAMES = 8192  # whose vectors wait for a caller that is busy


@dataclass(eq=False, slots=True)
class OpenFile:
    """A file between its decoder and its last batch."""

    result: FileResult
    queues_left: int  # how many queues have yet to deliver its end
    frames_due: int = 0
    frames_done: int = 0
    # By encoder, and then by the hash of its pixels, when each of the first few pictures appeared.
    first_times: dict[str, dict[int, int]] = field(default_factory=dict)


class Message(NamedTuple):
    """What a decoder's thread puts in a queue: some of a file's frames, or its end."""

    file: OpenFile
    chunk: Chunk | None  # None marks the file's end
    is_photo: bool = False  # whether the frames are pooled with too few others to hide their errors


FrameQueue = Queue[Message | Exception]


class _RunningBatch(NamedTuple):
    """A batch that has been handed to the runtime."""

    messages: list[Message]
    backend: Backend
    vectors: Future[NDArray[np.float32]]


class Batcher:
    """Gathers a queue's frames into batches, which span files, and runs them on threads.

    A batch has one backend, so photos that need their own are never batched with a video's frames.
    No tower is loaded until it has a frame to encode. `wake` is set when a batch is done.
    """

    def __init__(
        self,
        queue: FrameQueue,
        wake: threading.Event,
        name: str,
        encoder: Encoder | None,
        backend: Backend | None,
    ) -> None:
        """With no `encoder`, the queue must carry only files' ends."""
        self._queue = queue
        self._wake = wake
        self._name = name
        self._encoder = encoder
        self._video_backend = backend
        self._backend = backend  # of the batch that is being filled
        self._batch: list[Message] = []
        self._batch_frames = 0
        self._overflow: Message | None = None  # taken from the queue, but too much for the batch
        self._running: deque[_RunningBatch] = deque()
        self._runtimes: dict[Backend, Runtime] = {}
        self._threads: dict[Backend, ThreadPoolExecutor] = {}

    def close(self) -> None:
        for threads in self._threads.values():
            threads.shutdown(cancel_futures=True)

    @property
    def has_started(self) -> bool:
        """Whether a tower is loaded, so that no step has to export the model."""
        return bool(self._threads)

    def step(self, update: Update) -> None:
        """Add what is finished to `update` and start what can start, without waiting."""
        while self._running and self._running[0].vectors.done():
            self._deliver(self._running.popleft(), update)
        while True:
            is_full = self._fill_batch(update)
            if not self._batch_frames or not self._may_start(is_full):
                return
            self._start_batch()

    @property
    def _runtime(self) -> Runtime:
        """The runtime of the batch that is being filled."""
        assert self._encoder and self._backend
        if self._backend not in self._runtimes:
            runtime = self._encoder.runtime(self._backend)
            runtime.load_image_tower()  # in the caller's thread, where Ctrl-C can stop an export
            self._runtimes[self._backend] = runtime
        return self._runtimes[self._backend]

    def _backend_for(self, message: Message) -> Backend | None:
        assert self._encoder
        photo_backend = self._encoder.plan.photo_backend
        if photo_backend and (message.is_photo or self._repeats_a_still(message)):
            return photo_backend
        return self._video_backend

    def _repeats_a_still(self, message: Message) -> bool:
        """Say whether a frame repeats one of the few pictures that its video has shown so far.

        Equal frames have equal errors, which pooling does not cancel.
        """
        assert message.chunk
        first_times = message.file.first_times.setdefault(self._name, {})
        if len(first_times) >= MIN_POOLED_FRAMES:
            return False
        frames = zip(message.chunk.pixels, message.chunk.times_us, strict=True)
        return any(
            first_times.setdefault(xxh3_64_intdigest(pixels.tobytes()), time_us) != time_us
            for pixels, time_us in frames
        )

    def _fill_batch(self, update: Update) -> bool:
        """Move messages from the queue to the batch, and say whether the batch is full."""
        waiting = self._queue.qsize()
        if self._overflow:
            waiting += 1
        for _ in range(waiting):
            message = self._overflow or self._queue.get()
            self._overflow = None
            if isinstance(message, Exception):
                raise message
            if message.chunk:
                frames = self._batch_frames + len(message.chunk.times_us)
                backend = self._backend_for(message)
                if self._batch_frames and not self._has_room(frames, backend):
                    self._overflow = message
                    return True
                self._backend = backend
                self._batch_frames = frames
            # A file's end goes with the latest frames before it, or straight out if none is left.
            if self._batch_frames:
                self._batch.append(message)
            elif self._running:
                self._running[-1].messages.append(message)
            else:
                _end_file(message.file, update)
        return self._batch_frames > 0 and self._batch_frames >= self._runtime.batch_size

    def _has_room(self, frames: int, backend: Backend | None) -> bool:
        return backend == self._backend and frames <= self._runtime.batch_size

    def _may_start(self, is_full: bool) -> bool:
        """Say whether to start the batch. One that is not full starts only on an idle thread."""
        if len(self._running) >= 2 * self._runtime.concurrency:
            return False
        busy = sum(not batch.vectors.done() for batch in self._running)
        return is_full or busy < self._runtime.concurrency

    def _start_batch(self) -> None:
        assert self._backend
        if self._backend not in self._threads:
            self._threads[self._backend] = ThreadPoolExecutor(self._runtime.concurrency)
        parts = [chunk.pixels for _, chunk, _ in self._batch if chunk]
        vectors = self._threads[self._backend].submit(self._runtime.encode_images, *parts)
        vectors.add_done_callback(lambda _: self._wake.set())
        self._running.append(_RunningBatch(self._batch, self._backend, vectors))
        self._batch = []
        self._batch_frames = 0

    def _deliver(self, batch: _RunningBatch, update: Update) -> None:
        """Add a finished batch's frames, and the files that end in it, to `update`."""
        vectors = batch.vectors.result()
        backend = batch.backend.name
        are_storable = np.abs(vectors).max(axis=1) <= _FP16_MAX  # false for NaN too
        rows = zip(vectors, are_storable.tolist(), strict=True)
        for file, chunk, _ in batch.messages:
            if chunk is None:
                _end_file(file, update)
                continue
            file.frames_done += len(chunk.times_us)
            update.files_done += len(chunk.times_us) / file.frames_due
            for time_us, (vector, is_storable) in zip(chunk.times_us, rows, strict=False):
                if is_storable:
                    frame = EncodedFrame(file.result, self._name, backend, time_us, vector)
                    update.frames.append(frame)
                else:
                    reason = "the model's vector for one of its frames is not finite in 16 bits"
                    file.result.error = MediaError(file.result.path, reason, lasting=False)


def _end_file(file: OpenFile, update: Update) -> None:
    """Count one queue's end of a file. After the last queue's, the file is finished."""
    file.queues_left -= 1
    if not file.queues_left:
        update.finished.append(file.result)
        update.files_done += 1 - file.frames_done / max(file.frames_due, 1)


@contextmanager
def stepping_in_background(
    batchers: Sequence[Batcher], update: Update, wake: threading.Event
) -> Iterator[None]:
    """Step the batchers on another thread: a GPU empties its queue sooner than a store commits."""
    started = [batcher for batcher in batchers if batcher.has_started]
    stop = threading.Event()

    def keep_stepping() -> None:
        while not stop.is_set() and len(update.frames) < _MAX_WAITING_FRAMES:
            for batcher in started:
                batcher.step(update)
            wake.wait()
            wake.clear()

    with ThreadPoolExecutor(1) as thread:
        stepping = thread.submit(keep_stepping)
        try:
            yield
        finally:
            stop.set()
            wake.set()
    wake.set()  # the thread may have taken news that was for the caller
    stepping.result()
