"""The strict matcher: two values are the same when they reduce to the same tokens.

A token is a word or a mark (a string), or a measure (a number and its base unit).
"""

import re
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from reelvec.extract.values.spelling import HAN, respell, tidy
from reelvec.extract.values.units import CHINESE_UNIT, UNIT, Unit, find_unit

MAX_VALUE_CHARS = 2000  # a longer value is compared as plain text


class Measure(NamedTuple):
    number: str
    unit: str


Meaning = tuple[str | Measure, ...]

_CODE_NAME = re.compile(
    "型号|牌号|货号|编号|编码|代码|批号|料号|条码|版本|标准|封装|系列|材质|材料|cas|"
    r"\b(?:model|part|sku|code|grade|version|standard|package|series|material|no)\b",
    re.I,
)
_NAME_UNIT = re.compile(rf"(?:[(\[]\s*(?:单位:?)?({UNIT})\s*[)\]]|(?<=[{HAN}])/([^{HAN}]+))$")
_NUMBER = r"(?:\d+(?:\.\d+)?|(?<![A-Za-z])\.\d+)(?:[eE][-+]\d{1,2}(?!\d)|×10\^-?\d{1,2}(?!\d))?"
_INCHES = r'(?:(\d+)[- ])?(\d+)/(2|4|8|16|32|64)(?= ?(?:"|英寸|(?i:in(?:ch(?:es)?)?|hp)\b))'
_MEASURE = re.compile(
    rf"(?P<sign>[-+] ?)?(?:{_INCHES}|(?P<number>{_NUMBER}))"
    rf"(?:(?P<unit> ?{UNIT})|(?P<many>万|亿|千)(?P<large>{UNIT})?)?"
)
_JOINT = re.compile(rf"(?P<count>[{HAN}])? ?(?P<mark>[-~×±/]) ?(?=[-+]?\.?\d)")
_WORD = re.compile(rf"[{HAN}]+|[^\W\d_{HAN}]+|[^\w\s]|\d")
_MANY = {"千": 10**3, "万": 10**4, "亿": 10**8}
_IDLE = frozenset("-,;:.。、'()[]【】·_!")  # between words; between numbers a mark always counts
_LEADING_WORDS = re.compile(rf"([{HAN}]{{2,}}|(?:[A-Za-z]{{4,}} )+) ?([^{HAN} ]*\d[^{HAN} ]*)")
_CODE_GAP = re.compile(r"(?<=[a-z])[-_ ]+(?=\w)|(?<=\d)[-_ ]+(?=[a-z])|(?<!\d) | (?!\d)")
_BARE = re.compile(r"[-+±≤≥<>≈~×/\d. ]*\d")
_PLAIN = re.compile(r"([0-9]+(?:\.[0-9]+)?)([A-Za-z]+(?:/[A-Za-z]+)?|%)")
_SAYINGS = {"yes": "是", "true": "是", "no": "否", "false": "否"}
_CHINESE = re.compile(rf"[{HAN}]+")


def same_value(name: str, first: str, second: str) -> bool:
    """Say whether two values of the property `name` mean the same to a buyer.

    Numbers, signs, bounds, grades and negations must agree; units are converted. Synonyms and
    translations count as different.
    """
    return first == second or meaning(name, first) == meaning(name, second)


def same_figures(name: str, first: str, second: str) -> bool:
    """Say whether two values differ at most in their wording, and in no number, sign or unit."""
    return _figures(first, _about(name)[1]) == _figures(second, _about(name)[1])


def meaning(name: str, value: str) -> Meaning:
    """Return a key that is equal for equal values of one property."""
    is_code, unit, is_diameter = _about(name)
    value = value.strip()
    if len(value) > MAX_VALUE_CHARS:
        return (value,)
    if len(value) > 1 and value[-1] > "\u3400" and value[-1] in name:
        value = _without_echo(name, value)
    if is_diameter and not value.isascii():
        value = tidy(value).removeprefix("φ")
    return _meaning(value, is_code, unit)


def unit_in_name(name: str) -> tuple[str, str]:
    """Split "功率(kW)" into "功率" and "kW"."""
    name = tidy(name)
    found = _NAME_UNIT.search(name)
    unit = found and (found[1] or found[2])
    if found and unit and (is_unit(unit) or unit.lower() in ("db", "pcs")):
        return name[: found.start()].strip(), unit
    return name, ""


def is_unit(text: str) -> bool:
    return bool(re.fullmatch(UNIT, text) and find_unit(text))


def is_bare(value: str) -> bool:
    """Say whether a value is numbers with no unit and no word."""
    return bool(_BARE.fullmatch(respell(tidy(value))))


def is_code_name(name: str) -> bool:
    """Say whether a property's values are codes, in which "316L" is no volume."""
    return _about(name)[0]


def is_quantity(name: str, value: str) -> bool:
    """Say whether a value opens with a figure, which means nothing without its label."""
    opening = respell(tidy(value)).lstrip("≤≥<>≈±φ-+. ")
    return opening[:1].isdigit() and (not is_code_name(name) or is_bare(value))


@lru_cache(1 << 14)
def _about(name: str) -> tuple[bool, str, bool]:
    is_diameter = "径" in name or "diameter" in name.lower()
    return bool(_CODE_NAME.search(name)), unit_in_name(name)[1], is_diameter


def _without_echo(name: str, value: str) -> str:
    """Under 绝缘等级, "F级" is "F"; under 连接形式, "法兰连接" is "法兰"."""
    if (unit := CHINESE_UNIT.search(value)) and unit.end() == len(value):
        return value
    short = value[: -2 if value[-2:] in name else -1]
    return respell(value)[: len(short) - len(value)] if short else value


