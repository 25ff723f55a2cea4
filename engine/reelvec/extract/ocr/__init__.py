"""Image work on threads: surveys and OCR, each done once for any content, and remembered."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from reelvec.errors import MediaError
from reelvec.extract.cache import Once
from reelvec.extract.claims import Claim, Findings
from reelvec.extract.images import Page, Tile, draw_scan, hash_file, make_page, read_file, survey
from reelvec.extract.matching import unit_in_name
from reelvec.extract.notation import is_bare, split_values, with_shared_unit
from reelvec.extract.ocr.layout import Layout, Pair, place_of
from reelvec.extract.ocr.lines import Line
from reelvec.extract.products import URLS_ARE_NOT_FETCHED, Product
from reelvec.extract.settings import OCR
from reelvec.io.cache import ResultCache
from reelvec.media.files import Stamp, is_url
from reelvec.system import installed_version, lower_priority, usable_cores

T = TypeVar("T")
_MAX_THREADS = 32
_SURVEY, _OCR = "survey 2", "ocr 1"  # raise a number when its result would change


class Shelf:
    """Its methods raise `MediaError`. The pages of PDFs and TIFFs are drawn into `folder`."""

    def __init__(self, memo: ResultCache, folder: Path) -> None:
        self._memo, self._folder, self._once = memo, folder, Once()
        threads = min(usable_cores(), _MAX_THREADS)
        self._decoders = ThreadPoolExecutor(threads)
        # OCR would take every core from the threads that keep the model's server fed.
        self._ocr_lanes = ThreadPoolExecutor(threads, initializer=lower_priority)
        self._ocr_version = installed_version("rapidocr")

    def close(self) -> None:
        for pool in (self._ocr_lanes, self._decoders):
            pool.shutdown(cancel_futures=True)

    async def pages(self, folder: Path, name: str) -> list[Page]:
        if is_url(name):
            raise MediaError(name, URLS_ARE_NOT_FETCHED, lasting=False)
        path = os.path.join(folder, name)
        if not name.lower().endswith((".pdf", ".tif", ".tiff")):
            return [await self._page(name, path)]
        draw = _draw_pages if name.lower().endswith(".pdf") else draw_scan
        stamp, digest = await self._decoding(hash_file, path)
        files = await self._decoding(draw, path, stamp, self._folder / digest[:32])
        if not files and draw is draw_scan:  # a TIFF of one page
            return [await self._page(name, path)]
        return [
            replace(await self._page(f"{name}#page={number}", str(file)), is_drawn=True)
            for number, file in enumerate(files, 1)
        ]

    async def _page(self, name: str, path: str) -> Page:
        stamp, digest = await self._decoding(hash_file, path)
        facts = await self._remembered(
            self._decoders, partial(survey, path, stamp), _SURVEY, digest
        )
        return make_page(name, path, stamp, facts)

    def _decoding(self, work: Callable[..., T], *arguments: object) -> Awaitable[T]:
        return asyncio.wrap_future(self._decoders.submit(work, *arguments))

    async def lines(self, page: Page) -> list[Line]:
        key = _OCR, self._ocr_version, page.pixels
        found = await self._remembered(self._ocr_lanes, partial(_read_lines, page), *key)
        return [Line(text, tuple(corners), score) for text, corners, score in found]

    async def _remembered(
        self, pool: ThreadPoolExecutor, work: Callable[[], Any], *key: Any
    ) -> Any:
        async def compute() -> Any:
            self._memo.put(value := await asyncio.wrap_future(pool.submit(work)), *key)
            self._memo.commit()
            return value

        known = self._memo.get(*key)
        return await self._once(key, compute) if known is None else known


def _draw_pages(path: str, stamp: Stamp, folder: Path) -> list[Path]:
    from reelvec.extract._pdfium import draw_pages

    return draw_pages(path, read_file(path, stamp), folder)


def _read_lines(page: Page) -> list[Line]:
    from reelvec.extract.ocr._rapidocr import read_lines

    return read_lines(page)


# MERGED: The reader that needs no model.

OCR_NOTICE = (
    "reading with OCR, which finds only values that are printed beside or under a property's name; "
    "it cannot see colours, shapes or drawings, and knows no synonyms. Name a --model for those"
)
_SURE = 0.8  # RapidOCR's score; below it, it has often dropped or changed a character


class OcrReader:
    name = OCR

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf

    async def read(self, product: Product, tiles: Sequence[Tile], findings: Findings) -> None:
        pages = dict.fromkeys(tile.page for tile in tiles)
        for claims in await asyncio.gather(*(self._read(product, p, findings) for p in pages)):
            findings.claims += claims

    async def _read(self, product: Product, page: Page, findings: Findings) -> list[Claim]:
        tiles = [Tile(page, page.whole)]
        try:
            lines = await self._shelf.lines(page)
        except MediaError as error:
            findings.add_problem("unreadable_image", tiles, error.reason)
            return []
        findings.answered += 1
        claims = []
        pairs = await asyncio.to_thread(lambda: Layout(lines, product.schema).pairs)
        for pair in pairs:
            printed, place = f"{pair.label.text}: {pair.cell.text}", place_of(pair, pairs)
            held = "" if pair.cell.score >= _SURE else "OCR is unsure of it"
            claims += [
                Claim(pair.name, value, printed, pair.variant, tiles, OCR, "confirmed", place, held)
                for value in values_in(pair)
            ]
        return claims


def values_in(pair: Pair) -> Iterator[str]:
    """A bare number gets its column's unit, unless the property's own name carries that."""
    unit = "" if pair.unit == unit_in_name(pair.name)[1] else pair.unit
    for piece in with_shared_unit(split_values(pair.cell.text)):
        if any(map(str.isalnum, piece)) and piece.upper() != "N/A":
            yield piece + unit if is_bare(piece) else piece


# MERGED: Printed text: where it is, which property it belongs to, and whether it bears a claim out.
