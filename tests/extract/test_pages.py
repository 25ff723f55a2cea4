import io

import numpy as np
import pytest
from PIL import Image

from reelvec.extract import images as pages
from reelvec.media.files import stamp_file
from support.photos import chunk, png_with, scene, shown


def sent(path):
    name, stamp = str(path), stamp_file(str(path))
    page = pages.make_page(name, name, stamp, pages.survey(name, stamp))
    return pages.encode(page, [page.whole], 1000)[page.whole].data


def test_a_plain_file_is_sent_as_it_is(tmp_path):
    scene().save(path := tmp_path / "a.png")
    assert sent(path) == path.read_bytes()


@pytest.mark.parametrize(
    "colours",
    [chunk(b"gAMA", (100_000).to_bytes(4)), chunk(b"cICP", b"\x09\x0d\0\1")],
    ids=["gAMA", "cICP"],
)
def test_a_model_is_sent_the_colours_that_a_viewer_shows(colours, tmp_path):
    (path := tmp_path / "a.png").write_bytes(png_with(scene(), colours))
    assert np.abs(np.asarray(Image.open(io.BytesIO(sent(path))), float) - shown(path)).mean() < 2


def test_each_page_of_a_scan_is_drawn(tmp_path):
    first, *others = (Image.new("RGB", (8, 8), (level, 0, 0)) for level in (10, 20, 30))
    first.save(path := str(tmp_path / "a.tif"), save_all=True, append_images=others)
    files = pages.draw_scan(path, stamp_file(path), tmp_path / "drawn")
    assert [shown(file)[0, 0, 0] for file in files] == [10, 20, 30]


def test_a_tiff_of_one_page_is_not_drawn(tmp_path):
    scene().save(path := str(tmp_path / "a.tif"))
    assert pages.draw_scan(path, stamp_file(path), tmp_path / "drawn") == []
