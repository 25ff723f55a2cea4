"""The reader that needs no model: it claims what a product's pages state most clearly."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from reelvec.errors import MediaError
from reelvec.extract.claims import Check, Claim, Findings, same_variant
from reelvec.extract.images import Page, Tile
from reelvec.extract.matching import meaning_of
from reelvec.extract.notation import has_digit, is_bare, unit_in_name
from reelvec.extract.ocr.engine import OcrEngine
from reelvec.extract.ocr.figures import PLAIN, figures_in, is_imperial, is_only_figure
from reelvec.extract.ocr.grid import Limit
from reelvec.extract.ocr.labels import EXACT, MIN_FIT, LabelMatcher, name_terms
from reelvec.extract.ocr.layout import Form
from reelvec.extract.ocr.reading import PageReading, Statement
from reelvec.extract.ocr.unlabelled import unlabelled_claims
from reelvec.extract.ocr.values import dimensions_of
from reelvec.extract.products import Product
from reelvec.extract.schema import Property
from reelvec.extract.settings import OCR

OCR_NOTICE = (
    "reading with OCR, which finds only values that are printed with a label or a telling unit; "
    "it cannot see colours, shapes or drawings. Name a --model for those"
)
_MIN_REPORTED_SCORE = 0.6  # below it, OCR has often changed the character
_MIN_CONFIRMED_SCORE = 0.85
_TRUST_IN_FORM: dict[Form, float] = {
    "colon": 1, "row": 1, "column": 0.97, "caption": 0.92, "phrase": 0.9,
}  # fmt: skip
_TRUST_IN_IMPERIAL = 0.94  # so that the same value in metric units is preferred
_TRUST_WITH_NO_UNIT = 0.65
_TIE = 0.975  # statements within this share of the best one's score are reported with it


class OcrReader:
    """A reader that goes by a product's printed labels."""

    name = OCR

    def __init__(self, engine: OcrEngine) -> None:
        self._engine = engine

    async def read(self, product: Product, tiles: Sequence[Tile], findings: Findings) -> None:
        pages = list(dict.fromkeys(tile.page for tile in tiles))
        readings = await read_pages(self._engine, product, pages, findings)
        findings.usable_reads += len(readings)
        findings.claims += await asyncio.to_thread(claims_from, product, readings)


async def read_pages(
    engine: OcrEngine,
    product: Product,
    pages: Sequence[Page],
    findings: Findings,
    by_ocr: bool = False,
) -> dict[Page, PageReading]:
    """Return the reading of each page. One that cannot be read becomes a problem in `findings`."""
    labels = LabelMatcher(product)

    async def read_page(page: Page) -> PageReading | None:
        try:
            return await asyncio.to_thread(PageReading, await engine.read(page, by_ocr), labels)
        except MediaError as error:
            findings.add_unreadable(page.name, error.reason)
            return None

    readings = await asyncio.gather(*map(read_page, pages))
    return {page: reading for page, reading in zip(pages, readings, strict=True) if reading}


def claims_from(product: Product, readings: Mapping[Page, PageReading]) -> list[Claim]:
    """Return the claims for each property: its best statements, or else a value with no label."""
    statements: dict[str, list[tuple[Page, Statement]]] = defaultdict(list)
    for page, reading in readings.items():
        for statement in reading.statements:
            statements[statement.name].append((page, statement))
    claims: list[Claim] = []
    for item in product.schema:
        best = _best_statements(item, statements[item.name])
        rivals = [statement for _, statement in best]
        for page, statement in best:
            doubt = _doubt_about(statement, item, rivals, product.variant)
            check = _check_of(statement, rivals, doubt)
            claims += _claims_of(statement, page, readings[page], check, doubt)
    labelled = {claim.name for claim in claims}
    for name, unlabelled in unlabelled_claims(readings).items():
        if name not in labelled and len(unlabelled) == 1:
            claims += unlabelled
    return claims


def names_in_print(readings: Mapping[Page, PageReading]) -> set[str]:
    """Return the properties that the pages may show, by a label or by a value that needs none."""
    labelled = (reading.labelled_names() for reading in readings.values())
    return set(unlabelled_claims(readings)).union(*labelled)


