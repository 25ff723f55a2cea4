"""The lines of a PDF page's own text, placed on the picture that is rendered of that page."""

import ctypes
import math
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import pypdfium2
import pypdfium2.raw as pdfium

from reelvec.extract.images import PdfPage, open_pdf
from reelvec.extract.ocr.lines import Line

_MIN_CHARACTERS = 20  # with fewer, the page is a scan or its letters are drawn as shapes
_MIN_CHARACTERS_BESIDE_PICTURES = 300  # with fewer, large pictures are what the page says
_MAX_CHARACTERS = 100_000
_MAX_GARBLED_SHARE = 0.1  # of the characters, in a font that does not say what they are
_LARGE_PICTURE_SHARE = 0.3  # of the page
_MAX_LINES_PER_CHARACTER = 0.7  # with more, the characters are written in no order
_MAX_GAP_IN_HEIGHTS = 1
# What the Symbol font prints for these letters. Taken as they are, 5 µA would be 5 mA.
_SYMBOL_FONT = {
    "m": "μ", "W": "Ω", "F": "Φ", "f": "φ", "D": "Δ", "l": "λ", "q": "θ", "h": "η",
    "£": "≤", "³": "≥", "´": "×", "°": "°", "±": "±", "~": "~", "-": "-", "+": "+",
}  # fmt: skip
_PRIVATE_SYMBOLS = 0xF000  # where symbol fonts put their letters


class _Glyph(NamedTuple):
    """A character and its box, on a picture that is turned until the character is upright."""

    character: str
    quarter_turns: int
    left: float
    top: float
    right: float
    bottom: float


def own_lines(source: PdfPage, size: tuple[int, int]) -> list[Line] | None:
    """Return the lines on a picture of `size`, or None if the page has no text to go by."""
    with (
        open_pdf(source.path, source.stamp) as document,
        closing(document[source.page_index]) as page,
    ):
        has_form = document.get_formtype() != pdfium.FORMTYPE_NONE
        if has_form and pdfium.FPDFPage_GetAnnotCount(page):
            return None  # what is typed into a form is not in the page's text
        has_pictures = _picture_share(page) > _LARGE_PICTURE_SHARE
        if has_pictures and _has_hidden_text(page):
            return None
        with closing(page.get_textpage()) as text_page:
            glyphs = list(_glyphs(page, text_page, size))
    printed = [glyph.character for glyph in glyphs if glyph.character != " "]
    garbled = sum(unicodedata.category(character)[0] == "C" for character in printed)
    needed = _MIN_CHARACTERS_BESIDE_PICTURES if has_pictures else _MIN_CHARACTERS
    if len(printed) < needed or garbled > _MAX_GARBLED_SHARE * len(printed):
        return None
    lines = [_make_line(run) for run in _runs(glyphs)]
    is_scattered = len(lines) > _MAX_LINES_PER_CHARACTER * len(printed)
    return None if is_scattered else lines


def _picture_share(page: Any) -> float:
    """Return how much of a page its pictures cover."""
    width, height = page.get_size()
    bounds = [item.get_bounds() for item in page.get_objects([pdfium.FPDF_PAGEOBJ_IMAGE])]
    area = sum((right - left) * (top - bottom) for left, bottom, right, top in bounds)
    return float(area / max(1, width * height))


def _has_hidden_text(page: Any) -> bool:
    """Say whether a page has invisible text, as a scanner's own OCR lays over its picture."""
    return any(
        pdfium.FPDFTextObj_GetTextRenderMode(item) == pdfium.FPDF_TEXTRENDERMODE_INVISIBLE
        for item in page.get_objects([pdfium.FPDF_PAGEOBJ_TEXT])
    )


def _glyphs(page: Any, text_page: Any, size: tuple[int, int]) -> Iterator[_Glyph]:
    """Yield the characters that lie on the picture, in the order in which they are written."""
    width, height = size
    to_picture = pypdfium2.PdfPosConv(page, (0, 0, width, height, 0)).to_bitmap
    page_turns = page.get_rotation() // 90
    for index in range(min(text_page.count_chars(), _MAX_CHARACTERS)):
        left, bottom, right, top = text_page.get_charbox(index, loose=True)
        first = complex(*to_picture(left, top))
        second = complex(*to_picture(right, bottom))
        if not (0 <= first.real <= width and 0 <= first.imag <= height):
            continue
        angle = pdfium.FPDFText_GetCharAngle(text_page, index)
        angle += math.pi if pdfium.FPDFText_GetFontSize(text_page, index) < 0 else 0
        quarter_turns = (round(angle / (math.pi / 2)) + page_turns) % 4
        upright = [corner / 1j**quarter_turns for corner in (first, second)]
        xs = sorted(corner.real for corner in upright)
        ys = sorted(corner.imag for corner in upright)
        yield _Glyph(_character(text_page, index), quarter_turns, xs[0], ys[0], xs[1], ys[1])


def _character(text_page: Any, index: int) -> str:
    code = pdfium.FPDFText_GetUnicode(text_page, index)
    if pdfium.FPDFText_IsHyphen(text_page, index) or code == 0xAD:
        return "-"
    is_private = code & ~0xFF == _PRIVATE_SYMBOLS
    letter = chr(code & 0xFF if is_private else min(code, 0x10FFFF))
    if letter in _SYMBOL_FONT and "symbol" in _font_name(text_page, index).lower():
        return _SYMBOL_FONT[letter]
    return " " if is_private or letter.isspace() else letter  # the other symbols are bullets


def _font_name(text_page: Any, index: int) -> str:
    name = ctypes.create_string_buffer(128)
    pdfium.FPDFText_GetFontInfo(text_page, index, name, len(name), None)
    return name.value.decode("latin-1")


def _runs(glyphs: Sequence[_Glyph]) -> Iterator[list[_Glyph]]:
    """Yield each run of glyphs that follow closely on one another. It has no space at its ends."""
    run: list[_Glyph] = []
    has_space = False
    for glyph in glyphs:
        if glyph.character == " " or unicodedata.category(glyph.character)[0] == "C":
            has_space = True
            continue
        if run and not _follows(run[-1], glyph):
            yield run
            run = []
        elif run and has_space:
            run.append(run[-1]._replace(character=" "))
        run.append(glyph)
        has_space = False
    if run:
        yield run


def _follows(last: _Glyph, glyph: _Glyph) -> bool:
    lower, taller = sorted([last.bottom - last.top, glyph.bottom - glyph.top])
    shared_height = min(last.bottom, glyph.bottom) - max(last.top, glyph.top)
    return (
        glyph.quarter_turns == last.quarter_turns
        and shared_height > 0.4 * lower
        and last.left - 0.2 * taller <= glyph.left < last.right + _MAX_GAP_IN_HEIGHTS * taller
    )


def _make_line(run: Sequence[_Glyph]) -> Line:
    left = run[0].left
    right = max(left + 1, run[-1].right)
    by_height = sorted(run, key=lambda glyph: glyph.bottom - glyph.top)
    _, quarter_turns, _, top, _, bottom = by_height[len(run) // 2]
    corners: list[float] = []
    for x, y in (left, top), (right, top), (right, bottom), (left, bottom):
        corner = complex(x, y) * 1j**quarter_turns
        corners += [round(corner.real, 1), round(corner.imag, 1)]
    middles = [round(((glyph.left + glyph.right) / 2 - left) / (right - left), 4) for glyph in run]
    return Line("".join(glyph.character for glyph in run), corners, middles)
