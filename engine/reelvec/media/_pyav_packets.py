"""One pass over a video stream's packets, decoding nothing.

Header counts and container durations are wrong for edit lists, long audio tracks and streamed
files, so the timeline comes from the packets themselves.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from av import FFmpegError, Packet, VideoStream
from av.container import Container, InputContainer
from numpy.typing import NDArray

from reelvec.media.limits import MAX_VIDEO_HOURS, MAX_VIDEO_PACKETS, Unreadable
from reelvec.media.sampling import MICROSECONDS, Timeline

# These store each frame's display time. For the others FFmpeg guesses it, and its guesses are
# right only as a set once the codec reorders frames.
_STORE_DISPLAY_TIMES = {"mov", "matroska", "mpegts", "flv"}
_STREAMS = {"mpegts", "mpeg"}  # may start and stop anywhere
_NO_CLOCK = {"h264", "hevc", "obu"}
_CLOCK_JUMP_SECONDS = 10  # the ffmpeg program's threshold for a discontinuity
_FALLBACK_RATE = 25
# Below this a GOP decodes in a fraction of a frame's encoding, and its keyframe is no better a
# sample: moving to MPEG-4's costs as much fidelity as taking a quarter of the frames.
_CHEAP_GOP_PIXELS = 20_000_000
_BLOCK = 4096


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


def demuxer_name(container: Container) -> str:
    return container.format.name.partition(",")[0]


def packets(container: InputContainer, stream: VideoStream) -> "Iterator[Packet[VideoStream]]":
    """Yield the packets that hold data: to a decoder, an empty one means the end."""
    return (packet for packet in container.demux(stream) if packet.size)


def scan(
    container: InputContainer,
    stream: VideoStream,
    every: "Iterable[Packet[VideoStream]]",
    beat: Callable[[], None],
) -> PacketTable:
    demuxer = demuxer_name(container)
    tick = stream.time_base or Fraction(1, _FALLBACK_RATE)
    jump = int(_CLOCK_JUMP_SECONDS / tick)
    stamps, offsets, keyframes, hidden = array("q"), array("q"), array("q"), array("q")
    counted = demuxer in _NO_CLOCK
    cut_short, last_dts, last_stamp, last_hold = False, None, None, 0
    for number, packet in enumerate(every):
        beat()
        if number == MAX_VIDEO_PACKETS:
            raise Unreadable(f"the video is past the limit of {MAX_VIDEO_PACKETS:,} frames")
        stamp, dts, cut_short = packet.pts, packet.dts, packet.is_corrupt
        if demuxer in _STREAMS and dts is not None:
            counted |= last_dts is not None and not 0 <= dts - last_dts <= jump
            last_dts = dts
        if stamp is None:
            stamp = dts
        if stamp is None:
            counted, stamp = True, 0
        stamps.append(stamp)
        if packet.is_keyframe:
            keyframes.append(number)
            offsets.append(packet.pos or 0)
        if packet.is_discard:  # cut away by an edit list, yet needed to decode what follows
            hidden.append(number)
        elif last_stamp is None or stamp > last_stamp:
            last_stamp, last_hold = stamp, packet.duration or 0
    if cut_short and demuxer not in _STREAMS:
        raise Unreadable("the file is truncated: it ends inside a frame")

    table = np.frombuffer(stamps, np.int64)
    visible = np.ones(len(table), bool)
    visible[np.frombuffer(hidden, np.int64)] = False
    if demuxer in _STREAMS and keyframes:  # a capture that starts inside a GOP
        visible[: keyframes[0]] = False
        if not counted:
            visible &= table >= table[keyframes[0]]
    if not visible.any():
        raise Unreadable("the video stream has no frames")
    # From here on no array is made that is not kept: a long video's would stay in the heap.
    shown = np.argsort(table, kind="stable").astype(np.int32)
    if not visible.all():
        shown = shown[visible[shown]]
    ticks = table[shown]
    if not counted and _skipped_a_stretch(container, stream, ticks, int(1 / tick)):
        raise Unreadable("the video is damaged: frames that its index lists cannot be read")
    rate = stream.guessed_rate or stream.average_rate or _FALLBACK_RATE
    if counted or (len(ticks) > 1 and ticks[0] == ticks[-1]):
        counted, table, tick, last_hold = True, np.arange(len(table)), 1 / Fraction(rate), 1
        shown.sort()
        ticks = table[shown]
    distinct = np.append(True, ticks[1:] != ticks[:-1])
    if not distinct.all():
        shown, ticks = shown[distinct], ticks[distinct]
    if not last_hold:
        last_hold = int(ticks[-1] - ticks[-2]) if len(ticks) > 1 else round(1 / (rate * tick))
    seconds = (int(ticks[-1]) - int(ticks[0]) + max(last_hold, 0)) * tick
    if seconds > MAX_VIDEO_HOURS * 3600:
        raise Unreadable(f"its timestamps span more than the limit of {MAX_VIDEO_HOURS} hours")
    times_us, origin = ticks, int(ticks[0])
    for block in np.split(times_us, range(_BLOCK, len(times_us), _BLOCK)):
        block[:] = np.rint((block - origin) * float(tick * MICROSECONDS))
    in_order = demuxer in _STORE_DISPLAY_TIMES or not stream.codec_context.has_b_frames
    keys = np.frombuffer(keyframes, np.int64)
    plannable = in_order and not counted and bool(distinct.all())
    is_costly = len(table) * stream.width * stream.height > _CHEAP_GOP_PIXELS * len(keys)
    starts = table[keys[visible[keys] & (plannable and is_costly)]]
    keys_us = np.rint((starts - origin) * float(tick * MICROSECONDS))
    return PacketTable(
        stamps=table,
        keyframes=keys,
        offsets=np.frombuffer(offsets, np.int64),
        shown=shown,
        timeline=Timeline(
            times_us, round(seconds * MICROSECONDS), np.sort(keys_us).astype(np.int64)
        ),
        tick=tick,
        counted=counted,
        plannable=plannable,
    )


def _skipped_a_stretch(
    container: InputContainer, stream: VideoStream, stamps: NDArray[np.int64], second: int
) -> bool:
    """Say whether the file's index has a frame over a second away from all the rising `stamps`.

    These two demuxers pass over damage in silence. AVI then closes the gap, and so ends early.
    """
    demuxer = demuxer_name(container)
    if demuxer == "avi":
        entries = stream.index_entries
        return len(entries) > len(stamps) and entries[-1].timestamp > stamps[-1] + second
    if demuxer != "matroska" or np.diff(stamps).max(initial=0) <= 2 * second:
        return False
    with suppress(FFmpegError):
        container.seek(int(stamps[0]), stream=stream)  # the index is read on the first seek
    listed = np.array([entry.timestamp for entry in stream.index_entries], np.int64)
    listed = listed[(stamps[0] < listed) & (listed < stamps[-1])]
    nearby = np.searchsorted(stamps, listed + second) - np.searchsorted(stamps, listed - second)
    return not nearby.all()
