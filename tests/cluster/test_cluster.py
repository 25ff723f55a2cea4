"""Runs on Ray, and on a bucket, give what a local run over a folder gives."""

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


def items_done(store):
    with suppress(sqlite3.Error):
        if (store / "reelvec.sqlite").exists():
            return execute(store, "SELECT count(*) FROM items")[0][0]
    return 0


def actors_of(node):
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    found = []
    for child in raylet.children():
        with suppress(psutil.Error):
            if child.children() and "ray::" in child.cmdline()[0]:
                found.append(child)
    return found


def by_content(store):
    """Return all that a store holds, but for what tells a URL from a path."""
    held = dump(store)
    items = sorted(
        (path.rpartition(b"/")[2], size, *rest) for path, size, _, *rest in held["items"]
    )
    return held | {"items": items}


@pytest.mark.slow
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
    nodes = request.getfixturevalue("cluster")
    store = tmp_path / "cluster"
    words = ["index", folder if source == "files" else "s3://clips/all", "--store", store]
    words += ["--model", tiny, "--frames", 4, "--ray", nodes.address, "--json"]
    [worker] = nodes.worker_nodes
    with subprocess.Popen([*REELVEC, *map(str, words)], stdout=subprocess.PIPE) as run:
        while run.poll() is None and not (items_done(store) and actors_of(worker)):
            time.sleep(0.01)
        [actor] = actors_of(worker)  # it has a decoder, so it is at work
        actor.kill()
        assert items_done(store) < FILES
        nodes.remove_node(worker, allow_graceful=False)
        report = json.loads(run.communicate(timeout=300)[0])
    assert run.returncode == 3
    assert report["added"] == local.added
    assert len(report["failed"]) == 1
    assert report["frames_encoded"] == local.frames_encoded
    assert by_content(store) == by_content(engine.store)
    if source == "files":
        assert dump(store) == dump(engine.store)


@pytest.mark.slow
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


@pytest.mark.slow
def test_ray_local_embeds_as_one_machine_does(engine, videos, tiny, tmp_path):
    options = ["--model", tiny, "--frames", 4, "--ray", "local"]
    same_file = videos / "a.mp4"  # under its absolute path too
    cli_json("embed", "videos", same_file, "-o", "v.npz", *options, cwd=tmp_path)
    saved = np.load(tmp_path / "v.npz")
    assert saved["paths"].tolist() == [*(f"videos/{name}.mp4" for name in "abc"), str(same_file)]
    assert np.array_equal(saved["vectors"], engine.embed([videos, same_file]).vectors)


@pytest.mark.slow
def test_ray_local_evaluates_as_one_machine_does(tiny, tmp_path):
    for seed in range(4):
        write_clip(tmp_path / "pets" / ("cats", "dogs")[seed % 2] / f"{seed}.mp4", seed)

    def evaluate(store, *options):
        words = ["eval", "video", "--dataset", "pets", "--model", tiny, "--frames", 4]
        report = cli_json(*words, "--store", store, "-o", f"{store}-out", *options, cwd=tmp_path)
        [models_store] = (tmp_path / store).glob("*/")
        return report, dump(models_store)

    local_report, local_store = evaluate("here")
    ray_report, ray_store = evaluate("there", "--ray", "local")
    assert ray_report["work"]["frames_encoded"] == 16
    assert ray_store == local_store
    assert ray_report["rows"][0]["metrics"] == local_report["rows"][0]["metrics"]


@pytest.mark.slow
def test_a_bucket_is_kept_in_step_like_a_folder(s3, engine, videos, tmp_path):
    s3.put(f"{videos}/", "clips/few", recursive=True)
    s3.pipe("clips/few/notes.txt", b"no media")
    assert counts(engine.index("s3://clips/few/")) == (3, 0, 0, 12)
    assert counts(engine.index("s3://clips/few/a.mp4")) == (0, 1, 0, 0)
    s3.mv("clips/few/a.mp4", "clips/few/deep/视频 #1.mp4")
    s3.put(str(write_clip(tmp_path / "new.mp4", 8)), "clips/few/b.mp4")
    assert counts(engine.index("s3://clips/few")) == (2, 1, 1, 4)
    assert engine.search(like=videos / "a.mp4", k=1)[0].path == "s3://clips/few/deep/视频 #1.mp4"
    with Engine(model=engine.card.name) as storeless:
        from_bucket, from_disk = storeless.embed(["s3://clips/few/c.mp4", videos / "c.mp4"]).vectors
    assert np.array_equal(from_bucket, from_disk)
    report = engine.index(["s3://clips/typo", "s3://user:secret@clips/few"])
    assert len(report.failed) == 2
    assert report.removed == 0
    assert "secret" not in str(report)


def test_an_objects_stamp_follows_its_etag_and_not_its_time():
    listed = {"size": 9, "ETag": '"a"', "LastModified": "2026-01-01T00:00:01"}
    assert _stamp(listed) == _stamp(listed | {"ETag": "a", "LastModified": "2026-01-01T00:00:00"})
    assert _stamp(listed) != _stamp(listed | {"ETag": '"b"'})
    assert _stamp({"size": 9, "mtime": 1.0}) != _stamp({"size": 9, "mtime": 1.5})


def test_a_shard_must_be_one_of_its_count(videos, tmp_path):
    done = cli("index", videos, "--store", tmp_path / "store", "--shard", "9/8", status=2)
    assert "3/8" in done.stderr
