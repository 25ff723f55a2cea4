"""The part of a video's frames that its container says to show.

FFmpeg's decoders apply only the codec's own crop, and PyAV does not pass on the container's.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import BinaryIO

Box = tuple[int, int, int, int]  # left, top, right and bottom, as Pillow takes them
_Span = tuple[int, int]  # of bytes in the file
_MAX_CHILDREN = 4096
_SAMPLE_TABLE = (b"mdia", b"minf", b"stbl", b"stsd")
_DESCRIPTION_HEAD_BYTES, _VISUAL_ENTRY_BYTES = 8, 78
_SEGMENT, _TRACKS, _TRACK, _VIDEO, _CLUSTER = 0x18538067, 0x1654AE6B, 0xAE, 0xE0, 0x1F43B675
_PIXEL_CROPS = (0x54CC, 0x54BB, 0x54DD, 0x54AA)  # in the order of a `Box`


def clean_aperture(file: BinaryIO, track_id: int, size: tuple[int, int]) -> Box | None:
    """Return the crop of an MP4 or QuickTime track whose frames have this size."""
    with suppress(struct.error, ZeroDivisionError):
        for movie in islice(_boxes(file, _whole(file), b"moov"), 1):
            for track in _boxes(file, movie, b"trak"):
                if _track_id(file, track) == track_id and (data := _clap(file, track)):
                    numbers = struct.unpack(">4IiIiI", data)
                    width, height, across, down = (
                        numbers[place] / numbers[place + 1] for place in range(0, 8, 2)
                    )
                    left = int((size[0] - width) / 2 + across)
                    top = int((size[1] - height) / 2 + down)
                    return _if_a_part((left, top, left + round(width), top + round(height)), size)
    return None


def pixel_crop(file: BinaryIO, video_number: int, size: tuple[int, int]) -> Box | None:
    """Return the crop of a Matroska file's video track. The first has the number 0."""
    videos = (
        video
        for segment in islice(_elements(file, _whole(file), _SEGMENT), 1)
        for tracks in islice(_elements(file, segment, _TRACKS), 1)
        for track in _elements(file, tracks, _TRACK)
        for video in _elements(file, track, _VIDEO)
    )
    video = next(islice(videos, video_number, None), None)
    if video is None:
        return None
    spans = (next(_elements(file, video, name), (0, 0)) for name in _PIXEL_CROPS)
    left, top, right, bottom = (int.from_bytes(_head(file, span, 8)) for span in spans)
    return _if_a_part((left, top, size[0] - right, size[1] - bottom), size)


def _if_a_part(box: Box, size: tuple[int, int]) -> Box | None:
    left, top, right, bottom = box
    fits = 0 <= left < right <= size[0] and 0 <= top < bottom <= size[1]
    return box if fits and box != (0, 0, *size) else None


def _track_id(file: BinaryIO, track: _Span) -> int:
    header = _head(file, next(_boxes(file, track, b"tkhd"), (0, 0)), 24)
    has_long_times = header.startswith(b"\1")
    return int.from_bytes(header[20:24] if has_long_times else header[12:16])


def _clap(file: BinaryIO, track: _Span) -> bytes:
    span = track
    for kind in _SAMPLE_TABLE:
        span = next(_boxes(file, span, kind), (0, 0))
    start, end = next(_boxes(file, (span[0] + _DESCRIPTION_HEAD_BYTES, span[1])), (0, 0))
    return _head(file, next(_boxes(file, (start + _VISUAL_ENTRY_BYTES, end), b"clap"), (0, 0)), 32)


def _boxes(file: BinaryIO, parent: _Span, kind: bytes | None = None) -> Iterator[_Span]:
    """Yield the contents of the MP4 boxes in `parent` that are of this kind."""
    offset, end = parent
    for _ in range(_MAX_CHILDREN):
        header = _head(file, (offset, end), 16)
        length = int.from_bytes(header[:4])
        header_bytes = 16 if length == 1 else 8
        if length == 1:
            length = int.from_bytes(header[8:])
        if length < header_bytes:
            return
        if kind in (None, header[4:8]):
            yield offset + header_bytes, min(offset + length, end)
        offset += length


def _elements(file: BinaryIO, parent: _Span, name: int) -> Iterator[_Span]:
    """Yield the contents of the Matroska elements of this name, up to the first frames."""
    offset, end = parent
    for _ in range(_MAX_CHILDREN):
        header = _head(file, (offset, end), 12).ljust(18, b"\0")
        name_bytes = 9 - header[0].bit_length()
        length_bytes = 9 - header[name_bytes].bit_length()
        found = int.from_bytes(header[:name_bytes])
        if name_bytes > 4 or length_bytes > 8 or found == _CLUSTER:
            return
        start = offset + name_bytes + length_bytes
        length = int.from_bytes(header[name_bytes:][:length_bytes]) % (1 << 7 * length_bytes)
        is_unknown = found == _SEGMENT and length + 1 == 1 << 7 * length_bytes
        offset = end if is_unknown else min(start + length, end)
        if found == name:
            yield start, offset


def _whole(file: BinaryIO) -> _Span:
    return 0, file.seek(0, os.SEEK_END)


def _head(file: BinaryIO, span: _Span, count: int) -> bytes:
    start, end = span
    if start >= end:
        return b""
    file.seek(start)
    return file.read(min(count, end - start))
