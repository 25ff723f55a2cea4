"""A value as numbers in one unit, for importing: "500 g" is 0.5 where the schema asks for kg.

The rule is no number rather than a wrong one. So a value has a quantity only if all of it fits one
of a few forms, which are those of `Quantity`, and nothing suggests that it is a code.
"""

import math
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypedDict

from reelvec.extract.matching import Measure, is_code_name, meaning_of
from reelvec.extract.notation import (
    HAN,
    UNIT,
    find_unit,
    is_unit,
    is_unit_word,
    normalize_value,
    tidy,
    unit_in_name,
)
from reelvec.extract.schema import Property


class Quantity(TypedDict, total=False):
    """The `quantity` of a value in a row. It has the `unit`, and only the fields that apply."""

    number: float  # "5 kg"
    plus_minus: float  # "380 V ±15%" has 57, beside its `number`
    min: float  # "≥5", and with `max` a range
    max: float
    size: list[float]  # "38*38*24 mm"
    parts: list[float]  # "50/60 Hz"
    unit: str  # "" for a bare number
    approximate: bool  # "about 5 kg"
    exclusive: bool  # "<5", as opposed to "≤5"


class _Amount(NamedTuple):
    """One number of a value, and the unit that is written after it, if any."""

    number: float
    unit: str


_MAX_CHARS = 100
_SIGNIFICANT_DIGITS = 10  # the matcher keeps 11
_MULTIPLIERS = {"万": 1e4, "百万": 1e6, "千万": 1e7, "亿": 1e8}
_FIGURE = re.compile(
    r"(?P<sign>[-+]?)(?:"
    r"(?:(?P<whole>\d+)[- ])?(?P<numerator>\d+)/(?P<denominator>2|4|8|16|32|64)"
    r'(?= ?(?:"|英寸|(?i:in|inch|inches|hp)\b))'
    # A longer number, or one that starts with a spare zero, is a code.
    r"|(?P<digits>(?:(?:0|[1-9]\d{0,8})(?:\.\d+)?|\.\d+)(?:[eE][-+]\d\d?|×10\^-?\d\d?)?)"
    rf")(?P<multiplier>[百千]?万|亿)? ?(?P<unit>{UNIT}|[{HAN}]+)?",
    re.ASCII,
)
_MARK = re.compile(" ?([-~×/±]) ?φ?")
_OPENING = re.compile("([≤≥<>≈±]?) ?φ? ?")
_KIND_OF_CURRENT = re.compile(";[ad]c$")
_DASH_AFTER_CURRENT = re.compile(r"(?i:[AD]C)-\d")  # "DC-12V" may be 12 or -12
_UNCONVERTED_UNIT = re.compile(
    "(?i:dB[AimV]?|pcs?|pieces|px|pixels|dpi|ppi|fps|cycles)|像素|分贝"
    "|[个只件片次层芯极孔颗支根张台套路位档寸目]"
)

_LABEL_NAME = re.compile(
    "级|类型|牌号|合金|钢种|轴承|电话|邮编|[编代]号"
    r"|\b(?:class|type|alloy|steel|finish|bearing|id|upc|ean|gtin|isbn|phone|tel|serial)\W*$",
    re.I,
)
# A capital that hangs on a number is often part of a code: 316L, 4K, 2B. It is a unit if the name
# says so. The matcher does the same for M, G, T, H, S and D.
_NAMES_BY_CAPITAL = {
    "L": "容[量积]|体积|[含水排油]量|volume|capacity|tank|content|displacement",
    "K": "温|temperature|cct",
    "N": "力|[负载]荷|force|load|thrust|strength",
    "J": "能量|功|energy|impact",
    "F": "电容|capacitance",
    "B": "内存|存储|memory|storage",
    "R": "转|revolution",
}
_DIFFERENCE_NAME = re.compile(
    "温升|差|精度|分辨|波动|rise|differen|accura|resolution|toleran|hysteresis|drift|stabil", re.I
)


