"""Check what a model claims against what OCR finds on the image.

- confirmed: the value is in its property's row or column.
- relabelled: the property's name is not printed, and it is under the label that the model quotes.
- elsewhere: it is on the image, under no label.
- other_row: it is only under another label or variant, or the property's own row says otherwise.
- not_found: it is nowhere.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from reelvec.extract.claims import Check, Claim, Place, is_variant
from reelvec.extract.matching import has_number, is_code_name, is_quantity, same_value, unit_in_name
from reelvec.extract.notation import (
    HAN,
    UNIT,
    is_bare,
    respell,
    split_values,
    tidy,
    with_shared_unit,
)
from reelvec.extract.ocr.cells import Cell
from reelvec.extract.ocr.grid import joined
from reelvec.extract.ocr.layout import Layout, Pair, place_of
from reelvec.extract.ocr.lines import Line
from reelvec.extract.schema import Schema
from reelvec.extract.settings import CheckName
from reelvec.io.tables import plain_name

RANKS: tuple[Check, ...] = ("confirmed", "relabelled", "elsewhere", "other_row", "not_found")
_ONE = rf"[-+]?\d[\d.]*(?:[万亿]|(?: ?{UNIT})(?!\d))?"
# A figure with all that belongs to it, so that neither "-20" nor "20~60" bears out "20".
_FIGURE = re.compile(
    rf"(?<![A-Za-z\d.])(?<![A-Za-z\d][-/])[≤≥<>±]?φ?{_ONE}"
    rf"(?: ?[-~×±] ?φ?{_ONE})*(?![\d.A-Za-z]|[-/]\d)"
)
_CODE = re.compile(rf"[^\s,;、()（）{HAN}]+")
_QUOTED_LABEL = re.compile(r"[^\d:：]+")


class Verdict(NamedTuple):
    check: Check
    places: list[Place]  # several, if rows of a size table share the value


class Evidence:
    """What one image bears out."""

    def __init__(self, lines: Sequence[Line], schema: Schema) -> None:
        self._lines, self._schema = lines, schema
        self._layout = Layout(lines, schema)
        self._relabelled: dict[tuple[str, str], list[Pair]] = {}

    def check(self, claim: Claim) -> Verdict:
        pairs = self._layout.pairs
        own = [pair for pair in pairs if pair.name == claim.name]
        listed = own or self._under_quoted_label(claim)
        hits = [pair for pair in listed if _bears_out(claim, pair.cell.text, pair.unit)]
        same_row = [pair for pair in listed if is_variant(pair.variant, claim.variant)]
        if right := [pair for pair in hits if not same_row or pair in same_row]:
            places = [place_of(pair, listed) for pair in right]
            return Verdict("confirmed" if own else "relabelled", places)
        if hits:
            return Verdict("other_row", [Place(hits[0].cell.box)])
        if span := _from_least_to_most(claim, listed):
            return Verdict("confirmed" if own else "relabelled", [span])
        owned = {pair.cell.box for pair in pairs}
        found = [cell for cell in self._layout.grid.cells if _bears_out(claim, cell.text)]
        if free := [c for c in found if c.box not in owned and not self._is_spoken_for(c)]:
            return Verdict("other_row" if own else "elsewhere", [Place(free[0].box)])
        return Verdict("other_row" if found else "not_found", [Place(c.box) for c in found[:1]])

    def _under_quoted_label(self, claim: Claim) -> list[Pair]:
        """The image may call 净重 "N.W.". That this is the same thing is then the model's word."""
        quoted = _QUOTED_LABEL.match(claim.printed.replace(claim.value, ":"))
        if not quoted or len(plain_name(label := quoted[0].strip(" -+≤≥<>±("))) < 2:
            return []
        if (claim.name, label) not in self._relabelled:
            schema = tuple(
                replace(item, aliases=(*item.aliases, label)) if item.name == claim.name else item
                for item in self._schema
            )
            taken = {pair.cell.box for pair in self._layout.pairs}
            pairs = Layout(self._lines, schema).pairs
            own = [p for p in pairs if p.name == claim.name and p.cell.box not in taken]
            self._relabelled[claim.name, label] = own
        return self._relabelled[claim.name, label]

    def _is_spoken_for(self, cell: Cell) -> bool:
        """It follows a label, though none of the schema's."""
        row = [other for other in self._layout.grid.row(cell) if other.left < cell.left]
        return cell.has_digits and bool(row) and row[-1].is_label


