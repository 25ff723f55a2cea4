import struct

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from reelvec import MediaError, read_frames
from reelvec.media.reader import open_media
from support.clips import numbers
from support.make_media import draw, read_marks


def card(number):
    return Image.fromarray(draw(number, (160, 120), (25, 205, 40)))


def test_a_phones_heic_is_read_upright(tmp_path):
    pillow_heif.register_heif_opener()
    tags = Image.Exif()
    tags[0x0112] = 6
    card(7).rotate(90, expand=True).save(tmp_path / "IMG.HEIC", exif=tags.tobytes())
    marks = read_marks(read_frames(tmp_path / "IMG.HEIC", 1).pixels[0])
    assert (marks["frame"], marks["upright"]) == (7, True)


def test_a_photo_of_200_megapixels_is_read_upright_at_half_its_size(tmp_path):
    photo = Image.new("L", (16320, 12240))
    photo.paste(255, (0, 0, 8160, 6120))
    photo.save(path := tmp_path / "a.jpg", exif=exif(6))
    with open_media(str(path)) as media:
        [picture] = media.pictures([0])
    assert picture.size == (6120, 8160)
    assert np.asarray(picture.resize((2, 2), 0))[..., 0].tolist() == [[0, 255], [0, 0]]


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.avif", "a.gif"])
def test_animations_are_sampled_by_time(name, tmp_path):
    card(0).save(
        tmp_path / name, save_all=True, append_images=[card(1), card(2)], duration=[100, 600, 100]
    )
    frames = read_frames(tmp_path / name, 8)
    assert numbers(frames.pixels) == [0, 1, 1, 1, 1, 1, 1, 2]
    assert frames.seconds[[0, 1, -1]].tolist() == [0, 0.1, 0.7]


def test_a_jpegs_further_images_are_not_frames(tmp_path):
    card(3).save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[card(4)])
    assert numbers(read_frames(tmp_path / "a.jpg", 2).pixels) == [3, 3]


@pytest.mark.parametrize("name", ["a.png", "a.gif", "a.webp"])
def test_truncated_images_are_refused(name, tmp_path):
    path = tmp_path / name
    card(0).save(path, save_all=True, append_images=[card(n) for n in range(1, 9)], duration=100)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    with pytest.raises(MediaError, match=name):
        read_frames(path)


@pytest.mark.parametrize("name", ["a.heic", "a.avif", "a.webp", "a.jpg", "a.png"])
def test_half_copied_photos_are_refused(name, tmp_path):
    pillow_heif.register_heif_opener()
    path, noise = (
        tmp_path / name,
        np.random.default_rng(0).integers(0, 256, (192, 192, 3), np.uint8),
    )
    Image.fromarray(noise).save(path, quality=90, speed=10, enc_params={"preset": "ultrafast"})
    assert read_frames(path, 1).pixels.shape == (1, 192, 192, 3)
    data = path.read_bytes()
    for size in (0, len(data)):  # some programs reserve the whole size first
        path.write_bytes(data[: len(data) // 2].ljust(size, b"\0"))
        with pytest.raises(MediaError, match=r"truncated|broken"):
            read_frames(path)


def test_only_a_jpegs_own_end_mark_lets_zeros_follow(tmp_path):
    card(3).save(path := tmp_path / "a.jpg", comment=b"a thumbnail's end: \xff\xd9")
    data = path.read_bytes()
    path.write_bytes(data + bytes(9000))
    assert numbers(read_frames(path, 1).pixels) == [3]
    path.write_bytes(data[:-1000] + bytes(9000))
    with pytest.raises(MediaError, match="the file is truncated"):
        read_frames(path)


def test_a_heic_that_libheif_refuses_is_not_read_as_a_video(tmp_path):
    pillow_heif.from_pillow(card(1)).save(path := tmp_path / "a.heic")
    path.write_bytes(path.read_bytes().replace(b"pitm", b"free"))
    with pytest.raises(MediaError, match="the image is damaged"):
        read_frames(path)


def test_a_jpeg_with_a_broken_header_is_called_damaged(tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(MediaError, match="the image is damaged"):
        read_frames(path)


def exif(orientation, *tags):
    tags = (0x0112, 3, 1, bytes([orientation])), *tags
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif"])
def test_every_orientation_is_pillows_own(name, tmp_path):
    for orientation in range(1, 9):
        card(7).save(path := tmp_path / name, exif=exif(orientation))
        with Image.open(path) as image:
            assert np.array_equal(read_frames(path, 1).pixels[0], ImageOps.exif_transpose(image))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_odd_exif_tags_do_not_cost_the_photo(name, tmp_path):
    text_for_a_number, negative = (0x011A, 2, 3, b"72"), (0x0213, 8, 1, b"\xff\xff")
    for turn, tags in [(90, exif(6, text_for_a_number, negative)), (0, b"Exif\0\0no tags here")]:
        card(7).rotate(turn, expand=True).save(tmp_path / name, exif=tags)
        marks = read_marks(read_frames(tmp_path / name, 1).pixels[0])
        assert (marks["frame"], marks["upright"]) == (7, True)


@pytest.mark.parametrize("ending", [b"", b";" + b"junk" * 1000])
def test_a_gif_with_an_odd_ending_is_whole(ending, tmp_path):
    path = tmp_path / "a.gif"
    card(0).save(path, save_all=True, append_images=[card(1)], duration=100)
    path.write_bytes(path.read_bytes()[:-1] + ending)
    assert numbers(read_frames(path, 2).pixels) == [0, 1]
