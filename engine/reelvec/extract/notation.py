"""Bring the many ways to write a sign, a bound, a range or a size down to one each."""

import re
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, NamedTuple
from unicodedata import is_normalized, normalize

HAN = "\u3400-\u9fff"
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,*\d)")
_DECIMAL_COMMA = re.compile(r"^([-+±≤≥<>]?\d+),(?=\d{1,2} ?[A-Za-z%°][^,]*$)")
_SPACED = re.compile(r"^[-+±≤≥<>]?[1-9]\d{0,2}(?: \d{3})+(?= [A-Za-z])")  # "1 200 mm"
_MARKS = str.maketrans(
    dict.fromkeys("−–—‐‑﹣", "-") | dict.fromkeys("〜∼", "~") | dict.fromkeys("ΦØø∅⌀ϕФф", "φ")
    | dict.fromkeys("≦⩽", "≤") | dict.fromkeys("≧⩾", "≥") | dict.fromkeys("✕✖╳", "×")
    | dict.fromkeys("“”″", '"') | dict.fromkeys("•∙⋅・", "·") | {"⁄": "/", "º": "°", "˚": "°"}
)  # fmt: skip
_ANY_MARK = re.compile(f"[{''.join(map(chr, _MARKS))}]")
# NFKC would make "103" of "10³", and "11/2" of "1½".
_POWER, _HALF = re.compile(r"(?<=\d)(?=[⁰¹²³⁴-⁹⁻])"), re.compile(r"(?<=\d)(?=[¼-¾⅛-⅞])")
_AHEAD = r"\.?:? ?(?=[-+±φ]?\.?\d|零下|负)"
_BEFORE = {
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
_AFTER = {
    "≤": "[及或]?以下|以内| ?\\(?max(?:imum)?\\.?\\)?| or (?:less|below)",
    "≥": "[及或]?以上| or (?:more|above)"
    "|(?:(?<=[^\\d/]) ?\\(|(?<=[^\\d/]) |(?<=%))min\\.?\\)?| minimum",
    "≈": "左右",
}
_MAY_BE_BOUND = re.compile(f"[=+{HAN}]|(?i:[a-z ]{{3}})")  # every wording above has one of these
_PREFIX = re.compile(
    rf"(?!(?<=[a-z])[a-z])(?:{'|'.join(f'({words})' for words in _BEFORE.values())}){_AHEAD}", re.I
)
_SUFFIX = re.compile("(?:" + "|".join(f"({words})" for words in _AFTER.values()) + ")$", re.I)
_RANGE = re.compile(r" ?(?:至|到|\bto\b|\.\.\.?|~+) ?(?=[-+]?\.?\d)", re.I)
_TIMES = re.compile(rf'(?<=[\d"mMn{HAN}])(?: ?[xX*×乘] ?)(?=[φ.]?\d)|(?<=[A-Za-z]) ?\* ?(?=\d)')
_CURRENT = re.compile(r"(?:(?<![A-Za-z])|(?<=[\d ][Vv]))\(?(AC|DC)\)?(?![A-Za-z])|([交直]流)", re.I)
_VOLTS_OR_AMPS = re.compile(r"\d ?[km]?(?:[VA](?:[AD]C)?(?![A-Z])|千?伏|毫?安)", re.I)
_FILLER = re.compile(r"^(?:from|从) ?(?=[-+\d])|之间$|(?<=%) ?RH|(?<=V)([AD]C)(?=[-~]\d+V\1$)")
_BRACKETED = re.compile(r"^\(([-+±\d.~× ]+)\)(?=[^\d(])|(?<=[\d/])\(([A-Za-z°%μΩ·/]{1,6})\)$")
_LOOSE_UNIT = re.compile(r"(?<=[转米升克])每|(?:° |\bdeg\.? )(?=[CF]\b)")
_DIGITS = dict(zip("一二三四五六七八九单两双", "123456789122", strict=True))
_NUMERAL = re.compile(f"[十{''.join(_DIGITS)}]")
_COUNT = re.compile(
    "(?<![一二三四五六七八九十百千万\\d])([二三四五六七八九]?十)?([一二三四五六七八九单两双])?"
    "(?=[层芯相极孔线档挡级年天件只片路位轴类]|个月)"
)


def tidy(text: str) -> str:
    """Undo full-width forms, look-alike marks and spacing. The meaning is left alone."""
    if not text.isascii() and (_ANY_MARK.search(text) or not is_normalized("NFKC", text)):
        text = _HALF.sub(" ", _POWER.sub("^", text.replace("——", "~"))).translate(_MARKS)
        text = normalize("NFKC", text).translate(_MARKS)
    return " ".join(text.replace("''", '"').split())


def respell(text: str) -> str:
    """Rewrite tidy text, so that "不大于55dB" and "55dB max" are both "≤55dB"."""
    text = _COUNT.sub(_count, text) if _NUMERAL.search(text) else text
    if not any(map(str.isdigit, text)):
        return text
    if "," in text:
        text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)
        text = _DECIMAL_COMMA.sub(r"\1.", text)
    if " " in text:
        text = _SPACED.sub(lambda number: number[0].replace(" ", ""), text)
    if "(" in text:
        text = _BRACKETED.sub(lambda match: match[1] or match[2], text)
    text = _FILLER.sub("", text)
    text = _LOOSE_UNIT.sub(lambda match: "/" if match[0] == "每" else "°", text)
    text = _bounds_as_marks(text) if _MAY_BE_BOUND.search(text) else text
    text = _TIMES.sub("×", _RANGE.sub("~", text))
    currents = list(_CURRENT.finditer(text)) if _VOLTS_OR_AMPS.search(text) else []
    if len(currents) == 1:  # "AC220V", "220VAC", "交流220V"
        [found_at] = currents
        if text[: found_at.start()].strip("≤≥±") and found_at.end() < len(text):
            return text  # in the middle it may belong to one side only
        kind = "ac" if found_at[0].strip("()").upper() in ("AC", "交流") else "dc"
        text = f"{text[: found_at.start()]}{text[found_at.end() :]}".strip() + f";{kind}"
    return text


