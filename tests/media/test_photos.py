"""Ordinary photos and animations are read upright and in time, and cut ones are refused."""

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from reelvec import MediaError, read_frames
from reelvec.media.reader import open_media
from support.clips import card, numbers, sampled_numbers
from support.make_media import read_marks
from support.photos import SHORT, TEXT, encoded, noise, raw_exif, shown

pytestmark = pytest.mark.usefixtures("heic_writer")
Tag = ExifTags.Base
SIGNED_SHORT = 8


def exif(orientation, *other_entries):
    return raw_exif((Tag.Orientation, SHORT, 1, bytes([orientation])), *other_entries)


def assert_shows_upright(path, number):
    marks = read_marks(shown(path))
    assert marks["frame"] == number
    assert marks["upright"]


def test_a_phones_heic_is_read_upright(tmp_path):
    tags = Image.Exif()
    tags[Tag.Orientation] = 6
    card(7).rotate(90, expand=True).save(tmp_path / "IMG.HEIC", exif=tags.tobytes())
    assert_shows_upright(tmp_path / "IMG.HEIC", 7)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif"])
def test_every_orientation_is_applied_as_pillow_applies_it(name, tmp_path):
    path = tmp_path / name
    for orientation in range(1, 9):
        card(7).save(path, exif=exif(orientation))
        with Image.open(path) as image:
            assert np.array_equal(shown(path), ImageOps.exif_transpose(image))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_odd_exif_tags_cost_neither_the_photo_nor_its_turn(name, tmp_path):
    text_for_a_number = (Tag.XResolution, TEXT, 3, b"72")
    negative = (Tag.YCbCrPositioning, SIGNED_SHORT, 1, b"\xff\xff")
    card(7).rotate(90, expand=True).save(tmp_path / name, exif=exif(6, text_for_a_number, negative))
    assert_shows_upright(tmp_path / name, 7)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_exif_that_is_junk_does_not_cost_the_photo(name, tmp_path):
    card(7).save(tmp_path / name, exif=b"Exif\0\0no tags here")
    assert_shows_upright(tmp_path / name, 7)


def test_a_photo_of_200_megapixels_is_read_upright_at_half_its_size(tmp_path):
    path = tmp_path / "a.jpg"
    photo = Image.new("L", (16320, 12240))
    photo.paste(255, (0, 0, 8160, 6120))
    photo.save(path, exif=exif(6))
    with open_media(str(path)) as media:
        [picture] = media.pictures([0])
    assert picture.size == (6120, 8160)
    quarters = np.asarray(picture.resize((2, 2), Image.Resampling.NEAREST).convert("L"))
    assert quarters.tolist() == [[0, 255], [0, 0]]


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.avif", "a.gif"])
def test_animations_are_sampled_by_time(name, tmp_path):
    path = tmp_path / name
    card(0).save(path, save_all=True, append_images=[card(1), card(2)], duration=[100, 600, 100])
    frames = read_frames(path, 8)
    assert numbers(frames.pixels) == [0, 1, 1, 1, 1, 1, 1, 2]
    assert frames.seconds[[0, 1, -1]].tolist() == [0, 0.1, 0.7]


def test_a_jpegs_further_images_are_not_frames(tmp_path):
    card(3).save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[card(4)])
    assert sampled_numbers(tmp_path / "a.jpg", 2) == [3, 3]


@pytest.mark.parametrize("name", ["a.png", "a.gif", "a.webp"])
def test_truncated_animations_are_refused(name, tmp_path):
    path = tmp_path / name
    later_frames = [card(number) for number in range(1, 9)]
    card(0).save(path, save_all=True, append_images=later_frames, duration=100)
    data = path.read_bytes()
    path.write_bytes(data[: len(data) * 6 // 10])
    with pytest.raises(MediaError, match=name):
        read_frames(path)


@pytest.mark.parametrize("name", ["a.heic", "a.avif", "a.webp", "a.jpg", "a.png"])
def test_half_copied_photos_are_refused(name, tmp_path):
    path = tmp_path / name
    noise(192).save(path, quality=90, speed=10, enc_params={"preset": "ultrafast"})
    assert shown(path).shape == (192, 192, 3)
    data = path.read_bytes()
    half = data[: len(data) // 2]
    padded_half = half.ljust(len(data), b"\0")  # some programs reserve the whole size first
    for unfinished in (half, padded_half):
        path.write_bytes(unfinished)
        with pytest.raises(MediaError, match=r"truncated|broken"):
            read_frames(path)


def test_only_a_jpegs_own_end_mark_lets_zeros_follow(tmp_path):
    path = tmp_path / "a.jpg"
    data = encoded(card(3), "JPEG", comment=b"a thumbnail's end: \xff\xd9")
    path.write_bytes(data + bytes(9000))
    assert sampled_numbers(path, 1) == [3]
    path.write_bytes(data[:-1000] + bytes(9000))
    with pytest.raises(MediaError, match="the file is truncated"):
        read_frames(path)


def test_a_heic_that_libheif_refuses_is_not_read_as_a_video(tmp_path):
    path = tmp_path / "a.heic"
    path.write_bytes(encoded(card(1), "HEIF").replace(b"pitm", b"free"))
    with pytest.raises(MediaError, match="the image is damaged"):
        read_frames(path)


def test_a_jpeg_with_a_broken_header_is_called_damaged(tmp_path):
    path = tmp_path / "a.jpg"
    path.write_bytes(b"\xff\xd8\xff")
    with pytest.raises(MediaError, match="the image is damaged"):
        read_frames(path)
