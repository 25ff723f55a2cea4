import os
import socket
from pathlib import Path

import fsspec
import pytest

from reelvec import MediaError, read_frames
from reelvec.media import video as _pyav
from reelvec.media.discovery import list_media
from reelvec.system import cgroup_quotas
from support.clips import numbers, write_numbered


def found(root):
    listing = list_media([str(root)])
    assert listing.failed == []
    return sorted(os.path.relpath(path, root) for path in listing.files)


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"let x = 1")


def test_only_media_is_taken_from_a_folder(tmp_path):
    touch(tmp_path, "a.MP4", "sub/b.jpg", "._a.MP4", "notes.txt", ".git/c.png", "app.ts", "s.mp3")
    write_numbered(tmp_path / "tv.ts", 3)
    assert found(tmp_path) == ["a.MP4", "sub/b.jpg", "tv.ts"]


def test_what_is_left_out_of_a_folder_is_counted(tmp_path):
    kept = ["Recycler/a.jpg", "a.jpg", "classes/trash/b.jpg"]
    ignored = [".trashed-1-a.jpg", ".pending-1-a.mp4", "@eaDir/a.jpg/THUMB.jpg", "#recycle/a.jpg"]
    ignored += ["$Recycle.Bin/S-1-5/$R1.jpg", "Google Photos/Trash/a.jpg", "@eaDir/notes.txt"]
    ignored += ["RECYCLER/a.jpg", "...and then.mp4", "._a.jpg", ".DS_Store"]
    names = [*kept, *ignored, "a.DNG", "b.dng", "a.jpg.json", "LICENSE"]
    touch(tmp_path, *names)
    assert found(tmp_path) == kept
    memory = fsspec.filesystem("memory")
    memory.pipe({f"{tmp_path}/{name}": b"x" for name in names})
    for root in (str(tmp_path), f"memory://{tmp_path}"):
        listing = list_media([root, root, f"{root}/b.dng"])
        assert [name.removeprefix(f"{root}/") for name in listing.files] == [*kept, "b.dng"]
        assert listing.count_passed_over() == {
            ".dng": 1, ".json": 1, "no suffix": 1, "hidden files": 3, "hidden or system folders": 5
        }  # fmt: skip
    memory.rm(str(tmp_path), recursive=True)


def test_what_cameras_and_recorders_write_is_taken(tmp_path):
    names = ["a.HIF", "b.mpo", "c.insp", "d.insv", "e.TOD", "f.dav", "g.h264", "h.m2t"]
    touch(tmp_path, *names)
    write_numbered(tmp_path / "i.mpg", 3, codec="mpeg2video").rename(tmp_path / "i.MOD")
    write_numbered(tmp_path / "j.264", 3)
    assert found(tmp_path) == [*names, "i.MOD", "j.264"]


def test_other_files_with_a_cameras_suffix_are_passed_over(tmp_path):
    touch(tmp_path, "go.mod", "server.log.264", "server.log.360")
    assert found(tmp_path) == []


def test_an_action_cameras_small_copy_is_taken_only_without_its_video(tmp_path):
    videos = ["DJI_0001.MP4", "GL010043.LRV", "GX010042.MP4", "VID_20240101_120000_00_007.insv"]
    touch(tmp_path, *videos, "DJI_0001.LRF", "GL010042.LRV", "LRV_20240101_120000_11_007.lrv")
    assert found(tmp_path) == videos


def test_a_file_that_changes_while_it_is_read_gives_no_frames(tmp_path, monkeypatch):
    path, scan = write_numbered(tmp_path / "a.ts", 10), _pyav.scan

    def scan_and_append(*given):
        table = scan(*given)
        path.write_bytes(path.read_bytes() * 2)
        return table

    monkeypatch.setattr(_pyav, "scan", scan_and_append)
    with pytest.raises(MediaError, match="changed while it was being read"):
        read_frames(path)


def test_links_are_followed_and_loops_end(tmp_path):
    touch(tmp_path, "root/real/a.mp4", "outside/b.mp4", "neighbour.mp4")
    root = tmp_path / "root"
    for name, target in {"alias": "real", "out": "../outside", "up": "..", "self": "self"}.items():
        (root / name).symlink_to(target)
    (root / "real/back").symlink_to(root)
    assert found(root) == ["out/b.mp4", "real/a.mp4"]


def test_pipes_and_dead_links_are_reported_and_not_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe.mp4")
    (tmp_path / "dead.mp4").symlink_to("nowhere")
    reasons = {Path(fault.path).name: fault.reason for fault in list_media([str(tmp_path)]).failed}
    assert reasons == {"dead.mp4": "no such file or folder", "pipe.mp4": "not a regular file"}
    with pytest.raises(MediaError, match="not a regular file"):
        read_frames(tmp_path / "pipe.mp4")


HLS = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.m3u8", HLS.format("private.ts")),
        ("list.m3u8", HLS.format("URL/a.ts")),
        ("clip.mp4", "ffconcat version 1.0\nfile private.ts\n"),
    ],
)
def test_a_playlist_reaches_no_other_file_and_no_network(name, text, tmp_path):
    write_numbered(tmp_path / "private.ts", 25)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        (tmp_path / name).write_text(text.replace("URL", url))
        with pytest.raises(MediaError, match="not a video"):
            read_frames(tmp_path / name)
        with pytest.raises(MediaError, match="only local files"):
            read_frames(f"{url}/a.mp4")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("name", ["concat:a.mp4", "pipe:0.mp4", "a%03d.mp4", "caf\udce9.mp4"])
def test_any_name_is_just_a_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_numbered(tmp_path / "clip.mp4", 10).rename(name)
    assert numbers(read_frames(name, 2).pixels) == [2, 7]


def test_cgroup_quotas_are_read_at_every_level(tmp_path):
    (tmp_path / "pod/job").mkdir(parents=True)
    (tmp_path / "membership").write_text("0::/pod/job\n")
    (tmp_path / "pod/cpu.max").write_text("250000 100000\n")
    (tmp_path / "pod/job/cpu.max").write_text("max 100000\n")
    assert cgroup_quotas(tmp_path / "membership", tmp_path) == [3]
