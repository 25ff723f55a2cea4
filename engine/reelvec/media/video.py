"""Video through PyAV: a planned decode that checks itself, and a full decode behind it."""

import heapq
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import chain, islice
from typing import BinaryIO

import av
import numpy as np
from av import VideoFrame, VideoStream
from numpy.typing import NDArray
from PIL import Image

from reelvec.media import AS_VIEWERS_SHOW, FIRST_REVISION, MAX_VIDEO_PIXELS, Unreadable
from reelvec.media._gif import paint_gif
from reelvec.media._heap import HEAP
from reelvec.media._pyav_clock import STREAMS
from reelvec.media._pyav_display import painter_for
from reelvec.media._pyav_excerpt import Excerpt, find_excerpt, has_excerpts
from reelvec.media._pyav_fields import Deinterlacer
from reelvec.media._pyav_packets import PacketTable, scan
from reelvec.media._pyav_track import Track, VideoPacket
from reelvec.media._truncation import check_whole
from reelvec.media.decode_plan import PacketRun, plan_runs
from reelvec.media.sampling import MICROSECONDS, Timeline

_SEEKABLE = {"mov", "matroska", "avi"}
_CODEC_GIVES_ASPECT = {*STREAMS, "h264", "hevc", "mpegvideo"}  # and may change it at a keyframe
_SEEK_PAST_PACKETS = 64  # reading fewer than this is as cheap as a seek
_HELD_BYTES, _HELD_PACKETS = 16 << 20, 4096
_EXCERPT_LEAST_BYTES = 1 << 20  # a smaller file is scanned as fast as it is searched
_REORDER_FRAMES = 16  # the most that H.264 and HEVC allow
_NEIGHBOUR_PACKETS = 3  # reach the frames on both sides, even if each field is a packet
_MAX_STALE_SECONDS = 1
# How many keyframes speak for a file. A broadcast changes between interlaced and progressive.
_TELLING_KEYFRAMES, _TELLING_STREAM_KEYFRAMES = 4, 32

_Stamped = tuple[int, VideoFrame]


class _PlanFailed(Exception):
    """The decoder did not return what the packet table promised."""


class _NeedsNeighbours(Exception):
    """The video is interlaced, so a plan must hold the frames beside each wanted one."""


