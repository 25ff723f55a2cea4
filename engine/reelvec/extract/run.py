"""Extract a catalogue: many products at once, so that the model always has work."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anyio

from reelvec.errors import InputError, ModelError
from reelvec.extract.annotation import Annotator
from reelvec.extract.cache import open_cache, work_folder
from reelvec.extract.chat import Chat
from reelvec.extract.chat.client import ChatClient, Usage, open_chat, run_loop
from reelvec.extract.chat_reader import ChatReader
from reelvec.extract.claims import AttributeReader, Findings, ProductProblem
from reelvec.extract.gold import read_gold
from reelvec.extract.ocr import OcrReader, Shelf
from reelvec.extract.output import Output, Row, make_row
from reelvec.extract.products import Product, ProductList, one_for_each_image
from reelvec.extract.settings import OCR, Model, Settings, is_chat
from reelvec.extract.stages import Stages
from reelvec.progress import Advance, Progress
from reelvec.results import Failure

_TOKENS_A_VALUE = 40
_CHECKERS = 64
_IN_RECIPE = ("strategy", "prompt", "check", "thinking", "tile", "identify", "filter_images")


@dataclass
class Report:
    """`failed` has each problem of a product, by its id, and each input that is no product."""

    products: int = 0
    outcomes: dict[str, int] = field(default_factory=lambda: {"done": 0, "partial": 0, "failed": 0})
    values: int = 0
    held: int = 0
    conflicts: int = 0
    other_files: int = 0  # in products' folders, and neither images nor PDFs
    readers: list[str] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0
    stopped: str | None = None  # why the run sent no more
    capped: bool = False
    failed: list[Failure] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)

    def count(self, row: Row) -> None:
        reported = row["prediction_cpv_results"]
        self.outcomes[row["outcome"]] += 1
        self.values += len(reported)
        self.held += len(row["held"])
        self.conflicts += len({value["property_name"] for value in reported if "conflict" in value})
        self.failed += [Failure(row["item_id"], problem["cause"]) for problem in row["problems"]]


def extract(
    catalogue: ProductList,
    out: str | os.PathLike[str],
    settings: Settings | None = None,
    review: bool = True,
    progress: bool = False,
) -> Report:
    """Write a row for each product to `out`, and with `review` the files for people beside it.

    Every reply is kept, so running again pays only for what is new.
    """
    settings, path, start = settings or Settings(), Path(out), time.perf_counter()
    everything = _listed(catalogue, settings)
    products = everything[: settings.limit]
    uses_ocr = not settings.models or not all(map(is_chat, settings.models))
    if (uses_ocr or settings.check != "off") and not all(
        map(find_spec, ("rapidocr", "onnxruntime"))
    ):
        way_out = "name a --model" if uses_ocr else "turn the evidence check off with --check off"
        raise ModelError(f"OCR needs reelvec's cpu or gpu extra: install one, or {way_out}")
    report = Report(len(products), failed=list(catalogue.failed), files={"rows": str(path)})
    report.other_files = sum(len(product.other_files) for product in products)
    with Output(path, (product.id for product in everything)) as output:
        with Progress(progress).stage("Reading", len(products), "products") as advance:
            folder = Path(settings.cache or work_folder(path))
            run_loop(
                lambda: _Run(settings, folder, report, advance).extract(products, output, path)
            )
        report.files |= {"replaced": str(output.moved_to)} if output.moved_to else {}
        if review:
            from reelvec.extract.review import write_review

            report.files |= write_review(path, output.rows)
    report.failed.sort()
    report.seconds = round(time.perf_counter() - start, 3)
    return report


def estimate(
    catalogue: ProductList, out: Path | None, settings: Settings, progress: bool = False
) -> dict[str, Any]:
    """Count the requests and tokens that a run would still need. Nothing is sent or written."""
    products = _listed(catalogue, settings)[: settings.limit]
    report = Report(len(products), failed=list(catalogue.failed))
    with (
        TemporaryDirectory() as scratch,
        Progress(progress).stage("Counting", len(products), "products") as advance,
    ):
        folder = Path(settings.cache or (work_folder(out) if out else scratch))
        run = _Run(settings, folder if folder.is_dir() else Path(scratch), report, advance)
        cached_seconds = run_loop(lambda: run.estimate(products))
    usage, properties = report.usage, sum(len(product.schema) for product in products)
    share = usage.requests / (usage.requests + usage.cached or 1)
    answers = share * properties * sum(map(is_chat, settings.models)) * _TOKENS_A_VALUE
    if settings.auditor:  # it sees each image again, unless no value was read there
        readers = max(1, sum(map(is_chat, settings.models)))
        usage.requests += usage.requests // readers
        usage.input_tokens += usage.input_tokens // readers
    rounds = -(-usage.requests // settings.concurrency)
    most = usage.requests * settings.max_tokens
    return {
        "products": len(products),
        "images": sum(len(product.images) for product in products),
        "requests": usage.requests,
        "cached": usage.cached,
        "input_tokens": usage.input_tokens,
        "output_tokens": min(most, round(answers) + 10 * usage.requests),
        "most_output_tokens": most,
        "seconds": round(rounds * cached_seconds / usage.cached) if usage.cached else None,
        "failed": sorted(report.failed),
    }


def _listed(catalogue: ProductList, settings: Settings) -> list[Product]:
    is_single = settings.strategy == "single"
    products = list(one_for_each_image(catalogue.products) if is_single else catalogue.products)
    if len({product.id for product in products}) < len(products):
        raise InputError("two products or images have the same id")
    return products


@dataclass
class _Run:
    settings: Settings
    folder: Path
    report: Report
    advance: Advance

    async def extract(self, products: Sequence[Product], output: Output, path: Path) -> None:
        async with AsyncExitStack() as exits:
            stages, asker = await self._open(exits, dry_run=False)
            recipe: dict[str, Any] = {"models": self.report.readers}
            recipe |= {name: getattr(self.settings, name) for name in _IN_RECIPE}
            recipe |= {"auditor": self.settings.auditor and self.settings.auditor.name}
            output.start(recipe)

            def write(product: Product, row: Row) -> None:
                for name, picture in row.get("pdf_pages", {}).items():
                    row["pdf_pages"][name] = _seen_from(path, picture)
                folder = _seen_from(path, product.folder)
                output.put(row | {"image_folder": folder, "recipe": recipe})
                self.report.count(row)
                self.advance(1)

            # Checks have a queue of their own: OCR may be the slower, and must not stall the model.
            send, waiting = anyio.create_memory_object_stream[tuple[Product, Findings]](
                len(products)
            )

            async def check() -> None:
                async for product, findings in waiting:
                    write(product, await stages.finish(product, findings))

            async def read(remaining: Iterator[Product]) -> None:
                for product in remaining:
                    if asker.stopped:
                        findings = Findings(problems=[ProductProblem("not_read", asker.stopped)])
                        write(product, make_row(product, [], findings))
                    else:
                        send.send_nowait(await stages.read(product))

            async def read_all() -> None:
                with send:
                    await self._workers(read, products)

            with waiting:
                await _together([read_all, *[check] * _CHECKERS])
            self.report.stopped, self.report.capped = asker.stopped or None, asker.capped

    async def estimate(self, products: Sequence[Product]) -> float:
        """Return how long the cached replies took."""
        async with AsyncExitStack() as exits:
            stages, asker = await self._open(exits, dry_run=True)

            async def count(remaining: Iterator[Product]) -> None:
                for product in remaining:
                    problems = (await stages.read(product))[1].problems
                    lasting = (p for p in problems if p.kind in ("bad_input", "unreadable_image"))
                    self.report.failed += [Failure(product.id, p.cause) for p in lasting]
                    self.advance(1)

            await self._workers(count, products)
        return asker.cached_seconds

    async def _workers(self, work: Callable[..., Any], products: Sequence[Product]) -> None:
        """Enough products are open to fill every slot, though each has only one image."""
        remaining, models = iter(products), self.settings.models
        count = 2 * self.settings.concurrency + 2 if any(map(is_chat, models)) else 8
        await _together([lambda: work(remaining)] * count)

    async def _open(self, exits: AsyncExitStack, dry_run: bool) -> tuple[Stages, ChatClient]:
        settings = self.settings
        known = read_gold(Path(settings.known), settings.encoding) if settings.known else None
        memo = exits.enter_context(open_cache(self.folder))
        shelf = exits.enter_context(closing(Shelf(memo, self.folder / "pdf-pages")))
        asker = ChatClient(memo, settings, dry_run)
        self.report.usage = asker.usage
        chats: dict[Model, Chat] = {}
        for model in dict.fromkeys(filter(None, (*settings.models, settings.auditor))):
            if is_chat(model):
                chats[model] = await open_chat(model, settings)
                exits.push_async_callback(_close, chats[model])
        readers: list[AttributeReader] = [
            ChatReader(chats[model], asker, settings) if is_chat(model) else OcrReader(shelf)
            for model in dict.fromkeys(settings.models or [Model(OCR)])
            if is_chat(model) or not dry_run
        ]
        self.report.readers = [reader.name for reader in readers]
        first = next((chats[model] for model in settings.models if model in chats), None)
        annotator = Annotator(first, asker) if first else None
        auditor = Annotator(chats[settings.auditor], asker) if settings.auditor else None
        return Stages(settings, shelf, readers, annotator, auditor, known), asker


def _seen_from(out: Path, path: str | Path) -> str:
    return os.path.relpath(os.path.realpath(path), out.parent.resolve())


async def _together(jobs: Sequence[Callable[[], Any]]) -> None:
    """The first error ends the rest, and is raised as it is."""
    try:
        async with anyio.create_task_group() as group:
            for job in jobs:
                group.start_soon(job)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def _close(chat: Chat) -> None:
    with anyio.CancelScope(shield=True):
        await chat.close()
