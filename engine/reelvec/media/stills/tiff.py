"""TIFF: the pages of a scan, a fax's oblong pixels, and grey of any depth."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import BinaryIO

from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2, TiffImageFile

from reelvec.media import MAX_IMAGE_PIXELS, MAX_PAGES, Unreadable, check_pixels
from reelvec.media.stills._ffmpeg import open_with_codec
from reelvec.media.stills.base import DAMAGED, PARSE_ERRORS, Display, StillFile, stretch_of
from reelvec.media.stills.colour import SRGB, from_profile
from reelvec.media.stills.icc import rgb_profile

PAGE_MS = 2000  # as far apart as a window's default samples, so that an index sees every page
_PREVIEW_OR_MASK = 0b101  # bits of NewSubfileType
_OLD_PREVIEW = 2  # a value of SubfileType
_WHITE_IS_ZERO = 0
_FLOATING_POINT = 3  # a value of SampleFormat
_BIG_TIFF = 43
# A link to a page this near past the file's end shows a cut. Others are junk that writers leave.
_PAGE_BYTES = 256 << 20


class _TiffImage(TiffImageFile):
    def load_prepare(self) -> None:
        """Hold each page to our limit on pixels, in place of Pillow's lower one."""
        size = self.tag_v2[Tag.ImageWidth], self.tag_v2[Tag.ImageLength]
        check_pixels(*size, MAX_IMAGE_PIXELS)
        if self._im is None:
            self.im = Image.new(self.mode, size, None).im
        super().load_prepare()


class Tiff(StillFile):
    def __init__(self, file: BinaryIO) -> None:
        image = _TiffImage(file)
        super().__init__(image)
        self._tags = image.tag_v2  # always the current page's
        self.frames = list(_pages(file)) or [0]

    def delays_ms(self, beat: Callable[[], None]) -> list[float]:
        return [PAGE_MS] * len(self.frames)

    def is_revised(self) -> bool:
        return self.frames != [0] or super().is_revised()

    def display(self) -> Display:
        """Pillow turns a TIFF itself."""
        colour = from_profile(self._tags.get(Tag.InterColorProfile), self.image.mode)
        return Display(levels=self._levels(), colour=colour, stretch=self._stretch())

    def _levels(self) -> tuple[int, int] | None:
        if not self.image.mode.startswith("I;16"):
            return None
        peak = (1 << self._tags[Tag.BitsPerSample][0]) - 1
        if self._tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO:
            return peak, 0
        return None if peak == 65535 else (0, peak)

    def _stretch(self) -> float:
        with suppress(*PARSE_ERRORS):
            across = float(self._tags[Tag.XResolution])
            down = float(self._tags[Tag.YResolution])
            is_turned = self.image.width != self._tags[Tag.ImageWidth]
            return stretch_of(across, down) if is_turned else stretch_of(down, across)
        return 1


def open_rare_tiff(file: BinaryIO) -> StillFile:
    """Read samples that only FFmpeg knows. It garbles tiles, and sees the first page alone."""
    tags = _unloaded_directory(file)
    file.seek(tags.next)
    tags.load(file)
    if Tag.StripOffsets not in tags or list(_pages(file)) != [0]:
        raise Unreadable(DAMAGED)
    file.seek(0)
    source = open_with_codec("tiff", file)
    if _FLOATING_POINT in tags.get(Tag.SampleFormat, ()):  # such samples are linear light
        source.image.info.setdefault("icc_profile", rgb_profile(SRGB, 1))
    return source


def _unloaded_directory(file: BinaryIO) -> ImageFileDirectory_v2:
    """Return a reader of tags whose `next` is the offset of the first image's."""
    file.seek(0)
    head = file.read(16)
    return ImageFileDirectory_v2(head if head[2] == _BIG_TIFF else head[:8])


def _pages(file: BinaryIO) -> Iterator[int]:
    """Yield the numbers of the images that are pages, and not previews or masks of one."""
    size = file.seek(0, os.SEEK_END)
    tags = _unloaded_directory(file)
    seen: set[int] = set()
    while tags.next and tags.next not in seen:
        number = len(seen)
        if number == MAX_PAGES:
            raise Unreadable(f"the image is past the limit of {MAX_PAGES:,} pages")
        if size < tags.next < size + _PAGE_BYTES:
            raise Unreadable(f"the file is truncated: page {number + 1} is missing")
        if tags.next >= size:
            return
        seen.add(tags.next)
        file.seek(tags.next)
        tags.load(file)
        if Tag.StripOffsets not in tags and Tag.TileOffsets not in tags:
            return
        is_preview_or_mask = tags.get(Tag.NewSubfileType, 0) & _PREVIEW_OR_MASK
        if not is_preview_or_mask and tags.get(Tag.SubfileType) != _OLD_PREVIEW:
            yield number
