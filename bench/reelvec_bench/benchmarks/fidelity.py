"""`reelvec bench fidelity`: how far a precision moves vectors, labels and search results.

Files are indexed into one store at that precision and into another in fp32, whose export was
checked against the model's own code.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from reelvec.engine import Engine
from reelvec.errors import InputError
from reelvec.media.discovery import list_media
from reelvec.media.reader import open_media
from reelvec.runtimes.prompts import DEFAULT_TEMPLATE, label_prompts
from reelvec.runtimes.selection import Request
from reelvec.store.reader import snapshot
from reelvec_bench.fixtures.stills import write_hard_stills
from reelvec_bench.harness import Harness, new_folder
from reelvec_bench.report import Figures, ReportTable, shown_name
from reelvec_bench.workload import Vectors, class_names, class_of, cosines, embed_all

_TOP = 10


class FidelityInputs(NamedTuple):
    """The user's files, their count of frames, how many hard stills of each kind, and any texts."""

    paths: Sequence[str]
    frames: int
    stills: int
    labels: Sequence[str]
    captions: Sequence[str]


class _FidelitySetup(NamedTuple):
    """A scenario's inputs. `files` has the "videos", the "photos", and each kind of hard still."""

    request: Request
    inputs: FidelityInputs
    files: dict[str, list[str]]
    scratch: Path


def run_fidelity(
    models: Sequence[str], request: Request, inputs: FidelityInputs, out: Path | None = None
) -> Figures:
    paths = list(list_media(inputs.paths).files)
    if not paths:
        raise InputError(f"no videos or photos were found in {', '.join(inputs.paths)}")
    scenarios = {shown_name(model): partial(_compare, model) for model in models}
    with Harness(scenarios, [], out) as harness:
        files: dict[str, list[str]] = {}
        for path in paths:
            with open_media(path) as media:
                kind = "videos" if media.timeline.duration_us else "photos"
            files.setdefault(kind, []).append(path)
        files |= write_hard_stills(paths, inputs.stills, harness.scratch / "stills")
        harness.report["benchmark"] = "fidelity"
        harness.report["settings"] = {"frames": inputs.frames, "precision": request.precision}
        return harness.run(_FidelitySetup(request, inputs, files, harness.scratch), "models")


def _compare(model: str, setup: _FidelitySetup) -> Figures:
    got, backends = _encode(model, setup.request, setup)
    want, _ = _encode(model, replace(setup.request, precision="fp32"), setup)
    figures: Figures = {
        "backends": backends,
        "vectors": {
            kind: {"count": len(got[kind]), **cosines(got[kind], want[kind])} for kind in got
        },
    }
    if {"videos", "labels"} <= got.keys():
        is_changed = _best(got, "videos", "labels", 1) != _best(want, "videos", "labels", 1)
        classes = class_names(setup.inputs.labels)
        is_labelled = np.isin([class_of(video) for video in setup.files["videos"]], classes)
        figures["top1_changes"] = int(is_changed.sum())
        figures["labelled_videos"] = int(is_labelled.sum())
        figures["labelled_top1_changes"] = int(is_changed[is_labelled].sum())
    if {"videos", "captions"} <= got.keys():
        our_hits = _best(got, "captions", "videos", _TOP)
        exact_hits = _best(want, "captions", "videos", _TOP)
        shares = [np.isin(*hits).mean() for hits in zip(our_hits, exact_hits, strict=True)]
        figures["top10_overlap"] = round(float(np.mean(shares)), 4)
    return figures


def _best(vectors: dict[str, Vectors], queries: str, targets: str, k: int) -> NDArray[np.intp]:
    """Return the rows of each query's `k` best targets."""
    return np.argsort(-vectors[queries] @ vectors[targets].T, axis=1)[:, :k]


def _encode(model: str, request: Request, setup: _FidelitySetup) -> tuple[dict[str, Vectors], str]:
    """Return the vectors of each kind of input, and what encoded them."""
    inputs = setup.inputs
    store = new_folder(setup.scratch)
    vectors = {}
    with Engine(
        store,
        model=model,
        frames=inputs.frames,
        device=request.device,
        runtime=request.runtime,
        precision=request.precision,
    ) as engine:
        if videos := setup.files.get("videos"):
            engine.index(videos)
            vectors["frames"] = _stored_frames(store)
        vectors |= {kind: embed_all(engine, paths) for kind, paths in setup.files.items()}
        if inputs.stills:
            vectors["dark, as a video's frames"] = _as_video_frames(engine, setup.files["dark"])
        if inputs.labels:
            vectors["labels"] = engine.embed_texts(label_prompts(inputs.labels, [DEFAULT_TEMPLATE]))
        if inputs.captions:
            vectors["captions"] = engine.embed_texts(inputs.captions)
        return vectors, engine.plan.precision.reason


def _stored_frames(store: Path) -> Vectors:
    """Return the vectors of all of a store's frames, by file and then by time."""
    frames = []
    with snapshot(store) as reader:
        recipe = reader.known_settings().card.recipe
        for item in sorted(reader.items(), key=lambda item: item.path):
            if item.digest and not item.failure:
                times_us = sorted(reader.frame_times(item.digest, recipe))
                frames.append(reader.frame_vectors(item.digest, recipe, times_us))
    return np.concatenate(frames, dtype=np.float32)


def _as_video_frames(engine: Engine, stills: list[str]) -> Vectors:
    """Encode stills on the backend for videos, which may be less exact than that for photos."""
    encoder = engine.loader.latest()
    runtime = encoder.runtime(engine.plan.backends[0])
    pixels = [encoder.card.preprocess.apply(Image.open(still)) for still in stills]
    return np.concatenate([runtime.encode_images(frame[None]) for frame in pixels])


def tables(report: Figures) -> Iterator[ReportTable]:
    for model, figures in report["models"].items():
        rows = [
            [kind, str(row["count"]), f"{row['mean_cosine']:.5f}", f"{row['lowest_cosine']:.5f}"]
            for kind, row in figures["vectors"].items()
        ]
        notes = [figures["backends"]]
        if "top1_changes" in figures:
            notes.append(f"the best label changes for {figures['top1_changes']} of the videos")
        if figures.get("labelled_videos"):
            notes.append(
                f"it changes for {figures['labelled_top1_changes']} of the "
                f"{figures['labelled_videos']} whose folders are named by a label"
            )
        if "top10_overlap" in figures:
            notes.append(
                f"the captions' best {_TOP} videos overlap by {figures['top10_overlap']:.1%}"
            )
        yield ReportTable(model, ["", "count", "mean cosine to fp32", "lowest"], rows, notes)
