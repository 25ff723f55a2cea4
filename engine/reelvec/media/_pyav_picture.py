"""A decoded frame as a player shows it: in RGB, with square pixels, upright."""

import threading
from fractions import Fraction

import numpy as np
from av import VideoFrame
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from reelvec.media._pillow import over_white
from reelvec.media.limits import MAX_VIDEO_PIXELS, check_pixels
from reelvec.media.route import UPRIGHT, Look, Turn

HDR_CURVES = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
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
    """Turns the frames of one stream into pictures."""

    def __init__(self, pixel_aspect: Fraction | None) -> None:
        self._aspect = pixel_aspect or Fraction(1)
        self._reformatter = VideoReformatter()
        self._matrix: Turn | None = None

    def paint(self, frame: VideoFrame, side: int | None = None) -> Image.Image:
        """With `side`, a frame over twice as large is scaled in the pass that converts it."""
        size = self._square_width(frame), frame.height
        is_large = side and min(size) >= 2 * side
        if side and is_large:
            size = round(size[0] * side / min(size)), round(size[1] * side / min(size))
        picture = _picture(self._rgb(frame, *size) if is_large else self._rgb(frame))
        if picture.size != size:
            picture = picture.resize(size, Image.Resampling.BICUBIC)
        turn = self._turn(frame)
        return picture if turn == UPRIGHT else picture.transpose(_TURNS[turn])

    def array(self, frame: VideoFrame) -> NDArray[np.uint8]:
        """Return `paint`'s pixels. Most frames need nothing of Pillow, nor its copies."""
        is_plain = self._square_width(frame) == frame.width and self._turn(frame) == UPRIGHT
        if not is_plain or not _is_opaque(frame):
            return np.asarray(self.paint(frame))
        return np.asarray(self._rgb(frame, opaque=True).to_ndarray(), np.uint8)

    def look(self, frame: VideoFrame, bt709: bool) -> Look:
        """Describe what `paint` would do, for a decoder that paints its own frames."""
        width, turn = self._square_width(frame), self._turn(frame)
        return Look((width, frame.height) if turn[0] else (frame.height, width), turn, bt709)

    def _square_width(self, frame: VideoFrame) -> int:
        width = max(1, round(frame.width * self._aspect))
        check_pixels(width, frame.height, MAX_VIDEO_PIXELS)
        return width

    def _turn(self, frame: VideoFrame) -> Turn:
        if self._matrix is None:  # once only: reading side data keeps a frame until the next GC
            self._matrix = _matrix_signs(frame)
        return self._matrix if self._matrix in _TURNS else UPRIGHT

    def _rgb(self, frame: VideoFrame, *size: int, opaque: bool = False) -> VideoFrame:
        layout = "rgb24" if opaque or _is_opaque(frame) else "rgba"
        if frame.color_trc in HDR_CURVES:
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


def _is_opaque(frame: VideoFrame) -> bool:
    if frame.format.name == "bgra":  # as every GIF is decoded, though few are transparent
        plane = frame.planes[0]
        if plane.line_size > 0:
            rows = np.frombuffer(plane, "<u4").reshape(frame.height, -1)  # type: ignore[call-overload]
            return bool(rows[:, : frame.width].min() >> 24 == 255)
    return not (frame.format.has_palette or any(c.is_alpha for c in frame.format.components))


def _picture(rgb: VideoFrame) -> Image.Image:
    plane, mode = rgb.planes[0], "RGBA" if rgb.format.name == "rgba" else "RGB"
    if plane.line_size < 0:  # stored bottom-up, and passed through unconverted
        return over_white(Image.fromarray(rgb.to_ndarray()))
    size = (rgb.width, rgb.height)
    return over_white(Image.frombytes(mode, size, plane, "raw", mode, plane.line_size))  # type: ignore[arg-type]


def _matrix_signs(frame: VideoFrame) -> Turn:
    data = frame.side_data.get("DISPLAYMATRIX")
    if data is None:
        return ()
    corners = np.frombuffer(bytes(data), np.int32)[[0, 1, 3, 4]].astype(float)
    return tuple(np.rint(corners / max(np.abs(corners).max(), 1)).astype(int).tolist())
