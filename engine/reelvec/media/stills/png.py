"""PNG: its colour chunks, its colour key, and metadata that Pillow refuses."""

import io
import struct
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

from PIL import Image
from PIL.PngImagePlugin import Blend, PngImageFile

from reelvec.media import MAX_METADATA_BYTES
from reelvec.media.stills.base import PARSE_ERRORS, Display, StillFile
from reelvec.media.stills.colour import (
    SRGB,
    Conversion,
    from_chromaticities,
    from_code_points,
    from_profile,
)

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER_CHUNKS = (b"IHDR", b"cICP", b"iCCP", b"sRGB", b"gAMA", b"cHRM")
_PICTURE_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"acTL", b"fcTL", b"fdAT", b"eXIf", b"IEND")
_XMP = b"XML:com.adobe.xmp\0"
_GREY, _RGB, _GREY_AND_ALPHA = 0, 2, 4
_UNIT = 100_000  # of gAMA and cHRM


class _PngImage(PngImageFile):
    """Pillow pastes an animation's frame through its alpha, which thins what lies below it."""

    is_reblended = False  # whether that would have changed a frame that was read

    def load_end(self) -> None:
        previous = getattr(self, "_prev_im", None)  # a still has none
        if not previous or self.blend_op != Blend.OP_OVER or self.mode not in ("RGBA", "LA"):
            super().load_end()
            return
        box = self.info["bbox"]
        below, layer = (self._new(im.crop(box)).convert("RGBA") for im in (previous, self.im))
        blend = Image.alpha_composite(below, layer).convert(self.mode)
        super().load_end()
        if blend.tobytes() != self._new(self.im.crop(box)).tobytes():
            self.is_reblended = True
            self.im.paste(blend.im, box)


class Png(StillFile):
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._is_mended = False
        self._header: dict[bytes, bytes] = {}
        for kind, length in _chunks(file):
            if kind == b"IDAT":
                break
            if kind in _HEADER_CHUNKS:
                self._header.setdefault(kind, file.read(min(length, MAX_METADATA_BYTES)))
        file.seek(0)
        try:
            image = _PngImage(file)
        except PARSE_ERRORS:
            image = self._mended()
        super().__init__(image)

    def is_revised(self) -> bool:
        return super().is_revised() or getattr(self.image, "is_reblended", False)

    def display(self) -> Display:
        return replace(super().display(), transparent=self._colour_key())

    def colour(self) -> Conversion | None:
        """Take the chunks in the order of precedence that the standard gives them."""
        header = self._header
        if len(header.get(b"cICP", b"")) == 4:
            return from_code_points(header[b"cICP"][0], header[b"cICP"][1])
        if b"iCCP" in header:
            _, _, packed = header[b"iCCP"].partition(b"\0")
            is_grey = header[b"IHDR"][9] in (_GREY, _GREY_AND_ALPHA)
            return from_profile(_unpacked(packed[1:]), "L" if is_grey else "RGB")
        if b"sRGB" in header:
            return None
        chromaticities: tuple[float, ...] = SRGB
        if len(header.get(b"cHRM", b"")) == 32:
            chromaticities = tuple(n / _UNIT for n in struct.unpack(">8I", header[b"cHRM"]))
        gamma = _UNIT / (int.from_bytes(header.get(b"gAMA", b"")[:4]) or _UNIT / 2.2)
        # Programs write 2.2 when they mean sRGB.
        return from_chromaticities(chromaticities, None if abs(gamma - 2.2) < 0.05 else gamma)

    def decode(self, side: int | None) -> Image.Image:
        try:
            return super().decode(side)
        except PARSE_ERRORS:  # metadata may follow the pixels
            if self._is_mended:
                raise
        frame = self.image.tell()
        self.image = self._mended()
        self.image.seek(frame)
        return super().decode(side)

    def _colour_key(self) -> int | tuple[int, ...] | None:
        """Pillow scales pixels of other depths to 8 bits, but not the key that they must match."""
        key = self.image.info.get("transparency")
        depth, colour_type = self._header[b"IHDR"][8:10]
        if key is None:
            return None
        if colour_type == _GREY and depth in (2, 4) and 0 < key < 1 << depth:
            return int(key * 255 // ((1 << depth) - 1))
        if colour_type == _GREY and depth == 16:
            return int(key)
        if colour_type == _RGB and depth == 16 and any(level >> 8 != level & 255 for level in key):
            return tuple(level >> 8 for level in key)
        return None

    def _mended(self) -> _PngImage:
        """Open a copy without the metadata. Pillow refuses text or a profile past 1 MiB."""
        self._is_mended = True
        copy = io.BytesIO()
        copy.write(SIGNATURE)
        xmp = b""
        for kind, length in _chunks(self._file):
            if kind in _PICTURE_CHUNKS:
                copy.write(struct.pack(">I4s", length, kind) + self._file.read(length + 4))
            elif kind == b"iTXt" and self._file.read(len(_XMP)) == _XMP:
                fields = self._file.read(min(length - len(_XMP), MAX_METADATA_BYTES))
                text = fields[2:].split(b"\0", 2)[-1]  # after the language and the translated key
                xmp = _unpacked(text) if fields.startswith(b"\1") else text
        copy.seek(0)
        image = _PngImage(copy)
        image.info["xmp"] = xmp  # it may hold the orientation
        return image


def _chunks(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Yield each chunk's kind and length, with the file at the chunk's data."""
    offset = len(SIGNATURE)
    while True:
        file.seek(offset)
        head = file.read(8)
        if len(head) < 8 or not head[4:].isalpha():
            return
        length, kind = struct.unpack(">I4s", head)
        yield kind, length
        if kind == b"IEND":
            return
        offset += 12 + length


def _unpacked(data: bytes) -> bytes:
    try:
        return zlib.decompressobj().decompress(data, MAX_METADATA_BYTES)
    except zlib.error:
        return b""
