"""The reader that needs no model."""

import asyncio
from collections.abc import Iterator, Sequence

from reelvec.errors import MediaError
from reelvec.extract.claims import Claim, Findings
from reelvec.extract.inputs.products import Product
from reelvec.extract.ocr.layout import Layout, Pair, place_of
from reelvec.extract.pages import Page, Tile
from reelvec.extract.settings import OCR
from reelvec.extract.shelf import Shelf
from reelvec.extract.values.lists import split_values, with_shared_unit
from reelvec.extract.values.meaning import is_bare, unit_in_name

ABOUT = (
    "reading with OCR, which finds only values that are printed beside or under a property's name; "
    "it cannot see colours, shapes or drawings, and knows no synonyms. Name a --model for those"
)
_SURE = 0.8  # RapidOCR's score; below it, it has often dropped or changed a character


class OcrReader:
    name = OCR

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf

    async def read(self, product: Product, tiles: Sequence[Tile], findings: Findings) -> None:
        pages = dict.fromkeys(tile.page for tile in tiles)
        for claims in await asyncio.gather(*(self._read(product, p, findings) for p in pages)):
            findings.claims += claims

    async def _read(self, product: Product, page: Page, findings: Findings) -> list[Claim]:
        tiles = [Tile(page, page.whole)]
        try:
            lines = await self._shelf.lines(page)
        except MediaError as error:
            findings.add_problem("unreadable_image", tiles, error.reason)
            return []
        findings.answered += 1
        claims = []
        pairs = await asyncio.to_thread(lambda: Layout(lines, product.schema).pairs)
        for pair in pairs:
            printed, place = f"{pair.label.text}: {pair.cell.text}", place_of(pair, pairs)
            held = "" if pair.cell.score >= _SURE else "OCR is unsure of it"
            claims += [
                Claim(pair.name, value, printed, pair.variant, tiles, OCR, "confirmed", place, held)
                for value in values_in(pair)
            ]
        return claims


def values_in(pair: Pair) -> Iterator[str]:
    """A bare number gets its column's unit, unless the property's own name carries that."""
    unit = "" if pair.unit == unit_in_name(pair.name)[1] else pair.unit
    for piece in with_shared_unit(split_values(pair.cell.text)):
        if any(map(str.isalnum, piece)) and piece.upper() != "N/A":
            yield piece + unit if is_bare(piece) else piece
