"""What a still says of its colours, as a conversion to sRGB.

Each `from_*` function returns None where there is nothing to convert: the colours are sRGB, or
their description is damaged or does not fit the image, in which case viewers ignore it too.
"""

import io
import struct
from collections.abc import Callable
from functools import cache, lru_cache, partial

import numpy as np
from av import VideoFrame
from PIL import Image, ImageCms, ImageFilter

from reelvec.media._pyav_picture import HDR_CURVES, Painter
from reelvec.media.stills.icc import Chromaticities, read_tag, rgb_profile

# Takes an 8-bit image, which it leaves as it is, and returns an opaque RGB one.
Conversion = Callable[[Image.Image], Image.Image]

_D65 = (0.3127, 0.3290)
_P3 = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
SRGB = (*_D65, 0.640, 0.330, 0.300, 0.600, 0.150, 0.060)
ADOBE_RGB = (*_D65, 0.640, 0.330, 0.210, 0.710, 0.150, 0.060)
# By their code points in ITU-T H.273.
_BT2020 = 9
_PRIMARIES = {
    1: SRGB,
    4: (0.310, 0.316, 0.670, 0.330, 0.210, 0.710, 0.140, 0.080),
    5: (*_D65, 0.640, 0.330, 0.290, 0.600, 0.150, 0.060),
    6: (*_D65, 0.630, 0.340, 0.310, 0.595, 0.155, 0.070),
    7: (*_D65, 0.630, 0.340, 0.310, 0.595, 0.155, 0.070),
    8: (0.310, 0.316, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),
    _BT2020: (*_D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, *_P3),
    12: (*_D65, *_P3),
    22: (*_D65, 0.630, 0.340, 0.295, 0.605, 0.155, 0.077),
}
_GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0, 17: 2.6}  # browsers show the other SDR curves as sRGB's
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
_SRGB_TOLERANCE = 2  # levels of 255: makers of sRGB profiles round its numbers differently
_LATTICE_POINTS = 65  # the most that Pillow's colour tables take


def from_profile(profile: object, mode: str) -> Conversion | None:
    """Follow an ICC profile that is embedded in an image of this Pillow mode."""
    if not isinstance(profile, bytes):
        return None
    # LittleCMS knows no HDR curves. A profile for one names it in a tag.
    code_points = read_tag(profile, b"cicp")
    if len(code_points) >= 2 and code_points[1] in HDR_CURVES:
        return from_code_points(code_points[0], code_points[1])
    space = profile[16:20]
    if mode == "CMYK":
        return _icc_conversion(profile, "CMYK") if space == b"CMYK" else None
    if space == b"GRAY" and mode in _GREY_MODES:
        return _icc_conversion(profile, "L")
    return _icc_conversion(profile, "RGB") if space == b"RGB " and mode != "LAB" else None


def from_code_points(primaries: int, curve: int) -> Conversion | None:
    """Follow the H.273 numbers of a HEIF's nclx box or a PNG's cICP chunk."""
    if curve in HDR_CURVES:
        return partial(_tone_map, primaries if primaries in _PRIMARIES else _BT2020, curve)
    return from_chromaticities(_PRIMARIES.get(primaries, SRGB), _GAMMAS.get(curve))


def from_chromaticities(chromaticities: Chromaticities, gamma: float | None) -> Conversion | None:
    """A `gamma` of None stands for sRGB's curve."""
    if chromaticities == SRGB and gamma is None:
        return None
    if not all(y > 0 for y in chromaticities[1::2]):
        return None
    try:
        return _icc_conversion(rgb_profile(chromaticities, gamma), "RGB")
    except (np.linalg.LinAlgError, struct.error):  # the primaries span no space
        return None


@lru_cache(maxsize=16)
def _icc_conversion(profile: bytes, mode: str) -> Conversion | None:
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except ImageCms.PyCMSError:
        return None

    def convert(image: Image.Image) -> Image.Image:
        return transform.apply(image if image.mode == mode else image.convert(mode))

    # An sRGB profile is known by what it does, since its names and bytes vary.
    probe = Image.fromarray(_lattice(18, np.uint8)).convert(mode)
    change = np.asarray(convert(probe), int) - np.asarray(probe.convert("RGB"))
    return convert if np.abs(change).max() > _SRGB_TOLERANCE else None


def _tone_map(primaries: int, curve: int, image: Image.Image) -> Image.Image:
    return image.convert("RGB").filter(_tone_table(primaries, curve))


@cache
def _tone_table(primaries: int, curve: int) -> ImageFilter.Color3DLUT:
    """Tabulate what video's tone mapping does, which takes seconds to set up for each new size."""
    frame = VideoFrame.from_ndarray(_lattice(_LATTICE_POINTS, np.uint16), "rgb48le")
    frame.color_primaries = primaries
    frame.color_trc = curve
    mapped = np.asarray(Painter(None).paint(frame), np.float32) / 255
    return ImageFilter.Color3DLUT(_LATTICE_POINTS, mapped.reshape(-1, 3))


def _lattice(points: int, dtype: type[np.uint8 | np.uint16]) -> np.ndarray:
    """Return evenly spaced colours as an image, [points², points, 3]. Red changes fastest."""
    levels = np.linspace(0, np.iinfo(dtype).max, points).round().astype(dtype)
    blue, green, red = np.meshgrid(levels, levels, levels, indexing="ij")
    return np.stack([red, green, blue], axis=-1).reshape(-1, points, 3)
