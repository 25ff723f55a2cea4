"""Small photos with the tags, chunks and boxes that cameras and editors write."""

import io
import struct
import zlib

import numpy as np
from PIL import Image

from reelvec import read_frames

# Types of EXIF tag.
TEXT = 2
SHORT = 3
LONG = 4

_PNG_HEADER_BYTES = 33  # the signature and IHDR
_PNG_END_BYTES = 12


def scene():
    """Return four flat quarters of different colours, so that any turn or tint shows."""
    quarters = np.array([[(200, 60, 50), (60, 170, 80)], [(70, 90, 190), (150, 150, 150)]], "u1")
    return Image.fromarray(quarters).resize((96, 64), Image.Resampling.NEAREST)


def noise(side):
    """Return a square that compresses badly, so that a cut in its file falls among its pixels."""
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8))


def shown(path):
    """Return the picture that reelvec reads from a file."""
    [picture] = read_frames(path, 1).pixels
    return picture


def difference(path, expected):
    """Return how far a file's picture is from the expected one, in levels of 255 on average."""
    picture = shown(path)
    expected = np.asarray(expected, float)
    assert picture.shape == expected.shape
    return np.abs(picture - expected).mean()


def encoded(image, image_format, **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def raw_exif(*entries):
    """Return an EXIF block. Each entry is a tag, a type, a count and up to four bytes of value."""
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4)


def chunk(kind, data):
    """Return a PNG chunk."""
    return struct.pack(">I4s", len(data), kind) + data + zlib.crc32(kind + data).to_bytes(4)


def png_with(image, before=b"", after=b""):
    """Return a PNG with further chunks before its pixels, and after them."""
    data = encoded(image, "PNG")
    pixels = data[_PNG_HEADER_BYTES:-_PNG_END_BYTES]
    return data[:_PNG_HEADER_BYTES] + before + pixels + after + data[-_PNG_END_BYTES:]


def segment(marker, data):
    """Return a JPEG segment."""
    return struct.pack(">BBH", 0xFF, marker, len(data) + 2) + data


def with_property(heif, kind, content):
    """Give a property to the one image of a HEIC or AVIF whose item table precedes its data."""
    data = bytearray(heif)
    box = struct.pack(">I4s", 8 + len(content), kind) + content

    def lengthen(box_kind, added_bytes):
        """Raise a box's stated length. Return where it starts, and where it ended."""
        start = data.index(box_kind) - 4
        length = int.from_bytes(data[start : start + 4])
        data[start : start + 4] = (length + added_bytes).to_bytes(4)
        return start, start + length

    # Append it to the list of properties.
    start, end = lengthen(b"ipco", len(box))
    number = 1
    offset = start + 8
    while offset < end:
        number += 1
        offset += int.from_bytes(data[offset : offset + 4])
    data[end:end] = box

    # Give it to the image, as an essential one.
    start, end = lengthen(b"ipma", 1)
    data[start + 18] += 1
    data.insert(end, 0x80 | number)

    # The boxes around those have grown, and the pixels have moved.
    added_bytes = len(box) + 1
    lengthen(b"iprp", added_bytes)
    lengthen(b"meta", added_bytes)
    pixels_start = heif.index(b"mdat") + 4
    pointer = data.index(pixels_start.to_bytes(4), data.index(b"iloc"))
    data[pointer : pointer + 4] = (pixels_start + added_bytes).to_bytes(4)
    return bytes(data)
