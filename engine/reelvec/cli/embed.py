"""Commands that give one answer per file: classify and embed."""

from pathlib import Path
from typing import Annotated

import typer

from reelvec.cli import options, output
from reelvec.engine import Engine
from reelvec.errors import InputError
from reelvec.io.lists import read_labels
from reelvec.io.writing import check_vector_path, write_vectors
from reelvec.models.names import DEFAULT_CAPTIONER
from reelvec.runtimes.prompts import DEFAULT_TEMPLATE
from reelvec.store.reader import snapshot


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
    check_vector_path(out)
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


# MERGED: Commands that answer in words: ask and caption.


@options.with_engine_options
def ask(
    asked: options.EngineOptions,
    video: Annotated[str, typer.Argument(help="A video or an image.")],
    question: str,
    choices: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The answers: lines, a CSV or a JSON list.")
    ] = None,
    choice: Annotated[list[str] | None, typer.Option(help="An answer. May be repeated.")] = None,
    k: Annotated[int, typer.Option("-k", help="How many answers to show.")] = 5,
    encoding: options.Encoding = "utf-8-sig",
    as_json: options.Json = False,
) -> None:
    """Rank the possible answers to a question about one file.

    Example: reelvec ask clip.mp4 "who is surfing?" --choice "a man" --choice "a dog"
    """
    answers = [*(read_labels(choices, encoding) if choices else ()), *(choice or ())]
    with asked.open(None) as engine:
        ranked = engine.ask(video, question, answers, k=k)
    if as_json:
        output.print_json(ranked)
    else:
        for best in ranked:
            output.say(f"{best.score:6.3f}  {best.label}")


def caption(
    paths: options.Paths,
    model: Annotated[
        str, typer.Option(help="blip2, instructblip, pix2struct, or a chat model's id or folder.")
    ] = DEFAULT_CAPTIONER,
    frames: options.Frames = None,
    prompt: Annotated[str | None, typer.Option(help="What the model is told.")] = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Write a sentence about each file.

    Example: reelvec caption clips/ --model HuggingFaceTB/SmolVLM-256M-Instruct --frames 4
    """
    engine = Engine(frames=frames, device=device, progress=True)
    result, whole = output.until_interrupted(lambda: engine.caption(paths, model, prompt))
    if whole and not result.files and not result.failed:
        raise InputError("no videos or images were found")
    if as_json:
        output.print_json(result.files)
    else:
        for file in result.files:
            output.say(f"{file.path}: {file.caption}")
    output.finish(result.failed, whole)
