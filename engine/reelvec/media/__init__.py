"""Files to frames: finding them, planning and running their decodes, and preprocessing."""

from numbers import Integral

from reelvec.errors import InputError

# MERGED: The largest inputs that are read. Anything past them is refused before it is decoded.

MAX_FRAMES = 1024
MAX_VIDEO_PIXELS = 8192 * 8192
MAX_IMAGE_PIXELS = 16384 * 16384
FULL_SIZE_PIXELS = 160_000_000  # a larger image is read at half its width and height
MAX_PAGES = 10_000
MAX_METADATA_BYTES = 64 << 20  # of one unpacked PNG chunk, or of a HEIF file's table of items
MAX_VIDEO_PACKETS = 20_000_000  # 92 hours at 60 frames a second
MAX_VIDEO_HOURS = 1000
MAX_READ_BYTES = 8 << 30  # what one `read_frames` call may return


class Unreadable(Exception):
    """Why a file's content gives no frames. `open_media` adds the file's name."""


def check_frame_count(count: int) -> None:
    if not isinstance(count, Integral) or not 1 <= count <= MAX_FRAMES:
        raise InputError(f"cannot sample {count!r} frames: ask for 1 to {MAX_FRAMES}")


def check_pixels(width: int, height: int, limit: int) -> None:
    if width * height > limit:
        raise Unreadable(f"a frame of {width}x{height} is past the limit of {limit:,} pixels")


# MERGED: Revisions of the readers. A new one begins whenever some file's pictures or times change.

FIRST_REVISION = 1
AS_VIEWERS_SHOW = 2  # follows colour profiles, HDR stills, interlacing, crops and pages
CURRENT_REVISION = AS_VIEWERS_SHOW
