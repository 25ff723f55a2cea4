"""The commands that give an answer for each file: `embed`, `classify`, `ask` and `caption`.

None of them writes to a store.
"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from reelvec.cli import options, output
from reelvec.engine import Engine
from reelvec.errors import InputError
from reelvec.io.lists import read_labels
from reelvec.io.reading import absolute_path
from reelvec.io.writing import check_vector_path, write_vectors
from reelvec.models.names import DEFAULT_CAPTIONER
from reelvec.results import Embeddings
from reelvec.runtimes.prompts import DEFAULT_TEMPLATE
from reelvec.store.reader import snapshot


@options.with_engine_options
def embed(
    engine_options: options.EngineOptions,
    out: Annotated[Path, Option("--output", "-o", metavar="FILE", help="A .npz or .parquet file.")],
    paths: options.OptionalPaths = None,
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
    inputs = options.all_paths(paths, list_file, encoding)
    _check_store_exists(store)
    with output.results_only(), engine_options.open_for_files(store, ray) as engine:
        result, interrupted = output.until_interrupted(lambda: engine.embed(inputs, shard=shard))
    output.note_passed_over(result.passed_over)
    if interrupted:  # part of a run must not pass for all of it, nor replace an earlier whole
        out = out.with_suffix(f".partial{out.suffix}")
    elif not result.paths and not result.failed and not shard:  # a shard may well be empty
        raise InputError(output.NOTHING_FOUND)
    if result.paths:
        write_vectors(out, result)
    _print_embed_summary(result, out, as_json)
    output.finish(result.failed, interrupted=interrupted)


def _print_embed_summary(result: Embeddings, out: Path, as_json: bool) -> None:
    count, dimension = result.vectors.shape
    if as_json:
        summary = {
            "output": str(out) if count else None,
            "embedded": count,
            "dimension": dimension,
            "failed": result.failed,
        }
        output.print_json(summary)
    elif count:
        output.say(f"wrote {count} vectors to {out}")
    else:
        output.say("nothing was written")


@options.with_engine_options
def classify(
    engine_options: options.EngineOptions,
    paths: options.Paths,
    label_file: Annotated[
        Path,
        Option("--labels", metavar="FILE", help="Class names: lines, a table or a JSON list."),
    ],
    template: Annotated[
        list[str] | None,
        Option(
            help="A prompt with {} for the label. Repeat it to average several.",
            show_default=DEFAULT_TEMPLATE,
        ),
    ] = None,
    k: Annotated[int, Option("-k", help="How many labels per file.")] = 5,
    encoding: options.Encoding = "utf-8-sig",
    store: options.SourceStore = None,
    as_json: options.Json = False,
) -> None:
    """Rank class names for each file, with no training.

    Example: reelvec classify clips/ --labels labels.txt
    """
    labels = read_labels(label_file, encoding)
    templates = template or DEFAULT_TEMPLATE
    _check_store_exists(store)
    with engine_options.open_for_files(store) as engine:
        result, interrupted = output.until_interrupted(
            lambda: engine.classify(paths, labels, templates=templates, k=k)
        )
    output.note_passed_over(result.passed_over)
    if not interrupted and not result.files and not result.failed:
        raise InputError(output.NOTHING_FOUND)
    if as_json:
        output.print_json(result.files)
    else:
        for file in result.files:
            ranking = ", ".join(f"{best.label} {best.score:.3f}" for best in file.labels)
            output.say(f"{file.path}: {ranking}")
    output.finish(result.failed, interrupted=interrupted)


def _check_store_exists(store: Path | None) -> None:
    """Raise if `--store` names no store. A typo would otherwise select the default model."""
    if store is not None:
        with snapshot(absolute_path(store)):
            pass


@options.with_engine_options
def ask(
    engine_options: options.EngineOptions,
    video: Annotated[str, Argument(help="A video or an image.")],
    question: Annotated[str, Argument(help="What to ask about it.")],
    choice_file: Annotated[
        Path | None,
        Option("--choices", metavar="FILE", help="The answers: lines, a table or a JSON list."),
    ] = None,
    choice: Annotated[list[str] | None, Option(help="An answer. May be repeated.")] = None,
    k: Annotated[int, Option("-k", help="How many answers to show.")] = 5,
    encoding: options.Encoding = "utf-8-sig",
    as_json: options.Json = False,
) -> None:
    """Rank the possible answers to a question about one file.

    Example: reelvec ask clip.mp4 "who is surfing?" --choice "a man" --choice "a dog"
    """
    answers = read_labels(choice_file, encoding) if choice_file else []
    answers += choice or []
    with engine_options.open(store=None) as engine:
        ranking = engine.ask(video, question, answers, k=k)
    if as_json:
        output.print_json(ranking)
    else:
        for answer in ranking:
            output.say(f"{answer.score:6.3f}  {answer.label}")


def caption(
    paths: options.Paths,
    model: Annotated[
        str,
        options.in_panel(
            options.MODEL_PANEL, "blip2, instructblip, pix2struct, or a chat model's id or folder."
        ),
    ] = DEFAULT_CAPTIONER,
    frames: options.Frames = None,
    prompt: Annotated[
        str | None, options.in_panel(options.MODEL_PANEL, "What the model is told.")
    ] = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Write a sentence about each file.

    Example: reelvec caption clips/ --model HuggingFaceTB/SmolVLM-256M-Instruct --frames 4
    """
    engine = Engine(frames=frames, device=device, progress=True)
    result, interrupted = output.until_interrupted(lambda: engine.caption(paths, model, prompt))
    if not interrupted and not result.files and not result.failed:
        raise InputError(output.NOTHING_FOUND)
    if as_json:
        output.print_json(result.files)
    else:
        for file in result.files:
            output.say(f"{file.path}: {file.caption}")
    output.finish(result.failed, interrupted=interrupted)
