"""Video through PyAV: a planned decode that checks itself, and a full decode behind it."""

import errno
import heapq
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import BinaryIO

import av
import numpy as np
from av import Packet, VideoFrame, VideoStream
from av.container import InputContainer
from av.stream import Discard, Disposition
from numpy.typing import NDArray
from PIL import Image

from reelvec.media._gif import paint_gif
from reelvec.media._pyav_packets import demuxer_name, packets, scan
from reelvec.media._pyav_picture import Painter
from reelvec.media._truncation import check_whole
from reelvec.media.decode_plan import Run, plan_runs
from reelvec.media.limits import MAX_VIDEO_PIXELS, Unreadable, check_pixels
from reelvec.media.revisions import FIRST_REVISION

# Only demuxers that read the one file they are given. FFmpeg picks a demuxer by content, so
# without this list a playlist named clip.mp4 would open other files.
_DEMUXERS = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,gif,mxf,dv,rm,nut,ivf,obu,"
    "yuv4mpegpipe,h264,hevc,m4v,wtv,mp3,wav,flac,aac"
)
_SEEKABLE = {"mov", "matroska", "avi"}
_SEEK_PAST_PACKETS = 64  # reading fewer than this is as cheap as a seek
_HELD_BYTES, _HELD_PACKETS = 16 << 20, 4096
_REORDER_FRAMES = 16  # the most that H.264 and HEVC allow
_MAX_STALE_SECONDS = 1


class _PlanFailed(Exception):
    """The decoder did not return what the packet table promised."""


