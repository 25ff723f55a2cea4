"""`reelvec bench embed`: a short check against the plain script, with shell search and memory.

It shares its workload with `speed`, and its race of decoders with `peers`. Each scenario checks
its output as well as measuring it.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from reelvec.errors import ReelvecError
from reelvec.io.writing import write_vectors
from reelvec.models.model import EmbeddingModel
from reelvec.models.names import find_source
from reelvec.progress import Progress
from reelvec.runtimes.encoder import Encoder
from reelvec.runtimes.selection import Plan, Request
from reelvec_bench.baselines import PLAIN_SCRIPT, check_torchcodec, start_peers
from reelvec_bench.baselines.plain import PlainEmbedder
from reelvec_bench.benchmarks.peer_races import TORCHCODEC_RIVALS, race_decoders
from reelvec_bench.fixtures import footage
from reelvec_bench.fixtures.models import save_tiny_clip
from reelvec_bench.harness import (
    Harness,
    Timing,
    new_folder,
    peak_megabytes,
    python_command,
    race,
    reelvec_command,
    run_command,
    timings_to_json,
)
from reelvec_bench.report import Figures, ReportTable, shown_name
from reelvec_bench.workload import Workload, WorkloadOptions, embed_all, encode_batches

_QUERY = "a man surfing a wave"
_READ_FRAMES = 16
_CLASSES = 101
_FILE_COUNTS = (100, 1000)
_VIDEO_SECONDS = (10, 2 * 3600)


def run_embed(options: WorkloadOptions, names: Sequence[str], out: Path | None = None) -> Figures:
    with Harness(SCENARIOS, names, out) as harness:
        request = Request("cpu", options.runtime, precision=options.precision)
        work = options.prepare(harness.scratch)
        progress = Progress(visible=True)  # for the model's download and export
        model = EmbeddingModel(options.model, progress)
        if find_source(model.card.pinned_name).layout != "transformers":
            raise ReelvecError(f"the plain script needs a transformers model, and not {model.name}")
        check_torchcodec()
        runtime = Encoder(model, request, progress).plan.runtime.name
        harness.report |= options.describe(work, model=shown_name(model.name), runtime=runtime)
        return harness.run(work)


def _throughput(work: Workload) -> Figures:
    """Time files to vectors against the script and the bare encoder, each at its best setting."""
    script = PlainEmbedder(work.model_name)
    with work.engine() as engine:
        encoders = _bare_encoders(work, engine.plan)
        scripts = {
            f"script, {workers} workers": partial(script.embed, work.clips, work.frames, workers)
            for workers in (0, engine.plan.cores)
        }
        rivals: dict[str, Callable[[], Any]] = {"reelvec": partial(embed_all, engine, work.clips)}
        timings = race(rivals | scripts | encoders, work.repeats)

    def fastest(family: Mapping[str, object]) -> Timing[Any]:
        return min((timings[name] for name in family), key=lambda timing: timing.median)

    ours = timings["reelvec"]
    lowest_cosine = (ours.output * fastest(scripts).output).sum(axis=1).min()
    return {
        "clips": len(work.clips),
        "frames": work.frame_count,
        "seconds": timings_to_json(timings),
        "frames_per_second": round(work.frame_count / ours.median, 2),
        "speedup_over_script": round(fastest(scripts).median / ours.median, 3),
        "share_of_bare_encoder": round(fastest(encoders).median / ours.median, 3),
        "lowest_cosine_to_script": round(float(lowest_cosine), 6),
    }


def _bare_encoders(work: Workload, plan: Plan) -> dict[str, Callable[[], Any]]:
    """Return rivals that run the image tower alone, on frames that are decoded already."""
    pixels = work.pixels()
    runtime = work.image_tower(plan.backends[0])
    encoders: dict[str, Callable[[], Any]] = {
        "encoder, as reelvec runs it": partial(
            encode_batches, runtime.encode_images, pixels, runtime.batch_size, runtime.concurrency
        )
    }
    if plan.runtime.name != "torch":
        from reelvec.runtimes.exports import OnnxSession, export_towers

        session = OnnxSession(export_towers(work.model, Progress()) / "image.onnx", plan.cores)
        encoders["encoder, all cores on batches of 4"] = partial(
            encode_batches, session, pixels, size=4, threads=1
        )
    return encoders


def _reading(work: Workload) -> Figures:
    """Race torchcodec at reading sixteen frames of a long-GOP file."""
    path = footage.write_long_gop(work.clips, work.scratch / "long_gop.mp4")
    with start_peers(sys.executable, TORCHCODEC_RIVALS) as peers:
        outcome = race_decoders(peers, replace(work, clips=[str(path)], frames=_READ_FRAMES))
    if not outcome.fastest_peer:
        _, cause = (peers.absent | outcome.failed).popitem()
        raise ReelvecError(f"torchcodec did not run: {cause}")
    differences = outcome.differences[outcome.fastest_peer]
    assert differences is not None  # both read a plain 720p file at its own size
    return {
        "file": f"1280x720 H.264, {footage.LONG_GOP_SECONDS} s, GOP {footage.LONG_GOP_FRAMES}",
        "cpu_seconds": timings_to_json(outcome.timings),
        "speedup_over_torchcodec": outcome.speedup,
        "largest_pixel_difference": int(differences.max()),
    }


def _shell_search(work: Workload) -> Figures:
    """Time one search from a shell: a new process, from its start to its exit."""
    store = new_folder(work.scratch)
    vectors_file = work.scratch / "vectors.npz"
    with work.engine(store=store) as engine:
        engine.index(work.clips)
        write_vectors(vectors_file, engine.embed(work.clips))
    commands = {
        "reelvec": reelvec_command("search", *work.command_options(), _QUERY, "--store", store),
        "script": python_command(PLAIN_SCRIPT, work.model_name, vectors_file, _QUERY),
    }
    rivals = {name: partial(run_command, command) for name, command in commands.items()}
    timings = race(rivals, work.repeats)
    best_hits = {name: timing.output.splitlines()[0] for name, timing in timings.items()}
    return {
        "seconds": timings_to_json(timings),
        "speedup_over_script": round(timings["script"].median / timings["reelvec"].median, 3),
        "same_best_hit": best_hits["reelvec"].endswith(Path(best_hits["script"]).name),
    }


def _memory(work: Workload) -> Figures:
    """Measure the peak memory of whole commands, with their decoder processes.

    A tiny encoder shows whether the rest grows with the number of files or a video's length.
    """
    scratch = work.scratch
    few_files, many_files = _FILE_COUNTS
    short_seconds, long_seconds = _VIDEO_SECONDS
    tiny = replace(work, model_name=str(save_tiny_clip(scratch / "tiny")))
    short = footage.write_pan(scratch / "unit.mp4", seed=0, seconds=short_seconds)
    long = footage.write_looped(short, long_seconds // short_seconds, scratch / "long.mp4")
    few = footage.distinct_copies(short, few_files, scratch / "few")
    many = footage.distinct_copies(short, many_files, scratch / "many")
    _peak_of_index(tiny, short)  # these two export the models, if that is still to do
    _peak_of_index(work, short)
    peaks = {
        "index": _peak_of_index(work, *work.clips),
        "classify": _peak_of_classify(work),
        "tiny_few_files": _peak_of_index(tiny, few),
        "tiny_many_files": _peak_of_index(tiny, many),
        # One clip's peak lasts a few milliseconds, and a single run's samples can miss it.
        "tiny_short_video": max(_peak_of_index(tiny, short) for _ in range(work.repeats)),
        "tiny_long_video": max(_peak_of_index(tiny, long) for _ in range(work.repeats)),
    }
    return {
        "files": list(_FILE_COUNTS),
        "video_seconds": list(_VIDEO_SECONDS),
        "peak_megabytes": peaks,
        "growth_with_files": round(peaks["tiny_many_files"] / peaks["tiny_few_files"] - 1, 4),
        "growth_with_length": round(peaks["tiny_long_video"] / peaks["tiny_short_video"] - 1, 4),
    }


def _peak_of_index(work: Workload, *paths: str | Path) -> float:
    options = [*work.command_options(), "--store", new_folder(work.scratch)]
    return peak_megabytes(reelvec_command("index", *options, "--", *paths))


def _peak_of_classify(work: Workload) -> float:
    labels = work.scratch / "labels.txt"
    labels.write_text("\n".join(f"class {number}" for number in range(_CLASSES)), encoding="utf-8")
    options = [*work.command_options(), "--labels", labels]
    return peak_megabytes(reelvec_command("classify", *options, "--", *work.clips))


SCENARIOS = {
    "throughput": _throughput,
    "reading": _reading,
    "search": _shell_search,
    "memory": _memory,
}


def tables(report: Figures) -> Iterator[ReportTable]:
    if throughput := report.get("throughput"):
        figures = {
            "frames/s": throughput["frames_per_second"],
            "against the plain script": f"{throughput['speedup_over_script']:.2f}x",
            "share of the bare encoder": f"{throughput['share_of_bare_encoder']:.1%}",
            "lowest cosine to the script": throughput["lowest_cosine_to_script"],
        }
        yield ReportTable.of_figures("Files to vectors", figures)
    if reading := report.get("reading"):
        figures = {
            "against torchcodec, in CPU time": f"{reading['speedup_over_torchcodec']:.2f}x",
            "largest pixel difference": reading["largest_pixel_difference"],
        }
        yield ReportTable.of_figures(f"Reading {_READ_FRAMES} frames", figures)
    if search := report.get("search"):
        figures = {
            "seconds": f"{search['seconds']['reelvec']['median']:.2f}",
            "against the plain script": f"{search['speedup_over_script']:.1f}x",
            "best hit": "the same" if search["same_best_hit"] else "another",
        }
        yield ReportTable.of_figures("One search from a shell", figures)
    if memory := report.get("memory"):
        figures = {
            "index": f"{memory['peak_megabytes']['index']:.0f} MB",
            "classify": f"{memory['peak_megabytes']['classify']:.0f} MB",
            "ten times the files, with a tiny encoder": f"{memory['growth_with_files']:+.1%}",
            "a two-hour video, with a tiny encoder": f"{memory['growth_with_length']:+.1%}",
        }
        yield ReportTable.of_figures("Peak memory", figures)
