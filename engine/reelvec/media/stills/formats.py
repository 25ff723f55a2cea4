"""What JPEG, PNG and TIFF need beyond Pillow's own readers.

Pillow refuses a whole JPEG or PNG for one odd piece of metadata. Such a file is *mended*: opened
again from a copy in memory that holds only the parts which the picture needs.
"""

import io
import os
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import BinaryIO

from PIL import Image
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import Blend, PngImageFile
from PIL.TiffImagePlugin import ImageFileDirectory_v2, TiffImageFile

from reelvec.media import (
    MAX_IMAGE_PIXELS,
    MAX_METADATA_BYTES,
    MAX_PAGES,
    Heartbeat,
    Unreadable,
    check_pixels,
)
from reelvec.media.colour import (
    ADOBE_RGB,
    SRGB,
    Chromaticities,
    Conversion,
    from_chromaticities,
    from_code_points,
    from_profile,
    rgb_profile,
)
from reelvec.media.stills.base import (
    DAMAGED,
    PARSE_ERRORS,
    DisplaySteps,
    StillFile,
    exif_directory,
    open_with_ffmpeg,
    stretch_of,
)

# JPEG

_JPEG_START = b"\xff\xd8"
_JPEG_END = b"\xff\xd9"
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # the others are part of a scan
_END_AND_NEXT_START = re.compile(rb"\xff\xd9\0*\xff\xd8\xff")
_MOTION_JPEG_PROBE_BYTES = 8 << 20
_SCAN_MARKER = 0xDA
_MARKERS_BETWEEN_SCANS = (_SCAN_MARKER, 0xC4, 0xDB, 0xDD)  # two kinds of table, restart interval
_METADATA_MARKERS = range(0xE0, 0xF0)
_ICC_SEGMENT = b"ICC_PROFILE\0"  # then the part's number, the count of parts, and the part
_DISPLAY_SEGMENTS = (b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0", _ICC_SEGMENT, b"Adobe")
# libjpeg reads a few bytes past a scan's last. Given these in place of an end mark, it finishes a
# whole scan, and still runs dry in one that was cut short.
_LOOKAHEAD = bytes(16)
_UNCALIBRATED = 0xFFFF  # a value of EXIF's ColorSpace
_INTEROPERABILITY_INDEX = 1  # a tag
_ADOBE_RGB_INDEX = "R03"


class _JpegImage(JpegImageFile):
    """Pillow's JPEG reader, less a step that fails on an odd resolution tag."""

    def _read_dpi_from_exif(self) -> None:
        """Leave the resolution unread."""


class Jpeg(StillFile):
    """A JPEG, with whatever odd metadata and trailers cameras and editors have left in it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._is_mended = False
        try:
            image = _JpegImage(file)
        except PARSE_ERRORS:
            image = self._open_mended()
        super().__init__(image)

    def is_motion_jpeg(self) -> bool:
        """Say whether the file is image after image, with none of the metadata of a photo."""
        if self.image.info.keys() & {"exif", "xmp", "mp"}:
            return False
        self._file.seek(0)
        joints = _END_AND_NEXT_START.finditer(self._file.read(_MOTION_JPEG_PROBE_BYTES))
        return len(list(islice(joints, 2))) == 2  # a photo may be followed by one preview

    def colour(self) -> Conversion | None:
        # Pillow drops a profile that is written twice, or after the frame's header.
        segments = (data for _, data in getattr(self.image, "applist", ()))
        parts = {data[12:13]: data[14:] for data in segments if data.startswith(_ICC_SEGMENT)}
        if parts:
            profile = b"".join(parts[number] for number in sorted(parts))
            return from_profile(profile, self.image.mode)
        if self.image.mode == "RGB" and self._exif_says_adobe_rgb():
            return from_chromaticities(ADOBE_RGB, 2.2)
        return None

    def decode(self, side: int | None) -> Image.Image:
        try:
            return super().decode(side)
        except OSError as error:
            if error.errno or (self._is_mended and not side):
                raise
        if side:  # a lossless JPEG cannot be reduced
            self.reopen()
            return self.decode(None)
        self.image = self._open_mended()
        return super().decode(None)

    def reduced_side(self, least_side: int) -> int | None:
        """Return the shortest `side` of at least this length that shrinks it by whole pixels."""
        width, height = self.image.size
        for factor in (8, 4, 2):
            side = min(width, height) // factor
            if side >= least_side and width % factor == 0 and height % factor == 0:
                return side
        return None

    def reopen(self) -> None:
        """Forget the decoded image, so that it can be decoded at another size."""
        self._file.seek(0)
        self.image = self._open_mended() if self._is_mended else _JpegImage(self._file)

    def _exif_says_adobe_rgb(self) -> bool:
        """Say whether a camera was set to Adobe RGB. Most then embed no profile."""
        image = self.image
        if _ADOBE_RGB_INDEX.encode() not in image.info.get("exif", b""):  # spares the parsing
            return False
        if exif_directory(image, IFD.Exif).get(Tag.ColorSpace) != _UNCALIBRATED:
            return False
        return exif_directory(image, IFD.Interop).get(_INTEROPERABILITY_INDEX) == _ADOBE_RGB_INDEX

    def _open_mended(self) -> _JpegImage:
        self._is_mended = True
        self._file.seek(0)
        return _JpegImage(io.BytesIO(b"".join(_needed_jpeg_parts(self._file.read()))))


def _needed_jpeg_parts(data: bytes) -> Iterator[bytes]:
    """Yield a JPEG's first image, without the metadata that says nothing of how to show it."""
    yield _JPEG_START
    offset = len(_JPEG_START)
    scan_count = 0
    while marker := _MARKER.search(data, offset):
        _, kind = marker.group()
        if scan_count:
            yield data[offset : marker.start()]
            if kind not in _MARKERS_BETWEEN_SCANS:
                is_progressive = scan_count > 1  # and so is shown only at its end mark
                yield _JPEG_END if marker.group() == _JPEG_END or is_progressive else _LOOKAHEAD
                return
        length = int.from_bytes(data[marker.end() : marker.end() + 2])
        offset = marker.end() + length
        segment = data[marker.start() : offset]
        if kind not in _METADATA_MARKERS or _says_how_to_show(segment[4:]):
            yield segment
        if kind == _SCAN_MARKER:
            scan_count += 1
    yield data[offset:] + _LOOKAHEAD


def _says_how_to_show(payload: bytes) -> bool:
    """Say whether a metadata segment may hold the orientation or the colours."""
    min_bytes = 14 if payload.startswith(_ICC_SEGMENT) else 12  # Pillow fails on a shorter one
    return payload.startswith(_DISPLAY_SEGMENTS) and len(payload) >= min_bytes


# PNG

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER_CHUNKS = (b"IHDR", b"cICP", b"iCCP", b"sRGB", b"gAMA", b"cHRM")
_PICTURE_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"acTL", b"fcTL", b"fdAT", b"eXIf", b"IEND")
_XMP_KEY = b"XML:com.adobe.xmp\0"
_GREY = 0  # this and the next two are colour types
_RGB = 2
_GREY_AND_ALPHA = 4
_PNG_UNIT = 100_000  # of gAMA and cHRM


