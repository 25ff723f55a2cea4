"""The strict matcher, which decides whether two values of a property mean the same.

`meaning_of` reduces a value to tokens, and two values are the same when their tokens are. A token
is a word or a mark (a string), or a `Measure`: a number in its base unit. So "1.5kW" and "1500 W"
give the same tokens, but a synonym or a translation does not.

The property's name matters too. Under a name such as "model", values are codes, in which "316L" is
no volume. A name may also carry the unit of its values, or say what a capital letter stands for.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple
from unicodedata import normalize

from reelvec.extract.notation import (
    BARE_NUMBERS,
    CHINESE_UNIT,
    HAN,
    UNIT,
    Unit,
    find_unit,
    has_digit,
    is_bare,
    is_unit,
    is_unit_word,
    normalize_value,
    respell,
    symbol_of,
    tidy,
    unit_in_name,
)

MAX_VALUE_CHARS = 2000  # a longer value is compared as plain text


class Measure(NamedTuple):
    """A number and its base unit, which is "" if it has no unit that can be converted."""

    number: str
    unit: str


Token = str | Measure
Meaning = tuple[Token, ...]


def same_value(name: str, first: str, second: str) -> bool:
    """Say whether two values of a property mean the same to a buyer.

    Numbers, signs, bounds, grades and negations must agree, and units are converted. Synonyms and
    translations count as different.

    Args:
        name: The property's name. It may give the unit of a bare number, as "Power (kW)" does, or
            show that the values are codes, as "Model" does.
        first: One value.
        second: The other value.
    """
    return first == second or meaning_of(name, first) == meaning_of(name, second)


def meaning_of(name: str, value: str) -> Meaning:
    """Return a key that is equal for equal values of the property `name`."""
    value = value.strip()
    if len(value) > MAX_VALUE_CHARS:
        return (value,)
    return _meaning(value, _rules_of(name))


def distinct_values(name: str, values: Iterable[str]) -> list[str]:
    """Return the first spelling of each value."""
    first_spellings: dict[Meaning, str] = {}
    for value in values:
        first_spellings.setdefault(meaning_of(name, value), value)
    return list(first_spellings.values())


def is_code_name(name: str) -> bool:
    """Say whether a property's values are codes, such as model numbers and grades."""
    return _rules_of(name).is_code


def is_quantity(name: str, value: str) -> bool:
    """Say whether a value opens with a figure, which means nothing without its label."""
    opening = normalize_value(value).lstrip("≤≥<>≈±φ-+. ")
    return opening[:1].isdigit() and (not is_code_name(name) or is_bare(value))


# What a property's name says about its values

# A code's name is told by its last word: 材料厚度 and "No load current" are no codes.
_CODE_NAME = re.compile(
    "(?:[型牌货编批料]号|[编代条]码|版本|固件|标准|封装|系列|材[质料]|日期|cas号?|\\b(?:model|part|sku|code"
    r"|grade|version|revision|firmware|standard|package|series|material|date|no|number))\W*$",
    re.I,
)
_ECHOED_WORDS = ("连接", "安装", "驱动", *"级色型式层芯极目针楞")  # under 绝缘等级, "F级" is "F"
# For each kind of name: what may be rewritten in its values, and to what.
_REWRITES = (
    (re.compile("径|diameter", re.I), re.compile("^[φΦØø∅⌀]"), ""),
    (re.compile("[扭力转]矩|扭力|torque", re.I), re.compile("n[ .-]?m$", re.I), "Nm"),
    (re.compile("温|temperature", re.I), re.compile(r"(?<=\d)度"), "°C"),
)

