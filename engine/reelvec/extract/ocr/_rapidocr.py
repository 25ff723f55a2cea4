"""RapidOCR, with the Chinese and English models that ship in its wheel."""

import threading
from typing import Any

import numpy as np
from PIL import Image
from rapidocr import RapidOCR

from reelvec.errors import MediaError, first_line
from reelvec.extract.images import Page, decode
from reelvec.extract.ocr.lines import Line

_MAX_SIDE = 2000  # RapidOCR's own
_MAX_ASPECT = 3  # its detector enlarges the short side to 736, whatever the long one becomes
_OPTIONS = {
    "Global.log_level": "critical",
    "Global.use_cls": False,  # it would turn a lone 6 into a 9
    "EngineConfig.onnxruntime.intra_op_num_threads": 1,  # there is a lane for each core
    "EngineConfig.onnxruntime.enable_cpu_mem_arena": True,
}
_lane = threading.local()


def read_lines(page: Page) -> list[Line]:
    """Read each tile. A line where tiles overlap is taken from the one that has more around it."""
    image, lines = decode(page.path, page.stamp), []
    for place, box in enumerate(page.boxes):
        top = (page.boxes[place - 1][3] + box[1]) / 2 if place else 0
        bottom = (box[3] + page.boxes[place + 1][1]) / 2 if box != page.boxes[-1] else box[3]
        for text, corners, score in _read(page, image.crop(box)):
            corners = corners + box[:2]
            if top <= corners[:, 1].mean() < bottom:
                lines.append(Line(text, tuple(corners.ravel().round(1).tolist()), round(score, 3)))
    return lines


def _read(page: Page, tile: Image.Image) -> list[tuple[str, Any, float]]:
    scale = min(1, _MAX_SIDE / max(tile.size))
    tile.thumbnail((_MAX_SIDE, _MAX_SIDE))
    shortest = max(64, max(tile.size) // _MAX_ASPECT)
    sheet = Image.new("RGB", (max(tile.width, shortest), max(tile.height, shortest)), "white")
    sheet.paste(tile)
    if not hasattr(_lane, "engine"):
        _lane.engine = RapidOCR(params=_OPTIONS)
    try:
        found = _lane.engine(sheet)
    except Exception as error:  # the library raises every kind
        raise MediaError(page.path, f"OCR failed: {first_line(error)}", lasting=False) from error
    if not getattr(found, "txts", None):
        return []
    boxes = np.asarray(found.boxes, np.float64) / scale
    texts = [text.replace("°℃", "℃") for text in found.txts]  # it may read the ring twice
    return list(zip(texts, boxes, map(float, found.scores), strict=True))
