"""The cells of a page, with each one's neighbours in its row and its column."""

from collections.abc import Sequence
from functools import cache

from reelvec.extract.ocr.cells import Cell

# A column ends at a gap that is wider than both of these.
_MAX_GAP_IN_HEIGHTS = 3.5  # of the cell that it starts from
_MAX_GAP_IN_PREVIOUS_GAPS = 2


class Grid:
    """The level cells of a page, from top to bottom."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self.cells = [cell for cell in cells if cell.is_level and not cell.whole]
        self.row = cache(self._row)
        self.above = cache(lambda cell: self._column(cell, downwards=False))
        self.below = cache(lambda cell: self._column(cell, downwards=True))

    def _row(self, cell: Cell) -> list[Cell]:
        """Return a cell's whole row, itself included, from left to right."""
        row = [
            other
            for other in self.cells
            if other is cell or (cell.shares_row(other) and not _is_stacked(cell, other))
        ]
        if cell.frame:  # what stands beside a ruled table is no part of it
            ruled = [other for other in row if other.frame]
            row = ruled if len(ruled) > 2 else row
        return sorted(row, key=lambda other: other.left)

    def left_of(self, cell: Cell) -> list[Cell]:
        return [other for other in self.row(cell) if other.left < cell.left]

    def right_of(self, cell: Cell) -> list[Cell]:
        return [other for other in self.row(cell) if other.left > cell.left]

    def rows_right_of(self, cell: Cell) -> list[list[Cell]]:
        """Return the rows beside a cell, from the top. A cell in a tall frame spans several."""
        right = self.right_of(cell)
        if not cell.frame:
            return [_nearest_in_each_column(cell, right)] if right else []
        thinnest: list[Cell] = []
        for other in sorted(right, key=lambda other: other.bottom - other.top):
            if not any(map(other.shares_row, thinnest)):
                thinnest.append(other)
        thinnest.sort(key=lambda other: other.y)
        return [
            _nearest_in_each_column(thin, list(filter(thin.shares_row, right))) for thin in thinnest
        ]

    def _column(self, cell: Cell, downwards: bool) -> list[Cell]:
        """Return the cells below or above, nearest first, as far as they look like one table."""
        column: list[Cell] = []
        last = cell
        previous_gap = 0.0
        for other in self.cells if downwards else reversed(self.cells):
            is_further = (other.y > last.y) == downwards
            if not is_further or not other.shares_column(cell) or other.shares_row(last):
                continue
            gap = max(other.top, last.top) - min(other.bottom, last.bottom)
            if gap > max(
                _MAX_GAP_IN_HEIGHTS * cell.height, _MAX_GAP_IN_PREVIOUS_GAPS * previous_gap
            ):
                break
            column.append(other)
            last = other
            previous_gap = gap
        return column


def _is_stacked(first: Cell, second: Cell) -> bool:
    """Say whether one cell is over the other, as tight lines are whose boxes overlap."""
    narrower = min(first.right - first.left, second.right - second.left)
    return first.overlap(second) > 0.6 * narrower


def _nearest_in_each_column(anchor: Cell, row: Sequence[Cell]) -> list[Cell]:
    return [
        cell
        for cell in row
        if not any(
            _is_stacked(cell, other) and abs(other.y - anchor.y) < abs(cell.y - anchor.y)
            for other in row
        )
    ]
