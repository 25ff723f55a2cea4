"""Write pictures as a video, for demos, benchmarks and tests."""

from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import av
from av.video.reformatter import Colorspace
from PIL.Image import Image


def write_video(
    path: Path,
    pictures: Iterable[Image],
    rate: int,
    codec: str = "libx264",
    options: Mapping[str, str] | None = None,
    bt709: bool = False,
) -> None:
    """The suffix picks the container, `options` go to the encoder. The file appears whole."""
    rest = iter(pictures)
    first = next(rest)
    with TemporaryDirectory(dir=path.parent, prefix=".reelvec-") as folder:
        draft = Path(folder, path.name).absolute()
        with av.open(f"file:{draft}", "w") as container:
            stream = container.add_stream(codec, rate, dict(options or {}))
            assert isinstance(stream, av.VideoStream)
            stream.width, stream.height = first.size
            stream.pix_fmt = "yuv420p"
            if bt709:
                stream.codec_context.colorspace = Colorspace.ITU709
            last = None
            for number, picture in enumerate(chain([first], rest)):
                if picture is not last:  # a still is converted once
                    last, frame = picture, _to_frame(picture, bt709)
                frame.pts = number
                container.mux(stream.encode(frame))
            container.mux(stream.encode(None))
        draft.replace(path)


def _to_frame(picture: Image, bt709: bool) -> av.VideoFrame:
    frame: av.VideoFrame = av.VideoFrame.from_image(picture)  # type: ignore[no-untyped-call]
    if bt709:
        return frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
    return frame.reformat(format="yuv420p")
