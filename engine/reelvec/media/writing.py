"""Writes thumbnails and previews for a browser, and clips for demos, benchmarks and tests."""

import io
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import av
import numpy as np
from av.video.reformatter import Colorspace
from PIL.Image import Image

from reelvec.media.requests import View
from reelvec.media.sampling import MICROSECONDS

if TYPE_CHECKING:
    from reelvec.media.reader import Media

_THUMBNAIL_QUALITY = 82
_PREVIEW_SECONDS = 10
_PREVIEW_RATE = 15  # frames a second
_PREVIEW_ENCODER_OPTIONS = {"preset": "ultrafast", "crf": "27"}


def write_video(
    path: Path,
    pictures: Iterable[Image],
    rate: int,
    codec: str = "libx264",
    options: Mapping[str, str] | None = None,
    bt709: bool = False,
) -> None:
    """Write pictures of one size as a video of `rate` frames a second. It appears only when whole.

    The suffix picks the container, and `options` go to the encoder. With `bt709`, colours are
    stored and tagged by that standard's matrix, and otherwise by BT.601's.
    """
    remaining = iter(pictures)
    first = next(remaining)
    with TemporaryDirectory(dir=path.parent, prefix=".reelvec-") as folder:
        draft = Path(folder, path.name).absolute()
        with av.open(f"file:{draft}", "w") as container:
            stream = container.add_stream(codec, rate, dict(options or {}))
            assert isinstance(stream, av.VideoStream)
            encoder = stream.codec_context
            encoder.width, encoder.height = first.size
            encoder.pix_fmt = "yuv420p"
            if bt709:
                encoder.colorspace = Colorspace.ITU709
            previous = None
            for number, picture in enumerate(chain([first], remaining)):
                if picture is not previous:  # a picture that stays is converted once
                    frame = _to_yuv(picture, bt709)
                    previous = picture
                frame.pts = number
                container.mux(stream.encode(frame))
            container.mux(stream.encode(None))
        draft.replace(path)


def _to_yuv(picture: Image, bt709: bool) -> av.VideoFrame:
    frame: av.VideoFrame = av.VideoFrame.from_image(picture)  # type: ignore[no-untyped-call, unused-ignore]
    if bt709:
        return frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
    return frame.reformat(format="yuv420p")


def render(media: "Media", view: View) -> bytes:
    """Return a JPEG of a moment or, if the view is moving, a silent H.264 MP4 of ten seconds."""
    seconds_shown = _PREVIEW_SECONDS if view.moving else 0
    media.narrow(view.seconds, view.seconds + seconds_shown)
    pictures = _preview_frames(media, view, seconds_shown)
    if not view.moving:
        jpeg = io.BytesIO()
        next(pictures).save(jpeg, "JPEG", quality=_THUMBNAIL_QUALITY)
        return jpeg.getvalue()
    with TemporaryDirectory(prefix="reelvec-") as folder:
        path = Path(folder, "preview.mp4")
        write_video(path, pictures, _PREVIEW_RATE, options=_PREVIEW_ENCODER_OPTIONS, bt709=True)
        return path.read_bytes()


def _preview_frames(media: "Media", view: View, seconds: int) -> Iterator[Image]:
    """Yield the shrunk picture on screen at each tick of the preview's rate, and at least one."""
    timeline = media.timeline
    start_us = min(round(view.seconds * MICROSECONDS), int(timeline.times_us[-1]))
    end_us = min(start_us + seconds * MICROSECONDS, timeline.duration_us)
    ticks_us = np.arange(start_us, max(end_us, start_us + 1), MICROSECONDS / _PREVIEW_RATE)
    times_us, tick_counts = np.unique(timeline.on_screen_at(ticks_us), return_counts=True)
    size = None  # the first picture's, which a video must keep
    for picture, tick_count in zip(media.pictures(times_us.tolist()), tick_counts, strict=True):
        if size is None:
            size = _even_size_within(picture, view.side)
        yield from repeat(picture.resize(size, reducing_gap=2), tick_count)


def _even_size_within(picture: Image, longest_side: int) -> tuple[int, int]:
    """Return the size of a picture that is shrunk to fit. H.264 needs its sides to be even."""
    scale = min(1, longest_side / max(picture.size))
    width, height = (max(2, round(side * scale / 2) * 2) for side in picture.size)
    return width, height
