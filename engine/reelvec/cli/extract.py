"""The commands that read products' attributes from their images: `extract` and `review`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from typer import Argument, Option

from reelvec.cli import options, output
from reelvec.cli.options import in_panel
from reelvec.errors import InputError
from reelvec.extract.settings import CheckName, Model, PromptName, ReaderName, Settings, Strategy

if TYPE_CHECKING:
    from reelvec.extract.run import Report

_DEFAULTS = Settings()
_MODELS = "Models"
_STEPS = "Steps"
_LIMITS = "Limits and resuming"
_MAX_FAILURES_SHOWN = 20
_NO_KEY = "none"  # as a value of --api-key-env


def extract(
    products: Annotated[
        Path, Argument(help="JSON Lines, CSV, xlsx, or a folder with a folder for each product.")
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
        in_panel(
            _MODELS, "What reads. Several give the union of their values.", show_default="ocr"
        ),
    ] = None,
    url: Annotated[
        list[str] | None, in_panel(_MODELS, "The server: one for all models, or one for each.")
    ] = None,
    api_key_env: Annotated[
        list[str] | None,
        in_panel(_MODELS, "The variable with each server's key, or none.", metavar="NAME"),
    ] = None,
    reader: Annotated[ReaderName, in_panel(_MODELS, "The library, or the server's API.")] = "auto",
    thinking: Annotated[
        bool | None,
        in_panel(_MODELS, "Let the model think first.", show_default="no; a hosted API decides"),
    ] = None,
    constrain: Annotated[bool, in_panel(_MODELS, "Hold the answer to a JSON schema.")] = True,
    vllm_args: Annotated[str, in_panel(_MODELS, "Arguments of vllm.LLM.", metavar="JSON")] = "{}",
    strategy: Annotated[
        Strategy, in_panel(_STEPS, "How images go into requests. single makes a row of each image.")
    ] = "per-image",
    prompt: Annotated[
        PromptName,
        in_panel(_STEPS, "What the model is told. simple allows names beyond the schema."),
    ] = "strict",
    check: Annotated[
        CheckName,
        in_panel(_STEPS, "How values are checked. loose holds only a number that is not printed."),
    ] = "strict",
    tile: Annotated[bool, in_panel(_STEPS, "Cut tall images into overlapping tiles.")] = True,
    identify: Annotated[
        bool, in_panel(_STEPS, "Have the product named first.", "--identify")
    ] = False,
    filter_images: Annotated[
        bool, in_panel(_STEPS, "Have useless images dropped first.", "--filter")
    ] = False,
    auditor: Annotated[str | None, in_panel(_STEPS, "A model that checks each value.")] = None,
    auditor_url: Annotated[
        str | None, in_panel(_STEPS, "The auditor's server.", show_default="the first --url")
    ] = None,
    auditor_key_env: Annotated[
        str | None, in_panel(_STEPS, "The variable with the key of the auditor's server.")
    ] = None,
    known: Annotated[
        Path | None, in_panel(_STEPS, "Values that override what is read.", metavar="FILE")
    ] = None,
    limit: Annotated[int | None, in_panel(_LIMITS, "Read only this many products.")] = None,
    token_cap: Annotated[int | None, in_panel(_LIMITS, "Spend at most this many tokens.")] = None,
    concurrency: Annotated[
        int, in_panel(_LIMITS, "How many requests a server gets at once.")
    ] = _DEFAULTS.concurrency,
    max_tokens: Annotated[
        int, in_panel(_LIMITS, "The most tokens in one answer.")
    ] = _DEFAULTS.max_tokens,
    max_images: Annotated[
        int, in_panel(_LIMITS, "The most images in one joint request.")
    ] = _DEFAULTS.max_images,
    max_side: Annotated[
        int, in_panel(_LIMITS, "The longest side of an image as it is sent, in pixels.")
    ] = _DEFAULTS.max_side,
    follow_ups: Annotated[
        int, in_panel(_LIMITS, "How often a cut-off question is halved, and then continued.")
    ] = _DEFAULTS.follow_ups,
    timeout: Annotated[
        float, in_panel(_LIMITS, "How many seconds one try may take.")
    ] = _DEFAULTS.timeout_seconds,
    retries: Annotated[
        int, in_panel(_LIMITS, "How often to try again after a 429, a 5xx or a stall.")
    ] = _DEFAULTS.retries,
    retry_failed: Annotated[
        bool, in_panel(_LIMITS, "Send refused and unusable requests again.", "--retry-failed")
    ] = False,
    cache: Annotated[
        Path | None,
        in_panel(_LIMITS, "Where replies are kept.", metavar="DIR", show_default="OUT.jsonl.cache"),
    ] = None,
) -> None:
    """Read each product's images into property-value pairs, with evidence.

    Example: reelvec extract products/ --schema schema.txt -o values.jsonl
    """
    from reelvec.extract import run
    from reelvec.extract.ocr.reader import OCR_NOTICE
    from reelvec.extract.products import read_products

    models = _reading_models(model or [], url or [], api_key_env or [], reader)
    settings = Settings(
        models=models,
        auditor=_auditing_model(auditor, auditor_url, auditor_key_env, models),
        thinking=thinking,
        constrain=constrain,
        vllm_args=_parse_vllm_args(vllm_args),
        strategy=strategy,
        prompt=prompt,
        check=check,
        tile=tile,
        identify=identify,
        filter_images=filter_images,
        known=known,
        limit=limit,
        token_cap=token_cap,
        concurrency=concurrency,
        max_tokens=max_tokens,
        max_images=max_images,
        max_side=max_side,
        follow_ups=follow_ups,
        timeout_seconds=timeout,
        retries=retries,
        retry_failed=retry_failed,
        cache=cache,
        encoding=encoding,
    )
    if out is None and not dry_run:
        raise InputError("name the output with -o OUT.jsonl")
    product_list = read_products(products, schema, images, encoding)
    if not models:
        output.note(OCR_NOTICE)
    if dry_run:
        _print_estimate_and_exit(run.estimate(product_list, out, settings, progress=True), as_json)
    assert out is not None
    try:
        report = run.extract(product_list, out, settings, review, progress=True)
    except KeyboardInterrupt:
        output.finish([], interrupted=True)
    if as_json:
        output.print_json(report)
    else:
        _print_extraction_report(report)
    _exit_after_extraction(report, out)


def _reading_models(
    names: list[str], urls: list[str], key_variables: list[str], reader: ReaderName
) -> list[Model]:
    """Pair the values of `--model`, `--url` and `--api-key-env`. With none, OCR alone reads."""
    if not (names or urls) and (reader != "auto" or key_variables):
        raise InputError("name a --model, or a server with --url")
    if names and len(urls) > 1 and len(names) != len(urls):
        raise InputError("give one --url for all models, or one for each")
    if key_variables and len(key_variables) != len(urls):  # or a server would get another's key
        raise InputError("give --api-key-env once for each --url; `none` stands for no key")
    if not urls:
        return [Model(name, reader=reader) for name in names]
    if not names:
        names = [""] * len(urls)  # each server is asked for its model's name
    if not key_variables:
        key_variables = [_NO_KEY] * len(urls)
    models = []
    for index, name in enumerate(names):
        server = index if len(urls) > 1 else 0
        key_variable = None if key_variables[server] == _NO_KEY else key_variables[server]
        models.append(Model(name, urls[server], reader, key_variable))
    return models


def _auditing_model(
    name: str | None, url: str | None, key_variable: str | None, reading_models: list[Model]
) -> Model | None:
    """Return the auditor, if any. With no URL of its own, it runs where the first reader does."""
    if url:
        return Model(name or "", url, api_key_env=key_variable)
    if not name:
        if key_variable:
            raise InputError("name the --auditor")
        return None
    first = reading_models[0] if reading_models else Model()
    return Model(name, first.url, first.reader, key_variable or first.api_key_env)


def _parse_vllm_args(text: str) -> dict[str, Any]:
    try:
        arguments = json.loads(text)
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        example = '{"tensor_parallel_size": 2}'
        raise InputError(f"--vllm-args takes a JSON object, such as '{example}'")
    return arguments


def _print_estimate_and_exit(estimate: dict[str, Any], as_json: bool) -> NoReturn:
    failures = estimate["failed"]
    if as_json:
        output.print_json(estimate)
    else:
        output.print_fields(estimate | {"failed": len(failures)}, as_json=False)
    output.finish(failures[:_MAX_FAILURES_SHOWN])


def _print_extraction_report(report: "Report") -> None:
    outcomes = ", ".join(f"{count} {outcome}" for outcome, count in report.outcomes.items())
    output.say(f"{report.products} products in {report.seconds:.1f} s: {outcomes}")
    output.say(
        f"{report.values} values, {report.conflicts} conflicts, {report.held} held for review"
    )
    usage = report.usage
    if usage.requests or usage.cached:
        output.say(
            f"{usage.requests} requests, {usage.cached} cached; "
            f"{usage.input_tokens} tokens in, {usage.output_tokens} out"
        )
    if report.other_files:
        output.say(f"{report.other_files} files are not images or PDFs; see `skipped_images`")
    for kind, path in report.files.items():
        output.say(f"{kind}: {path}")


def _exit_after_extraction(report: "Report", out: Path) -> NoReturn:
    """Exit as failed if the run broke off or read nothing. Reaching the token cap is neither."""
    if len(report.failed) > _MAX_FAILURES_SHOWN:
        output.note(f"{len(report.failed)} problems, all in {out}; the first are:")
    broke_off = report.stopped and not report.capped
    read_nothing = report.outcomes["failed"] == report.products
    if not broke_off and not read_nothing:
        output.finish(report.failed[:_MAX_FAILURES_SHOWN])
    if report.stopped:
        output.fail(f"the run stopped: {report.stopped}")
    else:
        output.fail(f"no product was read: {report.failed[0].reason}")
    raise typer.Exit(output.FAILED)


def review(
    sheet: Annotated[Path, Argument(help="The review page's saved marks, or a marked sheet.")],
    out: Annotated[
        Path,
        Option(
            "--output", "-o", metavar="GOLD.jsonl", help="The gold. If it exists, it is added to."
        ),
    ],
    accept_unmarked: Annotated[
        bool, Option("--accept-unmarked", help="Take every reported value with no mark as right.")
    ] = False,
    encoding: options.Encoding = "utf-8-sig",
    as_json: options.Json = False,
) -> None:
    """Turn a review's marks into gold, for `eval attributes --gold` and `extract --known`.

    Example: reelvec review values.marks.jsonl -o gold.jsonl
    """
    from reelvec.extract.corrections import import_review

    output.print_fields(import_review(sheet, out, accept_unmarked, encoding), as_json)
