"""The planned decode gives the frames of a full one, and a damaged video is refused."""

import re
from unittest.mock import Mock

import av
import numpy as np
import pytest
from PIL import Image

from reelvec import MediaError, read_frames
from reelvec.media import video
from reelvec.media.reader import open_media
from reelvec.media.video import Video
from reelvec.media.writing import write_video
from support.clips import middles, numbers, sampled_numbers, write_numbered


def x264(params):
    return {"codec": "libx264", "x264-params": f"keyint=40:scenecut=0:b-adapt=0:{params}"}


def x265(params):
    return {"codec": "libx265", "x265-params": f"log-level=none:keyint=40:scenecut=0:{params}"}


def first_half(path):
    return path.read_bytes()[: path.stat().st_size // 2]


PLANNED = {
    "pyramid.mp4": x264("bframes=7"),
    "open_gop.mp4": x264("open-gop=1"),
    "open_gop.mkv": x264("open-gop=1"),
    "stream.ts": x264("bframes=3"),
    "flash.flv": x264("bframes=3"),
    "no_b.avi": x264("bframes=0"),
    "hevc.mp4": x265("open-gop=1"),
    "hevc_layers.mp4": x265("temporal-layers=3"),
    "vp9.webm": {"codec": "libvpx-vp9", "g": "40", "cpu-used": "8"},
    "mpeg4.avi": {"codec": "mpeg4", "g": "40"},
}
UNPLANNED = {
    "refresh.mp4": x264("intra-refresh=1"),
    "b_frames.avi": x264("bframes=3"),
    "raw.h264": x264("bframes=3"),
    "mpeg2.mpg": {"codec": "mpeg2video", "bf": "2"},
    "windows.wmv": {"codec": "wmv2"},
}
ENCODINGS = PLANNED | UNPLANNED


@pytest.mark.parametrize("name", ENCODINGS)
def test_frames_equal_a_plain_full_decode(name, tmp_path, monkeypatch):
    path = write_numbered(tmp_path / name, 230, **ENCODINGS[name])
    with av.open(path) as container:
        plain = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    if name in PLANNED:
        monkeypatch.delattr(Video, "_decode_fully")
    for count in (1, 2, 7, 16, 97, 300):
        frames = read_frames(path, count)
        expected = np.array(middles(230, count))
        assert np.array_equal(frames.pixels, plain[expected]), count
        assert frames.seconds == pytest.approx(expected / 25)


@pytest.mark.slow
def test_real_clips_equal_a_plain_full_decode(real_data):
    paths = sorted([*real_data.rglob("*.avi"), *real_data.rglob("*.mp4")])
    assert paths
    for path in paths:
        with open_media(str(path)) as media:
            wanted = media.table.shown[3::17].tolist()
            planned = list(media.pictures(media.timeline.times_us[3::17].tolist()))
            full = [media.painter.paint(frame) for frame in media._decode_fully(wanted)]
        assert planned == full, path


def test_only_the_needed_frames_are_decoded(tmp_path, monkeypatch):
    path = write_numbered(tmp_path / "long.mp4", 800, **x264("bframes=3"))
    frames_of_run = Video._frames_of_run
    decoded = []

    def noting_frames(video, run):
        for frame in frames_of_run(video, run):
            decoded.append(frame.pts)
            yield frame

    monkeypatch.setattr(Video, "_frames_of_run", noting_frames)
    assert sampled_numbers(path, 4) == [100, 300, 500, 700]
    assert 4 <= len(decoded) <= 4 * 12  # each run has 21 frames, and half are never referred to


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
def test_a_container_that_calls_every_frame_a_keyframe_is_not_believed(codec, tmp_path):
    path = write_numbered(tmp_path / "clip.mp4", 120, codec=codec, g="50")
    expected = read_frames(path, 5).pixels
    path.write_bytes(path.read_bytes().replace(b"stss", b"free"))  # the list of keyframes
    assert np.array_equal(read_frames(path, 5).pixels, expected)


@pytest.mark.parametrize("name", ["a.mkv", "a.avi", "a.flv", "a.mp4"])
def test_truncated_files_are_refused(name, tmp_path):
    path = write_numbered(tmp_path / name, 100)
    path.write_bytes(first_half(path))
    with pytest.raises(MediaError, match=f"{name}: the file is truncated"):
        read_frames(path)


@pytest.mark.parametrize(
    ("name", "is_padded"), [("a.wmv", False), ("a.ogv", False), ("a.mkv", True), ("a.avi", True)]
)
def test_other_unfinished_downloads_are_refused(name, is_padded, ffmpeg, tmp_path):
    path = tmp_path / name
    ffmpeg("-i", write_numbered(tmp_path / "source.mp4", 200), path)
    assert sampled_numbers(path, 2) == [50, 150]
    unfinished = first_half(path)
    if is_padded:
        unfinished = unfinished.ljust(path.stat().st_size, b"\0")
    path.write_bytes(unfinished)
    with pytest.raises(MediaError, match="the file is truncated"):
        read_frames(path)


@pytest.mark.parametrize("name", ["a.ts", "a.m2ts", "a.mpg", "a.vob"])
def test_a_recording_that_broke_off_is_read_to_its_end(name, ffmpeg, tmp_path):
    path = tmp_path / name
    ffmpeg("-i", write_numbered(tmp_path / "source.mp4", 100), "-q:v 2", path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 + 77])
    frames = read_frames(path, 8)
    assert numbers(frames.pixels) == [round(25 * seconds) for seconds in frames.seconds]
    assert frames.seconds[-1] > 1


