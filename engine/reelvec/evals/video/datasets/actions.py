"""Kinetics-700-2020, UCF101 and HMDB51. Classes are matched by name, never by position."""

import re

from reelvec.evals.video.datasets.folder import Folder, MissingFile, video_stem
from reelvec.evals.video.datasets.formats import item, lines
from reelvec.evals.video.tasks import Item, Split, SplitName
from reelvec.tables import read_records

_KINETICS_COLUMNS = {
    "id": ["youtubeid"],
    "label": ["label"],
    "start": ["timestart"],
    "end": ["timeend"],
}


def k700(folder: Folder, _: SplitName) -> Split:
    def parse(text: str) -> list[Item]:
        return [
            item(
                f"{r['id']}_{int(float(r['start'])):06d}_{int(float(r['end'])):06d}", "", r["label"]
            )
            for r in read_records(text, _KINETICS_COLUMNS)
        ]

    names = ("kinetics-700_2020_val.csv", "val.csv", "validate.csv", "kinetics_val.csv")
    return _with_classes(folder.read(parse, *names), "1")


def ucf101(folder: Folder, split: SplitName) -> Split:
    def parse(text: str) -> list[Item]:
        paths = [line.split()[0].replace("\\", "/") for line in lines(text)]
        if bad := next((path for path in paths if path.count("/") != 1), None):
            raise ValueError(f"the line {bad!r} is not CLASS/VIDEO")
        return [item(video_stem(path), "", path.partition("/")[0]) for path in paths]

    names = ["testlist01.txt", "trainlist01.txt"] if split == "all" else [f"testlist0{split}.txt"]
    items = [entry for name in names for entry in folder.read(parse, name)]
    classes = []
    if folder.has("classInd.txt"):
        classes = folder.read(
            lambda text: [line.split()[1] for line in lines(text)], "classInd.txt"
        )
    return _with_classes(items, split, classes)


def hmdb51(folder: Folder, split: SplitName) -> Split:
    number = "1" if split == "all" else split
    lists = folder.names(rf"(.+)_test_split{number}\.txt")
    if not lists:
        raise MissingFile(f"the lists CLASS_test_split{number}.txt are missing")

    def parse(text: str) -> list[str]:
        rows = [line.rsplit(maxsplit=1) for line in lines(text)]
        return [video_stem(row[0]) for row in rows if int(row[-1]) == 2 or split == "all"]

    items = [item(f"{m[1]}/{name}", "", m[1]) for m in lists for name in folder.read(parse, m[0])]
    return _with_classes(items, split, [match[1] for match in lists])


def kinetics_names(video: str) -> list[str]:
    youtube_id, start, end = video.rsplit("_", 2)
    return [video, f"{youtube_id}_{int(start)}_{int(end)}", youtube_id, f"v_{youtube_id}"]


def class_folder_names(video: str) -> list[str]:
    """Unpacking HMDB51 often drops or replaces the punctuation in its names."""
    stem = video.rpartition("/")[2]
    return [video, stem, re.sub(r"[^\w-]", "", stem), re.sub(r"[^\w-]", "_", stem)]


def _with_classes(items: list[Item], split: SplitName, listed: list[str] | None = None) -> Split:
    classes = sorted({*(listed or ()), *(entry.answer for entry in items)})
    return Split(items, classes, [] if split == "1" else [f"split {split}"])
