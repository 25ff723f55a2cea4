"""The frames of a page's ruled tables: the boxes that their rules and shaded bands enclose.

Rules are found in the pixels, so that pictures and PDFs are treated alike. pdfplumber's table
finder turns them into frames.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from reelvec.extract.images import Box
from reelvec.extract.ocr.lines import Line

_MIN_CONTRAST = 8  # in grey levels of 255, across two pixels
_MAX_SIDE = 2000  # of the width; a wider picture is reduced
_MIN_TEXT_HEIGHT = 8
_MAX_RULES = 150  # each way, in 2,000 pixels of height. With more, the page is a chart or a photo
# In heights of the page's text.
_MIN_LEVEL_RULE = 2.5
_MIN_UPRIGHT_RULE = 1.05
_MAX_OPEN_ROW = 6  # of a table with no sides
_TOLERANCE = 0.25


def find_frames(image: Image.Image, lines: Sequence[Line]) -> list[Box]:
    """Return the frames that are large enough to hold some of the page's text."""
    if not lines:
        return []
    reduction = math.ceil(image.width / _MAX_SIDE)
    text_height = median(abs(line.corners[7] - line.corners[1]) for line in lines) / reduction
    frames = _frames(image.convert("L").reduce(reduction), max(text_height, _MIN_TEXT_HEIGHT))
    return [Box(*(side * reduction for side in frame)) for frame in frames]


def _frames(grey_image: Image.Image, text_height: float) -> list[Box]:
    from pdfplumber import table

    tolerance = max(4, _TOLERANCE * text_height)
    max_rules = _MAX_RULES * max(1, grey_image.height / _MAX_SIDE)
    level = list(_rules(np.asarray(grey_image), round(_MIN_LEVEL_RULE * text_height)))
    if len(level) > 10 * max_rules:
        return []
    turned = np.asarray(grey_image.transpose(Image.Transpose.TRANSPOSE))
    upright = [
        Box(top, left, bottom, right)
        for left, top, right, bottom in _rules(turned, round(_MIN_UPRIGHT_RULE * text_height))
    ]
    upright = _reaching_two(upright, level, tolerance)

    edges = [_edge(rule, "h") for rule in level]
    edges += [_edge(rule, "v") for rule in (*upright, *_open_sides(level, tolerance))]
    edges = table.merge_edges(edges, tolerance, tolerance, tolerance, tolerance)
    if len(edges) > 2 * max_rules:
        return []
    crossings = table.edges_to_intersections(edges, tolerance, tolerance)
    frames = [Box(*map(round, cell)) for cell in table.intersections_to_cells(crossings)]
    return [
        frame
        for frame in frames
        if min(frame.right - frame.left, frame.bottom - frame.top) > 0.7 * text_height
    ]


def _rules(grey: NDArray[np.uint8], min_length: int) -> Iterator[Box]:
    """Yield the level edges that are at least `min_length` long, each as a box of no height."""
    import cv2

    run = np.ones((1, min_length | 1), np.uint8)
    edges = np.zeros_like(grey[2:])
    # Each way alone, since text has steps of both kinds side by side.
    for step in cv2.subtract(grey[2:], grey[:-2]), cv2.subtract(grey[:-2], grey[2:]):
        is_edge = (step > _MIN_CONTRAST).view(np.uint8)
        edges |= np.asarray(cv2.morphologyEx(is_edge, cv2.MORPH_OPEN, run), np.uint8)
    for contour in cv2.findContours(edges, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        left, top, width, height = cv2.boundingRect(contour)
        if height < min_length / 2:
            middle = top + height // 2 + 1
            yield Box(left, middle, left + width, middle)


def _reaching_two(upright: Sequence[Box], level: Sequence[Box], tolerance: float) -> list[Box]:
    """Return the upright rules that meet level ones a row apart. The rest are strokes of text."""
    lefts, ys, rights, _ = np.reshape(level, (-1, 4)).T
    kept = []
    for rule in upright:
        is_across = (lefts - tolerance <= rule.left) & (rule.left <= rights + tolerance)
        is_along = (rule.top - tolerance <= ys) & (ys <= rule.bottom + tolerance)
        met = ys[is_across & is_along]
        if len(met) and np.ptp(met) > 2 * tolerance:
            kept.append(rule)
    return kept


def _open_sides(level: Sequence[Box], tolerance: float) -> Iterator[Box]:
    """Yield the sides that a table leaves out, between level rules that end in the same places."""
    by_height = sorted(level, key=lambda rule: rule.top)
    for index, upper in enumerate(by_height):
        for lower in by_height[index + 1 :]:
            gap = lower.top - upper.top
            if gap > _MAX_OPEN_ROW / _TOLERANCE * tolerance:
                break
            end_alike = (
                max(abs(upper.left - lower.left), abs(upper.right - lower.right)) < tolerance
            )
            if end_alike and gap > 2 * tolerance:
                yield Box(upper.left, upper.top, upper.left, lower.top)
                yield Box(upper.right, upper.top, upper.right, lower.top)
                break


def _edge(rule: Box, orientation: str) -> dict[str, Any]:
    """Return a rule as pdfplumber describes one."""
    return {
        "orientation": orientation,
        "x0": rule.left,
        "x1": rule.right,
        "top": rule.top,
        "bottom": rule.bottom,
        "doctop": rule.top,
        "width": rule.right - rule.left,
        "height": rule.bottom - rule.top,
    }
