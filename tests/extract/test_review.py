import json
import os

import pytest
from openpyxl import load_workbook

from reelvec import InputError
from reelvec.evals.attributes import Scoring, evaluate
from reelvec.extract import Model, Settings, extract, read_products
from reelvec.extract.corrections import import_review
from reelvec.extract.gold import read_gold
from reelvec.extract.ocr.layout import Layout
from reelvec.extract.schema import make_schema
from reelvec_bench.fixtures.servers import MockResponse
from support.commands import cli, cli_json
from support.products import lines_of, number_of, rows_of, run, says, values_of, write_image

AWKWARD = {"Package": "0402", "Port": "1/2", "Note": "=A1", "Maker": "<script>x</script>\x07"}


@pytest.fixture
def extracted(tmp_path, server):
    """Returns the command. Two images disagree about the power."""
    for number in (1, 2):
        write_image(tmp_path / "in/007" / f"a #{number}.png", number)
    (tmp_path / "in/schema.txt").write_text("\n".join([*AWKWARD, "Power", "Speed"]))
    server.answer = lambda r: MockResponse(
        json.dumps(AWKWARD | {"Power": f"{number_of(r.images[0])}W"})
    )
    words = ["extract", tmp_path / "in", "-o", tmp_path / "out.jsonl", "--url", server.url]
    words += ["--check", "off"]
    cli(*words)
    return words


def edit(path, changes):
    book = load_workbook(path)
    header = [cell.value for cell in book["values"][1]]
    for row in book["values"].iter_rows(min_row=2):
        for column, text in changes.get((row[1].value, row[2].value), {}).items():
            row[header.index(column)].value = text
    book.save(path)


def test_cells_stay_text_and_doubts_come_first(extracted, tmp_path):
    rows = list(load_workbook(tmp_path / "out.review.xlsx")["values"].iter_rows(min_row=2))
    assert [row[2].value for row in rows[:5]] == ["1W", "2W", "0402", "1/2", "=A1"]
    assert [row[5].value for row in (rows[0], rows[2], rows[-1])] == [
        "conflict",
        "unconfirmed",
        "not shown",
    ]
    assert {(c.data_type, c.number_format) for row in rows for c in row if c.value} == {("s", "@")}
    assert [row[9].hyperlink.target for row in rows[:2]] == [
        f"in/007/a%20%23{n}.png" for n in (1, 2)
    ]
    assert "<script" not in (tmp_path / "out.review.html").read_text("utf-8")
    header, cells = load_workbook(tmp_path / "out.table.xlsx")["products"].iter_rows()
    assert [cell.value for cell in header[3:]] == [*AWKWARD, "Power", "Speed"]
    assert [cell.value for cell in cells[:6]] == ["007", None, None, "0402", "1/2", "=A1"]
    assert [cell.value for cell in cells if cell.fill.fill_type] == ["1W; 2W"]
    assert read_gold(tmp_path / "out.table.xlsx")["007"].values["Power"] == ["1W", "2W"]


def test_corrections_become_gold_and_survive_a_rerun(extracted, tmp_path):
    sheet, gold, out = (tmp_path / n for n in ("out.review.xlsx", "gold.jsonl", "out.jsonl"))
    assert "nothing in" in cli("review", sheet, "-o", gold, status=2).stderr
    changes = {("Power", "1W"): {"verdict": "Right"}, ("Note", "=A1"): {"verdict": "wrong"}}
    changes |= {("Package", "0402"): {"value": "0603"}, ("Speed", None): {"correction": "9rpm"}}
    edit(sheet, changes)
    assert cli_json("review", sheet, "-o", gold)["properties"] == 4
    expected = {"Power": ["1W"], "Package": ["0603"], "Note": [], "Speed": ["9rpm"]}
    assert rows_of(gold)["007"]["cpv_results"] == expected
    scores = cli_json("eval", "attributes", out, "--gold", gold)["strict"]
    assert (scores["correct"], scores["predicted"], scores["gold"]) == (1, 3, 3)  # 2W is unjudged

    for typed in ("10rpm", "9rpm"):
        edit(sheet, {("Speed", None): {"correction": typed}})
        cli("review", sheet, "-o", gold)
        assert rows_of(gold)["007"]["cpv_results"] == expected | {"Speed": [typed]}

    edited = sheet.read_bytes()
    second = cli_json(*extracted, "--known", gold)["files"]["sheet"]
    assert (sheet.read_bytes(), second) == (edited, str(tmp_path / "out.review-2.xlsx"))
    assert cli_json(*extracted, "--known", gold)["files"]["sheet"] == second
    row = rows_of(out)["007"]
    assert values_of(row, "held") == [("Package", "0402"), ("Note", "=A1")]
    assert {("Package", "0603"), ("Speed", "9rpm"), ("Power", "2W")} < set(values_of(row))
    assert evaluate(Scoring(predictions=out, gold=gold))["strict"] == scores  # as it was read

    edit(second, {("Port", "1/2"): {"verdict": "ok"}})
    cli("review", second, "-o", gold)
    assert rows_of(gold)["007"]["cpv_results"] == expected | {"Port": ["1/2"]}
    assert "will not write over" in cli("review", second, "-o", out, status=2).stderr
    edit(second, {("Port", "1/2"): {"verdict": "maybe"}})
    assert "'maybe' at 007, Port" in cli("review", second, "-o", gold, status=2).stderr


