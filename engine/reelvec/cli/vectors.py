"""Commands that give one answer per file: classify and embed."""

from pathlib import Path
from typing import Annotated

import typer

from reelvec.cli import options, output
from reelvec.errors import InputError
from reelvec.labels import read_labels
from reelvec.prompts import DEFAULT_TEMPLATE
from reelvec.store.reader import snapshot
from reelvec.vector_files import check_destination, write_vectors


@options.with_engine_options
def classify(
    asked: options.EngineOptions,
    paths: options.Paths,
    labels: Annotated[
        Path, typer.Option(metavar="FILE", help="Class names: lines, a table or a JSON list.")
    ],
    template: Annotated[
        list[str] | None,
        typer.Option(
            help="A prompt with {} for the label. Repeat it to average several.",
            show_default=DEFAULT_TEMPLATE,
        ),
    ] = None,
    k: Annotated[int, typer.Option("-k", help="How many labels per file.")] = 5,
    encoding: options.Encoding = "utf-8-sig",
    store: options.SourceStore = None,
    as_json: options.Json = False,
) -> None:
    """Rank class names for each file, with no training.

    Example: reelvec classify clips/ --labels labels.txt
    """
    names, templates = read_labels(labels, encoding), template or DEFAULT_TEMPLATE
    with asked.open_for_files(_existing(store)) as engine:
        result, whole = output.until_interrupted(
            lambda: engine.classify(paths, names, templates=templates, k=k)
        )
    output.note_passed_over(result.passed_over)
    if whole and not result.files and not result.failed:
        raise InputError(output.NOTHING_FOUND)
    if as_json:
        output.print_json(result.files)
    else:
        for file in result.files:
            ranking = ", ".join(f"{best.label} {best.score:.3f}" for best in file.labels)
            output.say(f"{file.path}: {ranking}")
    output.finish(result.failed, whole)


@options.with_engine_options
def embed(
    asked: options.EngineOptions,
    out: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="A .npz or .parquet file.")
    ],
    paths: options.SomePaths = None,
    list_file: options.ListFile = None,
    shard: options.Shard = None,
    ray: options.Ray = None,
    encoding: options.Encoding = "utf-8-sig",
    store: options.SourceStore = None,
    as_json: options.Json = False,
) -> None:
    """Write one unit vector per file.

    Example: reelvec embed clips/ -o vectors.npz
    """
    check_destination(out)
    names = options.all_paths(paths, list_file, encoding)
    with output.results_only(), asked.open_for_files(_existing(store), ray) as engine:
        result, whole = output.until_interrupted(lambda: engine.embed(names, shard=shard))
    output.note_passed_over(result.passed_over)
    if whole and not result.paths and not result.failed and not shard:
        raise InputError(output.NOTHING_FOUND)
    if not whole:  # part of a run must not pass for all of it, nor replace an earlier whole
        out = out.with_suffix(f".partial{out.suffix}")
    if result.paths:
        write_vectors(out, result)
    count, dimension = result.vectors.shape
    if as_json:
        written = {"output": str(out) if count else None, "embedded": count}
        output.print_json(written | {"dimension": dimension, "failed": result.failed})
    else:
        output.say(f"wrote {count} vectors to {out}" if count else "nothing was written")
    output.finish(result.failed, whole)


def _existing(store: Path | None) -> Path | None:
    """A mistyped store would otherwise give the default model's vectors."""
    if store is None:
        return None
    with snapshot(store.expanduser().absolute()):
        return store
