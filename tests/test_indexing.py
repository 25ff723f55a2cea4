import json
import os
import shutil
import sys
import time
from importlib.metadata import version
from pathlib import Path
from queue import Queue

import numpy as np
import pytest
from PIL import Image

from reelvec import Engine, StoreError
from reelvec.media import decoder
from reelvec.store.reader import snapshot
from reelvec.store.writer import open_writer
from support.clips import write_clip
from support.stores import counts, dump


def names(engine):
    return sorted(Path(hit.path).name for hit in engine.search("anything", k=100))


def forbid(monkeypatch, *targets):
    def fail(*_, **__):
        raise AssertionError("this work was to be spared")

    for target in targets:
        monkeypatch.setattr(target, fail)


MODEL_WORK = ("reelvec.runtimes.encoder.open_runtime", "reelvec.models.model.Model.load")


def test_indexing_again_loads_reads_and_encodes_nothing(engine, videos, tmp_path, monkeypatch):
    (videos / "broken.mp4").write_text("not a video")
    first = engine.index(videos)
    assert counts(first) == (3, 0, 0, 12)
    monkeypatch.setenv("REELVEC_CACHE", str(tmp_path / "empty cache"))
    forbid(monkeypatch, *MODEL_WORK, "reelvec.media.decoder.Decoder._start")
    again = Engine(engine.store).index(videos)
    assert counts(again) == (0, 3, 0, 0)
    assert again.failed == first.failed != []


def test_moves_copies_and_touches_cost_no_encoding(engine, videos, monkeypatch):
    engine.index(videos)
    (videos / "a.mp4").rename(videos / "moved.mp4")
    shutil.copy(videos / "b.mp4", videos / "copy.mp4")
    os.utime(videos / "c.mp4", (1, 1))
    with monkeypatch.context() as patch, Engine(engine.store) as fresh:
        forbid(patch, *MODEL_WORK)
        assert counts(fresh.index(videos)) == (2, 2, 1, 0)
    assert names(engine) == ["b.mp4", "c.mp4", "copy.mp4", "moved.mp4"]


def test_copies_in_one_run_are_encoded_once(engine, videos):
    for index in range(5):
        shutil.copy(videos / "a.mp4", videos / f"a{index}.mp4")
        (videos / f"bad{index}.mp4").write_text("the same junk")
    report = engine.index(videos)
    assert (counts(report), len(report.failed)) == ((8, 0, 0, 12), 5)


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
    assert (counts(report), len(report.failed)) == ((1, 1, 0, 4), 1)
    assert names(engine) == ["a.mp4", "c.mp4"]
    assert engine.search(like=write_clip(videos.parent / "x.mp4", seed=9))[0].score > 0.9999


def test_files_are_removed_only_under_a_named_folder_that_is_there(engine, videos, tmp_path):
    neighbour = write_clip(tmp_path / "videos2/d.mp4", seed=4)
    engine.index([videos, neighbour.parent])
    neighbour.unlink()
    assert engine.index([videos, neighbour]).removed == 0
    videos.rename(tmp_path / "unmounted")
    assert "no such file" in engine.index(videos).failed[0].reason
    (videos / "empty").mkdir(parents=True)
    (videos / ".DS_Store").write_text("left by a file browser")
    with open_writer(engine.store) as writer, writer.transaction():
        for name in "abc":  # a real mount point is older than the index
            writer.mark(str(videos / f"{name}.mp4"), "state_ns", time.time_ns())
    report = engine.index(videos)
    assert (report.removed, "its 3 files stay" in report.failed[0].reason) == (0, True)
    assert len(names(engine)) == 4
    shutil.move(tmp_path / "unmounted/a.mp4", videos)
    assert counts(engine.index(videos)) == (0, 1, 2, 0)
    shutil.move(tmp_path / "unmounted/b.mp4", videos)
    assert counts(engine.index(videos)) == (1, 1, 0, 0)


def next_tick():
    """A file system's clock moves in steps of some milliseconds."""
    time.sleep(0.03)


