"""What people and programs put in a table or a list that is no data."""

import re
from collections.abc import Sequence

_COMMENT = re.compile(r"#+(\s(?!of\s|\d\S*$)|$)")  # not a hashtag, "# 12" or "# of doors"
_FENCE = re.compile(r"(```|~~~)\w*")
_RULE = re.compile(r":?[-=_]{3,}:?|:-+:?|-+:|\.{3}|…")
_NOTE = re.compile(
    r"(notes?|source|total|exported|generated|注|备注|说明|来源|合计)\s*[:：].+"
    r"|(exported|generated|printed) (by|on|at|from) .+|page \d+ of \d+|\*+ ?\w+( \S+){2,}"
    r"|\(\d+ rows?( affected)?\)|\[\d+ rows x \d+ columns\]",
    re.IGNORECASE,
)
_TOTAL = re.compile(
    r"((grand |sub-?)?totals?|sum|average|mean|summe|gesamt|合计|总计|小计|平均值?)"
    r"\s*(\(.*\))?[:：]?",
    re.IGNORECASE,
)
_FIGURE = re.compile(r"[-+$€£¥]?\d.*|-?|n/a", re.IGNORECASE)  # or nothing
_WHOLE_WITH_POINT = re.compile(r"-?(0|[1-9]\d*)\.0")
_NOT_A_NUMBER = frozenset(["NaN", "nan", "NaT", "<NA>", "#N/A"])
_GAPS = frozenset(["", "-", "--", "/", "\\", "—", "N/A", "#N/A", "NULL"])
_ERROR = re.compile(r"#(DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!)")


def filled(row: Sequence[str]) -> list[str]:
    return [cell for cell in row if cell]


def is_comment(cell: str) -> bool:
    return bool(_COMMENT.match(cell))


def is_decoration(row: Sequence[str]) -> bool:
    """Say whether a row is a comment, a code fence, a ruled line or an ellipsis."""
    cells = filled(row)
    if len(cells) == 1 and (is_comment(cells[0]) or _FENCE.fullmatch(cells[0])):
        return True
    return bool(cells) and all(map(_RULE.fullmatch, cells))


def is_note(row: Sequence[str]) -> bool:
    """Say whether a row is a remark such as "Source: ERP", on a line of its own."""
    cells = filled(row)
    return len(cells) == 1 and bool(_NOTE.fullmatch(cells[0]))


def is_totals(row: Sequence[str]) -> bool:
    """Say whether a row is a word such as "Total", and then figures alone."""
    cells = filled(row)
    return bool(cells and _TOTAL.fullmatch(cells[0])) and all(map(_FIGURE.fullmatch, cells[1:]))


def is_not_a_number(cell: str) -> bool:
    """Say whether a cell is a program's mark for a missing value."""
    return cell in _NOT_A_NUMBER


def is_gap(cell: str) -> bool:
    """Say whether a cell stands for nothing. As a path, "/" would be the whole disk."""
    return cell.upper() in _GAPS or is_not_a_number(cell)


def is_formula_error(cell: str) -> bool:
    """Say whether a cell is what a spreadsheet shows for a formula that failed."""
    return bool(_ERROR.fullmatch(cell))


def whole_numbers(column: list[str]) -> list[str]:
    """Write 2024.0 as 2024 if every number in the column is so, as pandas saves one with a gap."""
    if all(_WHOLE_WITH_POINT.fullmatch(cell) or is_gap(cell) for cell in column):
        return [cell.removesuffix(".0") for cell in column]
    return column


def json_name(value: object) -> str:
    """Return a JSON value that names something as text, in which 1001.0 is "1001"."""
    is_whole = isinstance(value, float) and value.is_integer()
    return str(value).removesuffix(".0") if is_whole else str(value).strip()