def _bounds_as_marks(text: str) -> str:
    for _ in range(2):  # a bound may stand before a sign
        text, found = _PREFIX.subn(lambda word: list(_BEFORE)[(word.lastindex or 1) - 1], text)
        if not found:
            break
    if bound := _SUFFIX.search(text):
        text = list(_AFTER)[(bound.lastindex or 1) - 1] + text[: bound.start()]
    return text


def _count(match: re.Match[str]) -> str:
    tens, ones = match.groups()
    if not tens:
        return _DIGITS.get(ones, "")
    return _DIGITS.get(tens[0], "1") + _DIGITS.get(ones, "0")


# MERGED: Units as catalogues print them. Pint converts; which symbol is meant is settled here.
# MERGED:
# MERGED: Pint's own parser would take the M of "5M" for molar and "5KG" for nothing at all.
# MERGED:

# Symbol to Pint's name, with the prefixes that trade uses. A symbol in the wrong case, such as
# "20MA", is the first here that has its letters; "5MW" and "5mW" are both here, and so differ.
_PREFIXED = {
    "m": ("meter", "mcdkμn"), "g": ("gram", "kmμ"), "L": ("liter", "mμ"), "s": ("second", "mμn"),
    "V": ("volt", "kmμM"), "A": ("ampere", "mkμn"), "W": ("watt", "kmMGμ"), "Ω": ("ohm", "kmMGμ"),
    "Hz": ("hertz", "kMGm"), "Pa": ("pascal", "kMGhm"), "bar": ("bar", "m"), "N": ("newton", "kmM"),
    "F": ("farad", "μnpm"), "Ah": ("ampere_hour", "m"), "Wh": ("watt_hour", "kmMG"),
    "J": ("joule", "kmM"), "VA": ("apparent", "kMm"), "var": ("reactive", "kM"),
    "B": ("byte", "kMGT"), "b": ("bit", "kMG"), "bps": ("bit / second", "kMG"),
    "Bps": ("byte / second", "kMG"), "bit": ("bit", "kMG"), "mol": ("mole", "m"),
}  # fmt: skip
_PLAIN = {
    "t": "metric_ton", "h": "hour", "min": "minute", "d": "day", "in": "inch", "ft": "foot",
    "lb": "pound", "oz": "ounce", "psi": "psi", "kgf": "kilogram_force", "hp": "horsepower",
    "°C": "degC", "°F": "degF", "K": "kelvin", "°": "degree", "r": "lap", "rpm": "lap / minute",
    "%": "share", "‰": "0.1 * share", "ppm": "0.0001 * share", "lm": "lumen", "lx": "lux",
    "lpm": "liter / minute",
    "cc": "milliliter", "Nm": "newton * meter", "mH": "millihenry", "μH": "microhenry",
    "nH": "nanohenry", "mS": "millisiemens", "μS": "microsiemens", "Kb": "kilobit",
    "year": "year", "month": "month", "week": "week", "斤": "500 * gram",
}  # fmt: skip
_SPELLINGS = {
    "mm": "毫米 millimeter millimetre", "cm": "厘米 公分 centimeter centimetre", "dm": "分米",
    "m": "米 公尺 meter metre", "km": "千米 公里 kilometer kilometre", "μm": "微米 micron",
    "nm": "纳米", "in": '英寸 inch inches "', "ft": "英尺 foot feet", "g": "克 gram",
    "kg": "千克 公斤 kilogram kgs", "mg": "毫克", "t": "吨 公吨 ton tonne", "lb": "磅 pound lbs",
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
    "°C": "摄氏度 degC",
    "°F": "华氏度 degF", "°": "度 deg degree", "r": "转 rev", "hp": "马力", "lm": "流明 lumen",
    "lx": "勒克斯 lux", "%": "percent", "dB": "分贝", "斤": "斤",
    "m2": "平方米 平米 sqm", "cm2": "平方厘米", "mm2": "平方毫米", "m3": "立方米 立方",
    "cm3": "立方厘米",
}  # fmt: skip
_DIVISORS = {"分": "min", "时": "h"}  # only after a slash: 4分 is a pipe size
_SYMBOL_OF = {word: symbol for symbol, words in _SPELLINGS.items() for word in words.split()}
_CHINESE = "|".join(sorted((w for w in _SYMBOL_OF if not w.isascii()), key=len, reverse=True))
CHINESE_UNIT = re.compile(rf"(?<=\d)(?:{_CHINESE})")
_ATOM = rf'(?:[cmkdμ]?m|CM|MM|M|in|ft)\^?[23](?![\d.])|°?[A-Za-zμΩ]+|[°%‰"]|{_CHINESE}'
UNIT = rf"(?:{_ATOM})(?: ?/ ?(?:{_ATOM}|分|时)|[·.*](?:{_ATOM}))*"