def quantity_of(item: Property, value: str, printed: Iterable[str] = ()) -> Quantity | None:
    """Return a value's numbers in the schema's unit, or else in its own. Most texts give None.

    `printed` is what the readers quote around the value. It may vouch for a bare number's unit.
    """
    text = _KIND_OF_CURRENT.sub("", normalize_value(value)) if len(value) < _MAX_CHARS else ""
    if _DASH_AFTER_CURRENT.search(tidy(value)):
        return None
    opening = _OPENING.match(text)
    assert opening  # it may be empty
    figures, marks = _read_figures(text[opening.end() :])
    name_unit = unit_in_name(item.name).unit
    schema_unit = tidy(item.unit) or name_unit
    if not figures or (not schema_unit and _may_be_code(item, figures, text)):
        return None
    if marks == "/" and _may_be_fraction(*figures):
        return None

    if marks == "±" and figures[1].unit == "%" and figures[0].unit != "%":
        if schema_unit == "%":
            return None  # "10±5%" may be from 5 to 15, or from 9.5 to 10.5
        figures[1] = _Amount(abs(figures[0].number) * figures[1].number / 100, figures[0].unit)
    bare_unit = "" if figures[-1].unit else _unit_of_bare(schema_unit, name_unit, printed)
    figures = _with_shared_unit(figures, bare_unit, marks)
    unit = schema_unit or figures[-1].unit
    name = "" if is_code_name(item.name) else item.name
    try:
        fields = _fields(opening[1], marks, figures, _Converter(name, unit))
    except _NoConversion:
        return None
    return fields | Quantity(unit=unit) if fields else None


def in_unit(name: str, quantity: Quantity, unit: str) -> Quantity | None:
    """Return a quantity of the property `name` in another unit, if it surely converts."""
    if quantity["unit"] == unit:
        return quantity
    converter = _Converter(name, unit)
    converted = quantity | Quantity(unit=unit)

    def convert(number: float, how: Callable[[_Amount], float] = converter.point) -> float:
        return how(_Amount(number, quantity["unit"]))

    try:
        for field in ("number", "min", "max"):
            if field in quantity:
                converted[field] = convert(quantity[field])
        for listed in ("size", "parts"):
            if listed in quantity:
                converted[listed] = list(map(convert, quantity[listed]))
        if "plus_minus" in quantity:
            converted["plus_minus"] = convert(quantity["plus_minus"], converter.step)
    except _NoConversion:
        return None
    return converted


def _read_figures(text: str) -> tuple[list[_Amount], str]:
    """Return the figures of a text and the marks between them, or none if it has anything else."""
    matches = []
    marks = ""
    position = 0
    while match := _FIGURE.match(text, position):
        matches.append(match)
        if match.end() == len(text):
            # In "2-3万" and "5000-1万", only sense tells which numbers are multiplied.
            is_clear = len({bool(each["multiplier"]) for each in matches}) == 1
            return (list(map(_figure, matches)) if is_clear else []), marks
        mark = _MARK.match(text, match.end())
        if not mark:
            break
        marks += mark[1]
        position = mark.end()
    return [], ""


def _figure(match: re.Match[str]) -> _Amount:
    if match["digits"]:
        number = float(match["digits"].replace("×10^", "e"))
    else:
        number = int(match["whole"] or 0) + int(match["numerator"]) / int(match["denominator"])
    number *= _MULTIPLIERS.get(match["multiplier"], 1)
    return _Amount(-number if match["sign"] == "-" else number, match["unit"] or "")


def _may_be_code(item: Property, figures: list[_Amount], text: str) -> bool:
    """Say whether a value may be a code or a grade, where the schema names no unit."""
    units = {figure.unit for figure in figures} - {""}
    is_label = is_code_name(item.name) or _LABEL_NAME.search(item.name)
    has_clear_unit = any(len(unit) > 1 or not unit.isascii() for unit in units)
    if is_label and not item.numeric and not has_clear_unit:
        return True
    return not all(_is_surely_a_unit(item.name, unit, text) for unit in units)


def _is_surely_a_unit(name: str, unit: str, text: str) -> bool:
    if _UNCONVERTED_UNIT.fullmatch(unit):
        return True
    if not is_unit(unit):
        return len(unit) > 2 and unit.islower() and unit.isalpha() and is_unit_word(unit)
    names = _NAMES_BY_CAPITAL.get(unit.upper())
    if names and f" {unit}" not in text:
        return bool(re.search(names, name, re.I))
    return len(meaning_of(name, f"1{unit}")) == 1  # a doubtful capital is a token of its own


def _may_be_fraction(first: _Amount, second: _Amount) -> bool:
    """Say whether two figures may be one number, as in "1/4W", unlike "50/60Hz"."""
    is_proper = not first.unit and first.number.is_integer() and first.number < second.number
    is_inches = is_unit(second.unit) and find_unit(second.unit) == find_unit("in")
    return is_proper and (first.number < 10 or is_inches)


