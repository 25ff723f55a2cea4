"""Opens a file's video track with FFmpeg, and finds places in it without decoding.

`Track` chooses the stream and sets up its decoder. `StreamClock` mends the timestamps of an MPEG
stream that was joined from several recordings. An `Excerpt` is the few packets around one moment,
which `find_excerpt` finds by seeking, so that a thumbnail need not read the whole file.

A *stamp* is a timestamp in the stream's own time base.
"""

import errno
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import dropwhile, islice
from typing import TYPE_CHECKING, Any, BinaryIO

import av
from av import CodecContext, Packet, VideoCodecContext, VideoFrame, VideoStream
from av.container import InputContainer
from av.stream import Discard, Disposition

from reelvec.media import MAX_VIDEO_PIXELS, Heartbeat, Unreadable, check_pixels

if TYPE_CHECKING:
    VideoPacket = Packet[VideoStream]
else:  # only its stub is generic
    VideoPacket = Packet

# Arguments of `av.open`. Without them PyAV 18 refuses a file whose tags are not UTF-8.
LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__ < "19" else {}

# Only demuxers that read the one file they are given. FFmpeg picks a demuxer by content, so
# without this list a playlist named clip.mp4 would open other files.
_CONTAINERS = """mov matroska avi mpegts mpeg flv live_flv asf ogg gif mxf gxf lxf dv rm nut ivf
    yuv4mpegpipe wtv nsv nuv pva ty swf mtv smjpeg cine ser"""
_RECORDERS = "dhav hxvs ifv iv8 ingenient luodat lvf mxg nc sdr2"  # of CCTV systems
_RAW_STREAMS = """h261 h263 h264 hevc vvc av1 obu m4v mpegvideo vc1 cavsvideo dirac dnxhd apv
    mjpeg mpjpeg jpeg_pipe"""
_AUDIO = "mp3 wav flac aac"  # to say that a file is audio only
_ALLOWED_DEMUXERS = ",".join(f"{_CONTAINERS} {_RECORDERS} {_RAW_STREAMS} {_AUDIO}".split())
# FFmpeg's own decoders pass over the transparency that WebM stores beside each frame.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}

# The demuxers of transport and program streams. Their files have no index, may start and stop
# anywhere, and have a clock that may jump.
MPEG_STREAMS = {"mpegts", "mpeg"}
_JUMP_SECONDS = 10  # the ffmpeg program's threshold for a discontinuity
_TS_SYNC_BYTE = 0x47
_TS_PADDING_PID = 0x1FFF
_TS_LAYOUTS = ((188, 0), (192, 4), (204, 0))  # a transport packet's size, and its sync byte's place
_TS_LOOK_BACK_PACKETS = 1024

_INDEXED_DEMUXERS = {"mov", "matroska", "avi", "flv", "asf", "mxf", "dv", "nut"}
_OVERRUN_PACKETS = 40  # a frame is stored at most 16 frames late, and each field may be a packet
_LEAD_SECONDS = 0.2  # deinterlacing looks at the frame before
_SEEK_ATTEMPTS = 8
_FIRST_STRIDE_BYTES = 1 << 16
_MIN_STRIDE_BYTES = 1 << 12


class Track:
    """The one video stream of a file that is read, with its open container and its decoder."""

    def __init__(self, path: str) -> None:
        self.container = _open_container(path)
        try:
            self.stream = _choose_stream(self.container)
            self.decoder = _choose_decoder(self.stream)
        except BaseException:
            self.close()
            raise
        self.demuxer, _, _ = self.container.format.name.partition(",")  # the first of its names

    @property
    def has_separate_alpha(self) -> bool:
        """Whether transparency is stored beside the frames, and so needs a special decoder."""
        return self.decoder is not self.stream.codec_context

    def close(self) -> None:
        self.container.close()

    def packets(self) -> Iterator[VideoPacket]:
        """Yield the next packets that hold data: to a decoder, an empty one means the end."""
        try:
            yield from (packet for packet in self.container.demux(self.stream) if packet.size)
        except av.InvalidDataError:
            if self.demuxer != "mpjpeg":  # which answers so at the end of every capture
                raise

    def decode_keyframe(self, packet: VideoPacket) -> VideoFrame | None:
        """Decode one packet alone, and return its frame if that really is a keyframe.

        Containers can mark any packet as a keyframe, or none.
        """
        decoder = self.stream.codec_context
        try:
            frames = [*decoder.decode(packet), *decoder.decode(None)]
        except av.FFmpegError:
            return None
        finally:
            decoder.flush_buffers()
        return frames[0] if frames and frames[0].key_frame else None

    def may_skip_frames(self) -> bool:
        """Say whether the decoder's non-reference frames are really never referred to."""
        if self.decoder.name != "hevc":
            return self.decoder.name == "h264"
        # Higher temporal layers may refer to them. Byte 21 of an hvcC record counts the layers.
        record = self.decoder.extradata or b""
        is_hvcc = len(record) > 21 and record[0] == 1
        return is_hvcc and (record[21] >> 3) & 7 == 1


