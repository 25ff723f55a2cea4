"""Finds the media files under the paths and URLs that a user names, without decoding them.

A file that is named is always listed. In a folder, only files with a media suffix are, less the
clutter that merely looks like the user's media: waste bins and thumbnail folders, the movies of
Live Photos, action cameras' small copies, and other kinds of file that share a suffix with video.
What is passed over is counted, so that a run can say what it left out.
"""

import hashlib
import os
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from reelvec.errors import InputError, MediaError
from reelvec.media.containers import find_box, read_span, whole_file
from reelvec.media.files import EMPTY, SUFFIXES, Stamp, is_url, stamp_file, stored_path, suffix_of
from reelvec.results import Failure

_HIDDEN_FILES = "hidden files"
_HIDDEN_FOLDERS = "hidden or system folders"

# Waste bins, thumbnails and snapshots, in lower case.
_SYSTEM_FOLDERS = {
    *("$recycle.bin", "system volume information"),  # Windows
    *("@eadir", "#recycle", "#snapshot"),  # Synology
    *("@recycle", "@recently-snapshot"),  # QNAP
    "__macosx",  # zip files from macOS
    "lost+found",  # fsck
}
# Each with its parent. Elsewhere, a folder named "trash" may be a class of a data set.
_TAKEOUT_BINS = {("google photos", "trash"), ("google photos", "bin")}

_LIVE_STILL_SUFFIXES = (".heic", ".heif", ".jpg", ".jpeg")
_LIVE_MOVIE_SUFFIXES = (".mov", ".mp4")
_LIVE_PHOTO_TAG = b"com.apple.quicktime.content.identifier"
_MAX_LIVE_INDEX_BYTES = 1 << 20
_MAX_LIVE_SECONDS = 10  # most last 3

_PROXY_SUFFIXES = (".lrv", ".lrf")
_PROXIED_SUFFIXES = (".mp4", ".mov", ".360", ".insv", ".osv")
# What differs between the names of a video and its proxy: GoPro's GX010042 and GL010042, and
# Insta360's VID_20240101_120000_00_007 and LRV_20240101_120000_11_007.
_PROXY_NAME_MARKS = re.compile(r"^g[hlsx](?=\d{6}$)|^(pro_)?(vid|lrv)_|_[01]{2}(?=_\d{3}$)")

# Suffixes that video shares with other files. Go, Fortran, kernels and music trackers have .mod
# files too, TypeScript has .ts and .mts, and logs are rotated by number.
_VIDEO_SIGNATURES = {".mod": rb"\0\0\x01\xba", ".360": rb"....ftyp"}
_SUFFIXES_SHARED_WITH_TEXT = (".ts", ".mts", ".tp", ".trp", ".264", ".265", ".266", ".avc")


@dataclass
class Listing:
    """The files that `list_media` found, and those that it could not or did not take.

    Paths are spelt as they were reached from the given ones, and come in a stable order.
    """

    files: dict[str, Stamp] = field(default_factory=dict)
    order: list[str] = field(default_factory=list)  # the same paths, as often as they were named
    failed: list[Failure] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)  # the failed files that have no bytes
    passed_over: dict[str, str] = field(default_factory=dict)  # each file's kind, by path
    roots: list[str] = field(default_factory=list)  # the given folders
    folders: set[str] = field(default_factory=set)  # those, and where links in them lead

    def is_alias(self, path: str) -> bool:
        """Say whether this path is another name, through a link to a folder, of a listed file."""
        return path not in self.files and stored_path(path) in self.files

    def count_passed_over(self) -> dict[str, int]:
        """Return how many files of each kind were left out, the most frequent kind first."""
        counts = Counter(
            kind
            for path, kind in self.passed_over.items()
            if path not in self.files and path not in self.folders  # it may have been named too
        )
        return dict(counts.most_common())


@dataclass(frozen=True)
class Shard:
    """One machine's share, out of `count`, of files that several machines all list.

    A hash of the path decides a file's shard, so no file changes hands when others come or go.
    """

    number: int  # from 0
    count: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        """Read "i/n". Job arrays count from 0 or from 1, so n/n is the same shard as 0/n."""
        if match := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip()):
            number, count = map(int, match.groups())
            if count > 0 and number <= count:
                return cls(number % count, count)
        raise InputError(f"cannot read the shard {text!r}: give i/n, such as 3/8")

    def __contains__(self, path: str) -> bool:
        digest = hashlib.blake2b(os.fsencode(path), digest_size=8).digest()
        return int.from_bytes(digest) % self.count == self.number

    def of(self, listing: Listing) -> Listing:
        """Return this shard's part of a listing, without its folders."""
        return Listing(
            files={path: stamp for path, stamp in listing.files.items() if path in self},
            order=[path for path in listing.order if path in self],
            failed=[failure for failure in listing.failed if failure.path in self],
            empty=[path for path in listing.empty if path in self],
            passed_over={path: kind for path, kind in listing.passed_over.items() if path in self},
        )


