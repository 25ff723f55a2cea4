"""The commands that score models' accuracy: `eval video` and `eval attributes`."""

import math
from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option

from reelvec.cli import options, output
from reelvec.cli.options import in_panel
from reelvec.errors import InputError
from reelvec.evals.video.tasks import TASKS, SplitName
from reelvec.extract.settings import Model, ReaderName
from reelvec.results import Failure

_DATA = "Data"
_METHODS = "Models and methods"
_SAMPLING = "Sampling and time"
_JUDGE = "Judge"
_RELEASED_SCORER = "The benchmark's released scorer"
# What `--by` takes. Typer accepts a list of choices only as a list of an enum's members.
_BreakdownName = StrEnum(
    "_BreakdownName", "category leaf_category property image_count attribute_count subtype error"
)

eval_app = typer.Typer(
    no_args_is_help=True,
    help="Score models on benchmarks.\n\nExample: reelvec eval video --data data/ --dry-run",
)


@eval_app.command()
def video(
    out: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="DIR",
            help="Where the report is saved.",
            show_default="reelvec-eval/TIME",
        ),
    ] = None,
    store: Annotated[
        Path | None,
        Option(metavar="DIR", help="Where finished work is kept.", show_default="the cache"),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List what is there, and estimate the time.")
    ] = False,
    data: Annotated[
        Path | None, in_panel(_DATA, "The folder with a folder for each dataset.", metavar="DIR")
    ] = None,
    task: Annotated[
        list[str] | None, in_panel(_DATA, f"What to run. By default all of: {', '.join(TASKS)}.")
    ] = None,
    dataset: Annotated[
        list[Path] | None,
        in_panel(_DATA, "A dataset of your own: class folders, or a CSV or xlsx table."),
    ] = None,
    split: Annotated[SplitName, in_panel(_DATA, "The split of UCF101 and HMDB51.")] = "1",
    model: Annotated[
        list[str] | None, in_panel(_METHODS, "Dual encoders and captioners, such as clip blip2.")
    ] = None,
    frames: Annotated[
        list[int] | None, in_panel(_METHODS, "Frame counts.", show_default="16, and 32 for DiDeMo")
    ] = None,
    option: Annotated[
        list[str] | None,
        in_panel(
            _METHODS,
            "Also try: ensemble, descriptions, centred, frame-norm, query-pool, dual-softmax.",
        ),
    ] = None,
    descriptions: Annotated[
        Path | None, in_panel(_METHODS, "JSON of classes and their descriptions.", metavar="FILE")
    ] = None,
    limit: Annotated[
        int | None, in_panel(_SAMPLING, "Score at most this many items a row.")
    ] = None,
    answers: Annotated[
        int | None, in_panel(_SAMPLING, "Keep only this many of open QA's answers.")
    ] = None,
    budget: Annotated[
        str | None, in_panel(_SAMPLING, "Spread this time, such as 2h, over the rows.")
    ] = None,
    seed: Annotated[int, in_panel(_SAMPLING, "The seed that decides the samples.")] = 0,
    encoding: options.Encoding = "utf-8-sig",
    device: options.Device = "auto",
    runtime: options.Runtime = "auto",
    precision: options.Precision = "auto",
    ray: options.Ray = None,
    as_json: options.Json = False,
) -> None:
    """Run the zero-shot video suite: recognition, retrieval, QA, multiple choice and captions.

    Example: reelvec eval video --data data/ --model clip openclip --budget 10m -o results
    """
    from reelvec.evals.video import evaluate
    from reelvec.evals.video.suite import Suite, parse_duration

    task_names = ",".join(task).lower().split(",") if task else []  # a value may be "a,b"
    suite = Suite(
        data=data,
        tasks=task_names,
        datasets=dataset or (),
        models=list(dict.fromkeys(model or ())),
        frames=frames or (),
        options=option or (),
        descriptions=descriptions,
        split=split,
        limit=limit,
        answers=answers,
        budget_seconds=math.inf if budget is None else parse_duration(budget),
        seed=seed,
        dry_run=dry_run,
        store=store,
        device=device,
        runtime=runtime,
        precision=precision,
        ray=ray,
        encoding=encoding,
    )
    if out is None and not dry_run:
        out = Path("reelvec-eval", datetime.now().strftime("%Y%m%d-%H%M%S"))
    with output.results_only():
        report = evaluate(suite, out, progress=True)
    if as_json:
        output.print_json(report)
    else:
        _print_suite_tables(report)
    if out and report["saved"]:
        output.note(f"saved {out / 'report.html'} and the files beside it")
        if report["earlier"]:
            output.note(f"the report that was there is now in {report['earlier']}")
    _exit_after_suite(report, suite.tasks)


