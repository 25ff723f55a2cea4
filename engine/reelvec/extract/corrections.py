"""Turn a reviewed sheet into gold. What nobody marked is no gold, or a run would grade itself."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reelvec.errors import InputError
from reelvec.extract.gold import Values, clean_values, record_id
from reelvec.extract.matching import distinct_values, meaning_of
from reelvec.extract.notation import typed_values
from reelvec.extract.output import check_name, encode_row
from reelvec.extract.schema import ID_HEADINGS, NAME_HEADINGS, name_key
from reelvec.io.cells import is_formula_error, is_not_a_number
from reelvec.io.reading import json_lines, reading
from reelvec.io.tables import find_table, read_sheets
from reelvec.io.writing import check_writable, replace_file

_COLUMNS = {"verdict": "verdict", "id": ID_HEADINGS, "name": NAME_HEADINGS, "value": "value"}
_COLUMNS |= {name: name for name in ("correction", "state", "extracted")}
_RIGHT = frozenset(
    ["right", "ok", "yes", "y", "true", "correct", "✓", "✔", "√", "对", "正确", "是"]
)
_WRONG = frozenset(["wrong", "no", "n", "false", "incorrect", "✗", "✘", "×", "错", "错误", "否"])
_NOTES = ("rejected", "unreviewed", "corrected")  # by property, beside the right values
_REPORTED = ("conflict", "unconfirmed", "confirmed", "known")


@dataclass
class _Marks:
    """Of one property of one product."""

    name: str
    right: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)
    unmarked: list[str] = field(default_factory=list)
    accepted: list[str] = field(default_factory=list)  # unmarked, and taken as right
    corrected: Values = field(default_factory=dict)  # by the value that was extracted
    is_reviewed: bool = False


def import_review(
    sheet: Path, out: Path, accept_unmarked: bool = False, encoding: str = "utf-8-sig"
) -> dict[str, int]:
    """Add a sheet's verdicts to the gold in `out`. Earlier ones stay, unless they are overruled."""
    check_name(out)
    with reading(sheet):
        marks = _read_marks(sheet, accept_unmarked, encoding)
    if not marks:
        advice = "fill in `verdict` or `correction`, or pass --accept-unmarked"
        raise InputError(f"nothing in {sheet} is marked: {advice}")
    rows = _earlier_gold(out)
    for (item, _), own in marks.items():
        row = rows.setdefault(item, {"item_id": item, "cpv_results": {}, "reviewed_only": True})
        _apply(row, own)
    for row in rows.values():
        for key in _NOTES:
            row[key] = {name: listed for name, listed in row.get(key, {}).items() if listed}
    check_writable(out)
    replace_file(out, map(encode_row, rows.values()))
    return {
        "products": len({item for item, _ in marks}),
        "properties": len(marks),
        "right": sum(len(own.right) for own in marks.values()),
        "wrong": sum(len(own.wrong) for own in marks.values()),
    }


def _apply(row: dict[str, Any], own: _Marks) -> None:
    """A mark holds for every spelling of its value, and only another mark overrules it.

    A line that is corrected anew, or is now right, takes back its earlier correction.
    """
    known, rejected, unreviewed, corrected = (
        row.setdefault(key, {}) for key in ("cpv_results", *_NOTES)
    )
    name = next((name for name in known if name_key(name) == name_key(own.name)), own.name)

    def without(values: Iterable[str], others: Iterable[str]) -> list[str]:
        meanings = {meaning_of(name, other) for other in others}
        return [v for v in distinct_values(name, values) if meaning_of(name, v) not in meanings]

    earlier: Values = corrected.get(name, {})
    standing = {line: earlier[line] for line in without(earlier, [*own.corrected, *own.right])}
    withdrawn = [old for line in earlier.keys() - standing for old in earlier[line]]
    corrected[name] = standing | own.corrected
    wrong = [*rejected.get(name, ()), *own.wrong]
    own.right += without(own.accepted, wrong)
    kept = without(known.get(name, ()), [*own.wrong, *without(withdrawn, own.unmarked)])
    known[name] = distinct_values(name, [*kept, *own.right])
    rejected[name] = without(wrong, known[name])
    unreviewed[name] = without([*unreviewed.get(name, ()), *own.unmarked], known[name] + wrong)


def _read_marks(sheet: Path, accept_unmarked: bool, encoding: str) -> dict[tuple[str, str], _Marks]:
    table = find_table(read_sheets(sheet, encoding), _COLUMNS)
    if not table or not {"id", "name", "value"} <= table.places.keys():
        raise ValueError("it has no header with `item_id`, `property`, `value` and `verdict`")
    marks: dict[tuple[str, str], _Marks] = {}
    for line in table.only_item_rows("id", ID_HEADINGS).records():
        value, verdict, correction = line["value"], line["verdict"].lower(), line.get("correction")
        where = f"{line['id']}, {line['name']}"
        if not (line["id"] and line["name"]):
            raise ValueError(f"the line with the value {value!r} lacks its item_id or property")
        if is_formula_error(correction or "") or is_not_a_number(correction or ""):
            raise ValueError(f"the correction at {where} is {correction}: mend it, or clear it")
        if verdict and verdict not in _RIGHT | _WRONG:
            raise ValueError(f"the verdict {verdict!r} at {where} is neither right nor wrong")
        own = marks.setdefault((line["id"], name_key(line["name"])), _Marks(line["name"]))
        extracted = line.get("extracted", value)
        if verdict in _RIGHT and correction and value and correction != value:
            raise ValueError(f"{where} is marked right, and has a correction too")
        if correction or value != extracted:
            text = correction or ("" if verdict in _WRONG and not extracted else value)
            typed = typed_values(text)
            own.right += typed
            own.corrected.setdefault(extracted, []).extend(typed)
            own.wrong += [extracted] if extracted and extracted not in own.right else []
        elif verdict in _WRONG and not value:
            continue  # something is shown, but the line does not say what
        elif verdict:
            (own.wrong if verdict in _WRONG else own.right).extend(filter(None, [value]))
        elif accept_unmarked and line.get("state") in _REPORTED:
            own.accepted += filter(None, [value])
        else:
            own.unmarked += filter(None, [value])
            continue
        own.is_reviewed = True
    return {key: own for key, own in marks.items() if own.is_reviewed}


def _earlier_gold(out: Path) -> dict[str, dict[str, Any]]:
    rows = {}
    for number, row in json_lines(out) if out.is_file() else ():
        if not row.get("reviewed_only"):
            raise InputError(f"will not write over {out}: line {number} is not from a review")
        with reading(out):
            row["cpv_results"] = clean_values(row["cpv_results"])
            row |= {key: clean_values(row.get(key)) for key in ("rejected", "unreviewed")}
            corrected = row.get("corrected", {}).items()
            row["corrected"] = {name: dict(own) for name, own in corrected}
            rows[record_id(row)] = row
    return rows
