"""A user's own files: a dataset, and descriptions of classes.

A dataset is a folder of class folders, or a table whose columns say what kind of task it is.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from reelvec.errors import InputError
from reelvec.evals.video.datasets.annotations import (
    AnnotationFile,
    VideoFinder,
    as_text,
    as_texts,
    caption_item,
    group_by_video,
    list_files,
    most_frequent_answers,
    qa_item,
    recognition_item,
    retrieval_item,
    shortest_distinct_names,
    unify_case,
    video_stem,
)
from reelvec.evals.video.tasks import (
    CHOICE_PROMPT,
    Split,
    TaskData,
    TaskDefinition,
    TaskItem,
    TaskKind,
)
from reelvec.io.cells import is_formula_error, is_not_a_number
from reelvec.io.reading import reading
from reelvec.io.tables import TABLE_SUFFIXES, find_table, plain_name, read_sheets
from reelvec.media.discovery import list_media
from reelvec.runtimes.prompts import QA_PROMPT

_TableRecord = dict[str, str]  # one row's cells, by column
_PROMPTS: dict[TaskKind, str] = {
    "recognition": "a video of {answer}",
    "qa": QA_PROMPT,
    "choice": CHOICE_PROMPT,
}
_SPLIT_FOLDER_NAMES = ("train", "training", "val", "valid", "validation", "dev", "test", "testing")
_OPTION_HEADINGS = {f"option{n}": f"option{n} choice{n} a{n}" for n in range(1, 27)}
_HEADINGS = {  # by column, the headings that it may have
    "video": "video path videopath file filename filepath videoid clip",
    "label": "label class classname category",
    "caption": "caption query sentence text description",
    "question": "question",
    "answer": "answer",
    **_OPTION_HEADINGS,
}
_OUTSIDE_PATH = re.compile(r"/|\.\./|~|[\w+]+:/")  # how a path starts that leaves a table's folder


def read_user_dataset(path: Path, encoding: str) -> list[TaskData]:
    """Return a dataset's tasks: retrieval and captioning if it has captions, and otherwise one."""
    with reading(path):
        if path.is_dir():
            return [_read_class_folders(path)]
        data = _read_table(path, encoding)
    if data.task.kind != "retrieval":
        return [data]
    name = data.task.name
    captions = group_by_video((item.video, item.text) for item in data.split.items)
    caption_split = Split([caption_item(video, texts) for video, texts in captions.items()])
    return [
        replace(data, task=TaskDefinition(f"{name}-retrieval", "retrieval", name)),
        replace(data, task=TaskDefinition(f"{name}-caption", "caption", name), split=caption_split),
    ]


def _define_task(name: str, kind: TaskKind) -> TaskDefinition:
    return TaskDefinition(name, kind, dataset=name, prompt=_PROMPTS.get(kind, ""))


def _read_class_folders(root: Path) -> TaskData:
    listing = list_media([str(root)])
    all_paths = {os.path.relpath(file, root): file for file in (*listing.files, *listing.empty)}
    paths = {video: path for video, path in all_paths.items() if os.sep in video}
    items = [recognition_item(video, Path(video).parts[0]) for video in paths]
    items, classes = unify_case(items, sorted({item.answer for item in items}))
    if len(classes) < 2:
        raise InputError(f"{root} needs a folder of videos for each of at least two classes")
    if all(name.isdigit() or name.lower() in _SPLIT_FOLDER_NAMES for name in classes):
        examples = ", ".join(classes[:3])
        raise InputError(f"the folders in {root} ({examples}) must be named for their classes")

    notes = []
    loose_files = len(all_paths) - len(paths)
    if loose_files:
        notes.append(f"{loose_files} files lie outside the class folders, and are not used")
    task = _define_task(root.resolve().name, "recognition")
    return TaskData(task, Split(items, classes), paths, tuple(notes))


def _read_table(path: Path, encoding: str) -> TaskData:
    records = _read_records(path, encoding)
    videos = _find_videos([record["video"] for record in records], path.parent)
    records = [record | {"video": videos.names[record["video"]]} for record in records]
    kind, split = _split_of(records)
    problem = None
    if not videos.paths:
        problem = f"none of its videos is there, by path or by name under {path.parent}"
    return TaskData(_define_task(path.stem, kind), split, videos.paths, problem=problem)


def _read_records(path: Path, encoding: str) -> list[_TableRecord]:
    """Return a table's rows. A row that is there twice counts once, unless it is a caption."""
    if path.exists() and path.suffix.lower() not in TABLE_SUFFIXES:
        raise ValueError(f"it must be a folder, or end in one of {', '.join(TABLE_SUFFIXES)}")
    table = find_table(read_sheets(path, encoding), _HEADINGS)
    if not table or len(table.places) < 2:
        raise ValueError("it has no header with `video` and the other columns")
    table = table.only_item_rows("video", _HEADINGS["video"])
    table = table.with_whole_numbers(*table.places.values())
    if not table.rows:
        raise ValueError("it has no rows under its header")
    for row in table.rows:
        if not row[table.places["video"]]:
            raise ValueError(f"the row {row} has no video")

    if "caption" in table.places and table.places.keys().isdisjoint({"label", "answer"}):
        return table.records()  # two people may write the same caption
    distinct_rows = dict.fromkeys(tuple(row) for row in table.rows)
    return replace(table, rows=[list(row) for row in distinct_rows]).records()


