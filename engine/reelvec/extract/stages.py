"""The stages that one product goes through, from its image files to its row.

`Stages.read` loads the images and gathers the readers' claims, and makes every request to a chat
model. `Stages.finish` checks the claims with OCR and merges them. They are apart so that a run can
keep the model busy with further products while OCR checks the earlier ones.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import anyio

from reelvec.errors import MediaError
from reelvec.extract.cache import open_cache
from reelvec.extract.chat import Chat
from reelvec.extract.chat.client import ChatClient, open_chat
from reelvec.extract.claims import AttributeReader, Findings, ProductProblem, merge_claims
from reelvec.extract.gold import Gold, read_gold
from reelvec.extract.images import Page, PageLoader, Tile
from reelvec.extract.llm_reader import Annotator, LlmReader
from reelvec.extract.ocr.engine import OcrEngine
from reelvec.extract.ocr.evidence import check_claims, pages_lacking_a_number
from reelvec.extract.ocr.reader import OcrReader, names_in_print, read_pages
from reelvec.extract.output import Row, make_row
from reelvec.extract.products import Product
from reelvec.extract.settings import OCR, Model, Settings, chat_models, is_chat


@dataclass(frozen=True, kw_only=True)
class Stages:
    """The stages of a product, with the readers and caches that all products share.

    Before the readers, `annotator` may name the product and drop useless tiles. After them,
    `auditor` may hold claims that it rejects. `known` values overrule what was read.
    """

    settings: Settings
    page_loader: PageLoader
    ocr: OcrEngine
    client: ChatClient
    readers: Sequence[AttributeReader]
    annotator: Annotator | None  # the first chat model
    auditor: Annotator | None
    known: dict[str, Gold] | None  # by product id

    async def read(self, product: Product) -> tuple[Product, Findings]:
        """Load a product's tiles, and gather every reader's claims about them.

        The product comes back too, since identifying it gives it a new `entity`.
        """
        findings = Findings()
        for name in product.other_files:
            findings.skipped[name] = "it is not an image or a PDF"
        if product.problem:
            findings.problems.append(ProductProblem("bad_input", product.problem))
            return product, findings

        tiles = await self._load_tiles(product, findings)
        if tiles and self.annotator and self.settings.identify:
            product = await self.annotator.identify(product, tiles, findings)
        if self.annotator and self.settings.filter_images:
            tiles = await self.annotator.filter_tiles(product, tiles, findings)

        findings.tiles = tiles
        await asyncio.gather(*(reader.read(product, tiles, findings) for reader in self.readers))
        reader_names = [reader.name for reader in self.readers]
        findings.claims.sort(key=lambda claim: reader_names.index(claim.reader))
        if self.auditor:
            await self.auditor.audit(product, findings)
        return product, findings

    async def finish(self, product: Product, findings: Findings) -> Row:
        """Check the claims against OCR, merge them, and return the product's row."""
        if not self.annotator:  # with no model, nothing has looked at the pictures
            findings.may_be_shown |= {item.name for item in product.schema}
        elif self.settings.check != "off":
            await self._check_evidence(product, findings)
        known = None if self.known is None else self.known.get(product.id, Gold({}))
        values = merge_claims(product, findings.claims, known)
        return make_row(product, values, findings)

    async def _load_tiles(self, product: Product, findings: Findings) -> list[Tile]:
        """Return the tiles to read. Blank pages, repeats and bad files go into `findings`."""

        async def load_file(name: str) -> list[Page]:
            try:
                return await self.page_loader.load(product.folder, name)
            except MediaError as error:
                findings.add_unreadable(name, error.reason)
                return []

        pages_by_file = await asyncio.gather(*map(load_file, dict.fromkeys(product.images)))
        tiles: list[Tile] = []
        first_with_pixels: dict[str, Page] = {}
        for page in chain.from_iterable(pages_by_file):
            if page.is_rendered:
                findings.rendered[page.name] = page.path
            first = first_with_pixels.setdefault(page.pixel_hash, page)
            if first is not page:
                findings.skipped[page.name] = f"it repeats {first.name}"
            elif not page.boxes:
                findings.skipped[page.name] = "it is blank"
            elif self.settings.tile:
                tiles += [Tile(page, box) for box in page.boxes]
            else:
                tiles.append(Tile(page, page.whole))
        return tiles

    async def _check_evidence(self, product: Product, findings: Findings) -> None:
        """Check a model's claims against the pages, and note which properties those print."""
        product_pages = list(dict.fromkeys(tile.page for tile in findings.tiles))
        readings = await read_pages(self.ocr, product, product_pages, findings)
        findings.may_be_shown |= await asyncio.to_thread(names_in_print, readings)
        all_readings = {page: [reading] for page, reading in readings.items()}
        # What a PDF's own text lacks may be in one of its pictures or drawings.
        doubted = await asyncio.to_thread(pages_lacking_a_number, findings.claims, readings)
        second_look = await read_pages(self.ocr, product, doubted, findings, by_ocr=True)
        for page, reading in second_look.items():
            all_readings[page].append(reading)
        findings.claims = await asyncio.to_thread(
            check_claims, findings.claims, all_readings, self.settings.check
        )


@asynccontextmanager
async def open_stages(
    settings: Settings, cache_folder: Path, dry_run: bool = False
) -> AsyncIterator[Stages]:
    """Open the cache, the thread pools and the models of a run, and close them at its end.

    A dry run only counts requests, so it has no OCR reader.
    """
    known = read_gold(Path(settings.known), settings.encoding) if settings.known else None
    async with AsyncExitStack() as exits:
        cache = exits.enter_context(open_cache(cache_folder))
        page_loader = exits.enter_context(closing(PageLoader(cache, cache_folder / "pdf-pages")))
        ocr = exits.enter_context(closing(OcrEngine(cache)))
        client = ChatClient(cache, settings, dry_run)

        chats: dict[Model, Chat] = {}
        for model in chat_models(settings):
            chats[model] = await open_chat(model, settings)
            exits.push_async_callback(_close_even_if_cancelled, chats[model])

        readers: list[AttributeReader] = []
        for model in dict.fromkeys(settings.models or [Model(OCR)]):
            if is_chat(model):
                readers.append(LlmReader(chats[model], client, settings))
            elif not dry_run:
                readers.append(OcrReader(ocr))

        first_model = next(filter(is_chat, settings.models), None)
        yield Stages(
            settings=settings,
            page_loader=page_loader,
            ocr=ocr,
            client=client,
            readers=readers,
            annotator=Annotator(chats[first_model], client) if first_model else None,
            auditor=Annotator(chats[settings.auditor], client) if settings.auditor else None,
            known=known,
        )


async def _close_even_if_cancelled(chat: Chat) -> None:
    with anyio.CancelScope(shield=True):
        await chat.close()
