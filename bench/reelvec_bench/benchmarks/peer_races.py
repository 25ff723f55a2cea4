"""The races between reelvec and its peers: at reading frames, and from files to vectors.

A peer is another library in a process of its own; see `baselines`. Every model is loaded before
the clock starts, and a peer that fails is left out, with the cause.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelvec.media.fast import RepeatFilter
from reelvec.media.reader import open_media, read_frames
from reelvec.media.requests import FrameRequest
from reelvec.media.sampling import Sampling
from reelvec.system import usable_cores
from reelvec_bench.baselines import Peer, PeerError, PeerGroup, RivalSpec
from reelvec_bench.ceiling import find_ceiling
from reelvec_bench.harness import Timing, race, time_call
from reelvec_bench.report import Figures
from reelvec_bench.workload import Vectors, Workload, cosines, embed_all

TORCHCODEC_RIVALS = {
    "torchcodec, exact": RivalSpec("TorchcodecRival", ("exact",)),
    "torchcodec, approximate": RivalSpec("TorchcodecRival", ("approximate",)),
}
DECODER_RIVALS = TORCHCODEC_RIVALS | {"decord": RivalSpec("DecordRival")}
LOSSY_PEER = "openvino, bf16"
_FAR_BEHIND = 1.5  # times reelvec's first run: a peer this slow runs only once, unless it is best


def embedding_rivals(model: str) -> dict[str, RivalSpec]:
    """Return the rivals that take files to vectors, by their names in a report."""
    arguments = (model, usable_cores())
    return {
        "transformers": RivalSpec("TransformersRival", arguments),
        "open_clip": RivalSpec("OpenClipRival", arguments),
        "torch.compile": RivalSpec("CompiledRival", arguments),
        "openvino, fp32": RivalSpec("OpenVinoRival", (*arguments, "f32")),
        LOSSY_PEER: RivalSpec("OpenVinoRival", (*arguments, "bf16")),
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


def race_files(peers: PeerGroup, work: Workload) -> Figures:
    """Time files to vectors, with reelvec's default preset against each peer and the ceiling."""
    frame_counts = [work.frames] * len(work.clips)
    tuned = _tune_peers(peers, work.clips, frame_counts)
    with work.engine() as engine:
        backend = engine.plan.backends[0]
        ceiling = find_ceiling(backend, work.scratch)
        our_vectors = embed_all(engine, work.clips)
        rivals: dict[str, Callable[[], Any]] = {"reelvec": partial(embed_all, engine, work.clips)}
        rivals |= tuned.rivals
        first_runs: dict[str, Timing[Any]] = {}
        for name, run in rivals.items():
            try:
                first_runs |= race({name: run}, repeats=1, warm_up=False)
            except PeerError as error:
                tuned.failed[name] = str(error)
        best_peer_seconds = _best_fp32_seconds(first_runs) or 0
        cutoff = max(_FAR_BEHIND * first_runs["reelvec"].median, best_peer_seconds)
        finalists = {name: rivals[name] for name in first_runs if first_runs[name].median <= cutoff}
        final_runs = race({"ceiling": ceiling.run, **finalists}, work.repeats, warm_up=False)
        timings = first_runs | final_runs

    ceiling_rate = ceiling.operations / timings.pop("ceiling").median
    our_seconds = timings["reelvec"].median
    our_rate = work.frame_count * work.frame_operations(backend) / our_seconds
    peer_seconds = _best_fp32_seconds(timings)
    frames = sum(frame_counts)
    return {
        "frames": frames,
        "backend": backend.name,
        "rivals": {
            name: _rival_figures(timing, frames, our_vectors, tuned.layouts.get(name))
            for name, timing in timings.items()
        },
        "speedup_over_best_fp32": round(peer_seconds / our_seconds, 3) if peer_seconds else None,
        "ceiling_gflops": round(ceiling_rate / 1e9, 1),
        "share_of_ceiling": round(our_rate / ceiling_rate, 3),
        "failed": tuned.failed,
    }


def _best_fp32_seconds(timings: Mapping[str, Timing[Any]]) -> float | None:
    """Return the seconds of the fastest peer that is as exact as reelvec, if any ran."""
    names = timings.keys() - {"reelvec", LOSSY_PEER}
    return min((timings[name].median for name in names), default=None)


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


class _CoreLayout(NamedTuple):
    """How a peer uses the cores."""

    clips_at_once: int
    batch_size: int


@dataclass(frozen=True)
class _TunedPeers:
    """By name: a call that has a peer embed the clips, its layout, or else why it failed."""

    rivals: dict[str, Callable[[], Any]] = field(default_factory=dict)
    layouts: dict[str, _CoreLayout] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)


def _tune_peers(peers: PeerGroup, clips: list[str], frame_counts: list[int]) -> _TunedPeers:
    """Find each peer's fastest layout, on one clip for each core, and warm the peer up in it."""
    tuned = _TunedPeers()
    cores = usable_cores()
    for name, peer in peers.started.items():
        try:
            layout = _fastest_layout(peer, clips[:cores], frame_counts[:cores])
            # A last batch of a new size would be compiled on the clock.
            for size in sorted({count % layout.batch_size for count in frame_counts} - {0}):
                peer.call("embed", clips[:1], [size], layout)
        except PeerError as error:
            tuned.failed[name] = str(error)
        else:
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
    timing: Timing[Any], frames: int, our_vectors: Vectors, layout: _CoreLayout | None
) -> Figures:
    figures = {"seconds": timing.to_json(), "frames_per_second": round(frames / timing.median, 2)}
    if layout:
        figures["setting"] = {"lanes": layout.clips_at_once, "batch": layout.batch_size}
    if timing.output is not None:
        figures |= cosines(np.asarray(timing.output, np.float32), our_vectors)
    return figures
