"""Each benchmark at its smallest, on a tiny model. No test here looks at a speed.

`bench search` and `bench serve` are tested with the server, and `bench gpu` with the GPU's code.
"""

import json
import sys
from functools import partial

import numpy as np
import pytest
from PIL import Image

from reelvec.media.writing import write_video
from reelvec.models.model import EmbeddingModel
from reelvec.progress import Progress
from reelvec_bench import ceiling
from reelvec_bench.benchmarks import embed, extract, fidelity, peer_races, peers, speed, suite
from reelvec_bench.fixtures import footage, models, stills
from reelvec_bench.harness import Timing, reelvec_command
from support.clips import write_clip
from support.commands import cli, cli_json
from support.reference import EXACT

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def smallest_sizes(monkeypatch):
    for name in ("LONG_GOP", "_SHORT_CLIP", "_OTHER_CODEC", "_GIF", "_LARGE_COPY", "_EVENT"):
        monkeypatch.setattr(footage, f"{name}_SECONDS", 1)
    monkeypatch.setattr(footage, "_MINUTE_SECONDS", 4)
    monkeypatch.setattr(footage, "_SLIDE_SECONDS", 2)
    monkeypatch.setattr(footage, "_720P", (160, 90))
    monkeypatch.setattr(footage, "_1080P", (192, 108))
    monkeypatch.setattr(ceiling, "_CALLS", 1)
    monkeypatch.setattr(ceiling, "_ROWS", 8)
    monkeypatch.setattr(ceiling, "_WEIGHT_SHAPES", ceiling._WEIGHT_SHAPES[:2])
    monkeypatch.setattr(embed, "_FILE_COUNTS", (1, 2))
    monkeypatch.setattr(embed, "_VIDEO_SECONDS", (1, 2))
    monkeypatch.setattr(peers, "_LIBRARY_SIZES", (1, 2))
    monkeypatch.setattr(peers, "_QUERIES", 2)
    monkeypatch.setattr(peers, "_PHOTOS", 2)
    monkeypatch.setattr(peers, "_TEXTS", 5)
    monkeypatch.setattr(stills, "_12_MEGAPIXELS", (400, 300))
    # These make the second model the tiny one, which is exported already.
    monkeypatch.setattr(peers, "_VIT_B_32", models.TINY_VISION)
    monkeypatch.setattr(peers, "_VIT_B_32_WIDTH", models.TINY_WIDTH)


@pytest.fixture
def run(tiny, tmp_path):
    """Return a function that runs a benchmark's command once over, and returns its report."""

    def run(*words):
        options = ["--model", tiny, "--frames", 4, "--repeats", 1, "--clips", 2]
        return cli_json("bench", *words, *options, "-o", tmp_path / "report.json")

    return run


@pytest.fixture
def commands_in_process(monkeypatch):
    """Spare the `reelvec` commands that scenarios run the start of a process.

    Their memory is then not measured; the gauge has a test of its own.
    """

    def run_command(command):
        return cli(*command[len(reelvec_command()) :]).stdout

    def peak_megabytes(command, *options):
        run_command(command)
        return 1.0

    monkeypatch.setattr(suite, "run_command", run_command)
    for benchmark in (speed, embed, suite):
        monkeypatch.setattr(benchmark, "peak_megabytes", peak_megabytes)


def test_speed_is_the_default_and_is_saved_shown_and_drawn(
    tiny, videos, tmp_path, commands_in_process
):
    out = tmp_path / "report.json"
    options = ["--model", tiny, "--frames", 4, "--repeats", 2, "--batch", 1, 3]
    done = cli("bench", videos, *options, "-o", out)
    report = json.loads(out.read_text())
    assert str(tmp_path) not in out.read_text()
    assert f"the bottleneck is: {report['stages']['bottleneck']}" in done.stdout
    assert report["files"]["exact"]["lowest_cosine"] > EXACT
    one_by_one = report["images"]["backends"]["onnxruntime/cpu/fp32, batch 1"]
    assert one_by_one["calls"] == 2 * one_by_one["frames"]
    assert one_by_one["lowest_cosine"] > EXACT
    assert report["texts"]["batch 3"]["lowest_cosine"] > EXACT
    assert len(report["start"]["warm"]["seconds"]["runs"]) == 2
    assert Image.open(tmp_path / "report.png").width > 500


