"""Commands that work on a store: index, search, and store info and verify."""

from typing import Annotated

import typer

from reelvec.cli import options, output
from reelvec.errors import StoreError
from reelvec.store.database import store_errors
from reelvec.store.reader import snapshot
from reelvec.store.verify import find_problems

store = typer.Typer(no_args_is_help=True, help="Look into a store.")


@options.with_engine_options
def index(
    asked: options.EngineOptions,
    paths: options.Paths,
    store: options.Store,
    prune: Annotated[
        bool, typer.Option("--prune", help="Drop every file that is gone, wherever it was.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Add new and changed files to a store, and drop those that are gone."""
    with asked.open(store) as engine:
        report, whole = output.until_interrupted(lambda: engine.index(paths, prune=prune))
    (output.print_json if as_json else output.print_report)(report)
    if whole and not (report.added or report.unchanged or report.removed or report.failed):
        output.note("no videos or images were found")
    output.finish(report.failed, whole)


@options.with_engine_options
def search(
    asked: options.EngineOptions,
    store: options.Store,
    text: Annotated[str | None, typer.Argument(help="What to look for, in words.")] = None,
    like: Annotated[
        str | None, typer.Option(metavar="FILE", help="Search by a video or an image instead.")
    ] = None,
    k: Annotated[int, typer.Option("-k", help="How many hits.")] = 10,
    moments: Annotated[
        bool, typer.Option("--moments", help="Allow several hits in one long video.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Find the files, and the moments in them, that best match a text or an example."""
    with asked.open(store, one_query=True) as engine:
        hits = engine.search(text, k, like=like, moments=moments)
    (output.print_json if as_json else output.print_hits)(hits)


@store.command()
def info(store: options.Store, as_json: options.Json = False) -> None:
    """Show a store's model, settings and size."""
    with snapshot(store.expanduser().absolute()) as reader:
        output.print_fields(reader.info(), as_json)


@store.command()
def verify(store: options.Store, as_json: options.Json = False) -> None:
    """Check the database and every vector. Exits with 1 if anything is damaged."""
    with snapshot(store.expanduser().absolute()) as reader:
        try:
            with store_errors(reader.folder):
                problems = find_problems(reader)
        except StoreError as error:
            problems = [str(error)]
    if as_json:
        output.print_json({"ok": not problems, "problems": problems})
    else:
        for line in problems or ["the store is sound"]:
            output.say(line)
    raise typer.Exit(output.FAILED if problems else 0)
