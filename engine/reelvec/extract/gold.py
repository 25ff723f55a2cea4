"""Values that are known to be right: a benchmark's gold, a catalogue, or reviewed corrections."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import filterfalse
from pathlib import Path
from typing import Any

from reelvec.extract import schema as headings
from reelvec.extract.matching import meaning_of, same_value
from reelvec.extract.notation import is_bare, typed_values
from reelvec.extract.schema import name_key
from reelvec.io.cells import is_formula_error, is_gap, is_not_a_number, json_name
from reelvec.io.reading import json_lines, reading
from reelvec.io.tables import TABLE_SUFFIXES, Table, find_table, plain_name, read_sheets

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
    return json_name(found)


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
    gold: dict[str, Gold] = {}
    for number, row in json_lines(path, encoding):
        try:
            if "cpv_results" not in row:
                raise ValueError("it has no `cpv_results`")
            stated = str(row.get("image_count")).removesuffix(".0")
            count = int(stated) if stated.isdecimal() else len(row.get("images") or ()) or None
            product = Gold(
                _known_values(row["cpv_results"]),
                str(row.get("cate1_name") or ""),
                str(row.get("cate_name") or ""),
                1 if "image_path" in row else count,
                bool(row.get("reviewed_only")),
                clean_values(row.get("unreviewed")),
                clean_values(row.get("rejected")),
            )
            _add(gold, record_id(row), product)
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"line {number}: {error}") from error
    return gold


def _known_values(given: Any) -> Values:
    values = clean_values(given)
    return {name: list(filterfalse(is_not_a_number, texts)) for name, texts in values.items()}


def _add(gold: dict[str, Gold], item: str, product: Gold) -> None:
    """Join the rows of one product. Where two disagree, either might be a correction."""
    earlier = gold.setdefault(item, product)
    if earlier is product:
        return
    if earlier.reviewed_only != product.reviewed_only:
        raise ValueError(f"{item} is there twice, and only once from a review: keep one")
    spellings = {name_key(name): name for name in earlier.values}
    for given, values in product.values.items():
        name = spellings.get(name_key(given), given)
        known = earlier.values.get(name)
        if known and values and _meanings(name, known) != _meanings(name, values):
            raise ValueError(
                f"{item} is there twice, with {known} and {values} as its {name}: "
                "keep one, or list all the values in one place"
            )
        earlier.values[name] = known or values
        earlier.unreviewed.setdefault(name, []).extend(product.unreviewed.get(given, ()))
        earlier.rejected.setdefault(name, []).extend(product.rejected.get(given, ()))
    earlier.top_category = earlier.top_category or product.top_category
    earlier.category = earlier.category or product.category
    earlier.image_count = earlier.image_count or product.image_count


def _meanings(name: str, values: list[str]) -> set[object]:
    return {meaning_of(name, value) for value in values}


def _from_table(path: Path, encoding: str) -> dict[str, Gold]:
    if not (table := find_table(read_sheets(path, encoding), _COLUMNS)):
        raise ValueError("it has no header with `item_id` or `sku`")
    if "verdict" in map(plain_name, table.header):
        raise ValueError("it is a review sheet; make gold of it with `reelvec review`")
    table = table.only_item_rows("id", headings.ID_HEADINGS)
    if nameless := next((row for row in table.rows if is_gap(row[table.places["id"]])), None):
        raise ValueError(f"the row {nameless} has no id")
    if "name" not in table.places:
        return _from_wide_table(table)
    if "value" not in table.places:
        raise ValueError("it has a column of properties, and none headed `value`")
    return _from_long_table(table)


def _from_long_table(table: Table) -> dict[str, Gold]:
    """Read a row for each value."""
    gold: dict[str, Gold] = {}
    spellings: dict[str, str] = {}
    for record, row in zip(table.records(), table.rows, strict=True):
        product = gold.setdefault(record["id"], _without_values(record))
        if record["value"] and not record["name"]:
            raise ValueError(f"the row {row} has no property")
        unit = "" if is_gap(record.get("unit", "")) else record["unit"]
        for piece in _cell_values(record["value"], record["id"]):
            name = spellings.setdefault(name_key(record["name"]), record["name"])
            product.values.setdefault(name, []).append(piece + unit if is_bare(piece) else piece)
    return gold


def _from_wide_table(table: Table) -> dict[str, Gold]:
    """Read a column for each property."""
    others = {at for column, at in table.places.items() if column not in ("value", "unit")}
    spellings: dict[str, str] = {}
    names = {
        at: spellings.setdefault(name_key(name), name)
        for at, name in enumerate(table.header)
        if name and at not in others
        if not (headings.heads_images(name) or headings.heads_row_numbers(name))
    }
    gold: dict[str, Gold] = {}
    for record, row in zip(table.records(), table.rows, strict=True):
        product = _without_values(record)
        for at, name in names.items():
            for piece in _cell_values(row[at], record["id"]):
                product.values.setdefault(name, []).append(piece)
        _add(gold, record["id"], product)
    return gold


def _without_values(record: dict[str, str]) -> Gold:
    return Gold({}, record.get("top", ""), record.get("leaf", ""))


def _cell_values(cell: str, item: str) -> list[str]:
    if is_formula_error(cell):
        raise ValueError(f"a value of {item} is the spreadsheet error {cell}: mend it, or clear it")
    return [] if is_gap(cell) else typed_values(cell)
