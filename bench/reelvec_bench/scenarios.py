"""The four measurements of `reelvec bench embed`. Each checks its output as well as timing it."""

import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reelvec.engine import Engine
from reelvec.errors import ReelvecError
from reelvec.io.writing import write_vectors
from reelvec.media.reader import open_media, read_frames
from reelvec.media.sampling import Sampling, distinct_times
from reelvec.media.writing import write_video
from reelvec.models.model import Model
from reelvec.progress import Progress
from reelvec.runtimes.encoder import open_runtime
from reelvec.runtimes.selection import Plan
from reelvec_bench import plain
from reelvec_bench.fixtures import footage
from reelvec_bench.fixtures.models import save_tiny_clip
from reelvec_bench.measure import Timing, peak_megabytes, race, run_command
from reelvec_bench.settings import Settings

Result = dict[str, Any]
_REELVEC = [sys.executable, "-P", "-m", "reelvec"]
_QUERY = "a man surfing a wave"
_FEW_FILES, _CLIP_SECONDS, _LONG_SECONDS = 100, 10, 2 * 3600


@dataclass(frozen=True)
class Bench:
    settings: Settings
    clips: list[str]
    scratch: Path

    def engine(self, store: Path | None = None) -> Engine:
        asked = self.settings
        return Engine(
            store, model=asked.model, frames=asked.frames, device="cpu", runtime=asked.runtime
        )

    def command(self, *words: str | Path, model: str | Path | None = None) -> list[str]:
        asked = self.settings
        options = ["--model", model or asked.model, "--device", "cpu", "--runtime", asked.runtime]
        return [*_REELVEC, *map(str, [words[0], *options, "--frames", asked.frames, *words[1:]])]

    def new_store(self) -> Path:
        return Path(mkdtemp(dir=self.scratch))


def throughput(bench: Bench) -> Result:
    """Short clips to vectors, with every model loaded. Each rival counts at its best setting."""
    clips, frames = bench.clips, bench.settings.frames
    script = plain.Embedder(bench.settings.model)
    with bench.engine() as engine:
        encoders, count = _bare_encoders(bench, engine.plan)
        rivals: dict[str, Callable[[], Any]] = {"reelvec": lambda: engine.embed(clips).vectors}
        for workers in (0, engine.plan.cores):
            rivals[f"script, {workers} workers"] = partial(script.embed, clips, frames, workers)
        timings = race(rivals | encoders, bench.settings.repeats)
    ours, theirs, bare = timings["reelvec"], _best(timings, "script"), _best(timings, "encoder")
    if len(ours.result) != len(clips):
        raise ReelvecError("some of the clips cannot be embedded; `reelvec embed` names them")
    return {
        "clips": len(clips),
        "frames": count,
        "seconds": _seconds(timings),
        "frames_per_second": round(count / ours.median, 2),
        "speedup_over_script": round(theirs.median / ours.median, 3),
        "share_of_bare_encoder": round(bare.median / ours.median, 3),
        "lowest_cosine_to_script": round(float((ours.result * theirs.result).sum(1).min()), 6),
    }


def reading(bench: Bench) -> Result:
    """Sixteen frames of a long-GOP file, in CPU time, with one decoder thread each."""
    path = str(footage.long_gop_720p(bench.clips, bench.scratch / "long_gop.mp4"))
    rivals: dict[str, Callable[[], Any]] = {"reelvec": lambda: read_frames(path, 16).pixels}
    for mode in ("exact", "approximate"):
        rivals[f"torchcodec, {mode}"] = partial(plain.read_frames, path, 16, mode)
    timings = race(rivals, bench.settings.repeats, time.process_time)
    ours, theirs = timings["reelvec"], _best(timings, "torchcodec")
    difference = ours.result.astype(np.int16) - theirs.result.permute(0, 2, 3, 1).numpy()
    return {
        "file": f"1280x720 H.264, {footage.LONG_GOP_SECONDS} s, GOP {footage.LONG_GOP_FRAMES}",
        "cpu_seconds": _seconds(timings),
        "speedup_over_torchcodec": round(theirs.median / ours.median, 3),
        "largest_pixel_difference": int(np.abs(difference).max()),
    }