class Video:
    """One video file. `beat` is called whenever work moves on."""

    def __init__(self, path: str, file: BinaryIO, beat: Callable[[], None]) -> None:
        self._path, self._beat = path, beat
        self._open()
        try:
            check_whole(file, demuxer_name(self._container))
            # A small file's packets are kept, which saves reading it a second time.
            is_small = file.seek(0, os.SEEK_END) <= _HELD_BYTES
            self._held = list(islice(self._packets, _HELD_PACKETS)) if is_small else []
            self.table = scan(self._container, self.stream, chain(self._held, self._packets), beat)
            if len(self._held) < len(self.table.stamps):
                self._held = []
        except BaseException:
            self.close()
            raise
        self.timeline = self.table.timeline
        self._next_packet, self._has_decoded = len(self.table.stamps), False
        self.painter = Painter(self.stream.sample_aspect_ratio)

    def revision(self) -> int:
        return FIRST_REVISION

    def close(self) -> None:
        self._container.close()

    def pictures(self, times_us: Sequence[int], side: int | None = None) -> Iterator[Image.Image]:
        return (self.painter.paint(frame, side) for frame in self.frames_at(times_us))

    def arrays(self, times_us: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
        return map(self.painter.array, self.frames_at(times_us))

    def frames_at(self, times_us: Sequence[int]) -> Iterator[VideoFrame]:
        places = np.searchsorted(self.timeline.times_us, times_us)
        return self.frames(self.table.shown[places].tolist())

    def frames(self, wanted: list[int]) -> Iterator[VideoFrame]:
        """Yield the frames of these packets, which come in display order."""
        done = 0
        if self.table.plannable:
            try:
                for frame in self._decode_planned(wanted):
                    yield frame
                    done += 1
            except (_PlanFailed, av.FFmpegError):
                pass  # the full decode below takes over from the first frame not yet given
        if done < len(wanted):
            yield from self._decode_fully(wanted[done:])

    def _decode_planned(self, wanted: list[int]) -> Iterator[VideoFrame]:
        if wanted and self._held and demuxer_name(self._container) == "gif":
            try:
                for pixels in paint_gif(list(map(memoryview, self._held)), wanted, self._beat):  # type: ignore[arg-type]
                    yield VideoFrame.from_numpy_buffer(pixels, "bgra")
            except (ValueError, OSError):
                raise _PlanFailed from None
        else:
            for run in plan_runs(self.table.stamps, self.table.keyframes, wanted):
                yield from self._decode_run(run)

    def _open(self) -> None:
        self._container = _open_container(self._path)
        try:
            self.stream = _video_stream(self._container)
        except Unreadable:
            self.close()
            raise
        self._packets = packets(self._container, self.stream)
        self._next_packet = 0

    def _reopen(self) -> None:
        self.close()
        self._open()

    def _go_to(self, number: int) -> None:
        """Make packet `number` the next one. A seek counts only if the table knows its landing."""
        if self._held:
            self._packets, self._next_packet = iter(self._held[number:]), number
        elif 0 <= number - self._next_packet <= _SEEK_PAST_PACKETS:
            pass
        elif demuxer_name(self._container) in _SEEKABLE:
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
            self._container.seek(int(table.stamps[number]), stream=self.stream)
            rest = packets(self._container, self.stream)
            landed = next(rest)
        except (av.FFmpegError, StopIteration):
            return False
        keys = table.keyframes[(table.keyframes <= number) & (table.offsets == (landed.pos or 0))]
        same = keys[table.stamps[keys] == landed.pts]
        if len(same) != 1:
            return False
        self._packets, self._next_packet = chain([landed], rest), int(same[0])
        return True

    def _decode_run(self, run: Run) -> Iterator[VideoFrame]:
        expected = deque(self.table.stamps[run.wanted].tolist())
        previous = None
        for frame in self._frames_of_run(run):
            # Containers can mark any packet as a keyframe, and some decoders then invent a start.
            starts_blind = previous is None and run.first > 0 and not frame.key_frame
            if frame.pts is None or frame.is_corrupt or starts_blind:
                raise _PlanFailed
            if frame.pts > expected[0] or (previous is not None and frame.pts <= previous):
                raise _PlanFailed
            previous = frame.pts
            if frame.pts == expected[0]:
                yield frame
                expected.popleft()
                if not expected:
                    return
        raise _PlanFailed

    def _frames_of_run(self, run: Run) -> Iterator[VideoFrame]:
        self._go_to(run.first)
        self._has_decoded = True
        decoder = self.stream.codec_context
        decoder.flush_buffers()
        may_skip, keep = _may_skip_frames(self.stream), {run.first, *run.wanted}
        for number, packet in zip(range(run.first, run.last + 1), self._packets, strict=False):
            self._next_packet = number + 1
            self._beat()
            if may_skip:
                decoder.skip_frame = "DEFAULT" if number in keep else "NONREF"
            yield from decoder.decode(packet)
        yield from decoder.decode(None)

    def _decode_fully(self, wanted: list[int]) -> Iterator[VideoFrame]:
        """Decode from the start, and give the frame on screen at each wanted packet's time."""
        if self._held and not self._has_decoded:
            self._go_to(0)
        else:
            self._held = []  # they belong to the container that is closed now
            self._reopen()
        self._next_packet, self._has_decoded = len(self.table.stamps), True
        due = deque(self.table.stamps[wanted].tolist())
        faults: list[int] = []
        on_screen: tuple[int, VideoFrame] | None = None
        for upcoming in chain(self._in_display_order(faults), [None]):
            while due and (upcoming is None or upcoming[0] > due[0]):
                nearest = on_screen or upcoming
                if nearest is None:
                    raise Unreadable("the video is damaged: none of its frames can be decoded")
                # Frames that repeat the one before give no picture, so a gap alone is no fault.
                gap = abs(due[0] - nearest[0]) * self.table.tick
                if gap > _MAX_STALE_SECONDS and (on_screen is None or faults[-1:] > [nearest[0]]):
                    seconds = (due[0] - self.table.stamps[self.table.shown[0]]) * self.table.tick
                    raise Unreadable(f"the video is damaged around {float(seconds):.1f} s")
                yield nearest[1]
                due.popleft()
            if not due:
                return
            on_screen = upcoming

    def _in_display_order(self, faults: list[int]) -> Iterator[tuple[int, VideoFrame]]:
        """Pair frames, which leave a decoder in the right order, with their sorted timestamps."""
        table = self.table
        depth = _REORDER_FRAMES if self.stream.codec_context.codec.reorder else 0
        frames: deque[VideoFrame] = deque()
        stamps: list[int] = []
        stamp = int(table.stamps[table.shown[0]]) - 1
        for frame in self._every_frame(faults):
            stamp = stamp + 1 if table.counted or frame.pts is None else frame.pts
            frames.append(frame)
            heapq.heappush(stamps, stamp)
            if len(frames) > depth:
                yield heapq.heappop(stamps), frames.popleft()
        yield from zip(sorted(stamps), frames, strict=True)

    def _every_frame(self, faults: list[int]) -> Iterator[VideoFrame]:
        """Pass over bad packets as players do, and keep the latest one's stamp in `faults`."""
        decoder = self.stream.codec_context
        stream: Iterator[Packet[VideoStream] | None] = chain(self._packets, [None])
        for number, packet in enumerate(stream):
            self._beat()
            try:
                yield from decoder.decode(packet)
            except (av.InvalidDataError, av.ArgumentError, av.PermissionError) as error:
                # A decoder answers a frame past `max_pixels` by forgetting its size.
                if isinstance(error, av.ArgumentError) and not decoder.width:
                    limit = f"{MAX_VIDEO_PIXELS:,} pixels"
                    raise Unreadable(
                        f"a frame has no size, or is past the limit of {limit}"
                    ) from error
                faults[:] = self.table.stamps[number : number + 1].tolist() or faults


def _open_container(path: str) -> InputContainer:
    try:
        return av.open(
            f"file:{path}",
            container_options={"format_whitelist": _DEMUXERS, "protocol_whitelist": "file"},
            options={"max_pixels": str(MAX_VIDEO_PIXELS)},
            metadata_errors="ignore",
        )
    except av.FFmpegError as error:
        # Demuxers answer damage with EPERM and EIO too. Other faults of the system may pass.
        if isinstance(error, OSError | MemoryError) and error.errno not in (errno.EPERM, errno.EIO):
            raise
        with open(path, "rb") as file:
            if file.read(8).endswith(b"ftyp"):
                raise Unreadable("the file is truncated or damaged: it has no index") from error
        raise Unreadable("not a video or an image in a supported format") from error


def _video_stream(container: InputContainer) -> VideoStream:
    """Choose the main picture stream, never the cover art, and set up its decoder."""
    covers = Disposition.attached_pic | Disposition.timed_thumbnails
    streams = [stream for stream in container.streams.video if not stream.disposition & covers]
    if not streams:
        raise Unreadable("no video stream" + (": audio only" if container.streams.audio else ""))
    best = container.streams.best("video")
    stream = next((stream for stream in streams if stream is best), streams[0])
    decoder = stream.codec_context
    if decoder is None:
        raise Unreadable("its video codec is not supported")
    check_pixels(decoder.width, decoder.height, MAX_VIDEO_PIXELS)
    # Files are decoded side by side, and frame threads would apply `skip_frame` to other packets.
    decoder.thread_count = 1
    decoder.options = {"max_pixels": str(MAX_VIDEO_PIXELS)}
    for other in container.streams:
        if other is not stream:
            other.discard = Discard.all
    return stream


def _may_skip_frames(stream: VideoStream) -> bool:
    """Say whether the decoder's non-reference frames are really never referred to."""
    decoder = stream.codec_context
    if decoder.name == "hevc":
        # Higher temporal layers may refer to them. Byte 21 of an hvcC record counts the layers.
        record = decoder.extradata or b""
        return len(record) > 21 and record[0] == 1 and (record[21] >> 3) & 7 == 1
    return decoder.name == "h264"