def list_media(paths: Iterable[str], as_stored: bool = False) -> Listing:
    """List the files that are named, whatever their suffix, and the media inside named folders.

    With `as_stored`, a file has its `stored_path`, and so one name, however it was reached.
    """
    listing = Listing()
    for given in paths:
        path = stored_path(given) if as_stored else given.removeprefix("file://")
        if is_url(path):
            _add_url(path, listing)
        elif os.path.isdir(path):
            for file in _media_under(path, listing, resolve_links=as_stored):
                _add_file(file, listing)
        else:
            _add_file(path, listing)
    listing.failed = list(dict.fromkeys(listing.failed))
    return listing


def walk_files(root: str, failed: list[Failure]) -> Iterator[os.DirEntry[str]]:
    """Yield the files of any kind under a folder, but none that is hidden or in a waste bin.

    Links are followed, and each folder is visited once. Unreadable folders are added to `failed`.
    """
    for folder in _walk(root, Listing(failed=failed), resolve_links=False):
        yield from folder.files


def _add_file(path: str, listing: Listing) -> None:
    try:
        listing.files[path] = stamp_file(path)
    except MediaError as error:
        listing.failed.append(Failure(path, error.reason))
        if error.reason == EMPTY:
            listing.empty.append(path)
    else:
        listing.order.append(path)


def _add_url(url: str, listing: Listing) -> None:
    from reelvec.media.remote import list_url

    try:
        root, stamps = list_url(url, listing.failed)
    except MediaError as error:
        listing.failed.append(Failure(error.path, error.reason))
        return
    if root is not None:
        listing.roots.append(root)
        if stamps:
            listing.folders.add(root)
    for file_url, stamp in stamps.items():
        if root is not None and not _takes_remote_file(root, file_url, listing):
            continue
        if stamp is None:
            listing.failed.append(Failure(file_url, EMPTY))
            listing.empty.append(file_url)
        else:
            listing.files[file_url] = stamp
            listing.order.append(file_url)


def _takes_remote_file(root: str, url: str, listing: Listing) -> bool:
    """Say by its URL alone whether a file below `root` is media. If not, note it in `listing`."""
    *folders, name = url.removeprefix(root).split("/")  # the first is "", for the root
    path = root
    for parent, folder in pairwise(folders):
        path += f"/{folder}"
        if _is_clutter_folder(parent, folder):
            listing.passed_over[path] = _HIDDEN_FOLDERS
            return False
    if _is_hidden_media(name):
        listing.passed_over[url] = _HIDDEN_FILES
    elif name and not name.startswith("."):
        if suffix_of(name) in SUFFIXES:
            return True
        listing.passed_over[url] = suffix_of(name)
    return False


def _media_under(root: str, listing: Listing, resolve_links: bool) -> list[str]:
    """Return the sorted paths of the media under a local folder, and note the rest in `listing`."""
    listing.roots.append(root)
    found: list[str] = []
    for folder in _walk(root, listing, resolve_links):
        listing.folders.add(folder.reached_through)
        passed_over = {
            entry.path: suffix_of(entry.name) for entry in folder.files if not _is_media(entry)
        }
        media = [entry.path for entry in folder.files if entry.path not in passed_over]
        passed_over |= dict.fromkeys(_live_photo_movies(media), "Live Photo movies")
        passed_over |= dict.fromkeys(_proxy_movies(media), "small copies of videos")
        found += (path for path in media if path not in passed_over)
        listing.passed_over |= passed_over
    return sorted(found)


class _WalkedFolder(NamedTuple):
    """The files that lie directly in one folder."""

    reached_through: str  # the root, or the last link on the way from it
    files: list[os.DirEntry[str]]


