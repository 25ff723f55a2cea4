"""The reader that needs no model: it claims what a product's pages state most clearly."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from reelvec.errors import MediaError
from reelvec.extract.claims import Check, Claim, Findings, Place
from reelvec.extract.images import Page, Tile
from reelvec.extract.matching import distinct_values
from reelvec.extract.notation import is_bare
from reelvec.extract.ocr.engine import OcrEngine
from reelvec.extract.ocr.figures import PLAIN, figures_in, is_imperial
from reelvec.extract.ocr.labels import EXACT, MIN_FIT, LabelMatcher, name_terms
from reelvec.extract.ocr.layout import Form, Limit
from reelvec.extract.ocr.reading import PageReading, Statement
from reelvec.extract.ocr.terms import glossary
from reelvec.extract.ocr.values import dimensions_of, values_for
from reelvec.extract.products import Product
from reelvec.extract.schema import Property
from reelvec.extract.settings import OCR

OCR_NOTICE = (
    "reading with OCR, which finds only values that are printed with a label or a telling unit; "
    "it cannot see colours, shapes or drawings. Name a --model for those"
)
_MIN_SURE_SCORE = 0.5  # below it, OCR has often changed the character
_TRUST_IN_FORM: dict[Form, float] = {
    "colon": 1, "row": 1, "column": 0.97, "caption": 0.92, "phrase": 0.9,
}  # fmt: skip
_TRUST_IN_IMPERIAL = 0.94  # so that the same value in metric units is preferred
_TRUST_WITH_NO_UNIT = 0.65
_TIE = 0.96  # statements within this share of the best one's score are reported with it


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
    claims = []
    for item in product.schema:
        scores = [_score(item, statement) for _, statement in statements[item.name]]
        least = max(MIN_FIT, _TIE * max(scores, default=0))
        best = [
            entry
            for entry, score in zip(statements[item.name], scores, strict=True)
            if score >= least
        ]
        for page, statement in best:
            claims += _claims_of(statement, page, readings[page])
        if not best:
            claims += _unlabelled_claims(item, readings)
    return claims


def _score(item: Property, statement: Statement) -> float:
    pair = statement.pair
    units = [figure.unit for figure in figures_in(statement.values[0])]
    trust = _TRUST_IN_FORM[pair.form] * (_TRUST_IN_IMPERIAL if any(map(is_imperial, units)) else 1)
    if is_bare(statement.values[0]) and dimensions_of(item) and PLAIN not in dimensions_of(item):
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


def _claims_of(statement: Statement, page: Page, reading: PageReading) -> Iterator[Claim]:
    pair = statement.pair
    check: Check = "confirmed" if statement.fit == EXACT else "relabelled"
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
            held="" if pair.cell.score >= _MIN_SURE_SCORE else "OCR is unsure of it",
        )


def _unlabelled_claims(item: Property, readings: Mapping[Page, PageReading]) -> list[Claim]:
    """Claim a value that says itself what it is, as "50Hz" does, if the pages have only one."""
    claims = []
    for page, reading in readings.items():
        labelled = {pair.cell for pair in reading.pairs if reading.labels.is_label(pair.label)}
        for cell in reading.cells:
            if cell in labelled or cell.score < _MIN_SURE_SCORE:
                continue
            for noun, value in _self_naming_values(cell.text):
                fits = reading.labels.fits(noun)
                if fits and max(fits, key=fits.__getitem__) == item.name and fits[item.name] > 0.85:
                    tiles = [Tile(page, page.whole)]
                    place = Place(cell.box)
                    claims.append(
                        Claim(item.name, value, cell.text, "", tiles, OCR, "elsewhere", place)
                    )
    values = distinct_values(item.name, (claim.value for claim in claims))
    return claims if len(values) == 1 and values_for(item, values[0], "") else []


def _self_naming_values(text: str) -> Iterator[tuple[str, str]]:
    """Yield each value in a text whose unit or pattern gives its noun, after that noun."""
    known = glossary()
    for figure in figures_in(text):
        is_code = figure.unit in ("G", "T", "MA")  # such as "5G"
        if (noun := known.noun_by_dimension.get(figure.dimension)) and not is_code:
            yield noun, figure.text
    for noun, pattern in known.patterns.items():
        for found in pattern.finditer(text):
            yield noun, found[0]
