"""Compare a fast backend with its plain reference on a few inputs, and time it.

As a program, it takes a pickled (subject, backend, model) on stdin and prints a verdict.
"""

import json
import math
import os
import pickle
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL.ImageFilter import GaussianBlur

from reelvec.errors import first_line
from reelvec.media.decoder import Decoder
from reelvec.media.files import stamp_file
from reelvec.media.requests import FrameRequest
from reelvec.media.sampling import Sampling
from reelvec.models import probes
from reelvec.models.model import Model
from reelvec.progress import Progress
from reelvec.runtimes.base import Backend, Runtime, Subject, Verdict
from reelvec.runtimes.encoder import open_runtime
from reelvec.runtimes.gpus import is_out_of_memory
from reelvec.runtimes.verdicts import DAY_SECONDS
from reelvec.system import usable_cores
from reelvec_export.parity import (
    FAST_TOLERANCE,
    FP32_TOLERANCE,
    HALF_TOLERANCE,
    QUANTISED_TOLERANCE,
    ParityError,
    check_parity,
)
from reelvec_kernels import open_scorer, top_k, unit_length

_TIMED_RUNS = 5
_CLIP_FRAMES = 4


def try_backend(subject: Subject, backend: Backend, model: Model) -> Verdict:
    trials = {"encoder": _encoder, "dali": _dali, "kernel": _kernel, "faiss": _faiss}
    if not backend.gpu:
        trials = {"encoder": _cpu_encoder}
    try:
        error, seconds, unit = trials[subject](backend, model)
    except ParityError as fault:
        return Verdict(False, str(fault))
    except Exception as fault:  # noqa: BLE001 (whatever it is, it rules the backend out)
        crowded = is_out_of_memory(fault) or "busy or unavailable" in str(fault)
        return Verdict.passing_fault(first_line(fault), 0 if crowded else DAY_SECONDS)
    detail = f"{1 / seconds:,.0f} {unit}/s, and {error:.2g} from the reference"
    return Verdict(True, detail, seconds)


def _encoder(backend: Backend, model: Model) -> tuple[float, float, str]:
    pictures = [probes.picture(seed) for seed in range(4)]
    pixels = np.stack([model.card.preprocess.apply(picture) for picture in pictures])
    unsized, ids = np.array(pictures[2:]), model.tokenize(probes.TEXTS[:4])
    runtime, reference = _open(backend, model), _open(Backend("torch"), model)
    want, rows = reference.encode_images(pixels), np.arange(runtime.batch_size) % len(pixels)
    batch, tolerance = pixels[rows], QUANTISED_TOLERANCE if backend.image_onnx else HALF_TOLERANCE
    error = max(
        check_parity(runtime.encode_images(pixels[:2], unsized), want, tolerance),
        check_parity(runtime.encode_images(batch), want[rows], tolerance),  # runs other kernels
        check_parity(runtime.encode_tokens(ids), reference.encode_tokens(ids), HALF_TOLERANCE),
    )
    return error, _seconds(lambda: runtime.encode_images(batch)) / len(batch), "frames"


def _cpu_encoder(backend: Backend, model: Model) -> tuple[float, float, str]:
    """The reference is the export, which was checked against torch. The time is for one core."""
    pictures = [probes.picture(0), *probes.footage(1)]
    pixels = np.stack([model.card.preprocess.apply(picture) for picture in pictures])
    want = open_runtime(Backend("onnxruntime"), model, 1, Progress()).encode_images(pixels)
    runtime = open_runtime(backend, model, 1, Progress())
    runtime.load_image_tower()
    rows = np.arange(max(runtime.batch_size, len(pixels))) % len(pixels)
    tolerance = FP32_TOLERANCE if backend.precision == "fp32" else FAST_TOLERANCE
    error = check_parity(runtime.encode_images(pixels[rows]), want[rows], tolerance)
    seconds = _seconds(lambda: runtime.encode_images(pixels[rows])) / len(rows)
    return error, seconds, "frames"


