"""A PDF's pages as image files, drawn by PDFium."""

import threading
from contextlib import closing
from pathlib import Path

import pypdfium2

from reelvec.errors import MediaError, first_line
from reelvec.io.writing import atomic_write

MAX_PAGES = 100
_SHORT_SIDE, _LONGEST_SIDE = 1400, 20_000  # pixels; an A4 page stays within the default max_side
_one_at_a_time = threading.Lock()  # PDFium is not thread-safe


def draw_pages(path: str, data: bytes, folder: Path) -> list[Path]:
    """Return a file in `folder` for each page. One that is there is not drawn again."""
    try:
        with _one_at_a_time, closing(pypdfium2.PdfDocument(data)) as document:
            if len(document) > MAX_PAGES:
                cause = f"its {len(document):,} pages are past the limit of {MAX_PAGES}"
                raise MediaError(path, cause)
            document.init_forms()  # or what was typed into a form would be missing
            folder.mkdir(parents=True, exist_ok=True)
            files = [folder / f"{number + 1}.png" for number in range(len(document))]
            for number, file in enumerate(files):
                if not file.exists():
                    _draw(document, number, file)
            return files
    except pypdfium2.PdfiumError as error:
        raise MediaError(path, f"cannot be read as a PDF: {first_line(error)}") from error


def _draw(document: pypdfium2.PdfDocument, number: int, target: Path) -> None:
    with closing(document[number]) as page:
        short, long = sorted(max(side, 1) for side in page.get_size())
        scale = min(_SHORT_SIDE / short, _LONGEST_SIDE / long)
        with closing(page.render(scale)) as bitmap, atomic_write(target) as file:
            bitmap.to_pil().save(file, "PNG", compress_level=1)
