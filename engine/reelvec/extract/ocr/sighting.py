"""Whether a printed text shows a claimed value: the same value, or at least its digits."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from reelvec.extract.matching import same_value
from reelvec.extract.notation import (
    has_digit,
    is_bare,
    normalize_value,
    split_values,
    tidy,
    unit_in_name,
    with_shared_unit,
)
from reelvec.extract.ocr.figures import (
    figures_in,
    is_only_figure,
    opens_with_figure,
    respelt_unit,
    rest_beside,
)
from reelvec.io.tables import plain_name

# A dash after a number, a unit or a letter is a range's or a hyphen.
_NUMBER = re.compile(
    r"(?P<mark>(?<![\w%°)\"])(?<![\d%°CVAmz] )-|[≤≥<>±])? ?(?P<digits>\d+(?:\.\d+)?)"
)
_COMMA_IN_NUMBER = re.compile(r"(?<=\d),(?=\d\d?(?!\d))")
_VOLTS_AS_POINT = re.compile(r"\b(\d)V(\d)\b")  # "3V3"
_SPACE_IN_NUMBER = re.compile(r"(?:(?<=^\d)|(?<=^\d\d))[ '](?=\d{3}(?!\d))")  # "1 250"
_SMALL_NUMBERS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_SMALL_NUMBER = re.compile(rf"\b(?:{'|'.join(_SMALL_NUMBERS)})\b", re.I)
_CURRENT = re.compile(r"(?<![A-UW-Z])[AD]C(?![A-Z])")
_OPPOSITE_BOUNDS = [{upper, lower} for upper in "≤<" for lower in "≥>"]
_LOOK_ALIKES = ("0oq", "1il|", "5s", "8b", "2z")


class Number(NamedTuple):
    """One number of a text, with its sign or bound, and the unit of the figure that it is in."""

    size: float
    mark: str
    unit: str
    is_in_code: bool


@lru_cache(1 << 14)
def numbers_in(text: str) -> tuple[Number, ...]:
    text = _COMMA_IN_NUMBER.sub(".", normalize_value(text[:2000]))
    text = _VOLTS_AS_POINT.sub(r"\1.\2V", text)
    text = _SPACE_IN_NUMBER.sub("", text)
    text = _SMALL_NUMBER.sub(lambda word: str(_SMALL_NUMBERS.index(word[0].lower()) + 1), text)
    return tuple(_numbers(text))


def _numbers(text: str) -> Iterator[Number]:
    figures = figures_in(text)
    for found in _NUMBER.finditer(text):
        start = found.start("digits")
        figure = next((figure for figure in figures if figure.start <= start < figure.end), None)
        mark = found["mark"] or ""
        yield Number(float(found["digits"]), mark, figure.unit if figure else "", figure is None)


def is_same(name: str, value: str, text: str, unit: str = "") -> bool:
    """Say whether a value is a whole text or item of its list, but for remarks and conditions.

    `unit` is that of the text's row or column.
    """
    items = [text, *with_shared_unit(split_values(text))]
    figures = [
        figure.text
        for item in items
        for figure in figures_in(item)
        if not rest_beside(figure, item)
    ]
    is_unitless = is_bare(value) and not unit_in_name(name).unit
    for part in *items, *figures:
        has_own_unit = is_unitless or not is_bare(part)
        if same_value(name, value, part if has_own_unit else part + unit):
            return True
    return False


def shows(name: str, value: str, text: str, unit: str = "") -> bool:
    """Say whether a text has a value's words, or its code, or its numbers in their order."""
    value = tidy(value)
    if not has_digit(normalize_value(value)):
        return _has_words(text, value) or same_value(name, value, text)
    if not is_only_figure(value) and _has_code(text, value):
        return True
    if _is_code(value) or _is_other_current(value, text):
        return False
    wanted = numbers_in(value)
    printed = numbers_in(text)
    is_name = not is_only_figure(value)  # "316不锈钢" is not in "316L不锈钢"
    for start in range(len(printed) - len(wanted) + 1):
        pairs = list(zip(wanted, printed[start:], strict=False))
        if is_name and any(other.unit and not number.unit for number, other in pairs):
            continue
        if all(is_number(name, number, other, unit) for number, other in pairs):
            return True
    return opens_with_figure(value) and is_same(name, value, text, unit)


def is_number(name: str, wanted: Number, printed: Number, unit: str = "") -> bool:
    """Say whether a printed number is the wanted one. A unit that only one has is no difference."""
    if wanted.size != printed.size or (wanted.mark == "-") != (printed.mark == "-"):
        return False
    if {wanted.mark, printed.mark} in _OPPOSITE_BOUNDS:
        return False
    if printed.is_in_code and not wanted.is_in_code:  # the 2 of "J2" bears nothing out
        return len(f"{printed.size:g}") > (2 if wanted.unit else 1)
    if wanted.is_in_code and not printed.is_in_code and printed.unit:
        return False
    wanted_unit = wanted.unit or unit_in_name(name).unit
    printed_unit = printed.unit or unit
    if not wanted_unit or not printed_unit or "°" in (wanted_unit, printed_unit):
        return True
    return same_value(name, f"1{respelt_unit(wanted_unit)}", f"1{respelt_unit(printed_unit)}")


def _is_code(value: str) -> bool:
    """Say whether a value is one run of letters and digits, whose letters matter too."""
    is_one_run = re.fullmatch(r"[A-Za-z\d][-/.A-Za-z\d]+", value) and re.search("[A-Z]", value)
    return bool(is_one_run) and not figures_in(value)


def _is_other_current(value: str, text: str) -> bool:
    """Say whether a value is of direct current and a text only of alternating, or the reverse."""
    wanted, printed = (set(_CURRENT.findall(words)) for words in (value, text))
    return bool(wanted and printed) and wanted.isdisjoint(printed)


def _has_words(text: str, value: str) -> bool:
    """Say whether a text has a value that is in words, with no negation before it."""
    words = re.escape(plain_name(value))
    if len(words) < 3 and words.isascii():
        return words in re.split(r"\W+", text.casefold())
    return bool(re.search(f"(?<![不非无])(?<!non)(?<!not){words}", plain_name(text)))


def _has_code(text: str, value: str) -> bool:
    """Say whether a text has a whole code: "316L" is in "优质316L", but "X1" is not in "X1-2"."""
    return bool(_code_pattern(value).search(text.casefold()))


@lru_cache(4096)
def _code_pattern(value: str) -> re.Pattern[str]:
    """Return a pattern that ignores gaps, and takes a letter for the digit that it looks like."""
    code = ""
    text = re.sub(r"(?!(?<=\d)\.(?=\d))[\W_]", "", value.casefold())[:200]  # a decimal point stays
    for previous, character in pairwise(f" {text}"):
        if code:
            code += r"(?:[^\w.]|_){0,3}" if (previous + character).isdigit() else r"[\W_]{0,3}"
        alikes = (f"[{alike}]" for alike in _LOOK_ALIKES if character in alike)
        code += next(alikes, re.escape(character))
    before = r"(?<![\d不非无])(?<!\d\.)" if value[0].isdigit() else "(?<![不非无])"
    return re.compile(rf"{before}{code}(?![a-z\d]|[-.×*][a-z\d])")
