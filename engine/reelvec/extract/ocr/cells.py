"""OCR's lines of text, cut into cells and placed on a straightened page.

A cell is a label, or any other run of text. A label is a text that heads a value: one of the
schema's names, or a word that reads like the name of some other property. OCR often gives labels
and values in one line, as in "电压:220V 频率:50Hz", which is then cut into four cells.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from rapidfuzz import process
from rapidfuzz.distance import Levenshtein

from reelvec.extract.images import Box
from reelvec.extract.notation import HAN, has_digit, unit_in_name
from reelvec.extract.schema import Schema, is_drawing_symbol
from reelvec.io.tables import plain_name

_MAX_LABEL_CHARS = 60
_MAX_LABEL_AND_UNIT_CHARS = 80
_MIN_FUZZY_CHARS = 9  # in a name this long, one wrong letter is OCR's mistake
_SAME_ROW_HEIGHTS = 0.55  # how far apart the middles of two cells in one row may be

_NEUTRAL_PREFIX = re.compile("^(?:产品|商品|额定|标称|公称|product|item|rated|nominal)(?=..)")
_BILINGUAL_NAME = re.compile(rf"([{HAN}]{{2,}})([a-z]{{5,}})")
_ENDS_LIKE_A_PROPERTY = re.compile(
    "(?:名称|型号|规格|品牌|材质|材料|颜色|尺寸|[净毛自总承载克]重|重量|产地|用途|范围|方式|形式|类型"
    "|等级|标准|认证|工艺|包装|[货编批牌]号|日期|保质期"
    "|[质保][保修]期?|厂家|制造商|供应商|单位|备注|参数"
    "|[电气水油耐]压|电[流阻容源]|[功频效]率|[转流风]速|[流容数含风排]量|压力|[扬行量]程|噪[音声]|寿命"
    "|[长宽高厚深温湿密硬精纯强速角]度"
    "|[内外直口孔通管]径|[扭力]矩|[极相芯层系因]数|介质|接口|面积|体积"
    r"|\b(?:name|model|type|brand|material|colou?r|size|dimensions?|weight|origin|range|class|grade"
    "|rating|standard|certification|warranty|date|(?<=[a-z] )no"
    "|number|voltage|current|power|frequency|speed"
    "|pressure|temperature|length|width|height|depth|thickness|diameter|capacity|flow|rate|torque"
    "|finish|mounting|package|packing|quantity|unit|notes?|remarks?|factor|efficiency|noise))$"
)
# The title of a group of labels that are about the product itself, and not about a part of it.
_PRODUCT_GROUP = re.compile(
    r"输[入出]|额定|.{0,2}(参数|规格)|(in|out)put|rat(ed|ing)|spec\w*", re.I
)
_LABEL_COLON = re.compile(r"(?<!\d)[:：](?!//)|[:：](?![\d/])")  # not that of 1:10, or of a URL
_GAP_BEFORE_LABEL = re.compile(rf"[\s,，;；|]+|(?<=[\dA-Za-z%℃)）])(?=[{HAN}])")
_GAP_BEFORE_VALUE = re.compile(rf"\s+|(?<=[{HAN})）])(?=[-+±≤≥<>φΦ\dA-Za-z])|(?<=[a-z]{{3}})(?=\d)")


class Line(NamedTuple):
    """A line of text, as OCR found it. It is cached as a list, in this order."""

    text: str
    corners: tuple[float, ...]  # x and y of the top left, top right, bottom right and bottom left
    score: float = 1.0


class _TextSpan(NamedTuple):
    """A stretch of a line's text, as character offsets. `end` is exclusive."""

    start: int
    end: int


@dataclass(eq=False)
class Cell:
    """A label or another run of text.

    `left`, `right`, `height` and its middle `y` are on the straightened page; `box` is on the
    image.
    """

    text: str
    left: float
    right: float
    y: float
    height: float
    box: Box
    score: float
    is_label: bool = False
    name: str | None = None  # the schema's property that it is the label of
    inline_value: "Cell | None" = None  # a label's value, if that is in the same line of text
    is_inline: bool = False  # whether it is such a value

    @property
    def is_figure(self) -> bool:
        """Whether it has a digit, and is no label."""
        return not self.is_label and has_digit(self.text)

    def shares_row(self, other: "Cell") -> bool:
        return abs(self.y - other.y) < _SAME_ROW_HEIGHTS * max(self.height, other.height)

    def shares_column(self, other: "Cell") -> bool:
        return min(self.right, other.right) > max(self.left, other.left)


