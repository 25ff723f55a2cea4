"""A model's towers as ONNX files, and ONNX Runtime as a backend that runs them.

The towers are exported once, into the model cache, and only if ONNX Runtime then gives torch's
vectors. OpenVINO and TensorRT start from the same files. Importing this module imports neither
torch nor ONNX Runtime, so that a cached export can be found without them.
"""

import gc
import threading
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from reelvec.errors import ModelError, first_line
from reelvec.models.model import EmbeddingModel, cached_folder
from reelvec.models.names import digest_of
from reelvec.progress import Progress
from reelvec.runtimes import Backend, Precision
from reelvec.system import usable_cores
from reelvec_export import ParityError, check_parity

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

_LOG_ONLY_FATAL = 4  # errors are raised as well
_TOKEN_TABLE = "text.onnx.tokens"
_GRAPH_WITHOUT_TABLE = "text.rows.onnx"
_ROW_CHECKSUMS = "text.rows.npy"
# By the towers that are wanted, how the names start of the files that need not be checked whole.
_UNCHECKED = {"both": (), "image": ("text",), "text": ("image", _TOKEN_TABLE)}


def export_towers(
    model: EmbeddingModel, progress: Progress, force: bool = False, towers: str = "both"
) -> Path:
    """Return the folder of image.onnx and text.onnx in fp32, after exporting them if need be.

    `towers` is "image" or "text" if just that one will be read, which spares checking the other.
    With "text" the token table is not checked either, since `_TextSession` checks what it reads.
    """

    def export(folder: Path) -> None:
        from reelvec.models import probes

        loaded = model.load()
        with progress.stage("Exporting to ONNX (once)", 2, "towers") as advance:
            _export_tower(model, loaded.image_tower, _probe_pixels(model), folder / "image.onnx")
            advance(1)
            ids = loaded.original_tokenize(probes.TEXTS[:7])
            _export_tower(model, loaded.text_tower, ids, folder / "text.onnx")
            advance(1)

    key = digest_of([model.card.recipe, model.card.text.length])
    folder = cached_folder("onnx", key, export, force, _UNCHECKED[towers])
    model.unload()
    return folder


def export_image_tower(model: EmbeddingModel, precision: Precision, progress: Progress) -> Path:
    """Return an image.onnx with weights at a precision. It takes uint8 and gives float32."""
    if precision == "fp32":
        return export_towers(model, progress, towers="image") / "image.onnx"

    def export(folder: Path) -> None:
        loaded = model.load()
        with progress.stage(f"Exporting to {precision} ONNX (once)", 1, "tower") as advance:
            tower = loaded.copy_towers("cpu", precision).image
            path = folder / "image.onnx"
            _export_tower(model, tower, _probe_pixels(model), path, original=loaded.image_tower)
            advance(1)

    key = digest_of([model.card.recipe, precision])
    return cached_folder("onnx", key, export) / "image.onnx"


def unloadable_export(path: Path, error: Exception) -> ModelError:
    """Return the error for an exported file that a runtime cannot load."""
    return ModelError(f"cannot load {path}: {first_line(error)}; run `reelvec export --force`")


def _probe_pixels(model: EmbeddingModel) -> NDArray[np.uint8]:
    from reelvec.models import probes

    return np.stack([model.card.preprocess.apply(probes.picture(seed)) for seed in range(5)])


def _export_tower(
    model: EmbeddingModel,
    tower: "Module",
    inputs: NDArray[Any],
    path: Path,
    original: "Module | None" = None,
) -> None:
    """Export and check one tower. `original` is the fp32 tower of one in half precision."""
    from reelvec_export.onnx import export_onnx

    load = partial(OnnxSession, threads=usable_cores())
    table_path = path.with_name(_TOKEN_TABLE) if path.stem == "text" else None
    try:
        export_onnx(tower, inputs, path, load, original, table_path)
        if table_path and table_path.exists():
            _prepare_row_lookup(path.parent, inputs[:2])
    except OSError:
        raise  # the cache reports it
    except Exception as error:
        if original and isinstance(error, ParityError):
            raise  # a verdict on the precision
        raise ModelError(
            f"cannot export the {path.stem} tower of {model.name!r} to ONNX: "
            f"{first_line(error)}; the runtime torch needs no export"
        ) from error
    gc.collect()  # the traced graph holds a copy of the weights in a reference cycle


def _prepare_row_lookup(folder: Path, ids: NDArray[np.int64]) -> None:
    """Write the files with which a `_TextSession` looks up rows, and check it on some texts."""
    from reelvec_export.onnx import write_graph_without_table

    write_graph_without_table(folder / "text.onnx", folder / _GRAPH_WITHOUT_TABLE)
    table = np.load(folder / _TOKEN_TABLE, mmap_mode="r")
    np.save(folder / _ROW_CHECKSUMS, _row_checksums(table))
    want = OnnxSession(folder / "text.onnx", quick_start=True)(ids)
    check_parity(_TextSession(folder, threads=1, quick_start=True)(ids), want)


def _row_checksums(rows: NDArray[np.float32]) -> NDArray[np.uint64]:
    return np.array([xxh3_64_intdigest(row.tobytes()) for row in np.asarray(rows)], np.uint64)


