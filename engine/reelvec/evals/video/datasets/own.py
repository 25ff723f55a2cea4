"""A user's own dataset: class folders, or a table whose columns say what kind of task it is."""

import os
from dataclasses import replace
from pathlib import Path

from reelvec.errors import InputError
from reelvec.evals.video.datasets.catalogue import Found
from reelvec.evals.video.datasets.folder import Folder, Place, video_stem
from reelvec.evals.video.datasets.formats import grouped, item, most_frequent
from reelvec.evals.video.tasks import CHOICE_PROMPT, Item, Kind, Split, Task
from reelvec.media.files import list_media
from reelvec.prompts import QA_PROMPT
from reelvec.reading import reading
from reelvec.tables import read_records

_CLASS_PROMPT = "a video of {answer}"
_SPLIT_NAMES = ("train", "training", "val", "valid", "validation", "dev", "test", "testing")
_OPTIONS = {f"option{n}": [f"option{n}", f"choice{n}", f"a{n}"] for n in range(1, 27)}
_COLUMNS = {
    "video": ["video", "path", "videopath", "file", "filename", "filepath", "videoid", "clip"],
    "label": ["label", "class", "classname", "category"],
    "caption": ["caption", "query", "sentence", "text", "description"],
    "question": ["question"],
    "answer": ["answer"],
} | _OPTIONS


def read_own(path: Path, encoding: str) -> list[Found]:
    """Captions give two rows, retrieval and captioning. Any other dataset gives one."""
    name = path.resolve().name if path.is_dir() else path.stem
    if path.is_dir():
        return [_from_folders(name, path)]
    with reading(path):
        records = read_records(Place(path).read().decode(encoding), _COLUMNS)
        if not records:
            raise ValueError("it has no rows under its header")
        for record in records:  # or two spellings of a path would be rivals in a gallery
            record["video"] = os.path.normpath(record["video"].replace("\\", "/"))
        kind, prompt, split = _from_records(records)
    paths = _find_videos({entry.video for entry in split.items}, path.parent)
    problem = (
        None if paths else f"none of its videos is there, by path or by name under {path.parent}"
    )
    found = Found(Task(name, kind, name, prompt), split, paths, problem=problem)
    if kind != "retrieval":
        return [found]
    groups = grouped((entry.video, entry.text) for entry in split.items)
    references = Split([item(video, choices=texts) for video, texts in groups.items()])
    return [
        replace(found, task=Task(f"{name}-retrieval", "retrieval", name), notes=[]),
        replace(found, task=Task(f"{name}-caption", "caption", name), split=references),
    ]


def _from_folders(name: str, root: Path) -> Found:
    listing = list_media([str(root)])
    files = {os.path.relpath(file, root): file for file in (*listing.files, *listing.empty)}
    items = [Item(video, "", Path(video).parts[0]) for video in files if os.sep in video]
    classes = sorted({entry.answer for entry in items})
    if len(classes) < 2:
        raise InputError(f"{root} needs a folder of videos for each of at least two classes")
    if all(label.isdigit() or label.lower() in _SPLIT_NAMES for label in classes):
        shown = ", ".join(classes[:3])
        raise InputError(f"the folders in {root} ({shown}) must be named for their classes")
    found = Found(Task(name, "recognition", name, _CLASS_PROMPT), Split(items, classes))
    found.paths = {entry.video: files[entry.video] for entry in items}
    if loose := len(files) - len(items):
        found.notes.append(f"{loose} files lie outside the class folders, and are not used")
    return found


def _from_records(records: list[dict[str, str]]) -> tuple[Kind, str, Split]:
    def filled(column: str) -> list[str]:
        if blank := next((record for record in records if not record[column]), None):
            raise ValueError(f"the row of {blank['video']} has no {column}")
        return [" ".join(record[column].split()) for record in records]

    columns, videos = records[0].keys(), [record["video"] for record in records]
    if "answer" in columns and "option2" in columns:
        return "choice", CHOICE_PROMPT, Split(list(map(_with_options, records)))
    if "answer" in columns and "question" in columns:
        items = list(map(item, videos, filled("question"), _one_spelling(filled("answer"))))
        return "qa", QA_PROMPT, Split(items, most_frequent(entry.answer for entry in items))
    if "label" in columns:
        labels = _one_spelling(filled("label"))
        if all(label.isdigit() for label in labels):
            raise ValueError("its labels are numbers, and the model needs the classes' names")
        items = [item(video, "", label) for video, label in zip(videos, labels, strict=True)]
        return "recognition", _CLASS_PROMPT, Split(items, sorted(set(labels)))
    if "caption" in columns:
        return "retrieval", "", Split(list(map(item, videos, filled("caption"))))
    raise ValueError("it needs a `label`, a `caption`, or a `question` and an `answer` column")


def _with_options(record: dict[str, str]) -> Item:
    """A number could count from 0 or from 1, so the answer is the option's text."""
    options = [record[name] for name in _OPTIONS if record.get(name)]
    right = [text for text in options if text.casefold() == record["answer"].casefold()]
    if not right:
        answer = f"the answer {record['answer']!r} for {record['video']}"
        raise ValueError(f"{answer} is not the text of one of its options")
    return item(record["video"], record.get("question", ""), right[0], options)


def _one_spelling(names: list[str]) -> list[str]:
    first: dict[str, str] = {}
    return [first.setdefault(name.casefold(), name) for name in names]


def _find_videos(videos: set[str], root: Path) -> dict[str, str]:
    """Take a path from the table's folder or, failing that, the one file below it of that name."""
    paths = {video: os.path.join(root, video) for video in videos}
    found = {video: path for video, path in paths.items() if os.path.isfile(path)}
    if lost := videos - found.keys():
        folder = Folder([root])
        for video in lost:
            stem = video_stem("/".join(Path(video).parts[-2:]))
            if len(files := folder.find_video([stem])) == 1:
                found[video] = files[0]
    return found
