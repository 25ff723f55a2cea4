"""A run of `index` sees every change, and does no work twice."""

import os
import shutil
from importlib.metadata import version
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from reelvec import Engine
from reelvec.media.remote import local_copy
from reelvec.store.reader import snapshot
from support.clips import write_clip
from support.commands import cli_json
from support.stores import IndexCounts, counts, found_names, next_tick

MODEL_WORK = ("reelvec.runtimes.encoder.open_runtime", "reelvec.models.model.EmbeddingModel.load")


def forbid(monkeypatch, *targets):
    for target in targets:
        monkeypatch.setattr(target, Mock(side_effect=AssertionError("this work was to be spared")))


def test_indexing_again_loads_reads_and_encodes_nothing(engine, videos, tmp_path, monkeypatch):
    (videos / "broken.mp4").write_text("not a video")
    first = engine.index(videos)
    assert counts(first) == IndexCounts(added=3, frames_encoded=12)
    monkeypatch.setenv("REELVEC_CACHE", str(tmp_path / "empty cache"))
    forbid(monkeypatch, *MODEL_WORK, "reelvec.media.decoder.Decoder._start")
    again = Engine(engine.store).index(videos)
    assert counts(again) == IndexCounts(unchanged=3)
    assert len(first.failed) == 1
    assert again.failed == first.failed


def test_moves_copies_and_touches_cost_no_encoding(engine, videos, monkeypatch):
    engine.index(videos)
    (videos / "a.mp4").rename(videos / "moved.mp4")
    shutil.copy(videos / "b.mp4", videos / "copy.mp4")
    os.utime(videos / "c.mp4", (1, 1))
    with monkeypatch.context() as patch, Engine(engine.store) as fresh:
        forbid(patch, *MODEL_WORK)
        assert counts(fresh.index(videos)) == IndexCounts(added=2, unchanged=2, removed=1)
    assert found_names(engine.store) == ["b.mp4", "c.mp4", "copy.mp4", "moved.mp4"]


def test_copies_in_one_run_are_encoded_once(engine, videos):
    for number in range(5):
        shutil.copy(videos / "a.mp4", videos / f"a{number}.mp4")
        (videos / f"bad{number}.mp4").write_text("the same junk")
    report = engine.index(videos)
    assert counts(report) == IndexCounts(added=8, frames_encoded=12)
    assert len(report.failed) == 5


def test_a_frame_picked_twice_is_encoded_once(engine, tmp_path):
    Image.new("RGB", (9, 9), "red").save(tmp_path / "still.png")
    write_clip(tmp_path / "two.mp4", frames=2)
    assert engine.index([tmp_path / "still.png", tmp_path / "two.mp4"]).frames_encoded == 3


@pytest.mark.parametrize("content", [b"", b"junk"])
def test_old_vectors_do_not_outlive_their_content(engine, videos, content):
    engine.index(videos)
    write_clip(videos / "a.mp4", seed=9)
    (videos / "b.mp4").write_bytes(content)
    report = engine.index(videos)
    assert counts(report) == IndexCounts(added=1, unchanged=1, frames_encoded=4)
    assert len(report.failed) == 1
    assert found_names(engine.store) == ["a.mp4", "c.mp4"]
    assert engine.search(like=write_clip(videos.parent / "x.mp4", seed=9))[0].score > 0.9999


def test_a_bad_file_is_tried_again_with_a_new_image_library(engine, videos, monkeypatch):
    (videos / "bad.heic").write_text("a codec of the future")
    engine.index(videos)
    forbid(monkeypatch, "reelvec.media.decoder.Decoder.decode")
    assert len(engine.index(videos).failed) == 1
    monkeypatch.setattr(
        "reelvec.indexing.run.installed_version",
        lambda name: "a later one" if name == "pillow-heif" else version(name),
    )
    with pytest.raises(AssertionError, match="to be spared"):
        engine.index(videos)


def test_an_edit_that_keeps_size_and_time_is_seen(engine, tmp_path):
    path = tmp_path / "photos/a.bmp"
    blue = tmp_path / "blue.bmp"
    path.parent.mkdir()
    Image.new("RGB", (9, 9), "red").save(path)
    Image.new("RGB", (9, 9), "blue").save(blue)
    engine.index(path.parent)
    before = path.stat()

    def edit(data):
        next_tick()
        path.write_bytes(data)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    edit(blue.read_bytes())
    assert np.allclose(*engine.embed([path, blue]).vectors, atol=1e-5)
    assert counts(engine.index(path.parent)) == IndexCounts(added=1, frames_encoded=1)
    assert engine.search(like=blue)[0].score > 0.9999
    next_tick()
    path.chmod(0o600)
    assert counts(engine.index(path.parent)) == IndexCounts(unchanged=1)
    edit(b"x" * before.st_size)
    assert len(engine.index(path.parent).failed) == 1
    assert found_names(engine.store) == []


def test_every_spelling_of_a_folder_is_the_same_folder(engine, videos, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(videos)
    monkeypatch.chdir(tmp_path)
    assert engine.index(["videos", "link/", "./videos/../link/a.mp4"]).added == 3


def test_a_new_frame_count_replaces_the_sampling_and_reuses_frames(engine, videos):
    engine.index(videos)
    with Engine(engine.store, frames=12) as denser:
        assert counts(denser.index(videos / "a.mp4")) == IndexCounts(added=1, frames_encoded=8)
    write_clip(videos / "d.mp4", seed=4)
    with Engine(engine.store) as plain:
        assert counts(plain.index(videos)) == IndexCounts(added=1, unchanged=3, frames_encoded=12)
        assert len(plain.search("anything", k=99, moments=True)) == 4


def test_a_run_that_finds_nothing_changes_nothing(engine, videos):
    (videos / "bad.mp4").write_text("not a video")
    os.utime(videos / "a.mp4", (0, 10**10))  # past what 64 bits of nanoseconds hold
    assert counts(engine.index(videos)) == IndexCounts(added=3, frames_encoded=12)
    (videos / "bad.mp4").unlink()
    assert counts(engine.index(videos)) == IndexCounts(unchanged=3)
    Engine(engine.store, frames=1000).index("no such folder")
    with snapshot(engine.store) as reader:
        info = reader.info()
    assert info["frames"] == 4
    assert info["failed_files"] == 0


def test_a_list_file_and_a_prefix(videos, tiny, tmp_path):
    write_clip(tmp_path / "videos-2/d.mp4", 4)
    list_file = tmp_path / "files.txt"
    list_file.write_bytes(b'videos/a.mp4\r\n\r\n"videos-2"\r\n')
    store = ["--store", tmp_path / "store"]
    assert cli_json("index", "--list", list_file, "--model", tiny, *store)["added"] == 2
    [hit] = cli_json("search", "a", "--prefix", videos, *store)
    assert hit["path"] == str(videos / "a.mp4")


def test_a_known_content_that_lacks_frames_is_fetched_once(engine, videos, monkeypatch):
    engine.index(videos)
    (videos / "a.mp4").rename(videos / "moved.mp4")
    fetched = []

    def note_fetch(path, stamp):
        fetched.append(os.path.basename(path))
        return local_copy(path, stamp)

    monkeypatch.setattr("reelvec.pipeline.run.local_copy", note_fetch)
    with Engine(engine.store, frames=5) as resampling:
        resampling.index(videos)
    assert sorted(fetched) == ["b.mp4", "c.mp4", "moved.mp4"]
