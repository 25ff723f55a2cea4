"""Gold: the values that are known to be right, from a benchmark, a catalogue or a review.

Scoring grades a run against it, and `Settings.known` lets it overrule what a run reads.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reelvec.extract.matching import meaning_of, same_value
from reelvec.extract.notation import is_bare, split_typed_values
from reelvec.extract.schema import (
    CATEGORY_HEADINGS,
    ID_HEADINGS,
    NAME_HEADINGS,
    TOP_CATEGORY_HEADINGS,
    UNIT_HEADINGS,
    is_image_heading,
    name_key,
)
from reelvec.io.cells import is_formula_error, is_gap, is_not_a_number, json_name
from reelvec.io.reading import json_lines, reading
from reelvec.io.tables import TABLE_SUFFIXES, Rows, Table, find_table, plain_name, read_sheets

Values = dict[str, list[str]]  # by property
_MAX_VALUES = 1000  # of one property of a product; pairing them takes the square of this
_COLUMNS = {
    "id": ID_HEADINGS,
    "name": NAME_HEADINGS,
    "value": "propertyvalue value values attributevalue 属性值 参数值 取值 值",
    "unit": UNIT_HEADINGS,
    "category": CATEGORY_HEADINGS,
    "top_category": TOP_CATEGORY_HEADINGS,
    "title": "title 标题",
    "remarks": "remarks remark notes comments comment 备注",
}
# How a category's sheet in a run's table starts. It repeats the first sheet, and adds numbers.
CATEGORY_SHEET_HEADINGS = ("item_id", "title", "category", "variant", "outcome")
_ROW_NUMBER_HEADING = re.compile(r"unnamed\d+|index|no|row|序号")


@dataclass(slots=True)
class Gold:
    """The right values of one product.

    Most gold is complete, so any other value is wrong. Gold from a review is `reviewed_only`: it
    knows just what a person marked, and also lists the values that were `rejected` or were left
    `unreviewed`.
    """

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


def read_gold(path: Path, encoding: str = "utf-8-sig") -> dict[str, Gold]:
    """Return each product's gold by its id.

    The file is JSON Lines, or a table with a row for each value or a column for each property.
    """
    with reading(path):
        is_table = path.suffix.lower() in TABLE_SUFFIXES
        gold = _from_table(path, encoding) if is_table else _from_json_lines(path, encoding)
        if not any(product.values for product in gold.values()):
            raise ValueError("it holds no values" if gold else "it lists no products")
        for product_id, product in gold.items():
            if any(len(values) > _MAX_VALUES for values in product.values.values()):
                raise ValueError(
                    f"a property of {product_id} is past the limit of {_MAX_VALUES:,} values"
                )
    return gold


def record_id(row: dict[str, Any]) -> str:
    """Return the id of a JSON row: that of its one image if it has one, or else its product's."""
    found = row.get("record_id") or row.get("item_id")
    if found is None or found == "" or isinstance(found, list | dict):
        raise ValueError("it has no `item_id`")
    return json_name(found)


def clean_values(given: Any, keep_dropped: bool = False) -> Values:
    """Read `{name: values}`, or a list of `property_name` and `property_value`, as trimmed text.

    An entry of the list that is marked `dropped` is left out, unless `keep_dropped` is set.
    """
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
        # Nearly every value is true, and so needs no comparing. A 0 is a value too.
        texts = [str(value).strip() for value in listed if value or value not in (None, "", [])]
        if name := (name or "").strip():
            values.setdefault(name, []).extend(texts)
    return values


def _from_json_lines(path: Path, encoding: str) -> dict[str, Gold]:
    gold: dict[str, Gold] = {}
    for number, row in json_lines(path, encoding):
        try:
            product = _from_json_row(row)
            _add_product(gold, record_id(row), product)
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"line {number}: {error}") from error
    return gold


def _from_json_row(row: dict[str, Any]) -> Gold:
    if "cpv_results" not in row:
        if {"property", "state"} <= row.keys():
            raise ValueError("it is from a review page; make gold of it with `reelvec review`")
        raise ValueError("it has no `cpv_results`")
    values = clean_values(row["cpv_results"])
    for name, texts in values.items():
        values[name] = [text for text in texts if not is_not_a_number(text)]
    return Gold(
        values=values,
        top_category=str(row.get("cate1_name") or ""),
        category=str(row.get("cate_name") or ""),
        image_count=_image_count(row),
        reviewed_only=bool(row.get("reviewed_only")),
        unreviewed=clean_values(row.get("unreviewed")),
        rejected=clean_values(row.get("rejected")),
    )


def _image_count(row: dict[str, Any]) -> int | None:
    if "image_path" in row:  # a record of the benchmark's single-image file
        return 1
    stated = str(row.get("image_count")).removesuffix(".0")
    if stated.isdecimal():
        return int(stated)
    return len(row.get("images") or ()) or None


