"""`reelvec bench feed`: what it costs to bring a frame to an encoder, and its vector to the store.

Every time is CPU time, which carries over to a machine with more cores. The encoder is free: see
`feeding`. Each race has the GPU's path and the CPU's, a torchcodec script and the bare decoder.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from pathlib import Path

import numpy as np

from reelvec.cli import output
from reelvec.errors import InputError, first_line
from reelvec.io.writing import file_sha256
from reelvec.media import check_frame_count
from reelvec.media.decoder import Decoder
from reelvec.media.discovery import list_media
from reelvec.media.files import stamp_file, suffix_of
from reelvec.media.reader import open_media
from reelvec.media.requests import FrameRequest
from reelvec.media.sampling import WINDOW_US, Sampling, distinct_times
from reelvec.models.model import EmbeddingModel
from reelvec.progress import Progress
from reelvec_bench.baselines.decoding import decode_bare, read_with_pillow, read_with_script
from reelvec_bench.feeding import Feed, children_cpu_seconds
from reelvec_bench.fixtures.footage import short_clips, write_large_copies, write_recording
from reelvec_bench.fixtures.models import quieten_transformers
from reelvec_bench.fixtures.stills import write_camera_photos
from reelvec_bench.harness import Harness, new_folder, race, timings_to_json
from reelvec_bench.report import Figures, ReportTable, shown_name
from reelvec_bench.workload import Pixels, cosines, encode_batches, open_reference

GPU_HOST_CORES = 16  # for which the rates are worked out
_PATHS = {"GPU": True, "CPU": False}  # whether each is a GPU's
_RACE_HEADER = ("videos", "parent", "decoders", "bare", "script", "x bare", "x script", "frames/s")
_MINUTES = 10  # of the recording
_MAX_CLIPS = 200  # of each path


@dataclass(frozen=True)
class FeedOptions:
    """What the user asked for. Larger files are made from `clips` of the first path's videos."""

    paths: list[str]
    photos: str | None
    model: str
    clips: int
    frames: int
    repeats: int


@dataclass(frozen=True)
class _FeedSetup:
    """The scenarios' inputs."""

    options: FeedOptions
    model: EmbeddingModel
    photos: list[str]  # the user's
    scratch: Path

    def clips_of(self, paths: Sequence[str], count: int) -> list[str]:
        """Return up to `count` videos, less any copies, which `index` would not decode."""
        clips = short_clips(paths, count, new_folder(self.scratch))
        return list({file_sha256(Path(clip)): clip for clip in clips}.values())

    @cached_property
    def source_clips(self) -> list[str]:
        return self.clips_of(self.options.paths[:1], self.options.clips)

    @property
    def tower_size(self) -> tuple[int, int]:
        preprocess = self.model.card.preprocess
        return preprocess.width, preprocess.height

    def feed(self, files: Sequence[str], as_gpu: bool, fast: bool = False) -> Feed:
        sampling = Sampling(self.options.frames, fast=fast)
        return Feed(self.model, files, sampling, self.scratch, as_gpu=as_gpu)

    def default_frame_count(self, path: str) -> int:
        """Return how many frames of a video `index` encodes by default."""
        with open_media(path) as media:
            windows = Sampling(self.options.frames, WINDOW_US).windows(media.timeline)
        return len(distinct_times(windows))


def run_feed(options: FeedOptions, names: Sequence[str], out: Path | None = None) -> Figures:
    import torch

    check_frame_count(options.frames)
    photos = _jpegs_in(options.photos) if options.photos else []
    quieten_transformers()
    with Harness(SCENARIOS, names, out) as harness, ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # or the script is charged for threads that spin
        harness.report["benchmark"] = "feed"
        harness.report["settings"] = {
            "model": shown_name(options.model),
            "clips": options.clips,
            "frames": options.frames,
            "repeats": options.repeats,
            "cores": GPU_HOST_CORES,
        }
        model = EmbeddingModel(options.model, Progress())
        return harness.run(_FeedSetup(options, model, photos, harness.scratch))


def _jpegs_in(folder: str) -> list[str]:
    jpegs = [path for path in list_media([folder]).files if suffix_of(path) in (".jpg", ".jpeg")]
    if not jpegs:
        raise InputError(f"no JPEGs were found in {folder}")
    return jpegs


def _clips(setup: _FeedSetup) -> Figures:
    """Race on the videos of each path, as they are."""
    if not setup.options.paths:
        return {"generated": _race_on_videos(setup, setup.source_clips)}
    results: Figures = {}
    for number, path in enumerate(setup.options.paths, start=1):
        name = Path(path).resolve().name
        distinct_name = f"{name} ({number})" if name in results else name
        results[distinct_name] = _race_on_videos(setup, setup.clips_of([path], _MAX_CLIPS))
    return results


def _large_copies(setup: _FeedSetup) -> Figures:
    """Race on ten-second copies of some clips, at each size and in each codec."""
    results = {}
    for codec, size in product(("H.264", "HEVC"), ("720p", "1080p")):
        name = f"{size} {codec}"
        files = write_large_copies(setup.source_clips, setup.scratch / name, size, codec)
        results[name] = _race_on_videos(setup, files)
    return results


