"""Write pictures as a video, for demos, benchmarks and tests."""

from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import av
from PIL.Image import Image


def write_video(
    path: Path,
    pictures: Iterable[Image],
    rate: int,
    codec: str = "libx264",
    options: Mapping[str, str] | None = None,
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
            for picture in chain([first], rest):
                container.mux(stream.encode(av.VideoFrame.from_image(picture)))  # type: ignore[no-untyped-call]
            container.mux(stream.encode(None))
        draft.replace(path)
