"""`reelvec bench peers`: reelvec against other decoders, runtimes and tools, on the CPU.

It also measures what the preset fast gains and costs, and how the time grows with a library.
The races themselves are in `peer_races`.
"""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reelvec.engine import Engine
from reelvec.errors import InputError, ReelvecError
from reelvec.media.discovery import list_media
from reelvec.models.names import find_source
from reelvec.runtimes.prompts import DEFAULT_TEMPLATE, label_prompts
from reelvec_bench.baselines import PeerGroup, RivalSpec, start_peers
from reelvec_bench.benchmarks.peer_races import (
    BOUND,
    DECODER_RIVALS,
    LOSSY_PEERS,
    embedding_rivals,
    race_decoders,
    race_fast_preset,
    race_files,
    race_texts,
    tower_rivals,
)
from reelvec_bench.fixtures import footage, stills
from reelvec_bench.fixtures.models import VIT_B_16, save_random_clip, save_tiny_clip
from reelvec_bench.harness import Harness, new_folder, race, timings_to_json
from reelvec_bench.report import ChartBar, ChartPanel, Figures, ReportTable, shown_name
from reelvec_bench.workload import (
    PRESETS,
    Workload,
    WorkloadOptions,
    class_names,
    class_of,
    cosines,
    embed_all,
)

_VIT_B_32 = VIT_B_16 | {"patch_size": 32}
_VIT_B_32_WIDTH = 512
_READING_REPEAT_FACTOR = 3  # these runs are short, and some of their margins narrow
_LIBRARY_SIZES = (1000, 10_000)  # in files, which are copies of a few clips
_DISTINCT_CLIPS = 50
_QUERIES = 100
_PHOTOS = 32
_TEXTS = 64
_RACE_UNITS = {"files": "frames", "texts": "texts"}  # by scenario
# These are never near the lead, and take minutes to start. They race on the short clips alone.
_SLOW_LIBRARIES = ("open_clip", "pixeltable", "torch.compile")


class PeerChoice(NamedTuple):
    """The Python that runs the peers, and the libraries to race. With none, all race."""

    python: str
    libraries: Sequence[str]

    def check(self) -> None:
        names = [*DECODER_RIVALS, *embedding_rivals(model="")]
        known = list(dict.fromkeys(map(_library_of, names)))
        for library in self.libraries:
            if library not in known:
                raise InputError(f"unknown peer {library!r}: choose from {', '.join(known)}")
        if not shutil.which(self.python):
            raise InputError(f"cannot run the peers with {self.python}: no such program")

    def start(self, rivals: Mapping[str, RivalSpec]) -> AbstractContextManager[PeerGroup]:
        """Start those of `rivals` that were chosen."""
        chosen = _of_libraries(rivals, self.libraries) if self.libraries else rivals
        return start_peers(self.python, chosen)


def _library_of(rival: str) -> str:
    """Return "openvino" for "openvino, fp32"."""
    return rival.partition(",")[0]


def _of_libraries(
    rivals: Mapping[str, RivalSpec], libraries: Sequence[str]
) -> dict[str, RivalSpec]:
    return {name: rival for name, rival in rivals.items() if _library_of(name) in libraries}


class _LabelledVideos(NamedTuple):
    """Videos in folders that are named by their classes."""

    files: list[str]
    classes: list[str]

    @classmethod
    def find(cls, paths: Sequence[str], labels: Sequence[str]) -> "_LabelledVideos":
        files = list(list_media(paths).files)
        classes = class_names(labels)
        if not files:
            raise InputError("--labels needs a PATH with videos in folders named by them")
        for file in files:
            if class_of(file) not in classes:
                raise InputError(f"the folder of {file} is not named by any of the labels")
        return cls(files, classes)


@dataclass(frozen=True)
class _PeersSetup:
    """The scenarios' inputs. `labelled` is there only if the user gave `--labels`."""

    work: Workload
    peers: PeerChoice
    labelled: _LabelledVideos | None
    more_models: Sequence[str]
    texts: list[str]


