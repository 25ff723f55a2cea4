"""A table as people save it gives the clean one's result, or a message that names the cause."""

import json

import openpyxl
import pytest

from reelvec import InputError
from reelvec.evals.attributes.matching import read_predictions
from reelvec.evals.attributes.scores import read_subtypes
from reelvec.evals.video.datasets.annotations import AnnotationFile
from reelvec.evals.video.datasets.user import read_user_dataset
from reelvec.extract import read_products
from reelvec.extract.gold import read_gold
from reelvec.extract.schema import Schemas
from reelvec.indexing.metadata import read_metadata
from reelvec.io import tables
from reelvec.io.lists import read_labels
from reelvec.io.reading import named_encodings, numbered_lines

GOLD = {"7": {"Power": ["1"], "Speed": ["1450"]}, "8": {"Power": ["2"]}}


@pytest.fixture
def save(tmp_path):
    """A function that writes a text file and returns its path."""

    def write(name, text, encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding)
        return tmp_path / name

    return write


def gold_of(path):
    """Return each product's values in a gold file, less the properties that have none."""
    gold = {}
    for item_id, product in read_gold(path).items():
        gold[item_id] = {name: texts for name, texts in product.values.items() if texts}
    return gold


def property_names(schema_file):
    return [item.name for item in Schemas(schema_file).of()]


def gold_lines(*products):
    """Return JSON Lines of gold, from pairs of an id and its values."""
    rows = [{"item_id": item_id, "cpv_results": values} for item_id, values in products]
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("named", ["utf-8-sig", "gbk", "a.txt=cp1252"])
@pytest.mark.parametrize(
    "read",
    [
        read_labels,
        lambda path, encoding: [line for _, line in numbered_lines(path, encoding)],
        lambda path, encoding: AnnotationFile(path).text(encoding).split(),
    ],
    ids=["whole", "by line", "annotations"],
)
def test_a_byte_order_mark_wins_over_the_named_encoding(save, saved_as, named, read):
    assert read(save("a.txt", "\ufeff净重\nGröße", saved_as), named) == ["净重", "Größe"]


def test_a_second_encoding_does_not_hide_the_first():
    with pytest.raises(InputError, match="two encodings are named for all files"):
        named_encodings("gbk,big5")


@pytest.mark.parametrize(
    "text",
    [
        "sku,Power,Speed\n7,1,1450\n8,2,\nTotal,3,1450\nSource: our ERP",
        "sku,Power,Speed\n7,1,1450\n# checked, twice\n8,2,\nTotal (2 items),3,n/a",
        "sku,Power,Speed\n7,1,1450\nPage 1 of 2\nSKU,POWER,SPEED\n8,2,",
        "sku,Power,Speed\n7,1,1450\n...,...,...\n8,2,\n\n[2 rows x 3 columns]",
        "sku,Power,Speed\n7.0,1,1450\n8.0,2,NaN",
        "sku,Power,Speed\n7,1,\n8,2,\n7,1.0,1\u00a0450",
        "Unnamed: 0,sku,Power,Speed\n0,7,1,1450\n1,8,2,#N/A",
        "sku,Power,Speed\n货号,功率,转速\n7,1,1450\n8,2,",
        "```csv\n" + "# a remark\n" * 6 + "sku,Power,Speed\n7,1,1450\n# checked\n8,2,\n```",
        "|sku|Power|Speed|\n|---|--:|---|\n|7|1|1450|\n|8|2||",
        "property,value,sku\nPower,1,7\nSpeed,1450,7\nPower,2,8\nTotal,1453,",
    ],
)
def test_what_is_no_data_does_not_become_gold(save, text):
    assert gold_of(save("g.csv", text)) == GOLD


@pytest.mark.parametrize(
    "rows",
    [
        [(7, {"Power": "1"}), (8, {"Power": "2"}), ("7", {"Speed": 1450, "power": "1"})],
        [(7.0, {"Power": 1, "Speed": 1450}), (8.0, {"Power": [2, "nan"], "Speed": float("nan")})],
    ],
)
def test_lines_of_gold_are_joined_and_nan_is_a_gap(save, rows):
    assert gold_of(save("g.jsonl", gold_lines(*rows))) == GOLD


def test_an_id_may_start_with_a_number_sign(save):
    assert list(gold_of(save("g.csv", "sku,Power\n# 7,1\n#8,2"))) == ["# 7", "#8"]


