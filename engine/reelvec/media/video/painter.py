"""Turns a decoded frame into the picture that a player shows.

`Deinterlacer` makes a whole frame of an interlaced one. `Painter` does the rest: it converts the
frame to RGB over white, crops it, squares its pixels, makes its colours sRGB and turns it upright.
"""

import math
from fractions import Fraction
from typing import BinaryIO

import numpy as np
from av import VideoFrame, VideoStream
from av.filter import Graph
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from reelvec.media import MAX_VIDEO_PIXELS, Unreadable, check_pixels
from reelvec.media.colour import (
    HDR_CURVES,
    Conversion,
    from_code_points,
    from_profile,
    over_white,
    tone_map,
)
from reelvec.media.containers import CropBox, matroska_crop, mp4_crop
from reelvec.media.requests import UPRIGHT, DisplayTransform, Turn
from reelvec.media.resizing import TRANSPOSES, Raster
from reelvec.media.video.track import Track, as_fraction

# Code points of ITU-T H.273. The first two mean the same for matrices and for primaries.
_UNSPECIFIED = 2
_RESERVED = 3
_BT2020_MATRIX = 9
_BT2020_CONSTANT_MATRIX = 10
_SUPPORTED_MATRICES = (0, 1, _UNSPECIFIED, 4, 5, 6, 7, _BT2020_MATRIX)
_NEAREST_MATRIX = {_RESERVED: _UNSPECIFIED, _BT2020_CONSTANT_MATRIX: _BT2020_MATRIX}
_UNNAMED_PRIMARIES = (0, _UNSPECIFIED, _RESERVED)
# Encoders put television's older primaries and curves on any video, and they are close to sRGB's.
_PRIMARIES_TAKEN_AS_SRGB = (
    ColorPrimaries.BT470BG,
    ColorPrimaries.SMPTE170M,
    ColorPrimaries.SMPTE240M,
    ColorPrimaries.EBU3213,
)
_FOLLOWED_CURVES = (ColorTrc.LINEAR, ColorTrc.SMPTE428)

_MIN_TILT_DEGREES = 1

_PARITIES = {2: "tff", 3: "bff", 4: "tff", 5: "bff"}  # top or bottom first, by FFmpeg's field order
_CODECS_THAT_MARK_FRAMES = ("h264", "mpeg2video")  # their stream's order is only the first frame's
_MIN_INTERLACED_SIDE = 8


