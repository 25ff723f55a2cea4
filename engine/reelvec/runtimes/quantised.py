"""A model's towers in eight bits: what they are calibrated on, and their place in the cache.

The pass itself is `reelvec_export.int8`, which is imported only if there is a tower to quantise.
"""

import json
import re
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from reelvec.models.model import EmbeddingModel, cached_folder
from reelvec.models.names import digest_of
from reelvec.progress import Progress
from reelvec.runtimes import Backend
from reelvec.runtimes.exports import (
    OnnxSession,
    TokenTable,
    export_image_tower,
    export_towers,
    text_graph,
)
from reelvec.system import usable_cores
from reelvec_export import Fidelity, ParityError

Tower = Literal["image", "text"]
_Feed = dict[str, NDArray[Any]]

TOWERS: tuple[Tower, ...] = get_args(Tower)
PASS_VERSION = 3  # raise it when the pass, or what it is calibrated on, gives other weights
# No two of these share an input. The channels are measured on the first, the layers are chosen on
# the second, and the third is kept for the trials.
_CALIBRATION_SEEDS = range(16)
_CHECK_SEEDS = range(16, 32)
TRIAL_SEEDS = range(32, 56)
# Stricter than what `precisions` asks of frames and texts, so that a trial's inputs hold that too.
# The pass takes the first choice of layers that holds these, which may be a lucky one.
_BOUNDS = {"image": Fidelity(0.99964, 0.998), "text": Fidelity(0.9999, 0.9998)}
_VNNI_FLAG = re.compile(r"\bavx(512)?_vnni\b")


def drawn_inputs(model: EmbeddingModel, tower: Tower, seeds: range) -> NDArray[Any]:
    """Return a tower's inputs: for each seed a resized picture, or the token ids of two texts."""
    from reelvec.models import calibration

    if tower == "text":
        return model.tokenize([*map(calibration.text, seeds), *map(calibration.label, seeds)])
    return np.stack([model.card.preprocess.apply(calibration.picture(seed)) for seed in seeds])


@cache
def has_vnni() -> bool:
    """Say whether this CPU is known to add up products of eight bits without overflowing."""
    info = Path("/proc/cpuinfo")
    if not info.exists():
        return False
    with info.open() as lines:
        flags = next((line for line in lines if line.startswith("flags")), "")
    return bool(_VNNI_FLAG.search(flags))


def cpu_image_graph(model: EmbeddingModel, backend: Backend, progress: Progress) -> Path:
    """Return the file of the image tower that a CPU's backend runs."""
    if backend.is_int8:
        return int8_graph(model, "image", progress)
    return export_image_tower(model, "fp32", progress)


def int8_graph(
    model: EmbeddingModel, tower: Tower, progress: Progress, force: bool = False
) -> Path:
    """Return a tower in eight bits for this CPU, after quantising it if need be.

    The text tower takes the inputs of `TokenTable.feed`. If eight bits cannot keep a tower's
    vectors, `ParityError` is raised, and that is remembered too.
    """
    folder = int8_entry(model, tower, progress, force)
    if (folder / "refusal.json").exists():
        raise ParityError(json.loads((folder / "refusal.json").read_bytes()))
    return folder / "int8.onnx"


def int8_entry(
    model: EmbeddingModel, tower: Tower, progress: Progress, force: bool = False
) -> Path:
    """Return the folder of `int8_graph`'s file or refusal: an export's own, or the cache's."""
    key = _int8_key(model, tower)
    if model.exported and model.exported.has_int8_entry(key):
        return model.exported.int8_entry(key)

    def build(folder: Path) -> None:
        export = export_towers(model, progress, towers=tower)
        source = text_graph(export) if tower == "text" else export / "image.onnx"
        feed_of = TokenTable(export).feed if tower == "text" else _plain_feed
        target = folder / "int8.onnx"
        try:
            _quantise(model, tower, source, target, feed_of, progress, any_cpu=not has_vnni())
        except ParityError as error:
            (folder / "refusal.json").write_text(json.dumps(str(error)), encoding="utf-8")

    return cached_folder("int8", key, build, force)


def can_have_int8(model: EmbeddingModel, tower: Tower) -> bool:
    """Say whether a tower in eight bits came with the model, or can be made here."""
    if model.exported and model.exported.has_int8_entry(_int8_key(model, tower)):
        return True
    return find_spec("onnx_ir") is not None


def _int8_key(model: EmbeddingModel, tower: Tower) -> str:
    return digest_of([model.card.recipe, model.card.text.length, tower, has_vnni(), PASS_VERSION])


def write_int8_towers(model: EmbeddingModel, folder: Path, progress: Progress) -> dict[str, Path]:
    """Write both towers in eight bits that are right on any CPU, and return their files.

    The text tower has its token table in it, and so takes token ids alone.
    """
    export = export_towers(model, progress)
    folder.mkdir(parents=True, exist_ok=True)
    files: dict[str, Path] = {}
    for tower in TOWERS:
        name = f"{tower}.onnx"
        _quantise(model, tower, export / name, folder / name, _plain_feed, progress, any_cpu=True)
        files[tower] = folder / name
    return files


def _plain_feed(inputs: NDArray[Any]) -> _Feed:
    return {"input": inputs}


def _quantise(
    model: EmbeddingModel,
    tower: Tower,
    source: Path,
    target: Path,
    feed_of: Callable[[NDArray[Any]], _Feed],
    progress: Progress,
    any_cpu: bool,
) -> None:
    from reelvec_export.int8 import quantise

    def load(path: Path) -> Callable[[_Feed], list[NDArray[np.float32]]]:
        return OnnxSession(path, usable_cores()).outputs

    with progress.stage(f"Quantising the {tower} tower (once)", 1, "tower") as advance:
        calibration = feed_of(drawn_inputs(model, tower, _CALIBRATION_SEEDS))
        checks = feed_of(drawn_inputs(model, tower, _CHECK_SEEDS))
        quantise(source, target, load, calibration, checks, _BOUNDS[tower], any_cpu)
        advance(1)
