"""This package finds media files and turns them into frames. It knows nothing of models.

Finding files:
    `discovery` lists the media under the paths that a user names, `files` tells whether one has
    changed, and `remote` reaches those at URLs.
Choosing frames:
    `sampling` picks the times, `preprocess` says how a model resizes, and a `FrameRequest` in
    `requests` holds both. `fast` has the shortcuts of the preset of that name.
Decoding:
    A `Decoder` in `decoder` sends the requests to a child process, which runs `worker`. That opens
    the file through `reader`, as a `video.Video` or a `stills.Picture`. Both rely on `containers`
    and `colour`. `resizing` takes a frame to a tower's size, and `chunking` packs the frames.
    `_dali` decodes on a GPU instead, and `writing` makes videos and previews.
    `facts` are what a file says of itself, and a `pool` of decoders reads them from many files.

This module holds what all readers share: their limits, their revisions and their error.
"""

from collections.abc import Callable
from numbers import Integral

from reelvec.errors import InputError

# A new revision of the readers begins whenever some file's pictures or times change. A store
# records the revision that made each vector, so that it can tell which ones are out of date.
FIRST_REVISION = 1
AS_VIEWERS_SHOW = 2  # follows colour profiles, HDR stills, interlacing, crops and pages
CURRENT_REVISION = AS_VIEWERS_SHOW

# The largest inputs that are read. Anything past them is refused before it is decoded.
MAX_FRAMES = 1024
MAX_VIDEO_PIXELS = 8192 * 8192
MAX_IMAGE_PIXELS = 16384 * 16384
FULL_SIZE_PIXELS = 160_000_000  # a larger image is read at half its width and height
MAX_PAGES = 10_000
MAX_METADATA_BYTES = 64 << 20  # of one unpacked PNG chunk, or of a HEIF file's table of items
MAX_VIDEO_PACKETS = 20_000_000  # 92 hours at 60 frames a second
MAX_VIDEO_HOURS = 1000
MAX_READ_BYTES = 8 << 30  # what one `read_frames` call may return

# A reader calls this whenever its work moves on, so that a slow file is not taken for a stall.
Heartbeat = Callable[[], None]


class Unreadable(Exception):
    """A file's content gives no frames. `open_media` makes a `MediaError` that names the file."""


def check_frame_count(count: int) -> None:
    """Raise `InputError` unless this many frames may be sampled from a file."""
    if not isinstance(count, Integral) or not 1 <= count <= MAX_FRAMES:
        raise InputError(f"cannot sample {count!r} frames: ask for 1 to {MAX_FRAMES}")


def check_pixels(width: int, height: int, limit: int) -> None:
    """Raise `Unreadable` if a frame of this size has more than `limit` pixels."""
    if width * height > limit:
        raise Unreadable(f"a frame of {width}x{height} is past the limit of {limit:,} pixels")
