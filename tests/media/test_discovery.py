"""Which files of a folder are listed, and which are passed over."""

import os
from pathlib import Path

import fsspec
import pytest

from reelvec.media.discovery import list_media
from support.clips import write_numbered

KEPT = ["Recycler/a.jpg", "a.jpg", "classes/trash/b.jpg"]
HIDDEN_MEDIA = [".trashed-1-a.jpg", ".pending-1-a.mp4", "...and then.mp4"]
IN_SYSTEM_FOLDERS = [
    "@eaDir/a.jpg/THUMB.jpg",
    "@eaDir/notes.txt",
    "#recycle/a.jpg",
    "$Recycle.Bin/S-1-5/$R1.jpg",
    "Google Photos/Trash/a.jpg",
    "RECYCLER/a.jpg",
]
NOT_MEDIA = ["a.DNG", "b.dng", "a.jpg.json", "LICENSE"]
NOT_EVEN_COUNTED = ["._a.jpg", ".DS_Store"]
CLUTTERED = [*KEPT, *HIDDEN_MEDIA, *IN_SYSTEM_FOLDERS, *NOT_MEDIA, *NOT_EVEN_COUNTED]


def listed_names(root):
    listing = list_media([str(root)])
    assert listing.failed == []
    return sorted(os.path.relpath(path, root) for path in listing.files)


def write_text_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"let x = 1")


@pytest.fixture(params=["local", "at a URL"])
def cluttered_folder(request, tmp_path):
    if request.param == "local":
        write_text_files(tmp_path, *CLUTTERED)
        yield str(tmp_path)
    else:
        memory = fsspec.filesystem("memory")
        memory.pipe({f"{tmp_path}/{name}": b"x" for name in CLUTTERED})
        yield f"memory://{tmp_path}"
        memory.rm(str(tmp_path), recursive=True)


def test_only_media_is_taken_from_a_folder(tmp_path):
    write_text_files(tmp_path, "a.MP4", "sub/b.jpg")
    write_text_files(tmp_path, "._a.MP4", "notes.txt", ".git/c.png", "app.ts", "s.mp3")
    write_numbered(tmp_path / "tv.ts", 3)
    assert listed_names(tmp_path) == ["a.MP4", "sub/b.jpg", "tv.ts"]


def test_clutter_is_left_out_and_counted_once(cluttered_folder):
    root = cluttered_folder
    listing = list_media([root, root, f"{root}/b.dng"])
    assert listing.failed == []
    assert [path.removeprefix(f"{root}/") for path in listing.files] == [*KEPT, "b.dng"]
    assert listing.count_passed_over() == {
        ".dng": 1,
        ".json": 1,
        "no suffix": 1,
        "hidden files": 3,
        "hidden or system folders": 5,
    }


def test_what_cameras_and_recorders_write_is_taken(tmp_path):
    names = ["a.HIF", "b.mpo", "c.insp", "d.insv", "e.TOD", "f.dav", "g.h264", "h.m2t"]
    write_text_files(tmp_path, *names)
    write_numbered(tmp_path / "i.mpg", 3, codec="mpeg2video").rename(tmp_path / "i.MOD")
    write_numbered(tmp_path / "j.264", 3)
    assert listed_names(tmp_path) == [*names, "i.MOD", "j.264"]


def test_other_files_with_a_cameras_suffix_are_passed_over(tmp_path):
    write_text_files(tmp_path, "go.mod", "server.log.264", "server.log.360")
    assert listed_names(tmp_path) == []


def test_an_action_cameras_small_copy_is_taken_only_without_its_video(tmp_path):
    taken = ["DJI_0001.MP4", "GL010043.LRV", "GX010042.MP4", "VID_20240101_120000_00_007.insv"]
    small_copies = ["DJI_0001.LRF", "GL010042.LRV", "LRV_20240101_120000_11_007.lrv"]
    write_text_files(tmp_path, *taken, *small_copies)
    assert listed_names(tmp_path) == taken


def test_links_are_followed_and_loops_end(tmp_path):
    write_text_files(tmp_path, "root/real/a.mp4", "outside/b.mp4", "neighbour.mp4")
    root = tmp_path / "root"
    links = {"alias": "real", "out": "../outside", "up": "..", "self": "self", "real/back": root}
    for name, target in links.items():
        (root / name).symlink_to(target)
    assert listed_names(root) == ["out/b.mp4", "real/a.mp4"]


def test_pipes_and_dead_links_are_reported(tmp_path):
    os.mkfifo(tmp_path / "pipe.mp4")
    (tmp_path / "dead.mp4").symlink_to("nowhere")
    failures = list_media([str(tmp_path)]).failed
    reasons = {Path(failure.path).name: failure.reason for failure in failures}
    assert reasons == {"dead.mp4": "no such file or folder", "pipe.mp4": "not a regular file"}
