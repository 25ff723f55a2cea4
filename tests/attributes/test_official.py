"""The golden files hold the released scorer's own output on invented products."""

import json
from pathlib import Path

import pytest

from reelvec.evals.attributes import Scoring, evaluate, official, official_files
from reelvec.evals.attributes.matching import Prediction, read_predictions
from reelvec.extract.gold import read_gold

GOLDEN = Path(__file__).parent / "golden"
EXPECTED = json.loads((GOLDEN / "expected.json").read_bytes())
FILES = {"predictions": GOLDEN / "predictions.jsonl", "gold": GOLDEN / "gold.jsonl"}
COUNTS = ("correct", "total_pred", "recalled", "total_bench")


@pytest.fixture(scope="module")
def scored():
    gold, rows = read_gold(FILES["gold"]), read_predictions(FILES["predictions"])
    results = list(official.match_rows(rows, gold, lambda *_: [], {}))
    return results, gold, {row.id for row in rows if not row.failed}


def test_totals():
    extras = {key: EXPECTED[key] for key in ("method_stats", "error_breakdown")}
    assert evaluate(Scoring(**FILES))["official"] == EXPECTED["totals"] | extras


def test_other_scopes(scored):
    results, gold, _ = scored
    with_rows = {result.item_id for result in results}
    for scope, key in ((with_rows, "without_extract_flag"), (gold, "all_gold_in_scope")):
        assert official.aggregate(results, gold, scope)["overall"] == EXPECTED[f"totals_{key}"]


@pytest.mark.parametrize("by", official.GROUPINGS)
def test_groups(scored, by):
    assert official.aggregate(*scored, by) == EXPECTED[f"by_{by}"]


def test_each_item(scored):
    results, gold, scope = scored
    found = official.aggregate(results, gold, scope, "item_id")
    for item, expected in EXPECTED["per_item"].items():
        own = [result for result in results if result.item_id == item]
        assert official.statistics(own)["method_stats"] == expected["methods"]
        assert (item in scope) == expected["in_recall_scope"]
        assert [found.get(item, {}).get(n, 0) for n in COUNTS] == [expected[n] for n in COUNTS], (
            item
        )


def test_each_row_as_written_and_read_back(tmp_path):
    report = evaluate(Scoring(**FILES), tmp_path)

    def rows(path):
        found = [json.loads(line) | {"reason": ""} for line in path.read_text("utf-8").splitlines()]
        return sorted(json.dumps(row, sort_keys=True) for row in found)

    assert rows(tmp_path / "eval_results.jsonl") == rows(GOLDEN / "expected_rows.jsonl")
    written = json.loads((tmp_path / "eval_report.json").read_bytes())
    assert written["metrics"] == {"overall": EXPECTED["totals"]}
    again = evaluate(Scoring(**FILES, official_results=GOLDEN / "expected_rows.jsonl"))
    assert again["official"] == report["official"]


def test_a_warm_cache_scores_lower_as_it_does_in_the_scorer(scored, tmp_path):
    cache = tmp_path / "eval_cache.jsonl"
    cache.write_text('{"key": ["torn')
    judged = [result for result in scored[0] if result.match_method == "llm"]
    verdicts = {(*result[3:5], tuple(sorted(result.bench_values))): [] for result in judged}
    official_files.append_to_cache(cache, verdicts)
    found, warm = (
        evaluate(Scoring(**FILES, judge_cache=cache)),
        EXPECTED["second_run_with_warm_cache"],
    )
    assert found["official"].items() >= warm["totals"].items()
    assert found["official"]["method_stats"] == warm["method_stats"]


def test_its_verdicts_on_the_hard_pairs():
    for line in (GOLDEN / "value_pairs.tsv").read_text("utf-8").splitlines()[1:]:
        name, gold, predicted, verdict, *_ = line.split("\t")
        row = Prediction("1", "success", [(name, predicted)], [name], {name: [gold]}, "", "")
        results = official.match_rows([row], {}, lambda *_: [], {})
        assert any(result.matched_bench_values for result in results) == (verdict == "same"), line
