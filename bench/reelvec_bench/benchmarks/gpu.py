"""`reelvec bench gpu`: the image towers, the fused kernel and files to vectors, on one GPU.

By default it needs no network, model or video. The towers and the kernel are measured in
`gpu_compute`. Files to vectors are measured here, against what a careful user writes with
autocast, PyAV and a DataLoader.
"""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from itertools import islice
from pathlib import Path
from shutil import rmtree
from typing import Any

import av
import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from reelvec.engine import Engine
from reelvec.errors import ReelvecError
from reelvec.media.writing import write_video
from reelvec.runtimes.selection import Request, missing_module
from reelvec.system import installed_version
from reelvec_bench.benchmarks.gpu_compute import (
    FRAMES,
    GpuSetup,
    GpuSizes,
    against_target,
    measure_image_tower,
    measure_kernel,
)
from reelvec_bench.fixtures import footage
from reelvec_bench.fixtures.models import quieten_transformers
from reelvec_bench.harness import Harness, race, timings_to_json
from reelvec_bench.report import Figures, ReportTable

_CLIPS_PER_BATCH = 8


def run_gpu(
    device: str,
    names: Sequence[str],
    sizes: GpuSizes,
    out: Path,
    model: str | None = None,
    clips: Sequence[str] = (),
) -> Figures:
    """Measure the first GPU of `device`."""
    scenarios = {name: partial(_run_afresh, scenario) for name, scenario in SCENARIOS.items()}
    with Harness(scenarios, names, out) as harness:
        gpu = Request(device, "torch-compile").gpus()[0]
        quieten_transformers()
        harness.report |= {
            "gpu": asdict(gpu),
            "sizes": asdict(sizes),
            "model": Path(model).name if model else "CLIP with random weights",
            "clips": "given" if clips else "drawn",
        }
        setup = GpuSetup(gpu, sizes, harness.scratch, model, clips)
        return harness.run(setup, section="scenarios")


