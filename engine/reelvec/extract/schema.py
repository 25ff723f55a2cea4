"""The schema: which properties to read, for all products or for each category.

A schema file is JSON, a table with a row for each property, or a plain list of names. This module
also has the column headings that a catalogue team's tables have in common.
"""

import json
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from reelvec.io import lists
from reelvec.io.cells import filled, is_gap
from reelvec.io.reading import read_text, reading
from reelvec.io.tables import (
    MAX_TABLE_BYTES,
    MAX_TITLE_ROWS,
    Rows,
    Table,
    find_table,
    only_sheet,
    plain_name,
    read_sheets,
    split_rows,
)

MAX_NAME_CHARS = 200
_MAX_PROPERTIES = 1000

# What people head their columns, as `plain_name` spells it, the best first.
ID_HEADINGS = (
    "itemid recordid productid sku skuid id 商品id 产品id 商品编号 产品编号 商品编码 产品编码 "
    "物料编码 货号 编号 productcode itemno item product"
)
NAME_HEADINGS = (
    "propertyname property attributename attribute properties attributes 属性名 属性名称 属性 "
    "参数名 参数名称 参数"
)
CATEGORY_HEADINGS = "catename category leafcategory 类目 品类 分类 类别"
TOP_CATEGORY_HEADINGS = "cate1name topcategory 一级类目"
UNIT_HEADINGS = "unit units 单位"
_IMAGE_HEADING = re.compile(
    r"(main|detail|product)?(image|img|photo|picture)s?(path|file|folder|dir|url|name)?s?\d*"
    r"|(商品|产品)?(图片|主图|详情图)(路径|文件夹|目录|地址)?\d*|(folder|path|file|pdf|datasheet)s?|文件夹"
)

_COLUMNS = {
    "name": f"{NAME_HEADINGS} name names field 名称 字段",
    "category": CATEGORY_HEADINGS,
    "type": "type datatype 类型 数据类型",
    "unit": UNIT_HEADINGS,
    "values": "values allowedvalues allowed options 可选值 枚举值",
    "aliases": "aliases alias synonyms 别名",
}
_LIST_HEADINGS = NAME_HEADINGS.split()  # in a plain list, "Name" is a property
_NUMERIC_TYPES = ("number", "numeric", "integer", "int", "float", "decimal", "数值", "数字")
_LIST_SEPARATOR = re.compile("[,，、;；|\n]")


@dataclass(frozen=True)
class Property:
    """One property to read. A value that breaks its limits is held back.

    Attributes:
        name: Its name, as the output spells it.
        numeric: Whether a value must have a number.
        unit: A unit to which the unit of a value must be convertible.
        values: All the values that are allowed. With none, any is.
        aliases: Other names under which images print it.
    """

    name: str
    numeric: bool = False
    unit: str = ""
    values: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()


Schema = tuple[Property, ...]


class _ListedProperty(NamedTuple):
    """A property as a schema file lists it, before it is checked."""

    category: str  # "" for every product
    definition: Any  # a name, or an object with a `name`


class Schemas:
    """The schemas in a file, by category. Properties with no category belong to every product."""

    def __init__(self, path: Path | None = None, encoding: str = "utf-8-sig") -> None:
        self._by_category: dict[str, Schema] = {}
        if path is None:
            return
        with reading(path):
            definitions: dict[str, list[Any]] = {"": []}
            for category, definition in _read_schema_file(path, encoding):
                definitions.setdefault(name_key(category), []).append(definition)
            for category, specific in definitions.items():
                self._by_category[category] = make_schema([*specific, *definitions[""]])
            if not any(self._by_category.values()):
                raise ValueError("it names no properties")

    def has(self, category: str) -> bool:
        return bool(category) and name_key(category) in self._by_category

    def of(self, *categories: str) -> Schema:
        """Return the schema of the first category that has one, or else that of every product."""
        category = next(filter(self.has, categories), "")
        return self._by_category.get(name_key(category), ())


def make_schema(definitions: Any) -> Schema:
    """Build a schema from names joined by commas, or a list of names and objects with a `name`."""
    if isinstance(definitions, str):
        definitions = split_list(definitions)
    if not isinstance(definitions, Iterable):
        raise ValueError("a schema must be a list of property names")
    by_name: dict[str, Property] = {}
    for item in map(_make_property, definitions):
        if len(item.name) > MAX_NAME_CHARS:
            raise ValueError(f"a property's name is past the limit of {MAX_NAME_CHARS} characters")
        if item.name:
            by_name.setdefault(item.name, item)
        if len(by_name) > _MAX_PROPERTIES:
            raise ValueError(f"a schema is past the limit of {_MAX_PROPERTIES:,} properties")
    return tuple(by_name.values())


def _make_property(definition: Any) -> Property:
    if isinstance(definition, Property):
        return definition
    if isinstance(definition, str):
        return Property(definition.strip())
    if not isinstance(definition, dict) or not isinstance(definition.get("name"), str):
        raise ValueError(f"{definition!r:.80} is not a property's name, or an object with a `name`")
    return Property(
        name=definition["name"].strip(),
        numeric=plain_name(name_key(str(definition.get("type")))) in _NUMERIC_TYPES,
        unit=str(definition.get("unit") or ""),
        values=_as_texts(definition.get("values") or definition.get("enum") or ()),
        aliases=_as_texts(definition.get("aliases") or ()),
    )


def _as_texts(listed: Any) -> tuple[str, ...]:
    return tuple(split_list(listed) if isinstance(listed, str) else map(str, listed))


def split_list(text: str) -> list[str]:
    """Split a cell that holds several names or paths, or a JSON list of them."""
    if text.startswith('["'):
        return [str(item).strip() for item in json.loads(text)]
    return [part for part in map(str.strip, _LIST_SEPARATOR.split(text)) if part]


