"""Still images, and animated WebP, PNG and AVIF, through Pillow."""

import re
import struct
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from reelvec.media._truncation import check_whole
from reelvec.media.limits import MAX_IMAGE_PIXELS, MAX_JPEG_PIXELS, Unreadable, check_pixels
from reelvec.media.revisions import FIRST_REVISION
from reelvec.media.sampling import Timeline

# Named one by one, because some of Pillow's other readers run programs. GIF goes through FFmpeg.
_FORMATS = ("PNG", "BMP", "WEBP", "TIFF", "AVIF", "PPM")
_ANIMATED = ("PNG", "WEBP", "AVIF")  # the further pages of a JPEG or TIFF are not frames
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"mif1")
_AVIF_BRANDS = (b"avif", b"avis")
_VIDEO_HEAD = re.compile(rb"....ftyp|RIFF....AVI |GIF8|\x1a\x45\xdf\xa3", re.DOTALL)
_DEFAULT_DELAY_MS = 100  # what browsers use for a delay of zero
_DAMAGED = "the image is damaged, or its codec is not supported"
_Turn = Image.Transpose
_EXIF_TURNS = {
    2: _Turn.FLIP_LEFT_RIGHT,
    3: _Turn.ROTATE_180,
    4: _Turn.FLIP_TOP_BOTTOM,
    5: _Turn.TRANSPOSE,
    6: _Turn.ROTATE_270,
    7: _Turn.TRANSVERSE,
    8: _Turn.ROTATE_90,
}


class Picture:
    """One image file. `beat` is called whenever work moves on."""

    def __init__(self, image: Image.Image, beat: Callable[[], None]) -> None:
        check_pixels(*image.size, MAX_JPEG_PIXELS if image.format == "JPEG" else MAX_IMAGE_PIXELS)
        self._image, self._beat = image, beat
        self._first = int(bool(image.info.get("default_image")))  # a PNG's poster is not a frame
        pages = getattr(image, "n_frames", 1) if image.format in _ANIMATED else 1
        delays_ms = [self._delay_ms(page) for page in range(self._first, pages) if pages > 1]
        edges = np.rint(np.cumsum([0, *delays_ms]) * 1000).astype(np.int64)
        self.timeline = Timeline(edges[: max(len(delays_ms), 1)], int(edges[-1]))

    def revision(self) -> int:
        return FIRST_REVISION

    def close(self) -> None:
        self._image.close()

    def pictures(self, times_us: Sequence[int], side: int | None = None) -> Iterator[Image.Image]:
        width, height = self._image.size
        if side:  # a JPEG is then decoded at a half, a quarter or an eighth of its size
            self._image.draft(None, (2 * side, 2 * side))
        elif width * height > MAX_IMAGE_PIXELS:
            self._image.draft(None, (width // 2, height // 2))
        for index in np.searchsorted(self.timeline.times_us, times_us).tolist():
            if self.timeline.duration_us:
                self._image.seek(self._first + index)
            self._beat()
            yield over_white(_upright(self._image))

    def arrays(self, times_us: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
        return map(np.asarray, self.pictures(times_us))

    def _delay_ms(self, page: int) -> float:
        self._beat()
        self._image.seek(page)
        self._image.load()
        return float(self._image.info.get("duration") or _DEFAULT_DELAY_MS)


def open_picture(file: BinaryIO, beat: Callable[[], None]) -> Picture | None:
    """Return None when the content is not an image, whatever the file is called."""
    head = file.read(32)
    formats: tuple[str, ...] = _FORMATS
    brand = head[8:12] if head[4:8] == b"ftyp" else None
    if brand in _HEIF_BRANDS:
        import pillow_heif

        pillow_heif.register_heif_opener()
        formats = ("HEIF", "AVIF")
    if brand in _HEIF_BRANDS or brand in _AVIF_BRANDS:
        check_whole(file, "heif")
    elif head.startswith(b"\xff\xd8\xff"):
        check_whole(file, "jpeg")
        file.seek(0)
        try:
            return Picture(JpegImageFile(file), beat)  # `Image.open` stops at 179 megapixels
        except SyntaxError as error:
            raise Unreadable(_DAMAGED) from error
    elif head[8:12] == b"WEBP":
        check_whole(file, "webp")
    elif _VIDEO_HEAD.match(head):
        return None  # answered without loading every Pillow plug-in
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return Picture(Image.open(file, formats=formats), beat)
    except UnidentifiedImageError as error:
        if brand:  # FFmpeg would take one of its tiles for a video
            raise Unreadable(_DAMAGED) from error
        return None
    except Image.DecompressionBombError as error:
        raise Unreadable(f"the image is past the limit of {MAX_IMAGE_PIXELS:,} pixels") from error


def _upright(image: Image.Image) -> Image.Image:
    """Return a copy. `ImageOps.exif_transpose` rewrites the tags too, and fails on any odd one."""
    image.load()
    turn = None
    with suppress(SyntaxError, ValueError, struct.error):
        turn = _EXIF_TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image.copy() if turn is None else image.transpose(turn)


def over_white(image: Image.Image) -> Image.Image:
    """Return an 8-bit RGB picture, with white where the image is transparent."""
    if image.mode.startswith("I") or image.mode == "F":  # `convert` would clip these at 255
        levels = np.asarray(image, np.float32)
        peak = 65535 if image.mode != "F" else 1 if levels.max() <= 1 else 255
        image = Image.fromarray(np.rint((levels * (255 / peak)).clip(0, 255)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
