"""The headers of parameter tables, whose columns are such as Symbol, Min, Typ, Max and Unit."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from reelvec.extract.notation import HAN
from reelvec.extract.ocr.cells import Cell, join_lines, one_line
from reelvec.extract.ocr.grid import Grid, ValueCell, is_placeholder

Role = Literal["label", "remark", "unit", "value", "min", "typ", "max", "variant"]

_HEADINGS: dict[Role, str] = {
    "label": "parameters?|characteristics?|items?|description|features?|propert(y|ies)|attribute"
    "|参数(名称?|项)?|项目|名称|描述|特性|性能|指标名称",
    "remark": r"symbols?|sym|notes?|remarks?|comments?|.*\b(conditions?|method)|no|#"
    "|符号|备注|注释?|说明|序号|.{0,2}(条件|方法|标准)",
    "unit": "units?|单位",
    "value": "values?|ratings?|limits?|spec(ification)?s?|data"
    "|数值|值|参数值|额定值|规格|指标|范围",
    "min": "min(imum)?( value)?|最[小低]值?|下限",
    "typ": "typ(ical|e)?( value)?|nom(inal)?|典型值?|标准值|标称值",
    "max": "max(imum)?( value)?|最[大高]值?|上限",
}
_PATTERNS = {role: re.compile(words, re.I) for role, words in _HEADINGS.items()}
_MAX_GAP_IN_HEIGHTS = 4  # between two rows of one table


class Heading(NamedTuple):
    """The cell at the top of a column, and what the column holds."""

    cell: Cell
    role: Role


def role_of(text: str) -> Role | None:
    """Return what a heading says of its column. It may have a footnote's mark, or a translation."""
    text = re.sub(r"\(.*|[.\d*]+$", "", text.replace("\n", " ")).strip()
    for reading in text, re.sub(f"[^{HAN}]", "", text):
        for role, pattern in _PATTERNS.items():
            if pattern.fullmatch(reading):
                return role
    return None


def column_headings(grid: Grid) -> dict[Cell, Heading]:
    """Return the heading over each cell of every parameter table. A heading is its own."""
    headings: dict[Cell, Heading] = {}
    seen: set[Cell] = set()
    for cell in grid.cells:  # from the top, so that a further header takes over the rows below it
        if cell in seen or role_of(cell.text) not in ("unit", "value", "min", "typ", "max"):
            continue
        if header := _header_around(grid, cell):
            seen.update(heading.cell for heading in header)
            headings |= {other: _heading_over(other, header) for other in _body(grid, header)}
            headings |= {heading.cell: Heading(heading.cell, "remark") for heading in header}
    return headings


def values_in_table(
    grid: Grid, headings: Mapping[Cell, Heading], label: Cell
) -> Iterator[ValueCell]:
    """Yield the values in each row that a label heads, and the range from its Min to its Max."""
    for row in grid.rows_right_of(label):
        headed = [(cell, headings[cell]) for cell in row if cell in headings]
        units = [cell.text for cell, heading in headed if heading.role == "unit"]
        line_units = [line.strip("()[]-/") for line in "\n".join(units[:1]).splitlines()]
        unit = line_units[0] if len(set(line_units)) == 1 else ""
        limits: dict[Role, Cell] = {}
        for cell, (heading, role) in headed:
            if is_placeholder(cell):
                continue
            cell = cell if unit else _with_line_units(cell, line_units)
            if role in ("min", "typ", "max"):
                limits[role] = cell
                yield ValueCell(cell, unit, limit=role)
            elif role in ("value", "variant"):
                yield ValueCell(cell, unit, one_line(heading.text) if role == "variant" else "")
        if "min" in limits and "max" in limits:
            ends = limits["min"], limits["max"]
            lines = zip(*(end.text.splitlines() for end in ends), strict=False)
            text = "\n".join(map("~".join, lines))
            yield ValueCell(replace(join_lines(ends), text=text), unit, limit="range")


