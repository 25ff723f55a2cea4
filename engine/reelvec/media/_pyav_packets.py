"""One pass over a video stream's packets, decoding nothing.

Header counts and container durations are wrong for edit lists, long audio tracks and streamed
files, so the timeline comes from the packets themselves.
"""

from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from typing import BinaryIO

import numpy as np
from av import FFmpegError
from numpy.typing import NDArray

from reelvec.media import MAX_VIDEO_HOURS, MAX_VIDEO_PACKETS, Unreadable
from reelvec.media._pyav_clock import STREAMS, StreamClock
from reelvec.media._pyav_excerpt import Excerpt
from reelvec.media._pyav_track import Track, VideoPacket
from reelvec.media.sampling import MICROSECONDS, Timeline

# These store each frame's display time. For the others FFmpeg guesses it, and its guesses are
# right only as a set once the codec reorders frames.
_STORE_DISPLAY_TIMES = {"mov", "matroska", "mpegts", "flv"}
_NO_CLOCK = {"h264", "hevc", "vvc", "av1", "obu"}
_FALLBACK_RATE = 25
_PROGRESSIVE = 1  # FFmpeg's higher field orders are the interlaced ones
# Below this a GOP decodes in a fraction of a frame's encoding, and its keyframe is no better a
# sample: moving to MPEG-4's costs as much fidelity as taking a quarter of the frames.
_CHEAP_GOP_PIXELS = 20_000_000
_BLOCK = 4096
_NO_FRAMES = "the video stream has no frames"


@dataclass(frozen=True)
class PacketTable:
    """A packet's number is its place in decode order. The table takes 20 bytes for each."""

    stamps: NDArray[np.int64]  # display timestamp by packet number, in `tick` units
    keyframes: NDArray[np.int64]  # packet numbers
    offsets: NDArray[np.int64]  # the keyframes' byte positions, to check where a seek landed
    shown: NDArray[np.int32]  # packet number by timeline frame
    timeline: Timeline
    tick: Fraction  # seconds
    counted: bool  # the file's clock is unusable, and `stamps` counts frames
    plannable: bool  # a packet's stamp is that of the frame which it decodes to
    restamped: bool  # `stamps` are not the packets' own
    retimed: bool  # the times differ from those of the readers' first revision