# Case is mostly a matter of taste: 5KG is 5kg. But M may be mega or molar, G giga, T tesla, H
# henry, S siemens, and D the one of 3D. So these count, unless the name makes them a plain unit.
_TELLING_CAPITALS = re.compile(
    r"(?<=\d)\s*([mμun]?M|[GTHSD])(?![A-WYZa-wyzΩ\d/·^])"
    r"|(?<![A-Za-z ])(Co|Cs|Hf)(?![a-z\d.,-])"  # elements, unlike CO, CS and HF
    r"|^(NO)$"  # normally open, or nitric oxide
)
_LENGTH_NAME = re.compile(
    "[长高厚深距径]|(?<!带)宽(?!带)|[扬行射]程|尺寸|米数|length|(?<!band)width|height|depth|thick"
    r"|diam|dimension|size|distance|radius|\b(?:head|lift|reach|span|cable|cord|hose)\b",
    re.I,
)
_MASS_NAME = re.compile("[重载荷吨]|[质含]量|weight|mass|load|tonnage|net content", re.I)
_TIME_NAME = re.compile("[时期]|寿命|续航|延迟|time|duration|life|delay|period", re.I)
_PLAIN_UNITS_BY_NAME = {
    _LENGTH_NAME: ("M", "mM", "μM", "uM", "nM"),
    _MASS_NAME: ("G", "T"),
    _TIME_NAME: ("H", "S", "D"),
}
_CONTACT_OR_GAS_NAME = re.compile("触点|输出|气体|contact|output|gas", re.I)
_FIT_NAME = re.compile(r"公差|配合|螺纹|tolerance|\bfit\b|thread", re.I)
_FIT_LETTER = re.compile(  # H7 is a hole, and h7 a shaft
    r"(?<![A-Za-z])[F-HKPf-hkp](?=\d\d?(?![\d.]|/\d))|(?<=\d)[GHgh](?![A-Za-z])"
)


@dataclass(frozen=True, eq=False)  # hashed by identity, which is quick for a cache key
class _NameRules:
    """What a property's name says about how its values are read."""

    is_code: bool
    is_fit: bool  # whether they are tolerances or threads
    unit: str  # the one in the name
    ignored_capitals: frozenset[str]
    echoed_words: tuple[str, ...]
    rewrites: tuple[tuple[re.Pattern[str], str], ...]


# Names with equal rules get one object, and so share their values' entries in `_meaning`'s cache.
_shared_rules = lru_cache(1 << 14)(_NameRules)


@lru_cache(1 << 14)
def _rules_of(name: str) -> _NameRules:
    is_code = bool(_CODE_NAME.search(name))
    unit = unit_in_name(name).unit
    ignored_capitals = {unit, unit.upper()}
    if not _CONTACT_OR_GAS_NAME.search(name):
        ignored_capitals.add("NO")
    for kind, capitals in _PLAIN_UNITS_BY_NAME.items():
        if is_code or kind.search(name):
            ignored_capitals.update(capitals)
    return _shared_rules(
        is_code=is_code,
        is_fit=bool(_FIT_NAME.search(name)),
        unit=unit,
        ignored_capitals=frozenset(ignored_capitals),
        echoed_words=tuple(word for word in _ECHOED_WORDS if word in name),
        rewrites=tuple((old, new) for kind, old, new in _REWRITES if kind.search(name)),
    )


def _telling_letters(value: str, rules: _NameRules) -> list[str]:
    """Return the letters of a value whose case changes its meaning."""
    text = value if value.isascii() else normalize("NFKC", value)
    letters = []
    if not text.islower() and (matches := _TELLING_CAPITALS.findall(text)):
        capitals = {"".join(groups) for groups in matches}
        letters = sorted(capitals - rules.ignored_capitals)
    if rules.is_fit:
        letters += _FIT_LETTER.findall(value)
    return letters


# From a value to its tokens

_FIGURE = r"-?[0-9]+(?:\.[0-9]+)?"
_SIMPLE_MEASURE = re.compile(  # "30~40mm": the first figure, any further ones, and the unit
    rf"({_FIGURE})((?:[×~]{_FIGURE})*) ?([A-Za-zμΩ°℃][A-Za-zμΩ²³/]*|%)"
)
_FURTHER_FIGURE = re.compile(f"([×~])({_FIGURE})")

