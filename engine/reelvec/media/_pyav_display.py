"""What a video's container and tags say about how to show it."""

from typing import BinaryIO

from av import VideoFrame
from av.video.reformatter import ColorPrimaries, ColorTrc

from reelvec.media._aperture import Box, clean_aperture, pixel_crop
from reelvec.media._pyav_picture import Painter, primaries_of
from reelvec.media._pyav_track import Track
from reelvec.media.stills.colour import Conversion, from_code_points, from_profile

# Encoders put television's older primaries and curves on any video, and they are close to sRGB's.
_AS_SRGB = (
    ColorPrimaries.BT470BG,
    ColorPrimaries.SMPTE170M,
    ColorPrimaries.SMPTE240M,
    ColorPrimaries.EBU3213,
)
_FOLLOWED_CURVES = (ColorTrc.LINEAR, ColorTrc.SMPTE428)


def painter_for(track: Track, file: BinaryIO) -> Painter:
    return Painter(
        track.stream.sample_aspect_ratio,
        crop=_crop(track, file),
        colours=_colours,
        may_pad_alpha=track.demuxer == "avi",
    )


def _crop(track: Track, file: BinaryIO) -> Box | None:
    stream = track.stream
    size = stream.width, stream.height
    if track.demuxer == "mov":
        return clean_aperture(file, stream.id, size)
    if track.demuxer == "matroska":
        return pixel_crop(file, track.container.streams.video.index(stream), size)
    return None


def _colours(frame: VideoFrame, profile: bytes | None) -> Conversion | None:
    if profile:
        return from_profile(profile, "RGB")
    primaries = primaries_of(frame)
    return from_code_points(
        ColorPrimaries.BT709 if primaries in _AS_SRGB else primaries,
        frame.color_trc if frame.color_trc in _FOLLOWED_CURVES else ColorTrc.BT709,
    )