class Unit(NamedTuple):
    """A number of this unit is `number * scale + offset` of `base`."""

    scale: float
    offset: float
    base: str


def symbol_of(chinese: str) -> str:
    return _SYMBOL_OF[chinese]


def names_a_unit(word: str) -> bool:
    """Also for units that are not converted here, such as "gallons"."""
    return word.isascii() and bool(find_unit(word) or word.lower() in _registry())


@lru_cache(4096)
def find_unit(text: str) -> Unit | None:
    """Look up what `UNIT` matched. None for counts such as "pcs", and for what is no unit."""
    parts = re.split(r" ?([/·.*]) ?", re.sub("V[·.]A", "VA", text))
    names = [_pint_name(_DIVISORS.get(atom, atom)) for atom in parts[::2]]
    if None in names or len(names) > 4:
        return None
    registry = _registry()
    if len(names) == 1 and names[0] in ("degC", "degF"):
        zero, one = (registry.Quantity(n, names[0]).to("kelvin").magnitude for n in (0, 1))
        return Unit(round(one - zero, 12) if names[0] == "degC" else 5 / 9, zero, "kelvin")
    marks = ["", *("/" if mark == "/" else "*" for mark in parts[1::2])]
    formula = "".join(f"{mark}({name})" for mark, name in zip(marks, names, strict=True))
    unit = registry.parse_expression(formula.replace("degC", "kelvin").replace("degF", "degR"))
    base = unit.to_base_units()
    kind = str(base.units)
    # Units that physics equates, and no buyer would.
    if re.search("newton|force", formula) and base.check("[energy]"):
        kind = "torque"
    elif "/" in marks and base.dimensionality.keys() <= {"[length]"}:  # mg/kg is not mL/m3
        kind += f" from {registry.parse_expression(str(names[0])).to_base_units().units}"
    return Unit(float(base.magnitude), 0.0, kind)


