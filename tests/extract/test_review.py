"""The files for people, and the way from a marked sheet back to gold."""

import json
import os

import pytest
from openpyxl import load_workbook

from reelvec import InputError
from reelvec.evals.attributes import Scoring, evaluate
from reelvec.extract import Model, Settings, extract, read_products
from reelvec.extract.corrections import import_review
from reelvec.extract.gold import read_gold
from reelvec.extract.review import STATES
from reelvec_bench.fixtures.servers import MockResponse
from support.commands import cli, cli_json
from support.products import (
    number_of,
    product_of,
    reading_of,
    rows_of,
    run,
    says,
    text_of,
    values_of,
    write_image,
)

AWKWARD = {"Package": "0402", "Port": "1/2", "Note": "=A1", "Maker": "<script>x</script>\x07"}


@pytest.fixture
def extract_command(tmp_path, server):
    """Extract one product whose two images disagree about the power, and return that command."""
    for number in (1, 2):
        write_image(tmp_path / "in/007" / f"a #{number}.png", number)
    (tmp_path / "in/schema.txt").write_text("\n".join([*AWKWARD, "Power", "Speed"]))

    def answer(request):
        power = f"{number_of(request.images[0])}W"
        return MockResponse(json.dumps(AWKWARD | {"Power": power}))

    server.answer = answer
    command = ["extract", tmp_path / "in", "-o", tmp_path / "out.jsonl", "--url", server.url]
    command += ["--check", "off"]
    cli(*command)
    return command


def value_lines(book):
    """Return each line of a review sheet, as its cells by heading."""
    header, *lines = book["values"].iter_rows()
    headings = [cell.value for cell in header]
    return [dict(zip(headings, line, strict=True)) for line in lines]


def type_in(path, name, shown_value, /, **cells):
    """Fill in cells of the line for one value of a property, as a person would."""
    book = load_workbook(path)
    for line in value_lines(book):
        if line["property"].value == name and line["value"].value == shown_value:
            for heading, text in cells.items():
                line[heading].value = text
    book.save(path)


def test_the_sheet_has_text_cells_and_doubts_first(extract_command, tmp_path):
    lines = value_lines(load_workbook(tmp_path / "out.review.xlsx"))
    assert [line["value"].value for line in lines[:5]] == ["1W", "2W", "0402", "1/2", "=A1"]
    assert lines[0]["state"].value == "conflict"
    assert lines[2]["state"].value == "unchecked"
    assert lines[-1]["state"].value == "not shown"
    filled = [cell for line in lines for cell in line.values() if cell.value]
    assert {cell.data_type for cell in filled} == {"s"}
    assert {cell.number_format for cell in filled} == {"@"}
    assert lines[0]["image"].hyperlink.target == "in/007/a%20%231.png"
    assert lines[1]["image"].hyperlink.target == "in/007/a%20%232.png"


def test_the_table_highlights_doubts_and_is_read_as_gold(extract_command, tmp_path):
    table = tmp_path / "out.table.xlsx"
    header, cells = load_workbook(table)["products"].iter_rows()
    assert [cell.value for cell in header[3:]] == [*AWKWARD, "Power", "Speed"]
    assert [cell.value for cell in cells[:6]] == ["007", None, None, "0402", "1/2", "=A1"]
    assert [cell.value for cell in cells if cell.fill.fill_type] == ["1W; 2W"]
    assert read_gold(table)["007"].values["Power"] == ["1W", "2W"]


