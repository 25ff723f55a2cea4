"""The part of a picture that its container says to show.

FFmpeg's decoders apply only the codec's own crop, and PyAV does not pass on the container's.
"""

import struct
from collections.abc import Iterator
from itertools import islice
from typing import BinaryIO

from reelvec.media.boxes import (
    MATROSKA_CLUSTER,
    MATROSKA_SEGMENT,
    MAX_PARTS,
    NOWHERE,
    Span,
    find_box,
    matroska_element,
    mp4_boxes,
    read_span,
    whole_file,
)

Box = tuple[int, int, int, int]  # left, top, right and bottom, as Pillow takes them
_CLAP = struct.Struct(">4IiIiI")
_DESCRIPTION_HEAD_BYTES, _VISUAL_ENTRY_BYTES = 8, 78
_TRACKS, _TRACK, _VIDEO = 0x1654AE6B, 0xAE, 0xE0
_PIXEL_CROPS = (0x54CC, 0x54BB, 0x54DD, 0x54AA)  # in the order of a `Box`


def clap_crop(clap: bytes, size: tuple[int, int]) -> Box | None:
    """Read a clap box's four fractions: the kept size, and its offset from the picture's centre."""
    try:
        terms = _CLAP.unpack(clap)
        width, height, across, down = (terms[n] / terms[n + 1] for n in range(0, 8, 2))
    except (struct.error, ZeroDivisionError):
        return None
    left = int((size[0] - width) / 2 + across)
    top = int((size[1] - height) / 2 + down)
    return _if_a_part((left, top, left + round(width), top + round(height)), size)


def clean_aperture(file: BinaryIO, track_id: int, size: tuple[int, int]) -> Box | None:
    """Return the crop of an MP4 or QuickTime track whose frames have this size."""
    for kind, track in mp4_boxes(file, find_box(file, whole_file(file), b"moov")):
        if kind == b"trak" and _track_id(file, track) == track_id:
            return clap_crop(_clap(file, track), size)
    return None


def pixel_crop(file: BinaryIO, video_number: int, size: tuple[int, int]) -> Box | None:
    """Return the crop of a Matroska file's video track. The first has the number 0."""
    videos = (
        video
        for segment in islice(_elements(file, whole_file(file), MATROSKA_SEGMENT), 1)
        for tracks in islice(_elements(file, segment, _TRACKS), 1)
        for track in _elements(file, tracks, _TRACK)
        for video in _elements(file, track, _VIDEO)
    )
    video = next(islice(videos, video_number, None), None)
    if video is None:
        return None
    spans = (next(_elements(file, video, name), NOWHERE) for name in _PIXEL_CROPS)
    left, top, right, bottom = (int.from_bytes(read_span(file, span, 8)) for span in spans)
    return _if_a_part((left, top, size[0] - right, size[1] - bottom), size)


def _if_a_part(box: Box, size: tuple[int, int]) -> Box | None:
    left, top, right, bottom = box
    fits = 0 <= left < right <= size[0] and 0 <= top < bottom <= size[1]
    return box if fits and box != (0, 0, *size) else None


def _track_id(file: BinaryIO, track: Span) -> int:
    header = read_span(file, find_box(file, track, b"tkhd"), 24)
    has_long_times = header.startswith(b"\1")
    return int.from_bytes(header[20:24] if has_long_times else header[12:16])


def _clap(file: BinaryIO, track: Span) -> bytes:
    descriptions = find_box(file, track, b"mdia", b"minf", b"stbl", b"stsd")
    entries = Span(descriptions.start + _DESCRIPTION_HEAD_BYTES, descriptions.end)
    first = next((span for _, span in mp4_boxes(file, entries)), NOWHERE)
    extensions = Span(first.start + _VISUAL_ENTRY_BYTES, first.end)
    return read_span(file, find_box(file, extensions, b"clap"), _CLAP.size)


def _elements(file: BinaryIO, parent: Span, name: int) -> Iterator[Span]:
    """Yield the contents of the Matroska elements of this name, up to the first frames."""
    offset = parent.start
    for _ in range(MAX_PARTS):
        element = matroska_element(file, offset) if offset < parent.end else None
        if element is None or element.name == MATROSKA_CLUSTER:
            return
        end = parent.end if element.length is None else element.start + element.length
        offset = min(end, parent.end)
        if element.name == name:
            yield Span(element.start, offset)
