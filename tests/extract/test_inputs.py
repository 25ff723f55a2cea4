"""Products, schemas and gold, from the files that a catalogue team has."""

import json

import pytest
from openpyxl import Workbook
from openpyxl.drawing.image import Image

from reelvec import InputError
from reelvec.extract import Model, Settings, extract, read_products
from reelvec.extract.gold import read_gold
from reelvec.extract.schema import Schemas
from reelvec.indexing.metadata import read_metadata
from reelvec.io.lists import read_labels
from support.products import write_image

NAMES = ["功率", "Net weight"]


@pytest.fixture
def folder(tmp_path):
    for number, name in enumerate(["0402/10.png", "0402/2.png", "0402/main.png", "B/a, b.png"]):
        write_image(tmp_path / "in" / name, number)
    (tmp_path / "in/schema.txt").write_text("\n".join(NAMES), "utf-8")
    return tmp_path / "in"


def listed(path, **options):
    """Return the id, images and property names of each product. No input may fail."""
    catalogue = read_products(path, **options)
    assert catalogue.failed == []
    return [
        (product.id, list(product.images), names_in(product.schema))
        for product in catalogue.products
    ]


def names_in(schema):
    return [item.name for item in schema]


EXPECTED = [
    ("0402", ["0402/main.png", "0402/2.png", "0402/10.png"], NAMES),
    ("B", ["B/a, b.png"], NAMES),
]


def test_each_folder_is_a_product(folder):
    assert listed(folder) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "sku\n0402\nB",
        '\ufeffProducts\r\n\r\nItem ID;Folder\r\n0402;0402\r\n;\r\nB;"B/a, b.png"\r\n',
        "商品ID\t主图\t详情图1\n0402\t0402\\main.png\t0402/2.png|0402/10.png\nB\tB",
        "id,image\n0402,0402/main.png\nB,B\n0402,0402/2.png\n0402,0402/10.png",
        "sku,image1,image2\n0402,0402,/\nB,-,B",
    ],
)
def test_tables_list_what_the_folders_do(folder, text):
    (folder / "list.csv").write_text(text, "utf-8", newline="")
    assert listed(folder / "list.csv", schema=folder / "schema.txt") == EXPECTED


def test_a_workbook_is_read_as_it_is_shown(folder):
    book = Workbook()
    for row in (
        ["Our products"],
        [],
        ["SKU", "Properties"],
        [402, "功率、Net weight"],
        ["B", '["功率", "Net weight"]'],
    ):
        book.active.append(row)
    book.active["A4"].number_format = "0000"
    book.save(folder / "list.xlsx")
    assert listed(folder / "list.xlsx") == EXPECTED


