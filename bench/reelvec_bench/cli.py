"""The `reelvec bench` commands. Each imports its benchmark only when it runs.

Those that only reelvec's maintainers need are hidden from `--help`, and work all the same.
"""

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
from reelvec_bench.fixtures.facts import Language
from reelvec_bench.report import (
    ChartPanel,
    Figures,
    ReportTable,
    compare_reports,
    describe_changes,
    draw_chart,
    read_report,
    save_report,
)


class _SpeedByDefault(TyperGroup):
    """A group of commands that reads `reelvec bench clips/` as `reelvec bench speed clips/`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not args or args[0] not in (*self.commands, "--help"):
            args = ["speed", *args]
        return super().parse_args(ctx, args)


bench = typer.Typer(
    cls=_SpeedByDefault,
    help="Measure speed, memory and fidelity. With no command, run speed.\n\n"
    "Example: reelvec bench clips/ -o today.json",
)

_Paths = Annotated[
    list[str] | None,
    typer.Argument(metavar="[PATH]...", help="Short clips; by default they are generated."),
]
_Out = Annotated[
    Path, typer.Option("--output", "-o", metavar="FILE", help="Where the JSON is saved.")
]
_ClipCount = Annotated[int, typer.Option("--clips", min=1, help="How many clips to use.")]
_Repeats = Annotated[int, typer.Option(min=1, help="Timed runs of each rival.")]
_Frames = Annotated[int, typer.Option(help="Frames per clip.")]
_TransformersModel = Annotated[str, typer.Option(help="A transformers hub id or folder.")]
_Against = Annotated[
    Path | None, typer.Option(metavar="OLD.json", help="Show what changed since this saved run.")
]
_Captions = Annotated[Path | None, typer.Option(metavar="FILE", help="Texts, one to a line.")]
_Language = Annotated[Language, typer.Option(help="Chinese needs a font for it.")]


def _only(*scenarios: str) -> Any:
    """Return the option `--only`. The names are repeated here so that help imports no benchmark."""
    return typer.Option(help=f"Run just these, of: {', '.join(scenarios)}.")


@bench.command()
def speed(
    paths: _Paths = None,
    out: _Out = Path("bench-speed.json"),
    only: Annotated[list[str] | None, _only("files", "stages", "images", "texts", "start")] = None,
    model: Annotated[str, typer.Option(help="Any model that index takes.")] = DEFAULT_MODEL,
    batch: Annotated[
        list[int] | None,
        typer.Option(min=1, max=1024, help="Batch sizes.", show_default="1, 4 and 16"),
    ] = None,
    clips: _ClipCount = 8,
    repeats: _Repeats = 3,
    frames: _Frames = DEFAULT_FRAMES,
    device: options.Device = "auto",
    runtime: options.Runtime = "auto",
    precision: options.Precision = "auto",
    against: _Against = None,
    as_json: options.Json = False,
) -> None:
    """Measure a model here: by preset, stage, runtime, precision and batch size, cold and warm.

    Example: reelvec bench speed clips/ --against yesterday.json -o today.json
    """
    Request(device, runtime, precision=precision)  # raises if they cannot run here
    if batch and only and {"images", "texts"}.isdisjoint(only):
        raise InputError("--batch is for the parts images and texts, and --only names neither")
    _check_charted_run(out)
    old_report = read_report(against, "speed") if against else None
    from reelvec_bench.benchmarks.speed import panels, run_speed, tables
    from reelvec_bench.workload import WorkloadOptions

    workload = WorkloadOptions(paths or [], clips, repeats, model, frames, runtime, precision)
    report = run_speed(workload, only or [], batch or [1, 4, 16], device, out)
    _present(report, tables(report), out, as_json, old_report)
    _save_chart(report, panels(report), out)


@bench.command()
def peers(
    paths: _Paths = None,
    out: _Out = Path("bench-peers.json"),
    only: Annotated[
        list[str] | None, _only("reading", "files", "texts", "fast", "accuracy", "talk", "scaling")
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
    captions: _Captions = None,
    model: Annotated[
        list[str] | None,
        typer.Option(
            help="Transformers hub ids or folders. All but the first race only on the clips.",
            show_default=DEFAULT_MODEL,
        ),
    ] = None,
    clips: _ClipCount = 8,
    repeats: _Repeats = 3,
    frames: _Frames = DEFAULT_FRAMES,
    runtime: options.Runtime = "auto",
    precision: options.Precision = "auto",
    against: _Against = None,
    encoding: options.Encoding = "utf-8-sig",
    as_json: options.Json = False,
) -> None:
    """Race other decoders, runtimes and tools on the CPU, and measure the preset fast.

    Example: reelvec bench peers clips/ --only reading --peer torchcodec
    """
    _check_charted_run(out)
    old_report = read_report(against, "peers") if against else None
    classes = read_labels(labels, encoding) if labels else []
    texts = read_labels(captions, encoding) if captions else []
    from reelvec_bench.benchmarks.peers import PeerChoice, panels, run_peers, tables
    from reelvec_bench.workload import WorkloadOptions

    first_model, *more_models = model or [DEFAULT_MODEL]
    workload = WorkloadOptions(paths or [], clips, repeats, first_model, frames, runtime, precision)
    choice = PeerChoice(python, peer or [])
    report = run_peers(workload, only or [], choice, classes, out, more_models, texts)
    _present(report, tables(report), out, as_json, old_report)
    _save_chart(report, panels(report), out)


@bench.command()
def fidelity(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Videos and photos.")],
    out: _Out = Path("bench-fidelity.json"),
    model: Annotated[
        list[str] | None,
        typer.Option(help="Any models that index takes.", show_default=DEFAULT_MODEL),
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Classes to choose from, for each video.")
    ] = None,
    captions: _Captions = None,
    stills: Annotated[
        int, typer.Option(min=0, help="Hard stills to make of each kind, such as dark ones.")
    ] = 24,
    frames: _Frames = 4,
    device: options.Device = "auto",
    runtime: options.Runtime = "auto",
    precision: options.Precision = "auto",
    encoding: options.Encoding = "utf-8-sig",
    as_json: options.Json = False,
) -> None:
    """Compare the vectors, labels and search results of a precision with those of fp32.

    Example: reelvec bench fidelity clips/ --captions captions.txt
    """
    request = Request(device, runtime, precision=precision)
    check_writable(out)
    from reelvec_bench.benchmarks.fidelity import FidelityInputs, run_fidelity, tables

    classes = read_labels(labels, encoding) if labels else []
    texts = read_labels(captions, encoding) if captions else []
    inputs = FidelityInputs(paths, frames, stills, classes, texts)
    report = run_fidelity(model or [DEFAULT_MODEL], request, inputs, out)
    _present(report, tables(report), out, as_json)


@bench.command()
def feed(
    paths: _Paths = None,
    out: _Out = Path("bench-feed.json"),
    only: Annotated[list[str] | None, _only("clips", "large", "fast", "photos")] = None,
    photos: Annotated[
        str | None, typer.Option(metavar="DIR", help="Large JPEGs; by default they are made.")
    ] = None,
    model: Annotated[str, typer.Option(help="Any model that index takes.")] = DEFAULT_MODEL,
    clips: Annotated[int, typer.Option(min=1, help="How many to make large copies of.")] = 6,
    repeats: _Repeats = 3,
    frames: _Frames = DEFAULT_FRAMES,
    as_json: options.Json = False,
) -> None:
    """Measure how fast frames could reach a GPU, with a free encoder. It needs no GPU.

    Example: reelvec bench feed clips/ --only clips
    """
    _check_installed("psutil", "torchcodec")
    check_writable(out)
    from reelvec_bench.benchmarks.feed import FeedOptions, run_feed, tables

    feed_options = FeedOptions(paths or [], photos, model, clips, frames, repeats)
    report = run_feed(feed_options, only or [], out)
    _present(report, tables(report), out, as_json)


@bench.command()
def gpu(
    paths: _Paths = None,
    out: _Out = Path("bench-gpu.json"),
    only: Annotated[
        list[str] | None, typer.Option(help="Run just these, such as encoder, kernel or files.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="A transformers checkpoint; by default a random CLIP B/16.")
    ] = None,
    device: Annotated[str, typer.Option(help="The GPU to measure.")] = "cuda:0",
    as_json: options.Json = False,
) -> None:
    """Time the encoders, the kernel and files to vectors on a GPU.

    Example: reelvec bench gpu clips/ --model google/siglip2-base-patch16-224
    """
    from reelvec_bench.benchmarks.gpu import run_gpu, tables
    from reelvec_bench.benchmarks.gpu_compute import GpuSizes

    check_writable(out)
    report = run_gpu(device, only or [], GpuSizes(), out, model, paths or [])
    _present(report, tables(report), out, as_json)


@bench.command()
def catalogue(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    products: Annotated[int, typer.Option(min=1, max=100_000)] = 12,
    seed: int = 0,
    language: _Language = "both",
    as_json: options.Json = False,
) -> None:
    """Draw a catalogue of invented products whose values are known.

    Example: reelvec bench catalogue sample --products 12
    """
    from reelvec_bench.fixtures.catalogue import write_catalogue

    listing = write_catalogue(folder, products, seed, language)
    output.print_fields({"products": products, "file": str(listing)}, as_json)


@bench.command(hidden=True)
def embed(
    paths: _Paths = None,
    out: _Out = Path("bench-embed.json"),
    only: Annotated[list[str] | None, _only("throughput", "reading", "search", "memory")] = None,
    clips: _ClipCount = 8,
    repeats: _Repeats = 3,
    model: _TransformersModel = DEFAULT_MODEL,
    frames: _Frames = DEFAULT_FRAMES,
    runtime: options.Runtime = "auto",
    precision: options.Precision = "auto",
    as_json: options.Json = False,
) -> None:
    """Time files to vectors, frame reading and a shell search, and measure peak memory.

    Example: reelvec bench embed clips/ --only memory
    """
    _check_installed("psutil")
    check_writable(out)
    from reelvec_bench.benchmarks.embed import run_embed, tables
    from reelvec_bench.workload import WorkloadOptions

    workload = WorkloadOptions(paths or [], clips, repeats, model, frames, runtime, precision)
    report = run_embed(workload, only or [], out)
    _present(report, tables(report), out, as_json)


@bench.command(hidden=True)
def suite(
    data: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The suite's datasets; by default some are generated."),
    ] = None,
    out: _Out = Path("bench-suite.json"),
    only: Annotated[list[str] | None, _only("questions", "sharing", "memory", "timing")] = None,
    model: Annotated[str, typer.Option(help="For the estimate and the budget.")] = DEFAULT_MODEL,
    as_json: options.Json = False,
) -> None:
    """Measure what the video suite saves, and how it keeps to its estimate and its budget.

    Example: reelvec bench suite --data datasets/
    """
    from reelvec_bench.benchmarks.suite import SuiteSizes, run_suite, tables

    check_writable(out)
    report = run_suite(data, model, only or [], SuiteSizes(), out)
    _present(report, tables(report), out, as_json)


@bench.command(hidden=True)
def extract(
    out: _Out = Path("bench-extract.json"),
    only: Annotated[list[str] | None, _only("scoring", "busy", "ocr", "planted", "server")] = None,
    products: Annotated[int, typer.Option(min=1, help="In the drawn catalogue.")] = 40,
    seed: Annotated[int, typer.Option(help="Of the drawn catalogue.")] = 0,
    language: _Language = "both",
    as_json: options.Json = False,
) -> None:
    """Measure extraction on a drawn catalogue, how busy a server is kept, and scoring's speed.

    Example: reelvec bench extract --only ocr
    """
    from reelvec_bench.benchmarks.extract import run_extract, tables

    check_writable(out)
    report = run_extract(only or [], products, seed, language, out)
    _present(report, tables(report), out, as_json)


@bench.command(hidden=True)
def search(
    source: Annotated[
        Path, typer.Argument(help="A store or a folder of clips, whose frames give the statistics.")
    ],
    captions: Annotated[Path, typer.Option(metavar="FILE", help="The queries, one to a line.")],
    out: _Out = Path("bench-search.json"),
    rows: Annotated[
        list[int] | None,
        typer.Option(min=2000, help="Stores' sizes.", show_default="100000 and 1000000"),
    ] = None,
    model: Annotated[str | None, typer.Option(help="For clips; a store has its own.")] = None,
    as_json: options.Json = False,
) -> None:
    """Time search in a large store against exact search. A million scenes need 11 GB of disk.

    Example: reelvec bench search clips/ --captions captions.txt --rows 100000
    """
    from reelvec_bench.benchmarks.search import run_search, tables

    check_writable(out)
    report = run_search(source, read_labels(captions), rows or [100_000, 1_000_000], model, out=out)
    _present(report, tables(report), out, as_json)


@bench.command(hidden=True)
def moments(
    footage: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Clips of which the films are made.")
    ],
    captions: Annotated[
        list[Path], typer.Option(metavar="TABLE", help="Other clips, as video and caption.")
    ],
    out: _Out = Path("bench-moments.json"),
    only: Annotated[list[str] | None, _only("events", "clips")] = None,
    model: Annotated[str, typer.Option(help="Any model that index takes.")] = DEFAULT_MODEL,
    seed: Annotated[int, typer.Option(help="Of the films' order.")] = 0,
    as_json: options.Json = False,
) -> None:
    """Measure whether a search finds brief events in films, and clips by their captions.

    Example: reelvec bench moments clips/ --captions captions.csv
    """
    from reelvec_bench.benchmarks.moments import MomentSizes, run_moments, tables

    check_writable(out)
    report = run_moments(captions, footage, model, only or [], MomentSizes(), seed, out)
    _present(report, tables(report), out, as_json)


@bench.command(hidden=True)
def serve(
    paths: _Paths = None,
    out: _Out = Path("bench-serve.json"),
    only: Annotated[
        list[str] | None, _only("throughput", "latency", "overload", "changes", "uploads")
    ] = None,
    clip_count: _ClipCount = 24,
    model: Annotated[str, typer.Option(help="A hub id or a folder.")] = DEFAULT_MODEL,
    seconds: Annotated[float, typer.Option(min=1, help="How long the overload lasts.")] = 300,
    as_json: options.Json = False,
) -> None:
    """Measure the server against the bare encoder, overloaded, and while its store changes.

    Example: reelvec bench serve --only latency
    """
    from reelvec_bench.benchmarks.serve import run_serve, tables

    check_writable(out)
    report = run_serve(
        model, only or [], seconds, out=out, paths=paths or [], clip_count=clip_count
    )
    _present(report, tables(report), out, as_json)


def _check_installed(*modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise ReelvecError("the benchmark needs reelvec's bench extra, beside cpu or gpu")


def _check_charted_run(out: Path) -> None:
    """Refuse now whatever would make a benchmark with a chart fail only after the measuring."""
    _check_installed("matplotlib", "psutil", "onnxruntime")
    if out.suffix.lower() != ".json":
        raise InputError(f"cannot write {out}: its name must end in .json")
    check_writable(out)


def _present(
    report: Figures,
    tables: Iterable[ReportTable],
    out: Path,
    as_json: bool,
    old_report: Figures | None = None,
) -> None:
    """Save a finished report and print it, with what changed since `old_report`."""
    if old_report:
        report = report | {"against": compare_reports(old_report, report)}
    save_report(report, out)
    if as_json:
        output.print_json(report)
    else:
        for table in tables:
            _print_table(table)
        if old_report:
            for line in describe_changes(report["against"]):
                output.say(line)
    output.note(f"saved {out}")


def _print_table(table: ReportTable) -> None:
    output.print_grid([table.header, *table.rows], table.title)
    for note in table.notes:
        output.say(note)
    if table.notes:
        output.say("")


def _save_chart(report: Figures, panels: Iterable[ChartPanel], out: Path) -> None:
    """Draw the panels, if there are any, into a PNG file beside `out`."""
    panels = list(panels)
    if not panels:
        return
    caption = "{cpu}, {cores} cores. Lines span the repeats.".format(**report["machine"])
    path = out.with_suffix(".png")
    draw_chart(panels, caption, path)
    output.note(f"saved {path}")
