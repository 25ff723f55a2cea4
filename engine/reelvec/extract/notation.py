"""Notation: how catalogues write numbers, units and lists, in Chinese and in English.

This module reads and rewrites such text, and `matching` builds on it to compare values. It has
three parts:

- Spelling. `tidy` and `respell` bring the many ways to write a sign, a bound, a range or a size
  down to one each.
- Units. `find_unit` settles which unit a symbol stands for, and Pint converts it. Pint's own parser
  would take the M of "5M" for molar, and "5KG" for nothing at all.
- Lists. `split_values` tells a list of values from one value with a comma in it.
"""

import re
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, NamedTuple
from unicodedata import is_normalized, normalize

HAN = "\u3400-\u9fff"  # the Chinese characters, as a range for a regular expression

# Spelling

_LOOK_ALIKES = {
    "-": "−–—‐‑﹣", "~": "〜∼", "φ": "ΦØø∅⌀ϕФф", "≤": "≦⩽", "≥": "≧⩾", "×": "✕✖╳", '"': "“”″",
    "·": "•∙⋅・", "/": "⁄", "°": "º˚",
}  # fmt: skip
_TO_PLAIN_MARK = {ord(other): mark for mark, others in _LOOK_ALIKES.items() for other in others}
_ANY_LOOK_ALIKE = re.compile(f"[{''.join(_LOOK_ALIKES.values())}]")
_BEFORE_EXPONENT = re.compile(r"(?<=\d)(?=[⁰¹²³⁴-⁹⁻])")
_BEFORE_FRACTION = re.compile(r"(?<=\d)(?=[¼-¾⅛-⅞])")

_COMMA_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,*\d)")  # "12,000"
_SPACE_THOUSANDS = re.compile(r"^[-+±≤≥<>]?[1-9]\d{0,2}(?: \d{3})+(?= [A-Za-z])")  # "1 200 mm"
_DECIMAL_COMMA = re.compile(r"^([-+±≤≥<>]?\d+),(?=\d{1,2} ?[A-Za-z%°][^,]*$)")  # "1,5 kW"
_CERTAIN_DECIMAL_COMMA = re.compile(r"(?<![\w.,/])(0|\d{1,3}(?:[. ]\d{3})+),(?=\d+(?!\d*,\d))")
# "(0~1.6)MPa" and "100x200(mm)"
_BRACKETED = re.compile(r"^\(([-+±\d.~× ]+)\)(?=[^\d(])|(?<=[\d/])\(([A-Za-z°%μΩ·/]{1,6})\)$")
_FILLER = re.compile(r"^(?:from|从) ?(?=[-+\d])|之间$|(?<=%) ?RH|(?<=V)([AD]C)(?=[-~]\d+V\1$)")
_PER_OR_DEGREES = re.compile(r"(?<=[转米升克])每|(?:° |\bdeg\.? )(?=[CF]\b)")
_RANGE = re.compile(r" ?(?:至|到|\bto\b|\.\.\.?|~+) ?(?=[-+]?\.?\d)", re.I)
_TIMES = re.compile(rf'(?<=[\d"mMn{HAN}])(?: ?[xX*×乘] ?)(?=[φ.]?\d)|(?<=[A-Za-z]) ?\* ?(?=\d)')
_CURRENT = re.compile(r"(?:(?<![A-Za-z])|(?<=[\d ][Vv]))\(?(AC|DC)\)?(?![A-Za-z])|([交直]流)", re.I)
_VOLTS_OR_AMPS = re.compile(r"\d ?[km]?(?:[VA](?:[AD]C)?(?![A-Z])|千?伏|毫?安)", re.I)
BARE_NUMBERS = re.compile(r"[-+±≤≥<>≈~×/\d. ]*\d")  # respelt numbers, with no unit and no word

