"""The suite's 14 standard tasks, the data that any task consists of, and the paper's figures.

A task is one dataset scored in one way. The user docs and the messages call it a row, after the
tables of the paper that the standard tasks come from. This module imports nothing heavy, since
the command line reads it for its help.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from reelvec.media.sampling import DEFAULT_FRAMES, MICROSECONDS
from reelvec.runtimes.prompts import QA_PROMPT

TaskKind = Literal["recognition", "retrieval", "qa", "choice", "caption"]
SplitName = Literal["1", "2", "3", "all"]

CHOICE_PROMPT = "{question} {answer}"
_ACTION_PROMPT = "a video of a person doing {answer}"
_HMDB_PROMPT = "a demonstration of a person doing {answer}"
_DIDEMO_DESCRIBED_US = 30 * MICROSECONDS  # only the start of each video was described

# The metric that each kind of task leads with, as in the paper's tables.
HEADLINE_METRICS: dict[TaskKind, str] = {
    "recognition": "accuracy",
    "retrieval": "r1",
    "qa": "accuracy_in_vocabulary",
    "choice": "accuracy",
    "caption": "b4",
}

# The ways to score that are not the paper's, and the kinds of task that each applies to.
_DUAL_ENCODER_KINDS: tuple[TaskKind, ...] = ("recognition", "retrieval", "qa", "choice")
OPTIONS: dict[str, tuple[TaskKind, ...]] = {
    "ensemble": ("recognition",),
    "descriptions": ("recognition",),
    "centred": ("recognition", "qa"),
    "frame-norm": _DUAL_ENCODER_KINDS,
    "query-pool": _DUAL_ENCODER_KINDS,
    "dual-softmax": ("retrieval",),
}


@dataclass(frozen=True)
class TaskDefinition:
    """The protocol of a task: its kind, its dataset, its prompt and how its videos are sampled."""

    name: str
    kind: TaskKind
    dataset: str
    prompt: str = ""
    frames: int = DEFAULT_FRAMES
    until_us: int | None = None  # sample only this much of each video

    @property
    def is_standard(self) -> bool:
        """Whether it is one of `TASKS`, and not made from a user's own dataset."""
        return self in TASKS.values()

    def fill(self, question: str, answer: str) -> str:
        """Return the prompt with a question and an answer in it. Braces in those stay text."""
        return self.prompt.format(question=question, answer=answer).strip()


@dataclass(frozen=True, slots=True)
class TaskItem:
    """One thing to predict: a video's class, a query's video, an answer or a caption."""

    video: str  # the dataset's name for it
    text: str = ""  # the question or the query
    answer: str = ""  # the right class, answer or option
    choices: tuple[str, ...] = ()  # the options, or the reference captions
    source: str = ""  # what the video was cut from, if its name tells

    @property
    def recording(self) -> str:
        """The independent unit that intervals and tests count: the clip's source, or the video."""
        return self.source or self.video


@dataclass(frozen=True)
class Split:
    """A task's test set, as its annotation files list it."""

    items: Sequence[TaskItem]
    answers: Sequence[str] = ()  # the classes, or open QA's vocabulary
    deviations: tuple[str, ...] = ()  # each way in which it is not the usual protocol


@dataclass(frozen=True)
class TaskData:
    """What is on disk for a task: its test set, and the file of each video that is there."""

    task: TaskDefinition
    split: Split
    paths: Mapping[str, str] = field(default_factory=dict)  # by the video's name
    notes: tuple[str, ...] = ()
    problem: str | None = None  # why the task cannot run
    is_damaged: bool = False  # the problem is in a file that is there, and not a missing file

    @property
    def missing_videos(self) -> list[str]:
        listed = dict.fromkeys(item.video for item in self.split.items)
        return [video for video in listed if video not in self.paths]