def _print_suite_tables(report: dict[str, Any]) -> None:
    from reelvec.evals.video.report_tables import remarks, sections, verdicts

    for title, grid in sections(report).items():
        output.print_grid(grid, title)
    for line in (*remarks(report), *verdicts(report)):
        output.say(line)


def _exit_after_suite(report: dict[str, Any], named_tasks: Sequence[str]) -> NoReturn:
    """List the files that failed, and exit with the status that fits the suite's report.

    A dataset that is not there fails nothing, unless its task was named or nothing else ran.
    """
    failures = [Failure(**failure) for failure in report["failed"]]
    if report["interrupted"]:
        output.finish(failures, interrupted=True)
    output.note_failures(failures)
    if report["dry_run"]:
        raise typer.Exit(output.DONE)

    troubled_rows = [row for row in report["rows"] if row["problem"]]
    failed_rows = [row for row in troubled_rows if row["found"] or row["task"] in named_tasks]
    if not any(row["scored"] for row in report["rows"]):
        causes = [row["problem"] for row in failed_rows or troubled_rows]
        output.fail(f"nothing was scored: {causes[0]}" if causes else "nothing was scored")
        raise typer.Exit(output.FAILED)
    some_failed = failures or failed_rows or report["damaged"]
    raise typer.Exit(output.SOME_FAILED if some_failed else output.DONE)


@eval_app.command()
def attributes(
    predictions: Annotated[Path, Argument(help="Rows of `extract`, or of the benchmark.")],
    gold: Annotated[
        Path, Option(metavar="FILE", help="The right values, as JSON Lines, CSV or xlsx.")
    ],
    out: Annotated[
        Path | None,
        Option("--output", "-o", metavar="DIR", help="Save plots and the scorer's files."),
    ] = None,
    against: Annotated[
        Path | None, Option(metavar="FILE", help="Another run to compare with.")
    ] = None,
    by: Annotated[
        list[_BreakdownName] | None, Option(help="Also print the strict score by this.")
    ] = None,
    only_predicted: Annotated[
        bool, Option("--only-predicted", help="Leave out products with no row, as in a trial.")
    ] = False,
    subtypes: Annotated[
        Path | None, Option(metavar="FILE", help="A table of `property` and `subtype`.")
    ] = None,
    judge: Annotated[str | None, in_panel(_JUDGE, "A model that settles synonyms.")] = None,
    url: Annotated[str | None, in_panel(_JUDGE, "The judge's server.")] = None,
    api_key_env: Annotated[
        str | None, in_panel(_JUDGE, "The variable with that server's key.", metavar="NAME")
    ] = None,
    reader: Annotated[ReaderName, in_panel(_JUDGE, "The judge's library or API.")] = "auto",
    judge_cache: Annotated[
        Path | None,
        in_panel(_RELEASED_SCORER, "Take verdicts from its eval_cache.jsonl.", metavar="FILE"),
    ] = None,
    official_results: Annotated[
        Path | None, in_panel(_RELEASED_SCORER, "Total its eval_results.jsonl.", metavar="FILE")
    ] = None,
    encoding: options.Encoding = "utf-8-sig",
    as_json: options.Json = False,
) -> None:
    """Score attributes: strictly, as IndustryBench-MIPU's paper does, and as its code does.

    Example: reelvec eval attributes values.jsonl --gold gold.jsonl -o report
    """
    from reelvec.evals.attributes import Scoring, evaluate
    from reelvec.evals.attributes.report import remarks

    breakdowns = by or []
    if "subtype" in breakdowns and not subtypes:
        raise InputError("--by subtype needs the labels: name them with --subtypes")
    judge_model = Model(judge or "", url, reader, api_key_env) if judge or url else None
    if judge_model is None and (api_key_env or reader != "auto"):
        raise InputError("--reader and --api-key-env are the judge's: name a --judge, or its --url")
    scoring = Scoring(
        predictions=predictions,
        gold=gold,
        against=against,
        only_predicted=only_predicted,
        subtypes=subtypes,
        judge=judge_model,
        judge_cache=judge_cache,
        official_results=official_results,
        encoding=encoding,
    )
    report = evaluate(scoring, out, progress=True)
    if as_json:
        output.print_json(report)
    else:
        _print_attribute_tables(report, breakdowns)
    for remark in remarks(report):
        output.note(remark)
    if out:
        output.note(f"saved {out / 'scores.html'} and the files beside it")
    if report["judge"] and report["judge"]["failed"]:
        raise typer.Exit(output.SOME_FAILED)


def _print_attribute_tables(report: dict[str, Any], breakdowns: Sequence[str]) -> None:
    from reelvec.evals.attributes.report import breakdown_table, error_table, headline_table

    output.print_grid(headline_table(report))
    for name in breakdowns:
        if name == "error":
            output.print_grid(error_table(report))
        else:
            output.print_grid(breakdown_table(report, name))
