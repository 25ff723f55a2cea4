"""The trials: each compares a fast backend with its plain reference on a few inputs, and times it.

`verdicts` runs this module as a program. It then reads a pickled (subject, backend, model name)
from stdin, and prints the verdict as JSON.
"""

import json
import math
import os
import pickle
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image
from PIL.ImageFilter import GaussianBlur

from reelvec.errors import first_line
from reelvec.media.decoder import Decoder
from reelvec.media.files import stamp_file
from reelvec.media.requests import FrameRequest
from reelvec.media.sampling import Sampling
from reelvec.models import probes
from reelvec.models.model import EmbeddingModel, cached_folder
from reelvec.models.names import digest_of
from reelvec.progress import Progress
from reelvec.runtimes import Backend, Runtime, Subject, Unsupported, Verdict
from reelvec.runtimes.encoder import open_runtime, open_scorer
from reelvec.runtimes.gpus import is_out_of_memory
from reelvec.runtimes.quantised import PASS_VERSION, TRIAL_SEEDS, Tower, drawn_inputs
from reelvec.runtimes.verdicts import DAY_SECONDS
from reelvec.system import usable_cores
from reelvec_export import (
    HALF_TOLERANCE,
    QUANTISED_TOLERANCE,
    Fidelity,
    ParityError,
    check_parity,
)
from reelvec_kernels import top_k, unit_length

_TIMED_RUNS = 5
_CLIP_CODEC = "libx264"
_CLIP_FRAMES = 4
_SCORED_VIDEOS = 64
# The sizes of a GPU's trial batches, as shares of a full one. They reach every padded size.
_BATCH_SHARES = (1, 0.4, 1, 0.2, 0.8, 0.05)


class _TrialResult(NamedTuple):
    """What a trial measured of a backend that passed."""

    error: float | Fidelity  # the largest relative distance from the reference, or the cosines
    seconds: float  # for one item
    items: str  # what they are, in the plural


def try_backend(subject: Subject, backend: Backend, model: EmbeddingModel) -> Verdict:
    """Run one trial in this process.

    Wrong results rule a backend out for good, a GPU that is full or busy until the next run, and
    any other error for a day.
    """
    trials = {
        "encoder": _try_gpu_encoder if backend.gpu else _try_cpu_images,
        "text": _try_cpu_texts,
        "dali": _try_dali,
        "kernel": _try_kernel,
        "search": _try_search,
    }
    try:
        result = trials[subject](backend, model)
    except (ParityError, Unsupported) as error:
        return Verdict(False, str(error))
    except Exception as error:  # noqa: BLE001 (whatever it is, it rules the backend out)
        is_crowded = is_out_of_memory(error) or "busy or unavailable" in str(error)
        return Verdict.temporary_failure(first_line(error), 0 if is_crowded else DAY_SECONDS)
    speed = f"{1 / result.seconds:,.0f} {result.items}/s"
    seconds = result.seconds if backend.gpu else result.seconds * usable_cores()
    if isinstance(result.error, Fidelity):
        return Verdict(True, f"{speed} at {result.error}", seconds, fidelity=result.error)
    return Verdict(True, f"{speed}, and {result.error:.2g} from the reference", seconds)


def _try_cpu_images(backend: Backend, model: EmbeddingModel) -> _TrialResult:
    """Compare with the fp32 export, which was checked against torch. The time is for all cores."""
    runtime = _open_on_all_cores(backend, model)
    runtime.load_image_tower()  # which settles its batch size
    error: float | Fidelity
    if backend.precision == "fp32":
        pixels = _resize([probes.picture(0), *probes.footage(1)], model)
        want = _open_on_all_cores(Backend("onnxruntime"), model).encode_images(pixels)
        error = check_parity(_encode_in_batches(runtime, pixels), want)
    else:
        pixels, want = _inputs_and_reference(model, "image")
        error = _fidelity(_encode_in_batches(runtime, pixels), want)
    rows = np.arange(runtime.batch_size * runtime.concurrency) % len(pixels)
    seconds = _best_seconds(lambda: _encode_in_batches(runtime, pixels[rows]))
    return _TrialResult(error, seconds / len(rows), "frames")


