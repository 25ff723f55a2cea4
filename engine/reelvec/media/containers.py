"""Reads from a container's own bytes what FFmpeg and Pillow do not pass on.

The first part walks the boxes of MP4, MOV and HEIF, and the elements of Matroska. On it rest:

*Crops.* FFmpeg's decoders apply only the codec's own crop, and PyAV does not give the container's.

*Truncation.* FFmpeg plays what is there and says nothing, which would index half a download as the
whole. So `check_whole` compares a file's size with the sizes that it states. A stream that states
none (Ogg, live WebM) is judged by its last packet, so a cut that falls exactly between two goes
unseen. MPEG-TS and MPEG-PS may end anywhere: recorders stop, and split their files, at any byte.
"""

import math
import os
import struct
from collections.abc import Callable, Iterator
from itertools import islice
from typing import BinaryIO, NamedTuple

from reelvec.media import Unreadable

_MAX_SIBLINGS = 1_000_000  # boxes or elements side by side

# The IDs of Matroska's elements.
_SEGMENT = 0x18538067
_TRACKS = 0x1654AE6B
_TRACK_ENTRY = 0xAE
_VIDEO_SETTINGS = 0xE0
_PIXEL_CROPS = (0x54CC, 0x54BB, 0x54DD, 0x54AA)  # left, top, right and bottom
_CLUSTER = 0x1F43B675
_FRAME_HOLDERS = (_CLUSTER, 0xA3, 0xA0)  # with the two kinds of block

_CLAP = struct.Struct(">4IiIiI")  # four fractions, each a numerator and a denominator
_STSD_HEADER_BYTES = 8
_VISUAL_ENTRY_BYTES = 78

_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
# A whole file of these kinds never ends in a long run of zeros. The number is the shortest run
# that counts, since a small, flat picture may end in some.
_MIN_ZEROS_OF_A_CUT = {"avi": 0, "matroska": 0, "mpegts": 0, "heif": 4096, "webp": 4096}


class ByteRange(NamedTuple):
    """A stretch of a file's bytes. As a file states it, it may reach past the file's end."""

    start: int
    end: int


class CropBox(NamedTuple):
    """The part of a frame that is to be shown, in pixels, as Pillow takes it."""

    left: int
    top: int
    right: int
    bottom: int


class _MatroskaElement(NamedTuple):
    """The header of a Matroska element."""

    id: int
    start: int  # of its content
    length: int | None  # a live recording leaves it open


_NOWHERE = ByteRange(0, 0)


def whole_file(file: BinaryIO) -> ByteRange:
    return ByteRange(0, file.seek(0, os.SEEK_END))


def read_span(file: BinaryIO, span: ByteRange, max_bytes: int) -> bytes:
    """Return the bytes of a range, or the first `max_bytes` of them."""
    if span.start >= span.end:
        return b""
    return _read(file, span.start, min(max_bytes, span.end - span.start))


def mp4_boxes(file: BinaryIO, parent: ByteRange) -> Iterator[tuple[bytes, ByteRange]]:
    """Yield the kind and the content of each box directly in `parent`."""
    offset = parent.start
    for _ in range(_MAX_SIBLINGS):
        header = read_span(file, ByteRange(offset, parent.end), 16)
        length = int.from_bytes(header[:4])
        header_bytes = 8
        if length == 1:  # the real length follows, in 64 bits
            length = int.from_bytes(header[8:])
            header_bytes = 16
        if len(header) < header_bytes or length < header_bytes:
            return
        yield header[4:8], ByteRange(offset + header_bytes, offset + length)
        offset += length


def find_box(file: BinaryIO, parent: ByteRange, *kinds: bytes) -> ByteRange:
    """Follow a path of nested boxes. Return the last one's content, empty if one is missing."""
    for wanted in kinds:
        matches = (content for kind, content in mp4_boxes(file, parent) if kind == wanted)
        parent = next(matches, _NOWHERE)
    return parent


