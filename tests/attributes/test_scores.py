"""The strict and paper scores, the judge, and the report."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reelvec import InputError
from reelvec.evals.attributes import Scoring, evaluate
from reelvec.evals.attributes.paper import paper_matches
from reelvec.evals.attributes.strict import strict_matches
from reelvec.evals.statistics import share_interval
from reelvec.extract import Model, same_value
from reelvec.extract.corrections import import_review
from reelvec_bench.fixtures.facts import write_scoring_set
from reelvec_bench.fixtures.servers import MockResponse, MockServer
from support.commands import cli, cli_json

GOLDEN = Path(__file__).parent / "golden"


def write(folder, gold, predicted, name="p.jsonl"):
    """A prediction of None is a failed product."""
    lines = [{"item_id": item, "cpv_results": values} for item, values in gold.items()]
    rows = [
        {"item_id": item, "cpv_schema": list(gold.get(item, ())), "prediction_cpv_results": own}
        | {"status": "failed" if own is None else "success"}
        for item, own in predicted.items()
    ]
    for file, own in (("g.jsonl", lines), (name, rows)):
        (folder / file).write_text("\n".join(map(json.dumps, own)))
    return {"predictions": folder / name, "gold": folder / "g.jsonl"}


def counts(report, way):
    keys = (
        ("correct", "total_pred", "total_bench")
        if way == "official"
        else ("correct", "predicted", "gold")
    )
    return tuple(report[way][key] for key in keys)


def test_the_three_scores_side_by_side(tmp_path):
    gold = {"厚度": ["1.5mm"], "重量": ["0.5kg"], "电压": ["220V"], "转速": ["12,000r/min"]}
    said = {"厚度": "15mm", "重量": "500克", "电压": "220V,220V", "转速": "12,000rpm", "颜色": "红"}
    files = write(tmp_path, {"a": gold, "b": gold, "c": gold}, {"a": said, "b": None})
    report = evaluate(Scoring(**files))
    assert counts(report, "strict") == (3, 6, 12)
    assert counts(report, "paper") == (4, 6, 12)  # 15mm too
    assert counts(report, "official") == (3, 7, 4)
    assert report["by"]["property"]["厚度"]["correct"] == 0
    assert report["errors"] == {
        "wrong_number": 1, "repeated_value": 1, "extra_property": 1,
        "missing_value": 1, "product_failed": 4, "product_not_predicted": 4,
    }  # fmt: skip
    assert counts(evaluate(Scoring(**files, only_predicted=True)), "strict") == (3, 6, 8)


@pytest.mark.parametrize(
    ("gold", "said", "right", "pieces"),
    [(["100", "200"], "100,200", 2, 2), (["100200"], "100,200", 1, 1), (["200kg"], "1,200kg", 0, 1),
     (["100", "200", "300"], "100,200,400", 2, 3), (["6A", "10A", "16A"], "6,10,16A", 3, 3),
     (["6A", "10A"], "6,10A", 2, 2), (["5kg"], "1,5kg", 0, 1),
     (["a, b"], "A,B", 1, 1), (["1P", "2P"], ["1P，2P"], 2, 2), (["0"], 0, 1, 1)],
)  # fmt: skip
def test_commas(tmp_path, gold, said, right, pieces):
    report = evaluate(Scoring(**write(tmp_path, {"a": {"x": gold}}, {"a": {"x": said}})))
    assert counts(report, "strict")[:2] == (right, pieces)


@pytest.mark.parametrize(
    ("piece", "value", "matches"),
    [
        ("abcxy", "abcde", 0),
        ("abcx", "abcde", 1),
        ("不锈钢304", "304不锈钢", 1),
        ("1米", "1.0M", 1),
        ("/", "-", 0),
    ],
)
def test_the_papers_character_f1_must_be_above_three_fifths(piece, value, matches):
    assert paper_matches("x", [piece], [value], None) == matches


texts = st.lists(
    st.sampled_from(["1m", "100cm", "1000mm", "1mm", "10mm", "红", "0.1cm"]), max_size=6
)


@given(texts, texts)
def test_strict_matching_is_one_to_one_and_leaves_no_pair(pieces, values):
    wrong, missed = strict_matches("x", pieces, values, None)
    assert len(pieces) - len(wrong) == len(values) - len(missed)
    assert not any(same_value("x", piece, value) for piece in wrong for value in missed)
    assert len(strict_matches("x", pieces[::-1], values, None)[0]) == len(wrong)


def test_a_judge_settles_words_and_never_numbers(tmp_path):
    gold = {"a": {"材质": ["聚氨酯"], "厚度": ["2mm"], "安装": ["35mm导轨"]}}
    files = write(tmp_path, gold, {"a": {"材质": "PU", "厚度": "5cm", "安装": "35mm卡轨"}})

    def agrees(request):
        case = json.loads(request.text.splitlines()[-1])
        return MockResponse(json.dumps({"matched_bench_values": case["gold"]}))

    with MockServer(agrees) as server:
        scoring = Scoring(**files, judge=Model("yes", server.url), judge_cache=tmp_path / "c.jsonl")
        report = evaluate(scoring)
        assert [report[way]["correct"] for way in ("strict", "paper", "official")] == [2, 3, 3]
        assert evaluate(scoring)["official"]["method_stats"] == {"cache": 3}
        assert len(server.requests) == 3
        server.answer = lambda _: MockResponse("Who can say?")
        words = ["eval", "attributes", files["predictions"], "--gold", files["gold"]]
        report = cli_json(*words, "--judge", "vague", "--url", server.url, status=3)
        assert (report["strict"]["correct"], report["official"]["method_stats"]) == (
            0,
            {"failed": 3},
        )


def test_breakdowns_add_up_and_intervals_count_products(tmp_path):
    predictions, gold = write_scoring_set(tmp_path / "set", 60, 1200)
    name = next(iter(json.loads(gold.read_bytes().splitlines()[0])["cpv_results"]))
    (labels := tmp_path / "subtypes.csv").write_text(f"property,subtype\n{name},visual", "utf-8")
    report = evaluate(Scoring(predictions=predictions, gold=gold, subtypes=labels))
    assert set(report["by"]["subtype"]) == {"visual", "unlabelled"}
    for groups in report["by"].values():
        for key in ("correct", "predicted", "gold"):
            assert sum(group[key] for group in groups.values()) == report["strict"][key]
    products = report["by"]["leaf_category"].items()  # one product in each
    hits = [(n < own["correct"], item) for item, own in products for n in range(own["gold"])]
    plain = share_interval(*zip(*hits, strict=True))
    assert report["strict"]["intervals"]["recall"] == pytest.approx(plain, abs=2e-4)


def test_two_runs_are_compared_product_by_product(tmp_path):
    gold = {f"<b>{n}": {"$x$": ["1"], "y": ["2"]} for n in range(20)}
    worse = write(tmp_path, gold, {item: {"$x$": "1", "y": "<i>"} for item in gold}, "worse.jsonl")
    files = write(tmp_path, gold, {item: {"$x$": "1", "y": "2"} for item in gold})
    words = ["eval", "attributes", worse["predictions"], "--gold", files["gold"]]
    words += ["--against", files["predictions"], "-o", tmp_path / "report"]
    assert cli_json(*words)["against"]["lead"]["recall"] == {
        "difference": -0.5,
        "interval": [-0.5] * 2,
    }
    assert "-100.0" in cli(*words, "--by", "property", "--by", "error").stdout
    page = (tmp_path / "report/scores.html").read_text("utf-8")
    assert (page.count("data:image/svg"), "<b>" in page, "<i>" in page) == (3, False, False)


def test_files_that_cannot_be_scored(tmp_path):
    files = write(tmp_path, {"a": {"x": ["1"]}}, {"b": {"x": "1"}})
    with pytest.raises(InputError, match="no product of"):
        evaluate(Scoring(**files))
    with pytest.raises(InputError, match=r"p\.jsonl: line 1: it has no `cpv_results`"):
        evaluate(Scoring(predictions=files["gold"], gold=files["predictions"]))
    (tmp_path / "eval_results.jsonl").write_text("the scorer's own")
    with pytest.raises(InputError, match="not our report"):
        evaluate(Scoring(**files), tmp_path)
    files["predictions"].write_text('\n{"item_id": "a", "predic')
    with pytest.raises(InputError, match="line 2 is not a JSON object"):
        evaluate(Scoring(**files))


def test_the_command_on_the_golden_files():
    words = [GOLDEN / "predictions.jsonl", "--gold", GOLDEN / "gold.jsonl"]
    report = cli_json("eval", "attributes", *words)
    assert (report["official"]["f1"], report["strict"]["gold"]) == (0.6506, 254)
    assert report["strict"]["recall"] < report["official"]["recall"]


@pytest.mark.parametrize(
    ("said", "pieces"), [("500g", 1), ("0.5kg,500克", 1), ("500g,500g,500g", 2)]
)
def test_one_gold_value_in_two_spellings_counts_once(tmp_path, said, pieces):
    files = write(tmp_path, {"a": {"x": ["0.5kg", "500克"]}}, {"a": {"x": said}})
    assert counts(evaluate(Scoring(**files)), "strict") == (1, pieces, 1)


def test_a_review_grades_only_what_it_judged(tmp_path):
    """Of `a` it is known only that 1W is wrong, `c` is not shown, and nobody saw `d` or `other`."""
    said = {"a": "1W,2W", "b": "3W", "c": "4W", "d": "5W"}
    files = write(tmp_path, dict.fromkeys(("p", "other"), said), {"p": said, "other": said})
    sheet, gold = tmp_path / "sheet.csv", tmp_path / "reviewed.jsonl"
    sheet.write_text("sku,property,value,verdict\np,a,1W,wrong\np,b,3W,right\np,c,,right")
    import_review(sheet, gold)
    report = evaluate(Scoring(predictions=files["predictions"], gold=gold))
    assert [counts(report, way) for way in ("strict", "paper", "official")] == [(1, 3, 1)] * 3
