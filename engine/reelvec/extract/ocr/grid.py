"""The cells of a page: which are labels, and each one's neighbours in its row and its column."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from typing import Literal, NamedTuple

from reelvec.extract.claims import same_variant
from reelvec.extract.notation import has_digit, is_bare
from reelvec.extract.ocr.cells import Cell, one_line
from reelvec.extract.ocr.figures import PLAIN, dimension_of, figures_in, opens_with_figure
from reelvec.extract.ocr.labels import LabelMatcher

Limit = Literal["", "min", "typ", "max", "range"]

# A column ends at a gap that is wider than both of these.
_MAX_GAP_IN_HEIGHTS = 3.5  # of the cell that it starts from
_MAX_GAP_IN_PREVIOUS_GAPS = 2
_CONDITION_LINE = re.compile(r"\n(?=[.\d]|\w{1,4} ?=)")


class ValueCell(NamedTuple):
    """A cell that holds a label's value, with what its table says of it."""

    cell: Cell
    unit: str = ""
    variant: str = ""  # the heading of its row or column, if the label has several values
    limit: Limit = ""  # its column in a table of Min, Typ and Max, or "range" for the outer two
    detail: str = ""  # a symbol, case or condition between the label and it


class Grid:
    """The level cells of a page, from top to bottom.

    `labels` are among all its cells. `own_variants` are those that name the product's variant.
    """

    def __init__(self, cells: Sequence[Cell], matcher: LabelMatcher) -> None:
        self.cells = [cell for cell in cells if cell.is_level and not cell.whole]
        self.labels = {
            cell
            for cell in cells
            if cell.has_colon or (not cell.is_part_of_pair and matcher.is_label(label_text(cell)))
        }
        self.own_variants = [
            cell for cell in self.cells if same_variant(cell.text, matcher.variant)
        ]
        self._tallest = max((cell.bottom - cell.top for cell in self.cells), default=0)
        self.row = cache(self._row)
        self.above = cache(lambda cell: self._column(cell, downwards=False))
        self.below = cache(lambda cell: self._column(cell, downwards=True))

    def is_figure(self, cell: Cell) -> bool:
        """Say whether a cell has a digit, and is no label."""
        return cell not in self.labels and has_digit(cell.text)

    def near(self, y: float, reach: float) -> list[Cell]:
        """Return the cells whose middles are within `reach` of a height."""
        first = bisect_left(self.cells, y - reach, key=attrgetter("y"))
        return self.cells[first : bisect_right(self.cells, y + reach, key=attrgetter("y"))]

    def _row(self, cell: Cell) -> list[Cell]:
        """Return a cell's whole row, itself included, from left to right."""
        near = self.near(cell.y, max(self._tallest, cell.height))
        row = [cell]
        row += [other for other in near if cell.shares_row(other) and not _is_stacked(cell, other)]
        if cell.frame:  # what stands beside a ruled table is no part of it
            ruled = [other for other in row if other.frame]
            row = ruled if len(ruled) > 1 else row
        return sorted(row, key=attrgetter("left"))

    def left_of(self, cell: Cell) -> list[Cell]:
        return [other for other in self.row(cell) if other.left < cell.left]

    def right_of(self, cell: Cell) -> list[Cell]:
        return [other for other in self.row(cell) if other.left > cell.left]

    def rows_right_of(self, cell: Cell) -> list[list[Cell]]:
        """Return the rows beside a cell, from the top. A cell in a tall frame spans several."""
        right = self.right_of(cell)
        if not cell.frame:
            return [_nearest_in_each_column(cell, right)] if right else []
        thinnest: list[Cell] = []  # one from each row
        for other in sorted(right, key=lambda other: other.bottom - other.top):
            if not any(map(other.shares_row, thinnest)):
                thinnest.append(other)
        return [
            _nearest_in_each_column(thin, list(filter(thin.shares_row, right)))
            for thin in sorted(thinnest, key=attrgetter("y"))
        ]

    def _column(self, cell: Cell, downwards: bool) -> list[Cell]:
        """Return the cells below or above, nearest first, as far as they look like one table."""
        start = bisect_left(self.cells, cell.y, key=attrgetter("y"))
        column: list[Cell] = []
        last = cell
        max_gap = _MAX_GAP_IN_HEIGHTS * cell.height
        for other in self.cells[start:] if downwards else reversed(self.cells[:start]):
            if abs(other.y - last.y) > max_gap + self._tallest:
                break
            if not other.shares_column(cell) or other.shares_row(last):
                continue
            gap = max(other.top, last.top) - min(other.bottom, last.bottom)
            if gap > max_gap:
                break
            column.append(other)
            last = other
            max_gap = max(_MAX_GAP_IN_HEIGHTS * cell.height, _MAX_GAP_IN_PREVIOUS_GAPS * gap)
        return column


def label_text(cell: Cell) -> str:
    """Return a label in one line. A further line with a figure is a condition, and gets an "@"."""
    return one_line(_CONDITION_LINE.sub(" @ ", cell.text, count=1))


def is_placeholder(cell: Cell) -> bool:
    """Say whether a cell only stands for no value, as "/" and "-" do."""
    return not any(map(str.isalnum, cell.text)) or cell.text.upper() in ("N/A", "TBD", "一")


def unit_in(cells: Sequence[Cell], index: int) -> str:
    """Return the unit that a cell in a row or a column is, or "".

    The "kW" next to "1.5" is one, but the "L" next to "M" is a size.
    """
    unit = cells[index].text.strip("()[]")
    if dimension_of(unit) in ("", PLAIN):
        return ""
    neighbours = [cells[other] for other in (index - 1, index + 1) if 0 <= other < len(cells)]
    return unit if any(is_bare(neighbour.text) for neighbour in neighbours) else ""


def are_alike(first: Cell, second: Cell) -> bool:
    """Say whether two cells may be values of one property: words, or figures whose units agree."""
    if has_digit(first.text) != has_digit(second.text):
        return False
    if opens_with_figure(first.text) != opens_with_figure(second.text):
        return False
    figures = (*figures_in(first.text)[:1], *figures_in(second.text)[:1])
    return len({figure.dimension for figure in figures} - {PLAIN}) < 2


def _is_stacked(first: Cell, second: Cell) -> bool:
    """Say whether one cell is over the other, as tight lines are whose boxes overlap."""
    narrower = min(first.right - first.left, second.right - second.left)
    return first is second or first.overlap(second) > 0.6 * narrower


def _nearest_in_each_column(anchor: Cell, row: Sequence[Cell]) -> list[Cell]:
    def has_nearer_fellow(cell: Cell) -> bool:
        stacked = (other for other in row if _is_stacked(cell, other))
        return any(abs(other.y - anchor.y) < abs(cell.y - anchor.y) for other in stacked)

    return [cell for cell in row if not has_nearer_fellow(cell)]
