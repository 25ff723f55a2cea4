"""The parts that dataset readers are built from: finding files, parsing them, and making items.

Nothing has checked what an annotation file holds. So the functions here raise `ValueError` for a
value of the wrong type or form, and `reading` turns that into an error that names the file.
"""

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

MAX_FILE_BYTES = 256 << 20  # once unpacked
_UNOPENED_ARCHIVE_SUFFIXES = (".rar", ".tar", ".tgz", ".7z", ".tar.gz")
_MACOS_METADATA_PREFIX = "._"
_T = TypeVar("_T")


# Finding files


class MissingAnnotations(InputError):
    """None of the names that an annotation file goes by is there."""


class AnnotationFile(NamedTuple):
    """A file that may be gzipped, or a member of a zip file."""

    path: Path
    member: str = ""

    def __str__(self) -> str:
        return f"{self.path}:{self.member}" if self.member else str(self.path)

    def read(self) -> bytes:
        if self.member:
            with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as member:
                data = member.read(MAX_FILE_BYTES + 1)
        else:
            open_file = gzip.open if self.path.suffix.lower() == ".gz" else open
            with open_file(self.path, "rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is past the limit of {MAX_FILE_BYTES >> 20} MiB")
        return data

    def text(self, encoding: str) -> str:
        return decode_text(self.read(), self.member or self.path.name, encoding)


class DatasetFiles:
    """The files of one dataset, in one or more folders, by name at any depth and in any case."""

    def __init__(self, roots: Iterable[Path], encoding: str) -> None:
        files = list_files(roots)
        self.videos = VideoFinder(files)
        self.archives_to_unpack: list[Path] = []  # they may hold videos, or cannot be opened
        self._encoding = encoding
        self._copies: dict[str, list[AnnotationFile]] = defaultdict(list)  # by lower-case name
        for path in files:
            name = path.name.lower()
            if name.endswith(".zip"):
                self._add_zip_members(path)
            elif name.endswith(_UNOPENED_ARCHIVE_SUFFIXES):
                self.archives_to_unpack.append(path)
            else:
                self._copies[name.removesuffix(".gz")].append(AnnotationFile(path))

    def has(self, *names: str) -> bool:
        """Say whether any of these files is there."""
        return any(name.lower() in self._copies for name in names)

    def names_ending_with(self, suffix: str) -> list[str]:
        """Return, in lower case and in order, the names that end with this after other text."""
        pattern = f".+{re.escape(suffix)}"
        return [name for name in sorted(self._copies) if re.fullmatch(pattern, name)]

    def read(self, parse: Callable[[str], _T], *names: str) -> _T:
        """Parse the text of the first of `names` that is there. Any error names the file."""
        file = self.find(*names)
        with reading(file):
            return parse(file.text(self._encoding))

    def find(self, *names: str) -> AnnotationFile:
        """Return the first of `names` that is there. Its copies, if it has any, must agree."""
        name = next(filter(self.has, names), None)
        if name is None:
            usual_name, *other_names = names
            others = f" (or {', '.join(other_names)})" if other_names else ""
            raise MissingAnnotations(f"{usual_name}{others} is missing")
        first, *copies = self._copies[name.lower()]
        for copy in copies:
            if _words_of(copy) != _words_of(first):
                raise InputError(f"{first} and {copy} differ: remove the wrong one")
        return first

    def _add_zip_members(self, path: Path) -> None:
        try:
            with zipfile.ZipFile(path) as archive:
                members = archive.namelist()
        except ARCHIVE_ERRORS:
            members = []
        holds_videos = any(Path(member).suffix.lower() in VIDEO_SUFFIXES for member in members)
        if holds_videos or not members:
            self.archives_to_unpack.append(path)
        for member in members:
            _, _, name = member.rpartition("/")
            if name and not name.startswith(_MACOS_METADATA_PREFIX):
                self._copies[name.lower()].append(AnnotationFile(path, member))


def _words_of(file: AnnotationFile) -> list[bytes]:
    """Return a file's content without what copies may differ in: spacing, and a byte order mark."""
    with reading(file):
        return file.read().removeprefix(codecs.BOM_UTF8).split()


class VideoFinder:
    """Finds video files by the names that annotations give them: `stem`, or `folder/stem`."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._paths: dict[str, list[str]] = defaultdict(list)
        for path in files:
            if path.suffix.lower() in VIDEO_SUFFIXES or path.name.endswith("."):
                stem = _fold_name(video_stem(path.name))
                self._paths[stem].append(str(path))
                self._paths[f"{_fold_name(path.parent.name)}/{stem}"].append(str(path))

    def find(self, names: Iterable[str]) -> list[str]:
        """Return the files that go by the first of these names that any file has."""
        for name in names:
            if paths := self._paths.get(_fold_name(name)):
                return paths
        return []


def _fold_name(name: str) -> str:
    """Ignore case, and how accents are written: macOS makes them separate characters."""
    return unicodedata.normalize("NFC", name).casefold()


def list_files(roots: Iterable[Path]) -> list[Path]:
    files = []
    for root in roots:
        for entry in walk_files(str(root), []):
            if not entry.name.startswith(_MACOS_METADATA_PREFIX):
                files.append(Path(entry.path))
    return sorted(files)


def video_stem(name: str) -> str:
    """Drop video suffixes: converted files often have two, and some of DiDeMo's end in a dot."""
    while True:
        name = name.rstrip(".")
        stem, suffix = os.path.splitext(name)
        if suffix.lower() not in VIDEO_SUFFIXES:
            return name
        name = stem