def scan(
    track: Track,
    file: BinaryIO,
    every: Iterator[VideoPacket],
    beat: Callable[[], None],
    excerpt: Excerpt | None = None,
) -> PacketTable:
    """`every` yields the packets of the whole track, or those of `excerpt`."""
    demuxer, stream = track.demuxer, track.stream
    tick = stream.time_base or Fraction(1, _FALLBACK_RATE)
    clock = StreamClock(file, demuxer, tick)
    is_stream = demuxer in STREAMS
    first = next(every, None)
    if first is None:
        raise Unreadable(_NO_FRAMES)
    stamps, offsets, keyframes, hidden = array("q"), array("q"), array("q"), array("q")
    counted = demuxer in _NO_CLOCK
    cut_short, last_stamp, last_hold = False, None, 0
    for number, packet in enumerate(chain([first], every)):
        beat()
        if number == MAX_VIDEO_PACKETS:
            raise Unreadable(f"the video is past the limit of {MAX_VIDEO_PACKETS:,} frames")
        cut_short = packet.is_corrupt
        stamp = clock.stamp(packet) if is_stream else packet.pts
        if stamp is None:
            stamp = packet.dts
        if stamp is None:
            counted, stamp = True, 0
        stamps.append(stamp)
        if packet.is_keyframe:
            if demuxer == "mov" and packet.has_sidedata("encryption_info"):
                raise Unreadable("the video is encrypted")  # its frames would decode to noise
            keyframes.append(number)
            offsets.append(packet.pos or 0)
        if packet.is_discard:  # cut away by an edit list, yet needed to decode what follows
            hidden.append(number)
        elif last_stamp is None or stamp > last_stamp:
            last_stamp, last_hold = stamp, packet.duration or 0
    counted |= clock.is_unusable
    if cut_short and not is_stream:
        raise Unreadable("the file is truncated: it ends inside a frame")

    table = np.frombuffer(stamps, np.int64)
    visible = np.ones(len(table), bool)
    visible[np.frombuffer(hidden, np.int64)] = False
    starts_blind = bool(keyframes) and _starts_inside_gop(track, first)
    retimed = starts_blind and not is_stream
    if keyframes and (starts_blind or is_stream or (excerpt and excerpt.entry is not None)):
        visible[: keyframes[0]] = False
        if not counted:
            visible &= table >= table[keyframes[0]]
    if not visible.any():
        raise Unreadable(_NO_FRAMES)
    # From here on no array is made that is not kept: a long video's would stay in the heap.
    shown = np.argsort(table, kind="stable").astype(np.int32)
    if not visible.all():
        shown = shown[visible[shown]]
    ticks = table[shown]
    if not counted and not excerpt and _skipped_a_stretch(track, ticks, int(1 / tick)):
        raise Unreadable("the video is damaged: frames that its index lists cannot be read")
    rate = stream.guessed_rate or stream.average_rate or _FALLBACK_RATE
    if demuxer == "h264" and stream.codec_context.field_order > _PROGRESSIVE and first.duration:
        rate = 1 / (first.duration * tick)  # each field may be a packet
    if counted or (len(ticks) > 1 and ticks[0] == ticks[-1]):
        counted, table, tick, last_hold = True, np.arange(len(table)), 1 / Fraction(rate), 1
        shown.sort()
        ticks = table[shown]
    distinct = np.append(True, ticks[1:] != ticks[:-1])
    if not distinct.all():
        shown, ticks = shown[distinct], ticks[distinct]
    if not last_hold:
        last_hold = int(ticks[-1] - ticks[-2]) if len(ticks) > 1 else round(1 / (rate * tick))
    origin = excerpt.origin if excerpt and not counted else int(ticks[0])
    seconds = (int(ticks[-1]) - origin + max(last_hold, 0)) * tick
    if seconds > MAX_VIDEO_HOURS * 3600:
        raise Unreadable(f"its timestamps span more than the limit of {MAX_VIDEO_HOURS} hours")
    times_us = ticks
    for block in np.split(times_us, range(_BLOCK, len(times_us), _BLOCK)):
        block[:] = np.rint((block - origin) * float(tick * MICROSECONDS))
    if clock.has_jumped and not counted:
        retimed = not _is_even(times_us, seconds, Fraction(rate))
    in_order = demuxer in _STORE_DISPLAY_TIMES or not stream.codec_context.has_b_frames
    keys = np.frombuffer(keyframes, np.int64)
    plannable = in_order and not counted and bool(distinct.all())
    is_costly = len(table) * stream.width * stream.height > _CHEAP_GOP_PIXELS * len(keys)
    starts = table[keys[visible[keys] & (plannable and is_costly)]]
    keyframes_us = np.rint((starts - origin) * float(tick * MICROSECONDS))
    return PacketTable(
        stamps=table,
        keyframes=keys,
        offsets=np.frombuffer(offsets, np.int64),
        shown=shown,
        timeline=Timeline(
            times_us, round(seconds * MICROSECONDS), np.sort(keyframes_us).astype(np.int64)
        ),
        tick=tick,
        counted=counted,
        plannable=plannable,
        restamped=counted or clock.has_jumped,
        retimed=retimed,
    )


def _starts_inside_gop(track: Track, first: VideoPacket) -> bool:
    """Captures and recorders' exports may begin with frames that cannot be decoded."""
    if first.is_keyframe or first.is_discard:  # a discarded packet gives no frame to judge by
        return False
    return track.keyframe_in(first) is None


def _is_even(times_us: NDArray[np.int64], seconds: Fraction, rate: Fraction) -> bool:
    """Say whether counting the frames would give the same times."""
    counted_us = np.rint(np.arange(len(times_us)) * float(MICROSECONDS / rate))
    return seconds * rate == len(times_us) and np.array_equal(times_us, counted_us)


def _skipped_a_stretch(track: Track, stamps: NDArray[np.int64], second: int) -> bool:
    """Say whether the file's index has a frame over a second away from all the rising `stamps`.

    These two demuxers pass over damage in silence. AVI then closes the gap, and so ends early.
    """
    demuxer, stream = track.demuxer, track.stream
    if demuxer == "avi":
        entries = stream.index_entries
        return len(entries) > len(stamps) and entries[-1].timestamp > stamps[-1] + second
    if demuxer != "matroska" or np.diff(stamps).max(initial=0) <= 2 * second:
        return False
    with suppress(FFmpegError):
        track.container.seek(int(stamps[0]), stream=stream)  # the index is read on the first seek
    listed = np.array([entry.timestamp for entry in stream.index_entries], np.int64)
    listed = listed[(stamps[0] < listed) & (listed < stamps[-1])]
    nearby = np.searchsorted(stamps, listed + second) - np.searchsorted(stamps, listed - second)
    return not nearby.all()
