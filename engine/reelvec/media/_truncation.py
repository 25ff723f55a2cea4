"""Tell from a container's own sizes that a file was cut short.

FFmpeg plays what is there and says nothing, which would index half a download as the whole.
Streams that state no size (MPEG-TS, MPEG-PS, live WebM) cannot be checked.
"""

import os
from typing import BinaryIO

_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_MAX_BOXES = 1_000_000


def missing_bytes(file: BinaryIO, demuxer: str) -> int:
    """Return how far the declared end lies past the real one; 0 for a whole file."""
    size = file.seek(0, os.SEEK_END)
    declared_end = {"mov": _mp4_end, "avi": _avi_end, "matroska": _matroska_end}.get(demuxer)
    return max(declared_end(file, size) - size, 0) if declared_end else 0


def _read(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


def _mp4_end(file: BinaryIO, size: int) -> int:
    offset = 0
    for _ in range(_MAX_BOXES):
        header = _read(file, offset, 16)
        length = int.from_bytes(header[:4])
        if length == 1:
            length = int.from_bytes(header[8:])
        if length < 8:
            break
        offset += length
        if offset >= size:
            # Cameras append trailers that are not boxes, so only the media's own boxes count.
            return offset if header[4:8] in (b"mdat", b"moov", b"moof") else size
    return size


def _avi_end(file: BinaryIO, size: int) -> int:
    offset = 0
    while offset < size and (header := _read(file, offset, 8)).startswith(b"RIFF"):
        length = int.from_bytes(header[4:], "little")
        if length in (0, 0xFFFFFFFF):  # written to a pipe
            return size
        offset += 8 + length
    # Some muxers count the chunk's own header or a pad byte that they never write.
    return offset if offset > size + 8 else size


def _matroska_end(file: BinaryIO, size: int) -> int:
    head = _read(file, 0, 256)
    before, found, rest = head.partition(_MATROSKA_SEGMENT)
    if not found or not rest or not rest[0]:
        return size
    width = 9 - rest[0].bit_length()
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(rest[:width]) & unknown
    return size if length == unknown else len(before) + len(found) + width + length