@lru_cache(1 << 16)
def name_key(name: str) -> str:
    """Return a key that is equal for names that differ only in width, case or spacing.

    Case is kept where it has a meaning: d1 is not D1, and (mW) is not (MW).
    """
    name = "".join(unicodedata.normalize("NFKC", name).replace("_", "").split())
    key = re.sub(r"\(M(?=[WΩ])", "(mega", name).casefold()
    without_unit = name.partition("(")[0]
    return name[0] + key[1:] if is_drawing_symbol(without_unit) else key


def is_drawing_symbol(name: str) -> bool:
    """Say whether a name is a dimension's letter on a drawing, such as d or D1."""
    return len(name) == 1 or (len(name) < 4 and name[1:].isdecimal())


def is_image_heading(heading: str) -> bool:
    """Say whether a column with this heading lists image files or their folders."""
    return bool(_IMAGE_HEADING.fullmatch(plain_name(heading)))


def _read_schema_file(path: Path, encoding: str) -> list[_ListedProperty]:
    suffix = path.suffix.lower()
    if suffix == ".json":
        return _from_json(json.loads(read_text(path, encoding, MAX_TABLE_BYTES)))
    if suffix == ".txt":
        text = read_text(path, encoding, MAX_TABLE_BYTES)
        if table := _schema_table([split_rows(text)], is_text_file=True):
            return _from_table(table)
        names = _names_in_lines(text)
    else:
        sheets = read_sheets(path, encoding)
        if table := _schema_table(sheets, is_text_file=False):
            return _from_table(table)
        names = _names_in_cells(only_sheet(sheets, _has_list_heading))
    return [_ListedProperty("", name) for name in names]


def _from_json(value: Any) -> list[_ListedProperty]:
    """Read a list of properties, an object of them by name, or an object of lists by category."""
    if isinstance(value, list):
        return [_ListedProperty(_category_of(definition), definition) for definition in value]
    if not isinstance(value, dict):
        raise ValueError("it must be a list of names, or an object of such lists by category")
    for key in ("cpv_schema", "schema", "properties"):
        if key in value:
            return _from_json(value[key])
    listed = []
    for key, inner in value.items():
        if isinstance(inner, dict):
            listed.append(_ListedProperty("", inner | {"name": key}))
        elif isinstance(inner, list):
            listed += [_ListedProperty(key, definition) for definition in inner]
        else:
            raise ValueError(f"`{key}` must hold a category's list, or a property's object")
    return listed


def _category_of(definition: Any) -> Any:
    return (definition.get("category") or "") if isinstance(definition, dict) else ""


def _schema_table(sheets: list[Rows], is_text_file: bool) -> Table | None:
    """Return the table of properties in a file, or None if the file is a plain list of names."""
    if not any(map(_may_be_table, sheets)):
        return None
    table = find_table(sheets, _COLUMNS)
    return table if table and _has_true_header(table, is_text_file) else None


def _may_be_table(rows: Rows) -> bool:
    """Say whether a row near a sheet's top has the heading of the names, and further cells."""
    top_rows = list(filter(None, rows))[: MAX_TITLE_ROWS + 1]
    headings = set(_COLUMNS["name"].split())
    return any(len(filled(row)) > 1 and headings & set(map(plain_name, row)) for row in top_rows)


def _has_true_header(table: Table, is_text_file: bool) -> bool:
    """Say whether the header is one, and not a line of a list that has a word such as "Name"."""
    if len(table.places) > 1:
        name_heading = plain_name(table.header[table.places["name"]])
        return bool(table.rows) or name_heading != "name"
    if is_text_file:
        rows_with_columns = sum(len(filled(row)) > 1 for row in table.rows)
        return rows_with_columns > len(table.rows) / 2
    return bool(table.rows) and all(len(filled(row)) < 2 for row in table.above)


def _from_table(table: Table) -> list[_ListedProperty]:
    listed = []
    for record in table.records():
        definition = {column: cell for column, cell in record.items() if not is_gap(cell)}
        definition.setdefault("name", "")
        listed.append(_ListedProperty(definition.get("category", ""), definition))
    return listed


def _has_list_heading(rows: Rows) -> bool:
    return lists.heading_index(["".join(row) for row in rows], _LIST_HEADINGS) is not None


def _names_in_cells(rows: Rows) -> list[str]:
    """Read a sheet that has the names in one row, or in one column."""
    if len(rows) == 1:
        return [] if _has_list_heading(rows) else rows[0]
    if wide_row := next((row for row in rows if len(filled(row)) > 1), None):
        if _has_list_heading(rows):
            raise ValueError(f"the row {wide_row} has more cells than the header; quote its text")
        raise ValueError("it has several columns; head the one with the names `property`")
    cells = ["".join(row) for row in rows]
    return lists.without_colons(lists.names_in_column(cells, _LIST_HEADINGS, "property"))


def _names_in_lines(text: str) -> list[str]:
    """Read a text that has a name on each line, or all the names on one."""
    lines = lists.list_lines(text)
    heading_index = lists.heading_index(lines, _LIST_HEADINGS)
    if heading_index is not None:
        lines = lines[heading_index + 1 :]
    names = filled(lines)
    if len(names) == 1:
        return split_list(names[0].replace("\t", ","))
    with_colon = [name for name in names if name.endswith(lists.COLONS)]
    if 0 < len(with_colon) < len(names):
        raise ValueError(
            f"`{with_colon[0]}` may be a title or a property: "
            "start a title with `# `, or delete a property's colon"
        )
    names = lists.without_numbers(lists.without_colons(names))
    return [" ".join(name.split()) for name in names]
