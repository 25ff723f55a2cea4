"""Small products for extraction tests, and answers for a mock server to give."""

import io
import json

import numpy as np
from PIL import Image

from reelvec.extract import Model, Settings, extract, read_products
from reelvec.extract.ocr.lines import Line
from reelvec_bench.fixtures.servers import MockResponse

SCHEMA = ("Power", "Speed", "Voltage", "Weight")
QUICK = {"retry-after-ms": "1"}


def write_image(path, number, size=(64, 64)):
    """Noise, with its number in the first pixel for `number_of` to read."""
    pixels = np.random.default_rng(number).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    pixels[0, 0] = number // 256, number % 256, 0
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def write_pdf(path, pages):
    path.parent.mkdir(parents=True, exist_ok=True)
    pages[0].save(path, save_all=True, append_images=pages[1:])


def number_of(data):
    high, low, _ = Image.open(io.BytesIO(data)).getpixel((0, 0))
    return high * 256 + low


def write_products(folder, count, images=2):
    """Product Pn has the images numbered from n * images."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count * images):
        write_image(folder / f"P{number // images}" / f"{number}.png", number)
    (folder / "schema.txt").write_text("\n".join(SCHEMA))
    return folder


def says(**values):
    listed = [{"name": name, "value": value} for name, value in values.items()]
    return MockResponse(json.dumps({"attributes": listed}))


def gives_its_number(request):
    return says(Power=",".join(f"{number_of(image)}W" for image in request.images))


def run(folder, server, out=None, reader="auto", **settings):
    """Return the report and the rows by id. The check is off unless it is asked for."""
    out = out or folder.parent / "out.jsonl"
    defaults = {"models": [Model("mock", server.url, reader)], "check": "off"}
    report = extract(read_products(folder), out, Settings(**defaults | settings), review=False)
    return report, rows_of(out)


def rows_of(path):
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    assert len({row["item_id"] for row in rows}) == len(rows)
    return {row["item_id"]: row for row in rows}


def values_of(row, key="prediction_cpv_results"):
    return [(value["property_name"], value["property_value"]) for value in row[key]]


def lines_of(text):
    """Lay out a grid, with cells parted by |, as OCR would find it."""
    lines = []
    for row, cells in enumerate(text.strip("\n").splitlines()):
        for column, cell in enumerate(map(str.strip, cells.split("|"))):
            left, top = 20 + 260 * column, 20 + 50 * row
            right = left + sum(12 if letter.isascii() else 24 for letter in cell)
            corners = (left, top, right, top, right, top + 26, left, top + 26)
            lines += [Line(cell, corners)] if cell else []
    return lines
