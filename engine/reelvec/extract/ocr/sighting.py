"""Whether a printed text shows a claimed value: the same value, or at least its digits."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from reelvec.extract.matching import same_value
from reelvec.extract.notation import has_digit, normalize_value, split_values, tidy
from reelvec.extract.ocr.figures import PLAIN, figures_in, is_only_figure, opens_with_figure
from reelvec.extract.ocr.terms import terms_of
from reelvec.io.tables import plain_name

# A dash after a number, a unit or a letter is a range's or a hyphen.
_NUMBER = re.compile(
    r"(?P<mark>(?<![\w%°)\"])(?<![\d%°CVAmz] )-|[≤≥<>±])? ?(?P<digits>\d+(?:\.\d+)?)"
)
_COMMA_IN_NUMBER = re.compile(r"(?<=\d),(?=\d\d?(?!\d))")
_CURRENT = re.compile(r"(?<![A-UW-Z])[AD]C(?![A-Z])")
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
    return tuple(_numbers(text))


def _numbers(text: str) -> Iterator[Number]:
    figures = figures_in(text)
    for found in _NUMBER.finditer(text):
        start = found.start("digits")
        figure = next((figure for figure in figures if figure.start <= start < figure.end), None)
        mark = found["mark"] or ""
        yield Number(float(found["digits"]), mark, figure.unit if figure else "", figure is None)


def is_same(name: str, value: str, text: str, unit: str = "") -> bool:
    """Say whether a text, one item of its list or one of its figures is the value.

    `unit` is that of the text's row or column.
    """
    parts = [text, *split_values(text), *(figure.text for figure in figures_in(text))]
    return any(same_value(name, value, part + suffix) for part in parts for suffix in {"", unit})


def shows(name: str, value: str, text: str, unit: str = "") -> bool:
    """Say whether a text has a value's words, or its code, or its numbers in their order."""
    value = tidy(value)
    if not has_digit(normalize_value(value)):
        return _has_words(text, value) or same_value(name, value, text)
    if not is_only_figure(value) and _has_code(text, value):
        return True
    if not has_digit(text) and text.isascii():
        return False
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
    is_bound_in_name = terms_of(name).all & {"maximum", "minimum"}
    if printed.mark and not wanted.mark and not is_bound_in_name:
        return False
    if printed.is_in_code and not wanted.is_in_code:  # the 2 of "J2" bears nothing out
        return len(f"{printed.size:g}") > 1
    if wanted.is_in_code and not printed.is_in_code and printed.unit:
        return False
    printed_unit = printed.unit or unit
    if not wanted.unit or not printed_unit or PLAIN in (wanted.unit, printed_unit):
        return True
    is_spelt_alike = wanted.unit.lower() == printed_unit.lower() or "°" in (
        wanted.unit,
        printed_unit,
    )
    return is_spelt_alike or same_value(name, f"1{wanted.unit}", f"1{printed_unit}")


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
    characters = [
        next((f"[{alike}]" for alike in _LOOK_ALIKES if character in alike), re.escape(character))
        for character in re.sub(r"[\W_]", "", value.casefold())[:200]
    ]
    code = r"[\W_]{0,3}".join(characters)
    before = r"(?<![\d不非无])(?<!\d\.)" if value[0].isdigit() else "(?<![不非无])"
    return re.compile(rf"{before}{code}(?![a-z\d]|[-.×*][a-z\d])")
