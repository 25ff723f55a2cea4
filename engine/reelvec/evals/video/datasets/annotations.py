"""Videos by the names that annotations give them."""

import codecs
import gzip
import json
import os
import re
import unicodedata
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from reelvec.errors import InputError
from reelvec.evals.video.tasks import TaskItem
from reelvec.io.cells import is_decoration, json_name
from reelvec.io.reading import ARCHIVE_ERRORS, decode_text, json_object, reading
from reelvec.media.discovery import walk_files
from reelvec.media.files import VIDEO_SUFFIXES
from reelvec.runtimes.prompts import check_text


class Videos:
    def __init__(self, files: Iterable[Path]) -> None:
        self._files: dict[str, list[str]] = defaultdict(list)
        for path in files:
            if path.suffix.lower() in VIDEO_SUFFIXES or path.name.endswith("."):
                stem = _folded(video_stem(path.name))
                self._files[stem].append(str(path))
                self._files[f"{_folded(path.parent.name)}/{stem}"].append(str(path))

    def find(self, names: Iterable[str]) -> list[str]:
        """Return the files that go by the first known name: a stem, or `folder/stem`."""
        return next(filter(None, (self._files.get(_folded(name)) for name in names)), [])


def list_files(roots: Iterable[Path]) -> list[Path]:
    entries = (entry for root in roots for entry in walk_files(str(root), []))
    return sorted(Path(entry.path) for entry in entries if not entry.name.startswith("._"))


def video_stem(name: str) -> str:
    """Drop video suffixes: converted files often have two, and some of DiDeMo's end in a dot."""
    while (parts := os.path.splitext(name := name.rstrip(".")))[1].lower() in VIDEO_SUFFIXES:
        name = parts[0]
    return name


def short_names(paths: Iterable[str]) -> dict[str, str]:
    """Give each path as few of its last parts as tell it from the others."""
    left, depth = {path: path.split("/") for path in paths}, 1
    names: dict[str, str] = {}
    while left:
        ends = {path: "/".join(parts[-depth:]) for path, parts in left.items()}
        uses = Counter(ends.values())
        names |= {path: end for path, end in ends.items() if uses[end] == 1}
        left, depth = {path: parts for path, parts in left.items() if path not in names}, depth + 1
    return names


def _folded(name: str) -> str:
    """macOS writes accents in file names as separate characters."""
    return unicodedata.normalize("NFC", name).casefold()


# MERGED: Find a dataset's annotation files by name, at any depth.

MAX_FILE_BYTES = 256 << 20  # unpacked
T = TypeVar("T")
_ARCHIVES = (".rar", ".tar", ".tgz", ".7z", ".tar.gz")


class MissingFile(InputError):
    """None of the names that an annotation file goes by is there."""


class AnnotationFile(NamedTuple):
    path: Path
    member: str = ""  # of a zip file

    def __str__(self) -> str:
        return f"{self.path}:{self.member}" if self.member else str(self.path)

    def read(self) -> bytes:
        if self.member:
            with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as member:
                data = member.read(MAX_FILE_BYTES + 1)
        else:
            with (gzip.open if self.path.suffix.lower() == ".gz" else open)(
                self.path, "rb"
            ) as file:
                data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is past the limit of {MAX_FILE_BYTES >> 20} MiB")
        return data

    def text(self, encoding: str) -> str:
        return decode_text(self.read(), self.member or self.path.name, encoding)


class Folder:
    """One dataset, in one or more folders. Letter case does not matter."""

    def __init__(self, roots: Iterable[Path], encoding: str = "utf-8-sig") -> None:
        self.videos = Videos(files := list_files(roots))
        self.packed: list[Path] = []  # archives that may hold videos, or that cannot be opened
        self._encoding = encoding
        self._places: dict[str, list[AnnotationFile]] = defaultdict(list)
        for path in files:
            name = path.name.lower()
            if name.endswith(".zip"):
                self._add_members(path)
            elif name.endswith(_ARCHIVES):
                self.packed.append(path)
            else:
                self._places[name.removesuffix(".gz")].append(AnnotationFile(path))

    def has(self, name: str) -> bool:
        return name.lower() in self._places

    def names(self, pattern: str) -> list[re.Match[str]]:
        return [match for name in sorted(self._places) if (match := re.fullmatch(pattern, name))]

    def read(self, parse: Callable[[str], T], *names: str) -> T:
        """Parse the text of the first of `names` that is there."""
        with reading(place := self.find(*names)):
            return parse(place.text(self._encoding))

    def find(self, *names: str) -> AnnotationFile:
        name = next(filter(self.has, names), None)
        if name is None:
            others = f" (or {', '.join(names[1:])})" if names[1:] else ""
            raise MissingFile(f"{names[0]}{others} is missing")
        first, *copies = self._places[name.lower()]
        if other := next((copy for copy in copies if _words(copy) != _words(first)), None):
            raise InputError(f"{first} and {other} differ: remove the wrong one")
        return first

    def _add_members(self, path: Path) -> None:
        try:
            with zipfile.ZipFile(path) as archive:
                members = archive.namelist()
        except ARCHIVE_ERRORS:
            members = []
        if not members or any(Path(name).suffix.lower() in VIDEO_SUFFIXES for name in members):
            self.packed.append(path)
        for member in members:
            if (name := member.rpartition("/")[2]) and not name.startswith("._"):
                self._places[name.lower()].append(AnnotationFile(path, member))


