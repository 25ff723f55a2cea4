"""Whatever the parsers are given, they return a result or raise an `InputError`."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reelvec import InputError
from reelvec.evals.attributes import Scoring, evaluate
from reelvec.extract import read_products
from reelvec.extract.answers import json_answer, salvage, whole_entries
from reelvec.extract.corrections import import_review
from reelvec.extract.gold import read_gold
from reelvec.extract.matching import same_figures, same_value
from reelvec.extract.notation import split_values, with_shared_unit
from reelvec.extract.ocr.evidence import Claim, Evidence
from reelvec.extract.schema import Schemas, make_schema
from support.products import lines_of

NAMES = """
item_id record_id images image_path image_index image_count cpv_schema cpv_results name value
values aliases unit type category properties attributes property_name property_value image
prediction_cpv_results benchmark_cpv_results status recipe held catalogue reviewed_only
unreviewed rejected corrected A
"""
KEYS = NAMES.split()
SCRAPS = [
    *'0159.,-+±~×x/ "%°CFmMkVAe^²½万至级不()=<:：;、·φ٣',
    "kg",
    "min",
    "AC",
    "N·m",
    "e+99",
    "10^",
]
SCRAPS += ["功率", "电压", "输出", "Power", "分", "英寸", "\ud800", "\0", "\n"]
texts = st.lists(st.sampled_from(SCRAPS), max_size=12).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(KEYS) | texts,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4)
    ),
    max_leaves=8,
)
changes = st.dictionaries(st.sampled_from(KEYS), values, max_size=3)
CELLS = ["sku", "property", "value", "verdict", "correction", "unit", "images", "category", "A"]
CELLS += ["right", "wrong", "", '"', '["', "1,5", "功率", "\0", "\ufeff", "x" * 300]
grids = st.lists(st.lists(st.sampled_from(CELLS), max_size=5), max_size=5)
HEADERS = ["", "sku,property,value,verdict,correction\n", "sku,property,value,unit\n", "sku\n"]
ROW = {"item_id": "A", "cpv_schema": ["A"], "cpv_results": {"A": ["1"]}, "images": ["a.png"]}
ROW |= {"prediction_cpv_results": {"A": "1"}, "status": "success"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    (folder / "good.jsonl").write_text(json.dumps(ROW))
    (folder / "marked.csv").write_text("sku,property,value,verdict\nA,A,1,wrong")
    return folder


def attempt(*calls):
    for call, *arguments in calls:
        with suppress(InputError):
            call(*arguments)


@given(values, st.integers(0, 200), st.sampled_from(["", "<think>", "x</think>", "[{", "```"]))
def test_answers(value, end, opening):
    for text in (opening + json.dumps(value), opening + json.dumps({"attributes": value})[:end]):
        json_answer(text)
        for entry in [*(whole_entries(text) or ()), *salvage(text)]:
            assert entry.name
            assert entry.value


@settings(max_examples=200)
@given(st.sampled_from(["x", "型号", "长度(m)", "温度", "扭矩", "公差"]) | texts, texts, texts)
def test_values(name, first, second):
    assert same_value(name, first, second) == same_value(name, second, first)
    assert same_figures(name, first, second) == same_figures(name, second, first)
    assert all(with_shared_unit(split_values(first)))


@given(st.lists(texts, max_size=6), texts)
def test_lines_of_text(cells, value):
    grid = "\n".join(map("|".join, zip(cells[::2], cells[1::2], strict=False)))
    evidence = Evidence(lines_of(grid), make_schema("功率,电压,Power"))
    check, places = evidence.check(Claim("功率", value, grid))
    assert bool(places) == (check != "not_found")


@given(changes, values)
def test_json_files(folder, changed, schema):
    (rows := folder / "rows.jsonl").write_text(json.dumps(ROW | changed))
    (gold := folder / "gold.jsonl").write_text(json.dumps(ROW | {"reviewed_only": 1} | changed))
    (folder / "schema.json").write_text(json.dumps(schema))
    attempt(
        (Schemas, folder / "schema.json"),
        (read_products, rows),
        (evaluate, Scoring(predictions=rows, gold=folder / "good.jsonl")),
        (evaluate, Scoring(predictions=folder / "good.jsonl", gold=gold)),
        (import_review, folder / "marked.csv", gold),
    )


@given(st.sampled_from(HEADERS), grids, st.sampled_from(",;\t"), st.binary(max_size=1))
def test_tables(folder, header, grid, separator, tail):
    text = header.replace(",", separator) + "\n".join(map(separator.join, grid))
    (table := folder / "table.csv").write_bytes(text.encode() + tail)
    (folder / "reviewed.jsonl").unlink(missing_ok=True)
    attempt(
        (Schemas, table),
        (read_products, table),
        (read_gold, table),
        (import_review, table, folder / "reviewed.jsonl"),
    )


@pytest.mark.parametrize("scrap", ["1,111", ",111", "一", "a", "(", "{", '[{"a":', " ", "m/", "1."])
def test_long_repeats_end(scrap):
    """At this length, work that grows with the square would take many minutes."""
    text = "1" + scrap * (200_000 // len(scrap)) + "1"
    assert with_shared_unit(split_values(text))
    assert same_figures("x", text, text)
    assert not same_value("x", text, "1")
    assert whole_entries(text) is None
    assert whole_entries(json.dumps({"A": text}))
    salvage(text)
