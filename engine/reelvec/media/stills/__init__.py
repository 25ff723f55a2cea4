"""Reads photos, scans and animations, and gives the pictures that a viewer shows.

`open_picture` knows a format by its first bytes, and opens the file as a `StillFile` (see `base`).
That class is enough where Pillow reads all that matters. `formats` extends it for JPEG, PNG and
TIFF, and `heif` for HEIC and AVIF. A `Picture` then puts the file's frames on a timeline.

GIF is read as video.
"""

import re
import struct
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image
from PIL.BmpImagePlugin import BmpImageFile
from PIL.PpmImagePlugin import PpmImageFile
from PIL.WebPImagePlugin import WebPImageFile

from reelvec.media import (
    AS_VIEWERS_SHOW,
    FIRST_REVISION,
    MAX_METADATA_BYTES,
    Heartbeat,
    Unreadable,
)
from reelvec.media.containers import check_whole
from reelvec.media.facts import MediaFacts, photo_taken_us
from reelvec.media.resizing import Raster
from reelvec.media.sampling import Timeline
from reelvec.media.stills.base import (
    DAMAGED,
    PARSE_ERRORS,
    StillFile,
    exif_directory,
    open_with_ffmpeg,
)
from reelvec.media.stills.formats import PNG_SIGNATURE, Jpeg, Png, Tiff, open_rare_tiff
from reelvec.media.stills.heif import Avif, Heic, open_transparent_avif

_Opener = Callable[[BinaryIO], StillFile]

# Browsers ignore a frame's delay if it is this short, and show the frame for the default time.
_MAX_IGNORED_DELAY_MS = 10
_DEFAULT_DELAY_MS = 100

# A JPEG that is reduced further than to this many of a tower's sides can break the fidelity rule.
_MIN_TOWER_SIDES = 5

_BMP_FILE_HEADER_BYTES = 14
# Of version 5: its size, the kind of colour space, and the profile's offset and length.
_BMP_HEADER = struct.Struct("<I52x4s52xII4x")
_BMP_EMBEDDED_PROFILE = b"DEBM"


class Picture:
    """An open image file. It is a `Media`, which explains the methods that the two share."""

    def __init__(self, still: StillFile, beat: Heartbeat) -> None:
        self._still = still
        self._beat = beat
        frame_count = len(still.frames)
        self.has_pages = isinstance(still, Tiff) and frame_count > 1

        stated_ms = still.delays_ms(beat) if frame_count > 1 else []
        self._has_ignored_delays = any(0 < delay <= _MAX_IGNORED_DELAY_MS for delay in stated_ms)
        shown_ms = [
            delay if delay > _MAX_IGNORED_DELAY_MS else _DEFAULT_DELAY_MS for delay in stated_ms
        ]
        edges_us = np.rint(np.cumsum([0, *shown_ms]) * 1000).astype(np.int64)
        self.timeline = Timeline(edges_us[:frame_count], duration_us=int(edges_us[-1]))

    def narrow(self, start_seconds: float, end_seconds: float) -> None:
        """Do nothing: an image's timeline is known as soon as it is open."""

    def pictures(self, times_us: Sequence[int], side: int | None = None) -> Iterator[Image.Image]:
        for frame in self._frames_at(times_us):
            with _without_pillow_warnings():
                picture = self._still.picture(frame, 2 * side if side else None)
            yield picture

    def rasters(self, times_us: Sequence[int], tower_side: int | None = None) -> Iterator[Raster]:
        still = self._still
        for frame in self._frames_at(times_us):
            if tower_side and isinstance(still, Jpeg):
                yield _reduced_raster(still, _MIN_TOWER_SIDES * tower_side)
            else:
                yield _raster(still, frame)

    def revision(self) -> int:
        with _without_pillow_warnings():
            is_revised = self._has_ignored_delays or self._still.is_revised()
        return AS_VIEWERS_SHOW if is_revised else FIRST_REVISION

    def facts(self) -> MediaFacts:
        still = self._still
        taken_us = None
        with _without_pillow_warnings():
            with suppress(OSError, OverflowError):  # a tag may point far past the file's end
                taken_us = photo_taken_us(exif_directory(still.image, ExifTags.IFD.Exif))
            size = still.shown_size()
        if len(still.frames) == 1 or self.has_pages:
            return MediaFacts("photo", taken_us, 0, *size)
        return MediaFacts("video", taken_us, self.timeline.duration_us, *size)

    def close(self) -> None:
        self._still.image.close()

    def _frames_at(self, times_us: Sequence[int]) -> Iterator[int]:
        for index in np.searchsorted(self.timeline.times_us, times_us).tolist():
            self._beat()
            yield self._still.frames[index]


