"""A page's lines of text, regrouped as cells and placed on the straightened page.

A line is cut where it crosses a rule or a wide gap, and around each label that ends in a colon.
Pieces are joined where they are one phrase, and where they fill one frame of a table.
"""

import cmath
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from statistics import median

import numpy as np

from reelvec.extract.images import Box
from reelvec.extract.notation import HAN, has_digit, tidy
from reelvec.extract.ocr.figures import dimension_of
from reelvec.extract.ocr.lines import Line, PageText, enclosing_box

# In heights of the text.
_SAME_ROW = 0.5  # how far apart the middles of two cells in one row may be
_WIDE_GAP = 1.1
_WORD_GAP = 0.3
_SPACED_CHARACTERS_GAP = 5

_SPAN = 1.4  # a frame that is this many times another's size spans more than that one
_MIN_STEPS = 5  # from one character to the next, by which a font's width is known
_MAX_LINE_CHARS = 1000
_MAX_WRAPPED_LINES = 8
_MAX_RULED_TILT = math.radians(3)  # frames are level, so past it they are not the text's
_MAX_SLANT = math.radians(25)  # from the page's text; a line past it is in no row
# Not the colon of "1:10", of a URL, or of a remark in brackets.
_LABEL_COLON = re.compile(r"(?:(?<!\d)(?<!\d )[:：]|[:：](?! ?\d))(?!//)(?![^(（]*[)）])")
_GAP_BEFORE_LABEL = re.compile(rf"[\s,，;；|]+|(?<=[\dA-Za-z%℃)）])(?=[{HAN}])")
_LABEL_IN_BRACKETS = re.compile("【([^【】]{2,12})】(?![:：]|$)")  # as leaflets print theirs
_IN_BRACKETS = re.compile("[^(（]*[)）]")
_BULLET = re.compile(
    r"^(?:[•●○◆◇■□▪►▶➢✓✔√☑★※·*>]+(?![\d.])|[-–] (?=\D)|\d\d?[、)](?=\D)|\d\d?\. ?(?=\D))\s*"
)
_LEADER = re.compile(r"[.…·_]{4,}|^\.{2,}|(?<=[a-z ])\.{2,}$")
_TWO_HAN = re.compile(f"[{HAN}]{{2}}")
_ONE_HAN = re.compile(f"[{HAN}]")


@dataclass(eq=False)
class Cell:
    """A label, a value or any other phrase. Its text is tidy, with a line break where it wraps.

    `left`, `top`, `right` and `bottom` are on the straightened page, and are its frame's if it has
    one to itself. `y` and `height` are those of its text. `box` is on the image.
    """

    text: str
    left: float
    top: float
    right: float
    bottom: float
    y: float
    height: float
    box: Box
    score: float  # of the letter or digit that OCR is least sure of
    frame: Box | None = None
    is_level: bool = True
    has_colon: bool = False
    inline_value: "Cell | None" = None  # what follows the colon, in the same line
    is_inline: bool = False  # whether it is such a value
    whole: "Cell | None" = None  # the table's cell that it is a part of, if that has labels inside

    @property
    def is_part_of_pair(self) -> bool:
        """Whether it follows a colon, or has a label and its value inside."""
        return self.is_inline or ": " in self.text

    def spans_rows_of(self, other: "Cell") -> bool:
        return bool(self.frame) and self.bottom - self.top > _SPAN * (other.bottom - other.top)

    def spans_columns_of(self, other: "Cell") -> bool:
        is_ruled = bool(self.frame and other.frame and self.frame != other.frame)
        return is_ruled and self.right - self.left > _SPAN * (other.right - other.left)

    def shares_row(self, other: "Cell") -> bool:
        if self.frame and other.frame:
            return self.top < other.y < self.bottom or other.top < self.y < other.bottom
        return abs(self.y - other.y) < _SAME_ROW * max(self.height, other.height)

    def shares_column(self, other: "Cell") -> bool:
        return self.overlap(other) > 0.2 * self.height

    def overlap(self, other: "Cell") -> float:
        """Return the width that two cells share. A gap between them is less than 0."""
        return min(self.right, other.right) - max(self.left, other.left)


def make_cells(page: PageText, is_label: Callable[[str], bool]) -> list[Cell]:
    """Return the cells of a page, from top to bottom."""
    tilt = _page_tilt(page.lines)
    frames = np.reshape(page.frames if abs(tilt) < _MAX_RULED_TILT else [], (-1, 4))
    pieces = [
        piece for line in page.lines for piece in _Cutter(line, tilt, frames).pieces(is_label)
    ]
    by_frame = defaultdict(list)
    for piece in pieces:
        by_frame[piece.frame].append(piece)
    cells = []
    for frame, framed in by_frame.items():
        phrases = _join_phrases(framed)
        for phrase in phrases:
            phrase.frame = None
        cells += _fill_frame(frame, phrases, frames) if frame else phrases
    return sorted(cells, key=lambda cell: cell.y)


