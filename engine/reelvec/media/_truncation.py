"""Tell from a container's own sizes that a file was cut short.

FFmpeg plays what is there and says nothing, which would index half a download as the whole.
Streams that state no size (MPEG-TS, MPEG-PS, live WebM) cannot be checked.
"""

import os
import struct
from typing import BinaryIO

_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_MAX_BOXES = 1_000_000


def missing_bytes(file: BinaryIO, demuxer: str) -> int:
    """Return how far the declared end lies past the real one; 0 for a whole file."""
    size = file.seek(0, os.SEEK_END)
    declared_end = _DECLARED_ENDS.get(demuxer)
    if declared_end is None:
        return 0
    end, tail = declared_end(file, size), min(size // 4, 1 << 16)
    # A download that was given its full size at the start, and never finished, ends in zeros.
    if demuxer in ("avi", "matroska") and end == size and not any(_read(file, size - tail, tail)):
        return tail
    return max(end - size, 0)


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


def _flv_end(file: BinaryIO, size: int) -> int:
    # Editors leave the stated size stale, so a file that ends on a whole tag counts as whole.
    last_tag = int.from_bytes(_read(file, size - 4, 4))
    if 11 <= last_tag < size - 4 and (
        int.from_bytes(_read(file, size - 3 - last_tag, 3)) == last_tag - 11
    ):
        return size
    stated = _read(file, 0, 4096).partition(b"\x08filesize\x00")[2][:8]
    return int(struct.unpack(">d", stated)[0]) if len(stated) == 8 else size


def _gif_end(file: BinaryIO, size: int) -> int:
    """Follow the blocks. A missing trailer is common and costs no frame."""

    def palette_bytes(flags: bytes) -> int:
        return 3 << (flags[0] & 7) + 1 if flags and flags[0] & 0x80 else 0

    if _read(file, size - 2, 2) == b"\0;":  # the last block's end, and the trailer
        return size
    offset = 13 + palette_bytes(_read(file, 10, 1))
    while (head := _read(file, offset, 10))[:1] in (b"!", b","):
        offset += 2 if head[:1] == b"!" else 11 + palette_bytes(head[9:])
        while (length := _read(file, offset, 1)) not in (b"", b"\0"):
            offset += 1 + length[0]
        offset += 1
    return offset


def _asf_end(file: BinaryIO, size: int) -> int:
    properties = _read(file, 0, 1 << 16).partition(_ASF_FILE_PROPERTIES)[2]
    is_broadcast = properties[72:73] and properties[72] & 1
    return size if is_broadcast else int.from_bytes(properties[24:32], "little")


def _ogg_end(file: BinaryIO, size: int) -> int:
    """Follow the pages. Only a cut that falls exactly between two goes unseen."""
    offset = 0
    while (head := _read(file, offset, 27 + 255)).startswith(b"OggS"):
        segments = head[26] if len(head) > 26 else 0
        offset += 27 + segments + sum(head[27 : 27 + segments])
    return offset


_DECLARED_ENDS = {
    "asf": _asf_end,
    "ogg": _ogg_end,
    "mov": _mp4_end,
    "avi": _avi_end,
    "matroska": _matroska_end,
    "flv": _flv_end,
    "gif": _gif_end,
}
