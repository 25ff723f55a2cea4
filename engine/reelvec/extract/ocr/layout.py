"""The layout of a page: which values belong to which label.

No ruled lines are used, only the places of the cells. `Grid` says which cells share a row or a
column. `Layout` then looks for each label's values, in this order: in the label's own line of text,
in a large figure above it, and in the cells under it or beside it. In a table of several models or
sizes, each value also gets its variant, which is the heading of its row or column.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import mean
from typing import NamedTuple

from reelvec.extract.claims import Place
from reelvec.extract.images import Box
from reelvec.extract.matching import Measure, meaning_of
from reelvec.extract.notation import is_bare, is_unit, tidy, unit_in_name, with_shared_unit
from reelvec.extract.ocr.cells import Cell, LabelFinder, Line, make_cells
from reelvec.extract.schema import Schema

# A column ends at a gap that is wider than both of these.
_MAX_GAP_IN_HEIGHTS = 4.5  # of the cell that it starts from
_MAX_GAP_IN_PREVIOUS_GAPS = 1.7
_MAX_WRAP_IN_HEIGHTS = 1.45  # how far above or below its label a line of a value may be

# Titles of a page's sections.
_ACCESSORIES = re.compile(r".{0,4}(配件|附件|赠品).{0,4}|(\w+ )?accessor(y|ies)( \w+)?", re.I)
_PACKING = re.compile(r"包装|[外装纸]箱|毛重|pack(ing|ag)|carton|shipping|gross", re.I)
_SPECIFICATIONS = re.compile(
    r".{0,4}(参数|规格|信息).{0,2}|(\w+ )?(specifications?|data|parameters|info\w*|details)", re.I
)
# Headings of a table's columns.
_REMARKS_HEADING = re.compile(
    r"备注|说明|符号|.*(条件|方法|标准)|notes?|remarks?|symbol|.*(conditions?|method)", re.I
)
_UNIT_HEADING = re.compile(r"单位|units?", re.I)
_RIVAL_HEADING = re.compile(
    r"(普通|其他|其它|传统|别家|同行|市面).{0,4}|(others?|ordinary|competitor)\b.*", re.I
)
_SERIAL_HEADING = re.compile(r"序号|no\.?|#|item", re.I)
_MODEL_HEADING = re.compile(r"型号|规格|货号|代号|尺码|model|part|sku|type|size", re.I)


class LabelledValue(NamedTuple):
    """A pair of a label and one cell that holds its value."""

    name: str  # of the schema's property
    label: Cell
    cell: Cell
    unit: str  # from the label, or from a row or column of units
    variant: str  # the heading of the cell's row or column, if the label has several values


class _ValueCell(NamedTuple):
    """A cell that holds a label's value, with the unit and variant that its table gives it."""

    cell: Cell
    unit: str = ""
    variant: str = ""


def place_of(pair: LabelledValue, pairs: Sequence[LabelledValue]) -> Place:
    """Return where a value is, with the variants of all the `pairs` that share its label."""
    variants = [other.variant for other in pairs if other.label is pair.label and other.variant]
    return Place(pair.cell.box, pair.label.box, pair.variant, tuple(variants))


def enclosing_box(cells: Sequence[Cell]) -> Box:
    lefts, tops, rights, bottoms = zip(*(cell.box for cell in cells), strict=True)
    return Box(min(lefts), min(tops), max(rights), max(bottoms))


