"""The nested parts of two containers: the boxes of MP4, MOV and HEIF, and Matroska's elements."""

import os
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

MAX_PARTS = 1_000_000  # side by side
MATROSKA_SEGMENT = 0x18538067
MATROSKA_CLUSTER = 0x1F43B675


class Span(NamedTuple):
    """A stretch of a file's bytes. As a file states it, it may reach past the file's end."""

    start: int
    end: int


class Element(NamedTuple):
    """The header of a Matroska element."""

    name: int
    start: int  # of its content
    length: int | None  # a live recording leaves it open


NOWHERE = Span(0, 0)


def whole_file(file: BinaryIO) -> Span:
    return Span(0, file.seek(0, os.SEEK_END))


def read_span(file: BinaryIO, span: Span, most_bytes: int) -> bytes:
    if span.start >= span.end:
        return b""
    file.seek(span.start)
    return file.read(min(most_bytes, span.end - span.start))


def mp4_boxes(file: BinaryIO, parent: Span) -> Iterator[tuple[bytes, Span]]:
    """Yield the kind and the content of each box directly in `parent`."""
    offset = parent.start
    for _ in range(MAX_PARTS):
        header = read_span(file, Span(offset, parent.end), 16)
        length = int.from_bytes(header[:4])
        header_bytes = 8
        if length == 1:
            length = int.from_bytes(header[8:])
            header_bytes = 16
        if len(header) < header_bytes or length < header_bytes:
            return
        yield header[4:8], Span(offset + header_bytes, offset + length)
        offset += length


def find_box(file: BinaryIO, parent: Span, *kinds: bytes) -> Span:
    """Return the content of the first box of each kind within the one before, or `NOWHERE`."""
    for kind in kinds:
        parent = next((span for found, span in mp4_boxes(file, parent) if found == kind), NOWHERE)
    return parent


def matroska_element(file: BinaryIO, offset: int) -> Element | None:
    """Return None if no element starts at this offset."""
    file.seek(offset)
    header = file.read(12).ljust(12, b"\0")
    name_bytes = 9 - header[0].bit_length()
    length_bytes = 9 - header[name_bytes].bit_length()
    if name_bytes > 4 or length_bytes > 8:
        return None
    header_bytes = name_bytes + length_bytes
    unknown = (1 << 7 * length_bytes) - 1
    length = int.from_bytes(header[name_bytes:header_bytes]) & unknown
    name = int.from_bytes(header[:name_bytes])
    return Element(name, offset + header_bytes, None if length == unknown else length)