_NUMBER = r"(?:\d+(?:\.\d+)?|(?<![A-Za-z])\.\d+)(?:[eE][-+]\d{1,2}(?!\d)|×10\^-?\d{1,2}(?!\d))?"
_INCH_FRACTION = (
    r"(?:(?P<whole>\d+)[- ])?(?P<numerator>\d+)/(?P<denominator>2|4|8|16|32|64)"
    r'(?=(?:[-~]\d+/\d+)? ?(?:"|英寸|(?i:in|inch|inches|hp)\b))'
)
_MULTIPLIERS = {"千": 10**3, "万": 10**4, "百万": 10**6, "千万": 10**7, "亿": 10**8}
_MEASURE = re.compile(
    rf"(?P<sign>[-+] ?)?(?:{_INCH_FRACTION}|(?P<number>{_NUMBER}))"
    rf"(?:(?P<unit> ?{UNIT})|(?P<multiplier>[百千]万|[万亿千])(?P<multiplied_unit>{UNIT})?)?"
)
_JOINT = re.compile(rf"(?P<count_word>[{HAN}])?(?! -\d) ?(?P<mark>[-~×±/]) ?(?=[-+]?\.?\d)")
_WORD = re.compile(rf"[{HAN}]+|[^\W\d_{HAN}]+|[^\w\s]|\d")
_PUNCTUATION = frozenset("-,;:.。、()[]【】·_!")  # it counts only between two numbers
_WORDS_THEN_CODE = re.compile(
    rf"(?P<words>[{HAN}]{{2,}}|(?:[A-Za-z]{{4,}} )+) ?(?P<code>[^{HAN} ]*\d[^{HAN} ]*|(?<! )[A-Z]+)"
)
_VERSION_NUMBER = re.compile(r"\d\.\d+\.\d|^[Vv]\d+\.\d")
_GAP_IN_CODE = re.compile(r"(?<=[a-z])[-_ ]+(?=\w)|(?<=\d)[-_ ]+(?=[a-z])|(?<!\d) | (?!\d)")
_YES_AND_NO = {"yes": "是", "true": "是", "no": "否", "false": "否"}


@lru_cache(1 << 17)
def _meaning(value: str, rules: _NameRules) -> Meaning:
    for old, new in rules.rewrites:
        value = old.sub(new, value)
    if value.endswith(rules.echoed_words):
        echo = next(filter(value.endswith, rules.echoed_words))
        value = respell(value).removesuffix(echo) or value
    tokens = None if rules.is_code else _simple_measure_tokens(value)
    if tokens is None:
        tokens = tokenize_value(value, rules.is_code, rules.unit)
    return *tokens, *_telling_letters(value, rules)


def _simple_measure_tokens(value: str) -> Meaning | None:
    """The fast path of `tokenize_value`: most values are a number, size or range with one unit."""
    simple = _SIMPLE_MEASURE.fullmatch(value)
    if not simple:
        return None
    first, further, symbol = simple.groups()
    unit = _find_untidy_unit(symbol)
    if not unit:
        return None
    tokens: Meaning = (_in_base_unit(float(first), unit),)
    if further:
        for mark, figure in _FURTHER_FIGURE.findall(further):
            tokens += mark, _in_base_unit(float(figure), unit)
    return tokens


@lru_cache(4096)
def _find_untidy_unit(symbol: str) -> Unit | None:
    symbol = tidy(symbol)
    return find_unit(symbol) if re.fullmatch(UNIT, symbol) else None


def tokenize_value(value: str, is_code: bool, default_unit: str) -> Meaning:
    """Return the tokens of any value. A bare number is in `default_unit`."""
    text = tidy(value)
    respelt = respell(text)
    if parts := _WORDS_THEN_CODE.fullmatch(respelt):  # "不锈钢304" is "304不锈钢"
        text = respelt = f"{parts['code']};{parts['words']}"
    if (is_code and not _is_clearly_a_measure(respelt)) or _VERSION_NUMBER.search(respelt):
        return (_code_token(text),)
    if default_unit and BARE_NUMBERS.fullmatch(respelt):
        respelt += default_unit
    respelt = _YES_AND_NO.get(respelt.lower(), respelt)
    return tuple(_scan(respelt)) or (text,)


