"""An extraction run: all the products of a list go through `stages`, many at a time.

Two sets of workers share one event loop. Reading workers take products and put questions to the
models. Checking workers take what was read from a queue, check it with OCR and write the row. OCR
may be the slower of the two, and with a queue of its own it never leaves a model without work.
"""

import math
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anyio

from reelvec.errors import InputError, ModelError
from reelvec.extract.cache import work_folder
from reelvec.extract.chat.client import ChatClient, Usage, run_loop
from reelvec.extract.claims import Findings, ProductProblem
from reelvec.extract.output import Row, RowFile, make_row
from reelvec.extract.products import Product, ProductList, split_by_image
from reelvec.extract.settings import Settings, is_chat
from reelvec.extract.stages import Stages, open_stages
from reelvec.progress import Advance, Progress
from reelvec.results import Failure

_CHECKING_WORKERS = 64
_OCR_READING_WORKERS = 8
# With the models, these settings are a run's setup: rows that differ in them never share a file.
_SETUP_OPTIONS = ("strategy", "prompt", "check", "thinking", "tile", "identify", "filter_images")
# What an estimate expects of an answer.
_TOKENS_PER_VALUE = 40
_TOKENS_PER_EMPTY_ANSWER = 10


@dataclass
class Report:
    """What an extraction run did.

    Attributes:
        products: How many products the run took on.
        outcomes: How many of them are "done", "partial" and "failed".
        values: How many values are reported.
        held: How many values are held back, and so are not reported as facts.
        conflicts: How many properties have values that conflict.
        other_files: How many files in the products' folders are neither images nor PDFs.
        readers: The names of the models that read, with "ocr" for OCR.
        usage: The requests and tokens that the run spent.
        seconds: How long the run took.
        stopped: Why the run sent no more requests, if it stopped early.
        capped: Whether it stopped at the token cap.
        failed: Each problem of a product, under its id, and each input that is no product.
        files: The paths that were written: "rows", the review's "table", "sheet" and "page", and
            "replaced" if earlier rows were moved aside.
    """

    products: int = 0
    outcomes: dict[str, int] = field(default_factory=lambda: {"done": 0, "partial": 0, "failed": 0})
    values: int = 0
    held: int = 0
    conflicts: int = 0
    other_files: int = 0
    readers: list[str] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0
    stopped: str | None = None
    capped: bool = False
    failed: list[Failure] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)


def extract(
    catalogue: ProductList,
    out: str | os.PathLike[str],
    settings: Settings | None = None,
    review: bool = True,
    progress: bool = False,
) -> Report:
    """Read the attributes of each product from its images, and write a row for it.

    Every reply is cached, so running again pays only for what is new. A product that cannot be
    read gets a failed row, and the run goes on.

    Args:
        catalogue: The products, from `read_products`.
        out: The JSON Lines file to write. An earlier run's file is resumed.
        settings: The models and options. By default, OCR reads.
        review: Whether to write the table, the review sheet and the review page beside `out`.
        progress: Whether to show progress on standard error.

    Returns:
        The run's counts, its problems and the files that it wrote.
    """
    started = time.perf_counter()
    settings = settings or Settings()
    out = Path(out)
    all_products = _products_to_read(catalogue, settings)
    products = all_products[: settings.limit]
    _require_ocr_if_used(settings)
    report = Report(
        products=len(products),
        other_files=sum(len(product.other_files) for product in products),
        failed=list(catalogue.failed),
        files={"rows": str(out)},
    )
    with RowFile(out, (product.id for product in all_products)) as output:
        with Progress(progress).stage("Reading", len(products), "products") as advance:
            run_loop(partial(_extract_all, products, settings, output, report, advance))
        if output.moved_to:
            report.files["replaced"] = str(output.moved_to)
        if review:
            from reelvec.extract.review_files import write_review

            report.files |= write_review(out, output.rows, progress)
    report.failed.sort()
    report.seconds = round(time.perf_counter() - started, 3)
    return report


def _products_to_read(catalogue: ProductList, settings: Settings) -> list[Product]:
    products = list(catalogue.products)
    if settings.strategy == "single":
        products = list(split_by_image(products))
    if len({product.id for product in products}) < len(products):
        raise InputError("two products or images have the same id")
    return products


def _require_ocr_if_used(settings: Settings) -> None:
    reads_with_ocr = not settings.models or not all(map(is_chat, settings.models))
    if not reads_with_ocr and settings.check == "off":
        return
    if find_spec("rapidocr") and find_spec("onnxruntime"):
        return
    advice = "name a --model" if reads_with_ocr else "turn the evidence check off with --check off"
    raise ModelError(f"OCR needs reelvec's cpu or gpu extra: install one, or {advice}")


async def _extract_all(
    products: Sequence[Product],
    settings: Settings,
    output: RowFile,
    report: Report,
    advance: Advance,
) -> None:
    def write(product: Product, row: Row) -> None:
        _add_relative_paths(row, product, output.path)
        output.put(row)
        _count_row(report, row)
        advance(1)

    async with open_stages(settings, Path(settings.cache or work_folder(output.path))) as stages:
        report.readers = [reader.name for reader in stages.readers]
        report.usage = stages.client.usage
        output.start(_setup_of(settings, report.readers))
        await _read_and_check(products, stages, write)
        report.stopped = stages.client.stopped or None
        report.capped = stages.client.capped


