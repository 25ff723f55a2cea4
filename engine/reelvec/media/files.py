"""What can be known of one file without reading it: its kind, its name in a store, its identity.

Two values identify a file. Its *stamp*, the size and modification time, changes when the file is
written to. Its *birth*, the inode and time of creation, outlasts a write and a rename, and so
tells a file that was edited or moved from another file that took its name.
"""

import ctypes
import os
import re
import stat
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from reelvec.errors import MediaError


def _suffixes(words: str) -> frozenset[str]:
    return frozenset(f".{word}" for word in words.split())


_COMMON_VIDEO = _suffixes(
    """3g2 3gp 3gp2 3gpp amv asf avi divx dv dvr-ms f4v flv gif gxf ivf m1v m2p m2t m2ts m2v m4v mj2
    mk3d mkv mov mp4 mpe mpeg mpg mqv mts mxf nsv nuv ogm ogv qt rm rmvb ts vob webm wmv wtv xvid
    y4m"""
)
_CAMERA_VIDEO = _suffixes("360 dav ifv insv lrf lrv mod osv tod tp trp vro")
_RAW_VIDEO = _suffixes("264 265 266 apv avc h263 h264 h265 h266 hevc mjpeg mjpg obu vc1 vvc")
VIDEO_SUFFIXES = _COMMON_VIDEO | _CAMERA_VIDEO | _RAW_VIDEO
IMAGE_SUFFIXES = _suffixes(
    """apng avif avifs bmp dib heic heics heif heifs hif insp jfi jfif jif jpe jpeg jpg jps mpo pbm
    pgm pjp pjpeg png pnm ppm tif tiff webp"""
)
SUFFIXES = VIDEO_SUFFIXES | IMAGE_SUFFIXES

# Reasons for a file's failure.
EMPTY = "the file is empty"
MISSING = "no such file or folder"
CHANGED = "the file changed while it was being read"

_URL = re.compile(r"[a-z][a-z0-9+]+://")

# Python does not give a file's time of creation on Linux, so the C library's statx is called.
_statx = getattr(ctypes.CDLL(None), "statx", None) if sys.platform == "linux" else None
_STATX_RESULT = struct.Struct("=I28xQ40xqI164x")  # the mask, the inode, and the time of creation
_AT_FDCWD = -100
_STATX_BTIME = 0x800
_CLOCK_STEP_NS = 10_000_000  # by which a file's times may lag


def suffix_of(name: str) -> str:
    """Return a name's suffix in lower case, with its dot, or else the words "no suffix"."""
    return os.path.splitext(name)[1].lower() or "no suffix"


def is_url(path: str) -> bool:
    """Say whether a path is a URL. A local file that is named like one is not."""
    return bool(_URL.match(path)) and not os.path.lexists(path)


def stored_path(path: str) -> str:
    """Spell a path as stores do: folders are resolved, and a link to a file keeps its own name."""
    path = path.removeprefix("file://")
    if is_url(path):
        return path
    if os.path.isdir(path):
        return os.path.realpath(path)
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


class Stamp(NamedTuple):
    """A file's size and modification time, which tell on any machine that it has changed."""

    size: int
    mtime_ns: int


def stamp_file(path: str) -> Stamp:
    """Return a local file's stamp.

    Raise `MediaError` unless it is a regular file with content: a pipe would block a read.
    """
    try:
        status = os.stat(path)
    except FileNotFoundError:
        hint = " (only local files are read here)" if "://" in path else ""
        raise MediaError(path, MISSING + hint, lasting=False) from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise MediaError(path, f"cannot be read: {cause}", lasting=False) from error
    if not stat.S_ISREG(status.st_mode):
        raise MediaError(path, "not a regular file", lasting=False)
    if not status.st_size:
        raise MediaError(path, EMPTY)
    mtime_ns = (status.st_mtime_ns + 2**63) % 2**64 - 2**63  # wrapped into SQLite's signed 64 bits
    return Stamp(status.st_size, mtime_ns)


def check_unchanged(path: str, stamp: Stamp) -> None:
    """Raise `MediaError` unless the file still has this stamp."""
    if stamp_file(path) != stamp:
        raise MediaError(path, CHANGED, lasting=False)


@contextmanager
def unchanged(path: str, stamp: Stamp) -> Iterator[None]:
    """Check the stamp when the block ends. A change outranks any error that the block raised."""
    try:
        yield
    finally:
        check_unchanged(path, stamp)


def touched_since(path: str, time_ns: int) -> bool:
    """Say whether a local file may have been edited after this time, even if its stamp is the same.

    Programs can put a file's modification time back after an edit, but not its change time. Unlike
    a stamp, that time means nothing on another machine.
    """
    try:
        return time_ns < os.stat(path).st_ctime_ns <= time.time_ns()
    except OSError:  # as for a URL, whose stamp is its ETag
        return False


def birth_of(path: str) -> str | None:
    """Return a file's inode and time of creation as a text, or None where they are not known.

    The inode alone would not do, as the next new file gets that of a deleted one. Only on Linux is
    the text INODE@NANOSECONDS, which `existed_beside` relies on.
    """
    if _statx:
        result = ctypes.create_string_buffer(_STATX_RESULT.size)
        failed = _statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, result)
        mask, inode, seconds, nanoseconds = _STATX_RESULT.unpack(result.raw)
        if failed or not mask & _STATX_BTIME:
            return None
        return f"{inode}@{seconds * 10**9 + nanoseconds}"
    try:
        status = os.stat(path)
    except OSError:
        return None
    created = getattr(status, "st_birthtime", None)
    return f"{status.st_ino} {created}" if created else None


def is_same_birth(one: str | None, other: str | None) -> bool:
    """Say whether two births are known, and are those of one file."""
    return one is not None and one == other


def existed_beside(birth: str | None, other: str | None, time_ns: int) -> bool:
    """Say whether two files, given by their births, existed at the same time.

    `other` was seen at `time_ns`. If `birth` is earlier than that, its file is a different one, and
    not a later save of the other. Only births from Linux can tell: other systems, and their disks,
    hand a file's time of creation on to its next save.
    """
    created_ns = _linux_creation_ns(birth)
    other_created_ns = _linux_creation_ns(other)
    if created_ns is None or other_created_ns is None or created_ns == other_created_ns:
        return False
    return created_ns + _CLOCK_STEP_NS < time_ns


def _linux_creation_ns(birth: str | None) -> int | None:
    _, _, created = (birth or "").partition("@")
    return int(created) if created else None