class OnnxSession:
    """One ONNX file, loaded for the CPU. Threads may call it at once, and share its weights."""

    def __init__(self, path: Path, threads: int = 1, quick_start: bool = False) -> None:
        onnxruntime = _import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _LOG_ONLY_FATAL
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Repacking the weights for faster products is nine tenths of the time that loading takes.
        options.add_session_config_entry("session.disable_prepacking", "1" if quick_start else "0")
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def __call__(self, batch: NDArray[Any], **others: NDArray[Any]) -> NDArray[np.float32]:
        vectors: NDArray[np.float32] = self._session.run(None, {"input": batch, **others})[0]
        return vectors


def _open_export(path: Path, threads: int, quick_start: bool) -> OnnxSession:
    try:
        return OnnxSession(path, threads, quick_start)
    except Exception as error:  # ONNX Runtime's errors share no other base
        raise unloadable_export(path, error) from error


class _DamagedTable(ModelError):
    """A token table's file is not as it was exported."""


class _TextSession:
    """An exported text tower, of whose token table only the rows in use are read and checked.

    SigLIP2's table takes 786 MB, and a text needs a few rows. So the rows are looked up here, each
    is compared with its own checksum, and they are given to a graph that lacks the table. In an
    export with no such graph, such as an earlier version's, the table is among the other weights.
    """

    def __init__(self, folder: Path, threads: int, quick_start: bool) -> None:
        self._table_path = folder / _TOKEN_TABLE
        self._looks_up_rows = (folder / _GRAPH_WITHOUT_TABLE).exists()
        graph_name = "text.onnx"
        if self._looks_up_rows:
            graph_name = _GRAPH_WITHOUT_TABLE
            self._checksums = np.load(folder / _ROW_CHECKSUMS)
        self._session = _open_export(folder / graph_name, threads, quick_start)

    def __call__(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        if not self._looks_up_rows:
            return self._session(ids)
        tokens, places = np.unique(ids, return_inverse=True)
        rows = self._read_rows(tokens)
        return self._session(ids, rows=rows[places.reshape(ids.shape)])

    def _read_rows(self, tokens: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return the table's rows of some tokens, or raise `_DamagedTable`."""
        try:
            # It is mapped for each call: a map that stays would keep every page that it touched.
            rows: NDArray[np.float32] = np.load(self._table_path, mmap_mode="r")[tokens]
        except Exception as error:  # NumPy raises many kinds for a damaged header
            raise _DamagedTable(f"cannot read {self._table_path}: {first_line(error)}") from error
        is_unchanged = np.array_equal(_row_checksums(rows), self._checksums[tokens])
        if not is_unchanged or rows.dtype != np.float32:
            raise _DamagedTable(f"{self._table_path} has changed since it was exported")
        return rows


class OnnxRuntime:
    """The `Runtime` that runs both towers on ONNX Runtime's CPU provider.

    Frames run as one small single-threaded batch for each core. That beats one batch spread over
    all cores: activations stay in a core's cache, and no core waits at a barrier while a decoder
    borrows its neighbour.
    """

    batch_size = 2

    def __init__(
        self, model: EmbeddingModel, cores: int, progress: Progress, quick_start: bool
    ) -> None:
        self.concurrency = cores
        self._model = model
        self._progress = progress
        self._quick_start = quick_start
        self._image_tower: OnnxSession | None = None
        self._text_tower: _TextSession | None = None
        self._lock = threading.Lock()

    def load_image_tower(self) -> None:
        self._image_session()

    def encode_images(self, *parts: NDArray[np.uint8]) -> NDArray[np.float32]:
        return self._image_session()(np.concatenate(parts))

    def encode_tokens(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        try:
            return self._text_session()(ids)
        except _DamagedTable:
            return self._text_session(repair=True)(ids)

    def _image_session(self) -> OnnxSession:
        with self._lock:
            if self._image_tower is None:
                path = export_image_tower(self._model, "fp32", self._progress)
                self._image_tower = _open_export(path, threads=1, quick_start=self._quick_start)
            return self._image_tower

    def _text_session(self, repair: bool = False) -> _TextSession:
        """Return the text tower. `repair` checks every file whole, and exports again if need be."""
        with self._lock:
            if self._text_tower is None or repair:
                towers = "both" if repair else "text"
                folder = export_towers(self._model, self._progress, towers=towers)
                self._text_tower = _TextSession(folder, self.concurrency, self._quick_start)
            return self._text_tower


class OnnxTower:
    """The image tower on ONNX Runtime's CUDA provider, which works in place on torch's tensors.

    Make it and call it on one stream.
    """

    def __init__(self, backend: Backend, model: EmbeddingModel, progress: Progress) -> None:
        assert backend.gpu
        onnxruntime = _import_onnxruntime()
        path = export_image_tower(model, backend.precision, progress)
        provider, provider_settings = _cuda_provider(backend.gpu.index)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _LOG_ONLY_FATAL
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

    def __call__(self, pixels: "Tensor") -> "Tensor":
        import torch

        pixels = pixels.contiguous()
        vectors = pixels.new_empty((len(pixels), self._dimension), dtype=torch.float32)
        device = (pixels.device.type, self._gpu_index)
        binding = self._session.io_binding()
        binding.bind_input("input", *device, np.uint8, pixels.shape, pixels.data_ptr())
        binding.bind_output("vectors", *device, np.float32, vectors.shape, vectors.data_ptr())
        self._session.run_with_iobinding(binding)
        return vectors


def _cuda_provider(gpu_index: int) -> tuple[str, dict[str, Any]]:
    """Return the provider's name, and the settings that put it on torch's current stream."""
    import torch

    stream = torch.cuda.current_stream().cuda_stream
    return "CUDAExecutionProvider", {"device_id": gpu_index, "user_compute_stream": str(stream)}


def _import_onnxruntime() -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime
