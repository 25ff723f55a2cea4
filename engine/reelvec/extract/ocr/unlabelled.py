"""Values that are printed with no label, and say by their form or place what they are.

"50Hz" is a frequency and "IP65" an ingress rating. The code in a page's headline is a model, and a
word that is also the domain of the printed web address is a brand.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from reelvec.extract.claims import Claim, Place
from reelvec.extract.images import Page, Tile
from reelvec.extract.matching import Meaning, meaning_of
from reelvec.extract.ocr.cells import Cell
from reelvec.extract.ocr.figures import figures_in, is_code_like
from reelvec.extract.ocr.reading import PageReading
from reelvec.extract.ocr.terms import glossary
from reelvec.extract.settings import OCR

_MIN_FIT = 0.85  # of a value's noun to a property
_MIN_SCORE = 0.7
_HEADLINE_SHARE = 0.75  # of the height of the page's tallest text
_MODEL_CODE = re.compile(
    r"(?<![-/.A-Za-z\d])(?!IP\d)(?=[-A-Z\d]*\d\d)[A-Z]{1,6}-?\d[-A-Z\d]{2,}(?![a-z/.])"
)
_CONDITION = re.compile("[=@].*")
_DOMAIN = re.compile(r"(?i)(?:www\.|@)([a-z]{3,})\.(?:com|cn|net|de)\b")


class _Unlabelled(NamedTuple):
    """A value with no label, and the noun that it states."""

    noun: str
    value: str
    cell: Cell


def unlabelled_claims(readings: Mapping[Page, PageReading]) -> dict[str, list[Claim]]:
    """Return, by property, a claim for each distinct value that the pages print with no label."""
    claims: dict[str, dict[Meaning, Claim]] = defaultdict(dict)
    for number, (page, reading) in enumerate(readings.items()):
        found = [*_self_naming_values(reading), *_brands(reading)]
        found += _headline_models(reading) if number == 0 else []
        for noun, value, cell in found:
            fits = reading.labels.fits(noun)
            name = max(fits, key=fits.__getitem__, default="")
            if name and fits[name] > _MIN_FIT and cell.score >= _MIN_SCORE:
                claim = Claim(name, value, cell.text, tiles=[Tile(page, page.whole)], reader=OCR)
                claim.check = "elsewhere"
                claim.place = Place(cell.box)
                claims[name].setdefault(meaning_of(name, value), claim)
    return {name: list(by_meaning.values()) for name, by_meaning in claims.items()}


def _self_naming_values(reading: PageReading) -> Iterator[_Unlabelled]:
    known = glossary()
    for cell in reading.cells:
        pairs = reading.pairs_in(cell)
        if any(pair.form != "column" and reading.labels.is_label(pair.label) for pair in pairs):
            continue
        for figure in figures_in(_CONDITION.sub("", cell.text)):
            if (noun := known.noun_by_dimension.get(figure.dimension)) and not is_code_like(figure):
                yield _Unlabelled(noun, figure.text, cell)
        for noun, pattern in known.patterns.items():
            yield from (_Unlabelled(noun, value, cell) for value in pattern.findall(cell.text))


def _headline_models(reading: PageReading) -> Iterator[_Unlabelled]:
    tallest = max((cell.height for cell in reading.cells), default=0)
    for cell in reading.cells:
        if cell.height >= _HEADLINE_SHARE * tallest and not cell.is_inline:
            yield from (_Unlabelled("model", code, cell) for code in _MODEL_CODE.findall(cell.text))


def _brands(reading: PageReading) -> Iterator[_Unlabelled]:
    domains = {domain for cell in reading.cells for domain in _DOMAIN.findall(cell.text)}
    for cell in sorted(reading.cells, key=lambda cell: -cell.height):
        for word in cell.text.split():
            if any(word.rstrip(",®™").lower() == domain.lower() for domain in domains):
                yield _Unlabelled("brand", word.rstrip(",®™"), cell)