class Video:
    """One video file. `beat` is called whenever work moves on."""

    def __init__(self, path: str, file: BinaryIO, beat: Callable[[], None]) -> None:
        self._path, self._file, self._beat = path, file, beat
        self._size = file.seek(0, os.SEEK_END)
        self._excerpt: Excerpt | None = None
        self._table: PacketTable | None = None
        self._held: list[VideoPacket] = []
        self._has_decoded = False
        self._aspects: dict[int, Fraction] = {}  # of pixels, by keyframe's packet number
        self.is_interlaced = False  # in any frame that has been decoded so far
        self._open()
        try:
            check_whole(file, self.track.demuxer)
            self.painter = painter_for(self.track, file)
            self._deinterlacer = Deinterlacer(self.stream)
            if self.track.has_separate_alpha:  # only the stream's own decoder knows its tags
                first = next(self._packets, None)
                if first is not None and (frame := self.track.keyframe_in(first)):
                    self.painter.read_tags(frame)
                self._reopen()
        except BaseException:
            self.close()
            raise

    @property
    def stream(self) -> VideoStream:
        return self.track.stream

    @property
    def table(self) -> PacketTable:
        """The packets are scanned when it is first asked for."""
        if self._table is None:
            # The packets of a small file or excerpt are kept, which saves reading them again.
            may_hold = self._excerpt or self._size <= _HELD_BYTES
            held = _packets_to_hold(self._packets) if may_hold else []
            every = chain(held, self._packets)
            self._table = scan(self.track, self._file, every, self._beat, self._excerpt)
            self._next_packet = len(self._table.stamps)
            self._held = held if len(held) == self._next_packet else []
        return self._table

    @property
    def timeline(self) -> Timeline:
        return self.table.timeline

    def narrow(self, start_seconds: float, end_seconds: float) -> None:
        """Read only around this stretch, where the file allows. Call it before anything else.

        `timeline` then lacks the other frames, and those that it has keep their times.
        """
        if self._size < _EXCERPT_LEAST_BYTES or not has_excerpts(self.track):
            return
        with suppress(av.FFmpegError, Unreadable):  # the whole scan names any real fault
            self._excerpt = self._find_excerpt(start_seconds, end_seconds)
            if self._excerpt:
                if self._excerpt.entry is None:
                    self._reopen()
                self._packets = self._excerpt.packets(self.track)
                if not self.table.restamped:
                    return
        self._excerpt = None
        self._held = []
        self._table = None
        self._reopen()

    def revision(self) -> int:
        if self.table.retimed:
            return AS_VIEWERS_SHOW
        for frame in self.frames(self._telling_packets()):
            has_alpha = self.track.has_separate_alpha and frame.format.name.startswith("yuva")
            if has_alpha or self.is_interlaced or self.painter.is_revised(frame):
                return AS_VIEWERS_SHOW
        return FIRST_REVISION

    def close(self) -> None:
        frame_pixels = self.track.decoder.width * self.track.decoder.height
        self.track.close()
        HEAP.note_closed_video(frame_pixels)

    def pictures(self, times_us: Sequence[int], side: int | None = None) -> Iterator[Image.Image]:
        return (self.painter.paint(frame, side) for frame in self.frames_at(times_us))

    def arrays(self, times_us: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
        return map(self.painter.array, self.frames_at(times_us))

    def frames_at(self, times_us: Sequence[int]) -> Iterator[VideoFrame]:
        places = np.searchsorted(self.timeline.times_us, times_us)
        return self.frames(self.table.shown[places].tolist())

    def frames(self, wanted: list[int]) -> Iterator[VideoFrame]:
        """Yield the deinterlaced frames of these packets, which come in display order.

        `painter` is ready for each until the next is taken.
        """
        for number, frame in zip(wanted, self._decode_by_any_way(wanted), strict=True):
            if self._aspects:
                keyframes = self.table.keyframes
                place = int(keyframes.searchsorted(number, "right")) - 1
                key = int(keyframes[max(place, 0)])
                self.painter.pixel_aspect = self._aspects.get(key, self.painter.pixel_aspect)
            yield frame

    def _decode_by_any_way(self, wanted: list[int]) -> Iterator[VideoFrame]:
        done = 0
        ways = (self._decode_planned, self._decode_with_neighbours) if self.table.plannable else ()
        for decode in ways:
            try:
                for frame in decode(wanted[done:]):
                    yield frame
                    done += 1
            except _NeedsNeighbours:
                continue
            except (_PlanFailed, av.FFmpegError):
                pass  # the full decode below takes over from the first frame not yet given
            break
        if done < len(wanted):
            yield from self._decode_fully(wanted[done:])

    def _find_excerpt(self, start_seconds: float, end_seconds: float) -> Excerpt | None:
        beginning = Excerpt(origin=0, end=-math.inf, entry=None)
        head = scan(self.track, self._file, beginning.packets(self.track), self._beat, beginning)
        if head.restamped:
            return None
        origin = int(head.stamps[head.shown[0]])
        return find_excerpt(self.track, origin, start_seconds, end_seconds, self._beat)

    def _telling_packets(self) -> list[int]:
        """Return the first frame and some keyframes, since a stream changes its kind at those."""
        shown = self.table.shown
        is_stream = self.track.demuxer in STREAMS
        if not is_stream and not self.table.plannable:
            return [int(shown[0])]
        keys = shown[np.isin(shown, self.table.keyframes)].tolist()
        count = _TELLING_STREAM_KEYFRAMES if is_stream else _TELLING_KEYFRAMES
        step = max(1, math.ceil(len(keys) / count))
        return list(dict.fromkeys([int(shown[0]), *keys[::step], *keys[-1:]]))

    def _decode_planned(self, wanted: list[int]) -> Iterator[VideoFrame]:
        if wanted and self._held and self.track.demuxer == "gif":
            try:
                for pixels in paint_gif(list(map(memoryview, self._held)), wanted, self._beat):  # type: ignore[arg-type]
                    yield VideoFrame.from_numpy_buffer(pixels, "bgra")
            except (ValueError, OSError):
                raise _PlanFailed from None
        else:
            for run in plan_runs(self.table.stamps, self.table.keyframes, wanted):
                yield from self._decode_run(run)

    def _decode_run(self, run: PacketRun) -> Iterator[VideoFrame]:
        expected = deque(self.table.stamps[run.wanted].tolist())
        for stamp, frame in self._checked_frames(run):
            if self._deinterlacer.is_interlaced(frame):
                self.is_interlaced = True
                raise _NeedsNeighbours
            if stamp > expected[0]:
                raise _PlanFailed
            if stamp == expected[0]:
                yield frame
                expected.popleft()
                if not expected:
                    return
        raise _PlanFailed

    def _decode_with_neighbours(self, wanted: list[int]) -> Iterator[VideoFrame]:
        table = self.table
        shown_stamps = table.stamps[table.shown]
        places = shown_stamps.searchsorted(table.stamps[wanted])
        reach = np.arange(-_NEIGHBOUR_PACKETS, _NEIGHBOUR_PACKETS + 1)
        around = np.unique((places[:, None] + reach).clip(0, len(table.shown) - 1))
        runs = plan_runs(table.stamps, table.keyframes, table.shown[around].tolist())
        due = deque(places.tolist())
        for before, (stamp, frame), after in _with_neighbours(self._wanted_frames(runs)):
            # A frame is on screen for the packet of its second field too.
            place = int(shown_stamps.searchsorted(stamp))
            last_place = place if after and shown_stamps[place + 1] == after[0] else place + 1
            while due and place <= due[0] <= last_place:
                yield self._deinterlacer.apply(before and before[1], frame, after and after[1])
                due.popleft()
            if not due:
                return
        raise _PlanFailed

    def _wanted_frames(self, runs: list[PacketRun]) -> Iterator[_Stamped]:
        for run in runs:
            wanted = set(self.table.stamps[run.wanted].tolist())
            yield from (pair for pair in self._checked_frames(run) if pair[0] in wanted)

    def _checked_frames(self, run: PacketRun) -> Iterator[_Stamped]:
        previous = None
        for frame in self._frames_of_run(run):
            # Containers can mark any packet as a keyframe, and some decoders then invent a start.
            starts_blind = previous is None and run.first > 0 and not frame.key_frame
            if frame.pts is None or frame.is_corrupt or starts_blind:
                raise _PlanFailed
            if previous is not None and frame.pts <= previous:
                raise _PlanFailed
            previous = frame.pts
            yield frame.pts, frame

    def _frames_of_run(self, run: PacketRun) -> Iterator[VideoFrame]:
        self._go_to(run.first)
        self._has_decoded = True
        decoder = self.track.decoder
        decoder.flush_buffers()
        decoder.skip_frame = "DEFAULT"
        may_skip = self.track.may_skip_frames() and not self.is_interlaced
        keep = {run.first, *run.wanted}
        for number, packet in zip(range(run.first, run.last + 1), self._packets, strict=False):
            self._next_packet = number + 1
            if may_skip:
                decoder.skip_frame = "DEFAULT" if number in keep else "NONREF"
            yield from self._decode(number, packet)
        yield from decoder.decode(None)

    def _decode(self, number: int, packet: VideoPacket | None) -> list[VideoFrame]:
        self._beat()
        if packet is not None and self.table.restamped and number < len(self.table.stamps):
            packet.pts = int(self.table.stamps[number])
        frames = self.track.decoder.decode(packet)
        if packet is not None and packet.is_keyframe and self.track.demuxer in _CODEC_GIVES_ASPECT:
            self._aspects[number] = self.track.decoder.sample_aspect_ratio or Fraction(1)
        return frames

    def _decode_fully(self, wanted: list[int]) -> Iterator[VideoFrame]:
        """Decode from the start, and give the frame on screen at each wanted packet's time."""
        table = self.table
        if self._held and not self._has_decoded:
            self._go_to(0)
        else:
            self._held = []  # they belong to the container that is closed now
            self._reopen()
        self._next_packet, self._has_decoded = len(table.stamps), True
        due = deque(table.stamps[wanted].tolist())
        faults: list[int] = []
        for before, (stamp, frame), after in _with_neighbours(self._in_display_order(faults)):
            while due and (after is None or after[0] > due[0]):
                # Frames that repeat the one before give no picture, so a gap alone is no fault.
                gap = abs(due[0] - stamp) * table.tick
                if gap > _MAX_STALE_SECONDS and (stamp > due[0] or faults[-1:] > [stamp]):
                    place = table.stamps[table.shown].searchsorted(due[0])
                    seconds = table.timeline.times_us[place] / MICROSECONDS
                    raise Unreadable(f"the video is damaged around {seconds:.1f} s")
                self.is_interlaced |= self._deinterlacer.is_interlaced(frame)
                yield self._deinterlacer.apply(before and before[1], frame, after and after[1])
                due.popleft()
            if not due:
                return
        raise Unreadable("the video is damaged: none of its frames can be decoded")

    def _in_display_order(self, faults: list[int]) -> Iterator[_Stamped]:
        """Pair frames, which leave a decoder in the right order, with their sorted timestamps."""
        table = self.table
        depth = _REORDER_FRAMES if self.track.decoder.codec.reorder else 0
        frames: deque[VideoFrame] = deque()
        stamps: list[int] = []
        stamp = int(table.stamps[table.shown[0]]) - 1
        for frame in self._every_frame(faults):
            # An interlaced frame may have taken two packets, so counting would fall behind.
            is_counted = table.counted and not frame.interlaced_frame
            stamp = stamp + 1 if is_counted or frame.pts is None else frame.pts
            frames.append(frame)
            heapq.heappush(stamps, stamp)
            if len(frames) > depth:
                yield heapq.heappop(stamps), frames.popleft()
        yield from zip(sorted(stamps), frames, strict=True)

    def _every_frame(self, faults: list[int]) -> Iterator[VideoFrame]:
        """Pass over bad packets as players do, and keep the latest one's stamp in `faults`."""
        decoder = self.track.decoder
        stream: Iterator[VideoPacket | None] = chain(self._packets, [None])
        for number, packet in enumerate(stream):
            try:
                yield from self._decode(number, packet)
            except (av.InvalidDataError, av.ArgumentError, av.PermissionError) as error:
                # A decoder answers a frame past `max_pixels` by forgetting its size.
                if isinstance(error, av.ArgumentError) and not decoder.width:
                    limit = f"{MAX_VIDEO_PIXELS:,} pixels"
                    raise Unreadable(
                        f"a frame has no size, or is past the limit of {limit}"
                    ) from error
                faults[:] = self.table.stamps[number : number + 1].tolist() or faults

    def _open(self) -> None:
        self.track = Track(self._path)
        excerpt = self._excerpt
        self._packets = excerpt.packets(self.track) if excerpt else self.track.packets()
        self._next_packet = 0

    def _reopen(self) -> None:
        self.track.close()
        self._open()

    def _go_to(self, number: int) -> None:
        """Make packet `number` the next one. A seek counts only if the table knows its landing."""
        if self._held:
            self._packets, self._next_packet = iter(self._held[number:]), number
        elif 0 <= number - self._next_packet <= _SEEK_PAST_PACKETS:
            pass
        elif self.track.demuxer in _SEEKABLE:
            if not self._seek(number):
                self._reopen()
        elif number < self._next_packet:
            self._reopen()
        for _ in islice(self._packets, number - self._next_packet):
            self._beat()
        self._next_packet = number

    def _seek(self, number: int) -> bool:
        table = self.table
        try:
            self.track.container.seek(int(table.stamps[number]), stream=self.stream)
            rest = self.track.packets()
            landed = next(rest)
        except (av.FFmpegError, StopIteration):
            return False
        keys = table.keyframes[(table.keyframes <= number) & (table.offsets == (landed.pos or 0))]
        same = keys[table.stamps[keys] == landed.pts]
        if len(same) != 1:
            return False
        self._packets, self._next_packet = chain([landed], rest), int(same[0])
        return True


def _packets_to_hold(packets: Iterator[VideoPacket]) -> list[VideoPacket]:
    held = []
    size = 0
    for packet in islice(packets, _HELD_PACKETS):
        held.append(packet)
        size += packet.size
        if size > _HELD_BYTES:
            break
    return held


def _with_neighbours(
    frames: Iterable[_Stamped],
) -> Iterator[tuple[_Stamped | None, _Stamped, _Stamped | None]]:
    before = current = None
    for after in chain(frames, [None]):
        if current:
            yield before, current, after
        before, current = current, after
