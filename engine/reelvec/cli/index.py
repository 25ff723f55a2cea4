"""The commands that build and search a library: `index`, `search`, `serve` and `store ...`.

A search from the shell is mostly start-up time, so what only the other commands need is imported
within them.
"""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option

from reelvec.cli import options, output
from reelvec.cli.options import in_panel
from reelvec.indexing.metadata import read_metadata
from reelvec.io.reading import absolute_path
from reelvec.media.files import stored_path
from reelvec.results import Hit, IndexReport
from reelvec.serve import READ_KEY_VARIABLE, ServerSettings
from reelvec.store.filters import parse_where
from reelvec.store.reader import snapshot

_SERVER_DEFAULTS = ServerSettings()
_FILTER_PANEL = "Filters"
_NETWORK_PANEL = "Network"
_LIMIT_PANEL = "Limits"


@options.with_engine_options
def index(
    engine_options: options.EngineOptions,
    store: options.Store,
    paths: options.OptionalPaths = None,
    list_file: options.ListFile = None,
    metadata_file: Annotated[
        Path | None,
        Option(
            "--metadata",
            metavar="FILE",
            help="CSV, xlsx or JSON Lines: `path`, and facts to filter on.",
        ),
    ] = None,
    prune: Annotated[
        bool, Option("--prune", help="Drop every file that is gone, wherever it was.")
    ] = False,
    shard: options.Shard = None,
    ray: options.Ray = None,
    encoding: options.Encoding = "utf-8-sig",
    as_json: options.Json = False,
) -> None:
    """Add new and changed files to a store, and drop those that are gone.

    Example: reelvec index camera-roll/ --store library
    """
    metadata = read_metadata(metadata_file, encoding) if metadata_file else None
    if (metadata or prune) and not (paths or list_file):
        inputs = []  # the run only attaches metadata, or prunes
    else:
        inputs = options.all_paths(paths, list_file, encoding)
    with output.results_only(), engine_options.open_for_files(store, ray) as engine:
        report, interrupted = output.until_interrupted(
            lambda: engine.index(inputs, prune=prune, shard=shard, metadata=metadata)
        )
    if as_json:
        output.print_json(_index_report_json(report))
    else:
        output.print_index_report(report)
    output.note_passed_over(report.passed_over)
    found_files = report.added or report.unchanged or report.removed or report.failed
    if inputs and not interrupted and not found_files:
        output.note(output.NOTHING_FOUND)
    output.finish(report.failed, interrupted=interrupted)


def _index_report_json(report: IndexReport) -> dict[str, Any]:
    fields = asdict(report)
    if not report.passed_over:
        del fields["passed_over"]
    return fields


