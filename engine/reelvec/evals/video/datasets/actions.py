"""Kinetics-700-2020, UCF101 and HMDB51. Classes are matched by name, never by position."""

import re
from functools import partial

from reelvec.evals.video.datasets.annotations import (
    Folder,
    MissingFile,
    labelled,
    one_spelling,
    pairs,
    video_stem,
    words,
)
from reelvec.evals.video.tasks import Split, SplitName, TaskItem
from reelvec.io.tables import read_records

_KINETICS_COLUMNS = {
    "id": ["youtubeid"],
    "label": ["label"],
    "start": ["timestart"],
    "end": ["timeend"],
}


def k700(folder: Folder, _: SplitName) -> Split:
    def parse(text: str) -> list[TaskItem]:
        return [
            labelled(f"{r['id']}_{_seconds(r['start'])}_{_seconds(r['end'])}", r["label"])
            for r in read_records(text, _KINETICS_COLUMNS)
        ]

    names = ("kinetics-700_2020_val.csv", "val.csv", "validate.csv", "kinetics_val.csv")
    return _with_classes(folder.read(parse, *names), "1")


def ucf101(folder: Folder, split: SplitName) -> Split:
    def parse(text: str) -> list[TaskItem]:
        found = pairs(text, r"(?P<CLASS>[^\s/\\]+)[/\\](?P<VIDEO>[^\s/\\]+)(?:\s+\d+)?")
        return [labelled(f"{label}/{video_stem(name)}", label) for label, name in found]

    names = ["testlist01.txt", "trainlist01.txt"] if split == "all" else [f"testlist0{split}.txt"]
    items = [entry for name in names for entry in folder.read(parse, name)]
    classes = []
    if folder.has("classInd.txt"):
        form = r"(?P<NUMBER>\d+)\s+(?P<CLASS>\S+)"
        classes = [name for _, name in folder.read(lambda text: pairs(text, form), "classInd.txt")]
    return _with_classes(items, split, classes)


def hmdb51(folder: Folder, split: SplitName) -> Split:
    number = "1" if split == "all" else split
    lists = folder.names(rf"(.+)_test_split{number}\.txt")
    if not lists:
        raise MissingFile(f"the lists CLASS_test_split{number}.txt are missing")

    def parse(name: str, text: str) -> list[TaskItem]:
        label, found = words(name, "its name"), pairs(text, r"(?P<VIDEO>.*\S)\s+(?P<FLAG>[012])")
        taken = (video for video, flag in found if flag == "2" or split == "all")
        return [labelled(f"{label}/{video_stem(video)}", label) for video in taken]

    items = [item for m in lists for item in folder.read(partial(parse, m[1]), m[0])]
    return _with_classes(items, split, [match[1] for match in lists])


def kinetics_names(video: str) -> list[str]:
    youtube_id, start, end = video.rsplit("_", 2)
    return [video, f"{youtube_id}_{int(start)}_{int(end)}", youtube_id, f"v_{youtube_id}"]


def class_folder_names(video: str) -> list[str]:
    """Unpacking HMDB51 often drops or replaces the punctuation in its names."""
    stem = video.rpartition("/")[2]
    return [video, stem, re.sub(r"[^\w-]", "", stem), re.sub(r"[^\w-]", "_", stem)]


def _with_classes(
    items: list[TaskItem], split: SplitName, listed: list[str] | None = None
) -> Split:
    items, classes = one_spelling(items, [*(listed or ()), *(entry.answer for entry in items)])
    return Split(items, sorted(classes), [] if split == "1" else [f"split {split}"])


def _seconds(cell: str) -> str:
    if not (number := re.fullmatch(r"(\d+)([.,]\d*)?", cell)):
        raise ValueError(f"the time {cell!r} is not a number of seconds")
    return f"{int(number[1]):06d}"
