"""Makes a table of a video's packets, decoding nothing, and reads the packets by their numbers.

Header counts and container durations are wrong for edit lists, long audio tracks and streamed
files, so the timeline comes from one pass over the packets themselves. A packet's *number* is its
place in decode order, and its *stamp* is the time at which its frame is shown, in ticks.
"""

import math
import os
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, islice
from typing import BinaryIO

import numpy as np
from av import FFmpegError
from numpy.typing import NDArray

from reelvec.media import MAX_VIDEO_HOURS, MAX_VIDEO_PACKETS, Heartbeat, Unreadable
from reelvec.media.sampling import MICROSECONDS, Timeline
from reelvec.media.video.track import (
    MPEG_STREAMS,
    Excerpt,
    StreamClock,
    Track,
    VideoPacket,
    allows_excerpts,
    as_fraction,
    find_excerpt,
)

_SEEKABLE_DEMUXERS = {"mov", "matroska", "avi"}
_MAX_PACKETS_TO_READ_PAST = 64  # reading up to this many is as cheap as a seek
_MAX_HELD_BYTES = 16 << 20
_MAX_HELD_PACKETS = 4096
_MIN_BYTES_FOR_EXCERPT = 1 << 20  # a smaller file is scanned as fast as it is searched

# These store each frame's display time. For the others FFmpeg guesses it, and its guesses are
# right only as a set once the codec reorders frames.
_DEMUXERS_WITH_DISPLAY_TIMES = {"mov", "matroska", "mpegts", "flv"}
_DEMUXERS_WITHOUT_CLOCK = {"h264", "hevc", "vvc", "av1", "obu"}
_FALLBACK_RATE = 25
_PROGRESSIVE = 1  # FFmpeg's higher field orders are the interlaced ones
# Below this a GOP decodes in a fraction of a frame's encoding, and its keyframe is no better a
# sample: moving to MPEG-4's costs as much fidelity as taking a quarter of the frames.
_CHEAP_GOP_PIXELS = 20_000_000
_CONVERSION_BLOCK = 4096  # stamps
_NO_FRAMES = "the video stream has no frames"


@dataclass(frozen=True)
class PacketTable:
    """When each packet of a video is shown, and where decoding may start. 20 bytes a packet."""

    stamps: NDArray[np.int64]  # by packet number
    keyframes: NDArray[np.int64]  # packet numbers
    offsets: NDArray[np.int64]  # the keyframes' byte positions, to check where a seek landed
    shown: NDArray[np.int32]  # the packet number of each frame of `timeline`
    timeline: Timeline
    tick: Fraction  # in seconds
    counted: bool  # the file's clock is unusable, and `stamps` counts frames
    plannable: bool  # a packet's stamp is that of the frame which it decodes to
    restamped: bool  # `stamps` are not the packets' own
    retimed: bool  # the times differ from those of the readers' first revision