def _words(place: AnnotationFile) -> list[bytes]:
    with reading(place):
        return place.read().removeprefix(codecs.BOM_UTF8).split()


# MERGED: The shapes that annotation files come in.


def lines(text: str) -> list[str]:
    """Return the lines that are neither blank nor comments."""
    stripped = (line.strip() for line in re.split(r"[\r\n]", text))
    return [line for line in stripped if line and not is_decoration([line])]


def pairs(text: str, form: str) -> list[tuple[str, str]]:
    """Return each line's two parts. `form` has a group for each, whose name an error gives."""
    found = [(line, re.fullmatch(form, line)) for line in lines(text)]
    if bad := next((line for line, match in found if not match), None):
        wanted = " and ".join(re.compile(form).groupindex)
        raise ValueError(f"the line {bad[:80]!r} is not {wanted}")
    return [(match[1], match[2]) for _, match in found if match]


def json_records(text: str) -> list[dict[str, Any]]:
    """Read a JSON list or JSON Lines."""
    if text.lstrip().startswith("["):
        records: list[dict[str, Any]] = json.loads(text)
        if not all(isinstance(record, dict) for record in records):
            raise ValueError("it must be a list of objects")
        return records
    records = []
    for line in lines(text):
        try:
            records.append(json_object(line))
        except ValueError:
            raise ValueError(f"the line {line[:80]!r} is not a JSON object") from None
    return records


def words(value: Any, owner: object, blank: bool = False) -> str:
    """Check a text of a video or a class, whose type nothing has checked yet."""
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    text = json_name(value) if is_whole else value  # such as the answer to "how many?"
    try:
        check_text(text, f"a text of {owner}", blank=blank)
    except ValueError as error:
        raise ValueError(str(error)) from None  # so that the file is named
    return str(text).replace("\u00a0", " ")


def video_id(value: object) -> str:
    """Return a video's name or number as text."""
    if not isinstance(value, str | int | float) or not json_name(value):
        raise ValueError(f"{value!r:.80} is not a video's id")
    return json_name(value)


def texts(values: object, owner: object) -> tuple[str, ...]:
    if not isinstance(values, list) or not any(str(value).strip() for value in values):
        raise ValueError(f"{owner} needs a list of texts")
    return tuple(words(value, owner, blank=True) for value in values)


def labelled(video: str, label: object) -> TaskItem:
    return TaskItem(video, answer=words(label, video))


def query(video: str, text: object) -> TaskItem:
    return TaskItem(video, words(text, video))


def question(video: str, text: object, answer: object) -> TaskItem:
    return TaskItem(video, words(text, video), words(answer, video))


def captioned(video: str, captions: object) -> TaskItem:
    return TaskItem(video, choices=texts(captions, video))


def choice(video: str, text: str, options: object, index: object) -> TaskItem:
    choices = texts(options, video)
    number = re.fullmatch(r"\s*(\d+)(\.0*)?\s*", str(index))  # spreadsheets write 4.0
    if not number or int(number[1]) >= len(choices):
        raise ValueError(f"the answer {index!r} is not a number from 0 to {len(choices) - 1}")
    return TaskItem(video, words(text, video, blank=True), choices[int(number[1])], choices)


def most_frequent(answers: Iterable[str], count: int | None = None) -> list[str]:
    """Of equally frequent answers the earlier wins, which gives the paper's MSVD-QA."""
    return [answer for answer, _ in Counter(answers).most_common(count)]


def one_spelling(
    items: Sequence[TaskItem], answers: Iterable[str]
) -> tuple[list[TaskItem], list[str]]:
    """Answers that differ only in case are one, spelt as it is first in `answers`."""
    first: dict[str, str] = {}
    for answer in answers:
        first.setdefault(answer.casefold(), answer)
    spelt = ((item, first.get(item.answer.casefold(), item.answer)) for item in items)
    same = [item if own == item.answer else replace(item, answer=own) for item, own in spelt]
    return same, list(first.values())


def grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for video, text in pairs:
        groups.setdefault(video, []).append(text)
    return groups