def _add_product(gold: dict[str, Gold], product_id: str, product: Gold) -> None:
    """Add a product, or join it to an earlier row with its id.

    Rows that disagree are refused, since either might be the correction of the other.
    """
    earlier = gold.setdefault(product_id, product)
    if earlier is product:
        return
    if earlier.reviewed_only != product.reviewed_only:
        raise ValueError(f"{product_id} is there twice, and only once from a review: keep one")
    spellings = {name_key(name): name for name in earlier.values}
    for new_name, values in product.values.items():
        name = spellings.get(name_key(new_name), new_name)
        earlier_values = earlier.values.get(name)
        if earlier_values and values and _meanings(name, earlier_values) != _meanings(name, values):
            raise ValueError(
                f"{product_id} is there twice, with {earlier_values} and {values} as its {name}: "
                "keep one, or list all the values in one place"
            )
        earlier.values[name] = earlier_values or values
        earlier.unreviewed.setdefault(name, []).extend(product.unreviewed.get(new_name, ()))
        earlier.rejected.setdefault(name, []).extend(product.rejected.get(new_name, ()))
    earlier.top_category = earlier.top_category or product.top_category
    earlier.category = earlier.category or product.category
    earlier.image_count = earlier.image_count or product.image_count


def _meanings(name: str, values: list[str]) -> set[object]:
    return {meaning_of(name, value) for value in values}


def _from_table(path: Path, encoding: str) -> dict[str, Gold]:
    sheets = read_sheets(path, encoding)
    table = find_table([rows for rows in sheets if not _is_category_sheet(rows)], _COLUMNS)
    if not table and any(map(_is_category_sheet, sheets)):
        raise ValueError("a category's sheet is no gold: use the table's sheet `products`")
    if not table:
        raise ValueError("it has no header with `item_id` or `sku`")
    if "verdict" in map(plain_name, table.header):
        raise ValueError("it is a review sheet; make gold of it with `reelvec review`")
    table = table.only_item_rows("id", ID_HEADINGS)
    for row in table.rows:
        if is_gap(row[table.places["id"]]):
            raise ValueError(f"the row {row} has no id")
    if "name" not in table.places:
        return _from_wide_table(table)
    if "value" not in table.places:
        raise ValueError("it has a column of properties, and none headed `value`")
    return _from_long_table(table)


def _is_category_sheet(rows: Rows) -> bool:
    return bool(rows) and tuple(rows[0][: len(CATEGORY_SHEET_HEADINGS)]) == CATEGORY_SHEET_HEADINGS


def _from_long_table(table: Table) -> dict[str, Gold]:
    """Read a table that has a row for each value."""
    gold: dict[str, Gold] = {}
    spellings: dict[str, str] = {}  # the first of each property's name
    for record, row in zip(table.records(), table.rows, strict=True):
        product = gold.setdefault(record["id"], _gold_without_values(record))
        if record["value"] and not record["name"]:
            raise ValueError(f"the row {row} has no property")
        unit = "" if is_gap(record.get("unit", "")) else record["unit"]
        for value in _values_in_cell(record["value"], record["id"]):
            name = spellings.setdefault(name_key(record["name"]), record["name"])
            product.values.setdefault(name, []).append(value + unit if is_bare(value) else value)
    return gold


def _from_wide_table(table: Table) -> dict[str, Gold]:
    """Read a table that has a column for each property."""
    property_columns = _property_columns(table)
    gold: dict[str, Gold] = {}
    for record, row in zip(table.records(), table.rows, strict=True):
        product = _gold_without_values(record)
        for index, name in property_columns.items():
            for value in _values_in_cell(row[index], record["id"]):
                product.values.setdefault(name, []).append(value)
        _add_product(gold, record["id"], product)
    return gold


def _property_columns(table: Table) -> dict[int, str]:
    """Return the name of each property by its column. Here "Value" and "Unit" are properties."""
    taken = {index for column, index in table.places.items() if column not in ("value", "unit")}
    spellings: dict[str, str] = {}  # the first of each property's name
    names = {}
    for index, heading in enumerate(table.header):
        is_row_number = heading == "#" or _ROW_NUMBER_HEADING.fullmatch(plain_name(heading))
        if heading and index not in taken and not is_row_number and not is_image_heading(heading):
            names[index] = spellings.setdefault(name_key(heading), heading)
    return names


def _gold_without_values(record: dict[str, str]) -> Gold:
    return Gold({}, record.get("top_category", ""), record.get("category", ""))


def _values_in_cell(cell: str, product_id: str) -> list[str]:
    if is_formula_error(cell):
        raise ValueError(
            f"a value of {product_id} is the spreadsheet error {cell}: mend it, or clear it"
        )
    return [] if is_gap(cell) else split_typed_values(cell)
