"""ONNX Runtime as a backend: both towers on a CPU, and the image tower on a GPU."""

import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import ModelError
from reelvec.models.model import EmbeddingModel
from reelvec.progress import Progress
from reelvec.runtimes import Backend
from reelvec.runtimes.exports import (
    LOG_ONLY_FATAL,
    OnnxSession,
    export_image_tower,
    import_onnxruntime,
    open_export,
)
from reelvec.runtimes.padding import Padder
from reelvec.runtimes.quantised import cpu_image_graph
from reelvec.runtimes.text_tower import ExportedTextTower, TextGraph

if TYPE_CHECKING:
    from torch import Tensor


class OnnxRuntime:
    """The `Runtime` that runs both towers on ONNX Runtime's CPU provider.

    Frames run as one small single-threaded batch for each core. That beats one batch spread over
    all cores: activations stay in a core's cache, and no core waits at a barrier while a decoder
    borrows its neighbour.
    """

    batch_size = 2

    def __init__(
        self, backend: Backend, model: EmbeddingModel, cores: int, progress: Progress
    ) -> None:
        self.concurrency = cores
        self._backend = backend
        self._model = model
        self._progress = progress
        self._image_tower: OnnxSession | None = None
        self._text_tower = ExportedTextTower(model, backend.is_int8, self._load_text, progress)
        self._lock = threading.Lock()

    def load_image_tower(self) -> None:
        self._image_session()

    def encode_images(self, *parts: NDArray[np.uint8]) -> NDArray[np.float32]:
        return self._image_session()(np.concatenate(parts))

    def encode_tokens(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        return self._text_tower(ids)

    def _image_session(self) -> OnnxSession:
        with self._lock:
            if self._image_tower is None:
                path = cpu_image_graph(self._model, self._backend, self._progress)
                self._image_tower = open_export(path, threads=1, quick_start=False)
            return self._image_tower

    def _load_text(self, path: Path) -> TextGraph:
        session = open_export(path, self.concurrency, self._backend.quick_start)
        return lambda feed: session.outputs(feed)[0]


class OnnxTower:
    """The image tower on ONNX Runtime's CUDA provider, which works in place on torch's tensors.

    It takes batches of up to `batch_size` frames, and pads them. Make it and call it on one stream,
    one caller at a time.
    """

    def __init__(
        self, backend: Backend, model: EmbeddingModel, batch_size: int, progress: Progress
    ) -> None:
        import torch

        assert backend.gpu
        onnxruntime = import_onnxruntime()
        path = export_image_tower(model, backend.precision, progress)
        provider, provider_settings = _cuda_provider(backend.gpu.index)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = LOG_ONLY_FATAL
        self._gpu_index = backend.gpu.index
        self._dimension = model.card.dimension
        try:
            self._session = onnxruntime.InferenceSession(
                path, options, [(provider, provider_settings)], enable_fallback=False
            )
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise RuntimeError(str(error)) from error  # whole: "out of memory" comes at its end
        # Whatever keeps it from the GPU, ONNX Runtime carries on with the CPU and says nothing.
        if self._session.get_providers()[0] != provider:
            raise ModelError(
                f"ONNX Runtime cannot start its {provider}: it needs the gpu extra in place of the "
                "cpu extra, and a driver for its CUDA version"
            )
        shape = (batch_size, model.card.preprocess.height, model.card.preprocess.width, 3)
        self._padder = Padder(torch.zeros(shape, dtype=torch.uint8, device=backend.gpu.device))

    def __call__(self, pixels: "Tensor") -> "Tensor":
        import torch

        padded = self._padder.pad(pixels)
        vectors = padded.new_empty((len(padded), self._dimension), dtype=torch.float32)
        device = (padded.device.type, self._gpu_index)
        binding = self._session.io_binding()
        binding.bind_input("input", *device, np.uint8, padded.shape, padded.data_ptr())
        binding.bind_output("vectors", *device, np.float32, vectors.shape, vectors.data_ptr())
        self._session.run_with_iobinding(binding)
        return vectors[: len(pixels)]


def _cuda_provider(gpu_index: int) -> tuple[str, dict[str, Any]]:
    """Return the provider's name, and its settings, which put it on torch's current stream."""
    import torch

    stream = torch.cuda.current_stream().cuda_stream
    return "CUDAExecutionProvider", {
        "device_id": gpu_index,
        "user_compute_stream": str(stream),
        "cudnn_conv_algo_search": "HEURISTIC",  # by default it times every algorithm at each size
    }
