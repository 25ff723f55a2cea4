"""The values that a printed text gives a property, without the remarks that stand with them."""

import re
from typing import NamedTuple

from reelvec.extract.notation import HAN, has_digit, split_values, unit_in_name, with_shared_unit
from reelvec.extract.ocr.figures import (
    PLAIN,
    Figure,
    dimension_of,
    figures_in,
    is_code_like,
    is_imperial,
    opens_with_figure,
    rest_beside,
)
from reelvec.extract.ocr.labels import name_terms
from reelvec.extract.ocr.terms import glossary, terms_in
from reelvec.extract.schema import Property

_MAX_WORDS_CHARS = 40  # a longer value is prose
_MAX_LISTED_VALUES = 8
_REMARK = re.compile(r"(?<=\S) ?\([^()]*\)?$|(?<=\S) \(.*")
_GAP_AFTER_SIGN = re.compile(r"(?:(?<=^[-+])|(?<=\.\. [-+])|(?<=[o~] [-+])) ")
_GAP_BETWEEN_CHINESE_WORDS = re.compile(f"(?<=[{HAN}]{{2}}) (?=[{HAN}]{{2}})")
# A number with a unit that is not known, such as "25 times/min".
_IN_OTHER_UNIT = re.compile(
    r"[≤≥<>]?\d[\d.,]*(?:[-~]\d[\d.,]*)?\+?(?: [A-Za-z]{3,8}|/)[/a-z.]{0,5}"
)
_CELSIUS_WITH_NO_RING = re.compile(r"(?<=\d) ?C\b")
_OR = re.compile(" or |或")
_NUMBERED_NOUNS = (
    "part number",
    "serial number",
    "barcode",
    "date",
    "standard",
    "accuracy",
    "ingress",
)
_CODE_NOUNS = ("model", "part number", "serial number", "barcode", "date", "standard", "ingress")


class Value(NamedTuple):
    """A value that is cut out of a text, and the `rest` of that text that may bear on it."""

    text: str
    rest: str = ""


def dimensions_of(item: Property) -> frozenset[str]:
    """Return the dimensions that a property's values can have. An unknown measure has none."""
    if dimension := dimension_of(item.unit or unit_in_name(item.name).unit):
        return frozenset([dimension])
    return frozenset(glossary().dimensions.get(name_terms(item).noun, ()))


def values_for(item: Property, text: str, unit: str) -> list[Value]:
    """Return the values in a text that a property can have. `unit` is for numbers with none."""
    dimensions = dimensions_of(item)
    has_known_unit = unit or any(figure.unit for figure in figures_in(text))
    if dimensions and not has_known_unit and _IN_OTHER_UNIT.fullmatch(text):
        return [Value(text)]
    if not dimensions:
        if _is_code(item) or not _is_figure_with_remark(text, unit):
            return _words(item, text)
        if name_terms(item).noun in glossary().never_measured:
            return []
        dimensions = frozenset([figures_in(text)[0].dimension])
    shown_unit = "" if unit == unit_in_name(item.name).unit else unit
    return [
        Value(_with_unit(figure, shown_unit), rest_beside(figure, case))
        for figure, case in _measures(text, unit, dimensions)
    ]


def _is_figure_with_remark(text: str, unit: str) -> bool:
    """Say whether a text is a measure, and at most a remark. "316L不锈钢" is a name."""
    if not opens_with_figure(text):
        return False
    figure = figures_in(text)[0]
    has_unit = bool(unit or figure.unit) and not is_code_like(figure)
    return has_unit and text[figure.end : figure.end + 1] in " (,;@\n"


def _is_code(item: Property) -> bool:
    return name_terms(item).noun in _CODE_NOUNS


def _measures(text: str, unit: str, dimensions: frozenset[str]) -> list[tuple[Figure, str]]:
    """Return the measure of each case in a text such as "13kg 6V; 15kg 7V", with that case."""
    first, *further = with_shared_unit(split_values(_OR.sub(";", text))) or [""]
    cases = [first, *(piece for piece in further if opens_with_figure(piece))]
    measures = [(figure, case) for case in cases for figure in _measure(case, unit, dimensions)]
    metric = [(figure, case) for figure, case in measures if not is_imperial(figure.unit)]
    return (metric or measures)[:_MAX_LISTED_VALUES]


def _measure(text: str, unit: str, dimensions: frozenset[str]) -> list[Figure]:
    """Return the first figure of the right dimension, a metric one if there is any, or []."""
    figures = figures_in(re.split(r"@| at ", text)[0])
    fitting = [figure for figure in figures if figure.unit and figure.dimension in dimensions]
    if not fitting and opens_with_figure(text) and figures and not figures[0].unit:
        is_alone = not re.match(rf" ?[A-Za-z{HAN}]", text[figures[0].end :])
        if PLAIN in dimensions or (is_alone and dimension_of(unit) in ("", *dimensions)):
            return [figures[0]]
    return sorted(fitting, key=lambda figure: is_imperial(figure.unit))[:1]


def _with_unit(figure: Figure, unit: str) -> str:
    text = _GAP_AFTER_SIGN.sub("", figure.text)
    text = _CELSIUS_WITH_NO_RING.sub("°C", text).replace("Ibs", "lbs")  # as OCR reads them
    return text + unit if text[-1].isdigit() and not figure.unit else text


def _is_label(text: str) -> bool:
    """Say whether a text only names a property, as "Type" and "Model number" do."""
    terms = set(terms_in(text))
    return terms <= glossary().never_measured | glossary().neutral and len(text) > 1


def _words(item: Property, text: str) -> list[Value]:
    """Return the values in words or codes. A line break in a list parts two, and otherwise none."""
    if not all(map(has_digit, text.splitlines())):
        text = re.sub(f"(?<=[{HAN}])\n", "", text).replace("\n", " ")
    if (pattern := glossary().patterns.get(name_terms(item).noun)) and pattern.search(text):
        return [Value(found, pattern.sub("", text).strip()) for found in pattern.findall(text)]
    text = _GAP_BETWEEN_CHINESE_WORDS.sub(";", text)
    values = [_REMARK.sub("", piece).strip(" .") for piece in split_values(text)]
    values = [value for value in values if any(map(str.isalnum, value)) and not _is_label(value)]
    if len(values) > _MAX_LISTED_VALUES or any(len(value) > _MAX_WORDS_CHARS for value in values):
        return []
    if name_terms(item).noun in _NUMBERED_NOUNS:
        values = [value for value in values if has_digit(value) and value[0] != "/"]
    return list(map(Value, values))
