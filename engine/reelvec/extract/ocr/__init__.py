"""OCR: the printed text on a page, the property that it belongs to, and what it bears out.

`OcrEngine` finds a page's lines of text. `cells` cuts them into labels and other cells, and
`layout` pairs each label with its values. Two things use those pairs: `OcrReader` reports them as
claims, and `evidence` checks a model's claims against them.
"""

import asyncio
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from reelvec.errors import MediaError, first_line
from reelvec.extract.cache import CachingThreadPool
from reelvec.extract.claims import Claim, Findings
from reelvec.extract.images import Page, Tile, decode, pad_with_white
from reelvec.extract.notation import is_bare, split_values, unit_in_name, with_shared_unit
from reelvec.extract.ocr.cells import Line
from reelvec.extract.ocr.layout import LabelledValue, Layout, place_of
from reelvec.extract.products import Product
from reelvec.extract.settings import OCR
from reelvec.io.cache import ResultCache
from reelvec.system import installed_version, lower_priority

OCR_NOTICE = (
    "reading with OCR, which finds only values that are printed beside or under a property's name; "
    "it cannot see colours, shapes or drawings, and knows no synonyms. Name a --model for those"
)
_OCR_VERSION = "ocr 1"  # part of a cache key: raise it when a page would give other lines
_MIN_SURE_SCORE = 0.8  # below it, RapidOCR has often dropped or changed a character

_MAX_SIDE = 2000  # RapidOCR's own limit
_MIN_SIDE = 64
_MAX_ASPECT = 3  # its detector enlarges the short side to 736, whatever the long one becomes
_RAPIDOCR_OPTIONS = {
    "Global.log_level": "critical",
    "Global.use_cls": False,  # it would turn a lone 6 into a 9
    "EngineConfig.onnxruntime.intra_op_num_threads": 1,  # there is an engine for each core
    "EngineConfig.onnxruntime.enable_cpu_mem_arena": True,
}
_per_thread = threading.local()


class OcrEngine:
    """RapidOCR on a thread for each core. It reads each picture once, and caches the lines.

    It uses the Chinese and English models that ship in RapidOCR's wheel.
    """

    def __init__(self, cache: ResultCache) -> None:
        # At full priority, OCR would take every core from the threads that keep a server fed.
        self._pool = CachingThreadPool(cache, initializer=lower_priority)
        self._library_version = installed_version("rapidocr")

    def close(self) -> None:
        self._pool.close()

    async def lines(self, page: Page) -> list[Line]:
        """Return the lines of text on a page, or raise `MediaError`."""
        key = _OCR_VERSION, self._library_version, page.pixel_hash
        lines = await self._pool.run_cached(key, _recognize_page, page)
        return [Line(text, tuple(corners), score) for text, corners, score in lines]


class OcrReader:
    """The reader that needs no model: it claims the values that are printed with their labels."""

    name = OCR

    def __init__(self, engine: OcrEngine) -> None:
        self._engine = engine

    async def read(self, product: Product, tiles: Sequence[Tile], findings: Findings) -> None:
        pages = dict.fromkeys(tile.page for tile in tiles)
        reads = [self._read_page(product, page, findings) for page in pages]
        for claims in await asyncio.gather(*reads):
            findings.claims += claims

    async def _read_page(self, product: Product, page: Page, findings: Findings) -> list[Claim]:
        try:
            lines = await self._engine.lines(page)
        except MediaError as error:
            findings.add_unreadable(page.name, error.reason)
            return []
        findings.usable_reads += 1
        pairs = await asyncio.to_thread(lambda: Layout(lines, product.schema).pairs)
        claims = []
        for pair in pairs:
            place = place_of(pair, pairs)
            for value in values_in(pair):
                claim = Claim(
                    name=pair.name,
                    value=value,
                    printed=f"{pair.label.text}: {pair.cell.text}",
                    variant=pair.variant,
                    tiles=[Tile(page, page.whole)],
                    reader=OCR,
                    check="confirmed",
                    place=place,
                    held="" if pair.cell.score >= _MIN_SURE_SCORE else "OCR is unsure of it",
                )
                claims.append(claim)
        return claims


def values_in(pair: LabelledValue) -> Iterator[str]:
    """Yield each value in a cell. A bare number gets its column's unit, unless its name has it."""
    unit = "" if pair.unit == unit_in_name(pair.name).unit else pair.unit
    for piece in with_shared_unit(split_values(pair.cell.text)):
        if any(map(str.isalnum, piece)) and piece.upper() != "N/A":
            yield piece + unit if is_bare(piece) else piece


def _recognize_page(page: Page) -> list[Line]:
    """Read each tile. Where two overlap, each gives the lines on its side of the middle."""
    image = decode(page.path, page.stamp)
    lines = []
    for index, box in enumerate(page.boxes):
        is_last = index == len(page.boxes) - 1
        top = (page.boxes[index - 1].bottom + box.top) / 2 if index else 0
        bottom = box.bottom if is_last else (box.bottom + page.boxes[index + 1].top) / 2
        for text, corners, score in _recognize_tile(page, image.crop(box)):
            corners = corners + np.array([box.left, box.top])
            middle_y = corners[:, 1].mean()
            if top <= middle_y < bottom:
                lines.append(Line(text, tuple(corners.ravel().round(1).tolist()), round(score, 3)))
    return lines


def _recognize_tile(page: Page, tile: Image.Image) -> list[tuple[str, Any, float]]:
    """Return each line's text, its corners [4, 2] in the tile's pixels, and its score."""
    scale = min(1, _MAX_SIDE / max(tile.size))
    tile.thumbnail((_MAX_SIDE, _MAX_SIDE))
    padded = pad_with_white(tile, max(_MIN_SIDE, max(tile.size) // _MAX_ASPECT))
    rapidocr = _this_threads_rapidocr()
    try:
        result = rapidocr(padded)
    except Exception as error:  # the library raises every kind
        raise MediaError(page.path, f"OCR failed: {first_line(error)}", lasting=False) from error
    if not getattr(result, "txts", None):
        return []
    corners = np.asarray(result.boxes, np.float64) / scale
    texts = [text.replace("°℃", "℃") for text in result.txts]  # it may read the ring twice
    return list(zip(texts, corners, map(float, result.scores), strict=True))


def _this_threads_rapidocr() -> Any:
    if not hasattr(_per_thread, "rapidocr"):
        from rapidocr import RapidOCR

        _per_thread.rapidocr = RapidOCR(params=_RAPIDOCR_OPTIONS)
    return _per_thread.rapidocr
