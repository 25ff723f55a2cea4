"""Find media files under the paths that a user names, without reading them."""

import os
import re
import stat
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from reelvec.errors import MediaError
from reelvec.results import Failure

_VIDEO = "3g2 3gp asf avi divx dv f4v flv gif m2ts m2v m4v mkv mov mp4 mpeg mpg mts mxf ogv qt rm"
_MORE_VIDEO = "rmvb ts vob webm wmv y4m"
_IMAGE = "apng avif bmp heic heif jfif jpe jpeg jpg pgm png ppm tif tiff webp"
VIDEO_SUFFIXES = frozenset(f".{suffix}" for suffix in f"{_VIDEO} {_MORE_VIDEO}".split())
SUFFIXES = VIDEO_SUFFIXES | {f".{suffix}" for suffix in _IMAGE.split()}
_URL = re.compile(r"[a-z][a-z0-9+]+://")


class Stamp(NamedTuple):
    """While a path keeps its stamp, its content is taken to be the same."""

    size: int
    mtime_ns: int


@dataclass
class Listing:
    """Paths are spelt as they were reached from the given ones, in a stable order."""

    files: dict[str, Stamp] = field(default_factory=dict)
    order: list[str] = field(default_factory=list)  # the same paths, as often as they were named
    failed: list[Failure] = field(default_factory=list)
    mounted: list[str] = field(default_factory=list)  # the given folders that hold any file
    empty: list[str] = field(default_factory=list)  # the failed files that have no bytes


def stamp_file(path: str) -> Stamp:
    """Raise `MediaError` unless this is a regular file with content: a pipe would block a read."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        hint = " (only local files are read here)" if "://" in path else ""
        raise MediaError(path, f"no such file or folder{hint}", lasting=False) from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise MediaError(path, f"cannot be read: {cause}", lasting=False) from error
    if not stat.S_ISREG(status.st_mode):
        raise MediaError(path, "not a regular file", lasting=False)
    if not status.st_size:
        raise MediaError(path, "the file is empty")
    return Stamp(status.st_size, (status.st_mtime_ns + 2**63) % 2**64 - 2**63)  # fits SQLite


def check_unchanged(path: str, stamp: Stamp) -> None:
    if stamp_file(path) != stamp:
        raise MediaError(path, "the file changed while it was being read", lasting=False)


def is_url(path: str) -> bool:
    return bool(_URL.match(path)) and not os.path.lexists(path)


def stored_path(path: str) -> str:
    """Spell a path as stores do: folders are resolved, and a link to a file keeps its own name."""
    if path.startswith("file://"):
        path = path.removeprefix("file://")
    if is_url(path):
        return path
    if os.path.isdir(path):
        return os.path.realpath(path)
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


def list_media(paths: Iterable[str]) -> Listing:
    """List files that are named, whatever their suffix, and media files inside named folders."""
    listing = Listing()
    for path in paths:
        path = path.removeprefix("file://")
        if is_url(path):
            from reelvec.media.remote import list_url

            list_url(path, listing)
            continue
        if os.path.isdir(path):
            found, occupied = _walk(path, listing.failed)
            listing.mounted += [path] if occupied else []
        else:
            found = [path]
        for name in found:
            try:
                listing.files[name] = stamp_file(name)
                listing.order.append(name)
            except MediaError as error:
                listing.failed.append(Failure(name, error.reason))
                listing.empty += [name] if error.lasting else []
    listing.failed = list(dict.fromkeys(listing.failed))
    return listing


def _walk(root: str, failed: list[Failure]) -> tuple[list[str], bool]:
    """Return the media files below `root`, and whether it holds any visible file at all."""
    found, occupied = [], False
    for entry in walk_files(root, failed):
        occupied |= not entry.name.startswith(".")
        if _is_media(entry):
            found.append(entry.path)
    return sorted(found), occupied


def walk_files(root: str, failed: list[Failure]) -> Iterator[os.DirEntry[str]]:
    """Follow links, but visit each folder once, and no hidden one."""
    visited = set()
    real_root = os.path.join(os.path.realpath(root), "")
    folders = deque([root])
    while folders:
        folder = folders.pop()
        real = os.path.join(os.path.realpath(folder), "")
        # A link to a folder above the root is a loop too, and would pull in all its neighbours.
        if real in visited or (real != real_root and real_root.startswith(real)):
            continue
        visited.add(real)
        try:
            with os.scandir(folder) as scan:
                entries = sorted(scan, key=lambda entry: entry.name)
        except OSError as error:
            failed.append(Failure(folder, f"the folder cannot be read: {error.strerror}"))
            continue
        for entry in entries:
            hidden, link = entry.name.startswith("."), entry.is_symlink()
            if os.path.isdir(entry) if link else entry.is_dir():
                if not hidden:  # links go last, so that a folder is known by its own name
                    (folders.appendleft if link else folders.append)(entry.path)
            else:
                yield entry


def _is_media(entry: os.DirEntry[str]) -> bool:
    suffix = os.path.splitext(entry.name)[1].lower()
    if suffix not in SUFFIXES or entry.name.startswith("._"):
        return False
    return suffix not in (".ts", ".mts") or not _is_typescript(entry)


def _is_typescript(entry: os.DirEntry[str]) -> bool:
    """A transport stream is a whole number of packets, or at least holds bytes that text lacks."""
    try:
        size = entry.stat().st_size
        if not entry.is_file() or (size > 16384 and (size % 188 == 0 or size % 192 == 0)):
            return False
        with open(entry, "rb") as file:
            return size > 0 and b"\0" not in file.read(1024)
    except OSError:
        return False
