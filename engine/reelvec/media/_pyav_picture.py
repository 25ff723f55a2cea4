"""A decoded frame as a player shows it: in RGB, with square pixels, upright."""

import threading
from fractions import Fraction

import numpy as np
from av import VideoFrame
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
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

    def paint(self, frame: VideoFrame) -> Image.Image:
        width = self._square_width(frame)
        picture = self._rgb(frame)
        if width != frame.width:
            picture = picture.resize((width, frame.height), Image.Resampling.BICUBIC)
        turn = self._turn(frame)
        return picture if turn == UPRIGHT else picture.transpose(_TURNS[turn])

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

    def _rgb(self, frame: VideoFrame) -> Image.Image:
        clear = frame.format.has_palette or any(c.is_alpha for c in frame.format.components)
        mode, layout = ("RGBA", "rgba") if clear else ("RGB", "rgb24")
        if frame.color_trc in HDR_CURVES:
            rgb = _TONE_MAPPER.reformatter.reformat(
                frame,
                format=layout,
                dst_color_trc=ColorTrc.BT709,
                dst_color_primaries=ColorPrimaries.BT709,
                threads=1,
            )
        else:
            rgb = self._reformatter.reformat(frame, format=layout, threads=1)
        if rgb.planes[0].line_size < 0:  # stored bottom-up, and passed through unconverted
            return over_white(Image.fromarray(rgb.to_ndarray()))
        plane = rgb.planes[0]
        size = (rgb.width, rgb.height)
        return over_white(Image.frombytes(mode, size, plane, "raw", mode, plane.line_size))  # type: ignore[arg-type]


def _matrix_signs(frame: VideoFrame) -> Turn:
    data = frame.side_data.get("DISPLAYMATRIX")
    if data is None:
        return ()
    corners = np.frombuffer(bytes(data), np.int32)[[0, 1, 3, 4]].astype(float)
    return tuple(np.rint(corners / max(np.abs(corners).max(), 1)).astype(int).tolist())