# The words for each mark. Each mark's words are one group of the pattern that is built from them.
_WORDS_BEFORE_NUMBER = {
    "≤": "<=|=<|不大于|不超过|不高于|不多于|小于或?等于|最大|最高|最多|至多|maximum|max|up to"
    "|at most|not? (?:more|greater) than|less than or equal to",
    "≥": ">=|=>|不小于|不低于|不少于|大于或?等于|最小|最低|最少|至少|minimum|at least"
    "|(?<![\\d/])(?<!\\d )min|not? less than|greater than or equal to",
    "<": "小于|低于|少于|less than|below|under",
    ">": "大于|高于|多于|超过|(?:more|greater) than|above|over",
    "≈": "大?约为?|approximately|approx|about",
    "±": r"\+ ?/? ?-|正负",
    "-": "零下|负|minus",
}
_WORDS_AFTER_NUMBER = {
    "≤": "[及或]?以下|以内| ?\\(?max(?:imum)?\\.?\\)?| or (?:less|below)",
    "≥": "[及或]?以上| or (?:more|above)"
    "|(?:(?<=[^\\d/]) ?\\(|(?<=[^\\d/]) |(?<=%))min\\.?\\)?| minimum",
    "≈": "左右",
}
BOUND_IN_WORDS = "|".join(_WORDS_BEFORE_NUMBER[mark] for mark in "≤≥<>≈")  # in any letter case
_GROUPS_BEFORE = "|".join(f"({words})" for words in _WORDS_BEFORE_NUMBER.values())
_GROUPS_AFTER = "|".join(f"({words})" for words in _WORDS_AFTER_NUMBER.values())
_NUMBER_FOLLOWS = r"\.?:? ?(?=[-+±φ]?\.?\d|零下|负)"
_WORD_BEFORE = re.compile(rf"(?!(?<=[a-z])[a-z])(?:{_GROUPS_BEFORE}){_NUMBER_FOLLOWS}", re.I)
_WORD_AFTER = re.compile(f"(?:{_GROUPS_AFTER})$", re.I)
_MAY_HAVE_SUCH_WORD = re.compile(f"[=+{HAN}]|(?i:[a-z ]{{3}})")  # each has one of these

_DIGIT_OF_NUMERAL = dict(zip("一二三四五六七八九单两双", "123456789122", strict=True))
_NUMERAL = re.compile(f"[十{''.join(_DIGIT_OF_NUMERAL)}]")
_COUNT_IN_NUMERALS = re.compile(  # the 三 of "三相"
    "(?<![一二三四五六七八九十百千万\\d])([二三四五六七八九]?十)?([一二三四五六七八九单两双])?"
    "(?=[层芯相极孔线档挡级年天件只片路位轴类]|个月)"
)


def has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def is_bare(value: str) -> bool:
    """Say whether a value is only numbers, with no unit and no word."""
    return bool(BARE_NUMBERS.fullmatch(normalize_value(value)))


def normalize_value(value: str) -> str:
    return respell(tidy(value))


def tidy(text: str) -> str:
    """Undo full-width forms, look-alike marks and odd spacing. The meaning is left alone."""
    if not text.isascii() and (_ANY_LOOK_ALIKE.search(text) or not is_normalized("NFKC", text)):
        text = text.replace("——", "~")
        # NFKC would make "103" of "10³", and "11/2" of "1½".
        text = _BEFORE_EXPONENT.sub("^", text)
        text = _BEFORE_FRACTION.sub(" ", text)
        text = normalize("NFKC", text.translate(_TO_PLAIN_MARK)).translate(_TO_PLAIN_MARK)
    return " ".join(text.replace("''", '"').split())


def respell(text: str) -> str:
    """Rewrite tidy text in one spelling, so that "不大于55dB" and "55dB max" are both "≤55dB"."""
    if _NUMERAL.search(text):
        text = _COUNT_IN_NUMERALS.sub(_count_in_digits, text)
    if not has_digit(text):
        return text
    if "," in text:
        text = _CERTAIN_DECIMAL_COMMA.sub(lambda whole: re.sub("[. ]", "", whole[1]) + ".", text)
        text = _COMMA_THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)
        text = _DECIMAL_COMMA.sub(r"\1.", text)
    if " " in text:
        text = _SPACE_THOUSANDS.sub(lambda number: number[0].replace(" ", ""), text)
    if "(" in text:
        text = _BRACKETED.sub(lambda match: match[1] or match[2], text)
    text = _FILLER.sub("", text)
    text = _PER_OR_DEGREES.sub(lambda match: "/" if match[0] == "每" else "°", text)
    if _MAY_HAVE_SUCH_WORD.search(text):
        text = _words_to_marks(text)
    text = _RANGE.sub("~", text)
    text = _TIMES.sub("×", text)
    if _VOLTS_OR_AMPS.search(text):
        text = _move_current_to_end(text)
    return text


