"""Whole evaluations: the three scores, the judge, the breakdowns and the report."""

import json
from pathlib import Path

import pytest

from reelvec import InputError
from reelvec.evals.attributes import Scoring, evaluate
from reelvec.evals.attributes.report import remarks
from reelvec.evals.statistics import share_interval
from reelvec.extract import Model
from reelvec.extract.corrections import import_review
from reelvec_bench.fixtures.facts import write_scoring_set
from reelvec_bench.fixtures.servers import MockResponse, MockServer
from support.commands import cli, cli_json

GOLDEN = Path(__file__).parent / "golden"
SCORES = ("strict", "paper", "official")


def write_lines(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


def write_files(folder, gold, predicted, name="run.jsonl"):
    """Write gold and a run, given each one's values by product. None is a failed product."""
    gold_lines = [{"item_id": item_id, "cpv_results": values} for item_id, values in gold.items()]
    rows = [
        {
            "item_id": item_id,
            "status": "failed" if values is None else "success",
            "cpv_schema": list(gold.get(item_id, ())),
            "prediction_cpv_results": values,
        }
        for item_id, values in predicted.items()
    ]
    return {
        "predictions": write_lines(folder / name, rows),
        "gold": write_lines(folder / "gold.jsonl", gold_lines),
    }


def score_one_property(folder, gold_values, predicted):
    files = write_files(folder, {"a": {"x": gold_values}}, {"a": {"x": predicted}})
    return evaluate(Scoring(**files))


def command_for(files):
    return ["eval", "attributes", files["predictions"], "--gold", files["gold"]]


def assert_counts(report, score_name, *, correct, predicted, gold):
    score = report[score_name]
    is_official = score_name == "official"
    assert score["correct"] == correct
    assert score["total_pred" if is_official else "predicted"] == predicted
    assert score["total_bench" if is_official else "gold"] == gold


@pytest.fixture
def mixed_run(tmp_path):
    """Three products: `a` has right and wrong values, `b` failed, and `c` has no row."""
    gold = {"厚度": ["1.5mm"], "重量": ["0.5kg"], "电压": ["220V"], "转速": ["12,000r/min"]}
    said = {"厚度": "15mm", "重量": "500克", "电压": "220V,220V", "转速": "12,000rpm", "颜色": "红"}
    return write_files(tmp_path, dict.fromkeys("abc", gold), {"a": said, "b": None})


def test_the_three_scores_side_by_side(mixed_run):
    report = evaluate(Scoring(**mixed_run))
    assert_counts(report, "strict", correct=3, predicted=6, gold=12)
    assert_counts(report, "paper", correct=4, predicted=6, gold=12)  # 15mm too
    assert_counts(report, "official", correct=3, predicted=7, gold=4)
    assert report["by"]["property"]["厚度"]["correct"] == 0


def test_errors_are_counted_by_type(mixed_run):
    assert evaluate(Scoring(**mixed_run))["errors"] == {
        "wrong_number": 1,
        "repeated_value": 1,
        "extra_property": 1,
        "missing_value": 1,
        "product_failed": 4,
        "product_not_predicted": 4,
    }


def test_the_list_of_mistakes_has_each_miss_too(mixed_run, tmp_path):
    report = evaluate(Scoring(**mixed_run), tmp_path / "report")
    lines = list(map(json.loads, (tmp_path / "report/mistakes.jsonl").read_bytes().splitlines()))
    misses = [line for line in lines if line["predicted"] is None]
    assert len(misses) == report["strict"]["gold"] - report["strict"]["correct"]
    assert [line for line in lines if line["property_name"] == "厚度"] == [
        {"item_id": item, "property_name": "厚度", "error": error, "predicted": said}
        | {"gold": ["1.5mm"]}
        for item, error, said in [
            ("a", "wrong_number", "15mm"),
            ("a", "missing_value", None),
            ("b", "product_failed", None),
            ("c", "product_not_predicted", None),
        ]
    ]
    assert "reviewed" not in " ".join(remarks(report))


def test_only_predicted_leaves_out_a_product_with_no_row_but_not_a_failed_one(mixed_run):
    report = evaluate(Scoring(**mixed_run, only_predicted=True))
    assert_counts(report, "strict", correct=3, predicted=6, gold=8)


@pytest.mark.parametrize(
    ("gold", "predicted", "correct_count", "predicted_count"),
    [
        (["100", "200"], "100,200", 2, 2),
        (["100200"], "100,200", 1, 1),
        (["200kg"], "1,200kg", 0, 1),
        (["100", "200", "300"], "100,200,400", 2, 3),
        (["6A", "10A", "16A"], "6,10,16A", 3, 3),
        (["6A", "10A"], "6,10A", 2, 2),
        (["5kg"], "1,5kg", 0, 1),
        (["a, b"], "A,B", 1, 1),
        (["1P", "2P"], ["1P，2P"], 2, 2),
        (["0"], 0, 1, 1),
    ],
)
def test_the_gold_decides_whether_a_comma_makes_a_list(
    tmp_path, gold, predicted, correct_count, predicted_count
):
    score = score_one_property(tmp_path, gold, predicted)["strict"]
    assert score["correct"] == correct_count
    assert score["predicted"] == predicted_count


@pytest.mark.parametrize(
    ("predicted", "predicted_count"), [("500g", 1), ("0.5kg,500克", 1), ("500g,500g,500g", 2)]
)
def test_one_gold_value_in_two_spellings_counts_once(tmp_path, predicted, predicted_count):
    report = score_one_property(tmp_path, ["0.5kg", "500克"], predicted)
    assert_counts(report, "strict", correct=1, predicted=predicted_count, gold=1)


def test_a_review_grades_only_what_it_judged(tmp_path):
    """Of `a` it is known only that 1W is wrong, `c` is not shown, and nobody saw `d` or `other`."""
    values = {"a": "1W,2W", "b": "3W", "c": "4W", "d": "5W"}
    products = {"p": values, "other": values}
    predictions = write_files(tmp_path, products, products)["predictions"]
    sheet = tmp_path / "sheet.csv"
    sheet.write_text("sku,property,value,verdict\np,a,1W,wrong\np,b,3W,right\np,c,,right")
    import_review(sheet, tmp_path / "reviewed.jsonl")
    report = evaluate(Scoring(predictions=predictions, gold=tmp_path / "reviewed.jsonl"))
    for score_name in SCORES:
        assert_counts(report, score_name, correct=1, predicted=3, gold=1)
    assert report["products"]["reviewed_only"] == 1
    assert "recall covers only what was reviewed" in " ".join(remarks(report))


@pytest.fixture
def run_for_a_judge(tmp_path):
    """Two values that are synonyms of the gold, and one with another number."""
    gold = {"材质": ["聚氨酯"], "厚度": ["2mm"], "安装": ["35mm导轨"]}
    predicted = {"材质": "PU", "厚度": "5cm", "安装": "35mm卡轨"}
    return write_files(tmp_path, {"a": gold}, {"a": predicted})


def test_a_judge_settles_words_and_never_numbers_and_is_asked_once(run_for_a_judge, tmp_path):
    def always_agree(request):
        case = json.loads(request.text.splitlines()[-1])
        return MockResponse(json.dumps({"matched_bench_values": case["gold"]}))

    with MockServer(always_agree) as server:
        judge = Model("yes", server.url)
        scoring = Scoring(**run_for_a_judge, judge=judge, judge_cache=tmp_path / "cache.jsonl")
        report = evaluate(scoring)
        assert report["strict"]["correct"] == 2
        assert report["paper"]["correct"] == 3
        assert report["official"]["correct"] == 3

        assert evaluate(scoring)["official"]["method_stats"] == {"cache": 3}
        assert len(server.requests) == 3


def test_a_value_that_the_judge_fails_on_is_wrong(run_for_a_judge):
    with MockServer(lambda _: MockResponse("Who can say?")) as server:
        judge = ["--judge", "vague", "--url", server.url]
        report = cli_json(*command_for(run_for_a_judge), *judge, status=3)
    assert report["strict"]["correct"] == 0
    assert report["official"]["method_stats"] == {"failed": 3}


@pytest.fixture(scope="module")
def large_report(tmp_path_factory):
    """The report on 60 products, each in a leaf category of its own."""
    folder = tmp_path_factory.mktemp("scoring")
    predictions, gold = write_scoring_set(folder / "set", 60, 1200)
    first_product = json.loads(gold.read_bytes().splitlines()[0])
    some_property = next(iter(first_product["cpv_results"]))
    subtypes = folder / "subtypes.csv"
    subtypes.write_text(f"property,subtype\n{some_property},visual", "utf-8")
    return evaluate(Scoring(predictions=predictions, gold=gold, subtypes=subtypes))


def test_properties_with_no_subtype_are_a_group(large_report):
    assert set(large_report["by"]["subtype"]) == {"visual", "unlabelled"}


def test_each_breakdown_adds_up_to_the_total(large_report):
    for groups in large_report["by"].values():
        for count in ("correct", "predicted", "gold"):
            assert sum(group[count] for group in groups.values()) == large_report["strict"][count]


def test_intervals_count_products(large_report):
    hits = []
    products = []
    for product, score in large_report["by"]["leaf_category"].items():
        for value_number in range(score["gold"]):
            hits.append(value_number < score["correct"])
            products.append(product)
    expected = pytest.approx(share_interval(hits, products), abs=5e-5)  # to four places
    assert large_report["strict"]["intervals"]["recall"] == expected


@pytest.fixture
def comparison_command(tmp_path):
    """The command that compares a run that gets `y` wrong with one that gets all right.

    Its names and values hold markup of HTML and of matplotlib.
    """
    gold = {f"<b>{number}": {"$x$": ["1"], "y": ["2"]} for number in range(20)}
    worse = write_files(tmp_path, gold, {item: {"$x$": "1", "y": "<i>"} for item in gold})
    better = write_files(
        tmp_path, gold, {item: {"$x$": "1", "y": "2"} for item in gold}, "other.jsonl"
    )
    return [*command_for(worse), "--against", better["predictions"]]


def test_two_runs_are_compared_product_by_product(comparison_command):
    lead = cli_json(*comparison_command)["against"]["lead"]
    assert lead["recall"] == {"difference": -0.5, "interval": [-0.5, -0.5]}
    assert "-100.0" in cli(*comparison_command, "--by", "property", "--by", "error").stdout


def test_the_page_has_plots_and_shows_markup_as_text(comparison_command, tmp_path):
    cli(*comparison_command, "-o", tmp_path / "report")
    page = (tmp_path / "report/scores.html").read_text("utf-8")
    assert page.count("data:image/svg") == 3
    assert "<b>" not in page
    assert "<i>" not in page


def test_a_group_that_the_other_run_lacks_is_plotted(tmp_path):
    """Only this run predicts `extra`, which has no subtype."""
    gold = {"a": {"x": ["1"]}}
    files = write_files(tmp_path, gold, {"a": {"x": "1", "extra": "2"}})
    other = write_files(tmp_path, gold, {"a": {"x": "1"}}, "other.jsonl")["predictions"]
    subtypes = tmp_path / "subtypes.csv"
    subtypes.write_text("property,subtype\nx,number")
    report = evaluate(Scoring(**files, against=other, subtypes=subtypes), tmp_path / "report")
    assert "unlabelled" in report["by"]["subtype"]
    assert "unlabelled" not in report["against"]["by"]["subtype"]
    assert "by subtype" in (tmp_path / "report/scores.html").read_text("utf-8")


def test_a_run_with_none_of_the_golds_products_is_refused(tmp_path):
    files = write_files(tmp_path, {"a": {"x": ["1"]}}, {"b": {"x": "1"}})
    with pytest.raises(InputError, match="no product of"):
        evaluate(Scoring(**files))


def test_swapped_files_are_refused(mixed_run):
    with pytest.raises(InputError, match=r"run\.jsonl: line 1: it has no `cpv_results`"):
        evaluate(Scoring(predictions=mixed_run["gold"], gold=mixed_run["predictions"]))


def test_a_torn_line_is_named(mixed_run):
    mixed_run["predictions"].write_text('\n{"item_id": "a", "predic')
    with pytest.raises(InputError, match="line 2 is not a JSON object"):
        evaluate(Scoring(**mixed_run))


@pytest.mark.parametrize("copy", ["a text", [7]])
def test_a_malformed_copy_of_the_gold_is_named(mixed_run, copy):
    row = {"item_id": "a", "prediction_cpv_results": [], "benchmark_cpv_results": copy}
    mixed_run["predictions"].write_text(json.dumps(row))
    with pytest.raises(InputError, match=r"run\.jsonl: line 1"):
        evaluate(Scoring(**mixed_run))


def test_the_released_scorers_own_files_are_not_replaced(mixed_run, tmp_path):
    (tmp_path / "eval_results.jsonl").write_text("the scorer's own")
    with pytest.raises(InputError, match="not our report"):
        evaluate(Scoring(**mixed_run), tmp_path)


def test_the_command_on_the_golden_files():
    files = {"predictions": GOLDEN / "predictions.jsonl", "gold": GOLDEN / "gold.jsonl"}
    report = cli_json(*command_for(files))
    assert report["official"]["f1"] == 0.6506
    assert report["strict"]["gold"] == 254
    assert report["strict"]["recall"] < report["official"]["recall"]
