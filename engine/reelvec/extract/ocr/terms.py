"""The meaning of a label, as the glossary's terms: a noun, and the qualifiers that narrow it.

"Max. working temp", "最高工作温度" and "Temperature (operating, max)" are all the noun temperature
with the qualifiers maximum and operating. A word that the glossary lacks is a term of its own.
"""

import re
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files
from itertools import permutations
from typing import NamedTuple

from rapidfuzz import process
from rapidfuzz.distance import OSA
from Stemmer import Stemmer

from reelvec.extract.notation import HAN, tidy
from reelvec.extract.ocr.figures import dimension_of

_WORD = re.compile(rf"[{HAN}]|[^\W\d_{HAN}]+|\d+")
_DOT_IN_INITIALS = re.compile(r"(?<=\b[a-z])\.(?=[a-z]\b)")
_TEST_CONDITION = re.compile(r"(?:@|\s(?i:at|for|with|to)\s).*\d.*|\([^()]*=[^()]*\)")
_ASIDE = re.compile(r"[(\[][^)\]]*[)\]]?|(?:[,@]|\s(?i:at|for|with|from|when)\s).*")
_OWNER = re.compile(r"(?i)(?<!number)(?<!no\.)(?<!no)(?<!field)(?<!angle)(?<!degree) of (?!origin)")
_MAX_PHRASE_WORDS = 6
_MIN_MISSPELT_LETTERS = 6


class Terms(NamedTuple):
    """What a label means. `asides` are the terms in its brackets, or in a condition after it."""

    noun: str
    qualifiers: frozenset[str]
    asides: frozenset[str]

    @property
    def all(self) -> frozenset[str]:
        return self.qualifiers | self.asides | {self.noun}


@dataclass(frozen=True)
class Glossary:
    """The contents of glossary.toml, which explains them."""

    terms_by_spelling: dict[tuple[str, ...], tuple[str, ...]]
    words: frozenset[str]  # of all spellings
    words_by_stem: dict[str, str]
    long_words: list[str]
    nouns: frozenset[str]
    qualifiers: frozenset[str]
    dimensions: dict[str, tuple[str, ...]]  # of each noun that is measured, the usual first
    never_measured: frozenset[str]
    parts: frozenset[str]
    neutral: frozenset[str]
    mild: frozenset[str]
    telling: frozenset[str]
    opposites: frozenset[tuple[str, str]]
    kin: frozenset[tuple[str, str]]
    letters: dict[str, str]
    noun_by_dimension: dict[str, str]
    patterns: dict[str, re.Pattern[str]]


@cache
def glossary() -> Glossary:
    file = tomllib.loads((files(__package__) / "glossary.toml").read_text("utf-8"))
    nouns = file["nouns"] | {noun: spellings for noun, (_, spellings) in file["measures"].items()}
    by_spelling: dict[tuple[str, ...], tuple[str, ...]] = {}
    for term, spellings in (file["qualifiers"] | nouns).items():
        by_spelling |= {_words(spelling): (term,) for spelling in (term, *_listed(spellings))}
    for terms, spellings in file["phrases"].items():
        by_spelling |= {_words(spelling): _listed(terms) for spelling in _listed(spellings)}
    words = {word for spelling in by_spelling for word in spelling}
    return Glossary(
        terms_by_spelling=by_spelling,
        words=frozenset(words),
        words_by_stem={_stem(word): word for word in sorted(words, reverse=True) if word.isascii()},
        long_words=sorted(word for word in words if len(word) >= _MIN_MISSPELT_LETTERS),
        nouns=frozenset(nouns),
        qualifiers=frozenset(file["qualifiers"]),
        dimensions={
            noun: tuple(map(dimension_of, units.split()))
            for noun, (units, _) in file["measures"].items()
        },
        never_measured=frozenset(_listed(file["never_measured"])),
        parts=frozenset(_listed(file["parts"])),
        neutral=frozenset(_listed(file["neutral"])),
        mild=frozenset(_listed(file["mild"])),
        telling=frozenset(_listed(file["telling"])),
        opposites=_pairs_within(file["opposites"]),
        kin=_pairs_within(file["kin"]),
        letters=file["letters"],
        noun_by_dimension={
            dimension_of(unit): noun for unit, noun in file["unlabelled_units"].items()
        },
        patterns={noun: re.compile(text) for noun, text in file["unlabelled_patterns"].items()},
    )


def _listed(text: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in text.split(",") if item.strip())


def _pairs_within(groups: Iterable[str]) -> frozenset[tuple[str, str]]:
    return frozenset(pair for group in groups for pair in permutations(_listed(group), 2))


def _words(text: str) -> tuple[str, ...]:
    """Return a text's words in lower case and the singular. Each Chinese character is one."""
    text = _DOT_IN_INITIALS.sub("", text.casefold().replace("'s", "").replace("# of", "number of"))
    words = _WORD.findall(text)
    return tuple(re.sub(r"(?<=\w\w[^sui])s$", "", word) for word in words)


@lru_cache(1 << 15)
def terms_of(label: str) -> Terms:
    """Return a label's terms. Its noun is the last term that is no qualifier, outside any aside."""
    known = glossary()
    label = tidy(label).strip(" :")
    if label in known.letters:
        return Terms(known.letters[label], frozenset(), frozenset())
    label = _TEST_CONDITION.sub("", label)
    asides = list(terms_in(" ".join(_ASIDE.findall(label))))
    # "Width of the strap" is "strap width".
    main = list(terms_in(" ".join(reversed(_OWNER.split(_ASIDE.sub(" ", label))))))
    if not main:
        main, asides = asides, []
    if "count" in main[:1]:
        main = [*main[1:], "count"]
    if main[-1:] == ["name"] and not known.nouns.isdisjoint(main[:-1]):  # "brand name"
        main.pop()
    noun = _last_noun(main)
    # Before a noun, "power supply" only qualifies it.
    qualifiers = {"supply" if term == "power source" else term for term in main if term != noun}
    return Terms(noun, frozenset(qualifiers), frozenset(asides) - qualifiers - {noun})


def _last_noun(terms: list[str]) -> str:
    known = glossary()
    has_known_noun = not known.nouns.isdisjoint(terms)
    for term in reversed(terms):
        is_symbol = term.isascii() and (len(term) <= 3 or term.isdigit()) and has_known_noun
        if term in known.nouns or not (term in known.qualifiers or is_symbol):
            return term
    meaningful = [term for term in terms if term not in known.neutral]
    return (meaningful or terms or [""])[-1]


def terms_in(text: str) -> Iterator[str]:
    """Yield the terms of a text from left to right, each from the longest spelling that fits."""
    by_spelling = glossary().terms_by_spelling
    words = tuple(map(_respelt, _words(text)))
    start = 0
    while start < len(words):
        ends = range(min(len(words), start + _MAX_PHRASE_WORDS), start, -1)
        end = next((end for end in ends if words[start:end] in by_spelling), start + 1)
        yield from by_spelling.get(words[start:end], words[start:end])
        start = end


@lru_cache(1 << 14)
def _respelt(word: str) -> str:
    """Return the glossary's form of a word, even one slip of a typist away, or else its stem."""
    known = glossary()
    if word in known.words or not word.isascii():
        return word
    stem = _stem(word)
    if stem in known.words_by_stem:
        return known.words_by_stem[stem]
    near = process.extractOne(word, known.long_words, scorer=OSA.distance, score_cutoff=1)
    return near[0] if near and near[0][0] == word[0] else stem


def _stem(word: str) -> str:
    stem: str = Stemmer("english").stemWord(word.replace("isation", "ization"))
    return stem