def _with_line_units(cell: Cell, units: Sequence[str]) -> Cell:
    """Give each line of a cell the unit in the same line of its row, if each line has one."""
    lines = cell.text.splitlines()
    if len(lines) != len(units):
        return cell
    return replace(cell, text="\n".join(map(" ".join, zip(lines, units, strict=True))))


def _header_around(grid: Grid, cell: Cell) -> list[Heading]:
    """Return the headings of the header that a cell is in, or [] if it is in none."""
    cells = {
        other for beside in grid.row(cell) for other in grid.row(beside) if role_of(beside.text)
    }
    roles = {other: role_of(other.text) for other in cells if not other.has_colon}
    named = [other for other, role in roles.items() if role]
    kinds = {roles[other] for other in named}
    if len(roles) < 3 or len(kinds) < (2 if kinds & {"unit", "label"} else 3):
        return []
    first = min(named, key=lambda other: other.left)
    last = max(named, key=lambda other: other.right)
    header = []
    for other, role in roles.items():
        if role or first.left < other.left < last.right or roles[first] == "label":
            header.append(Heading(other, role or "variant"))
        elif other in grid.left_of(first)[-1:]:
            header.append(Heading(other, "label"))
    header += _second_row(grid, header)
    # A heading that spans others, as "Value" does Min and Max, has no column of its own.
    return [
        heading
        for heading in header
        if not any(_is_under(other.cell, heading.cell) for other in header)
    ]


def _second_row(grid: Grid, header: Sequence[Heading]) -> list[Heading]:
    """Return the row under a header, if that only divides its column of values."""
    known = {heading.cell for heading in header}
    for heading in header:
        below = grid.below(heading.cell)
        if heading.role not in ("value", "variant") or not below or below[0] in known:
            continue
        row = [cell for cell in grid.row(below[0]) if cell not in known]
        roles = {_heading_over(cell, header).role for cell in row}
        if len(row) > 1 and roles.isdisjoint(["label", "unit"]):
            return [Heading(cell, role_of(cell.text) or "variant") for cell in row]
    return []


def _is_under(lower: Cell, upper: Cell) -> bool:
    return lower.y > upper.y and lower.shares_column(upper) and not lower.shares_row(upper)


def _body(grid: Grid, header: Sequence[Heading]) -> list[Cell]:
    """Return the cells under a header, down to the first wide gap or the end of its frames."""
    cells = [heading.cell for heading in header]
    height = cells[0].height
    is_ruled = all(cell.frame for cell in cells)
    left = min(cell.left for cell in cells)
    right = max(cell.right for cell in cells)
    bottom = max(cell.bottom for cell in cells)
    top = max(cell.y for cell in cells)
    has_labels = any(heading.role == "label" for heading in header)
    body = []
    for cell in grid.cells:
        is_beside = cell.left > right + height or (cell.right < left - 6 * height and has_labels)
        if cell.y <= top or is_beside or (is_ruled and cell.right <= left):
            continue
        if cell.top > bottom + _MAX_GAP_IN_HEIGHTS * height:
            break
        body.append(cell)
        bottom = max(bottom, cell.bottom)
    return body


def _heading_over(cell: Cell, header: Sequence[Heading]) -> Heading:
    """Return the heading that a cell lines up with best. One that spans variants has them all."""
    best = max(header, key=lambda heading: cell.overlap(heading.cell))
    is_left_of_all = all(cell.right < heading.cell.left for heading in header)
    if is_left_of_all and best.role != "remark":
        return Heading(best.cell, "label")
    spanned = [
        heading
        for heading in header
        if cell.overlap(heading.cell) > 0.6 * (heading.cell.right - heading.cell.left)
    ]
    if cell.frame and len(spanned) > 1 and all(heading.role != "label" for heading in spanned):
        return Heading(best.cell, "value" if best.role not in ("remark", "unit") else best.role)
    return best