def _dali(backend: Backend, model: Model) -> tuple[float, float, str]:
    """The clip is soft, because that is where a model makes most of a decoder's rounding."""
    import torch
    from torch.utils.dlpack import from_dlpack

    from reelvec.media._dali import DaliDecoder
    from reelvec.media.writing import write_video

    assert backend.gpu
    with (
        TemporaryDirectory() as folder,
        closing(DaliDecoder(backend.gpu.index)) as dali,
        closing(Decoder()) as pyav,
    ):
        path, codec = (
            Path(folder, "clip.mp4"),
            "libvpx-vp9" if backend.gpu.index is None else "libx264",
        )
        soft = (picture.filter(GaussianBlur(6)) for picture in probes.footage(30))
        write_video(path, soft, 10, codec, {"g": "12", "crf": "28"}, bt709=True)
        job = (
            str(path),
            stamp_file(str(path)),
            {"clip": FrameRequest((Sampling(_CLIP_FRAMES),), model.card.preprocess)},
        )

        def read(decoder: Decoder) -> torch.Tensor:
            return torch.cat([from_dlpack(c.pixels) for c in decoder.decode(*job).chunks]).cpu()

        got, want = read(dali), read(pyav)
        if dali.frames_given != _CLIP_FRAMES:
            raise RuntimeError("it cannot decode a test clip, or gives other pixels than PyAV")
        encode = _open(Backend("torch"), model).encode_images
        vectors = (encode(frames.numpy()).mean(axis=0, keepdims=True) for frames in (got, want))
        error = check_parity(next(vectors), next(vectors), tolerance=math.inf)
        return error, _seconds(lambda: read(dali)), "clips"


def _kernel(backend: Backend, model: Model) -> tuple[float, float, str]:
    assert backend.gpu
    random, width = np.random.default_rng(0), model.card.dimension
    offsets = np.cumsum([0, *random.integers(1, 17, 64)])
    frames = random.standard_normal((offsets[-1], width), np.float32)
    texts = unit_length(random.standard_normal((101, width), np.float32))
    score = open_scorer(texts, 5, backend.gpu.device)
    (scores, rows), want = score(frames, offsets), open_scorer(texts, 5)(frames, offsets)
    if not np.array_equal(rows, want[1]):
        raise ParityError("its ranking is not the reference's")
    return check_parity(scores, want[0]), _seconds(lambda: score(frames, offsets)) / 64, "videos"


def _faiss(backend: Backend, model: Model) -> tuple[float, float, str]:
    from reelvec.runtimes.gpus import GpuIndexCopy

    assert backend.gpu
    shape = (4096, model.card.dimension)
    vectors = unit_length(np.random.default_rng(0).standard_normal(shape, np.float32))
    copy = GpuIndexCopy.of_vectors(vectors, backend.gpu.index or 0)
    found = vectors[copy.nearest(vectors[0], 10)] @ vectors[0]
    error = check_parity(found[None], top_k(vectors[:1], vectors, 10)[0])
    return error, _seconds(lambda: copy.nearest(vectors[0], 10)), "queries"


def _open(backend: Backend, model: Model) -> Runtime:
    return open_runtime(backend, model, usable_cores(), Progress())


def _seconds(run: Callable[[], object]) -> float:
    """Return the best time: the first run warms up, and noise only ever adds."""
    times = []
    for _ in range(_TIMED_RUNS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    with os.fdopen(os.dup(1), "w") as reply:
        os.dup2(2, 1)  # a library that prints must not write into the reply
        subject, backend, name = pickle.load(sys.stdin.buffer)
        json.dump(asdict(try_backend(subject, backend, Model(name, Progress()))), reply)
    os._exit(0)  # the verdict stands, whatever order the GPU's libraries would shut down in


if __name__ == "__main__":
    main()
