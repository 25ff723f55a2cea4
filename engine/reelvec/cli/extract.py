"""The extract and review commands."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from reelvec.cli import options, output
from reelvec.errors import InputError
from reelvec.extract.settings import CheckName, Model, PromptName, ReaderName, Settings, Strategy

_DEFAULT = Settings()
_MODELS, _STEPS, _RUN = "Models", "Steps", "Limits and resuming"
_SHOWN_FAILURES = 20


def _option(panel: str, help: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=help, rich_help_panel=panel, **more)


def extract(
    products: Annotated[
        Path,
        typer.Argument(help="JSON Lines, CSV, xlsx, or a folder with a folder for each product."),
    ],
    out: Annotated[
        Path | None, Option("--output", "-o", metavar="OUT.jsonl", help="A row for each product.")
    ] = None,
    schema: Annotated[
        Path | None, Option(metavar="FILE", help="The properties, for all or by category.")
    ] = None,
    images: Annotated[
        Path | None,
        Option(metavar="DIR", help="Where image paths start.", show_default="beside PRODUCTS"),
    ] = None,
    encoding: options.Encoding = "utf-8-sig",
    dry_run: Annotated[
        bool, Option("--dry-run", help="Estimate the requests and tokens; send nothing.")
    ] = False,
    review: Annotated[bool, Option(help="Write the table, and the review sheet and page.")] = True,
    as_json: options.Json = False,
    model: Annotated[
        list[str] | None,
        _option(_MODELS, "Several give the union of their values.", show_default="ocr"),
    ] = None,
    url: Annotated[
        list[str] | None, _option(_MODELS, "The server; one, or one for each model.")
    ] = None,
    api_key_env: Annotated[
        list[str] | None,
        _option(_MODELS, "The variable with each server's key, or none.", metavar="NAME"),
    ] = None,
    reader: Annotated[ReaderName, _option(_MODELS, "The library, or the server's API.")] = "auto",
    thinking: Annotated[
        bool | None, _option(_MODELS, "Let the model think first.", show_default="the model's own")
    ] = None,
    constrain: Annotated[bool, _option(_MODELS, "Hold the answer to a JSON schema.")] = True,
    vllm_args: Annotated[str, _option(_MODELS, "Arguments of vllm.LLM.", metavar="JSON")] = "{}",
    strategy: Annotated[
        Strategy, _option(_STEPS, "single makes a row of each image.")
    ] = "per-image",
    prompt: Annotated[
        PromptName, _option(_STEPS, "simple allows names beyond the schema.")
    ] = "strict",
    check: Annotated[
        CheckName, _option(_STEPS, "loose also passes a number that is printed with no label.")
    ] = "strict",
    tile: Annotated[bool, _option(_STEPS, "Cut tall images into overlapping tiles.")] = True,
    identify: Annotated[
        bool, _option(_STEPS, "Have the product named first.", "--identify")
    ] = False,
    filter_images: Annotated[
        bool, _option(_STEPS, "Have useless images dropped first.", "--filter")
    ] = False,
    auditor: Annotated[str | None, _option(_STEPS, "A model that checks each value.")] = None,
    auditor_url: Annotated[
        str | None, _option(_STEPS, "Its server.", show_default="the first --url")
    ] = None,
    auditor_key_env: Annotated[str | None, _option(_STEPS, "Its key's variable.")] = None,
    known: Annotated[
        Path | None, _option(_STEPS, "Values that override what is read.", metavar="FILE")
    ] = None,
    limit: Annotated[int | None, _option(_RUN, "Read only the first products.")] = None,
    token_cap: Annotated[int | None, _option(_RUN, "Spend at most this many tokens.")] = None,
    concurrency: Annotated[
        int, _option(_RUN, "Requests at once, to a server.")
    ] = _DEFAULT.concurrency,
    max_tokens: Annotated[int, _option(_RUN, "Of one answer.")] = _DEFAULT.max_tokens,
    max_images: Annotated[int, _option(_RUN, "In one joint request.")] = _DEFAULT.max_images,
    max_side: Annotated[
        int, _option(_RUN, "Of an image as it is sent, in pixels.")
    ] = _DEFAULT.max_side,
    follow_ups: Annotated[
        int, _option(_RUN, "How often a cut-off question is halved, and then continued.")
    ] = _DEFAULT.follow_ups,
    timeout: Annotated[float, _option(_RUN, "Of one try, in seconds.")] = _DEFAULT.timeout_seconds,
    retries: Annotated[int, _option(_RUN, "After a 429, a 5xx or a stall.")] = _DEFAULT.retries,
    retry_failed: Annotated[
        bool, _option(_RUN, "Send refused and unusable requests again.", "--retry-failed")
    ] = False,
    cache: Annotated[
        Path | None,
        _option(_RUN, "Where replies are kept.", metavar="DIR", show_default="OUT.jsonl.cache"),
    ] = None,
) -> None:
    """Read each product's images into property-value pairs, with evidence.

    Example: reelvec extract products/ --schema schema.txt -o values.jsonl
    """
    from reelvec.extract import run
    from reelvec.extract.ocr import OCR_NOTICE
    from reelvec.extract.products import read_products

    models = _models(model or [], url or [], api_key_env or [], reader)
    settings = Settings(
        models=models,
        auditor=_auditor(auditor, auditor_url, auditor_key_env, models),
        strategy=strategy, prompt=prompt, check=check, thinking=thinking, constrain=constrain,
        tile=tile, identify=identify, filter_images=filter_images, known=known, limit=limit,
        token_cap=token_cap, concurrency=concurrency, max_tokens=max_tokens, max_images=max_images,
        max_side=max_side, follow_ups=follow_ups, timeout_seconds=timeout, retries=retries,
        retry_failed=retry_failed, cache=cache, encoding=encoding,
        vllm_args=_json_object(vllm_args),
    )  # fmt: skip
    if out is None and not dry_run:
        raise InputError("name the output with -o OUT.jsonl")
    catalogue = read_products(products, schema, images, encoding)
    if not models:
        output.note(OCR_NOTICE)
    if dry_run or out is None:
        counts = run.estimate(catalogue, out, settings, progress=True)
        shown = counts if as_json else counts | {"failed": len(counts["failed"])}
        output.print_fields(shown, as_json)
        output.finish(counts["failed"][:_SHOWN_FAILURES])
        return
    try:
        report = run.extract(catalogue, out, settings, review, progress=True)
    except KeyboardInterrupt:
        output.finish([], whole=False)
        return
    (output.print_json if as_json else _print_report)(asdict(report))
    if len(report.failed) > _SHOWN_FAILURES:
        output.note(f"{len(report.failed)} problems, all in {out}; the first are:")
    if (report.stopped and not report.capped) or report.outcomes["failed"] == report.products:
        cause = report.stopped or report.failed[0].reason
        output.fail(f"{'the run stopped' if report.stopped else 'no product was read'}: {cause}")
        raise typer.Exit(output.FAILED)
    output.finish(report.failed[:_SHOWN_FAILURES])


def review(
    sheet: Annotated[Path, typer.Argument(help="A review sheet with verdicts or corrections.")],
    out: Annotated[
        Path, Option("--output", "-o", metavar="GOLD.jsonl", help="It is added to, if it is there.")
    ],
    accept_unmarked: Annotated[
        bool, Option("--accept-unmarked", help="Take every reported value with no mark as right.")
    ] = False,
    encoding: options.Encoding = "utf-8-sig",
    as_json: options.Json = False,
) -> None:
    """Turn a reviewed sheet into gold, for `eval attributes --gold` and `extract --known`.

    Example: reelvec review values.review.xlsx -o gold.jsonl
    """
    from reelvec.extract.corrections import import_review

    output.print_fields(import_review(sheet, out, accept_unmarked, encoding), as_json)


def _models(names: list[str], urls: list[str], keys: list[str], reader: ReaderName) -> list[Model]:
    if not (names or urls) and (reader != "auto" or keys):
        raise InputError("name a --model, or a server with --url")
    if len(urls) > 1 and len(names) not in (0, len(urls)):
        raise InputError("give one --url for all models, or one for each")
    if keys and len(keys) != len(urls):  # or one server would get another's key
        raise InputError("give --api-key-env once for each --url; `none` stands for no key")
    servers: list[tuple[str | None, str | None]] = [
        (url, None if key == "none" else key)
        for url, key in zip(urls, keys or ["none"] * len(urls), strict=True)
    ]
    names = names or [""] * len(urls)
    places = servers if len(servers) > 1 else (servers or [(None, None)]) * len(names)
    return [Model(name, url, reader, key) for name, (url, key) in zip(names, places, strict=True)]


def _auditor(
    name: str | None, url: str | None, key: str | None, models: list[Model]
) -> Model | None:
    if url:
        return Model(name or "", url, api_key_env=key)
    if key and not name:
        raise InputError("name the --auditor")
    first = models[0] if models else Model()
    return Model(name, first.url, first.reader, key or first.api_key_env) if name else None


def _json_object(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text).items())
    except (ValueError, AttributeError):
        example = '{"tensor_parallel_size": 2}'
        raise InputError(f"--vllm-args takes a JSON object, such as '{example}'") from None


def _print_report(report: dict[str, Any]) -> None:
    outcomes = ", ".join(f"{count} {outcome}" for outcome, count in report["outcomes"].items())
    output.say(f"{report['products']} products in {report['seconds']:.1f} s: {outcomes}")
    output.say("{values} values, {conflicts} conflicts, {held} held for review".format(**report))
    if (usage := report["usage"])["requests"] or usage["cached"]:
        line = "{requests} requests, {cached} cached; {input_tokens} tokens in, {output_tokens} out"
        output.say(line.format(**usage))
    if report["other_files"]:
        output.say(f"{report['other_files']} files are not images or PDFs; see `skipped_images`")
    for kind, path in report["files"].items():
        output.say(f"{kind}: {path}")
