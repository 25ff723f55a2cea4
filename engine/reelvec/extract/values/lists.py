"""Tell a list of values from one value with a comma in it."""

import re

from reelvec.extract.values.meaning import is_bare, is_unit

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
