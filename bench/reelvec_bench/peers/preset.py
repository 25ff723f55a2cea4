"""What the preset fast gains and costs: on short clips, and on a talk with one brief event."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, get_args

import numpy as np

from reelvec.engine import Engine
from reelvec.errors import InputError
from reelvec.media.discovery import list_media
from reelvec.media.fast import RepeatFilter
from reelvec.media.reader import open_media
from reelvec.media.requests import FrameRequest
from reelvec.media.sampling import Sampling
from reelvec.runtimes.prompts import DEFAULT_TEMPLATE, label_prompts, label_words
from reelvec.runtimes.selection import Preset
from reelvec_bench import slides
from reelvec_bench.measure import race
from reelvec_bench.peers.embedding import entrants, result
from reelvec_bench.peers.process import Field
from reelvec_bench.workload import Workload, cosines, embed_all


def short_clips(field: Field, work: Workload, repeats: int) -> dict[str, Any]:
    """The peers get each clip's count of encoded frames, to show what fewer frames alone give."""
    counts = [_frames_encoded(work, clip) for clip in work.clips]
    rivals, settings, failed = entrants(field, work.clips, counts)
    with work.engine() as exact, work.engine("fast") as fast:
        ours = {"exact": partial(embed_all, exact, work.clips)}
        ours["fast"] = partial(embed_all, fast, work.clips)
        timings, backend = race(ours | rivals, repeats), fast.plan.backends[0].name
    frames, want = {"exact": work.frame_count}, timings["exact"].result
    return {
        "frames": frames | {"fast": sum(counts)},
        "backend": backend,
        "rivals": {
            name: result(timing, frames.get(name, sum(counts)), want, settings.get(name))
            | {"speedup": round(timings["exact"].median / timing.median, 2)}
            for name, timing in timings.items()
        },
        "failed": failed,
    }


def accuracy(work: Workload, paths: Sequence[str], labels: Sequence[str]) -> dict[str, Any]:
    files, names, truth = labelled_files(paths, labels)
    vectors = {}
    for preset in get_args(Preset):
        with work.engine(preset) as engine:
            vectors[preset] = embed_all(engine, files)
            texts = engine.embed_texts(label_prompts(names, [DEFAULT_TEMPLATE]))
    guesses = {preset: (own @ texts.T).argmax(axis=1) for preset, own in vectors.items()}
    return {
        "clips": len(files),
        "classes": len(names),
        "top1": {preset: round(float((own == truth).mean()), 4) for preset, own in guesses.items()},
        "same_label": round(float((guesses["exact"] == guesses["fast"]).mean()), 4),
        **cosines(vectors["fast"], vectors["exact"]),
    }


def labelled_files(paths: Sequence[str], labels: Sequence[str]) -> tuple[list[str], list[str], Any]:
    """Return the videos under `paths`, the classes, and each video's: its folder's name."""
    files = list(list_media(paths).files)
    names = list(dict.fromkeys(label_words(label).lower() for label in labels))
    if not files:
        raise InputError("--labels needs a PATH with videos in folders named by them")
    if stray := next((file for file in files if _class_of(file) not in names), None):
        raise InputError(f"the folder of {stray} is not named by any of the labels")
    return files, names, np.array([names.index(_class_of(file)) for file in files])


def talk(work: Workload, is_labelled: bool, repeats: int, scratch: Path) -> dict[str, Any]:
    """A moment is found if the best hit lies in it. An event with no label is sought by example."""
    video = scratch / "talk.mp4"
    moments = slides.write_talk(video, work.clips[0])

    def index(engine: Engine) -> tuple[Path, int]:
        store = Path(mkdtemp(dir=scratch))
        engine.loader.store = store  # a new store, with the model still loaded
        return store, engine.index(video).frames_encoded

    with work.engine() as exact, work.engine("fast") as fast:
        timings = race({"exact": partial(index, exact), "fast": partial(index, fast)}, repeats)
    results: dict[str, Any] = {}
    for preset, timing in timings.items():
        (store, frames), missed = timing.result, []
        with Engine(store, device=work.device) as engine:
            for title, start, end in moments:
                if title:
                    [hit] = engine.search(f"a slide titled {title}", 1, moments=True)
                elif is_labelled:
                    text = DEFAULT_TEMPLATE.format(_class_of(work.clips[0]))
                    [hit] = engine.search(text, 1, moments=True)
                else:
                    [hit] = engine.search(like=work.clips[0], k=1, moments=True)
                missed += [] if start <= hit.seconds < end else [title or "the event"]
        results[preset] = {"seconds": timing.to_json(), "frames_encoded": frames, "missed": missed}
    speedup = round(timings["exact"].median / timings["fast"].median, 2)
    return results | {
        "moments": len(moments),
        "event_sought_by": "text" if is_labelled else "example",
        "speedup": speedup,
    }


def _frames_encoded(work: Workload, clip: str) -> int:
    request = FrameRequest((Sampling(work.frames, fast=True),), work.model.card.preprocess)
    with open_media(clip) as media:
        return sum(
            1 for _ in RepeatFilter(request, request.windows(media.timeline), media.pictures)
        )


def _class_of(path: str) -> str:
    return label_words(Path(path).absolute().parent.name).lower()
