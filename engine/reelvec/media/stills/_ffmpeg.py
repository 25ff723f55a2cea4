"""Images that FFmpeg reads and Pillow does not."""

import os
from typing import BinaryIO, cast

import av
from av.stream import Disposition
from av.video.reformatter import ColorRange
from PIL import Image

from reelvec.media import MAX_VIDEO_PIXELS, Unreadable
from reelvec.media._pyav_picture import Painter
from reelvec.media.stills.base import DAMAGED, StillFile

_MAX_FILE_BYTES = 16 * MAX_VIDEO_PIXELS  # four channels of 32 bits
_OPTIONS = {"max_pixels": str(MAX_VIDEO_PIXELS)}
_ALPHA_ITEM = b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha"


def open_with_codec(codec: str, file: BinaryIO) -> StillFile:
    """Read a file's first image: a 12-bit JPEG, say, or a TIFF in floating-point colour."""
    if os.fstat(file.fileno()).st_size > _MAX_FILE_BYTES:
        raise Unreadable(DAMAGED)
    decoder = cast(av.VideoCodecContext, av.CodecContext.create(codec, "r"))
    decoder.options = dict(_OPTIONS)
    if codec == "mjpeg":  # it would hide a cut. The TIFF decoder would stop at any unknown tag
        decoder.options["err_detect"] = "explode"
    try:
        [frame] = decoder.decode(av.Packet(file.read())) + decoder.decode(None)
        return StillFile(_painted(frame))
    except av.FFmpegError as error:
        raise Unreadable(DAMAGED) from error


def open_transparent_avif(file: BinaryIO) -> StillFile:
    """Early encoders gave the alpha plane no size. Browsers accept that, and Pillow does not."""
    has_alpha = _ALPHA_ITEM in file.read(4096)
    file.seek(0)
    try:
        with av.open(file, "r", "mov", options=dict(_OPTIONS), metadata_errors="ignore") as avif:
            streams = avif.streams.video
            if not has_alpha or len(streams) != 2:  # the rest would be tiles, or an animation
                raise Unreadable(DAMAGED)
            main, alpha = sorted(streams, key=lambda s: Disposition.default not in s.disposition)
            main_index, alpha_index = main.index, alpha.index
            frames = {
                packet.stream.index: frame
                for packet in avif.demux(streams)
                for frame in packet.decode()
            }
    except av.FFmpegError as error:
        raise Unreadable(DAMAGED) from error
    image = _painted(frames[main_index])
    image.putalpha(_painted(frames[alpha_index]).convert("L"))
    return StillFile(image)


def _painted(frame: av.VideoFrame) -> Image.Image:
    image = Painter(None).paint(frame)
    if frame.format.name.startswith("gray") and frame.color_range == ColorRange.MPEG:
        image = image.point(lambda level: round((level - 16) * 255 / 219))  # FFmpeg leaves it
    if profile := frame.side_data.get("ICC_PROFILE"):
        image.info["icc_profile"] = bytes(profile)
    return image