def _raster(still: StillFile, frame: int, side: int | None = None) -> Raster:
    with _without_pillow_warnings():
        return still.raster(frame, side)


def _reduced_raster(jpeg: Jpeg, least_side: int) -> Raster:
    """Decode a JPEG at a half, a quarter or an eighth of its size, if enough of it is left."""

    @cache
    def at_full_size() -> Raster:
        with _without_pillow_warnings():
            jpeg.reopen()
        return _raster(jpeg, frame=0)

    side = jpeg.reduced_side(least_side)
    return _raster(jpeg, 0, side)._replace(at_full_size=at_full_size if side else None)


def open_picture(file: BinaryIO, beat: Heartbeat, may_be_video: bool = True) -> Picture | None:
    """Open an image. Return None for any other content and, with `may_be_video`, Motion JPEG."""
    head = file.read(32)
    for image_format in _FORMATS:
        if re.match(image_format.signature, head, re.DOTALL):
            check_whole(file, image_format.container)
            with _without_pillow_warnings():
                still = _open_with_first_that_can(file, image_format.openers)
                if may_be_video and isinstance(still, Jpeg) and still.is_motion_jpeg():
                    return None
                return Picture(still, beat)
    return None


def _open_with_first_that_can(file: BinaryIO, openers: Sequence[_Opener]) -> StillFile:
    first_error: Exception | None = None
    for opener in openers:
        file.seek(0)
        try:
            return opener(file)
        except Image.DecompressionBombError as error:  # only Pillow's WebP reader still checks
            limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
            raise Unreadable(f"the image is past the limit of {limit:,} pixels") from error
        except (*PARSE_ERRORS, RuntimeError, OSError) as error:
            if getattr(error, "errno", None):  # the disk's fault, not the content's
                raise
            first_error = first_error or error
    raise Unreadable(DAMAGED) from first_error


@contextmanager
def _without_pillow_warnings() -> Iterator[None]:
    """Silence Pillow, which warns of each odd tag without naming the file."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def _open_webp(file: BinaryIO) -> StillFile:
    return StillFile(WebPImageFile(file))


def _open_ppm(file: BinaryIO) -> StillFile:
    return StillFile(PpmImageFile(file))


def _open_bmp(file: BinaryIO) -> StillFile:
    """Open a BMP with its colour profile, which Pillow does not read."""
    still = StillFile(BmpImageFile(file))
    file.seek(_BMP_FILE_HEADER_BYTES)
    header = file.read(_BMP_HEADER.size).ljust(_BMP_HEADER.size, b"\0")
    header_bytes, colour_space, profile_offset, profile_bytes = _BMP_HEADER.unpack(header)
    if header_bytes == _BMP_HEADER.size and colour_space == _BMP_EMBEDDED_PROFILE:
        file.seek(_BMP_FILE_HEADER_BYTES + profile_offset)
        still.image.info["icc_profile"] = file.read(min(profile_bytes, MAX_METADATA_BYTES))
    return still


class _StillFormat(NamedTuple):
    """One image format that is read."""

    signature: bytes  # a pattern for its first bytes
    container: str  # its name for `check_whole`
    openers: tuple[_Opener, ...]  # in the order in which they are tried


_FORMATS = (
    _StillFormat(rb"\xff\xd8\xff", "jpeg", (Jpeg, partial(open_with_ffmpeg, "mjpeg"))),
    _StillFormat(re.escape(PNG_SIGNATURE), "png", (Png,)),
    _StillFormat(rb"....ftyp(hei[cfmsx]|mif[12]|miaf)", "heif", (Heic, Avif)),
    _StillFormat(rb"....ftypavi[fos]", "heif", (Avif, open_transparent_avif)),
    _StillFormat(rb"RIFF....WEBP", "webp", (_open_webp,)),
    _StillFormat(rb"(II|MM)([*+]\0|\0[*+])", "tiff", (Tiff, open_rare_tiff)),
    _StillFormat(rb"BM.{13}\0\0\0", "bmp", (_open_bmp,)),
    _StillFormat(rb"P[1-6f]\s", "ppm", (_open_ppm,)),
)
