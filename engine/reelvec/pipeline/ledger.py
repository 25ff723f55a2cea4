"""The ledger of one pipeline run: what its threads have done since the caller last took an update.

The decoders' and the encoders' threads write to it, and never wait for the caller's commit.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import MediaError
from reelvec.media.requests import Chunk
from reelvec.pipeline import EncodedFrames, FileResult, Update
from reelvec.store.records import is_storable

_MAX_WAITING_FRAMES = 32_768  # whose vectors wait for a caller that is busy


@dataclass(eq=False, slots=True)
class OpenFile:
    """A file between its decoder and its last batch."""

    result: FileResult
    frames_due: int = 0  # that its windows call for
    frames_queued: int = 0
    frames_done: int = 0
    is_decoded: bool = False  # so that no more frames will be queued


class FileChunk(NamedTuple):
    """Some of a file's frames, on their way to an encoder."""

    file: OpenFile
    chunk: Chunk


class Ledger:
    """Gathers the next `Update` of a run over `file_count` files. Any thread may use it.

    Attributes:
        wake: Is set when the caller should not wait for its next update to be due.
    """

    def __init__(self, file_count: int) -> None:
        self.wake = threading.Event()
        self._unfinished = file_count
        self._update = Update()
        self._waiting_frames = 0
        self._error: Exception | None = None
        self._is_closed = False
        self._lock = threading.Lock()
        self._has_room = threading.Condition(self._lock)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._has_room.notify_all()

    @property
    def is_complete(self) -> bool:
        """Whether every file is finished. Raises the error of a thread that has failed."""
        if self._error:
            raise self._error
        return self._unfinished == 0

    def take_update(self) -> Update:
        with self._lock:
            update = self._update
            self._update = Update()
            self._waiting_frames = 0
            self._has_room.notify_all()
        return update

    def fail(self, error: Exception) -> None:
        """End the run with an error that is not one file's."""
        self._error = self._error or error
        self.wake.set()

    def end_decoding(self, file: OpenFile) -> None:
        """Note that all of a file's frames are queued."""
        with self._lock:
            file.is_decoded = True
            self._finish_if_done(file)

    def add_batch(
        self, batch: Sequence[FileChunk], backend: str, vectors: NDArray[np.float32]
    ) -> None:
        """Note a batch's vectors, and then wait if the caller is far behind."""
        are_all_storable = is_storable(vectors)
        end_row = 0
        with self._lock:
            for file, chunk in batch:
                count = len(chunk.times_us)
                rows = vectors[end_row : end_row + count]
                end_row += count
                if are_all_storable or is_storable(rows):
                    self._update.frames.append(
                        EncodedFrames(file.result, chunk.request, backend, chunk.times_us, rows)
                    )
                else:
                    reason = "the model's vector for one of its frames is not finite in 16 bits"
                    file.result.error = MediaError(file.result.path, reason, lasting=False)
                file.frames_done += count
                self._update.files_done += count / file.frames_due
                self._finish_if_done(file)
            self._waiting_frames += len(vectors)
            while self._waiting_frames >= _MAX_WAITING_FRAMES and not self._is_closed:
                self._has_room.wait()

    def _finish_if_done(self, file: OpenFile) -> None:
        if file.is_decoded and file.frames_done == file.frames_queued:
            self._update.finished.append(file.result)
            self._update.files_done += 1 - file.frames_done / max(file.frames_due, 1)
            self._unfinished -= 1
            if self._unfinished == 0:
                self.wake.set()
