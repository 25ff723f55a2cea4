"""Claims, which are what readers say about a product, and how they merge into its values.

A reader is a chat model or OCR. It adds a `Claim` to the product's `Findings` for each value that
it sees. A claim is "held" when there is a reason not to report it as a fact; it still appears in
the output, with that reason. `merge_claims` joins the claims that mean the same, and only the
strict matcher in `matching` decides that they do.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Literal, NamedTuple, Protocol

from reelvec.extract.gold import Gold
from reelvec.extract.images import Box, Page, Tile
from reelvec.extract.matching import Meaning, Measure, meaning_of, same_value
from reelvec.extract.notation import has_digit, normalize_value
from reelvec.extract.products import Product
from reelvec.extract.schema import Property, name_key

# What OCR made of a claim. `ocr.evidence` explains each.
Check = Literal[
    "confirmed", "relabelled", "elsewhere", "unverified", "other_row", "not_found", "unchecked"
]
ProblemKind = Literal[
    "bad_input",
    "unreadable_image",
    "request_failed",
    "output_parse_failed",
    "output_truncated",
    "not_read",
]
OTHER_VARIANT = "it belongs to another variant"
_MIN_SHORTENED_CHARS = 3
_LISTED_VARIANTS = re.compile(r"\s*[/,、*\n]\s*")
_MAX_NAMED_IMAGES = 3
_MAX_RAW_OUTPUT_CHARS = 2000


class Place(NamedTuple):
    """Where OCR finds a value on a page."""

    box: Box
    label: Box | None = None
    variant: str = ""  # the model or size that heads its row, in a table of several
    table_variants: tuple[str, ...] = ()  # all that have a value under the same label


@dataclass
class Claim:
    """A reader's statement that a property has a value, and that one of `tiles` shows it."""

    name: str
    value: str
    printed: str = ""  # the label and the value, as the reader quotes them
    variant: str = ""
    tiles: Sequence[Tile] = ()  # the likeliest first
    reader: str = ""
    check: Check = "unchecked"
    place: Place | None = None
    held: str = ""  # why it is not reported, if it is not
    image_is_known: bool = False  # whether the model said which of several tiles shows it

    @property
    def page(self) -> Page:
        """The page that is likeliest to show the value."""
        return self.tiles[0].page


class ProductProblem(NamedTuple):
    """Something that kept a product from being read whole."""

    kind: ProblemKind
    cause: str
    raw_output: str = ""


@dataclass
class Findings:
    """All that is learnt about one product. Every stage and every reader adds to it."""

    tiles: Sequence[Tile] = ()  # those that the readers are given
    claims: list[Claim] = field(default_factory=list)
    problems: list[ProductProblem] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # why each file or page was left out
    rendered: dict[str, str] = field(default_factory=dict)  # the PNG of each page of a PDF or TIFF
    may_be_shown: set[str] = field(default_factory=set)  # properties that no reader can rule out
    usable_reads: int = 0  # how many reads gave anything usable, even an empty list
    requests: int = 0
    seconds: float = 0.0

    def add_problem(
        self, kind: ProblemKind, tiles: Sequence[Tile], cause: object, raw_output: str = ""
    ) -> None:
        """Record a problem, with the names of the images that it is about before its cause."""
        names = list(dict.fromkeys(tile.page.name for tile in tiles))
        images = ", ".join(names[:_MAX_NAMED_IMAGES])
        if len(names) > _MAX_NAMED_IMAGES:
            images += f" and {len(names) - _MAX_NAMED_IMAGES} more"
        raw_output = raw_output[:_MAX_RAW_OUTPUT_CHARS]
        self.problems.append(ProductProblem(kind, f"{images}: {cause}", raw_output))

    def add_unreadable(self, image_name: str, cause: str) -> None:
        self.problems.append(ProductProblem("unreadable_image", f"{image_name}: {cause}"))


class AttributeReader(Protocol):
    """Something that reads a product's tiles, and adds its claims and problems to `findings`."""

    name: str

    async def read(self, product: Product, tiles: Sequence[Tile], findings: Findings) -> None: ...


@dataclass
class MergedValue:
    """One value of a property, with every claim that gives it."""

    name: str
    text: str
    claims: list[Claim] = field(default_factory=list)  # the best first
    held: str = ""  # why it is not reported, if it is not
    conflict: bool = False
    # When known values are given, how it stands to them: new, confirmed, contradicted or unseen.
    catalogue: str = ""
    as_read: str | None = None  # what would be reported without the known values, if anything


class _ClaimSource(NamedTuple):
    """Where a claim comes from. Values from one source are a list, and so are no conflict."""

    page_name: str
    reader: str
    label: Box | None


def same_variant(first: str, second: str) -> bool:
    """Say whether two texts name the same model or size. An empty text names none.

    A table may leave out the letters that all its models start with: "4007" is "1N4007". A
    heading may list several, as in "A-10/A-20".
    """
    shorter, longer = sorted((text.removesuffix("型").strip() for text in (first, second)), key=len)
    if len(shorter) >= _MIN_SHORTENED_CHARS:
        is_shortened = shorter[0].isdigit() and re.search(f"[A-Z]{re.escape(shorter)}$", longer)
        if is_shortened or shorter in _LISTED_VARIANTS.split(longer):
            return True
    return bool(shorter) and same_value("model", shorter, longer)


