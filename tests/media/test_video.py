import re
import struct
from unittest.mock import Mock

import av
import numpy as np
import pytest
from PIL import Image

from reelvec import InputError, MediaError, read_frames
from reelvec.media import _heap
from reelvec.media import video as _pyav
from reelvec.media.reader import open_media
from reelvec.media.writing import write_video
from support import check_media, make_media
from support.clips import middles, numbers, write_numbered


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_awkward_files_with_known_answers(seed, ffmpeg, tmp_path, monkeypatch):
    expected = make_media.generate(tmp_path, seed)
    monkeypatch.chdir(tmp_path)
    tolerance = expected["colour_tolerance"]
    faults = {n: check_media.fault(n, want, tolerance) for n, want in expected["files"].items()}
    assert len(faults) >= 50
    assert {name: fault for name, fault in faults.items() if fault} == {}


def x264(params):
    return {"codec": "libx264", "x264-params": f"keyint=40:scenecut=0:b-adapt=0:{params}"}


def x265(params):
    return {"codec": "libx265", "x265-params": f"log-level=none:keyint=40:scenecut=0:{params}"}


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


@pytest.mark.parametrize("name", PLANNED | UNPLANNED)
def test_frames_equal_a_plain_full_decode(name, tmp_path, monkeypatch):
    path = write_numbered(tmp_path / name, 230, **(PLANNED | UNPLANNED)[name])
    with av.open(path) as container:
        plain = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    if name in PLANNED:
        monkeypatch.delattr(_pyav.Video, "_decode_fully")
    for count in (1, 2, 7, 16, 97, 300):
        frames = read_frames(path, count)
        assert np.array_equal(frames.pixels, plain[middles(230, count)]), count
        assert frames.seconds == pytest.approx(np.array(middles(230, count)) / 25)


def test_only_the_needed_frames_are_decoded(tmp_path, monkeypatch):
    path = write_numbered(tmp_path / "long.mp4", 800, **x264("bframes=3"))
    decoded, original = [], _pyav.Video._frames_of_run

    def counting(video, run):
        for frame in original(video, run):
            decoded.append(frame.pts)
            yield frame

    monkeypatch.setattr(_pyav.Video, "_frames_of_run", counting)
    assert numbers(read_frames(path, 4).pixels) == [100, 300, 500, 700]
    assert len(decoded) <= 4 * 12  # each prefix has 21 frames, and half are never referred to


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
def test_a_container_that_calls_every_frame_a_keyframe_is_not_believed(codec, tmp_path):
    path = write_numbered(tmp_path / "clip.mp4", 120, codec=codec, g="50")
    want = read_frames(path, 5).pixels
    path.write_bytes(path.read_bytes().replace(b"stss", b"free"))
    assert np.array_equal(read_frames(path, 5).pixels, want)


def test_joined_transport_streams_play_one_after_the_other(tmp_path):
    part = write_numbered(tmp_path / "part.ts", 50).read_bytes()
    (tmp_path / "joined.ts").write_bytes(part + part)
    assert numbers(read_frames(tmp_path / "joined.ts", 4).pixels) == [12, 37, 12, 37]


def test_a_capture_that_starts_inside_a_gop_starts_at_its_first_keyframe(tmp_path):
    path = write_numbered(tmp_path / "cut.ts", 120, **x264("bframes=3"))
    path.write_bytes(path.read_bytes()[188 * 25 :])
    assert numbers(read_frames(path, 4).pixels) == [50, 70, 90, 110]


def test_a_mirroring_matrix_is_applied(tmp_path):
    path = write_numbered(tmp_path / "selfie.mov", 5)
    upright, data = read_frames(path, 1).pixels, bytearray(path.read_bytes())
    struct.pack_into(">i", data, data.rindex(b"tkhd") + 44, -1 << 16)
    path.write_bytes(data)
    assert np.array_equal(read_frames(path, 1).pixels, upright[:, :, ::-1])


def test_pq_video_is_tone_mapped(ffmpeg, tmp_path):
    to_pq = "zscale=tin=bt709:pin=bt709:min=bt709:t=smpte2084:p=bt2020:m=bt2020nc:npl=203"
    source = "-f lavfi -i color=0xD02020:s=64x64:d=0.2 -vf scale=out_color_matrix=bt709,"
    tags = "-colorspace bt2020nc -color_primaries bt2020 -color_trc smpte2084"
    ffmpeg(f"{source}format=yuv420p10le,{to_pq} {tags} -c:v libx264", tmp_path / "pq.mp4")
    red, green, blue = read_frames(tmp_path / "pq.mp4", 1).pixels[0, 32, 32].tolist()
    assert red > 2.5 * max(green, blue)  # read as SDR, the ratio is about 1.5


