"""Find a product's files: in a folder of its own, or by their names."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from reelvec.media.files import SUFFIXES, VIDEO_SUFFIXES, walk_files
from reelvec.results import Failure

URLS_ARE_NOT_FETCHED = "URLs are not fetched: download the images, and list their files"
_READ_SUFFIXES = (SUFFIXES - VIDEO_SUFFIXES) | {".gif", ".pdf"}
_LITTER = re.compile(r"\..*|~\$.*|__MACOSX|thumbs\.db|desktop\.ini|.*\.jsonl\.cache", re.I | re.S)
_ID_END = re.compile(r"(?=[_ ])")  # not a hyphen: "A-1.jpg" may well show the product A-1


def is_readable(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _READ_SUFFIXES


def children(folder: Path) -> tuple[list[str], list[str]]:
    """Return the images and the folders that lie right in a folder."""
    names = sorted((n for n in os.listdir(folder) if not _LITTER.fullmatch(n)), key=_in_order)
    folders = {name: None for name in names if os.path.isdir(folder / name)}
    return [name for name in names if is_readable(name) and name not in folders], list(folders)


def files_at(
    folder: Path, places: Iterable[str], failed: list[Failure]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the files to read, and the others. A file that is named is read, whatever its name."""
    read, others = list[str](), list[str]()
    for place in places:
        if not os.path.exists(folder / place):
            place = place.replace("\\", "/")  # typed on Windows
        if not os.path.isdir(folder / place):
            read.append(place)
            continue
        entries = walk_files(str(folder / place), failed)
        paths = (entry.path for entry in entries if not _LITTER.fullmatch(entry.name))
        for name in sorted((os.path.relpath(p, folder / place) for p in paths), key=_in_order):
            (read if is_readable(name) else others).append(os.path.join(place, name))
    return tuple(dict.fromkeys(read)), tuple(dict.fromkeys(others))


def places_by_id(folder: Path, ids: Iterable[str]) -> dict[str, list[str]]:
    """An id names a folder, and files such as ID.jpg and ID_2.jpg. The longest id has a file."""
    places = {item: [item] if os.path.exists(folder / item) else [] for item in ids}
    for name in children(folder)[0]:
        stem = os.path.splitext(name)[0]
        ends = [*(end.start() for end in _ID_END.finditer(stem)), len(stem)]
        if owner := next((stem[:end] for end in reversed(ends) if stem[:end] in places), None):
            places[owner].append(name)
    return places


def id_of(folder_name: str) -> str:
    """Bytes that are not UTF-8 are spelt out, so that the id comes back whole from a sheet."""
    return os.fsencode(folder_name).decode(errors="backslashreplace")


def _in_order(name: str) -> tuple[bool, str]:
    """A main image comes first, and 2 before 10."""
    is_main = "main" in name.lower() or "主图" in name
    return not is_main, re.sub(r"\d+", lambda number: number[0].zfill(20), name.casefold())