class Painter:
    """Turns the frames of one stream into pictures.

    Args:
        pixel_aspect: A stored pixel's width over its height.
        crop: The part of each frame that the container says to show.
        converts_colours: Whether to follow the profile and colour tags of SDR frames. HDR is always
            tone-mapped.
        may_pad_alpha: Whether a BGRA frame's fourth byte may be mere padding, as in AVI. A frame
            that is fully transparent is then taken as opaque.
    """

    def __init__(
        self,
        pixel_aspect: Fraction = Fraction(1),
        crop: CropBox | None = None,
        converts_colours: bool = False,
        may_pad_alpha: bool = False,
    ) -> None:
        self.pixel_aspect = pixel_aspect  # a broadcast may change it
        self._first_aspect = pixel_aspect
        self._crop = crop
        self._converts_colours = converts_colours
        self._may_pad_alpha = may_pad_alpha
        self._reformatter = VideoReformatter()
        self._has_tags = False
        self._turn: Turn = UPRIGHT
        self._tilt_degrees = 0.0  # anticlockwise, after the turn
        self._profile: bytes | None = None

    @classmethod
    def for_track(cls, track: Track, file: BinaryIO) -> "Painter":
        """Return a painter that follows all that a video's container and tags say."""
        stream = track.stream
        size = (stream.codec_context.width, stream.codec_context.height)
        crop = None
        if track.demuxer == "mov":
            crop = mp4_crop(file, stream.id, size)
        elif track.demuxer == "matroska":
            crop = matroska_crop(file, track.container.streams.video.index(stream), size)
        pixel_aspect = as_fraction(stream.sample_aspect_ratio or 1)
        return cls(pixel_aspect, crop, converts_colours=True, may_pad_alpha=track.demuxer == "avi")

    def read_tags(self, frame: VideoFrame) -> None:
        """Take the stream's orientation and colour profile from the first frame that is given."""
        if self._has_tags:
            return
        self._has_tags = True
        side_data = frame.side_data
        matrix = side_data.get("DISPLAYMATRIX")
        if matrix is not None:
            self._turn, self._tilt_degrees = _orientation(bytes(matrix))
        profile = side_data.get("ICC_PROFILE")
        if profile is not None:
            self._profile = bytes(profile)

    def paint(self, frame: VideoFrame, side: int | None = None) -> Image.Image:
        """Return a frame's picture.

        With `side`, a frame whose shorter side is at least twice that is shrunk to it, in the same
        pass that converts it to RGB.
        """
        self.read_tags(frame)
        size = self._size_with_square_pixels(frame)
        shrunk_size = _shrunk(size, side)
        size = shrunk_size or size
        if crop := self._crop_for(frame):
            picture = _to_image(self._to_rgb(frame)).crop(crop)
        else:
            picture = _to_image(self._to_rgb(frame, shrunk_size))
        if picture.size != size:
            picture = picture.resize(size, Image.Resampling.BICUBIC)
        if convert := self._colour_conversion(frame):
            picture = convert(picture)
        if self._turn != UPRIGHT:
            picture = picture.transpose(TRANSPOSES[self._turn])
        if self._tilt_degrees:
            picture = picture.rotate(self._tilt_degrees, Image.Resampling.BILINEAR)
        return picture

    def raster(self, frame: VideoFrame) -> Raster:
        """Return `paint`'s picture with any stretch and turn left undone, where that can be."""
        self.read_tags(frame)
        if self._tilt_degrees or self._colour_conversion(frame) or not _is_opaque(frame):
            return Raster.of(self.paint(frame))
        pixels = np.asarray(self._reformat(frame, "rgb24").to_ndarray(), np.uint8)
        if crop := self._crop_for(frame):
            pixels = pixels[crop.top : crop.bottom, crop.left : crop.right]
        square_width, _ = self._size_with_square_pixels(frame)
        return Raster(pixels, square_width, self._turn)

    def only_turns_and_stretches(self, frame: VideoFrame) -> bool:
        """Say whether `transform` can tell all that `paint` does to this frame's RGB pixels."""
        self.read_tags(frame)
        return not (self._crop_for(frame) or self._tilt_degrees or self._colour_conversion(frame))

    def transform(self, frame: VideoFrame, bt709: bool) -> DisplayTransform:
        """Describe what `paint` would do, for a decoder that paints its own frames."""
        return DisplayTransform(self.shown_size(frame), self._turn, bt709)

    def shown_size(self, frame: VideoFrame) -> tuple[int, int]:
        """Return the width and height of a frame's picture."""
        self.read_tags(frame)
        width, height = self._size_with_square_pixels(frame)
        swaps_sides = self._turn[0] == 0
        return (height, width) if swaps_sides else (width, height)

    def is_revised(self, frame: VideoFrame) -> bool:
        """Say whether the readers' first revision painted this frame otherwise."""
        is_reshaped = self.pixel_aspect != self._first_aspect
        has_guessed_primaries = _primaries_of(frame) != frame.color_primaries
        if is_reshaped or has_guessed_primaries or self._has_padding_for_alpha(frame):
            return True
        return not self.only_turns_and_stretches(frame)

    def _crop_for(self, frame: VideoFrame) -> CropBox | None:
        """Return the crop, unless the stream has changed to frames that are too small for it."""
        crop = self._crop
        if crop and crop.right <= frame.width and crop.bottom <= frame.height:
            return crop
        return None

    def _size_with_square_pixels(self, frame: VideoFrame) -> tuple[int, int]:
        """Return a frame's size after the crop and the stretch, and before any turn."""
        left, top, right, bottom = self._crop_for(frame) or (0, 0, frame.width, frame.height)
        width = max(1, round((right - left) * self.pixel_aspect))
        height = bottom - top
        check_pixels(width, height, MAX_VIDEO_PIXELS)
        return width, height

    def _colour_conversion(self, frame: VideoFrame) -> Conversion | None:
        """Return what makes an SDR frame's RGB into sRGB, if anything must."""
        if not self._converts_colours or frame.color_trc in HDR_CURVES:
            return None
        if self._profile:
            return from_profile(self._profile, "RGB")
        primaries = _primaries_of(frame)
        if primaries in _PRIMARIES_TAKEN_AS_SRGB:
            primaries = ColorPrimaries.BT709
        curve = frame.color_trc if frame.color_trc in _FOLLOWED_CURVES else ColorTrc.BT709
        return from_code_points(primaries, curve)

    def _has_padding_for_alpha(self, frame: VideoFrame) -> bool:
        if not self._may_pad_alpha or frame.format.name != "bgra":
            return False
        highest_alpha = _bgra_words(frame).max() >> 24
        return bool(highest_alpha == 0)

    def _to_rgb(self, frame: VideoFrame, size: tuple[int, int] | None = None) -> VideoFrame:
        """Return the frame as RGB or, if it may be transparent, as RGBA."""
        is_opaque = _is_opaque(frame) or self._has_padding_for_alpha(frame)
        return self._reformat(frame, "rgb24" if is_opaque else "rgba", size)

    def _reformat(
        self, frame: VideoFrame, pixel_format: str, size: tuple[int, int] | None = None
    ) -> VideoFrame:
        """Convert a frame with FFmpeg. HDR is tone-mapped, and only SDR is scaled to `size`."""
        frame.colorspace = _NEAREST_MATRIX.get(frame.colorspace, frame.colorspace)
        if frame.colorspace not in _SUPPORTED_MATRICES:
            raise Unreadable(f"its colour matrix, number {frame.colorspace}, is not supported")
        if frame.color_trc in HDR_CURVES:
            frame.color_primaries = _primaries_of(frame)
            return tone_map(frame, pixel_format)
        if size:
            width, height = size
            return self._reformatter.reformat(
                frame, width, height, pixel_format, interpolation="AREA", threads=1
            )
        return self._reformatter.reformat(frame, format=pixel_format, threads=1)


