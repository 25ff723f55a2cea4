"""An open image file: its frames as they are stored, and what it says about showing them."""

import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from PIL import ExifTags, Image
from PIL.ExifTags import IFD, Base

from reelvec.media import FULL_SIZE_PIXELS, MAX_IMAGE_PIXELS, check_pixels
from reelvec.media._pillow import eight_bits, over_white
from reelvec.media.stills.colour import Conversion, from_profile

DAMAGED = "the image is damaged, or its codec is not supported"
# What Pillow's readers raise on a header that they cannot parse.
PARSE_ERRORS = (SyntaxError, ValueError, TypeError, LookupError, EOFError, struct.error)
_MAX_STRETCH = 4.5  # a ratio past this is a writer's mistake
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


@dataclass(frozen=True)
class Display:
    """What a viewer does to a frame beyond what Pillow does, in the order of the fields."""

    transparent: int | tuple[int, ...] | None = None  # the colour that stands for no colour
    levels: tuple[int, int] | None = None  # black and white, in deep grey
    crop: tuple[int, int, int, int] | None = None
    colour: Conversion | None = None
    stretch: float = 1  # a pixel's width over its height
    orientation: int | None = None  # as in EXIF


def stretch_of(width: float, height: float) -> float:
    """Return `Display.stretch` for a pixel of this shape."""
    if not (width > 0 and height > 0):
        return 1
    return width / height if 1.02 < max(width / height, height / width) < _MAX_STRETCH else 1


class StillFile:
    """A file that Pillow has opened. Formats that say more than Pillow reads extend this."""

    def __init__(self, image: Image.Image) -> None:
        check_pixels(*image.size, MAX_IMAGE_PIXELS)
        self.image = image
        self.frames = [image.tell()]  # those that are shown, by Pillow's numbers
        if image.format in ("PNG", "WEBP", "AVIF"):  # a JPEG's further images are not frames
            first = int(bool(image.info.get("default_image")))  # nor is a PNG's poster
            self.frames = list(range(first, getattr(image, "n_frames", 1)))

    def delays_ms(self, beat: Callable[[], None]) -> list[float]:
        """Return the time that the file gives each frame."""
        delays = []
        for frame in self.frames:
            beat()
            self.image.seek(frame)
            delays.append(float(self.decode(None).info.get("duration") or 0))
        return delays

    def is_revised(self) -> bool:
        """Say whether the frames differ from Pillow's own, which the first revision gave."""
        return self.display() != Display()

    def display(self) -> Display:
        """Describe the current frame, without decoding it."""
        return Display(colour=self.colour())

    def colour(self) -> Conversion | None:
        return from_profile(self.image.info.get("icc_profile"), self.image.mode)

    def decode(self, side: int | None) -> Image.Image:
        """Return the current frame. With `side`, a large one may come smaller."""
        width, height = self.image.size
        if side:  # a JPEG is then decoded at a half, a quarter or an eighth of its size
            self.image.draft(None, (2 * side, 2 * side))
        elif width * height > FULL_SIZE_PIXELS:
            self.image.draft(None, (width // 2, height // 2))
        self.image.load()
        return self.image

    def picture(self, frame: int, side: int | None) -> Image.Image:
        """Return a frame as a viewer shows it: a new RGB image, with no metadata."""
        if len(self.frames) > 1 or frame:
            self.image.seek(frame)
        display = self.display()
        stored = image = self.decode(side)
        if display.transparent is not None:
            image.info["transparency"] = display.transparent
        turn = _EXIF_TURNS.get(display.orientation or _pillows_orientation(image))

        if image.width * image.height > FULL_SIZE_PIXELS:
            image = _halved(image)
        image = eight_bits(image, display.levels)
        if display.crop:
            left, top, right, bottom = (edge * image.width // stored.width for edge in display.crop)
            image = image.crop((left, top, right, bottom))
        if display.colour:
            image = _converted(image, display.colour)
        image = over_white(image)
        if display.stretch != 1:
            image = _stretched(image, display.stretch)
        if turn is not None:
            image = image.transpose(turn)
        if image is stored:
            image = image.copy()
        image.info = {}
        return image


def _pillows_orientation(image: Image.Image) -> int:
    """`ImageOps.exif_transpose` rewrites the tags too, and fails on any odd one."""
    with suppress(*PARSE_ERRORS):
        return image.getexif().get(ExifTags.Base.Orientation) or 1
    return 1


def _halved(image: Image.Image) -> Image.Image:
    if image.mode in ("L", "RGB", "CMYK"):
        return image.reduce(2)
    return image.resize((image.width // 2, image.height // 2), Image.Resampling.NEAREST)


def _converted(image: Image.Image, conversion: Conversion) -> Image.Image:
    if not image.has_transparency_data:
        return conversion(image)
    image = image.convert("RGBA")
    converted = conversion(image)
    converted.putalpha(image.getchannel("A"))
    return converted


def _stretched(image: Image.Image, stretch: float) -> Image.Image:
    """Square the pixels by adding columns or rows, so that no detail is lost."""
    width = round(image.width * max(stretch, 1))
    height = round(image.height / min(stretch, 1))
    check_pixels(width, height, MAX_IMAGE_PIXELS)
    return image.resize((width, height), Image.Resampling.BICUBIC)


# MERGED: What a camera's EXIF tags say of a photo, besides its orientation.

_UNCALIBRATED = 0xFFFF
_INTEROPERABILITY_INDEX, _ADOBE_RGB_INDEX = 1, "R03"


def camera_size(image: Image.Image) -> tuple[object, object]:
    """Return the width and height that the camera stored, before any turn."""
    tags = _directory(image, IFD.Exif)
    return tags.get(Base.ExifImageWidth), tags.get(Base.ExifImageHeight)


def is_adobe_rgb(image: Image.Image) -> bool:
    """Cameras that are set to Adobe RGB say so here, and most embed no profile."""
    return (
        _ADOBE_RGB_INDEX.encode() in image.info.get("exif", b"")  # spares most photos the parsing
        and _directory(image, IFD.Exif).get(Base.ColorSpace) == _UNCALIBRATED
        and _directory(image, IFD.Interop).get(_INTEROPERABILITY_INDEX) == _ADOBE_RGB_INDEX
    )


def _directory(image: Image.Image, which: IFD) -> dict[int, Any]:
    with suppress(*PARSE_ERRORS):
        return image.getexif().get_ifd(which)
    return {}