async def _read_and_check(
    products: Sequence[Product], stages: Stages, write: Callable[[Product, Row], None]
) -> None:
    """Run the reading workers and the checking workers, until every product's row is written."""
    to_check, queued = anyio.create_memory_object_stream[tuple[Product, Findings]](len(products))

    async def read(product: Product) -> None:
        if stages.client.stopped:
            findings = Findings(problems=[ProductProblem("not_read", stages.client.stopped)])
            write(product, make_row(product, [], findings))
        else:
            to_check.send_nowait(await stages.read(product))

    async def read_all() -> None:
        with to_check:
            await _run_reading_workers(read, products, stages.settings)

    async def check_queued() -> None:
        async for product, findings in queued:
            write(product, await stages.finish(product, findings))

    checking_workers = [check_queued] * _CHECKING_WORKERS
    with queued:
        await _run_together([read_all, *checking_workers])


async def _run_reading_workers(
    read: Callable[[Product], Awaitable[None]], products: Sequence[Product], settings: Settings
) -> None:
    """Call `read` on each product, so many at once that even one-image products fill every slot."""
    remaining = iter(products)

    async def worker() -> None:
        for product in remaining:
            await read(product)

    if any(map(is_chat, settings.models)):
        worker_count = 2 * settings.concurrency + 2
    else:
        worker_count = _OCR_READING_WORKERS
    await _run_together([worker] * worker_count)


async def _run_together(workers: Sequence[Callable[[], Any]]) -> None:
    """Run coroutine functions at once. The first error cancels the rest, and is raised as it is."""
    try:
        async with anyio.create_task_group() as group:
            for worker in workers:
                group.start_soon(worker)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


def _setup_of(settings: Settings, reader_names: list[str]) -> dict[str, Any]:
    return {
        "models": reader_names,
        **{name: getattr(settings, name) for name in _SETUP_OPTIONS},
        "auditor": settings.auditor.name if settings.auditor else None,
    }


def _add_relative_paths(row: Row, product: Product, out: Path) -> None:
    """Say where a row's images are, as seen from the folder of the output file."""
    out_folder = out.parent.resolve()
    row["image_folder"] = os.path.relpath(os.path.realpath(product.folder), out_folder)
    for name, path in row.get("pdf_pages", {}).items():
        row["pdf_pages"][name] = os.path.relpath(os.path.realpath(path), out_folder)


def _count_row(report: Report, row: Row) -> None:
    reported = row["prediction_cpv_results"]
    report.outcomes[row["outcome"]] += 1
    report.values += len(reported)
    report.held += len(row["held"])
    report.conflicts += len({value["property_name"] for value in reported if "conflict" in value})
    report.failed += [Failure(row["item_id"], problem["cause"]) for problem in row["problems"]]


def estimate(
    catalogue: ProductList, out: Path | None, settings: Settings, progress: bool = False
) -> dict[str, Any]:
    """Count the requests and tokens that a run would still need. Nothing is sent or written."""
    products = _products_to_read(catalogue, settings)[: settings.limit]
    failed = list(catalogue.failed)
    with (
        TemporaryDirectory() as scratch,
        Progress(progress).stage("Counting", len(products), "products") as advance,
    ):
        cache_folder = Path(settings.cache or (work_folder(out) if out else scratch))
        if not cache_folder.is_dir():
            cache_folder = Path(scratch)
        client = run_loop(partial(_dry_run, products, settings, cache_folder, failed, advance))
    return {
        "products": len(products),
        "images": sum(len(product.images) for product in products),
        **_project_cost(products, settings, client),
        "failed": sorted(failed),
    }


async def _dry_run(
    products: Sequence[Product],
    settings: Settings,
    cache_folder: Path,
    failed: list[Failure],
    advance: Advance,
) -> ChatClient:
    """Read with a client that only counts, and return it. Bad inputs are added to `failed`."""
    async with open_stages(settings, cache_folder, dry_run=True) as stages:

        async def read(product: Product) -> None:
            _, findings = await stages.read(product)
            for problem in findings.problems:
                if problem.kind in ("bad_input", "unreadable_image"):
                    failed.append(Failure(product.id, problem.cause))
            advance(1)

        await _run_reading_workers(read, products, settings)
    return stages.client


def _project_cost(
    products: Sequence[Product], settings: Settings, client: ChatClient
) -> dict[str, int | None]:
    """Add to a dry run's counts what it cannot see: the answers, the audit and the time."""
    requests = client.usage.requests
    input_tokens = client.usage.input_tokens
    cached = client.usage.cached
    model_count = sum(map(is_chat, settings.models))
    property_count = sum(len(product.schema) for product in products)
    uncached_share = requests / max(1, requests + cached)
    value_tokens = round(uncached_share * property_count * model_count * _TOKENS_PER_VALUE)
    if settings.auditor:  # it sees each image again, unless no value was read there
        requests += requests // max(1, model_count)
        input_tokens += input_tokens // max(1, model_count)
    expected_output = value_tokens + _TOKENS_PER_EMPTY_ANSWER * requests
    most_output = requests * settings.max_tokens
    rounds = math.ceil(requests / settings.concurrency)
    return {
        "requests": requests,
        "cached": cached,
        "input_tokens": input_tokens,
        "output_tokens": min(most_output, expected_output),
        "most_output_tokens": most_output,
        "seconds": round(rounds * client.cached_seconds / cached) if cached else None,
    }
