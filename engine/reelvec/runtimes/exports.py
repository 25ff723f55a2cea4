"""A model's towers as cached ONNX files, each checked against torch in fp32."""

import gc
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import ModelError, first_line
from reelvec.models.model import Model, cached
from reelvec.models.names import digest_of
from reelvec.progress import Progress
from reelvec.runtimes.base import Precision

if TYPE_CHECKING:
    from torch.nn import Module


def export_towers(model: Model, progress: Progress, force: bool = False, only: str = "") -> Path:
    """Return the folder of image.onnx and text.onnx, in fp32. `only` names the one to be read."""

    def export(folder: Path) -> None:
        from reelvec.models import probes

        loaded = model.load()
        with progress.stage("Exporting to ONNX (once)", 2, "towers") as advance:
            _export(model, loaded.image_tower, _pixels(model), folder / "image.onnx")
            advance(1)
            ids = loaded.own_tokenize(probes.TEXTS[:7])
            _export(model, loaded.text_tower, ids, folder / "text.onnx")
            advance(1)

    key = digest_of([model.card.recipe, model.card.text.length])
    folder = cached("onnx", key, export, force, only)
    model.unload()
    return folder


def export_image_tower(model: Model, precision: Precision, progress: Progress) -> Path:
    """Return an image.onnx. At any precision it takes uint8 and gives float32."""
    if precision == "fp32":
        return export_towers(model, progress, only="image") / "image.onnx"

    def export(folder: Path) -> None:
        loaded = model.load()
        with progress.stage(f"Exporting to {precision} ONNX (once)", 1, "tower") as advance:
            half, _ = loaded.placed("cpu", precision)
            _export(model, half, _pixels(model), folder / "image.onnx", loaded.image_tower)
            advance(1)

    return cached("onnx", digest_of([model.card.recipe, precision]), export) / "image.onnx"


def _pixels(model: Model) -> NDArray[np.uint8]:
    from reelvec.models import probes

    return np.stack([model.card.preprocess.apply(probes.picture(seed)) for seed in range(5)])


def _export(
    model: Model, tower: "Module", inputs: NDArray[Any], path: Path, full: "Module | None" = None
) -> None:
    from reelvec.machine import usable_cores
    from reelvec.runtimes._onnxruntime import Session
    from reelvec_export.onnx import export_onnx
    from reelvec_export.parity import ParityError

    try:
        export_onnx(tower, inputs, path, partial(Session, threads=usable_cores()), full)
    except OSError:
        raise
    except Exception as error:
        if full and isinstance(error, ParityError):
            raise  # a verdict on the precision
        raise ModelError(
            f"cannot export the {path.stem} tower of {model.name!r} to ONNX: "
            f"{first_line(error)}; the runtime torch needs no export"
        ) from error
    gc.collect()  # the traced graph holds a copy of the weights in a reference cycle
