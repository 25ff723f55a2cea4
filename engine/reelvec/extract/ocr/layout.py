"""Pair each label with the values printed beside it or under it."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import mean
from typing import NamedTuple

from reelvec.extract.claims import Place
from reelvec.extract.matching import Measure, meaning_of, unit_in_name
from reelvec.extract.notation import is_bare, is_unit, tidy, with_shared_unit
from reelvec.extract.ocr.cells import Cell, make_cells
from reelvec.extract.ocr.grid import Grid, joined
from reelvec.extract.ocr.labels import Labels
from reelvec.extract.ocr.lines import Line
from reelvec.extract.schema import Schema

_EXTRAS = re.compile(r".{0,4}(配件|附件|赠品).{0,4}|(\w+ )?accessor(y|ies)( \w+)?", re.I)
_PACKING = re.compile(r"包装|[外装纸]箱|毛重|pack(ing|ag)|carton|shipping|gross", re.I)
_SECTION = re.compile(
    r".{0,4}(参数|规格|信息).{0,2}|(\w+ )?(specifications?|data|parameters|info\w*|details)", re.I
)
_REMARKS = re.compile(
    r"备注|说明|符号|.*(条件|方法|标准)|notes?|remarks?|symbol|.*(conditions?|method)", re.I
)
_UNITS = re.compile(r"单位|units?", re.I)
_RIVALS = re.compile(
    r"(普通|其他|其它|传统|别家|同行|市面).{0,4}|(others?|ordinary|competitor)\b.*", re.I
)
_SERIAL = re.compile(r"序号|no\.?|#|item", re.I)
_MODEL = re.compile(r"型号|规格|货号|代号|尺码|model|part|sku|type|size", re.I)


class Pair(NamedTuple):
    """`unit` is from the label or a column of units. `variant` heads the cell's row or column."""

    name: str
    label: Cell
    cell: Cell
    unit: str
    variant: str


def place_of(pair: Pair, pairs: Sequence[Pair]) -> Place:
    table = tuple(other.variant for other in pairs if other.label is pair.label and other.variant)
    return Place(pair.cell.box, pair.label.box, pair.variant, table)


