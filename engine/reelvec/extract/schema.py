"""What people head their columns, as `plain_name` spells it, best first."""

import json
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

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
_IMAGES = re.compile(
    r"(main|detail|product)?(image|img|photo|picture)s?(path|file|folder|dir|url|name)?s?\d*"
    r"|(商品|产品)?(图片|主图|详情图)(路径|文件夹|目录|地址)?\d*|(folder|path|file|pdf|datasheet)s?|文件夹"
)
# What a cell reads as, when Excel or WPS shows a picture in it.
PICTURE_CELL = re.compile(r"#VALUE!|=?(_xlfn\.)?DISPIMG\(.*")
_ROW_NUMBERS = re.compile(r"unnamed\d+|index|no|row|序号")


def heads_images(heading: str) -> bool:
    return bool(_IMAGES.fullmatch(plain_name(heading)))


def heads_row_numbers(heading: str) -> bool:
    return heading == "#" or bool(_ROW_NUMBERS.fullmatch(plain_name(heading)))


# MERGED: Which properties to read, for all products or for each category.

MAX_PROPERTIES = 1000
MAX_NAME_CHARS = 200
_COLUMNS = {
    "name": f"{NAME_HEADINGS} name names field 名称 字段",
    "category": CATEGORY_HEADINGS,
    "type": "type datatype 类型 数据类型",
    "unit": UNIT_HEADINGS,
    "values": "values allowedvalues allowed options 可选值 枚举值",
    "aliases": "aliases alias synonyms 别名",
}
_LIST_HEADINGS = NAME_HEADINGS.split()  # in a plain list, "Name" is a property
_NUMERIC = ("number", "numeric", "integer", "int", "float", "decimal", "数值", "数字")
_SEPARATOR = re.compile("[,，、;；|\n]")


@dataclass(frozen=True)
class Property:
    """`values`, if any, are all that is allowed. `aliases` are other names that images print."""

    name: str
    numeric: bool = False
    unit: str = ""
    values: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()


Schema = tuple[Property, ...]


@lru_cache(1 << 16)
def name_key(name: str) -> str:
    """Names that differ only in width, case or spacing are one, but d1 and D1, or (mW) and (MW)."""
    name = "".join(unicodedata.normalize("NFKC", name).replace("_", "").split())
    key = re.sub(r"\(M(?=[WΩ])", "(mega", name).casefold()
    return name[0] + key[1:] if is_symbol(name.partition("(")[0]) else key


def is_symbol(name: str) -> bool:
    """On a drawing, d is not D, nor is d1 D1."""
    return len(name) == 1 or (len(name) < 4 and name[1:].isdecimal())


def split_list(text: str) -> list[str]:
    """Split a cell that holds several names or paths, or a JSON list of them."""
    if text.startswith('["'):
        return [str(item).strip() for item in json.loads(text)]
    return [part for part in map(str.strip, _SEPARATOR.split(text)) if part]


def make_schema(entries: Any) -> Schema:
    """Take names joined by commas, or a list of names and of objects with a `name`."""
    if isinstance(entries, str):
        entries = split_list(entries)
    if not isinstance(entries, Iterable):
        raise ValueError("a schema must be a list of property names")
    found: dict[str, Property] = {}
    for item in map(_property, entries):
        if len(item.name) > MAX_NAME_CHARS:
            raise ValueError(f"a property's name is past the limit of {MAX_NAME_CHARS} characters")
        if item.name:
            found.setdefault(item.name, item)
        if len(found) > MAX_PROPERTIES:
            raise ValueError(f"a schema is past the limit of {MAX_PROPERTIES:,} properties")
    return tuple(found.values())


class Schemas:
    """A schema file. Properties with no category belong to every product."""

    def __init__(self, path: Path | None = None, encoding: str = "utf-8-sig") -> None:
        self._by_category: dict[str, Schema] = {}
        if path is None:
            return
        with reading(path):
            listed: dict[str, list[Any]] = {"": []}
            for category, entry in _entries(path, encoding):
                listed.setdefault(name_key(category), []).append(entry)
            for category, own in listed.items():
                self._by_category[category] = make_schema([*own, *listed[""]])
            if not any(self._by_category.values()):
                raise ValueError("it names no properties")

    def has(self, category: str) -> bool:
        return bool(category) and name_key(category) in self._by_category

    def of(self, *categories: str) -> Schema:
        """Return the schema of the first category that has one."""
        return self._by_category.get(name_key(next(filter(self.has, categories), "")), ())