def _run_afresh(scenario: Callable[[GpuSetup], Figures], setup: GpuSetup) -> Figures:
    """Run a scenario from a fixed seed, once the GPU memory of the one before it is free."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    return scenario(setup)


def _tensorrt_tower(setup: GpuSetup) -> Figures:
    if module := missing_module("tensorrt"):
        return {"absent": module}
    return measure_image_tower(setup, "tensorrt")


def _onnxruntime_tower(setup: GpuSetup) -> Figures:
    if not installed_version("onnxruntime-gpu"):
        return {"absent": "onnxruntime-gpu"}
    return measure_image_tower(setup, "onnxruntime")


def _short_files(setup: GpuSetup) -> Figures:
    return _race_files(setup, setup.clips, setup.sizes.files, "short")


def _large_files(setup: GpuSetup) -> Figures:
    """Race on 720p H.264, which is made from the short clips."""
    path = setup.scratch / "720p.mp4"
    pictures = footage.joined_frames(setup.clips, (1280, 720), setup.sizes.large_seconds)
    write_video(path, pictures, footage.RATE, options={"preset": "veryfast"})
    return _race_files(setup, [str(path)], setup.sizes.large_files, "large")


def _race_files(setup: GpuSetup, clips: Sequence[str], least_files: int, name: str) -> Figures:
    """Time `embed`, `index` and the script, on enough copies of `clips` to make `least_files`."""
    folder = setup.scratch / name
    folder.mkdir()
    copies = math.ceil(least_files / len(clips))
    for number, clip in enumerate(clips):
        footage.distinct_copies(Path(clip), copies, folder / str(number))
    paths = sorted(map(str, folder.glob("*/*")))
    store = setup.scratch / f"{name}-store"

    with Engine(
        store, model=setup.model, frames=FRAMES, device=f"cuda:{setup.gpu.index}"
    ) as engine:

        def index() -> int:
            added = engine.index(paths).added
            rmtree(store)  # or the next turn would find its work done
            return added

        plan = engine.plan
        rivals: dict[str, Callable[[], Any]] = {
            "script": _script(paths, setup.model, torch.device(setup.gpu.device), plan.cores),
            "embed": lambda: engine.embed(paths).vectors,
            "index": index,
        }
        timings = race(rivals, setup.sizes.repeats)
    ours = timings["embed"]
    script = timings["script"]
    if len(ours.output) != len(paths) or timings["index"].output != len(paths):
        raise ReelvecError("some of the clips could not be embedded")
    lowest_cosine = float((ours.output * script.output).sum(axis=1).min())
    frames = len(paths) * FRAMES
    return {
        "targets": {
            "speedup_over_script": against_target(script.median / ours.median, 3),
            "lowest_cosine_to_script": against_target(lowest_cosine, 0.999),
        },
        "files": len(paths),
        "distinct_clips": len(clips),
        "frames_per_second": {rival: round(frames / timings[rival].median) for rival in rivals},
        "seconds": timings_to_json(timings),
        "plan": asdict(plan),
    }


class _PyAvClips(torch.utils.data.Dataset[torch.Tensor]):
    """The script's dataset, whose items are each clip's sampled frames, ready for the model."""

    def __init__(self, paths: Sequence[str], model: str) -> None:
        self.paths = paths
        self.processor = transformers.AutoImageProcessor.from_pretrained(model)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        with av.open(self.paths[index]) as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_count = 1
            wanted = [stream.frames * (2 * span + 1) // (2 * FRAMES) for span in range(FRAMES)]
            frames = islice(container.decode(stream), wanted[-1] + 1)
            pixels = [
                frame.to_ndarray(format="rgb24")
                for number, frame in enumerate(frames)
                if number in wanted
            ]
        batch: torch.Tensor = self.processor(pixels, return_tensors="pt").pixel_values
        return batch


def _script(
    paths: Sequence[str], model: str, device: torch.device, workers: int
) -> Callable[[], NDArray[np.float32]]:
    """Return the baseline. Like an engine's decoders, its workers live from one run to the next."""
    network = transformers.AutoModel.from_pretrained(model).eval().to(device)
    loader = torch.utils.data.DataLoader(
        _PyAvClips(paths, model),
        _CLIPS_PER_BATCH,
        num_workers=workers,
        persistent_workers=True,
        multiprocessing_context="spawn",  # a fork of this threaded process can hang inside FFmpeg
        pin_memory=device.type == "cuda",
    )

    def embed() -> NDArray[np.float32]:
        means = []
        with torch.no_grad(), torch.autocast(device.type, torch.float16):
            for clips in loader:
                frames = clips.to(device, non_blocking=True).flatten(0, 1)
                vectors = network.get_image_features(pixel_values=frames).pooler_output
                means.append(vectors.float().view(len(clips), FRAMES, -1).mean(dim=1))
        return torch.nn.functional.normalize(torch.cat(means), dim=1).cpu().numpy()

    return embed


SCENARIOS: dict[str, Callable[[GpuSetup], Figures]] = {
    "encoder": partial(measure_image_tower, runtime_name="torch"),
    "kernel": measure_kernel,
    "files": _short_files,
    "files-720p": _large_files,
    "encoder-compiled": partial(measure_image_tower, runtime_name="torch-compile"),
    "encoder-tensorrt": _tensorrt_tower,
    "encoder-onnxruntime": _onnxruntime_tower,
}


def tables(report: Figures) -> Iterator[ReportTable]:
    rows = []
    notes = []
    for scenario, figures in report["scenarios"].items():
        for state in ("absent", "refused"):
            if state in figures:
                notes.append(f"{scenario}: {state}: {figures[state]}")
        for name, figure in figures.get("targets", {}).items():
            verdict = "meets" if figure["met"] else "MISSES"
            target = f"{verdict} {figure['target']}"
            rows.append([scenario, name.replace("_", " "), f"{figure['value']:.6g}", target])
    header = ["scenario", "measurement", "result", "target"]
    yield ReportTable(report["gpu"]["name"], header, rows, notes)
