"""`read_frames` opens the one file that it is given, whatever its name, and nothing else."""

import os
import socket

import pytest

from reelvec import InputError, MediaError, read_frames
from reelvec.media.video import Video
from support.clips import sampled_numbers, write_numbered

HLS = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"


@pytest.mark.parametrize("count", [0, -1, 1025, 2.5])
def test_frame_counts_are_limited(count):
    with pytest.raises(InputError, match="1 to 1024"):
        read_frames("any.mp4", count)


@pytest.mark.parametrize("name", ["concat:a.mp4", "pipe:0.mp4", "a%03d.mp4", "caf\udce9.mp4"])
def test_any_name_is_just_a_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_numbered(tmp_path / "clip.mp4", 10).rename(name)
    assert sampled_numbers(name, 2) == [2, 7]


def test_a_pipe_is_not_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe.mp4")
    with pytest.raises(MediaError, match="not a regular file"):
        read_frames(tmp_path / "pipe.mp4")


def test_a_file_that_changes_while_it_is_read_gives_no_frames(tmp_path, monkeypatch):
    path = write_numbered(tmp_path / "a.ts", 10)
    rasters = Video.rasters

    def append_and_decode(video, times_us):
        path.write_bytes(path.read_bytes() * 2)
        return rasters(video, times_us)

    monkeypatch.setattr(Video, "rasters", append_and_decode)
    with pytest.raises(MediaError, match="changed while it was being read"):
        read_frames(path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.m3u8", HLS.format("private.ts")),
        ("list.m3u8", HLS.format("URL/a.ts")),
        ("clip.mp4", "ffconcat version 1.0\nfile private.ts\n"),
    ],
    ids=["a local playlist", "a remote playlist", "a concatenation script"],
)
def test_a_playlist_reaches_no_other_file_and_no_network(name, text, tmp_path):
    write_numbered(tmp_path / "private.ts", 25)
    with socket.create_server(("127.0.0.1", 0)) as server:
        host, port = server.getsockname()
        url = f"http://{host}:{port}"
        (tmp_path / name).write_text(text.replace("URL", url))
        with pytest.raises(MediaError, match="not a video"):
            read_frames(tmp_path / name)
        with pytest.raises(MediaError, match="only local files"):
            read_frames(f"{url}/a.mp4")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):  # nothing has connected
            server.accept()
