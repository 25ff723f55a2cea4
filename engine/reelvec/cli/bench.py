"""The bench command."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from reelvec.cli import options, output
from reelvec.media.sampling import DEFAULT_FRAMES
from reelvec.models.names import DEFAULT_MODEL
from reelvec_bench.settings import SCENARIOS, Language, Settings

bench = typer.Typer(no_args_is_help=True, help="Measure reelvec against a plain script.")
Out = Annotated[
    Path, typer.Option("--output", "-o", metavar="FILE", help="Where the JSON is saved.")
]


@bench.command()
def embed(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATH]...", help="Short clips; by default they are generated."),
    ] = None,
    out: Out = Path("bench-embed.json"),
    only: Annotated[
        list[str] | None, typer.Option(help=f"Run just this one of: {', '.join(SCENARIOS)}.")
    ] = None,
    clips: Annotated[int, typer.Option(min=1, help="How many clips to use.")] = 8,
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs of each rival.")] = 3,
    model: Annotated[str, typer.Option(help="A transformers hub id or folder.")] = DEFAULT_MODEL,
    frames: Annotated[int, typer.Option(help="Frames per clip.")] = DEFAULT_FRAMES,
    runtime: options.Runtime = "auto",
    as_json: options.Json = False,
) -> None:
    """Time files to vectors, frame reading and a shell search, and measure peak memory."""
    from reelvec_bench.run import run_embed, summary

    settings = Settings(paths or [], clips, repeats, model, frames, runtime)
    out.parent.mkdir(parents=True, exist_ok=True)
    report = run_embed(settings, only or SCENARIOS)
    _show(report, summary(report), out, as_json)


@bench.command()
def gpu(
    out: Out = Path("bench-gpu.json"),
    only: Annotated[
        list[str] | None,
        typer.Option(help="Run just this one, such as encoder, kernel or files."),
    ] = None,
    device: Annotated[str, typer.Option(help="The GPU to measure.")] = "cuda:0",
    as_json: options.Json = False,
) -> None:
    """Time the encoders, the kernel and files to vectors on a GPU, with random weights."""
    from reelvec_bench.gpu.run import run_gpu, summary
    from reelvec_bench.gpu.setting import Sizes

    out.parent.mkdir(parents=True, exist_ok=True)
    report = run_gpu(device, only or [], Sizes(), out)
    _show(report, summary(report), out, as_json)


@bench.command()
def suite(
    data: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The suite's datasets; by default some are generated."),
    ] = None,
    out: Out = Path("bench-suite.json"),
    only: Annotated[
        list[str] | None,
        typer.Option(help="Run just this one of: questions, sharing, memory, timing."),
    ] = None,
    model: Annotated[str, typer.Option(help="For the estimate and the budget.")] = DEFAULT_MODEL,
    as_json: options.Json = False,
) -> None:
    """Measure what the video suite saves, and how it keeps to its estimate and its budget."""
    from reelvec_bench.suite.run import run_suite, summary

    out.parent.mkdir(parents=True, exist_ok=True)
    report = run_suite(data, model, only or [])
    _show(report, summary(report), out, as_json)


@bench.command()
def catalogue(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    products: Annotated[int, typer.Option(min=1, max=100_000)] = 12,
    seed: int = 0,
    language: Annotated[Language, typer.Option(help="Chinese needs a font for it.")] = "both",
    as_json: options.Json = False,
) -> None:
    """Draw a catalogue of invented products whose values are known."""
    from reelvec_bench.products.catalogue import write_catalogue

    listing = write_catalogue(folder, products, seed, language)
    output.print_fields({"products": products, "file": str(listing)}, as_json)


@bench.command()
def extract(
    out: Out = Path("bench-extract.json"),
    only: Annotated[
        list[str] | None,
        typer.Option(help="Run just this one of: scoring, busy, ocr, planted, server."),
    ] = None,
    products: Annotated[int, typer.Option(min=1, help="In the drawn catalogue.")] = 40,
    seed: Annotated[int, typer.Option(help="Of the drawn catalogue.")] = 0,
    language: Annotated[Language, typer.Option(help="Chinese needs a font for it.")] = "both",
    as_json: options.Json = False,
) -> None:
    """Measure extraction on a drawn catalogue, how busy a server is kept, and scoring's speed."""
    from reelvec_bench.products.run import run_extract, summary

    out.parent.mkdir(parents=True, exist_ok=True)
    report = run_extract(only or [], products, seed, language)
    _show(report, summary(report), out, as_json)


@bench.command()
def search(
    out: Out = Path("bench-search.json"),
    rows: Annotated[
        list[int] | None,
        typer.Option(
            min=2000, help="A store's size; repeat it.", show_default="100000 and 1000000"
        ),
    ] = None,
    width: Annotated[int, typer.Option(min=8, help="Of the vectors.")] = 768,
    as_json: options.Json = False,
) -> None:
    """Time search in a large store against exact search. A million rows need 8 GB of disk."""
    from reelvec_bench.serving.search import run_search, summary

    out.parent.mkdir(parents=True, exist_ok=True)
    report = run_search(rows or [100_000, 1_000_000], width)
    _show(report, summary(report), out, as_json)


@bench.command()
def serve(
    out: Out = Path("bench-serve.json"),
    only: Annotated[
        list[str] | None,
        typer.Option(help="Run just this one of: throughput, latency, overload, changes."),
    ] = None,
    model: Annotated[str, typer.Option(help="A hub id or a folder.")] = DEFAULT_MODEL,
    seconds: Annotated[float, typer.Option(min=1, help="How long the overload lasts.")] = 300,
    as_json: options.Json = False,
) -> None:
    """Measure the server against the bare encoder, overloaded, and while its store changes."""
    from reelvec_bench.serving.load import run_serve, summary

    out.parent.mkdir(parents=True, exist_ok=True)
    report = run_serve(model, only or [], seconds)
    _show(report, summary(report), out, as_json)


def _show(report: object, lines: Iterable[str], out: Path, as_json: bool) -> None:
    out.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    if as_json:
        output.print_json(report)
    else:
        for line in lines:
            output.say(line)
    output.note(f"saved {out}")
