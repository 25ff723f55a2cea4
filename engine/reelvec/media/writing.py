"""Write pictures as a video, for demos, benchmarks and tests."""

import io
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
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


def write_video(
    path: Path,
    pictures: Iterable[Image],
    rate: int,
    codec: str = "libx264",
    options: Mapping[str, str] | None = None,
    bt709: bool = False,
) -> None:
    """The suffix picks the container, `options` go to the encoder. The file appears whole."""
    rest = iter(pictures)
    first = next(rest)
    with TemporaryDirectory(dir=path.parent, prefix=".reelvec-") as folder:
        draft = Path(folder, path.name).absolute()
        with av.open(f"file:{draft}", "w") as container:
            stream = container.add_stream(codec, rate, dict(options or {}))
            assert isinstance(stream, av.VideoStream)
            stream.width, stream.height = first.size
            stream.pix_fmt = "yuv420p"
            if bt709:
                stream.codec_context.colorspace = Colorspace.ITU709
            last = None
            for number, picture in enumerate(chain([first], rest)):
                if picture is not last:  # a still is converted once
                    last, frame = picture, _to_frame(picture, bt709)
                frame.pts = number
                container.mux(stream.encode(frame))
            container.mux(stream.encode(None))
        draft.replace(path)


def _to_frame(picture: Image, bt709: bool) -> av.VideoFrame:
    frame: av.VideoFrame = av.VideoFrame.from_image(picture)  # type: ignore[no-untyped-call]
    if bt709:
        return frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
    return frame.reformat(format="yuv420p")


# MERGED: A moment of a file in a form that any browser shows.

PREVIEW_SECONDS, _RATE = 10, 15


def render(media: "Media", view: View) -> bytes:
    """Return a JPEG or, if `moving`, a silent H.264 MP4 of the next ten seconds."""
    from reelvec.media.video import Video  # the server imports this module for `View` alone

    if isinstance(media, Video):
        media.narrow(view.seconds, view.seconds + (PREVIEW_SECONDS if view.moving else 0))
    timeline = media.timeline
    start = min(round(view.seconds * MICROSECONDS), int(timeline.times_us[-1]))
    end = min(start + PREVIEW_SECONDS * MICROSECONDS, timeline.duration_us) if view.moving else 0
    clock = np.arange(start, max(end, start + 1), MICROSECONDS / _RATE)
    shown = timeline.times_us[np.searchsorted(timeline.times_us, clock, side="right") - 1]
    times, repeats = np.unique(shown, return_counts=True)

    def pictures() -> Iterator[Image]:
        size = None
        for picture, count in zip(media.pictures(times.tolist()), repeats, strict=True):
            scale = min(1, view.side / max(picture.size))
            width, height = (max(2, round(side * scale / 2) * 2) for side in picture.size)
            size = size or (width, height)
            yield from [picture.resize(size, reducing_gap=2)] * count

    if not view.moving:
        next(pictures()).save(data := io.BytesIO(), "JPEG", quality=82)
        return data.getvalue()

    with TemporaryDirectory(prefix="reelvec-") as folder:
        options = {"preset": "ultrafast", "crf": "27"}
        write_video(
            path := Path(folder, "preview.mp4"), pictures(), _RATE, options=options, bt709=True
        )
        return path.read_bytes()
