"""The clock of an MPEG transport or program stream, which may jump.

It jumps where recordings were joined, and a player then goes straight on. It also jumps where a
recorder wrote no frames for a still picture, and a player then holds that picture.
"""

from fractions import Fraction
from typing import BinaryIO

from reelvec.media._pyav_track import VideoPacket

STREAMS = {"mpegts", "mpeg"}  # the demuxers, whose files may also start and stop anywhere
JUMP_SECONDS = 10  # the ffmpeg program's threshold for a discontinuity
_TS_SYNC, _TS_PADDING = 0x47, 0x1FFF
_TS_LAYOUTS = ((188, 0), (192, 4), (204, 0))  # a packet's size, and its sync byte's place
_TS_LOOK_BACK = 1024  # packets


class StreamClock:
    """Takes a stream's packets in order, and closes up the joins between recordings."""

    def __init__(self, file: BinaryIO, demuxer: str, tick: Fraction) -> None:
        self.has_jumped = False
        self.is_unusable = False  # it breaks where no recording can begin
        self._file = file
        self._has_counters = demuxer == "mpegts"
        self._jump = int(JUMP_SECONDS / tick)
        self._shift = 0
        self._previous: VideoPacket | None = None
        self._latest_stamp = 0

    def stamp(self, packet: VideoPacket) -> int | None:
        """Return when the packet's frame is shown."""
        if packet.dts is None:
            return None if packet.pts is None else packet.pts + self._shift
        stamp = packet.dts if packet.pts is None else packet.pts
        previous = self._previous
        if previous is None or previous.dts is None:
            self._latest_stamp = stamp
        elif not 0 <= packet.dts - previous.dts <= self._jump:
            self.has_jumped = True
            if packet.dts < previous.dts or not self._is_pause(previous, packet):
                self.is_unusable |= not packet.is_keyframe
                back = max(previous.dts - packet.dts, self._latest_stamp - stamp)
                self._shift += back + (previous.duration or 1)
                self._latest_stamp = stamp
        self._previous = packet
        self._latest_stamp = max(self._latest_stamp, stamp)
        return stamp + self._shift

    def _is_pause(self, before: VideoPacket, after: VideoPacket) -> bool:
        """Say whether one recording goes on across a jump forward."""
        if self._latest_stamp >= (after.dts or 0):  # a frame from before is shown after it
            return True
        if self._has_counters and after.pos is not None:
            return _counters_run_on(self._file, before.pos or 0, after.pos)
        return not after.is_keyframe


def _counters_run_on(file: BinaryIO, start: int, end: int) -> bool:
    """Say whether no transport packet after byte `start`, up to that at `end`, begins anew."""
    for size, sync in _TS_LAYOUTS:
        first = end - min(end // size, _TS_LOOK_BACK) * size
        file.seek(first)
        data = file.read(end + size - first)[sync:]
        if set(data[::size]) == {_TS_SYNC}:
            break
    else:
        return False
    counters: dict[int, int] = {}
    for offset in range(0, len(data) - 5, size):
        _, high, low, control, adaptation_size, flags = data[offset : offset + 6]
        channel = (high & 0x1F) << 8 | low
        counter = control & 0x0F
        is_marked = control & 0x20 and adaptation_size and flags & 0x80
        has_skipped = (counter - counters.get(channel, counter)) % 16 > 1
        if first + offset > start and channel != _TS_PADDING and (is_marked or has_skipped):
            return False
        counters[channel] = counter
    return True
