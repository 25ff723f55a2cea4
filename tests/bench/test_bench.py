"""The benchmark's plumbing and its output checks. No test here looks at a speed."""

import json
import sys

import pytest

from reelvec_bench import scenarios
from reelvec_bench.fixtures import footage
from reelvec_bench.measure import peak_megabytes, race
from reelvec_bench.run import run_embed, summary
from reelvec_bench.settings import SCENARIOS, Settings
from support.reference import EXACT


def test_rivals_are_warmed_up_and_take_turns():
    calls = []
    timings = race({name: lambda name=name: calls.append(name) for name in "ab"}, repeats=2)
    assert "".join(calls) == "ababba"
    assert len(timings["a"].seconds) == 2


def test_the_memory_gauge_counts_children():
    child = "import time; data = b'x' * 300_000_000; time.sleep(1)"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    assert peak_megabytes([sys.executable, "-c", parent]) > 300


def test_every_scenario_runs_and_agrees_with_its_baseline(tiny, ffmpeg, monkeypatch):
    monkeypatch.setattr(footage, "LONG_GOP_SECONDS", 2)
    monkeypatch.setattr(scenarios, "_FEW_FILES", 2)
    monkeypatch.setattr(scenarios, "_LONG_SECONDS", 40)
    report = json.loads(json.dumps(run_embed(Settings([], 2, 1, tiny, 4, "auto"), SCENARIOS)))
    assert report["throughput"]["lowest_cosine_to_script"] > EXACT
    assert report["reading"]["largest_pixel_difference"] <= 3
    assert report["search"]["same_best_hit"]
    assert len(list(summary(report))) == len(SCENARIOS)


def test_a_looped_clip_is_as_long_as_asked(tmp_path):
    from reelvec import read_frames
    from support.clips import write_clip

    long = footage.looped(write_clip(tmp_path / "a.mp4"), 50, tmp_path / "long.mp4")
    assert read_frames(long, 1).seconds == pytest.approx([50])


def test_the_suites_scenarios_run_and_agree_with_their_baselines(tiny, ffmpeg):
    from reelvec_bench.suite import questions, run

    tower = questions.TEXT_TOWER | {"width": 32, "heads": 2, "layers": 1}
    sizes = {"text_tower": tower, "answers": 20, "few_questions": 3, "clips": 12}
    report = json.loads(json.dumps(run.run_suite(None, tiny, [], **sizes)))
    assert report["questions"]["same_answers"]
    assert report["sharing"]["first_run"]["videos_decoded"] == 12
    assert report["sharing"]["second_run"]["frames_encoded"] == 0
    assert report["timing"]["scored_within_budget"] == {"classes": 12}
    assert len(list(run.summary(report))) == len(run.SCENARIOS)