@pytest.mark.parametrize("clusters_have_sizes", [True, False])  # a browser's have none
def test_a_live_webm_that_ends_inside_a_packet_is_refused(clusters_have_sizes, ffmpeg, tmp_path):
    path = tmp_path / "live.webm"
    options = "-q:v 2 -live 1 -c:v libvpx -deadline realtime"
    ffmpeg("-i", write_numbered(tmp_path / "source.mp4", 100), options, path)
    data = path.read_bytes()
    if not clusters_have_sizes:
        cluster_size = rb"(?<=\x1f\x43\xb6\x75)(?:[\x40-\x7f].|[\x20-\x3f]..)"
        data = re.sub(cluster_size, b"\x01" + b"\xff" * 7, data, flags=re.DOTALL)
    for trailer in (b"", b"a recorder's trailer"):
        path.write_bytes(data + trailer)
        assert sampled_numbers(path, 2) == [25, 75]
    path.write_bytes(data[: len(data) // 2 + 77])
    with pytest.raises(MediaError, match="the file is truncated"):
        read_frames(path)


def test_a_cameras_trailer_is_not_taken_for_truncation(tmp_path):
    path = write_numbered(tmp_path / "a.mp4", 10)
    path.write_bytes(path.read_bytes() + b"\x7f\xff\x00\x00SEFT trailer")
    assert sampled_numbers(path, 2) == [2, 7]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_download_with_a_hole_does_not_pass_for_whole(name, tmp_path):
    path = write_numbered(tmp_path / name, 400, g="25")
    data = bytearray(path.read_bytes())
    start = len(data) * 3 // 10
    end = len(data) * 7 // 10
    data[start:end] = bytes(end - start)
    path.write_bytes(data)
    with pytest.raises(MediaError, match="damaged"):
        read_frames(path)


@pytest.mark.parametrize("name", ["a.mkv", "a.avi"])
def test_a_long_still_stretch_is_not_taken_for_damage(name, ffmpeg, tmp_path):
    source = write_numbered(tmp_path / "source.mp4", 300)
    drop_the_middle = "-vf select=not(between(n\\,50\\,250)) -fps_mode passthrough"
    ffmpeg("-i", source, drop_the_middle, "-c:v mpeg4 -q:v 2", tmp_path / name)
    assert sampled_numbers(tmp_path / name, 4) == [37, 49, 49, 262]


def test_the_heap_is_trimmed_once_in_four_4k_videos(tmp_path, monkeypatch):
    black = Image.new("RGB", (3840, 2160))
    write_video(tmp_path / "a.mp4", [black], 25, options={"preset": "ultrafast"})
    trim_heap = Mock(wraps=video._trim_heap)
    monkeypatch.setattr(video, "_trim_heap", trim_heap)
    for _ in range(8):
        read_frames(tmp_path / "a.mp4", 1)
    assert trim_heap.call_count == 2


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_tags_that_are_not_utf8_do_no_harm(name, ffmpeg, tmp_path):
    source = write_numbered(tmp_path / "source.mp4", 20, bf="0")
    path = tmp_path / name
    tags = "-metadata title=cafe_ -metadata:s:v title=cafe_ -metadata:s:v handler_name=cafe_"
    ffmpeg("-i", source, "-c copy", tags, path)
    assert path.read_bytes().count(b"cafe_") >= 2
    want = sampled_numbers(path, 4)
    path.write_bytes(path.read_bytes().replace(b"cafe_", b"caf\xe9\xff"))
    assert sampled_numbers(path, 4) == want
