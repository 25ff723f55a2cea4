"""A user's own dataset: class folders, or a table whose columns say what kind of task it is."""

import os
import re
from dataclasses import replace
from pathlib import Path

from reelvec.errors import InputError
from reelvec.evals.video.datasets.annotations import (
    Videos,
    captioned,
    grouped,
    labelled,
    list_files,
    most_frequent,
    one_spelling,
    query,
    question,
    short_names,
    texts,
    video_stem,
    words,
)
from reelvec.evals.video.datasets.catalogue import TaskData
from reelvec.evals.video.tasks import CHOICE_PROMPT, Kind, Split, TaskDefinition, TaskItem
from reelvec.io.cells import is_formula_error, is_not_a_number
from reelvec.io.reading import reading
from reelvec.io.tables import TABLE_SUFFIXES, find_table, read_sheets
from reelvec.media.discovery import list_media
from reelvec.runtimes.prompts import QA_PROMPT

_CLASS_PROMPT = "a video of {answer}"
_SPLIT_NAMES = ("train", "training", "val", "valid", "validation", "dev", "test", "testing")
_OPTIONS = {f"option{n}": f"option{n} choice{n} a{n}" for n in range(1, 27)}
_COLUMNS = {
    "video": "video path videopath file filename filepath videoid clip",
    "label": "label class classname category",
    "caption": "caption query sentence text description",
    "question": "question",
    "answer": "answer",
} | _OPTIONS
_OUTSIDE = re.compile(r"/|\.\./|~|[\w+]+:/")  # how a path starts that leaves the table's folder


def read_user_dataset(path: Path, encoding: str) -> list[TaskData]:
    """Captions give two rows, retrieval and captioning. Any other dataset gives one."""
    name = path.resolve().name if path.is_dir() else path.stem
    with reading(path):
        if path.is_dir():
            return [_from_folders(name, path)]
        records = _read_records(path, encoding)
        names, paths = _find_videos([record["video"] for record in records], path.parent)
        kind, prompt, split = _from_records([r | {"video": names[r["video"]]} for r in records])
    problem = (
        None if paths else f"none of its videos is there, by path or by name under {path.parent}"
    )
    found = TaskData(TaskDefinition(name, kind, name, prompt), split, paths, problem=problem)
    if kind != "retrieval":
        return [found]
    groups = grouped((entry.video, entry.text) for entry in split.items)
    references = Split([captioned(video, own) for video, own in groups.items()])
    return [
        replace(found, task=TaskDefinition(f"{name}-retrieval", "retrieval", name), notes=[]),
        replace(found, task=TaskDefinition(f"{name}-caption", "caption", name), split=references),
    ]


def _from_folders(name: str, root: Path) -> TaskData:
    listing = list_media([str(root)])
    files = {os.path.relpath(file, root): file for file in (*listing.files, *listing.empty)}
    items = [labelled(video, Path(video).parts[0]) for video in files if os.sep in video]
    items, classes = one_spelling(items, sorted({entry.answer for entry in items}))
    if len(classes) < 2:
        raise InputError(f"{root} needs a folder of videos for each of at least two classes")
    if all(label.isdigit() or label.lower() in _SPLIT_NAMES for label in classes):
        shown = ", ".join(classes[:3])
        raise InputError(f"the folders in {root} ({shown}) must be named for their classes")
    found = TaskData(
        TaskDefinition(name, "recognition", name, _CLASS_PROMPT), Split(items, classes)
    )
    found.paths = {entry.video: files[entry.video] for entry in items}
    if loose := len(files) - len(items):
        found.notes.append(f"{loose} files lie outside the class folders, and are not used")
    return found


