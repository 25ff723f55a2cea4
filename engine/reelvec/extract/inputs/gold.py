"""Values that are known to be right: a benchmark's gold, a catalogue, or reviewed corrections."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reelvec.extract.inputs import headings
from reelvec.extract.inputs.schema import name_key
from reelvec.extract.values.lists import typed_values
from reelvec.extract.values.meaning import is_bare, same_value
from reelvec.reading import json_lines, reading
from reelvec.sheets import TABLE_SUFFIXES, find_table, read_sheets
from reelvec.tables import plain_name

Values = dict[str, list[str]]  # by property
MAX_VALUES = 1000  # of one property of a product; pairing them takes the square of this
_COLUMNS = {
    "id": headings.ID_HEADINGS,
    "name": headings.NAME_HEADINGS,
    "value": "propertyvalue value values attributevalue 属性值 参数值 取值 值",
    "unit": headings.UNIT_HEADINGS,
    "leaf": headings.CATEGORY_HEADINGS,
    "top": headings.TOP_CATEGORY_HEADINGS,
    "title": "title 标题",
    "remarks": "remarks remark notes comments comment 备注",
}


@dataclass(slots=True)
class Gold:
    """`reviewed_only` gold knows just what a person marked."""

    values: Values
    top_category: str = ""
    category: str = ""
    image_count: int | None = None
    reviewed_only: bool = False
    unreviewed: Values = field(default_factory=dict)
    rejected: Values = field(default_factory=dict)

    def judges(self, name: str, value: str) -> bool:
        """Say whether a value is known to be right or wrong. `name` is spelt as in `values`."""
        if not self.reviewed_only:
            return True
        if name not in self.values:
            return False
        if not self.values[name] and (rejected := self.rejected.get(name)):
            # Nobody said what is right, so another value may well be.
            return any(same_value(name, value, wrong) for wrong in rejected)
        return not any(same_value(name, value, other) for other in self.unreviewed.get(name, ()))


def record_id(row: dict[str, Any]) -> str:
    found = row.get("record_id") or row.get("item_id")
    if found is None or found == "" or isinstance(found, list | dict):
        raise ValueError("it has no `item_id`")
    return str(found).strip()


def clean_values(given: Any, keep_dropped: bool = False) -> Values:
    """Read `{name: values}`, or a list of `property_name` and `property_value`."""
    pairs: Iterable[tuple[str | None, Any]]
    if isinstance(given, list):
        kept = (entry for entry in given if keep_dropped or not entry.get("dropped"))
        pairs = [(entry.get("property_name"), [entry.get("property_value")]) for entry in kept]
    elif isinstance(given, dict | None):
        pairs = (given or {}).items()
    else:
        raise ValueError("its values must be an object or a list")
    values: Values = {}
    for name, listed in pairs:
        listed = listed if type(listed) is list else [listed]
        texts = [str(value).strip() for value in listed if value or value not in (None, "", [])]
        if name := (name or "").strip():
            values.setdefault(name, []).extend(texts)
    return values


def read_gold(path: Path, encoding: str = "utf-8-sig") -> dict[str, Gold]:
    """Read JSON Lines, or a table with a row for each value or a column for each property."""
    with reading(path):
        is_table = path.suffix.lower() in TABLE_SUFFIXES
        gold = _from_table(path, encoding) if is_table else _from_lines(path, encoding)
        if not any(own.values for own in gold.values()):
            raise ValueError("it holds no values" if gold else "it lists no products")
        for item, own in gold.items():
            if max(map(len, own.values.values()), default=0) > MAX_VALUES:
                raise ValueError(f"a property of {item} is past the limit of {MAX_VALUES:,} values")
    return gold


def _from_lines(path: Path, encoding: str) -> dict[str, Gold]:
    gold = {}
    for number, row in json_lines(path, encoding):
        try:
            if "cpv_results" not in row:
                raise ValueError("it has no `cpv_results`")
            stated = str(row.get("image_count")).removesuffix(".0")
            count = int(stated) if stated.isdecimal() else len(row.get("images") or ()) or None
            gold[record_id(row)] = Gold(
                clean_values(row["cpv_results"]),
                str(row.get("cate1_name") or ""),
                str(row.get("cate_name") or ""),
                1 if "image_path" in row else count,
                bool(row.get("reviewed_only")),
                clean_values(row.get("unreviewed")),
                clean_values(row.get("rejected")),
            )
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"line {number}: {error}") from error
    return gold


def _from_table(path: Path, encoding: str) -> dict[str, Gold]:
    if not (table := find_table(read_sheets(path, encoding), _COLUMNS)):
        raise ValueError("it has no header with `item_id` or `sku`")
    if "verdict" in map(plain_name, table.header):
        raise ValueError("it is a review sheet; make gold of it with `reelvec review`")
    is_long = "name" in table.places and "value" in table.places
    if not is_long and "name" in table.places:
        raise ValueError("it has a column of properties, and none headed `value`")
    others = {at for column, at in table.places.items() if column not in ("value", "unit")}
    others |= {at for at, name in enumerate(table.header) if headings.heads_images(name)}
    wide = [at for at, name in enumerate(table.header) if name and at not in others]
    gold: dict[str, Gold] = {}
    spellings: dict[str, str] = {}
    for record, row in zip(table.records(), table.rows, strict=True):
        if not record["id"]:
            raise ValueError(f"the row {row} has no id")
        own = gold.setdefault(record["id"], Gold({}, record.get("top", ""), record.get("leaf", "")))
        if is_long and record["value"] and not record["name"]:
            raise ValueError(f"the row {row} has no property")
        cells = [(table.header[at], row[at]) for at in wide]
        unit = record["unit"] if is_long and not headings.is_gap(record.get("unit", "")) else ""
        for name, cell in [(record["name"], record["value"])] if is_long else cells:
            if name and not headings.is_gap(cell):
                pieces = typed_values(cell)
                listed = own.values.setdefault(spellings.setdefault(name_key(name), name), [])
                listed += [piece + unit if unit and is_bare(piece) else piece for piece in pieces]
    return gold