def _split_of(records: list[_TableRecord]) -> tuple[TaskKind, Split]:
    """Tell the kind of task from a table's columns, and make its items."""
    columns = records[0].keys()
    videos = [record["video"] for record in records]
    if "answer" in columns and "option2" in columns:
        return "choice", Split([_choice_item(record) for record in records])
    if "answer" in columns and "question" in columns:
        questions = _full_column(records, "question")
        answers = _full_column(records, "answer")
        items, _ = unify_case(list(map(qa_item, videos, questions, answers)), answers)
        vocabulary = most_frequent_answers(items)
        _require_several(vocabulary)
        return "qa", Split(items, vocabulary)
    if "label" in columns:
        labels = _full_column(records, "label")
        items, classes = unify_case(list(map(recognition_item, videos, labels)), labels)
        if all(re.fullmatch(r"[\d.,]+", name) for name in classes):
            raise ValueError("its labels are numbers, and the model needs the classes' names")
        _require_several(classes)
        return "recognition", Split(items, sorted(classes))
    if "caption" in columns:
        captions = _full_column(records, "caption")
        return "retrieval", Split(list(map(retrieval_item, videos, captions)))
    raise ValueError("it needs a `label`, a `caption`, or a `question` and an `answer` column")


def _full_column(records: list[_TableRecord], column: str) -> list[str]:
    """Return a column's cells with single spaces, and raise if any is blank."""
    for record in records:
        if _is_blank(record[column]):
            raise ValueError(f"the row of {record['video']} has no {column}")
    return [" ".join(record[column].split()) for record in records]


def _choice_item(record: _TableRecord) -> TaskItem:
    """Make an item whose answer is an option's text, since a number could count from 0 or 1."""
    video = record["video"]
    answer = record["answer"]
    options = [record[name] for name in _OPTION_HEADINGS if not _is_blank(record.get(name, ""))]
    right = next((option for option in options if option.casefold() == answer.casefold()), None)
    if right is None:
        raise ValueError(f"the answer {answer!r} for {video} is not the text of one of its options")
    question = as_text(record.get("question", ""), video, may_be_blank=True)
    _require_several(options)
    return TaskItem(video, question, right, as_texts(options, video))


def _is_blank(cell: str) -> bool:
    return not cell or is_not_a_number(cell) or is_formula_error(cell)


def _require_several(answers: list[str]) -> None:
    if len(answers) < 2:
        raise ValueError(f"{answers[0]!r} is the only answer, so any model would be right")


class _TableVideos(NamedTuple):
    """The videos that a table's cells refer to: what each is called, and where its file is."""

    names: dict[str, str]  # the video's name in the report, by the cell that refers to it
    paths: dict[str, str]  # by name, for the videos that are there


def _find_videos(cells: list[str], root: Path) -> _TableVideos:
    """Find and name the videos that the cells of a table in the folder `root` refer to."""
    spelling_of_cell = {cell: os.path.normpath(cell.replace("\\", "/")) for cell in cells}
    spellings = list(dict.fromkeys(spelling_of_cell.values()))
    file_of_spelling = _locate(spellings, root)

    # A file goes by its first spelling, or two spellings of it would be rivals in a gallery.
    first_spellings: dict[str, str] = {}  # by the file, or by the spelling if it has none
    video_of_spelling = {}
    for spelling in spellings:
        file = file_of_spelling.get(spelling)
        identity = os.path.abspath(file) if file else spelling
        video_of_spelling[spelling] = first_spellings.setdefault(identity, spelling)

    # Names go into reports, which must not say where the videos lie.
    videos = list(first_spellings.values())
    short_names = shortest_distinct_names(videos)
    names = {video: short_names[video] if _OUTSIDE_PATH.match(video) else video for video in videos}
    found_videos = [video for video in videos if video in file_of_spelling]
    return _TableVideos(
        names={cell: names[video_of_spelling[each]] for cell, each in spelling_of_cell.items()},
        paths={names[video]: file_of_spelling[video] for video in found_videos},
    )


def _locate(spellings: list[str], root: Path) -> dict[str, str]:
    """Return the file of each spelling that is a path from `root`, or names one file below it."""
    joined = {spelling: os.path.join(root, spelling) for spelling in spellings}
    found = {spelling: path for spelling, path in joined.items() if os.path.isfile(path)}
    unfound = [spelling for spelling in spellings if spelling not in found]
    if not unfound:
        return found
    finder = VideoFinder(list_files([root]))
    for spelling in unfound:
        folder_and_name = "/".join(spelling.split("/")[-2:])
        candidates = finder.find([video_stem(folder_and_name)])
        if len(candidates) == 1:
            found[spelling] = candidates[0]
    return found


def read_descriptions(path: Path | None, encoding: str) -> dict[str, tuple[str, ...]]:
    """Read a JSON object of classes and their sentences, by each class's `plain_name`.

    With no `path`, these are reelvec's own, for UCF101.
    """
    with reading(path):
        if path:
            text = AnnotationFile(path).text(encoding)
        else:
            text = (files(__package__) / "ucf101_descriptions.json").read_text("utf-8")
        entries = json.loads(text)
        if not isinstance(entries, dict):
            raise ValueError("it must be a JSON object of classes and their descriptions")
        descriptions = {}
        for name, value in entries.items():
            sentences = [value] if isinstance(value, str) else value
            descriptions[plain_name(name)] = as_texts(sentences, name)
        return descriptions


def describe_classes(
    classes: Sequence[str], descriptions: Mapping[str, Sequence[str]], is_users_file: bool
) -> dict[str, Sequence[str]]:
    """Return every class's descriptions, or none: a class without would be at a disadvantage.

    A user's file that has most of the classes was meant for them, so a gap in it is an error.
    """
    lacking = [name for name in classes if not descriptions.get(plain_name(name))]
    if not lacking:
        return {name: descriptions[plain_name(name)] for name in classes}
    if is_users_file and len(lacking) < len(classes) / 2:
        raise InputError(f"the descriptions lack {len(lacking)} classes, such as {lacking[0]!r}")
    return {}