def test_deleting_a_folders_last_files_removes_them(engine, videos):
    write_clip(videos / "2024/may/d.mp4", seed=4)
    engine.index(videos)
    next_tick()
    shutil.rmtree(videos / "2024/may")
    for path in list(videos.glob("*.mp4")):
        path.rename(videos / f".trashed-1735689600-{path.name}")
    report = engine.index(videos)
    assert (counts(report), report.failed, names(engine)) == ((0, 0, 4, 0), [], [])


def test_a_disk_that_is_not_mounted_inside_a_folder_keeps_its_files(engine, videos, tmp_path):
    (mount := videos / "nas").mkdir()
    shutil.copytree(uncovered := videos.rename(tmp_path / "uncovered"), videos)
    write_clip(mount / "2024/d.mp4", seed=4)
    engine.index(videos)
    videos.rename(tmp_path / "covered")
    uncovered.rename(videos)  # the same files, and an empty `nas` that is older than the index
    shutil.copy(tmp_path / "covered/nas/2024/d.mp4", videos / "copy.mp4")
    report = engine.index(videos)
    assert (counts(report), [own.path for own in report.failed]) == ((1, 3, 0, 0), [str(mount)])
    assert counts(engine.index(videos, prune=True)) == (0, 4, 1, 0)


def test_a_touched_file_leaves_its_copy_on_an_unplugged_disk_alone(engine, videos, tmp_path):
    engine.index([videos, backup := shutil.copytree(videos, tmp_path / "backup")])
    backup.rename(tmp_path / "unplugged")
    os.utime(videos / "a.mp4", (1, 1))
    assert counts(engine.index([videos, backup])) == (0, 3, 0, 0)


@pytest.mark.parametrize("moved", ["videos", "videos/2024"])
def test_a_folder_that_moves_and_leaves_a_link_is_found_once(engine, videos, tmp_path, moved):
    write_clip(videos / "2024/d.mp4", seed=4)
    engine.index(videos, metadata={"2024/d.mp4": {"album": "Lisbon"}})
    (tmp_path / moved).symlink_to((tmp_path / moved).rename(tmp_path / "large disk"))
    engine.index(videos)
    assert names(engine) == ["a.mp4", "b.mp4", "c.mp4", "d.mp4"]
    [hit] = engine.search("a", where={"album": "Lisbon"})
    assert hit.path == str((videos / "2024/d.mp4").resolve())


@pytest.mark.parametrize("fault", ["empty", "changing"])
def test_a_file_that_is_indexed_while_it_is_saved_keeps_its_metadata(
    engine, videos, monkeypatch, fault
):
    engine.index(videos, metadata={"a.mp4": {"album": "Lisbon"}})
    path, decode = write_clip(videos / "a.mp4", seed=8), decoder.Decoder.decode
    with monkeypatch.context() as patch:
        if fault == "empty":
            path.write_bytes(b"")
        patch.setattr(decoder.Decoder, "decode", lambda *given: os.utime(path) or decode(*given))
        next_tick()
        assert len(engine.index(videos).failed) == 1
    write_clip(path, seed=9)
    assert counts(engine.index(videos)) == (1, 2, 0, 4)
    assert [hit.path for hit in engine.search("a", where={"album": "Lisbon"})] == [str(path)]


def test_a_bad_file_is_tried_again_with_a_new_image_library(engine, videos, monkeypatch):
    (videos / "bad.heic").write_text("a codec of the future")
    engine.index(videos)
    forbid(monkeypatch, "reelvec.media.decoder.Decoder.decode")
    assert len(engine.index(videos).failed) == 1
    monkeypatch.setattr(
        "reelvec.indexing.run.installed_version",
        lambda name: version(name) + ".1" * (name == "pillow-heif"),
    )
    with pytest.raises(AssertionError, match="to be spared"):
        engine.index(videos)


