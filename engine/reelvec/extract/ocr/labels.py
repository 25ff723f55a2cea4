"""How well a printed label fits each of a product's properties, from 0 to 1."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from reelvec.extract.notation import HAN, tidy, unit_in_name
from reelvec.extract.ocr.figures import dimension_of, figures_in
from reelvec.extract.ocr.terms import Terms, glossary, terms_in, terms_of
from reelvec.extract.products import Product
from reelvec.extract.schema import Property, is_drawing_symbol
from reelvec.io.tables import plain_name

EXACT = 1.0  # the fit of a property's own name or alias
MIN_FIT = 0.5
_MIN_FIT_OF_WORDS = 0.72
MAX_LABEL_CHARS = 120

# What is left of a fit, for each way in which a label differs from a name.
_SAME_TERMS = 0.98
_KIN_NOUN = 0.76
_KIN_QUALIFIER = 0.93
_NEUTRAL = 0.985
_MILD = 0.9
_OTHER = 0.76
_MAX_COUNTED_WORDS = 1.5  # of such others
_TELLING = 0.4
_IN_ASIDE = 0.96
_ONLY_UNIT = 0.88
_INITIALS = 0.8
_NO_NOUN = 0.85

_OTHER_THINGS = frozenset(["accessory", "battery", "packing"])  # than the product itself
_SUPPLY = frozenset(["supply", "input", "output"])

_UNIT_AFTER_LABEL = re.compile(
    rf"[(\[]\s*(?:单位:?)?(?P<bracketed>[^()\[\]]+?)\.?\s*[)\]]"
    rf"|(?:[ /,]|(?<=[{HAN}]))(?P<last>[^\s{HAN}(),]+)$"
)
_CURRENT_BEFORE_VOLTS = re.compile("^[AD]C ?(?=V$)")
_TRANSLATION = re.compile(rf"(?P<han>[{HAN}][{HAN} ]+)|(?P<latin>[A-Za-z][^{HAN}]{{2,}})")


def split_unit(label: str) -> tuple[str, str]:
    """Split a label such as "重量 KG" or "Weight (kg), net" into its words and its unit."""
    label = tidy(label).strip(" :")
    is_telling_unit = dimension_of(label) in glossary().noun_by_dimension
    if is_telling_unit and label not in glossary().letters:
        return "", label
    for found in _UNIT_AFTER_LABEL.finditer(label):
        unit = found["bracketed"] or found["last"]
        words = f"{label[: found.start()]} {label[found.end() :]}".strip()
        if not dimension_of(unit) or unit.isdigit():
            continue
        # The "D" of "Diameter D" is no day, and the "min" of "Flow (min)" no minute.
        expected = glossary().dimensions.get(terms_of(words).noun)
        if dimension_of(unit) in expected if expected else found["bracketed"] and unit != "min":
            return words, _CURRENT_BEFORE_VOLTS.sub("", unit)
    return label, ""


def names_a_measure(label: str) -> bool:
    return terms_of(split_unit(label)[0]).noun in glossary().dimensions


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
        # On a watch's page, "watch thickness" is the thickness.
        own_words = " ".join([product.title, product.entity, product.category])
        self._own_terms = frozenset(terms_in(own_words))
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
        if not words or has_code or figures_in(re.split("[(@,]| at | for ", words.lower())[0]):
            return False
        return bool(unit) or terms.noun in glossary().nouns or bool(self.fits(text))

    def names_its_noun(self, label: str, headings: tuple[str, ...], item: Property) -> bool:
        """Say whether a label says what is measured, or leaves that to its value's unit."""
        nouns = {terms_of(text).noun for text in _readings(split_unit(label)[0])}
        nouns |= {terms_of(heading).noun for heading in headings[:1]}
        return not nouns.isdisjoint(glossary().dimensions) or name_terms(item).noun in nouns

    def _fits(self, label: str, headings: tuple[str, ...] = ()) -> dict[str, float]:
        """Return the fit of each property that a label may name, under the `headings` over it."""
        if len(label) > MAX_LABEL_CHARS:
            return {}
        words, unit = split_unit(label)
        is_only_unit = unit and not words
        if is_only_unit:  # a nameplate labels its frequency "Hz"
            words = glossary().noun_by_dimension.get(dimension_of(unit), "")
        over = frozenset(term for heading in headings for term in terms_in(heading))
        over -= self._own_terms & _OTHER_THINGS
        readings = [terms_of(text) for text in _readings(words)]
        if readings[0].noun not in glossary().nouns:  # "Storage", beside "Temperature"
            readings += [terms_of(f"{words} {split_unit(heading)[0]}") for heading in headings[:1]]
        fits = {}
        for item in self.schema:
            fit = max(
                self._fit(terms, reading, over)
                for terms in map(terms_of, _names(item))
                for reading in readings
            )
            fit *= _ONLY_UNIT if is_only_unit else 1
            if self._exact.get(_exact_key(label)) == item.name:
                fit = EXACT * _fit_under(over, name_terms(item))
            elif _are_initials(words, item.name):
                fit = max(fit, _INITIALS)
            # A measure's unit bears out its label. Nothing does so for a value in words.
            if fit >= (
                MIN_FIT if name_terms(item).noun in glossary().dimensions else _MIN_FIT_OF_WORDS
            ):
                fits[item.name] = fit
        return fits

    def _fit(self, name: Terms, label: Terms, over: frozenset[str]) -> float:
        known = glossary()
        if not label.noun or _are_opposed(name.all, label.all):
            return 0
        if label.noun in self._own_terms - known.nouns and label.all != name.all:
            return 0  # on a magnet's page, "magnets" is no label of the magnet grade
        if label.noun == name.noun:
            fit = _SAME_TERMS
        elif (name.noun, label.noun) in known.kin:
            fit = _KIN_NOUN
        elif name.noun in known.dimensions and label.noun not in known.dimensions:
            # "Input" gives the input voltage, if its value is in volts.
            terms = label.all - {"power source"} | (
                {"supply"} if label.noun == "power source" else set()
            )
            if name.qualifiers.isdisjoint(terms - known.neutral) and not terms & _SUPPLY:
                return 0
            label = Terms(name.noun, frozenset(terms - label.asides), label.asides)
            fit = _NO_NOUN
        else:
            return 0
        lacking = name.all - label.all - over - {name.noun}
        added = label.all - name.all - {label.noun}
        for term in sorted(lacking):
            if kin := next((other for other in sorted(added) if (term, other) in known.kin), None):
                lacking -= {term}
                added -= {kin}
                fit *= _KIN_QUALIFIER
        # A label that has all of a specific name may say more, and still mean that.
        is_covered = bool(name.qualifiers - known.neutral - known.mild) and lacking <= known.neutral
        fit *= self._cost(lacking, name)
        fit *= math.sqrt(self._cost(added, label)) if is_covered else self._cost(added, label)
        return fit * _fit_under(over, name)

    def _cost(self, terms: frozenset[str], owner: Terms) -> float:
        """Return what is left of a fit when only `owner` has these terms."""
        known = glossary()
        neutral = terms & known.neutral
        own = (terms & self._own_terms) - neutral - known.dimensions.keys()
        telling = (terms & known.telling) - own
        rest = terms - neutral - own - telling
        asides = rest & owner.asides
        mild = (rest & known.mild) - asides
        others = rest - asides - mild
        words = sum(0.5 if len(term) == 1 or term.isdigit() else 1 for term in others)
        return (
            _NEUTRAL ** len(neutral)
            * _IN_ASIDE ** (len(own) + bool(asides))
            * _MILD ** len(mild)
            * _OTHER ** min(words, _MAX_COUNTED_WORDS)
            * _TELLING ** len(telling)
        )


