"""An ONNX file of one batched uint8 input to a TensorRT 11 engine.

Networks are strongly typed: precision is the file's, be it fp16 or FP8 and INT8 Q/DQ nodes.
"""

from pathlib import Path
from typing import Any

import tensorrt as trt
from filelock import FileLock

from reelvec_export.onnx import onnx_digest

_WORKSPACE_BYTES = 4 << 30


class BuildError(Exception):
    """Why TensorRT gave no engine."""


class _Logger(trt.ILogger):  # type: ignore[misc]
    """TensorRT's calls return False or None, and tell only the logger why."""

    def __init__(self) -> None:
        super().__init__()
        self._errors: list[str] = []

    def log(self, severity: Any, message: str) -> None:
        if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
            self._errors.append(" ".join(message.split()))

    def take_errors(self) -> str:
        """Return and forget them all: the cause, such as a full GPU, is seldom the last."""
        errors, self._errors = self._errors, []
        return "; ".join(dict.fromkeys(errors)) or "it gave no reason"


LOGGER = _Logger()  # TensorRT keeps the first logger that a process gives it


def engine_inputs(source: Path, shape: tuple[int, ...]) -> list[object]:
    """Return all that decides an engine, besides the GPU and TensorRT's version."""
    return [onnx_digest(source), shape, _WORKSPACE_BYTES]


def build_engine(source: Path, shape: tuple[int, ...], timings: Path) -> bytes:
    """Build for batches from 1 to `shape[0]`. `timings` is a cache that builds on one GPU share."""
    builder = trt.Builder(LOGGER)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, LOGGER)
    if not parser.parse_from_file(str(source)):
        raise BuildError(parser.get_error(0).desc() if parser.num_errors else LOGGER.take_errors())
    pixels = network.get_input(0) if (network.num_inputs, network.num_outputs) == (1, 1) else None
    if pixels is None or (pixels.dtype, tuple(pixels.shape)) != (trt.uint8, (-1, *shape[1:])):
        wanted = ", ".join(map(str, ("N", *shape[1:])))
        raise BuildError(f"it must have one output and one input, uint8 [{wanted}]")

    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, _WORKSPACE_BYTES)
    profile.set_shape(pixels.name, (1, *shape[1:]), shape, shape)
    if config.add_optimization_profile(profile) < 0:
        raise BuildError(LOGGER.take_errors())
    with FileLock(f"{timings}.lock"):  # builds on one GPU would also disturb each other's timings
        cache = config.create_timing_cache(timings.read_bytes() if timings.exists() else b"")
        if cache is None or not config.set_timing_cache(cache, ignore_mismatch=False):
            cache = config.create_timing_cache(b"")  # the saved one is damaged
            config.set_timing_cache(cache, ignore_mismatch=False)
        engine = builder.build_serialized_network(network, config)
        errors = LOGGER.take_errors()  # a good build has some too, for tactics that it left out
        if engine is None:
            raise BuildError(errors)
        draft = timings.with_suffix(".partial")
        draft.write_bytes(cache.serialize())
        draft.replace(timings)
    return bytes(engine)