def _unit_of_bare(schema_unit: str, name_unit: str, printed: Iterable[str]) -> str:
    """Return the unit of a value that has none, or "" if that is not known.

    "500" is not 500 kg just because the schema wants kg: its label may say grams.
    """
    assumed = name_unit or schema_unit
    unit = find_unit(assumed) if is_unit(assumed) else None
    if unit is None:
        return assumed  # nothing else could be meant
    quoted = {find_unit(word) for text in printed for word in re.findall(UNIT, tidy(text))}
    rivals = {other for other in quoted if other and other.base == unit.base}
    return assumed if rivals == {unit} or (name_unit and not rivals) else ""


def _with_shared_unit(figures: list[_Amount], bare_unit: str, marks: str) -> list[_Amount]:
    """Give each bare figure the unit of the next, as in "-20~60°C" and "0°~70°C"."""
    unit = figures[0].unit if marks == "±" and figures[0].unit else bare_unit  # as in "10mm±1"
    backwards = []
    for figure in reversed(figures):
        if figure.unit and not (figure.unit == "°" and unit.startswith("°")):
            unit = figure.unit
        backwards.append(_Amount(figure.number, unit))
    return backwards[::-1]


class _NoConversion(Exception):
    """A figure cannot surely be given in the unit that is wanted."""


class _Converter(NamedTuple):
    """Converts the figures of the property `name` to `unit`, as the matcher reads them."""

    name: str
    unit: str

    def point(self, figure: _Amount) -> float:
        """Convert a figure that is a point on a scale, as most are."""
        if figure.unit == self.unit:
            return _rounded(figure.number)
        if not (is_unit(figure.unit) and is_unit(self.unit)):
            if figure.unit.casefold() != self.unit.casefold() or self.unit[:1] in "mM":
                raise _NoConversion
            return _rounded(figure.number)  # "db" for "dB"

        zero, *doubts = meaning_of(self.name, f"0{self.unit}")
        one = meaning_of(self.name, f"1{self.unit}")[0]
        given = meaning_of(self.name, f"{figure.number:.15f}{figure.unit}")[0]
        if not (isinstance(zero, Measure) and isinstance(one, Measure)):
            raise _NoConversion
        if doubts or not isinstance(given, Measure) or not given.unit or given.unit != one.unit:
            raise _NoConversion
        origin = float(zero.number)
        steps = (float(given.number) - origin) / (float(one.number) - origin)
        if one.unit != "kelvin":
            return _rounded(steps)
        # A rise of 80 K is not -193 °C.
        is_difference = "K" in (figure.unit, self.unit) or _DIFFERENCE_NAME.search(self.name)
        if is_difference and meaning_of(self.name, f"0{figure.unit}")[0] != zero:
            raise _NoConversion
        return _rounded(round(steps, 5))

    def step(self, figure: _Amount) -> float:
        """Convert a figure that is a difference, such as a tolerance."""
        return _rounded(self.point(figure) - self.point(_Amount(0, figure.unit)))


def _rounded(number: float) -> float:
    """Drop the noise of arithmetic. A whole number becomes an int, which JSON writes as one."""
    if not math.isfinite(number):
        raise _NoConversion
    number = float(f"{number:.{_SIGNIFICANT_DIGITS}g}")
    return int(number) if number.is_integer() and abs(number) < 1e15 else number


def _fields(opening: str, marks: str, figures: list[_Amount], convert: _Converter) -> Quantity:
    """Return the numbers by what they stand for, or none if the marks make no known form."""
    first, last = convert.point(figures[0]), convert.point(figures[-1])
    fields = Quantity()
    if opening == "±" and not marks:
        return Quantity(plus_minus=convert.step(figures[0]))
    if opening in ("≤", "<", "≥", ">") and not marks:
        fields = Quantity(max=first) if opening in "≤<" else Quantity(min=first)
        return fields | Quantity(exclusive=True) if opening in "<>" else fields
    if opening not in ("", "≈"):
        return fields

    if not marks:
        fields = Quantity(number=first)
    elif marks == "±":
        fields = Quantity(number=first, plus_minus=convert.step(figures[1]))
    elif marks == "~" or (marks == "-" and first < last):  # "10-0.1" is a tolerance
        fields = Quantity(min=min(first, last), max=max(first, last))
    elif marks in ("×", "××") and _is_length_or_bare(convert.unit):  # "2x18W" is no size
        fields = Quantity(size=list(map(convert.point, figures)))
    elif marks in ("/", "//", "///") and convert.unit:  # "12/2015" is a date
        fields = Quantity(parts=list(map(convert.point, figures)))
    return fields | Quantity(approximate=True) if fields and opening else fields


def _is_length_or_bare(symbol: str) -> bool:
    unit = find_unit(symbol) if is_unit(symbol) else None
    return not symbol or (unit is not None and unit.base == "meter")
