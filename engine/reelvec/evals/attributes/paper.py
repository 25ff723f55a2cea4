"""The value matching that the paper describes, which is not what its code does."""

import re
import unicodedata
from functools import lru_cache

from rapidfuzz.distance import LCSseq

from reelvec.evals.attributes.official import Judge
from reelvec.evals.attributes.pairing import without_identical
from reelvec.extract.notation import CHINESE_UNIT, symbol_of

_ZEROS, _MARKS = re.compile(r"(\.\d*[1-9])0+(?!\d)|(?<=\d)\.0+(?!\d)"), re.compile(r"[\W_]+")


def paper_matches(name: str, pieces: list[str], values: list[str], judge: Judge | None) -> int:
    """Pair greedily, one to one: equal values, then a character F1 above 0.6, then the judge."""
    rest, left = without_identical(pieces, values)
    if not (left and rest):
        return len(values) - len(left)
    for pairs_off in (_equal, _overlapping):
        for piece in list(rest):
            if left and (value := pairs_off(piece, left)) is not None:
                left.remove(value)
                rest.remove(piece)
    for piece in rest if judge and left else ():
        assert judge
        if hits := [value for value in judge(name, piece, values) or () if value in left]:
            left.remove(hits[0])
    return len(values) - len(left)


def _equal(piece: str, values: list[str]) -> str | None:
    normed, others = _norm(piece), list(map(_norm, values))
    return values[others.index(normed)] if normed and normed in others else None


def _overlapping(piece: str, values: list[str]) -> str | None:
    """The longest common subsequence of two sorted texts is what their bags of characters share."""
    mine, best, score = _bag(piece), None, 0.6
    for value in values:
        theirs = _bag(value)
        f1 = 2 * LCSseq.similarity(mine, theirs) / (len(mine) + len(theirs) or 1)
        if f1 > score:
            best, score = value, f1
    return best


@lru_cache(1 << 17)
def _norm(text: str) -> str:
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text)
        text = CHINESE_UNIT.sub(lambda unit: symbol_of(unit[0]), text)
    if "." in text:
        text = _ZEROS.sub(lambda zeros: zeros[1] or "", text)
    return _MARKS.sub("", text.casefold())


@lru_cache(1 << 17)
def _bag(text: str) -> str:
    return "".join(sorted(_norm(text)))
