"""What a row of the suite is: data over five kinds of task."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from reelvec.media.sampling import DEFAULT_FRAMES, MICROSECONDS
from reelvec.runtimes.prompts import QA_PROMPT

Kind = Literal["recognition", "retrieval", "qa", "choice", "caption"]
SplitName = Literal["1", "2", "3", "all"]
ACTION_PROMPT = "a video of a person doing {answer}"
CHOICE_PROMPT = "{question} {answer}"


@dataclass(frozen=True)
class TaskDefinition:
    name: str
    kind: Kind
    dataset: str
    prompt: str = ""
    frames: int = DEFAULT_FRAMES
    until_us: int | None = None  # sample only this much of each video

    def fill(self, question: str, answer: str) -> str:
        """Braces in a question or an answer stay text."""
        return self.prompt.format(question=question, answer=answer).strip()


@dataclass(frozen=True, slots=True)
class TaskItem:
    video: str  # the dataset's name for it
    text: str = ""  # the question or the query
    answer: str = ""  # the right class, answer or option
    choices: tuple[str, ...] = ()  # the options, or the reference captions
    source: str = ""  # what the video was cut from, if its name tells

    @property
    def recording(self) -> str:
        """The unit of intervals and tests."""
        return self.source or self.video


@dataclass
class Split:
    """`changes` lists the ways in which it is not the usual protocol."""

    items: list[TaskItem]
    answers: Sequence[str] = ()  # the classes, or the vocabulary
    changes: list[str] = field(default_factory=list)


TASKS = {
    task.name: task
    for task in (
        TaskDefinition("k700", "recognition", "kinetics700", ACTION_PROMPT),
        TaskDefinition("ucf101", "recognition", "ucf101", ACTION_PROMPT),
        TaskDefinition(
            "hmdb51", "recognition", "hmdb51", "a demonstration of a person doing {answer}"
        ),
        TaskDefinition("msrvtt-retrieval", "retrieval", "msrvtt"),
        TaskDefinition("msvd-retrieval", "retrieval", "msvd"),
        # Only the first 30 s of each video were described.
        TaskDefinition(
            "didemo-retrieval", "retrieval", "didemo", frames=32, until_us=30 * MICROSECONDS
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
