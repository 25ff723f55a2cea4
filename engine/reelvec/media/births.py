"""What tells a file that was moved or written to from another file that took its name."""

import ctypes
import os
import struct
import sys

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
