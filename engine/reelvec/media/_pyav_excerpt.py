"""Find the packets that show a short stretch of a video, without reading the rest of the file."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import dropwhile, islice

from reelvec.media._pyav_clock import JUMP_SECONDS, STREAMS
from reelvec.media._pyav_track import Track, VideoPacket

_INDEXED = {"mov", "matroska", "avi", "flv", "asf", "mxf", "dv", "nut"}
_OVERRUN_PACKETS = 40  # a frame is stored at most 16 frames late, and each field may be a packet
_LEAD_SECONDS = 0.2  # deinterlacing looks at the frame before
_FIRST_STRIDE_BYTES, _LEAST_STRIDE_BYTES = 1 << 16, 1 << 12


@dataclass(frozen=True)
class Excerpt:
    """Stamps are in the stream's time base."""

    origin: int  # the stamp of the whole video's first frame
    end: float
    entry: int | None  # where to seek: a stamp, or in `STREAMS` a byte. None is the file's start.

    def packets(self, track: Track) -> Iterator[VideoPacket]:
        """Yield its packets. Without an `entry`, the track must have just been opened."""
        rest = track.packets() if self.entry is None else _enter(track, self.entry)
        return _until(rest, self.end)


def has_excerpts(track: Track) -> bool:
    if track.has_separate_alpha:  # whose keyframes need not lie where the picture's do
        return False
    return track.demuxer in _INDEXED | STREAMS and bool(track.stream.time_base)


def find_excerpt(
    track: Track, origin: int, start_seconds: float, end_seconds: float, beat: Callable[[], None]
) -> Excerpt | None:
    """Return None if only a scan from the file's start can tell where these seconds are."""
    second = float(1 / (track.stream.time_base or 1))
    start = origin + round((start_seconds - _LEAD_SECONDS) * second)
    end = origin + round(end_seconds * second)
    entries: Iterable[int] | None
    if track.demuxer in STREAMS:
        entries = _bytes_before(track, origin, start, round(JUMP_SECONDS * second), beat)
    else:
        backed_off = (start - round((4**attempt - 1) * second) for attempt in range(8))
        entries = [stamp for stamp in backed_off if stamp > origin]
    if entries is None:
        return None
    for entry in entries:
        beat()
        first = next(_enter(track, entry), None)
        if first is not None and _stamp(first) <= start and track.keyframe_in(first):
            return Excerpt(origin, end, entry)
    return Excerpt(origin, end, None)


def _until(packets: Iterator[VideoPacket], end: float) -> Iterator[VideoPacket]:
    """Stop once a keyframe, and every frame that is shown up to the stamp `end`, have come."""
    has_keyframe = False
    for packet in packets:
        yield packet
        has_keyframe |= packet.is_keyframe
        if has_keyframe and not packet.is_discard and _stamp(packet) > end:
            break
    yield from islice(packets, _OVERRUN_PACKETS)


def _enter(track: Track, entry: int) -> Iterator[VideoPacket]:
    """Return the packets from the first keyframe that a seek comes to."""
    by_byte = track.demuxer in STREAMS
    track.container.seek(entry, stream=track.stream, unsupported_byte_offset=by_byte)
    packets = islice(track.packets(), int(by_byte), None)  # the first may lack its start
    return dropwhile(lambda packet: not packet.is_keyframe, packets)


def _bytes_before(
    track: Track, origin: int, target: int, jump: int, beat: Callable[[], None]
) -> Iterable[int] | None:
    """Return byte positions that lie before the stamp `target`, the nearest first.

    A stream has no index, and its clock may start again anywhere. So this walks from the start in
    strides too short to hide a jump, and returns None if it meets one.
    """
    positions = [0]
    stride = _FIRST_STRIDE_BYTES
    stamp = origin - jump // 4  # a frame is decoded a little before it is shown
    while stride >= _LEAST_STRIDE_BYTES:
        beat()
        reached = _clock_at(track, positions[-1] + stride)
        if reached is None or reached - stamp > jump:
            stride //= 2
            if reached is None and target - stamp <= jump:
                return positions[:0:-1]
        elif reached < stamp:
            return None
        elif reached > target:
            return positions[:0:-1]
        else:
            positions.append(positions[-1] + stride)
            stride = round(stride * min(2, 0.8 * jump / max(reached - stamp, 1)))
            stamp = reached
    return None


def _clock_at(track: Track, position: int) -> int | None:
    track.container.seek(position, stream=track.stream, unsupported_byte_offset=True)
    return next((packet.dts for packet in track.packets() if packet.dts is not None), None)


def _stamp(packet: VideoPacket) -> int:
    return (packet.dts or 0) if packet.pts is None else packet.pts
