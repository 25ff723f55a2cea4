"""The eval command."""

import math
from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from reelvec.cli import options, output
from reelvec.errors import InputError
from reelvec.evals.video.tasks import TASKS, SplitName
from reelvec.extract.settings import Model, ReaderName
from reelvec.results import Failure

evals = typer.Typer(
    no_args_is_help=True,
    help="Score models on benchmarks.\n\nExample: reelvec eval video --data data/ --dry-run",
)
Breakdown = StrEnum(
    "Breakdown", "category leaf_category property image_count attribute_count subtype error"
)


@evals.command()
def video(
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Holds a folder for each dataset.")
    ] = None,
    task: Annotated[
        list[str] | None, typer.Option(help=f"By default all of: {', '.join(TASKS)}.")
    ] = None,
    model: Annotated[
        list[str] | None, typer.Option(help="Dual encoders and captioners, such as clip blip2.")
    ] = None,
    frames: Annotated[
        list[int] | None, typer.Option(help="Frame counts.", show_default="16, and 32 for DiDeMo")
    ] = None,
    limit: Annotated[int | None, typer.Option(help="Score at most this many items a row.")] = None,
    budget: Annotated[
        str | None, typer.Option(help="Spread this time, such as 2h, over the rows.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List what is there, and estimate the time.")
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", show_default="reelvec-eval/TIME"),
    ] = None,
    dataset: Annotated[
        list[Path] | None, typer.Option(help="Your own: class folders, or a CSV or xlsx table.")
    ] = None,
    option: Annotated[
        list[str] | None,
        typer.Option(
            help="Also try: ensemble, descriptions, frame-norm, query-pool, dual-softmax."
        ),
    ] = None,
    descriptions: Annotated[
        Path | None, typer.Option(metavar="FILE", help="JSON of classes and their descriptions.")
    ] = None,
    split: Annotated[SplitName, typer.Option(help="Of UCF101 and HMDB51.")] = "1",
    answers: Annotated[
        int | None, typer.Option(help="Keep only this many of open QA's answers.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Decides the samples.")] = 0,
    store: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where finished work is kept.", show_default="the cache"),
    ] = None,
    encoding: options.Encoding = "utf-8-sig",
    device: options.Device = "auto",
    runtime: options.Runtime = "auto",
    ray: options.Ray = None,
    as_json: options.Json = False,
) -> None:
    """Run the zero-shot video suite: recognition, retrieval, QA, multiple choice and captions.

    Example: reelvec eval video --data data/ --model clip openclip --budget 10m -o results
    """
    from reelvec.evals.video.evaluation import evaluate
    from reelvec.evals.video.suite import Suite, parse_duration

    suite = Suite(
        data=data,
        tasks=[name.lower() for names in task or () for name in names.split(",")],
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
        ray=ray,
        encoding=encoding,
    )
    if out is None and not dry_run:
        out = Path("reelvec-eval", datetime.now().strftime("%Y%m%d-%H%M%S"))
    with output.results_only():
        report = evaluate(suite, out, progress=True)
    (output.print_json if as_json else _print_tables)(report)
    if out and report["saved"]:
        output.note(f"saved {out / 'report.html'} and the files beside it")
        if report["earlier"]:
            output.note(f"the report that was there is now in {report['earlier']}")
    _finish(report, suite.tasks)


@evals.command()
def attributes(
    predictions: Annotated[Path, typer.Argument(help="Rows of `extract`, or of the benchmark.")],
    gold: Annotated[Path, typer.Option(metavar="FILE", help="JSON Lines, CSV or xlsx.")],
    out: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="Save plots and the scorer's files."),
    ] = None,
    against: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Another run to compare with.")
    ] = None,
    by: Annotated[
        list[Breakdown] | None, typer.Option(help="Also print the strict score by this.")
    ] = None,
    only_predicted: Annotated[
        bool,
        typer.Option("--only-predicted", help="Leave out products with no row, as in a trial."),
    ] = False,
    subtypes: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A table of `property` and `subtype`.")
    ] = None,
    judge: Annotated[str | None, typer.Option(help="A model that settles synonyms.")] = None,
    url: Annotated[str | None, typer.Option(help="The judge's server.")] = None,
    api_key_env: Annotated[
        str | None, typer.Option(metavar="NAME", help="The variable with that server's key.")
    ] = None,
    reader: Annotated[ReaderName, typer.Option(help="The judge's library or API.")] = "auto",
    judge_cache: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The released scorer's eval_cache.jsonl.")
    ] = None,
    official_results: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Total the released scorer's eval_results.jsonl."),
    ] = None,
    encoding: options.Encoding = "utf-8-sig",
    as_json: options.Json = False,
) -> None:
    """Score attributes: strictly, as IndustryBench-MIPU's paper does, and as its code does.

    Example: reelvec eval attributes values.jsonl --gold gold.jsonl -o report
    """
    from reelvec.evals.attributes import Scoring, evaluate
    from reelvec.evals.attributes import report as tables

    if "subtype" in (by or ()) and not subtypes:
        raise InputError("--by subtype needs the labels: name them with --subtypes")
    if not (judge or url) and (api_key_env or reader != "auto"):
        raise InputError("--reader and --api-key-env are the judge's: name a --judge, or its --url")
    scoring = Scoring(
        predictions=predictions,
        gold=gold,
        against=against,
        only_predicted=only_predicted,
        subtypes=subtypes,
        judge=Model(judge or "", url, reader, api_key_env) if judge or url else None,
        judge_cache=judge_cache,
        official_results=official_results,
        encoding=encoding,
    )
    report = evaluate(scoring, out, progress=True)
    if as_json:
        output.print_json(report)
    else:
        output.print_grid(tables.headline_table(report))
        for name in by or ():
            is_errors = name == "error"
            output.print_grid(
                tables.error_table(report) if is_errors else tables.breakdown_table(report, name)
            )
    for remark in tables.remarks(report):
        output.note(remark)
    if out:
        output.note(f"saved {out / 'scores.html'} and the files beside it")
    raise typer.Exit(output.SOME_FAILED if report["judge"] and report["judge"]["failed"] else 0)


def _print_tables(report: dict[str, Any]) -> None:
    from reelvec.evals.video.report_tables import remarks, sections, verdicts

    for title, grid in sections(report).items():
        output.print_grid(grid, title)
    for line in (*remarks(report), *verdicts(report)):
        output.say(line)


def _finish(report: dict[str, Any], named: Sequence[str]) -> None:
    """A dataset that is not there fails nothing, unless its row was named or nothing else ran."""
    lines, failed = report["rows"], [Failure(**failure) for failure in report["failed"]]
    if report["interrupted"]:
        output.finish(failed, whole=False)
    for failure in failed:
        output.note(f"failed: {failure.path}: {failure.reason}")
    if report["dry_run"]:
        return
    problems = [n["problem"] for n in lines if n["problem"] and (n["found"] or n["task"] in named)]
    if not any(line["scored"] for line in lines):
        causes = [*problems, *(line["problem"] for line in lines if line["problem"])]
        output.fail("nothing was scored" + (f": {causes[0]}" if causes else ""))
        raise typer.Exit(output.FAILED)
    raise typer.Exit(output.SOME_FAILED if failed or problems or report["damaged"] else 0)
