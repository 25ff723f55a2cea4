"""The evidence check: a model's claims are compared with what OCR finds on their pages.

Each claim gets one of these results, of which the first is the best:

- confirmed: the value is in its property's row or column.
- relabelled: the property's name is not printed, and the value is under the label that the model
  quotes.
- elsewhere: it is on the page, under no label.
- other_row: it is only under another label or variant, or the property's own row says otherwise.
- not_found: it is nowhere.

`reason_to_hold` then decides from that result whether the claim is reported.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from reelvec.extract.claims import Check, Claim, Place, same_variant
from reelvec.extract.images import Page
from reelvec.extract.matching import has_number, is_code_name, is_quantity, same_value
from reelvec.extract.notation import (
    HAN,
    UNIT,
    has_digit,
    is_bare,
    normalize_value,
    split_values,
    tidy,
    unit_in_name,
    with_shared_unit,
)
from reelvec.extract.ocr.cells import Cell, Line
from reelvec.extract.ocr.layout import LabelledValue, Layout, enclosing_box, place_of
from reelvec.extract.schema import Schema
from reelvec.extract.settings import CheckName
from reelvec.io.tables import plain_name

_BEST_FIRST: tuple[Check, ...] = ("confirmed", "relabelled", "elsewhere", "other_row", "not_found")
_NUMBER_AND_UNIT = rf"[-+]?\d[\d.]*(?:[万亿]|(?: ?{UNIT})(?!\d))?"
# A figure with all that belongs to it, so that neither "-20" nor "20~60" bears out "20".
_WHOLE_FIGURE = re.compile(
    rf"(?<![A-Za-z\d.])(?<![A-Za-z\d][-/])[≤≥<>±]?φ?{_NUMBER_AND_UNIT}"
    rf"(?: ?[-~×±] ?φ?{_NUMBER_AND_UNIT})*(?![\d.A-Za-z]|[-/]\d)"
)
_LATIN_TOKEN = re.compile(rf"[^\s,;、()（）{HAN}]+")
_LEADING_LABEL = re.compile(r"[^\d:：]+")
_INCH_FRACTION = re.compile(r'\d/\d+ ?("|英寸|in)')
_SLASH_BETWEEN_OPTIONS = re.compile(r" ?/ ?(?=[-+]?\d|[A-Z]+\d)")


class CheckResult(NamedTuple):
    """What a page says of one claim, and where on the page it says so."""

    check: Check
    places: list[Place]  # several, if rows of a size table share the value


class PageEvidence:
    """The printed text of one page, against which claims are checked."""

    def __init__(self, lines: Sequence[Line], schema: Schema) -> None:
        self._lines = lines
        self._schema = schema
        self._layout = Layout(lines, schema)
        self._relabelled: dict[tuple[str, str], list[LabelledValue]] = {}  # by name and label

    def check(self, claim: Claim) -> CheckResult:
        """Look for a value under its property's label, and then anywhere on the page."""
        named_pairs = [pair for pair in self._layout.pairs if pair.name == claim.name]
        pairs = named_pairs or self._pairs_under_quoted_label(claim)
        success: Check = "confirmed" if named_pairs else "relabelled"

        hits = [pair for pair in pairs if _bears_out(claim, pair.cell.text, pair.unit)]
        variant_pairs = [pair for pair in pairs if same_variant(pair.variant, claim.variant)]
        variant_hits = [pair for pair in hits if not variant_pairs or pair in variant_pairs]
        if variant_hits:
            return CheckResult(success, [place_of(pair, pairs) for pair in variant_hits])
        if hits:
            return CheckResult("other_row", [Place(hits[0].cell.box)])
        if place := _place_of_min_to_max(claim, pairs):
            return CheckResult(success, [place])
        return self._check_whole_page(claim, is_label_printed=bool(named_pairs))

    def _check_whole_page(self, claim: Claim, is_label_printed: bool) -> CheckResult:
        cells = [cell for cell in self._layout.grid.cells if _bears_out(claim, cell.text)]
        if not cells:
            return CheckResult("not_found", [])
        paired_boxes = self._paired_boxes()
        for cell in cells:
            if cell.box not in paired_boxes and not self._is_figure_after_a_label(cell):
                check: Check = "other_row" if is_label_printed else "elsewhere"
                return CheckResult(check, [Place(cell.box)])
        return CheckResult("other_row", [Place(cells[0].box)])

    def _pairs_under_quoted_label(self, claim: Claim) -> list[LabelledValue]:
        """Read the page again, with the label that the model quotes as an alias of its property.

        The page may call 净重 "N.W.". That this is the same thing is then the model's word.
        """
        quoted = _LEADING_LABEL.match(claim.printed.replace(claim.value, ":"))
        label = quoted[0].strip(" -+≤≥<>±(") if quoted else ""
        if len(plain_name(label)) < 2:
            return []
        key = claim.name, label
        if key not in self._relabelled:
            schema = tuple(
                replace(item, aliases=(*item.aliases, label)) if item.name == claim.name else item
                for item in self._schema
            )
            paired_boxes = self._paired_boxes()
            self._relabelled[key] = [
                pair
                for pair in Layout(self._lines, schema).pairs
                if pair.name == claim.name and pair.cell.box not in paired_boxes
            ]
        return self._relabelled[key]

    def _paired_boxes(self) -> set[object]:
        """Return the boxes of the cells that are values of the schema's properties."""
        return {pair.cell.box for pair in self._layout.pairs}

    def _is_figure_after_a_label(self, cell: Cell) -> bool:
        """Say whether a figure belongs to a label on its left, even one outside the schema."""
        left = self._layout.grid.left_of(cell)
        return cell.is_figure and bool(left) and left[-1].is_label