def test_an_edit_that_keeps_size_and_time_is_seen(engine, tmp_path):
    path, blue = tmp_path / "photos/a.bmp", tmp_path / "blue.bmp"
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
    assert counts(engine.index(path.parent)) == (1, 0, 0, 1)
    assert engine.search(like=blue)[0].score > 0.9999
    next_tick()
    path.chmod(0o600)
    assert counts(engine.index(path.parent)) == (0, 1, 0, 0)
    edit(b"x" * before.st_size)
    assert (len(engine.index(path.parent).failed), names(engine)) == (1, [])


def test_a_file_under_a_linked_folder_has_one_name(engine, videos, tmp_path):
    outside = write_clip(tmp_path / "disk/d.mp4", seed=4)
    write_clip(tmp_path / "disk/e.mp4", seed=5)
    (videos / "link").symlink_to(outside.parent)
    report = engine.index(videos, metadata={"link/d.mp4": {"disk": 2}})
    assert (report.added, report.failed) == (5, [])
    assert counts(engine.index([videos / "link", videos])) == (0, 5, 0, 0)
    assert [hit.path for hit in engine.search("a", where={"disk": 2})] == [str(outside)]
    outside.unlink()
    assert counts(engine.index(videos)) == (0, 4, 1, 0)


def test_files_in_a_folder_that_cannot_be_read_stay(engine, videos, monkeypatch):
    hidden = write_clip(videos / "locked/d.mp4", seed=4).parent
    engine.index(videos)
    scandir = os.scandir

    def denied(path):
        if path == str(hidden):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", denied)
    report = engine.index(videos)
    assert (report.removed, [fault.path for fault in report.failed]) == (0, [str(hidden)])


def test_every_spelling_of_a_folder_is_the_same_folder(engine, videos, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(videos)
    monkeypatch.chdir(tmp_path)
    assert engine.index(["videos", "link/", "./videos/../link/a.mp4"]).added == 3


def test_a_new_frame_count_replaces_the_sampling_and_reuses_frames(engine, videos):
    engine.index(videos)
    with Engine(engine.store, frames=12) as denser:
        assert counts(denser.index(videos / "a.mp4")) == (1, 0, 0, 8)
    write_clip(videos / "d.mp4", seed=4)
    with Engine(engine.store) as plain:
        assert counts(plain.index(videos)) == (1, 3, 0, 12)
        assert len(plain.search("anything", k=99, moments=True)) == 4


def test_another_model_is_refused_and_another_runtime_is_not(engine, videos, other_tiny):
    engine.index(videos / "a.mp4")
    before = dump(engine.store)
    other = Engine(engine.store, model=other_tiny, runtime="torch")
    for call in (lambda: other.index(videos), lambda: other.search("a dog")):
        with pytest.raises(StoreError, match="cannot be compared"):
            call()
    assert dump(engine.store) == before
    with Engine(engine.store, runtime="torch") as same:
        assert counts(same.index(videos)) == (2, 1, 0, 8)


def test_weights_swapped_under_the_same_name_are_refused(tiny, other_tiny, videos, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    with Engine(tmp_path / "store", model=folder) as engine:
        engine.index(videos)
    shutil.copy(Path(other_tiny, "model.safetensors"), folder)
    with pytest.raises(StoreError, match="an earlier version"):
        Engine(tmp_path / "store").search("a dog")


def test_a_second_writer_is_refused_while_readers_go_on(engine, videos):
    engine.index(videos)
    with open_writer(engine.store) as writer, writer.transaction():
        writer.hide(str(videos / "a.mp4"))
        with pytest.raises(StoreError, match="another writer"):
            engine.index(videos)
        assert len(names(engine)) == 3
    assert len(names(engine)) == 2


FAULTY_DECODER = """
import os, time
from reelvec.media import preprocess, worker
opener, resize = worker.open_media, preprocess.Preprocess.apply
def open_media(path, beat):
    def apply(self, picture, calls=[]):
        calls.append(picture)
        if len(calls) == 3 and "fault" in path:
            FAULT
        return resize(self, picture)
    preprocess.Preprocess.apply = apply
    return opener(path, beat)
worker.open_media = open_media
worker.main()
"""


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("os.kill(os.getpid(), 9)", "the decoder crashed"),
        ("time.sleep(600)", "the decoder stalled"),
        ("os.utime(path, (1, 1))", "changed while it was being read"),
    ],
)
def test_a_fault_in_the_decoder_costs_that_file_alone(engine, videos, monkeypatch, fault, reason):
    for seed in (5, 6):
        write_clip(videos / f"a_fault{seed}.mp4", seed)
    with monkeypatch.context() as patch:
        script = FAULTY_DECODER.replace("FAULT", fault).replace(
            "in path", "in os.path.basename(path)"
        )
        patch.setattr(decoder, "_COMMAND", [sys.executable, "-c", script])
        patch.setattr(decoder, "STALL_SECONDS", 4)
        report = engine.index(videos)
        engine.close()
    assert report.added == 3
    assert [reason in failure.reason for failure in report.failed] == [True, True]
    assert counts(engine.index(videos)) == (2, 3, 0, 4)  # tried again, from where it stopped


