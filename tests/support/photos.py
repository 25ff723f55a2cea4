"""Small photos with the tags, chunks and boxes that cameras and editors write."""

import io
import struct
import zlib

import numpy as np
from PIL import Image

from reelvec import read_frames
from reelvec.media.reader import open_media

SHORT, LONG, TEXT = 3, 4, 2


def scene():
    """Four flat quarters, so that any turn or tint shows."""
    quarters = np.array([[(200, 60, 50), (60, 170, 80)], [(70, 90, 190), (150, 150, 150)]], "u1")
    return Image.fromarray(quarters).resize((96, 64), Image.Resampling.NEAREST)


def shown(path):
    return read_frames(path, 1).pixels[0]


def error(path, right):
    """Return the mean difference from the right picture, in levels of 255."""
    got, right = shown(path), np.asarray(right, float)
    return np.abs(got - right).mean() if got.shape == right.shape else np.inf


def revision(path):
    with open_media(str(path)) as media:
        return media.revision()


def encoded(image, kind, **options):
    image.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


def raw_exif(*entries):
    """Each entry is a tag, a type, a count and four bytes, which need not make sense."""
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4)


def chunk(kind, data):
    return struct.pack(">I4s", len(data), kind) + data + zlib.crc32(kind + data).to_bytes(4)


def png_with(image, before=b"", after=b""):
    """Put chunks before the pixels, and after them."""
    data = encoded(image, "PNG")
    return data[:33] + before + data[33:-12] + after + data[-12:]


def segment(marker, data):
    return struct.pack(">BBH", 0xFF, marker, len(data) + 2) + data


def with_property(heif, kind, content):
    """Give a property to the one image of a HEIC or AVIF whose item table precedes its data."""
    data = bytearray(heif)
    box = struct.pack(">I4s", 8 + len(content), kind) + content

    def grow(name, count):
        at = data.index(name) - 4
        length = int.from_bytes(data[at : at + 4])
        data[at : at + 4] = (length + count).to_bytes(4)
        return at, at + length

    start, end = grow(b"ipco", len(box))
    number, offset = 1, start + 8
    while offset < end:
        number += 1
        offset += int.from_bytes(data[offset : offset + 4])
    data[end:end] = box
    start, end = grow(b"ipma", 1)
    data[start + 18] += 1
    data.insert(end, 0x80 | number)
    for name in (b"iprp", b"meta"):
        grow(name, len(box) + 1)
    pixels_at = heif.index(b"mdat") + 4
    at = data.index(pixels_at.to_bytes(4), data.index(b"iloc"))
    data[at : at + 4] = (pixels_at + len(box) + 1).to_bytes(4)
    return bytes(data)
