"""The layout of a page: which value is printed with which label.

A label's values are sought in its own line, in a parameter table, in a large figure above it, and
in the cells under it or beside it. What is left is searched for pairs inside a phrase, such as
"Rated voltage 220V".
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from reelvec.extract.notation import HAN, has_digit
from reelvec.extract.ocr.cells import Cell, make_cells, one_line
from reelvec.extract.ocr.columns import figure_over, heads_a_column, values_under
from reelvec.extract.ocr.grid import Grid, Limit, ValueCell, label_text
from reelvec.extract.ocr.headers import column_headings, values_in_table
from reelvec.extract.ocr.labels import (
    MAX_LABEL_CHARS,
    Headings,
    LabelMatcher,
    names_a_measure,
    split_unit,
)
from reelvec.extract.ocr.lines import PageText
from reelvec.extract.ocr.phrases import pairs_in_phrase
from reelvec.extract.ocr.rows import values_beside
from reelvec.extract.ocr.terms import terms_in

Form = Literal["colon", "row", "column", "caption", "phrase"]

_MAX_TITLE_CHARS = 40
_TITLE_TERMS = frozenset(["accessory", "packing", "absolute", "value", "input", "output"])
_RIVAL_HEADING = re.compile(
    r"(普通|其他|其它|传统|别家|同行|市面).{0,4}|(others?|ordinary|competitor)\b.*", re.I
)
_LIMIT_HEADINGS = {"min": "minimum", "typ": "typical", "max": "maximum", "range": "typical"}
_LETTER = re.compile(f"[A-Za-z{HAN}]")


@dataclass(frozen=True)
class Pair:
    """A label and one value, as they are printed. `ValueCell` explains `variant` and `limit`."""

    label: str
    value: str
    label_cell: Cell
    cell: Cell
    form: Form
    unit: str = ""  # from the label, a heading over it, or a row or column of units
    variant: str = ""
    limit: Limit = ""
    headings: Headings = field(default_factory=Headings)


class Layout:
    """A page's text, read as cells and as pairs of labels and values."""

    def __init__(self, text: PageText, labels: LabelMatcher) -> None:
        self.cells = make_cells(text, labels.is_label)
        self._matcher = labels
        self._grid = Grid(self.cells, labels)
        self._headings = column_headings(self._grid)
        self._titles = list(filter(self._is_title, self._grid.cells))
        self.pairs = self._pairs_of_cells()
        paired = {pair.label_cell for pair in self.pairs} & self._grid.labels
        for cell in self.cells:
            if cell not in paired:
                self.pairs += self._pairs_inside(cell)

    def _pairs_of_cells(self) -> list[Pair]:
        labels = self._grid.labels
        pairs: list[Pair] = []
        values: set[Cell] = set()
        # From the left, so that a value which reads like a label has been taken by its turn.
        for cell in sorted(self.cells, key=lambda cell: (cell not in labels, cell.left)):
            if cell not in values and self._may_be_label(cell):
                found = list(self._pairs_of(cell))
                pairs += found
                values.update(pair.cell for pair in found if cell in labels)
        # A lone value under or over a label is not its value, if its own row makes it another's.
        in_rows = {pair.cell for pair in pairs if pair.form == "row" and pair.label_cell in labels}
        return [
            pair
            for pair in pairs
            if pair.form in ("row", "colon") or pair.variant or pair.cell not in in_rows
        ]

    def _may_be_label(self, cell: Cell) -> bool:
        """Say whether a cell is a label, or words that a model may quote as one."""
        if cell.has_colon:
            return True
        if cell.is_part_of_pair or not cell.is_level or len(cell.text) > MAX_LABEL_CHARS:
            return False
        is_label = cell in self._grid.labels
        if heading := self._headings.get(cell):
            return heading.role == "label" or (is_label and heading.cell is not cell)
        return is_label or (bool(_LETTER.search(cell.text)) and not has_digit(cell.text))

    def _values_of(self, label: Cell) -> tuple[Form, Iterable[ValueCell]]:
        if label.inline_value:
            return "colon", [ValueCell(label.inline_value)]
        if label in self._headings:
            return "row", values_in_table(self._grid, self._headings, label)
        if figure := figure_over(self._grid, label):
            return "caption", [ValueCell(figure)]
        if heads_a_column(self._grid, label):
            return "column", values_under(self._grid, label)
        return "row", values_beside(self._grid, label)

    def _pairs_of(self, label: Cell) -> Iterator[Pair]:
        form, found = self._values_of(label)
        values = [value for value in found if not _RIVAL_HEADING.fullmatch(value.variant)]
        text = label_text(label)
        group = self._group_of(label, form)
        section = self._section_of(label)
        for value in values:
            variant = value.variant if len(values) > 1 else ""
            column = _LIMIT_HEADINGS.get(value.limit, variant if form == "row" else "")
            yield Pair(
                label=f"{text} ({value.detail})" if value.detail else text,
                value=value.cell.text,
                label_cell=label,
                cell=value.cell,
                form=form,
                unit=split_unit(text)[1] or value.unit or split_unit(group)[1],
                variant=variant,
                limit=value.limit,
                headings=Headings(group, section, column),
            )

    def _pairs_inside(self, cell: Cell) -> Iterator[Pair]:
        is_remark = cell in self._headings and self._headings[cell].role == "remark"
        if cell.has_colon or is_remark:
            return
        left = self._grid.left_of(cell)
        owner = left[-1].text if left and left[-1] in self._grid.labels else ""
        lines = cell.text.splitlines()
        for line in lines if has_digit(lines[0]) else [" ".join(lines)]:
            for label, value in pairs_in_phrase(line, self._matcher):
                unit = split_unit(label)[1]
                headings = Headings(owner, self._section_of(cell))
                yield Pair(label, value, cell, cell, "phrase", unit, headings=headings)

    def _group_of(self, label: Cell, form: Form) -> str:
        """Return the text that spans a label and its fellows, as "Output" may a voltage, or ""."""
        grid = self._grid
        if form == "column":
            over = [cell for cell in grid.above(label)[:1] if cell.frame]
            groups = [cell for cell in over if len(grid.row(cell)) > 1 and not grid.is_figure(cell)]
        elif label.whole:
            groups = [cell for cell in grid.left_of(label.whole)[-1:] if cell in grid.labels]
        else:
            groups = [
                cell
                for cell in grid.left_of(label)[-1:]
                if (cell.has_colon and not cell.inline_value) or cell.spans_rows_of(label)
            ]
        return one_line(groups[0].text) if groups else ""

    def _section_of(self, label: Cell) -> str:
        return next((title.text for title in reversed(self._titles) if title.y < label.top), "")

    def _is_title(self, cell: Cell) -> bool:
        """Say whether a cell heads a section, by its words or as a band across a table."""
        if has_digit(cell.text) or cell.is_inline or len(cell.text) > _MAX_TITLE_CHARS:
            return False
        is_band = bool(cell.frame) and "\n" not in cell.text
        has_title_term = not _TITLE_TERMS.isdisjoint(terms_in(cell.text))
        is_section = has_title_term and not names_a_measure(cell.text)
        return (is_band or is_section) and len(self._grid.row(cell)) == 1