def test_speed_shows_what_changed_since_an_older_report(tiny, videos, tmp_path):
    impossibly_fast = {"batch 1": {"seconds": {"median": 1e-9, "runs": [1e-9]}}}
    old = tmp_path / "old.json"
    old.write_text(json.dumps({"benchmark": "speed", "texts": impossibly_fast}))
    new = tmp_path / "new.json"
    options = ["--model", tiny, "--only", "texts", "--batch", 1, "--against", old]
    done = cli("bench", videos, *options, "-o", new)
    assert "regression: texts / batch 1 / seconds" in done.stdout
    assert json.loads(new.read_text())["against"]["compared"] == 1


def test_embed_agrees_with_its_baselines(run, ffmpeg, commands_in_process):
    report = run("embed")
    assert report["throughput"]["lowest_cosine_to_script"] > EXACT
    assert report["reading"]["largest_pixel_difference"] <= 3
    assert report["search"]["same_best_hit"]
    assert len(list(embed.tables(report))) == len(embed.SCENARIOS)


def test_torchcodec_reads_the_same_pixels_of_every_codec(run, ffmpeg, monkeypatch):
    exact_mode = {"torchcodec, exact": peers.DECODER_RIVALS["torchcodec, exact"]}
    monkeypatch.setattr(peers, "DECODER_RIVALS", exact_mode)
    files = run("peers", "--only", "reading")["reading"]["files"]
    assert len(files) == 5
    for figures in files.values():
        assert figures["mean_pixel_difference"]["torchcodec, exact"] < 1


def test_a_peer_embeds_as_reelvec_does(run, ffmpeg):
    report = run("peers", "--only", "files", "texts", "fast", "--peer", "transformers")
    races = report["files"]["races"] | report["texts"]["races"]
    assert len(races) == 6
    for race in races.values():
        assert race["best_peer"] == "transformers"
        assert race["rivals"]["transformers"]["lowest_cosine"] > EXACT
    assert list(report["fast"]["rivals"]) == ["exact", "fast", "transformers"]
    assert len(list(peers.tables(report))) == 7


def test_a_peer_that_misses_the_bound_is_not_the_best():
    reference = np.eye(2)
    timings = {
        "onnxruntime, int8": Timing([1], [[1, 0], [0.1, 1]]),
        "openvino, default": Timing([2], [[1, 0], [0.01, 1]]),
        "openvino, fp32": Timing([3], reference),
    }
    assert peer_races._best_peer(timings, reference) == "openvino, default"


def test_an_exports_operations_are_torchs_less_those_of_unpooled_tokens(tiny):
    model = EmbeddingModel(tiny, Progress())
    width, inner_width = models.TOWER["hidden_size"], models.TOWER["intermediate_size"]
    spared = 2 * 16 * width * (width + 2 * inner_width)  # the last layer's, for the 16 patches
    counted = ceiling.export_operations(model)
    assert counted == model.load().frame_operations() - spared


def test_fidelity_sees_what_eight_bits_change(tiny, videos, tmp_path):
    texts = tmp_path / "texts.txt"
    texts.write_text("a red car\na blue sky\n")
    (videos / "a_red_car").mkdir()
    (videos / "a.mp4").rename(videos / "a_red_car" / "a.mp4")
    options = ["--model", tiny, "--stills", 1, "--labels", texts, "--captions", texts]
    out = tmp_path / "report.json"
    report = cli_json("bench", "fidelity", videos, *options, "--precision", "int8", "-o", out)
    [figures] = report["models"].values()
    assert "int8 for videos" in figures["backends"]
    assert figures["vectors"]["frames"]["count"] == 12
    assert 0.999 < figures["vectors"]["frames"]["lowest_cosine"] < 1
    assert figures["top10_overlap"] == 1
    assert figures["labelled_videos"] == 1
    [table] = fidelity.tables(report)
    assert len(table.rows) == 10