class LabelFinder:
    """A matcher that knows a schema's names in printed text, and finds the labels in a line."""

    def __init__(self, schema: Schema) -> None:
        self._by_exact_key: dict[str, str] = {}
        for item in schema:
            self._by_exact_key.setdefault(_label_key(item.name), item.name)
        for item in schema:
            for alias in item.aliases:
                self._by_exact_key.setdefault(_label_key(alias), item.name)
        self._by_exact_key.pop("", None)

        # "额定电压" may be printed as "电压", unless another name shortens to that too.
        shortened: dict[str, set[str]] = defaultdict(set)
        for key, name in self._by_exact_key.items():
            shortened[_NEUTRAL_PREFIX.sub("", key)].add(name)
        self._by_short_key = {
            key: names.pop() for key, names in shortened.items() if len(names) == 1
        }

    def name_of(self, text: str) -> str | None:
        """Return the property that a whole text names. It may add a unit, or a translation."""
        key = _label_key(text) if len(text) <= _MAX_LABEL_AND_UNIT_CHARS else ""
        if not key:
            return None
        keys = [key]
        if bilingual := _BILINGUAL_NAME.fullmatch(key):
            keys += bilingual.groups()
        for candidate in keys:
            if name := self._by_exact_key.get(candidate):
                return name
            if name := self._by_short_key.get(_NEUTRAL_PREFIX.sub("", candidate)):
                return name
        return self._name_but_for_one_letter(key)

    def _name_but_for_one_letter(self, key: str) -> str | None:
        """Return the only property whose English name is one letter away, and ends alike."""
        if len(key) < _MIN_FUZZY_CHARS or not key.isascii() or not key.isalpha():
            return None
        known_keys = list(self._by_exact_key)
        matches = process.extract(key, known_keys, scorer=Levenshtein.distance, score_cutoff=1)
        near_keys = [near_key for near_key, _distance, _index in matches]
        if len(near_keys) == 1 and near_keys[0].endswith(key[-1]):
            return self._by_exact_key[near_keys[0]]
        return None

    def names_in_compound(self, text: str) -> list[str | None]:
        """Return the property of each part of a label such as "净重/毛重". Other texts give []."""
        parts = unit_in_name(text).name.split("/")
        if len(parts) < 2:
            return []
        names = [self.name_of(part) for part in parts]
        for name, part in zip(names, parts, strict=True):
            if not name and not _looks_like_label(part.strip()):
                return []
        return names

    def is_exact(self, text: str) -> bool:
        """Say whether a text is a name or an alias in full, and not a shortened or misread one."""
        return _label_key(text) in self._by_exact_key

    def qualified(self, group: str, label: str) -> str:
        """Return what a label stands for when it follows the title of a group.

        After "输出:", 电压 is 输出电压, or else the product's own 电压. After "电池:" it is
        only 电池电压.
        """
        with_group = f"{group} {label}"
        if _PRODUCT_GROUP.fullmatch(group) and not self.name_of(with_group):
            return label
        return with_group

    def label_spans(self, text: str) -> list[_TextSpan]:
        """Find the labels in a line such as "电压:220V 频率:50Hz". Values lie between them."""
        if self.name_of(text) or self.names_in_compound(text):
            return [_TextSpan(0, len(text))]
        if not _LABEL_COLON.search(text):
            return list(self._spans_without_colons(text))
        with_colons = list(self._spans_with_colons(text))
        spans = []
        for index, span in enumerate(with_colons):
            is_last = index == len(with_colons) - 1
            stop = len(text) if is_last else with_colons[index + 1].start
            spans += [span, *self._spans_in_group(text, span, stop)]
        return spans

    def _spans_with_colons(self, text: str) -> Iterator[_TextSpan]:
        """Yield the label that ends at each colon. The colon is part of its span."""
        previous_end = 0
        for colon in _LABEL_COLON.finditer(text):
            end = len(text[: colon.start()].rstrip())
            gaps = _GAP_BEFORE_LABEL.finditer(text, previous_end + 1, end)
            starts = [gap.end() for gap in gaps]
            named = [start for start in starts if self.name_of(text[start:end])]
            if not previous_end:
                # The first label opens the line, unless a name follows a figure: in "Max Power:"
                # the label is not "Power", but in "5kW Power:" it is.
                after_figure = [start for start in named if re.search(r"\d\S*\s*$", text[:start])]
                opens_line = not after_figure or self.name_of(text[:end])
                yield _TextSpan(0 if opens_line else after_figure[0], colon.end())
            elif named:
                yield _TextSpan(named[0], colon.end())
            elif starts:
                yield _TextSpan(starts[-1], colon.end())
            previous_end = colon.end()

    def _spans_in_group(self, text: str, title_span: _TextSpan, stop: int) -> list[_TextSpan]:
        """Find the labels that follow the title of a group, as in "输出:电压 12V 电流 2A"."""
        title = text[title_span.start : title_span.end]
        if self.name_of(title):
            return []
        rest = text[title_span.end : stop].lstrip()
        spans = list(self._spans_without_colons(rest, title))
        if not spans or spans[0].start > 0:  # a value follows the title, so that is a label
            return []
        offset = stop - len(rest)
        return [_TextSpan(offset + span.start, offset + span.end) for span in spans]

    def _spans_without_colons(self, text: str, group: str = "") -> Iterator[_TextSpan]:
        """Yield the labels in a line such as "额定电压220V,功率3kW", each as long as it can be."""
        starts = [0, *(gap.end() for gap in _GAP_BEFORE_LABEL.finditer(text))]
        ends = [gap.start() for gap in _GAP_BEFORE_VALUE.finditer(text)]
        previous_end = None
        for start in starts:
            leaves_no_value = previous_end is not None and 0 < start <= previous_end + 1
            if leaves_no_value or _follows_english_word(text, start):
                continue
            # Only among other labels is a word that is not in the schema taken for one.
            among_labels = previous_end is not None or bool(group)
            possible_ends = [end for end in ends if start < end <= start + _MAX_LABEL_CHARS]
            for end in reversed(possible_ends):
                label = text[start:end]
                is_label = self._is_in_schema(label, group) or (
                    among_labels and _looks_like_label(label)
                )
                if is_label and _value_follows(label, text[end:]):
                    yield _TextSpan(start, end)
                    previous_end = end
                    break

    def _is_in_schema(self, label: str, group: str) -> bool:
        if self.name_of(label) or any(self.names_in_compound(label)):
            return True
        return bool(group and self.name_of(f"{group} {label}"))