def merge_claims(
    product: Product, claims: Sequence[Claim], known: Gold | None
) -> list[MergedValue]:
    """Return a product's values in the schema's order.

    A value is reported if any of its claims is not held. `known` values overrule what was read.
    """
    properties = {item.name: item for item in product.schema}
    _hold_other_variants(product, claims, known)
    groups: dict[str, dict[Meaning, list[Claim]]] = {name: {} for name in properties}
    for claim in claims:
        if not claim.held and claim.name in properties:
            claim.held = _schema_violation(properties[claim.name], claim.value)
        by_meaning = groups.setdefault(claim.name, {})
        by_meaning.setdefault(meaning_of(claim.name, claim.value), []).append(claim)

    known_names = {name_key(name): name for name in known.values} if known else {}
    merged: list[MergedValue] = []
    for name, by_meaning in groups.items():
        values = {meaning: _merge_equal(equal, known) for meaning, equal in by_meaning.items()}
        if known and (known_name := known_names.get(name_key(name))):
            _apply_known_values(name, values, known, known_name)
        else:
            _mark_conflicts([value for value in values.values() if not value.held])
        merged += values.values()
    return merged


def _merge_equal(claims: list[Claim], known: Gold | None) -> MergedValue:
    """Make one value of equal claims. The best one gives its spelling, and says if it is held."""
    claims.sort(key=lambda claim: (bool(claim.held), claim.check != "confirmed"))
    best = claims[0]
    value = MergedValue(best.name, best.value, claims, best.held)
    if not best.held:
        value.as_read = best.value
        value.catalogue = "new" if known else ""
    return value


def _hold_other_variants(product: Product, claims: Sequence[Claim], known: Gold | None) -> None:
    """Where a size table has a row for this product, hold the claims from its other rows."""
    product_names = _names_of(product, known)
    variants_on: dict[Page, set[str]] = defaultdict(set)
    for claim in claims:
        variants_on[claim.page].update([claim.variant, *_table_variants(claim)])
    product_rows_on = {
        page: {row for row in rows if any(same_variant(name, row) for name in product_names)}
        for page, rows in variants_on.items()
    }
    for claim in claims:
        product_rows = product_rows_on[claim.page]
        if claim.held or not claim.variant or not product_rows or claim.variant in product_rows:
            continue
        table = _table_variants(claim)
        is_unrelated_table = bool(table) and product_rows.isdisjoint(table)
        if not is_unrelated_table:
            claim.held = OTHER_VARIANT


def _table_variants(claim: Claim) -> tuple[str, ...]:
    return claim.place.table_variants if claim.place else ()


def _names_of(product: Product, known: Gold | None) -> list[str]:
    """Return what may head the product's row in a size table: its variant, id or a known value.

    A review's gold gives no names, since it may list every row as right.
    """
    names = [product.variant]
    is_serial_number = product.id.isdigit() and len(product.id) < 4
    if not is_serial_number:
        names.append(product.id)
    if known and not known.reviewed_only:
        names += [values[0] for values in known.values.values() if len(values) == 1]
    return names


def _schema_violation(item: Property, value: str) -> str:
    """Return why the schema forbids a value, or "" if it does not."""
    if item.values and not any(same_value(item.name, value, allowed) for allowed in item.values):
        return "the schema does not allow this value"
    if item.numeric and not has_digit(normalize_value(value)):
        return "the schema asks for a number"
    if item.unit:
        wanted = _base_units(f"1{item.unit}")
        found = _base_units(value)
        if wanted and found and wanted.isdisjoint(found):
            return f"its unit cannot be converted to {item.unit}"
    return ""


def _base_units(value: str) -> set[str]:
    tokens = meaning_of("", value)
    return {token.unit for token in tokens if isinstance(token, Measure) and token.unit}


def _mark_conflicts(values: list[MergedValue]) -> None:
    """Mark the values of any two sources that share no value for the same variant."""
    # By variant and then by source, the indices of the values that the source gives.
    given: dict[str, dict[_ClaimSource, set[int]]] = defaultdict(lambda: defaultdict(set))
    for index, value in enumerate(values):
        for claim in value.claims:
            if not claim.held:
                given[claim.variant][_source_of(claim)].add(index)
    for by_source in given.values():
        distinct_answers = {frozenset(indices) for indices in by_source.values()}
        for first, second in combinations(distinct_answers, 2):
            if first.isdisjoint(second):
                for index in first | second:
                    values[index].conflict = True


def _source_of(claim: Claim) -> _ClaimSource:
    """Return a claim's page and reader, and for a figure also the label that it is under."""
    label = claim.place.label if claim.place and has_digit(claim.value) else None
    return _ClaimSource(claim.page.name, claim.reader, label)


def _apply_known_values(
    name: str, values: dict[Meaning, MergedValue], known: Gold, known_name: str
) -> None:
    """Confirm or hold each value that was read, and add the known values that were not.

    `known_name` is the property's `name` as `known` spells it.
    """
    known_texts = {meaning_of(name, text): text for text in known.values[known_name]}
    if not known_texts and not known.reviewed_only:
        return
    for meaning, value in values.items():
        if meaning in known_texts:
            value.text = known_texts[meaning]
            value.held = ""
            value.catalogue = "confirmed"
        elif known.judges(known_name, value.text):
            value.held = value.held or "it contradicts the known value"
            value.catalogue = "contradicted"
    for meaning, text in known_texts.items():
        if meaning not in values:
            values[meaning] = MergedValue(name, text, catalogue="unseen")
