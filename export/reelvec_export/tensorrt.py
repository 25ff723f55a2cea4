"""Building a TensorRT 11 engine from an ONNX file that has one batched uint8 input.

Networks are strongly typed, so the precision is the file's, be it fp16 or FP8 and INT8 Q/DQ nodes.
"""

from pathlib import Path
from typing import Any

import tensorrt as trt
from filelock import FileLock

from reelvec_export.onnx import onnx_digest

_WORKSPACE_BYTES = 4 << 30


class BuildError(Exception):
    """TensorRT gave no engine. The message says why."""


class _ErrorCollector(trt.ILogger):  # type: ignore[misc]
    """A logger that keeps errors. A TensorRT call that fails gives its cause only to the logger."""

    def __init__(self) -> None:
        super().__init__()
        self._errors: list[str] = []

    def log(self, severity: Any, message: str) -> None:
        if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
            self._errors.append(" ".join(message.split()))

    def take_errors(self) -> str:
        """Return and forget all the errors: the cause, such as a full GPU, is seldom the last."""
        errors = self._errors
        self._errors = []
        return "; ".join(dict.fromkeys(errors)) or "it gave no reason"


LOGGER = _ErrorCollector()  # TensorRT keeps the first logger that a process gives it


def engine_identity(source: Path, shape: tuple[int, ...]) -> list[object]:
    """Return all that decides an engine, besides the GPU and TensorRT's version."""
    return [onnx_digest(source), shape, _WORKSPACE_BYTES]


def build_engine(source: Path, shape: tuple[int, ...], timings: Path) -> bytes:
    """Return a serialised engine for inputs of `shape`, and for any smaller batch.

    `timings` is the file of kernel timings that all builds for one kind of GPU share.
    """
    builder = trt.Builder(LOGGER)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, LOGGER)  # it holds the weights until the build is done
    if not parser.parse_from_file(str(source)):
        raise BuildError(parser.get_error(0).desc() if parser.num_errors else LOGGER.take_errors())
    item_shape = shape[1:]
    input_name = _checked_input_name(network, item_shape)

    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, _WORKSPACE_BYTES)
    profile = builder.create_optimization_profile()
    profile.set_shape(input_name, (1, *item_shape), shape, shape)  # least, usual and most
    if config.add_optimization_profile(profile) < 0:
        raise BuildError(LOGGER.take_errors())

    with FileLock(f"{timings}.lock"):  # builds on one GPU would also disturb each other's timings
        timing_cache = _attach_timing_cache(config, timings)
        engine = builder.build_serialized_network(network, config)
        errors = LOGGER.take_errors()  # a good build has some too, for tactics that it left out
        if engine is None:
            raise BuildError(errors)
        draft = timings.with_suffix(".partial")
        draft.write_bytes(timing_cache.serialize())
        draft.replace(timings)
    return bytes(engine)


def _checked_input_name(network: Any, item_shape: tuple[int, ...]) -> Any:
    """Return the name of the network's input, or raise unless it takes batches of such items."""
    if network.num_inputs == 1 and network.num_outputs == 1:
        tensor = network.get_input(0)
        if tensor.dtype == trt.uint8 and tuple(tensor.shape) == (-1, *item_shape):
            return tensor.name
    wanted = ", ".join(map(str, ("N", *item_shape)))
    raise BuildError(f"it must have one output and one input, uint8 [{wanted}]")


def _attach_timing_cache(config: Any, timings: Path) -> Any:
    """Give a build the saved timings, or an empty cache if they are missing or damaged."""
    cache = config.create_timing_cache(timings.read_bytes() if timings.exists() else b"")
    if cache is None or not config.set_timing_cache(cache, ignore_mismatch=False):
        cache = config.create_timing_cache(b"")
        config.set_timing_cache(cache, ignore_mismatch=False)
    return cache
