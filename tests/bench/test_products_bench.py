from reelvec_bench.products.busy import keep_busy
from reelvec_bench.products.scoring import time_scoring
from support.commands import cli_json


def test_the_command_scores_a_drawn_catalogue(tmp_path):
    words = ["--only", "ocr", "--only", "planted", "--products", 1, "--language", "en"]
    report = cli_json("bench", "extract", *words, "-o", tmp_path / "out.json")
    assert report["ocr"]["strict"]["correct"] > 10
    assert report["planted"]["claims"]["invented"] > 10


def test_the_timed_scenarios_do_the_work_that_they_state(tmp_path):
    busy = keep_busy(tmp_path / "busy", slots=4, seconds=0.05, rounds=3)
    assert (busy["requests"], busy["most_at_once"] <= 4, busy["busy"] <= 1) == (12, True, True)
    scoring = time_scoring(tmp_path, scale=0.01, repeats=1)
    assert (scoring["x1"]["products"], scoring["x4"]["pairs"]) == (45, 3801)