def test_corrections_become_gold_and_survive_a_rerun(extract_command, tmp_path):
    sheet = tmp_path / "out.review.xlsx"
    gold = tmp_path / "gold.jsonl"
    out = tmp_path / "out.jsonl"
    assert "nothing in" in cli("review", sheet, "-o", gold, status=2).stderr

    type_in(sheet, "Power", "1W", verdict="Right")
    type_in(sheet, "Note", "=A1", verdict="wrong")
    type_in(sheet, "Package", "0402", value="0603")
    type_in(sheet, "Speed", None, correction="9rpm")
    assert cli_json("review", sheet, "-o", gold)["properties"] == 4
    expected = {"Power": ["1W"], "Package": ["0603"], "Note": [], "Speed": ["9rpm"]}
    assert rows_of(gold)["007"]["cpv_results"] == expected
    scores = cli_json("eval", "attributes", out, "--gold", gold)["strict"]
    assert scores["correct"] == 1
    assert scores["predicted"] == 3  # 2W is unjudged
    assert scores["gold"] == 3

    for correction in ("10rpm", "9rpm"):  # each takes the one before it back
        type_in(sheet, "Speed", None, correction=correction)
        cli("review", sheet, "-o", gold)
        assert rows_of(gold)["007"]["cpv_results"] == expected | {"Speed": [correction]}

    edited = sheet.read_bytes()
    second_sheet = str(tmp_path / "out.review-2.xlsx")
    for _ in range(2):  # the second sheet is not edited, so it is written over
        assert cli_json(*extract_command, "--known", gold)["files"]["sheet"] == second_sheet
    assert sheet.read_bytes() == edited
    row = rows_of(out)["007"]
    assert values_of(row, "held") == [("Package", "0402"), ("Note", "=A1")]
    assert {("Package", "0603"), ("Speed", "9rpm"), ("Power", "2W")} < set(values_of(row))
    assert evaluate(Scoring(predictions=out, gold=gold))["strict"] == scores  # as it was read

    type_in(second_sheet, "Port", "1/2", verdict="ok")
    cli("review", second_sheet, "-o", gold)
    assert rows_of(gold)["007"]["cpv_results"] == expected | {"Port": ["1/2"]}
    assert "will not write over" in cli("review", second_sheet, "-o", out, status=2).stderr
    type_in(second_sheet, "Port", "1/2", verdict="maybe")
    assert "'maybe' at 007, Port" in cli("review", second_sheet, "-o", gold, status=2).stderr


def test_awkward_names_and_gbk_through_the_whole_job(tmp_path, server):
    root = tmp_path / os.fsdecode(b"-in [1] \xe5\x9b\xbe\xff")
    for number, name in enumerate([b"\xb2\xfa", b"\xb2\xfb", "泵 (2)".encode(), b"-x"]):
        write_image(root / os.fsdecode(name) / os.fsdecode(b"[\xfe].png"), number)
    (root / "schema.txt").write_text("功率\n颜色", "gbk")
    server.answer = lambda request: says(功率=f"{number_of(request.images[0])}瓦")
    out = root / "值 [a].jsonl"
    gold = root / "gold.jsonl"
    command = ["extract", "-o", out, "--url", server.url, "--check", "off", "--encoding", "gbk"]
    cli(*command, "--", root.name, cwd=tmp_path)
    import_review(root / "值 [a].review.xlsx", gold, accept_unmarked=True)
    scores = evaluate(Scoring(predictions=out, gold=gold, encoding="gbk"))["strict"]
    assert scores["correct"] == 4
    assert scores["predicted"] == 4
    assert scores["gold"] == 4
    assert read_gold(gold, "gbk")["泵 (2)"].values == {"功率": ["2瓦"]}


def reviewed(folder, *lines, accept_unmarked=False):
    """Import the lines `property,value,verdict,correction` of one product, and return its gold."""
    rows = [f"A,confirmed,{line}" for line in lines]
    sheet = folder / "sheet.csv"
    sheet.write_text("\n".join(["sku,state,property,value,verdict,correction", *rows]))
    gold = folder / "gold.jsonl"
    import_review(sheet, gold, accept_unmarked)
    return read_gold(gold)["A"]


def test_an_unmarked_line_undoes_no_mark(tmp_path):
    first = reviewed(tmp_path, "Weight,5kg,,0.5kg", "Power,2kW,wrong")
    second = reviewed(tmp_path, "Weight,5kg", "Power,2000W", "Speed,9rpm", accept_unmarked=True)
    assert second.values == {"Weight": ["0.5kg"], "Power": [], "Speed": ["9rpm"]}
    assert second.rejected == first.rejected
    third = reviewed(tmp_path, "Weight,5000g,right", "Power,2000W,right")
    assert third.values["Weight"] == ["5000g"]
    assert third.rejected == {}


def test_accepting_takes_every_reported_state_and_no_other(tmp_path):
    states = [*STATES, "unconfirmed"]
    lines = [f"A,{state},{state},1W," for state in states]
    (tmp_path / "sheet.csv").write_text("\n".join(["sku,state,property,value,verdict", *lines]))
    import_review(tmp_path / "sheet.csv", tmp_path / "gold.jsonl", accept_unmarked=True)
    accepted = read_gold(tmp_path / "gold.jsonl")["A"].values
    assert states - accepted.keys() == {"held", "other variant", "not read", "not shown"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"verdict": "maybe"}, "'maybe' at A, Power"),
        ({"correction": "1,5"}, "at A, Power: '1,5' may be one number or two"),
        ({"correction": ["2W"]}, "line 1: `correction` must be text"),
    ],
)
def test_a_bad_mark_from_the_page_is_named(tmp_path, fields, message):
    marks = tmp_path / "marks.jsonl"
    line = {"item_id": "A", "property": "Power", "value": "1W", "state": "held"}
    marks.write_text(json.dumps(line | fields))
    with pytest.raises(InputError, match=message):
        import_review(marks, tmp_path / "gold.jsonl")
    with pytest.raises(InputError, match="make gold of it with `reelvec review`"):
        read_gold(marks)