class PacketReader:
    """A position in a video's packets, which can be moved to any packet number.

    It moves by reading on, by seeking, or by opening the file again, which replaces `track`. The
    packets of a small file or an excerpt are held in memory, which saves reading them twice.
    """

    def __init__(self, path: str, file: BinaryIO, beat: Heartbeat) -> None:
        self._path = path
        self._file = file
        self._beat = beat
        self._file_bytes = file.seek(0, os.SEEK_END)
        self._excerpt: Excerpt | None = None
        self._table: PacketTable | None = None
        self._held: list[VideoPacket] = []  # all packets, or none
        self._remaining: Iterator[VideoPacket] = iter(())
        self._decoder_options: dict[str, str] = {}
        self._open()

    @property
    def table(self) -> PacketTable:
        """The table, for which the packets are scanned when it is first asked for."""
        if self._table is None:
            may_hold = self._excerpt is not None or self._file_bytes <= _MAX_HELD_BYTES
            held = _take_packets_to_hold(self._remaining) if may_hold else []
            self._table = self._scan(chain(held, self._remaining), self._excerpt)
            self._next_number = len(self._table.stamps)
            self._held = held if len(held) == len(self._table.stamps) else []
        return self._table

    def scan(self, reached: Callable[[int], None]) -> PacketTable:
        """Make the table, and give `reached` each packet's byte position as it is read."""

        def reported(packet: VideoPacket) -> VideoPacket:
            reached(packet.pos or 0)
            return packet

        self._remaining = map(reported, self._remaining)
        return self.table

    def add_decoder_options(self, options: dict[str, str]) -> None:
        """Set FFmpeg's options for each decoder that has yet to take its first packet."""
        self._decoder_options |= options
        self.track.decoder.options |= options

    def narrow(self, start_seconds: float, end_seconds: float) -> None:
        """Limit the table and all reading to the packets around this stretch, if possible."""
        if self._file_bytes < _MIN_BYTES_FOR_EXCERPT or not allows_excerpts(self.track):
            return
        with suppress(FFmpegError, Unreadable):  # the whole scan names any real fault
            self._excerpt = self._find_excerpt(start_seconds, end_seconds)
            if self._excerpt:
                if self._excerpt.entry is None:
                    self.reopen()
                self._remaining = self._excerpt.packets(self.track)
                if not self.table.restamped:
                    return
        self._excerpt = None
        self._table = None
        self._held = []
        self.reopen()

    def go_to(self, number: int) -> None:
        """Make this packet the next one."""
        if self._held:
            self._remaining = iter(self._held[number:])
            self._next_number = number
            return
        distance = number - self._next_number
        is_just_ahead = 0 <= distance <= _MAX_PACKETS_TO_READ_PAST
        if not is_just_ahead and self.track.demuxer in _SEEKABLE_DEMUXERS:
            if not self._seek_before(number):
                self.reopen()
        elif distance < 0:
            self.reopen()
        for _ in islice(self._remaining, number - self._next_number):
            self._beat()
        self._next_number = number

    def read_through(self, last: int) -> Iterator[tuple[int, VideoPacket]]:
        """Yield the next packets with their numbers, up to and including packet `last`."""
        numbers = range(self._next_number, last + 1)
        for number, packet in zip(numbers, self._remaining, strict=False):
            self._next_number = number + 1
            yield number, packet

    def read_all(self, needs_new_decoder: bool) -> Iterator[VideoPacket]:
        """Return every packet, from the first on. With `needs_new_decoder`, reopen the file."""
        packet_count = len(self.table.stamps)
        if self._held and not needs_new_decoder:
            self.go_to(0)
        else:
            self._held = []  # they belong to the container that is closed now
            self.reopen()
        self._next_number = packet_count
        return self._remaining

    def reopen(self) -> None:
        """Go back to the first packet, with a new container and a new decoder."""
        self.track.close()
        self._open()

    def _open(self) -> None:
        self.track = Track(self._path)
        self.track.decoder.options |= self._decoder_options
        excerpt = self._excerpt
        self._remaining = excerpt.packets(self.track) if excerpt else self.track.packets()
        self._next_number = 0

    def _seek_before(self, number: int) -> bool:
        """Seek to a keyframe at or before a packet. Say whether the table knows where it landed."""
        table = self.table
        try:
            self.track.container.seek(int(table.stamps[number]), stream=self.track.stream)
            following = self.track.packets()
            landed = next(following)
        except (FFmpegError, StopIteration):
            return False
        is_at_position = table.offsets == (landed.pos or 0)
        candidates = table.keyframes[is_at_position & (table.keyframes <= number)]
        matches = candidates[table.stamps[candidates] == landed.pts]
        if len(matches) != 1:
            return False
        self._remaining = chain([landed], following)
        self._next_number = int(matches[0])
        return True

    def _find_excerpt(self, start_seconds: float, end_seconds: float) -> Excerpt | None:
        """Learn the first frame's stamp from the file's opening, and then look for the stretch."""
        opening = Excerpt(origin=0, end=-math.inf, entry=None)
        table = self._scan(opening.packets(self.track), opening)
        if table.restamped:
            return None
        origin = int(table.stamps[table.shown[0]])
        return find_excerpt(self.track, origin, start_seconds, end_seconds, self._beat)

    def _scan(self, packets: Iterator[VideoPacket], excerpt: Excerpt | None) -> PacketTable:
        return _PacketScan(self.track, self._file, packets, self._beat, excerpt).make_table()


def _take_packets_to_hold(packets: Iterator[VideoPacket]) -> list[VideoPacket]:
    held = []
    held_bytes = 0
    for packet in islice(packets, _MAX_HELD_PACKETS):
        held.append(packet)
        held_bytes += packet.size
        if held_bytes > _MAX_HELD_BYTES:
            break
    return held


