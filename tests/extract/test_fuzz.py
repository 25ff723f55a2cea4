"""Whatever the parsers are given, they return a result or raise an error that names the file."""

import json
from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reelvec import InputError
from reelvec.evals.attributes import Scoring, evaluate
from reelvec.extract import read_products
from reelvec.extract.answers import json_answer, salvage_entries, whole_entries
from reelvec.extract.claims import Claim
from reelvec.extract.corrections import import_review
from reelvec.extract.gold import read_gold
from reelvec.extract.matching import same_figures, same_value
from reelvec.extract.notation import split_values, with_shared_unit
from reelvec.extract.ocr.evidence import check_on_page
from reelvec.extract.ocr.reader import claims_from
from reelvec.extract.schema import Schemas
from support.products import PAGE, product_of, reading_of, text_of

JSON_KEYS = [
    "item_id", "record_id", "images", "image_path", "image_index", "image_count", "cpv_schema",
    "cpv_results", "name", "value", "values", "aliases", "unit", "type", "category", "properties",
    "attributes", "property_name", "property_value", "image", "prediction_cpv_results",
    "benchmark_cpv_results", "status", "recipe", "held", "catalogue", "reviewed_only", "unreviewed",
    "rejected", "corrected", "A",
]  # fmt: skip
SCRAPS = [
    *'0159.,-+±~×x/ "%°CFmMkVAe^²½万至级不()=<:：;、·φ٣',
    "kg", "min", "AC", "N·m", "e+99", "10^", "功率", "电压", "输出", "Power", "分", "英寸",
    "\ud800", "\0", "\n",
]  # fmt: skip
CELLS = [
    "sku", "property", "value", "verdict", "correction", "unit", "images", "category", "A", "right",
    "wrong", "", '"', '["', "1,5", "功率", "\0", "\ufeff", "x" * 300,
]  # fmt: skip
HEADERS = ["", "sku,property,value,verdict,correction\n", "sku,property,value,unit\n", "sku\n"]
GOOD_ROW = {  # as a product, as gold and as a prediction
    "item_id": "A",
    "cpv_schema": ["A"],
    "cpv_results": {"A": ["1"]},
    "images": ["a.png"],
    "prediction_cpv_results": {"A": "1"},
    "status": "success",
}

texts = st.lists(st.sampled_from(SCRAPS), max_size=12).map("".join)
json_keys = st.sampled_from(JSON_KEYS)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | json_keys | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(json_keys, inner, max_size=4),
    max_leaves=8,
)
changed_fields = st.dictionaries(json_keys, json_values, max_size=3)
grids = st.lists(st.lists(st.sampled_from(CELLS), max_size=5), max_size=5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    (folder / "good.jsonl").write_text(json.dumps(GOOD_ROW))
    (folder / "marked.csv").write_text("sku,property,value,verdict\nA,A,1,wrong")
    return folder


@contextmanager
def any_error_names(path):
    """Let the block pass, or raise an `InputError` with this path in its message."""
    try:
        yield
    except InputError as error:
        assert str(path) in str(error)


@given(json_values, st.integers(0, 200), st.sampled_from(["", "<think>", "x</think>", "[{", "```"]))
def test_answers(value, end, opening):
    whole = opening + json.dumps(value)
    cut_off = opening + json.dumps({"attributes": value})[:end]
    for text in (whole, cut_off):
        json_answer(text)
        for entry in [*(whole_entries(text) or ()), *salvage_entries(text)]:
            assert entry.name
            assert entry.value


@settings(max_examples=200)
@given(st.sampled_from(["x", "型号", "长度(m)", "温度", "扭矩", "公差"]) | texts, texts, texts)
def test_values(name, first, second):
    assert same_value(name, first, second) == same_value(name, second, first)
    assert same_figures(name, first, second) == same_figures(name, second, first)
    assert all(with_shared_unit(split_values(first)))


@given(st.lists(st.tuples(texts, texts), max_size=3), texts)
def test_lines_of_text(rows, value):
    grid = "\n".join(map("|".join, rows))
    product = product_of("功率,电压,Power,Model")
    for is_ruled in False, True:
        reading = reading_of(text_of(grid, is_ruled), product)
        check, places = check_on_page(Claim("功率", value, grid), reading)
        assert bool(places) == (check not in ("not_found", "unverified"))
        assert all(claim.value.strip() for claim in claims_from(product, {PAGE: reading}))


@given(json_values)
def test_json_schemas(folder, value):
    schema = folder / "schema.json"
    schema.write_text(json.dumps(value))
    with any_error_names(schema):
        Schemas(schema)


@given(changed_fields)
def test_json_lines(folder, changes):
    good = folder / "good.jsonl"
    rows = folder / "rows.jsonl"
    rows.write_text(json.dumps(GOOD_ROW | changes))
    with any_error_names(rows):
        read_products(rows)
    with any_error_names(rows):
        evaluate(Scoring(predictions=rows, gold=good))

    gold = folder / "gold.jsonl"
    gold.write_text(json.dumps(GOOD_ROW | {"reviewed_only": 1} | changes))
    with any_error_names(gold):
        evaluate(Scoring(predictions=good, gold=gold))
    with any_error_names(gold):
        import_review(folder / "marked.csv", gold)


@given(st.sampled_from(HEADERS), grids, st.sampled_from(",;\t"), st.binary(max_size=1))
def test_tables(folder, header, grid, separator, tail):
    text = header.replace(",", separator) + "\n".join(map(separator.join, grid))
    table = folder / "table.csv"
    table.write_bytes(text.encode() + tail)
    for read in (Schemas, read_products, read_gold):
        with any_error_names(table):
            read(table)
    reviewed = folder / "reviewed.jsonl"
    reviewed.unlink(missing_ok=True)
    with any_error_names(table):
        import_review(table, reviewed)


@pytest.mark.parametrize("scrap", ["1,111", ",111", "一", "a", "(", "{", '[{"a":', " ", "m/", "1."])
def test_long_repeats_end(scrap):
    """At this length, work that grows with the square would take many minutes."""
    text = "1" + scrap * (200_000 // len(scrap)) + "1"
    assert with_shared_unit(split_values(text))
    assert same_figures("x", text, text)
    assert not same_value("x", text, "1")
    assert whole_entries(text) is None
    assert whole_entries(json.dumps({"A": text}))
    salvage_entries(text)