def _is_clearly_a_measure(text: str) -> bool:
    """Say whether a text has a unit that no code ends in. Even among codes, "5mW" is a power."""
    measure = _MEASURE.fullmatch(text)
    if not measure or not measure["unit"]:
        return False
    unit = measure["unit"].strip()
    return (len(unit) > 1 or not unit.isascii()) and bool(find_unit(unit))


def _code_token(text: str) -> str:
    """Drop a code's case and gaps, but no digit or dot: "0402" is not "402", nor "V1.10" "V1.1"."""
    text = text.casefold().replace(";", " ")
    text = re.sub(r"(?<=\d) ?[x*] ?(?=\d)", "×", text)
    text = re.sub(r"[()]", " ", text).strip()
    return _GAP_IN_CODE.sub("", text)


def _scan(text: str) -> Iterator[Token]:
    """Yield the tokens of respelt text, from left to right."""
    position = 0
    follows_number = False
    punctuation = ""  # the last since that number
    while position < len(text):
        measure = _MEASURE.match(text, position)
        if measure and not _is_hyphen(text, position):
            if follows_number:
                yield _mark_between_numbers(punctuation, text[position])
            tokens, position = _read_series(text, measure)
            yield from tokens
            follows_number = True
            punctuation = ""
        elif match := _WORD.match(text, position):
            word = match[0]
            position = match.end()
            is_trailing_minus = word == "-" and position == len(text)  # as in the grade "A-"
            if word in _PUNCTUATION and not is_trailing_minus:
                punctuation = word
                continue
            follows_number = False
            if word.isascii():  # letters go one by one, so that spaces and hyphens do not matter
                yield from word.casefold()
            else:
                yield word.casefold()
        else:
            position += 1


def _is_hyphen(text: str, position: int) -> bool:
    """Say whether a "-" hangs on a letter, as in "RY-12", and so is no sign. In "Ta-20°C" it is."""
    if text[position] != "-" or position == 0:
        return False
    before = text[position - 1]
    is_temperature = re.match(r"-[\d.]+ ?°", text[position : position + 20])
    return before.isascii() and before.isalpha() and not is_temperature


def _mark_between_numbers(punctuation: str, next_character: str) -> str:
    if next_character == "+":
        return "+"
    return punctuation if punctuation in (".", ":") else ","


def _read_series(text: str, first: re.Match[str]) -> tuple[list[Token], int]:
    """Read numbers that share a unit, as in "-20~60°C" and "220/380V". Also return their end."""
    measures = [first]
    marks = []  # the one after each measure
    while joint := _JOINT.match(text, measures[-1].end()):
        following = _MEASURE.match(text, joint.end())
        if not following:
            break
        if joint["count_word"] and not text.startswith(joint["count_word"], following.end()):
            break  # only a count word that comes again, as in "80目-100目", is left out
        marks.append("~" if joint["mark"] == "-" else joint["mark"])
        measures.append(following)
    marks.append("")

    # From the right, since a number takes the unit of the next, and in a range its multiplier too.
    backwards: list[Token] = []
    unit = ""
    multiplier = ""
    for measure, mark in zip(reversed(measures), reversed(marks), strict=True):
        if mark == "±" and unit == "%":  # "10±5%" is not "10%±5%"
            unit = ""
        if mark != "~":
            multiplier = ""
        unit = (measure["unit"] or measure["multiplied_unit"] or unit).strip()
        multiplier = measure["multiplier"] or multiplier
        if mark:
            backwards.append(mark)
        backwards += reversed(_measure_tokens(measure, unit, multiplier))
    return backwards[::-1], measures[-1].end()


