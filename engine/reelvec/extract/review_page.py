"""The review page: one HTML file that holds every line as data, and needs no server.

`review.js` shows a few of the lines at a time, keeps their marks in the browser, and saves them as
the JSON Lines that `corrections` reads.
"""

import base64
import hashlib
import json
from collections.abc import Iterable, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, BinaryIO

from reelvec.extract.output import Row
from reelvec.extract.review import STATES, ReviewLine, image_path, lines_of
from reelvec.extract.review_images import Crop, ShownImage, image_names
from reelvec.io.writing import load_template


def write_page(
    file: BinaryIO, rows: Iterable[Row], images: Mapping[str, ShownImage], out: Path
) -> None:
    """Write the page for the rows in `out`. `images` is what `prepare_images` returned."""
    script = files("reelvec.extract").joinpath("review.js").read_text("utf-8")
    job = {
        # Browsers keep all local pages' marks together, so each output has a key of its own.
        "key": hashlib.sha256(bytes(out.resolve())).hexdigest()[:8],
        "marksFile": f"{out.stem}.marks.jsonl",
        "states": STATES,
    }
    parts = load_template("extract/review.html").generate(
        name=out.name,
        job=_script_json(job),
        products=(_script_json(_product_data(row, images)) for row in rows),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    # The escape of a lone surrogate is also JSON's.
    file.writelines(part.encode(errors="backslashreplace") for part in parts)


def _script_json(data: object) -> str:
    """Return JSON in which no text can end the script element that holds it."""
    return json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")


def _product_data(row: Row, images: Mapping[str, ShownImage]) -> dict[str, Any]:
    shown = {
        name: image for name in image_names(row) if (image := images.get(image_path(row, name)))
    }
    indices = {name: index for index, name in enumerate(shown)}
    return {
        "id": row["item_id"],
        "title": row["title"],
        "outcome": row["outcome"],
        "problems": [problem["cause"] for problem in row["problems"]],
        "images": [[name, image.whole, image.crop_folder] for name, image in shown.items()],
        "lines": [_line_data(line, indices) for line in lines_of(row)],
    }


def _line_data(line: ReviewLine, image_indices: Mapping[str, int]) -> list[Any]:
    """Return a line as the list that `readLine` in review.js takes. Keys would double the page."""
    why = "" if line.why == STATES[line.state] else line.why
    data: list[Any] = [line.name, line.value, line.state, why, line.variants]
    if evidence := line.evidence:
        data.append(evidence["printed"])
        if evidence["image"] in image_indices:
            crop = Crop.of(evidence)
            data += [image_indices[evidence["image"]], crop.file_name, crop.image_size, crop.box]
    return data
