"""Bring the many ways to write a sign, a bound, a range or a size down to one each."""

import re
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
