"""Tell from a container's own sizes that a file was cut short.

FFmpeg plays what is there and says nothing, which would index half a download as the whole.
A stream that states no size (Ogg, live WebM) is judged by its last packet, so a cut that falls
exactly between two goes unseen. MPEG-TS and MPEG-PS may end anywhere: recorders stop, and split
their files, at any byte.
"""

import math
import os
import struct
from typing import BinaryIO

from reelvec.media import Unreadable
from reelvec.media.boxes import (
    MATROSKA_CLUSTER,
    MATROSKA_SEGMENT,
    MAX_PARTS,
    Span,
    matroska_element,
    mp4_boxes,
)

_MATROSKA_MEDIA = (MATROSKA_CLUSTER, 0xA3, 0xA0)  # with the two kinds of block
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
# How many zeros at its end a whole file never has. A small, flat picture may have some.
_TELLING_ZEROS = {"avi": 0, "matroska": 0, "mpegts": 0, "heif": 4096, "webp": 4096}


def check_whole(file: BinaryIO, container: str) -> None:
    if missing := missing_bytes(file, container):
        raise Unreadable(f"the file is truncated: at least {missing:,} bytes are missing")


def missing_bytes(file: BinaryIO, container: str) -> int:
    """Return how far the declared end lies past the real one; 0 for a whole file."""
    size = file.seek(0, os.SEEK_END)
    declared_end = _DECLARED_ENDS.get(container)
    if declared_end is None:
        return 0
    end, tail = declared_end(file, size), min(size // 4, 1 << 16)
    # A download that was given its full size at the start, and never finished, ends in zeros.
    is_telling = end == size and tail >= _TELLING_ZEROS.get(container, math.inf)
    if is_telling and not any(_read(file, size - tail, tail)):
        return tail
    return max(end - size, 0)


def _read(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(max(offset, 0))
    return file.read(count)


def _mp4_end(file: BinaryIO, size: int) -> int:
    # Cameras append trailers that are not boxes, so only the media's own boxes count.
    boxes = mp4_boxes(file, Span(0, size))
    ends = (span.end for kind, span in boxes if kind in (b"mdat", b"moov", b"moof"))
    return max(ends, default=size)


def _riff_end(file: BinaryIO, size: int) -> int:
    offset = 0
    while offset < size and (header := _read(file, offset, 8)).startswith(b"RIFF"):
        length = int.from_bytes(header[4:], "little")
        if length in (0, 0xFFFFFFFF):  # written to a pipe
            return size
        offset += 8 + length
    # Some muxers count the chunk's own header or a pad byte that they never write.
    return offset if offset > size + 8 else size


def _matroska_end(file: BinaryIO, size: int) -> int:
    """Step over each element of known size, and into the others, which a live recording has."""
    offset = _read(file, 0, 256).find(MATROSKA_SEGMENT.to_bytes(4))
    for _ in range(MAX_PARTS if offset >= 0 else 0):
        if not (element := matroska_element(file, offset)):
            break
        offset = element.start + (element.length or 0)
        if element.name == MATROSKA_SEGMENT and element.length is not None:
            return offset
        if offset >= size:
            return offset if element.name in _MATROSKA_MEDIA else size
    return size


def _flv_end(file: BinaryIO, size: int) -> int:
    # Editors leave the stated size stale, so a file that ends on a whole tag counts as whole.
    last_tag = int.from_bytes(_read(file, size - 4, 4))
    if 11 <= last_tag < size - 4 and (
        int.from_bytes(_read(file, size - 3 - last_tag, 3)) == last_tag - 11
    ):
        return size
    stated = _read(file, 0, 4096).partition(b"\x08filesize\x00")[2][:8]
    [end] = struct.unpack(">d", stated) if len(stated) == 8 else [size]
    return int(end) if math.isfinite(end) else size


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


def _jpeg_end(file: BinaryIO, size: int) -> int:
    """Pillow sees a cut, but decodes zeros as pixels. They may only follow the image's end mark."""
    if any(_read(file, size - 256, 256)):
        return size
    offset = 2  # past the segments before the scan, since a thumbnail has an end mark too
    while (head := _read(file, offset, 4))[:1] == b"\xff" and head[1:2] != b"\xda":
        offset += 1 if head[1:2] == b"\xff" else 2 + int.from_bytes(head[2:])
    scan = _read(file, offset, -1)
    return size if b"\xff\xd9" in scan else size + len(scan) - len(scan.rstrip(b"\0"))


def _asf_end(file: BinaryIO, size: int) -> int:
    properties = _read(file, 0, 1 << 16).partition(_ASF_FILE_PROPERTIES)[2]
    is_broadcast = properties[72:73] and properties[72] & 1
    return size if is_broadcast else int.from_bytes(properties[24:32], "little")


def _ogg_end(file: BinaryIO, size: int) -> int:
    offset = 0
    while (head := _read(file, offset, 27 + 255)).startswith(b"OggS"):
        segments = head[26] if len(head) > 26 else 0
        offset += 27 + segments + sum(head[27 : 27 + segments])
    return offset


_DECLARED_ENDS = {  # for video, by the name of FFmpeg's demuxer
    "asf": _asf_end,
    "ogg": _ogg_end,
    "mov": _mp4_end,
    "heif": _mp4_end,
    "avi": _riff_end,
    "webp": _riff_end,
    "matroska": _matroska_end,
    "mpegts": lambda _, size: size,  # only its zeros tell
    "flv": _flv_end,
    "gif": _gif_end,
    "jpeg": _jpeg_end,
}