def _entries(path: Path, encoding: str) -> list[tuple[str, Any]]:
    if path.suffix.lower() == ".json":
        return _from_json(json.loads(read_text(path, encoding, MAX_TABLE_BYTES)))
    is_text = path.suffix.lower() == ".txt"
    text = read_text(path, encoding, MAX_TABLE_BYTES) if is_text else ""
    sheets = [split_rows(text)] if is_text else read_sheets(path, encoding)
    table = find_table(sheets, _COLUMNS) if any(map(_has_columns, sheets)) else None
    if table and _is_headed(table, is_text):
        records = [
            {column: cell for column, cell in record.items() if not is_gap(cell)}
            for record in table.records()
        ]
        return [(record.get("category", ""), {"name": ""} | record) for record in records]
    names = _from_lines(text) if is_text else _from_cells(only_sheet(sheets, _has_heading))
    return [("", name) for name in names]


def _has_columns(rows: Rows) -> bool:
    """Say whether a sheet may be a table: a row near its top has a heading and further cells."""
    top = list(filter(None, rows))[: MAX_TITLE_ROWS + 1]
    headings = set(_COLUMNS["name"].split())
    return any(len(filled(row)) > 1 and headings & set(map(plain_name, row)) for row in top)


def _is_headed(table: Table, is_text: bool) -> bool:
    """Say whether the header is one, and not a line of a list that has a word such as "Name"."""
    if len(table.places) > 1:
        return bool(table.rows) or plain_name(table.header[table.places["name"]]) != "name"
    if is_text:
        return sum(len(filled(row)) > 1 for row in table.rows) > len(table.rows) / 2
    return bool(table.rows) and all(len(filled(row)) < 2 for row in table.above)


def _has_heading(rows: Rows) -> bool:
    return lists.heading_index(["".join(row) for row in rows], _LIST_HEADINGS) is not None


def _from_cells(rows: Rows) -> list[str]:
    if len(rows) == 1:
        return [] if _has_heading(rows) else rows[0]
    if wide := next((row for row in rows if len(filled(row)) > 1), None):
        if _has_heading(rows):
            raise ValueError(f"the row {wide} has more cells than the header; quote its text")
        raise ValueError("it has several columns; head the one with the names `property`")
    cells = ["".join(row) for row in rows]
    return lists.without_colons(lists.names_in_column(cells, _LIST_HEADINGS, "property"))


def _from_lines(text: str) -> list[str]:
    lines = lists.list_lines(text)
    if (place := lists.heading_index(lines, _LIST_HEADINGS)) is not None:
        lines = lines[place + 1 :]
    names = filled(lines)
    if len(names) == 1:
        return split_list(names[0].replace("\t", ","))
    with_colon = [name for name in names if name.endswith(lists.COLONS)]
    if 0 < len(with_colon) < len(names):
        raise ValueError(
            f"`{with_colon[0]}` may be a title or a property: "
            "start a title with `# `, or delete a property's colon"
        )
    return [" ".join(name.split()) for name in lists.without_numbers(lists.without_colons(names))]


def _from_json(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list):
        return [(e.get("category") or "" if isinstance(e, dict) else "", e) for e in value]
    if not isinstance(value, dict):
        raise ValueError("it must be a list of names, or an object of such lists by category")
    for key in ("cpv_schema", "schema", "properties"):
        if key in value:
            return _from_json(value[key])
    entries: list[tuple[str, Any]] = []
    for key, inner in value.items():
        if isinstance(inner, dict):
            entries.append(("", inner | {"name": key}))
        elif isinstance(inner, list):
            entries += [(key, entry) for entry in inner]
        else:
            raise ValueError(f"`{key}` must hold a category's list, or a property's object")
    return entries


def _property(entry: Any) -> Property:
    if isinstance(entry, Property):
        return entry
    if isinstance(entry, str):
        return Property(entry.strip())
    if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
        raise ValueError(f"{entry!r:.80} is not a property's name, or an object with a `name`")
    values, aliases = (
        tuple(split_list(given) if isinstance(given, str) else map(str, given))
        for given in (entry.get("values") or entry.get("enum") or (), entry.get("aliases") or ())
    )
    numeric = plain_name(name_key(str(entry.get("type")))) in _NUMERIC
    return Property(entry["name"].strip(), numeric, str(entry.get("unit") or ""), values, aliases)
