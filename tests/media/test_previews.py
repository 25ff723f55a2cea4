"""A thumbnail or a preview reads only around its moment, and shows what a whole scan would."""

import io

import av
import numpy as np
import psutil
import pytest
from PIL import Image

from reelvec.media.reader import open_media
from reelvec.media.requests import View
from reelvec.media.video import Video, packets
from reelvec.media.writing import render
from support.clips import numbers, sampled_numbers, write_numbered

LONG_VIDEO_ENCODINGS = {
    "a.mp4": "-c:v libx264 -preset superfast -g 50 -x264-params open-gop=1",
    "fields.mov": "-c:v libx264 -preset superfast -g 50 -flags +ildct+ilme",
    "a.mkv": "-c:v libx264 -preset superfast -g 50",
    "a.ts": "-c:v libx264 -preset superfast -g 50",
    "a.mpg": "-c:v mpeg2video -bf 2 -q:v 8",
    "a.avi": "-c:v mpeg4 -bf 2 -q:v 8",
}


def rendered(path, view):
    with open_media(str(path)) as media:
        return render(media, view)


def thumbnail(path, seconds):
    return Image.open(io.BytesIO(rendered(path, View(seconds, 128))))


@pytest.fixture(scope="module", params=LONG_VIDEO_ENCODINGS)
def long_video(request, ffmpeg, tmp_path_factory):
    """Two minutes of noisy video, in several megabytes."""
    path = tmp_path_factory.mktemp("long") / request.param
    part = path.with_stem("part")
    source = "-f lavfi -i testsrc2=s=160x96:d=7,noise=alls=40:allf=t"
    ffmpeg(source, LONG_VIDEO_ENCODINGS[path.name], part)
    ffmpeg("-stream_loop 17 -i", part, "-c copy", path)
    return path


@pytest.fixture
def excerpts_of_small_files(monkeypatch):
    monkeypatch.setattr(packets, "_MIN_BYTES_FOR_EXCERPT", 0)


def test_a_thumbnail_is_that_of_the_whole_timeline(long_video, monkeypatch):
    views = [View(seconds, 160) for seconds in (0, 0.1, 7, 8.99, 31.33)]
    from_excerpts = [rendered(long_video, view) for view in views]
    monkeypatch.setattr(Video, "narrow", lambda *_: None)
    assert from_excerpts == [rendered(long_video, view) for view in views]


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux counts the bytes that come from its cache")
def test_a_thumbnail_reads_little_of_the_file(long_video):
    thumbnail(long_video, 0)  # loads the modules
    before = psutil.Process().io_counters().read_chars
    thumbnail(long_video, 100)
    bytes_read = psutil.Process().io_counters().read_chars - before
    assert bytes_read < long_video.stat().st_size / 2


@pytest.mark.usefixtures("excerpts_of_small_files")
@pytest.mark.parametrize(("seconds", "number"), [(3, 75), (13, 75), (99, 249)])
def test_a_thumbnail_of_joined_recordings_counts_them_all(seconds, number, tmp_path):
    path = write_numbered(tmp_path / "joined.ts", 250, g="25")
    path.write_bytes(path.read_bytes() * 2)
    assert numbers([np.asarray(thumbnail(path, seconds))]) == [number]


@pytest.mark.usefixtures("excerpts_of_small_files")
def test_a_thumbnail_of_a_webm_whose_transparency_has_other_keyframes(ffmpeg, tmp_path):
    for name, gop in (("colour.webm", 5), ("alpha.webm", 100)):
        options = f"-c:v libvpx -auto-alt-ref 0 -pix_fmt yuva420p -g {gop}"
        ffmpeg("-f lavfi -i testsrc2=s=128x96:d=1", options, tmp_path / name)
    with (
        av.open(tmp_path / "colour.webm") as colour,
        av.open(tmp_path / "alpha.webm") as alpha,
        av.open(tmp_path / "a.webm", "w") as joined,
    ):
        stream = joined.add_stream_from_template(colour.streams.video[0])
        stream.metadata["alpha_mode"] = "1"
        for packet, alpha_packet in zip(colour.demux(), alpha.demux(), strict=True):
            if packet.size:
                packet.set_sidedata(alpha_packet.get_sidedata("matroska_block_additional"))
                packet.stream = stream
                joined.mux(packet)
    assert thumbnail(tmp_path / "a.webm", 0.9).size == (128, 96)


@pytest.mark.usefixtures("excerpts_of_small_files")
def test_a_preview_holds_the_next_ten_seconds(tmp_path):
    path = write_numbered(tmp_path / "a.mp4", 200, rate=5, g="10")
    (tmp_path / "preview.mp4").write_bytes(rendered(path, View(15, 128, moving=True)))
    assert sampled_numbers(tmp_path / "preview.mp4", 10) == list(range(77, 125, 5))