def _try_cpu_texts(backend: Backend, model: EmbeddingModel) -> _TrialResult:
    """Compare with the fp32 export. The time is that of a lone text."""
    ids, want = _inputs_and_reference(model, "text")
    runtime = _open_on_all_cores(backend, model)
    fidelity = _fidelity(runtime.encode_tokens(ids), want)
    return _TrialResult(fidelity, _best_seconds(lambda: runtime.encode_tokens(ids[:1])), "texts")


def _inputs_and_reference(
    model: EmbeddingModel, tower: Tower
) -> tuple[NDArray[Any], NDArray[np.float32]]:
    """Return the drawn inputs of a tower's trials, and their vectors in fp32, which are cached."""

    def build(folder: Path) -> None:
        inputs = drawn_inputs(model, tower, TRIAL_SEEDS)
        runtime = _open_on_all_cores(Backend("onnxruntime"), model)
        is_text = tower == "text"
        vectors = runtime.encode_tokens(inputs) if is_text else _encode_in_batches(runtime, inputs)
        np.savez(folder / "trial.npz", inputs=inputs, vectors=vectors)

    key = digest_of([model.card.recipe, asdict(model.card.text), tower, PASS_VERSION])
    with np.load(cached_folder("references", key, build) / "trial.npz") as saved:
        return saved["inputs"], saved["vectors"]


