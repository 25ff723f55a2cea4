"""JPEG, with the odd metadata and the trailers that cameras and editors leave in it."""

import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import BinaryIO

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from reelvec.media.stills.base import PARSE_ERRORS, StillFile, is_adobe_rgb
from reelvec.media.stills.colour import ADOBE_RGB, Conversion, from_chromaticities, from_profile

_START, _END = b"\xff\xd8", b"\xff\xd9"
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # the others are part of a scan
_NEXT_IMAGE = re.compile(rb"\xff\xd9\0*\xff\xd8\xff")
_STREAM_PROBE_BYTES = 8 << 20
_SCAN = 0xDA
_BETWEEN_SCANS = (_SCAN, 0xC4, 0xDB, 0xDD)  # Huffman and quantisation tables, restart interval
_APPLICATION = range(0xE0, 0xF0)
_ICC = b"ICC_PROFILE\0"
# libjpeg reads a few bytes past a scan's last. Given these in place of an end mark, it finishes a
# whole scan, and still runs dry in one that was cut short.
_LOOKAHEAD = bytes(16)


class _JpegImage(JpegImageFile):
    def _read_dpi_from_exif(self) -> None:
        """Leave the resolution unread. An odd one would fail the whole file."""


class Jpeg(StillFile):
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._is_mended = False
        try:
            image = _JpegImage(file)
        except PARSE_ERRORS:
            image = self._mended()
        super().__init__(image)

    def is_video(self) -> bool:
        """Motion JPEG is image after image, with none of the metadata that a photo has."""
        if self.image.info.keys() & {"exif", "xmp", "mp"}:
            return False
        self._file.seek(0)
        joints = _NEXT_IMAGE.finditer(self._file.read(_STREAM_PROBE_BYTES))
        return len(list(islice(joints, 2))) == 2  # a photo may be followed by one preview

    def colour(self) -> Conversion | None:
        # Pillow drops a profile that is written twice, or after the frame's header.
        segments = (data for _, data in getattr(self.image, "applist", ()))
        parts = {data[12:13]: data[14:] for data in segments if data.startswith(_ICC)}
        if parts:
            return from_profile(b"".join(parts[key] for key in sorted(parts)), self.image.mode)
        if self.image.mode == "RGB" and is_adobe_rgb(self.image):
            return from_chromaticities(ADOBE_RGB, 2.2)
        return None

    def decode(self, side: int | None) -> Image.Image:
        try:
            return super().decode(side)
        except OSError as error:
            if error.errno or self._is_mended:
                raise
        self.image = self._mended()
        return super().decode(side)

    def _mended(self) -> _JpegImage:
        """Open a copy without the metadata that is not needed, and without what follows it."""
        self._is_mended = True
        self._file.seek(0)
        return _JpegImage(io.BytesIO(b"".join(_needed_parts(self._file.read()))))


def _needed_parts(data: bytes) -> Iterator[bytes]:
    yield _START
    offset = len(_START)
    scans = 0
    while found := _MARKER.search(data, offset):
        kind = found[0][1]
        if scans:
            yield data[offset : found.start()]
            if kind not in _BETWEEN_SCANS:
                # A progressive image is shown only at its end mark.
                yield _END if found[0] == _END or scans > 1 else _LOOKAHEAD
                return
        offset = found.end() + int.from_bytes(data[found.end() : found.end() + 2])
        segment = data[found.start() : offset]
        if kind not in _APPLICATION or _says_how_to_show(segment[4:]):
            yield segment
        scans += kind == _SCAN
    yield data[offset:] + _LOOKAHEAD


def _says_how_to_show(payload: bytes) -> bool:
    names = (b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0", _ICC, b"Adobe")
    return payload.startswith(names) and len(payload) >= (14 if payload.startswith(_ICC) else 12)
