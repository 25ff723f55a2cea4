"""Find a dataset's annotation files and videos by name, at any depth."""

import gzip
import os
import re
import unicodedata
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

from reelvec.errors import InputError
from reelvec.media.files import VIDEO_SUFFIXES, walk_files
from reelvec.reading import DAMAGED_ARCHIVE, reading

MAX_FILE_BYTES = 256 << 20  # unpacked
T = TypeVar("T")
_ARCHIVES = (".rar", ".tar", ".tgz", ".7z", ".tar.gz")


class MissingFile(InputError):
    """None of the names that an annotation file goes by is there."""


class Place(NamedTuple):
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


class Folder:
    """One dataset, in one or more folders. Letter case does not matter."""

    def __init__(self, roots: Iterable[Path], encoding: str = "utf-8-sig") -> None:
        self.files = [Path(entry.path) for root in roots for entry in walk_files(str(root), [])]
        self.files = sorted(path for path in self.files if not path.name.startswith("._"))
        self.packed: list[Path] = []  # archives that may hold videos, or that cannot be opened
        self._encoding = encoding
        self._places: dict[str, list[Place]] = defaultdict(list)
        for path in self.files:
            name = path.name.lower()
            if name.endswith(".zip"):
                self._add_members(path)
            elif name.endswith(_ARCHIVES):
                self.packed.append(path)
            else:
                self._places[name.removesuffix(".gz")].append(Place(path))

    def has(self, name: str) -> bool:
        return name.lower() in self._places

    def names(self, pattern: str) -> list[re.Match[str]]:
        return [match for name in sorted(self._places) if (match := re.fullmatch(pattern, name))]

    def read(self, parse: Callable[[str], T], *names: str) -> T:
        """Parse the text of the first of `names` that is there."""
        return self.read_bytes(lambda data: parse(data.decode(self._encoding)), *names)

    def read_bytes(self, parse: Callable[[bytes], T], *names: str) -> T:
        name = next(filter(self.has, names), None)
        if name is None:
            others = f" (or {', '.join(names[1:])})" if names[1:] else ""
            raise MissingFile(f"{names[0]}{others} is missing")
        first, *copies = self._places[name.lower()]
        with reading(first):
            data = first.read()
        for copy in copies:
            with reading(copy):
                if copy.read().split() != data.split():
                    raise InputError(f"{first} and {copy} differ: remove the wrong one")
        with reading(first):
            return parse(data)

    def find_video(self, names: Iterable[str]) -> list[str]:
        """Return the files that go by the first known name: a stem, or `folder/stem`."""
        return next(filter(None, (self._videos.get(_folded(name)) for name in names)), [])

    @cached_property
    def _videos(self) -> dict[str, list[str]]:
        videos = defaultdict(list)
        for path in self.files:
            if path.suffix.lower() in VIDEO_SUFFIXES or path.name.endswith("."):
                stem = _folded(video_stem(path.name))
                videos[stem].append(str(path))
                videos[f"{_folded(path.parent.name)}/{stem}"].append(str(path))
        return videos

    def _add_members(self, path: Path) -> None:
        try:
            with zipfile.ZipFile(path) as archive:
                members = archive.namelist()
        except DAMAGED_ARCHIVE:
            members = []
        if not members or any(Path(name).suffix.lower() in VIDEO_SUFFIXES for name in members):
            self.packed.append(path)
        for member in members:
            if (name := member.rpartition("/")[2]) and not name.startswith("._"):
                self._places[name.lower()].append(Place(path, member))


def _folded(name: str) -> str:
    """macOS writes accents in file names as separate characters."""
    return unicodedata.normalize("NFC", name).casefold()


def video_stem(name: str) -> str:
    """Drop video suffixes: converted files often have two, and some of DiDeMo's end in a dot."""
    stem, suffix = os.path.splitext(name.rstrip("."))
    return video_stem(stem) if suffix.lower() in VIDEO_SUFFIXES else stem + suffix
