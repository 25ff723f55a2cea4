"""Run the scenarios, and report them with the machine and the versions that they ran on."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from reelvec.errors import ReelvecError, first_line
from reelvec.media import check_frame_count
from reelvec.models.model import Model
from reelvec.models.names import find_source
from reelvec.progress import Progress
from reelvec.runtimes.encoder import Encoder
from reelvec.runtimes.selection import Request, check_option
from reelvec.system import describe_machine
from reelvec_bench.fixtures import footage
from reelvec_bench.settings import SCENARIOS, Settings


def run_embed(settings: Settings, names: Sequence[str]) -> dict[str, Any]:
    for name in names:
        check_option("scenario", name, SCENARIOS)
    check_frame_count(settings.frames)
    request, progress = Request("cpu", settings.runtime), Progress(visible=True)
    model = Model(settings.model, progress)
    if find_source(model.card.pinned_name).layout != "transformers":
        raise ReelvecError(f"the plain script needs a transformers model, and not {model.name}")
    check_baseline_tools()
    from reelvec_bench import scenarios
    from reelvec_bench.fixtures.models import quieten_transformers

    quieten_transformers()

    with (
        TemporaryDirectory(prefix="reelvec-bench-") as scratch,
        progress.stage("Measuring", len(names), "scenarios") as advance,
    ):
        clips = footage.short_clips(settings.paths, settings.clips, Path(scratch))
        bench = scenarios.Bench(settings, clips, Path(scratch))
        results = {}
        for name in names:
            results[name] = getattr(scenarios, name)(bench)
            advance(1)
    # Results get shared, so they name files and not the folders that they were in.
    asked = {key: value for key, value in asdict(settings).items() if key != "paths"}
    asked |= {"model": Path(model.name).name if Path(model.name).is_absolute() else model.name}
    return {
        **describe_machine(),
        "settings": asked | {"runtime": Encoder(model, request, progress).plan.runtime.name},
        "clips": [Path(clip).name for clip in clips] if settings.paths else "generated",
        **results,
    }


def summary(report: dict[str, Any]) -> Iterator[str]:
    if result := report.get("throughput"):
        yield (
            f"files to vectors: {result['frames_per_second']} frames/s, "
            f"{result['speedup_over_script']:.2f}x the plain script, "
            f"{result['share_of_bare_encoder']:.1%} of the bare encoder; "
            f"lowest cosine to the script {result['lowest_cosine_to_script']}"
        )
    if result := report.get("reading"):
        yield (
            f"reading 16 frames: {result['speedup_over_torchcodec']:.2f}x torchcodec in CPU time; "
            f"pixels differ by at most {result['largest_pixel_difference']}"
        )
    if result := report.get("search"):
        yield (
            f"one search from a shell: {result['seconds']['reelvec']['median']:.2f} s, "
            f"{result['speedup_over_script']:.1f}x the plain script; "
            f"{'the same' if result['same_best_hit'] else 'another'} best hit"
        )
    if result := report.get("memory"):
        peaks = result["peak_megabytes"]
        yield (
            f"peak memory: index {peaks['index']:.0f} MB, classify {peaks['classify']:.0f} MB; "
            f"with a tiny encoder {result['growth_with_files']:+.1%} for ten times the files, "
            f"{result['growth_with_length']:+.1%} for a two-hour video"
        )


def check_baseline_tools() -> None:
    try:
        import_module("psutil")
        import_module("torchcodec.decoders")
    except (ImportError, OSError, RuntimeError) as error:
        raise ReelvecError(
            f"the benchmark needs the cpu extra, and FFmpeg's libraries for torchcodec: "
            f"{first_line(error)}"
        ) from error
