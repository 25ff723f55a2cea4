"""The review page: each product's values beside its images, with the boxes drawn."""

from collections.abc import Iterable
from typing import Any, BinaryIO

from reelvec.extract.output import Row
from reelvec.extract.review.doubts import STATES, image_link, items_of
from reelvec.io.writing import load_template


def write_page(file: BinaryIO, rows: Iterable[Row]) -> None:
    """Images are linked and load as they scroll into view, so the page stays small."""
    products = (_product(number, row) for number, row in enumerate(rows))
    parts = load_template("extract/review/page.html").generate(products=products)
    file.writelines(part.encode(errors="replace") for part in parts)


def _product(number: int, row: Row) -> dict[str, Any]:
    items = sorted(items_of(row), key=lambda item: STATES.index(item.state))
    images: dict[str, dict[str, Any]] = {}
    lines = []
    for place, item in enumerate(items, 1):
        anchor = ""
        for found in item.evidence:
            if not found["image"]:
                continue
            blank = {
                "link": image_link(row, found["image"]),
                "size": found["image_size"],
                "boxes": [],
            }
            image = images.setdefault(found["image"], blank)
            if found["box"]:
                (width, height), (left, top, right, bottom) = image["size"], found["box"]
                shares = left / width, top / height, (right - left) / width, (bottom - top) / height
                own = "" if anchor else f"v{number}-{place}"
                edges = [round(100 * share, 2) for share in shares]
                image["boxes"].append({"edges": edges, "item": item, "place": place, "anchor": own})
                anchor = anchor or own
        lines.append({"item": item, "place": place, "anchor": anchor})
    return {"row": row, "lines": lines, "images": images}