def _best_statements(
    item: Property, statements: Sequence[tuple[Page, Statement]]
) -> list[tuple[Page, Statement]]:
    """Return the statements that score best. On one page, the property's own name beats others."""
    scored = [(_score(item, statement), page, statement) for page, statement in statements]
    least = max(MIN_FIT, _TIE * max((score for score, _, _ in scored), default=0))
    best = [(page, statement) for score, page, statement in scored if score >= least]
    named_on = {page for page, statement in best if statement.fit == EXACT}
    return [
        (page, statement)
        for page, statement in best
        if statement.fit == EXACT or page not in named_on
    ]


def _score(item: Property, statement: Statement) -> float:
    pair = statement.pair
    units = [figure.unit for figure in figures_in(statement.values[0])]
    trust = _TRUST_IN_FORM[pair.form] * (_TRUST_IN_IMPERIAL if any(map(is_imperial, units)) else 1)
    if _lacks_unit(item, statement):
        trust *= 1 if statement.fit == EXACT else _TRUST_WITH_NO_UNIT
    if pair.limit:
        trust *= 0.95 ** _preferred_limits(item).index(pair.limit)
    return statement.fit * trust


def _preferred_limits(item: Property) -> Sequence[Limit]:
    """Return the columns of a Min, Typ and Max table, with the one that a name asks for first."""
    terms = name_terms(item).all
    if terms & {"maximum", "peak"}:
        return "max", "typ", "range", "min"
    if "minimum" in terms:
        return "min", "typ", "range", "max"
    if terms & {"range", "temperature", "humidity"}:
        return "range", "typ", "max", "min"
    return "typ", "range", "max", "min"


def _doubt_about(
    statement: Statement, item: Property, rivals: Sequence[Statement], own_variant: str
) -> str:
    """Return why a statement is about as likely to be wrong as right, or "" if it is not."""
    pair = statement.pair
    is_measure = is_only_figure(statement.values[0])
    names_own_variant = any(same_variant(own_variant, rival.pair.variant) for rival in rivals)
    if pair.cell.score < _MIN_REPORTED_SCORE:
        return "OCR is unsure of it"
    if has_digit(statement.rest):
        return "it may be only a part of the printed value"
    if _lacks_unit(item, statement):
        return "its unit is not printed with it"
    if pair.variant and own_variant and not names_own_variant:
        return "its table does not name the product's variant"
    is_one_of_several = _is_disputed(rivals) or (pair.variant and statement.fit < EXACT)
    if is_one_of_several and not own_variant and (not is_measure or is_bare(statement.values[0])):
        return "several texts stand with labels like this one"
    return ""


def _is_disputed(statements: Sequence[Statement]) -> bool:
    """Say whether statements that are about no particular variant give different values."""
    general = [statement for statement in statements if not statement.pair.variant]
    meanings = {tuple(meaning_of(one.name, value) for value in one.values) for one in general}
    return len(meanings) > 1


def _check_of(statement: Statement, rivals: Sequence[Statement], doubt: str) -> Check:
    """Call a value confirmed only if its label is the property's name, and nothing is in doubt."""
    if statement.fit < EXACT:
        return "relabelled"
    pair = statement.pair
    value = statement.values[0]
    if is_only_figure(value) and not is_bare(value):
        is_plain = pair.form != "phrase" and not statement.rest
    else:  # no unit bears it out, so it must be the whole of a cell that is tied to its label
        is_tied = pair.form == "colon" or bool(pair.cell.frame and pair.label_cell.frame)
        is_plain = is_tied and list(statement.values) == [pair.value]
    is_sure = pair.cell.score >= _MIN_CONFIRMED_SCORE and not doubt and not _is_disputed(rivals)
    is_limit = pair.limit in ("min", "max")  # which the number alone does not say
    return "confirmed" if is_plain and is_sure and not is_limit else "unverified"


def _lacks_unit(item: Property, statement: Statement) -> bool:
    dimensions = dimensions_of(item)
    needs_unit = bool(dimensions) and PLAIN not in dimensions and not unit_in_name(item.name).unit
    return needs_unit and is_bare(statement.values[0])


def _claims_of(
    statement: Statement, page: Page, reading: PageReading, check: Check, doubt: str
) -> Iterator[Claim]:
    pair = statement.pair
    for value in statement.values:
        yield Claim(
            name=statement.name,
            value=value,
            printed=f"{pair.label}: {pair.value}",
            variant=pair.variant,
            tiles=[Tile(page, page.whole)],
            reader=OCR,
            check=check,
            place=reading.place_of(pair),
            held=doubt,
        )
