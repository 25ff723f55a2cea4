import json
import os

import pytest
from openpyxl import load_workbook

from reelvec.evals.attributes import Scoring, evaluate
from reelvec.extract.inputs.gold import read_gold
from reelvec.extract.review.corrections import import_review
from reelvec_bench.products.mock_server import Response
from support.products import number_of, rows_of, says, values_of, write_image
from support.stores import cli, cli_json

AWKWARD = {"Package": "0402", "Port": "1/2", "Note": "=A1", "Maker": "<script>x</script>\x07"}


@pytest.fixture
def extracted(tmp_path, server):
    """Returns the command. Two images disagree about the power."""
    for number in (1, 2):
        write_image(tmp_path / "in/007" / f"a #{number}.png", number)
    (tmp_path / "in/schema.txt").write_text("\n".join([*AWKWARD, "Power", "Speed"]))
    server.answer = lambda r: Response(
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
