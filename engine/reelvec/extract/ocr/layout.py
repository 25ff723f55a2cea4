"""Pair each label with the values printed beside it or under it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import mean
from typing import NamedTuple

from reelvec.extract.inputs.schema import Schema
from reelvec.extract.ocr.cells import Cell, make_cells
from reelvec.extract.ocr.labels import Labels
from reelvec.extract.ocr.lines import Line
from reelvec.extract.values.meaning import Measure, is_bare, is_unit, meaning, unit_in_name
from reelvec.extract.values.spelling import tidy

_EXTRAS = re.compile(r".{0,4}(配件|附件|赠品).{0,4}|(\w+ )?accessor(y|ies)( \w+)?", re.I)
_SECTION = re.compile(
    r".{0,4}(参数|规格|信息).{0,2}|(\w+ )?(specifications?|data|parameters)", re.I
)
_REMARKS = re.compile(r"备注|说明|.*(条件|方法|标准)|notes?|remarks?|.*(conditions?|method)", re.I)
_UNITS = re.compile(r"单位|units?", re.I)
_FIRST_GAP, _LATER_GAP = 4.5, 1.7  # in heights of the label, and in pitches of the rows


class Pair(NamedTuple):
    """`unit` is from the label or a column of units. `variant` heads the cell's row or column."""

    name: str
    label: Cell
    cell: Cell
    unit: str
    variant: str


class Layout:
    def __init__(self, lines: Sequence[Line], schema: Schema) -> None:
        self.cells = make_cells(lines, Labels(schema))

    @cached_property
    def pairs(self) -> list[Pair]:
        return [pair for label in self.cells if label.name for pair in self._pairs_of(label)]

    def _pairs_of(self, label: Cell) -> Iterator[Pair]:
        assert label.name
        if self._is_of_accessory(label):
            return
        unit = unit_in_name(label.text)[1]
        if label.inline:
            yield Pair(label.name, label, label.inline, unit, "")
            return
        is_header = self._heads_a_column(label)
        own_unit, cells = self._under(label) if is_header else self._beside(label)
        for cell in cells:
            variant = self._variant(cell, label, is_header) if len(cells) > 1 else ""
            yield Pair(label.name, label, cell, unit or own_unit, variant)

    def _row(self, cell: Cell) -> list[Cell]:
        return sorted((c for c in self.cells if c.shares_row(cell)), key=lambda c: c.left)

    def _right(self, cell: Cell) -> list[Cell]:
        return [other for other in self._row(cell) if other.left > cell.left]

    def _column(self, cell: Cell, down: bool = True) -> list[Cell]:
        """Return the cells below or above, nearest first, as far as they look like one table."""
        found, last, pitch = [], cell, 0.0
        for other in self.cells if down else reversed(self.cells):
            is_further = (other.y > last.y) == down
            if is_further and other.shares_column(cell) and not other.shares_row(last):
                gap = abs(other.y - last.y)
                if gap > max(_FIRST_GAP * cell.height, _LATER_GAP * pitch):
                    break
                found.append(last := other)
                pitch = gap
        return found

    def _heads_a_column(self, label: Cell) -> bool:
        """Labels line up one way, and their values lie the other way."""
        right, under = self._right(label), self._column(label)
        if not under or under[0].is_label:
            return False
        if not right or right[0].is_label:
            return True
        row, below = self._row(label), self._row(under[0])
        across = [cell for cell in row if cell is not label]
        if len(below) == 1 or any(cell.has_digits for cell in across):  # one cell is a footnote
            return False
        if under[0].has_digits or _is_unit_cell(under, 0):
            return True
        if [cell.is_label for cell in row] == [True, False, True, False]:
            return False
        along = [*under[:3], *self._column(label, down=False)[:2]]
        has_figures_below = len(across) > 1 and any(cell.has_digits for cell in below)
        return _labelness(across) + 0.1 * has_figures_below > _labelness(along) + 0.01

    def _beside(self, label: Cell) -> tuple[str, list[Cell]]:
        row, unit = self._right(label) or self._wrapped(label, None)[:1], ""
        cells: list[Cell] = []
        for place, cell in enumerate(row):
            if cell.is_label or cell.is_inline:
                break
            above = self._column(cell, down=False)
            if any(_UNITS.fullmatch(other.text) for other in above) or _is_unit_cell(row, place):
                unit = tidy(cell.text).strip("()-/")
            elif not cells:
                cells.append(cell)
            elif any(_REMARKS.fullmatch(other.text) for other in above):
                continue
            elif self._continues_row(cells[0], cell, above):
                cells.append(cell)
            elif any(map(str.isalnum, cell.text)):
                break
        if len(cells) == 1 and len(parts := self._wrapped(label, cells[0])) > 1:
            cells = [_joined(parts)]
        return unit, cells

    def _continues_row(self, first: Cell, cell: Cell, above: list[Cell]) -> bool:
        """Tell a further variant's value from the label of a table's second half."""
        if first.has_digits or cell.has_digits:
            return _alike(first, cell) or not any(map(str.isalnum, first.text))
        column = [*above, *self._column(cell)]
        return any(c.has_digits for c in column) and not any(c.is_label for c in column[1:])

    def _wrapped(self, label: Cell, first: Cell | None) -> list[Cell]:
        """Return the lines of a value that has more than one. No other label is nearer to them."""
        peers = [cell for cell in self.cells if cell is not label and cell.shares_column(label)]
        found = []
        for cell in self.cells:
            distance = abs(cell.y - label.y)
            if cell is first:
                found.append(cell)
            elif distance < 1.45 * label.height and cell.left > label.right and not cell.is_label:
                is_aligned = first is None or (cell.shares_column(first) and not cell.is_inline)
                if is_aligned and all(abs(cell.y - peer.y) > distance for peer in peers):
                    found += [cell] if self._row(cell)[0] in (cell, label) else []
        return found

    def _under(self, label: Cell) -> tuple[str, list[Cell]]:
        header, unit = self._row(label), ""
        column = self._column(label)
        cells: list[Cell] = []
        for place, cell in enumerate(column):
            if not place and _is_unit_cell(column, 0):
                unit = tidy(cell.text).strip("()")
                continue
            row = self._row(cell)
            spans_columns = sum(map(cell.shares_column, header)) > 1
            if cell.is_label or cell.is_inline or (spans_columns and len(row) < len(header)):
                break
            if not any(map(str.isalnum, cell.text)):
                continue
            # A further row has figures, and more than a footnote's one cell.
            is_row = any(other.has_digits for other in row) and len(row) > min(1, len(header) - 1)
            if cells and not (is_row and _alike(cells[0], cell)):
                break
            cells.append(cell)
        return unit, cells

    def _variant(self, cell: Cell, label: Cell, is_header: bool) -> str:
        if is_header:
            return self._row(cell)[0].text
        above = [other for other in self._column(cell, down=False) if len(self._row(other)) > 2]
        top = above[-1] if above else cell
        return top.text if top is not cell or not self._has_row_above(label) else ""

    def _has_row_above(self, label: Cell) -> bool:
        return any(len(self._row(cell)) > 1 for cell in self._column(label, down=False)[:1])

    def _is_of_accessory(self, label: Cell) -> bool:
        for title in reversed(self._titles):
            if title.y < label.y and not title.shares_row(label):
                return bool(_EXTRAS.fullmatch(title.text))
        return False

    @cached_property
    def _titles(self) -> list[Cell]:
        named = (c for c in self.cells if _EXTRAS.fullmatch(c.text) or _SECTION.fullmatch(c.text))
        return [cell for cell in named if not cell.name and len(self._row(cell)) == 1]