def needs_check(claim: Claim) -> bool:
    return claim.check == "unchecked" and not claim.held


def check_claims(
    claims: Iterable[Claim], evidence: Mapping[Page, PageEvidence], strictness: CheckName
) -> list[Claim]:
    """Return the claims with their results. `evidence` lacks the pages on which OCR failed."""
    checked = []
    for claim in claims:
        checked += _check_claim(claim, evidence, strictness) if needs_check(claim) else [claim]
    return checked


def _check_claim(
    claim: Claim, evidence: Mapping[Page, PageEvidence], strictness: CheckName
) -> list[Claim]:
    """Give a claim to the page that bears it out best, with a copy for each row that it is in."""
    pages = dict.fromkeys(tile.page for tile in claim.tiles)
    results = {page: evidence[page].check(claim) for page in pages if page in evidence}
    places: list[Place] = []
    if results:
        best_page = min(results, key=lambda page: _BEST_FIRST.index(results[page].check))
        claim.check, places = results[best_page]
        claim.tiles = sorted(claim.tiles, key=lambda tile: tile.page != best_page)
    claim.held = reason_to_hold(claim, strictness)
    if not places:
        return [claim]
    return [replace(claim, place=place, variant=place.variant or claim.variant) for place in places]


def reason_to_hold(claim: Claim, strictness: CheckName) -> str:
    """Return why a checked claim is not reported, or "" if it is.

    Words are never held, since a colour or a shape need not be printed. A code such as DN25 or IP65
    says itself what it is, so it may stand anywhere on the page.
    """
    if claim.check in ("confirmed", "relabelled") or not has_number(claim.value):
        return ""
    if claim.check == "elsewhere":
        is_held = strictness == "strict" and is_quantity(claim.name, claim.value)
        return "OCR finds this number, but not under the property's name" if is_held else ""
    if claim.check == "other_row":
        return "OCR finds this in another row or column"
    if claim.check == "not_found":
        return "OCR does not find this on the image"
    return "OCR failed"


def _place_of_min_to_max(claim: Claim, pairs: Sequence[LabelledValue]) -> Place | None:
    """Return the place of a range that a data sheet gives in two columns, Min and Max."""

    def under_heading(*openings: str) -> LabelledValue | None:
        return next((pair for pair in pairs if pair.variant.lower().startswith(openings)), None)

    least = under_heading("min", "最小")
    most = under_heading("max", "最大")
    if least and most and _bears_out(claim, f"{least.cell.text}~{most.cell.text}", most.unit):
        return Place(enclosing_box([least.cell, most.cell]))
    return None


def _bears_out(claim: Claim, text: str, unit: str = "") -> bool:
    """Say whether a cell's text shows a claim's value. `unit` is that of its row or column."""
    name = claim.name
    value = claim.value
    if not has_digit(tidy(value)):
        return _contains_word(text, value) or same_value(name, value, text)
    if not is_quantity(name, value) and _contains_code(text, value):
        return True
    options = list(_listed_options(text))
    if any(same_value(name, value, part) for part in (*options, *_figures_and_codes(text))):
        return True
    if unit or is_code_name(name):
        return any(same_value(name, value, option + unit) for option in options)
    # A unit that only one side has contradicts nothing.
    if is_bare(value) and not unit_in_name(name).unit:
        return any(same_value("", value, _without_unit(option)) for option in options)
    return any(same_value("", _without_unit(value), option) for option in filter(is_bare, options))


def _contains_word(text: str, value: str) -> bool:
    """Say whether a text has a value that is in words, with no negation before it."""
    word = re.escape(plain_name(value))
    return bool(word and re.search(f"(?<![不非无])(?<!non)(?<!not){word}", plain_name(text)))


def _contains_code(text: str, value: str) -> bool:
    """Say whether a text has a whole code: "316L" is in "优质316L", but "X1" is not in "X1-2"."""
    code = re.escape(tidy(value).casefold())
    whole_code = rf"(?<![a-z\d.不非无])(?<![a-z\d]-){code}(?![a-z\d]|[-./×*][a-z\d])"
    return bool(re.search(whole_code, tidy(text).casefold()))


def _listed_options(text: str) -> Iterator[str]:
    """Yield a cell's text, each value of a list in it, and each alternative, as in "220/380V"."""
    yield text
    for piece in with_shared_unit(split_values(text)):
        yield piece
        figures, _, ac_or_dc = normalize_value(piece).partition(";")
        yield figures
        if "/" in figures and not _INCH_FRACTION.search(figures):
            for option in with_shared_unit(_SLASH_BETWEEN_OPTIONS.split(figures)):
                yield option
                yield f"{option} {ac_or_dc}"


def _figures_and_codes(text: str) -> list[str]:
    """Return the figures and codes inside a sentence.

    A figure counts only with a unit: the 8 of "8叶刀头" bears nothing out.
    """
    respelt = ",".join(map(normalize_value, split_values(text)))
    figures = [figure for figure in _WHOLE_FIGURE.findall(respelt) if not is_bare(figure)]
    codes = [token for token in _LATIN_TOKEN.findall(respelt) if token[0].isalpha()]
    return figures + codes


def _without_unit(value: str) -> str:
    return re.sub(rf"(?<=\d) ?(?:{UNIT})(?=[-~×]|$)", "", normalize_value(value))