def name_terms(item: Property) -> Terms:
    return terms_of(unit_in_name(item.name).name)


def _names(item: Property) -> Iterator[str]:
    for name in item.name, *item.aliases:
        yield from _readings(unit_in_name(name).name)


def _exact_key(label: str) -> str:
    """Return a label with no unit, case or punctuation. A letter on a drawing keeps its case."""
    words = split_unit(label)[0] or label
    return words if is_drawing_symbol(words) else plain_name(words)


@cache
def _readings(label: str) -> Sequence[str]:
    """Return a label, and each language's part of one such as "Interface(接口)"."""
    parts = list(_TRANSLATION.finditer(label))
    chinese = " ".join(part["han"] for part in parts if part["han"])
    english = " ".join(part["latin"] for part in parts if part["latin"])
    is_bilingual = chinese and re.search("[a-z]{3}|[A-Z]{5}", english)
    return [label, chinese, english] if is_bilingual else [label]


def _fit_under(headings: frozenset[str], name: Terms) -> float:
    """Return what is left of a fit under headings such as "Output" or "Accessories"."""
    if _are_opposed(name.all, headings - name.all) and "net" not in name.all:
        return 0
    foreign = headings & (_OTHER_THINGS | {"absolute"}) - name.all
    if name.all & {"net", "gross"}:
        foreign -= {"packing"}
    if foreign == {"absolute"}:
        if name.all & {"maximum", "peak", "temperature"}:
            return 1
        return _TELLING if name.all & {"operating", "rated"} else _MILD
    return _TELLING if foreign else 1


def _are_opposed(first: frozenset[str], second: Iterable[str]) -> bool:
    second = frozenset(second)
    pairs = ((one, other) for one in first - second for other in second - first)
    return not glossary().opposites.isdisjoint(pairs)


def _are_initials(label: str, name: str) -> bool:
    initials = "".join(word[0] for word in re.findall("[A-Za-z]+", name)).upper()
    return len(initials) > 2 and label.replace(".", "") == initials
