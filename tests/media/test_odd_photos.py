"""Whole photos with odd metadata or trailers are read, and cut ones still are not."""

import struct
import zlib

import av
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from reelvec import MediaError, read_frames
from reelvec.media.stills import open_picture
from support.photos import (
    SHORT,
    TEXT,
    chunk,
    encoded,
    error,
    png_with,
    raw_exif,
    scene,
    segment,
    shown,
)

Tag = ExifTags.Base
MOVIE = b"\0\0\0\x18ftypmp42" + b"\xff\x33" + bytes(range(256)) * 4 + b"SEFT"
XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="3"/>' + b" " * (2 << 20) + b"</x:xmpmeta>"


def noise():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))


@pytest.mark.parametrize(
    ("options", "trailer"),
    [({}, MOVIE), ({}, b""), ({"restart_marker_rows": 1}, MOVIE), ({"progressive": True}, MOVIE)],
    ids=["a movie", "nothing", "restart marks", "progressive"],
)
def test_a_whole_jpeg_needs_no_end_mark(options, trailer, tmp_path):
    noise().save(whole := tmp_path / "whole.jpg", **options)
    (path := tmp_path / "a.jpg").write_bytes(whole.read_bytes()[:-2] + trailer)
    assert error(path, shown(whole)) == 0


@pytest.mark.parametrize("trailer", [b"", MOVIE], ids=["nothing", "a movie"])
def test_a_cut_jpeg_is_refused_whatever_follows(trailer, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(encoded(noise(), "JPEG")[:-400] + trailer)
    with pytest.raises(MediaError, match="truncated"):
        read_frames(path)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_a_movie_after_the_photo_changes_nothing(kind, tmp_path):
    pillow_heif.register_heif_opener()
    scene().save(whole := tmp_path / "whole", kind)
    (path := tmp_path / "a").write_bytes(whole.read_bytes() + MOVIE)
    assert error(path, shown(whole)) == 0


@pytest.mark.parametrize(
    "odd",
    [
        segment(0xE0, b"JFIF\0"),
        segment(0xEE, b"Adobe"),
        segment(0xED, b"Photoshop 3.0\08BIM\4\4"),
        segment(0xE2, b"ICC_PROFILE\0"),
        segment(0xE9, bytes(65_000)) * 200,
    ],
    ids=["JFIF", "Adobe", "Photoshop", "ICC", "13 MB"],
)
def test_odd_segments_cost_neither_a_jpeg_nor_its_turn(odd, tmp_path):
    tags = raw_exif((Tag.Orientation, SHORT, 1, b"\3"))
    data = encoded(scene().rotate(180), "JPEG", exif=tags, quality=95)
    (path := tmp_path / "a.jpg").write_bytes(data[:2] + odd + data[2:])
    assert error(path, scene()) < 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_resolution_that_is_text_costs_nothing(kind, tmp_path):
    tags = raw_exif((Tag.XResolution, TEXT, 2, b"7"), (Tag.ResolutionUnit, SHORT, 1, b"\2"))
    scene().save(path := tmp_path / "a", kind, exif=tags, quality=95)
    assert error(path, scene()) < 3


@pytest.mark.parametrize("kind", ["AVIF", "HEIF"])
def test_damaged_exif_costs_no_heif(kind, tmp_path):
    pillow_heif.register_heif_opener()
    data = encoded(scene(), kind, exif=raw_exif((Tag.Make, TEXT, 2, b"a")), quality=90)
    (path := tmp_path / "a").write_bytes(data.replace(b"II*\0", b"junk"))
    assert error(path, scene()) < 3


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_damaged_exif_costs_no_tiff(compression, tmp_path):
    tags = {Tag.Orientation: 3, 34664: 0xFFFFFF00, Tag.XMLPacket: b"\xff\xfe"}
    data = encoded(scene().rotate(180), "TIFF", tiffinfo=tags, compression=compression)
    unknown, exif_link = (struct.pack("<HH", tag, 4) for tag in (34664, ExifTags.IFD.Exif))
    assert data.count(unknown) == 1
    (path := tmp_path / "a.tif").write_bytes(data.replace(unknown, exif_link))
    assert error(path, scene()) == 0


@pytest.mark.parametrize("place", ["before", "after"])
@pytest.mark.parametrize(
    "odd",
    [
        chunk(b"zTXt", b"workflow\0\0" + zlib.compress(bytes(2 << 20))),
        chunk(b"tEXt", b"Comment\0a")[:-4] + bytes(4),
        chunk(b"pHYs", b"\0"),
    ],
    ids=["large text", "a wrong checksum", "a short chunk"],
)
def test_odd_chunks_cost_no_png(odd, place, tmp_path):
    (path := tmp_path / "a.png").write_bytes(png_with(scene(), **{place: odd}))
    assert error(path, scene()) == 0


def test_large_xmp_still_turns_a_png(tmp_path):
    packed = chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(XMP))
    (path := tmp_path / "a.png").write_bytes(png_with(scene().rotate(180), packed))
    assert error(path, scene()) == 0


def test_an_avifs_alpha_plane_needs_no_size(tmp_path):
    image = scene()
    image.putalpha(128)
    image.save(whole := tmp_path / "whole.avif", quality=90)
    data = bytearray(whole.read_bytes())
    main = data.index(b"ipma") + 14  # its count of properties. The alpha plane's entry is next.
    size = main + data[main] + 4
    data[size] = data[size + 1]
    (path := tmp_path / "a.avif").write_bytes(data)
    with pytest.raises(OSError, match="cannot identify"):
        Image.open(path)
    assert error(path, shown(whole)) < 3


@pytest.mark.parametrize(("codec", "layout"), [("tiff", "ya16le"), ("jpegls", "gray")])
def test_ffmpeg_reads_what_pillow_cannot(codec, layout, tmp_path):
    grey = scene().convert("L")
    encoder = av.CodecContext.create(codec, "w")
    encoder.width, encoder.height = grey.size
    encoder.pix_fmt = layout
    frame = av.VideoFrame.from_ndarray(np.asarray(grey), "gray").reformat(format=layout)
    [packet] = encoder.encode(frame) + encoder.encode(None)
    (path := tmp_path / "a").write_bytes(bytes(packet))
    assert error(path, grey.convert("RGB")) < 1


@pytest.mark.parametrize(("count", "is_picture"), [(2, True), (3, False)])
def test_jpegs_end_to_end_are_left_to_the_video_reader(count, is_picture, tmp_path):
    (path := tmp_path / "a").write_bytes(encoded(scene(), "JPEG") * count)
    with path.open("rb") as file:
        assert (open_picture(file, lambda: None) is not None) == is_picture


def test_a_photo_with_two_previews_and_no_metadata_is_no_video(tmp_path):
    preview = encoded(scene().resize((24, 16)), "JPEG")
    (tmp_path / "a.jpg").write_bytes(encoded(scene(), "JPEG", quality=95) + preview + preview)
    assert error(tmp_path / "a.jpg", scene()) < 4
