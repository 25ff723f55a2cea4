"""What `Engine` returns."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, order=True)
class Failure:
    """An input that was left out.

    Attributes:
        path: The input's path, URL or id.
        reason: Why it was left out, in one line.
    """

    path: str
    reason: str


@dataclass
class IndexReport:
    """What a run did to a store.

    Attributes:
        added: How many files are new or have changed.
        unchanged: How many files needed no work.
        removed: How many files have left the results.
        frames_encoded: How many frames went through the model.
        failed: The inputs that could not be used.
        passed_over: The other files in the folders, counted by their kind, such as ".dng".
    """

    added: int = 0
    unchanged: int = 0
    removed: int = 0
    frames_encoded: int = 0
    failed: list[Failure] = field(default_factory=list)
    passed_over: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Hit:
    """A file that matches a query.

    Attributes:
        path: The file's absolute path or URL, or the id of an added or imported item.
        score: The cosine between the query and the matching scene.
        seconds: The time of that scene's best frame.
        id: The item's number in this store.
        metadata: The keys and values that the file was given.
        start_seconds: When the scene starts.
        end_seconds: When it ends. Both are 0 for a photo.
    """

    path: str
    score: float
    seconds: float
    id: int = field(default=0, compare=False)
    metadata: dict[str, Any] = field(default_factory=dict, compare=False)
    start_seconds: float = field(default=0.0, compare=False)
    end_seconds: float = field(default=0.0, compare=False)


@dataclass(frozen=True)
class Item:
    """An item that a search can find.

    Attributes:
        id: The id that it was added under, or a file's path. It is a hit's `path`.
        metadata: Its keys and values.
        scenes: How many scenes it has.
        number: Its number in this store, which is a hit's `id`.
        is_upload: Whether it was added by id, and is neither an indexed file nor imported.
    """

    id: str
    metadata: dict[str, Any]
    scenes: int
    number: int
    is_upload: bool


@dataclass(frozen=True, eq=False)
class Scene:
    """A run of alike frames in a video. A file's scenes follow each other with no gap.

    Attributes:
        start_seconds: When it starts.
        end_seconds: When it ends. Both are 0 for a photo.
        vector: The mean of its frames, float32 [D], of unit length.
    """

    start_seconds: float
    end_seconds: float
    vector: NDArray[np.float32] = field(repr=False)


@dataclass(frozen=True)
class Embeddings:
    """A vector for each file that could be read.

    Attributes:
        paths: The files, in the order in which they were named. Media in memory goes by its index
            among the inputs, as "<media 0>".
        vectors: float32 [N, D], of unit length. Row i belongs to `paths[i]`.
        failed: The inputs that could not be used.
        passed_over: The other files in the folders, counted by their kind.
        bad_content: The failed paths whose cause lies in the file, so that no retry will help.
    """

    paths: list[str]
    vectors: NDArray[np.float32]
    failed: list[Failure]
    passed_over: dict[str, int] = field(default_factory=dict)
    bad_content: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class LabelScore:
    """How well a label or an answer fits a file.

    Attributes:
        label: The label, as it was given.
        score: Its cosine to the file.
    """

    label: str
    score: float


@dataclass(frozen=True)
class Classification:
    """One file's best labels.

    Attributes:
        path: The file.
        labels: Its labels, best first.
    """

    path: str
    labels: list[LabelScore]


@dataclass(frozen=True)
class Classifications:
    """The best labels of each file that could be read.

    Attributes:
        files: The files, in the order in which they were named.
        failed: The inputs that could not be used.
        passed_over: The other files in the folders, counted by their kind.
    """

    files: list[Classification]
    failed: list[Failure]
    passed_over: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Caption:
    """A sentence about one file.

    Attributes:
        path: The file.
        caption: The sentence, without the prompt.
    """

    path: str
    caption: str


@dataclass(frozen=True)
class Captions:
    """A caption for each file that could be read.

    Attributes:
        files: The captions, in the order in which the files were named.
        failed: The inputs that could not be used.
    """

    files: list[Caption]
    failed: list[Failure]


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a run. `finished` is the run's usual result, for the files that were done."""

    def __init__(self, finished: IndexReport | Embeddings | Classifications | Captions) -> None:
        super().__init__()
        self.finished = finished
