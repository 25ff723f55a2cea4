"""The TensorRT backend: the image tower as an engine, which works on torch's tensors and stream."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import tensorrt as trt
import torch

from reelvec.models.model import CACHE_VERSION, EmbeddingModel, cached_folder
from reelvec.models.names import digest_of
from reelvec.progress import Progress
from reelvec.runtimes import Backend
from reelvec.runtimes.exports import export_image_tower
from reelvec.runtimes.gpus import is_out_of_memory
from reelvec.system import cache_folder
from reelvec_export.tensorrt import LOGGER, BuildError, build_engine, engine_identity

_OUTPUT_TYPES = {
    trt.float32: torch.float32,
    trt.float16: torch.float16,
    trt.bfloat16: torch.bfloat16,
}


class TensorRtTower:
    """The image tower on a TensorRT engine, for batches of up to `batch_size` frames.

    Make it and call it on one stream that is not the default one, one caller at a time.
    """

    def __init__(
        self, backend: Backend, model: EmbeddingModel, batch_size: int, progress: Progress
    ) -> None:
        assert backend.gpu
        self._runtime = trt.Runtime(LOGGER)  # it must outlive the engine, and that the context
        self._engine = self._load_engine(backend, model, batch_size, progress)
        self._context = self._engine.create_execution_context()
        if self._context is None:
            raise MemoryError(f"TensorRT is out of memory: {LOGGER.take_errors()}")
        self._input = self._tensor_name(trt.TensorIOMode.INPUT)
        self._output = self._tensor_name(trt.TensorIOMode.OUTPUT)
        self._output_type = _OUTPUT_TYPES[self._engine.get_tensor_dtype(self._output)]
        # TensorRT wants addresses aligned to 256 bytes, which a slice of a batch may not be.
        shape = _batch_shape(model, batch_size)
        self._aligned_pixels = torch.empty(shape, dtype=torch.uint8, device=backend.gpu.device)

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        context = self._context
        pixels = self._aligned_pixels[: len(pixels)].copy_(pixels)
        _check(context.set_input_shape(self._input, tuple(pixels.shape)))
        shape = tuple(context.get_tensor_shape(self._output))
        vectors = pixels.new_empty(shape, dtype=self._output_type)
        _check(context.set_tensor_address(self._input, pixels.data_ptr()))
        _check(context.set_tensor_address(self._output, vectors.data_ptr()))
        _check(context.execute_async_v3(torch.cuda.current_stream().cuda_stream))
        return vectors.float()

    def _load_engine(
        self, backend: Backend, model: EmbeddingModel, batch_size: int, progress: Progress
    ) -> Any:
        """Load the cached engine. If TensorRT refuses it, build it again and try once more."""
        for rebuild in (False, True):
            data = engine_file(backend, model, batch_size, progress, rebuild).read_bytes()
            engine = self._runtime.deserialize_cuda_engine(data)
            if engine is not None:
                return engine
            error = RuntimeError(f"TensorRT cannot load its engine: {LOGGER.take_errors()}")
            if is_out_of_memory(error):  # then the file is not at fault
                break
        raise error

    def _tensor_name(self, mode: Any) -> str:
        """Return the name of the engine's one input, or of its one output."""
        engine = self._engine
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        return str(next(name for name in names if engine.get_tensor_mode(name) == mode))


def engine_file(
    backend: Backend,
    model: EmbeddingModel,
    batch_size: int,
    progress: Progress,
    force: bool = False,
) -> Path:
    """Return the cached engine, after building it on the current GPU if there is none."""
    assert backend.gpu
    source = Path(backend.image_onnx or export_image_tower(model, backend.precision, progress))
    shape = _batch_shape(model, batch_size)
    platform = [trt.__version__, asdict(replace(backend.gpu, index=0))]
    timings = cache_folder() / CACHE_VERSION / "tensorrt" / f"{digest_of(platform)}.timings"

    def build(folder: Path) -> None:
        with progress.stage("Building a TensorRT engine (once)", 1, "engine") as advance:
            try:
                (folder / "image.engine").write_bytes(build_engine(source, shape, timings))
            except BuildError as error:
                raise RuntimeError(f"TensorRT cannot build {source}: {error}") from error
            advance(1)

    key = digest_of([platform, engine_identity(source, shape)])
    return cached_folder("tensorrt", key, build, force) / "image.engine"


def _batch_shape(model: EmbeddingModel, batch_size: int) -> tuple[int, int, int, int]:
    return batch_size, model.card.preprocess.height, model.card.preprocess.width, 3


def _check(succeeded: bool) -> None:
    if not succeeded:
        raise RuntimeError(f"TensorRT refused a batch: {LOGGER.take_errors()}")
