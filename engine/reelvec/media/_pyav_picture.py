"""A decoded frame as a player shows it: in sRGB, cropped, with square pixels, upright."""

import math
import threading
from collections.abc import Callable
from fractions import Fraction

import numpy as np
from av import VideoFrame
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from reelvec.media import MAX_VIDEO_PIXELS, Unreadable, check_pixels
from reelvec.media._aperture import Box
from reelvec.media._pillow import over_white
from reelvec.media.requests import UPRIGHT, Look, Turn

HDR_CURVES = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
_Conversion = Callable[[Image.Image], Image.Image]
# Takes an SDR frame and its ICC profile, and returns what makes its colours sRGB, if anything.
Colours = Callable[[VideoFrame, bytes | None], _Conversion | None]
# Colour matrices, by their code points in ITU-T H.273.
_UNSPECIFIED, _RESERVED, _BT2020, _BT2020_CONSTANT = 2, 3, 9, 10
_PLAIN_MATRICES = (0, 1, _UNSPECIFIED, 4, 5, 6, 7, _BT2020)
_NEAREST_MATRIX = {_RESERVED: _UNSPECIFIED, _BT2020_CONSTANT: _BT2020}
_NO_PRIMARIES = (0, _UNSPECIFIED, _RESERVED)
_LEAST_TILT_DEGREES = 1
_Turn = Image.Transpose
# By the signs of a display matrix's a, b, c and d.
_TURNS: dict[Turn, Image.Transpose] = {
    (0, 1, -1, 0): _Turn.ROTATE_270,
    (-1, 0, 0, -1): _Turn.ROTATE_180,
    (0, -1, 1, 0): _Turn.ROTATE_90,
    (-1, 0, 0, 1): _Turn.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): _Turn.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): _Turn.TRANSPOSE,
    (0, -1, -1, 0): _Turn.TRANSVERSE,
}


class _ToneMapper(threading.local):
    """FFmpeg takes a second to build a tone-mapping table, so each thread keeps its last one."""

    def __init__(self) -> None:
        self.reformatter = VideoReformatter()


_TONE_MAPPER = _ToneMapper()


