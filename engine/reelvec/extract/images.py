"""A product's image files, as the pages and tiles that readers see and the bytes a model is sent.

A page is one picture: an image file, or one page of a PDF or TIFF, which is first rendered to a
PNG. Each is decoded once for a survey, which hashes its pixels and finds its tiles. A tall image
has several tiles that overlap, since shrinking it whole would blur its print.

Everything here raises `MediaError` for a file that cannot be used.
"""

import asyncio
import hashlib
import io
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from reelvec.errors import MediaError, first_line
from reelvec.extract.cache import CachingThreadPool
from reelvec.extract.products import URLS_ARE_NOT_FETCHED
from reelvec.io.cache import ResultCache
from reelvec.io.writing import atomic_write
from reelvec.media import stills
from reelvec.media.files import Stamp, check_unchanged, is_url, stamp_file, unchanged
from reelvec.media.reader import Media, open_media
from reelvec.media.stills.base import PARSE_ERRORS

_MAX_FILE_BYTES = 256 << 20
_MAX_TILES = 200
_MAX_PAGES = 100
_SURVEY_VERSION = "survey 2"  # part of a cache key: raise it when `survey` would give other facts

_MIN_TILE_HEIGHT = 1000
_TILE_ASPECT = 1.5  # height to width
_TILE_OVERLAP = 0.2

# In grey levels of 255.
_EDGE_CONTRAST = 24
_FLAT_CONTRAST = 4
_WHITE = 240

_MAX_UNTOUCHED_BYTES = 700_000  # so that 32 images fit Anthropic's 32 MB as base64
_MIN_SENT_SIDE = 32  # Qwen refuses less, and a ratio past 200
_HARMLESS_METADATA = frozenset(
    ["jfif", "jfif_version", "jfif_unit", "jfif_density", "dpi", "progressive", "progression",
     "gamma", "srgb"]
)  # fmt: skip

_PDF_SHORT_SIDE = 1400  # pixels; an A4 page stays within the default `max_side`
_PDF_MAX_SIDE = 20_000
_pdfium_lock = threading.Lock()  # PDFium is not thread-safe


class Box(NamedTuple):
    """A rectangle, in the pixels of the upright image."""

    left: int
    top: int
    right: int
    bottom: int


class PdfPage(NamedTuple):
    """The page of a PDF that a picture was rendered from. The first has the `page_index` 0."""

    path: str
    stamp: Stamp
    page_index: int


@dataclass(frozen=True)
class Page:
    """One picture of a product, which is known to decode."""

    name: str  # as the product lists it
    path: str
    stamp: Stamp
    pixel_hash: str
    size: tuple[int, int]
    boxes: tuple[Box, ...]  # of the tiles that have content, so a blank page has none
    media_type: str  # empty unless the file may be sent untouched
    is_rendered: bool = False  # whether `path` is the picture of a page of a PDF or TIFF
    pdf: PdfPage | None = None

    @property
    def whole(self) -> Box:
        return Box(0, 0, *self.size)


class Tile(NamedTuple):
    """The part of a page that a model is shown as one image."""

    page: Page
    box: Box


class EncodedImage(NamedTuple):
    """The bytes of a JPEG or PNG, ready to send."""

    media_type: str
    data: bytes


class PageLoader:
    """A loader that turns files into pages on threads, and surveys each content only once.

    The pages of PDFs and TIFFs are rendered into `render_folder`.
    """

    def __init__(self, cache: ResultCache, render_folder: Path) -> None:
        self._render_folder = render_folder
        self._pool = CachingThreadPool(cache)

    def close(self) -> None:
        self._pool.close()

    async def load(self, folder: Path, name: str) -> list[Page]:
        """Return the pages of the file `name` in `folder`."""
        if is_url(name):
            raise MediaError(name, URLS_ARE_NOT_FETCHED, lasting=False)
        path = os.path.join(folder, name)
        if name.lower().endswith(".pdf"):
            render = _render_pdf
        elif name.lower().endswith((".tif", ".tiff")):
            render = render_tiff
        else:
            return [await self._load_image(name, path)]

        stamp, digest = await self._pool.run(_hash_file, path)
        files = await self._pool.run(render, path, stamp, self._render_folder / digest[:32])
        if render is render_tiff and not files:  # it has only one page
            return [await self._load_image(name, path)]
        loads = [
            self._load_image(f"{name}#page={number}", str(file), is_rendered=True)
            for number, file in enumerate(files, 1)
        ]
        pages = []
        for index, page in enumerate(await asyncio.gather(*loads)):
            pdf = PdfPage(path, stamp, index) if render is _render_pdf else None
            pages.append(replace(page, is_rendered=True, pdf=pdf))
        return pages

    async def _load_image(self, name: str, path: str, is_rendered: bool = False) -> Page:
        stamp, digest = await self._pool.run(_hash_file, path)
        key = _SURVEY_VERSION, digest
        facts = await self._pool.run_cached(key, survey, path, stamp, is_rendered)
        return page_from_survey(name, path, stamp, facts)


