"""Find a dataset's annotation files by name, at any depth."""

import codecs
import gzip
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

from reelvec.errors import InputError
from reelvec.evals.video.datasets.videos import Videos, list_files
from reelvec.media.files import VIDEO_SUFFIXES
from reelvec.reading import DAMAGED_ARCHIVE, decode_text, reading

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

    def text(self, encoding: str) -> str:
        return decode_text(self.read(), self.member or self.path.name, encoding)


class Folder:
    """One dataset, in one or more folders. Letter case does not matter."""

    def __init__(self, roots: Iterable[Path], encoding: str = "utf-8-sig") -> None:
        self.videos = Videos(files := list_files(roots))
        self.packed: list[Path] = []  # archives that may hold videos, or that cannot be opened
        self._encoding = encoding
        self._places: dict[str, list[Place]] = defaultdict(list)
        for path in files:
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
        with reading(place := self.find(*names)):
            return parse(place.text(self._encoding))

    def find(self, *names: str) -> Place:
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
        except DAMAGED_ARCHIVE:
            members = []
        if not members or any(Path(name).suffix.lower() in VIDEO_SUFFIXES for name in members):
            self.packed.append(path)
        for member in members:
            if (name := member.rpartition("/")[2]) and not name.startswith("._"):
                self._places[name.lower()].append(Place(path, member))


def _words(place: Place) -> list[bytes]:
    with reading(place):
        return place.read().removeprefix(codecs.BOM_UTF8).split()
