"""Open a video file with FFmpeg, choose the track to read, and set up its decoder."""

import errno
from collections.abc import Iterator
from typing import TYPE_CHECKING

import av
from av import CodecContext, Packet, VideoCodecContext, VideoFrame, VideoStream
from av.container import InputContainer
from av.stream import Discard, Disposition

from reelvec.media import MAX_VIDEO_PIXELS, Unreadable, check_pixels

if TYPE_CHECKING:
    VideoPacket = Packet[VideoStream]
else:  # only its stub is generic
    VideoPacket = Packet

# Only demuxers that read the one file they are given. FFmpeg picks a demuxer by content, so
# without this list a playlist named clip.mp4 would open other files.
_CONTAINERS = """mov matroska avi mpegts mpeg flv live_flv asf ogg gif mxf gxf lxf dv rm nut ivf
    yuv4mpegpipe wtv nsv nuv pva ty swf mtv smjpeg cine ser"""
_RECORDERS = "dhav hxvs ifv iv8 ingenient luodat lvf mxg nc sdr2"  # of CCTV systems
_RAW_STREAMS = """h261 h263 h264 hevc vvc av1 obu m4v mpegvideo vc1 cavsvideo dirac dnxhd apv
    mjpeg mpjpeg jpeg_pipe"""
_AUDIO = "mp3 wav flac aac"  # to say that a file is audio only
_DEMUXERS = ",".join(f"{_CONTAINERS} {_RECORDERS} {_RAW_STREAMS} {_AUDIO}".split())
# FFmpeg's own decoders pass over the transparency that WebM stores beside each frame.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


class Track:
    """The video stream of an open file."""

    def __init__(self, path: str) -> None:
        self.container = _open_container(path)
        try:
            self.stream = _main_stream(self.container)
            self.decoder = _decoder(self.stream)
        except BaseException:
            self.close()
            raise
        self.demuxer = self.container.format.name.partition(",")[0]

    @property
    def has_separate_alpha(self) -> bool:
        return self.decoder is not self.stream.codec_context

    def close(self) -> None:
        self.container.close()

    def packets(self) -> Iterator[VideoPacket]:
        """Yield the packets that hold data: to a decoder, an empty one means the end."""
        try:
            yield from (packet for packet in self.container.demux(self.stream) if packet.size)
        except av.InvalidDataError:
            if self.demuxer != "mpjpeg":  # which answers so at the end of every capture
                raise

    def keyframe_in(self, packet: VideoPacket) -> VideoFrame | None:
        """Decode one packet alone. Containers can mark any packet as a keyframe, or none."""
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
        if self.decoder.name == "hevc":
            # Higher temporal layers may refer to them. Byte 21 of an hvcC record counts the layers.
            record = self.decoder.extradata or b""
            return len(record) > 21 and record[0] == 1 and (record[21] >> 3) & 7 == 1
        return self.decoder.name == "h264"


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


def _main_stream(container: InputContainer) -> VideoStream:
    """Choose the stream that FFmpeg ranks first, unless it is cover art or has no decoder."""
    covers = Disposition.attached_pic | Disposition.timed_thumbnails
    streams = [stream for stream in container.streams.video if not stream.disposition & covers]
    if not streams:
        raise Unreadable("no video stream" + (": audio only" if container.streams.audio else ""))
    streams = [stream for stream in streams if stream.codec_context is not None]
    if not streams:
        raise Unreadable("its video codec is not supported")
    best = container.streams.best("video")
    stream = next((stream for stream in streams if stream is best), streams[0])
    for other in container.streams:
        if other is not stream:
            other.discard = Discard.all
    return stream


def _decoder(stream: VideoStream) -> VideoCodecContext:
    decoder = _set_up(stream.codec_context)
    check_pixels(decoder.width, decoder.height, MAX_VIDEO_PIXELS)
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") != "1" or decoder.name not in _ALPHA_DECODERS:
        return decoder
    with_alpha = CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")
    assert isinstance(with_alpha, VideoCodecContext)
    for tag in ("colorspace", "color_range", "color_primaries", "color_trc"):
        setattr(with_alpha, tag, getattr(decoder, tag))
    return _set_up(with_alpha)


def _set_up(decoder: VideoCodecContext) -> VideoCodecContext:
    # Files are decoded side by side, and frame threads would apply `skip_frame` to other packets.
    decoder.thread_count = 1
    decoder.options = {"max_pixels": str(MAX_VIDEO_PIXELS)}
    return decoder
