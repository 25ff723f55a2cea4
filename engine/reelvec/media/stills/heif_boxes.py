"""The properties of a HEIC's or AVIF's main image, of which the decoders tell only some."""

import io
import struct
from collections.abc import Iterator
from typing import BinaryIO

from reelvec.media import MAX_METADATA_BYTES
from reelvec.media.boxes import Span, find_box, mp4_boxes, read_span, whole_file

_FULL_BOX = 4  # the bytes of version and flags with which some boxes begin


def main_properties(file: BinaryIO) -> dict[bytes, bytes]:
    """Return each property's content by its kind: "irot", "clap" and so on, and "nclx" for colour.

    A tiled image that states no colours has those of its first tile.
    """
    table = read_span(file, find_box(file, whole_file(file), b"meta"), MAX_METADATA_BYTES)
    meta = dict(_boxes(table[_FULL_BOX:]))
    if b"pitm" not in meta or b"iprp" not in meta:
        return {}
    item = int.from_bytes(meta[b"pitm"][_FULL_BOX:])
    properties = dict(_properties(meta[b"iprp"], item))
    tile = _first_tile(meta.get(b"iref", b""), item)
    if tile is not None and not properties.keys() & {b"nclx", b"prof", b"rICC"}:
        properties |= {k: v for k, v in _properties(meta[b"iprp"], tile) if k == b"nclx"}
    return properties


def _boxes(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield each box's kind and content."""
    for kind, span in mp4_boxes(io.BytesIO(data), Span(0, len(data))):
        yield kind, data[span.start : span.end]


def _properties(iprp: bytes, item: int) -> Iterator[tuple[bytes, bytes]]:
    boxes = list(_boxes(iprp))
    listed = dict(enumerate(_boxes(dict(boxes).get(b"ipco", b"")), 1))
    numbers = (n for kind, data in boxes if kind == b"ipma" for n in _associations(data, item))
    for kind, content in (listed[number] for number in numbers if number in listed):
        yield (content[:4], content[4:]) if kind == b"colr" else (kind, content)


def _associations(ipma: bytes, item: int) -> Iterator[int]:
    """Yield the numbers of an item's properties."""
    id_bytes = 4 if ipma[0] else 2
    number_bytes = 2 if ipma[3] & 1 else 1
    without_essential_flag = (1 << 8 * number_bytes - 1) - 1
    offset = _FULL_BOX + 4
    while offset + id_bytes < len(ipma):
        first = offset + id_bytes + 1
        end = first + ipma[first - 1] * number_bytes
        if int.from_bytes(ipma[offset : offset + id_bytes]) == item:
            for start in range(first, end, number_bytes):
                yield int.from_bytes(ipma[start : start + number_bytes]) & without_essential_flag
        offset = end


def _first_tile(iref: bytes, item: int) -> int | None:
    layout = struct.Struct(">H2xH" if iref.startswith(b"\0") else ">I2xI")
    for kind, content in _boxes(iref[_FULL_BOX:]):
        if kind == b"dimg" and len(content) >= layout.size:
            whole, tile = layout.unpack_from(content)
            if whole == item:
                return int(tile)
    return None