def _encode_in_batches(runtime: Runtime, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Encode frames as the pipeline would: in the runtime's batches, several at once."""
    batches = np.split(pixels, range(runtime.batch_size, len(pixels), runtime.batch_size))
    with ThreadPoolExecutor(runtime.concurrency) as threads:
        return np.concatenate(list(threads.map(runtime.encode_images, batches)))


def _fidelity(got: NDArray[np.float32], want: NDArray[np.float32]) -> Fidelity:
    """Return the cosines of a lower precision's vectors, if their lengths are about right too."""
    check_parity(got, want, QUANTISED_TOLERANCE)
    return Fidelity.of(got, want)


def _try_gpu_encoder(backend: Backend, model: EmbeddingModel) -> _TrialResult:
    """Compare both towers with torch's in fp32 on the CPU.

    The time is for batches of mixed sizes, as a run sends them: a change of size slows some
    backends down, and others pay for padding.
    """
    pictures = [probes.picture(seed) for seed in range(4)]
    pixels = _resize(pictures, model)
    ids = model.tokenize(probes.TEXTS[:4])
    runtime = _open_on_all_cores(backend, model)
    reference = _open_on_all_cores(Backend("torch"), model)
    want = reference.encode_images(pixels)
    tolerance = QUANTISED_TOLERANCE if backend.image_onnx else HALF_TOLERANCE
    sizes = [math.ceil(share * runtime.batch_size) for share in _BATCH_SHARES]
    rows_by_batch = [np.arange(size) % len(pixels) for size in sizes]
    batches = [pixels[rows] for rows in rows_by_batch]

    def encode_batches() -> NDArray[np.float32]:
        return np.concatenate([runtime.encode_images(batch) for batch in batches])

    to_resize_on_gpu = np.array(pictures[2:])
    error = max(
        check_parity(runtime.encode_images(pixels[:2], to_resize_on_gpu), want, tolerance),
        check_parity(encode_batches(), want[np.concatenate(rows_by_batch)], tolerance),
        check_parity(runtime.encode_tokens(ids), reference.encode_tokens(ids), HALF_TOLERANCE),
    )
    return _TrialResult(error, _best_seconds(encode_batches) / sum(sizes), "frames")


def _try_dali(backend: Backend, model: EmbeddingModel) -> _TrialResult:
    """See that DALI decodes a clip itself, and measure how far that moves the clip's vector.

    The decoder leaves to PyAV any frames whose pixels are wrong, so the distance is only reported.
    """
    from reelvec.media._dali import DaliDecoder

    assert backend.gpu
    with (
        TemporaryDirectory() as folder,
        closing(DaliDecoder(backend.gpu.index)) as dali,
        closing(Decoder()) as pyav,
    ):
        path = _write_soft_clip(Path(folder))
        dali_frames = _read_clip(dali, path, model)
        pyav_frames = _read_clip(pyav, path, model)
        if dali.frames_given != _CLIP_FRAMES:
            raise RuntimeError("it cannot decode a test clip, or gives other pixels than PyAV")
        reference = _open_on_all_cores(Backend("torch"), model)
        got = reference.encode_images(dali_frames).mean(axis=0, keepdims=True)
        want = reference.encode_images(pyav_frames).mean(axis=0, keepdims=True)
        error = check_parity(got, want, tolerance=math.inf)
        return _TrialResult(error, _best_seconds(lambda: _read_clip(dali, path, model)), "clips")


def _write_soft_clip(folder: Path) -> str:
    """Write a blurred clip, since that is where a model makes most of a decoder's rounding."""
    from reelvec.media.writing import write_video

    path = folder / "clip.mp4"
    frames = (picture.filter(GaussianBlur(6)) for picture in probes.footage(30))
    write_video(path, frames, 10, _CLIP_CODEC, {"g": "12", "crf": "28"}, bt709=True)
    return str(path)


def _read_clip(decoder: Decoder, path: str, model: EmbeddingModel) -> NDArray[np.uint8]:
    """Return a few frames of a clip on the host, wherever the decoder puts them."""
    import torch
    from torch.utils.dlpack import from_dlpack

    request = FrameRequest((Sampling(_CLIP_FRAMES),), model.card.preprocess)
    chunks = decoder.decode(path, stamp_file(path), {"clip": request}).chunks
    return torch.cat([from_dlpack(chunk.pixels) for chunk in chunks]).cpu().numpy()


def _try_kernel(backend: Backend, model: EmbeddingModel) -> _TrialResult:
    """Compare the fused kernel's ranking of random vectors with NumPy's."""
    assert backend.gpu
    random = np.random.default_rng(0)
    dimension = model.card.dimension
    frame_counts = random.integers(1, 17, _SCORED_VIDEOS)
    offsets = np.cumsum([0, *frame_counts])
    frames = random.standard_normal((offsets[-1], dimension), np.float32)
    texts = unit_length(random.standard_normal((101, dimension), np.float32))
    score_on_gpu = open_scorer(texts, 5, backend.gpu.device)
    scores, rows = score_on_gpu(frames, offsets)
    want_scores, want_rows = open_scorer(texts, 5)(frames, offsets)
    if not np.array_equal(rows, want_rows):
        raise ParityError("its ranking is not the reference's")
    error = check_parity(scores, want_scores)
    seconds = _best_seconds(lambda: score_on_gpu(frames, offsets))
    return _TrialResult(error, seconds / _SCORED_VIDEOS, "videos")


def _try_search(backend: Backend, model: EmbeddingModel) -> _TrialResult:
    """Compare the scores of the neighbours that the GPU finds with NumPy's."""
    from reelvec.runtimes._gpu_search import GpuIndexCopy

    assert backend.gpu
    shape = (4096, model.card.dimension)
    vectors = unit_length(np.random.default_rng(0).standard_normal(shape, np.float32))
    query = vectors[0]
    copy = GpuIndexCopy(vectors, backend.gpu)
    scores = vectors[copy.nearest(query, 10)] @ query
    want_scores, _ = top_k(query[None], vectors, 10)
    error = check_parity(scores[None], want_scores)
    return _TrialResult(error, _best_seconds(lambda: copy.nearest(query, 10)), "queries")


def _resize(pictures: list[Image], model: EmbeddingModel) -> NDArray[np.uint8]:
    return np.stack([model.card.preprocess.apply(picture) for picture in pictures])


def _open_on_all_cores(backend: Backend, model: EmbeddingModel) -> Runtime:
    return open_runtime(backend, model, usable_cores(), Progress())


def _best_seconds(run: Callable[[], object]) -> float:
    """Return the best of a few times: the first run warms up, and noise only ever adds."""
    times = []
    for _ in range(_TIMED_RUNS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    with os.fdopen(os.dup(1), "w") as reply:
        os.dup2(2, 1)  # a library that prints must not write into the reply
        subject, backend, model_name = pickle.load(sys.stdin.buffer)
        verdict = try_backend(subject, backend, EmbeddingModel(model_name, Progress()))
        json.dump(asdict(verdict), reply)
    os._exit(0)  # the verdict stands, whatever order the GPU's libraries would shut down in


if __name__ == "__main__":
    main()
