"""The store commands."""

from pathlib import Path
from typing import Annotated

import typer

from reelvec import maintenance
from reelvec.cli import options, output
from reelvec.results import IndexReport
from reelvec.store.reader import snapshot
from reelvec.store.verify import find_problems

store = typer.Typer(
    no_args_is_help=True,
    help="Look into a store, repair it, and move vectors in and out.\n\n"
    "Example: reelvec store info --store library",
)


@store.command()
def info(store: options.Store, as_json: options.Json = False) -> None:
    """Show a store's model, settings and size.

    Example: reelvec store info --store library
    """
    with snapshot(store.expanduser().absolute()) as reader:
        output.print_fields(reader.info(), as_json)


@store.command()
def verify(store: options.Store, as_json: options.Json = False) -> None:
    """Check the database and every vector. Exits with 1 if anything is damaged.

    Example: reelvec store verify --store library
    """
    with snapshot(store.expanduser().absolute()) as reader:
        problems = find_problems(reader)
    if as_json:
        output.print_json({"ok": not problems, "problems": problems})
    else:
        for line in problems or ["the store is sound"]:
            output.say(line)
    if problems:
        output.note("`reelvec store repair` keeps all that is sound")
    raise typer.Exit(output.FAILED if problems else 0)


@store.command()
def repair(store: options.Store, as_json: options.Json = False) -> None:
    """Rebuild a damaged store from all that is sound in it, and list what must be indexed again.

    Example: reelvec store repair --store library
    """
    copy, lost = maintenance.repair(store, progress=True)
    if as_json:
        output.print_json({"damaged_copy": copy and str(copy), "failed": lost})
    else:
        output.say(f"repaired; the damaged database is in {copy}" if copy else "the store is sound")
    output.finish(lost)


@store.command()
def compact(
    store: options.Store,
    forget: Annotated[
        bool,
        typer.Option("--forget", help="Keep no metadata for files that may turn up again."),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Drop the vectors of files that are gone, and give the space back. Searches can go on.

    Example: reelvec store compact --store library
    """
    output.print_fields(maintenance.compact(store, progress=True, forget=forget), as_json)


@store.command()
def remove(
    store: options.Store,
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="Paths, URLs or imported ids.")
    ] = None,
    list_file: options.ListFile = None,
    encoding: options.Encoding = "utf-8-sig",
    as_json: options.Json = False,
) -> None:
    """Take items out of the results. A file stays out until `index` names the file itself.

    Example: reelvec store remove videos/private.mp4 --store library
    """
    _finish(maintenance.remove(store, options.all_paths(names, list_file, encoding)), as_json)


@store.command()
def merge(
    sources: Annotated[
        list[Path], typer.Argument(metavar="SOURCE...", help="Stores to copy from.")
    ],
    store: options.Store,
    as_json: options.Json = False,
) -> None:
    """Copy other stores into one, such as those of `index --shard`.

    Example: reelvec store merge shard-1 shard-2 --store library
    """
    _finish(maintenance.merge(store, sources, progress=True), as_json)


@store.command("export")
def export_vectors(
    store: options.Store,
    out: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="A .parquet file.")],
    as_json: options.Json = False,
) -> None:
    """Write every window's id and vector as Parquet.

    Example: reelvec store export --store library -o vectors.parquet
    """
    output.print_fields(
        {"output": str(out), "rows": maintenance.export_vectors(store, out)}, as_json
    )


@store.command("import")
def import_vectors(
    file: Annotated[Path, typer.Argument(help="Parquet with the columns id and vector.")],
    store: options.Store,
    model: options.Model = None,
    as_json: options.Json = False,
) -> None:
    """Add vectors that were made elsewhere, by the store's model.

    Example: reelvec store import vectors.parquet --store library
    """
    report = maintenance.import_vectors(store, file, model, progress=True)
    with snapshot(store.expanduser().absolute()) as reader:
        if not model and (settings := reader.settings()):
            output.note(f"the vectors are taken to be those of {settings.card.name}")
    _finish(report, as_json)


def _finish(report: IndexReport, as_json: bool) -> None:
    (output.print_json if as_json else output.print_report)(report)
    output.finish(report.failed)
