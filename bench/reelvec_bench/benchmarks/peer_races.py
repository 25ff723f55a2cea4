"""The races between reelvec and its peers: at reading frames, and from files or texts to vectors.

A peer is another library in a process of its own; see `baselines`. Every model is loaded before
the clock starts, and a peer that fails is left out, with the cause.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelvec.media.fast import RepeatFilter
from reelvec.media.reader import open_media, read_frames
from reelvec.media.requests import FrameRequest
from reelvec.media.sampling import Sampling
from reelvec.runtimes.precisions import MIN_POOLED_FRAMES
from reelvec.system import usable_cores
from reelvec_bench.baselines import Peer, PeerError, PeerGroup, RivalSpec
from reelvec_bench.ceiling import find_ceiling
from reelvec_bench.harness import Timing, race, time_call
from reelvec_bench.report import Figures
from reelvec_bench.workload import Vectors, Workload, cosines, embed_all, open_reference
from reelvec_export import Fidelity

TORCHCODEC_RIVALS = {
    "torchcodec, exact": RivalSpec("TorchcodecRival", ("exact",)),
    "torchcodec, approximate": RivalSpec("TorchcodecRival", ("approximate",)),
}
DECODER_RIVALS = TORCHCODEC_RIVALS | {"decord": RivalSpec("DecordRival")}
# These count as the best peer only if all their vectors hold the bound. The others have fp32.
LOSSY_PEERS = ("openvino, default", "onnxruntime, int8", "nncf, int8")
BOUND = 0.999
_FP32_PEERS = ("transformers", "onnxruntime, fp32", "openvino, fp32")  # with the same pixels
_PHOTOS_TO_TUNE_ON = 8  # for each core
_FAR_BEHIND = 1.5  # times the best peer's first run: a peer this slow runs only once


def tower_rivals(model: str, tower: str) -> dict[str, RivalSpec]:
    """Return the rivals that can run either tower, by their names in a report."""
    arguments = (model, usable_cores(), tower)
    return {
        "transformers": RivalSpec("TransformersRival", arguments),
        "torch.compile": RivalSpec("CompiledRival", arguments),
        "onnxruntime, fp32": RivalSpec("OnnxRival", (*arguments, "fp32")),
        "onnxruntime, int8": RivalSpec("OnnxRival", (*arguments, "int8")),
        "openvino, fp32": RivalSpec("OpenVinoRival", (*arguments, "f32")),
        "openvino, default": RivalSpec("OpenVinoRival", (*arguments, "default")),
    }


def embedding_rivals(model: str, clips: Sequence[str] = ()) -> dict[str, RivalSpec]:
    """Return the rivals that take files to vectors. NNCF is calibrated on `clips`."""
    arguments = (model, usable_cores())
    return tower_rivals(model, "image") | {
        "nncf, int8": RivalSpec("NncfRival", (*arguments, list(clips))),
        "open_clip": RivalSpec("OpenClipRival", arguments),
        "pixeltable": RivalSpec("PixeltableRival", arguments),
    }


class DecoderRace(NamedTuple):
    """The outcome of `race_decoders`, by the rivals' names.

    `differences` holds how far each pixel of a peer's frames of the last file is from reelvec's,
    or None if the frames are of another size.
    """

    timings: dict[str, Timing[object]]
    differences: dict[str, NDArray[np.int16] | None]
    failed: dict[str, str]

    @property
    def fastest_peer(self) -> str | None:
        return min(self.differences, key=lambda name: self.timings[name].median, default=None)

    @property
    def speedup(self) -> float | None:
        """How many times faster reelvec is than the fastest peer, if any ran."""
        if self.fastest_peer is None:
            return None
        return round(self.timings[self.fastest_peer].median / self.timings["reelvec"].median, 3)


def race_decoders(peers: PeerGroup, work: Workload) -> DecoderRace:
    """Time reading the clips' sampled frames, in CPU time, with one thread for each rival."""

    def cpu_seconds() -> float:
        return time.process_time() + sum(peer.cpu_seconds for peer in peers.started.values())

    def read_with_reelvec() -> None:
        for clip in work.clips:
            read_frames(clip, work.frames)

    rivals: dict[str, Callable[[], object]] = {"reelvec": read_with_reelvec}
    our_pixels = read_frames(work.clips[-1], work.frames).pixels.astype(np.int16)
    saved_frames = work.scratch / "frames.npy"
    differences: dict[str, NDArray[np.int16] | None] = {}
    failed = {}
    for name, peer in peers.started.items():
        try:
            peer.call("read", work.clips, work.frames, str(saved_frames))
        except PeerError as error:
            failed[name] = str(error).replace(str(work.scratch), "")
            continue
        rivals[name] = partial(peer.call, "read", work.clips, work.frames)
        pixels = np.load(saved_frames)
        is_same_size = pixels.shape == our_pixels.shape
        differences[name] = np.abs(our_pixels - pixels) if is_same_size else None
    return DecoderRace(race(rivals, work.repeats, cpu_seconds), differences, failed)


