"""Files to vectors, against what a careful user writes with autocast, PyAV and a DataLoader."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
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
from reelvec_bench.benchmarks.gpu_compute import Result, Setting, target
from reelvec_bench.fixtures import footage
from reelvec_bench.measure import race

_FRAMES = 16
_CLIPS_PER_BATCH = 8


class _Clips(torch.utils.data.Dataset[torch.Tensor]):
    def __init__(self, paths: Sequence[str], model: str) -> None:
        self.paths, self.processor = paths, transformers.AutoImageProcessor.from_pretrained(model)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        with av.open(self.paths[index]) as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_count = 1
            wanted = [stream.frames * (2 * span + 1) // (2 * _FRAMES) for span in range(_FRAMES)]
            frames = enumerate(islice(container.decode(stream), wanted[-1] + 1))
            pixels = [frame.to_ndarray(format="rgb24") for at, frame in frames if at in wanted]
        batch: torch.Tensor = self.processor(pixels, return_tensors="pt").pixel_values
        return batch


def _script(
    paths: Sequence[str], model: str, device: torch.device, workers: int
) -> Callable[[], NDArray[np.float32]]:
    """Like an engine's decoders, its workers live from one run to the next."""
    network = transformers.AutoModel.from_pretrained(model).eval().to(device)
    loader = torch.utils.data.DataLoader(
        _Clips(paths, model),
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
                means.append(vectors.float().view(len(clips), _FRAMES, -1).mean(dim=1))
        return torch.nn.functional.normalize(torch.cat(means), dim=1).cpu().numpy()

    return embed


def short_files(setting: Setting) -> Result:
    return _measure(setting, setting.clips, setting.sizes.files, "short")


def large_files(setting: Setting) -> Result:
    """H.264 at 720p, made from the short clips."""
    path = setting.scratch / "720p.mp4"
    pictures = footage.joined(setting.clips, (1280, 720), setting.sizes.large_seconds)
    write_video(path, pictures, footage.RATE, options={"preset": "veryfast"})
    return _measure(setting, [str(path)], setting.sizes.large_files, "large")


def _measure(setting: Setting, clips: Sequence[str], least_files: int, name: str) -> Result:
    folder = setting.scratch / name
    folder.mkdir()
    copies = -(-least_files // len(clips))
    for number, clip in enumerate(clips):
        footage.distinct_copies(Path(clip), copies, folder / str(number))
    paths = sorted(map(str, folder.glob("*/*")))
    store = setting.scratch / f"{name}-store"
    device = f"cuda:{setting.gpu.index or 0}"

    with Engine(store, model=setting.model, frames=_FRAMES, device=device) as engine:

        def index() -> int:
            added = engine.index(paths).added
            rmtree(store)  # or the next turn would find its work done
            return added

        plan = engine.plan
        rivals: dict[str, Callable[[], Any]] = {
            "script": _script(paths, setting.model, torch.device(setting.gpu.device), plan.cores),
            "embed": lambda: engine.embed(paths).vectors,
            "index": index,
        }
        timings = race(rivals, setting.sizes.repeats)
    ours, theirs = timings["embed"], timings["script"]
    if len(ours.result) != len(paths) or timings["index"].result != len(paths):
        raise ReelvecError("some of the clips could not be embedded")
    cosine = float((ours.result * theirs.result).sum(axis=1).min())
    frames = len(paths) * _FRAMES
    return {
        "targets": {
            "speedup_over_script": target(theirs.median / ours.median, 3),
            "lowest_cosine_to_script": target(cosine, 0.999),
        },
        "files": len(paths),
        "distinct_clips": len(clips),
        "frames_per_second": {way: round(frames / t.median) for way, t in timings.items()},
        "seconds": {way: timing.to_json() for way, timing in timings.items()},
        "plan": asdict(plan),
    }