class Grid:
    """The cells of a page, with each one's neighbours in its row and its column."""

    def __init__(self, cells: list[Cell]) -> None:
        self.cells = cells  # from top to bottom
        self._rows: dict[Cell, list[Cell]] = {}

    def row(self, cell: Cell) -> list[Cell]:
        """Return a cell's whole row, itself included, from left to right."""
        if cell not in self._rows:
            row = filter(cell.shares_row, self.cells)
            self._rows[cell] = sorted(row, key=lambda other: other.left)
        return self._rows[cell]

    def left_of(self, cell: Cell) -> list[Cell]:
        return [other for other in self.row(cell) if other.left < cell.left]

    def right_of(self, cell: Cell) -> list[Cell]:
        return [other for other in self.row(cell) if other.left > cell.left]

    def above(self, cell: Cell) -> list[Cell]:
        return self._column(cell, downwards=False)

    def below(self, cell: Cell) -> list[Cell]:
        return self._column(cell, downwards=True)

    def _column(self, cell: Cell, downwards: bool) -> list[Cell]:
        """Return the cells below or above, nearest first, as far as they look like one table."""
        column = []
        last = cell
        previous_gap = 0.0
        for other in self.cells if downwards else reversed(self.cells):
            is_further = (other.y > last.y) == downwards
            if not is_further or not other.shares_column(cell) or other.shares_row(last):
                continue
            gap = abs(other.y - last.y)
            if gap > max(
                _MAX_GAP_IN_HEIGHTS * cell.height, _MAX_GAP_IN_PREVIOUS_GAPS * previous_gap
            ):
                break
            column.append(other)
            last = other
            previous_gap = gap
        return column

    def wrapped_lines(self, label: Cell, known_line: Cell | None) -> list[Cell]:
        """Return the lines of a value that is wrapped beside its label, from top to bottom.

        They are close to the label, no other cell in the label's column is as close to them, and
        they line up with `known_line` if one of them is known.
        """
        rivals = [cell for cell in self.cells if cell is not label and cell.shares_column(label)]

        def is_further_line(cell: Cell) -> bool:
            distance = abs(cell.y - label.y)
            if distance >= _MAX_WRAP_IN_HEIGHTS * label.height:
                return False
            if cell.is_label or cell.left <= label.right:
                return False
            if known_line and (cell.is_inline or not cell.shares_column(known_line)):
                return False
            if any(abs(cell.y - rival.y) <= distance for rival in rivals):
                return False
            return self.row(cell)[0] in (cell, label)

        return [cell for cell in self.cells if cell is known_line or is_further_line(cell)]


