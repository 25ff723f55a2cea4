"""One row of a run: its task, its models, its sample, and how far it has got."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from reelvec.evals.video.datasets.catalogue import TaskData
from reelvec.evals.video.encoder import SuiteModel
from reelvec.evals.video.metrics import Prediction, Scores
from reelvec.evals.video.tasks import TaskDefinition, TaskItem
from reelvec.media.sampling import Sampling
from reelvec.runtimes.captioner import Captioner


class Setting(NamedTuple):
    """One line of the report, within a row."""

    model: str  # as the user named it
    frames: int
    option: str | None = None


@dataclass(eq=False)
class Row:
    found: TaskData
    items: list[TaskItem]  # those whose video is there, in the order in which they are sampled
    frame_counts: Sequence[int]
    options: Sequence[str | None]
    descriptions: dict[str, list[str]]  # by class
    encoders: dict[str, SuiteModel] = field(default_factory=dict)
    captioners: dict[str, Captioner] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)  # by model

    taken: int = 0  # items
    made: dict[Setting, list[Prediction]] = field(default_factory=dict)
    scores: dict[Setting, Scores] = field(default_factory=dict)
    seconds: float = 0.0
    scoring_seconds: float = 0.0  # of the last step's part that cannot be cut short
    estimated_seconds: float | None = None

    @property
    def task(self) -> TaskDefinition:
        return self.found.task

    @property
    def can_run(self) -> bool:
        return bool(self.items and (self.encoders or self.captioners) and not self.found.problem)

    @cached_property
    def samplings(self) -> list[Sampling]:
        return [Sampling(count, until_us=self.task.until_us) for count in self.frame_counts]

    @cached_property
    def answer_rows(self) -> dict[str, int]:
        return {answer: row for row, answer in enumerate(self.found.split.answers)}

    def drop(self, model: str, cause: str) -> None:
        """Go on without a model that has failed. Its scores so far stay."""
        self.problems[model] = cause
        self.encoders.pop(model, None)
        self.captioners.pop(model, None)

    def is_answerable(self, item: TaskItem) -> bool:
        return self.task.kind != "qa" or item.answer in self.answer_rows

    def path(self, item: TaskItem) -> str:
        return self.found.paths[item.video]

    def paths(self, items: Sequence[TaskItem]) -> list[str]:
        """Return the files that must be read for these items."""
        return list(dict.fromkeys(map(self.path, filter(self.is_answerable, items))))


def sample_order(found: TaskData, seed: int) -> list[TaskItem]:
    """Shuffle so that any start of the list is a sample, whichever other videos are there.

    A video's first item is placed by the video's name alone, so rows tend to pick the same videos.
    Retrieval takes a query for every video before a second for any, to fill its gallery first.
    """

    def lot(*key: object) -> bytes:
        return hashlib.blake2b(ascii((seed, *key)).encode(), digest_size=8).digest()

    present = (item for item in found.split.items if item.video in found.paths)
    turns: Counter[str] = Counter()
    placed = []
    for item in sorted(present, key=lambda item: lot(item.video, item.text)):
        turn = turns[item.video]
        turns[item.video] += 1
        placed.append(((turn * (found.task.kind == "retrieval"), lot(item.video, turn)), item))
    return [item for _, item in sorted(placed, key=lambda pair: pair[0])]