def test_a_mark_holds_for_every_spelling(tmp_path):
    gold = reviewed(tmp_path, "Net weight,5kg,,0.5kg", "Net weight,500g", "Net weight,5000g")
    assert gold.judges("Net weight", "0.5kg")
    assert gold.judges("Net weight", "5kg")
    gold = reviewed(tmp_path, "net Weight,1kg,right", "NET WEIGHT,2kg,right")
    assert gold.values == {"Net weight": ["0.5kg", "1kg", "2kg"]}


def test_what_one_sheet_left_unjudged_stays_so(tmp_path):
    reviewed(tmp_path, "Power,1W,right", "Power,2W")
    assert not reviewed(tmp_path, "Power,1W,right").judges("Power", "2W")
    assert reviewed(tmp_path, "Power,2W,wrong").judges("Power", "2W")


@pytest.mark.parametrize("corrections", [{"1W": 2}, {"1W": None}, [[1, 2]]])
def test_damaged_corrections_in_earlier_gold_name_the_file(tmp_path, corrections):
    row = {"item_id": "A", "cpv_results": {}, "reviewed_only": True}
    (tmp_path / "gold.jsonl").write_text(json.dumps(row | {"corrected": {"Power": corrections}}))
    with pytest.raises(InputError, match=r"cannot read .*gold\.jsonl"):
        reviewed(tmp_path, "Power,1W,right")


def test_known_values_change_no_score_and_settle_what_was_held(tmp_path, server):
    write_image(tmp_path / "in/A/1.png", 1)
    (tmp_path / "in/schema.csv").write_text("property,unit\nPower,kg\nSpeed,kg\nWeight,kg")
    server.answer = lambda _: says(Power="1W", Speed="9rpm", Weight="500g")  # two are held
    reviewed(tmp_path, "Power,1W,right", "Speed,9rpm,wrong", "Weight,0.5kg,right")
    out = tmp_path / "out.jsonl"
    gold = tmp_path / "gold.jsonl"
    reports = []
    for known in (None, gold):
        settings = Settings(models=[Model("mock", server.url)], check="off", known=known)
        extract(read_products(tmp_path / "in"), out, settings)
        reports.append(evaluate(Scoring(predictions=out, gold=gold)))
    assert reports[0] == reports[1]
    _, cells = load_workbook(tmp_path / "out.table.xlsx")["products"].iter_rows()
    assert [cell.value for cell in cells if cell.value] == ["A", "1W", "0.5kg"]
    assert not any(cell.fill.fill_type for cell in cells)


def test_json_lines_are_not_written_under_a_tables_name(products, server, tmp_path):
    sheet = tmp_path / "sheet.csv"
    sheet.write_text("sku,property,value,verdict\nA,Power,1W,right")
    with pytest.raises(InputError, match=r"gold\.csv: .*\.jsonl"):
        import_review(sheet, tmp_path / "gold.csv")
    with pytest.raises(InputError, match=r"out\.xlsx: .*\.jsonl"):
        run(products, server, out=tmp_path / "out.xlsx")
    assert sorted(tmp_path.iterdir()) == [products, sheet]


@pytest.mark.parametrize("names", [("D1", "d1"), ("D (mm)", "d (mm)")])
def test_a_drawings_symbols_keep_their_case(tmp_path, server, names):
    write_image(tmp_path / "in/A/1.png", 1)
    (tmp_path / "in/schema.txt").write_text("\n".join(names))
    gold = tmp_path / "gold.csv"
    gold.write_text("sku,{},{}\nA,52mm,25mm".format(*names))
    pairs = list(zip(names, ("52mm", "25mm"), strict=True))
    server.answer = lambda _: says(**dict(pairs))
    for known in (None, gold):
        assert values_of(run(tmp_path / "in", server, known=known).rows["A"]) == pairs
    reading = reading_of(text_of("\n".join(map("|".join, pairs))), product_of(names))
    assert [(found.name, *found.values) for found in reading.statements] == pairs
