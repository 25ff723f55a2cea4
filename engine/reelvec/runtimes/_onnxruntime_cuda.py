"""The image tower on ONNX Runtime's CUDA provider, bound to torch's tensors and stream."""

from typing import Any

import numpy as np
import onnxruntime
import torch

from reelvec.errors import ModelError
from reelvec.models.model import Model
from reelvec.progress import Progress
from reelvec.runtimes.base import Backend
from reelvec.runtimes.exports import export_image_tower


class OnnxTower:
    """Make it and call it on one stream."""

    def __init__(self, backend: Backend, model: Model, progress: Progress) -> None:
        assert backend.gpu
        path = export_image_tower(model, backend.precision, progress)
        name, settings = provider(backend.gpu.index)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # errors are raised as well
        self._dimension = model.card.dimension
        try:
            self._session = onnxruntime.InferenceSession(
                path, options, [(name, settings)], enable_fallback=False
            )
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise RuntimeError(str(error)) from error  # whole: "out of memory" comes at its end
        # Whatever keeps it from the GPU, ONNX Runtime carries on with the CPU and says nothing.
        if self._session.get_providers()[0] != name:
            raise ModelError(
                f"ONNX Runtime cannot start its {name}: it needs the gpu extra in place of the "
                "cpu extra, and a driver for its CUDA version"
            )

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        pixels = pixels.contiguous()
        vectors = pixels.new_empty((len(pixels), self._dimension), dtype=torch.float32)
        place, binding = (pixels.device.type, pixels.device.index or 0), self._session.io_binding()
        binding.bind_input("input", *place, np.uint8, pixels.shape, pixels.data_ptr())
        binding.bind_output("vectors", *place, np.float32, vectors.shape, vectors.data_ptr())
        self._session.run_with_iobinding(binding)
        return vectors


def provider(gpu_index: int | None) -> tuple[str, dict[str, Any]]:
    if gpu_index is None:
        return "CPUExecutionProvider", {}
    stream = torch.cuda.current_stream().cuda_stream
    return "CUDAExecutionProvider", {"device_id": gpu_index, "user_compute_stream": str(stream)}
