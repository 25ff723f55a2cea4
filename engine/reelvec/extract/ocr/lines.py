"""A line of text, as OCR found it."""

from typing import NamedTuple


class Line(NamedTuple):
    """`corners` is x, y of the top left, top right, bottom right and bottom left, in pixels."""

    text: str
    corners: tuple[float, ...]
    score: float = 1.0