class Layout:
    """A page's text, read as pairs of the schema's labels and their values."""

    def __init__(self, lines: Sequence[Line], schema: Schema) -> None:
        self._labels = LabelFinder(schema)
        self.grid = Grid(make_cells(lines, self._labels))

    @cached_property
    def pairs(self) -> list[LabelledValue]:
        labels = [cell for cell in self.grid.cells if cell.is_label]
        return [pair for label in labels for pair in self._pairs_of(label)]

    def _pairs_of(self, label: Cell) -> Iterator[LabelledValue]:
        names = [label.name] if label.name else self._labels.names_in_compound(label.text)
        if not any(names):
            return
        for cell, column_unit, variant in self._value_cells(label):
            unit = unit_in_name(label.text).unit or column_unit
            parts = [cell] if len(names) == 1 else _split_at_slashes(cell)
            if len(parts) != len(names):
                continue
            for name, part in zip(names, parts, strict=True):
                if name and not self._is_about_something_else(label, name):
                    yield LabelledValue(name, label, part, unit, variant)

    def _value_cells(self, label: Cell) -> list[_ValueCell]:
        if only_cell := label.inline_value or self._figure_over(label):
            return [_ValueCell(only_cell)]
        if self._heads_a_column(label):
            unit, cells = self._values_under(label)
            values = [_ValueCell(cell, unit, self._row_heading(cell, label)) for cell in cells]
        else:
            unit, cells = self._values_beside(label)
            values = [_ValueCell(cell, unit, self._column_heading(cell, label)) for cell in cells]
        values = [value for value in values if not _RIVAL_HEADING.fullmatch(value.variant)]
        if len(values) == 1:
            return [values[0]._replace(variant="")]
        return values

    def _figure_over(self, label: Cell) -> Cell | None:
        """Return the figure that a label is the caption of. Adverts print one large, just above."""
        above = self.grid.above(label)
        if not above or not above[0].is_figure or above[0].is_inline:
            return None
        if any(cell.is_figure for cell in self.grid.row(label)):
            return None
        figure = above[0]
        below = self.grid.below(label)
        space_above = label.y - figure.y - figure.height / 2
        space_below = below[0].y - below[0].height / 2 - label.y if below else math.inf
        is_close = space_above < min(0.6 * space_below, 2 * label.height)
        is_large = figure.height > 1.15 * label.height
        return figure if is_close and is_large else None

    def _heads_a_column(self, label: Cell) -> bool:
        """Say whether a label's values are under it, and not beside it.

        Labels line up one way, and their values lie the other way.
        """
        right = self.grid.right_of(label)
        below = self.grid.below(label)
        if not below or below[0].is_label:
            return False
        if not right or right[0].is_label:
            return True

        row = self.grid.row(label)
        next_row = self.grid.row(below[0])
        row_neighbours = [cell for cell in row if cell is not label]
        is_over_footnote = len(next_row) == 1
        if is_over_footnote or any(cell.is_figure for cell in row_neighbours):
            return False
        if below[0].is_figure or _is_unit_cell(below, 0):
            return True
        is_two_pairs = [cell.is_label for cell in row] == [True, False, True, False]
        if is_two_pairs:
            return False

        # There are only words on both sides, so the side that looks more like labels decides.
        row_score = _label_score(row_neighbours)
        if len(row_neighbours) > 1 and any(cell.is_figure for cell in next_row):
            row_score += 0.1
        column_score = _label_score([*below[:3], *self.grid.above(label)[:2]])
        return row_score > column_score + 0.01

    def _values_beside(self, label: Cell) -> tuple[str, list[Cell]]:
        """Return the unit that a label's row gives, if any, and the values in that row."""
        row = self.grid.right_of(label) or self.grid.wrapped_lines(label, None)[:1]
        unit = ""
        values: list[Cell] = []
        for index, cell in enumerate(row):
            if cell.is_label or cell.is_inline:
                break
            above = self.grid.above(cell)
            is_in_unit_column = any(_UNIT_HEADING.fullmatch(other.text) for other in above)
            if is_in_unit_column or _is_unit_cell(row, index):
                unit = tidy(cell.text).strip("()-/")
            elif len(row) > 1 and above and _REMARKS_HEADING.fullmatch(self._column_top(cell).text):
                continue
            elif not values or self._is_further_value(values[0], cell, above):
                values.append(cell)
            elif not _is_placeholder(cell):
                break
        if len(values) == 1:
            lines = self.grid.wrapped_lines(label, values[0])
            if len(lines) > 1:
                values = [_join_lines(lines)]
        return unit, values

    def _is_further_value(self, first: Cell, cell: Cell, above: list[Cell]) -> bool:
        """Say whether `cell` is another variant's value, not a label in a table's right half."""
        if first.is_figure or cell.is_figure:
            return _are_alike(first, cell) or _is_placeholder(first)
        column = [*above, *self.grid.below(cell)]
        has_figures = any(other.is_figure for other in column)
        return has_figures and not any(other.is_label for other in column[1:])

    def _values_under(self, label: Cell) -> tuple[str, list[Cell]]:
        """Return the unit that a label's column gives, if any, and the values in that column."""
        header = self.grid.row(label)
        column = self.grid.below(label)
        unit = ""
        if column and _is_unit_cell(column, 0):
            unit = tidy(column.pop(0).text).strip("()")
        values: list[Cell] = []
        for cell in column:
            row = self.grid.row(cell)
            spans_columns = sum(map(cell.shares_column, header)) > 1
            if cell.is_label or cell.is_inline or (spans_columns and len(row) < len(header)):
                break
            if _is_placeholder(cell):
                continue
            is_footnote = len(row) == 1 and len(header) > 1
            is_table_row = not is_footnote and any(other.is_figure for other in row)
            if values and not (is_table_row and _are_alike(values[0], cell)):
                break
            values.append(cell)
        return unit, values

    def _row_heading(self, value: Cell, label: Cell) -> str:
        """Return the variant of a value under its label: its row's text in the column of models."""
        header = [cell for cell in self.grid.row(label) if not _SERIAL_HEADING.fullmatch(cell.text)]
        model_headings = [cell for cell in header if _MODEL_HEADING.search(cell.text)]
        key_heading = (model_headings or header or [label])[0]
        key_cells = [cell for cell in self.grid.row(value) if cell.shares_column(key_heading)]
        return key_cells[0].text if key_cells else ""

    def _column_heading(self, value: Cell, label: Cell) -> str:
        """Return the variant of a value beside its label: the text at the top of its column.

        A value in the first row of a table is its own variant, as in "Model | A-1 | A-2".
        """
        top = self._column_top(value)
        above_label = self.grid.above(label)
        is_first_row = not above_label or len(self.grid.row(above_label[0])) == 1
        return "" if top is value and not is_first_row else top.text

    def _column_top(self, cell: Cell) -> Cell:
        """Return the top cell of a cell's column, in a table of three columns or more."""
        above = [other for other in self.grid.above(cell) if len(self.grid.row(other)) > 2]
        return above[-1] if above else cell

    def _is_about_something_else(self, label: Cell, name: str) -> bool:
        """Say whether a label is in a section on accessories or packing, and not on the product."""
        titles_above = [
            title
            for title in self._section_titles
            if title.y < label.y and not title.shares_row(label)
        ]
        if not titles_above:
            return False
        title = titles_above[-1].text
        if _ACCESSORIES.fullmatch(title):
            return True
        is_net = name.startswith("净") or name.lower().startswith("net")
        belongs_with_packing = is_net or _PACKING.search(name)
        return bool(_PACKING.search(title)) and not belongs_with_packing

    @cached_property
    def _section_titles(self) -> list[Cell]:
        return [
            cell
            for cell in self.grid.cells
            if not cell.name and _is_section_title(cell.text) and len(self.grid.row(cell)) == 1
        ]


