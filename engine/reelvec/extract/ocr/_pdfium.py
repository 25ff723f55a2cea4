"""The lines of a PDF page's own text, placed on the picture that is rendered of that page."""

import ctypes
import math
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pypdfium2
import pypdfium2.raw as pdfium
from PIL import Image

from reelvec.extract.images import Box, PdfPage, open_pdf
from reelvec.extract.notation import has_digit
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
_MIN_CONTRAST = 16  # in grey levels of 255
_RAISED = str.maketrans("0123456789-", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻")
_PRIVATE_SYMBOLS = 0xF000  # where symbol fonts put their letters


class _Glyph(NamedTuple):
    """A character and its box, on a picture that is turned until the character is upright."""

    character: str
    quarter_turns: int
    left: float
    top: float
    right: float
    bottom: float


def own_lines(source: PdfPage, image: Image.Image) -> list[Line] | None:
    """Return the lines that a page's picture shows, or None if it has no text to go by."""
    with (
        open_pdf(source.path, source.stamp) as document,
        closing(document[source.page_index]) as page,
    ):
        if _has_form_fields(page):
            return None  # what is typed into a form is not in the page's text
        has_pictures = _picture_share(page) > _LARGE_PICTURE_SHARE
        if has_pictures and _has_hidden_text(page):
            return None
        with closing(page.get_textpage()) as text_page:
            glyphs = list(_glyphs(page, text_page, image.size))
    printed = [glyph.character for glyph in glyphs if glyph.character != " "]
    garbled = sum(unicodedata.category(character)[0] == "C" for character in printed)
    needed = _MIN_CHARACTERS_BESIDE_PICTURES if has_pictures else _MIN_CHARACTERS
    if len(printed) < needed or garbled > _MAX_GARBLED_SHARE * len(printed):
        return None
    lines = [_make_line(run) for run in _runs(glyphs)]
    is_scattered = len(lines) > _MAX_LINES_PER_CHARACTER * len(printed)
    grey = image.convert("L")
    visible = [line for line in lines if _has_ink(grey, _bounds(line))]
    return None if is_scattered or _has_overprinted_number(visible) else visible


def _bounds(line: Line) -> Box:
    xs = line.corners[::2]
    ys = line.corners[1::2]
    return Box(int(min(xs)), int(min(ys)), math.ceil(max(xs)) + 1, math.ceil(max(ys)) + 1)


def _has_ink(grey: Image.Image, box: Box) -> bool:
    """Say whether anything shows in a box. Text may be white on white, or painted over."""
    return bool(np.ptp(np.asarray(grey.crop(box))) >= _MIN_CONTRAST)


def _has_overprinted_number(lines: Sequence[Line]) -> bool:
    """Say whether one number lies on another, as where a value was corrected with a patch."""
    numbers = [(_bounds(line), line.text) for line in lines if has_digit(line.text)]
    numbers.sort(key=lambda entry: entry[0].top)
    for index, (box, text) in enumerate(numbers):
        for other, other_text in islice(numbers, index + 1, None):
            height = min(box.bottom - box.top, other.bottom - other.top)
            if other.top > box.top + 0.3 * height:
                break
            shared = min(box.right, other.right) - max(box.left, other.left)
            narrower = min(box.right - box.left, other.right - other.left)
            if shared > max(0.7 * narrower, 0.7 * height) and text != other_text:
                return True
    return False


def _has_form_fields(page: Any) -> bool:
    for index in range(pdfium.FPDFPage_GetAnnotCount(page)):
        annotation = pdfium.FPDFPage_GetAnnot(page, index)
        kind = pdfium.FPDFAnnot_GetSubtype(annotation)
        pdfium.FPDFPage_CloseAnnot(annotation)
        if kind in (pdfium.FPDF_ANNOT_WIDGET, pdfium.FPDF_ANNOT_FREETEXT):
            return True
    return False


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
    return Line("".join(_with_superscripts(run)), corners, middles)


def _with_superscripts(run: Sequence[_Glyph]) -> Iterator[str]:
    """Yield a run's characters. A raised digit stays raised, or 10⁹ would be 109."""
    base = run[0]
    for glyph in run:
        height = base.bottom - base.top
        is_small = glyph.bottom - glyph.top < 0.85 * height
        if is_small and glyph.bottom < base.bottom - 0.2 * height:
            yield glyph.character.translate(_RAISED)
        else:
            yield glyph.character
            base = glyph if glyph.character.isalnum() else base
