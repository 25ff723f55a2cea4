"""Files that are gone leave the results, and those that are only out of reach stay."""

import os
import shutil
import time
from http.server import SimpleHTTPRequestHandler

import numpy as np
import pytest

from reelvec import Engine
from reelvec.store.writer import open_writer
from support.clips import write_clip
from support.stores import IndexCounts, counts, found_names, next_tick, serve_folder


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
            writer.put_change_time(str(videos / f"{name}.mp4"), "state_ns", time.time_ns())
    report = engine.index(videos)
    assert report.removed == 0
    assert "its 3 files stay" in report.failed[0].reason
    assert len(found_names(engine.store)) == 4

    shutil.move(tmp_path / "unmounted/a.mp4", videos)
    assert counts(engine.index(videos)) == IndexCounts(unchanged=1, removed=2)
    shutil.move(tmp_path / "unmounted/b.mp4", videos)
    assert counts(engine.index(videos)) == IndexCounts(added=1, unchanged=1)


def test_deleting_a_folders_last_files_removes_them(engine, videos):
    write_clip(videos / "2024/may/d.mp4", seed=4)
    engine.index(videos)
    next_tick()
    shutil.rmtree(videos / "2024/may")
    for path in list(videos.glob("*.mp4")):
        path.rename(videos / f".trashed-1735689600-{path.name}")
    report = engine.index(videos)
    assert counts(report) == IndexCounts(removed=4)
    assert report.failed == []
    assert found_names(engine.store) == []


def test_a_disk_that_is_not_mounted_inside_a_folder_keeps_its_files(engine, videos, tmp_path):
    mount = videos / "nas"
    mount.mkdir()
    uncovered = videos.rename(tmp_path / "uncovered")
    shutil.copytree(uncovered, videos)
    write_clip(mount / "2024/d.mp4", seed=4)
    engine.index(videos)
    videos.rename(tmp_path / "covered")
    uncovered.rename(videos)  # the same files, and an empty `nas` that is older than the index
    shutil.copy(tmp_path / "covered/nas/2024/d.mp4", videos / "copy.mp4")
    report = engine.index(videos)
    assert counts(report) == IndexCounts(added=1, unchanged=3)
    assert [failure.path for failure in report.failed] == [str(mount)]
    assert counts(engine.index(videos, prune=True)) == IndexCounts(unchanged=4, removed=1)


def test_a_touched_file_leaves_its_copy_on_an_unplugged_disk_alone(engine, videos, tmp_path):
    backup = shutil.copytree(videos, tmp_path / "backup")
    engine.index([videos, backup])
    backup.rename(tmp_path / "unplugged")
    os.utime(videos / "a.mp4", (1, 1))
    assert counts(engine.index([videos, backup])) == IndexCounts(unchanged=3)


@pytest.mark.parametrize("moved", ["videos", "videos/2024"])
def test_a_folder_that_moves_and_leaves_a_link_is_found_once(engine, videos, tmp_path, moved):
    write_clip(videos / "2024/d.mp4", seed=4)
    engine.index(videos, metadata={"2024/d.mp4": {"album": "Lisbon"}})
    new_place = (tmp_path / moved).rename(tmp_path / "large disk")
    (tmp_path / moved).symlink_to(new_place)
    engine.index(videos)
    assert found_names(engine.store) == ["a.mp4", "b.mp4", "c.mp4", "d.mp4"]
    [hit] = engine.search("a", where={"album": "Lisbon"})
    assert hit.path == str((videos / "2024/d.mp4").resolve())


def test_a_file_under_a_linked_folder_has_one_name(engine, videos, tmp_path):
    outside = write_clip(tmp_path / "disk/d.mp4", seed=4)
    write_clip(tmp_path / "disk/e.mp4", seed=5)
    (videos / "link").symlink_to(outside.parent)
    report = engine.index(videos, metadata={"link/d.mp4": {"disk": 2}})
    assert report.added == 5
    assert report.failed == []
    assert counts(engine.index([videos / "link", videos])) == IndexCounts(unchanged=5)
    assert [hit.path for hit in engine.search("a", where={"disk": 2})] == [str(outside)]
    outside.unlink()
    assert counts(engine.index(videos)) == IndexCounts(unchanged=4, removed=1)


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
    assert report.removed == 0
    assert [failure.path for failure in report.failed] == [str(hidden)]


def test_a_moved_library_keeps_its_sampling_and_leaves_its_old_place(engine, videos, tmp_path):
    engine.index(videos)
    with Engine(engine.store, frames=np.int64(6)) as other:
        other.index(write_clip(tmp_path / "d.mp4", 9))
    moved = videos.rename(tmp_path / "moved")
    (moved / "c.mp4").unlink()
    with Engine(engine.store) as plain:
        assert counts(plain.index(moved)) == IndexCounts(added=2, removed=2)
        assert counts(plain.index(moved, prune=True)) == IndexCounts(unchanged=2, removed=1)
        assert len(plain.search("a dog", np.int64(9))) == 3


def test_a_web_file_leaves_on_a_404_and_not_in_an_outage(engine, videos):
    outage_flag = videos / "down"

    class FlakyHandler(SimpleHTTPRequestHandler):
        def send_head(self):
            return self.send_error(503) if outage_flag.exists() else super().send_head()

    with serve_folder(videos, FlakyHandler) as root:
        assert engine.index(f"{root}/a.mp4").added == 1
        (videos / "a.mp4").unlink()
        outage_flag.touch()
        assert engine.index([], prune=True).removed == 0
        outage_flag.unlink()
        assert engine.index([], prune=True).removed == 1
