"""Files to vectors, against what a careful user writes with autocast, PyAV and a DataLoader."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import islice
from typing import Any

import av
import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from reelvec.engine import Engine
from reelvec.errors import ReelvecError
from reelvec.media.writing import write_video
from reelvec_bench import footage
from reelvec_bench.gpu.setting import Result, Setting, target
from reelvec_bench.measure import race

_FRAMES, _CLIP_SECONDS, _CLIPS_PER_BATCH = 16, 6, 8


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


def files(setting: Setting) -> Result:
    clip, count = setting.scratch / "clip.mp4", setting.sizes.files
    write_video(clip, footage.panning(0, _CLIP_SECONDS * footage.RATE), footage.RATE)
    folder = footage.distinct_copies(clip, count, setting.scratch / "clips")
    paths = sorted(map(str, folder.iterdir()))
    device = f"cuda:{setting.gpu.index or 0}"
    with Engine(model=setting.model, frames=_FRAMES, device=device) as engine:
        plan = engine.plan
        rivals: dict[str, Callable[[], Any]] = {
            "script": _script(paths, setting.model, torch.device(setting.gpu.device), plan.cores),
            "reelvec": lambda: engine.embed(paths).vectors,
        }
        timings = race(rivals, setting.sizes.repeats)
    ours, theirs = timings["reelvec"], timings["script"]
    if len(ours.result) != count:
        raise ReelvecError("some of the generated clips could not be embedded")
    cosine = float((ours.result * theirs.result).sum(axis=1).min())
    return {
        "targets": {
            "speedup_over_script": target(theirs.median / ours.median, 3),
            "lowest_cosine_to_script": target(cosine, 0.999),
        },
        "clips": f"{count} of 320x240 H.264, {_CLIP_SECONDS} s, at {_FRAMES} frames",
        "frames_per_second": round(count * _FRAMES / ours.median),
        "seconds": {name: timing.to_json() for name, timing in timings.items()},
        "plan": asdict(plan),
    }
