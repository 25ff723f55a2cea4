"""Cut a tall image into overlapping tiles, since shrinking it would blur its print."""

import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from reelvec.errors import MediaError
from reelvec.io.writing import atomic_write
from reelvec.media import stills
from reelvec.media.files import Stamp, check_unchanged, stamp_file, unchanged
from reelvec.media.reader import Media, open_media
from reelvec.media.stills.base import PARSE_ERRORS

Box = tuple[int, int, int, int]  # left, top, right, bottom, in the upright image's pixels
_SHORTEST_TILE = 1000
_ASPECT = 1.5
_OVERLAP = 0.2


def tile_height(width: int) -> int:
    return max(_SHORTEST_TILE, round(width * _ASPECT))


def is_tall(width: int, height: int) -> bool:
    return height > tile_height(width) * (1 + 2 * _OVERLAP)


def cut_rows(width: int, busy: NDArray[np.int64]) -> list[tuple[int, int]]:
    """Return each tile's top and bottom. `busy` counts the edges in each row of pixels.

    Both ends of a tile move to the quietest row nearby, so that few lines of text are cut through.
    """
    height, size = len(busy), tile_height(width)
    if not is_tall(width, height):
        return [(0, height)]
    overlap, slack = round(size * _OVERLAP), round(size * _OVERLAP / 2)

    def quietest(last: int) -> int:
        return last - int(np.argmin(busy[last - slack : last + 1][::-1]))

    tiles, top = [], 0
    while height - top > size:
        tiles.append((top, quietest(top + size)))
        top = quietest(tiles[-1][1] - overlap)
    return [*tiles, (top, height)]


# MERGED: A product's images: what each holds, its tiles, and the bytes that a model is sent.

MAX_FILE_BYTES = 256 << 20
MAX_TILES = 200
MAX_SCAN_PAGES = 100
_AS_IT_IS_BYTES = 700_000  # so that 32 images fit Anthropic's 32 MB as base64
_PLAIN_INFO = {"jfif", "jfif_version", "jfif_unit", "jfif_density", "dpi", "progressive"}
_PLAIN_INFO |= {"progression", "gamma", "srgb"}
_EDGE, _FLAT, _WHITE = 24, 4, 240  # levels of 255
_SHORTEST_SIDE = 32  # Qwen refuses less, and a ratio past 200


@dataclass(frozen=True)
class Page:
    """An image that can be decoded. `pixels` is their hash; `boxes` are the tiles with content."""

    name: str  # as the product lists it
    path: str
    stamp: Stamp
    pixels: str
    size: tuple[int, int]
    boxes: tuple[Box, ...]
    media_type: str  # if the file can be sent as it is
    is_drawn: bool = False  # `path` is a picture of a PDF's page

    @property
    def whole(self) -> Box:
        return (0, 0, *self.size)


class Tile(NamedTuple):
    page: Page
    box: Box


class EncodedImage(NamedTuple):
    media_type: str
    data: bytes


def hash_file(path: str) -> tuple[Stamp, str]:
    stamp = stamp_file(path)
    if stamp.size > MAX_FILE_BYTES:
        raise MediaError(path, f"the file is past the limit of {MAX_FILE_BYTES >> 20} MiB")
    return stamp, hashlib.sha256(read_file(path, stamp)).hexdigest()


def survey(path: str, stamp: Stamp) -> dict[str, Any]:
    """Decode a file, and return what a `Page` needs of it, as JSON values."""
    image = decode(path, stamp)
    width, height = image.size
    grey = np.asarray(image.convert("L"))
    edges = np.maximum(grey[:, 1:], grey[:, :-1]) - np.minimum(grey[:, 1:], grey[:, :-1]) > _EDGE
    rows = cut_rows(width, edges.sum(axis=1))
    if len(rows) > MAX_TILES:
        raise MediaError(path, f"at {width}x{height} it is past the limit of {MAX_TILES} tiles")
    # A flat image still names a colour, unless it is white or only a stretch of a banner.
    boxes = [
        (0, top, width, bottom)
        for top, bottom in rows
        if np.ptp(grey[top:bottom]) > _FLAT or (len(rows) == 1 and grey.min() < _WHITE)
    ]
    pixels = hashlib.sha256(image.tobytes())
    pixels.update(repr(image.size).encode())
    facts = {"pixels": pixels.hexdigest(), "size": image.size, "boxes": boxes}
    return facts | {"media_type": _plain_type(path, image) if stamp.size <= _AS_IT_IS_BYTES else ""}