@options.with_engine_options
def search(
    engine_options: options.EngineOptions,
    store: options.Store,
    text: Annotated[str | None, Argument(help="What to look for, in words.")] = None,
    like: Annotated[
        str | None, Option(metavar="FILE", help="Search by a video or an image instead.")
    ] = None,
    k: Annotated[int, Option("-k", help="How many hits.")] = 10,
    offset: Annotated[int, Option(help="Skip this many hits.")] = 0,
    moments: Annotated[
        bool, Option("--moments", help="List every scene, and not each file once.")
    ] = False,
    exact: Annotated[
        bool, Option("--exact", help="Compare with every vector, in a large store too.")
    ] = False,
    prefix: Annotated[
        str | None, in_panel(_FILTER_PANEL, "Only files in this folder, or whose path starts so.")
    ] = None,
    where: Annotated[
        list[str] | None,
        in_panel(
            _FILTER_PANEL,
            "Only files with this metadata, or this taken, duration, width, height or kind. "
            "Also with != < <= > >=, in quotes: 'views>=100'.",
            metavar="KEY=VALUE",
        ),
    ] = None,
    min_score: Annotated[
        float | None, in_panel(_FILTER_PANEL, "Only hits with at least this cosine.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Find the files, and the moments in them, that best match a text or an example.

    Example: reelvec search "a birthday cake" --store library
    """
    if prefix:
        prefix = _stored_prefix(prefix)
    with engine_options.open(store, one_query=True) as engine:
        hits = engine.search(
            text,
            k,
            like=like,
            moments=moments,
            prefix=prefix,
            where=parse_where(where or ()),
            min_score=min_score,
            offset=offset,
            exact=exact,
        )
    if as_json:
        output.print_json([_hit_json(hit) for hit in hits])
    else:
        output.print_hits(hits)
    if not hits:
        is_narrowed = prefix or where or offset or min_score is not None
        output.note("no file passes these options" if is_narrowed else "the store has no files")


def _stored_prefix(prefix: str) -> str:
    """Spell the start of a local path as the store does. That of a URL or an id stays as it is."""
    if os.path.isdir(prefix):
        return os.path.join(os.path.realpath(prefix), "")  # the slash keeps "a/" from taking "ab/"
    if os.path.isdir(os.path.dirname(prefix)):
        return stored_path(prefix)
    return prefix


def _hit_json(hit: Hit) -> dict[str, Any]:
    fields = asdict(hit)
    del fields["id"]
    if not hit.metadata:
        del fields["metadata"]
    return fields


@options.with_engine_options
def serve(
    engine_options: options.EngineOptions,
    store: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="The store to search. With none, it only embeds and classifies."
        ),
    ] = None,
    writable: Annotated[
        bool,
        Option(
            "--writable", help="Take uploads at /items/ID. It makes the store if there is none."
        ),
    ] = False,
    host: Annotated[
        str,
        in_panel(_NETWORK_PANEL, "The address to listen on. Any but loopback needs an API key."),
    ] = _SERVER_DEFAULTS.host,
    port: Annotated[
        int,
        in_panel(_NETWORK_PANEL, "The port to listen on. 0 takes a free one.", min=0, max=65535),
    ] = _SERVER_DEFAULTS.port,
    api_key_env: Annotated[
        str | None,
        in_panel(
            _NETWORK_PANEL,
            "The environment variable that holds the API key.",
            metavar="NAME",
            show_default="REELVEC_API_KEY",
        ),
    ] = None,
    read_key_env: Annotated[
        str | None,
        in_panel(
            _NETWORK_PANEL,
            "The environment variable that holds a second key, which cannot write.",
            metavar="NAME",
            show_default=READ_KEY_VARIABLE,
        ),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        in_panel(_NETWORK_PANEL, "A site whose pages may search, but not write.", metavar="URL"),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        in_panel(_NETWORK_PANEL, "A further name to accept in the Host header.", metavar="NAME"),
    ] = None,
    max_body_mb: Annotated[
        int, in_panel(_LIMIT_PANEL, "The largest size of a request.", min=1)
    ] = _SERVER_DEFAULTS.max_body_mb,
    text_queue: Annotated[
        int, in_panel(_LIMIT_PANEL, "How many texts may wait. Past that comes a 429.", min=1)
    ] = _SERVER_DEFAULTS.text_queue,
    file_queue: Annotated[
        int, in_panel(_LIMIT_PANEL, "How many files may wait. Past that comes a 429.", min=1)
    ] = _SERVER_DEFAULTS.file_queue,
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
        read_key=ServerSettings.key_from(read_key_env, READ_KEY_VARIABLE),
        writable=writable,
        allowed_origins=tuple(allow_origin or ()),
        allowed_hosts=tuple(allow_host or ()),
        max_body_mb=max_body_mb,
        text_queue=text_queue,
        file_queue=file_queue,
    )

    def announce(url: str) -> None:
        output.note(f"serving on {url}")
        if as_json:
            output.print_json({"url": url})

    with engine_options.open(store, progress=False) as engine:
        run_server(engine, settings, announce)


store_app = typer.Typer(
    no_args_is_help=True,
    help="Look into a store, repair it, and move vectors in and out.\n\n"
    "Example: reelvec store info --store library",
)


@store_app.command()
def info(store: options.Store, as_json: options.Json = False) -> None:
    """Show a store's model, settings and size.

    Example: reelvec store info --store library
    """
    with snapshot(absolute_path(store)) as reader:
        output.print_fields(reader.info(), as_json)


@store_app.command()
def verify(store: options.Store, as_json: options.Json = False) -> None:
    """Check the database and every vector. Exits with 1 if anything is damaged.

    Example: reelvec store verify --store library
    """
    from reelvec.store.integrity import find_problems

    with snapshot(absolute_path(store)) as reader:
        problems = find_problems(reader)
    if as_json:
        output.print_json({"ok": not problems, "problems": problems})
    elif problems:
        for problem in problems:
            output.say(problem)
    else:
        output.say("the store is sound")
    if problems:
        output.note("`reelvec store repair` keeps all that is sound")
        raise typer.Exit(output.FAILED)


@store_app.command()
def repair(store: options.Store, as_json: options.Json = False) -> None:
    """Rebuild a damaged store from all that is sound in it, and list what must be indexed again.

    Example: reelvec store repair --store library
    """
    from reelvec import maintenance

    damaged_copy, lost = maintenance.repair(store, progress=True)
    if as_json:
        copy_path = str(damaged_copy) if damaged_copy else None
        output.print_json({"damaged_copy": copy_path, "failed": lost})
    elif damaged_copy:
        output.say(f"repaired; the damaged database is in {damaged_copy}")
    else:
        output.say("the store is sound")
    output.finish(lost)


@store_app.command()
def compact(
    store: options.Store,
    forget: Annotated[
        bool, Option("--forget", help="Keep no metadata for files that may turn up again.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Drop the vectors of files that are gone, and give the space back. Searches can go on.

    Example: reelvec store compact --store library
    """
    from reelvec import maintenance

    output.print_fields(maintenance.compact(store, progress=True, forget=forget), as_json)


@store_app.command()
def remove(
    store: options.Store,
    names: Annotated[
        list[str] | None, Argument(metavar="[NAME]...", help="Paths, URLs or imported ids.")
    ] = None,
    list_file: options.ListFile = None,
    encoding: options.Encoding = "utf-8-sig",
    as_json: options.Json = False,
) -> None:
    """Take items out of the results. A file stays out until `index` names the file itself.

    Example: reelvec store remove videos/private.mp4 --store library
    """
    from reelvec import maintenance

    report = maintenance.remove(store, options.all_paths(names, list_file, encoding))
    _report_and_exit(report, as_json)


@store_app.command()
def merge(
    sources: Annotated[list[Path], Argument(metavar="SOURCE...", help="Stores to copy from.")],
    store: options.Store,
    as_json: options.Json = False,
) -> None:
    """Copy other stores into one, such as those of `index --shard`.

    Example: reelvec store merge shard-1 shard-2 --store library
    """
    from reelvec import maintenance

    _report_and_exit(maintenance.merge(store, sources, progress=True), as_json)


@store_app.command("export")
def export_vectors(
    store: options.Store,
    out: Annotated[Path, Option("--output", "-o", metavar="FILE", help="A .parquet file.")],
    as_json: options.Json = False,
) -> None:
    """Write every scene's id and vector as Parquet.

    Example: reelvec store export --store library -o vectors.parquet
    """
    from reelvec import maintenance

    rows = maintenance.export_vectors(store, out)
    output.print_fields({"output": str(out), "rows": rows}, as_json)


@store_app.command("import")
def import_vectors(
    file: Annotated[Path, Argument(help="Parquet with the columns id and vector.")],
    store: options.Store,
    model: options.Model = None,
    as_json: options.Json = False,
) -> None:
    """Add vectors that were made elsewhere, by the store's model.

    Example: reelvec store import vectors.parquet --store library
    """
    from reelvec import maintenance

    report = maintenance.import_vectors(store, file, model, progress=True)
    if not model:
        with snapshot(absolute_path(store)) as reader:
            settings = reader.settings()
        if settings:
            output.note(f"the vectors are taken to be those of {settings.card.name}")
    _report_and_exit(report, as_json)


def _report_and_exit(report: IndexReport, as_json: bool) -> NoReturn:
    if as_json:
        output.print_json(report)
    else:
        output.print_index_report(report)
    output.finish(report.failed)
