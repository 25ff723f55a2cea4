"""Which cells of a page share a row or a column."""

import re
from collections.abc import Sequence
from dataclasses import replace

from reelvec.extract.ocr.cells import Cell

_FIRST_GAP, _LATER_GAP = 4.5, 1.7  # in heights of the first cell, and in pitches of the rows


class Grid:
    def __init__(self, cells: list[Cell]) -> None:
        self.cells = cells  # from top to bottom
        self._rows: dict[Cell, list[Cell]] = {}

    def row(self, cell: Cell) -> list[Cell]:
        if cell not in self._rows:
            self._rows[cell] = sorted(filter(cell.shares_row, self.cells), key=lambda c: c.left)
        return self._rows[cell]

    def right(self, cell: Cell) -> list[Cell]:
        return [other for other in self.row(cell) if other.left > cell.left]

    def column(self, cell: Cell, down: bool = True) -> list[Cell]:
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

    def wrapped(self, label: Cell, first: Cell | None) -> list[Cell]:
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
                    found += [cell] if self.row(cell)[0] in (cell, label) else []
        return found


def joined(parts: Sequence[Cell]) -> Cell:
    text = parts[0].text
    for part in parts[1:]:
        are_two = re.search(r"\d", text) and part.has_digits and text[-1] not in "-~×x*/"
        text += ("\n" if are_two else " " if text.isascii() else "") + part.text
    lefts, tops, rights, bottoms = zip(*(part.box for part in parts), strict=True)
    box = min(lefts), min(tops), max(rights), max(bottoms)
    return replace(parts[0], text=text, box=box, score=min(part.score for part in parts))