def _count_in_digits(count: re.Match[str]) -> str:
    tens, ones = count.groups()
    if not tens:
        return _DIGIT_OF_NUMERAL.get(ones, "")
    return _DIGIT_OF_NUMERAL.get(tens[0], "1") + _DIGIT_OF_NUMERAL.get(ones, "0")


def _words_to_marks(text: str) -> str:
    """Write a bound or a sign that is in words as a mark before its number."""
    for _ in range(2):  # a bound may stand before a sign
        text, replaced = _WORD_BEFORE.subn(lambda word: _mark_of(word, _WORDS_BEFORE_NUMBER), text)
        if not replaced:
            break
    if word := _WORD_AFTER.search(text):
        text = _mark_of(word, _WORDS_AFTER_NUMBER) + text[: word.start()]
    return text


def _mark_of(word: re.Match[str], words_by_mark: dict[str, str]) -> str:
    group_number = word.lastindex or 1
    return list(words_by_mark)[group_number - 1]


def _move_current_to_end(text: str) -> str:
    """Write "AC220V", "220VAC" and "交流220V" alike, as "220V;ac"."""
    currents = list(_CURRENT.finditer(text))
    if len(currents) != 1:
        return text
    [current] = currents
    before, after = text[: current.start()], text[current.end() :]
    if before.strip("≤≥±") and after:
        return text  # in the middle it may belong to one side only
    kind = "ac" if current[0].strip("()").upper() in ("AC", "交流") else "dc"
    return f"{(before + after).strip()};{kind}"


# Units

