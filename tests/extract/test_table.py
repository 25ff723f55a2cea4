"""What a run gives to import: numbers and variants in its rows, and a sheet for each category."""

import io
import json

import pytest
from openpyxl import load_workbook

from reelvec import InputError
from reelvec.extract import Model, Settings, extract, read_products, workbook
from reelvec.extract.claims import Findings, ProductProblem
from reelvec.extract.gold import read_gold
from reelvec.extract.output import make_row
from reelvec.extract.products import Product
from reelvec.extract.review import lines_of
from reelvec.extract.schema import make_schema
from reelvec.extract.workbook import Column, Workbook
from reelvec_bench.fixtures.servers import MockResponse
from support.products import number_of, rows_of, write_image

SCHEMA = "property,category,unit\nWeight,,kg\nFlow,Pumps,\nSteel,Pumps,\nSize,Pipes/hoses,mm"
ANSWERS = [  # for each product: names, values and variants
    [("Weight", "500g", "S"), ("Weight", "2kg", "XL"), ("Flow", "1-2 L/s"), ("Steel", "316L")],
    [("Weight", "1kg"), ("Weight", "3kg"), ("Flow", "<120 L/min"), ("Steel", "=A1")],
    [("Size", "2x3cm")],
]


@pytest.fixture
def table(tmp_path, server):
    """Extract two pumps and a pipe, and return the path of their table."""
    for number in range(3):
        write_image(tmp_path / f"P{number}.png", number)
    (tmp_path / "schema.csv").write_text(SCHEMA)
    (tmp_path / "list.csv").write_text("sku,category\nP0,Pumps\nP1,pumps\nP2,Pipes/hoses")

    def answer(request):
        keys = ("name", "value", "variant")
        values = [
            dict(zip(keys, said, strict=False)) for said in ANSWERS[number_of(*request.images)]
        ]
        return MockResponse(json.dumps({"attributes": values}))

    server.answer = answer
    products = read_products(tmp_path / "list.csv", tmp_path / "schema.csv")
    settings = Settings(models=[Model("mock", server.url)], check="off")
    return extract(products, tmp_path / "out.jsonl", settings).files["table"]


def test_a_rows_values_have_their_numbers_and_variants(table, tmp_path):
    values = rows_of(tmp_path / "out.jsonl")["P0"]["prediction_cpv_results"]
    assert {v["property_value"]: (v.get("quantity"), v.get("variants")) for v in values} == {
        "1-2 L/s": ({"min": 1, "max": 2, "unit": "L/s"}, None),
        "316L": (None, None),
        "500g": ({"number": 0.5, "unit": "kg"}, ["S"]),
        "2kg": ({"number": 2, "unit": "kg"}, ["XL"]),
    }


def test_a_category_has_its_own_columns_with_numbers_and_a_row_for_each_variant(table):
    book = load_workbook(table)
    assert book.sheetnames == ["products", "Pumps", "Pipes hoses"]
    assert {column[0]: column[1:] for column in zip(*book["Pumps"].values, strict=True)} == {
        "item_id": ("P0", "P0", "P1"),
        "title": (None, None, None),
        "category": ("Pumps", "Pumps", "pumps"),
        "variant": ("S", "XL", None),
        "outcome": ("done", "done", "done"),
        "Flow": ("1-2 L/s", "1-2 L/s", "<120 L/min"),
        "Flow min [L/s]": (1, 1, None),
        "Flow max [L/s]": (2, 2, None),
        "Flow below [L/s]": (None, None, 2),
        "Steel": ("316L", "316L", "=A1"),
        "Weight": ("500g", "2kg", "1kg; 3kg"),
        "Weight [kg]": (0.5, 2, None),
    }
    filled = [cell for row in book["Pumps"] for cell in row if cell.value]
    assert {(cell.data_type, cell.number_format) for cell in filled} == {
        ("s", "@"),
        ("n", "General"),
    }
    assert [row[5:] for row in book["Pipes hoses"].values] == [
        ("Size", "Size size 1 [mm]", "Size size 2 [mm]", "Weight"),
        ("2x3cm", 20, 30, None),
    ]


def test_only_the_sheet_of_all_products_is_gold(table, tmp_path):
    assert read_gold(tmp_path / table)["P2"].values == {"Size": ["2x3cm"]}
    book = load_workbook(table)
    del book["products"]
    book.save(table)
    with pytest.raises(InputError, match="use the table's sheet `products`"):
        read_gold(tmp_path / table)


def saved(book):
    file = io.BytesIO()
    book.save(file)
    return load_workbook(file)


def test_sheet_names_are_valid_and_unique():
    wanted = ["a", "A", "'[a]:*?/\\\x07'", "History", "?", "x" * 40, "x" * 41, "😀" * 20]
    book = Workbook()
    for title in wanted:
        book.add_table(title, [Column("id")], [])
    long_names = ["x" * 31, "x" * 29 + " 2", "😀" * 15]
    assert saved(book).sheetnames == ["a", "A 2", "a 3", "History 2", "sheet", *long_names]


def test_what_does_not_fit_in_a_sheet_goes_on_to_another(monkeypatch):
    monkeypatch.setattr(workbook, "_MAX_COLUMNS", 2)
    monkeypatch.setattr(workbook, "_MAX_LINES", 1)
    book = Workbook()
    book.add_table("t", [*map(Column, "iab")], [{0: "x", 1: 1, 2: 2}, {0: "y", 1: 0}])
    assert [list(sheet.values) for sheet in saved(book)] == [
        [("i", "a"), ("x", 1)],
        [("i", "a"), ("y", 0)],
        [("i", "b"), ("x", 2)],
    ]


def test_a_property_is_not_shown_only_if_it_is_ruled_out(tmp_path):
    product = Product("A", ("1.png",), make_schema("Power,Colour"), tmp_path)
    findings = Findings(may_be_shown={"Colour"}, usable_reads=1)
    row = make_row(product, [], findings)
    assert (row["not_shown"], row["not_read"]) == (["Power"], ["Colour"])
    colour, power = lines_of(row)
    assert (colour.state, power.state) == ("not read", "not shown")
    assert "may show" in colour.why
    assert "may show" not in power.why

    findings.problems.append(ProductProblem("request_failed", "2.png: it timed out"))
    row = make_row(product, [], findings)
    assert row["not_read"] == ["Power", "Colour"]
    assert "not_shown" not in row