def search(bench: Bench) -> Result:
    """One search from a shell: a new process, from its start to its exit."""
    store, vectors = bench.new_store(), bench.scratch / "vectors.npz"
    with bench.engine(store) as engine:
        engine.index(bench.clips)
        write_vectors(vectors, engine.embed(bench.clips))
    script = [sys.executable, "-P", plain.__file__, bench.settings.model, str(vectors), _QUERY]
    commands = {"reelvec": bench.command("search", _QUERY, "--store", store), "script": script}
    rivals = {name: partial(run_command, command) for name, command in commands.items()}
    timings = race(rivals, bench.settings.repeats)
    ours, theirs = (timings[name].result.splitlines()[0] for name in commands)
    return {
        "seconds": _seconds(timings),
        "speedup_over_script": round(timings["script"].median / timings["reelvec"].median, 3),
        "same_best_hit": ours.endswith(Path(theirs).name),
    }


def memory(bench: Bench) -> Result:
    """Peak memory of whole commands, decoder processes included, once the model is exported."""
    tiny, clip = save_tiny_clip(bench.scratch / "tiny"), bench.scratch / "unit.mp4"
    write_video(clip, footage.panning(0, _CLIP_SECONDS * footage.RATE), footage.RATE)
    labels = bench.scratch / "labels.txt"
    labels.write_text("\n".join(f"class {name}" for name in range(101)), encoding="utf-8")

    def index(*paths: str | Path, model: Path | None = tiny) -> float:
        command = bench.command("index", "--store", bench.new_store(), "--", *paths, model=model)
        return peak_megabytes(command)

    for model in (tiny, None):
        index(clip, model=model)  # exports, if that is still to do
    long = footage.looped(clip, _LONG_SECONDS // _CLIP_SECONDS, bench.scratch / "long.mp4")
    peaks = {
        "index": index(*bench.clips, model=None),
        "classify": peak_megabytes(
            bench.command("classify", "--labels", labels, "--", *bench.clips)
        ),
        "tiny_few_files": index(footage.distinct_copies(clip, _FEW_FILES, bench.scratch / "few")),
        "tiny_many_files": index(
            footage.distinct_copies(clip, 10 * _FEW_FILES, bench.scratch / "many")
        ),
        # One clip's peak lasts a few milliseconds, and a single run's samples can miss it.
        "tiny_short_video": max(index(clip) for _ in range(bench.settings.repeats)),
        "tiny_long_video": max(index(long) for _ in range(bench.settings.repeats)),
    }
    return {
        "files": [_FEW_FILES, 10 * _FEW_FILES],
        "video_seconds": [_CLIP_SECONDS, _LONG_SECONDS],
        "peak_megabytes": peaks,
        "growth_with_files": round(peaks["tiny_many_files"] / peaks["tiny_few_files"] - 1, 4),
        "growth_with_length": round(peaks["tiny_long_video"] / peaks["tiny_short_video"] - 1, 4),
    }


def _bare_encoders(bench: Bench, plan: Plan) -> tuple[dict[str, Callable[[], Any]], int]:
    """Return ways to run the image tower alone on the clips' frames, and the number of frames."""
    model = Model(bench.settings.model, Progress())
    frames: list[NDArray[np.uint8]] = []
    for clip in bench.clips:
        with open_media(clip) as media:
            times = distinct_times(Sampling(bench.settings.frames).windows(media.timeline))
            frames += map(model.card.preprocess.apply, media.pictures(times))
    pixels = np.stack(frames)

    def run(encode: Callable[[NDArray[np.uint8]], object], lanes: int, batch: int) -> None:
        with ThreadPoolExecutor(lanes) as pool:
            list(pool.map(encode, np.split(pixels, range(batch, len(pixels), batch))))

    runtime = open_runtime(plan.backends[0], model, plan.cores, Progress())
    runtime.load_image_tower()  # which settles its batch size
    ways = {"as reelvec runs it": (runtime.encode_images, runtime.concurrency, runtime.batch_size)}
    if plan.runtime.name != "torch":
        from reelvec.runtimes.onnx_runtime import OnnxSession, export_towers

        session = OnnxSession(export_towers(model, Progress()) / "image.onnx", plan.cores)
        ways["all cores on batches of 4"] = (partial(session), 1, 4)
    return {f"encoder, {name}": partial(run, *way) for name, way in ways.items()}, len(pixels)


def _best(timings: dict[str, Timing[Any]], family: str) -> Timing[Any]:
    entries = [timing for name, timing in timings.items() if name.startswith(family)]
    return min(entries, key=lambda timing: timing.median)


def _seconds(timings: dict[str, Timing[Any]]) -> Result:
    return {name: timing.to_json() for name, timing in timings.items()}
