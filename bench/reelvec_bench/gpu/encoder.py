"""Each runtime's image tower, from uint8 frames on the host to vectors on the host."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from reelvec.errors import ReelvecError, first_line
from reelvec.models import probes
from reelvec.models.model import Model
from reelvec.progress import Progress
from reelvec.runtimes.base import Backend
from reelvec.runtimes.encoder import open_runtime
from reelvec.runtimes.selection import missing_module
from reelvec.system import installed_version, usable_cores
from reelvec_bench.benchmarks.gpu_compute import Result, Setting, target
from reelvec_bench.measure import race
from reelvec_kernels import unit_length

_CHECKED_FRAMES = 8


def encoder(setting: Setting) -> Result:
    return _measure(setting, "torch")


def encoder_compiled(setting: Setting) -> Result:
    return _measure(setting, "torch-compile")


def encoder_tensorrt(setting: Setting) -> Result:
    return (
        {"absent": name} if (name := missing_module("tensorrt")) else _measure(setting, "tensorrt")
    )


def encoder_onnxruntime(setting: Setting) -> Result:
    absent = not installed_version("onnxruntime-gpu")
    return {"absent": "onnxruntime-gpu"} if absent else _measure(setting, "onnxruntime")


def _measure(setting: Setting, name: str) -> Result:
    sizes, model = setting.sizes, Model(setting.model, Progress())
    runtime, reference = (
        open_runtime(backend, model, usable_cores(), Progress())
        for backend in (Backend(name, "fp16", setting.gpu), Backend("torch"))
    )
    try:
        runtime.load_image_tower()
    except ReelvecError as error:
        return {"refused": first_line(error)}
    pictures = map(probes.picture, range(runtime.batch_size))
    batch = np.stack([model.card.preprocess.apply(picture) for picture in pictures])
    half = torch.bfloat16 if setting.gpu.index is None else torch.float16
    matrix = torch.randn(
        sizes.matrix_side, sizes.matrix_side, dtype=half, device=setting.gpu.device
    )
    with ThreadPoolExecutor(runtime.concurrency) as lanes:
        rivals = {
            "encode": lambda: list(lanes.map(runtime.encode_images, [batch] * sizes.batches))[-1],
            "multiply": setting.repeated(lambda _: matrix @ matrix.T, sizes.batches),
        }
        timings = race(rivals, sizes.repeats)
    got = unit_length(timings["encode"].result[-_CHECKED_FRAMES:])
    want = unit_length(reference.encode_images(batch[-_CHECKED_FRAMES:]))
    rate = len(batch) * sizes.batches / timings["encode"].median
    operations = 2 * sizes.matrix_side**3 * sizes.batches / timings["multiply"].median
    return {
        "targets": {
            "frames_per_second": target(rate, 11_000),
            "share_of_ceiling": target(rate * model.load().frame_operations() / operations, 0.5),
            "lowest_cosine_to_fp32": target(float((got * want).sum(axis=1).min()), 0.999),
        },
        "batch_size": len(batch),
        "teraflops_ceiling": round(operations / 1e12, 1),
        "seconds": {name: timing.to_json() for name, timing in timings.items()},
    }
