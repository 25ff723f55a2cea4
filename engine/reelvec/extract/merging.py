"""Merge claims into a product's values. Only the strict matcher decides that two are one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations

from reelvec.extract.claims import Claim, is_variant
from reelvec.extract.gold import Gold
from reelvec.extract.images import Page
from reelvec.extract.matching import Meaning, Measure, meaning_of, same_value
from reelvec.extract.notation import respell, tidy
from reelvec.extract.products import Product
from reelvec.extract.schema import Property, name_key

OTHER_VARIANT = "it belongs to another variant"


@dataclass
class Value:
    """`catalogue` is new, confirmed, contradicted or unseen, when known values are given.

    `as_read` is what would be reported without them, if anything.
    """

    name: str
    text: str
    claims: list[Claim] = field(default_factory=list)
    held: str = ""
    conflict: bool = False
    catalogue: str = ""
    as_read: str | None = None


def merge(product: Product, claims: Sequence[Claim], known: Gold | None) -> list[Value]:
    """Return the values in the schema's order. One claim that stands is enough to report one."""
    details = {item.name: item for item in product.schema}
    _hold_other_variants(product, claims, known)
    by_name: dict[str, dict[Meaning, Value]] = {name: {} for name in details}
    for claim in claims:
        claim.held = claim.held or _breach(details.get(claim.name), claim.value)
        values, key = by_name.setdefault(claim.name, {}), meaning_of(claim.name, claim.value)
        values.setdefault(key, Value(claim.name, claim.value)).claims.append(claim)
    known_names = {name_key(name): name for name in (known.values if known else ())}
    merged: list[Value] = []
    for name, values in by_name.items():
        for value in values.values():
            value.claims.sort(key=lambda claim: (bool(claim.held), claim.check != "confirmed"))
            value.text, value.held = value.claims[0].value, value.claims[0].held
            value.as_read = None if value.held else value.text
            value.catalogue = "new" if known and not value.held else ""
        if known and (given := known_names.get(name_key(name))):
            _override(name, values, known, given)
        else:
            _mark_conflicts([value for value in values.values() if not value.held])
        merged += values.values()
    return merged


def _hold_other_variants(product: Product, claims: Sequence[Claim], known: Gold | None) -> None:
    """A row of a size table is the product's if its variant, its id or a known value heads it.

    Only the first two count in a review's gold, which may list every row as right.
    """
    is_serial = product.id.isdigit() and len(product.id) < 4
    names = [product.variant, "" if is_serial else product.id]
    if known and not known.reviewed_only:
        names += [values[0] for values in known.values.values() if len(values) == 1]
    tables: dict[Page, set[str]] = {}
    for claim in claims:
        printed = claim.place.table if claim.place else ()
        tables.setdefault(claim.tiles[0].page, set()).update(printed, [claim.variant])
    own = {
        page: {v for v in rows for n in names if is_variant(n, v)} for page, rows in tables.items()
    }
    for claim in claims:
        rows = own[claim.tiles[0].page]
        is_other_table = claim.place and claim.place.table and not rows & {*claim.place.table}
        if rows and claim.variant and claim.variant not in rows and not is_other_table:
            claim.held = claim.held or OTHER_VARIANT


def _breach(item: Property | None, value: str) -> str:
    if item is None:
        return ""
    if item.values and not any(same_value(item.name, value, allowed) for allowed in item.values):
        return "the schema does not allow this value"
    if item.numeric and not any(map(str.isdigit, respell(tidy(value)))):
        return "the schema asks for a number"
    wanted = _kinds(f"1{item.unit}") if item.unit else set()
    if wanted and (found := _kinds(value)) and not wanted & found:
        return f"its unit cannot be converted to {item.unit}"
    return ""


def _kinds(value: str) -> set[str]:
    return {
        token.unit for token in meaning_of("", value) if isinstance(token, Measure) and token.unit
    }


def _mark_conflicts(values: list[Value]) -> None:
    """Two images, readers or labels conflict when they share no value for a variant."""
    sources: dict[str, dict[object, set[int]]] = {}
    for number, value in enumerate(values):
        for claim in value.claims:
            if not claim.held:
                is_figure = claim.place and any(map(str.isdigit, claim.value))
                label = claim.place.label if claim.place and is_figure else None
                source = claim.tiles[0].page.name, claim.reader, label
                sources.setdefault(claim.variant, {}).setdefault(source, set()).add(number)
    for said in sources.values():
        for first, second in combinations(set(map(frozenset, said.values())), 2):
            for number in () if first & second else first | second:
                values[number].conflict = True


def _override(name: str, values: dict[Meaning, Value], known: Gold, given: str) -> None:
    sure = {meaning_of(name, text): text for text in known.values[given]}
    if not sure and not known.reviewed_only:
        return
    for key, value in values.items():
        if key in sure:
            value.text, value.held, value.catalogue = sure[key], "", "confirmed"
        elif known.judges(given, value.text):
            value.held = value.held or "it contradicts the known value"
            value.catalogue = "contradicted"
    values |= {k: Value(name, t, catalogue="unseen") for k, t in sure.items() if k not in values}
