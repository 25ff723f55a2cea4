"""Lines of text as cells on a straightened page, with labels parted from their values."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import median

from reelvec.extract.images import Box
from reelvec.extract.ocr.labels import Labels, is_heading
from reelvec.extract.ocr.lines import Line


@dataclass(eq=False)
class Cell:
    """`left`, `right`, `y` and `height` are on the straightened page, `box` on the image."""

    text: str
    left: float
    right: float
    y: float
    height: float
    box: Box
    score: float
    name: str | None = None  # the property that it is the label of
    is_label: bool = False
    inline: "Cell | None" = None  # a label's value, in the same line of text
    is_inline: bool = False

    @property
    def has_digits(self) -> bool:
        return not self.is_label and any(map(str.isdigit, self.text))

    def shares_row(self, other: "Cell") -> bool:
        return abs(self.y - other.y) < 0.55 * max(self.height, other.height)

    def shares_column(self, other: "Cell") -> bool:
        return min(self.right, other.right) - max(self.left, other.left) > 0


def make_cells(lines: Sequence[Line], labels: Labels) -> list[Cell]:
    angle, cells = _skew(lines), []
    for line in lines:
        spans = labels.spans(line.text)
        edges = sorted({0, len(line.text), *(edge for span in spans for edge in span)})
        label, group = None, ""
        for start, end in pairwise(edges):
            text = line.text[start:end].strip(" ,，;；|")
            if (start, end) in spans:
                has_colon, text = text.endswith((":", "：")), text.rstrip(" :：")
                if has_colon:
                    group = ""
                elif label and not label.inline and not group:
                    group = label.text
                text = labels.in_full(group, text) if group else text
                label = cell = _cell(line, start, end, text, angle)
                cell.name, cell.is_label = labels.name_of(cell.text), True
            elif not text:
                continue
            elif label:
                cell = label.inline = _cell(line, start, end, text, angle)
                cell.is_inline = True
            else:
                cell = _cell(line, start, end, text, angle)
                cell.is_label = is_heading(text)
            cells.append(cell)
    # With "电压" and "额定电压" both on the page, only the exact one is the property.
    exact = {cell.name for cell in cells if cell.name and labels.is_exact(cell.text)}
    for cell in cells:
        if cell.name in exact and not labels.is_exact(cell.text):
            cell.name = None
    return sorted(cells, key=lambda cell: cell.y)


def _skew(lines: Sequence[Line]) -> float:
    """A long line shows the page's tilt best."""
    sides = sorted((math.dist(n.corners[:2], n.corners[2:4]), n.corners) for n in lines)
    angles = [math.atan2(c[3] - c[1], c[2] - c[0]) for _, c in sides[len(sides) // 2 :]]
    return median(angles or [0.0])


def _cell(line: Line, start: int, end: int, text: str, angle: float) -> Cell:
    widths = [0, *accumulate(2 if re.match(r"[^\x00-\u2e7f]", c) else 1 for c in line.text)]
    points = list(_corners(line.corners, widths[start] / widths[-1], widths[end] / widths[-1]))
    xs, ys = zip(*points, strict=True)
    along = [x * math.cos(angle) + y * math.sin(angle) for x, y in points]
    down = [y * math.cos(angle) - x * math.sin(angle) for x, y in points]
    box = math.floor(min(xs)), math.floor(min(ys)), math.ceil(max(xs)), math.ceil(max(ys))
    height = max(1.0, math.dist(points[0], points[2]))
    return Cell(text, min(along), max(along), sum(down) / 4, height, box, line.score)


def _corners(corners: Sequence[float], start: float, end: float) -> Iterator[tuple[float, float]]:
    for left, right in ((corners[:2], corners[2:4]), (corners[6:], corners[4:6])):
        for share in (start, end):
            yield left[0] + (right[0] - left[0]) * share, left[1] + (right[1] - left[1]) * share
