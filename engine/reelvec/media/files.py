"""Find media files under the paths that a user names, without decoding them."""

import os
import re
import stat
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from reelvec.errors import MediaError
from reelvec.media.clutter import is_clutter_folder, is_namesake, live_movies, proxy_movies
from reelvec.results import Failure

_VIDEO = """3g2 3gp 3gp2 3gpp amv asf avi divx dv dvr-ms f4v flv gif gxf ivf m1v m2p m2t m2ts m2v
    m4v mj2 mk3d mkv mov mp4 mpe mpeg mpg mqv mts mxf nsv nuv ogm ogv qt rm rmvb ts vob webm wmv
    wtv xvid y4m"""
_CAMERA_VIDEO = "360 dav ifv insv lrf lrv mod osv tod tp trp vro"
_RAW_VIDEO = "264 265 266 apv avc h263 h264 h265 h266 hevc mjpeg mjpg obu vc1 vvc"
_IMAGE = """apng avif avifs bmp dib heic heics heif heifs hif insp jfi jfif jif jpe jpeg jpg jps mpo
    pbm pgm pjp pjpeg png pnm ppm tif tiff webp"""
VIDEO_SUFFIXES = frozenset(
    f".{suffix}" for suffix in f"{_VIDEO} {_CAMERA_VIDEO} {_RAW_VIDEO}".split()
)
SUFFIXES = VIDEO_SUFFIXES | {f".{suffix}" for suffix in _IMAGE.split()}
HIDDEN_FILES, HIDDEN_FOLDERS = "hidden files", "hidden or system folders"
EMPTY = "the file is empty"
_URL = re.compile(r"[a-z][a-z0-9+]+://")


class Stamp(NamedTuple):
    """What tells that a file has changed. It holds across machines, unlike `touched_since`."""

    size: int
    mtime_ns: int


@dataclass
class Listing:
    """Paths are spelt as they were reached from the given ones, in a stable order."""

    files: dict[str, Stamp] = field(default_factory=dict)
    order: list[str] = field(default_factory=list)  # the same paths, as often as they were named
    failed: list[Failure] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)  # the failed files that have no bytes
    passed_over: dict[str, str] = field(default_factory=dict)  # each file's kind, by path
    roots: list[str] = field(default_factory=list)  # the given folders
    folders: set[str] = field(default_factory=set)  # those, and where links in them lead

    def is_alias(self, path: str) -> bool:
        """Say whether a listed file is reached by this path too, through a link to a folder."""
        return path not in self.files and stored_path(path) in self.files

    def count_passed_over(self) -> dict[str, int]:
        """Return the number of each kind, the most frequent first."""
        left = (p for p in self.passed_over if p not in self.files and p not in self.folders)
        return dict(Counter(self.passed_over[path] for path in left).most_common())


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
        raise MediaError(path, EMPTY)
    return Stamp(status.st_size, (status.st_mtime_ns + 2**63) % 2**64 - 2**63)  # fits SQLite


def check_unchanged(path: str, stamp: Stamp) -> None:
    if stamp_file(path) != stamp:
        raise MediaError(path, "the file changed while it was being read", lasting=False)


@contextmanager
def unchanged(path: str, stamp: Stamp) -> Iterator[None]:
    """Whatever the block made of a file that changed under it, the change is the error."""
    try:
        yield
    finally:
        check_unchanged(path, stamp)


def touched_since(path: str, time_ns: int) -> bool:
    """Programs can put a file's modification time back after an edit, but not its change time."""
    try:
        return time_ns < os.stat(path).st_ctime_ns <= time.time_ns()
    except OSError:  # as for a URL, whose stamp is its ETag
        return False


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower() or "no suffix"


def is_hidden_media(name: str) -> bool:
    """macOS keeps the attributes of NAME in ._NAME."""
    return name.startswith(".") and not name.startswith("._") and suffix_of(name) in SUFFIXES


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


def list_media(paths: Iterable[str], as_stored: bool = False) -> Listing:
    """List files that are named, whatever their suffix, and media files inside named folders.

    With `as_stored`, a file has its `stored_path`, and so one name, however it was reached.
    """
    listing = Listing()
    for given in paths:
        path = stored_path(given) if as_stored else given.removeprefix("file://")
        if is_url(path):
            from reelvec.media.remote import list_url

            list_url(path, listing)
            continue
        for name in _media_under(path, listing, as_stored) if os.path.isdir(path) else [path]:
            try:
                listing.files[name] = stamp_file(name)
                listing.order.append(name)
            except MediaError as error:
                listing.failed.append(Failure(name, error.reason))
                listing.empty += [name] if error.lasting else []
    listing.failed = list(dict.fromkeys(listing.failed))
    return listing


def walk_files(root: str, failed: list[Failure]) -> Iterator[os.DirEntry[str]]:
    """Follow links, but visit each folder once, and nothing that is hidden or thrown away."""
    for _, entries in _walk(root, Listing(failed=failed), resolve=False):
        yield from entries


def _media_under(root: str, listing: Listing, resolve: bool) -> list[str]:
    listing.roots.append(root)
    found: list[str] = []
    for top, entries in _walk(root, listing, resolve):
        listing.folders.add(top)
        left = {entry.path: suffix_of(entry.name) for entry in entries if not _is_media(entry)}
        media = [entry.path for entry in entries if entry.path not in left]
        left |= dict.fromkeys(live_movies(media), "Live Photo movies")
        left |= dict.fromkeys(proxy_movies(media), "small copies of videos")
        found += (path for path in media if path not in left)
        listing.passed_over |= left
    return sorted(found)


def _walk(
    root: str, listing: Listing, resolve: bool
) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
    """Yield each folder's files, after the root or the link through which it was reached."""
    visited = set()
    real_root = os.path.join(os.path.realpath(root), "")
    folders = deque([(root, root)])
    while folders:
        top, folder = folders.pop()
        real = os.path.join(os.path.realpath(folder), "")
        # A link to a folder above the root is a loop too, and would pull in all its neighbours.
        if real in visited or (real != real_root and real_root.startswith(real)):
            continue
        visited.add(real)
        try:
            with os.scandir(folder) as scan:
                entries = sorted(scan, key=lambda entry: entry.name)
        except OSError as error:
            listing.failed.append(Failure(folder, f"the folder cannot be read: {error.strerror}"))
            continue
        files, parent = [], os.path.basename(os.path.dirname(real))
        for entry in entries:
            link = entry.is_symlink()
            if not (os.path.isdir(entry) if link else entry.is_dir()):
                if not entry.name.startswith("."):
                    files.append(entry)
                elif is_hidden_media(entry.name):
                    listing.passed_over[entry.path] = HIDDEN_FILES
            elif is_clutter_folder(parent, entry.name):
                listing.passed_over[entry.path] = HIDDEN_FOLDERS
            elif link:  # links go last, so that a folder is known by its own name
                target = os.path.realpath(entry) if resolve else entry.path
                folders.appendleft((target, target))
            else:
                folders.append((top, entry.path))
        yield top, files


def _is_media(entry: os.DirEntry[str]) -> bool:
    suffix = suffix_of(entry.name)
    return suffix in SUFFIXES and not is_namesake(entry, suffix)
