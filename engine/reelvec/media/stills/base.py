"""The steps from an image file, as Pillow opens it, to the picture that a viewer shows.

`StillFile` takes those steps for every format. What a format must add to Pillow's work, it
says in a `DisplaySteps`. FFmpeg decodes the few images that Pillow cannot.
"""

import os
import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, cast

import av
import numpy as np
from av.video.reformatter import ColorRange
from PIL import ExifTags, Image

from reelvec.media import (
    FULL_SIZE_PIXELS,
    MAX_IMAGE_PIXELS,
    MAX_VIDEO_PIXELS,
    Heartbeat,
    Unreadable,
    check_pixels,
)
from reelvec.media.colour import Conversion, from_profile, over_white
from reelvec.media.containers import CropBox
from reelvec.media.requests import UPRIGHT, Turn
from reelvec.media.resizing import TRANSPOSES, Raster
from reelvec.media.video.painter import Painter

DAMAGED = "the image is damaged, or its codec is not supported"
# What Pillow's readers raise on a header that they cannot parse.
PARSE_ERRORS = (SyntaxError, ValueError, TypeError, LookupError, EOFError, struct.error)

_MIN_STRETCH = 1.02
_MAX_STRETCH = 4.5  # a ratio past this is a writer's mistake
_MAX_FFMPEG_FILE_BYTES = 16 * MAX_VIDEO_PIXELS  # four channels of 32 bits
_TURNS: dict[int, Turn] = {  # by EXIF's orientation
    2: (-1, 0, 0, 1),
    3: (-1, 0, 0, -1),
    4: (1, 0, 0, -1),
    5: (0, 1, 1, 0),
    6: (0, 1, -1, 0),
    7: (0, -1, -1, 0),
    8: (0, -1, 1, 0),
}


@dataclass(frozen=True)
class DisplaySteps:
    """What a viewer does to a frame beyond what Pillow does, in the order of the fields."""

    transparent: int | tuple[int, ...] | None = None  # the colour that stands for no colour
    levels: tuple[int, int] | None = None  # of black and of white, in deep grey
    crop: CropBox | None = None
    colour: Conversion | None = None
    stretch: float = 1  # a pixel's width over its height
    orientation: int | None = None  # as in EXIF. With None, Pillow's reading of EXIF holds.


