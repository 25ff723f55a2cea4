"""The `official` score equals the released scorer's own output, which the golden files hold."""

import json
from pathlib import Path

import pytest

from reelvec.evals.attributes import Scoring, evaluate, official
from reelvec.evals.attributes.matching import PredictionRow, read_predictions
from reelvec.extract.gold import read_gold

GOLDEN = Path(__file__).parent / "golden"
EXPECTED = json.loads((GOLDEN / "expected.json").read_bytes())
FILES = {"predictions": GOLDEN / "predictions.jsonl", "gold": GOLDEN / "gold.jsonl"}
COUNTS = ("correct", "total_pred", "recalled", "total_bench")


@pytest.fixture(scope="module")
def gold():
    return read_gold(FILES["gold"])


@pytest.fixture(scope="module")
def rows():
    return read_predictions(FILES["predictions"])


@pytest.fixture(scope="module")
def results(rows, gold):
    return list(official.match_rows(rows, gold, judge=None, cache={}))


@pytest.fixture(scope="module")
def recall_scope(rows):
    return {row.id for row in rows if not row.failed}


def comparable_lines(path):
    """Return the lines of an eval_results.jsonl, whatever their order and their stated reasons."""
    lines = path.read_text("utf-8").splitlines()
    return sorted(json.dumps(json.loads(line) | {"reason": ""}, sort_keys=True) for line in lines)


def test_the_totals():
    counts = {key: EXPECTED[key] for key in ("method_stats", "error_breakdown")}
    assert evaluate(Scoring(**FILES))["official"] == EXPECTED["totals"] | counts


def test_the_totals_when_recall_counts_only_products_with_a_result(results, gold):
    with_results = {result.item_id for result in results}
    totals = official.aggregate(results, gold, with_results)["overall"]
    assert totals == EXPECTED["totals_without_extract_flag"]


def test_the_totals_when_recall_counts_all_products(results, gold):
    totals = official.aggregate(results, gold, list(gold))["overall"]
    assert totals == EXPECTED["totals_all_gold_in_scope"]


@pytest.mark.parametrize("by", official.GROUPINGS)
def test_each_group(results, gold, recall_scope, by):
    assert official.aggregate(results, gold, recall_scope, by) == EXPECTED[f"by_{by}"]


def test_each_product(results, gold, recall_scope):
    by_product = official.aggregate(results, gold, recall_scope, "item_id")
    for item_id, expected in EXPECTED["per_item"].items():
        of_product = [result for result in results if result.item_id == item_id]
        assert official.method_counts(of_product)["method_stats"] == expected["methods"], item_id
        assert (item_id in recall_scope) == expected["in_recall_scope"], item_id
        for count in COUNTS:
            assert by_product.get(item_id, {}).get(count, 0) == expected[count], (item_id, count)


def test_the_scorers_files_are_written(tmp_path):
    evaluate(Scoring(**FILES), tmp_path)
    written_lines = comparable_lines(tmp_path / "eval_results.jsonl")
    assert written_lines == comparable_lines(GOLDEN / "expected_rows.jsonl")
    written_report = json.loads((tmp_path / "eval_report.json").read_bytes())
    assert written_report["metrics"] == {"overall": EXPECTED["totals"]}


def test_the_scorers_own_results_are_totalled():
    from_its_rows = evaluate(Scoring(**FILES, official_results=GOLDEN / "expected_rows.jsonl"))
    assert from_its_rows["official"] == evaluate(Scoring(**FILES))["official"]


def test_a_warm_cache_scores_lower_as_it_does_in_the_scorer(results, tmp_path):
    cache = tmp_path / "eval_cache.jsonl"
    cache.write_text('{"key": ["torn')
    official.append_to_cache(cache, results)
    score = evaluate(Scoring(**FILES, judge_cache=cache))["official"]
    expected = EXPECTED["second_run_with_warm_cache"]
    assert score.items() >= expected["totals"].items()
    assert score["method_stats"] == expected["method_stats"]


def test_the_scorers_verdicts_on_hard_pairs_of_values():
    _header, *lines = (GOLDEN / "value_pairs.tsv").read_text("utf-8").splitlines()
    for line in lines:
        name, gold_value, predicted, verdict, *_ = line.split("\t")
        row = PredictionRow(
            id="1",
            status="success",
            pairs=[(name, predicted)],
            schema=[name],
            gold={name: [gold_value]},
            top_category="",
            category="",
        )
        results = official.match_rows([row], gold={}, judge=None, cache={})
        is_matched = any(result.matched_bench_values for result in results)
        assert is_matched == (verdict == "same"), line
