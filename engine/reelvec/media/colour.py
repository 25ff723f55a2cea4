"""Converts the colours of stills and of video frames to the opaque sRGB that models take.

A file may describe its colours by an ICC profile, by the code points of ITU-T H.273, or by
chromaticities and a gamma. The last two are written out as a profile, so that LittleCMS converts
all three. HDR is the exception: FFmpeg tone-maps it.

Each `from_*` function returns None where there is nothing to convert: the colours are sRGB, or
their description is damaged or does not fit the image, in which case viewers ignore it too.
"""

import io
import struct
import threading
from collections.abc import Callable, Iterable
from functools import cache, lru_cache, partial

import numpy as np
from av import VideoFrame
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from PIL import Image, ImageCms, ImageFilter

# Takes an 8-bit image, which it leaves as it is, and returns an opaque RGB one.
Conversion = Callable[[Image.Image], Image.Image]
# The x and y of white, red, green and blue, in the order of PNG's cHRM chunk.
Chromaticities = tuple[float, ...]

_D65 = (0.3127, 0.3290)
_P3 = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
SRGB = (*_D65, 0.640, 0.330, 0.300, 0.600, 0.150, 0.060)
ADOBE_RGB = (*_D65, 0.640, 0.330, 0.210, 0.710, 0.150, 0.060)

# These go by their code points.
HDR_CURVES = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)  # PQ and HLG
_GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0, 17: 2.6}  # browsers show the other SDR curves as sRGB's
_BT2020 = 9
_PRIMARIES = {
    1: SRGB,
    4: (0.310, 0.316, 0.670, 0.330, 0.210, 0.710, 0.140, 0.080),  # NTSC of 1953
    5: (*_D65, 0.640, 0.330, 0.290, 0.600, 0.150, 0.060),  # PAL
    6: (*_D65, 0.630, 0.340, 0.310, 0.595, 0.155, 0.070),  # SMPTE 170M
    7: (*_D65, 0.630, 0.340, 0.310, 0.595, 0.155, 0.070),  # SMPTE 240M
    8: (0.310, 0.316, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),  # film
    _BT2020: (*_D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, *_P3),  # DCI-P3
    12: (*_D65, *_P3),  # Display P3
    22: (*_D65, 0.630, 0.340, 0.295, 0.605, 0.155, 0.077),  # EBU 3213
}

_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
_SRGB_TOLERANCE = 2  # levels of 255: makers of sRGB profiles round its numbers differently
_SRGB_TEST_LEVELS = 18  # of each channel
_TONE_TABLE_LEVELS = 65  # the most that Pillow's colour tables take

_ICC_HEADER_BYTES = 128
_ICC_TAG_ENTRY = struct.Struct(">4sII")  # a tag's name, offset and length
_D50 = np.array([0.9642, 1, 0.8249])  # the white of every profile, as XYZ
_BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
_SRGB_CURVE = (2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)


def over_white(image: Image.Image) -> Image.Image:
    """Return an RGB picture of an 8-bit image, with white where the image is transparent."""
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def from_profile(profile: object, mode: str) -> Conversion | None:
    """Return the conversion for an ICC profile that is embedded in an image of this Pillow mode."""
    if not isinstance(profile, bytes):
        return None
    # LittleCMS knows no HDR curves. A profile for one names it in a tag.
    code_points = _read_profile_tag(profile, b"cicp")
    if len(code_points) >= 2:
        primaries, curve = code_points[:2]
        if curve in HDR_CURVES:
            return from_code_points(primaries, curve)
    colour_space = profile[16:20]
    if mode == "CMYK":
        return _profile_conversion(profile, "CMYK") if colour_space == b"CMYK" else None
    if colour_space == b"GRAY" and mode in _GREY_MODES:
        return _profile_conversion(profile, "L")
    if colour_space == b"RGB " and mode != "LAB":
        return _profile_conversion(profile, "RGB")
    return None


def from_code_points(primaries: int, curve: int) -> Conversion | None:
    """Return the conversion for the numbers in a video's tags, an nclx box or a cICP chunk."""
    if curve in HDR_CURVES:
        return partial(_tone_map_image, primaries if primaries in _PRIMARIES else _BT2020, curve)
    return from_chromaticities(_PRIMARIES.get(primaries, SRGB), _GAMMAS.get(curve))


def from_chromaticities(chromaticities: Chromaticities, gamma: float | None) -> Conversion | None:
    """Return the conversion for these primaries and curve. A `gamma` of None is sRGB's curve."""
    if chromaticities == SRGB and gamma is None:
        return None
    if not all(y > 0 for y in chromaticities[1::2]):
        return None
    try:
        return _profile_conversion(rgb_profile(chromaticities, gamma), "RGB")
    except (np.linalg.LinAlgError, struct.error):  # the primaries span no space
        return None


