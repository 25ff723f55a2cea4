"""The part of a value that no rewording may change."""

import re

from reelvec.extract.values.meaning import (
    MAX_VALUE_CHARS,
    Meaning,
    is_code_name,
    is_unit,
    meaning,
    unit_in_name,
)
from reelvec.extract.values.spelling import HAN, respell, tidy
from reelvec.extract.values.units import CHINESE_UNIT, UNIT, names_a_unit, symbol_of

_NUMERALS = "零一二两三四五六七八九十百千万亿半"
_NUMBER_WORDS = (
    r"one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|half|dozen|hundred|thousand|\w+illion"
)
_IN_WORDS = re.compile(rf"(?:[{_NUMERALS}]+|(?i:\b(?:{_NUMBER_WORDS})[- ]))({UNIT}|次)$")
_TELLING = re.compile(
    rf"[{_NUMERALS}]|(?<=\d)[寸分丝]|不[足到]|以[上下内]|最[大小高低]|[交直]流"
    rf"|\b(?:{_NUMBER_WORDS}|m(?:in|ax)imum|above|below|under|over|less|more)\b",
    re.I,
)
_PROSE = re.compile(rf"[{HAN}]+|(?<![\dA-Za-z])[A-Za-z][a-z]{{2,}}(?![\dA-Za-z])")


def has_number(value: str) -> bool:
    """In digits, or in words before a unit."""
    words = _IN_WORDS.search((text := respell(tidy(value)))[-100:])
    return any(map(str.isdigit, text)) or bool(words and (words[1] == "次" or is_unit(words[1])))


def same_figures(name: str, first: str, second: str) -> bool:
    """Say whether two values agree in every number, sign, bound, unit and code."""
    if not (has_number(first) or has_number(second)):  # "PU" may be 聚氨酯, but "AC" is not "DC"
        codes = [set(re.findall(r"(?<![a-z])[A-Z]+(?![A-Za-z])", tidy(v))) for v in (first, second)]
        return codes[0] == codes[1] or not all(codes)
    return _figures(name, first) == _figures(name, second)


def _figures(name: str, value: str) -> tuple[Meaning, list[str], list[str]]:
    text = respell(tidy(value))[:MAX_VALUE_CHARS]
    text = CHINESE_UNIT.sub(lambda unit: symbol_of(unit[0]) + ";", text)
    rest = _PROSE.sub(lambda word: word[0] if names_a_unit(word[0]) else ";", text).strip("; ")
    digits = re.findall(r"\d[\d.]*", text) if is_code_name(name) else []
    unit = unit_in_name(name)[1]
    return meaning(f"x({unit})", rest), _TELLING.findall(text.lower()), digits
