"""The SIMD resize against Pillow's, and when a JPEG may be decoded at a reduced size."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from reelvec import Engine
from reelvec.media.preprocess import Preprocess
from reelvec.media.reader import open_media
from reelvec.media.requests import UPRIGHT
from reelvec.media.resizing import TRANSPOSES, Raster, resize
from reelvec.models.probes import picture

SQUASH = Preprocess(32, 32, None, False, "bilinear", (), ())

sides = st.integers(1, 300)
preprocesses = st.builds(
    Preprocess,
    height=st.just(48),
    width=st.sampled_from([40, 48]),
    short_edge=st.sampled_from([None, 48, 55]),
    round_crop=st.booleans(),
    resample=st.sampled_from(["bilinear", "bicubic", "lanczos", "hamming"]),
    mean=st.just(()),
    std=st.just(()),
)


def noise(width, height):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def differences(pixels, reference):
    assert pixels.shape == reference.shape
    return np.abs(pixels.astype(int) - reference)


@given(sides, sides, preprocesses, st.sampled_from([UPRIGHT, *TRANSPOSES]), st.booleans())
def test_a_raster_is_resized_as_pillow_resizes_its_picture(
    width, height, preprocess, turn, as_image
):
    pixels = noise(width, height)
    stored = Image.fromarray(pixels)
    shown = stored if turn == UPRIGHT else stored.transpose(TRANSPOSES[turn])
    raster = Raster(stored if as_image else pixels, width, turn)
    assert np.array_equal(raster.shown(), shown)
    levels = differences(resize(raster, preprocess), preprocess.apply(shown))
    assert levels.max() <= 2
    assert (levels > 0).mean() < 0.07  # the axes in the other order make this 0.15 or more


@pytest.mark.parametrize("size", [(1280, 720), (720, 1280), (320, 240)])
@pytest.mark.parametrize("with_pillow", [True, False])
def test_almost_no_value_of_a_soft_picture_differs(size, with_pillow):
    preprocess = Preprocess(224, 224, None, False, "bicubic", (), ())
    frame = picture(0).resize(size)
    resized = resize(Raster(np.asarray(frame), frame.width), preprocess, with_pillow)
    assert differences(resized, preprocess.apply(frame)).mean() <= (0 if with_pillow else 0.02)


@pytest.mark.parametrize("turn", [UPRIGHT, (0, 1, -1, 0)])
def test_oblong_pixels_are_cropped_as_square_ones_are(turn):
    preprocess = Preprocess(32, 32, 32, False, "bicubic", (), ())
    raster = Raster(np.asarray(picture(0, 90, 80)), 160, turn)
    in_two_steps = preprocess.apply(Image.fromarray(raster.shown()))
    assert differences(resize(raster, preprocess), in_two_steps).mean() < 0.5


def read_jpeg(path, pixels):
    """Return the size at which a JPEG is first decoded, and how it differs from the full size."""
    orientation = Image.Exif()
    orientation[0x0112] = 6
    Image.fromarray(pixels).save(path, quality=92, exif=orientation)
    with open_media(str(path)) as media:
        reference = SQUASH.apply(next(media.pictures([0])))
    with open_media(str(path)) as media:
        [raster] = media.rasters([0], SQUASH.side)
        return raster.size, differences(resize(raster, SQUASH), reference)


def blocks(width, height):
    return np.asarray(Image.fromarray(noise(40, 30)).resize((width, height)))


@pytest.mark.parametrize(
    ("size", "decoded_size"),
    [((400, 300), (400, 300)), ((480, 320), (240, 160)), ((960, 640), (240, 160))],
)
def test_a_large_jpeg_with_detail_is_decoded_at_a_reduced_size(size, decoded_size, tmp_path):
    got_size, levels = read_jpeg(tmp_path / "a.jpg", blocks(*size))
    assert got_size == decoded_size
    assert levels.mean() < 0.7


def test_a_jpeg_of_an_odd_size_is_not_reduced_as_that_would_shift_it(tmp_path):
    size, _ = read_jpeg(tmp_path / "a.jpg", blocks(961, 640))
    assert size == (961, 640)


def test_a_smooth_jpeg_is_decoded_again_at_its_full_size(tmp_path):
    ramp = np.linspace(40, 90, 960)[None, :, None] + noise(960, 640) / 40
    size, levels = read_jpeg(tmp_path / "a.jpg", ramp.astype(np.uint8))
    assert size == (240, 160)
    assert levels.mean() < 0.005


def test_a_named_fp32_is_the_reference_and_reduces_no_photo(tiny, tmp_path):
    Image.fromarray(blocks(960, 640)).save(tmp_path / "a.jpg")
    Image.open(tmp_path / "a.jpg").save(tmp_path / "same-pixels.png")

    def distance(precision):
        with Engine(model=tiny, precision=precision) as engine:
            jpeg, png = engine.embed(tmp_path).vectors
        return np.linalg.norm(jpeg - png)

    assert distance("fp32") < 1e-6 < distance("auto") < 0.04


def test_a_large_lossless_jpeg_is_read_at_its_full_size(tmp_path):
    """Every pixel of this one is its neighbour's grey, which takes one bit."""
    side = 320
    frame = struct.pack(">4BBHHB3B", 0xFF, 0xC3, 0, 11, 8, side, side, 1, 1, 0x11, 0)
    table = bytes([0xFF, 0xC4, 0, 20, 0, 1, *[0] * 15, 0])
    scan = bytes([0xFF, 0xDA, 0, 8, 1, 1, 0, 1, 0, 0]) + bytes(side * side // 8)
    (tmp_path / "a.jpg").write_bytes(b"\xff\xd8" + frame + table + scan + b"\xff\xd9")
    with open_media(str(tmp_path / "a.jpg")) as media:
        [raster] = media.rasters([0], SQUASH.side)
        assert raster.size == (side, side)
        assert (resize(raster, SQUASH) == 128).all()
