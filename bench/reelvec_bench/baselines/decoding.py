"""The yardsticks of the feed benchmark: plain ways to read media, without our readers."""

from bisect import bisect_right
from collections import defaultdict

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from reelvec.media.video.track import LENIENT_TAGS

Size = tuple[int, int]  # width and height


def decode_bare(path: str, count: int) -> int:
    """Decode the middle frames of `count` equal spans, and return how many distinct ones came.

    This is the least that exact frames cost. A GOP is decoded only up to its last wanted frame, and
    without the frames that nothing refers to. No frame is converted or resized.
    """
    with av.open(path, **LENIENT_TAGS) as container:
        stream = container.streams.video[0]
        decoder = stream.codec_context
        decoder.thread_count = 1
        packets = [packet for packet in container.demux(stream) if packet.size]
        stamps = [packet.pts or 0 for packet in packets]
        shown = sorted(range(len(packets)), key=stamps.__getitem__)
        wanted = {shown[len(shown) * (2 * span + 1) // (2 * count)] for span in range(count)}
        keyframes = [number for number, packet in enumerate(packets) if packet.is_keyframe]

        run_ends: dict[int, int] = defaultdict(int)  # by the keyframe at which the run starts
        for number in sorted(wanted):
            gop = bisect_right(keyframes, number) - 1
            if gop > 0 and stamps[number] < stamps[keyframes[gop]]:  # in an open GOP
                gop -= 1
            run_ends[keyframes[gop]] = number

        may_skip = decoder.name in ("h264", "hevc")
        decoded_stamps: set[int | None] = set()
        for first, last in run_ends.items():
            decoder.flush_buffers()
            for number in range(first, last + 1):
                is_skipped = may_skip and number not in wanted
                decoder.skip_frame = "NONREF" if is_skipped else "DEFAULT"
                decoded_stamps.update(frame.pts for frame in decoder.decode(packets[number]))
            decoded_stamps.update(frame.pts for frame in decoder.decode(None))
    return len(decoded_stamps & {stamps[number] for number in wanted})


def read_with_script(path: str, count: int, size: Size) -> int:
    """Decode `count` frames with torchcodec, resize them with torchvision, and count them."""
    from torchvision.transforms.v2.functional import resize

    from reelvec_bench.baselines.plain import read_frames

    width, height = size
    return len(resize(read_frames(path, count), [height, width], antialias=True))


def read_with_pillow(path: str, size: Size, resample: str) -> NDArray[np.uint8]:
    """Decode a photo at its full size, and resize it."""
    with Image.open(path) as photo:
        rgb = photo if photo.mode == "RGB" else photo.convert("RGB")
        return np.asarray(rgb.resize(size, Image.Resampling[resample.upper()]))