def reason_to_hold(claim: Claim, strictness: CheckName) -> str:
    """Words are never held: a colour or a shape need not be printed.

    A code such as DN25 or IP65 says itself what it is, so it may stand anywhere.
    """
    if claim.check in RANKS[:2] or not has_number(claim.value):
        return ""
    if claim.check == "elsewhere":
        is_held = strictness == "strict" and is_quantity(claim.name, claim.value)
        return "OCR finds this number, but not under the property's name" if is_held else ""
    if claim.check == "other_row":
        return "OCR finds this in another row or column"
    return "OCR does not find this on the image" if claim.check == "not_found" else "OCR failed"


def _from_least_to_most(claim: Claim, pairs: Sequence[Pair]) -> Place | None:
    """A data sheet gives a range as its columns Min and Max."""
    least, most = (
        next((pair for pair in pairs if pair.variant.lower().startswith(words)), None)
        for words in (("min", "最小"), ("max", "最大"))
    )
    if least and most and _bears_out(claim, f"{least.cell.text}~{most.cell.text}", most.unit):
        return Place(joined([least.cell, most.cell]).box)
    return None


def _bears_out(claim: Claim, text: str, unit: str = "") -> bool:
    """`unit` is that of the cell's row or column."""
    name, value = claim.name, claim.value
    if not any(map(str.isdigit, tidy(value))):
        word = re.escape(plain_name(value))
        found = word and re.search(f"(?<![不非无])(?<!non)(?<!not){word}", plain_name(text))
        return bool(found) or same_value(name, value, text)
    if not is_quantity(name, value):  # "316L不锈钢" is in "优质316L不锈钢", but "X1" not in "X1-2"
        code = re.escape(tidy(value).casefold())
        alone = rf"(?<![a-z\d.不非无])(?<![a-z\d]-){code}(?![a-z\d]|[-./×*][a-z\d])"
        if re.search(alone, tidy(text).casefold()):
            return True
    parts, scraps = list(_parts(text)), _scraps(text)
    if any(same_value(name, value, part) for part in (*parts, *scraps)):
        return True
    if unit or is_code_name(name):
        return any(same_value(name, value, part + unit) for part in parts)
    # A unit that only one side has contradicts nothing.
    if is_bare(value) and not unit_in_name(name)[1]:
        return any(same_value("", value, _without_unit(part)) for part in parts)
    return any(is_bare(part) and same_value("", _without_unit(value), part) for part in parts)


def _parts(text: str) -> Iterator[str]:
    """A cell may hold a list, or alternatives such as "220/380V"."""
    yield text
    for piece in with_shared_unit(split_values(text)):
        yield piece
        figures, _, current = respell(tidy(piece)).partition(";")  # ac or dc
        yield figures
        if "/" in figures and not re.search(r'\d/\d+ ?("|英寸|in)', figures):
            for option in with_shared_unit(re.split(r" ?/ ?(?=[-+]?\d|[A-Z]+\d)", figures)):
                yield from (option, f"{option} {current}")


def _scraps(text: str) -> list[str]:
    """Figures and codes in a sentence. The 8 of "8叶刀头" has no unit, so it bears nothing out."""
    spelt = ",".join(respell(tidy(piece)) for piece in split_values(text))
    figures = [figure for figure in _FIGURE.findall(spelt) if not is_bare(figure)]
    return figures + [code for code in _CODE.findall(spelt) if code[0].isalpha()]


def _without_unit(value: str) -> str:
    return re.sub(rf"(?<=\d) ?(?:{UNIT})(?=[-~×]|$)", "", respell(tidy(value)))
