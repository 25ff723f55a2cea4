"""The table workbook, which has the reported values as a catalogue keeps them.

Its first sheet has a row for each product, in text. Then each category has a sheet to import: a row
for each product and variant, with columns of numbers beside each property's text.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from reelvec.extract.gold import CATEGORY_SHEET_HEADINGS
from reelvec.extract.notation import unit_in_name
from reelvec.extract.output import Row
from reelvec.extract.quantities import Quantity, in_unit
from reelvec.extract.review import lines_of, variants_of
from reelvec.extract.schema import name_key
from reelvec.extract.workbook import Cell, Column, Highlighted, Line, Workbook

_PRODUCT_COLUMNS = (Column("item_id"), Column("title", 32), Column("category", 16))
_NO_CATEGORY = "no category"
# What a column of numbers adds to its property's name, in the order of the columns.
_NUMBER_HEADINGS = (
    "", "about", "±", "min", "max", "above", "below", "size 1", "size 2", "size 3",
    "part 1", "part 2", "part 3", "part 4",
)  # fmt: skip


class _ShownValue(NamedTuple):
    """A reported value."""

    text: str
    quantity: Quantity | None
    variants: list[str]  # none if it holds for them all


class _ShownProduct(NamedTuple):
    """What the table shows of a row."""

    id: str
    title: str
    category: str
    outcome: str
    values: dict[str, list[_ShownValue]]  # by property, in the schema's order
    doubted: set[str]  # the properties with a conflict or a held value

    def first_cells(self) -> dict[int, Cell]:
        id_cell = self.id if self.outcome == "done" else Highlighted(self.id)
        return {0: id_cell, 1: self.title, 2: self.category}

    def text_cell(self, name: str, values: list[_ShownValue]) -> Cell:
        text = "; ".join(value.text for value in values)
        return Highlighted(text) if name in self.doubted else text


class _ColumnKey(NamedTuple):
    """A column of a category's sheet: a property's text, or with a `unit` one of its numbers."""

    name: str
    unit: str | None = None
    number: str = ""  # one of `_NUMBER_HEADINGS`

    def column(self) -> Column:
        if self.unit is None:
            return Column(self.name)
        words = unit_in_name(self.name).name, self.number, f"[{self.unit or 'number'}]"
        return Column(" ".join(filter(None, words)), is_numeric=True)


def write_table(file: BinaryIO, rows: Iterable[Row]) -> None:
    products = []
    categories: dict[
        str, tuple[str, list[_ShownProduct]]
    ] = {}  # the first spelling, and its products
    for row in rows:
        products.append(_product_of(row))
        category = row["cate_name"] or row["cate1_name"] or _NO_CATEGORY
        _, members = categories.setdefault(name_key(category), (category, []))
        members.append(products[-1])

    book = Workbook()
    _add_all_products(book, products)
    for category, members in categories.values():
        _add_category(book, category, members)
    book.save(file)


def _product_of(row: Row) -> _ShownProduct:
    values: dict[str, list[_ShownValue]] = {name: [] for name in row["cpv_schema"]}
    for entry in row["prediction_cpv_results"]:
        value = _ShownValue(entry["property_value"], entry.get("quantity"), variants_of(entry))
        values.setdefault(entry["property_name"], []).append(value)
    doubted = {
        line.name
        for line in lines_of(row)
        if line.state in ("held", "conflict") and line.catalogue != "contradicted"
    }
    return _ShownProduct(
        row["item_id"], row["title"], row["cate_name"], row["outcome"], values, doubted
    )


def _add_all_products(book: Workbook, products: list[_ShownProduct]) -> None:
    indices: dict[str, int] = {}  # of each property's column
    lines = []
    for product in products:
        line = product.first_cells()
        for name, values in product.values.items():
            index = indices.setdefault(name, len(_PRODUCT_COLUMNS) + len(indices))
            line[index] = product.text_cell(name, values)
        lines.append(line)
    columns = [*_PRODUCT_COLUMNS, *map(Column, indices)]
    book.add_table("products", columns, lines, len(_PRODUCT_COLUMNS))


def _add_category(book: Workbook, category: str, products: list[_ShownProduct]) -> None:
    units = _commonest_units(products)
    records: list[tuple[dict[int, Cell], dict[_ColumnKey, Cell]]] = []
    for product in products:
        for variant, values_by_name in _by_variant(product).items():
            cells: dict[_ColumnKey, Cell] = {}
            for name, values in values_by_name.items():
                cells[_ColumnKey(name)] = product.text_cell(name, values)
                # Of several values, no one number is the property's.
                if len(values) == 1 and (quantity := values[0].quantity):
                    cells |= _number_cells(name, quantity, units[name])
            records.append((product.first_cells() | {3: variant, 4: product.outcome}, cells))

    keys = _in_column_order(key for _, cells in records for key in cells)
    indices = {key: index for index, key in enumerate(keys, len(CATEGORY_SHEET_HEADINGS))}
    lines: list[Line] = [
        first_cells | {indices[key]: cell for key, cell in cells.items()}
        for first_cells, cells in records
    ]
    columns = [*map(Column, CATEGORY_SHEET_HEADINGS), *(key.column() for key in keys)]
    book.add_table(category, columns, lines, len(CATEGORY_SHEET_HEADINGS))


def _commonest_units(products: list[_ShownProduct]) -> dict[str, str]:
    """Return the unit that most of each property's numbers have. That is the schema's, if any."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for product in products:
        for name, values in product.values.items():
            for value in values:
                if value.quantity:
                    counts[name][value.quantity["unit"]] += 1
    return {name: units.most_common(1)[0][0] for name, units in counts.items()}