def shortest_distinct_names(paths: Iterable[str]) -> dict[str, str]:
    """Name each path by as few of its last parts as tell it from the others."""
    names: dict[str, str] = {}
    unnamed = list(dict.fromkeys(paths))
    depth = 1
    while unnamed:
        endings = {path: "/".join(path.split("/")[-depth:]) for path in unnamed}
        uses = Counter(endings.values())
        names |= {path: ending for path, ending in endings.items() if uses[ending] == 1}
        unnamed = [path for path in unnamed if path not in names]
        depth += 1
    return names


# Parsing text


def parse_lines(text: str) -> list[str]:
    """Return the lines that are neither blank nor comments."""
    stripped = (line.strip() for line in re.split(r"[\r\n]", text))
    return [line for line in stripped if line and not is_decoration([line])]


def parse_pairs(text: str, pattern: str) -> list[tuple[str, str]]:
    """Return each line's two parts. `pattern` has a group for each, whose name an error gives."""
    compiled = re.compile(pattern)
    pairs = []
    for line in parse_lines(text):
        match = compiled.fullmatch(line)
        if not match:
            raise ValueError(f"the line {line[:80]!r} is not {' and '.join(compiled.groupindex)}")
        pairs.append((match[1], match[2]))
    return pairs


def parse_json_records(text: str) -> list[dict[str, Any]]:
    """Return the objects of a JSON list, or of JSON Lines."""
    if text.lstrip().startswith("["):
        records: list[dict[str, Any]] = json.loads(text)
        if not all(isinstance(record, dict) for record in records):
            raise ValueError("it must be a list of objects")
        return records
    records = []
    for line in parse_lines(text):
        try:
            records.append(json_object(line))
        except ValueError:
            raise ValueError(f"the line {line[:80]!r} is not a JSON object") from None
    return records


# Checking values


def as_text(value: Any, owner: object, *, may_be_blank: bool = False) -> str:
    """Return a value as a text for a model. `owner` is the video or class that an error names."""
    # A whole number is a text too, such as the answer to "how many?".
    is_whole_number = type(value) is int or (type(value) is float and value.is_integer())
    text = json_name(value) if is_whole_number else value
    try:
        check_text(text, f"a text of {owner}", blank=may_be_blank)
    except ValueError as error:
        raise ValueError(str(error)) from None  # no `InputError`, so that the file is named
    return str(text).replace("\u00a0", " ")


def as_texts(values: object, owner: object) -> tuple[str, ...]:
    """Return a list of texts, of which some but not all may be blank."""
    if not isinstance(values, list) or not any(str(value).strip() for value in values):
        raise ValueError(f"{owner} needs a list of texts")
    return tuple(as_text(value, owner, may_be_blank=True) for value in values)


def as_video_id(value: object) -> str:
    """Return a video's name or number as text."""
    if not isinstance(value, str | int | float) or not json_name(value):
        raise ValueError(f"{value!r:.80} is not a video's id")
    return json_name(value)


# Making items


def recognition_item(video: str, label: object) -> TaskItem:
    return TaskItem(video, answer=as_text(label, video))


def retrieval_item(video: str, query: object) -> TaskItem:
    return TaskItem(video, as_text(query, video))


def qa_item(video: str, question: object, answer: object) -> TaskItem:
    return TaskItem(video, as_text(question, video), as_text(answer, video))


def choice_item(video: str, question: str, options: object, right_index: object) -> TaskItem:
    choices = as_texts(options, video)
    number = re.fullmatch(r"\s*(\d+)(\.0*)?\s*", str(right_index))  # spreadsheets write 4.0
    if not number or int(number[1]) >= len(choices):
        raise ValueError(f"the answer {right_index!r} is not a number from 0 to {len(choices) - 1}")
    answer = choices[int(number[1])]
    return TaskItem(video, as_text(question, video, may_be_blank=True), answer, choices)


def caption_item(video: str, references: object) -> TaskItem:
    return TaskItem(video, choices=as_texts(references, video))


def group_by_video(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Collect the texts of (video, text) pairs, keeping the order of both."""
    groups: dict[str, list[str]] = {}
    for video, text in pairs:
        groups.setdefault(video, []).append(text)
    return groups


def most_frequent_answers(items: Iterable[TaskItem], count: int | None = None) -> list[str]:
    """Return the `count` most frequent answers, or all, as a vocabulary.

    The earlier answer wins a tie, which gives the paper's vocabulary for MSVD-QA.
    """
    uses = Counter(item.answer for item in items)
    return [answer for answer, _ in uses.most_common(count)]


def unify_case(
    items: Sequence[TaskItem], answers: Iterable[str]
) -> tuple[list[TaskItem], list[str]]:
    """Merge answers that differ only in case, under the first spelling in `answers`.

    Return the items with that spelling, and the distinct answers.
    """
    spellings: dict[str, str] = {}
    for answer in answers:
        spellings.setdefault(answer.casefold(), answer)
    unified = []
    for item in items:
        spelling = spellings.get(item.answer.casefold(), item.answer)
        unified.append(item if spelling == item.answer else replace(item, answer=spelling))
    return unified, list(spellings.values())
