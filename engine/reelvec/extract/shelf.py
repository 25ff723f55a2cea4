"""Image work on threads: surveys and OCR, each done once for any content, and remembered."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from reelvec.errors import MediaError
from reelvec.extract.inputs.folders import URLS_ARE_NOT_FETCHED
from reelvec.extract.ocr.lines import Line
from reelvec.extract.pages import Page, draw_scan, hash_file, make_page, read_file, survey
from reelvec.machine import installed_version, step_back, usable_cores
from reelvec.media.files import Stamp, is_url
from reelvec.memo import Memo

T = TypeVar("T")
_MAX_THREADS = 32
_SURVEY, _OCR = "survey 2", "ocr 1"  # raise a number when its result would change


class Once:
    """Those who want one key at one time share one task."""

    def __init__(self) -> None:
        self._running: dict[object, asyncio.Future[Any]] = {}

    async def __call__(self, key: object, work: Callable[[], Awaitable[Any]]) -> Any:
        if key not in self._running:
            self._running[key] = task = asyncio.ensure_future(work())
            task.add_done_callback(lambda _: self._running.pop(key))
        return await self._running[key]


class Shelf:
    """Its methods raise `MediaError`. The pages of PDFs and TIFFs are drawn into `folder`."""

    def __init__(self, memo: Memo, folder: Path) -> None:
        self._memo, self._folder, self._once = memo, folder, Once()
        threads = min(usable_cores(), _MAX_THREADS)
        self._decoders = ThreadPoolExecutor(threads)
        # OCR would take every core from the threads that keep the model's server fed.
        self._ocr_lanes = ThreadPoolExecutor(threads, initializer=step_back)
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