def make_page(name: str, path: str, stamp: Stamp, facts: dict[str, Any]) -> Page:
    boxes = tuple(map(tuple, facts["boxes"]))
    return Page(
        name, path, stamp, facts["pixels"], tuple(facts["size"]), boxes, facts["media_type"]
    )


def decode(path: str, stamp: Stamp) -> Image.Image:
    """Return the picture that a viewer shows: an animation's middle frame, a scan's first page."""
    with open_media(path) as media:
        times = media.timeline.times_us
        image = next(media.pictures([0 if _has_pages(media) else int(times[len(times) // 2])]))
        image.load()
    check_unchanged(path, stamp)
    return image


def draw_scan(path: str, stamp: Stamp, folder: Path) -> list[Path]:
    """Write each page of a TIFF that has several into `folder`. Other images give no file."""
    with unchanged(path, stamp), open_media(path) as media:
        if not _has_pages(media):
            return []
        times = media.timeline.times_us.tolist()
        if len(times) > MAX_SCAN_PAGES:
            cause = f"its {len(times):,} pages are past the limit of {MAX_SCAN_PAGES}"
            raise MediaError(path, cause)
        folder.mkdir(parents=True, exist_ok=True)
        files = [folder / f"{number + 1}.png" for number in range(len(times))]
        for time_us, file in zip(times, files, strict=True):
            if not file.exists():
                with atomic_write(file) as target:
                    next(media.pictures([time_us])).save(target, "PNG", compress_level=1)
    return files


def _has_pages(media: Media) -> bool:
    return isinstance(media, stills.Picture) and media.has_pages


def sent_size(box: Box, max_side: int) -> tuple[int, int]:
    width, height = box[2] - box[0], box[3] - box[1]
    scale = min(1, max_side / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def encode(page: Page, boxes: Sequence[Box], max_side: int) -> dict[Box, EncodedImage]:
    """A small, plain JPEG or PNG goes untouched. All else becomes a JPEG with no metadata."""
    fits = min(page.size) >= _SHORTEST_SIDE and max(page.size) <= max_side
    if page.media_type and fits and list(boxes) == [page.whole]:
        return {page.whole: EncodedImage(page.media_type, read_file(page.path, page.stamp))}
    image, pictures = decode(page.path, page.stamp), {}
    for box in boxes:
        size = sent_size(box, max_side)
        sheet = Image.new(
            "RGB", (max(size[0], _SHORTEST_SIDE), max(size[1], _SHORTEST_SIDE)), "white"
        )
        sheet.paste(image.resize(size, Image.Resampling.LANCZOS, box))
        data = io.BytesIO()
        sheet.save(data, "JPEG", quality=92, subsampling=0)
        pictures[box] = EncodedImage("image/jpeg", data.getvalue())
    return pictures


def _plain_type(path: str, shown: Image.Image) -> str:
    """A file with metadata is not plain: that may turn or tint it, or say where it was taken."""
    try:
        with Image.open(path, formats=("JPEG", "PNG")) as image:
            image.load()  # a PNG's text may follow its pixels
            if image.convert("RGB").tobytes() != shown.tobytes():
                return ""
            extras = [name for name, _ in getattr(image, "applist", ()) if name != "APP0"]
            plain = image.mode in ("RGB", "L") and image.info.keys() <= _PLAIN_INFO and not extras
            return f"image/{str(image.format).lower()}" if plain else ""
    except (OSError, *PARSE_ERRORS, Image.DecompressionBombError):
        return ""


def read_file(path: str, stamp: Stamp) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES)
    except OSError as error:
        raise MediaError(path, f"cannot be read: {error.strerror}", lasting=False) from error
    check_unchanged(path, stamp)
    return data