def test_both_of_the_benchmarks_files_and_a_bad_line(folder):
    images = [
        {"image_source": source, "image_index": index, "image_path": path}
        for source, index, path in [("detail", 10, "c"), ("detail", 2, "b"), ("main_image", 5, "a")]
    ]
    rows = [
        {"item_id": 7, "cpv_schema": "功率, Net weight", "images": images},
        {"record_id": "8#main", "item_id": "8", "cpv_schema": NAMES, "image_path": "d"},
        {"item_id": 7, "cpv_schema": NAMES, "images": []},
    ]
    path = folder / "items.jsonl"
    path.write_text("\n\n".join(["{oops", *map(json.dumps, rows)]))
    catalogue = read_products(path)
    multi_image, single_image = catalogue.products
    assert multi_image.id == "7"
    assert multi_image.images == ("a", "b", "c")
    assert single_image.id == "8#main"
    assert single_image.images == ("d",)
    assert single_image.single["original_item_id"] == "8"
    bad_line, repeated_id = catalogue.failed
    assert "line 1" in bad_line.reason
    assert "twice" in repeated_id.reason


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("s.txt", "功率, Net weight"),
        ("s.txt", "Property\n\n功率\nNet weight\n"),
        ("s.csv", "功率,Net weight"),
        ("s.csv", "My schema\n属性名;单位\n功率;kW\nNet weight;"),
        ("s.json", '["功率", {"name": "Net weight", "unit": "kg"}]'),
        ("s.json", '{"功率": {"type": "number"}, "Net weight": {}}'),
    ],
)
def test_schemas_as_people_write_them(tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8")
    assert names_in(Schemas(tmp_path / name).of()) == NAMES


def test_a_schema_for_each_category(tmp_path):
    for number, name in enumerate(["Pumps/A/1.png", "valves/B/1.png", "fans/C/1.png", "loose.png"]):
        write_image(tmp_path / name, number)
    (tmp_path / "schema.json").write_text('{"pumps": ["Head"], "valves": ["Port"]}')
    catalogue = read_products(tmp_path)
    products = {product.id: product for product in catalogue.products}
    assert products.keys() == {"A", "B", "C"}
    assert names_in(products["A"].schema) == ["Head"]
    assert names_in(products["B"].schema) == ["Port"]
    assert products["C"].schema == ()
    assert products["C"].problem.startswith("there is no schema")
    assert [failure.path for failure in catalogue.failed] == [str(tmp_path / "loose.png")]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("p.csv", "编号,属性\n甲,功率".encode("gbk"), "--encoding"),
        ("p.csv", b"name,images\na,b", "no header with `item_id`"),
        ("p.csv", b"sku,images\na,b", "--schema"),
        ("p.csv", b"sku,title\na,b,c", "more cells than the header"),
        ("p.xlsx", b"not a workbook", "not a zip file"),
        ("p.jsonl", b"[" * 100_000, "no products"),
        ("p.pdf", b"%PDF", "give a folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_the_file_and_the_cause(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read_products(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("g.csv", "item_id,property,value\nA,Power,1kW\nA,Power,2kW"),
        ("g.csv", 'SKU,title,Power,Speed\nA,a pump,"1kW, 2kW",'),
        ("g.csv", "SKU;Attribute;Value;Unit\nA;Power;1;kW\nA;POWER;2kW;kW\nA;Speed;/;rpm"),
        ("g.csv", "sku,image1,主图,Power,Remarks\nA,a.png,b.png,1、2kW,checked"),
        ("g.jsonl", '{"item_id": "A", "cpv_results": {" Power": ["1kW", null, "2kW "]}}'),
    ],
)
def test_gold_as_a_table_or_as_lines(tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8")
    assert read_gold(tmp_path / name)["A"].values == {"Power": ["1kW", "2kW"]}


def test_ids_name_files_in_one_folder(folder):
    names = ["A_2.png", "A_main.png", "A (3).png", "A_1_x.png", "A-1.png", "AB.png", "C.PDF"]
    for name in names:
        (folder / name).touch()
    (folder / "list.csv").write_text("sku\nA\nA_1\nB\nC\nD")
    products = read_products(folder / "list.csv", folder / "schema.txt").products
    assert [product.images for product in products] == [
        ("A_main.png", "A (3).png", "A_2.png"), ("A_1_x.png",), ("B/a, b.png",), ("C.PDF",), ()
    ]  # fmt: skip
    assert "no folder or file of its name" in products[-1].problem


def test_a_missing_folder_of_images_is_named(folder):
    (folder / "list.csv").write_text("sku\nB")
    with pytest.raises(InputError, match="images from typo: no such folder"):
        read_products(folder / "list.csv", images="typo")


@pytest.mark.parametrize("cell", ["1,5", "1.200,50", "0,125"])
def test_a_decimal_comma_with_no_unit_is_not_guessed(tmp_path, cell):
    (tmp_path / "g.csv").write_text(f"sku;Power\nA;1,5 kW\nB;1,200\nC;{cell}")
    with pytest.raises(InputError, match=f"g.csv: '{cell}' may be one number or two"):
        read_gold(tmp_path / "g.csv")


def test_a_table_and_its_schema_in_gbk(folder):
    (folder / "list.csv").write_text("sku,图片\nB,B", "gbk")
    (folder / "schema.txt").write_text("\n".join(NAMES), "gbk")
    options = {"schema": folder / "schema.txt", "encoding": "gbk"}
    assert listed(folder / "list.csv", **options) == EXPECTED[1:]


@pytest.mark.parametrize("encoding", ["gbk", "cp1252", "utf-16"])
def test_json_is_utf_8_unless_it_is_named(tmp_path, encoding):
    row = {"item_id": "泵", "path": "泵", "cpv_schema": NAMES, "cpv_results": {"功率": ["瓦特"]}}
    lines = tmp_path / "a.jsonl"
    lines.write_text(json.dumps(row, ensure_ascii=False), "utf-8")
    names = tmp_path / "a.JSON"
    names.write_text(json.dumps(NAMES, ensure_ascii=False), "utf-8-sig")
    assert listed(lines, encoding=encoding) == [("泵", [], NAMES)]
    assert read_gold(lines, encoding)["泵"].values == row["cpv_results"]
    assert list(read_metadata(lines, encoding).rows) == ["泵"]
    assert names_in(Schemas(names, encoding).of()) == NAMES
    assert read_labels(names, encoding) == NAMES
    for path, read in ((lines, read_gold), (names, Schemas)):
        path.write_text(path.read_text("utf-8-sig"), "gbk")
        with pytest.raises(InputError, match=f"--encoding {path.name}=gbk"):
            read(path, encoding)
    named = f"{encoding},{lines}=gbk, a.json=gbk"
    assert listed(lines, encoding=named) == [("泵", [], NAMES)]
    assert read_gold(lines, named)["泵"].values == row["cpv_results"]
    assert names_in(Schemas(names, named).of()) == NAMES


def test_one_file_of_a_run_can_have_its_own_encoding(tmp_path):
    table = tmp_path / "list.csv"
    table.write_text("货号\n泵", "gbk")
    schema = tmp_path / "schema.txt"
    schema.write_text("\n".join(NAMES), "utf-8")
    assert listed(table, schema=schema, encoding="list.csv=gbk") == [("泵", [], NAMES)]


@pytest.mark.parametrize("heading", ["Image URL", "图片链接"])
def test_urls_are_named_as_the_cause(folder, server, heading):
    (folder / "list.csv").write_text(f"sku,{heading}\nA,{server.url}/a.jpg", "utf-8")
    catalogue = read_products(folder / "list.csv", folder / "schema.txt")
    settings = Settings(models=[Model("mock", server.url)], check="off")
    [failure] = extract(catalogue, folder / "out.jsonl", settings, review=False).failed
    assert "URLs are not fetched" in failure.reason


@pytest.mark.parametrize(
    ("heading", "cell"),
    [("Picture", ""), ("Look", ""), ("Picture", "#VALUE!"), ("图片", '=DISPIMG("ID_1",1)')],
)
def test_pictures_in_a_workbook_are_named_as_the_cause(folder, heading, cell):
    """A picture lies over a cell, or is in it, as Excel and WPS leave that."""
    book = Workbook()
    for row in (["sku", heading], ["A", cell], ["B", "B"]):
        book.active.append(row)
    book.active["B2"].data_type = "s"
    book.active.add_image(Image(folder / "0402/2.png"), "B2")
    book.save(folder / "list.xlsx")
    first, second = read_products(folder / "list.xlsx", folder / "schema.txt").products
    assert "pictures inside a workbook are not read" in first.problem
    assert second.images == ("B/a, b.png",)
    assert second.problem == ""
