"""A file's facts are what it says of itself, at the size that a viewer shows."""

from datetime import datetime

import pytest
from PIL import ExifTags, Image
from PIL.ExifTags import Base as Tag

from reelvec.media.facts import MediaFacts, photo_taken_us, video_taken_us
from reelvec.media.reader import open_media
from support.clips import write_clip


def microseconds(text):
    return round(datetime.fromisoformat(text).timestamp() * 1e6)


def facts_of(path):
    """Return a file's facts, which must be the same whether or not it has been decoded."""
    with open_media(str(path)) as media:
        facts = media.facts()
    with open_media(str(path)) as media:
        [picture] = media.pictures([0])
        assert media.facts() == facts
        assert picture.size == (facts.width, facts.height)
    return facts


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "avif"])
def test_a_photo_has_its_cameras_time_and_its_upright_size(tmp_path, suffix):
    tags = Image.Exif()
    tags[Tag.Orientation] = 6
    camera = {Tag.DateTimeOriginal: "2024:07:01 00:30:00", Tag.OffsetTimeOriginal: "+02:00"}
    tags[ExifTags.IFD.Exif] = camera
    path = tmp_path / f"a.{suffix}"
    Image.new("RGB", (48, 32)).save(path, exif=tags.tobytes())
    assert facts_of(path) == MediaFacts("photo", microseconds("2024-06-30T22:30Z"), 0, 32, 48)


def test_a_video_has_its_containers_time_and_its_upright_size(tmp_path, ffmpeg):
    plain = facts_of(write_clip(tmp_path / "plain.mp4"))
    assert (plain.kind, plain.taken_us) == ("video", None)
    assert plain.duration_us > 0
    tag = "-metadata:s:v rotate=90 -metadata creation_time=2024-07-01T10:00:00Z"
    ffmpeg("-i", tmp_path / "plain.mp4", "-c copy", tag, tmp_path / "a.mp4")
    taken_us = microseconds("2024-07-01T10:00Z")
    turned = plain._replace(taken_us=taken_us, width=plain.height, height=plain.width)
    assert facts_of(tmp_path / "a.mp4") == turned


@pytest.mark.parametrize("suffix", ["gif", "webp"])
def test_a_picture_is_a_video_if_it_moves(tmp_path, suffix):
    red, blue = (Image.new("RGB", (16, 8), colour) for colour in ("red", "blue"))
    red.save(tmp_path / f"still.{suffix}")
    red.save(tmp_path / f"moving.{suffix}", save_all=True, append_images=[blue], duration=200)
    assert facts_of(tmp_path / f"still.{suffix}") == MediaFacts("photo", None, 0, 16, 8)
    assert facts_of(tmp_path / f"moving.{suffix}") == MediaFacts("video", None, 400_000, 16, 8)


@pytest.mark.parametrize("junk", ["0000:00:00 00:00:00", "    :  :     :  :  ", b"\xff", 7, ""])
def test_a_time_that_is_junk_is_left_out(junk):
    assert photo_taken_us({Tag.DateTimeOriginal: junk}) is None
    tags = {Tag.DateTimeOriginal: "2024:07:01 10:00:00\0", Tag.OffsetTimeOriginal: junk}
    assert photo_taken_us(tags) == microseconds("2024-07-01T10:00Z")


def test_a_phones_own_time_wins_and_an_unset_clock_says_nothing():
    tags = {"creation_time": "1970-01-01T00:00:00.000000Z"}
    assert video_taken_us(tags) is None
    tags = {
        "creation_time": "2025-01-01T00:00:00Z",
        "com.apple.quicktime.creationdate": "2024-07-01T12:00:00+0200",
    }
    assert video_taken_us(tags) == microseconds("2024-07-01T10:00Z")
