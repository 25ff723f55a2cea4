"""The eval command."""

import math
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from reelvec.cli import options, output
from reelvec.evals.video.tasks import TASKS, SplitName
from reelvec.results import Failure

evals = typer.Typer(no_args_is_help=True, help="Score models on benchmarks.")
_TAKE_SEVERAL = ("--task", "--model", "--frames", "--option", "--dataset")


class _SeveralValues(TyperCommand):
    """Reads `--task a b` as `--task a --task b`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        option = None
        for word in args:
            if word.startswith("-"):
                option = word if word in _TAKE_SEVERAL else None
            elif option and words[-1] != option:
                words.append(option)
            words.append(word)
        return super().parse_args(ctx, words)


@evals.command(cls=_SeveralValues)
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
        list[Path] | None, typer.Option(help="Your own: class folders, or a CSV file.")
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
    encoding: Annotated[str, typer.Option(help="Of the annotation files.")] = "utf-8-sig",
    device: options.Device = "auto",
    runtime: options.Runtime = "auto",
    as_json: options.Json = False,
) -> None:
    """Run the zero-shot video suite: recognition, retrieval, QA, multiple choice and captions."""
    from reelvec.evals.video.evaluation import evaluate
    from reelvec.evals.video.settings import Suite, parse_duration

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
        encoding=encoding,
    )
    if out is None and not dry_run:
        out = Path("reelvec-eval", datetime.now().strftime("%Y%m%d-%H%M%S"))
    report = evaluate(suite, out, progress=True)
    (output.print_json if as_json else _print_tables)(report)
    if out and report["saved"]:
        output.note(f"saved {out / 'report.html'} and the files beside it")
    _finish(report, suite.tasks)


def _print_tables(report: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table

    from reelvec.evals.video.reports.table import remarks, sections

    console = Console(markup=False, emoji=False, width=None if sys.stdout.isatty() else 250)
    for title, (header, *rows) in sections(report).items():
        table = Table(*header, title=title, title_justify="left", box=None, pad_edge=False)
        for column in table.columns:
            column.overflow = "fold"
        for row in rows:
            table.add_row(*map(output.printable, row))
        console.print(table)
        print()
    for remark in remarks(report):
        output.say(remark)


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
