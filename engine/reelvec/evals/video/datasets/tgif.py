"""TGIF-QA's three rows. The column `description` gives answers away, and is never read."""

from reelvec.evals.video.datasets.annotations import (
    Folder,
    choice,
    most_frequent,
    question,
    video_stem,
)
from reelvec.evals.video.tasks import Split, SplitName, TaskItem
from reelvec.io.tables import read_records

_OPTIONS = [f"a{number}" for number in range(1, 6)]
_COLUMNS = {"gif": ["gifname"]} | {name: [name] for name in ("question", "answer", *_OPTIONS)}
_VOCABULARY = 1540


def transition(folder: Folder, _: SplitName) -> Split:
    return Split(folder.read(_with_options, "Test_transition_question.csv"))


def action(folder: Folder, _: SplitName) -> Split:
    return Split(folder.read(_with_options, "Test_action_question.csv"))


def frame(folder: Folder, _: SplitName) -> Split:
    items, training = folder.read(_open, "Test_frameqa_question.csv"), "Train_frameqa_question.csv"
    if folder.has(training):
        answers = (entry.answer for entry in folder.read(_open, training))
        return Split(items, most_frequent(answers, _VOCABULARY))
    change = f"the answers are the test set's own, since {training} is missing"
    return Split(items, most_frequent(entry.answer for entry in items), [change])


def _open(text: str) -> list[TaskItem]:
    return [
        question(video_stem(r["gif"]), r["question"], r["answer"])
        for r in read_records(text, _COLUMNS)
    ]


def _with_options(text: str) -> list[TaskItem]:
    return [
        choice(video_stem(r["gif"]), r["question"], [r[name] for name in _OPTIONS], r["answer"])
        for r in read_records(text, _COLUMNS)
    ]
