"""Tests for what people and programs put in a table or a list that is not data.

There are rows that are not records (comments, rules, notes and totals), and cells that are not
values (marks for a gap, and formulas that failed). Every cell is a text that has been stripped.
"""

import re
from collections.abc import Sequence

_COMMENT = re.compile(r"#+(\s(?!of\s|\d\S*$)|$)")  # not a hashtag, "# 12" or "# of doors"
_CODE_FENCE = re.compile(r"(```|~~~)\w*")
_RULE_OR_ELLIPSIS = re.compile(r":?[-=_]{3,}:?|:-+:?|-+:|\.{3}|…")
_NOTE = re.compile(
    r"(notes?|source|total|exported|generated|注|备注|说明|来源|合计)\s*[:：].+"
    r"|(exported|generated|printed) (by|on|at|from) .+"
    r"|page \d+ of \d+"
    r"|\*+ ?\w+( \S+){2,}"  # a footnote
    r"|\(\d+ rows?( affected)?\)"  # from a database's shell
    r"|\[\d+ rows x \d+ columns\]",  # from pandas
    re.IGNORECASE,
)
_WORD_FOR_TOTAL = re.compile(
    r"((grand |sub-?)?totals?|sum|average|mean|summe|gesamt|合计|总计|小计|平均值?)"
    r"\s*(\(.*\))?[:：]?",
    re.IGNORECASE,
)
_FIGURE_OR_NOTHING = re.compile(r"[-+$€£¥]?\d.*|-?|n/a", re.IGNORECASE)
_FORMULA_ERROR = re.compile(r"#(DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!)")
_WHOLE_NUMBER_WITH_POINT = re.compile(r"-?(0|[1-9]\d*)\.0")
_NOT_A_NUMBER_MARKS = frozenset(["NaN", "nan", "NaT", "<NA>", "#N/A"])
_GAP_MARKS = frozenset(["", "-", "--", "/", "\\", "—", "N/A", "#N/A", "NULL"])


def filled(row: Sequence[str]) -> list[str]:
    """Return the cells that are not empty."""
    return [cell for cell in row if cell]


def is_comment(cell: str) -> bool:
    """Say whether a cell starts a comment, as "# checked by Ana" does."""
    return bool(_COMMENT.match(cell))


def is_decoration(row: Sequence[str]) -> bool:
    """Say whether a row is a comment, a code fence, a ruled line or an ellipsis."""
    cells = filled(row)
    if not cells:
        return False
    if len(cells) == 1 and (is_comment(cells[0]) or _CODE_FENCE.fullmatch(cells[0])):
        return True
    return all(map(_RULE_OR_ELLIPSIS.fullmatch, cells))


def is_note(row: Sequence[str]) -> bool:
    """Say whether a row holds only a remark, such as "Source: ERP" or "Page 1 of 2"."""
    cells = filled(row)
    return len(cells) == 1 and bool(_NOTE.fullmatch(cells[0]))


def is_totals(row: Sequence[str]) -> bool:
    """Say whether a row is a word such as "Total", followed by nothing but figures."""
    cells = filled(row)
    if not cells or not _WORD_FOR_TOTAL.fullmatch(cells[0]):
        return False
    return all(map(_FIGURE_OR_NOTHING.fullmatch, cells[1:]))


def is_not_a_number(cell: str) -> bool:
    """Say whether a cell is a program's mark for a missing value, such as "NaN" or "#N/A"."""
    return cell in _NOT_A_NUMBER_MARKS


def is_gap(cell: str) -> bool:
    """Say whether a cell is empty, or a person's or a program's mark for a missing value.

    One such mark is "/", which as a path would be the whole disk.
    """
    return cell.upper() in _GAP_MARKS or is_not_a_number(cell)


def is_formula_error(cell: str) -> bool:
    """Say whether a cell is what a spreadsheet shows for a formula that failed, such as "#REF!"."""
    return bool(_FORMULA_ERROR.fullmatch(cell))


def whole_numbers(column: list[str]) -> list[str]:
    """Return a column with "2024.0" written as "2024", if every number in it ends in ".0".

    That is how pandas saves a column of whole numbers that has a gap.
    """
    if all(_WHOLE_NUMBER_WITH_POINT.fullmatch(cell) or is_gap(cell) for cell in column):
        return [cell.removesuffix(".0") for cell in column]
    return column


def json_name(value: object) -> str:
    """Return the text of a JSON value that is a name or an id. The number 1001.0 gives "1001"."""
    if isinstance(value, float) and value.is_integer():
        return str(value).removesuffix(".0")
    return str(value).strip()
