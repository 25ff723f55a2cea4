"""The engine that reads a page's text: from a PDF itself where it can, and otherwise by OCR."""

from reelvec.extract.cache import CachingThreadPool
from reelvec.extract.images import Page, decode
from reelvec.extract.ocr._rapidocr import recognize_page
from reelvec.extract.ocr.frames import find_frames
from reelvec.extract.ocr.lines import PageText
from reelvec.io.cache import ResultCache
from reelvec.system import installed_version

_TEXT_VERSION = "page text 6"  # part of a cache key: raise it when a page would give other text


class OcrEngine:
    """A thread for each core, on which each page is read once. Its text is then cached."""

    def __init__(self, cache: ResultCache) -> None:
        self._pool = CachingThreadPool(cache)
        self._library_version = installed_version("rapidocr")

    def close(self) -> None:
        self._pool.close()

    async def read(self, page: Page, by_ocr: bool = False) -> PageText:
        """Return a page's text, or raise `MediaError`. `by_ocr` ignores a PDF's own text."""
        from_pdf = bool(page.pdf) and not by_ocr
        key = _TEXT_VERSION, self._library_version, page.pixel_hash, from_pdf
        return PageText.from_json(await self._pool.run_cached(key, _read_page, page, from_pdf))


def _read_page(page: Page, from_pdf: bool) -> PageText:
    image = decode(page.path, page.stamp)
    if from_pdf and page.pdf:
        from reelvec.extract.ocr._pdfium import own_lines

        if lines := own_lines(page.pdf, image):
            return PageText(lines, find_frames(image, lines), is_from_pdf=True)
    lines = recognize_page(page, image)
    return PageText(lines, find_frames(image, lines))