class StillFile:
    """An image file that Pillow has opened. Formats that say more than Pillow reads extend this."""

    def __init__(self, image: Image.Image) -> None:
        check_pixels(image.width, image.height, MAX_IMAGE_PIXELS)
        self.image = image
        self._opened_size = image.size  # a JPEG's shrinks when it is decoded at less
        self.frames = [image.tell()]  # those that are shown, by Pillow's numbers
        if image.format in ("PNG", "WEBP", "AVIF"):  # a JPEG's further images are not frames
            first = 1 if image.info.get("default_image") else 0  # nor is a PNG's poster
            self.frames = list(range(first, getattr(image, "n_frames", 1)))

    def picture(self, frame: int, side: int | None) -> Image.Image:
        """Return a frame as a viewer shows it: a new RGB image, with no metadata."""
        image, turn = self._unturned(frame, side)
        if turn != UPRIGHT:
            image = image.transpose(TRANSPOSES[turn])
        if image is self.image:
            image = image.copy()
        image.info = {}
        return image

    def raster(self, frame: int, side: int | None) -> Raster:
        """Return that picture with its turn left undone. It may hold the file's own open image."""
        image, turn = self._unturned(frame, side)
        return Raster(image, image.width, turn)

    def shown_size(self) -> tuple[int, int]:
        """Return the width and height at which a viewer shows it, before any halving."""
        steps = self.display_steps()
        left, top, right, bottom = steps.crop or (0, 0, *self._opened_size)
        width, height = _square_size(right - left, bottom - top, steps.stretch)
        turn = _TURNS.get(steps.orientation or _exif_orientation(self.image), UPRIGHT)
        swaps_sides = turn[0] == 0 and self.image.format != "TIFF"  # Pillow opens those upright
        return (height, width) if swaps_sides else (width, height)

    def _unturned(self, frame: int, side: int | None) -> tuple[Image.Image, Turn]:
        """Return a frame in RGB, and the turn that makes it upright.

        Transparency becomes white, and an image of more than `FULL_SIZE_PIXELS` is halved.
        """
        if len(self.frames) > 1 or frame > 0:
            self.image.seek(frame)
        steps = self.display_steps()
        stored = self.decode(side)
        if steps.transparent is not None:
            stored.info["transparency"] = steps.transparent
        turn = _TURNS.get(steps.orientation or _exif_orientation(stored), UPRIGHT)

        image = stored
        if image.width * image.height > FULL_SIZE_PIXELS:
            image = _halved(image)
        image = _to_eight_bits(image, steps.levels)
        if steps.crop:
            left, top, right, bottom = (edge * image.width // stored.width for edge in steps.crop)
            image = image.crop((left, top, right, bottom))
        if steps.colour:
            image = _converted_keeping_alpha(image, steps.colour)
        image = over_white(image)
        if steps.stretch != 1:
            image = _with_square_pixels(image, steps.stretch)
        return image, turn

    def decode(self, side: int | None) -> Image.Image:
        """Return the current frame as it is stored.

        A JPEG may come smaller: with `side`, down to that on both edges, and otherwise only if
        it has more than `FULL_SIZE_PIXELS`.
        """
        width, height = self.image.size
        if side:  # a JPEG is then decoded at a half, a quarter or an eighth of its size
            self.image.draft(None, (side, side))
        elif width * height > FULL_SIZE_PIXELS:
            self.image.draft(None, (width // 2, height // 2))
        self.image.load()
        return self.image

    def display_steps(self) -> DisplaySteps:
        """Say how to show the current frame, without decoding it."""
        return DisplaySteps(colour=self.colour())

    def colour(self) -> Conversion | None:
        """Return what makes the current frame's colours sRGB, if anything must."""
        return from_profile(self.image.info.get("icc_profile"), self.image.mode)

    def delays_ms(self, beat: Heartbeat) -> list[float]:
        """Return the time for which the file says to show each frame."""
        delays = []
        for frame in self.frames:
            beat()
            self.image.seek(frame)
            delays.append(float(self.decode(None).info.get("duration") or 0))
        return delays

    def is_revised(self) -> bool:
        """Say whether the frames differ from Pillow's own, which the first revision gave."""
        return self.display_steps() != DisplaySteps()


def stretch_of(pixel_width: float, pixel_height: float) -> float:
    """Return `DisplaySteps.stretch` for a pixel's shape. It is 1 if that is square or nonsense."""
    if not (pixel_width > 0 and pixel_height > 0):
        return 1
    oblongness = max(pixel_width / pixel_height, pixel_height / pixel_width)
    return pixel_width / pixel_height if _MIN_STRETCH < oblongness < _MAX_STRETCH else 1


def exif_directory(image: Image.Image, directory: ExifTags.IFD) -> dict[int, Any]:
    """Return the tags in one directory of an image's EXIF, or none if it is damaged."""
    with suppress(*PARSE_ERRORS):
        return image.getexif().get_ifd(directory)
    return {}


def _exif_orientation(image: Image.Image) -> int:
    """Return EXIF's orientation, or 1. `ImageOps.exif_transpose` would fail on any odd tag."""
    with suppress(*PARSE_ERRORS):
        return image.getexif().get(ExifTags.Base.Orientation) or 1
    return 1


def _halved(image: Image.Image) -> Image.Image:
    if image.mode in ("L", "RGB", "CMYK"):
        return image.reduce(2)
    return image.resize((image.width // 2, image.height // 2), Image.Resampling.NEAREST)


def _to_eight_bits(image: Image.Image, levels: tuple[int, int] | None) -> Image.Image:
    """Scale deep grey, which `convert` would clip at 255. `levels` are those of black and white."""
    if not image.mode.startswith("I") and image.mode != "F":
        return image
    values = np.asarray(image, np.float32)
    black = 0
    if levels:
        black, white = levels
    elif image.mode == "F":
        white = 1 if values.max() <= 1 else 255
    else:
        white = 65535
    scaled = (values - black) * (255 / (white - black))
    grey = Image.fromarray(np.rint(scaled.clip(0, 255)).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _converted_keeping_alpha(image: Image.Image, conversion: Conversion) -> Image.Image:
    if not image.has_transparency_data:
        return conversion(image)
    image = image.convert("RGBA")
    converted = conversion(image)
    converted.putalpha(image.getchannel("A"))
    return converted


def _square_size(width: int, height: int, stretch: float) -> tuple[int, int]:
    """Return the size with square pixels. Columns or rows are added, so that no detail is lost."""
    return round(width * max(stretch, 1)), round(height / min(stretch, 1))


def _with_square_pixels(image: Image.Image, stretch: float) -> Image.Image:
    width, height = _square_size(image.width, image.height, stretch)
    check_pixels(width, height, MAX_IMAGE_PIXELS)
    return image.resize((width, height), Image.Resampling.BICUBIC)


def open_with_ffmpeg(codec: str, file: BinaryIO) -> StillFile:
    """Decode a file's first image with FFmpeg: a 12-bit JPEG, say, or a TIFF in floating point."""
    if os.fstat(file.fileno()).st_size > _MAX_FFMPEG_FILE_BYTES:
        raise Unreadable(DAMAGED)
    decoder = cast(av.VideoCodecContext, av.CodecContext.create(codec, "r"))
    decoder.options = {"max_pixels": str(MAX_VIDEO_PIXELS)}
    # Unless it is strict, the JPEG decoder hides a cut. A strict TIFF one stops at any unknown tag.
    if codec == "mjpeg":
        decoder.options["err_detect"] = "explode"
    try:
        [frame] = decoder.decode(av.Packet(file.read())) + decoder.decode(None)
        return StillFile(image_of_frame(frame))
    except av.FFmpegError as error:
        raise Unreadable(DAMAGED) from error


def image_of_frame(frame: av.VideoFrame) -> Image.Image:
    """Return a still that FFmpeg decoded as an RGB image, with its profile not yet applied."""
    image = Painter().paint(frame)
    if frame.format.name.startswith("gray") and frame.color_range == ColorRange.MPEG:
        # FFmpeg leaves grey in television's range, from 16 to 235.
        image = image.point(lambda level: round((level - 16) * 255 / 219))
    if profile := frame.side_data.get("ICC_PROFILE"):
        image.info["icc_profile"] = bytes(profile)
    return image
