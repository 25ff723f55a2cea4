"""A still's turn, crop, pixel shape, pages and timing are those that a viewer shows."""

import struct

import numpy as np
import pytest
from PIL import ExifTags, Image

from reelvec import MediaError, read_frames
from reelvec.media import AS_VIEWERS_SHOW, FIRST_REVISION
from reelvec.media.colour import SRGB, rgb_profile
from reelvec.media.reader import open_media
from reelvec.media.sampling import DEFAULT_FRAMES, WINDOW_US, Sampling, distinct_times
from reelvec.media.stills import base, formats
from support.clips import revision_of
from support.photos import (
    SHORT,
    TEXT,
    difference,
    encoded,
    noise,
    raw_exif,
    scene,
    shown,
    with_property,
)

pytestmark = pytest.mark.usefixtures("heic_writer")

Tag = ExifTags.Base
Turn = Image.Transpose
STORED_AS = {  # how a picture is stored, by the EXIF orientation that turns it back
    2: Turn.FLIP_LEFT_RIGHT,
    3: Turn.ROTATE_180,
    4: Turn.FLIP_TOP_BOTTOM,
    5: Turn.TRANSPOSE,
    6: Turn.ROTATE_90,
    7: Turn.TRANSVERSE,
    8: Turn.ROTATE_270,
}


def heic_turned_in_exif_alone(image, orientation, camera_size):
    tags = Image.Exif()
    tags[Tag.Orientation] = 1
    width, height = camera_size
    tags[ExifTags.IFD.Exif] = {Tag.ExifImageWidth: width, Tag.ExifImageHeight: height}
    # The writer would copy any other orientation into the container.
    upright = struct.pack(">HHIH", Tag.Orientation, SHORT, 1, 1)
    turned = struct.pack(">HHIH", Tag.Orientation, SHORT, 1, orientation)
    return encoded(image, "HEIF", exif=tags.tobytes(), quality=90).replace(upright, turned)


@pytest.mark.parametrize("orientation", STORED_AS)
def test_a_heic_may_state_its_turn_in_exif_alone(orientation, tmp_path):
    image = scene().transpose(STORED_AS[orientation])
    path = tmp_path / "a.heic"
    path.write_bytes(heic_turned_in_exif_alone(image, orientation, image.size))
    assert difference(path, scene()) < 3
    assert revision_of(path) == AS_VIEWERS_SHOW


@pytest.mark.parametrize("orientation", STORED_AS)
@pytest.mark.parametrize("name", ["a.heic", "a.avif"])
def test_a_turn_that_the_container_states_too_is_made_once(name, orientation, tmp_path):
    tags = Image.Exif()
    tags[Tag.Orientation] = orientation
    scene().transpose(STORED_AS[orientation]).save(tmp_path / name, exif=tags.tobytes(), quality=90)
    assert difference(tmp_path / name, scene()) < 3
    assert revision_of(tmp_path / name) == FIRST_REVISION


def test_a_heic_that_a_converter_turned_is_not_turned_again(tmp_path):
    path = tmp_path / "a.heic"
    path.write_bytes(heic_turned_in_exif_alone(scene(), 6, (64, 96)))
    assert difference(path, scene()) < 3


def test_a_damaged_tag_does_not_hide_the_orientation(tmp_path):
    tags = raw_exif((Tag.Make, TEXT, 40, b"\0\0\1\0"), (Tag.Orientation, SHORT, 1, b"\6"))
    path = tmp_path / "a.jpg"
    scene().transpose(STORED_AS[6]).save(path, exif=tags, quality=95)
    assert difference(path, scene()) < 3


@pytest.mark.parametrize("kind", ["AVIF", "HEIF"])
def test_a_crop_is_made(kind, tmp_path):
    top_right = struct.pack(">8i", 48, 1, 32, 1, 24, 1, -16, 1)
    data = with_property(encoded(scene(), kind, quality=90), b"clap", top_right)
    path = tmp_path / "a"
    path.write_bytes(data)
    assert difference(path, scene().crop((48, 0, 96, 32))) < 4


@pytest.mark.parametrize("kind", ["AVIF", "HEIF"])
def test_wide_pixels_are_squared(kind, tmp_path):
    data = with_property(encoded(scene(), kind), b"pasp", struct.pack(">II", 3, 2))
    path = tmp_path / "a"
    path.write_bytes(data)
    assert shown(path).shape == (64, 144, 3)


