"""The commands, run from end to end with a tiny random model."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from pyarrow import parquet

from reelvec_bench.fixtures.footage import distinct_copies
from support.clips import write_clip
from support.commands import REELVEC, cli, cli_json


@pytest.fixture(scope="module")
def library(tiny, tmp_path_factory):
    """A folder with the clips a.mp4, b.mp4 and c.mp4, and their store. Tests only read it."""
    folder = tmp_path_factory.mktemp("library")
    for seed, name in enumerate("abc"):
        write_clip(folder / f"{name}.mp4", seed)
    cli("index", folder, "--store", folder / "store", "--model", tiny, "--frames", 2)
    return folder


@pytest.fixture
def store(library):
    return library / "store"


def test_index_reports_what_it_added_and_what_failed(tiny, videos, tmp_path):
    (videos / "empty.mp4").touch()
    (videos / "._a.mp4").write_text("a resource fork")
    options = ("--store", tmp_path / "store", "--model", tiny, "--frames", 2)
    assert cli_json("index", videos, *options, status=3) == {
        "added": 3,
        "unchanged": 0,
        "removed": 0,
        "frames_encoded": 6,
        "failed": [{"path": str(videos / "empty.mp4"), "reason": "the file is empty"}],
    }


def test_prune_needs_no_path(engine, videos):
    engine.index(videos)
    (videos / "c.mp4").unlink()
    assert cli_json("index", "--prune", "--store", engine.store)["removed"] == 1


def test_search_gives_each_files_path_score_and_time(store):
    hits = cli_json("search", "word " * 5000, "--store", store, "-k", 50)
    assert len(hits) == 3
    for hit in hits:
        assert list(hit) == ["path", "score", "seconds", "start_seconds", "end_seconds"]


def test_search_by_example_finds_the_example(library, store):
    done = cli("search", "--like", library / "b.mp4", "--store", store, "-k", 1)
    assert done.stdout.endswith("b.mp4\n")


def test_search_refuses_an_unknown_key(store):
    done = cli("search", "a", "--store", store, "--where", "typo=1", status=2)
    assert "key 'typo'" in done.stderr


def test_search_says_why_it_found_nothing(store):
    done = cli("search", "a", "--store", store, "--prefix", "/nowhere/")
    assert "no file passes" in done.stderr


def test_odd_file_names_stay_text(engine, tmp_path):
    names = ["[bold]x\x1b[2J\n.mp4", "caf\udce9 视频.mp4"]
    for seed, name in enumerate(names):
        write_clip(tmp_path / "odd/clip.mp4", seed).rename(tmp_path / "odd" / name)
    engine.index(tmp_path / "odd")
    hits = cli_json("search", "dog", "--store", engine.store)
    assert sorted(Path(hit["path"]).name for hit in hits) == names
    text = cli("search", "dog", "--store", engine.store).stdout
    assert r"[bold]x\x1b[2J\n.mp4" in text
    assert r"caf\udce9 视频.mp4" in text


def test_store_info(store):
    info = cli_json("store", "info", "--store", store)
    assert info["files"] == 3
    assert info["frames"] == 2
    assert info["backends"] == ["openvino/cpu/fp32"]


def test_store_verify(store):
    assert cli_json("store", "verify", "--store", store) == {"ok": True, "problems": []}


def test_classify_ranks_labels_for_each_file_that_it_can_read(tiny, videos, tmp_path):
    (tmp_path / "labels.txt").write_text("1 Archery\n2 HorseRace\n3 Swing\n")
    options = ("--labels", tmp_path / "labels.txt", "--model", tiny, "-k", 2)
    rows = cli_json("classify", videos, "gone.mp4", *options, "--template", "a {}", status=3)
    assert [Path(row["path"]).name for row in rows] == ["a.mp4", "b.mp4", "c.mp4"]
    first, second = rows[0]["labels"]
    assert first["score"] >= second["score"]
    assert {first["label"], second["label"]} < {"Archery", "HorseRace", "Swing"}


def test_embed_writes_the_same_vectors_as_npz_and_as_parquet(tiny, videos, tmp_path):
    for name in ("out.npz", "new/out.parquet"):
        assert cli_json("embed", videos, "-o", tmp_path / name, "--model", tiny)["embedded"] == 3
    arrays = np.load(tmp_path / "out.npz")
    table = parquet.read_table(tmp_path / "new/out.parquet")
    paths = sorted(map(str, videos.iterdir()))
    assert arrays["paths"].tolist() == paths
    assert table["path"].to_pylist() == paths
    assert np.array_equal(arrays["vectors"], table["vector"].to_pylist())


def test_embed_with_no_vectors_leaves_an_earlier_file_alone(tiny, tmp_path):
    out = tmp_path / "out.npz"
    out.write_text("an earlier result")
    cli("embed", "gone.mp4", "-o", out, "--model", tiny, status=3)
    assert out.read_text() == "an earlier result"


@pytest.mark.slow
def test_ctrl_c_in_embed_keeps_the_finished_part_apart(tiny, tmp_path):
    clip_count = 3000
    videos = distinct_copies(write_clip(tmp_path / "clip.mp4"), clip_count, tmp_path / "videos")
    out = tmp_path / "out.npz"
    out.write_text("an earlier, whole result")
    with psutil.Popen([*REELVEC, "embed", videos, "-o", out, "--model", tiny]) as run:
        while sum(decoder.cpu_times().user for decoder in run.children()) < 2.5:
            assert run.poll() is None
            time.sleep(0.05)
        run.send_signal(signal.SIGINT)
        assert run.wait(60) == 130
    assert out.read_text() == "an earlier, whole result"
    assert 0 < len(np.load(tmp_path / "out.partial.npz")["paths"]) < clip_count


def check_is_one_line_error(done, message):
    [line] = done.stderr.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert not done.stdout


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("search dog --store S", 1, "there is no store"),
        ("store info --store S", 1, "there is no store"),
        ("index videos --store S --frames 0", 2, "1 to 1024"),
        ("embed videos --store typo -o a.npz", 1, "there is no store"),
        ("index videos --store S --device cuda", 1, "CUDA"),
        ("index videos --store videos/a.mp4 --model TINY", 1, "not a folder"),
        ("embed videos -o out.csv", 2, ".npz or .parquet"),
        ("classify videos --labels gone.txt", 2, "gone.txt: No such file"),
    ],
)
def test_an_error_is_one_line_and_makes_no_store(tiny, videos, tmp_path, line, status, message):
    done = cli(*line.replace("TINY", tiny).split(), status=status, cwd=tmp_path)
    check_is_one_line_error(done, message)
    assert not (tmp_path / "S").exists()


@pytest.mark.parametrize(
    ("model", "message"),
    [("nonsense", "unknown model 'nonsense'"), ("no-such/model", "unknown or unreachable model")],
)
def test_an_unknown_model_is_one_line_and_makes_no_store(videos, tmp_path, model, message):
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}  # read at import, so it takes a new process
    done = cli("index", videos, "--store", tmp_path / "S", "--model", model, status=1, env=offline)
    check_is_one_line_error(done, message)
    assert not (tmp_path / "S").exists()


@pytest.mark.slow
def test_export_gives_files_that_run_on_their_own(tiny, tmp_path):
    from reelvec.runtimes.exports import OnnxSession

    # With no -P, in the repository's root, where the folder kernels/ could shadow a package.
    command = [sys.executable, "-m", "reelvec", "export", "--model", tiny, "--force"]
    subprocess.run([*command, "-o", tmp_path / "out"], check=True, cwd=Path(__file__).parents[2])
    image_tower = OnnxSession(tmp_path / "out/image.onnx")
    assert image_tower(np.zeros((3, 32, 32, 3), np.uint8)).shape == (3, 24)
    text_tower = OnnxSession(tmp_path / "out/text.onnx")
    assert text_tower(np.zeros((3, 77), np.int64)).shape == (3, 24)


@pytest.mark.slow
def test_doctor_names_the_backends():
    report = cli_json("doctor")
    assert report["plan"]["runtime"]["name"] == "openvino"
    assert report["problems"] == []


def test_the_demo_searches_a_users_own_folder_and_leaves_it_alone(tiny, videos):
    result = cli_json("demo", videos, "--model", tiny, "--query", "a dog")
    assert result["index"]["added"] == 3
    assert len(result["searches"]) == 1
    assert len(list(videos.iterdir())) == 3