class SlowRuntime:
    batch_size = 6
    concurrency = 1

    def __init__(self):
        self.batches = []

    def load_image_tower(self):
        import time

        time.sleep(2)  # lets the decoders run as far ahead as they can

    def encode_images(self, *parts):
        pixels = np.concatenate(parts)
        self.batches.append(len(pixels))
        return np.ones((len(pixels), 24), np.float32)


def test_batches_span_files_and_decoders_wait_for_the_encoder(tiny, tmp_path, monkeypatch):
    paths = [write_clip(tmp_path / f"{seed}.mp4", seed) for seed in range(40)]
    runtime, ahead, frame = SlowRuntime(), [], Queue.put

    def put(queue, message, **options):
        frame(queue, message, **options)
        ahead.append(queue.qsize())

    monkeypatch.setattr("reelvec.runtimes.encoder.open_runtime", lambda *_: runtime)
    monkeypatch.setattr("reelvec.pipeline.run.usable_cores", lambda: 2)
    monkeypatch.setattr(Queue, "put", put)
    with Engine(model=tiny, frames=4) as engine:
        assert len(engine.embed(paths).paths) == 40
    assert (sum(runtime.batches), max(runtime.batches)) == (160, 6)
    assert max(ahead) <= 32


def test_a_moved_library_keeps_its_sampling_and_leaves_its_old_place(engine, videos, tmp_path):
    engine.index(videos)
    with Engine(engine.store, frames=np.int64(6)) as other:
        other.index(write_clip(tmp_path / "d.mp4", 9))
    moved = videos.rename(tmp_path / "moved")
    (moved / "c.mp4").unlink()
    with Engine(engine.store) as plain:
        assert counts(plain.index(moved)) == (2, 0, 2, 0)
        assert counts(plain.index(moved, prune=True)) == (0, 2, 1, 0)
        assert len(plain.search("a dog", np.int64(9))) == 3


def test_a_run_that_finds_nothing_changes_nothing(engine, videos):
    (videos / "bad.mp4").write_text("not a video")
    os.utime(videos / "a.mp4", (0, 10**10))  # past what 64 bits of nanoseconds hold
    assert counts(engine.index(videos)) == (3, 0, 0, 12)
    (videos / "bad.mp4").unlink()
    assert counts(engine.index(videos)) == (0, 3, 0, 0)
    Engine(engine.store, frames=1000).index("no such folder")
    with snapshot(engine.store) as reader:
        assert (reader.info()["frames"], reader.info()["failed_files"]) == (4, 0)


def test_the_same_weights_with_other_preprocessing_are_refused(engine, tiny, videos, tmp_path):
    engine.index(videos)
    settings = shutil.copytree(tiny, tmp_path / "model") / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"image_mean": [0.1] * 3}))
    with pytest.raises(StoreError, match="cannot be compared"):
        Engine(engine.store, model=settings.parent).index(videos)
