"""The way from a person's marks to a gold file.

The marks are in the review sheet, or in the JSON Lines that the review page saves. Those have an
object for each line of the sheet, so both are called a sheet here.

What nobody marked is no gold, or a run would grade itself. So beside a property's right values, a
gold row keeps three notes: the values that were `rejected`, those that were left `unreviewed`, and
what each `corrected` value became, so that a later sheet can take a correction back.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reelvec.errors import InputError
from reelvec.extract.gold import Values, clean_values, record_id
from reelvec.extract.matching import distinct_values, meaning_of
from reelvec.extract.notation import split_typed_values
from reelvec.extract.output import encode_row, refuse_table_name
from reelvec.extract.schema import ID_HEADINGS, NAME_HEADINGS, name_key
from reelvec.io.cells import is_formula_error, is_not_a_number, json_name
from reelvec.io.reading import JSON_SUFFIXES, json_lines, reading
from reelvec.io.tables import find_table, read_sheets
from reelvec.io.writing import check_writable, replace_file

_COLUMNS = {
    "verdict": "verdict",
    "id": ID_HEADINGS,
    "name": NAME_HEADINGS,
    "value": "value",
    "correction": "correction",
    "state": "state",
    "extracted": "extracted",  # a hidden copy of the value, which shows whether it was typed over
}
_RIGHT = frozenset(
    ["right", "ok", "yes", "y", "true", "correct", "✓", "✔", "√", "对", "正确", "是"]
)
_WRONG = frozenset(["wrong", "no", "n", "false", "incorrect", "✗", "✘", "×", "错", "错误", "否"])
_NOTES = ("rejected", "unreviewed", "corrected")
_REPORTED_STATES = frozenset(
    ["conflict", "unverified", "unchecked", "elsewhere", "relabelled", "unconfirmed", "confirmed",
     "known"]
)  # fmt: skip
_PAGE_FIELDS = ("item_id", "property", "value", "state", "verdict", "correction")


@dataclass
class _PropertyMarks:
    """What a sheet says about one property of one product."""

    product_id: str
    name: str
    right: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)
    unmarked: list[str] = field(default_factory=list)
    accepted: list[str] = field(default_factory=list)  # unmarked, and taken as right
    corrected: Values = field(default_factory=dict)  # by the value that was extracted
    is_reviewed: bool = False  # whether any of its lines is marked or accepted

    def add_line(self, line: dict[str, str], accept_unmarked: bool) -> None:
        """Take in one line of the sheet. A line with no value stands for "nothing is shown"."""
        value = line["value"]
        values = [value] if value else []
        verdict = line["verdict"].lower()
        correction = line.get("correction")
        extracted = line.get("extracted", value)
        if correction:
            self._correct(extracted, correction)
        elif value != extracted:  # it was typed over
            is_wrong_addition = verdict in _WRONG and not extracted
            self._correct(extracted, "" if is_wrong_addition else value)
        elif verdict in _WRONG and not value:
            return  # something is shown, but the line does not say what
        elif verdict in _WRONG:
            self.wrong += values
        elif verdict in _RIGHT:
            self.right += values
        elif accept_unmarked and line.get("state") in _REPORTED_STATES:
            self.accepted += values
        else:
            self.unmarked += values
            return
        self.is_reviewed = True

    def _correct(self, extracted: str, typed: str) -> None:
        values = split_typed_values(typed)
        self.right += values
        self.corrected.setdefault(extracted, []).extend(values)
        if extracted and extracted not in self.right:
            self.wrong.append(extracted)


def import_review(
    sheet: Path, out: Path, accept_unmarked: bool = False, encoding: str = "utf-8-sig"
) -> dict[str, int]:
    """Add a sheet's marks to the gold in `out`, and return counts of them.

    Earlier marks stay, unless these overrule them. With `accept_unmarked`, a reported value that
    has no mark is taken as right.
    """
    refuse_table_name(out)
    with reading(sheet):
        reviewed = _read_marks(sheet, accept_unmarked, encoding)
    if not reviewed:
        advice = "give a verdict or a correction, or pass --accept-unmarked"
        raise InputError(f"nothing in {sheet} is marked: {advice}")

    rows = _read_earlier_gold(out)
    for marks in reviewed:
        new_row = {"item_id": marks.product_id, "cpv_results": {}, "reviewed_only": True}
        _apply_marks(rows.setdefault(marks.product_id, new_row), marks)
    for row in rows.values():
        for note in _NOTES:
            row[note] = {name: listed for name, listed in row[note].items() if listed}
    check_writable(out)
    replace_file(out, map(encode_row, rows.values()))
    return {
        "products": len({marks.product_id for marks in reviewed}),
        "properties": len(reviewed),
        "right": sum(len(marks.right) for marks in reviewed),
        "wrong": sum(len(marks.wrong) for marks in reviewed),
    }


def _read_marks(sheet: Path, accept_unmarked: bool, encoding: str) -> list[_PropertyMarks]:
    """Return the marks of each property that was reviewed."""
    read_lines = _page_lines if sheet.suffix.lower() in JSON_SUFFIXES else _table_lines
    by_property: dict[tuple[str, str], _PropertyMarks] = {}
    for line in read_lines(sheet, encoding):
        _check_line(line)
        key = line["id"], name_key(line["name"])
        marks = by_property.setdefault(key, _PropertyMarks(line["id"], line["name"]))
        try:
            marks.add_line(line, accept_unmarked)
        except ValueError as error:
            raise ValueError(f"at {line['id']}, {line['name']}: {error}") from error
    return [marks for marks in by_property.values() if marks.is_reviewed]


def _table_lines(sheet: Path, encoding: str) -> Iterator[dict[str, str]]:
    table = find_table(read_sheets(sheet, encoding), _COLUMNS)
    if not table or not {"id", "name", "value"} <= table.places.keys():
        raise ValueError("it has no header with `item_id`, `property`, `value` and `verdict`")
    yield from table.only_item_rows("id", ID_HEADINGS).records()


def _page_lines(marks: Path, encoding: str) -> Iterator[dict[str, str]]:
    """Yield the lines that the review page saved, as `_table_lines` would."""
    for number, record in json_lines(marks, encoding):
        if not {"item_id", "property", "value"} <= record.keys():
            raise ValueError(
                f"line {number} lacks `item_id`, `property` or `value`: "
                "name the file that the review page saves, or the review workbook"
            )
        line = {}
        for key in _PAGE_FIELDS:
            given = record.get(key)
            if isinstance(given, list | dict):
                raise ValueError(f"line {number}: `{key}` must be text")
            line[key] = "" if given is None else json_name(given)
        yield line | {"id": line["item_id"], "name": line["property"]}


def _check_line(line: dict[str, str]) -> None:
    value = line["value"]
    verdict = line["verdict"].lower()
    correction = line.get("correction", "")
    where = f"{line['id']}, {line['name']}"
    if not line["id"] or not line["name"]:
        raise ValueError(f"the line with the value {value!r} lacks its item_id or property")
    if is_formula_error(correction) or is_not_a_number(correction):
        raise ValueError(f"the correction at {where} is {correction}: mend it, or clear it")
    if verdict and verdict not in _RIGHT | _WRONG:
        raise ValueError(f"the verdict {verdict!r} at {where} is neither right nor wrong")
    if verdict in _RIGHT and correction and value and correction != value:
        raise ValueError(f"{where} is marked right, and has a correction too")


def _read_earlier_gold(out: Path) -> dict[str, dict[str, Any]]:
    """Return the rows of earlier reviews by product id, and refuse a file that holds others."""
    if not out.is_file():
        return {}
    rows = {}
    for number, row in json_lines(out):
        if not row.get("reviewed_only"):
            raise InputError(f"will not write over {out}: line {number} is not from a review")
        with reading(out):
            row["cpv_results"] = clean_values(row["cpv_results"])
            row["rejected"] = clean_values(row.get("rejected"))
            row["unreviewed"] = clean_values(row.get("unreviewed"))
            corrected = row.get("corrected", {})
            row["corrected"] = {name: _as_texts(by_value) for name, by_value in corrected.items()}
            rows[record_id(row)] = row
    return rows


def _as_texts(corrections: dict[str, Any]) -> Values:
    """Return corrections as lists of text, by the value that was extracted.

    Unlike `clean_values`, this keeps the key "", which is that of a line that had no value.
    """
    return {extracted: list(map(str, typed)) for extracted, typed in corrections.items()}


def _apply_marks(row: dict[str, Any], marks: _PropertyMarks) -> None:
    """Merge one property's marks into its product's gold row.

    A mark holds for every spelling of its value, and only another mark overrules it.
    """
    right: Values = row["cpv_results"]
    rejected: Values = row.setdefault("rejected", {})
    unreviewed: Values = row.setdefault("unreviewed", {})
    corrected: dict[str, Values] = row.setdefault("corrected", {})
    name = next((name for name in right if name_key(name) == name_key(marks.name)), marks.name)

    def without(values: Iterable[str], others: Iterable[str]) -> list[str]:
        excluded = {meaning_of(name, other) for other in others}
        distinct = distinct_values(name, values)
        return [value for value in distinct if meaning_of(name, value) not in excluded]

    # A value that is corrected anew, or is now marked right, takes back its earlier correction.
    earlier = corrected.get(name, {})
    still_corrected = without(earlier, [*marks.corrected, *marks.right])
    withdrawn = [typed for value in earlier.keys() - still_corrected for typed in earlier[value]]
    corrected[name] = {value: earlier[value] for value in still_corrected} | marks.corrected

    wrong = [*rejected.get(name, ()), *marks.wrong]
    marks.right += without(marks.accepted, wrong)
    no_longer_right = [*marks.wrong, *without(withdrawn, marks.unmarked)]
    still_right = without(right.get(name, ()), no_longer_right)
    right[name] = distinct_values(name, [*still_right, *marks.right])
    rejected[name] = without(wrong, right[name])
    unreviewed[name] = without([*unreviewed.get(name, ()), *marks.unmarked], right[name] + wrong)
