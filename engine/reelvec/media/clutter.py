"""What lies among people's media, and looks like media by its suffix, but is not to be found."""

import os
import re

from reelvec.media.boxes import find_box, read_span, whole_file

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