class _PacketScan:
    """One pass over the packets of a whole track, or of an excerpt, and the steps to its table."""

    def __init__(
        self,
        track: Track,
        file: BinaryIO,
        packets: Iterator[VideoPacket],
        beat: Heartbeat,
        excerpt: Excerpt | None,
    ) -> None:
        first_packet = next(packets, None)
        if first_packet is None:
            raise Unreadable(_NO_FRAMES)
        self._first_packet = first_packet
        self._track = track
        self._excerpt = excerpt
        self._is_mpeg_stream = track.demuxer in MPEG_STREAMS
        self._tick = as_fraction(track.stream.time_base or Fraction(1, _FALLBACK_RATE))
        self._clock = StreamClock(file, track.demuxer, self._tick)
        self._counted = track.demuxer in _DEMUXERS_WITHOUT_CLOCK
        self._last_duration = 0  # in ticks, of the frame that is shown last
        self._read(chain([first_packet], packets), beat)

    def _read(self, packets: Iterator[VideoPacket], beat: Heartbeat) -> None:
        """Note each packet's stamp, and which packets are keyframes or are hidden."""
        stamps = array("q")
        keyframes = array("q")
        offsets = array("q")
        hidden = array("q")
        latest_stamp = None
        for number, packet in enumerate(packets):
            beat()
            if number == MAX_VIDEO_PACKETS:
                raise Unreadable(f"the video is past the limit of {MAX_VIDEO_PACKETS:,} frames")
            stamp = self._clock.stamp(packet) if self._is_mpeg_stream else packet.pts
            if stamp is None:
                stamp = packet.dts
            if stamp is None:
                self._counted = True
                stamp = 0
            stamps.append(stamp)
            if packet.is_keyframe:
                if self._track.demuxer == "mov" and packet.has_sidedata("encryption_info"):
                    raise Unreadable("the video is encrypted")  # its frames would decode to noise
                keyframes.append(number)
                offsets.append(packet.pos or 0)
            if packet.is_discard:  # cut away by an edit list, yet needed to decode what follows
                hidden.append(number)
            elif latest_stamp is None or stamp > latest_stamp:
                latest_stamp = stamp
                self._last_duration = packet.duration or 0
        if packet.is_corrupt and not self._is_mpeg_stream:
            raise Unreadable("the file is truncated: it ends inside a frame")
        self._counted |= self._clock.is_unusable
        self._stamps = np.frombuffer(stamps, np.int64)
        self._keyframes = np.frombuffer(keyframes, np.int64)
        self._offsets = np.frombuffer(offsets, np.int64)
        self._hidden = np.frombuffer(hidden, np.int64)

    def make_table(self) -> PacketTable:
        """Put the frames in display order, and work out their times."""
        starts_inside_gop = self._starts_inside_gop()
        visible = self._visible_packets(starts_inside_gop)
        # From here on no array is made that is not kept: a long video's would stay in the heap.
        shown = np.argsort(self._stamps, kind="stable").astype(np.int32)
        if not visible.all():
            shown = shown[visible[shown]]
        shown_stamps = self._stamps[shown]
        if not self._counted and not self._excerpt and self._skipped_a_stretch(shown_stamps):
            raise Unreadable("the video is damaged: frames that its index lists cannot be read")

        rate = self._frame_rate()
        clock_stands_still = len(shown) > 1 and shown_stamps[0] == shown_stamps[-1]
        if self._counted or clock_stands_still:
            self._count_frames(rate)
            shown.sort()
            shown_stamps = self._stamps[shown]
        is_new_stamp = np.append(True, shown_stamps[1:] != shown_stamps[:-1])
        are_stamps_distinct = bool(is_new_stamp.all())
        if not are_stamps_distinct:
            shown = shown[is_new_stamp]
            shown_stamps = shown_stamps[is_new_stamp]

        excerpt = self._excerpt
        origin = excerpt.origin if excerpt and not self._counted else int(shown_stamps[0])
        seconds = self._duration_seconds(shown_stamps, origin, rate)
        times_us = self._to_microseconds_in_place(shown_stamps, origin)
        if self._clock.has_jumped and not self._counted:
            retimed = not _counting_gives(times_us, seconds, rate)
        else:
            retimed = starts_inside_gop and not self._is_mpeg_stream

        plannable = self._has_display_times() and not self._counted and are_stamps_distinct
        keyframes_us = np.empty(0, np.int64)
        if plannable and self._has_costly_gops():
            keyframe_stamps = self._stamps[self._keyframes[visible[self._keyframes]]]
            keyframes_us = np.sort(self._to_microseconds_in_place(keyframe_stamps, origin))
        return PacketTable(
            stamps=self._stamps,
            keyframes=self._keyframes,
            offsets=self._offsets,
            shown=shown,
            timeline=Timeline(times_us, round(seconds * MICROSECONDS), keyframes_us),
            tick=self._tick,
            counted=self._counted,
            plannable=plannable,
            restamped=self._counted or self._clock.has_jumped,
            retimed=retimed,
        )

    def _starts_inside_gop(self) -> bool:
        """Say whether the first frames cannot be decoded, as in captures and recorders' exports."""
        first = self._first_packet
        # A discarded packet gives no frame to judge by.
        if len(self._keyframes) == 0 or first.is_keyframe or first.is_discard:
            return False
        return self._track.decode_keyframe(first) is None

    def _visible_packets(self, starts_inside_gop: bool) -> NDArray[np.bool_]:
        """Return, for each packet, whether a player shows its frame."""
        visible = np.ones(len(self._stamps), bool)
        visible[self._hidden] = False
        was_entered = self._excerpt is not None and self._excerpt.entry is not None
        starts_at_keyframe = starts_inside_gop or self._is_mpeg_stream or was_entered
        if starts_at_keyframe and len(self._keyframes) > 0:
            first_keyframe = self._keyframes[0]
            visible[:first_keyframe] = False
            if not self._counted:
                visible &= self._stamps >= self._stamps[first_keyframe]
        if not visible.any():
            raise Unreadable(_NO_FRAMES)
        return visible

    def _skipped_a_stretch(self, shown_stamps: NDArray[np.int64]) -> bool:
        """Say whether the file's index has a frame over a second away from all that were read.

        These two demuxers pass over damage in silence. AVI then closes the gap, and so ends early.
        """
        stream = self._track.stream
        second = int(1 / self._tick)
        first = shown_stamps[0]
        last = shown_stamps[-1]
        if self._track.demuxer == "avi":
            entries = stream.index_entries
            return len(entries) > len(shown_stamps) and entries[-1].timestamp > last + second
        if self._track.demuxer != "matroska" or np.diff(shown_stamps).max(initial=0) <= 2 * second:
            return False
        with suppress(FFmpegError):
            self._track.container.seek(int(first), stream=stream)  # the first seek reads the index
        listed = np.array([entry.timestamp for entry in stream.index_entries], np.int64)
        listed = listed[(first < listed) & (listed < last)]
        frames_before = np.searchsorted(shown_stamps, listed - second)
        frames_near = np.searchsorted(shown_stamps, listed + second) - frames_before
        return not frames_near.all()

    def _frame_rate(self) -> Fraction:
        """Return how many packets a second the stream says that it has."""
        stream = self._track.stream
        duration = self._first_packet.duration
        is_raw_h264 = self._track.demuxer == "h264"
        if is_raw_h264 and stream.codec_context.field_order > _PROGRESSIVE and duration:
            return 1 / (duration * self._tick)  # each field may be a packet
        return as_fraction(stream.guessed_rate or stream.average_rate or _FALLBACK_RATE)

    def _count_frames(self, rate: Fraction) -> None:
        """Replace the file's clock by one that ticks once for each packet."""
        self._counted = True
        self._stamps = np.arange(len(self._stamps))
        self._tick = 1 / rate
        self._last_duration = 1

    def _duration_seconds(
        self, shown_stamps: NDArray[np.int64], origin: int, rate: Fraction
    ) -> Fraction:
        """Return the time from `origin` until the last frame leaves the screen."""
        if self._last_duration:
            last_duration = self._last_duration
        elif len(shown_stamps) > 1:
            last_duration = int(shown_stamps[-1] - shown_stamps[-2])
        else:
            last_duration = round(1 / (rate * self._tick))
        seconds = (int(shown_stamps[-1]) - origin + max(last_duration, 0)) * self._tick
        if seconds > MAX_VIDEO_HOURS * 3600:
            raise Unreadable(f"its timestamps span more than the limit of {MAX_VIDEO_HOURS} hours")
        return seconds

    def _to_microseconds_in_place(
        self, stamps: NDArray[np.int64], origin: int
    ) -> NDArray[np.int64]:
        tick_us = float(self._tick * MICROSECONDS)
        for start in range(0, len(stamps), _CONVERSION_BLOCK):
            block = stamps[start : start + _CONVERSION_BLOCK]
            block[:] = np.rint((block - origin) * tick_us)
        return stamps

    def _has_display_times(self) -> bool:
        reorders_frames = self._track.stream.codec_context.has_b_frames
        return self._track.demuxer in _DEMUXERS_WITH_DISPLAY_TIMES or not reorders_frames

    def _has_costly_gops(self) -> bool:
        decoder = self._track.stream.codec_context
        pixels = len(self._stamps) * decoder.width * decoder.height
        return pixels > _CHEAP_GOP_PIXELS * len(self._keyframes)


def _counting_gives(times_us: NDArray[np.int64], seconds: Fraction, rate: Fraction) -> bool:
    """Say whether counting the frames at this rate would give the same times and duration."""
    counted_us = np.rint(np.arange(len(times_us)) * float(MICROSECONDS / rate))
    return seconds * rate == len(times_us) and np.array_equal(times_us, counted_us)
