"""Where case changes a value. Elsewhere it is a matter of taste: 5KG is 5kg."""

import re
from typing import NamedTuple
from unicodedata import normalize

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