class Painter:
    """Turns the frames of one stream into pictures.

    With `may_pad_alpha`, a frame that is clear all over is opaque: its fourth byte is padding.
    """

    def __init__(
        self,
        pixel_aspect: Fraction | None,
        crop: Box | None = None,
        colours: Colours = lambda frame, profile: None,
        may_pad_alpha: bool = False,
    ) -> None:
        self.pixel_aspect = pixel_aspect or Fraction(1)
        self._first_aspect = self.pixel_aspect
        self._crop = crop
        self._colours = colours
        self._may_pad_alpha = may_pad_alpha
        self._reformatter = VideoReformatter()
        self._has_tags = False
        self._turn: Turn = UPRIGHT
        self._tilt_degrees = 0.0  # anticlockwise, after the turn
        self._profile: bytes | None = None

    def read_tags(self, frame: VideoFrame) -> None:
        """Take the stream's orientation and colour profile from the first frame that is given."""
        if self._has_tags:
            return
        self._has_tags = True
        side_data = frame.side_data
        if (matrix := side_data.get("DISPLAYMATRIX")) is not None:
            self._turn, self._tilt_degrees = _orientation(bytes(matrix))
        if (profile := side_data.get("ICC_PROFILE")) is not None:
            self._profile = bytes(profile)

    def paint(self, frame: VideoFrame, side: int | None = None) -> Image.Image:
        """With `side`, a frame over twice as large is scaled in the pass that converts it."""
        self.read_tags(frame)
        size = self._square_size(frame)
        is_large = side and min(size) >= 2 * side
        if side and is_large:
            size = round(size[0] * side / min(size)), round(size[1] * side / min(size))
        if crop := self._crop_of(frame):
            picture = _picture(self._rgb(frame)).crop(crop)
        else:
            picture = _picture(self._rgb(frame, *size) if is_large else self._rgb(frame))
        if picture.size != size:
            picture = picture.resize(size, Image.Resampling.BICUBIC)
        if convert := self._conversion(frame):
            picture = convert(picture)
        if self._turn != UPRIGHT:
            picture = picture.transpose(_TURNS[self._turn])
        if self._tilt_degrees:
            picture = picture.rotate(self._tilt_degrees, Image.Resampling.BILINEAR)
        return picture

    def array(self, frame: VideoFrame) -> NDArray[np.uint8]:
        """Return `paint`'s pixels. Most frames need nothing of Pillow, nor its copies."""
        is_plain = self.has_look(frame) and self._turn == UPRIGHT
        if not is_plain or self._square_size(frame)[0] != frame.width or not _is_opaque(frame):
            return np.asarray(self.paint(frame))
        return np.asarray(self._rgb(frame, opaque=True).to_ndarray(), np.uint8)

    def has_look(self, frame: VideoFrame) -> bool:
        """Say whether `look` can tell all that `paint` does to this frame's RGB pixels."""
        self.read_tags(frame)
        return not (self._crop_of(frame) or self._tilt_degrees or self._conversion(frame))

    def look(self, frame: VideoFrame, bt709: bool) -> Look:
        """Describe what `paint` would do, for a decoder that paints its own frames."""
        self.read_tags(frame)
        width, height = self._square_size(frame)
        return Look((width, height) if self._turn[0] else (height, width), self._turn, bt709)

    def is_revised(self, frame: VideoFrame) -> bool:
        """Say whether the readers' first revision painted this frame otherwise."""
        has_guessed_primaries = primaries_of(frame) != frame.color_primaries
        is_reshaped = self.pixel_aspect != self._first_aspect
        is_recoloured = has_guessed_primaries or self._has_padding(frame)
        return is_reshaped or is_recoloured or not self.has_look(frame)

    def _crop_of(self, frame: VideoFrame) -> Box | None:
        crop = self._crop
        return crop if crop and crop[2] <= frame.width and crop[3] <= frame.height else None

    def _square_size(self, frame: VideoFrame) -> tuple[int, int]:
        left, top, right, bottom = self._crop_of(frame) or (0, 0, frame.width, frame.height)
        width = max(1, round((right - left) * self.pixel_aspect))
        check_pixels(width, bottom - top, MAX_VIDEO_PIXELS)
        return width, bottom - top

    def _conversion(self, frame: VideoFrame) -> _Conversion | None:
        return None if frame.color_trc in HDR_CURVES else self._colours(frame, self._profile)

    def _has_padding(self, frame: VideoFrame) -> bool:
        pixels = _bgra_pixels(frame) if self._may_pad_alpha else None
        return pixels is not None and not pixels.max() >> 24

    def _rgb(self, frame: VideoFrame, *size: int, opaque: bool = False) -> VideoFrame:
        layout = "rgb24" if opaque or _is_opaque(frame) or self._has_padding(frame) else "rgba"
        frame.colorspace = _NEAREST_MATRIX.get(frame.colorspace, frame.colorspace)
        if frame.colorspace not in _PLAIN_MATRICES:
            raise Unreadable(f"its colour matrix, number {frame.colorspace}, is not supported")
        if frame.color_trc in HDR_CURVES:
            frame.color_primaries = primaries_of(frame)
            return _TONE_MAPPER.reformatter.reformat(
                frame,
                format=layout,
                dst_color_trc=ColorTrc.BT709,
                dst_color_primaries=ColorPrimaries.BT709,
                threads=1,
            )
        if size:
            width, height = size
            return self._reformatter.reformat(
                frame, width, height, layout, interpolation="BICUBIC", threads=1
            )
        return self._reformatter.reformat(frame, format=layout, threads=1)


def primaries_of(frame: VideoFrame) -> int:
    """Players take BT.2020's matrix to mean its primaries too, where none are named."""
    is_implied = frame.color_primaries in _NO_PRIMARIES and frame.colorspace == _BT2020
    return ColorPrimaries.BT2020 if is_implied else frame.color_primaries


def _bgra_pixels(frame: VideoFrame) -> NDArray[np.uint32] | None:
    if frame.format.name != "bgra":
        return None
    return frame.to_ndarray().view("<u4")


def _is_opaque(frame: VideoFrame) -> bool:
    pixels = _bgra_pixels(frame)  # as every GIF is decoded, though few are transparent
    if pixels is not None:
        return bool(pixels.min() >> 24 == 255)
    return not (frame.format.has_palette or any(c.is_alpha for c in frame.format.components))


def _picture(rgb: VideoFrame) -> Image.Image:
    plane, mode = rgb.planes[0], "RGBA" if rgb.format.name == "rgba" else "RGB"
    if plane.line_size < 0:  # stored bottom-up, and passed through unconverted
        return over_white(Image.fromarray(rgb.to_ndarray()))
    size = (rgb.width, rgb.height)
    return over_white(Image.frombytes(mode, size, plane, "raw", mode, plane.line_size))  # type: ignore[arg-type]


def _orientation(matrix: bytes) -> tuple[Turn, float]:
    """Split a display matrix into the nearest flip or right angle, and the tilt that is left."""
    corners = np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]].astype(float).reshape(2, 2)
    if not np.linalg.det(corners):
        return UPRIGHT, 0
    corners /= np.linalg.norm(corners, axis=0)  # FFmpeg gives the scale as the pixel aspect
    turn = max([UPRIGHT, *_TURNS], key=lambda signs: float(corners.ravel() @ signs))
    rest = np.reshape(turn, (2, 2)).T @ corners
    tilt_degrees = -math.degrees(math.atan2(rest[0, 1], rest[0, 0]))
    return turn, tilt_degrees if abs(tilt_degrees) >= _LEAST_TILT_DEGREES else 0
