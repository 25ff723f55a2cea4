"""However a photo describes its colours, it is shown in sRGB, with transparency over white."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from reelvec import read_frames
from reelvec.media import AS_VIEWERS_SHOW, FIRST_REVISION
from reelvec.media.colour import ADOBE_RGB, SRGB, rgb_profile
from support.clips import revision_of
from support.photos import chunk, difference, encoded, png_with, scene, segment, shown

pytestmark = pytest.mark.usefixtures("heic_writer")

# From linear sRGB, as the standards give them.
TO_P3 = [[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]
TO_ADOBE = [[0.7152, 0.2848, 0], [0, 1, 0], [0, 0.0412, 0.9588]]
TO_BT2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
ADOBE_PROFILE = rgb_profile(ADOBE_RGB, 2.2)
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
HIGH_QUALITY = {
    "jpg": {"quality": 98, "subsampling": 0},
    "webp": {"lossless": True},
    "avif": {"quality": 98, "subsampling": "4:4:4"},
    "heic": {"quality": 95, "chroma": 444},
}


def linear_light(image):
    levels = np.asarray(image) / 255
    return np.where(levels < 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)


def scene_in(matrix, curve):
    """Return the scene's levels in the colour space that has this matrix and this curve."""
    levels = curve(linear_light(scene()) @ np.transpose(matrix))
    return Image.fromarray(np.rint(levels * 255).astype("u1"))


def scene_in_adobe_rgb():
    return scene_in(TO_ADOBE, lambda light: light ** (1 / 2.2))


def scene_in_display_p3():
    return scene_in(TO_P3, lambda light: 1.055 * light ** (1 / 2.4) - 0.055)


def scene_in_pq():
    def curve(light):
        power = (light * 203 / 10_000) ** 0.1593
        return ((0.8359 + 18.8516 * power) / (1 + 18.6875 * power)) ** 78.8438

    return scene_in(TO_BT2020, curve)


def profile_with(space, tags):
    """Return an ICC profile. `space` is its class, its colour space and its connection space."""
    table = len(tags).to_bytes(4)
    values = b""
    start = 132 + 12 * len(tags)
    for name, value in tags.items():
        table += struct.pack(">4sII", name, start + len(values), len(value))
        values += value
    header = (start + len(values)).to_bytes(4) + b"\0\0\0\0\2\x10\0\0" + space
    return header + ADOBE_PROFILE[24:128] + table + values


def save_with_code_points(image, path, primaries, curve):
    if path.suffix == ".png":
        path.write_bytes(png_with(image, chunk(b"cICP", bytes([primaries, curve, 0, 1]))))
        return
    image.save(path, **HIGH_QUALITY[path.suffix[1:]])
    data = bytearray(path.read_bytes())
    struct.pack_into(">HH", data, data.index(b"nclx") + 4, primaries, curve)
    path.write_bytes(data)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif", "heic"])
def test_a_profile_is_followed(suffix, tmp_path):
    path = tmp_path / f"a.{suffix}"
    scene_in_adobe_rgb().save(path, icc_profile=ADOBE_PROFILE, **HIGH_QUALITY.get(suffix, {}))
    assert difference(path, scene()) < 1.5
    assert revision_of(path) == AS_VIEWERS_SHOW


def test_a_bmps_profile_is_followed(tmp_path):
    plain = encoded(scene_in_adobe_rgb(), "BMP")
    pixels = plain[54:]
    version_5_fields = struct.pack("<16x4s52xII4x", b"DEBM", 124 + len(pixels), len(ADOBE_PROFILE))
    header = plain[:10] + struct.pack("<II", 138, 124) + plain[18:54] + version_5_fields
    path = tmp_path / "a.bmp"
    path.write_bytes(header + pixels + ADOBE_PROFILE)
    assert difference(path, scene()) < 1


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif", "heic"])
@pytest.mark.parametrize(
    "profile", [None, SRGB_PROFILE, ADOBE_PROFILE[:150]], ids=["no", "srgb", "cut"]
)
def test_srgb_pixels_stay_as_they_are(suffix, profile, tmp_path):
    path = tmp_path / f"a.{suffix}"
    scene().save(path, icc_profile=profile)
    with Image.open(path) as image:
        assert difference(path, image) == 0
    assert revision_of(path) == FIRST_REVISION


def test_a_jpegs_profile_may_be_written_twice(tmp_path):
    data = encoded(scene_in_adobe_rgb(), "JPEG", icc_profile=ADOBE_PROFILE, **HIGH_QUALITY["jpg"])
    again = segment(0xE2, b"ICC_PROFILE\0\1\1" + ADOBE_PROFILE)
    path = tmp_path / "a.jpg"
    path.write_bytes(data[:2] + again + data[2:])
    assert difference(path, scene()) < 1.5


def test_a_camera_names_adobe_rgb_in_exif_alone(tmp_path):
    tags = Image.Exif()
    tags[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: {1: "R03"}}
    path = tmp_path / "_DSC0001.jpg"
    scene_in_adobe_rgb().save(path, exif=tags, **HIGH_QUALITY["jpg"])
    assert difference(path, scene()) < 1.5


def test_colours_are_converted_before_they_are_laid_over_white(tmp_path):
    image = Image.new("RGBA", (8, 8), (55, 55, 55, 128))  # 55 in linear light is 128 in sRGB
    path = tmp_path / "a.png"
    image.save(path, icc_profile=rgb_profile(SRGB, 1))
    assert shown(path)[0, 0].tolist() == [191] * 3