def _shrunk(size: tuple[int, int], side: int | None) -> tuple[int, int] | None:
    """Return the size whose shorter side is `side`, if that at least halves it."""
    shorter = min(size)
    if not side or shorter < 2 * side:
        return None
    width, height = size
    return round(width * side / shorter), round(height * side / shorter)


def _primaries_of(frame: VideoFrame) -> int:
    """Return a frame's primaries. Where none are named, BT.2020's matrix implies its primaries."""
    if frame.color_primaries in _UNNAMED_PRIMARIES and frame.colorspace == _BT2020_MATRIX:
        return ColorPrimaries.BT2020
    return frame.color_primaries


def _bgra_words(frame: VideoFrame) -> NDArray[np.uint32]:
    """Return a BGRA frame's pixels as one number each, whose highest byte is alpha."""
    return frame.to_ndarray().view("<u4")


def _is_opaque(frame: VideoFrame) -> bool:
    if frame.format.name == "bgra":  # as every GIF is decoded, though few are transparent
        lowest_alpha = _bgra_words(frame).min() >> 24
        return bool(lowest_alpha == 255)
    if frame.format.has_palette:
        return False
    return not any(component.is_alpha for component in frame.format.components)


def _to_image(rgb: VideoFrame) -> Image.Image:
    """Return an RGB or RGBA frame as an opaque image."""
    plane = rgb.planes[0]
    if plane.line_size < 0:  # stored bottom-up, and passed through unconverted
        return over_white(Image.fromarray(rgb.to_ndarray()))
    mode = "RGBA" if rgb.format.name == "rgba" else "RGB"
    size = (rgb.width, rgb.height)
    image = Image.frombytes(mode, size, plane, "raw", mode, plane.line_size)  # type: ignore[arg-type]
    return over_white(image)


def _orientation(display_matrix: bytes) -> tuple[Turn, float]:
    """Split a display matrix into the nearest flip or right angle, and the tilt that is left."""
    matrix = np.frombuffer(display_matrix, np.int32)[[0, 1, 3, 4]].astype(float).reshape(2, 2)
    if np.linalg.det(matrix) == 0:
        return UPRIGHT, 0
    matrix /= np.linalg.norm(matrix, axis=0)  # FFmpeg gives the scale as the pixel aspect
    turn = max([UPRIGHT, *TRANSPOSES], key=lambda signs: float(matrix.ravel() @ signs))
    tilt = np.reshape(turn, (2, 2)).T @ matrix
    tilt_degrees = -math.degrees(math.atan2(tilt[0, 1], tilt[0, 0]))
    if abs(tilt_degrees) < _MIN_TILT_DEGREES:
        return turn, 0
    return turn, tilt_degrees


class Deinterlacer:
    """Deinterlaces the frames of one stream, of which any or all may be interlaced, with yadif."""

    def __init__(self, stream: VideoStream) -> None:
        codec = stream.codec_context
        self._stream_parity = None  # set if the stream says that all its frames are interlaced
        if codec.name not in _CODECS_THAT_MARK_FRAMES:
            self._stream_parity = _PARITIES.get(codec.field_order)

    def is_interlaced(self, frame: VideoFrame) -> bool:
        is_marked = frame.interlaced_frame or self._stream_parity is not None
        return is_marked and min(frame.width, frame.height) >= _MIN_INTERLACED_SIDE

    def apply(
        self, before: VideoFrame | None, frame: VideoFrame, after: VideoFrame | None
    ) -> VideoFrame:
        """Return a whole picture of the frame's first field. Its neighbours show what is still."""
        if not self.is_interlaced(frame):
            return frame
        graph = Graph()
        graph.threads = 1
        source = graph.add(
            "buffer",
            video_size=f"{frame.width}x{frame.height}",
            pix_fmt=frame.format.name,
            colorspace=str(frame.colorspace),
            range=str(frame.color_range),
            time_base="1/1",
        )
        parity = "auto" if frame.interlaced_frame else str(self._stream_parity)
        graph.link_nodes(source, graph.add("yadif", parity=parity), graph.add("buffersink"))
        graph.vpush(_neighbour_or_itself(before, frame))
        graph.vpush(frame)
        graph.vpush(_neighbour_or_itself(after, frame))
        graph.vpull()  # the picture of the frame before
        return graph.vpull()


def _neighbour_or_itself(neighbour: VideoFrame | None, frame: VideoFrame) -> VideoFrame:
    """Return the neighbour, or the frame if it has none of its own size and format."""
    if neighbour is None or neighbour.format.name != frame.format.name:
        return frame
    is_same_size = neighbour.width == frame.width and neighbour.height == frame.height
    return neighbour if is_same_size else frame