def _read_records(path: Path, encoding: str) -> list[dict[str, str]]:
    if path.exists() and path.suffix.lower() not in TABLE_SUFFIXES:
        raise ValueError(f"it must be a folder, or end in one of {', '.join(TABLE_SUFFIXES)}")
    table = find_table(read_sheets(path, encoding), _COLUMNS)
    if not table or len(table.places) < 2:
        raise ValueError("it has no header with `video` and the other columns")
    table = table.only_item_rows("video", _COLUMNS["video"])
    table = table.with_whole_numbers(*table.places.values())
    if not table.rows:
        raise ValueError("it has no rows under its header")
    if nameless := next((row for row in table.rows if not row[table.places["video"]]), None):
        raise ValueError(f"the row {nameless} has no video")
    if "caption" in table.places and not table.places.keys() & {"label", "answer"}:
        return table.records()  # two people may write the same caption
    distinct_rows = dict.fromkeys(map(tuple, table.rows))
    return replace(table, rows=list(map(list, distinct_rows))).records()


def _from_records(records: list[dict[str, str]]) -> tuple[Kind, str, Split]:
    def filled(column: str) -> list[str]:
        if blank := next((record for record in records if _is_blank(record[column])), None):
            raise ValueError(f"the row of {blank['video']} has no {column}")
        return [" ".join(record[column].split()) for record in records]

    columns, videos = records[0].keys(), [record["video"] for record in records]
    if "answer" in columns and "option2" in columns:
        return "choice", CHOICE_PROMPT, Split(list(map(_with_options, records)))
    if "answer" in columns and "question" in columns:
        items = list(map(question, videos, filled("question"), filled("answer")))
        items = one_spelling(items, filled("answer"))[0]
        return "qa", QA_PROMPT, Split(items, _several(most_frequent(i.answer for i in items)))
    if "label" in columns:
        items, labels = one_spelling(list(map(labelled, videos, filled("label"))), filled("label"))
        if all(re.fullmatch(r"[\d.,]+", label) for label in labels):
            raise ValueError("its labels are numbers, and the model needs the classes' names")
        return "recognition", _CLASS_PROMPT, Split(items, _several(sorted(labels)))
    if "caption" in columns:
        return "retrieval", "", Split(list(map(query, videos, filled("caption"))))
    raise ValueError("it needs a `label`, a `caption`, or a `question` and an `answer` column")


def _is_blank(cell: str) -> bool:
    return not cell or is_not_a_number(cell) or is_formula_error(cell)


def _with_options(record: dict[str, str]) -> TaskItem:
    """A number could count from 0 or from 1, so the answer is the option's text."""
    options = [record[name] for name in _OPTIONS if not _is_blank(record.get(name, ""))]
    right = [text for text in options if text.casefold() == record["answer"].casefold()]
    if not right:
        answer = f"the answer {record['answer']!r} for {record['video']}"
        raise ValueError(f"{answer} is not the text of one of its options")
    video, text = record["video"], record.get("question", "")
    return TaskItem(
        video, words(text, video, blank=True), right[0], texts(_several(options), video)
    )


def _several(answers: list[str]) -> list[str]:
    if len(answers) < 2:
        raise ValueError(f"{answers[0]!r} is the only answer, so any model would be right")
    return answers


def _find_videos(cells: list[str], root: Path) -> tuple[dict[str, str], dict[str, str]]:
    """Return each cell's name for its video, and the file of each name that has one.

    A cell is a path from the table's folder or, failing that, names the one file below it.
    """
    spelt = {cell: os.path.normpath(cell.replace("\\", "/")) for cell in cells}
    paths = {video: os.path.join(root, video) for video in spelt.values()}
    if lost := [video for video, path in paths.items() if not os.path.isfile(path)]:
        below = Videos(list_files([root]))
        for video in lost:
            files = below.find([video_stem("/".join(video.split("/")[-2:]))])
            paths[video] = files[0] if len(files) == 1 else ""
    first: dict[str, str] = {}  # or two spellings of one file would be rivals in a gallery
    same = {
        v: first.setdefault(os.path.abspath(path) if path else v, v) for v, path in paths.items()
    }
    # Names go into reports, which must not say where the videos lie.
    short = short_names(first.values())
    names = {video: short[video] if _OUTSIDE.match(video) else video for video in first.values()}
    found = {name: paths[video] for video, name in names.items() if paths[video]}
    return {cell: names[same[video]] for cell, video in spelt.items()}, found