def _race_on_videos(setup: _FeedSetup, files: list[str]) -> Figures:
    script = partial(read_with_script, size=setup.tower_size)
    files = _readable_by(script, files)
    counts = [setup.default_frame_count(path) for path in files]
    with ExitStack() as stack:
        feeds = {
            name: stack.enter_context(closing(setup.feed(files, as_gpu)))
            for name, as_gpu in _PATHS.items()
        }
        rivals: dict[str, Callable[[], int]] = {
            "script": lambda: sum(map(script, files, counts)),
            "bare": lambda: sum(map(decode_bare, files, counts)),
        }
        timings = race(rivals | feeds, setup.options.repeats, time.process_time)
    results: Figures = {"files": len(files)}
    for name in rivals:
        results[name] = {
            "frames": timings[name].output,
            "seconds": timings[name].to_json(),
            "ms": round(1000 * timings[name].median / sum(counts), 3),
        }
    for name, feed in feeds.items():
        results[name] = feed.figures(GPU_HOST_CORES) | {
            "times_bare": round(feed.seconds / timings["bare"].median, 3),
            "times_script": round(feed.seconds / timings["script"].median, 3),
        }
    return results


def _readable_by(script: Callable[[str, int], int], files: list[str]) -> list[str]:
    """Return the files that the script can read, and name the others."""
    readable = []
    for path in files:
        try:
            script(path, 1)
        except (RuntimeError, ValueError) as error:
            output.note(f"{path} is left out, as torchcodec fails on it: {first_line(error)}")
        else:
            readable.append(path)
    if not readable:
        raise InputError("the script, which is the yardstick, can read none of the videos")
    return readable


def _fast_recording(setup: _FeedSetup) -> Figures:
    """Race the preset fast on a long 1080p recording, against the script at the default's count."""
    path = str(write_recording(setup.source_clips, _MINUTES, setup.scratch / "recording.mp4"))
    count = setup.default_frame_count(path)
    with closing(setup.feed([path], as_gpu=True, fast=True)) as feed:
        feed()  # the script needs no warm-up of this length
        script = partial(read_with_script, path, count, setup.tower_size)
        rivals: dict[str, Callable[[], int]] = {"script": script, "fast": feed}
        timings = race(rivals, setup.options.repeats, time.process_time, warm_up=False)
    return feed.figures(GPU_HOST_CORES) | {
        "minutes": _MINUTES,
        "script_frames": count,
        "script_seconds": timings["script"].to_json(),
        "times_script": round(feed.seconds / timings["script"].median, 3),
    }


def _photos(setup: _FeedSetup) -> Figures:
    """Race a decoder process against Pillow on large JPEGs, and compare the model's vectors."""
    photos = setup.photos
    if not photos:
        clips = setup.source_clips
        photos = write_camera_photos(clips, len(clips), setup.scratch / "photos")
    preprocess = setup.model.card.preprocess
    request = {"tower": FrameRequest((Sampling(1),), preprocess)}

    def at_full_size(path: str) -> Pixels:
        with open_media(path) as media:
            return preprocess.apply(next(media.pictures([0])))

    with closing(Decoder()) as decoder:

        def with_reelvec(path: str) -> Pixels:
            [chunk] = decoder.decode(path, stamp_file(path), request).chunks
            return np.array(chunk.pixels[0])

        pillow = partial(read_with_pillow, size=setup.tower_size, resample=preprocess.resample)
        timings = race(
            {
                "pillow": lambda: list(map(pillow, photos)),
                "reelvec": lambda: list(map(with_reelvec, photos)),
            },
            setup.options.repeats,
            lambda: time.process_time() + children_cpu_seconds(),
        )
    encode = partial(encode_batches, open_reference(setup.model).encode_images, size=8, threads=1)
    vectors = encode(np.stack(timings["reelvec"].output))
    reference = encode(np.stack(list(map(at_full_size, photos))))
    return {
        "photos": len(photos),
        "seconds": timings_to_json(timings),
        "speed_up": round(timings["pillow"].median / timings["reelvec"].median, 2),
        **cosines(vectors, reference),
    }


SCENARIOS = {"clips": _clips, "large": _large_copies, "fast": _fast_recording, "photos": _photos}


def tables(report: Figures) -> Iterator[ReportTable]:
    races = report.get("clips", {}) | report.get("large", {})
    for path in _PATHS if races else ():
        rows = [[name, *_race_cells(figures, path)] for name, figures in races.items()]
        note = f"frames/s is what {GPU_HOST_CORES} such cores could feed, and what binds them"
        yield ReportTable(f"A {path}'s path, in CPU ms a frame", _RACE_HEADER, rows, [note])
    if fast := report.get("fast"):
        figures = {
            "frames encoded": fast["frames"],
            "the script's frames": fast["script_frames"],
            "share of the script's CPU time": f"{fast['times_script']:.1%}",
        }
        yield ReportTable.of_figures(f"The preset fast on {fast['minutes']} min of 1080p", figures)
    if photos := report.get("photos"):
        figures = {
            "times as fast as Pillow": photos["speed_up"],
            "mean cosine to the full size's vector": photos["mean_cosine"],
            "lowest cosine": photos["lowest_cosine"],
        }
        yield ReportTable.of_figures(f"Reading {photos['photos']} photos", figures)


def _race_cells(figures: Figures, path: str) -> list[str]:
    ours = figures[path]
    yardsticks = [figures["bare"]["ms"], figures["script"]["ms"]]
    values = [ours["decoder_ms"], *yardsticks, ours["times_bare"], ours["times_script"]]
    rate = f"{ours['frames_per_second']:,} ({ours['bound_by']})"
    return [f"{ours['parent_ms']:.3f}", *(f"{value:.2f}" for value in values), rate]