@lru_cache(maxsize=16)
def _profile_conversion(profile: bytes, mode: str) -> Conversion | None:
    srgb = ImageCms.createProfile("sRGB")
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:
        return None

    def convert(image: Image.Image) -> Image.Image:
        return transform.apply(image if image.mode == mode else image.convert(mode))

    # An sRGB profile is known by what it does, since its names and bytes vary.
    samples = Image.fromarray(_colour_lattice(_SRGB_TEST_LEVELS, np.uint8)).convert(mode)
    change = np.asarray(convert(samples), int) - np.asarray(samples.convert("RGB"))
    return convert if np.abs(change).max() > _SRGB_TOLERANCE else None


class _ToneMapper(threading.local):
    """Each thread's own reformatter, kept since it takes a second to build its table."""

    def __init__(self) -> None:
        self.reformatter = VideoReformatter()


_TONE_MAPPER = _ToneMapper()


def tone_map(frame: VideoFrame, pixel_format: str) -> VideoFrame:
    """Return a PQ or HLG frame in BT.709, and in this pixel format of FFmpeg's."""
    return _TONE_MAPPER.reformatter.reformat(
        frame,
        format=pixel_format,
        dst_color_trc=ColorTrc.BT709,
        dst_color_primaries=ColorPrimaries.BT709,
        threads=1,
    )


def _tone_map_image(primaries: int, curve: int, image: Image.Image) -> Image.Image:
    return image.convert("RGB").filter(_tone_table(primaries, curve))


@cache
def _tone_table(primaries: int, curve: int) -> ImageFilter.Color3DLUT:
    """Tabulate `tone_map` for stills, since it takes seconds to set up for each new size."""
    frame = VideoFrame.from_ndarray(_colour_lattice(_TONE_TABLE_LEVELS, np.uint16), "rgb48le")
    frame.color_primaries = primaries
    frame.color_trc = curve
    mapped = np.asarray(tone_map(frame, "rgb24").to_ndarray(), np.float32) / 255
    return ImageFilter.Color3DLUT(_TONE_TABLE_LEVELS, mapped.reshape(-1, 3))


def _colour_lattice(level_count: int, dtype: type[np.uint8 | np.uint16]) -> np.ndarray:
    """Return evenly spaced colours as an image, [levels², levels, 3]. Red changes fastest."""
    levels = np.linspace(0, np.iinfo(dtype).max, level_count).round().astype(dtype)
    blue, green, red = np.meshgrid(levels, levels, levels, indexing="ij")
    return np.stack([red, green, blue], axis=-1).reshape(-1, level_count, 3)


@lru_cache(maxsize=16)
def rgb_profile(chromaticities: Chromaticities, gamma: float | None) -> bytes:
    """Return an ICC matrix profile for an RGB colour space. A `gamma` of None is sRGB's curve."""
    if gamma is None:
        curve = struct.pack(">4s4xH2x", b"para", 3) + _fixed_point(_SRGB_CURVE)
    else:
        curve = struct.pack(">4s4xH2x", b"para", 0) + _fixed_point([gamma])
    tags = {b"wtpt": b"XYZ \0\0\0\0" + _fixed_point(_D50)}
    for channel, colorant in zip((b"r", b"g", b"b"), _colorants(chromaticities), strict=True):
        tags[channel + b"XYZ"] = b"XYZ \0\0\0\0" + _fixed_point(colorant)
        tags[channel + b"TRC"] = curve

    table = struct.pack(">I", len(tags))
    size = _ICC_HEADER_BYTES + len(table) + _ICC_TAG_ENTRY.size * len(tags)
    for name, value in tags.items():
        table += _ICC_TAG_ENTRY.pack(name, size, len(value))
        size += len(value)
    version = 4
    header = struct.pack(">I4xB3x12s12x4s28x", size, version, b"mntrRGB XYZ ", b"acsp")
    header += _fixed_point(_D50)
    return header.ljust(_ICC_HEADER_BYTES, b"\0") + table + b"".join(tags.values())


def _colorants(chromaticities: Chromaticities) -> np.ndarray:
    """Return the XYZ of red, green and blue as rows, adapted to the white that profiles use."""
    x, y = np.reshape(chromaticities, (4, 2)).T
    points = np.stack([x, y, 1 - x - y])
    white = points[:, 0] / y[0]
    primaries = points[:, 1:]
    to_xyz = primaries * np.linalg.solve(primaries, white)
    cone_gains = np.diag((_BRADFORD @ _D50) / (_BRADFORD @ white))
    return np.transpose(np.linalg.inv(_BRADFORD) @ cone_gains @ _BRADFORD @ to_xyz)


def _fixed_point(values: Iterable[float]) -> bytes:
    return b"".join(struct.pack(">i", round(value * 65536)) for value in values)


def _read_profile_tag(profile: bytes, wanted: bytes) -> bytes:
    """Return a tag's value without its type, or nothing if the profile has no such tag."""
    table_start = _ICC_HEADER_BYTES + 4
    count = int.from_bytes(profile[_ICC_HEADER_BYTES:table_start])
    entry_bytes = _ICC_TAG_ENTRY.size
    table_end = min(table_start + count * entry_bytes, len(profile) - entry_bytes)
    for offset in range(table_start, table_end, entry_bytes):
        name, start, length = _ICC_TAG_ENTRY.unpack_from(profile, offset)
        if name == wanted:
            return profile[start + 8 : start + length]
    return b""
