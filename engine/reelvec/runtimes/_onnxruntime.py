"""Both towers on ONNX Runtime's CPU provider, exported on first use."""

import threading
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from reelvec.errors import ModelError, first_line
from reelvec.models.model import Model
from reelvec.progress import Progress
from reelvec.runtimes.exports import export_towers

onnxruntime.disable_telemetry_events()


class Session:
    """One ONNX file. Several threads may call it at once, and share its weights."""

    def __init__(self, path: Path, threads: int = 1, quick_start: bool = False) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # errors are raised as well
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Repacking the weights for faster products is nine tenths of the time that loading takes.
        options.add_session_config_entry("session.disable_prepacking", str(int(quick_start)))
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def __call__(self, batch: NDArray[Any]) -> NDArray[np.float32]:
        vectors: NDArray[np.float32] = self._session.run(None, {"input": batch})[0]
        return vectors


class OnnxRuntime:
    """Frames run as one small single-threaded batch per core.

    That beats one batch spread over all cores: activations stay in a core's cache, and no core
    waits at a barrier while a decoder borrows its neighbour.
    """

    batch_size = 2

    def __init__(self, model: Model, cores: int, progress: Progress, quick_start: bool) -> None:
        self.concurrency, self._quick_start = cores, quick_start
        self._model, self._progress = model, progress
        self._sessions: dict[str, Session] = {}
        self._lock = threading.Lock()

    def load_image_tower(self) -> None:
        self._session("image", threads=1)

    def encode_images(self, *parts: NDArray[np.uint8]) -> NDArray[np.float32]:
        return self._session("image", threads=1)(np.concatenate(parts))

    def encode_tokens(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        return self._session("text", threads=self.concurrency)(ids)

    def _session(self, tower: str, threads: int) -> Session:
        with self._lock:
            if tower not in self._sessions:
                path = export_towers(self._model, self._progress, only=tower) / f"{tower}.onnx"
                try:
                    self._sessions[tower] = Session(path, threads, self._quick_start)
                except Exception as error:  # ONNX Runtime's errors share no other base
                    raise ModelError(
                        f"cannot load {path}: {first_line(error)}; run `reelvec export --force`"
                    ) from error
            return self._sessions[tower]
