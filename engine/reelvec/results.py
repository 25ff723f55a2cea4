"""What `Engine` returns."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, order=True)
class Failure:
    """An input that was left out, and why."""

    path: str
    reason: str


@dataclass
class IndexReport:
    """`added`, `unchanged` and `removed` count files. A changed file counts as added.

    `passed_over` counts the other files in the folders by their kind, such as ".dng".
    """

    added: int = 0
    unchanged: int = 0
    removed: int = 0
    frames_encoded: int = 0
    failed: list[Failure] = field(default_factory=list)
    passed_over: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Hit:
    """`score` is the cosine of the matching window, `seconds` the time of its best frame."""

    path: str
    score: float
    seconds: float
    id: int = field(default=0, compare=False)  # the item's, in this store
    metadata: dict[str, Any] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Embeddings:
    """Row i of `vectors` (float32 [N, D], unit length) belongs to `paths[i]`.

    `bad_content` holds the failed paths whose cause lies in the file, so that no retry will help.
    """

    paths: list[str]
    vectors: NDArray[np.float32]
    failed: list[Failure]
    passed_over: dict[str, int] = field(default_factory=dict)
    bad_content: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class LabelScore:
    """A label as it was given, and its cosine to the file."""

    label: str
    score: float


@dataclass(frozen=True)
class Classification:
    """One file's labels, best first."""

    path: str
    labels: list[LabelScore]


@dataclass(frozen=True)
class Classifications:
    files: list[Classification]
    failed: list[Failure]
    passed_over: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Caption:
    path: str
    caption: str


@dataclass(frozen=True)
class Captions:
    files: list[Caption]
    failed: list[Failure]


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a run. `finished` is the run's usual result, for the files that were done."""

    def __init__(self, finished: IndexReport | Embeddings | Classifications | Captions) -> None:
        super().__init__()
        self.finished = finished