class _CoreLayout(NamedTuple):
    """How a peer uses the cores."""

    batches_at_once: int
    batch_size: int


@dataclass(frozen=True)
class _TunedPeers:
    """By name: a call that has a peer do the work, its layout, or else why it failed."""

    rivals: dict[str, Callable[[], Any]] = field(default_factory=dict)
    layouts: dict[str, _CoreLayout] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def noting_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except PeerError as error:
            self.failed[name] = str(error)


def race_files(peers: PeerGroup, work: Workload) -> Figures:
    """Time files to vectors: reelvec's default, its fp32 and its preset fast, against each peer."""
    frame_counts = [work.frames] * len(work.clips)
    tuned = _tune_peers(peers, work.clips, frame_counts)
    with (
        work.engine() as engine,
        work.engine("fast") as fast_engine,
        replace(work, precision="fp32").engine() as fp32_engine,
    ):
        plan = engine.plan
        is_photos = work.frames < MIN_POOLED_FRAMES
        backend = (plan.photo_backend if is_photos else None) or plan.backends[0]
        ceiling = find_ceiling(backend, work.scratch)
        ours = {
            "reelvec": partial(embed_all, engine, work.clips),
            "reelvec, fast": partial(embed_all, fast_engine, work.clips),
            "reelvec, fp32": partial(embed_all, fp32_engine, work.clips),
        }
        reference = work.reference_clip_vectors
        timings = _race_peers({"ceiling": ceiling.run, **ours}, tuned, reference, work.repeats)
    ceiling_rate = ceiling.operations / timings.pop("ceiling").median
    our_rate = work.frame_count * work.frame_operations(backend) / timings["reelvec"].median
    return _race_figures(timings, tuned, reference, sum(frame_counts), "frames") | {
        "backend": backend.name,
        "ceiling_gflops": round(ceiling_rate / 1e9, 1),
        "share_of_ceiling": round(our_rate / ceiling_rate, 3),
    }


def race_texts(peers: PeerGroup, work: Workload, texts: list[str], batched: bool) -> Figures:
    """Time texts to vectors, in one call or one query at a time, tokenizer included."""
    tuned = _TunedPeers()
    for name, peer in peers.started.items():
        with tuned.noting_failure(name):
            layouts = peer.call("layouts") if batched else [(1, 1)]
            runs = {
                _CoreLayout(*layout): partial(peer.call, "embed_texts", texts, layout)
                for layout in layouts
            }
            tuned.layouts[name] = min(runs, key=lambda layout: _warm_seconds(runs[layout]))
            tuned.rivals[name] = runs[tuned.layouts[name]]
    reference = open_reference(work.model).encode_tokens(work.model.tokenize(texts))
    with work.engine() as engine:

        def embed() -> Vectors:
            if batched:
                return engine.embed_texts(texts)
            return np.concatenate([engine.embed_texts([text]) for text in texts])

        timings = _race_peers({"reelvec": embed}, tuned, reference, work.repeats)
        backend = engine.loader.latest().text_backend
    return _race_figures(timings, tuned, reference, len(texts), "texts") | {"backend": backend.name}


def _warm_seconds(run: Callable[[], object]) -> float:
    run()
    return time_call(run)


def _race_peers(
    ours: Mapping[str, Callable[[], Any]], tuned: _TunedPeers, reference: Vectors, repeats: int
) -> dict[str, Timing[Any]]:
    """Run each peer once, and then race `ours` against those that are not far behind the best."""
    first_runs: dict[str, Timing[Any]] = {}
    for name, run in tuned.rivals.items():
        with tuned.noting_failure(name):
            first_runs |= race({name: run}, repeats=1, warm_up=False)
    best = _best_peer(first_runs, reference)
    cutoff = _FAR_BEHIND * first_runs[best].median if best else math.inf
    close = {name: tuned.rivals[name] for name in first_runs if first_runs[name].median <= cutoff}
    for run in ours.values():
        run()
    final_runs = race({**ours, **close}, repeats, warm_up=False)
    return final_runs | {name: first_runs[name] for name in first_runs if name not in close}


def _best_peer(timings: Mapping[str, Timing[Any]], reference: Vectors) -> str | None:
    """Name the fastest peer that holds the bound, if any ran."""
    reference = _peers_reference(timings, reference)

    def holds_bound(name: str) -> bool:
        if name not in LOSSY_PEERS:
            return True
        return Fidelity.of(np.asarray(timings[name].output), reference).lowest >= BOUND

    return min(filter(holds_bound, timings), key=lambda name: timings[name].median, default=None)