def _measure_tokens(measure: re.Match[str], symbol: str, multiplier: str) -> list[Token]:
    digits = measure["number"]
    sign = measure["sign"] or ""
    if digits is None:
        fraction = Decimal(measure["numerator"]) / Decimal(measure["denominator"])
        number = Decimal(measure["whole"] or 0) + fraction
    else:
        number = Decimal(digits.replace("×10^", "e"))
    # "1-2万" is from 10,000, but "5000-1万" is from 5,000.
    if multiplier and (measure["multiplier"] or number < 1000):
        number *= _MULTIPLIERS[multiplier]
    if number and sign.startswith("-"):
        number = -number
    if symbol and (unit := find_unit(symbol)):
        return [_in_base_unit(float(number), unit)]
    is_code = digits and (len(digits) > 20 or (digits[0] == "0" and digits[1:2].isdigit()))
    exact = sign + digits if is_code else f"{number.normalize():f}"
    return [Measure(exact, ""), *_unknown_unit_tokens(symbol)]


def _unknown_unit_tokens(symbol: str) -> list[str]:
    if symbol == "分贝":
        symbol = "dB"
    may_be_milli_or_mega = len(symbol) > 1 and symbol[0] in "mM"
    word = symbol[0] + symbol[1:].casefold() if may_be_milli_or_mega else symbol.casefold()
    return list(word) if word.isascii() else [word]


def _in_base_unit(number: float, unit: Unit) -> Measure:
    return Measure(f"{number * unit.scale + unit.offset:.11g}", unit.base)


# Figures: the part of a value that no rewording may change

_NUMERALS = "零一二两三四五六七八九十百千万亿半"
_NUMBER_WORDS = (
    r"one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|half|dozen|hundred|thousand|\w+illion"
)
_NUMBER_IN_WORDS = re.compile(rf"(?:[{_NUMERALS}]+|(?i:\b(?:{_NUMBER_WORDS})[- ]))({UNIT}|次)$")
_WORD_THAT_CHANGES_A_NUMBER = re.compile(
    rf"[{_NUMERALS}]|(?<=\d)[寸分丝]|不[足到]|以[上下内]|最[大小高低]|[交直]流"
    rf"|\b(?:{_NUMBER_WORDS}|m(?:in|ax)imum|above|below|under|over|less|more)\b",
    re.I,
)
_PROSE = re.compile(rf"[{HAN}]+|(?<![\dA-Za-z])[A-Za-z][a-z]{{2,}}(?![\dA-Za-z])")
_ABBREVIATION = re.compile(r"(?<![a-z])[A-Z]+(?![A-Za-z])")


def has_number(value: str) -> bool:
    """Say whether a value has a number: in digits, or in words before a unit at its end."""
    text = normalize_value(value)
    if has_digit(text):
        return True
    words = _NUMBER_IN_WORDS.search(text[-100:])
    return bool(words and (words[1] == "次" or is_unit(words[1])))


def same_figures(name: str, first: str, second: str) -> bool:
    """Say whether two values agree in each number, sign, bound, unit and code. Prose may vary."""
    if has_number(first) or has_number(second):
        return _figures(name, first) == _figures(name, second)
    # "PU" may be 聚氨酯, but "AC" is not "DC".
    first_codes = set(_ABBREVIATION.findall(tidy(first)))
    second_codes = set(_ABBREVIATION.findall(tidy(second)))
    return first_codes == second_codes or not first_codes or not second_codes


def _figures(name: str, value: str) -> tuple[Meaning, list[str], list[str]]:
    """Return a value's tokens less its prose, its words about numbers, and a code's digits."""
    text = normalize_value(value)[:MAX_VALUE_CHARS]
    text = CHINESE_UNIT.sub(lambda unit: symbol_of(unit[0]) + ";", text)
    without_prose = _PROSE.sub(lambda word: word[0] if is_unit_word(word[0]) else ";", text)
    neutral_name = f"x({unit_in_name(name).unit})"  # it keeps only the name's unit
    return (
        meaning_of(neutral_name, without_prose.strip("; ")),
        _WORD_THAT_CHANGES_A_NUMBER.findall(text.lower()),
        re.findall(r"\d[\d.]*", text) if is_code_name(name) else [],
    )