@lru_cache(1 << 14)
def _label_key(text: str) -> str:
    """Return a label with no unit, case or punctuation, as it is compared with names."""
    name = unit_in_name(text.rstrip(" :：")).name
    return name if is_drawing_symbol(name) else plain_name(name)


def _looks_like_label(text: str) -> bool:
    """Say whether a text reads as the name of some property, in the schema or not."""
    name, unit = unit_in_name(text)
    if not name or re.search(r"\d", name) or len(name) > _MAX_LABEL_CHARS:
        return False
    return bool(unit or _ENDS_LIKE_A_PROPERTY.search(name.lower().rstrip(".")))


def _follows_english_word(text: str, start: int) -> bool:
    words_before = text[:start].split()
    return bool(words_before) and words_before[-1].isalpha() and words_before[-1].isascii()


def _value_follows(label: str, rest: str) -> bool:
    """Say whether `rest` opens with a value: "Power Factor 0.8" does not give the power.

    A figure or a code is one. After a Chinese label and a space, any word is.
    """
    words = rest.split()
    if not words:
        return False
    if not label.isascii() and rest[0].isspace():
        return True
    return bool(re.search(r"\d|^[A-Z]{2}", words[0]))


def make_cells(lines: Sequence[Line], labels: LabelFinder) -> list[Cell]:
    """Return the cells of a page, from top to bottom."""
    tilt = _page_tilt(lines)
    cells = [cell for line in lines for cell in _cut_line(line, labels, tilt)]
    # With "电压" and "额定电压" both on the page, only the exact one is the property.
    exact_names = {cell.name for cell in cells if cell.name and labels.is_exact(cell.text)}
    for cell in cells:
        if cell.name in exact_names and not labels.is_exact(cell.text):
            cell.name = None
    return sorted(cells, key=lambda cell: cell.y)


def _page_tilt(lines: Sequence[Line]) -> float:
    """Return the angle of the text in radians, from the longer half of the lines."""
    by_length = sorted(lines, key=lambda line: (_top_edge_length(line), line.corners))
    angles = []
    for line in by_length[len(lines) // 2 :]:
        left_x, left_y, right_x, right_y = line.corners[:4]
        angles.append(math.atan2(right_y - left_y, right_x - left_x))
    return median(angles or [0.0])


def _top_edge_length(line: Line) -> float:
    return math.dist(line.corners[:2], line.corners[2:4])


def _cut_line(line: Line, labels: LabelFinder, tilt: float) -> Iterator[Cell]:
    """Yield a cell for each label in a line, and for each run of text between them."""
    label_spans = labels.label_spans(line.text)
    cuts = sorted({0, len(line.text), *(cut for span in label_spans for cut in span)})
    label = None  # the last so far
    group = ""  # the title that it falls under, such as the "输出" of "输出:电压 12V"
    for start, end in pairwise(cuts):
        span = _TextSpan(start, end)
        text = line.text[start:end].strip(" ,，;；|")
        if span in label_spans:
            if text.endswith((":", "：")):
                group = ""
            elif label and not label.inline_value and not group:
                group = label.text  # a label with no value before the next one is a title
            text = text.rstrip(" :：")
            label = _place_cell(labels.qualified(group, text) if group else text, line, span, tilt)
            label.is_label = True
            label.name = labels.name_of(label.text)
            yield label
        elif text:
            cell = _place_cell(text, line, span, tilt)
            if label:
                label.inline_value = cell
                cell.is_inline = True
            else:
                cell.is_label = _looks_like_label(text)
            yield cell


def _place_cell(text: str, line: Line, span: _TextSpan, tilt: float) -> Cell:
    """Make a cell for a span of a line. Its place is estimated from the characters' widths."""
    line_width = _printed_width(line.text)
    start = _printed_width(line.text[: span.start]) / line_width
    end = _printed_width(line.text[: span.end]) / line_width
    top_edge = line.corners[0:2], line.corners[2:4]
    bottom_edge = line.corners[6:8], line.corners[4:6]
    top_left = _point_along(*top_edge, start)
    bottom_left = _point_along(*bottom_edge, start)
    corners = [top_left, _point_along(*top_edge, end), bottom_left, _point_along(*bottom_edge, end)]

    xs, ys = zip(*corners, strict=True)
    straight_xs = [x * math.cos(tilt) + y * math.sin(tilt) for x, y in corners]
    straight_ys = [y * math.cos(tilt) - x * math.sin(tilt) for x, y in corners]
    return Cell(
        text=text,
        left=min(straight_xs),
        right=max(straight_xs),
        y=sum(straight_ys) / len(corners),
        height=max(1.0, math.dist(top_left, bottom_left)),
        box=Box(math.floor(min(xs)), math.floor(min(ys)), math.ceil(max(xs)), math.ceil(max(ys))),
        score=line.score,
    )


def _printed_width(text: str) -> int:
    """Return a text's width in Latin letters. A Chinese or full-width character is two."""
    return sum(2 if character > "\u2e7f" else 1 for character in text)


def _point_along(
    left: Sequence[float], right: Sequence[float], share: float
) -> tuple[float, float]:
    left_x, left_y = left
    right_x, right_y = right
    return left_x + (right_x - left_x) * share, left_y + (right_y - left_y) * share
