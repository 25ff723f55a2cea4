"""The values that stand beside their label, in its row."""

from collections.abc import Iterator, Sequence

from reelvec.extract.notation import is_bare
from reelvec.extract.ocr.cells import Cell, join_lines, one_line
from reelvec.extract.ocr.figures import figures_in, is_imperial, opens_with_figure
from reelvec.extract.ocr.grid import Grid, ValueCell, are_alike, is_placeholder, unit_in
from reelvec.extract.ocr.headers import role_of
from reelvec.extract.ocr.labels import names_a_measure

_MAX_WRAP_IN_HEIGHTS = 1.45  # how far above or below its label a line of a value may be


def values_beside(grid: Grid, label: Cell) -> Iterator[ValueCell]:
    """Yield the values in each row that a label heads. Further ones in a row are variants'."""
    for row in grid.rows_right_of(label) or [wrapped_lines(grid, label, None)[:1]]:
        detail = one_line(row.pop(0).text) if _opens_with_detail(grid, label, row) else ""
        unit, cells = _values_in_row(grid, row)
        if len(cells) == 1 and len(lines := wrapped_lines(grid, label, cells[0])) > 1:
            cells = [join_lines(lines)]
        if _is_conversion(cells):
            cells = cells[1:]
        for cell in cells:
            variant = _column_heading(grid, cell, label) if len(cells) > 1 else ""
            if cell is not cells[0] and not variant:
                break
            yield ValueCell(cell, unit, variant, detail=detail)


def _is_conversion(cells: Sequence[Cell]) -> bool:
    """Say whether two cells give one value, in imperial units and then in metric ones."""
    units = [figure.unit for cell in cells for figure in figures_in(cell.text)[:1]]
    return len(cells) == 2 and all(units) and list(map(is_imperial, units)) == [True, False]


def _opens_with_detail(grid: Grid, label: Cell, row: Sequence[Cell]) -> bool:
    """Say whether a row opens with a symbol, a case or a condition, and then has the value."""
    if len(row) < 2 or not opens_with_figure(row[1].text):
        return False
    first = row[0]
    if first in grid.labels or unit_in(row, 0) or is_placeholder(first):
        return False
    is_words = not figures_in(first.text)
    return first.text.startswith("@") or (is_words and names_a_measure(one_line(label.text)))


def _values_in_row(grid: Grid, row: Sequence[Cell]) -> tuple[str, list[Cell]]:
    """Return the unit that a label's row gives, if any, and the values in that row."""
    unit = ""
    values: list[Cell] = []
    for index, cell in enumerate(row):
        following = row[index + 1 : index + 2]
        if cell.has_colon or cell.is_inline:
            break
        labels_a_number = values and any(is_bare(other.text) for other in following)
        if unit_in(row, index) and not labels_a_number:
            unit = unit_in(row, index)
            continue
        has_own_value = following and grid.labels.isdisjoint(following)
        if cell in grid.labels and (values or has_own_value):
            break
        if is_placeholder(cell):
            continue
        if values and not _is_further_value(grid, values[0], cell):
            break
        values.append(cell)
    return unit, values


def _is_further_value(grid: Grid, first: Cell, cell: Cell) -> bool:
    """Say whether `cell` is another variant's value, not a label in a table's right half."""
    column = [*grid.above(cell), *grid.below(cell)]
    if not column or role_of(_column_top(grid, cell).text) == "remark":
        return False
    if grid.is_figure(first) or grid.is_figure(cell):
        return are_alike(first, cell)
    return any(map(grid.is_figure, column)) and grid.labels.isdisjoint(column[1:])


def wrapped_lines(grid: Grid, label: Cell, known_line: Cell | None) -> list[Cell]:
    """Return the lines of a value that is wrapped beside its label, from top to bottom.

    They are close to the label, no other cell in the label's column is as close to them, and they
    line up with `known_line` if one of them is known. Where there are frames, those say it.
    """
    if label.frame or (known_line and known_line.frame):
        return []
    reach = _MAX_WRAP_IN_HEIGHTS * label.height
    near = grid.near(label.y, 2 * reach)
    rivals = [cell for cell in near if cell is not label and cell.shares_column(label)]

    def is_further_line(cell: Cell) -> bool:
        distance = abs(cell.y - label.y)
        if distance >= reach or cell in grid.labels or cell.left <= label.right:
            return False
        if cell.is_inline or (known_line and not _are_aligned(cell, known_line)):
            return False
        if any(abs(cell.y - rival.y) <= distance for rival in rivals):
            return False
        return grid.row(cell)[0] in (cell, label)

    return [cell for cell in near if cell is known_line or is_further_line(cell)]


def _are_aligned(first: Cell, second: Cell) -> bool:
    """Say whether two lines start together, or are centred on one another."""
    shift = first.left - second.left
    return min(abs(shift), abs(shift + first.right - second.right)) < first.height


def _column_heading(grid: Grid, value: Cell, label: Cell) -> str:
    """Return the variant of a value beside its label: the text at the top of its column.

    A value in the first row of a table is its own variant, as in "Model | A-1 | A-2". A row
    that names the product's own variant is the table's header, wherever it is.
    """
    for own in reversed(grid.own_variants):
        for above in filter(own.shares_row, [value, *grid.above(value)]):
            return one_line((own if value.shares_column(own) else above).text)
    top = _column_top(grid, value)
    above_label = grid.above(label)
    is_first_row = not above_label or len(grid.row(above_label[0])) == 1
    return "" if top is value and not is_first_row else one_line(top.text)


def _column_top(grid: Grid, cell: Cell) -> Cell:
    """Return the top cell of a cell's column, in a table of three columns or more."""
    above = [other for other in grid.above(cell) if len(grid.row(other)) > 2]
    return above[-1] if above else cell