def _read(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(max(offset, 0))
    return file.read(count)


def _matroska_element(file: BinaryIO, offset: int) -> _MatroskaElement | None:
    """Return the header of the element that starts at this offset, if one does."""
    header = _read(file, offset, 12).ljust(12, b"\0")
    # The leading zeros of a number's first byte say how many more bytes it has.
    id_bytes = 9 - header[0].bit_length()
    length_bytes = 9 - header[id_bytes].bit_length()
    if id_bytes > 4 or length_bytes > 8:
        return None
    header_bytes = id_bytes + length_bytes
    all_ones = (1 << 7 * length_bytes) - 1  # which as a length means that it is not known
    length = int.from_bytes(header[id_bytes:header_bytes]) & all_ones
    element_id = int.from_bytes(header[:id_bytes])
    return _MatroskaElement(
        element_id, offset + header_bytes, None if length == all_ones else length
    )


def _matroska_children(file: BinaryIO, parent: ByteRange, wanted_id: int) -> Iterator[ByteRange]:
    """Yield the contents of the elements in `parent` that have this ID, up to the first frames."""
    offset = parent.start
    for _ in range(_MAX_SIBLINGS):
        element = _matroska_element(file, offset) if offset < parent.end else None
        if element is None or element.id == _CLUSTER:
            return
        end = parent.end if element.length is None else element.start + element.length
        offset = min(end, parent.end)
        if element.id == wanted_id:
            yield ByteRange(element.start, offset)


def _matroska_child(file: BinaryIO, parent: ByteRange, wanted_id: int) -> ByteRange:
    return next(_matroska_children(file, parent, wanted_id), _NOWHERE)


def mp4_crop(file: BinaryIO, track_id: int, size: tuple[int, int]) -> CropBox | None:
    """Return the clean aperture of an MP4 or QuickTime track whose frames have this size."""
    movie = find_box(file, whole_file(file), b"moov")
    for kind, track in mp4_boxes(file, movie):
        if kind == b"trak" and _track_id(file, track) == track_id:
            return clap_crop(_read_clap(file, track), size)
    return None


def clap_crop(clap: bytes, size: tuple[int, int]) -> CropBox | None:
    """Return the crop in a clap box: the kept size, and its offset from the picture's centre."""
    try:
        terms = _CLAP.unpack(clap)
        width, height, across, down = (terms[n] / terms[n + 1] for n in range(0, 8, 2))
    except (struct.error, ZeroDivisionError):
        return None
    frame_width, frame_height = size
    left = int((frame_width - width) / 2 + across)
    top = int((frame_height - height) / 2 + down)
    return _crop_if_valid(CropBox(left, top, left + round(width), top + round(height)), size)


def matroska_crop(file: BinaryIO, video_number: int, size: tuple[int, int]) -> CropBox | None:
    """Return the pixel crop of a Matroska file's video track. The first has the number 0."""
    segment = _matroska_child(file, whole_file(file), _SEGMENT)
    tracks = _matroska_children(file, _matroska_child(file, segment, _TRACKS), _TRACK_ENTRY)
    videos = (
        video for track in tracks for video in _matroska_children(file, track, _VIDEO_SETTINGS)
    )
    video = next(islice(videos, video_number, None), None)
    if video is None:
        return None
    margins = [read_span(file, _matroska_child(file, video, side), 8) for side in _PIXEL_CROPS]
    left, top, right, bottom = map(int.from_bytes, margins)
    width, height = size
    return _crop_if_valid(CropBox(left, top, width - right, height - bottom), size)


def _crop_if_valid(box: CropBox, size: tuple[int, int]) -> CropBox | None:
    """Return the box if it lies within the frame and cuts something away."""
    width, height = size
    fits = 0 <= box.left < box.right <= width and 0 <= box.top < box.bottom <= height
    return box if fits and box != (0, 0, width, height) else None


def _track_id(file: BinaryIO, track: ByteRange) -> int:
    header = read_span(file, find_box(file, track, b"tkhd"), 24)
    has_long_times = header.startswith(b"\1")
    return int.from_bytes(header[20:24] if has_long_times else header[12:16])


def _read_clap(file: BinaryIO, track: ByteRange) -> bytes:
    """Return the clap box of a track's first sample description, or nothing."""
    descriptions = find_box(file, track, b"mdia", b"minf", b"stbl", b"stsd")
    entries = ByteRange(descriptions.start + _STSD_HEADER_BYTES, descriptions.end)
    first_entry = next((content for _, content in mp4_boxes(file, entries)), _NOWHERE)
    extensions = ByteRange(first_entry.start + _VISUAL_ENTRY_BYTES, first_entry.end)
    return read_span(file, find_box(file, extensions, b"clap"), _CLAP.size)


def check_whole(file: BinaryIO, container: str) -> None:
    """Raise `Unreadable` if a file was cut short. `container` is a demuxer or an image format."""
    if missing := _missing_bytes(file, container):
        raise Unreadable(f"the file is truncated: at least {missing:,} bytes are missing")


def _missing_bytes(file: BinaryIO, container: str) -> int:
    """Return how far the stated end lies past the real one, which is 0 for a whole file."""
    size = file.seek(0, os.SEEK_END)
    if container not in _STATED_ENDS:
        return 0
    stated_end = _STATED_ENDS[container](file, size)
    # A download that was given its full size at the start, and never finished, ends in zeros.
    tail_bytes = min(size // 4, 1 << 16)
    zeros_mean_a_cut = tail_bytes >= _MIN_ZEROS_OF_A_CUT.get(container, math.inf)
    if stated_end == size and zeros_mean_a_cut:
        tail = _read(file, size - tail_bytes, tail_bytes)
        if not any(tail):
            return tail_bytes
    return max(stated_end - size, 0)


def _mp4_end(file: BinaryIO, size: int) -> int:
    """Return the end of the media's own boxes. Cameras append trailers that are not boxes."""
    boxes = mp4_boxes(file, ByteRange(0, size))
    ends = (content.end for kind, content in boxes if kind in (b"mdat", b"moov", b"moof"))
    return max(ends, default=size)


def _riff_end(file: BinaryIO, size: int) -> int:
    """Return the end of the last RIFF chunk. A large AVI has several in a row."""
    offset = 0
    while offset < size:
        header = _read(file, offset, 8)
        if not header.startswith(b"RIFF"):
            break
        length = int.from_bytes(header[4:], "little")
        if length in (0, 0xFFFFFFFF):  # written to a pipe
            return size
        offset += 8 + length
    # Some muxers count the chunk's own header or a pad byte that they never write.
    return offset if offset > size + 8 else size


def _matroska_end(file: BinaryIO, size: int) -> int:
    """Step over each element of known size, and into the others, which a live recording has."""
    offset = _read(file, 0, 256).find(_SEGMENT.to_bytes(4))
    if offset < 0:
        return size
    for _ in range(_MAX_SIBLINGS):
        element = _matroska_element(file, offset)
        if element is None:
            break
        offset = element.start + (element.length or 0)
        if element.id == _SEGMENT and element.length is not None:
            return offset
        if offset >= size:
            return offset if element.id in _FRAME_HOLDERS else size
    return size


def _flv_end(file: BinaryIO, size: int) -> int:
    """Return the size in the metadata. Editors leave it stale, so a whole last tag outranks it."""
    tag_header_bytes = 11
    last_tag_bytes = int.from_bytes(_read(file, size - 4, 4))  # a tag is followed by its length
    if tag_header_bytes <= last_tag_bytes < size - 4:
        last_tag_start = size - 4 - last_tag_bytes
        payload_bytes = int.from_bytes(_read(file, last_tag_start + 1, 3))
        if tag_header_bytes + payload_bytes == last_tag_bytes:
            return size
    _, _, after_key = _read(file, 0, 4096).partition(b"\x08filesize\x00")
    if len(after_key) < 8:
        return size
    [stated] = struct.unpack_from(">d", after_key)
    return int(stated) if math.isfinite(stated) else size


def _gif_end(file: BinaryIO, size: int) -> int:
    """Follow the blocks. A missing trailer is common and costs no frame."""
    if _read(file, size - 2, 2) == b"\0;":  # the last block's end, and the trailer
        return size
    offset = 13 + _gif_palette_bytes(_read(file, 10, 1))
    while True:
        header = _read(file, offset, 10)
        if header.startswith(b"!"):  # an extension
            offset += 2
        elif header.startswith(b","):  # a frame
            offset += 11 + _gif_palette_bytes(header[9:])
        else:
            return offset
        # Its data follows in pieces, each after a byte with its length, up to one of length 0.
        while length := int.from_bytes(_read(file, offset, 1)):
            offset += 1 + length
        offset += 1


def _gif_palette_bytes(flags_byte: bytes) -> int:
    flags = int.from_bytes(flags_byte)
    has_palette = flags & 0x80
    colours = 2 << (flags & 7)
    return 3 * colours if has_palette else 0


def _jpeg_end(file: BinaryIO, size: int) -> int:
    """Count zeros at the end as missing, unless they follow the image's end mark.

    Pillow sees a plain cut by itself, but decodes zeros as pixels.
    """
    if any(_read(file, size - 256, 256)):
        return size
    offset = 2  # go past the segments before the scan, since a thumbnail has an end mark too
    while True:
        header = _read(file, offset, 4)
        if not header.startswith(b"\xff") or header.startswith(b"\xff\xda"):
            break
        is_fill_byte = header.startswith(b"\xff\xff")
        offset += 1 if is_fill_byte else 2 + int.from_bytes(header[2:])
    scan = _read(file, offset, -1)
    if b"\xff\xd9" in scan:
        return size
    trailing_zeros = len(scan) - len(scan.rstrip(b"\0"))
    return size + trailing_zeros


def _asf_end(file: BinaryIO, size: int) -> int:
    """Return the size in the header's File Properties object."""
    _, _, properties = _read(file, 0, 1 << 16).partition(_ASF_FILE_PROPERTIES)
    is_broadcast = int.from_bytes(properties[72:73]) & 1  # and so of no known size
    return size if is_broadcast else int.from_bytes(properties[24:32], "little")


def _ogg_end(file: BinaryIO, size: int) -> int:
    """Follow the pages. Each has a header of 27 bytes, its segments' lengths, and its segments."""
    offset = 0
    while True:
        page = _read(file, offset, 27 + 255)
        if not page.startswith(b"OggS"):
            return offset
        segment_count = int.from_bytes(page[26:27])
        offset += 27 + segment_count + sum(page[27 : 27 + segment_count])


# Each takes a file and its size, and returns the offset at which the file says that it ends. A
# video container is listed under the name of FFmpeg's demuxer.
_STATED_ENDS: dict[str, Callable[[BinaryIO, int], int]] = {
    "asf": _asf_end,
    "ogg": _ogg_end,
    "mov": _mp4_end,
    "heif": _mp4_end,
    "avi": _riff_end,
    "webp": _riff_end,
    "matroska": _matroska_end,
    "mpegts": lambda file, size: size,  # it states no size, so only zeros at its end count
    "flv": _flv_end,
    "gif": _gif_end,
    "jpeg": _jpeg_end,
}
