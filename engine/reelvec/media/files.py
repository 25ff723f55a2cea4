"""Find media files under the paths that a user names, without decoding them."""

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
EMPTY = "the file is empty"
_URL = re.compile(r"[a-z][a-z0-9+]+://")


class Stamp(NamedTuple):
    """What tells that a file has changed. It holds across machines, unlike `touched_since`."""

    size: int
    mtime_ns: int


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


# MERGED: What tells a file that was moved or written to from another file that took its name.

_AT_FDCWD = -100
_STATX_BTIME = 0x800
_STATX = struct.Struct("=I28xQ40xqI164x")  # Linux's: the mask, the inode, and the time of creation
_CLOCK_STEP_NS = 10_000_000  # by which a file's times may lag
_statx = getattr(ctypes.CDLL(None), "statx", None) if sys.platform == "linux" else None


def birth_of(path: str) -> str | None:
    """Return a file's inode and time of creation, or None where they are not known.

    Both outlast a rename and a write. The inode alone would not do, as the next new file gets that
    of a deleted one.
    """
    if _statx:  # Python does not give the time of creation on Linux
        buffer = ctypes.create_string_buffer(_STATX.size)
        failed = _statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, buffer)
        mask, inode, seconds, nanoseconds = _STATX.unpack(buffer.raw)
        return (
            None
            if failed or not mask & _STATX_BTIME
            else f"{inode}@{seconds * 10**9 + nanoseconds}"
        )
    try:
        status = os.stat(path)
    except OSError:
        return None
    created = getattr(status, "st_birthtime", None)
    return f"{status.st_ino} {created}" if created else None


def existed_beside(birth: str | None, other: str | None, time_ns: int) -> bool:
    """Say whether a file was there already when `other` was seen, and so is no later save of it.

    Other systems than Linux, and their disks, hand a file's time of creation on to its next save.
    """
    created, other_created = ((text or "").partition("@")[2] for text in (birth, other))
    if not (created and other_created) or created == other_created:
        return False
    return int(created) + _CLOCK_STEP_NS < time_ns


def is_same_birth(one: str | None, other: str | None) -> bool:
    return one is not None and one == other
