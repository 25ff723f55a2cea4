"""The index, search and serve commands."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from reelvec import maintenance
from reelvec.cli import options, output
from reelvec.indexing.metadata import read_metadata
from reelvec.media.files import stored_path
from reelvec.results import IndexReport
from reelvec.serve import ServerSettings
from reelvec.store.filters import parse_where
from reelvec.store.integrity import find_problems
from reelvec.store.reader import snapshot

_SERVER = ServerSettings()


@options.with_engine_options
def index(
    asked: options.EngineOptions,
    store: options.Store,
    paths: options.SomePaths = None,
    list_file: options.ListFile = None,
    metadata: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="CSV, xlsx or JSON Lines: `path`, and facts to filter on."
        ),
    ] = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Drop every file that is gone, wherever it was.")
    ] = False,
    shard: options.Shard = None,
    ray: options.Ray = None,
    encoding: options.Encoding = "utf-8-sig",
    as_json: options.Json = False,
) -> None:
    """Add new and changed files to a store, and drop those that are gone.

    Example: reelvec index camera-roll/ --store library
    """
    facts = read_metadata(metadata, encoding) if metadata else None
    needs_paths = paths or list_file or not (facts or prune)
    names = options.all_paths(paths, list_file, encoding) if needs_paths else []
    with output.results_only(), asked.open_for_files(store, ray) as engine:
        report, whole = output.until_interrupted(
            lambda: engine.index(names, prune=prune, shard=shard, metadata=facts)
        )
    if as_json:
        output.print_json({name: own for name, own in asdict(report).items() if own != {}})
    else:
        output.print_report(report)
    output.note_passed_over(report.passed_over)
    if names and whole and not any((report.added, report.unchanged, report.removed, report.failed)):
        output.note(output.NOTHING_FOUND)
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
    prefix: Annotated[
        str | None, typer.Option(help="Only under this folder, or with a path that starts so.")
    ] = None,
    where: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Only with this metadata.")
    ] = None,
    min_score: Annotated[float | None, typer.Option(help="Only from this cosine up.")] = None,
    offset: Annotated[int, typer.Option(help="Skip this many hits.")] = 0,
    exact: Annotated[
        bool, typer.Option("--exact", help="Compare with every vector, in a large store too.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Find the files, and the moments in them, that best match a text or an example.

    Example: reelvec search "a birthday cake" --store library
    """
    if prefix and os.path.isdir(prefix):
        prefix = os.path.join(os.path.realpath(prefix), "")
    elif prefix and os.path.isdir(os.path.dirname(prefix)):
        prefix = stored_path(prefix)
    with asked.open(store, one_query=True) as engine:
        hits = engine.search(
            text, k, like=like, moments=moments, prefix=prefix, where=parse_where(where or ()),
            min_score=min_score, offset=offset, exact=exact,
        )  # fmt: skip
    if as_json:
        shown = [asdict(hit) for hit in hits]
        output.print_json(
            [{n: v for n, v in own.items() if n != "id" and v != {}} for own in shown]
        )
    else:
        output.print_hits(hits)
    if not hits:
        is_narrowed = prefix or where or offset or min_score is not None
        output.note("no file passes these options" if is_narrowed else "the store has no files")


@options.with_engine_options
def serve(
    asked: options.EngineOptions,
    store: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Without one, it only embeds and classifies.")
    ] = None,
    host: Annotated[str, typer.Option(help="Any but loopback needs an API key.")] = _SERVER.host,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = _SERVER.port,
    api_key_env: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The key's variable.", show_default="REELVEC_API_KEY"),
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A further name in the Host header.")
    ] = None,
    max_body_mb: Annotated[int, typer.Option(min=1, help="Of a request.")] = _SERVER.max_body_mb,
    text_queue: Annotated[
        int, typer.Option(min=1, help="Texts that may wait; past that comes a 429.")
    ] = _SERVER.text_queue,
    file_queue: Annotated[
        int, typer.Option(min=1, help="The same for files.")
    ] = _SERVER.file_queue,
    as_json: options.Json = False,
) -> None:
    """Serve embeddings, search, classification and a search page over HTTP.

    Example: reelvec serve --store library
    """
    from reelvec.serve.server import run_server

    settings = ServerSettings(
        host=host,
        port=port,
        api_key=ServerSettings.key_from(api_key_env),
        allowed_hosts=tuple(allow_host or ()),
        max_body_mb=max_body_mb,
        text_queue=text_queue,
        file_queue=file_queue,
    )

    def announce(url: str) -> None:
        output.note(f"serving on {url}")
        if as_json:
            output.print_json({"url": url})

    with asked.open(store, progress=False) as engine:
        run_server(engine, settings, announce)


# MERGED: The store commands.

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