@pytest.mark.parametrize(("orientation", "shape"), [(1, (128, 96, 3)), (6, (96, 128, 3))])
def test_a_faxs_tall_pixels_are_squared(orientation, shape, tmp_path):
    options = {
        "compression": "group3",
        "dpi": (200, 100),
        "tiffinfo": {Tag.Orientation: orientation},
    }
    path = tmp_path / "a.tif"
    scene().convert("1").save(path, **options)
    assert shown(path).shape == shape


def test_deep_grey_may_count_from_white(tmp_path):
    data = encoded(Image.new("I;16", (8, 8), 55 * 257), "TIFF")
    from_black = struct.pack("<HHIH", Tag.PhotometricInterpretation, SHORT, 1, 1)
    from_white = struct.pack("<HHIH", Tag.PhotometricInterpretation, SHORT, 1, 0)
    path = tmp_path / "a.tif"
    path.write_bytes(data.replace(from_black, from_white))
    assert shown(path)[0, 0].tolist() == [200] * 3


def page(level, size=(8, 8), mode="L", **options):
    image = Image.new("L", size, level).convert(mode)
    image.encoderinfo = options
    return image


def write_scan(path, first, *others):
    first.save(
        path, save_all=True, append_images=others, compression="tiff_lzw", **first.encoderinfo
    )
    return path


def pages_of(path):
    """Return each page's grey level and size."""
    with open_media(str(path)) as media:
        pictures = media.pictures(media.timeline.times_us.tolist())
        return [(picture.getpixel((0, 0))[0], picture.size) for picture in pictures]


def test_each_page_has_its_own_size_mode_and_profile(tmp_path):
    linear = page(55, (6, 9), "RGB", icc_profile=rgb_profile(SRGB, 1))
    path = write_scan(tmp_path / "a.tif", page(10), linear, page(55, (9, 6), "RGB"))
    assert pages_of(path) == [(10, (8, 8)), (128, (6, 9)), (55, (9, 6))]
    assert revision_of(path) == AS_VIEWERS_SHOW


@pytest.mark.parametrize("count", [2, 16, 17, 75])
def test_an_indexs_windows_see_every_page(count, tmp_path):
    with open_media(str(write_scan(tmp_path / "a.tif", *map(page, range(count))))) as media:
        windows = Sampling(DEFAULT_FRAMES, WINDOW_US).windows(media.timeline)
    assert len(distinct_times(windows)) == count


def test_a_preview_is_no_page(tmp_path):
    path = write_scan(tmp_path / "a.tif", page(10), page(20, tiffinfo={Tag.NewSubfileType: 1}))
    assert pages_of(path) == [(10, (8, 8))]
    assert revision_of(path) == FIRST_REVISION


def test_a_scan_that_lacks_its_last_page_is_refused(tmp_path):
    path = write_scan(tmp_path / "a.tif", page(10), noise(64))
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(MediaError, match="truncated: page 2 is missing"):
        read_frames(path)


@pytest.mark.parametrize("link", [0xDEADBEEF, 8, None], ids=["junk", "a loop", "the file's end"])
def test_a_link_to_no_page_costs_nothing(link, tmp_path):
    data = bytearray(encoded(scene(), "TIFF"))
    tag_count = data[8]
    link_offset = 10 + 12 * tag_count
    struct.pack_into("<I", data, link_offset, link or len(data))
    path = tmp_path / "a.tif"
    path.write_bytes(data)
    assert difference(path, scene()) == 0


def test_too_many_pages_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_PAGES", 2)
    with pytest.raises(MediaError, match="limit of 2 pages"):
        read_frames(write_scan(tmp_path / "a.tif", *map(page, range(3))))


@pytest.mark.parametrize("name", ["a.heic", "a.avif", "a.png", "a.tif"])
def test_a_huge_image_is_read_at_half_its_size(name, tmp_path, monkeypatch):
    scene().save(tmp_path / name, quality=90)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2000)
    monkeypatch.setattr(base, "FULL_SIZE_PIXELS", 2000)
    assert difference(tmp_path / name, scene().reduce(2)) < 3


@pytest.mark.parametrize("name", ["a.png", "a.webp"])
@pytest.mark.parametrize(
    ("delay_ms", "shown_ms", "expected"),
    [(0, 100, FIRST_REVISION), (10, 100, AS_VIEWERS_SHOW), (20, 20, FIRST_REVISION)],
)
def test_the_shortest_delays_last_as_in_a_browser(name, delay_ms, shown_ms, expected, tmp_path):
    frames = {"append_images": [scene().rotate(180)], "duration": [delay_ms, 50]}
    scene().save(tmp_path / name, save_all=True, **frames)
    with open_media(str(tmp_path / name)) as media:
        assert np.array_equal(media.timeline.times_us, [0, shown_ms * 1000])
        assert media.revision() == expected
