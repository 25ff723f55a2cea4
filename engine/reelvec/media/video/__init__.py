"""Reads video through PyAV, and decodes no more of it than the wanted frames need.

One pass over the packets, with no decoding, gives a `PacketTable` (see `packets`). From that table
`plan_runs` finds the start of each GOP that holds a wanted frame. `Video` then tries three ways to
get the frames, and each takes over from the first frame that the last one did not give:

1. The planned decode, which checks every frame against the table.
2. If the video proves to be interlaced, a plan that also holds the frames beside the wanted ones.
3. If a check fails, or the table allows no plan, a full decode from the file's start.

`track` opens the file with FFmpeg, and `painter` turns a decoded frame into a picture.
"""

import ctypes
import heapq
import math
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from typing import BinaryIO, NamedTuple

import av
import numpy as np
from av import VideoFrame
from numpy.typing import NDArray
from PIL import Image

from reelvec.media import AS_VIEWERS_SHOW, FIRST_REVISION, MAX_VIDEO_PIXELS, Heartbeat, Unreadable
from reelvec.media.containers import check_whole
from reelvec.media.facts import MediaFacts, video_taken_us
from reelvec.media.resizing import Raster
from reelvec.media.sampling import MICROSECONDS, Timeline
from reelvec.media.video.packets import PacketReader, PacketTable
from reelvec.media.video.painter import Deinterlacer, Painter
from reelvec.media.video.track import MPEG_STREAMS, Track, VideoPacket, as_fraction

# Behind these demuxers the codec states the pixels' shape, and may change it at a keyframe.
_CODEC_GIVES_ASPECT = {*MPEG_STREAMS, "h264", "hevc", "mpegvideo"}
_PICTURE_DEMUXERS = ("gif", "mjpeg", "jpeg_pipe")  # of which a file with one frame is a photo
_MAX_REORDERED_FRAMES = 16  # the most that H.264 and HEVC allow
_NEIGHBOUR_PACKETS = 3  # reach the frames on both sides, even if each field is a packet
_MAX_STALE_SECONDS = 1  # for which one frame may stand in for frames that are lost
# How many keyframes `revision` looks at. A broadcast changes between interlaced and progressive.
_INSPECTED_KEYFRAMES = 4
_INSPECTED_BROADCAST_KEYFRAMES = 32
_PIXELS_BETWEEN_TRIMS = 32_000_000  # four 4K frames
_PACKETS_WORTH_A_TRIM = 50_000


class _StampedFrame(NamedTuple):
    """A decoded frame and its display timestamp, in the units of the packet table."""

    stamp: int
    frame: VideoFrame


class _PlanFailed(Exception):
    """The decoder did not return what the packet table promised."""


class _NeedsNeighbours(Exception):
    """The video is interlaced, so a plan must hold the frames beside each wanted one."""


@dataclass
class PacketRun:
    """Packets that are decoded one after the other, given by their numbers."""

    first: int  # a keyframe
    last: int
    wanted: list[int]  # those whose frames are asked for, in display order


def plan_runs(
    stamps: NDArray[np.int64], keyframes: NDArray[np.int64], wanted: Sequence[int]
) -> list[PacketRun]:
    """Return the runs that must be decoded to see the `wanted` packets, which are in display order.

    `stamps` has every packet's display timestamp in decode order, and `keyframes` has the rising
    numbers of the packets where decoding may start.
    """
    runs: list[PacketRun] = []
    for packet in wanted:
        gop = int(np.searchsorted(keyframes, packet, side="right")) - 1
        # In an open GOP, a frame shown before its keyframe also refers to the GOP before.
        while gop >= 0 and stamps[keyframes[gop]] > stamps[packet]:
            gop -= 1
        run = PacketRun(first=int(keyframes[gop]) if gop >= 0 else 0, last=packet, wanted=[packet])
        while runs and run.first <= runs[-1].last:  # join the runs that overlap
            earlier = runs.pop()
            earlier.first = min(earlier.first, run.first)
            earlier.last = max(earlier.last, run.last)
            earlier.wanted += run.wanted
            run = earlier
        runs.append(run)
    return runs