def _is_section_title(text: str) -> bool:
    if _ACCESSORIES.fullmatch(text) or _SPECIFICATIONS.fullmatch(text):
        return True
    is_short = len(text) < (20 if text.isascii() else 6)
    return is_short and bool(_PACKING.match(text)) and not re.search(r"\d", text)


def _split_at_slashes(cell: Cell) -> list[Cell]:
    """Split a value such as "3.2/4.1kg", which stands under a label such as "净重/毛重"."""
    texts = with_shared_unit([part.strip() for part in cell.text.split("/")])
    return [replace(cell, text=text) for text in texts]


def _join_lines(lines: Sequence[Cell]) -> Cell:
    """Make one cell of a wrapped value. Figures on two lines stay two values of a list."""
    text = lines[0].text
    for line in lines[1:]:
        is_new_figure = re.search(r"\d", text) and line.is_figure and text[-1] not in "-~×x*/"
        if is_new_figure:
            text += "\n"
        elif text.isascii():
            text += " "
        text += line.text
    lowest_score = min(line.score for line in lines)
    return replace(lines[0], text=text, box=enclosing_box(lines), score=lowest_score)


def _is_placeholder(cell: Cell) -> bool:
    """Say whether a cell only stands for no value, as "/" and "-" do."""
    return not any(map(str.isalnum, cell.text))


def _label_score(cells: Sequence[Cell]) -> float:
    """Return how much cells look like labels: a label is 1, a figure 0 and another word a half."""

    def score(cell: Cell) -> float:
        if cell.is_label:
            return 1
        return 0 if cell.is_figure else 0.5

    return mean(map(score, cells))


def _is_unit_cell(cells: Sequence[Cell], index: int) -> bool:
    """Say whether a cell in a row or a column is a unit.

    The "kW" next to "1.5" is one, but the "L" next to "M" is a size.
    """
    if not is_unit(tidy(cells[index].text).strip("()")):
        return False
    neighbours = [cells[other] for other in (index - 1, index + 1) if 0 <= other < len(cells)]
    return any(is_bare(neighbour.text) for neighbour in neighbours)


def _are_alike(first: Cell, second: Cell) -> bool:
    """Say whether two cells may be values of one property: words, or figures whose units agree."""
    if first.is_figure != second.is_figure:
        return False
    first_unit = _leading_base_unit(first)
    second_unit = _leading_base_unit(second)
    return first_unit == second_unit or not first_unit or not second_unit


def _leading_base_unit(cell: Cell) -> str:
    tokens = meaning_of("", cell.text.lstrip("≤≥<>±"))
    return tokens[0].unit if tokens and isinstance(tokens[0], Measure) else ""