@pytest.mark.parametrize("name", ["a.mkv", "a.avi", "a.flv", "a.mp4"])
def test_truncated_files_are_refused(name, tmp_path):
    path = write_numbered(tmp_path / name, 100)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(MediaError, match=f"{name}: the file is truncated"):
        read_frames(path)


@pytest.mark.parametrize("name", ["a.wmv", "a.ogv", "zeros.mkv", "zeros.avi"])
def test_other_unfinished_downloads_are_refused(name, ffmpeg, tmp_path):
    path = tmp_path / name
    ffmpeg("-i", write_numbered(tmp_path / "source.mp4", 200), path)
    assert numbers(read_frames(path, 2).pixels) == [50, 150]
    half = path.read_bytes()[: path.stat().st_size // 2]
    path.write_bytes(half.ljust(path.stat().st_size * name.startswith("zeros"), b"\0"))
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


@pytest.mark.parametrize("name", ["live.webm", "browser.webm"])
def test_a_live_webm_that_ends_inside_a_packet_is_refused(name, ffmpeg, tmp_path):
    path = tmp_path / name
    options = "-live 1 -c:v libvpx -deadline realtime"
    ffmpeg("-i", write_numbered(tmp_path / "source.mp4", 100), "-q:v 2", options, path)
    data = path.read_bytes()
    if name.startswith("browser"):  # its clusters have no size either
        size = rb"(?<=\x1f\x43\xb6\x75)(?:[\x40-\x7f].|[\x20-\x3f]..)"
        data = re.sub(size, b"\x01" + b"\xff" * 7, data, flags=re.DOTALL)
    for trailer in (b"", b"a recorder's trailer"):
        path.write_bytes(data + trailer)
        assert numbers(read_frames(path, 2).pixels) == [25, 75]
    path.write_bytes(data[: len(data) // 2 + 77])
    with pytest.raises(MediaError, match="the file is truncated"):
        read_frames(path)


def test_a_cameras_trailer_is_not_taken_for_truncation(tmp_path):
    path = write_numbered(tmp_path / "a.mp4", 10)
    path.write_bytes(path.read_bytes() + b"\x7f\xff\x00\x00SEFT trailer")
    assert numbers(read_frames(path, 2).pixels) == [2, 7]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_download_with_a_hole_does_not_pass_for_whole(name, tmp_path):
    path = write_numbered(tmp_path / name, 400, g="25")
    data = bytearray(path.read_bytes())
    start, stop = len(data) * 3 // 10, len(data) * 7 // 10
    data[start:stop] = bytes(stop - start)
    path.write_bytes(data)
    with pytest.raises(MediaError, match="damaged"):
        read_frames(path)


@pytest.mark.parametrize("count", [0, -1, 1025, 2.5])
def test_frame_counts_are_limited(count):
    with pytest.raises(InputError, match="1 to 1024"):
        read_frames("any.mp4", count)


def test_real_clips_equal_a_plain_full_decode(real_data):
    paths = sorted([*real_data.rglob("*.avi"), *real_data.rglob("*.mp4")])
    assert paths
    for path in paths:
        with open_media(str(path)) as media:
            times = media.timeline.times_us.tolist()[3::17]
            planned = [picture.tobytes() for picture in media.pictures(times)]
            wanted = media.table.shown[3::17].tolist()
            full = [media.painter.paint(frame).tobytes() for frame in media._decode_fully(wanted)]
        assert planned == full, path


@pytest.mark.parametrize("name", ["a.mkv", "a.avi"])
def test_a_long_still_stretch_is_not_taken_for_damage(name, ffmpeg, tmp_path):
    source = write_numbered(tmp_path / "source.mp4", 300)
    drop = "-vf select=not(between(n\\,50\\,250)) -fps_mode passthrough -c:v mpeg4 -q:v 2"
    ffmpeg("-i", source, drop, tmp_path / name)
    assert numbers(read_frames(tmp_path / name, 4).pixels) == [37, 49, 49, 262]


def test_the_heap_is_trimmed_once_in_four_4k_videos(tmp_path, monkeypatch):
    black = Image.new("RGB", (3840, 2160))
    write_video(tmp_path / "a.mp4", [black], 25, options={"preset": "ultrafast"})
    monkeypatch.setattr(_heap, "_trim", trim := Mock(wraps=_heap._trim))
    for _ in range(8):
        read_frames(tmp_path / "a.mp4", 1)
    assert trim.call_count == 2
