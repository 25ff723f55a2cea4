"""One product's way: its images are listed and read, and then the claims are checked and merged."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

from reelvec.errors import MediaError
from reelvec.extract.annotation import Annotator
from reelvec.extract.claims import AttributeReader, Claim, Findings, Place, ProductProblem
from reelvec.extract.gold import Gold
from reelvec.extract.images import Page, Tile
from reelvec.extract.merging import merge
from reelvec.extract.ocr import Shelf
from reelvec.extract.ocr.evidence import RANKS, Evidence, reason_to_hold
from reelvec.extract.output import Row, make_row
from reelvec.extract.products import Product
from reelvec.extract.settings import CheckName, Settings

_OTHER_FILE = "it is not an image or a PDF"


@dataclass(frozen=True)
class Stages:
    settings: Settings
    shelf: Shelf
    readers: Sequence[AttributeReader]
    annotator: Annotator | None
    auditor: Annotator | None
    known: dict[str, Gold] | None

    async def read(self, product: Product) -> tuple[Product, Findings]:
        """All that needs a model. Returns the product with the name that was found for it."""
        findings = Findings(skipped=dict.fromkeys(product.other_files, _OTHER_FILE))
        if product.problem:
            findings.problems.append(ProductProblem("bad_input", product.problem))
            return product, findings
        tiles = await self._tiles(product, findings)
        if tiles and self.annotator and self.settings.identify:
            product = await self.annotator.identify(product, tiles, findings)
        if self.annotator and self.settings.filter_images:
            tiles = await self.annotator.filter(product, tiles, findings)
        await asyncio.gather(*(reader.read(product, tiles, findings) for reader in self.readers))
        order = [reader.name for reader in self.readers]
        findings.claims.sort(key=lambda claim: order.index(claim.reader))
        if self.auditor:
            await self.auditor.audit(product, findings)
        return product, findings

    async def finish(self, product: Product, findings: Findings) -> Row:
        if self.settings.check != "off":
            await self._check(product, findings)
        known = None if self.known is None else self.known.get(product.id, Gold({}))
        return make_row(product, merge(product, findings.claims, known), findings)

    async def _tiles(self, product: Product, findings: Findings) -> list[Tile]:
        async def open_file(name: str) -> list[Page]:
            try:
                return await self.shelf.pages(product.folder, name)
            except MediaError as error:
                findings.problems.append(
                    ProductProblem("unreadable_image", f"{name}: {error.reason}")
                )
                return []

        tiles: list[Tile] = []
        seen: dict[str, Page] = {}
        for page in chain(*await asyncio.gather(*map(open_file, dict.fromkeys(product.images)))):
            findings.drawn |= {page.name: page.path} if page.is_drawn else {}
            if (first := seen.setdefault(page.pixels, page)) is not page:
                findings.skipped[page.name] = f"it repeats {first.name}"
            elif not page.boxes:
                findings.skipped[page.name] = "it is blank"
            else:
                tiles += [
                    Tile(page, box) for box in (page.boxes if self.settings.tile else [page.whole])
                ]
        return tiles

    async def _check(self, product: Product, findings: Findings) -> None:
        async def read_page(page: Page) -> Evidence | None:
            try:
                return Evidence(await self.shelf.lines(page), product.schema)
            except MediaError as error:
                findings.problems.append(
                    ProductProblem("unreadable_image", f"{page.name}: {error.reason}")
                )
                return None

        claims = filter(_is_due, findings.claims)
        pages = list(dict.fromkeys(tile.page for claim in claims for tile in claim.tiles))
        found = dict(zip(pages, await asyncio.gather(*map(read_page, pages)), strict=True))

        def check_all() -> list[Claim]:
            strictness = self.settings.check
            return [own for claim in findings.claims for own in _checked(claim, found, strictness)]

        findings.claims = await asyncio.to_thread(check_all)


def _is_due(claim: Claim) -> bool:
    return claim.check == "unchecked" and not claim.held


def _checked(
    claim: Claim, found: dict[Page, Evidence | None], strictness: CheckName
) -> list[Claim]:
    """A claim goes to the image that bears it out best, and to the rows that OCR finds it in."""
    if not _is_due(claim):
        return [claim]
    pages = dict.fromkeys(tile.page for tile in claim.tiles)
    verdicts = {page: evidence.check(claim) for page in pages if (evidence := found[page])}
    places: list[Place] = []
    if verdicts:
        best = min(verdicts, key=lambda page: RANKS.index(verdicts[page].check))
        claim.check, places = verdicts[best]
        claim.tiles = sorted(claim.tiles, key=lambda tile: tile.page != best)
    claim.held = reason_to_hold(claim, strictness)
    return [replace(claim, place=p, variant=p.variant or claim.variant) for p in places] or [claim]
