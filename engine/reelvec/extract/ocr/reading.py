"""One reading of a page, which the OCR reader and the check share: what it says of each property.

A `Statement` is a printed pair whose label fits a property, and whose value is one that the
property can have. A pair goes to the property that it fits best.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from reelvec.extract.claims import Place
from reelvec.extract.notation import tidy, with_shared_unit
from reelvec.extract.ocr.cells import Cell
from reelvec.extract.ocr.figures import dimension_of, figures_in
from reelvec.extract.ocr.labels import (
    EXACT,
    Headings,
    LabelMatcher,
    name_terms,
    names_a_limit,
    names_a_measure,
    split_unit,
)
from reelvec.extract.ocr.layout import Layout, Pair
from reelvec.extract.ocr.lines import PageText
from reelvec.extract.ocr.terms import glossary
from reelvec.extract.ocr.values import Value, dimensions_of, values_for
from reelvec.extract.schema import Property

# Such a note gives the unit of every size on its page.
_UNIT_NOTE = re.compile(r"(?i)(?:单位|units?|dimensions (?:are )?in)[ :/(]+(mm|cm|毫米|厘米)")


class Statement(NamedTuple):
    """What one pair on a page says that a property is."""

    name: str
    values: Sequence[str]
    pair: Pair
    fit: float  # of the label to the property
    rest: str  # what else the value's text says, which may bear on it


class PageReading:
    """A page's cells and pairs, and the statements that those make about one product."""

    def __init__(self, text: PageText, labels: LabelMatcher) -> None:
        self.text = text
        self.labels = labels
        layout = Layout(text, labels)
        self.cells = layout.cells
        self.pairs = [part for pair in layout.pairs for part in _parts_of(pair, labels)]
        notes = (_UNIT_NOTE.search(tidy(line.text)) for line in text.lines)
        self._page_unit = next((note[1] for note in notes if note), "")
        self._properties = {item.name: item for item in labels.schema}
        self.statements = [statement for pair in self.pairs for statement in self._statements(pair)]
        self._pairs_by_cell: dict[Cell, list[Pair]] = defaultdict(list)
        self._variants_by_label: dict[Cell, list[str]] = defaultdict(list)
        for pair in self.pairs:
            self._pairs_by_cell[pair.cell].append(pair)
            self._variants_by_label[pair.label_cell] += [pair.variant] if pair.variant else []

    def labelled_names(self) -> set[str]:
        """Return the properties whose label is on the page, even if no value is made out."""
        labels = [(pair.label, pair.headings) for pair in self.pairs]
        labels += [(cell.text, Headings()) for cell in self.cells]
        return {name for label in labels for name in self.labels.fits(*label)}

    def pairs_in(self, cell: Cell) -> Sequence[Pair]:
        """Return the pairs whose value is in a cell."""
        return self._pairs_by_cell.get(cell, ())

    def statements_in(self, cell: Cell) -> list[Statement]:
        return [statement for statement in self.statements if statement.pair.cell is cell]

    def unit_of(self, cell: Cell) -> str:
        """Return the unit that a cell's label, row or column gives its numbers, or ""."""
        return next((pair.unit for pair in self.pairs_in(cell) if pair.unit), "")

    def place_of(self, pair: Pair) -> Place:
        """Return where a value is, with the variants of all the values that share its label."""
        variants = tuple(self._variants_by_label[pair.label_cell])
        return Place(pair.cell.box, pair.label_cell.box, pair.variant, variants)

    def _statements(self, pair: Pair) -> Iterator[Statement]:
        """Yield the best property for each of a pair's values: "Input: 220V 50Hz" has two."""
        fits = self.labels.fits(pair.label, pair.headings)
        # By value. One in a table's column for Max is the voltage's, and the maximum voltage's.
        best: dict[tuple[str, bool], list[Statement]] = {}
        for name, fit in sorted(fits.items(), key=lambda entry: -entry[1]):
            item = self._properties[name]
            if values := self._values(item, pair, fit):
                texts, rests = zip(*values, strict=True)
                rivals = best.setdefault((texts[0], bool(pair.limit) and names_a_limit(item)), [])
                if not rivals or rivals[0].fit == fit:
                    rivals.append(Statement(name, texts, pair, fit, " ".join(filter(None, rests))))
        # "Material" says nothing sure where there is a body material and a seal material.
        for rivals in best.values():
            if len({name_terms(self._properties[rival.name]) for rival in rivals}) == 1:
                yield from rivals

    def _values(self, item: Property, pair: Pair, fit: float) -> list[Value]:
        dimensions = dimensions_of(item)
        noun = name_terms(item).noun
        is_noun_printed = names_a_measure(pair.label) or names_a_measure(pair.headings.group)
        if noun in glossary().dimensions and not is_noun_printed and fit < EXACT:
            values = values_for(item, pair.value, pair.unit)
            return [value for value in values if _unit_tells_noun(value.text, noun)]
        page_unit = self._page_unit if dimension_of(self._page_unit) in dimensions else ""
        return values_for(item, pair.value, pair.unit or page_unit)


def _unit_tells_noun(value: str, noun: str) -> bool:
    """Say whether a value is in a noun's usual unit. A speed may be in hertz, but seldom is."""
    usual = glossary().dimensions.get(noun, ())[:1]
    return any(figure.unit and figure.dimension in usual for figure in figures_in(value))


def _parts_of(pair: Pair, labels: LabelMatcher) -> list[Pair]:
    """Split a pair such as "净重/毛重: 3.2/4.1kg" in two. Any other pair stays whole."""
    words, unit = split_unit(pair.label)
    names = [name.strip() for name in (words if "/" in words else pair.label).split("/")]
    values = with_shared_unit([value.strip() for value in pair.value.split("/")])
    if len(names) < 2 or len(names) != len(values) or min(map(len, names)) < 2:  # "S/N" is one
        return [pair]
    if not all(labels.is_label(name) or names_a_measure(name) for name in names):
        return [pair]
    shared_unit = pair.unit if pair.unit != unit or "/" in words else ""
    return [
        replace(pair, label=name, value=value, unit=split_unit(name)[1] or shared_unit)
        for name, value in zip(names, values, strict=True)
    ]
