"""Videos by the names that annotations give them."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from reelvec.media.files import VIDEO_SUFFIXES, walk_files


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
