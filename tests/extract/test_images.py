"""A product's files as pages and tiles, and what a model is sent of them."""

import io
import shutil
from itertools import pairwise
from urllib.parse import unquote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from reelvec.extract import images
from reelvec.extract.review import image_link
from reelvec.media.files import stamp_file
from support.photos import chunk, png_with, scene, shown
from support.products import run, says, values_of, write_image, write_pdf, write_products


def bytes_sent(path):
    name = str(path)
    stamp = stamp_file(name)
    page = images.page_from_survey(name, name, stamp, images.survey(name, stamp))
    return images.encode_tiles(page, [page.whole], 1000)[page.whole].data


def test_a_plain_file_is_sent_as_it_is(tmp_path):
    path = tmp_path / "a.png"
    scene().save(path)
    assert bytes_sent(path) == path.read_bytes()


@pytest.mark.parametrize(
    "colour_chunk",
    [chunk(b"gAMA", (100_000).to_bytes(4)), chunk(b"cICP", b"\x09\x0d\0\1")],
    ids=["gAMA", "cICP"],
)
def test_a_model_is_sent_the_colours_that_a_viewer_shows(colour_chunk, tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(png_with(scene(), colour_chunk))
    sent = np.asarray(Image.open(io.BytesIO(bytes_sent(path))), float)
    assert np.abs(sent - shown(path)).mean() < 2


def test_images_arrive_upright_tiled_and_without_metadata(tmp_path, server):
    folder = write_products(tmp_path / "products", 0)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # a quarter turn
    exif[ExifTags.Base.Make] = "a camera's maker"
    turned = write_image(folder / "A/a.png", 1, (90, 60))
    Image.open(turned).save(turned, exif=exif)
    write_image(folder / "B/tall.png", 2, (100, 3000))
    write_image(folder / "C/wide.png", 3, (4000, 20))
    server.answer = lambda _: says()
    run(folder, server)

    sent = [request.images[0] for request in server.requests]
    upright, *tiles, wide = sorted(Image.open(io.BytesIO(data)).size for data in sent)
    assert upright == (60, 90)
    assert wide == (2000, 32)
    overlaps = 200 * (len(tiles) - 1)
    assert sum(height for _, height in tiles) > 3000 + overlaps
    assert b"maker" not in b"".join(sent)


@given(st.integers(1, 1500), st.integers(1, 12000), st.integers(0, 99))
def test_tiles_cover_an_image_and_overlap(width, height, seed):
    edges_per_row = np.random.default_rng(seed).integers(3, size=height)
    tiles = images.cut_into_tiles(width, edges_per_row)
    full_height = images.tile_height(width)
    assert tiles[0].top == 0
    assert tiles[-1].bottom == height
    assert all(0 < tile.bottom - tile.top <= 1.4 * full_height for tile in tiles)
    for upper, lower in pairwise(tiles):
        assert upper.top < lower.top <= upper.bottom - full_height // 5


def test_repeated_blank_and_broken_images(products, server):
    Image.open(products / "P0/0.png").save(products / "P0/again.bmp")
    shutil.copy(products / "P0/0.png", products / "P2/banner.png")
    Image.new("RGB", (80, 80), "white").save(products / "P0/white.png")
    (products / "P1/cut.png").write_bytes((products / "P1/2.png").read_bytes()[:500])
    (products / "P3").mkdir()
    report, rows = run(products, server)
    assert len(server.requests) == 6
    assert rows["P0"]["skipped_images"] == {
        "P0/again.bmp": "it repeats P0/0.png",
        "P0/white.png": "it is blank",
    }
    assert ("Power", "0W") in values_of(rows["P2"])
    assert [row["outcome"] for row in rows.values()] == ["done", "partial", "done", "failed"]
    cut, empty = report.failed
    assert cut.reason.startswith("P1/cut.png:")
    assert empty.reason == "it has no images"


def test_each_page_of_a_scan_is_rendered(tmp_path):
    path = str(tmp_path / "a.tif")
    first, *others = (Image.new("RGB", (8, 8), (red, 0, 0)) for red in (10, 20, 30))
    first.save(path, save_all=True, append_images=others)
    files = images.render_tiff(path, stamp_file(path), tmp_path / "rendered")
    assert [shown(file)[0, 0, 0] for file in files] == [10, 20, 30]


def test_a_tiff_of_one_page_is_not_rendered(tmp_path):
    path = str(tmp_path / "a.tif")
    scene().save(path)
    assert images.render_tiff(path, stamp_file(path), tmp_path / "rendered") == []


def names_its_colour(request):
    """Answer 0W for a red image, 1W for a green one and 2W for a blue one."""
    image = Image.open(io.BytesIO(request.images[0]))
    colour = image.getpixel((image.width // 2, image.height // 2))
    return says(Power=f"{np.argmax(colour)}W")


def test_each_page_of_a_tiff_is_read(tmp_path, server):
    folder = write_products(tmp_path / "products", 0)
    (folder / "A").mkdir()
    red, green, blue = (Image.new("RGB", (64, 64), name) for name in ("red", "lime", "blue"))
    red.save(folder / "A/scan.tif", save_all=True, append_images=[green])
    blue.save(folder / "A/single.tif")
    server.answer = names_its_colour
    row = run(folder, server).rows["A"]
    assert values_of(row) == [("Power", "0W"), ("Power", "1W"), ("Power", "2W")]


def test_pdfs_are_read_and_other_files_are_listed(tmp_path, server):
    folder = write_products(tmp_path / "products", 0)
    pages = [Image.new("RGB", (595, 842), colour) for colour in ("red", "white", "blue")]
    write_pdf(folder / "A/sheet.PDF", pages)
    for name in ("cut.pdf", "notes.docx", "Thumbs.db"):
        (folder / "A" / name).write_bytes(b"%PDF-1.4")
    server.answer = names_its_colour
    report, rows = run(folder, server)

    row = rows["A"]
    assert values_of(row) == [("Power", "0W"), ("Power", "2W")]
    page_name = row["prediction_cpv_results"][1]["evidence"][0]["image"]
    assert page_name == "A/sheet.PDF#page=3"
    _, _, blue = Image.open(tmp_path / unquote(image_link(row, page_name))).getpixel((9, 9))
    assert blue > 250
    assert list(row["skipped_images"]) == ["A/notes.docx", "A/sheet.PDF#page=2"]
    assert report.other_files == 1
    [failure] = report.failed
    assert failure.reason.startswith("A/cut.pdf: cannot be read as a PDF")
