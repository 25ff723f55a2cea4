"""Media in memory, which is written to temporary files for the decoders.

So bytes meet the same isolated decoders and limits as any file, and pixels the same resizing.
"""

import os
import shutil
import sys
from collections.abc import Iterable
from fractions import Fraction
from io import IOBase, TextIOBase
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import InputError, first_line
from reelvec.io.reading import PathLike, path_text
from reelvec.media import MAX_IMAGE_PIXELS, MAX_READ_BYTES, MAX_VIDEO_PIXELS
from reelvec.media.sampling import MICROSECONDS

if TYPE_CHECKING:
    from PIL.Image import Image

    from reelvec.media.reader import Frames

MediaInput: TypeAlias = "PathLike | bytes | IO[bytes] | Image | NDArray[np.uint8] | Frames"
_KINDS = "a path, bytes, a binary file, a PIL image, a uint8 array or what read_frames returns"
_PNG_MODES = ("1", "L", "LA", "P", "I;16", "RGB", "RGBA")


def media_list(media: "MediaInput | Iterable[MediaInput]") -> list[Any]:
    """Return one piece of media, or many, as a list. An array is one, and so is an open file."""
    is_one = isinstance(media, str | bytes | bytearray | memoryview | IOBase) or (
        isinstance(media, np.ndarray) and media.dtype.kind not in "UO"
    )
    if is_one or hasattr(media, "read") or not isinstance(media, Iterable):
        return [media]
    return list(media)


class Spool:
    """A temporary folder for media in memory. It is made on first use, and deleted on exit."""

    def __init__(self) -> None:
        self._folder: TemporaryDirectory[str] | None = None
        self._names: dict[str, str] = {}  # by the temporary file's path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._folder:
            self._folder.cleanup()

    def path_of(self, media: Any, name: str) -> str:
        """Return the path that media is, or that of a new file with it, or raise `InputError`."""
        if isinstance(media, str | os.PathLike):
            return path_text(media)
        self._folder = self._folder or TemporaryDirectory(prefix="reelvec-")
        path = Path(self._folder.name, f"{len(self._names)}-upload")
        self._names[str(path)] = name
        try:
            _write(media, path)
        except (OSError, ValueError) as error:  # such as a closed file, or a full disk
            cause = getattr(error, "strerror", None) or first_line(error)
            raise InputError(f"cannot use {name}: {cause}") from error
        return str(path)

    def paths_of(self, media: Iterable[Any]) -> list[str]:
        """Do so for each of a list. One that is no path is named by its index, as "<media 0>"."""
        return [self.path_of(each, f"<media {index}>") for index, each in enumerate(media)]

    def name_of(self, path: str) -> str:
        """Return what the user knows a path as."""
        return self._names.get(path, path)

    def reworded(self, path: str, reason: str) -> str:
        return reason.replace(path, self.name_of(path))


def _write(media: Any, path: Path) -> None:
    # Where a module is not imported yet, no object of its class can exist.
    image_class = getattr(sys.modules.get("PIL.Image"), "Image", ())
    frames_class = getattr(sys.modules.get("reelvec.media.reader"), "Frames", ())
    if isinstance(media, bytes | bytearray | memoryview):
        path.write_bytes(media)
    elif isinstance(media, np.ndarray):
        _write_pixels(media, MICROSECONDS, path)
    elif isinstance(media, image_class):
        _write_image(media, path)
    elif isinstance(media, frames_class):
        # The samples lie in the middles of equal spans, so the first and last add up to the length.
        length_us = round(float(media.seconds[0] + media.seconds[-1]) * MICROSECONDS)
        pixels = media.pixels if length_us else media.pixels[0]
        _write_pixels(pixels, max(1, length_us // len(media.pixels)), path)
    elif hasattr(media, "read") and not isinstance(media, TextIOBase):
        with path.open("wb") as file:
            shutil.copyfileobj(media, file)
    else:
        raise ValueError(f"media must be {_KINDS}, not {type(media).__name__}")


def _write_image(image: "Image", path: Path) -> None:
    from PIL import ImageOps

    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise ValueError(f"it is past the limit of {MAX_IMAGE_PIXELS:,} pixels")
    upright = ImageOps.exif_transpose(image)
    profile = image.info.get("icc_profile")
    if upright.mode in _PNG_MODES:
        upright.save(path, "PNG", compress_level=0, icc_profile=profile)
    else:
        upright.save(path, "TIFF", compression="raw", icc_profile=profile)


def _write_pixels(pixels: NDArray[Any], frame_us: int, path: Path) -> None:
    """Write RGB pixels with no loss: [H, W, 3] as a photo, and [N, H, W, 3] as a video."""
    import av
    from PIL import Image

    is_rgb = pixels.dtype == np.uint8 and pixels.ndim in (3, 4) and pixels.shape[-1] == 3
    if not is_rgb or not pixels.size:
        found = f"{pixels.dtype} {list(pixels.shape)}"
        raise ValueError(f"an array must be uint8 [H, W, 3] or [N, H, W, 3], not {found}")
    if pixels.ndim == 3:
        _write_image(Image.fromarray(pixels), path)
        return
    _, height, width, _ = pixels.shape
    if width * height > MAX_VIDEO_PIXELS or pixels.nbytes > MAX_READ_BYTES:
        limits = f"{MAX_VIDEO_PIXELS:,} pixels a frame and {MAX_READ_BYTES >> 30} GiB"
        raise ValueError(f"it is past the limits of {limits}")
    with av.open(f"file:{path}", "w", "nut", {"fflags": "bitexact"}) as container:
        stream = container.add_stream("rawvideo", Fraction(MICROSECONDS, frame_us))
        assert isinstance(stream, av.VideoStream)
        stream.codec_context.width = width
        stream.codec_context.height = height
        stream.codec_context.pix_fmt = "rgb24"
        for number, picture in enumerate(pixels):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