def _by_variant(product: _ShownProduct) -> dict[str, dict[str, list[_ShownValue]]]:
    """Return each variant's values by property. Those that name no variant are every variant's."""
    own: dict[str, dict[str, list[_ShownValue]]] = defaultdict(lambda: defaultdict(list))
    shared = {}
    for name, values in product.values.items():
        shared[name] = [value for value in values if not value.variants]
        for value in values:
            for variant in value.variants:
                own[variant][name].append(value)
    by_variant = {
        variant: shared | {name: [*values, *shared[name]] for name, values in by_name.items()}
        for variant, by_name in own.items()
    }
    return by_variant or {"": shared}


def _number_cells(name: str, quantity: Quantity, usual_unit: str) -> dict[_ColumnKey, Cell]:
    """Return a quantity's cells: in the usual unit, or in columns of its own if it has another."""
    quantity = in_unit(name, quantity, usual_unit) or quantity
    unit = quantity["unit"]
    return {_ColumnKey(name, unit, heading): number for heading, number in _numbers(quantity)}


def _numbers(quantity: Quantity) -> Iterator[tuple[str, float]]:
    """Yield each number of a quantity, after its heading in `_NUMBER_HEADINGS`."""
    is_exclusive = quantity.get("exclusive")
    if "number" in quantity:
        yield "about" if quantity.get("approximate") else "", quantity["number"]
    if "plus_minus" in quantity:
        yield "±", quantity["plus_minus"]
    if "min" in quantity:
        yield "above" if is_exclusive else "min", quantity["min"]
    if "max" in quantity:
        yield "below" if is_exclusive else "max", quantity["max"]
    for place, number in enumerate(quantity.get("size", ()), 1):
        yield f"size {place}", number
    for place, number in enumerate(quantity.get("parts", ()), 1):
        yield f"part {place}", number


def _in_column_order(keys: Iterable[_ColumnKey]) -> list[_ColumnKey]:
    """Return each key once: properties as they first came, each with its numbers after its text."""
    distinct = dict.fromkeys(keys)
    names = dict.fromkeys(key.name for key in distinct)
    places = {name: place for place, name in enumerate(names)}

    def position(key: _ColumnKey) -> tuple[int, bool, str, int]:
        is_number = key.unit is not None
        return places[key.name], is_number, key.unit or "", _NUMBER_HEADINGS.index(key.number)

    return sorted(distinct, key=position)
