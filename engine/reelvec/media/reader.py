"""Opens a local video or image as timed frames, in the caller's own process.

`open_media` gives a `Picture` if the content is in an image format, and otherwise a `Video`. Both
are a `Media`. `read_frames` is the public way to sample one file with it.
"""

import errno
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import BinaryIO, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from reelvec.errors import InputError, MediaError, first_line
from reelvec.media import MAX_READ_BYTES, Heartbeat, Unreadable, check_frame_count
from reelvec.media.facts import MediaFacts
from reelvec.media.files import IMAGE_SUFFIXES, stamp_file, suffix_of, unchanged
from reelvec.media.memory import MediaInput, Spool
from reelvec.media.resizing import Raster
from reelvec.media.sampling import DEFAULT_FRAMES, MICROSECONDS, Sampling, Timeline, distinct_times
from reelvec.media.stills import open_picture
from reelvec.media.video import Video


class Media(Protocol):
    """An open video or image."""

    @property
    def timeline(self) -> Timeline:
        """The times at which its frames come on screen."""

    def narrow(self, start_seconds: float, end_seconds: float) -> None:
        """Read only around this stretch, where the file allows. Call it before anything else.

        `timeline` may then lack the other frames, and those that it has keep their times.
        """

    def pictures(self, times_us: Sequence[int], side: int | None = None) -> Iterator[Image.Image]:
        """Yield upright RGB pictures for rising, distinct times taken from `timeline`.

        With `side`, a large one may be shrunk on the way, until its shorter side is that long.
        """

    def rasters(self, times_us: Sequence[int], tower_side: int | None = None) -> Iterator[Raster]:
        """Yield the same pictures as rasters, each valid until the next is taken or `close`.

        With `tower_side`, they are for a tower of that size. A large JPEG may then come smaller, as
        far as its vector stays within the fidelity rule.
        """

    def revision(self) -> int:
        """Return the oldest revision of the readers that gives this file the same frames as now.

        Both pictures and times count. Vectors that an older revision made of it are out of date.
        """

    def facts(self) -> MediaFacts:
        """Return what the file says of itself. Ask last: it may decode a frame if none has been."""

    def close(self) -> None: ...


@contextmanager
def open_media(path: str, beat: Heartbeat = lambda: None) -> Iterator[Media]:
    """Open a file. Whatever goes wrong with it, here or in the block, is a `MediaError`."""
    stamp_file(path)  # refuses a pipe, whose opening would block
    try:
        with open(path, "rb") as file, closing(_open_by_content(path, file, beat)) as media:
            yield media
    except (MediaError, InputError):
        raise
    except Exception as error:  # decoders answer damage with every kind of exception
        raise _media_error(path, error) from error


def _open_by_content(path: str, file: BinaryIO, beat: Heartbeat) -> Media:
    # By content alone, raw Motion JPEG can look like a photo with further images appended.
    suffix = suffix_of(path)
    if suffix in (".mjpeg", ".mjpg"):
        return Video(path, file, beat)
    picture = open_picture(file, beat, may_be_video=suffix not in IMAGE_SUFFIXES)
    return picture or Video(path, file, beat)


def _media_error(path: str, error: Exception) -> MediaError:
    """Name the file in an error, and tell a lasting fault in its content from one of the system."""
    if isinstance(error, Unreadable):
        return MediaError(path, str(error))
    if isinstance(error, MemoryError):
        return MediaError(path, "out of memory while decoding", lasting=False)
    cause = getattr(error, "strerror", None) or first_line(error)
    # FFmpeg's plain -1, for damage, reads as EPERM.
    if isinstance(error, OSError) and error.errno not in (None, 0, errno.EPERM):
        return MediaError(path, f"cannot be read: {cause}", lasting=False)
    return MediaError(path, f"cannot be decoded: {cause}")


@dataclass(frozen=True)
class Frames:
    """The frames that `read_frames` sampled from one file.

    Attributes:
        pixels: The frames, as RGB uint8 [N, H, W, 3].
        seconds: The time at which each frame comes on screen, as float64 [N].
    """

    pixels: NDArray[np.uint8]
    seconds: NDArray[np.float64]


def read_frames(path: MediaInput, count: int = DEFAULT_FRAMES) -> Frames:
    """Return the frame on screen at the middle of each of `count` equal spans of a local file.

    Frames are upright, with square pixels and transparency over white. A short video or an image
    repeats frames, and a TIFF's pages are its frames. If the size changes, later frames are fitted
    into the first one's. This runs in the caller's process, and needs no model.

    Args:
        path: A video or an image, on this machine or in memory. A URL is refused.
        count: How many frames to return, from 1 to 1,024.

    Returns:
        The frames and their times, in order.

    Raises:
        MediaError: The file cannot be read, or its frames would take more than 8 GiB.
        InputError: `count` is out of range, or `path` is no media.
    """
    check_frame_count(count)
    with Spool() as spool:
        [name] = spool.paths_of([path])
        try:
            return _read_file(name, int(count))
        except MediaError as error:
            reason = spool.reworded(name, error.reason)
            raise MediaError(spool.name_of(name), reason, error.lasting) from error.__cause__


def _read_file(name: str, count: int) -> Frames:
    with unchanged(name, stamp_file(name)), open_media(name) as media:
        [window] = Sampling(count).windows(media.timeline)
        sampled_us = np.array(window.times_us)
        distinct_us = distinct_times([window])
        pixels = None
        for time_us, raster in zip(distinct_us, media.rasters(distinct_us), strict=True):
            frame = raster.shown()
            if pixels is None:
                pixels = _allocate_frames(len(sampled_us), frame.shape)
            first_row = sampled_us.searchsorted(time_us)
            end_row = sampled_us.searchsorted(time_us, "right")
            pixels[first_row:end_row] = _fitted(frame, pixels.shape[1:])
    assert pixels is not None
    return Frames(pixels, sampled_us / MICROSECONDS)


def _allocate_frames(count: int, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    height, width, channels = shape
    if count * height * width * channels > MAX_READ_BYTES:
        limit = f"{MAX_READ_BYTES >> 30} GiB"
        raise Unreadable(f"{count} frames of {width}x{height} take more than {limit}")
    return np.empty((count, *shape), np.uint8)


def _fitted(frame: NDArray[np.uint8], shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Return the frame in this shape, scaled and padded with black if it has another."""
    if frame.shape == shape:
        return frame
    height, width, _ = shape
    return np.asarray(ImageOps.pad(Image.fromarray(frame), (width, height)))
