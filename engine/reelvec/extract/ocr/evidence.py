"""The evidence check: a model's claims are compared with what their pages print.

A claim is held only on evidence against it. Each gets one of these results, the best first:

- confirmed: the value is printed under its property's own name, or an alias.
- relabelled: it is under a label that means the same, or under the one that the model quotes.
- elsewhere: its words or digits are on the page, and nothing there says that they are another's.
- unverified: it is not found, but the page was not read well enough to say that it is not there.
- other_row: it is on the page only as another property's value, or another variant's.
- not_found: it is not on a page that was read well.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from reelvec.extract.claims import Check, Claim, Place, same_variant
from reelvec.extract.images import Page
from reelvec.extract.matching import has_number
from reelvec.extract.notation import has_digit, tidy
from reelvec.extract.ocr.cells import Cell
from reelvec.extract.ocr.figures import figures_in, is_code_like, is_only_figure, opens_with_figure
from reelvec.extract.ocr.labels import EXACT, MIN_FIT, name_terms
from reelvec.extract.ocr.layout import Pair
from reelvec.extract.ocr.reading import PageReading
from reelvec.extract.ocr.sighting import is_number, is_same, numbers_in, shows
from reelvec.extract.ocr.terms import glossary
from reelvec.extract.ocr.values import dimensions_of, values_for
from reelvec.extract.settings import CheckName
from reelvec.io.tables import plain_name

_BEST_FIRST: tuple[Check, ...] = (
    "confirmed", "relabelled", "elsewhere", "unverified", "other_row", "not_found",
)  # fmt: skip
_REASONS = {
    "other_row": "OCR finds this only as the value of another property or variant",
    "not_found": "OCR does not find this on the image",
}
_CLEAR_FIT = 0.85  # from here on, a label is clearly a property's
_MIN_SURE_SCORE = 0.7
_MIN_LEGIBLE_SCORE = 0.5
_MAX_UNSURE_SHARE = 0.4  # of the cells of a page that is read well
_MIN_CELLS = 3
_LEADING_LABEL = re.compile(r"[^:：]+")


class CheckResult(NamedTuple):
    """What a page says of one claim, and where on the page it says so."""

    check: Check
    places: Sequence[Place] = ()  # several, if rows of a size table share the value


def needs_check(claim: Claim) -> bool:
    return claim.check == "unchecked" and not claim.held


def pages_lacking_a_number(
    claims: Iterable[Claim], readings: Mapping[Page, PageReading]
) -> list[Page]:
    """Return the pages of PDFs on whose own text alone a number would be held as not found."""
    lacking: list[Page] = []
    for claim in filter(needs_check, claims):
        pages = [tile.page for tile in claim.tiles if tile.page in readings]
        from_pdf = [page for page in pages if readings[page].text.is_from_pdf]
        if from_pdf and all(
            check_on_page(claim, readings[page]).check == "not_found" for page in pages
        ):
            lacking += from_pdf
    return list(dict.fromkeys(lacking))


def check_claims(
    claims: Iterable[Claim], readings: Mapping[Page, Sequence[PageReading]], strictness: CheckName
) -> list[Claim]:
    """Return the claims with their results. `readings` lacks the pages on which OCR failed."""
    checked = []
    for claim in claims:
        checked += _checked(claim, readings, strictness) if needs_check(claim) else [claim]
    return checked


def _checked(
    claim: Claim, readings: Mapping[Page, Sequence[PageReading]], strictness: CheckName
) -> list[Claim]:
    """Give a claim to the page that bears it out best, with a copy for each row that it is in."""
    results = [
        (page, result)
        for page in dict.fromkeys(tile.page for tile in claim.tiles)
        for result in [check_on_page(claim, reading) for reading in readings.get(page, ())]
        or [CheckResult("unverified")]
    ]
    page, (check, places) = min(results, key=lambda entry: _BEST_FIRST.index(entry[1].check))
    tiles = sorted(claim.tiles, key=lambda tile: tile.page != page)
    is_excused = check == "other_row" and strictness == "loose"
    # Words are never held, since a colour or a shape need not be printed.
    held = _REASONS.get(check, "") if has_number(claim.value) and not is_excused else ""
    claim = replace(claim, check=check, tiles=tiles, held=held)
    copies = [
        replace(claim, place=place, variant=place.variant or claim.variant) for place in places
    ]
    return copies or [claim]


def check_on_page(claim: Claim, reading: PageReading) -> CheckResult:
    """Look for a value under its property's label, and then anywhere on the page."""
    own_pairs = _own_pairs(claim, reading)
    hits = [pair for pair in own_pairs if shows(claim.name, claim.value, pair.value, pair.unit)]
    cells = [pair.cell for pair in hits] or _cells_showing(claim, reading)
    if not cells:
        is_absent = has_number(claim.value) and _is_read_well(reading, own_pairs)
        return CheckResult("not_found" if is_absent else "unverified")
    if _has_anothers_unit(claim, reading, hits):
        return CheckResult("other_row", [Place(cells[0].box)])
    if hits:
        return _check_in_own_pairs(claim, reading, own_pairs, hits)
    is_contradicted = any(_contradicts(claim, pair, reading) for pair in own_pairs)
    free = [cell for cell in cells if not _is_anothers(claim, cell, reading, is_contradicted)]
    return CheckResult("elsewhere" if free else "other_row", [Place((free or cells)[0].box)])