_PREFIXES = {
    "m": "milli", "c": "centi", "d": "deci", "k": "kilo", "μ": "micro", "n": "nano", "p": "pico",
    "h": "hecto", "M": "mega", "G": "giga", "T": "tera",
}  # fmt: skip
# Each symbol's name in Pint, and the prefixes that trade uses with it. A symbol in the wrong case,
# such as "20MA", is the first here that has its letters; "5MW" and "5mW" are both here, and differ.
_PREFIXED_UNITS = {
    "m": ("meter", "mcdkμn"), "g": ("gram", "kmμ"), "L": ("liter", "mμ"), "s": ("second", "mμn"),
    "V": ("volt", "kmμM"), "A": ("ampere", "mkμn"), "W": ("watt", "kmMGμ"), "Ω": ("ohm", "kmMGμ"),
    "Hz": ("hertz", "kMGm"), "Pa": ("pascal", "kMGhm"), "bar": ("bar", "m"), "N": ("newton", "kmM"),
    "F": ("farad", "μnpm"), "Ah": ("ampere_hour", "m"), "Wh": ("watt_hour", "kmMG"),
    "J": ("joule", "kmM"), "VA": ("apparent", "kMm"), "var": ("reactive", "kM"),
    "B": ("byte", "kMGT"), "b": ("bit", "kMG"), "bps": ("bit / second", "kMG"),
    "Bps": ("byte / second", "kMG"), "bit": ("bit", "kMG"), "mol": ("mole", "m"),
}  # fmt: skip
_UNPREFIXED_UNITS = {
    "t": "metric_ton", "h": "hour", "min": "minute", "d": "day", "in": "inch", "ft": "foot",
    "lb": "pound", "oz": "ounce", "psi": "psi", "kgf": "kilogram_force", "hp": "horsepower",
    "°C": "degC", "°F": "degF", "K": "kelvin", "°": "degree", "r": "lap", "rpm": "lap / minute",
    "%": "share", "‰": "0.1 * share", "ppm": "0.0001 * share", "lm": "lumen", "lx": "lux",
    "lpm": "liter / minute", "cc": "milliliter", "Nm": "newton * meter", "mH": "millihenry",
    "μH": "microhenry", "nH": "nanohenry", "mS": "millisiemens", "μS": "microsiemens",
    "Kb": "kilobit", "year": "year", "month": "month", "week": "week", "斤": "500 * gram",
}  # fmt: skip
_UNIT_WORDS = {
    "mm": "毫米 millimeter millimetre", "cm": "厘米 公分 centimeter centimetre", "dm": "分米",
    "m": "米 公尺 meter metre", "km": "千米 公里 kilometer kilometre", "μm": "微米 micron",
    "nm": "纳米", "in": '英寸 inch inches "', "ft": "英尺 foot feet", "g": "克 gram",
    "kg": "千克 公斤 kilogram kgs", "mg": "毫克", "μg": "微克", "kJ": "千焦",
    "t": "吨 公吨 ton tonne", "lb": "磅 pound lbs",
    "oz": "盎司 ounce", "L": "升 公升 liter litre", "mL": "毫升 milliliter millilitre",
    "V": "伏 伏特 volt", "kV": "千伏 kilovolt", "mV": "毫伏", "A": "安 安培 amp ampere",
    "mA": "毫安 milliamp", "kA": "千安", "μA": "微安", "W": "瓦 瓦特 watt", "kW": "千瓦 kilowatt",
    "mW": "毫瓦", "MW": "兆瓦", "Ω": "欧 欧姆 ohm", "kΩ": "千欧 千欧姆", "mΩ": "毫欧",
    "MΩ": "兆欧 兆欧姆 megohm", "Hz": "赫 赫兹 hertz", "kHz": "千赫 千赫兹",
    "MHz": "兆赫 兆赫兹", "Pa": "帕 帕斯卡", "kPa": "千帕", "MPa": "兆帕", "bar": "巴",
    "N": "牛 牛顿 newton", "kN": "千牛", "Nm": "牛米", "μF": "微法", "pF": "皮法", "nF": "纳法",
    "Ah": "安时", "mAh": "毫安时", "kWh": "千瓦时", "kVA": "千伏安", "VA": "伏安", "J": "焦 焦耳",
    "s": "秒 秒钟 sec second", "ms": "毫秒", "min": "分钟 minute", "h": "小时 hr hrs hour",
    "d": "天 day", "week": "周 week", "month": "个月 month", "year": "年 yr yrs year",
    "°C": "摄氏度 degC", "°F": "华氏度 degF", "°": "度 deg degree", "r": "转 rev", "hp": "马力",
    "lm": "流明 lumen", "lx": "勒克斯 lux", "%": "percent", "dB": "分贝", "斤": "斤",
    "m2": "平方米 平米 sqm", "cm2": "平方厘米", "mm2": "平方毫米", "m3": "立方米 立方",
    "cm3": "立方厘米",
}  # fmt: skip
_WORDS_AFTER_SLASH = {"分": "min", "时": "h"}  # only there, since 4分 is a pipe size
_SYMBOL_OF = {word: symbol for symbol, words in _UNIT_WORDS.items() for word in words.split()}
_CHINESE_WORDS = [word for word in _SYMBOL_OF if not word.isascii()]
_ANY_CHINESE_WORD = "|".join(sorted(_CHINESE_WORDS, key=len, reverse=True))
CHINESE_UNIT = re.compile(rf"(?<=\d)(?:{_ANY_CHINESE_WORD})")
# An atom is one symbol or word, and a unit is atoms that are divided or multiplied: "kg/m3".
_ATOM = rf'(?:[cmkdμ]?m|CM|MM|M|in|ft)\^?[23](?![\d.])|°?[A-Za-zμΩ]+|[°%‰"]|{_ANY_CHINESE_WORD}'
UNIT = rf"(?:{_ATOM})(?: ?/ ?(?:{_ATOM}|分|时)|[·.*](?:{_ATOM}))*"
_MAX_ATOMS = 4
_UNIT_IN_NAME = re.compile(rf"(?:[(\[]\s*(?:单位:?)?({UNIT})\s*[)\]]|(?<=[{HAN}])/([^{HAN}]+))$")


