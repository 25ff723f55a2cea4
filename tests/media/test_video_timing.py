"""Clocks that pause or jump, recordings that begin anywhere, and views of one moment."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
import psutil
import pytest
from PIL import Image

from reelvec import read_frames
from reelvec.media import AS_VIEWERS_SHOW, FIRST_REVISION
from reelvec.media import video as _pyav
from reelvec.media.reader import open_media
from reelvec.media.requests import View
from reelvec.media.writing import render
from support.clips import numbers, revision_of, write_numbered
from support.make_media import draw

PAUSED = [*range(20), *range(1000, 1020)]


def write_at(path, ticks, codec="libx264", **options):
    """Write numbered frames that are shown at these 25ths of a second."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, options, width=128, height=96)
        for number, tick in enumerate(ticks):
            frame = av.VideoFrame.from_ndarray(draw(number, (128, 96), (25, 205, 40)))
            frame.pts = tick
            frame.time_base = Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def join(path, *parts):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.ts", {}),
        ("keyframe_after.ts", {"bf": "0", "g": "20"}),
        ("keyframe_after.m2ts", {"bf": "0", "g": "20"}),
        ("a.mpg", {"codec": "mpeg2video", "b": "4M", "g": "1", "qmax": "1", "qmin": "1"}),
    ],
)
def test_a_pause_in_a_stream_holds_its_picture(name, options, tmp_path):
    assert numbers(read_frames(write_at(tmp_path / name, PAUSED, **options), 4).pixels) == [19] * 4


def test_a_stream_with_a_pause_is_revised(tmp_path):
    assert revision_of(write_at(tmp_path / "a.ts", PAUSED)) == AS_VIEWERS_SHOW


@pytest.mark.parametrize("frames", [48, 50])
@pytest.mark.parametrize("suffix", ["ts", "m2ts"])
def test_a_later_recording_follows_without_a_pause(frames, suffix, tmp_path):
    first = write_at(tmp_path / f"first.{suffix}", range(2, 2 + frames))
    later = write_at(tmp_path / f"later.{suffix}", range(9000, 9000 + frames))
    with open_media(str(join(tmp_path / "joined.ts", first, later))) as media:
        assert media.timeline.times_us.tolist() == [40_000 * n for n in range(2 * frames)]


def test_a_pause_is_kept_in_joined_recordings(tmp_path):
    part = write_at(tmp_path / "part.ts", PAUSED)
    assert numbers(read_frames(join(tmp_path / "joined.ts", part, part), 4).pixels) == [19] * 4


def test_joined_recordings_whose_times_stay_are_not_revised(tmp_path):
    part = write_numbered(tmp_path / "part.ts", 50)
    assert revision_of(join(tmp_path / "joined.ts", part, part)) == FIRST_REVISION


@pytest.mark.parametrize("name", ["cut.h264", "cut.mkv", "cut.avi"])
def test_an_export_that_starts_inside_a_gop_starts_at_its_first_keyframe(name, ffmpeg, tmp_path):
    source = write_numbered(tmp_path / "whole.h264", 160, g="80", bf="0", sc_threshold="0")
    ffmpeg("-r 25 -i", source, "-c copy -bsf:v noise=drop=lt(n\\,5)", tmp_path / name)
    assert numbers(read_frames(tmp_path / name, 4).pixels) == [90, 110, 130, 150]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.h263", "-s 128x96"),
        ("a.cgi", "-c:v mjpeg -q:v 2 -f mpjpeg"),
        ("a.mjpeg", "-q:v 2"),
        ("a.swf", "-q:v 2"),
        ("a.hevc", "-x265-params log-level=none"),
    ],
)
def test_other_streams_are_read(name, options, ffmpeg, tmp_path):
    ffmpeg("-i", write_numbered(tmp_path / "source.mp4", 20), options, tmp_path / name)
    assert len(set(numbers(read_frames(tmp_path / name, 4).pixels))) == 4


def test_a_dahua_recording_is_read(tmp_path):
    source = write_numbered(tmp_path / "source.h264", 40, bf="0", g="10")
    recorded = b""
    with av.open(source) as container:
        for number, packet in enumerate(p for p in container.demux() if p.size):
            about = bytes([0x80, 0, 128 // 8, 96 // 8, 0x81, 0, 8, 25])  # size, H.264 and rate
            kind = 0xFD if packet.is_keyframe else 0xFC
            length = 32 + len(about) + packet.size
            date = 20 << 26 | 1 << 22 | 1 << 17 | number // 25
            head = struct.pack("<4sB3xIIIHBx", b"DHAV", kind, number, length, date, 40 * number, 8)
            recorded += head + about + bytes(packet) + struct.pack("<4sI", b"dhav", length)
    (tmp_path / "channel1.dav").write_bytes(recorded)
    frames = read_frames(tmp_path / "channel1.dav", 4)
    assert numbers(frames.pixels) == pytest.approx([5, 15, 25, 35], abs=1)


LONG = {
    "a.mp4": "-c:v libx264 -preset superfast -g 50 -x264-params open-gop=1",
    "fields.mov": "-c:v libx264 -preset superfast -g 50 -flags +ildct+ilme",
    "a.mkv": "-c:v libx264 -preset superfast -g 50",
    "a.ts": "-c:v libx264 -preset superfast -g 50",
    "a.mpg": "-c:v mpeg2video -bf 2 -q:v 8",
    "a.avi": "-c:v mpeg4 -bf 2 -q:v 8",
}


def write_long(ffmpeg, path):
    part = path.with_stem("part")
    ffmpeg("-f lavfi -i testsrc2=s=160x96:d=7,noise=alls=40:allf=t", LONG[path.name], part)
    ffmpeg("-stream_loop 17 -i", part, "-c copy", path)
    return path


def viewed(path, view):
    with open_media(str(path)) as media:
        return render(media, view)


@pytest.fixture(scope="module", params=LONG)
def long_video(request, ffmpeg, tmp_path_factory):
    return write_long(ffmpeg, tmp_path_factory.mktemp("long") / request.param)


def test_a_thumbnail_is_that_of_the_whole_timeline(long_video, monkeypatch):
    views = [View(seconds, 160) for seconds in (0, 0.1, 7, 8.99, 31.33)]
    narrowed = [viewed(long_video, view) for view in views]
    monkeypatch.setattr(_pyav.Video, "narrow", lambda *_: None)
    assert narrowed == [viewed(long_video, view) for view in views]


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux counts the bytes that come from its cache")
def test_a_thumbnail_reads_little_of_the_file(long_video):
    viewed(long_video, View(0, 160))  # loads the modules
    before = psutil.Process().io_counters().read_chars
    viewed(long_video, View(100, 160))
    assert psutil.Process().io_counters().read_chars - before < long_video.stat().st_size / 2


@pytest.mark.parametrize(("seconds", "number"), [(3, 75), (13, 75), (99, 249)])
def test_a_thumbnail_of_joined_recordings_counts_them_all(seconds, number, tmp_path, monkeypatch):
    monkeypatch.setattr(_pyav, "_EXCERPT_LEAST_BYTES", 0)
    part = write_numbered(tmp_path / "part.ts", 250, g="25")
    jpeg = viewed(join(tmp_path / "joined.ts", part, part), View(seconds, 128))
    assert numbers([np.asarray(Image.open(io.BytesIO(jpeg)))]) == [number]


def test_a_preview_holds_the_next_ten_seconds(tmp_path, monkeypatch):
    monkeypatch.setattr(_pyav, "_EXCERPT_LEAST_BYTES", 0)
    path = write_numbered(tmp_path / "a.mp4", 200, rate=5, g="10")
    (tmp_path / "preview.mp4").write_bytes(viewed(path, View(15, 128, moving=True)))
    assert numbers(read_frames(tmp_path / "preview.mp4", 10).pixels) == list(range(77, 125, 5))
