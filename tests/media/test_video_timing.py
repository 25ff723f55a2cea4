"""A video's time is a player's, though its clock pauses or jumps, or it begins anywhere."""

import struct
from fractions import Fraction

import av
import pytest

from reelvec.media import AS_VIEWERS_SHOW, FIRST_REVISION
from reelvec.media.reader import open_media
from support.clips import card, revision_of, sampled_numbers, write_numbered

PAUSED = [*range(20), *range(1000, 1020)]  # frame 19 stays on screen for most of the time


def write_at(path, ticks, codec="libx264", **options):
    """Write numbered frames that are shown at these 25ths of a second."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, options, width=128, height=96)
        for number, tick in enumerate(ticks):
            frame = av.VideoFrame.from_image(card(number))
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
    path = write_at(tmp_path / name, PAUSED, **options)
    assert sampled_numbers(path, 4) == [19, 19, 19, 19]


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
    joined = join(tmp_path / "joined.ts", part, part)
    assert sampled_numbers(joined, 4) == [19, 19, 19, 19]


def test_joined_recordings_play_one_after_the_other(tmp_path):
    part = write_numbered(tmp_path / "part.ts", 50)
    joined = join(tmp_path / "joined.ts", part, part)
    assert sampled_numbers(joined, 4) == [12, 37, 12, 37]


def test_joined_recordings_whose_times_stay_are_not_revised(tmp_path):
    part = write_numbered(tmp_path / "part.ts", 50)
    assert revision_of(join(tmp_path / "joined.ts", part, part)) == FIRST_REVISION


def test_a_capture_that_starts_inside_a_gop_starts_at_its_first_keyframe(tmp_path):
    options = {"x264-params": "keyint=40:scenecut=0:b-adapt=0:bframes=3"}
    path = write_numbered(tmp_path / "cut.ts", 120, **options)
    path.write_bytes(path.read_bytes()[188 * 25 :])
    assert sampled_numbers(path, 4) == [50, 70, 90, 110]


@pytest.mark.parametrize("name", ["cut.h264", "cut.mkv", "cut.avi"])
def test_an_export_that_starts_inside_a_gop_starts_at_its_first_keyframe(name, ffmpeg, tmp_path):
    source = write_numbered(tmp_path / "whole.h264", 160, g="80", bf="0", sc_threshold="0")
    ffmpeg("-r 25 -i", source, "-c copy -bsf:v noise=drop=lt(n\\,5)", tmp_path / name)
    assert sampled_numbers(tmp_path / name, 4) == [90, 110, 130, 150]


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
    assert len(set(sampled_numbers(tmp_path / name, 4))) == 4


def test_a_dahua_recording_is_read(tmp_path):
    source = write_numbered(tmp_path / "source.h264", 40, bf="0", g="10")
    recorded = b""
    with av.open(source) as container:
        packets = (packet for packet in container.demux() if packet.size)
        for number, packet in enumerate(packets):
            about = bytes([0x80, 0, 128 // 8, 96 // 8, 0x81, 0, 8, 25])  # size, H.264 and rate
            kind = 0xFD if packet.is_keyframe else 0xFC
            length = 32 + len(about) + packet.size
            date = 20 << 26 | 1 << 22 | 1 << 17 | number // 25
            head = struct.pack("<4sB3xIIIHBx", b"DHAV", kind, number, length, date, 40 * number, 8)
            recorded += head + about + bytes(packet) + struct.pack("<4sI", b"dhav", length)
    (tmp_path / "channel1.dav").write_bytes(recorded)
    assert sampled_numbers(tmp_path / "channel1.dav", 4) == pytest.approx([5, 15, 25, 35], abs=1)