TASKS = {
    task.name: task
    for task in (
        TaskDefinition("k700", "recognition", "kinetics700", _ACTION_PROMPT),
        TaskDefinition("ucf101", "recognition", "ucf101", _ACTION_PROMPT),
        TaskDefinition("hmdb51", "recognition", "hmdb51", _HMDB_PROMPT),
        TaskDefinition("msrvtt-retrieval", "retrieval", "msrvtt"),
        TaskDefinition("msvd-retrieval", "retrieval", "msvd"),
        TaskDefinition(
            "didemo-retrieval", "retrieval", "didemo", frames=32, until_us=_DIDEMO_DESCRIBED_US
        ),
        TaskDefinition("msrvtt-qa", "qa", "msrvtt", QA_PROMPT),
        TaskDefinition("msvd-qa", "qa", "msvd", QA_PROMPT),
        TaskDefinition("tgif-transition", "choice", "tgif", CHOICE_PROMPT),
        TaskDefinition("tgif-action", "choice", "tgif", CHOICE_PROMPT),
        TaskDefinition("tgif-frame", "qa", "tgif", CHOICE_PROMPT),
        TaskDefinition("msrvtt-mc", "choice", "msrvtt", CHOICE_PROMPT),
        TaskDefinition("msrvtt-caption", "caption", "msrvtt"),
        TaskDefinition("msvd-caption", "caption", "msvd"),
    )
}

# The figures that Madasu, Bhiwandiwalla and Lal published, in percent.
PAPER_TITLE = "Analyzing Zero-Shot Abilities of Vision-Language Models on Video Understanding Tasks"
_DUAL_ENCODER_PERCENT = {  # each task's headline metric, in the order of TASKS
    "alip": (15.7, 30.3, 21.2, 15.3, 33.9, 14.3, 0.1, 7.7, 39.1, 38.5, 0.1, 62.4),
    "clip": (40.5, 63.6, 46.2, 29.9, 44.2, 22.6, 1.5, 6.5, 51.3, 50.5, 5.8, 74.3),
    "openclip": (37.4, 56.4, 38.1, 31.7, 48.2, 22.6, 2.9, 7.7, 41.2, 45.1, 4.2, 73.3),
    "slip": (13.0, 15.2, 19.8, 14.1, 30.3, 17.2, 1.5, 4.1, 37.2, 35.9, 2.0, 61.9),
    "laclip": (39.1, 59.5, 38.8, 32.0, 43.6, 23.3, 0.1, 5.5, 41.6, 46.1, 2.6, 74.4),
}
_CAPTIONER_PERCENT = {
    "msrvtt-caption": {
        "blip2": {"b4": 35.0, "meteor": 18.0, "cider": 19.0},
        "instructblip": {"b4": 26.2, "meteor": 12.9, "cider": 11.8},
        "ofa": {"b4": 18.7, "meteor": 10.5, "cider": 4.8},
        "pix2struct": {"b4": 23.3, "meteor": 14.4},
    },
    "msvd-caption": {
        "blip2": {"b4": 35.6, "meteor": 22.2, "cider": 27.4},
        "instructblip": {"b4": 27.1, "meteor": 16.2, "cider": 17.8},
        "ofa": {"b4": 17.3, "meteor": 11.8},
        "pix2struct": {"b4": 19.3, "meteor": 15.3},
    },
}


def paper_figures(task: str) -> dict[str, dict[str, float]]:
    """Return the paper's figures for one of `TASKS`, as fractions by model and then by metric."""
    if task in _CAPTIONER_PERCENT:
        return {model: _fractions(percent) for model, percent in _CAPTIONER_PERCENT[task].items()}
    column = list(TASKS).index(task)
    metric = HEADLINE_METRICS[TASKS[task].kind]
    return {
        model: _fractions({metric: percent[column]})
        for model, percent in _DUAL_ENCODER_PERCENT.items()
    }


def _fractions(percent: Mapping[str, float]) -> dict[str, float]:
    return {metric: round(value / 100, 3) for metric, value in percent.items()}
