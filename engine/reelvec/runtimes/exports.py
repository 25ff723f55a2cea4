"""A model's towers as ONNX files, and the sessions of ONNX Runtime that run them on a CPU.

The towers are exported once, into the model cache, and only if ONNX Runtime then gives torch's
vectors. OpenVINO and TensorRT start from the same files. Importing this module imports neither
torch nor ONNX Runtime, so that a cached export can be found without them.
"""

import gc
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
from reelvec.runtimes import Precision
from reelvec.system import usable_cores
from reelvec_export import ParityError, check_parity

if TYPE_CHECKING:
    from torch.nn import Module

LOG_ONLY_FATAL = 4  # errors are raised as well
_TOKEN_TABLE = "text.onnx.tokens"
_GRAPH_WITHOUT_TABLE = "text.rows.onnx"
_ROW_CHECKSUMS = "text.rows.npy"
# By the towers that are wanted, how the names start of the files that need not be checked whole.
_UNCHECKED = {
    "both": (),
    "image": ("text",),
    "text": ("image", _TOKEN_TABLE),
    "table": ("image", "text.onnx"),
}


def export_towers(
    model: EmbeddingModel, progress: Progress, force: bool = False, towers: str = "both"
) -> Path:
    """Return the folder of image.onnx and text.onnx in fp32, after exporting them if need be.

    `towers` is "image", "text" or "table" if just that will be read, which spares checking the
    rest. The token table is then not checked either, since `TokenTable` checks what it reads.
    """
    if model.exported:
        return model.exported.checked_folder(_UNCHECKED[towers])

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
    """Write the files with which a `TokenTable` looks up rows, and check them on some texts."""
    from reelvec_export.onnx import write_graph_without_table

    write_graph_without_table(folder / "text.onnx", folder / _GRAPH_WITHOUT_TABLE)
    table = np.load(folder / _TOKEN_TABLE, mmap_mode="r")
    np.save(folder / _ROW_CHECKSUMS, _row_checksums(table))
    want = OnnxSession(folder / "text.onnx", quick_start=True)(ids)
    session = OnnxSession(text_graph(folder), quick_start=True)
    check_parity(session.outputs(TokenTable(folder).feed(ids))[0], want)


def _row_checksums(rows: NDArray[np.float32]) -> NDArray[np.uint64]:
    return np.array([xxh3_64_intdigest(row.tobytes()) for row in np.asarray(rows)], np.uint64)


class OnnxSession:
    """One ONNX file, loaded for the CPU. Threads may call it at once, and share its weights."""

    def __init__(self, path: Path, threads: int = 1, quick_start: bool = False) -> None:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = LOG_ONLY_FATAL
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Repacking the weights for faster products is nine tenths of the time that loading takes.
        options.add_session_config_entry("session.disable_prepacking", "1" if quick_start else "0")
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def __call__(self, batch: NDArray[Any], **others: NDArray[Any]) -> NDArray[np.float32]:
        return self.outputs({"input": batch, **others})[0]

    def outputs(self, feed: dict[str, NDArray[Any]]) -> list[NDArray[np.float32]]:
        """Return all of the graph's outputs, for its inputs by name."""
        outputs: list[NDArray[np.float32]] = self._session.run(None, feed)
        return outputs


def open_export(path: Path, threads: int, quick_start: bool) -> OnnxSession:
    try:
        return OnnxSession(path, threads, quick_start)
    except Exception as error:  # ONNX Runtime's errors share no other base
        raise unloadable_export(path, error) from error


class DamagedTable(ModelError):
    """A token table's file is not as it was exported."""


def text_graph(folder: Path) -> Path:
    """Return the text tower of an export that takes the inputs of `TokenTable.feed`."""
    without_table = folder / _GRAPH_WITHOUT_TABLE
    return without_table if without_table.exists() else folder / "text.onnx"


class TokenTable:
    """An exported text tower's token table, of which only the rows in use are read and checked.

    SigLIP2's table takes 786 MB, and a text needs a few rows. So the rows are looked up here, each
    is compared with its own checksum, and they are given to a graph that lacks the table. In an
    export with no such graph, the table is among the other weights.
    """

    def __init__(self, folder: Path) -> None:
        self._table_path = folder / _TOKEN_TABLE
        self._looks_up_rows = (folder / _GRAPH_WITHOUT_TABLE).exists()
        if self._looks_up_rows:
            self._checksums = np.load(folder / _ROW_CHECKSUMS)

    def feed(self, ids: NDArray[np.int64]) -> dict[str, NDArray[Any]]:
        """Return the inputs of `text_graph` for padded token ids."""
        if not self._looks_up_rows:
            return {"input": ids}
        tokens, places = np.unique(ids, return_inverse=True)
        rows = self._read_rows(tokens)
        return {"input": ids, "rows": rows[places.reshape(ids.shape)]}

    def _read_rows(self, tokens: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return the table's rows of some tokens, or raise `DamagedTable`."""
        try:
            # It is mapped for each call: a map that stays would keep every page that it touched.
            rows: NDArray[np.float32] = np.load(self._table_path, mmap_mode="r")[tokens]
        except Exception as error:  # NumPy raises many kinds for a damaged header
            raise DamagedTable(f"cannot read {self._table_path}: {first_line(error)}") from error
        is_unchanged = np.array_equal(_row_checksums(rows), self._checksums[tokens])
        if not is_unchanged or rows.dtype != np.float32:
            raise DamagedTable(f"{self._table_path} has changed since it was exported")
        return rows


def import_onnxruntime() -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime
