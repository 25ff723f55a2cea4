"""Ways to score that are not the paper's. Each is reported on a line of its own."""

import json
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import InputError
from reelvec.evals.video.datasets.annotations import AnnotationFile, texts
from reelvec.evals.video.tasks import Kind
from reelvec.io.reading import reading
from reelvec.io.tables import plain_name
from reelvec_kernels import unit_length

_SCORED_KINDS: tuple[Kind, ...] = ("recognition", "retrieval", "qa", "choice")
OPTIONS: dict[str, tuple[Kind, ...]] = {
    "ensemble": ("recognition",),
    "descriptions": ("recognition",),
    "frame-norm": _SCORED_KINDS,
    "query-pool": _SCORED_KINDS,
    "dual-softmax": ("retrieval",),
}
ENSEMBLE = (
    "{}",
    "a video of {}",
    "a photo of {}",
    "someone is {}",
    "people doing {}",
    "a frame from a clip about {}",
    "a home video showing {}",
)
_POOL_TEMPERATURE, _SOFTMAX_TEMPERATURE = 0.1, 0.01


def query_pooled(frames: NDArray[np.float32], queries: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return one video's cosine to each text, with its frames weighted by their likeness to it."""
    frames = unit_length(frames)
    likeness = queries @ frames.T
    weights = np.exp(likeness / _POOL_TEMPERATURE)
    lengths = np.sqrt((weights @ (frames @ frames.T) * weights).sum(axis=1))
    return np.asarray((weights * likeness).sum(axis=1) / lengths)


def softmax_weights(scores: NDArray[np.float64]) -> NDArray[np.float64]:
    """Dual softmax multiplies each score by its share of these among all the queries."""
    return np.exp(scores / _SOFTMAX_TEMPERATURE)


def read_descriptions(path: Path | None, encoding: str) -> dict[str, list[str]]:
    """Read {class: sentence or sentences}, or reelvec's own for UCF101. Keys are plain names."""
    with reading(path):
        own = files(__package__) / "ucf101.json"
        entries = json.loads(
            AnnotationFile(path).text(encoding) if path else own.read_text("utf-8")
        )
        if not isinstance(entries, dict):
            raise ValueError("it must be a JSON object of classes and their descriptions")
        lists = {name: [v] if isinstance(v, str) else v for name, v in entries.items()}
        return {plain_name(name): list(texts(v, name)) for name, v in lists.items()}


def describe(
    classes: Sequence[str], known: dict[str, list[str]], strict: bool
) -> dict[str, list[str]]:
    """Return every class's descriptions, or none: a class without would be at a disadvantage."""
    lacking = [name for name in classes if not known.get(plain_name(name))]
    if strict and 0 < len(lacking) < len(classes) / 2:
        raise InputError(f"the descriptions lack {len(lacking)} classes, such as {lacking[0]!r}")
    return {} if lacking else {name: known[plain_name(name)] for name in classes}
