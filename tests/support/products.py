"""Small products for extraction tests, and answers for a mock server to give."""

import io
import json
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from PIL import Image

from reelvec.extract import Model, Report, Settings, extract, read_products
from reelvec.extract.images import Box, Page
from reelvec.extract.ocr.labels import LabelMatcher
from reelvec.extract.ocr.lines import Line, PageText
from reelvec.extract.ocr.reading import PageReading
from reelvec.extract.products import Product
from reelvec.extract.schema import make_schema
from reelvec_bench.fixtures.servers import MockResponse

PAGE = Page("a.png", "", None, "", (9, 9), (), "")
SCHEMA = ("Power", "Speed", "Voltage", "Weight")
RETRY_AT_ONCE = {"retry-after-ms": "1"}  # a response's headers


class Extraction(NamedTuple):
    report: Report
    rows: dict  # by product id


def write_image(path, number, size=(64, 64)):
    """Write an image of noise, with its number in the first pixel for `number_of` to read."""
    width, height = size
    pixels = np.random.default_rng(number).integers(256, size=(height, width, 3), dtype=np.uint8)
    pixels[0, 0] = number // 256, number % 256, 0
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def number_of(image_bytes):
    high, low, _ = Image.open(io.BytesIO(image_bytes)).getpixel((0, 0))
    return high * 256 + low


def write_pdf(path, pages):
    path.parent.mkdir(parents=True, exist_ok=True)
    pages[0].save(path, save_all=True, append_images=pages[1:])


def write_products(folder, count, images=2):
    """Write a schema and a folder for each product. The images of Pn count up from n * images."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count * images):
        write_image(folder / f"P{number // images}" / f"{number}.png", number)
    (folder / "schema.txt").write_text("\n".join(SCHEMA))
    return folder


def says(**values):
    """Return a model's answer that gives each property this value."""
    listed = [{"name": name, "value": value} for name, value in values.items()]
    return MockResponse(json.dumps({"attributes": listed}))


def gives_its_number(request):
    """Answer that the power is the number of each image, in watts."""
    return says(Power=",".join(f"{number_of(image)}W" for image in request.images))


def run(folder, server=None, out=None, reader="auto", **settings):
    """Extract a folder, by default with the mock `server` and with no evidence check."""
    out = out or folder.parent / "out.jsonl"
    settings.setdefault("check", "off")
    if "models" not in settings:
        settings["models"] = [Model("mock", server.url, reader)]
    report = extract(read_products(folder), out, Settings(**settings), review=False)
    return Extraction(report, rows_of(out))


def rows_of(path):
    """Return the rows of a JSON Lines file by product id, and check that none is there twice."""
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    by_id = {row["item_id"]: row for row in rows}
    assert len(by_id) == len(rows)
    return by_id


def values_of(row, key="prediction_cpv_results"):
    return [(value["property_name"], value["property_value"]) for value in row[key]]


def text_of(grid, is_ruled=False):
    """Return the text that OCR would find in a grid, whose cells are parted by |.

    A cell of "<" or "^" is merged into the one on its left or above it.
    """
    rows = [list(map(str.strip, row.split("|"))) for row in grid.strip("\n").splitlines()]
    lines = []
    frames = []
    for row, cells in enumerate(rows):
        for column, text in enumerate(cells):
            if text in ("<", "^"):
                continue
            columns = 1 + len(list(takewhile("<".__eq__, cells[column + 1 :])))
            below = ["".join(lower[column : column + 1]) for lower in rows[row + 1 :]]
            height = 1 + len(list(takewhile("^".__eq__, below)))
            frame = Box(260 * column, 50 * row, 260 * (column + columns), 50 * (row + height))
            frames.append(frame)
            left, top = frame.left + 10, (frame.top + frame.bottom) // 2 - 13
            right = left + sum(12 if letter.isascii() else 24 for letter in text)
            bottom = top + 26
            if text:
                lines.append(Line(text, (left, top, right, top, right, bottom, left, bottom)))
    return PageText(lines, frames if is_ruled else [])


def product_of(names, **fields):
    return Product("sku", (), make_schema(names), **fields)


def reading_of(text, product):
    return PageReading(text, LabelMatcher(product))


def write_text_pdf(path, texts, rotate=0, drawing=""):
    """Write a PDF page of 300 by 200 points. Each text is (x, y, string), and may name a font."""
    shown = [
        f"BT /{font[0] if font else 'H'} 10 Tf {x} {y} Td ({text}) Tj ET"
        for x, y, text, *font in texts
    ]
    stream = "\n".join([*shown, drawing])
    fonts = "".join(
        f"/{name[0]}<</Type/Font/Subtype/Type1/BaseFont/{name}>>"
        for name in ("Helvetica", "Symbol")
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        "%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n"
        "2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
        f"3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 300 200]/Rotate {rotate}"
        f"/Resources<</Font<<{fonts}>>>>/Contents 4 0 R>>endobj\n"
        f"4 0 obj<</Length {len(stream)}>>stream\n{stream}\nendstream endobj\n"
        "trailer<</Root 1 0 R>>\n%%EOF\n"
    )