@pytest.mark.parametrize(("name", "level"), [("a.jpg", 55), ("a.png", 55 * 257), ("a.tif", 55)])
def test_a_grey_profile_is_followed(name, level, tmp_path):
    linear = profile_with(b"mntrGRAYXYZ ", {b"kTRC": b"curv" + bytes(8)})
    image = Image.new("L" if level < 256 else "I;16", (8, 8), level)
    image.save(tmp_path / name, icc_profile=linear)
    assert shown(tmp_path / name)[0, 0].tolist() == [128] * 3


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_a_cmyk_profile_is_followed(name, tmp_path):
    """On this press, one full ink prints a middle grey, and all four print black."""
    ramp = bytes(range(256))
    identity = struct.pack(">9i", *np.eye(3, dtype=int).ravel() << 16)
    corners = bytes([255, 128, 128] + [128, 128, 128] * 14 + [0, 128, 128])
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + ramp * 4 + corners + ramp * 3
    press = profile_with(b"prtrCMYKLab ", {b"A2B0": table})
    Image.new("CMYK", (8, 8), (255, 0, 0, 0)).save(tmp_path / name, icc_profile=press)
    assert shown(tmp_path / name)[0, 0].tolist() == pytest.approx([119] * 3, abs=2)


@pytest.mark.parametrize("name", ["a.png", "a.avif", "a.heic"])
def test_code_points_are_followed(name, tmp_path):
    save_with_code_points(scene_in_display_p3(), tmp_path / name, primaries=12, curve=13)
    assert difference(tmp_path / name, scene()) < 1.5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.png", "a.avif", "a.heic"])
def test_hdr_is_tone_mapped(name, tmp_path):
    save_with_code_points(scene_in_pq(), tmp_path / name, primaries=9, curve=16)
    assert difference(tmp_path / name, scene()) < 9


@pytest.mark.slow
def test_a_profile_may_name_an_hdr_curve(tmp_path):
    profile = profile_with(b"mntrRGB XYZ ", {b"cicp": b"cicp\0\0\0\0\x09\x10\0\1"})
    path = tmp_path / "a.tif"
    scene_in_pq().save(path, icc_profile=profile)
    assert difference(path, scene()) < 9


def gamma_and_primaries(gamma, chromaticities):
    numbers = struct.pack(">8I", *(round(n * 100_000) for n in chromaticities))
    return chunk(b"gAMA", round(100_000 / gamma).to_bytes(4)) + chunk(b"cHRM", numbers)


def test_a_pngs_gamma_and_primaries_are_followed(tmp_path):
    image = scene_in(TO_ADOBE, lambda light: light ** (1 / 1.8))
    path = tmp_path / "a.png"
    path.write_bytes(png_with(image, gamma_and_primaries(1.8, ADOBE_RGB)))
    assert difference(path, scene()) < 1


@pytest.mark.parametrize(
    "chunks",
    [
        gamma_and_primaries(2.2, SRGB),
        gamma_and_primaries(2.2, [0] * 8),
        gamma_and_primaries(2.2, [0.3] * 8),
        gamma_and_primaries(1, ADOBE_RGB) + chunk(b"sRGB", b"\0"),
    ],
    ids=["as for sRGB", "zeros", "one point", "outranked"],
)
def test_png_chunks_that_mean_srgb_or_nothing_change_nothing(chunks, tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(png_with(scene(), chunks))
    assert difference(path, scene()) == 0
    assert revision_of(path) == FIRST_REVISION


def test_a_png_may_have_a_large_profile(tmp_path):
    profile = chunk(b"iCCP", b"large\0\0" + zlib.compress(ADOBE_PROFILE + bytes(2 << 20)))
    path = tmp_path / "a.png"
    path.write_bytes(png_with(scene_in_adobe_rgb(), profile))
    assert difference(path, scene()) < 1


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "key"),
    [
        (4, 0, "50", "0005"),
        (16, 0, "12340000", "1234"),
        (16, 2, "123456789abc000000000000", "123456789abc"),
    ],
)
def test_a_pngs_colour_key_is_transparent_at_any_depth(depth, colour_type, row, key, tmp_path):
    chunks = {
        b"IHDR": struct.pack(">IIBB3x", 2, 1, depth, colour_type),
        b"tRNS": bytes.fromhex(key),
        b"IDAT": zlib.compress(b"\0" + bytes.fromhex(row)),
        b"IEND": b"",
    }
    data = b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*item) for item in chunks.items())
    path = tmp_path / "a.png"
    path.write_bytes(data)
    assert shown(path)[0].tolist() == [[255] * 3, [0] * 3]


@pytest.mark.parametrize(
    ("alpha", "colour", "expected"),
    [(128, (127, 0, 128), AS_VIEWERS_SHOW), (255, (0, 0, 255), FIRST_REVISION)],
)
def test_an_animations_frame_is_blended_over_the_last(alpha, colour, expected, tmp_path):
    red = Image.new("RGBA", (8, 8), "red")
    blue = Image.new("RGBA", (8, 8), (0, 0, 255, alpha))
    path = tmp_path / "a.png"
    red.save(path, save_all=True, append_images=[blue], blend=1, duration=50)
    first, second = read_frames(path, 2).pixels
    assert tuple(first[0, 0]) == (255, 0, 0)
    assert tuple(second[0, 0]) == colour
    assert revision_of(path) == expected