def run_peers(
    options: WorkloadOptions,
    names: Sequence[str],
    peers: PeerChoice,
    labels: Sequence[str],
    out: Path | None = None,
    more_models: Sequence[str] = (),
    captions: Sequence[str] = (),
) -> Figures:
    """Run the benchmark. `more_models` race only on the clips, and texts are `captions` if any."""
    peers.check()
    labelled = _LabelledVideos.find(options.paths, labels) if labels else None
    with Harness(SCENARIOS, names, out) as harness:
        work = options.prepare(harness.scratch)
        for name in (options.model, *more_models):
            pinned_name = replace(work, model_name=name).model.card.pinned_name
            if find_source(pinned_name).layout != "transformers":
                raise InputError(f"the peers need a transformers model, and not {name}")
        harness.report["benchmark"] = "peers"
        harness.report |= options.describe(work, peers=peers.libraries)
        texts = list(captions) or [f"a video of thing number {number}" for number in range(_TEXTS)]
        texts = texts[:: max(1, len(texts) // _TEXTS)][:_TEXTS]
        return harness.run(_PeersSetup(work, peers, labelled, more_models, texts))


def _reading(setup: _PeersSetup) -> Figures:
    """Race the decoders on the clips, and on a long file of each codec that is made from them."""
    work = setup.work
    files = {"the clips": work.clips}
    for kind, path in footage.write_long_files(work.clips, work.scratch).items():
        files[kind] = [str(path)]
    repeats = _READING_REPEAT_FACTOR * work.repeats
    results = {}
    with setup.peers.start(DECODER_RIVALS) as peers:
        for kind, paths in files.items():
            outcome = race_decoders(peers, replace(work, clips=paths, repeats=repeats))
            results[kind] = {
                "cpu_seconds": timings_to_json(outcome.timings),
                "speedup_over_best": outcome.speedup,
                "mean_pixel_difference": {
                    name: None if levels is None else round(float(levels.mean()), 3)
                    for name, levels in outcome.differences.items()
                },
                "failed": outcome.failed,
            }
    return {"files": results, "versions": peers.versions, "absent": peers.absent}


def _files_to_vectors(setup: _PeersSetup) -> Figures:
    """Race each model and a random ViT-B/32 on the clips, and the first on larger pictures too."""
    work = setup.work
    random_model = save_random_clip(work.scratch / "ViT-B-32", _VIT_B_32, _VIT_B_32_WIDTH)
    models = {shown_name(name): name for name in (work.model_name, *setup.more_models)}
    models["ViT-B/32, random weights"] = str(random_model)
    results: Figures = {"races": {}, "versions": {}, "absent": {}}
    for position, (title, model) in enumerate(models.items()):
        with setup.peers.start(embedding_rivals(model, work.clips)) as peers:
            on_clips = replace(work, model_name=model)
            results["races"][f"{title}, short clips"] = race_files(peers, on_clips)
            if position == 0:
                for kind, variant in _with_larger_pictures(work).items():
                    results["races"][f"{title}, {kind}"] = race_files(_quicker(peers), variant)
        results["versions"] |= peers.versions
        results["absent"] |= peers.absent
    return results


def _with_larger_pictures(work: Workload) -> dict[str, Workload]:
    clips = footage.write_large_copies(work.clips, work.scratch / "1080p")
    photos = stills.write_camera_photos(work.clips, _PHOTOS, work.scratch / "photos")
    return {
        "1080p": replace(work, clips=clips),
        "12-megapixel photos": replace(work, clips=photos, frames=1),
    }


def _quicker(peers: PeerGroup) -> PeerGroup:
    started = peers.started.items()
    quicker = {name: peer for name, peer in started if _library_of(name) not in _SLOW_LIBRARIES}
    return replace(peers, started=quicker)


def _texts_to_vectors(setup: _PeersSetup) -> Figures:
    with setup.peers.start(tower_rivals(setup.work.model_name, "text")) as peers:
        races = {
            "one query at a time": race_texts(peers, setup.work, setup.texts, batched=False),
            "batched texts": race_texts(peers, setup.work, setup.texts, batched=True),
        }
    return {"races": races, "versions": peers.versions, "absent": peers.absent}


def _fast_preset(setup: _PeersSetup) -> Figures:
    rivals = _of_libraries(embedding_rivals(setup.work.model_name), ["transformers", "openvino"])
    with setup.peers.start(rivals) as peers:
        return race_fast_preset(peers, setup.work) | {"absent": peers.absent}


def _accuracy(setup: _PeersSetup) -> Figures:
    """Measure each preset's zero-shot top-1 accuracy on all the labelled videos."""
    if not setup.labelled:
        return {"absent": {"accuracy": "it needs --labels, and clips in folders named by them"}}
    files, classes = setup.labelled
    truth = np.array([classes.index(class_of(file)) for file in files])
    vectors = {}
    for preset in PRESETS:
        with setup.work.engine(preset) as engine:
            vectors[preset] = embed_all(engine, files)
            class_vectors = engine.embed_texts(label_prompts(classes, [DEFAULT_TEMPLATE]))
    guesses = {preset: (vectors[preset] @ class_vectors.T).argmax(axis=1) for preset in PRESETS}
    return {
        "clips": len(files),
        "classes": len(classes),
        "top1": {preset: round(float((guesses[preset] == truth).mean()), 4) for preset in PRESETS},
        "same_label": round(float((guesses["exact"] == guesses["fast"]).mean()), 4),
        **cosines(vectors["fast"], vectors["exact"]),
    }


def _talk(setup: _PeersSetup) -> Figures:
    """Index a talk of ten slides and one brief event with each preset, and search for each."""
    work = setup.work
    video = work.scratch / "talk.mp4"
    moments = footage.write_talk(video, event_clip=work.clips[0])

    def index(engine: Engine) -> tuple[Path, int]:
        store = new_folder(work.scratch)
        engine.loader.store = store  # a new store, with the model still loaded
        return store, engine.index(video).frames_encoded

    with work.engine("exact") as exact, work.engine("fast") as fast:
        timings = race({"exact": partial(index, exact), "fast": partial(index, fast)}, work.repeats)
    results: Figures = {}
    for preset, timing in timings.items():
        store, frames_encoded = timing.output
        with Engine(store, device=work.device) as engine:
            missed = [moment for moment in moments if not _is_found(moment, engine, setup)]
        results[preset] = {
            "seconds": timing.to_json(),
            "frames_encoded": frames_encoded,
            "missed": [moment.slide_title or "the event" for moment in missed],
        }
    return results | {
        "moments": len(moments),
        "event_sought_by": "text" if setup.labelled else "example",
        "speedup": round(timings["exact"].median / timings["fast"].median, 2),
    }


def _is_found(moment: footage.TalkMoment, engine: Engine, setup: _PeersSetup) -> bool:
    """Say whether the best hit lies in the moment. An event with no label is sought by example."""
    event_clip = setup.work.clips[0]
    if moment.slide_title:
        [hit] = engine.search(f"a slide titled {moment.slide_title}", k=1, moments=True)
    elif setup.labelled:
        [hit] = engine.search(DEFAULT_TEMPLATE.format(class_of(event_clip)), k=1, moments=True)
    else:
        [hit] = engine.search(like=event_clip, k=1, moments=True)
    return moment.start_seconds <= hit.seconds < moment.end_seconds


class _GeneratedLibrary:
    """A folder of `size` generated files, with the steps that `_scaling` times on it."""

    def __init__(self, clips: list[Path], size: int, model: Path, scratch: Path) -> None:
        self.size = size
        self._model = model
        self._scratch = scratch
        self._folder = new_folder(scratch)
        for clip in clips:
            footage.distinct_copies(clip, size // len(clips), self._folder / clip.stem)

    def index(self) -> None:
        """Index the files into a new store, which the other steps then use."""
        self._engine = Engine(new_folder(self._scratch), model=self._model, frames=4, device="cpu")
        with self._engine:
            if self._engine.index(self._folder).added != self.size:
                raise ReelvecError("some generated clips were not indexed")

    def index_again(self) -> None:
        if self._engine.index(self._folder).unchanged != self.size:
            raise ReelvecError("some generated clips were indexed twice")

    def search(self) -> None:
        for number in range(_QUERIES):
            self._engine.search(f"query {number}")


def _scaling(setup: _PeersSetup) -> Figures:
    """Measure how indexing and searching grow with ten times the files, on a tiny encoder."""
    scratch = setup.work.scratch
    model = save_tiny_clip(scratch / "tiny")
    clips = footage.write_clips(scratch / "kinds", min(_DISTINCT_CLIPS, *_LIBRARY_SIZES))
    libraries = [_GeneratedLibrary(clips, size, model, scratch) for size in _LIBRARY_SIZES]
    Engine(model=model, device="cpu").embed(clips[0])  # exports the model, off the clock

    def growth(step: Callable[[_GeneratedLibrary], None], warm_up: bool = True) -> Figures:
        rivals = {str(library.size): partial(step, library) for library in libraries}
        timings = race(rivals, setup.work.repeats, warm_up=warm_up)
        small, large = timings.values()
        ratio = large.median / small.median
        return {"seconds": timings_to_json(timings), "growth": round(ratio, 2)}

    return {
        "index": growth(_GeneratedLibrary.index, warm_up=False),
        "re-index": growth(_GeneratedLibrary.index_again),
        "search": growth(_GeneratedLibrary.search),
    }


SCENARIOS = {
    "reading": _reading,
    "files": _files_to_vectors,
    "texts": _texts_to_vectors,
    "fast": _fast_preset,
    "accuracy": _accuracy,
    "talk": _talk,
    "scaling": _scaling,
}


def tables(report: Figures) -> Iterator[ReportTable]:
    if reading := report.get("reading"):
        yield _reading_table(reading)
    for scenario, unit in _RACE_UNITS.items():
        for title, outcome in report.get(scenario, {}).get("races", {}).items():
            yield _race_table(title, outcome, unit, _left_out(report[scenario]))
    if fast := report.get("fast"):
        rows = [
            [name, _ratio_cell(figures["speedup"]), _cosine_cell(figures)]
            for name, figures in fast["rivals"].items()
        ]
        notes = ["exact encodes {exact} frames, and the others {fast}".format(**fast["frames"])]
        header = ["", "speed", "mean cosine to exact"]
        title = f"The preset fast, on {fast['backend']}"
        yield ReportTable(title, header, rows, notes + _left_out(fast))
    if accuracy := report.get("accuracy"):
        rows = [[preset, f"{top1:.1%}"] for preset, top1 in accuracy.get("top1", {}).items()]
        notes = _left_out(accuracy)
        if not notes:
            notes = [f"{accuracy['clips']} clips; mean cosine {_cosine_cell(accuracy)}"]
        yield ReportTable("Accuracy", ["preset", "top-1"], rows, notes)
    if talk := report.get("talk"):
        yield _talk_table(talk)
    if scaling := report.get("scaling"):
        rows = [
            [step, *map(_seconds_cell, figures["seconds"].values()), _ratio_cell(figures["growth"])]
            for step, figures in scaling.items()
        ]
        sizes = [f"{size} files" for size in scaling["index"]["seconds"]]
        yield ReportTable("Growth, in seconds", ["", *sizes, "growth"], rows)


def _race_table(title: str, outcome: Figures, unit: str, absent: list[str]) -> ReportTable:
    rows = [
        [
            name,
            f"{figures[f'{unit}_per_second']:.1f}",
            _ratio_cell(figures.get("speedup")),
            _cosine_cell(figures),
            _cosine_cell(figures, "lowest"),
        ]
        for name, figures in outcome["rivals"].items()
    ]
    notes = [f"reelvec ran on {outcome['backend']}"]
    if "share_of_ceiling" in outcome:
        notes[0] += f", at {outcome['share_of_ceiling']:.1%} of the ceiling"
    notes.append(f"the best peer that holds a cosine of {BOUND}: {outcome['best_peer'] or 'none'}")
    header = ["", f"{unit}/s", "to the best peer", "mean cosine to fp32", "lowest"]
    return ReportTable(title, header, rows, notes + _left_out(outcome) + absent)


def _reading_table(reading: Figures) -> ReportTable:
    names = ["reelvec", *reading["versions"]]
    rows = []
    notes = _left_out(reading)
    for kind, figures in reading["files"].items():
        seconds = [_seconds_cell(figures["cpu_seconds"].get(name)) for name in names]
        rows.append([kind, *seconds, _ratio_cell(figures["speedup_over_best"])])
        for name, levels in figures["mean_pixel_difference"].items():
            if levels is None or levels > 1:
                notes.append(f"{kind}: {name} gives other pixels ({levels or 'in size'})")
    return ReportTable("Reading frames, in CPU seconds", ["file", *names, "our lead"], rows, notes)


def _talk_table(talk: Figures) -> ReportTable:
    rows = []
    for preset in PRESETS:
        figures = talk[preset]
        seconds = _seconds_cell(figures["seconds"])
        missed = ", ".join(figures["missed"]) or "-"
        rows.append([preset, seconds, str(figures["frames_encoded"]), missed])
    notes = [
        f"fast is {_ratio_cell(talk['speedup'])} exact",
        f"the event was sought by {talk['event_sought_by']}",
    ]
    header = ["preset", "seconds to index", "frames encoded", "not found"]
    return ReportTable("Ten slides and an event", header, rows, notes)


def _left_out(figures: Figures) -> list[str]:
    """Return a note for each rival that was absent or failed, with the cause."""
    reasons = figures.get("absent", {}) | figures.get("failed", {})
    return [f"{name} did not run: {why}" for name, why in reasons.items()]


def _seconds_cell(timing: Figures | None) -> str:
    return f"{timing['median']:.3f}" if timing else "fails"


def _ratio_cell(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else "-"


def _cosine_cell(figures: Figures, which: str = "mean") -> str:
    cosine = figures.get(f"{which}_cosine")
    return "-" if cosine is None else f"{cosine:.4f}"


def panels(report: Figures) -> Iterator[ChartPanel]:
    for scenario, unit in _RACE_UNITS.items():
        for title, outcome in report.get(scenario, {}).get("races", {}).items():
            yield _race_panel(title, outcome, unit)
    if reading := report.get("reading"):
        leads = {kind: figures["speedup_over_best"] for kind, figures in reading["files"].items()}
        if bars := [ChartBar(kind, lead, [lead]) for kind, lead in leads.items() if lead]:
            unit = "speed against the faster of torchcodec and decord"
            yield ChartPanel("Reading frames", unit, bars)
    if fast := report.get("fast"):
        yield _fast_panel(fast["rivals"])


def _race_panel(title: str, outcome: Figures, unit: str) -> ChartPanel:
    bars = []
    for name, figures in outcome["rivals"].items():
        if name == "reelvec, fast":  # it encodes fewer frames, and has a panel of its own
            continue
        rates = [outcome[unit] / seconds for seconds in figures["seconds"]["runs"]]
        is_lossy = name in (*LOSSY_PEERS, "reelvec")
        note = f"cos {_cosine_cell(figures, 'lowest')}" if is_lossy else ""
        is_ours = _library_of(name) == "reelvec"
        bars.append(ChartBar(name, figures[f"{unit}_per_second"], rates, note, is_ours))
    bars.sort(key=lambda bar: bar.value, reverse=True)
    return ChartPanel(title, f"{unit}/s, and the lowest cosine to fp32", bars)


def _fast_panel(rivals: Figures) -> ChartPanel:
    exact_seconds = rivals["exact"]["seconds"]["median"]
    bars = []
    for name, figures in rivals.items():
        is_ours = name in PRESETS
        label = f"reelvec, {name}" if is_ours else f"{name},\nfast's frame count"
        speedups = [exact_seconds / seconds for seconds in figures["seconds"]["runs"]]
        note = f"cos {_cosine_cell(figures)}"
        bars.append(ChartBar(label, figures["speedup"], speedups, note, is_ours))
    return ChartPanel("--preset fast, short clips", "speed against the default", bars)
