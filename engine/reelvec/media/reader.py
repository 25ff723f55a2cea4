"""Open a local file as frames, whichever library reads it."""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import BinaryIO, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from reelvec.errors import InputError, MediaError, first_line
from reelvec.media import MAX_READ_BYTES, Unreadable, check_frame_count
from reelvec.media.files import SUFFIXES, VIDEO_SUFFIXES, stamp_file, unchanged
from reelvec.media.sampling import DEFAULT_FRAMES, MICROSECONDS, Sampling, Timeline, distinct_times
from reelvec.media.stills import open_picture
from reelvec.media.video import Video


class Media(Protocol):
    """An open video or image."""

    @property
    def timeline(self) -> Timeline: ...

    def pictures(self, times_us: Sequence[int], side: int | None = None) -> Iterator[Image.Image]:
        """Yield upright RGB pictures for rising, distinct times taken from `timeline`.

        With `side`, a large one may be shrunk on the way, until its shorter side is that long.
        """

    def arrays(self, times_us: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
        """Yield the same pictures as [H, W, 3], each valid until the next is taken."""

    def revision(self) -> int:
        """Return the first revision of the readers that gave this file today's pictures and times.

        Vectors that an earlier revision made of it are out of date.
        """

    def close(self) -> None: ...


@dataclass(frozen=True)
class Frames:
    """`pixels` is RGB uint8 [N, H, W, 3]; `seconds`, float64 [N], says when each appears."""

    pixels: NDArray[np.uint8]
    seconds: NDArray[np.float64]


@contextmanager
def open_media(path: str, beat: Callable[[], None] = lambda: None) -> Iterator[Media]:
    """Open a file. Whatever goes wrong with it, here or in the block, is a `MediaError`."""
    stamp_file(path)
    try:
        with (
            open(path, "rb") as file,
            closing(_open(path, file, beat)) as media,
        ):
            yield media
    except (MediaError, InputError):
        raise
    except Unreadable as error:
        raise MediaError(path, str(error)) from error
    except MemoryError as error:
        raise MediaError(path, "out of memory while decoding", lasting=False) from error
    except Exception as error:  # decoders answer damage with every kind of exception
        cause = getattr(error, "strerror", None) or first_line(error)
        # FFmpeg's plain -1, for damage, reads as EPERM.
        if isinstance(error, OSError) and error.errno not in (None, 0, errno.EPERM):
            raise MediaError(path, f"cannot be read: {cause}", lasting=False) from error
        raise MediaError(path, f"cannot be decoded: {cause}") from error


def _open(path: str, file: BinaryIO, beat: Callable[[], None]) -> Media:
    # Its name best tells raw Motion JPEG from a photo with further images behind it.
    suffix = os.path.splitext(path)[1].lower()
    if suffix in (".mjpeg", ".mjpg"):
        return Video(path, file, beat)
    picture = open_picture(file, beat, may_be_video=suffix not in SUFFIXES - VIDEO_SUFFIXES)
    return picture or Video(path, file, beat)


def read_frames(path: str | os.PathLike[str], count: int = DEFAULT_FRAMES) -> Frames:
    """Return the frame on screen at the middle of each of `count` equal spans of a local file.

    Frames are upright, with square pixels and transparency over white. A short video or an image
    repeats frames, and a TIFF's pages are its frames. If the size changes, frames are fitted into
    the first one's. This runs in the caller's process, and raises `MediaError` for a file that
    cannot be read.
    """
    check_frame_count(count)
    name, count = os.fsdecode(path), int(count)
    with unchanged(name, stamp_file(name)), open_media(name) as media:
        windows = Sampling(count).windows(media.timeline)
        picked, times = np.array(windows[0].times_us), distinct_times(windows)
        pixels = None
        for time, array in zip(times, media.arrays(times), strict=True):
            if pixels is None:
                height, width, _ = array.shape
                if count * width * height * 3 > MAX_READ_BYTES:
                    limit = f"{MAX_READ_BYTES >> 30} GiB"
                    raise Unreadable(f"{count} frames of {width}x{height} take more than {limit}")
                pixels = np.empty((count, height, width, 3), np.uint8)
            if array.shape != pixels.shape[1:]:
                array = np.asarray(ImageOps.pad(Image.fromarray(array), (width, height)))
            pixels[picked.searchsorted(time) : picked.searchsorted(time, "right")] = array
    assert pixels is not None
    return Frames(pixels, picked / MICROSECONDS)