def _labelness(cells: Sequence[Cell]) -> float:
    return mean(1 if cell.is_label else 0 if cell.has_digits else 0.5 for cell in cells)


def _is_unit_cell(line: Sequence[Cell], place: int) -> bool:
    """The "kW" next to "1.5" is a unit; the "L" next to "M" is a size."""
    others = [*line[max(0, place - 1) : place], *line[place + 1 : place + 2]]
    is_one = is_unit(tidy(line[place].text).strip("()"))
    return is_one and any(is_bare(other.text) for other in others)


def _alike(first: Cell, second: Cell) -> bool:
    """Values of one property are both words, or both figures with one kind of unit."""
    kinds = []
    for cell in (first, second):
        tokens = meaning("", cell.text.lstrip("≤≥<>±"))
        kinds.append(tokens[0].unit if tokens and isinstance(tokens[0], Measure) else "")
    return first.has_digits == second.has_digits and (kinds[0] == kinds[1] or not all(kinds))


def _joined(parts: Sequence[Cell]) -> Cell:
    text = parts[0].text
    for part in parts[1:]:
        are_two = re.search(r"\d", text) and part.has_digits and text[-1] not in "-~×x*/"
        text += ("\n" if are_two else " " if text.isascii() else "") + part.text
    lefts, tops, rights, bottoms = zip(*(part.box for part in parts), strict=True)
    box = min(lefts), min(tops), max(rights), max(bottoms)
    return replace(parts[0], text=text, box=box, score=min(part.score for part in parts))
