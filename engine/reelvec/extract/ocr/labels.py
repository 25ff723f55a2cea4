"""Printed labels: their units, their languages, and the properties that they may name."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from reelvec.extract.notation import HAN, tidy, unit_in_name
from reelvec.extract.ocr.figures import PLAIN, dimension_of, figures_in
from reelvec.extract.ocr.fit import fit_of, fit_under
from reelvec.extract.ocr.terms import Terms, glossary, terms_in, terms_of
from reelvec.extract.products import Product
from reelvec.extract.schema import Property, is_drawing_symbol
from reelvec.io.tables import plain_name

EXACT = 1.0  # the fit of a property's own name or alias
MIN_FIT = 0.5
_MIN_FIT_OF_WORDS = 0.72  # a measure's unit bears out its label, but nothing does so for words
MAX_LABEL_CHARS = 120

# What is left of a fit, if a label is only a unit, only a name's initials, or of a part.
_ONLY_UNIT = 0.88
_INITIALS = 0.8
_OF_A_PART = 0.85

_POSSIBLE_UNIT = re.compile(
    rf"[(\[]\s*(?:单位:?)?(?P<bracketed>[^()\[\]]+?)\.?\s*[)\]]"
    rf"|(?:(?:\b(?i:in) )|^|[ /,]|(?<=[{HAN}]))(?P<word>[^\s{HAN}(),]+)(?=$| [AD]C$)"
)
_CURRENT_BEFORE_VOLTS = re.compile("^[AD]C ?(?=V$)")
_DOTTED_INITIALS = re.compile(r"\b(?:[A-Z]\.){1,}[A-Z]\b\.?")
_TRANSLATION = re.compile(rf"(?P<han>[{HAN}][{HAN} ]+)|(?P<latin>[A-Za-z][^{HAN}]{{2,}})")
_SLASH_BETWEEN_WORDS = re.compile(r"(?<=[a-z]{3}) ?/ ?(?=[A-Za-z]{4})")
_ENDS_IN_A_GRADE = re.compile(r"[ .][A-Z]$")


class Headings(NamedTuple):
    """What a label and its value stand under. Any of them may be empty."""

    group: str = ""  # a cell that spans the label and its fellows
    section: str = ""
    column: str = ""  # the heading of the value's own column, if the label has several values


_NO_HEADINGS = Headings()


@lru_cache(1 << 14)
def split_unit(label: str) -> tuple[str, str]:
    """Split a label such as "重量 KG" or "Weight (kg), net" into its words and its unit.

    A nameplate may label a value with its unit alone, and then there are no words.
    """
    known = glossary()
    label = _DOTTED_INITIALS.sub(lambda found: found[0].replace(".", ""), tidy(label)).strip(" :.")
    for found in _POSSIBLE_UNIT.finditer(label):
        unit = found["bracketed"] or found["word"]
        dimension = dimension_of(unit)
        words = f"{label[: found.start()]} {label[found.end() :]}".strip()
        noun = terms_of(words).noun
        if dimension in ("", PLAIN) or label in known.letters:
            continue
        if noun in known.dimensions:  # the "D" of "Diameter D" is no day
            is_unit = dimension in known.dimensions[noun]
        elif not words or noun in known.qualifiers:  # "Peak HP"
            is_unit = dimension in known.noun_by_dimension and (len(unit) > 1 or unit in "VA")
        else:
            is_unit = bool(found["bracketed"]) and unit != "min"
        if is_unit:
            return words, _CURRENT_BEFORE_VOLTS.sub("", unit)
    return label, ""


def names_a_measure(label: str) -> bool:
    return any(terms.noun in glossary().dimensions for terms in _meanings(label))


def name_terms(item: Property) -> Terms:
    return terms_of(unit_in_name(item.name).name)


def names_a_limit(item: Property) -> bool:
    return not name_terms(item).all.isdisjoint(["minimum", "maximum"])


class LabelMatcher:
    """A product's properties, with the names under which a page may print them."""

    def __init__(self, product: Product) -> None:
        self.schema = product.schema
        self.variant = product.variant
        self._exact: dict[str, str] = {}
        for item in reversed(self.schema):
            self._exact |= {_exact_key(alias): item.name for alias in item.aliases}
        self._exact |= {_exact_key(item.name): item.name for item in reversed(self.schema)}
        self._exact.pop("", None)
        self._own_terms = frozenset(
            terms_in(f"{product.title} {product.entity} {product.category}")
        )
        self.fits = cache(self._fits)

    def is_label(self, text: str) -> bool:
        """Say whether a text reads as the name of some property, in the schema or not."""
        if len(text) > MAX_LABEL_CHARS:
            return False
        if _exact_key(text) in self._exact:
            return True
        words, unit = split_unit(text)
        terms = terms_of(words)
        has_code = any(len(term) > 1 and term.isdigit() for term in terms.qualifiers)
        has_grade = _ENDS_IN_A_GRADE.search(words) and terms.noun not in glossary().dimensions
        has_figure = figures_in(re.split("[(@,]| at | for ", words.lower())[0])
        if not words or has_code or has_grade or has_figure:
            return False
        return bool(unit) or terms.noun in glossary().nouns or bool(self.fits(text))

    def _fits(self, label: str, headings: Headings = _NO_HEADINGS) -> dict[str, float]:
        """Return the fit of each property that a label may name, from `MIN_FIT` to `EXACT`."""
        if len(label) > MAX_LABEL_CHARS:
            return {}
        fits = {}
        for item in self.schema:
            fit = self._fit(item, label, headings)
            is_measure = name_terms(item).noun in glossary().dimensions
            if fit >= (MIN_FIT if is_measure else _MIN_FIT_OF_WORDS):
                fits[item.name] = fit
        return fits

    def _fit(self, item: Property, label: str, headings: Headings) -> float:
        over = _terms_over(headings)
        names = [terms for name in (item.name, *item.aliases) for terms in _meanings(name)]

        def best_fit(text: str) -> float:
            meanings = _meanings(text)
            own = self._own_terms
            return max(fit_of(name, terms, over, own) for name in names for terms in meanings)

        words, _ = split_unit(label)
        if self._exact.get(_exact_key(label)) == item.name:
            fit = EXACT * fit_under(names[0], over, self._own_terms)
        elif _are_initials(words, item.name):
            fit = _INITIALS
        else:
            fit = best_fit(label) * (1 if words else _ONLY_UNIT)
        if not headings.group:
            return fit
        # Under "Motor", "Model" is the motor's. Beside "Temperature", "Storage" is one.
        group = terms_of(split_unit(headings.group)[0])
        is_part = (
            group.noun in glossary().parts and group.noun not in names[0].all | self._own_terms
        )
        fit *= _OF_A_PART if is_part else 1
        if terms_of(words).noun in glossary().nouns:
            return fit
        return max(fit, best_fit(f"{words} {split_unit(headings.group)[0]}"))


