"""The lines of text in a picture, from the Chinese and English models in RapidOCR's wheel."""

import math
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from reelvec.errors import MediaError, first_line
from reelvec.extract.images import Page, pad_with_white
from reelvec.extract.ocr.lines import Line

_MAX_SIDE = 2000
_MIN_SIDE = 64
_MAX_ASPECT = 3  # the detector enlarges the short side to 736, whatever the long one becomes
_MIN_SCORE = 0.5  # a line's mean; below it, the line is a pattern and no text
_SIDEWAYS_ASPECT = 1.5  # from this height to width, RapidOCR turns a crop to the left
_MAX_UPRIGHT_ASPECT = 2.5  # of a lone character
_MAX_SIDEWAYS_SHARE = 0.3  # of the characters of a tile that is taken to be upright
_OPTIONS = {
    "Global.log_level": "critical",
    "Global.return_word_box": True,
    "Global.use_vertical_padding": False,
    "Rec.rec_batch_num": 1,  # a batch is padded to its longest line
    "EngineConfig.onnxruntime.intra_op_num_threads": 1,  # there is an engine for each core
    "EngineConfig.onnxruntime.enable_cpu_mem_arena": True,
}
_per_thread = threading.local()


def recognize_page(page: Page, image: Image.Image) -> list[Line]:
    """Read each tile. Where two overlap, each gives the lines on its side of the middle."""
    lines = []
    for index, box in enumerate(page.boxes):
        is_last = index == len(page.boxes) - 1
        top = (page.boxes[index - 1].bottom + box.top) / 2 if index else 0
        bottom = box.bottom if is_last else (box.bottom + page.boxes[index + 1].top) / 2
        try:
            tile_lines = _recognize_upright(image.crop(box))
        except Exception as error:  # the library raises every kind
            cause = f"OCR failed: {first_line(error)}"
            raise MediaError(page.path, cause, lasting=False) from error
        for line in tile_lines:
            corners = np.reshape(line.corners, (4, 2)) + np.array([box.left, box.top])
            if top <= corners[:, 1].mean() < bottom:
                lines.append(line._replace(corners=corners.ravel().round(1).tolist()))
    return lines


def _recognize_upright(tile: Image.Image) -> list[Line]:
    """Return a tile's lines. If much of its text lies on its side, that is read again, turned."""
    lines = list(_recognize_tile(tile))
    characters = Counter[int]()
    for line in lines:
        characters[_quarter_turns(line)] += len(line.text)
    turns = max((-1, 1), key=characters.__getitem__)
    if characters[turns] <= _MAX_SIDEWAYS_SHARE * characters.total():
        return lines
    sideways = []
    for line in _recognize_tile(tile.rotate(90 * turns, expand=True)):
        xs, ys = np.reshape(line.corners, (4, 2)).T
        corners = (tile.width - ys, xs) if turns == 1 else (ys, tile.height - xs)
        if _quarter_turns(line) == 0:
            sideways.append(line._replace(corners=np.stack(corners, axis=1).ravel().tolist()))
    return sideways + [line for line in lines if not any(_covers(new, line) for new in sideways)]


def _quarter_turns(line: Line) -> int:
    """Return how far a line is turned clockwise from upright."""
    left_x, left_y, right_x, right_y = line.corners[:4]
    return round(math.atan2(right_y - left_y, right_x - left_x) / (math.pi / 2))


def _covers(line: Line, other: Line) -> bool:
    corners = np.reshape(line.corners, (4, 2))
    middle = np.reshape(other.corners, (4, 2)).mean(axis=0)
    return bool((corners.min(axis=0) <= middle).all() and (middle <= corners.max(axis=0)).all())


def _legibility(line: Line) -> float:
    """Return a score that grows with each character of which OCR is sure."""
    return sum(score - 0.7 for score in line.scores)


def _recognize_tile(tile: Image.Image) -> Iterator[Line]:
    from rapidocr.main import RapidOCRError

    scale = min(1, _MAX_SIDE / max(tile.size))
    tile = tile.copy()
    tile.thumbnail((_MAX_SIDE, _MAX_SIDE))
    padded = pad_with_white(tile, max(_MIN_SIDE, max(tile.size) // _MAX_ASPECT))
    rapidocr = _this_threads_rapidocr()
    try:
        crops, detected = rapidocr.detect_and_crop(rapidocr.load_img(padded), {})
    except RapidOCRError:  # it found no text
        return
    for crop, corners in zip(crops, np.asarray(detected.boxes, np.float64) / scale, strict=True):
        readings = [_recognize_line(*turned) for turned in _likely_turns(crop, corners)]
        line = max(readings, key=_legibility)
        if line.text and np.mean(line.scores) >= _MIN_SCORE:
            yield line


def _likely_turns(
    crop: NDArray[np.uint8], corners: NDArray[np.float64]
) -> Iterator[tuple[NDArray[np.uint8], NDArray[np.float64]]]:
    """Yield a crop and its corners [4, 2], turned each way in which its text may be upright.

    A tall box holds text that runs down, or up as on a drawing, or one narrow character.
    """
    top_left, top_right, _, bottom_left = corners
    aspect = math.dist(bottom_left, top_left) / max(math.dist(top_right, top_left), 1)
    height, width = crop.shape[:2]
    if aspect < 1 or width < _SIDEWAYS_ASPECT * height:
        yield crop, corners
        return
    if aspect < _MAX_UPRIGHT_ASPECT:
        yield np.rot90(crop, -1), corners
    yield crop, np.roll(corners, -1, axis=0)
    yield np.rot90(crop, 2), np.roll(corners, 1, axis=0)


def _recognize_line(crop: NDArray[np.uint8], corners: NDArray[np.float64]) -> Line:
    result = _this_threads_rapidocr().recognize_txt([np.ascontiguousarray(crop)])
    [text] = result.txts
    [details] = result.word_results
    # The recogniser steps along the line, and names the step of each character but a space.
    steps = iter(step for word in details.word_cols for step in word)
    characters: list[str] = []
    middles: list[float] = []
    scores: list[float] = []
    for character, score in zip(text.rstrip(), details.confs, strict=False):
        if character.isspace():
            if not characters:
                continue
            middle, score = middles[-1], scores[-1]
        else:
            middle = min(1, (next(steps) + 0.5) / details.line_txt_len)
        if character == "℃" and characters[-1:] == ["°"]:  # it may read the ring twice
            del characters[-1], middles[-1], scores[-1]
        characters.append(character)
        middles.append(round(middle, 4))
        scores.append(round(score, 2))
    return Line("".join(characters), corners.ravel().tolist(), middles, scores)


def _this_threads_rapidocr() -> Any:
    if not hasattr(_per_thread, "rapidocr"):
        from rapidocr import RapidOCR

        _per_thread.rapidocr = RapidOCR(params=_OPTIONS)
    return _per_thread.rapidocr