class _PngImage(PngImageFile):
    """Pillow's PNG reader, with an animation's frames blended rightly.

    Pillow pastes a frame through its alpha, which thins what lies below it.
    """

    is_reblended = False  # whether that would have changed a frame that was read

    def load_end(self) -> None:
        previous = getattr(self, "_prev_im", None)  # a still has none
        if not previous or self.blend_op != Blend.OP_OVER or self.mode not in ("RGBA", "LA"):
            super().load_end()
            return
        box = self.info["bbox"]
        below = self._new(previous.crop(box)).convert("RGBA")
        layer = self._new(self.im.crop(box)).convert("RGBA")
        blend = Image.alpha_composite(below, layer).convert(self.mode)
        super().load_end()
        if blend.tobytes() != self._new(self.im.crop(box)).tobytes():
            self.is_reblended = True
            self.im.paste(blend.im, box)


class Png(StillFile):
    """A PNG, with its colour chunks and its colour key followed."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._is_mended = False
        self._chunks: dict[bytes, bytes] = {}  # the first of each kind in `_HEADER_CHUNKS`
        for kind, length in _png_chunks(file):
            if kind == b"IDAT":
                break
            if kind in _HEADER_CHUNKS:
                self._chunks.setdefault(kind, file.read(min(length, MAX_METADATA_BYTES)))
        file.seek(0)
        try:
            image = _PngImage(file)
        except PARSE_ERRORS:
            image = self._open_mended()
        super().__init__(image)

    def is_revised(self) -> bool:
        return super().is_revised() or getattr(self.image, "is_reblended", False)

    def display_steps(self) -> DisplaySteps:
        return replace(super().display_steps(), transparent=self._colour_key())

    def colour(self) -> Conversion | None:
        """Follow the chunks in the order of precedence that the standard gives them."""
        chunks = self._chunks
        if len(chunks.get(b"cICP", b"")) == 4:
            primaries, curve, _, _ = chunks[b"cICP"]
            return from_code_points(primaries, curve)
        if b"iCCP" in chunks:
            _, _, method_and_profile = chunks[b"iCCP"].partition(b"\0")
            colour_type = chunks[b"IHDR"][9]
            mode = "L" if colour_type in (_GREY, _GREY_AND_ALPHA) else "RGB"
            return from_profile(_decompressed(method_and_profile[1:]), mode)
        if b"sRGB" in chunks:
            return None
        return from_chromaticities(self._chromaticities(), self._gamma())

    def decode(self, side: int | None) -> Image.Image:
        try:
            return super().decode(side)
        except PARSE_ERRORS:  # metadata may follow the pixels
            if self._is_mended:
                raise
        frame = self.image.tell()
        self.image = self._open_mended()
        self.image.seek(frame)
        return super().decode(side)

    def _chromaticities(self) -> Chromaticities:
        if len(self._chunks.get(b"cHRM", b"")) != 32:
            return SRGB
        return tuple(value / _PNG_UNIT for value in struct.unpack(">8I", self._chunks[b"cHRM"]))

    def _gamma(self) -> float | None:
        """Return the gamma, or None for sRGB's curve, for which programs write 2.2."""
        inverse = int.from_bytes(self._chunks.get(b"gAMA", b"")[:4])
        gamma = _PNG_UNIT / inverse if inverse else 2.2
        return None if abs(gamma - 2.2) < 0.05 else gamma

    def _colour_key(self) -> int | tuple[int, ...] | None:
        """Return the transparent colour on the scale of the decoded pixels.

        It is None if there is no such colour, or if Pillow's own value for it will do.
        """
        key = self.image.info.get("transparency")
        depth, colour_type = self._chunks[b"IHDR"][8:10]
        if key is None:
            return None
        if colour_type == _GREY and depth in (2, 4) and 0 < key < 2**depth:
            return int(key * 255 // (2**depth - 1))
        if colour_type == _GREY and depth == 16:
            return int(key)
        if colour_type == _RGB and depth == 16 and any(level >> 8 != level & 255 for level in key):
            return tuple(level >> 8 for level in key)
        return None

    def _open_mended(self) -> _PngImage:
        """Open a copy without the metadata. Pillow refuses text or a profile past 1 MiB."""
        self._is_mended = True
        copy = io.BytesIO()
        copy.write(PNG_SIGNATURE)
        xmp = b""
        for kind, length in _png_chunks(self._file):
            if kind in _PICTURE_CHUNKS:
                data_and_checksum = self._file.read(length + 4)
                copy.write(struct.pack(">I4s", length, kind) + data_and_checksum)
            elif kind == b"iTXt" and self._file.read(len(_XMP_KEY)) == _XMP_KEY:
                fields = self._file.read(min(length - len(_XMP_KEY), MAX_METADATA_BYTES))
                is_compressed = fields.startswith(b"\1")
                *_, text = fields[2:].split(b"\0", 2)  # after the language and the translated key
                xmp = _decompressed(text) if is_compressed else text
        copy.seek(0)
        image = _PngImage(copy)
        image.info["xmp"] = xmp  # it may hold the orientation
        return image


def _png_chunks(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Yield each chunk's kind and length, with the file at the chunk's data."""
    offset = len(PNG_SIGNATURE)
    while True:
        file.seek(offset)
        header = file.read(8)
        if len(header) < 8 or not header[4:].isalpha():
            return
        length, kind = struct.unpack(">I4s", header)
        yield kind, length
        if kind == b"IEND":
            return
        offset += len(header) + length + 4  # the last is the checksum


def _decompressed(data: bytes) -> bytes:
    try:
        return zlib.decompressobj().decompress(data, MAX_METADATA_BYTES)
    except zlib.error:
        return b""


# TIFF

_PAGE_MS = 2000  # as far apart as a window's default samples, so that an index sees every page
_PREVIEW_OR_MASK = 0b101  # bits of NewSubfileType
_OLD_PREVIEW = 2  # a value of SubfileType
_WHITE_IS_ZERO = 0  # a value of PhotometricInterpretation
_FLOATING_POINT = 3  # a value of SampleFormat
_BIG_TIFF_VERSION = 43
# A link to a page this near past the file's end shows a cut. Others are junk that writers leave.
_MAX_PAGE_BYTES = 256 << 20


class _TiffImage(TiffImageFile):
    """Pillow's TIFF reader, with our limit on a page's pixels in place of its lower one."""

    def load_prepare(self) -> None:
        width = self.tag_v2[Tag.ImageWidth]
        height = self.tag_v2[Tag.ImageLength]
        check_pixels(width, height, MAX_IMAGE_PIXELS)
        if self._im is None:
            self.im = Image.new(self.mode, (width, height), None).im
        super().load_prepare()


class Tiff(StillFile):
    """A TIFF: the pages of a scan as its frames, a fax's oblong pixels, and grey of any depth."""

    def __init__(self, file: BinaryIO) -> None:
        image = _TiffImage(file)
        super().__init__(image)
        self._tags = image.tag_v2  # always the current page's
        self.frames = list(_tiff_pages(file)) or [0]

    def delays_ms(self, beat: Heartbeat) -> list[float]:
        return [_PAGE_MS for _ in self.frames]

    def is_revised(self) -> bool:
        return self.frames != [0] or super().is_revised()

    def colour(self) -> Conversion | None:
        return from_profile(self._tags.get(Tag.InterColorProfile), self.image.mode)

    def display_steps(self) -> DisplaySteps:
        # No orientation is given, since Pillow turns a TIFF itself.
        return DisplaySteps(levels=self._levels(), colour=self.colour(), stretch=self._stretch())

    def _levels(self) -> tuple[int, int] | None:
        """Return the levels of black and white in deep grey, unless they are 0 and 65,535."""
        if not self.image.mode.startswith("I;16"):
            return None
        bits = self._tags[Tag.BitsPerSample][0]
        peak = 2**bits - 1
        if self._tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO:
            return peak, 0
        return None if peak == 65535 else (0, peak)

    def _stretch(self) -> float:
        with suppress(*PARSE_ERRORS):
            dots_across = float(self._tags[Tag.XResolution])
            dots_down = float(self._tags[Tag.YResolution])
            is_turned = self.image.width != self._tags[Tag.ImageWidth]
            if is_turned:
                return stretch_of(dots_across, dots_down)
            return stretch_of(dots_down, dots_across)
        return 1


def open_rare_tiff(file: BinaryIO) -> StillFile:
    """Open, with FFmpeg, a TIFF whose kind of samples Pillow cannot read.

    One with tiles or several pages is refused: FFmpeg garbles tiles, and reads only one page.
    """
    tags = _tiff_tag_reader(file)
    file.seek(tags.next)
    tags.load(file)
    if Tag.StripOffsets not in tags or list(_tiff_pages(file)) != [0]:
        raise Unreadable(DAMAGED)
    file.seek(0)
    still = open_with_ffmpeg("tiff", file)
    if _FLOATING_POINT in tags.get(Tag.SampleFormat, ()):  # such samples are linear light
        still.image.info.setdefault("icc_profile", rgb_profile(SRGB, 1))
    return still


def _tiff_tag_reader(file: BinaryIO) -> ImageFileDirectory_v2:
    """Return a reader that has no tags yet, and whose `next` is the offset of the first image's."""
    file.seek(0)
    header = file.read(16)
    is_big_tiff = header[2] == _BIG_TIFF_VERSION
    return ImageFileDirectory_v2(header if is_big_tiff else header[:8])


def _tiff_pages(file: BinaryIO) -> Iterator[int]:
    """Yield the numbers of the images that are pages, and not previews or masks of one."""
    size = file.seek(0, os.SEEK_END)
    tags = _tiff_tag_reader(file)
    seen_offsets: set[int] = set()
    while tags.next and tags.next not in seen_offsets:
        number = len(seen_offsets)
        if number == MAX_PAGES:
            raise Unreadable(f"the image is past the limit of {MAX_PAGES:,} pages")
        if size < tags.next < size + _MAX_PAGE_BYTES:
            raise Unreadable(f"the file is truncated: page {number + 1} is missing")
        if tags.next >= size:
            return
        seen_offsets.add(tags.next)
        file.seek(tags.next)
        tags.load(file)
        if Tag.StripOffsets not in tags and Tag.TileOffsets not in tags:
            return
        is_preview_or_mask = tags.get(Tag.NewSubfileType, 0) & _PREVIEW_OR_MASK
        if not is_preview_or_mask and tags.get(Tag.SubfileType) != _OLD_PREVIEW:
            yield number