def _walk(root: str, listing: Listing, resolve_links: bool) -> Iterator[_WalkedFolder]:
    """Visit each folder under `root` once. What is hidden or unreadable is noted in `listing`."""
    visited = set()
    real_root = os.path.join(os.path.realpath(root), "")
    waiting = deque([(root, root)])
    while waiting:
        reached_through, folder = waiting.pop()
        real_folder = os.path.join(os.path.realpath(folder), "")
        # A link to a folder above the root is a loop too, and would pull in all its neighbours.
        is_above_root = real_folder != real_root and real_root.startswith(real_folder)
        if real_folder in visited or is_above_root:
            continue
        visited.add(real_folder)
        try:
            with os.scandir(folder) as scan:
                entries = sorted(scan, key=lambda entry: entry.name)
        except OSError as error:
            listing.failed.append(Failure(folder, f"the folder cannot be read: {error.strerror}"))
            continue

        folder_name = os.path.basename(os.path.dirname(real_folder))
        files = []
        for entry in entries:
            is_link = entry.is_symlink()
            is_folder = os.path.isdir(entry) if is_link else entry.is_dir()
            if not is_folder:
                if not entry.name.startswith("."):
                    files.append(entry)
                elif _is_hidden_media(entry.name):
                    listing.passed_over[entry.path] = _HIDDEN_FILES
            elif _is_clutter_folder(folder_name, entry.name):
                listing.passed_over[entry.path] = _HIDDEN_FOLDERS
            elif is_link:  # links go last, so that a folder is known by its own name
                target = os.path.realpath(entry) if resolve_links else entry.path
                waiting.appendleft((target, target))
            else:
                waiting.append((reached_through, entry.path))
        yield _WalkedFolder(reached_through, files)


def _is_clutter_folder(parent_name: str, name: str) -> bool:
    if name.startswith(".") or name == "RECYCLER":  # in any other case it is an ordinary word
        return True
    return name.lower() in _SYSTEM_FOLDERS or (parent_name.lower(), name.lower()) in _TAKEOUT_BINS


def _is_hidden_media(name: str) -> bool:
    is_attribute_file = name.startswith("._")  # macOS keeps the attributes of NAME in ._NAME
    return name.startswith(".") and not is_attribute_file and suffix_of(name) in SUFFIXES


def _is_media(entry: os.DirEntry[str]) -> bool:
    """Judge a file by its suffix and, where other kinds of file share that, by its first bytes."""
    suffix = suffix_of(entry.name)
    try:
        if suffix in _VIDEO_SIGNATURES and entry.is_file():
            with open(entry, "rb") as file:
                return bool(re.match(_VIDEO_SIGNATURES[suffix], file.read(8), re.DOTALL))
        if suffix in _SUFFIXES_SHARED_WITH_TEXT and entry.is_file():
            return not _is_text(entry)
    except OSError:
        return True  # reading it as a video reports the cause
    return suffix in SUFFIXES


def _is_text(entry: os.DirEntry[str]) -> bool:
    """Say whether a file is text. A video stream has a size of whole packets, or a zero byte."""
    size = entry.stat().st_size
    if size > 16384 and (size % 188 == 0 or size % 192 == 0):
        return False
    with open(entry, "rb") as file:
        return size > 0 and b"\0" not in file.read(1024)


def _live_photo_movies(paths: list[str]) -> list[str]:
    """Return the movies of Live Photos whose stills are among `paths` too."""
    names = [os.path.splitext(path) for path in paths]
    still_stems = {stem for stem, suffix in names if suffix.lower() in _LIVE_STILL_SUFFIXES}
    beside_stills = [
        stem + suffix
        for stem, suffix in names
        if stem in still_stems and suffix.lower() in _LIVE_MOVIE_SUFFIXES
    ]
    return [path for path in beside_stills if _is_live_photo_movie(path)]


def _is_live_photo_movie(path: str) -> bool:
    """Say whether a movie is short and has Apple's tag.

    The name is not enough: a film may lie beside its poster, and cameras reuse numbers. Nor is the
    tag, which a film that was made of Live Photos may have inherited.
    """
    if not os.path.isfile(path):  # a pipe would block
        return False
    try:
        with open(path, "rb") as file:
            movie_box = find_box(file, whole_file(file), b"moov")
            index = read_span(file, movie_box, _MAX_LIVE_INDEX_BYTES)
    except OSError:
        return False  # reading it as a video reports the cause
    _, _, header = index.partition(b"mvhd")
    ticks_per_second = int.from_bytes(header[12:16])
    duration_ticks = int.from_bytes(header[16:20])
    return _LIVE_PHOTO_TAG in index and duration_ticks < _MAX_LIVE_SECONDS * ticks_per_second


def _proxy_movies(paths: list[str]) -> list[str]:
    """Return the small copies that action cameras write beside videos that are among `paths`."""
    recordings = {_recording_of(path) for path in paths if path.lower().endswith(_PROXIED_SUFFIXES)}
    proxies = (path for path in paths if path.lower().endswith(_PROXY_SUFFIXES))
    return [path for path in proxies if _recording_of(path) in recordings]


def _recording_of(path: str) -> str:
    """Return the part of a name that a video and its small copy have in common."""
    stem, _ = os.path.splitext(os.path.basename(path))
    return _PROXY_NAME_MARKS.sub("", stem.lower())
