"""Takes decoded pixels to an image tower's size in one resize, on a SIMD resizer.

The result must be that of `Preprocess.apply`, almost to the level: on soft video, rounding that
differs in a tenth of the pixels moves SigLIP's vector to a cosine of 0.995. A resize rounds after
each axis, so the axes are taken in Pillow's order. About one value in a thousand then differs.
Oblong pixels are squared in the same resize, as a model's own code would take the decoded frame.

A JPEG that was decoded at a reduced size does differ in a tenth of its pixels. Detail hides that
from a tower, and a smooth picture does not. So such a picture is decoded again, at its full size.
"""

from collections.abc import Callable
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from reelvec.media.preprocess import Preprocess
from reelvec.media.requests import UPRIGHT, Turn

_Pixels = NDArray[np.uint8]

TRANSPOSES: dict[Turn, Image.Transpose] = {
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}

# The resizer's names for Pillow's filters. Pillow does the others, and all of them on a machine
# for which the resizer is not built.
_SIMD_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}
_HAS_SIMD = find_spec("cykooz_resizer") is not None

# A resized picture has detail if this share of its pixels stand this far from their neighbours'
# mean, in levels of 255. The pictures that break the fidelity rule have about half as many.
_MIN_DETAILED_SHARE = 0.2
_DETAIL_LEVELS = 2


class Raster(NamedTuple):
    """A picture's pixels as they are stored, and the stretch and turn that a player gives them."""

    pixels: _Pixels | Image.Image  # RGB, as its decoder gave it: converting would be one more copy
    square_width: int  # the width with square pixels, before the turn
    turn: Turn = UPRIGHT
    at_full_size: "Callable[[], Raster] | None" = None  # decodes again, if this one is reduced

    @classmethod
    def of(cls, picture: Image.Image) -> "Raster":
        return cls(picture, picture.width)

    @property
    def size(self) -> tuple[int, int]:
        """The stored width and height."""
        if isinstance(self.pixels, Image.Image):
            return self.pixels.size
        height, width, _ = self.pixels.shape
        return width, height

    @property
    def is_as_shown(self) -> bool:
        width, _ = self.size
        return self.turn == UPRIGHT and self.square_width == width and not self.at_full_size

    def shown(self) -> _Pixels:
        """Return the picture with square pixels and upright, as [H, W, 3]."""
        width, height = self.size
        if width == self.square_width:
            return _turned(self.pixels, self.turn)
        stretch = _AxisResize((0, 0, width, height), (self.square_width, height))
        return _turned(_resize_with_pillow(self.pixels, [stretch], "bicubic"), self.turn)


class _AxisResize(NamedTuple):
    """The resize of one axis: a box of the pixels becomes `size`, and keeps its other side."""

    box: tuple[float, float, float, float]  # left, top, right and bottom
    size: tuple[int, int]  # width and height


def resize(raster: Raster, preprocess: Preprocess, with_pillow: bool = False) -> _Pixels:
    """Return a raster as the tower takes it: upright, cropped, and uint8 [height, width, 3].

    `with_pillow` gives the reference, on any machine.
    """
    steps = _plan(*raster.size, raster.square_width, raster.turn, preprocess)
    has_simd = _HAS_SIMD and preprocess.resample in _SIMD_FILTERS and not with_pillow
    run = _resize_with_simd if has_simd else _resize_with_pillow
    resized = run(raster.pixels, steps, preprocess.resample)
    if raster.at_full_size and not _has_detail(resized):
        return resize(raster.at_full_size(), preprocess, with_pillow)
    return _turned(resized, raster.turn)


@lru_cache(maxsize=64)
def _plan(
    width: int, height: int, square_width: int, turn: Turn, preprocess: Preprocess
) -> list[_AxisResize]:
    """Return the steps from the stored pixels to the tower's input, but for the turn."""
    swaps_axes, flips_across, flips_down = _parts_of(turn)
    shown_width, shown_height = (height, square_width) if swaps_axes else (square_width, height)
    left, top, right, bottom = preprocess.box(shown_width, shown_height)
    if flips_across:
        left, right = shown_width - right, shown_width - left
    if flips_down:
        top, bottom = shown_height - bottom, shown_height - top
    new_width, new_height = preprocess.width, preprocess.height
    is_across_first = preprocess.is_across_first(shown_width, shown_height)

    if swaps_axes:  # from here on, all is said of the stored pixels
        left, top, right, bottom = top, left, bottom, right
        new_width, new_height = new_height, new_width
        is_across_first = not is_across_first
    left = left * width / square_width
    right = min(right * width / square_width, width)
    if is_across_first:
        return [
            _AxisResize((left, 0, right, height), (new_width, height)),
            _AxisResize((0, top, new_width, bottom), (new_width, new_height)),
        ]
    return [
        _AxisResize((0, top, width, bottom), (width, new_height)),
        _AxisResize((left, 0, right, new_height), (new_width, new_height)),
    ]


def _resize_with_simd(
    pixels: _Pixels | Image.Image, steps: list[_AxisResize], resample: str
) -> _Pixels:
    from cykooz_resizer import ImageData, PixelType, Resizer

    resizer = Resizer()
    if isinstance(pixels, Image.Image):
        for box, size in steps:
            picture = Image.new("RGB", size, None)
            resizer.resize_pil(pixels, picture, _simd_options(box, resample))
            pixels = picture
        return np.asarray(pixels)
    height, width, _ = pixels.shape
    image = ImageData(width, height, PixelType.U8x3, pixels.tobytes())
    for box, size in steps:
        resized = ImageData(*size, PixelType.U8x3)
        resizer.resize(image, resized, _simd_options(box, resample))
        image = resized
    return np.frombuffer(image.get_buffer(), np.uint8).reshape(image.height, image.width, 3)


@lru_cache(maxsize=128)
def _simd_options(box: tuple[float, float, float, float], resample: str) -> Any:
    from cykooz_resizer import CropBox, FilterType, ResizeAlg, ResizeOptions

    left, top, right, bottom = box
    algorithm = ResizeAlg.convolution(FilterType[_SIMD_FILTERS[resample]])
    return ResizeOptions(algorithm, crop_box=CropBox(left, top, right - left, bottom - top))


def _resize_with_pillow(
    pixels: _Pixels | Image.Image, steps: list[_AxisResize], resample: str
) -> _Pixels:
    picture = _as_image(pixels)
    for box, size in steps:
        picture = picture.resize(size, Image.Resampling[resample.upper()], box)
    return np.asarray(picture)


def _has_detail(pixels: _Pixels) -> bool:
    grey = pixels @ np.full(3, 1 / 3, np.float32)
    neighbours = grey[:-2, 1:-1] + grey[2:, 1:-1] + grey[1:-1, :-2] + grey[1:-1, 2:]
    is_detailed = np.abs(grey[1:-1, 1:-1] - neighbours / 4) > _DETAIL_LEVELS
    return bool(is_detailed.mean() >= _MIN_DETAILED_SHARE)


def _turned(pixels: _Pixels | Image.Image, turn: Turn) -> _Pixels:
    return np.asarray(pixels if turn == UPRIGHT else _as_image(pixels).transpose(TRANSPOSES[turn]))


def _as_image(pixels: _Pixels | Image.Image) -> Image.Image:
    return pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)


def _parts_of(turn: Turn) -> tuple[bool, bool, bool]:
    """Say whether a turn swaps the axes, whether it then flips across, and whether down."""
    a, b, c, d = turn
    return a == 0, a + c < 0, b + d < 0
