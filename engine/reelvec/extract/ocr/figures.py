"""The figures in a printed text: each number with all that belongs to it, such as "-20~60°C"."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from reelvec.extract.notation import BOUND_IN_WORDS, HAN, UNIT, find_unit, tidy

PLAIN = "1"  # the dimension of a number that has no unit, or that counts something

# Thousands after a space, a fraction, a power of ten, or the side that a number is of.
_REST_OF_NUMBER = (
    r"(?:(?:[ ']\d{3}(?![\d.]))+(?:,\d+)?|[ -]\d/\d\d?(?=\"| ?(?i:in|hp))|(?<=10)\^-?\d+"
    r"| ?\([LWHD长宽高]\))"
)
_NUMBER = rf"(?:[-+±] ?|零下)?[φ]? ?(?:\d+(?:[.,]\d+)*|\.\d+){_REST_OF_NUMBER}?"
_CURRENT = r"(?:[AD]C|[ad]c|[交直]流)"
_BOUND = rf"(?i:{BOUND_IN_WORDS})\.?|[≤≥<>≈]"
_OPENING = re.compile(
    rf"(?:(?<=\dHz)|(?<=\dV)(?=\d\.)|(?<![A-Za-z\d.]))(?<![A-Za-z\d][-_])"
    rf"(?:(?:{_BOUND}) ?)?(?:{_CURRENT} ?:? ?)?{_NUMBER}"
)
_JOINT = r"[-~×xX*/:至到]|\.{2,3}|\bto\b|\+/-|(?<=[A-Z])\+|(?=±)"
_FURTHER = re.compile(rf"(?P<joint> ?(?:{_JOINT}) ?)(?:{_CURRENT} ?)?{_NUMBER}")
_UNIT = re.compile(rf" ?(?:° [CF](?![a-z])|(?:oz|kgf?|N)-(?:in|c?m)\b|{UNIT})")
_LIMIT_AFTER = r" ?\(?(?i:max(?:imum)?|min(?:imum)?)\b\.?\)?|以[上下内]|左右"
_CURRENT_AFTER = rf"(?: ?\(?{_CURRENT}(?:/{_CURRENT})?\)?(?![A-Za-z]))"
_CLOSING = re.compile(rf"{_CURRENT_AFTER}?(?:{_LIMIT_AFTER})?")
_CURRENT_AFTER_UNIT = re.compile(r"(?<=[VvAa])[AaDd][Cc](?:/V?[AD]C)?$|(?<=%) ?RH$|^[AD]C ?(?=V$)")
_CODE_AFTER_NUMBER = re.compile("[A-Za-z]|[-_][A-Za-z]{2}")
_CODE_AFTER_UNIT = re.compile(r"(?<=[A-Z])\d+(?![.\d]* ?(?:[A-Z][a-z]|[AVW]\b))")  # "2G2P"
_ASIDE = re.compile(r"[(\[][^()\[\]]*[)\]]|(?:@| at ).*")
_MAX_NUMBERS = 16  # in one figure
_COUNT_WORD = re.compile(r"万?像素|[万个只路位线极相芯层片颗件根次级档键轴核节串]|(?i: ?pcs\b)")
_UNCONVERTED_UNITS = {
    "db": "db", "dba": "db", "分贝": "db", "dbm": "dbm", "dbi": "dbi", "fps": "fps", "cd": "cd",
    "cd/m2": "cd", "nit": "nit", "nits": "nit", "cfm": "cfm", "gpm": "gpm", "nc": "nc",
    "sps": "sps", "ksps": "sps", "msps": "sps", "mp": PLAIN,
}  # fmt: skip
_OF_LIKE_DIMENSION = {"gal": "L", "gallon": "L", "gallons": "L", "mil": "in"}
_AS_OCR_READS = {"C": "°C", "Ibs": "lbs"}
_JOINED_TORQUE = re.compile(r"^(m?N|(?i:kgf?|gf|oz))[- ]?((?i:cm|in)|m)$")
_IMPERIAL = re.compile(r'(?i:in|inch(?:es)?|ft|feet|[li]bs?|oz|psi|hp|gpm|cfm)|"|° ?F|oz.in')


class Figure(NamedTuple):
    """A number, range, size or list of options, at `start` to `end` of a tidy text."""

    text: str
    start: int
    end: int
    unit: str  # as printed, or ""

    @property
    def dimension(self) -> str:
        return dimension_of(self.unit) or PLAIN


def respelt_unit(unit: str) -> str:
    """Return a unit as the matcher spells it: "VDC" is "V", and "kgf-cm" is "kgf·cm"."""
    symbol = _CURRENT_AFTER_UNIT.sub("", tidy(unit)).replace("° ", "°")
    return _JOINED_TORQUE.sub(r"\1·\2", _AS_OCR_READS.get(symbol, symbol))


@lru_cache(4096)
def dimension_of(unit: str) -> str:
    """Return a key that is equal for units of one quantity, or "" if the text is no unit."""
    symbol = respelt_unit(unit)
    symbol = _OF_LIKE_DIMENSION.get(symbol.lower(), symbol)
    if symbol == PLAIN:
        return PLAIN
    if symbol.lower() in _UNCONVERTED_UNITS:
        return _UNCONVERTED_UNITS[symbol.lower()]
    found = find_unit(symbol) if re.fullmatch(UNIT, symbol) else None
    return found.base if found else ""


def is_imperial(unit: str) -> bool:
    return bool(_IMPERIAL.fullmatch(unit))


@lru_cache(1 << 14)
def figures_in(text: str) -> tuple[Figure, ...]:
    """Return the figures of a tidy text. Digits inside a code, such as "ESP32-C3", are none."""
    return tuple(_scan(text))


def _scan(text: str) -> Iterator[Figure]:
    position = 0
    while opening := _OPENING.search(text, position):
        unit, end = _unit_at(text, opening.end())
        for _ in range(_MAX_NUMBERS):
            if not (further := _FURTHER.match(text, end)):
                break
            next_unit, next_end = _unit_at(text, further.end())
            unit_ahead = next_unit or _unit_of_series(text, next_end)
            if unit and unit_ahead and _is_another_figure(further["joint"], unit, unit_ahead):
                break
            if not unit or "±" not in further[0]:
                unit = unit if unit and next_unit == "°" else next_unit or unit
            end = next_end
        position = end
        if not (_CODE_AFTER_UNIT if unit else _CODE_AFTER_NUMBER).match(text, end):
            closing = _CLOSING.match(text, end)
            position = closing.end() if closing else end
            figure = text[opening.start() : position]
            yield Figure(figure.strip(), position - len(figure.lstrip()), position, unit)


def _unit_at(text: str, position: int) -> tuple[str, int]:
    """Return the unit that follows a number, and where it ends. A count word gives ""."""
    if found := _UNIT.match(text, position):
        whole = found[0]
        first_atom = re.split(r" ?[/·.*]", whole)[0]
        before_times = whole[:-1] if re.match(r"[xX] ?\d", text[found.end() - 1 :]) else ""
        for unit in whole, first_atom, before_times:
            is_word = unit in (" in", " a") and re.match(" [a-z]{2}", text[position + len(unit) :])
            if dimension_of(unit) and not is_word:
                return unit.strip(), position + len(unit)
    count_word = _COUNT_WORD.match(text, position)
    return "", count_word.end() if count_word else position


def _unit_of_series(text: str, position: int) -> str:
    """Return the unit that a bare number takes from the next ones, as the 50 of "50/60Hz" does."""
    for _ in range(_MAX_NUMBERS):
        if not (further := _FURTHER.match(text, position)):
            break
        unit, position = _unit_at(text, further.end())
        if unit:
            return "" if "±" in further[0] else unit
    return ""


def _is_another_figure(joint: str, unit: str, next_unit: str) -> bool:
    """Say whether a joint parts two figures, as in "220V/50Hz" and "40mm/1.57in"."""
    if joint.strip() in ("", "+/-"):  # a tolerance follows
        return False
    if joint.strip() == "/":
        return unit.lower() != next_unit.lower() and next_unit != "°"  # a servo takes "0.1s/60°"
    units = dimension_of(unit), dimension_of(next_unit)
    return units[0] != units[1] and "°" not in (unit, next_unit)


def rest_beside(figure: Figure, text: str) -> str:
    """Return what else a text says, which may change what one of its figures means.

    That leaves out remarks in brackets, conditions, figures of other quantities, and the same
    figure in other units. A digit in the rest suggests that the figure is only part of a number.
    """
    characters = list(text)
    spans = [(figure.start, figure.end)]
    spans += [aside.span() for aside in _ASIDE.finditer(text) if aside.start() >= figure.end]
    for other in figures_in(text):
        is_conversion = is_imperial(other.unit) != is_imperial(figure.unit)
        if other.unit and (other.dimension != figure.dimension or is_conversion):
            spans.append((other.start, other.end))
    for start, end in spans:
        characters[start:end] = " " * (end - start)
    return " ".join(re.findall(r"\w+", "".join(characters)))


def is_code_like(figure: Figure) -> bool:
    """Say whether a figure may as well be a code, as "5G", "256T" and "316L" are."""
    return bool(re.fullmatch(r"\d+[BCDGHKLMST]", figure.text))


def is_only_figure(text: str) -> bool:
    figures = figures_in(text)
    return len(figures) == 1 and figures[0].text == text


def opens_with_figure(text: str) -> bool:
    figures = figures_in(text)
    return bool(figures) and not re.search(rf"[A-Za-z{HAN}]", text[: figures[0].start])
