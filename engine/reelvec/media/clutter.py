"""What lies among people's media, and looks like media by its suffix, but is not to be found."""

import os

from reelvec.media._truncation import mp4_boxes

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
            for kind, start, end in mp4_boxes(file, file.seek(0, os.SEEK_END)):
                if kind == b"moov":
                    file.seek(start)
                    index = file.read(min(end - start, _MAX_LIVE_INDEX_BYTES))
                    # A film that was made of Live Photos may have inherited the key.
                    header = index.partition(b"mvhd")[2]
                    second, length = int.from_bytes(header[12:16]), int.from_bytes(header[16:20])
                    return _LIVE_KEY in index and length < _MAX_LIVE_SECONDS * second
    except OSError:
        pass  # reading it as a video reports the cause
    return False


def is_typescript(entry: os.DirEntry[str]) -> bool:
    """A transport stream is a whole number of packets, or at least holds bytes that text lacks."""
    try:
        size = entry.stat().st_size
        if not entry.is_file() or (size > 16384 and (size % 188 == 0 or size % 192 == 0)):
            return False
        with open(entry, "rb") as file:
            return size > 0 and b"\0" not in file.read(1024)
    except OSError:
        return False