class Unit(NamedTuple):
    """A unit's conversion: a number of it is `number * scale + offset` of the unit `base`."""

    scale: float
    offset: float
    base: str


class NameAndUnit(NamedTuple):
    """A property's name, split from the unit that was written in it, as in "Weight (kg)"."""

    name: str
    unit: str


def unit_in_name(name: str) -> NameAndUnit:
    """Split a name such as "功率(kW)" into "功率" and "kW". Most names have the unit ""."""
    name = tidy(name)
    if found := _UNIT_IN_NAME.search(name):
        unit = found[1] or found[2]
        if is_unit(unit) or unit.lower() in ("db", "pcs"):
            return NameAndUnit(name[: found.start()].strip(), unit)
    return NameAndUnit(name, "")


def symbol_of(chinese: str) -> str:
    """Return the symbol of a unit that `CHINESE_UNIT` matched."""
    return _SYMBOL_OF[chinese]


def is_unit(text: str) -> bool:
    """Say whether a whole text is a unit that can be converted."""
    return bool(re.fullmatch(UNIT, text) and find_unit(text))


def is_unit_word(word: str) -> bool:
    """Say whether an English word is a unit, even one that is not converted, such as "gallons"."""
    return word.isascii() and bool(find_unit(word) or word.lower() in _pint_registry())


@lru_cache(4096)
def find_unit(text: str) -> Unit | None:
    """Look up a text that `UNIT` matched. A count such as "pcs", or any other word, gives None."""
    parts = re.split(r" ?([/·.*]) ?", re.sub("V[·.]A", "VA", text))
    atoms, operators = parts[::2], parts[1::2]
    names = [_pint_name(_WORDS_AFTER_SLASH.get(atom, atom)) for atom in atoms]
    if None in names or len(names) > _MAX_ATOMS:
        return None
    registry = _pint_registry()
    if names in (["degC"], ["degF"]):
        zero_in_kelvin = registry.Quantity(0, names[0]).to("kelvin").magnitude
        return Unit(1.0 if names == ["degC"] else 5 / 9, zero_in_kelvin, "kelvin")

    formula = f"({names[0]})"
    for operator, name in zip(operators, names[1:], strict=True):
        formula += f"/({name})" if operator == "/" else f"*({name})"
    formula = formula.replace("degC", "kelvin").replace("degF", "degR")  # here they are steps
    quantity = registry.parse_expression(formula).to_base_units()
    base = str(quantity.units)
    # Physics equates some units that no buyer would: N·m is not J, nor is mg/kg mL/m3.
    if re.search("newton|force", formula) and quantity.check("[energy]"):
        base = "torque"
    elif "/" in operators and quantity.dimensionality.keys() <= {"[length]"}:
        base += f" from {registry.parse_expression(str(names[0])).to_base_units().units}"
    return Unit(float(quantity.magnitude), 0.0, base)


def _pint_name(atom: str) -> str | None:
    by_symbol, by_lower_case_symbol = _pint_names()
    if ohms := re.fullmatch("([kKmM])(?i:ohms?)", atom):
        atom = ohms[1] + "Ω"
    if atom not in by_symbol:
        atom = _symbol_if_word(atom)
    if atom[-1] in "23" and (length := _pint_name(atom[:-1].rstrip("^"))):
        return f"({length}) ** {atom[-1]}"
    atom = re.sub("^[uU](?=.)", "μ", atom)
    if atom in by_symbol:
        return by_symbol[atom]
    if atom[0] == "K" and f"k{atom[1:]}" in by_symbol:  # "KBps" keeps its bytes
        return by_symbol[f"k{atom[1:]}"]
    if atom in ("Mw", "Mv", "Mj"):  # these keep their mega
        return by_symbol[atom.upper()]
    return by_lower_case_symbol.get(atom.lower())


