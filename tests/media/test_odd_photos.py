"""Whole photos with odd metadata or trailers are read, and cut ones still are not."""

import struct
import zlib

import av
import numpy as np
import pytest
from PIL import ExifTags, Image

from reelvec import MediaError, read_frames
from reelvec.media.reader import open_media
from reelvec.media.stills import Picture
from reelvec.media.video import Video
from support.photos import (
    LONG,
    SHORT,
    TEXT,
    chunk,
    difference,
    encoded,
    noise,
    png_with,
    raw_exif,
    scene,
    segment,
    shown,
)

pytestmark = pytest.mark.usefixtures("heic_writer")

Tag = ExifTags.Base
MOVIE = b"\0\0\0\x18ftypmp42" + b"\xff\x33" + bytes(range(256)) * 4 + b"SEFT"
XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="3"/>' + b" " * (2 << 20) + b"</x:xmpmeta>"


@pytest.mark.parametrize(
    ("options", "trailer"),
    [({}, MOVIE), ({}, b""), ({"restart_marker_rows": 1}, MOVIE), ({"progressive": True}, MOVIE)],
    ids=["a movie", "nothing", "restart marks", "progressive"],
)
def test_a_whole_jpeg_needs_no_end_mark(options, trailer, tmp_path):
    whole = tmp_path / "whole.jpg"
    noise(64).save(whole, **options)
    path = tmp_path / "a.jpg"
    path.write_bytes(whole.read_bytes()[:-2] + trailer)
    assert difference(path, shown(whole)) == 0


@pytest.mark.parametrize("trailer", [b"", MOVIE], ids=["nothing", "a movie"])
def test_a_cut_jpeg_is_refused_whatever_follows(trailer, tmp_path):
    path = tmp_path / "a.jpg"
    path.write_bytes(encoded(noise(64), "JPEG")[:-400] + trailer)
    with pytest.raises(MediaError, match="truncated"):
        read_frames(path)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_a_movie_after_the_photo_changes_nothing(kind, tmp_path):
    whole = tmp_path / "whole"
    scene().save(whole, kind)
    path = tmp_path / "a"
    path.write_bytes(whole.read_bytes() + MOVIE)
    assert difference(path, shown(whole)) == 0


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
    path = tmp_path / "a.jpg"
    path.write_bytes(data[:2] + odd + data[2:])
    assert difference(path, scene()) < 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_resolution_that_is_text_costs_nothing(kind, tmp_path):
    tags = raw_exif((Tag.XResolution, TEXT, 2, b"7"), (Tag.ResolutionUnit, SHORT, 1, b"\2"))
    path = tmp_path / "a"
    scene().save(path, kind, exif=tags, quality=95)
    assert difference(path, scene()) < 3


@pytest.mark.parametrize("kind", ["AVIF", "HEIF"])
def test_damaged_exif_costs_no_heif(kind, tmp_path):
    data = encoded(scene(), kind, exif=raw_exif((Tag.Make, TEXT, 2, b"a")), quality=90)
    path = tmp_path / "a"
    path.write_bytes(data.replace(b"II*\0", b"junk"))
    assert difference(path, scene()) < 3


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_damaged_exif_costs_no_tiff(compression, tmp_path):
    # Pillow would follow a link to EXIF as it writes, so an unknown tag stands in for it at first.
    unknown_tag = 34664
    tags = {Tag.Orientation: 3, unknown_tag: 0xFFFFFF00, Tag.XMLPacket: b"\xff\xfe"}
    data = encoded(scene().rotate(180), "TIFF", tiffinfo=tags, compression=compression)
    unknown = struct.pack("<HH", unknown_tag, LONG)
    exif_link = struct.pack("<HH", ExifTags.IFD.Exif, LONG)
    assert data.count(unknown) == 1
    path = tmp_path / "a.tif"
    path.write_bytes(data.replace(unknown, exif_link))
    assert difference(path, scene()) == 0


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
    path = tmp_path / "a.png"
    path.write_bytes(png_with(scene(), **{place: odd}))
    assert difference(path, scene()) == 0


def test_large_xmp_still_turns_a_png(tmp_path):
    packed = chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(XMP))
    path = tmp_path / "a.png"
    path.write_bytes(png_with(scene().rotate(180), packed))
    assert difference(path, scene()) == 0


def test_an_avifs_alpha_plane_needs_no_size(tmp_path):
    image = scene()
    image.putalpha(128)
    whole = tmp_path / "whole.avif"
    image.save(whole, quality=90)
    data = bytearray(whole.read_bytes())
    # The alpha plane's list of properties follows the main image's, and begins with its size.
    main_count_offset = data.index(b"ipma") + 14
    alpha_size_offset = main_count_offset + data[main_count_offset] + 4
    data[alpha_size_offset] = data[alpha_size_offset + 1]
    path = tmp_path / "a.avif"
    path.write_bytes(data)
    with pytest.raises(OSError, match="cannot identify"):
        Image.open(path)
    assert difference(path, shown(whole)) < 3


@pytest.mark.parametrize(("codec", "layout"), [("tiff", "ya16le"), ("jpegls", "gray")])
def test_ffmpeg_reads_what_pillow_cannot(codec, layout, tmp_path):
    grey = scene().convert("L")
    encoder = av.CodecContext.create(codec, "w")
    encoder.width, encoder.height = grey.size
    encoder.pix_fmt = layout
    frame = av.VideoFrame.from_ndarray(np.asarray(grey), "gray").reformat(format=layout)
    [packet] = encoder.encode(frame) + encoder.encode(None)
    path = tmp_path / "a"
    path.write_bytes(bytes(packet))
    assert difference(path, grey.convert("RGB")) < 1


@pytest.mark.parametrize(("count", "kind"), [(2, Picture), (3, Video)])
def test_three_jpegs_end_to_end_are_a_video(count, kind, tmp_path):
    path = tmp_path / "a"
    path.write_bytes(encoded(scene(), "JPEG") * count)
    with open_media(str(path)) as media:
        assert isinstance(media, kind)


def test_a_photo_with_two_previews_and_no_metadata_is_no_video(tmp_path):
    preview = encoded(scene().resize((24, 16)), "JPEG")
    (tmp_path / "a.jpg").write_bytes(encoded(scene(), "JPEG", quality=95) + preview + preview)
    assert difference(tmp_path / "a.jpg", scene()) < 4
