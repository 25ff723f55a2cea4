"""Where case changes a value. Elsewhere it is a matter of taste: 5KG is 5kg."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple
from unicodedata import normalize

from reelvec.extract.notation import (
    _BARE,
    CHINESE_UNIT,
    HAN,
    UNIT,
    Unit,
    find_unit,
    is_bare,
    is_unit,
    names_a_unit,
    respell,
    symbol_of,
    tidy,
)

# Each of these is a plain unit only if the property's name is of its kind. Otherwise M may be
# mega or molar, G giga, T tesla, H henry, S siemens, and D the one of 3D.
_UNITS = {
    "M mM μM uM nM": "[长高厚深距径]|(?<!带)宽(?!带)|[扬行射]程|尺寸|米数|length|(?<!band)width"
    "|height|depth|thick|diam|dimension|size|distance|radius"
    r"|\b(?:head|lift|reach|span|cable|cord|hose)\b",
    "G T": "[重载荷吨]|[质含]量|weight|mass|load|tonnage|net content",
    "H S D": "[时期]|寿命|续航|延迟|time|duration|life|delay|period",
}
_KINDS = [(marks.split(), re.compile(kind, re.I)) for marks, kind in _UNITS.items()]
_MARKS = re.compile(
    r"(?<=\d)\s*([mμun]?M|[GTHSD])(?![A-WYZa-wyzΩ\d/·^])"
    r"|(?<![A-Za-z ])(Co|Cs|Hf)(?![a-z\d.,-])"  # elements, unlike CO, CS and HF
    r"|^(NO)$"
)
_NO_IS_NO_ANSWER = re.compile("触点|输出|气体|contact|output|gas", re.I)
_FIT_NAME = re.compile(r"公差|配合|螺纹|tolerance|\bfit\b|thread", re.I)
_FIT = re.compile(r"(?<![A-Za-z])[F-HKPf-hkp](?=\d\d?(?![\d.]|/\d))|(?<=\d)[GHgh](?![A-Za-z])")


class Casing(NamedTuple):
    """What a property's name says about case. The `idle` marks mean nothing under it."""

    is_fit: bool
    idle: frozenset[str]

    def telling_letters(self, value: str) -> list[str]:
        text = value if value.isascii() else normalize("NFKC", value)
        found = None if text.islower() else _MARKS.findall(text)
        letters = sorted(set(map("".join, found)) - self.idle) if found else []
        return letters + _FIT.findall(value) if self.is_fit else letters  # H7 is a hole, h7 a shaft


def casing_of(name: str, is_code: bool, unit: str) -> Casing:
    """`unit` is the one in the name."""
    idle = set() if _NO_IS_NO_ANSWER.search(name) else {"NO"}
    for marks, kind in _KINDS:
        if is_code or kind.search(name):
            idle.update(marks)
    idle.update({unit, unit.upper()} if unit else ())
    return Casing(bool(_FIT_NAME.search(name)), frozenset(idle))


# MERGED: The strict matcher: two values are the same when they reduce to the same tokens.
# MERGED:
# MERGED: A token is a word or a mark (a string), or a measure (a number and its base unit).
# MERGED:

MAX_VALUE_CHARS = 2000  # a longer value is compared as plain text


class Measure(NamedTuple):
    number: str
    unit: str


Meaning = tuple[str | Measure, ...]

# By its last word: 材料厚度 and "No load current" are no codes.
_CODE_NAME = re.compile(
    "(?:[型牌货编批料]号|[编代条]码|版本|固件|标准|封装|系列|材[质料]|日期|cas号?|\\b(?:model|part|sku|code"
    r"|grade|version|revision|firmware|standard|package|series|material|date|no|number))\W*$",
    re.I,
)
_DOTTED = re.compile(r"\d\.\d+\.\d|^[Vv]\d+\.\d")
_ECHOES = ("连接", "安装", "驱动", *"级色型式层芯极目针楞")
# What a name of this kind allows to be rewritten in a value.
_BY_NAME = (
    (re.compile("径|diameter", re.I), re.compile("^[φΦØø∅⌀]"), ""),
    (re.compile("[扭力转]矩|扭力|torque", re.I), re.compile("n[ .-]?m$", re.I), "Nm"),
    (re.compile("温|temperature", re.I), re.compile(r"(?<=\d)度"), "°C"),
)
_NAME_UNIT = re.compile(rf"(?:[(\[]\s*(?:单位:?)?({UNIT})\s*[)\]]|(?<=[{HAN}])/([^{HAN}]+))$")
_NUMBER = r"(?:\d+(?:\.\d+)?|(?<![A-Za-z])\.\d+)(?:[eE][-+]\d{1,2}(?!\d)|×10\^-?\d{1,2}(?!\d))?"
_INCHES = (
    r'(?:(\d+)[- ])?(\d+)/(2|4|8|16|32|64)(?=(?:[-~]\d+/\d+)? ?(?:"|英寸|(?i:in|inch|inches|hp)\b))'
)
_MEASURE = re.compile(
    rf"(?P<sign>[-+] ?)?(?:{_INCHES}|(?P<number>{_NUMBER}))"
    rf"(?:(?P<unit> ?{UNIT})|(?P<many>[百千]万|[万亿千])(?P<large>{UNIT})?)?"
)
_JOINT = re.compile(rf"(?P<count>[{HAN}])?(?! -\d) ?(?P<mark>[-~×±/]) ?(?=[-+]?\.?\d)")
_WORD = re.compile(rf"[{HAN}]+|[^\W\d_{HAN}]+|[^\w\s]|\d")
_MANY = {"千": 10**3, "万": 10**4, "百万": 10**6, "千万": 10**7, "亿": 10**8}
_IDLE = frozenset("-,;:.。、()[]【】·_!")  # between words; between numbers a mark always counts
_LEADING_WORDS = re.compile(
    rf"([{HAN}]{{2,}}|(?:[A-Za-z]{{4,}} )+) ?([^{HAN} ]*\d[^{HAN} ]*|(?<! )[A-Z]+)"
)
_CODE_GAP = re.compile(r"(?<=[a-z])[-_ ]+(?=\w)|(?<=\d)[-_ ]+(?=[a-z])|(?<!\d) | (?!\d)")
_FIGURE = r"-?[0-9]+(?:\.[0-9]+)?"
_PLAIN = re.compile(rf"({_FIGURE})((?:[×~]{_FIGURE})*) ?([A-Za-zμΩ°℃][A-Za-zμΩ²³/]*|%)")
_FURTHER = re.compile(f"([×~])({_FIGURE})")
_SAYINGS = {"yes": "是", "true": "是", "no": "否", "false": "否"}


