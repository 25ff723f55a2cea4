import numpy as np
import pytest
from PIL import Image

from reelvec import MediaError, read_frames
from support.clips import numbers
from support.make_media import draw, read_marks


def card(number):
    return Image.fromarray(draw(number, (160, 120), (25, 205, 40)))


def test_a_phones_heic_is_read_upright(tmp_path):
    import pillow_heif

    pillow_heif.register_heif_opener()
    tags = Image.Exif()
    tags[0x0112] = 6
    card(7).rotate(90, expand=True).save(tmp_path / "IMG.HEIC", exif=tags.tobytes())
    marks = read_marks(read_frames(tmp_path / "IMG.HEIC", 1).pixels[0])
    assert (marks["frame"], marks["upright"]) == (7, True)


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.avif", "a.gif"])
def test_animations_are_sampled_by_time(name, tmp_path):
    card(0).save(
        tmp_path / name, save_all=True, append_images=[card(1), card(2)], duration=[100, 600, 100]
    )
    frames = read_frames(tmp_path / name, 8)
    assert numbers(frames.pixels) == [0, 1, 1, 1, 1, 1, 1, 2]
    assert frames.seconds[[0, 1, -1]].tolist() == [0, 0.1, 0.7]


@pytest.mark.parametrize("kind", ["MPO", "TIFF"])
def test_further_pages_are_not_frames(kind, tmp_path):
    card(3).save(tmp_path / "a.jpg", kind, save_all=True, append_images=[card(4)])
    assert numbers(read_frames(tmp_path / "a.jpg", 2).pixels) == [3, 3]


@pytest.mark.parametrize("name", ["a.png", "a.gif", "a.webp"])
def test_truncated_images_are_refused(name, tmp_path):
    path = tmp_path / name
    card(0).save(path, save_all=True, append_images=[card(n) for n in range(1, 9)], duration=100)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    with pytest.raises(MediaError, match=name):
        read_frames(path)


@pytest.mark.parametrize("side", [13_000, 20_000])
def test_huge_images_are_refused_from_the_header(side, tmp_path):
    (tmp_path / "huge.pgm").write_bytes(f"P5 {side} {side} 255 ".encode() + bytes(100))
    with pytest.raises(MediaError, match="past the limit of 160,000,000 pixels"):
        read_frames(tmp_path / "huge.pgm")


def test_a_read_too_large_for_memory_is_refused(tmp_path):
    Image.fromarray(np.zeros((2000, 2000), np.uint8)).save(tmp_path / "a.png")
    with pytest.raises(MediaError, match="more than 8 GiB"):
        read_frames(tmp_path / "a.png", 1024)


@pytest.mark.parametrize("ending", [b"", b";" + b"junk" * 1000])
def test_a_gif_with_an_odd_ending_is_whole(ending, tmp_path):
    path = tmp_path / "a.gif"
    card(0).save(path, save_all=True, append_images=[card(1)], duration=100)
    path.write_bytes(path.read_bytes()[:-1] + ending)
    assert numbers(read_frames(path, 2).pixels) == [0, 1]