def one_line(text: str) -> str:
    """Return a cell's text with no line breaks, and no gaps between Chinese characters."""
    return re.sub(f"(?<=[{HAN}])[\n ](?=[{HAN}])", "", text).replace("\n", " ")


def join_lines(lines: Sequence[Cell]) -> Cell:
    """Make one cell of the lines of a wrapped text."""
    joined = _join(lines, "\n")
    return replace(joined, y=(joined.top + joined.bottom) / 2, has_colon=lines[-1].has_colon)


def _join(cells: Sequence[Cell], gap: str) -> Cell:
    return replace(
        cells[0],
        text=gap.join(cell.text for cell in cells),
        left=min(cell.left for cell in cells),
        top=min(cell.top for cell in cells),
        right=max(cell.right for cell in cells),
        bottom=max(cell.bottom for cell in cells),
        box=enclosing_box([cell.box for cell in cells]),
        score=min(cell.score for cell in cells),
    )


def _page_tilt(lines: Sequence[Line]) -> float:
    """Return the angle of the text in radians, from the longer half of the lines."""
    edges = [complex(*line.corners[2:4]) - complex(*line.corners[:2]) for line in lines]
    longer = sorted(edges, key=abs)[len(edges) // 2 :]
    return median([cmath.phase(edge) for edge in longer] or [0.0])


class _Cutter:
    """Cuts one line into pieces. Points are complex numbers: x, and y as the imaginary part."""

    def __init__(self, line: Line, tilt: float, frames: np.ndarray) -> None:
        self._line = line = line._replace(
            text=_LABEL_IN_BRACKETS.sub(r" \1:", line.text[:_MAX_LINE_CHARS]),
            middles=line.middles[:_MAX_LINE_CHARS],
        )
        self._straighten = cmath.rect(1, -tilt)
        corners = map(complex, line.corners[::2], line.corners[1::2])
        self._top_left, self._top_right, self._bottom_right, self._bottom_left = corners
        self._height = max(1, abs(self._bottom_left - self._top_left))
        self._length = max(1, abs(self._top_right - self._top_left))
        widths = [2 if character > "\u2e7f" else 1 for character in line.text]
        self._middles = line.middles or [
            (end - width / 2) / sum(widths)
            for width, end in zip(widths, accumulate(widths), strict=True)
        ]
        # Half of each character's width, as a share of the line.
        steps = [
            (self._middles[index] - self._middles[index - 1]) / (widths[index] + widths[index - 1])
            for index in range(1, len(widths))
            if " " not in line.text[index - 1 : index + 1]
        ]
        least = 0.2 * self._height / self._length
        reach = max(least, median(steps)) if len(steps) > _MIN_STEPS else least
        self._reaches = [reach * width for width in widths]
        self._frames = self._frame_of_each_character(frames)

    def pieces(self, is_label: Callable[[str], bool]) -> Iterator[Cell]:
        text = self._line.text
        for start, end in pairwise([0, *self._breaks(), len(text)]):
            label = None
            for first, last, has_colon in _split_at_labels(text, start, end, is_label):
                if not (cell := self._cell(first, last)):
                    continue
                if has_colon:
                    label = cell
                    cell.has_colon = True
                    cell.text = cell.text.rstrip(" :")
                elif label:
                    label.inline_value = cell
                    cell.is_inline = True
                    cell.frame = label.frame
                yield cell

    def _frame_of_each_character(self, frames: np.ndarray) -> list[Box | None]:
        start = (self._top_left + self._bottom_left) / 2
        end = (self._top_right + self._bottom_right) / 2
        points = start + (end - start) * np.array(self._middles)[:, None]
        lefts, tops, rights, bottoms = frames.T
        is_inside = (lefts <= points.real) & (points.real < rights)
        is_inside &= (tops <= points.imag) & (points.imag < bottoms)
        is_inside &= bottoms - tops > 0.7 * self._height
        areas = np.where(is_inside, (rights - lefts) * (bottoms - tops), np.inf)
        return [
            Box(*frames[row.argmin()].tolist()) if np.isfinite(row).any() else None for row in areas
        ]

    def _breaks(self) -> Iterator[int]:
        """Yield the index of each character that follows a rule, a wide gap or a row of dots."""
        text = self._line.text
        leader_ends = {leader.end() for leader in _LEADER.finditer(text)}
        printed = [index for index, character in enumerate(text) if not character.isspace()]
        for before, index in pairwise(printed):
            gap = self._gap_between(before, index)
            is_across_rule = self._frames[before] != self._frames[index]
            is_apart = index > before + 1 or gap > _WORD_GAP
            is_wide = gap > _WIDE_GAP and text[before] not in ":："
            if is_wide or (is_across_rule and is_apart) or before + 1 in leader_ends:
                yield index

    def _gap_between(self, before: int, index: int) -> float:
        """Return the gap between two characters, in heights of the text."""
        share = self._start_of(index) - self._middles[before] - self._reaches[before]
        return share * self._length / self._height

    def _with_space(self, index: int) -> str:
        """Return a character, after the space that OCR leaves out between Chinese words."""
        text = self._line.text
        is_between_words = index and _TWO_HAN.match(text, index - 1)
        is_apart = is_between_words and self._gap_between(index - 1, index) > _WORD_GAP
        return f" {text[index]}" if is_apart else text[index]

    def _start_of(self, index: int) -> float:
        return self._middles[index] - self._reaches[index] if index else 0

    def _cell(self, start: int, end: int) -> Cell | None:
        printed = self._line.text[start:end]
        spaced = "".join(map(self._with_space, range(start, end)))
        text = _BULLET.sub("", tidy(_LEADER.sub(" ", spaced))).strip(" ,;|。")
        if not text.strip(":"):
            return None
        first = start + len(printed) - len(printed.lstrip())
        last = start + len(printed.rstrip()) - 1
        is_at_end = end == len(self._line.text)
        shares = (
            self._start_of(first),
            1 if is_at_end else self._middles[last] + self._reaches[last],
        )
        edges = (self._top_left, self._top_right), (self._bottom_left, self._bottom_right)
        corners = [left + (right - left) * share for left, right in edges for share in shares]
        xs = [corner.real for corner in corners]
        ys = [corner.imag for corner in corners]
        straight = [corner * self._straighten for corner in corners]
        y = sum(straight).imag / len(straight)
        scores = zip(printed, self._line.scores[start:end], strict=False)
        slant = cmath.phase((self._top_right - self._top_left) * self._straighten)
        return Cell(
            text=text,
            left=min(corner.real for corner in straight),
            top=y - self._height / 2,
            right=max(corner.real for corner in straight),
            bottom=y + self._height / 2,
            y=y,
            height=self._height,
            box=Box(max(0, int(min(xs))), max(0, int(min(ys))), round(max(xs)), round(max(ys))),
            score=min((score for character, score in scores if character.isalnum()), default=1),
            frame=self._frames[(first + last) // 2],
            is_level=abs(slant) < _MAX_SLANT or len(text) == 1,
        )


def _split_at_labels(
    text: str, start: int, end: int, is_label: Callable[[str], bool]
) -> Iterator[tuple[int, int, bool]]:
    """Yield the spans of "电压:220V 频率:50Hz", each with whether it is a label and its colon."""
    position = start
    for colon in _LABEL_COLON.finditer(text, start, end):
        stop = len(text[: colon.start()].rstrip())
        starts = [gap.end() for gap in _GAP_BEFORE_LABEL.finditer(text, position + 1, stop)]
        starts = [index for index in starts if not _IN_BRACKETS.match(text, index)]
        starts = [index for index in starts if text[position:index].strip()]
        labels = [index for index in starts if is_label(tidy(text[index:stop]))]
        after_figure = [index for index in labels if has_digit(text[position:index].split()[-1])]
        if position == start:
            # In "Max Power:" the label is not "Power", but in "5kW Power:" it is.
            is_whole = is_label(tidy(text[start:stop])) or not after_figure
            label_start = start if is_whole else after_figure[-1]
        elif is_label(tidy(text[position:stop])) and not after_figure:
            label_start = position  # the label before it is the title of a group
        elif starts:
            label_start = (after_figure[-1:] or labels[:1] or starts[-1:])[0]
        else:
            continue
        yield position, label_start, False
        yield label_start, colon.end(), True
        position = colon.end()
    yield position, end, False


def _join_phrases(pieces: Sequence[Cell]) -> list[Cell]:
    """Join the pieces of one phrase: "像" and "素", "40" and "°C", or a word and its subscript."""
    phrases: list[Cell] = []
    open_phrases: list[tuple[int, str]] = []  # the index of each, and the text of its last piece
    for piece in sorted(pieces, key=lambda piece: piece.left):
        reach = piece.left - _SPACED_CHARACTERS_GAP * piece.height
        open_phrases = [entry for entry in open_phrases if phrases[entry[0]].right > reach]
        in_row = [entry for entry in open_phrases if piece.shares_row(_unframed(phrases[entry[0]]))]
        nearest = max(in_row, key=lambda entry: phrases[entry[0]].right, default=None)
        gap = _gap_within_phrase(phrases[nearest[0]], nearest[1], piece) if nearest else None
        if nearest is None or gap is None:
            open_phrases.append((len(phrases), piece.text))
            phrases.append(piece)
            continue
        index, _ = nearest
        joined = _join([phrases[index], piece], gap)
        phrases[index] = replace(joined, has_colon=piece.has_colon, inline_value=piece.inline_value)
        open_phrases[open_phrases.index(nearest)] = index, piece.text
    return phrases


def _unframed(cell: Cell) -> Cell:
    return replace(cell, frame=None) if cell.frame else cell


def _gap_within_phrase(phrase: Cell, last_text: str, piece: Cell) -> str | None:
    """Return the text between a phrase and a piece that continues it, or None if it does not."""
    if phrase.has_colon or phrase.is_inline or piece.is_inline:
        return None
    if not phrase.is_level or not piece.is_level:
        return None
    gap = (piece.left - phrase.right) / max(phrase.height, piece.height)
    if _ONE_HAN.fullmatch(last_text) and _ONE_HAN.fullmatch(piece.text):
        return ""
    if piece.has_colon and phrase.text.isascii() and phrase.text.isalpha():
        return " " if gap < _WIDE_GAP else None  # OCR parts the words of widely set labels
    is_unit_of_number = last_text[-1].isdigit() and dimension_of(piece.text) and len(piece.text) > 1
    return " " if is_unit_of_number and gap < _WORD_GAP else None


def _fill_frame(frame: Box, phrases: list[Cell], frames: np.ndarray) -> list[Cell]:
    """Return the cells in a frame. If it is a table's cell or row, they take on its size."""
    columns: list[list[Cell]] = []
    for phrase in sorted(phrases, key=lambda phrase: phrase.left):
        if columns and (phrase.is_inline or any(map(phrase.shares_column, columns[-1]))):
            columns[-1].append(phrase)
        else:
            columns.append([phrase])
    heights = [sum(not cell.is_inline for cell in column) or 1 for column in columns]
    if len(columns) == 1:
        is_one_row = heights == [1] or _has_frame_beside(frame, frames)
    else:
        is_one_row = heights[0] == 1 or max(heights[1:]) == 1
    has_pairs = any(phrase.inline_value for phrase in phrases)
    text_height = max(heights) * max(phrase.height for phrase in phrases)
    is_roomy = frame.bottom - frame.top > 3 * text_height and not _has_frame_beside(frame, frames)
    if (
        (has_pairs and not _has_frame_beside(frame, frames))
        or is_roomy
        or not is_one_row
        or max(heights) > _MAX_WRAPPED_LINES
    ):
        return phrases

    cells = [_join_column(column) for column in columns]
    for cell in cells:
        shift = cell.y - (cell.box.top + cell.box.bottom) / 2  # from the image to the straight page
        cell.frame = frame
        cell.top = frame.top + shift
        cell.bottom = frame.bottom + shift
        cell.y = (cell.top + cell.bottom) / 2
    if len(cells) == 1:
        shift = cells[0].left - cells[0].box.left
        cells[0].left = frame.left + shift
        cells[0].right = frame.right + shift
    parts = []
    for cell, column in zip(cells, columns, strict=True):
        for label in filter(lambda phrase: phrase.inline_value, column):
            parts.append(replace(label, whole=cell))
    return cells + parts


def _join_column(phrases: Sequence[Cell]) -> Cell:
    """Make one cell of phrases that lie over one another. A label takes its value along."""
    lines: list[Cell] = []
    for phrase in _in_reading_order(phrases):
        if phrase.is_inline:
            continue
        if phrase.inline_value:
            phrase = replace(_join([phrase, phrase.inline_value], ": "), has_colon=False)
        if lines and lines[-1].shares_row(phrase):
            phrase = _join([lines.pop(), phrase], " ")
        lines.append(phrase)
    return replace(join_lines(lines), inline_value=None)


def _in_reading_order(cells: Sequence[Cell]) -> list[Cell]:
    top = min(cell.y for cell in cells)
    return sorted(cells, key=lambda cell: (round((cell.y - top) / cell.height), cell.left))


def _has_frame_beside(frame: Box, frames: np.ndarray) -> bool:
    lefts, tops, rights, bottoms = frames.T
    touches = (lefts == frame.right) | (rights == frame.left)
    return bool((touches & (tops < frame.bottom) & (bottoms > frame.top)).any())