@lru_cache(1 << 17)
def _meaning(value: str, is_code: bool, unit: str) -> Meaning:
    """Most values are one number and a unit, which need none of the rules."""
    plain = None if is_code else _PLAIN.fullmatch(value)
    if plain and (known := find_unit(plain[2])):
        return (_converted(float(plain[1]), known),)
    return meaning_by_rules(value, is_code, unit)


def meaning_by_rules(value: str, is_code: bool, unit: str) -> Meaning:
    text = tidy(value)
    if parts := _LEADING_WORDS.fullmatch(spelt := respell(text)):  # "不锈钢304" is "304不锈钢"
        text = spelt = f"{parts[2]};{parts[1]}"
    if is_code and not _is_measure(spelt):
        return (_code(text),)
    if unit and _BARE.fullmatch(spelt):
        spelt += unit
    return tuple(_tokens(_SAYINGS.get(spelt.lower(), spelt))) or (text,)


def _is_measure(text: str) -> bool:
    """Even among codes, "5mW" is a power."""
    found = _MEASURE.fullmatch(text)
    unit = ((found and found["unit"]) or "").strip()
    return (len(unit) > 1 or not unit.isascii()) and bool(find_unit(unit))


def _code(text: str) -> str:
    """A code keeps every digit and dot: "0402" is not "402", nor "V1.10" "V1.1"."""
    text = re.sub(r"(?<=\d) ?[x*] ?(?=\d)", "×", text.casefold().replace(";", " "))
    return _CODE_GAP.sub("", re.sub(r"[()]", " ", text).strip())


def _tokens(text: str) -> Iterator[str | Measure]:
    at, after_number, held = 0, False, ""
    while at < len(text):
        # A hyphen that hangs on a letter, as in "RY-12", is no sign.
        hangs = text[at] == "-" and at > 0 and text[at - 1].isascii() and text[at - 1].isalpha()
        if not hangs and (first := _MEASURE.match(text, at)):
            if after_number:
                yield "+" if text[at] == "+" else held if held in (".", ":") else ","
            run, at = _run(text, first)
            yield from run
            after_number, held = True, ""
        elif word := _WORD.match(text, at):
            at = word.end()
            if word[0] in _IDLE and (word[0] != "-" or at < len(text)):
                held = word[0]
            else:
                after_number = False
                # Latin letters go one by one, so that spaces and hyphens do not matter.
                yield from word[0].casefold() if word[0].isascii() else [word[0].casefold()]
        else:
            at += 1


def _run(text: str, first: re.Match[str]) -> tuple[list[str | Measure], int]:
    """Read numbers that share a unit, as in "-20~60°C" and "30x40mm". Return where they end."""
    found, marks = [first], []
    while (joint := _JOINT.match(text, found[-1].end())) and (
        following := _MEASURE.match(text, joint.end())
    ):
        if joint["count"] and not text.startswith(joint["count"], following.end()):
            break  # only a count word that comes again, as in "80目-100目", is left out
        marks.append("~" if joint["mark"] == "-" else joint["mark"])
        found.append(following)
    tokens: list[str | Measure] = []
    unit = many = ""
    for place in reversed(range(len(found))):
        own = (found[place]["unit"] or found[place]["large"] or "").strip()
        shares = place < len(marks) and not (marks[place] == "±" and unit == "%")
        unit = own or (unit if shares else "")
        many = found[place]["many"] or (many if shares and marks[place] == "~" else "")
        tokens += [*reversed(_measure(found[place], unit, many)), *marks[place - 1 : place]]
    return tokens[::-1], found[-1].end()


def _measure(found: re.Match[str], unit: str, many: str) -> list[str | Measure]:
    if (digits := found["number"]) is None:
        number = Decimal(found[2] or 0) + Decimal(found[3]) / Decimal(found[4])
    else:
        number = Decimal(digits.replace("×10^", "e"))
    # "1-2万" is from 10,000, but "5000-1万" is from 5,000.
    number *= _MANY[many] if many and (found["many"] or number < 1000) else 1
    number *= -1 if (found["sign"] or "").startswith("-") and number else 1
    if unit and (known := find_unit(unit)):
        return [_converted(float(number), known)]
    is_code = digits and (len(digits) > 20 or (digits[0] == "0" and digits[1:2].isdigit()))
    exact = f"{found['sign'] or ''}{digits}" if is_code else f"{number.normalize():f}"
    unit = "dB" if unit == "分贝" else unit
    # In a unit that is not known, the first letter may still tell milli from mega.
    word = unit[0] + unit[1:].casefold() if len(unit) > 1 and unit[0] in "mM" else unit.casefold()
    return [Measure(exact, ""), *(word if word.isascii() else [word])]


def _converted(number: float, unit: Unit) -> Measure:
    return Measure(f"{number * unit.scale + unit.offset:.11g}", unit.base)


def _figures(value: str, unit: str) -> Meaning:
    text = respell(tidy(value))[:MAX_VALUE_CHARS]
    if not any(map(str.isdigit, text)):
        return ()
    text += unit if _BARE.fullmatch(text) else ""
    text = re.sub(r"(?<![\dA-Za-z])[A-Za-z]{4,}(?![\dA-Za-z])", _unless_unit, text)
    return tuple(t for t in _tokens(text) if not (isinstance(t, str) and _CHINESE.fullmatch(t)))


def _unless_unit(word: re.Match[str]) -> str:
    return word[0] if find_unit(word[0]) else ";"