def test_a_property_may_be_called_total(save):
    assert gold_of(save("g.csv", "property,value,sku\nTotal,3,7")) == {"7": {"Total": ["3"]}}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("g.csv", "sku,Power\n7,1\n7,2", "7 is there twice"),
        ("g.jsonl", gold_lines((7, {"A": 1}), (7, {"A": 2})), "line 2: 7 is there twice"),
        ("g.jsonl", gold_lines((float("nan"), {"A": 1})), "has no `item_id`"),
        ("g.csv", "sku,Power\nunit,kW\n7,1", "holds units"),
        ("g.csv", "sku,Power\n-,kW\n7,1", "has no id"),
        ("g.csv", "sku,Power\n7,#DIV/0!", "spreadsheet error #DIV/0!"),
        ("g.csv", "sku,Power\n#REF!,1", "is a spreadsheet error"),
        ("g.csv", "sku,Power\n6.90123E+12,1", "has rounded the id"),
    ],
)
def test_unclear_gold_is_refused(save, name, text, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read_gold(save(name, text))


def test_predictions_as_pandas_and_people_write_them(save):
    row = '{"item_id": 7.0, "status": "Success", "prediction_cpv_results": {"A": "泵", "B": NaN}}'
    [prediction] = read_predictions(save("run.jsonl", row, "gbk"), "run.jsonl=gbk")
    assert prediction.id == "7"
    assert not prediction.failed
    assert prediction.pairs == [("A", "泵")]


def test_a_property_with_two_subtypes_is_refused(save):
    with pytest.raises(InputError, match="Power is both `number` and `text`"):
        read_subtypes(save("s.csv", "property,subtype\nPower,number\nPower,text"), "utf-8")


def test_totals_are_no_product(save):
    text = "sku,properties,stock\n7.0,Power,3\n8.0,Power,4\n合计,,7"
    assert [product.id for product in read_products(save("p.csv", text)).products] == ["7", "8"]


@pytest.mark.parametrize("suffix", [".txt", ".csv"])
@pytest.mark.parametrize(
    "names",
    [
        ["Material", "Colour", "Properties", "Weight"],
        ["型号", "参数", "净重"],
        ["Rated voltage", "Label", "Weight"],
        ["Name", "Class", "# of doors"],
    ],
)
def test_a_plain_list_of_properties_is_read_whole(save, names, suffix):
    assert property_names(save(f"s{suffix}", "\n".join(names))) == names


@pytest.mark.parametrize(
    "text",
    ["Name:\nPower:", "Properties:\nName\nPower", "Pumps:\n- Name\n- Power", "Name, Power"],
)
def test_properties_with_colons_titles_or_commas(save, text):
    assert property_names(save("s.txt", text)) == ["Name", "Power"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("s.txt", "Model:\nPower\nWeight", "`Model:` may be a title or a property"),
        ("s.csv", "Weight,kg\nName,text\nPower,kW", "several columns"),
    ],
)
def test_unclear_properties_are_refused(save, name, text, cause):
    with pytest.raises(InputError, match=cause):
        Schemas(save(name, text))


def test_a_column_of_whole_numbers_loses_its_points(save):
    text = "path,year,version\na.jpg,2024.0,1.0\nb.jpg,NaN,1.10\nTotal,2024,2.1"
    assert read_metadata(save("m.csv", text)).rows == {
        "a.jpg": {"year": "2024", "version": "1.0"},
        "b.jpg": {"version": "1.10"},
    }


def test_a_row_with_a_headings_word_is_not_taken_for_the_header(save):
    text = ",path,kind\n0,a.jpg,photo\n1,b.mp4,video"
    assert list(read_metadata(save("m.csv", text)).rows) == ["a.jpg", "b.mp4"]


def test_counts_saved_with_a_point_are_the_same_answers(save):
    text = "video,question,answer\na.mp4,how many?,2.0\nb.mp4,how many?,3.0"
    [dataset] = read_user_dataset(save("mine.csv", text), "utf-8")
    assert dataset.split.answers == ["2", "3"]


def test_a_datasets_repeated_row_counts_once(save):
    text = "video,label\na.mp4,cat\nb.mp4,dog\na.mp4,cat"
    [dataset] = read_user_dataset(save("mine.csv", text), "utf-8")
    assert [item.video for item in dataset.split.items] == ["a.mp4", "b.mp4"]


def test_a_vast_workbook_is_refused_before_its_cells_are_read(tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    for row in range(1, 11):
        book.active.cell(row, 1000, "path")
    book.save(tmp_path / "m.xlsx")
    monkeypatch.setattr(tables, "MAX_CELLS", 5000)
    monkeypatch.setattr(tables, "_cell_text", lambda cell: pytest.fail("a cell was read"))
    with pytest.raises(InputError, match="past the limit of 5,000 cells"):
        read_metadata(tmp_path / "m.xlsx")
