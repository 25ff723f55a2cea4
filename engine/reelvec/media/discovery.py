"""TODO: say what this is."""

import hashlib
import os
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from reelvec.errors import InputError, MediaError, first_line
from reelvec.media.boxes import find_box, read_span, whole_file
from reelvec.media.files import EMPTY, SUFFIXES, Stamp, is_url, stamp_file, stored_path, suffix_of
from reelvec.media.remote import _WEB, _reaching, _stamp
from reelvec.results import Failure

HIDDEN_FILES, HIDDEN_FOLDERS = "hidden files", "hidden or system folders"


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


def is_hidden_media(name: str) -> bool:
    """macOS keeps the attributes of NAME in ._NAME."""
    return name.startswith(".") and not name.startswith("._") and suffix_of(name) in SUFFIXES


def list_media(paths: Iterable[str], as_stored: bool = False) -> Listing:
    """List files that are named, whatever their suffix, and media files inside named folders.

    With `as_stored`, a file has its `stored_path`, and so one name, however it was reached.
    """
    listing = Listing()
    for given in paths:
        path = stored_path(given) if as_stored else given.removeprefix("file://")
        if is_url(path):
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


def list_url(url: str, listing: Listing) -> None:
    """Add one file, or the media files below a prefix. A web page's links are not followed."""
    try:
        with _reaching(url) as (system, inner):
            about = system.info(inner)
            found = {url: about}
            if about["type"] == "directory" and not url.startswith(_WEB):
                root = url.rstrip("/")
                below = _files_below(system, inner, root, listing)
                names = {name.removeprefix(inner.rstrip("/")): own for name, own in below.items()}
                found = {root + n: names[n] for n in sorted(names) if _is_taken(root, n, listing)}
                listing.roots.append(root)
                listing.folders |= {root} if below else set()
    except MediaError as error:
        listing.failed.append(Failure(error.path, error.reason))
        return
    for name, own in found.items():
        if own.get("size") == 0:
            listing.failed.append(Failure(name, EMPTY))
            listing.empty.append(name)
        else:
            listing.files[name] = _stamp(own)
            listing.order.append(name)


def _files_below(system: Any, top: str, root: str, listing: Listing) -> dict[str, Any]:
    """Report a folder that is locked: `find` would leave it out in silence. `root` is top's URL."""
    if system.async_impl:  # an object store has no folders, and lists a whole prefix at once
        return dict(system.find(top, detail=True))
    files, folders = {}, [top]
    while folders:
        folder = folders.pop()
        try:
            entries = system.ls(folder, detail=True)
        except (PermissionError, FileNotFoundError) as error:
            url = root + folder.removeprefix(top.rstrip("/"))
            listing.failed.append(Failure(url, f"the folder cannot be read: {first_line(error)}"))
            continue
        for entry in entries:
            if entry["type"] != "directory":
                files[entry["name"]] = entry
            elif entry["name"].rstrip("/") != folder.rstrip("/"):  # some list a folder in itself
                folders.append(entry["name"])
    return files


def _is_taken(root: str, name: str, listing: Listing) -> bool:
    """Count what is not, as in a local folder. `name` starts with a slash."""
    *folders, file = name.split("/")
    for depth, pair in enumerate(pairwise(folders), 2):
        if is_clutter_folder(*pair):
            listing.passed_over[root + "/".join(folders[:depth])] = HIDDEN_FOLDERS
            return False
    if is_hidden_media(file):
        listing.passed_over[root + name] = HIDDEN_FILES
    elif file and not file.startswith("."):
        if suffix_of(file) in SUFFIXES:
            return True
        listing.passed_over[root + name] = suffix_of(file)
    return False


# MERGED: What lies among people's media, and looks like media by its suffix, but is not.

# Waste bins, thumbnails and snapshots: of Windows, Synology, QNAP, macOS's zip files and fsck.
_FOLDERS = frozenset(
    (
        *("$recycle.bin", "system volume information"),
        *("@eadir", "#recycle", "#snapshot"),
        *("@recycle", "@recently-snapshot"),
        "__macosx",
        "lost+found",
    )
)
# Elsewhere, a folder named "trash" may be a class of a data set.
_TAKEOUT_BINS = frozenset((("google photos", "trash"), ("google photos", "bin")))
_LIVE_STILLS, _LIVE_MOVIES = (".heic", ".heif", ".jpg", ".jpeg"), (".mov", ".mp4")
_LIVE_KEY = b"com.apple.quicktime.content.identifier"
_MAX_LIVE_INDEX_BYTES = 1 << 20
_MAX_LIVE_SECONDS = 10  # most last 3
_PROXIES, _PROXIED = (".lrv", ".lrf"), (".mp4", ".mov", ".360", ".insv", ".osv")
# What differs between the names of a video and its proxy: GoPro's GX010042 and GL010042, and
# Insta360's VID_20240101_120000_00_007 and LRV_20240101_120000_11_007.
_PROXY_MARKS = re.compile(r"^g[hlsx](?=\d{6}$)|^(pro_)?(vid|lrv)_|_[01]{2}(?=_\d{3}$)")
# Go, Fortran, kernels and music trackers have .mod files too, and logs are rotated by number.
_BEGINNINGS = {
    ".mod": rb"\0\0\x01\xba",
    ".360": rb"....ftyp",
}
_TEXT_NAMESAKES = (".ts", ".mts", ".tp", ".trp", ".264", ".265", ".266", ".avc")


