"""What a file says of itself: its kind, when it was taken, its duration and its size.

Where it was taken is never read. This is plain data, so a process needs no decoder to hold it.
"""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple, get_args

MediaKind = Literal["video", "photo"]
KINDS: tuple[str, ...] = get_args(MediaKind)

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# An iPhone's own tag outlasts an export, which sets `creation_time` anew.
_VIDEO_DATE_TAGS = ("com.apple.quicktime.creationdate", "creation_time")
_UNSET_CLOCKS = (datetime(1904, 1, 1, tzinfo=UTC), _EPOCH)
# EXIF's tags for a time and for its zone: of the shot, and else of its scan.
_EXIF_DATE_TAGS = ((0x9003, 0x9011), (0x9004, 0x9012))


class MediaFacts(NamedTuple):
    """A file's facts. Its size is as a viewer shows it: upright, cropped, with square pixels."""

    kind: MediaKind
    taken_us: int | None  # since 1970, if the file says. A time with no zone counts as UTC
    duration_us: int  # 0 for a photo
    width: int
    height: int


def video_taken_us(tags: Mapping[str, str]) -> int | None:
    """Return when a video was taken, from its container's tags."""
    by_name = {name.lower(): value for name, value in tags.items()}
    return _first_time_us([by_name.get(name, "") for name in _VIDEO_DATE_TAGS])


def photo_taken_us(exif: Mapping[int, object]) -> int | None:
    """Return when a photo was taken, from the camera's directory in its EXIF."""
    texts = []
    for time_tag, zone_tag in _EXIF_DATE_TAGS:
        day, _, time = _exif_text(exif.get(time_tag)).partition(" ")
        local_time = f"{day.replace(':', '-')}T{time}"
        texts += [local_time + _exif_text(exif.get(zone_tag)), local_time]  # a zone may be junk
    return _first_time_us(texts)


def _exif_text(value: object) -> str:
    text = value.decode("ascii", "replace") if isinstance(value, bytes) else value
    return text.strip("\0 ") if isinstance(text, str) else ""


def _first_time_us(texts: list[str]) -> int | None:
    """Return the first of some texts that is a real time in ISO 8601."""
    for text in texts:
        with suppress(ValueError):
            moment = datetime.fromisoformat(text)
            moment = moment.replace(tzinfo=moment.tzinfo or UTC)
            if moment not in _UNSET_CLOCKS:
                return (moment - _EPOCH) // timedelta(microseconds=1)
    return None
