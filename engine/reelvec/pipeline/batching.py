"""Batches for one encoder on one backend: from the decoders' chunks to vectors in the ledger."""

import threading
import time
from collections import deque

import numpy as np

from reelvec.media.requests import Chunk
from reelvec.pipeline.ledger import FileChunk, Ledger, OpenFile
from reelvec.runtimes import Backend, Runtime
from reelvec.runtimes.encoder import Encoder

_MIN_QUEUED_FRAMES = 32
_QUEUED_BATCHES = 2  # for each of the runtime's threads
_LINGER_SECONDS = 0.05
_MAX_LINGERING_CHUNKS = 8  # each holds one of a decoder's few slots


class Stopped(Exception):
    """The run was closed while a thread waited for room in a queue."""


class Batcher:
    """A bounded queue of frames, and the threads that encode them in batches which span files.

    A batch that is not full *lingers* a moment for more frames, since each call of a runtime has a
    cost of its own. The threads need nothing of the caller's, once that has started them.
    """

    def __init__(self, encoder: Encoder, backend: Backend, ledger: Ledger) -> None:
        self._encoder = encoder
        self._backend = backend
        self._ledger = ledger
        self._queue: deque[FileChunk] = deque()
        self._queued_frames = 0
        self._capacity = _MIN_QUEUED_FRAMES
        self._runtime: Runtime | None = None
        self._may_linger = True
        self._linger_end_time = 0.0
        self._is_closed = False
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._has_frames = threading.Condition(self._lock)
        self._has_room = threading.Condition(self._lock)

    def put(self, file: OpenFile, chunk: Chunk) -> None:
        """Queue a chunk, once there is room. Raises `Stopped` if the batcher is closed."""
        with self._lock:
            while self._queued_frames >= self._capacity and not self._is_closed:
                self._has_room.wait()
            if self._is_closed:
                raise Stopped
            file.frames_queued += len(chunk.times_us)
            self._queued_frames += len(chunk.times_us)
            self._queue.append(FileChunk(file, chunk))
            is_first = len(self._queue) == 1
            if is_first:
                self._linger_end_time = time.monotonic() + _LINGER_SECONDS
            if self._runtime is None:
                self._ledger.wake.set()
            elif is_first or self._linger_seconds(self._runtime) <= 0:
                self._has_frames.notify()

    def stop_lingering(self) -> None:
        """Encode each frame as soon as a thread is free, now that few more will come."""
        with self._lock:
            self._may_linger = False
            self._has_frames.notify()

    def start_if_needed(self) -> None:
        """Load the tower and start the threads, once there is a frame to encode.

        Call it in the run's own thread, where Ctrl-C can stop an export.
        """
        if self._runtime or not self._queue:
            return
        runtime = self._encoder.runtime(self._backend)
        runtime.load_image_tower()
        with self._lock:
            self._runtime = runtime
            frames_ahead = _QUEUED_BATCHES * runtime.batch_size * runtime.concurrency
            self._capacity = max(self._capacity, frames_ahead)
            self._has_room.notify_all()
        for _ in range(runtime.concurrency):
            thread = threading.Thread(target=self._encode_all, args=(runtime,), daemon=True)
            thread.start()
            self._threads.append(thread)

    def stop(self) -> None:
        """Drop the queued frames, and refuse more."""
        with self._lock:
            self._is_closed = True
            self._queue.clear()
            self._has_frames.notify_all()
            self._has_room.notify_all()

    def join(self) -> None:
        """After `stop`, wait for the batches that are being encoded."""
        for thread in self._threads:
            thread.join()

    def _encode_all(self, runtime: Runtime) -> None:
        backend = self._backend.name
        try:
            while batch := self._take_batch(runtime):
                vectors = runtime.encode_images(*(chunk.pixels for _, chunk in batch))
                self._ledger.add_batch(batch, backend, vectors)
                batch.clear()  # which gives the decoders their memory back
        except Exception as error:  # noqa: BLE001 (raised again by the caller's thread)
            self._ledger.fail(error)

    def _linger_seconds(self, runtime: Runtime) -> float:
        """Return how much longer the queued frames should wait for others."""
        is_full = self._queued_frames >= runtime.batch_size
        if is_full or len(self._queue) >= _MAX_LINGERING_CHUNKS or not self._may_linger:
            return 0
        return self._linger_end_time - time.monotonic()

    def _take_batch(self, runtime: Runtime) -> list[FileChunk]:
        """Wait for frames, and return up to a batch of them. After `stop`, return none."""
        batch: list[FileChunk] = []
        with self._lock:
            while not self._is_closed:
                if not self._queue:
                    self._has_frames.wait()
                elif (seconds := self._linger_seconds(runtime)) > 0:
                    self._has_frames.wait(seconds)
                else:
                    break
            room = runtime.batch_size
            while self._queue and room > 0:
                file, chunk = self._queue[0]
                is_too_long = len(chunk.times_us) > room
                if is_too_long and isinstance(chunk.pixels, np.ndarray):
                    self._queue[0] = FileChunk(file, chunk.part(room, None))
                    chunk = chunk.part(0, room)
                elif is_too_long and batch:  # it is on a GPU, and cannot be cut
                    break
                else:
                    self._queue.popleft()
                batch.append(FileChunk(file, chunk))
                room -= len(chunk.times_us)
                self._queued_frames -= len(chunk.times_us)
            if self._queue:
                self._has_frames.notify()
            if self._queued_frames < self._capacity:
                self._has_room.notify_all()
        return batch