class Video:
    """An open video file. It is a `Media`, which explains the methods that the two share."""

    def __init__(self, path: str, file: BinaryIO, beat: Heartbeat) -> None:
        self.is_interlaced = False  # in any frame that has been decoded so far
        self._beat = beat
        self._has_decoded = False
        self._shown_size: tuple[int, int] | None = None  # of the first frame that was given
        self._last_bad_stamp: int | None = None  # of the latest packet that a full decode refused
        self._pixel_aspects: dict[int, Fraction] = {}  # by keyframe's packet number
        self._packets = PacketReader(path, file, beat)
        try:
            check_whole(file, self.track.demuxer)
            self.painter = Painter.for_track(self.track, file)
            self._deinterlacer = Deinterlacer(self.track.stream)
            if self.track.has_separate_alpha:
                self._read_tags_without_alpha()
        except BaseException:
            self.close()
            raise

    @property
    def track(self) -> Track:
        """The open track. It is replaced whenever the file must be opened again."""
        return self._packets.track

    @property
    def table(self) -> PacketTable:
        return self._packets.table

    @property
    def timeline(self) -> Timeline:
        return self.table.timeline

    def scan(self, reached: Callable[[int], None]) -> None:
        """Make `table` now, and tell `reached` of each byte position that the scan comes to."""
        self._packets.scan(reached)

    def skip_loop_filter(self) -> None:
        """Leave the edges of blocks unsmoothed, which is faster. Call it before any decoding."""
        self._packets.add_decoder_options({"skip_loop_filter": "all"})

    def narrow(self, start_seconds: float, end_seconds: float) -> None:
        self._packets.narrow(start_seconds, end_seconds)

    def pictures(self, times_us: Sequence[int], side: int | None = None) -> Iterator[Image.Image]:
        return (self.painter.paint(frame, side) for frame in self.frames_at(times_us))

    def rasters(self, times_us: Sequence[int], tower_side: int | None = None) -> Iterator[Raster]:
        return map(self.painter.raster, self.frames_at(times_us))

    def revision(self) -> int:
        """Decode a few frames, and look for anything that the first revision showed otherwise."""
        if self.table.retimed:
            return AS_VIEWERS_SHOW
        for frame in self.frames(self._packets_to_inspect()):
            has_alpha = self.track.has_separate_alpha and frame.format.name.startswith("yuva")
            if has_alpha or self.is_interlaced or self.painter.is_revised(frame):
                return AS_VIEWERS_SHOW
        return FIRST_REVISION

    def facts(self) -> MediaFacts:
        stored_size = self.track.decoder.width, self.track.decoder.height
        if self._shown_size is None:  # only a decoded frame says how it is turned
            with suppress(Unreadable, av.FFmpegError):  # later frames may be sound
                next(self.frames([int(self.table.shown[0])]))
        size = self._shown_size or stored_size
        taken_us = video_taken_us(self.track.container.metadata)
        if len(self.table.shown) == 1 and self.track.demuxer in _PICTURE_DEMUXERS:
            return MediaFacts("photo", taken_us, 0, *size)
        return MediaFacts("video", taken_us, int(self.timeline.duration_us), *size)

    def close(self) -> None:
        frame_pixels = self.track.decoder.width * self.track.decoder.height
        self.track.close()
        _HEAP_TRIMMER.count_video(frame_pixels)

    def frames_at(self, times_us: Sequence[int]) -> Iterator[VideoFrame]:
        """Yield the frames that come on screen at these times, as `frames` does."""
        places = np.searchsorted(self.timeline.times_us, times_us)
        return self.frames(self.table.shown[places].tolist())

    def frames(self, wanted: list[int]) -> Iterator[VideoFrame]:
        """Yield the deinterlaced frames of these packets, which come in display order.

        `painter` is ready for each until the next is taken.
        """
        for number, frame in zip(wanted, self._decode(wanted), strict=True):
            if self._pixel_aspects:
                gop = int(self.table.keyframes.searchsorted(number, "right")) - 1
                keyframe = int(self.table.keyframes[max(gop, 0)])
                if keyframe in self._pixel_aspects:
                    self.painter.pixel_aspect = self._pixel_aspects[keyframe]
            self._shown_size = self._shown_size or self.painter.shown_size(frame)
            yield frame

    def _decode(self, wanted: list[int]) -> Iterator[VideoFrame]:
        """Yield the wanted frames by the cheapest of the three ways that works."""
        if len(self.table.stamps) >= _PACKETS_WORTH_A_TRIM:
            _trim_heap()  # of what the scan has freed
        done = 0
        if self.table.plannable:
            for decode in (self._decode_planned, self._decode_planned_with_neighbours):
                try:
                    for frame in decode(wanted[done:]):
                        yield frame
                        done += 1
                except _NeedsNeighbours:
                    continue
                except (_PlanFailed, av.FFmpegError):
                    pass  # the full decode takes over
                break
        if done < len(wanted):
            yield from self._decode_fully(wanted[done:])

    def _decode_planned(self, wanted: list[int]) -> Iterator[VideoFrame]:
        """Decode only the planned runs. Raise `_NeedsNeighbours` at an interlaced frame."""
        for run in plan_runs(self.table.stamps, self.table.keyframes, wanted):
            expected_stamps = deque(self.table.stamps[run.wanted].tolist())
            for stamp, frame in self._checked_frames(run):
                if self._deinterlacer.is_interlaced(frame):
                    self.is_interlaced = True
                    raise _NeedsNeighbours
                if stamp > expected_stamps[0]:
                    raise _PlanFailed
                if stamp == expected_stamps[0]:
                    yield frame
                    expected_stamps.popleft()
                    if not expected_stamps:
                        break
            if expected_stamps:
                raise _PlanFailed

    def _decode_planned_with_neighbours(self, wanted: list[int]) -> Iterator[VideoFrame]:
        """Decode the frames around each wanted one too, which the deinterlacer needs."""
        table = self.table
        shown_stamps = table.stamps[table.shown]
        places = shown_stamps.searchsorted(table.stamps[wanted])  # in display order
        reach = np.arange(-_NEIGHBOUR_PACKETS, _NEIGHBOUR_PACKETS + 1)
        nearby_places = np.unique((places[:, None] + reach).clip(0, len(table.shown) - 1))
        runs = plan_runs(table.stamps, table.keyframes, table.shown[nearby_places].tolist())
        due_places = deque(places.tolist())
        for before, current, after in _with_neighbours(self._wanted_frames(runs)):
            # A frame is on screen for the packet of its second field too.
            place = int(shown_stamps.searchsorted(current.stamp))
            is_one_packet = after is not None and shown_stamps[place + 1] == after.stamp
            last_place = place if is_one_packet else place + 1
            while due_places and place <= due_places[0] <= last_place:
                yield self._deinterlace(before, current, after)
                due_places.popleft()
            if not due_places:
                return
        raise _PlanFailed

    def _wanted_frames(self, runs: list[PacketRun]) -> Iterator[_StampedFrame]:
        for run in runs:
            wanted_stamps = set(self.table.stamps[run.wanted].tolist())
            for stamped in self._checked_frames(run):
                if stamped.stamp in wanted_stamps:
                    yield stamped

    def _checked_frames(self, run: PacketRun) -> Iterator[_StampedFrame]:
        """Yield a run's frames, and raise `_PlanFailed` at one that cannot be trusted."""
        previous_stamp = None
        for frame in self._frames_of_run(run):
            if frame.pts is None or frame.is_corrupt:
                raise _PlanFailed
            if previous_stamp is None:
                # Containers can mark any packet as a keyframe, and some decoders invent a start.
                if run.first > 0 and not frame.key_frame:
                    raise _PlanFailed
            elif frame.pts <= previous_stamp:
                raise _PlanFailed
            previous_stamp = frame.pts
            yield _StampedFrame(frame.pts, frame)

    def _frames_of_run(self, run: PacketRun) -> Iterator[VideoFrame]:
        """Decode a run, less the unwanted frames that no other frame refers to."""
        self._packets.go_to(run.first)
        self._has_decoded = True
        decoder = self.track.decoder
        decoder.flush_buffers()
        decoder.skip_frame = "DEFAULT"
        may_skip = self.track.may_skip_frames() and not self.is_interlaced
        needed = {run.first, *run.wanted}
        for number, packet in self._packets.read_through(run.last):
            if may_skip:
                decoder.skip_frame = "DEFAULT" if number in needed else "NONREF"
            yield from self._decode_packet(number, packet)
        yield from decoder.decode(None)

    def _decode_packet(self, number: int, packet: VideoPacket | None) -> list[VideoFrame]:
        """Give the decoder one packet, or None to drain it, and return the frames that come out."""
        self._beat()
        decoder = self.track.decoder
        if packet is None:
            return decoder.decode(None)
        if self.table.restamped and number < len(self.table.stamps):
            packet.pts = int(self.table.stamps[number])
        frames = decoder.decode(packet)
        if packet.is_keyframe and self.track.demuxer in _CODEC_GIVES_ASPECT:
            self._pixel_aspects[number] = as_fraction(decoder.sample_aspect_ratio or 1)
        return frames

    def _decode_fully(self, wanted: list[int]) -> Iterator[VideoFrame]:
        """Decode from the start, and give the frame on screen at each wanted packet's time."""
        due_stamps = deque(self.table.stamps[wanted].tolist())
        packets = self._packets.read_all(needs_new_decoder=self._has_decoded)
        self._has_decoded = True
        self._last_bad_stamp = None
        frames = self._with_sorted_stamps(self._every_frame(packets))
        for before, current, after in _with_neighbours(frames):
            while due_stamps and (after is None or after.stamp > due_stamps[0]):
                self._check_stands_for(current.stamp, due_stamps.popleft())
                self.is_interlaced |= self._deinterlacer.is_interlaced(current.frame)
                yield self._deinterlace(before, current, after)
            if not due_stamps:
                return
        raise Unreadable("the video is damaged: none of its frames can be decoded")

    def _every_frame(self, packets: Iterator[VideoPacket]) -> Iterator[VideoFrame]:
        """Decode all packets, and pass over the bad ones as players do."""
        stamps = self.table.stamps
        with_end: Iterator[VideoPacket | None] = chain(packets, [None])
        for number, packet in enumerate(with_end):
            try:
                yield from self._decode_packet(number, packet)
            except (av.InvalidDataError, av.ArgumentError, av.PermissionError) as error:
                # A decoder answers a frame past `max_pixels` by forgetting its size.
                if isinstance(error, av.ArgumentError) and not self.track.decoder.width:
                    limit = f"{MAX_VIDEO_PIXELS:,} pixels"
                    reason = f"a frame has no size, or is past the limit of {limit}"
                    raise Unreadable(reason) from error
                if number < len(stamps):
                    self._last_bad_stamp = int(stamps[number])

    def _with_sorted_stamps(self, frames: Iterator[VideoFrame]) -> Iterator[_StampedFrame]:
        """Pair frames, which leave a decoder in the right order, with stamps, which may not."""
        table = self.table
        depth = _MAX_REORDERED_FRAMES if self.track.decoder.codec.reorder else 0
        waiting_frames: deque[VideoFrame] = deque()
        stamp_heap: list[int] = []
        stamp = int(table.stamps[table.shown[0]]) - 1
        for frame in frames:
            # An interlaced frame may have taken two packets, so counting would fall behind.
            is_counted = table.counted and not frame.interlaced_frame
            stamp = stamp + 1 if is_counted or frame.pts is None else frame.pts
            waiting_frames.append(frame)
            heapq.heappush(stamp_heap, stamp)
            if len(waiting_frames) > depth:
                yield _StampedFrame(heapq.heappop(stamp_heap), waiting_frames.popleft())
        yield from map(_StampedFrame, sorted(stamp_heap), waiting_frames)

    def _check_stands_for(self, frame_stamp: int, wanted_stamp: int) -> None:
        """Raise `Unreadable` if the nearest frame is far from a wanted time because of damage.

        A gap alone is no fault, since frames that repeat the one before give no picture.
        """
        table = self.table
        if abs(wanted_stamp - frame_stamp) * table.tick <= _MAX_STALE_SECONDS:
            return
        has_lost_packets = self._last_bad_stamp is not None and self._last_bad_stamp > frame_stamp
        if frame_stamp > wanted_stamp or has_lost_packets:
            place = table.stamps[table.shown].searchsorted(wanted_stamp)
            seconds = table.timeline.times_us[place] / MICROSECONDS
            raise Unreadable(f"the video is damaged around {seconds:.1f} s")

    def _deinterlace(
        self, before: _StampedFrame | None, current: _StampedFrame, after: _StampedFrame | None
    ) -> VideoFrame:
        frame_before = before.frame if before else None
        frame_after = after.frame if after else None
        return self._deinterlacer.apply(frame_before, current.frame, frame_after)

    def _read_tags_without_alpha(self) -> None:
        """Give the painter the stream's tags, which the decoder for transparency does not know."""
        first_packet = next(self.track.packets(), None)
        frame = None if first_packet is None else self.track.decode_keyframe(first_packet)
        if frame:
            self.painter.read_tags(frame)
        self._packets.reopen()

    def _packets_to_inspect(self) -> list[int]:
        """Return the first frame and some keyframes, since a stream changes its kind at those."""
        shown = self.table.shown
        first = int(shown[0])
        is_broadcast = self.track.demuxer in MPEG_STREAMS
        if not is_broadcast and not self.table.plannable:
            return [first]
        keyframes = shown[np.isin(shown, self.table.keyframes)].tolist()
        count = _INSPECTED_BROADCAST_KEYFRAMES if is_broadcast else _INSPECTED_KEYFRAMES
        step = max(1, math.ceil(len(keyframes) / count))
        return list(dict.fromkeys([first, *keyframes[::step], *keyframes[-1:]]))


def _with_neighbours(
    frames: Iterable[_StampedFrame],
) -> Iterator[tuple[_StampedFrame | None, _StampedFrame, _StampedFrame | None]]:
    """Yield each frame between the one before it and the one after it, or None at the ends."""
    before = None
    current = None
    for after in chain(frames, [None]):
        if current:
            yield before, current, after
        before = current
        current = after


class _HeapTrimmer:
    """Gives the memory of freed frames back to the system, once in every few videos.

    glibc keeps that memory, and cannot reuse it once small blocks have fragmented it. With each
    video the process then grows by about half a byte for each pixel of one frame. A trim slows the
    next video, which must fault its pages in again. So it comes only when the videos' frame sizes
    add up to `_PIXELS_BETWEEN_TRIMS`.
    """

    def __init__(self) -> None:
        self._pixels = 0

    def count_video(self, frame_pixels: int) -> None:
        self._pixels += frame_pixels
        if self._pixels >= _PIXELS_BETWEEN_TRIMS:
            self._pixels = 0
            _trim_heap()


def _trim_heap() -> None:
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if malloc_trim := getattr(libc, "malloc_trim", None):
        malloc_trim(0)


_HEAP_TRIMMER = _HeapTrimmer()
