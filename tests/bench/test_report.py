"""Reports: the published ones as tables and charts, and what changed between two."""

import json
from importlib import import_module
from pathlib import Path

import pytest
from PIL import Image

from reelvec_bench.benchmarks import peers
from reelvec_bench.report import compare_reports, draw_chart

RESULTS = Path(__file__).parents[2] / "bench" / "results"


def published(name):
    report = json.loads((RESULTS / f"{name}.json").read_text())
    return report["steps"]["bench"]["report"] if name == "gpu-check-h100" else report


def report_of(runs, cosine=1.0, cores=2):
    _, median, _ = sorted(runs)
    figures = {"seconds": {"median": median, "runs": runs}, "mean_cosine": cosine}
    return {"machine": {"cores": cores}, "a": figures}


OLD = report_of([1.0, 1.0, 1.3])


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("speed-cpu", "2,166.2"),
        ("peers-cpu", "1.48x"),
        ("feed-cpu", "5.3%"),
        ("fidelity-cpu", "620"),
        ("search-cpu", "31.6x"),
        ("serve-cpu", "18623"),
        ("extract-cpu", "99.1%"),
        # These three import torch.
        pytest.param("embed-cpu", "8.7x", marks=pytest.mark.slow),
        pytest.param("suite-cpu", "40.7x", marks=pytest.mark.slow),
        pytest.param("gpu-check-h100", "MISSES 11000", marks=pytest.mark.slow),
    ],
)
def test_a_published_report_can_be_shown_as_tables(name, cell):
    benchmark, _, _ = name.partition("-")
    tables = import_module(f"reelvec_bench.benchmarks.{benchmark}").tables(published(name))
    cells = []
    for table in tables:
        for row in table.rows:
            assert len(row) == len(table.header)
            cells += row
    assert cell in cells


def test_a_published_report_can_be_drawn(tmp_path):
    panels = list(peers.panels(published("peers-cpu")))
    assert len(panels) == 9
    draw_chart(panels[-2:], "a caption", tmp_path / "chart.png")
    assert Image.open(tmp_path / "chart.png").width > 500


def test_a_time_within_the_old_spread_has_not_changed():
    assert compare_reports(OLD, report_of([1.2, 1.4, 1.4])) == {
        "compared": 2,
        "runs_differ_in": [],
        "not_measured": [],
        "regressions": [],
        "improvements": [],
    }


def test_a_time_past_the_old_spread_is_a_regression():
    changes = compare_reports(OLD, report_of([1.4, 1.4, 1.4]))
    assert changes["regressions"] == ["a / seconds: 1 to 1.4 (+40%)"]
    assert changes["improvements"] == []


def test_a_faster_and_less_exact_run_on_another_machine_is_reported_as_all_three():
    changes = compare_reports(OLD, report_of([0.5, 0.5, 0.5], cosine=0.99, cores=4))
    assert changes["improvements"] == ["a / seconds: 1 to 0.5 (-50%)"]
    assert changes["regressions"] == ["a / mean_cosine: 1.0000 to 0.9900"]
    assert changes["runs_differ_in"] == ["machine"]


def test_a_figure_that_a_scenario_lost_is_listed():
    new = report_of([1.0, 1.0, 1.3])
    del new["a"]["mean_cosine"]
    assert compare_reports(OLD, new)["not_measured"] == ["a / mean_cosine"]
