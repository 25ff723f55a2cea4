import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from pyarrow import parquet

from support.clips import write_clip
from support.commands import REELVEC, cli, cli_json


def test_index_search_and_store_commands(tiny, videos, tmp_path):
    (videos / "empty.mp4").touch()
    (videos / "._a.mp4").write_text("a resource fork")
    store = ("--store", tmp_path / "store")
    report = cli_json("index", videos, *store, "--model", tiny, "--frames", 2, status=3)
    failed = [{"path": str(videos / "empty.mp4"), "reason": "the file is empty"}]
    assert report == dict(added=3, unchanged=0, removed=0, frames_encoded=6, failed=failed)  # noqa: C408
    hits = cli_json("search", "word " * 5000, *store, "-k", 50)
    assert [list(hit) for hit in hits] == [["path", "score", "seconds"]] * 3
    assert cli("search", "--like", videos / "b.mp4", *store, "-k", 1).stdout.endswith("b.mp4\n")
    info = cli_json("store", "info", *store)
    assert (info["files"], info["frames"], info["backends"]) == (3, 2, ["openvino/cpu/fp32"])
    assert cli_json("store", "verify", *store) == {"ok": True, "problems": []}
    assert "key 'typo'" in cli("search", "a", *store, "--where", "typo=1", status=2).stderr
    assert "no file passes" in cli("search", "a", *store, "--prefix", "/nowhere/").stderr
    (videos / "c.mp4").unlink()
    assert cli_json("index", "--prune", *store)["removed"] == 1


def test_classify(tiny, videos, tmp_path):
    (tmp_path / "labels.txt").write_text("1 Archery\n2 HorseRace\n3 Swing\n")
    options = ("--labels", tmp_path / "labels.txt", "--model", tiny, "-k", 2)
    rows = cli_json("classify", videos, "gone.mp4", *options, "--template", "a {}", status=3)
    assert [Path(row["path"]).name for row in rows] == ["a.mp4", "b.mp4", "c.mp4"]
    first, second = rows[0]["labels"]
    assert first["score"] >= second["score"]
    assert {first["label"], second["label"]} < {"Archery", "HorseRace", "Swing"}


def test_embed_writes_npz_and_parquet_and_never_an_empty_file(tiny, videos, tmp_path):
    for name in ("out.npz", "new/out.parquet"):
        assert cli_json("embed", videos, "-o", tmp_path / name, "--model", tiny)["embedded"] == 3
    cli("embed", "gone.mp4", "-o", tmp_path / "out.npz", "--model", tiny, status=3)
    arrays, table = np.load(tmp_path / "out.npz"), parquet.read_table(tmp_path / "new/out.parquet")
    assert (
        arrays["paths"].tolist() == table["path"].to_pylist() == sorted(map(str, videos.iterdir()))
    )
    assert np.array_equal(arrays["vectors"], table["vector"].to_pylist())


def test_ctrl_c_in_embed_keeps_the_finished_part_apart(tiny, tmp_path):
    import psutil

    from reelvec_bench.fixtures.footage import distinct_copies

    videos = distinct_copies(write_clip(tmp_path / "clip.mp4"), 3000, tmp_path / "videos")
    (tmp_path / "out.npz").write_text("an earlier, whole result")
    with psutil.Popen(
        [*REELVEC, "embed", videos, "-o", tmp_path / "out.npz", "--model", tiny]
    ) as run:
        while sum(child.cpu_times().user for child in run.children()) < 2.5:
            assert run.poll() is None
            time.sleep(0.05)
        run.send_signal(signal.SIGINT)
        assert run.wait(60) == 130
    assert (tmp_path / "out.npz").read_text() == "an earlier, whole result"
    assert 0 < len(np.load(tmp_path / "out.partial.npz")["paths"]) < 3000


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


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("search dog --store S", 1, "there is no store"),
        ("store info --store S", 1, "there is no store"),
        ("index videos --store S --model nonsense", 1, "unknown model 'nonsense'"),
        ("index videos --store S --model no-such/model", 1, "unknown or unreachable model"),
        ("index videos --store S --frames 0", 2, "1 to 1024"),
        ("embed videos --store typo -o a.npz", 1, "there is no store"),
        ("index videos --store S --device cuda", 1, "CUDA"),
        ("index videos --store videos/a.mp4 --model TINY", 1, "not a folder"),
        ("embed videos -o out.csv", 2, ".npz or .parquet"),
        ("classify videos --labels gone.txt", 2, "gone.txt: No such file"),
    ],
)
def test_errors_are_one_line(tiny, videos, tmp_path, words, status, message):
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = cli(*words.replace("TINY", tiny).split(), status=status, cwd=tmp_path, env=offline)
    [line] = done.stderr.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert not done.stdout
    assert not (tmp_path / "S").exists()


def test_export_gives_files_that_run_on_their_own(tiny, tmp_path):
    from reelvec.runtimes.onnx_runtime import OnnxSession

    root = Path(__file__).parents[2]  # where the folder kernels/ could shadow a package
    command = [REELVEC[0], "-m", "reelvec", "export", "--model", tiny, "--force"]
    subprocess.run([*command, "-o", tmp_path / "out"], check=True, cwd=root)
    assert OnnxSession(tmp_path / "out/image.onnx")(np.zeros((3, 32, 32, 3), np.uint8)).shape == (
        3,
        24,
    )


def test_doctor_names_the_backends():
    report = cli_json("doctor")
    assert report["plan"]["runtime"]["name"] == "openvino"
    assert report["problems"] == []


def test_the_demo_searches_a_users_own_folder_and_leaves_it_alone(tiny, videos):
    result = cli_json("demo", videos, "--model", tiny, "--query", "a dog")
    assert (result["index"]["added"], len(result["searches"])) == (3, 1)
    assert len(list(videos.iterdir())) == 3