def _pint_name(atom: str) -> str | None:
    exact, folded = _symbols()
    if ohms := re.fullmatch("([kKmM])(?i:ohms?)", atom):
        atom = ohms[1] + "Ω"
    word = atom if atom in _SYMBOL_OF else atom.lower()
    if atom not in exact:
        atom = _SYMBOL_OF.get(word) or (len(word) > 3 and _SYMBOL_OF.get(word[:-1])) or atom
    if atom[-1] in "23" and (length := _pint_name(atom[:-1].rstrip("^"))):
        return f"({length}) ** {atom[-1]}"
    atom = re.sub("^[uU](?=.)", "μ", atom)
    # "KBps" keeps its bytes, and "Mw" its mega.
    near = "k" + atom[1:] if atom[0] == "K" else atom.upper() if atom in ("Mw", "Mv", "Mj") else ""
    return exact.get(atom) or exact.get(near) or folded.get(atom.lower())


@cache
def _symbols() -> tuple[dict[str, str], dict[str, str]]:
    prefixes = {"m": "milli", "c": "centi", "d": "deci", "k": "kilo", "μ": "micro", "n": "nano"}
    prefixes |= {"p": "pico", "h": "hecto", "M": "mega", "G": "giga", "T": "tera"}
    exact = {}
    for symbol, (name, used) in _PREFIXED.items():
        exact[symbol] = name
        exact |= {prefix + symbol: prefixes[prefix] + name for prefix in used}
    exact |= _PLAIN
    del exact["b"]  # "2b" is a finish, spelt like "2B"
    folded = {symbol.lower(): name for symbol, name in reversed(exact.items())}
    return exact, folded


@cache
def _registry() -> Any:
    import pint

    # Loaded this way, its thousand units are resolved when they are used, and not all at once.
    registry: Any = pint.UnitRegistry(None)
    registry.load_definitions(str(files("pint") / "default_en.txt"))
    registry.default_system = "mks"
    # Kinds of their own, or 1kVA would be 1kW and 50% would be 0.5.
    for name in ("apparent", "reactive", "share", "lap"):
        registry.define(f"{name} = [{name}]")
    return registry


_BARE = re.compile(r"[-+±≤≥<>≈~×/\d. ]*\d")


def is_unit(text: str) -> bool:
    return bool(re.fullmatch(UNIT, text) and find_unit(text))


def is_bare(value: str) -> bool:
    """Say whether a value is numbers with no unit and no word."""
    return bool(_BARE.fullmatch(respell(tidy(value))))


# MERGED: Tell a list of values from one value with a comma in it.

SEPARATOR = re.compile("[,，、;；\n]")
_NUMBER_AND_UNIT = re.compile(r"[-+]?[\d.]+( ?([^\d\s.].*))")
_ONE_OR_TWO = re.compile(r"[-+±≤≥<>]?\d[\d.\s]*(?<=\d),(\d\d?|\d{4,})|-?0,\d+")
_THOUSANDS_SPACE = re.compile(r"(?<=\d)[\u00a0\u202f](?=\d{3}(?!\d))")
_PIECE = re.compile(
    r"""(?:
        [^\d(（,，、;；\n]+                                       # a run that starts none of these
      | (?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,*\d)       # 12,000
      | (?<![\w.,/-])\d+,\d{1,2}(?=\ ?[A-Za-z%°℃])(?!\w*,\d)          # 1,5 kW
      | [(（][^()（）]{0,200}[)）]
      | ,(?=\ ?(?i:ltd|inc|llc)\b)
      | [^,，、;；\n]
    )+""",
    re.VERBOSE,
)


def split_values(text: str) -> list[str]:
    """Split at commas and their kin, but not inside a number, brackets or a company's name."""
    if not SEPARATOR.search(text):
        return [text] if (text := text.strip()) else []
    return [piece for piece in map(str.strip, _PIECE.findall(text)) if piece]


def typed_values(cell: str) -> list[str]:
    """Split what a person put in a cell. Raises `ValueError` where that would be a guess."""
    cell = _THOUSANDS_SPACE.sub("", cell)
    if _ONE_OR_TWO.fullmatch(cell):
        raise ValueError(
            f"{cell!r} may be one number or two: write a decimal point, or a semicolon"
        )
    return with_shared_unit(split_values(cell))


def with_shared_unit(pieces: list[str]) -> list[str]:
    """In "6, 10, 16A" the last unit is that of all three. In "304, 316L" there is none."""
    last = _NUMBER_AND_UNIT.fullmatch(pieces[-1]) if len(pieces) > 1 else None
    if not last or last[2] == "L" or not is_unit(last[2]) or not all(map(is_bare, pieces[:-1])):
        return pieces
    return [piece + last[1] for piece in pieces[:-1]] + pieces[-1:]