def decode(path: str, stamp: Stamp) -> Image.Image:
    """Return the picture that a viewer shows: an animation's middle frame, a scan's first page."""
    with open_media(path) as media:
        times_us = media.timeline.times_us
        time_us = 0 if _has_pages(media) else int(times_us[len(times_us) // 2])
        image = next(media.pictures([time_us]))
        image.load()
    check_unchanged(path, stamp)
    return image


def _has_pages(media: Media) -> bool:
    return isinstance(media, stills.Picture) and media.has_pages


def _hash_file(path: str) -> tuple[Stamp, str]:
    stamp = stamp_file(path)
    if stamp.size > _MAX_FILE_BYTES:
        raise MediaError(path, f"the file is past the limit of {_MAX_FILE_BYTES >> 20} MiB")
    return stamp, hashlib.sha256(_read_file(path, stamp)).hexdigest()


def _read_file(path: str, stamp: Stamp) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE_BYTES)
    except OSError as error:
        raise MediaError(path, f"cannot be read: {error.strerror}", lasting=False) from error
    check_unchanged(path, stamp)
    return data


# Surveying and tiling


def survey(path: str, stamp: Stamp, is_rendered: bool = False) -> dict[str, Any]:
    """Decode a file, and return what a `Page` needs of it, as JSON values for the cache."""
    image = decode(path, stamp)
    boxes = _tiles_with_content(path, image)
    pixel_hash = hashlib.sha256(image.tobytes())
    pixel_hash.update(repr(image.size).encode())
    media_type = ""
    if stamp.size <= _MAX_UNTOUCHED_BYTES:
        media_type = "image/png" if is_rendered else _media_type_if_plain(path, image)
    return {
        "pixels": pixel_hash.hexdigest(),
        "size": image.size,
        "boxes": boxes,
        "media_type": media_type,
    }


def page_from_survey(name: str, path: str, stamp: Stamp, facts: dict[str, Any]) -> Page:
    return Page(
        name=name,
        path=path,
        stamp=stamp,
        pixel_hash=facts["pixels"],
        size=tuple(facts["size"]),
        boxes=tuple(Box(*box) for box in facts["boxes"]),
        media_type=facts["media_type"],
    )


def _tiles_with_content(path: str, image: Image.Image) -> list[Box]:
    width, height = image.size
    grey = np.asarray(image.convert("L"))
    contrast = np.maximum(grey[:, 1:], grey[:, :-1]) - np.minimum(grey[:, 1:], grey[:, :-1])
    edges_per_row = (contrast > _EDGE_CONTRAST).sum(axis=1)
    tiles = cut_into_tiles(width, edges_per_row)
    if len(tiles) > _MAX_TILES:
        raise MediaError(path, f"at {width}x{height} it is past the limit of {_MAX_TILES} tiles")
    # A flat image still names a colour, unless it is white or only a stretch of a banner.
    if len(tiles) == 1 and grey.min() < _WHITE:
        return tiles
    return [tile for tile in tiles if np.ptp(grey[tile.top : tile.bottom]) > _FLAT_CONTRAST]


def tile_height(width: int) -> int:
    return max(_MIN_TILE_HEIGHT, round(width * _TILE_ASPECT))


def cut_into_tiles(width: int, edges_per_row: NDArray[np.int64]) -> list[Box]:
    """Return the tiles of an image from the top down, each as wide as the image.

    Both ends of a tile move up to the nearby row of pixels that has the fewest edges, so that few
    lines of text are cut through.
    """
    height = len(edges_per_row)
    full_height = tile_height(width)
    if height <= full_height * (1 + 2 * _TILE_OVERLAP):
        return [Box(0, 0, width, height)]
    overlap = round(full_height * _TILE_OVERLAP)
    reach = round(full_height * _TILE_OVERLAP / 2)

    def quietest_row(lowest: int) -> int:
        going_up = edges_per_row[lowest - reach : lowest + 1][::-1]
        return lowest - int(np.argmin(going_up))

    tiles = []
    top = 0
    while height - top > full_height:
        bottom = quietest_row(top + full_height)
        tiles.append(Box(0, top, width, bottom))
        top = quietest_row(bottom - overlap)
    tiles.append(Box(0, top, width, height))
    return tiles


def _media_type_if_plain(path: str, shown: Image.Image) -> str:
    """Return the media type of a JPEG or PNG with no metadata, and "" for any other file.

    Metadata may turn or tint an image, or say where it was taken.
    """
    try:
        with Image.open(path, formats=("JPEG", "PNG")) as image:
            image.load()  # a PNG's text may follow its pixels
            is_plain = (
                image.convert("RGB").tobytes() == shown.tobytes()
                and image.mode in ("RGB", "L")
                and image.info.keys() <= _HARMLESS_METADATA
                and all(segment == "APP0" for segment, _ in getattr(image, "applist", ()))
            )
            return f"image/{str(image.format).lower()}" if is_plain else ""
    except (OSError, *PARSE_ERRORS, Image.DecompressionBombError):
        return ""


# Encoding for a model


def sent_size(box: Box, max_side: int) -> tuple[int, int]:
    """Return the width and height of a tile, once it is shrunk to fit `max_side`."""
    width, height = box.right - box.left, box.bottom - box.top
    scale = min(1, max_side / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def encode_tiles(page: Page, boxes: Sequence[Box], max_side: int) -> dict[Box, EncodedImage]:
    """Return the image to send for each box of a page.

    A small, plain JPEG or PNG goes untouched. Anything else becomes a JPEG with no metadata.
    """
    fits = min(page.size) >= _MIN_SENT_SIDE and max(page.size) <= max_side
    if page.media_type and fits and list(boxes) == [page.whole]:
        return {page.whole: EncodedImage(page.media_type, _read_file(page.path, page.stamp))}
    image = decode(page.path, page.stamp)
    encoded = {}
    for box in boxes:
        tile = image.resize(sent_size(box, max_side), Image.Resampling.LANCZOS, box)
        data = io.BytesIO()
        pad_with_white(tile, _MIN_SENT_SIDE).save(data, "JPEG", quality=92, subsampling=0)
        encoded[box] = EncodedImage("image/jpeg", data.getvalue())
    return encoded


def pad_with_white(image: Image.Image, min_side: int) -> Image.Image:
    """Return an RGB copy that is padded at the right and the bottom, to at least `min_side`."""
    padded = Image.new("RGB", (max(image.width, min_side), max(image.height, min_side)), "white")
    padded.paste(image)
    return padded


# Rendering files that have pages


def render_tiff(path: str, stamp: Stamp, folder: Path) -> list[Path]:
    """Return a PNG in `folder` for each page of a TIFF. An image of one page gives no file."""
    with unchanged(path, stamp), open_media(path) as media:
        if not _has_pages(media):
            return []
        times_us = media.timeline.times_us.tolist()
        files = _page_files(path, len(times_us), folder)
        for time_us, file in zip(times_us, files, strict=True):
            if not file.exists():
                _save_page(next(media.pictures([time_us])), file)
    return files


@contextmanager
def open_pdf(path: str, stamp: Stamp) -> Iterator[Any]:
    """Open a PDF in PDFium, which no other thread may use until the block ends."""
    import pypdfium2

    data = _read_file(path, stamp)
    try:
        with _pdfium_lock, closing(pypdfium2.PdfDocument(data)) as document:
            yield document
    except pypdfium2.PdfiumError as error:
        raise MediaError(path, f"cannot be read as a PDF: {first_line(error)}") from error


def _render_pdf(path: str, stamp: Stamp, folder: Path) -> list[Path]:
    """Return a PNG in `folder` for each page of a PDF."""
    with open_pdf(path, stamp) as document:
        files = _page_files(path, len(document), folder)
        document.init_forms()  # or what was typed into a form would be missing
        for index, file in enumerate(files):
            if not file.exists():
                _render_pdf_page(document, index, file)
    return files


def _render_pdf_page(document: Any, index: int, file: Path) -> None:
    with closing(document[index]) as page:
        short_side, long_side = sorted(max(side, 1) for side in page.get_size())
        scale = min(_PDF_SHORT_SIDE / short_side, _PDF_MAX_SIDE / long_side)
        with closing(page.render(scale)) as bitmap:
            _save_page(bitmap.to_pil(), file)


def _page_files(path: str, page_count: int, folder: Path) -> list[Path]:
    """Make `folder`, and name a file in it for each page. An earlier run may have written some."""
    if page_count > _MAX_PAGES:
        raise MediaError(path, f"its {page_count:,} pages are past the limit of {_MAX_PAGES}")
    folder.mkdir(parents=True, exist_ok=True)
    return [folder / f"{number}.png" for number in range(1, page_count + 1)]


def _save_page(image: Image.Image, file: Path) -> None:
    with atomic_write(file) as target:
        image.info.clear()  # so that the file has no metadata, and may be sent as it is
        image.save(target, "PNG", compress_level=1)