@lru_cache(1 << 14)
def _terms_over(headings: Headings) -> frozenset[str]:
    return frozenset(term for heading in headings for term in terms_in(heading))


@lru_cache(1 << 14)
def _meanings(label: str) -> Sequence[Terms]:
    """Return the terms of a label, and of each language's part of one such as "Interface(接口)"."""
    words, unit = split_unit(label)
    known = glossary()
    if unit and (not words or terms_of(words).noun in known.qualifiers):
        words += f" {known.noun_by_dimension.get(dimension_of(unit), '')}"
    texts = [words]
    parts = list(_TRANSLATION.finditer(words))
    chinese = " ".join(part["han"] for part in parts if part["han"])
    latin = " ".join(part["latin"] for part in parts if part["latin"])
    if chinese and re.search("[a-z]{3}|[A-Z]{5}", latin):
        texts += [chinese, latin]
    elif _SLASH_BETWEEN_WORDS.search(words):
        texts += _SLASH_BETWEEN_WORDS.split(words)
    return [terms_of(text) for text in texts]


def _exact_key(label: str) -> str:
    """Return a label with no unit, case or punctuation. A letter on a drawing keeps its case."""
    words = split_unit(label)[0] or label
    return words if is_drawing_symbol(words) else plain_name(words)


def _are_initials(label: str, name: str) -> bool:
    initials = "".join(word[0] for word in re.findall("[A-Za-z]+", name)).upper()
    return len(initials) > 2 and label == initials