def as_fraction(ratio: Any) -> Fraction:
    """Return one of PyAV's ratios as a `Fraction`. PyAV 18 and 19 give them different types."""
    return Fraction(ratio)


def _open_container(path: str) -> InputContainer:
    try:
        container: InputContainer = av.open(
            f"file:{path}",
            container_options={"format_whitelist": _ALLOWED_DEMUXERS, "protocol_whitelist": "file"},
            options={"max_pixels": str(MAX_VIDEO_PIXELS)},
            **LENIENT_TAGS,
        )
    except av.FFmpegError as error:
        # Demuxers answer damage with EPERM and EIO too. Other system errors are passed on.
        if isinstance(error, OSError | MemoryError) and error.errno not in (errno.EPERM, errno.EIO):
            raise
        with open(path, "rb") as file:
            is_mp4 = file.read(8).endswith(b"ftyp")
        if is_mp4:
            raise Unreadable("the file is truncated or damaged: it has no index") from error
        raise Unreadable("not a video or an image in a supported format") from error
    return container


def _choose_stream(container: InputContainer) -> VideoStream:
    """Choose the stream that FFmpeg ranks first, unless it is cover art or has no decoder."""
    cover_art = Disposition.attached_pic | Disposition.timed_thumbnails
    streams = [stream for stream in container.streams.video if not stream.disposition & cover_art]
    if not streams:
        has_audio = bool(container.streams.audio)
        raise Unreadable("no video stream: audio only" if has_audio else "no video stream")
    streams = [stream for stream in streams if stream.codec_context is not None]
    if not streams:
        raise Unreadable("its video codec is not supported")
    best = container.streams.best("video")
    chosen = next((stream for stream in streams if stream is best), streams[0])
    for stream in container.streams:
        if stream is not chosen:
            stream.discard = Discard.all
    return chosen


def _choose_decoder(stream: VideoStream) -> VideoCodecContext:
    """Return the stream's own decoder or, for a transparent WebM, one that reads its alpha."""
    decoder = stream.codec_context
    _configure(decoder)
    check_pixels(decoder.width, decoder.height, MAX_VIDEO_PIXELS)
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") != "1" or decoder.name not in _ALPHA_DECODERS:
        return decoder
    alpha_decoder = CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")
    assert isinstance(alpha_decoder, VideoCodecContext)
    for tag in ("colorspace", "color_range", "color_primaries", "color_trc"):
        setattr(alpha_decoder, tag, getattr(decoder, tag))
    _configure(alpha_decoder)
    return alpha_decoder


def _configure(decoder: VideoCodecContext) -> None:
    # Files are decoded side by side, and frame threads would apply `skip_frame` to other packets.
    decoder.thread_count = 1
    decoder.options = {"max_pixels": str(MAX_VIDEO_PIXELS)}


