"""The bench command."""

import json
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from reelvec.cli import options, output
from reelvec.errors import InputError, ReelvecError
from reelvec.io.lists import read_labels
from reelvec.io.writing import check_writable
from reelvec.media.sampling import DEFAULT_FRAMES
from reelvec.models.names import DEFAULT_MODEL
from reelvec.runtimes.selection import Request
from reelvec_bench.against import compare, describe_changes, read_old
from reelvec_bench.charts import draw
from reelvec_bench.settings import PEER_SCENARIOS, SCENARIOS, SPEED_SCENARIOS, Language, Settings


class _SpeedByDefault(TyperGroup):
    """Reads `reelvec bench clips/` as `reelvec bench speed clips/`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_named = bool(args) and args[0] in (*self.commands, "--help")
        return super().parse_args(ctx, args if is_named else ["speed", *args])


bench = typer.Typer(
    cls=_SpeedByDefault,
    help="Measure speed, memory and fidelity. With no command, run speed.\n\n"
    "Example: reelvec bench clips/ -o today.json",
)
Clips = Annotated[
    list[str] | None,
    typer.Argument(metavar="[PATH]...", help="Short clips; by default they are generated."),
]
ClipCount = Annotated[int, typer.Option("--clips", min=1, help="How many clips to use.")]
Repeats = Annotated[int, typer.Option(min=1, help="Timed runs of each rival.")]
Frames = Annotated[int, typer.Option(help="Frames per clip.")]
Against = Annotated[
    Path | None, typer.Option(metavar="OLD.json", help="Show what changed since this saved run.")
]
Out = Annotated[
    Path, typer.Option("--output", "-o", metavar="FILE", help="Where the JSON is saved.")
]


@bench.command()
def speed(
    paths: Clips = None,
    out: Out = Path("bench-speed.json"),
    only: Annotated[
        list[str] | None, typer.Option(help=f"Run just these, of: {', '.join(SPEED_SCENARIOS)}.")
    ] = None,
    model: Annotated[str, typer.Option(help="Any model that index takes.")] = DEFAULT_MODEL,
    batch: Annotated[
        list[int] | None,
        typer.Option(min=1, max=1024, help="Batch sizes.", show_default="1, 4 and 16"),
    ] = None,
    clips: ClipCount = 8,
    repeats: Repeats = 3,
    frames: Frames = DEFAULT_FRAMES,
    device: options.Device = "auto",
    runtime: options.Runtime = "auto",
    against: Against = None,
    as_json: options.Json = False,
) -> None:
    """Measure a model here: by preset, stage, runtime, precision and batch size, cold and warm.

    Example: reelvec bench speed clips/ --against yesterday.json -o today.json
    """
    Request(device, runtime)
    if batch and only and {"images", "texts"}.isdisjoint(only):
        raise InputError("--batch is for the parts images and texts, and --only names neither")
    old = _prepare("speed", out, against)
    from reelvec_bench.speed import run

    settings = Settings(paths or [], clips, repeats, model, frames, runtime)
    report = run.run_speed(settings, only or [], batch or [1, 4, 16], device)
    _present(report, run, old, out, as_json)


@bench.command()
def peers(
    paths: Clips = None,
    out: Out = Path("bench-peers.json"),
    only: Annotated[
        list[str] | None, typer.Option(help=f"Run just these, of: {', '.join(PEER_SCENARIOS)}.")
    ] = None,
    peer: Annotated[
        list[str] | None, typer.Option(help="Race just these, such as openvino.")
    ] = None,
    python: Annotated[
        str, typer.Option(help="The Python that has the peers.", show_default="this one")
    ] = sys.executable,
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The classes that name the clips' folders.")
    ] = None,
    model: Annotated[str, typer.Option(help="A transformers hub id or folder.")] = DEFAULT_MODEL,
    clips: ClipCount = 8,
    repeats: Repeats = 3,
    frames: Frames = DEFAULT_FRAMES,
    runtime: options.Runtime = "auto",
    against: Against = None,
    encoding: options.Encoding = "utf-8-sig",
    as_json: options.Json = False,
) -> None:
    """Race other decoders, runtimes and tools on the CPU, and measure the preset fast.

    Example: reelvec bench peers clips/ --only reading --peer torchcodec
    """
    old = _prepare("peers", out, against)
    classes = read_labels(labels, encoding) if labels else []
    from reelvec_bench.peers import report, run

    settings = Settings(paths or [], clips, repeats, model, frames, runtime)
    rivals = run.Rivals(python, peer or [])
    _present(run.run_peers(settings, only or [], rivals, classes), report, old, out, as_json)


@bench.command()
def embed(
    paths: Clips = None,
    out: Out = Path("bench-embed.json"),
    only: Annotated[
        list[str] | None, typer.Option(help=f"Run just these, of: {', '.join(SCENARIOS)}.")
    ] = None,
    clips: ClipCount = 8,
    repeats: Repeats = 3,
    model: Annotated[str, typer.Option(help="A transformers hub id or folder.")] = DEFAULT_MODEL,
    frames: Frames = DEFAULT_FRAMES,
    runtime: options.Runtime = "auto",
    as_json: options.Json = False,
) -> None:
    """Time files to vectors, frame reading and a shell search, and measure peak memory.

    Example: reelvec bench embed clips/ --only memory
    """
    from reelvec_bench.run import run_embed, summary

    settings = Settings(paths or [], clips, repeats, model, frames, runtime)
    check_writable(out)
    report = run_embed(settings, only or SCENARIOS)
    _show(report, summary(report), out, as_json)


@bench.command()
def gpu(
    paths: Clips = None,
    out: Out = Path("bench-gpu.json"),
    only: Annotated[
        list[str] | None,
        typer.Option(help="Run just these, such as encoder, kernel or files."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="A transformers checkpoint; by default a random CLIP B/16.")
    ] = None,
    device: Annotated[str, typer.Option(help="The GPU to measure.")] = "cuda:0",
    as_json: options.Json = False,
) -> None:
    """Time the encoders, the kernel and files to vectors on a GPU.

    Example: reelvec bench gpu clips/ --model google/siglip-base-patch16-224
    """
    from reelvec_bench.benchmarks.gpu import run_gpu, summary
    from reelvec_bench.benchmarks.gpu_compute import GpuSizes

    check_writable(out)
    report = run_gpu(device, only or [], GpuSizes(), out, model, paths or [])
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
        typer.Option(help="Run just these, of: questions, sharing, memory, timing."),
    ] = None,
    model: Annotated[str, typer.Option(help="For the estimate and the budget.")] = DEFAULT_MODEL,
    as_json: options.Json = False,
) -> None:
    """Measure what the video suite saves, and how it keeps to its estimate and its budget.

    Example: reelvec bench suite --data datasets/
    """
    from reelvec_bench.suite.run import run_suite, summary

    check_writable(out)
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
    """Draw a catalogue of invented products whose values are known.

    Example: reelvec bench catalogue sample --products 12
    """
    from reelvec_bench.fixtures.catalogue import write_catalogue

    listing = write_catalogue(folder, products, seed, language)
    output.print_fields({"products": products, "file": str(listing)}, as_json)


@bench.command()
def extract(
    out: Out = Path("bench-extract.json"),
    only: Annotated[
        list[str] | None,
        typer.Option(help="Run just these, of: scoring, busy, ocr, planted, server."),
    ] = None,
    products: Annotated[int, typer.Option(min=1, help="In the drawn catalogue.")] = 40,
    seed: Annotated[int, typer.Option(help="Of the drawn catalogue.")] = 0,
    language: Annotated[Language, typer.Option(help="Chinese needs a font for it.")] = "both",
    as_json: options.Json = False,
) -> None:
    """Measure extraction on a drawn catalogue, how busy a server is kept, and scoring's speed.

    Example: reelvec bench extract --only ocr
    """
    from reelvec_bench.products.run import run_extract, summary

    check_writable(out)
    report = run_extract(only or [], products, seed, language)
    _show(report, summary(report), out, as_json)


@bench.command()
def search(
    out: Out = Path("bench-search.json"),
    rows: Annotated[
        list[int] | None,
        typer.Option(min=2000, help="Stores' sizes.", show_default="100000 and 1000000"),
    ] = None,
    width: Annotated[int, typer.Option(min=8, help="Of the vectors.")] = 768,
    as_json: options.Json = False,
) -> None:
    """Time search in a large store against exact search. A million rows need 8 GB of disk.

    Example: reelvec bench search --rows 100000
    """
    from reelvec_bench.benchmarks.search import run_search
    from reelvec_bench.benchmarks.search import tables as summary

    check_writable(out)
    report = run_search(rows or [100_000, 1_000_000], width)
    _show(report, summary(report), out, as_json)


@bench.command()
def serve(
    out: Out = Path("bench-serve.json"),
    only: Annotated[
        list[str] | None,
        typer.Option(help="Run just these, of: throughput, latency, overload, changes."),
    ] = None,
    model: Annotated[str, typer.Option(help="A hub id or a folder.")] = DEFAULT_MODEL,
    seconds: Annotated[float, typer.Option(min=1, help="How long the overload lasts.")] = 300,
    as_json: options.Json = False,
) -> None:
    """Measure the server against the bare encoder, overloaded, and while its store changes.

    Example: reelvec bench serve --only latency
    """
    from reelvec_bench.benchmarks.serve import run_serve
    from reelvec_bench.benchmarks.serve import tables as summary

    check_writable(out)
    report = run_serve(model, only or [], seconds)
    _show(report, summary(report), out, as_json)


def _prepare(benchmark: str, out: Path, old: Path | None) -> dict[str, Any] | None:
    """Refuse now whatever would fail only after the measuring."""
    if not all(map(find_spec, ("matplotlib", "psutil", "onnxruntime"))):
        raise ReelvecError("the benchmark needs reelvec's cpu extra or its gpu extra")
    if out.suffix.lower() != ".json":
        raise InputError(f"cannot write {out}: its name must end in .json")
    check_writable(out)
    return read_old(old, benchmark) if old else None


def _present(
    report: dict[str, Any], views: Any, old: dict[str, Any] | None, out: Path, as_json: bool
) -> None:
    """`views` makes the report's tables and its chart's panels."""
    changes = compare(old, report) if old else None
    report |= {"against": changes} if changes else {}
    _show(report, [], out, as_json)
    for table in [] if as_json else views.tables(report):
        output.print_grid(table.grid, table.title)
        for line in [*table.notes, ""] if table.notes else []:
            output.say(line)
    for line in describe_changes(changes) if changes and not as_json else []:
        output.say(line)
    if panels := list(views.panels(report)):
        machine = report["machine"]
        caption = f"{machine['cpu']}, {machine['cores']} cores. Lines span the repeats."
        draw(panels, caption, out.with_suffix(".png"))
        output.note(f"saved {out.with_suffix('.png')}")


def _show(report: object, lines: Iterable[str], out: Path, as_json: bool) -> None:
    out.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    if as_json:
        output.print_json(report)
    else:
        for line in lines:
            output.say(line)
    output.note(f"saved {out}")
