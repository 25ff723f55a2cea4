"""What the GPU backends share: streams, uploads, the text tower, and running out of memory.

They differ only in what runs the image tower.
"""

import gc
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.dlpack import from_dlpack

from reelvec.errors import ModelError, first_line
from reelvec.media.preprocess import Preprocess
from reelvec.models.model import Model
from reelvec.models.towers import TextTower
from reelvec.progress import Progress
from reelvec.runtimes.base import Backend
from reelvec.runtimes.gpus import is_out_of_memory

# RGB uint8 [N, H, W, 3] to float32 [N, D], queued on the current stream. One caller at a time.
Tower = Callable[[torch.Tensor], torch.Tensor]
BATCH_SIZE = 256


class GpuRuntime:
    """While one lane's batch is encoded, the other's is staged, uploaded and resized."""

    concurrency = 2

    def __init__(self, backend: Backend, model: Model, progress: Progress) -> None:
        assert backend.gpu
        self.batch_size = BATCH_SIZE
        self._backend, self._model, self._progress = backend, model, progress
        self._device = torch.device(backend.gpu.device)
        if self._device.type == "cuda" and not torch.cuda.is_available():
            raise ModelError(f"torch {torch.__version__} cannot use this machine's GPU or driver")
        self._api = torch.get_device_module(self._device)
        try:
            self._upload, self._compute = (self._api.Stream(self._device) for _ in range(2))
        except RuntimeError as error:  # the first call that needs memory there
            raise ModelError(f"{self._device} cannot be opened: {first_line(error)}") from error
        self._uploader = Uploader(model.card.preprocess, self._device)
        self._image_tower: Tower | None = None
        self._text_tower: TextTower | None = None
        self._lock = threading.Lock()  # of the towers, and of the order of work on `_compute`

    def load_image_tower(self) -> None:
        self._shrinking(self._load)

    def encode_images(self, *parts: Any) -> NDArray[np.float32]:
        return self._shrinking(lambda: self._encode(parts))  # type: ignore[no-any-return]

    def encode_tokens(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        def encode() -> NDArray[np.float32]:
            with self._lock, self._api.stream(self._compute):
                if self._text_tower is None:
                    towers = self._model.load().copy_towers(self._device, self._backend.precision)
                    self._text_tower = towers[1]
                batches = torch.tensor(ids, device=self._device).split(self.batch_size)
                return torch.cat([self._text_tower(batch) for batch in batches]).cpu().numpy()

        return self._shrinking(encode)  # type: ignore[no-any-return]

    def _load(self) -> None:
        with self._lock, self._api.stream(self._compute):
            self._run_tower(None)

    def _run_tower(self, pixels: torch.Tensor | None) -> list[torch.Tensor]:
        """Only here is a tower held, and under the lock: freeing old graphs would harm new ones."""
        if self._image_tower is None:
            self._image_tower = self._open_image_tower()
        return [] if pixels is None else list(map(self._image_tower, pixels.split(self.batch_size)))

    def _open_image_tower(self) -> Tower:
        backend, model, size = self._backend, self._model, self.batch_size
        if backend.runtime == "tensorrt":
            from reelvec.runtimes._tensorrt import TensorRtTower

            return TensorRtTower(backend, model, size, self._progress)
        if backend.runtime == "onnxruntime":
            from reelvec.runtimes.onnx_runtime import OnnxTower

            return OnnxTower(backend, model, self._progress)
        from reelvec.runtimes._torch_cuda import open_tower

        image_tower, self._text_tower = model.load().copy_towers(self._device, backend.precision)
        return open_tower(image_tower, backend, model.card.preprocess, size)

    def _encode(self, parts: Sequence[Any]) -> NDArray[np.float32]:
        if self._image_tower is None:
            self._load()
        with self._api.stream(self._upload):
            pixels = self._uploader.upload(parts, self.batch_size)
            uploaded = self._mark(self._upload)
        with self._lock, self._api.stream(self._compute):
            self._compute.wait_event(uploaded)
            try:
                vectors = torch.cat(self._run_tower(pixels))
                pinned = self._device.type == "cuda"
                host = torch.empty(vectors.shape, dtype=torch.float32, pin_memory=pinned)
                host.copy_(vectors, non_blocking=True)
            except BaseException:
                self._mark(self._compute).synchronize()
                raise
            done = self._mark(self._compute)
        # `parts` and `pixels` belong to other streams, so they must live until this one is done.
        done.synchronize()
        return host.numpy().copy()  # or a caller that keeps one row keeps pinned memory

    def _mark(self, stream: Any) -> Any:
        """An event that is not `blocking` spins on a core that a decoder could use."""
        event = self._api.Event(**({"blocking": True} if self._device.type == "cuda" else {}))
        event.record(stream)
        return event

    def _shrinking(self, work: Callable[[], Any]) -> Any:
        """Do `work`, and again with half the batch for as long as memory runs out."""
        # Left on GPU 0, a thread would open a context there on leaving each stream.
        with torch.cuda.device(self._device.index if self._device.type == "cuda" else -1):
            while True:
                size = self.batch_size
                try:
                    with torch.inference_mode():
                        return work()
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        cause = f"failed on {self._device}: {first_line(error)}"
                        raise ModelError(f"{self._backend.name} {cause}") from error
                    if size == 1:
                        cause = f"is out of memory even for one frame: {first_line(error)}"
                        raise ModelError(f"{self._device} {cause}") from error
                self._shrink(size)

    def _shrink(self, size: int) -> None:
        with self._lock:
            if self.batch_size == size:  # the other lane may have seen it first
                self._mark(self._compute).synchronize()
                self.batch_size, self._image_tower, self._text_tower = size // 2, None, None
            gc.collect()
            torch.cuda.empty_cache()


# MERGED: Frames from the decoders to one uint8 batch on a GPU, at the tower's size.

_RESIZED_AT_ONCE = 64  # frames, which take four times their size as floats


class Uploader:
    """Always call it on the same stream."""

    def __init__(self, preprocess: Preprocess, device: torch.device) -> None:
        self._preprocess, self._device = preprocess, device
        self._weights = lru_cache(maxsize=64)(self._make_weights)

    def upload(self, parts: Sequence[Any], batch_size: int) -> torch.Tensor:
        pieces: list[torch.Tensor] = []
        for shape, alike in groupby(parts, lambda p: isinstance(p, np.ndarray) and p.shape[1:]):
            if not shape:
                pieces += map(from_dlpack, alike)
                continue
            arrays, pinned = list(alike), self._device.type == "cuda"
            count = sum(map(len, arrays))
            staging = torch.empty((count, *shape), dtype=torch.uint8, pin_memory=pinned)
            np.concatenate(arrays, out=staging.numpy())
            frames = staging.to(self._device, non_blocking=True)
            if shape[:2] == (self._preprocess.height, self._preprocess.width):
                pieces.append(frames)
            else:
                pieces += map(self._resize, frames.split(min(batch_size, _RESIZED_AT_ONCE)))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def _resize(self, frames: torch.Tensor) -> torch.Tensor:
        """Halves round up, as in Pillow."""
        across, down, across_first = self._weights(frames.shape[2], frames.shape[1])
        if torch.backends.cuda.matmul.fp32_precision == "tf32":  # the calling program's choice
            across, down = across.double(), down.double()
        planes = frames.permute(0, 3, 1, 2).to(down.dtype, memory_format=torch.contiguous_format)
        for is_across in (across_first, not across_first):
            planes = planes @ across if is_across else down @ planes
            planes.add_(0.5).floor_().clamp_(0, 255)
        return planes.permute(0, 2, 3, 1).to(torch.uint8, memory_format=torch.contiguous_format)

    def _make_weights(self, width: int, height: int) -> tuple[torch.Tensor, torch.Tensor, bool]:
        across, down, across_first = self._preprocess.weights(width, height)
        device = self._device
        return torch.tensor(across, device=device), torch.tensor(down, device=device), across_first