def _symbol_if_word(atom: str) -> str:
    word = atom if atom in _SYMBOL_OF else atom.lower()
    if word not in _SYMBOL_OF and len(word) > 3:
        word = word[:-1]  # it may be a plural
    return _SYMBOL_OF.get(word, atom)


@cache
def _pint_names() -> tuple[dict[str, str], dict[str, str]]:
    """Return Pint's name of each unit by its symbol, and by its symbol in lower case."""
    names = {}
    for symbol, (name, prefixes) in _PREFIXED_UNITS.items():
        names[symbol] = name
        names |= {prefix + symbol: _PREFIXES[prefix] + name for prefix in prefixes}
    names |= _UNPREFIXED_UNITS
    del names["b"]  # "2b" is a finish, spelt like "2B"
    return names, {symbol.lower(): name for symbol, name in reversed(names.items())}


@cache
def _pint_registry() -> Any:
    import pint

    # Loaded this way, its thousand units are resolved when they are used, and not all at once.
    registry: Any = pint.UnitRegistry(None)
    registry.load_definitions(str(files("pint") / "default_en.txt"))
    registry.default_system = "mks"
    # These get dimensions of their own, or 1kVA would be 1kW and 50% would be 0.5.
    for name in ("apparent", "reactive", "share", "lap"):
        registry.define(f"{name} = [{name}]")
    return registry


# Lists

SEPARATOR = re.compile("[,，、;；\n]")
_LIST_ITEM = re.compile(
    r"""(?:
        [^\d(（,，、;；\n]+                                       # a run that starts none of these
      | (?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,*\d)       # 12,000
      | (?<![\w.,/-])\d+,\d{1,2}(?=\ ?[A-Za-z%°℃])(?!\w*,\d)    # 1,5 kW
      | (?<![\w.,/])(?:0|\d{1,3}(?:[. ]\d{3})+),\d+(?!\d*,\d)    # 0,125 and 1.250,5
      | [(（][^()（）]{0,200}[)）]                                # (304,316)
      | ,(?=\ ?(?i:ltd|inc|llc)\b)                              # Acme Co., Ltd
      | [^,，、;；\n]
    )+""",
    re.VERBOSE,
)
_NUMBER_AND_UNIT = re.compile(r"[-+]?[\d.]+(?P<suffix> ?(?P<unit>[^\d\s.].*))")
_ONE_NUMBER_OR_TWO = re.compile(r"[-+±≤≥<>]?\d[\d.\s]*(?<=\d),(\d\d?|\d{4,})|-?0,\d+")  # "1,5"
_NO_BREAK_THOUSANDS = re.compile(r"(?<=\d)[\u00a0\u202f](?=\d{3}(?!\d))")


def split_values(text: str) -> list[str]:
    """Split at commas and their kin, but not inside a number, brackets or a company's name."""
    pieces = _LIST_ITEM.findall(text) if SEPARATOR.search(text) else [text]
    return [piece for piece in map(str.strip, pieces) if piece]


def with_shared_unit(pieces: list[str]) -> list[str]:
    """Give each bare number in a list the unit of its last piece, as in "6, 10, 16A"."""
    last = _NUMBER_AND_UNIT.fullmatch(pieces[-1]) if len(pieces) > 1 else None
    if not last or last["unit"] == "L":  # "304, 316L" are steels, not litres
        return pieces
    if not is_unit(last["unit"]) or not all(map(is_bare, pieces[:-1])):
        return pieces
    return [piece + last["suffix"] for piece in pieces[:-1]] + pieces[-1:]


def split_typed_values(cell: str) -> list[str]:
    """Split what a person typed in a cell. Raises `ValueError` where that would be a guess."""
    cell = _NO_BREAK_THOUSANDS.sub("", cell)
    if _ONE_NUMBER_OR_TWO.fullmatch(cell):
        raise ValueError(
            f"{cell!r} may be one number or two: write a decimal point, or a semicolon"
        )
    return with_shared_unit(split_values(cell))