def _own_pairs(claim: Claim, reading: PageReading) -> list[Pair]:
    """Return the pairs whose label fits a claim's property, or is the one that the model quotes.

    That a quoted label such as "Ue" names the property is the model's word. It is not taken where
    the label fits another property, or where the page has the property's name too.
    """
    quoted = plain_name(_quoted_label(claim))
    fitting = []
    as_quoted = []
    for pair in reading.pairs:
        fits = reading.labels.fits(pair.label, pair.headings)
        best_fit = max(fits.values(), default=0)
        if claim.name in fits and (best_fit < _CLEAR_FIT or fits[claim.name] > 0.9 * best_fit):
            fitting.append(pair)
        elif quoted and plain_name(pair.label) == quoted and not reading.statements_in(pair.cell):
            as_quoted.append(pair)
    is_named = any(
        _fit(claim, pair, reading) >= _CLEAR_FIT and has_digit(pair.value) for pair in fitting
    )
    return fitting if is_named else fitting + as_quoted


def _quoted_label(claim: Claim) -> str:
    label = _LEADING_LABEL.match(tidy(claim.printed).replace(tidy(claim.value), ":"))
    return label[0] if label else ""


def _check_in_own_pairs(
    claim: Claim, reading: PageReading, own_pairs: Sequence[Pair], hits: Sequence[Pair]
) -> CheckResult:
    variant_pairs = [pair for pair in own_pairs if same_variant(pair.variant, claim.variant)]
    variant_hits = [pair for pair in hits if pair in variant_pairs or not pair.variant]
    if variant_pairs and not variant_hits:
        return CheckResult("other_row", [Place(hits[0].cell.box)])
    hits = variant_hits if variant_pairs else hits
    whole = [pair for pair in hits if is_same(claim.name, claim.value, pair.value, pair.unit)]
    general = [pair for pair in whole if pair.limit not in ("min", "max")]
    named = [pair for pair in general if _fit(claim, pair, reading) == EXACT]
    check: Check = "confirmed" if named else "relabelled" if whole else "elsewhere"
    return CheckResult(check, [reading.place_of(pair) for pair in named or whole or hits])


def _fit(claim: Claim, pair: Pair, reading: PageReading) -> float:
    return reading.labels.fits(pair.label, pair.headings).get(claim.name, 0)


def _contradicts(claim: Claim, pair: Pair, reading: PageReading) -> bool:
    """Say whether a pair is clearly the property's, and clearly gives it some figure."""
    is_quoted = plain_name(pair.label) == plain_name(_quoted_label(claim))
    is_clear = (is_quoted or _fit(claim, pair, reading) >= _CLEAR_FIT) and pair.form != "phrase"
    return is_clear and has_digit(pair.value) and pair.cell.score >= _MIN_SURE_SCORE


def _cells_showing(claim: Claim, reading: PageReading) -> list[Cell]:
    """Return the cells that show a value, or its first number if its numbers are apart."""
    cells = [
        cell
        for cell in reading.cells
        if shows(claim.name, claim.value, cell.text, reading.unit_of(cell))
    ]
    cells += [
        pair.cell
        for pair in reading.pairs
        if is_same(claim.name, claim.value, f"{pair.label} {pair.value}")  # "IP" and "21"
    ]
    numbers = numbers_in(claim.value)
    if cells or len(numbers) < 2:
        return cells
    # A size may be put together from a drawing, and a range from two columns.
    cells_by_number = [
        [
            cell
            for cell in reading.cells
            if len(printed := numbers_in(cell.text)) == 1
            and is_number(claim.name, number, printed[0], reading.unit_of(cell))
        ]
        for number in numbers
    ]
    return cells_by_number[0] if all(cells_by_number) else []


def _is_anothers(claim: Claim, cell: Cell, reading: PageReading, is_contradicted: bool) -> bool:
    """Say whether a cell that shows a value is clearly about something else.

    It is if it states another property. If the property's own row gives another figure, so is any
    cell with a label, and any number that lacks the value's unit.
    """
    for statement in reading.statements_in(cell):
        shows_it = any(is_same(claim.name, claim.value, value) for value in statement.values)
        if statement.name != claim.name and statement.fit >= _CLEAR_FIT and shows_it:
            return True
    if not is_contradicted:
        return False
    has_label = any(reading.labels.is_label(pair.label) for pair in reading.pairs_in(cell))
    return (
        has_label
        or not is_same(claim.name, claim.value, cell.text)
        or not any(figure.unit for figure in figures_in(cell.text))
    )


def _has_anothers_unit(claim: Claim, reading: PageReading, hits: Sequence[Pair]) -> bool:
    """Say whether a value is a measure of another kind than its property: a voltage in hertz.

    The page's own word counts for more. "Power: 5V" does give the power, as its maker means it.
    """
    value = tidy(claim.value)
    item = next((item for item in reading.labels.schema if item.name == claim.name), None)
    if not item or not opens_with_figure(value) or not figures_in(value)[0].unit:
        return False
    dimensions = dimensions_of(item)
    if any(figure.dimension in dimensions for figure in figures_in(value)):
        return False
    for pair in hits:
        is_named = _fit(claim, pair, reading) >= (_CLEAR_FIT if dimensions else MIN_FIT)
        if is_named and not (dimensions and values_for(item, pair.value, pair.unit)):
            return False
    is_measure = is_only_figure(value) and not is_code_like(figures_in(value)[0])
    return bool(dimensions) or (is_measure and name_terms(item).noun in glossary().never_measured)


def _is_read_well(reading: PageReading, own_pairs: Sequence[Pair]) -> bool:
    """Say whether OCR is sure of most of a page, and of what stands with the property's label."""
    unsure = [cell for cell in reading.cells if cell.score < _MIN_SURE_SCORE]
    if len(reading.cells) < _MIN_CELLS or len(unsure) > _MAX_UNSURE_SHARE * len(reading.cells):
        return False
    return not own_pairs or any(pair.cell.score >= _MIN_LEGIBLE_SCORE for pair in own_pairs)
