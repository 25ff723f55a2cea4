"""The properties of a HEIC's or AVIF's main image, of which the decoders tell only some."""

import os
import struct
from collections.abc import Iterator
from typing import BinaryIO

from reelvec.media._truncation import mp4_boxes
from reelvec.media.limits import MAX_METADATA_BYTES

_FULL_BOX = 4  # the bytes of version and flags with which some boxes begin


def main_properties(file: BinaryIO) -> dict[bytes, bytes]:
    """Return each property's content by its kind: "irot", "clap" and so on, and "nclx" for colour.

    A tiled image that states no colours has those of its first tile.
    """
    meta = dict(_boxes(_read_meta(file)[_FULL_BOX:]))
    if b"pitm" not in meta or b"iprp" not in meta:
        return {}
    item = int.from_bytes(meta[b"pitm"][_FULL_BOX:])
    properties = dict(_properties(meta[b"iprp"], item))
    tile = _first_tile(meta.get(b"iref", b""), item)
    if tile is not None and not properties.keys() & {b"nclx", b"prof", b"rICC"}:
        properties |= {k: v for k, v in _properties(meta[b"iprp"], tile) if k == b"nclx"}
    return properties


def _read_meta(file: BinaryIO) -> bytes:
    for kind, start, end in mp4_boxes(file, file.seek(0, os.SEEK_END)):
        if kind == b"meta":
            file.seek(start)
            return dict(_boxes(file.read(min(end - start, MAX_METADATA_BYTES))))[b"meta"]
    return b""


def _boxes(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield each box's kind and content."""
    offset = 0
    while offset + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, offset)
        header = 8
        if length == 1:
            length = int.from_bytes(data[offset + 8 : offset + 16])
            header = 16
        if length < header:
            return
        yield kind, data[offset + header : offset + length]
        offset += length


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