class Layout:
    def __init__(self, lines: Sequence[Line], schema: Schema) -> None:
        self._labels = Labels(schema)
        self.grid = Grid(make_cells(lines, self._labels))

    @cached_property
    def pairs(self) -> list[Pair]:
        return [
            pair for label in self.grid.cells if label.is_label for pair in self._pairs_of(label)
        ]

    def _pairs_of(self, label: Cell) -> Iterator[Pair]:
        names = [label.name] if label.name else self._labels.names_in(label.text)
        if not any(names):
            return
        for cell, unit, variant in self._values_of(label):
            texts = [cell.text]
            if len(names) > 1:  # "净重/毛重" over "3.2/4.1kg"
                texts = with_shared_unit([part.strip() for part in cell.text.split("/")])
            for name, text in zip(names, texts, strict=True) if len(texts) == len(names) else ():
                if name and not self._is_of_something_else(label, name):
                    own = cell if len(names) == 1 else replace(cell, text=text)
                    yield Pair(name, label, own, unit_in_name(label.text)[1] or unit, variant)

    def _values_of(self, label: Cell) -> list[tuple[Cell, str, str]]:
        """Return each value's cell, unit and variant."""
        if cell := label.inline or self._figure_over(label):
            return [(cell, "", "")]
        is_header = self._heads_a_column(label)
        unit, cells = self._under(label) if is_header else self._beside(label)
        found = [(cell, self._variant(cell, label, is_header)) for cell in cells]
        found = [(cell, variant) for cell, variant in found if not _RIVALS.fullmatch(variant)]
        return [(cell, unit, variant if len(found) > 1 else "") for cell, variant in found]

    def _figure_over(self, label: Cell) -> Cell | None:
        """Adverts print a figure large, with its label as a caption."""
        over, under = self.grid.column(label, down=False)[:1], self.grid.column(label)[:1]
        if not over or not over[0].has_digits or over[0].is_inline:
            return None
        if any(cell.has_digits for cell in self.grid.row(label)):
            return None
        room = (under[0].y - under[0].height / 2 - label.y) if under else math.inf
        is_caption = label.y - over[0].y - over[0].height / 2 < min(0.6 * room, 2 * label.height)
        return over[0] if is_caption and over[0].height > 1.15 * label.height else None

    def _heads_a_column(self, label: Cell) -> bool:
        """Labels line up one way, and their values lie the other way."""
        right, under = self.grid.right(label), self.grid.column(label)
        if not under or under[0].is_label:
            return False
        if not right or right[0].is_label:
            return True
        row, below = self.grid.row(label), self.grid.row(under[0])
        across = [cell for cell in row if cell is not label]
        if len(below) == 1 or any(cell.has_digits for cell in across):  # one cell is a footnote
            return False
        if under[0].has_digits or _is_unit_cell(under, 0):
            return True
        if [cell.is_label for cell in row] == [True, False, True, False]:
            return False
        along = [*under[:3], *self.grid.column(label, down=False)[:2]]
        has_figures_below = len(across) > 1 and any(cell.has_digits for cell in below)
        return _labelness(across) + 0.1 * has_figures_below > _labelness(along) + 0.01

    def _beside(self, label: Cell) -> tuple[str, list[Cell]]:
        row, unit = self.grid.right(label) or self.grid.wrapped(label, None)[:1], ""
        cells: list[Cell] = []
        for place, cell in enumerate(row):
            if cell.is_label or cell.is_inline:
                break
            above = self.grid.column(cell, down=False)
            if any(_UNITS.fullmatch(other.text) for other in above) or _is_unit_cell(row, place):
                unit = tidy(cell.text).strip("()-/")
            elif len(row) > 1 and above and _REMARKS.fullmatch(self._heading(cell).text):
                continue
            elif not cells or self._continues_row(cells[0], cell, above):
                cells.append(cell)
            elif any(map(str.isalnum, cell.text)):
                break
        if len(cells) == 1 and len(parts := self.grid.wrapped(label, cells[0])) > 1:
            cells = [joined(parts)]
        return unit, cells

    def _continues_row(self, first: Cell, cell: Cell, above: list[Cell]) -> bool:
        """Tell a further variant's value from the label of a table's second half."""
        if first.has_digits or cell.has_digits:
            return _alike(first, cell) or not any(map(str.isalnum, first.text))
        column = [*above, *self.grid.column(cell)]
        return any(c.has_digits for c in column) and not any(c.is_label for c in column[1:])

    def _under(self, label: Cell) -> tuple[str, list[Cell]]:
        header, unit = self.grid.row(label), ""
        column = self.grid.column(label)
        cells: list[Cell] = []
        for place, cell in enumerate(column):
            if not place and _is_unit_cell(column, 0):
                unit = tidy(cell.text).strip("()")
                continue
            row = self.grid.row(cell)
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
        if not is_header:
            top = self._heading(cell)
            rows_above = (
                len(self.grid.row(c)) > 1 for c in self.grid.column(label, down=False)[:1]
            )
            return "" if top is cell and any(rows_above) else top.text
        header = [own for own in self.grid.row(label) if not _SERIAL.fullmatch(own.text)]
        key = next((own for own in header if _MODEL.search(own.text)), (header or [label])[0])
        return next((own.text for own in self.grid.row(cell) if own.shares_column(key)), "")

    def _heading(self, cell: Cell) -> Cell:
        """Return the top cell of its column, in a table of three columns or more."""
        above = [c for c in self.grid.column(cell, down=False) if len(self.grid.row(c)) > 2]
        return above[-1] if above else cell

    def _is_of_something_else(self, label: Cell, name: str) -> bool:
        """Under a heading for accessories or packing, 重量 is not the product's."""
        for title in reversed(self._titles):
            if title.y < label.y and not title.shares_row(label):
                is_packing = _PACKING.search(title.text) and not _PACKING.search(name)
                is_own = name.startswith("净") or name.lower().startswith("net")
                return bool(_EXTRAS.fullmatch(title.text) or (is_packing and not is_own))
        return False

    @cached_property
    def _titles(self) -> list[Cell]:
        def is_title(text: str) -> bool:
            is_short = len(text) < (20 if text.isascii() else 6) and not re.search(r"\d", text)
            return bool(
                _EXTRAS.fullmatch(text)
                or _SECTION.fullmatch(text)
                or (is_short and _PACKING.match(text))
            )

        named = (cell for cell in self.grid.cells if not cell.name and is_title(cell.text))
        return [cell for cell in named if len(self.grid.row(cell)) == 1]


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
        tokens = meaning_of("", cell.text.lstrip("≤≥<>±"))
        kinds.append(tokens[0].unit if tokens and isinstance(tokens[0], Measure) else "")
    return first.has_digits == second.has_digits and (kinds[0] == kinds[1] or not all(kinds))