def test_a_peer_that_cannot_run_the_model_is_listed_with_the_cause(tiny):
    choice = peers.PeerChoice(sys.executable, ["open_clip"])
    with choice.start(peers.embedding_rivals(tiny)) as group:
        assert not group.started
        assert "ViT-B" in group.absent["open_clip"]


def test_the_presets_are_compared_on_labelled_clips_and_on_a_talk(run, tmp_path):
    write_clip(tmp_path / "clips" / "RedCar" / "a.mp4", seed=0)
    write_clip(tmp_path / "clips" / "blue_sky" / "a.mp4", seed=1)
    labels = tmp_path / "labels.txt"
    labels.write_text("red car\nBlue Sky\n")
    scenarios = ["accuracy", "talk", "scaling"]
    report = run("peers", tmp_path / "clips", "--labels", labels, "--only", *scenarios)
    assert report["accuracy"]["clips"] == 2
    assert report["talk"]["moments"] == 11
    assert list(report["scaling"]) == ["index", "re-index", "search"]
    assert len(list(peers.tables(report))) == len(scenarios)


def test_the_suite_agrees_with_its_baselines(tiny, ffmpeg, commands_in_process, monkeypatch):
    monkeypatch.setattr(suite, "_SHARED_IMAGE_SIZES", [32, 48])
    # The sharing is the same on any runtime, and torch spares each new model an export.
    monkeypatch.setattr(suite, "Suite", partial(suite.Suite, runtime="torch"))
    sizes = suite.SuiteSizes(suite._TINY_TEXT_TOWER, answers=20, few_questions=3, clips=12)
    report = json.loads(json.dumps(suite.run_suite(None, tiny, [], sizes)))
    assert report["questions"]["same_answers"]
    assert report["sharing"]["first_run"]["videos_decoded"] == 12
    assert report["sharing"]["second_run"]["frames_encoded"] == 0
    assert report["timing"]["scored_within_budget"] == {"classes": 12}
    assert len(list(suite.tables(report))) == len(suite.SCENARIOS)


def test_extract_scores_a_drawn_catalogue(tmp_path):
    options = ["--only", "ocr", "planted", "--products", 1, "--language", "en"]
    report = cli_json("bench", "extract", *options, "-o", tmp_path / "report.json")
    assert report["ocr"]["strict"]["correct"] > 10
    assert report["planted"]["claims"]["invented"] > 10


def test_the_busy_server_gets_the_requests_that_are_stated(tmp_path):
    figures = extract.keep_busy(tmp_path / "busy", slots=4, seconds=0.05, rounds=3)
    assert figures["requests"] == 12
    assert figures["most_at_once"] <= 4
    assert figures["busy"] <= 1


def test_the_scoring_sets_have_the_sizes_that_are_stated(tmp_path):
    figures = extract.time_scoring(tmp_path, scale=0.01, repeats=1)
    assert figures["x1"]["products"] == 45
    assert figures["x4"]["pairs"] == 3801


def test_feed_gives_every_rival_the_same_frames(run, videos):
    (videos / "copy.mp4").write_bytes((videos / "a.mp4").read_bytes())
    write_video(videos / "raw.h264", footage.panning(0, 8, (64, 48)), 8)
    report = run("feed", videos)
    assert report["clips"]["videos"]["files"] == 3
    races = report["clips"] | report["large"]
    assert list(races) == ["videos", "720p H.264", "1080p H.264", "720p HEVC", "1080p HEVC"]
    for race in races.values():
        frame_counts = {race[rival]["frames"] for rival in ("script", "bare", "GPU", "CPU")}
        assert frame_counts == {4 * race["files"]}
    assert report["fast"]["script_frames"] == 8
    assert report["photos"]["lowest_cosine"] > EXACT
