"""Deinterlacing, as players do it."""

from av import VideoFrame, VideoStream
from av.filter import Graph

_PARITIES = {2: "tff", 3: "bff", 4: "tff", 5: "bff"}  # by FFmpeg's field order
_MARK_EACH_FRAME = ("h264", "mpeg2video")  # their stream's field order is only the first frame's
_LEAST_SIDE = 8


class Deinterlacer:
    """For the frames of one stream, of which any or all may be interlaced."""

    def __init__(self, stream: VideoStream) -> None:
        codec = stream.codec_context
        is_stated = codec.name not in _MARK_EACH_FRAME
        self._stated_parity = _PARITIES.get(codec.field_order) if is_stated else None

    def is_interlaced(self, frame: VideoFrame) -> bool:
        is_marked = frame.interlaced_frame or self._stated_parity is not None
        return is_marked and min(frame.width, frame.height) >= _LEAST_SIDE

    def apply(
        self, before: VideoFrame | None, frame: VideoFrame, after: VideoFrame | None
    ) -> VideoFrame:
        """Return a whole picture of the frame's first field. Its neighbours show what is still."""
        if not self.is_interlaced(frame):
            return frame
        graph = Graph()
        graph.threads = 1
        source = graph.add(
            "buffer",
            video_size=f"{frame.width}x{frame.height}",
            pix_fmt=frame.format.name,
            colorspace=str(frame.colorspace),
            range=str(frame.color_range),
            time_base="1/1",
        )
        parity = "auto" if frame.interlaced_frame else str(self._stated_parity)
        graph.link_nodes(source, graph.add("yadif", parity=parity), graph.add("buffersink"))
        for member in (before, frame, after):
            graph.vpush(member if member and _layout(member) == _layout(frame) else frame)
        graph.vpull()  # that of the frame before
        return graph.vpull()


def _layout(frame: VideoFrame) -> tuple[int, int, str]:
    return frame.width, frame.height, frame.format.name
