"""The raw text of a page: its lines, and the frames that its ruled tables draw around them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from reelvec.extract.images import Box


class Line(NamedTuple):
    """A line of text. It may run across the columns of a table.

    `corners` are the x and y of its top left, top right, bottom right and bottom left, as its
    reader would hold it. The last two fields have an entry for each character, or are empty.
    """

    text: str
    corners: Sequence[float]
    middles: Sequence[float] = ()  # along the line, from 0 at its start to 1 at its end
    scores: Sequence[float] = ()  # how sure OCR is, from 0 to 1


class PageText(NamedTuple):
    """All that is read from a page, in the pixels of its picture."""

    lines: Sequence[Line]
    frames: Sequence[Box] = ()
    is_from_pdf: bool = False  # whether it is a PDF's own text, without what its pictures show

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "PageText":
        lines, frames, is_from_pdf = fields
        return cls([Line(*line) for line in lines], [Box(*box) for box in frames], is_from_pdf)


def enclosing_box(boxes: Sequence[Box]) -> Box:
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return Box(min(lefts), min(tops), max(rights), max(bottoms))