def same_value(name: str, first: str, second: str) -> bool:
    """Say whether two values of the property `name` mean the same to a buyer.

    Numbers, signs, bounds, grades and negations must agree; units are converted. Synonyms and
    translations count as different.
    """
    return first == second or meaning_of(name, first) == meaning_of(name, second)


def meaning_of(name: str, value: str) -> Meaning:
    """Return a key that is equal for equal values of one property."""
    value = value.strip()
    return (value,) if len(value) > MAX_VALUE_CHARS else _meaning(value, _about(name))


def distinct_values(name: str, values: Iterable[str]) -> list[str]:
    """Keep the first spelling of each value."""
    first: dict[Meaning, str] = {}
    for value in values:
        first.setdefault(meaning_of(name, value), value)
    return list(first.values())


def unit_in_name(name: str) -> tuple[str, str]:
    """Split "功率(kW)" into "功率" and "kW"."""
    name = tidy(name)
    found = _NAME_UNIT.search(name)
    unit = found and (found[1] or found[2])
    if found and unit and (is_unit(unit) or unit.lower() in ("db", "pcs")):
        return name[: found.start()].strip(), unit
    return name, ""


def is_code_name(name: str) -> bool:
    """Say whether a property's values are codes, in which "316L" is no volume."""
    return _about(name).is_code


def is_quantity(name: str, value: str) -> bool:
    """Say whether a value opens with a figure, which means nothing without its label."""
    opening = respell(tidy(value)).lstrip("≤≥<>≈±φ-+. ")
    return opening[:1].isdigit() and (not is_code_name(name) or is_bare(value))


@dataclass(frozen=True, eq=False)
class _About:
    is_code: bool
    unit: str
    casing: Casing
    echoes: tuple[str, ...]
    rewrites: tuple[tuple[re.Pattern[str], str], ...]


_shared = lru_cache(1 << 14)(_About)  # names of one kind share their values' meanings


@lru_cache(1 << 14)
def _about(name: str) -> _About:
    is_code, unit = bool(_CODE_NAME.search(name)), unit_in_name(name)[1]
    return _shared(
        is_code,
        unit,
        casing_of(name, is_code, unit),
        tuple(echo for echo in _ECHOES if echo in name),
        tuple((pattern, text) for kind, pattern, text in _BY_NAME if kind.search(name)),
    )


@lru_cache(1 << 17)
def _meaning(value: str, about: _About) -> Meaning:
    for pattern, replacement in about.rewrites:
        value = pattern.sub(replacement, value)
    if value.endswith(about.echoes):  # under 绝缘等级, "F级" is "F"
        value = respell(value).removesuffix(next(filter(value.endswith, about.echoes))) or value
    letters = about.casing.telling_letters(value)
    # Most values are a number, a size or a range with one unit, which need none of the rules.
    plain = None if about.is_code else _PLAIN.fullmatch(value)
    if not (plain and (known := _plain_unit(plain[3]))):
        return *meaning_by_rules(value, about.is_code, about.unit), *letters
    tokens: Meaning = (_converted(float(plain[1]), known),)
    for mark, number in _FURTHER.findall(plain[2]) if plain[2] else ():
        tokens += mark, _converted(float(number), known)
    return *tokens, *letters


@lru_cache(4096)
def _plain_unit(text: str) -> Unit | None:
    return find_unit(unit) if re.fullmatch(UNIT, unit := tidy(text)) else None


def meaning_by_rules(value: str, is_code: bool, unit: str) -> Meaning:
    text = tidy(value)
    if parts := _LEADING_WORDS.fullmatch(spelt := respell(text)):  # "不锈钢304" is "304不锈钢"
        text = spelt = f"{parts[2]};{parts[1]}"
    if (is_code and not _is_measure(spelt)) or _DOTTED.search(spelt):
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
        hangs = hangs and not re.match(r"-[\d.]+ ?°", text[at : at + 20])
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


# MERGED: The part of a value that no rewording may change.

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
    return meaning_of(f"x({unit})", rest), _TELLING.findall(text.lower()), digits


# MERGED: What a property's value means, and when two spellings mean the same.