def is_clutter_folder(parent: str, name: str) -> bool:
    """Both are bare names."""
    if name.startswith(".") or name == "RECYCLER":  # in any other case it is an ordinary word
        return True
    return name.lower() in _FOLDERS or (parent.lower(), name.lower()) in _TAKEOUT_BINS


def live_movies(paths: list[str]) -> list[str]:
    """Return the movies of Live Photos whose stills are among `paths` too."""
    parts = [os.path.splitext(path) for path in paths]
    stills = {stem for stem, suffix in parts if suffix.lower() in _LIVE_STILLS}
    pairs = (stem + end for stem, end in parts if stem in stills and end.lower() in _LIVE_MOVIES)
    return list(filter(_is_live, pairs))


def _is_live(path: str) -> bool:
    """The name is not enough: a film may lie beside its poster, and cameras reuse numbers."""
    if not os.path.isfile(path):  # a pipe would block
        return False
    try:
        with open(path, "rb") as file:
            movie = find_box(file, whole_file(file), b"moov")
            index = read_span(file, movie, _MAX_LIVE_INDEX_BYTES)
    except OSError:
        return False  # reading it as a video reports the cause
    # A film that was made of Live Photos may have inherited the key.
    header = index.partition(b"mvhd")[2]
    second = int.from_bytes(header[12:16])
    length = int.from_bytes(header[16:20])
    return _LIVE_KEY in index and length < _MAX_LIVE_SECONDS * second


def proxy_movies(paths: list[str]) -> list[str]:
    """Return the small copies that action cameras write beside videos that are among `paths`."""

    def recording(path: str) -> str:
        name = os.path.splitext(os.path.basename(path))[0]
        return _PROXY_MARKS.sub("", name.lower())

    originals = {recording(path) for path in paths if path.lower().endswith(_PROXIED)}
    proxies = (path for path in paths if path.lower().endswith(_PROXIES))
    return [path for path in proxies if recording(path) in originals]


def is_namesake(entry: os.DirEntry[str], suffix: str) -> bool:
    """Say whether a file is of another kind that has the same suffix, as TypeScript is."""
    if suffix not in _BEGINNINGS:
        return suffix in _TEXT_NAMESAKES and _is_text(entry)
    try:
        if not entry.is_file():
            return False
        with open(entry, "rb") as file:
            return not re.match(_BEGINNINGS[suffix], file.read(8), re.DOTALL)
    except OSError:
        return False


def _is_text(entry: os.DirEntry[str]) -> bool:
    """A transport stream is a whole number of packets, or at least holds bytes that text lacks."""
    try:
        size = entry.stat().st_size
        if not entry.is_file() or (size > 16384 and (size % 188 == 0 or size % 192 == 0)):
            return False
        with open(entry, "rb") as file:
            return size > 0 and b"\0" not in file.read(1024)
    except OSError:
        return False


# MERGED: One of several machines' shares of the same files.


@dataclass(frozen=True)
class Shard:
    """A path decides its shard, so no file changes hands when others come or go."""

    number: int
    count: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        """Number them from 0 or from 1, as the job array does: n/n is 0/n."""
        found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
        if not found or not 0 <= int(found[1]) <= int(found[2]) > 0:
            raise InputError(f"cannot read the shard {text!r}: give i/n, such as 3/8")
        return cls(int(found[1]) % int(found[2]), int(found[2]))

    def __contains__(self, path: str) -> bool:
        digest = hashlib.blake2b(os.fsencode(path), digest_size=8).digest()
        return int.from_bytes(digest) % self.count == self.number

    def of(self, listing: Listing) -> Listing:
        return Listing(
            {path: stamp for path, stamp in listing.files.items() if path in self},
            [path for path in listing.order if path in self],
            [failure for failure in listing.failed if failure.path in self],
            passed_over={path: kind for path, kind in listing.passed_over.items() if path in self},
        )
