"""How well the terms of a printed label fit those of a property's name, from 0 to 1.

The nouns must agree. Each qualifier that only one side has then costs a share of the fit, by how
much it changes what is meant: "rated" hardly anything, and "storage" most of it.
"""

import math

from reelvec.extract.ocr.terms import Terms, glossary

# What is left of a fit, for each way in which a label differs from a name.
_SAME_TERMS = 0.98
_KIN_NOUN = 0.76
_NO_NOUN = 0.85
_KIN_QUALIFIER = 0.93
_NEUTRAL = 0.985
_ASIDE = 0.96
_MILD = 0.9
_OTHER = 0.76
_TELLING = 0.4

_MAX_COUNTED_WORDS = 1.5  # of the other words; a character or a number is half of one
_OTHER_THINGS = frozenset(["accessory", "battery", "packing"])  # than the product itself
_SUPPLY = frozenset(["supply", "input", "output"])


def fit_of(name: Terms, label: Terms, over: frozenset[str], own: frozenset[str]) -> float:
    """Return how well a label fits a name.

    `over` has the terms of the headings over the label, and `own` those of the product's title:
    on a watch's page, "watch thickness" is the thickness.
    """
    known = glossary()
    label, fit = _with_noun_of(name, label)
    is_the_product = label.noun in own - known.nouns and label.all != name.all
    if not fit or is_the_product or _are_opposed(name.all, label.all):
        return 0
    lacking = name.all - label.all - over - {name.noun}
    added = label.all - name.all - {label.noun}
    for term in sorted(lacking):
        if kin := next((other for other in sorted(added) if (term, other) in known.kin), None):
            lacking -= {term}
            added -= {kin}
            fit *= _KIN_QUALIFIER
    fit *= _cost(lacking, name, own)
    # A label that has all of a specific name may say more, and still mean that.
    is_specific = bool(name.qualifiers - known.neutral - known.mild)
    is_covered = is_specific and lacking <= known.neutral
    fit *= math.sqrt(_cost(added, label, own)) if is_covered else _cost(added, label, own)
    return fit * fit_under(name, over, own)


def _with_noun_of(name: Terms, label: Terms) -> tuple[Terms, float]:
    """Return a label with the noun that it has or implies, and how well that fits a name's."""
    known = glossary()
    if label.noun == name.noun:
        return label, _SAME_TERMS if label.noun else 0
    if (name.noun, label.noun) in known.kin:
        return label, _KIN_NOUN
    if name.noun not in known.dimensions or label.noun in known.dimensions:
        return label, 0
    # "Input" gives the input voltage, if its value is in volts.
    terms = label.qualifiers | {"supply" if label.noun == "power source" else label.noun}
    is_related = (terms - known.neutral) & (name.qualifiers | _SUPPLY)
    return Terms(name.noun, terms, label.asides), _NO_NOUN if is_related else 0


def _cost(terms: frozenset[str], owner: Terms, own: frozenset[str]) -> float:
    """Return what is left of a fit when only `owner` has these terms."""
    known = glossary()
    neutral = terms & known.neutral
    of_product = (terms & own).difference(neutral, known.dimensions)
    telling = (terms & known.telling) - of_product
    rest = terms - neutral - of_product - telling
    asides = rest & owner.asides
    mild = (rest & known.mild) - asides
    words = sum(0.5 if len(term) == 1 or term.isdigit() else 1 for term in rest - asides - mild)
    shares = [
        _NEUTRAL ** len(neutral),
        _ASIDE ** (len(of_product) + bool(asides)),
        _MILD ** len(mild),
        _OTHER ** min(words, _MAX_COUNTED_WORDS),
        _TELLING ** len(telling),
    ]
    return float(math.prod(shares))


def fit_under(name: Terms, over: frozenset[str], own: frozenset[str]) -> float:
    """Return what is left of a fit under headings such as "Output" or "Accessories"."""
    is_net_or_gross = bool(name.all & {"net", "gross"})  # these are listed with the packing
    if _are_opposed(name.all, over) and not is_net_or_gross:
        return 0
    others = (over & _OTHER_THINGS) - own - name.all
    if others - ({"packing"} if is_net_or_gross else set()):
        return _TELLING
    if "absolute" not in over or name.all & {"absolute", "maximum", "peak", "temperature"}:
        return 1
    return _TELLING if name.all & {"operating", "rated"} else _MILD


def _are_opposed(first: frozenset[str], second: frozenset[str]) -> bool:
    pairs = ((one, other) for one in first - second for other in second - first)
    return not glossary().opposites.isdisjoint(pairs)
