"""The values that stand under their label, in its column, and the figure over a caption."""

import math
import re
from collections.abc import Iterator, Sequence
from statistics import mean

from reelvec.extract.ocr.cells import Cell, one_line
from reelvec.extract.ocr.figures import opens_with_figure
from reelvec.extract.ocr.grid import Grid, ValueCell, are_alike, is_placeholder, unit_in
from reelvec.extract.ocr.rows import wrapped_lines

_SERIAL_HEADING = re.compile(r"^(?:序号|no\.?|#|item)$", re.I)
_MODEL_HEADING = re.compile(r"型号|规格|货号|代号|尺码|model|part|sku|type|size|device", re.I)


def figure_over(grid: Grid, label: Cell) -> Cell | None:
    """Return the figure that a label is the caption of. Adverts print one large, just above."""
    above = grid.above(label)
    if label.has_colon or label.frame or not above:
        return None
    figure = above[0]
    if figure.is_inline or not opens_with_figure(figure.text):
        return None
    if any(map(grid.is_figure, grid.row(label))):
        return None
    below = grid.below(label)
    space_above = label.y - figure.bottom
    space_below = below[0].top - label.y if below else math.inf
    is_close = space_above < min(0.6 * space_below, 2 * label.height)
    return figure if is_close and figure.height > 0.9 * label.height else None


def heads_a_column(grid: Grid, label: Cell) -> bool:
    """Say whether a label's values are under it, and not beside it.

    Labels line up one way, and their values lie the other way.
    """
    right = grid.right_of(label)
    below = grid.below(label)
    row = [cell for cell in grid.row(label) if cell is not label]
    if not below or below[0].has_colon or below[0].is_inline:
        return False
    if not right or right[0].has_colon:
        return below[0] not in grid.labels and not wrapped_lines(grid, label, None)
    is_over_footnote = len(grid.row(below[0])) == 1
    if label.has_colon or is_over_footnote or any(opens_with_figure(cell.text) for cell in row):
        return False
    if grid.is_figure(below[0]) or unit_in(below, 0):
        return not grid.is_figure(right[0])
    if len(row) == 1:  # two columns: pairs side by side, or one pair to a row
        around = [*grid.row(below[0]), *grid.above(label)[:1]]
        return row[0] in grid.labels and grid.labels.isdisjoint(around)
    beside = [right[0], *grid.below(right[0])[:3]]
    if right[0] not in grid.labels and len(row) > 2 and any(map(grid.is_figure, beside)):
        return False

    # There are only words on both sides, so the side that looks more like labels decides.
    column = [*below[:3], *grid.above(label)[:3]]
    return _label_share(grid, row) > _label_share(grid, column)


def _label_share(grid: Grid, cells: Sequence[Cell]) -> float:
    """Return how much cells look like labels: a label is 1, a figure 0 and another word a half."""

    def share(cell: Cell) -> float:
        if cell in grid.labels:
            return 1
        return 0 if grid.is_figure(cell) else 0.5

    return mean(map(share, cells))


def values_under(grid: Grid, label: Cell) -> Iterator[ValueCell]:
    """Yield the values in a label's column, each with its row's text in the column of models."""
    header = grid.row(label)
    column = grid.below(label)
    unit = unit_in(column, 0)
    cells: list[Cell] = []
    for cell in column[1:] if unit else column:
        row = grid.row(cell)
        spans_columns = sum(map(cell.shares_column, header)) > 1 and len(row) < len(header)
        is_sub_heading = label.spans_columns_of(cell) and len(row) > 1
        if cell in grid.labels or cell.is_inline or spans_columns or is_sub_heading:
            break
        if is_placeholder(cell):
            continue
        is_table_row = len(row) > 1 and len(header) > 1 and any(map(grid.is_figure, row))
        if cells and not (is_table_row and are_alike(cells[0], cell)):
            break
        cells.append(cell)
    key = _key_cell(grid, cells) if len(cells) > 1 else None
    for cell in cells:
        keys = [other.text for other in grid.row(cell) if key and other.shares_column(key)]
        yield ValueCell(cell, unit, one_line([*keys, cell.text][0]))


def _key_cell(grid: Grid, values: Sequence[Cell]) -> Cell | None:
    """Return a cell in the column of models or sizes, of the table that has these values."""

    def is_under(cell: Cell, heading: re.Pattern[str]) -> bool:
        headings = (other for other in grid.above(cell) if len(grid.row(other)) > 1)
        return any(heading.search(other.text) for other in headings if not grid.is_figure(other))

    own = [cell for cell in grid.own_variants if any(map(cell.shares_row, values))]
    cells = [cell for cell in grid.row(values[0]) if not is_under(cell, _SERIAL_HEADING)]
    models = [cell for cell in cells if is_under(cell, _MODEL_HEADING)]
    return next(iter([*sorted(own, key=lambda cell: cell.left), *models, *cells]), None)
