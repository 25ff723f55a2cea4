"""Units as catalogues print them. Pint converts; which symbol is meant is settled here.

Pint's own parser would take the M of "5M" for molar and "5KG" for nothing at all.
"""

import re
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, NamedTuple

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