class StreamClock:
    """Gives the packets of an MPEG stream, taken in order, stamps that run on across its joins.

    The stream's own clock jumps where recordings were joined, and a player then goes straight on.
    It also jumps where a recorder wrote no frames for a still picture, and a player then holds that
    picture. So a join is closed up, and a pause is kept.
    """

    def __init__(self, file: BinaryIO, demuxer: str, tick: Fraction) -> None:
        self.has_jumped = False
        self.is_unusable = False  # it breaks where no recording can begin
        self._file = file
        self._has_counters = demuxer == "mpegts"
        self._max_step = int(_JUMP_SECONDS / tick)
        self._shift = 0  # what closes up the joins so far
        self._previous: VideoPacket | None = None
        self._latest_stamp = 0  # of this recording, before the shift

    def stamp(self, packet: VideoPacket) -> int | None:
        """Return when the packet's frame is shown."""
        if packet.dts is None:
            return None if packet.pts is None else packet.pts + self._shift
        stamp = packet.dts if packet.pts is None else packet.pts
        previous = self._previous
        if previous is None or previous.dts is None:
            self._latest_stamp = stamp
        elif not 0 <= packet.dts - previous.dts <= self._max_step:
            self.has_jumped = True
            is_join = packet.dts < previous.dts or not self._is_pause(previous, packet)
            if is_join:
                self.is_unusable |= not packet.is_keyframe
                step_back = max(previous.dts - packet.dts, self._latest_stamp - stamp)
                self._shift += step_back + (previous.duration or 1)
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
    """Say whether a transport stream has no break from byte `start` to the packet at `end`.

    The packets of each PID are numbered, modulo 16, and a flag may mark a discontinuity outright.
    """
    for packet_bytes, sync_offset in _TS_LAYOUTS:
        first = end - min(end // packet_bytes, _TS_LOOK_BACK_PACKETS) * packet_bytes
        file.seek(first)
        data = file.read(end + packet_bytes - first)[sync_offset:]
        if set(data[::packet_bytes]) == {_TS_SYNC_BYTE}:
            break
    else:
        return False
    last_counters: dict[int, int] = {}
    for offset in range(0, len(data) - 5, packet_bytes):
        _, pid_high, pid_low, control, adaptation_bytes, flags = data[offset : offset + 6]
        pid = (pid_high & 0x1F) << 8 | pid_low
        counter = control & 0x0F
        is_flagged = control & 0x20 and adaptation_bytes and flags & 0x80
        has_skipped = (counter - last_counters.get(pid, counter)) % 16 > 1
        if first + offset > start and pid != _TS_PADDING_PID and (is_flagged or has_skipped):
            return False
        last_counters[pid] = counter
    return True


@dataclass(frozen=True)
class Excerpt:
    """The packets that show a short stretch of a video, from the keyframe before it."""

    origin: int  # the stamp of the whole video's first frame
    end: float  # the stamp of the last frame that is needed
    entry: int | None  # where to seek: a stamp, or a byte in an MPEG stream. None is the start.

    def packets(self, track: Track) -> Iterator[VideoPacket]:
        """Seek, and return its packets. With no `entry`, the track must have just been opened."""
        following = track.packets() if self.entry is None else _seek_keyframe(track, self.entry)
        return _packets_until(following, self.end)


def allows_excerpts(track: Track) -> bool:
    """Say whether a track can be entered in the middle."""
    if track.has_separate_alpha:  # whose keyframes need not lie where the picture's do
        return False
    return track.demuxer in _INDEXED_DEMUXERS | MPEG_STREAMS and bool(track.stream.time_base)


def find_excerpt(
    track: Track, origin: int, start_seconds: float, end_seconds: float, beat: Heartbeat
) -> Excerpt | None:
    """Return the excerpt for a stretch, or None if only a scan from the start can tell where it is.

    A seek may land late, or on a false keyframe. So ever earlier entries are tried.
    """
    ticks_per_second = float(1 / (track.stream.time_base or 1))
    start = origin + round((start_seconds - _LEAD_SECONDS) * ticks_per_second)
    end = origin + round(end_seconds * ticks_per_second)
    entries: Iterable[int] | None
    if track.demuxer in MPEG_STREAMS:
        max_step = round(_JUMP_SECONDS * ticks_per_second)
        entries = _positions_before(track, origin, start, max_step, beat)
    else:
        leads_seconds = (4**attempt - 1 for attempt in range(_SEEK_ATTEMPTS))
        stamps = (start - round(lead * ticks_per_second) for lead in leads_seconds)
        entries = [stamp for stamp in stamps if stamp > origin]
    if entries is None:
        return None
    for entry in entries:
        beat()
        first = next(_seek_keyframe(track, entry), None)
        if first is not None and _stamp_of(first) <= start and track.decode_keyframe(first):
            return Excerpt(origin, end, entry)
    return Excerpt(origin, end, entry=None)


def _seek_keyframe(track: Track, entry: int) -> Iterator[VideoPacket]:
    """Seek, and return the packets from the first keyframe that follows."""
    is_byte_position = track.demuxer in MPEG_STREAMS
    track.container.seek(entry, stream=track.stream, unsupported_byte_offset=is_byte_position)
    packets = track.packets()
    if is_byte_position:
        packets = islice(packets, 1, None)  # the first may lack its start
    return dropwhile(lambda packet: not packet.is_keyframe, packets)


def _packets_until(packets: Iterator[VideoPacket], end: float) -> Iterator[VideoPacket]:
    """Yield packets until a keyframe, and every frame shown up to the stamp `end`, have come."""
    has_keyframe = False
    for packet in packets:
        yield packet
        has_keyframe |= packet.is_keyframe
        if has_keyframe and not packet.is_discard and _stamp_of(packet) > end:
            break
    yield from islice(packets, _OVERRUN_PACKETS)


def _positions_before(
    track: Track, origin: int, target: int, max_step: int, beat: Heartbeat
) -> Iterable[int] | None:
    """Return byte positions in an MPEG stream that lie before the stamp `target`, nearest first.

    The stream has no index, and its clock may start again anywhere. So this walks from the start in
    strides too short to hide a jump of over `max_step`, and returns None if it meets one.
    """
    passed: list[int] = []
    position = 0
    stride = _FIRST_STRIDE_BYTES
    stamp = origin - max_step // 4  # a frame is decoded a little before it is shown
    while stride >= _MIN_STRIDE_BYTES:
        beat()
        reached = _clock_at(track, position + stride)
        if reached is None or reached - stamp > max_step:  # past the file's end, or too far
            stride //= 2
            if reached is None and target - stamp <= max_step:
                return reversed(passed)
        elif reached < stamp:
            return None
        elif reached > target:
            return reversed(passed)
        else:
            position += stride
            passed.append(position)
            # Aim the next stride at most of the allowed step, and no more than double it.
            stride = round(stride * min(2, 0.8 * max_step / max(reached - stamp, 1)))
            stamp = reached
    return None


def _clock_at(track: Track, position: int) -> int | None:
    """Return the first decoding stamp after a byte position, or None at the file's end."""
    track.container.seek(position, stream=track.stream, unsupported_byte_offset=True)
    return next((packet.dts for packet in track.packets() if packet.dts is not None), None)


def _stamp_of(packet: VideoPacket) -> int:
    if packet.pts is not None:
        return packet.pts
    return packet.dts or 0
