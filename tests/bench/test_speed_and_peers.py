"""`reelvec bench` and `bench peers` on a tiny model. No test here looks at a speed."""

import json
import subprocess
import sys

import pytest
from PIL import Image

from reelvec import InputError
from reelvec_bench import against, charts, slides
from reelvec_bench.fixtures import footage
from reelvec_bench.fixtures import models as tiny
from reelvec_bench.peers import report, run, scaling
from reelvec_bench.settings import Settings
from support.clips import write_clip
from support.reference import EXACT

VIT = tiny.TINY_VISION


def bench(*words):
    command = [sys.executable, "-P", "-m", "reelvec", "bench", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_default_benchmark_saves_draws_and_compares(tiny, videos, tmp_path):
    given = videos, "--model", tiny, "--frames", 4, "--repeats", 2, "--batch", 1, "--batch", 3
    done = bench(*given, "-o", tmp_path / "old.json")
    assert done.returncode == 0, done.stderr
    old = json.loads((tmp_path / "old.json").read_text())
    assert str(tmp_path) not in json.dumps(old)
    assert "the bottleneck is: " + old["stages"]["bottleneck"] in done.stdout
    assert old["files"]["exact"]["lowest_cosine"] > EXACT
    alone = old["images"]["backends"]["onnxruntime/cpu/fp32, batch 1"]
    assert (alone["calls"], alone["lowest_cosine"] > EXACT) == (2 * alone["frames"], True)
    assert old["texts"]["batch 3"]["lowest_cosine"] > EXACT
    assert Image.open(tmp_path / "old.png").width > 500

    old["texts"]["batch 1"]["seconds"] = {"median": 1e-9, "runs": [1e-9]}
    (tmp_path / "old.json").write_text(json.dumps(old))
    new = tmp_path / "new.json"
    done = bench(*given, "--only", "texts", "--against", tmp_path / "old.json", "-o", new)
    assert "regression: texts / batch 1 / seconds" in done.stdout


def test_wrong_usage_is_refused_before_anything_is_measured(tmp_path):
    (other := tmp_path / "other.json").write_text("[]")
    done = bench("--against", other, "-o", tmp_path / "a.json")
    assert (done.returncode, "was not saved by" in done.stderr) == (2, True)
    with pytest.raises(InputError, match="unknown peer 'x'"):
        run.run_peers(Settings([], 1, 1, "none", 4, "auto"), [], run.Rivals("python", ["x"]), [])


def test_only_a_change_past_the_spread_counts():
    def saved(runs, cosine=1.0, cores=2):
        timing = {"median": sorted(runs)[1], "runs": runs}
        return {"machine": {"cores": cores}, "a": {"seconds": timing, "mean_cosine": cosine}}

    def changes(*new):
        result = against.compare(saved([1.0, 1.0, 1.3]), saved(*new))
        return len(result["regressions"]), len(result["improvements"]), result["runs_differ_in"]

    assert changes([1.2, 1.4, 1.4]) == (0, 0, [])
    assert changes([1.4, 1.4, 1.4]) == (1, 0, [])
    assert changes([0.5, 0.5, 0.5], 0.99, 4) == (1, 1, ["machine"])


def test_the_peers_run_and_agree_with_reelvec(tiny, ffmpeg, tmp_path, monkeypatch):
    for name in ("LONG_GOP_SECONDS", "OTHER_SECONDS", "LARGE_SECONDS"):
        monkeypatch.setattr(footage, name, 1)
    monkeypatch.setattr(slides, "SLIDE_SECONDS", 6)
    monkeypatch.setattr(scaling, "FEW_FILES", 2)
    monkeypatch.setattr(run, "VIT_B_32", VIT)
    for seed, name in enumerate(("RedCar", "blue_sky")):
        write_clip(tmp_path / "clips" / name / "a.mp4", seed)
    settings = Settings([str(tmp_path / "clips")], 2, 1, tiny, 4, "auto")
    rivals = run.Rivals(sys.executable, ["torchcodec", "transformers", "open_clip"])
    saved = json.loads(json.dumps(run.run_peers(settings, [], rivals, ["red car", "Blue Sky"])))
    for kind in saved["reading"]["files"].values():
        assert kind["mean_pixel_difference"]["torchcodec, exact"] < 1
    assert len(saved["files"]["races"]) == 4
    for race in saved["files"]["races"].values():
        assert race["rivals"]["transformers"]["lowest_cosine"] > EXACT
    assert "ViT-B" in saved["files"]["absent"]["open_clip"]
    assert (saved["accuracy"]["clips"], saved["talk"]["moments"]) == (2, 11)
    assert len(list(report.tables(saved))) == 9
    charts.draw(list(report.panels(saved)), "", tmp_path / "chart.png")
    assert Image.open(tmp_path / "chart.png").width > 500