def _peers_reference(timings: Mapping[str, Timing[Any]], reference: Vectors) -> Vectors:
    """Return an fp32 peer's vectors if one ran, so that only arithmetic counts against a peer."""
    outputs = (timings[name].output for name in _FP32_PEERS if name in timings)
    return np.asarray(next(outputs, reference), np.float32)


def _race_figures(
    timings: Mapping[str, Timing[Any]],
    tuned: _TunedPeers,
    reference: Vectors,
    count: int,
    unit: str,
) -> Figures:
    """Return each rival's rate in `unit` a second, its cosines, and its lead on the best peer."""
    best = _best_peer({name: timings[name] for name in timings if name in tuned.rivals}, reference)
    rivals = {}
    for name, timing in timings.items():
        want = _peers_reference(timings, reference) if name in LOSSY_PEERS else reference
        rivals[name] = _rival_figures(timing, count, want, tuned.layouts.get(name), unit)
        if best:
            rivals[name]["speedup"] = round(timings[best].median / timing.median, 2)
    return {unit: count, "rivals": rivals, "best_peer": best, "failed": tuned.failed}


def race_fast_preset(peers: PeerGroup, work: Workload) -> Figures:
    """Time the preset fast against the default, and against peers that encode as few frames.

    The peers show how much of its gain comes from the fewer frames alone.
    """
    frame_counts = [_frames_that_fast_encodes(work, clip) for clip in work.clips]
    tuned = _tune_peers(peers, work.clips, frame_counts)
    with work.engine("exact") as exact_engine, work.engine("fast") as fast_engine:
        presets = {
            "exact": partial(embed_all, exact_engine, work.clips),
            "fast": partial(embed_all, fast_engine, work.clips),
        }
        timings = race(presets | tuned.rivals, work.repeats)
        backend = fast_engine.plan.backends[0]
    exact = timings["exact"]
    results = {}
    for name, timing in timings.items():
        frames = work.frame_count if name == "exact" else sum(frame_counts)
        results[name] = _rival_figures(timing, frames, exact.output, tuned.layouts.get(name))
        results[name]["speedup"] = round(exact.median / timing.median, 2)
    return {
        "frames": {"exact": work.frame_count, "fast": sum(frame_counts)},
        "backend": backend.name,
        "rivals": results,
        "failed": tuned.failed,
    }


def _frames_that_fast_encodes(work: Workload, clip: str) -> int:
    request = FrameRequest((Sampling(work.frames, fast=True),), work.model.card.preprocess)
    with open_media(clip) as media:
        frames = RepeatFilter(request, request.windows(media.timeline), media.pictures)
        return sum(1 for _ in frames)


def _tune_peers(peers: PeerGroup, clips: list[str], frame_counts: list[int]) -> _TunedPeers:
    """Find each peer's fastest layout, on a few files for each core, and warm the peer up in it."""
    tuned = _TunedPeers()
    is_photos = max(frame_counts) == 1
    few = usable_cores() * (_PHOTOS_TO_TUNE_ON if is_photos else 1)
    for name, peer in peers.started.items():
        with tuned.noting_failure(name):
            layout = _fastest_layout(peer, clips[:few], frame_counts[:few])
            # A last batch of a new size would be compiled on the clock.
            for size in sorted({count % layout.batch_size for count in frame_counts} - {0}):
                peer.call("embed", clips[:1], [size], layout)
            tuned.layouts[name] = layout
            tuned.rivals[name] = partial(peer.call, "embed", clips, frame_counts, layout)
    return tuned


def _fastest_layout(peer: Peer, clips: list[str], frame_counts: list[int]) -> _CoreLayout:
    def seconds(layout: _CoreLayout) -> float:
        warm_up_counts = [min(count, layout.batch_size) for count in frame_counts]
        peer.call("embed", clips, warm_up_counts, layout)
        return time_call(peer.call, "embed", clips, frame_counts, layout)

    return min((_CoreLayout(*layout) for layout in peer.call("layouts")), key=seconds)


def _rival_figures(
    timing: Timing[Any],
    count: int,
    reference: Vectors,
    layout: _CoreLayout | None,
    unit: str = "frames",
) -> Figures:
    figures = {"seconds": timing.to_json(), f"{unit}_per_second": round(count / timing.median, 2)}
    if layout:
        figures["setting"] = {"lanes": layout.batches_at_once, "batch": layout.batch_size}
    if timing.output is not None:
        figures |= cosines(np.asarray(timing.output, np.float32), reference)
    return figures
