"""Photos, scans and animations, as a viewer shows them. `picture` is the way in."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.PpmImagePlugin import PpmImageFile
from PIL.WebPImagePlugin import WebPImageFile

from reelvec.media import AS_VIEWERS_SHOW, FIRST_REVISION, Unreadable
from reelvec.media._truncation import check_whole
from reelvec.media.sampling import Timeline
from reelvec.media.stills._ffmpeg import open_transparent_avif, open_with_codec
from reelvec.media.stills.base import DAMAGED, PARSE_ERRORS, StillFile
from reelvec.media.stills.bmp import Bmp
from reelvec.media.stills.heif import Avif, Heic
from reelvec.media.stills.jpeg import Jpeg
from reelvec.media.stills.png import SIGNATURE, Png
from reelvec.media.stills.tiff import Tiff, open_rare_tiff

# MERGED: An image file as timed pictures.

_Opener = Callable[[BinaryIO], StillFile]
# Browsers show a frame for the default time if it asks for no more than the ignored one.
_IGNORED_DELAY_MS, _DEFAULT_DELAY_MS = 10, 100


# How a format begins, its name for `check_whole`, and its readers in the order that they are tried.
# GIF is read as video.
_FORMATS: tuple[tuple[bytes, str, tuple[_Opener, ...]], ...] = (
    (rb"\xff\xd8\xff", "jpeg", (Jpeg, partial(open_with_codec, "mjpeg"))),
    (re.escape(SIGNATURE), "png", (Png,)),
    (rb"....ftyp(hei[cfmsx]|mif[12]|miaf)", "heif", (Heic, Avif)),
    (rb"....ftypavi[fos]", "heif", (Avif, open_transparent_avif)),
    (rb"RIFF....WEBP", "webp", (lambda file: StillFile(WebPImageFile(file)),)),
    (rb"(II|MM)([*+]\0|\0[*+])", "tiff", (Tiff, open_rare_tiff)),
    (rb"BM.{13}\0\0\0", "bmp", (Bmp,)),
    (rb"P[1-6f]\s", "ppm", (lambda file: StillFile(PpmImageFile(file)),)),
)


class Picture:
    """One image file. `beat` is called whenever work moves on."""

    def __init__(self, source: StillFile, beat: Callable[[], None]) -> None:
        self._source = source
        self._beat = beat
        self.has_pages = isinstance(source, Tiff) and len(source.frames) > 1
        stated_ms = source.delays_ms(beat) if len(source.frames) > 1 else []
        self._is_slowed = any(0 < delay <= _IGNORED_DELAY_MS for delay in stated_ms)
        delays_ms = [ms if ms > _IGNORED_DELAY_MS else _DEFAULT_DELAY_MS for ms in stated_ms]
        edges = np.rint(np.cumsum([0, *delays_ms]) * 1000).astype(np.int64)
        self.timeline = Timeline(edges[: len(source.frames)], int(edges[-1]))

    def revision(self) -> int:
        with _quietly():
            differs = self._is_slowed or self._source.is_revised()
        return AS_VIEWERS_SHOW if differs else FIRST_REVISION

    def close(self) -> None:
        self._source.image.close()

    def pictures(self, times_us: Sequence[int], side: int | None = None) -> Iterator[Image.Image]:
        for index in np.searchsorted(self.timeline.times_us, times_us).tolist():
            self._beat()
            with _quietly():
                picture = self._source.picture(self._source.frames[index], side)
            yield picture

    def arrays(self, times_us: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
        return map(np.asarray, self.pictures(times_us))


def open_picture(
    file: BinaryIO, beat: Callable[[], None], may_be_video: bool = True
) -> Picture | None:
    """Return None when the content is no image or, with `may_be_video`, is Motion JPEG."""
    head = file.read(32)
    for beginning, name, openers in _FORMATS:
        if re.match(beginning, head, re.DOTALL):
            check_whole(file, name)
            with _quietly():
                source = _first_to_open(file, openers)
                is_video = may_be_video and isinstance(source, Jpeg) and source.is_video()
                return None if is_video else Picture(source, beat)
    return None


def _first_to_open(file: BinaryIO, openers: Sequence[_Opener]) -> StillFile:
    cause: Exception | None = None
    for opener in openers:
        file.seek(0)
        try:
            return opener(file)
        except Image.DecompressionBombError as error:  # only its WebP reader still checks
            limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
            raise Unreadable(f"the image is past the limit of {limit:,} pixels") from error
        except (*PARSE_ERRORS, RuntimeError, OSError) as error:
            if getattr(error, "errno", None):  # the disk's fault, not the content's
                raise
            cause = cause or error
    raise Unreadable(DAMAGED) from cause


@contextmanager
def _quietly() -> Iterator[None]:
    """Pillow warns of each odd tag, without naming the file."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield
