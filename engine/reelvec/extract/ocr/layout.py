"""The layout of a page: which value is printed with which label.

A label's values are sought in its own line, in a large figure above it, and in the cells under it
or beside it. What is left is searched for pairs inside a phrase, such as "Rated voltage 220V".
"""

import math
import re
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from statistics import mean
from typing import Literal

from reelvec.extract.claims import same_variant
from reelvec.extract.notation import HAN, has_digit, is_bare
from reelvec.extract.ocr.cells import Cell, join_lines, make_cells
from reelvec.extract.ocr.figures import PLAIN, dimension_of, figures_in, opens_with_figure
from reelvec.extract.ocr.grid import Grid
from reelvec.extract.ocr.headers import column_headings, role_of
from reelvec.extract.ocr.labels import MAX_LABEL_CHARS, LabelMatcher, split_unit
from reelvec.extract.ocr.lines import PageText
from reelvec.extract.ocr.phrases import pairs_in_phrase
from reelvec.extract.ocr.terms import glossary, terms_in, terms_of

Form = Literal["colon", "row", "column", "caption", "phrase"]
Limit = Literal["", "min", "typ", "max", "range"]

_MAX_WRAP_IN_HEIGHTS = 1.45  # how far above or below its label a line of a value may be
_MAX_TITLE_TERMS = 5
_TITLE_TERMS = frozenset(["accessory", "packing", "absolute", "value", "input", "output"])
_CONDITION_LINE = re.compile(r"\n(?=[.\d]|\w{1,4} ?=)")
_RIVAL_HEADING = re.compile(
    r"(普通|其他|其它|传统|别家|同行|市面).{0,4}|(others?|ordinary|competitor)\b.*", re.I
)
_SERIAL_HEADING = re.compile(r"^(?:序号|no\.?|#|item)$", re.I)
_MODEL_HEADING = re.compile(r"型号|规格|货号|代号|尺码|model|part|sku|type|size|device", re.I)


@dataclass(frozen=True)
class Pair:
    """A label and one value, as they are printed."""

    label: str
    value: str
    label_cell: Cell
    cell: Cell
    form: Form
    unit: str = ""  # from the label, a heading over it, or a row or column of units
    variant: str = ""  # the heading of the value's row or column, if the label has several values
    limit: Limit = ""  # its column in a table of Min, Typ and Max, or "range" for the outer two
    headings: tuple[str, ...] = ()  # what the label stands under: a group's or a section's title


class Layout:
    """A page's text, read as cells and as pairs of labels and values."""

    def __init__(self, text: PageText, labels: LabelMatcher) -> None:
        self.cells = make_cells(text, labels.is_label)
        self._grid = Grid(self.cells)
        self._headings = column_headings(self._grid)
        self._labels = {
            cell for cell in self.cells if cell.has_colon or labels.is_label(_label_text(cell))
        }
        self._labels -= {cell for cell in self.cells if cell.is_inline or ": " in cell.text}
        self._variant = labels.variant
        self._titles = [cell for cell in self._grid.cells if self._is_title(cell)]

        self.pairs: list[Pair] = []
        values: set[Cell] = set()
        # From the left, so that a value which reads like a label has been taken by its turn.
        for cell in sorted(self.cells, key=lambda cell: (cell not in self._labels, cell.left)):
            if cell not in values and self._may_be_label(cell):
                pairs = list(self._pairs_of(cell))
                self.pairs += pairs
                values.update(pair.cell for pair in pairs if cell in self._labels)
        self.pairs = _without_crossings(self.pairs, self._labels)
        paired = {pair.label_cell for pair in self.pairs} & self._labels
        for cell in self.cells:
            is_remark = cell in self._headings and self._headings[cell].role == "remark"
            if cell not in paired and not cell.has_colon and not is_remark:
                self.pairs += self._pairs_inside(cell, labels)

    def _may_be_label(self, cell: Cell) -> bool:
        if cell.has_colon:
            return True
        if (
            cell.is_inline
            or not cell.is_level
            or ": " in cell.text
            or len(cell.text) > 2 * MAX_LABEL_CHARS
        ):
            return False
        if heading := self._headings.get(cell):
            return heading.role == "label" or (cell in self._labels and heading.cell is not cell)
        has_words = re.search(f"[A-Za-z{HAN}]", cell.text)
        return cell in self._labels or bool(has_words and not self._is_figure(cell))

    def _is_figure(self, cell: Cell) -> bool:
        """Say whether a cell has a digit, and is no label."""
        return cell not in self._labels and has_digit(cell.text)

    def _pairs_of(self, label: Cell) -> Iterator[Pair]:
        if label.inline_value:
            pairs = [self._pair(label, label.inline_value, "colon")]
        elif label in self._headings:
            pairs = list(self._pairs_in_parameter_table(label))
        elif figure := self._figure_over(label):
            pairs = [self._pair(label, figure, "caption")]
        elif self._heads_a_column(label):
            pairs = list(self._pairs_under(label))
        else:
            pairs = list(self._pairs_beside(label))
        pairs = [pair for pair in pairs if not _RIVAL_HEADING.fullmatch(pair.variant)]
        for pair in pairs:
            yield replace(pair, variant="") if len(pairs) == 1 else pair

    def _pair(self, label: Cell, cell: Cell, form: Form, unit: str = "", variant: str = "") -> Pair:
        text = _label_text(label)
        groups = self._groups_of(label, form)
        units = [split_unit(words)[1] for words in (text, *groups)]
        unit = next(filter(None, [units[0], unit, *units[1:]]), "")
        headings = (*groups, *self._title_over(label))
        return Pair(text, cell.text, label, cell, form, unit, variant, headings=headings)

    def _pairs_inside(self, cell: Cell, labels: LabelMatcher) -> Iterator[Pair]:
        owners = [other.text for other in self._grid.left_of(cell)[-1:] if other in self._labels]
        headings = (*owners, *self._title_over(cell))
        for line in (
            cell.text.splitlines()
            if has_digit(cell.text.split("\n")[0])
            else [cell.text.replace("\n", " ")]
        ):
            for label, value in pairs_in_phrase(line, labels):
                unit = split_unit(label)[1]
                yield Pair(label, value, cell, cell, "phrase", unit, headings=headings)

    # What a label stands under

    def _groups_of(self, label: Cell, form: Form) -> list[str]:
        """Return the text that spans a label and its fellows, as "Output" may a voltage."""
        if form == "column":
            over = self._grid.above(label)[:1]
            return [
                _one_line(cell)
                for cell in over
                if not self._is_figure(cell) and cell.frame and len(self._grid.row(cell)) > 1
            ]
        if label.whole:
            left = self._grid.left_of(label.whole)[-1:]
            return [_one_line(cell) for cell in left if cell in self._labels]
        return [
            _one_line(cell)
            for cell in self._grid.left_of(label)[-1:]
            if (cell.has_colon and not cell.inline_value) or _spans_rows_of(cell, label)
        ]

    def _is_title(self, cell: Cell) -> bool:
        if has_digit(cell.text) or cell.inline_value or cell.is_inline:
            return False
        terms = list(terms_in(cell.text))
        is_short = len(terms) <= _MAX_TITLE_TERMS and not _TITLE_TERMS.isdisjoint(terms)
        is_section = is_short and terms_of(cell.text).noun not in glossary().dimensions
        return (is_section or _is_band(cell)) and len(self._grid.row(cell)) == 1

    def _title_over(self, label: Cell) -> list[str]:
        above = [title for title in self._titles if title.y < label.top]
        return [title.text for title in above[-1:]]

    # Which way a label's values lie

    def _figure_over(self, label: Cell) -> Cell | None:
        """Return the figure that a label is the caption of. Adverts print one large, just above."""
        above = self._grid.above(label)
        if label.has_colon or label.frame or not above:
            return None
        figure = above[0]
        if not self._is_figure(figure) or figure.is_inline or not opens_with_figure(figure.text):
            return None
        if any(self._is_figure(cell) for cell in self._grid.row(label)):
            return None
        below = self._grid.below(label)
        space_above = label.y - figure.bottom
        space_below = below[0].top - label.y if below else math.inf
        is_close = space_above < min(0.6 * space_below, 2 * label.height)
        return figure if is_close and figure.height > 0.9 * label.height else None

    def _heads_a_column(self, label: Cell) -> bool:
        """Say whether a label's values are under it, and not beside it.

        Labels line up one way, and their values lie the other way.
        """
        right = self._grid.right_of(label)
        below = self._grid.below(label)
        if not below or below[0].has_colon or below[0].is_inline:
            return False
        if below[0] in self._labels and len(right) + len(self._grid.left_of(label)) < 2:
            return False
        if not right or right[0].has_colon:
            if below[0] in self._labels:
                return False
            return not self._wrapped_lines(label, None)
        row = [cell for cell in self._grid.row(label) if cell is not label]
        if label.has_colon or any(opens_with_figure(cell.text) for cell in row):
            return False
        if len(self._grid.row(below[0])) == 1:  # a footnote
            return False
        if self._is_figure(below[0]) or _is_unit_cell(below, 0):
            return not self._is_figure(right[0])
        if len(row) == 1:  # two columns: pairs side by side, or one pair to a row
            around = [*self._grid.row(below[0]), *self._grid.above(label)[:1]]
            return row[0] in self._labels and self._labels.isdisjoint(around)
        if right[0] not in self._labels:
            beside = [right[0], *self._grid.below(right[0])[:3]]
            if any(map(self._is_figure, beside)) and len(row) != 2:
                return False

        # There are only words on both sides, so the side that looks more like labels decides.
        column = [*below[:3], *self._grid.above(label)[:3]]
        return self._label_share(row) > self._label_share(column) + 0.01

    def _label_share(self, cells: Sequence[Cell]) -> float:
        """Return how much cells look like labels: a label is 1, a figure 0, another word a half."""
        return mean(
            1 if cell in self._labels else 0 if self._is_figure(cell) else 0.5 for cell in cells
        )

    # Values in a parameter table

    def _pairs_in_parameter_table(self, label: Cell) -> Iterator[Pair]:
        for row in self._grid.rows_right_of(label):
            headed = [(cell, self._headings[cell]) for cell in row if cell in self._headings]
            units = [cell.text for cell, heading in headed if heading.role == "unit"]
            unit = units[0].splitlines()[0].strip("()[]-/") if units else ""
            by_limit: dict[str, Pair] = {}
            for cell, heading in headed:
                if heading.role in ("label", "remark", "unit") or _is_placeholder(cell):
                    continue
                variant = _one_line(heading.cell) if heading.role == "variant" else ""
                pair = self._pair(label, cell, "row", unit, variant)
                if heading.role in ("min", "typ", "max"):
                    pair = by_limit[heading.role] = replace(pair, limit=heading.role)
                yield pair
            if "min" in by_limit and "max" in by_limit:
                yield _range_of(by_limit["min"], by_limit["max"])

    # Values beside their label

    def _pairs_beside(self, label: Cell) -> Iterator[Pair]:
        rows = self._grid.rows_right_of(label) or [self._wrapped_lines(label, None)[:1]]
        for row in rows:
            detail = row.pop(0) if len(row) > 1 and self._is_detail(label, row) else None
            unit, cells = self._values_in_row(row)
            if len(cells) == 1 and len(lines := self._wrapped_lines(label, cells[0])) > 1:
                cells = [join_lines(lines)]
            for cell in cells:
                variant = self._column_heading(cell, label) if len(cells) > 1 else ""
                if cell is not cells[0] and not variant:
                    break
                pair = self._pair(label, cell, "row", unit, variant)
                yield replace(pair, label=f"{pair.label} ({_one_line(detail)})") if detail else pair

    def _values_in_row(self, row: Sequence[Cell]) -> tuple[str, list[Cell]]:
        """Return the unit that a label's row gives, if any, and the values in that row."""
        unit = ""
        values: list[Cell] = []
        for index, cell in enumerate(row):
            if cell.has_colon or cell.is_inline:
                break
            is_before_number = index + 1 < len(row) and is_bare(row[index + 1].text)
            if _is_unit_cell(row, index) and not (values and is_before_number):
                unit = cell.text.strip("()[]")
            elif cell in self._labels and (values or self._has_own_value(row, index)):
                break
            elif _is_placeholder(cell):
                continue
            elif not values or self._is_further_value(values[0], cell):
                values.append(cell)
            else:
                break
        return unit, values

    def _has_own_value(self, row: Sequence[Cell], index: int) -> bool:
        """Say whether a cell in a row is followed by something that can be its value."""
        return index + 1 < len(row) and row[index + 1] not in self._labels

    def _is_detail(self, label: Cell, row: Sequence[Cell]) -> bool:
        """Say whether a row opens with a symbol, a case or a condition, and then has the value."""
        first, second = row[:2]
        if first.has_colon or _is_unit_cell(row, 0) or not opens_with_figure(second.text):
            return False
        is_measure = terms_of(split_unit(_one_line(label))[0]).noun in glossary().dimensions
        is_word = first not in self._labels and not figures_in(first.text)
        return first.text.startswith("@") or (is_measure and is_word and not _is_placeholder(first))

    def _is_further_value(self, first: Cell, cell: Cell) -> bool:
        """Say whether `cell` is another variant's value, not a label in a table's right half."""
        column = [*self._grid.above(cell), *self._grid.below(cell)]
        if role_of(self._column_top(cell).text) == "remark" or not column:
            return False
        if self._is_figure(first) or self._is_figure(cell):
            return _are_alike(first, cell)
        has_figures = any(map(self._is_figure, column))
        return has_figures and self._labels.isdisjoint(column[1:])

    def _wrapped_lines(self, label: Cell, known_line: Cell | None) -> list[Cell]:
        """Return the lines of a value that is wrapped beside its label, from top to bottom.

        They are close to the label, no other cell in the label's column is as close to them, and
        they line up with `known_line` if one of them is known.
        """
        if label.frame or (known_line and known_line.frame):
            return []
        reach = _MAX_WRAP_IN_HEIGHTS * label.height
        near = [cell for cell in self._grid.cells if abs(cell.y - label.y) < 2 * reach]
        rivals = [cell for cell in near if cell is not label and cell.shares_column(label)]

        def is_further_line(cell: Cell) -> bool:
            distance = abs(cell.y - label.y)
            if distance >= reach or cell in self._labels or cell.left <= label.right:
                return False
            if cell.is_inline or (known_line and not _are_aligned(cell, known_line)):
                return False
            if any(abs(cell.y - rival.y) <= distance for rival in rivals):
                return False
            return self._grid.row(cell)[0] in (cell, label)

        return [cell for cell in near if cell is known_line or is_further_line(cell)]

    def _column_heading(self, value: Cell, label: Cell) -> str:
        """Return the variant of a value beside its label: the text at the top of its column.

        A value in the first row of a table is its own variant, as in "Model | A-1 | A-2".
        """
        top = self._column_top(value)
        above_label = self._grid.above(label)
        is_first_row = not above_label or len(self._grid.row(above_label[0])) == 1
        return "" if top is value and not is_first_row else _one_line(top)

    def _column_top(self, cell: Cell) -> Cell:
        """Return the top cell of a cell's column, in a table of three columns or more."""
        above = [other for other in self._grid.above(cell) if len(self._grid.row(other)) > 2]
        return above[-1] if above else cell

    # Values under their label

    def _pairs_under(self, label: Cell) -> Iterator[Pair]:
        header = self._grid.row(label)
        column = list(self._grid.below(label))
        unit = column.pop(0).text.strip("()[]") if _is_unit_cell(column, 0) else ""
        values: list[Cell] = []
        for cell in column:
            row = self._grid.row(cell)
            spans_columns = sum(map(cell.shares_column, header)) > 1 and len(row) < len(header)
            is_sub_heading = _spans_columns_of(label, cell) and len(row) > 1
            if cell in self._labels or cell.is_inline or spans_columns or is_sub_heading:
                break
            if _is_placeholder(cell):
                continue
            is_table_row = len(row) > 1 and len(header) > 1 and any(map(self._is_figure, row))
            if values and not (is_table_row and _are_alike(values[0], cell)):
                break
            values.append(cell)
            yield self._pair(label, cell, "column", unit, self._row_heading(cell))

    def _row_heading(self, value: Cell) -> str:
        """Return the variant of a value under its label: its row's text in the column of models."""
        row = [cell for cell in self._grid.row(value) if not self._is_under(cell, _SERIAL_HEADING)]
        keys = [cell for cell in row if self._is_in_variant_column(cell)]
        keys += [cell for cell in row if self._is_under(cell, _MODEL_HEADING)]
        return _one_line([*keys, *row, value][0])

    def _is_under(self, cell: Cell, heading: re.Pattern[str]) -> bool:
        headings = (other for other in self._grid.above(cell) if len(self._grid.row(other)) > 1)
        return any(heading.search(other.text) for other in headings if not self._is_figure(other))

    def _is_in_variant_column(self, cell: Cell) -> bool:
        """Say whether a cell is in the column that has the product's own variant."""
        if not self._variant:
            return False
        column = [cell, *self._grid.above(cell), *self._grid.below(cell)]
        return any(same_variant(other.text, self._variant) for other in column)


def _without_crossings(pairs: Sequence[Pair], labels: Set[Cell]) -> list[Pair]:
    """Drop a lone value under or over a label, if its own row makes it another label's."""
    in_rows = {pair.cell for pair in pairs if pair.form == "row" and pair.label_cell in labels}
    return [
        pair
        for pair in pairs
        if pair.form in ("row", "colon") or pair.variant or pair.cell not in in_rows
    ]


def _one_line(cell: Cell) -> str:
    return re.sub(f"(?<=[{HAN}])[\n ](?=[{HAN}])", "", cell.text).replace("\n", " ")


def _label_text(cell: Cell) -> str:
    """Return a label in one line. A further line with a figure is a condition, and gets an "@"."""
    return _one_line(replace(cell, text=_CONDITION_LINE.sub(" @ ", cell.text, count=1)))


def _range_of(least: Pair, most: Pair) -> Pair:
    value = f"{least.value.splitlines()[0]}~{most.value.splitlines()[0]}"
    return replace(most, value=value, cell=join_lines([least.cell, most.cell]), limit="range")


def _are_aligned(first: Cell, second: Cell) -> bool:
    """Say whether two lines start together, or are centred on one another."""
    shift = first.left - second.left
    return min(abs(shift), abs(shift + first.right - second.right)) < first.height


def _is_band(cell: Cell) -> bool:
    """Say whether a cell is a short text in a frame of its own, as a table's sections have."""
    return bool(cell.frame) and len(cell.text) < 40 and "\n" not in cell.text


def _spans_rows_of(cell: Cell, other: Cell) -> bool:
    return bool(cell.frame) and cell.bottom - cell.top > 1.4 * (other.bottom - other.top)


def _spans_columns_of(cell: Cell, other: Cell) -> bool:
    is_ruled = bool(cell.frame and other.frame and cell.frame != other.frame)
    return is_ruled and cell.right - cell.left > 1.4 * (other.right - other.left)


def _is_placeholder(cell: Cell) -> bool:
    """Say whether a cell only stands for no value, as "/" and "-" do."""
    return not any(map(str.isalnum, cell.text)) or cell.text.upper() in ("N/A", "TBD", "一")


def _is_unit_cell(cells: Sequence[Cell], index: int) -> bool:
    """Say whether a cell in a row or a column is a unit.

    The "kW" next to "1.5" is one, but the "L" next to "M" is a size.
    """
    if not cells or dimension_of(cells[index].text.strip("()[]")) in ("", PLAIN):
        return False
    neighbours = [cells[other] for other in (index - 1, index + 1) if 0 <= other < len(cells)]
    return any(is_bare(neighbour.text) for neighbour in neighbours)


def _are_alike(first: Cell, second: Cell) -> bool:
    """Say whether two cells may be values of one property: words, or figures whose units agree."""
    if has_digit(first.text) != has_digit(second.text):
        return False
    if opens_with_figure(first.text) != opens_with_figure(second.text):
        return False
    dimensions = {
        figure.dimension for cell in (first, second) for figure in figures_in(cell.text)[:1]
    }
    return len(dimensions - {PLAIN}) < 2