def test_awkward_names_and_gbk_through_the_whole_job(tmp_path, server):
    root = tmp_path / os.fsdecode(b"-in [1] \xe5\x9b\xbe\xff")
    for number, name in enumerate([b"\xb2\xfa", b"\xb2\xfb", "泵 (2)".encode(), b"-x"]):
        write_image(root / os.fsdecode(name) / os.fsdecode(b"[\xfe].png"), number)
    (root / "schema.txt").write_text("功率\n颜色", "gbk")
    server.answer = lambda request: says(功率=f"{number_of(request.images[0])}瓦")
    out, gold = root / "值 [a].jsonl", root / "gold.jsonl"
    words = ["extract", "-o", out, "--url", server.url, "--check", "off", "--encoding", "gbk"]
    cli(*words, "--", root.name, cwd=tmp_path)
    import_review(root / "值 [a].review.xlsx", gold, accept_unmarked=True)
    scores = evaluate(Scoring(predictions=out, gold=gold, encoding="gbk"))["strict"]
    assert (scores["correct"], scores["predicted"], scores["gold"]) == (4, 4, 4)
    assert read_gold(gold, "gbk")["泵 (2)"].values == {"功率": ["2瓦"]}


def reviewed(folder, *lines, accept_unmarked=False):
    """Import the lines `property,value,verdict,correction` of one product, and return its gold."""
    rows = [f"A,confirmed,{line}" for line in lines]
    sheet, gold = folder / "sheet.csv", folder / "gold.jsonl"
    sheet.write_text("\n".join(["sku,state,property,value,verdict,correction", *rows]))
    import_review(sheet, gold, accept_unmarked)
    return read_gold(gold)["A"]


def test_an_unmarked_line_undoes_no_mark(tmp_path):
    first = reviewed(tmp_path, "Weight,5kg,,0.5kg", "Power,2kW,wrong")
    second = reviewed(tmp_path, "Weight,5kg", "Power,2000W", "Speed,9rpm", accept_unmarked=True)
    assert second.values == {"Weight": ["0.5kg"], "Power": [], "Speed": ["9rpm"]}
    assert second.rejected == first.rejected
    third = reviewed(tmp_path, "Weight,5000g,right", "Power,2000W,right")
    assert (third.values["Weight"], third.rejected) == (["5000g"], {})


def test_a_mark_holds_for_every_spelling(tmp_path):
    gold = reviewed(tmp_path, "Net weight,5kg,,0.5kg", "Net weight,500g", "Net weight,5000g")
    assert [gold.judges("Net weight", value) for value in ("0.5kg", "5kg")] == [True, True]
    gold = reviewed(tmp_path, "net Weight,1kg,right", "NET WEIGHT,2kg,right")
    assert gold.values == {"Net weight": ["0.5kg", "1kg", "2kg"]}


def test_what_one_sheet_left_unjudged_stays_so(tmp_path):
    reviewed(tmp_path, "Power,1W,right", "Power,2W")
    assert not reviewed(tmp_path, "Power,1W,right").judges("Power", "2W")
    assert reviewed(tmp_path, "Power,2W,wrong").judges("Power", "2W")


def test_known_values_change_no_score_and_settle_what_was_held(tmp_path, server):
    write_image(tmp_path / "in/A/1.png", 1)
    (tmp_path / "in/schema.csv").write_text("property,unit\nPower,kg\nSpeed,kg\nWeight,kg")
    server.answer = lambda _: says(Power="1W", Speed="9rpm", Weight="500g")  # two are held
    reviewed(tmp_path, "Power,1W,right", "Speed,9rpm,wrong", "Weight,0.5kg,right")
    out, gold, reports = tmp_path / "out.jsonl", tmp_path / "gold.jsonl", []
    for known in (None, gold):
        settings = Settings(models=[Model("mock", server.url)], check="off", known=known)
        extract(read_products(tmp_path / "in"), out, settings)
        reports.append(evaluate(Scoring(predictions=out, gold=gold)))
    assert reports[0] == reports[1]
    _, cells = load_workbook(tmp_path / "out.table.xlsx")["products"].iter_rows()
    assert [cell.value for cell in cells if cell.value] == ["A", "1W", "0.5kg"]
    assert not any(cell.fill.fill_type for cell in cells)


def test_json_lines_are_not_written_under_a_tables_name(products, server, tmp_path):
    (sheet := tmp_path / "sheet.csv").write_text("sku,property,value,verdict\nA,Power,1W,right")
    with pytest.raises(InputError, match=r"gold\.csv: .*\.jsonl"):
        import_review(sheet, tmp_path / "gold.csv")
    with pytest.raises(InputError, match=r"out\.xlsx: .*\.jsonl"):
        run(products, server, out=tmp_path / "out.xlsx")
    assert sorted(tmp_path.iterdir()) == [products, sheet]


@pytest.mark.parametrize("names", [("D1", "d1"), ("D (mm)", "d (mm)")])
def test_a_drawings_symbols_keep_their_case(tmp_path, server, names):
    write_image(tmp_path / "in/A/1.png", 1)
    (tmp_path / "in/schema.txt").write_text("\n".join(names))
    (gold := tmp_path / "gold.csv").write_text("sku,{},{}\nA,52mm,25mm".format(*names))
    pairs = list(zip(names, ("52mm", "25mm"), strict=True))
    server.answer = lambda _: says(**dict(pairs))
    for known in (None, gold):
        assert values_of(run(tmp_path / "in", server, known=known)[1]["A"]) == pairs
    lines = lines_of("\n".join(map("|".join, pairs)))
    assert [(p.name, p.cell.text) for p in Layout(lines, make_schema(names)).pairs] == pairs
