"""The runtime of every GPU backend: streams, uploads, the text tower, and running out of memory.

The backends differ only in what runs the image tower: torch, ONNX Runtime or TensorRT.
"""

import gc
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.dlpack import from_dlpack

from reelvec.errors import ModelError, first_line
from reelvec.media.preprocess import Preprocess
from reelvec.models.model import EmbeddingModel
from reelvec.models.towers import TextTower
from reelvec.progress import Progress
from reelvec.runtimes import Backend
from reelvec.runtimes.gpus import is_out_of_memory

BATCH_SIZE = 256
_RESIZED_AT_ONCE = 64  # frames, which take four times their size as floats

# RGB uint8 [N, H, W, 3] to float32 [N, D], queued on the current stream. One caller at a time.
_RunImageTower = Callable[[torch.Tensor], torch.Tensor]
_Result = TypeVar("_Result")


class GpuRuntime:
    """The `Runtime` of a model on one GPU.

    Two threads call it at once. While one's batch is encoded on the compute stream, the other's is
    uploaded and resized on the upload stream. When memory runs out, the batch size is halved and
    the towers are made again.
    """

    concurrency = 2

    def __init__(self, backend: Backend, model: EmbeddingModel, progress: Progress) -> None:
        assert backend.gpu
        self.batch_size = BATCH_SIZE
        self._backend = backend
        self._model = model
        self._progress = progress
        self._device = torch.device(backend.gpu.device)
        if not torch.cuda.is_available():
            raise ModelError(f"torch {torch.__version__} cannot use this machine's GPU or driver")
        try:
            self._upload_stream = torch.cuda.Stream(self._device)
            self._compute_stream = torch.cuda.Stream(self._device)
        except RuntimeError as error:  # the first call that needs memory there
            raise ModelError(f"{self._device} cannot be opened: {first_line(error)}") from error
        self._uploader = Uploader(model.card.preprocess, self._device)
        self._image_tower: _RunImageTower | None = None
        self._text_tower: TextTower | None = None
        self._lock = threading.Lock()  # of the towers, and the order of work on the compute stream

    def load_image_tower(self) -> None:
        self._retry_with_smaller_batches(self._load)

    def encode_images(self, *parts: Any) -> NDArray[np.float32]:
        return self._retry_with_smaller_batches(lambda: self._encode_images(parts))

    def encode_tokens(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        return self._retry_with_smaller_batches(lambda: self._encode_tokens(ids))

    def _load(self) -> None:
        with self._lock, torch.cuda.stream(self._compute_stream):
            self._ensure_image_tower()

    def _encode_images(self, parts: Sequence[Any]) -> NDArray[np.float32]:
        if self._image_tower is None:
            self._load()
        with torch.cuda.stream(self._upload_stream):
            pixels = self._uploader.upload(parts, self.batch_size)
            uploaded = _record_event(self._upload_stream)
        with self._lock, torch.cuda.stream(self._compute_stream):
            self._compute_stream.wait_event(uploaded)
            try:
                vectors = self._run_image_tower(pixels)
                on_host = torch.empty(vectors.shape, dtype=torch.float32, pin_memory=True)
                on_host.copy_(vectors, non_blocking=True)
            except BaseException:
                _record_event(self._compute_stream).synchronize()
                raise
            done = _record_event(self._compute_stream)
        # `parts` and `pixels` belong to other streams, so they must live until this one is done.
        done.synchronize()
        return on_host.numpy().copy()  # or a caller that keeps one row keeps pinned memory

    def _encode_tokens(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        with self._lock, torch.cuda.stream(self._compute_stream):
            if self._text_tower is None:
                towers = self._model.load().copy_towers(self._device, self._backend.precision)
                self._text_tower = towers.text
            batches = torch.tensor(ids, device=self._device).split(self.batch_size)
            return torch.cat([self._text_tower(batch) for batch in batches]).cpu().numpy()

    def _run_image_tower(self, pixels: torch.Tensor) -> torch.Tensor:
        """Return the vectors of uploaded frames, a batch at a time. Call it under the lock.

        No reference to a tower may outlive the lock: old CUDA graphs that were freed later would
        harm the new ones.
        """
        self._ensure_image_tower()
        assert self._image_tower is not None
        return torch.cat([self._image_tower(batch) for batch in pixels.split(self.batch_size)])

    def _ensure_image_tower(self) -> None:
        if self._image_tower is None:
            self._image_tower = self._open_image_tower()

    def _open_image_tower(self) -> _RunImageTower:
        backend = self._backend
        if backend.runtime == "tensorrt":
            from reelvec.runtimes._tensorrt import TensorRtTower

            return TensorRtTower(backend, self._model, self.batch_size, self._progress)
        if backend.runtime == "onnxruntime":
            from reelvec.runtimes.onnx_runtime import OnnxTower

            return OnnxTower(backend, self._model, self.batch_size, self._progress)
        from reelvec.runtimes._torch_cuda import open_tower

        towers = self._model.load().copy_towers(self._device, backend.precision)
        self._text_tower = towers.text  # so that the GPU holds the network only once
        return open_tower(towers.image, backend, self._model.card.preprocess, self.batch_size)

    def _retry_with_smaller_batches(self, work: Callable[[], _Result]) -> _Result:
        """Do `work`, and again with half the batch size for as long as memory runs out."""
        # Left on GPU 0, a thread would open a context there on leaving each stream.
        with torch.cuda.device(self._device.index):
            while True:
                batch_size = self.batch_size
                try:
                    with torch.inference_mode():
                        return work()
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        cause = f"failed on {self._device}: {first_line(error)}"
                        raise ModelError(f"{self._backend.name} {cause}") from error
                    if batch_size == 1:
                        cause = f"is out of memory even for one frame: {first_line(error)}"
                        raise ModelError(f"{self._device} {cause}") from error
                # Not in the handler, whose traceback still holds the memory of the failed work.
                self._halve_batch_size(batch_size)

    def _halve_batch_size(self, failed_size: int) -> None:
        with self._lock:
            if self.batch_size == failed_size:  # or the other thread has halved it already
                _record_event(self._compute_stream).synchronize()
                self.batch_size = failed_size // 2
                self._image_tower = None
                self._text_tower = None
            gc.collect()
            torch.cuda.empty_cache()


def _record_event(stream: torch.cuda.Stream) -> torch.cuda.Event:
    """Mark the end of the work that is queued on a stream so far."""
    # Waiting for an event that is not `blocking` spins on a core that a decoder could use.
    event = torch.cuda.Event(blocking=True)
    event.record(stream)
    return event


class Uploader:
    """Gathers decoded frames into one uint8 batch on a GPU, at the image tower's size.

    Always call it on the same stream.
    """

    def __init__(self, preprocess: Preprocess, device: torch.device) -> None:
        self._preprocess = preprocess
        self._device = device
        self._resize_weights = lru_cache(maxsize=64)(self._upload_resize_weights)

    def upload(self, parts: Sequence[Any], batch_size: int) -> torch.Tensor:
        """Return the frames of the parts that `Runtime.encode_images` takes, as [N, H, W, 3]."""
        tower_size = (self._preprocess.height, self._preprocess.width)
        pieces: list[torch.Tensor] = []
        for frame_shape, alike in groupby(parts, _host_frame_shape):
            if frame_shape is None:
                pieces += map(from_dlpack, alike)
                continue
            frames = self._copy_to_gpu(list(alike), frame_shape)
            if frame_shape[:2] == tower_size:
                pieces.append(frames)
            else:
                pieces += map(self._resize, frames.split(min(batch_size, _RESIZED_AT_ONCE)))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def _copy_to_gpu(
        self, arrays: list[NDArray[np.uint8]], frame_shape: tuple[int, ...]
    ) -> torch.Tensor:
        """Join arrays in pinned memory, from which one copy goes on without the CPU."""
        count = sum(map(len, arrays))
        staging = torch.empty((count, *frame_shape), dtype=torch.uint8, pin_memory=True)
        np.concatenate(arrays, out=staging.numpy())
        return staging.to(self._device, non_blocking=True)

    def _resize(self, frames: torch.Tensor) -> torch.Tensor:
        """Resize and crop as Pillow does: one axis at a time, with halves rounded up after each."""
        _, height, width, _ = frames.shape
        across, down, across_first = self._resize_weights(width, height)
        if torch.backends.cuda.matmul.fp32_precision == "tf32":  # the calling program's choice
            across = across.double()
            down = down.double()
        planes = frames.permute(0, 3, 1, 2).to(down.dtype, memory_format=torch.contiguous_format)
        for is_across in (across_first, not across_first):
            planes = planes @ across if is_across else down @ planes
            planes.add_(0.5).floor_().clamp_(0, 255)
        return planes.permute(0, 2, 3, 1).to(torch.uint8, memory_format=torch.contiguous_format)

    def _upload_resize_weights(
        self, width: int, height: int
    ) -> tuple[torch.Tensor, torch.Tensor, bool]:
        """Return `Preprocess.weights` for frames of this size, with its matrices on the GPU."""
        across, down, across_first = self._preprocess.weights(width, height)
        device = self._device
        return torch.tensor(across, device=device), torch.tensor(down, device=device), across_first


def _host_frame_shape(part: Any) -> tuple[int, ...] | None:
    """Return the (H, W, 3) of frames in the host's memory, or None for those on the GPU already."""
    return part.shape[1:] if isinstance(part, np.ndarray) else None
