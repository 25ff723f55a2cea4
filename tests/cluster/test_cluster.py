import json
import os
import shutil
import sqlite3
import subprocess
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest

from reelvec import Engine
from reelvec.media.remote import _stamp
from reelvec.pipeline.cluster import prepare_environment
from reelvec.results import Failure
from reelvec_bench.fixtures.footage import write_clips
from support.clips import write_clip
from support.commands import REELVEC, cli, cli_json
from support.stores import counts, dump, execute

FILES = 120


def done(store):
    with suppress(sqlite3.Error):
        if (store / "reelvec.sqlite").exists():
            return execute(store, "SELECT count(*) FROM items")[0][0]
    return 0


def actors_of(node):
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    found = []
    for child in raylet.children():
        with suppress(psutil.Error):
            found += [child] if child.children() and "ray::" in child.cmdline()[0] else []
    return found


def by_content(store):
    """All but what tells a URL from a path."""
    held = dump(store)
    items = sorted(
        (path.rpartition(b"/")[2], size, *rest) for path, size, _, *rest in held["items"]
    )
    return held | {"items": items}


@pytest.mark.parametrize("source", ["files", "s3"])
def test_two_nodes_and_a_killed_worker_give_a_local_runs_store(
    request, engine, tiny, tmp_path, source
):
    folder = write_clips(tmp_path / "clips", FILES)[0].parent
    write_clip(folder / "long.mp4", 999, frames=70, rate=1)
    shutil.copy(folder / "0.mp4", folder / "copy of 0.mp4")
    (folder / "bad.mp4").write_bytes(b"not a video")
    local = engine.index(folder)
    if source == "s3":
        request.getfixturevalue("s3").put(f"{folder}/", "clips/all", recursive=True)
    nodes, store = request.getfixturevalue("cluster"), tmp_path / "cluster"
    words = ["index", folder if source == "files" else "s3://clips/all", "--store", store]
    words += ["--model", tiny, "--frames", 4, "--ray", nodes.address, "--json"]
    [worker] = nodes.worker_nodes
    with subprocess.Popen([*REELVEC, *map(str, words)], stdout=subprocess.PIPE) as run:
        while run.poll() is None and not (done(store) and actors_of(worker)):
            time.sleep(0.01)
        [actor] = actors_of(worker)  # it has a decoder, so it is at work
        actor.kill()
        assert done(store) < FILES
        nodes.remove_node(worker, allow_graceful=False)
        report = json.loads(run.communicate(timeout=300)[0])
    assert (run.returncode, report["added"], len(report["failed"])) == (3, local.added, 1)
    assert report["frames_encoded"] == local.frames_encoded
    assert by_content(store) == by_content(engine.store)
    assert source == "s3" or dump(store) == dump(engine.store)


def test_a_file_that_kills_its_actor_fails_alone(tiny, tmp_path, monkeypatch):
    prepare_environment(loopback=True)
    from reelvec.pipeline import _ray

    class DyingWorker(_ray._RayWorker):
        def _run(self, task):
            if any(request.path.endswith("/2.mp4") for request in task.requests):
                for _ in range(2):  # as if it had died before: each restart takes seconds
                    _ray.ray.get(self._exchange.count_try.remote(task.number))
                os._exit(1)
            return super()._run(task)

    monkeypatch.setattr(_ray, "_RayWorker", DyingWorker)
    folder = write_clips(tmp_path / "clips", 8)[0].parent
    with Engine(tmp_path / "store", model=tiny, frames=2, ray="local") as engine:
        report = engine.index(folder)
    assert report.failed == [Failure(f"{folder}/2.mp4", "its worker died 3 times while reading it")]
    assert report.added == 7
    assert Engine(tmp_path / "store").index(folder).added == 1


def test_ray_local_embeds_and_evaluates_as_one_machine_does(engine, videos, tiny, tmp_path):
    words = ["--model", tiny, "--frames", 4, "--ray", "local"]
    cli_json("embed", "videos", "-o", "v.npz", *words, cwd=tmp_path)
    saved = np.load(tmp_path / "v.npz")
    assert saved["paths"].tolist() == [f"videos/{name}.mp4" for name in "abc"]
    assert np.array_equal(saved["vectors"], engine.embed(videos).vectors)
    for seed in range(4):
        write_clip(tmp_path / "own" / ("cats", "dogs")[seed % 2] / f"{seed}.mp4", seed)
    reports = [
        cli_json(
            "eval",
            "video",
            "--dataset",
            "own",
            "--store",
            name,
            "-o",
            f"{name}-out",
            *own,
            cwd=tmp_path,
        )
        for name, own in (("here", words[:4]), ("there", words))
    ]
    assert reports[1]["work"]["frames_encoded"] == 16
    here, there = (next((tmp_path / name).glob("*/")) for name in ("here", "there"))
    assert dump(here) == dump(there)
    assert reports[0]["rows"][0]["metrics"] == reports[1]["rows"][0]["metrics"]


def test_a_bucket_is_kept_in_step_like_a_folder(s3, engine, videos, tmp_path):
    s3.put(f"{videos}/", "clips/few", recursive=True)
    s3.pipe("clips/few/notes.txt", b"no media")
    assert counts(engine.index("s3://clips/few/")) == (3, 0, 0, 12)
    assert counts(engine.index("s3://clips/few/a.mp4")) == (0, 1, 0, 0)
    s3.mv("clips/few/a.mp4", "clips/few/deep/视频 #1.mp4")
    s3.put(str(write_clip(tmp_path / "new.mp4", 8)), "clips/few/b.mp4")
    assert counts(engine.index("s3://clips/few")) == (2, 1, 1, 4)
    assert engine.search(like=videos / "a.mp4", k=1)[0].path == "s3://clips/few/deep/视频 #1.mp4"
    assert np.array_equal(
        *(
            Engine(model=engine.card.name).embed(p).vectors
            for p in ("s3://clips/few/c.mp4", videos / "c.mp4")
        )
    )
    report = engine.index(["s3://clips/typo", "s3://user:secret@clips/few"])
    assert (len(report.failed), report.removed, "secret" in str(report)) == (2, 0, False)


def test_an_objects_stamp_follows_its_etag_and_not_its_time():
    listed = {"size": 9, "ETag": '"a"', "LastModified": "2026-01-01T00:00:01"}
    assert _stamp(listed) == _stamp(listed | {"ETag": "a", "LastModified": "2026-01-01T00:00:00"})
    assert _stamp(listed) != _stamp(listed | {"ETag": '"b"'})
    assert _stamp({"size": 9, "mtime": 1.0}) != _stamp({"size": 9, "mtime": 1.5})


def test_a_shard_must_be_one_of_its_count(videos, tmp_path):
    assert (
        "3/8" in cli("index", videos, "--store", tmp_path / "s", "--shard", "9/8", status=2).stderr
    )
