"""A moment of a file in a form that any browser shows."""

import io
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL.Image import Image

from reelvec.media.sampling import MICROSECONDS

if TYPE_CHECKING:
    from reelvec.media.reader import Media

PREVIEW_SECONDS, _RATE = 10, 15


class View(NamedTuple):
    seconds: float
    side: int  # the longest, in pixels
    moving: bool = False


def render(media: "Media", view: View) -> bytes:
    """Return a JPEG or, if `moving`, a silent H.264 MP4 of the next ten seconds."""
    from reelvec.media._pyav import Video  # the server imports this module for `View` alone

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
    from reelvec.media.writing import write_video

    with TemporaryDirectory(prefix="reelvec-") as folder:
        options = {"preset": "ultrafast", "crf": "27"}
        write_video(
            path := Path(folder, "preview.mp4"), pictures(), _RATE, options=options, bt709=True
        )
        return path.read_bytes()
