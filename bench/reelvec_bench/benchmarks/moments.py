"""`reelvec bench moments`: whether a search finds brief events in films, and whole clips.

An *event* is three seconds of a captioned clip. It is spliced into a film of other footage, and is
also kept as a clip of its own. A caption that finds that clip first should find the event too.
Both have the same rivals: the other events, the rest of the films, and some clips and photos.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from reelvec import Engine, Hit
from reelvec.errors import InputError
from reelvec.evals.video.datasets.user import read_user_dataset
from reelvec.media.discovery import list_media
from reelvec.media.reader import open_media
from reelvec.media.sampling import MICROSECONDS
from reelvec.media.writing import write_video
from reelvec.runtimes.selection import Preset
from reelvec.store.reader import snapshot
from reelvec_bench.harness import Harness
from reelvec_bench.report import Figures, ReportTable, shown_name

_RATE = 15  # frames a second
_SIZE = (426, 240)
_EVENT_SECONDS = 3
_EVENTS_PER_FILM = 3
_CAPTIONS_PER_EVENT = 5
_HITS = 500  # more than the events have scenes
_RANGE_TOLERANCE_SECONDS = 2  # at each end
_PRESETS: tuple[Preset, ...] = ("exact", "fast")

_Captions = dict[str, list[str]]  # by the clip's path


class MomentSizes(NamedTuple):
    """How much material the benchmark makes. A film is its `shots` and three events."""

    films: int = 10
    shots: int = 12
    clips: int = 50
    photos: int = 50


@dataclass(frozen=True)
class _MomentsSetup:
    """The scenarios' inputs. `captioned` is by a table's name, and `footage` has no captions."""

    scratch: Path
    model: str
    captioned: dict[str, _Captions]
    footage: list[str]
    sizes: MomentSizes
    seed: int


class _Event(NamedTuple):
    """Three seconds of a captioned clip: where they are in a film, and their own file."""

    captions: list[str]
    film: str
    start_seconds: float
    own_clip: str

    def has_frame_of(self, hit: Hit) -> bool:
        """Say whether a hit's best frame is one of this event's in its film."""
        return hit.path == self.film and 0 <= hit.seconds - self.start_seconds < _EVENT_SECONDS

    def is_hit(self, hit: Hit) -> bool:
        """Say whether a hit is in this event's film, with about this event's range."""
        start_error = abs(hit.start_seconds - self.start_seconds)
        end_error = abs(hit.end_seconds - (self.start_seconds + _EVENT_SECONDS))
        return hit.path == self.film and max(start_error, end_error) <= _RANGE_TOLERANCE_SECONDS

    def rank_among(self, hits: Iterable[Hit]) -> int:
        """Return this event's place among some hits, from 1, or `_HITS` if it has none."""
        return next((rank for rank, hit in enumerate(hits, 1) if self.is_hit(hit)), _HITS)


def run_moments(
    tables: Sequence[Path],
    footage: Sequence[str],
    model: str,
    only: Sequence[str],
    sizes: MomentSizes,
    seed: int = 0,
    out: Path | None = None,
) -> Figures:
    """Measure search on the clips of some tables of captions, among other `footage`."""
    captioned = {table.stem: _read_captions(table) for table in tables}
    files = list(list_media(footage).files)
    if not files:
        raise InputError(f"no videos were found in {', '.join(footage)}")
    with Harness(SCENARIOS, only, out) as harness:
        harness.report |= {"model": shown_name(model), "seed": seed} | sizes._asdict()
        scratch = harness.scratch.resolve()  # as hits spell it
        return harness.run(_MomentsSetup(scratch, model, captioned, files, sizes, seed))


def _read_captions(table: Path) -> _Captions:
    data, *_ = read_user_dataset(table, "utf-8")
    if data.problem or data.task.kind != "retrieval":
        raise InputError(f"cannot use {table}: {data.problem or 'it has no captions'}")
    captions: _Captions = {}
    for item in data.split.items:
        if item.video in data.paths:
            captions.setdefault(str(Path(data.paths[item.video]).resolve()), []).append(item.text)
    return captions


# Brief events.


def _events(setup: _MomentsSetup) -> Figures:
    """Ask for each event in words, in its film and as a clip of its own, with each preset."""
    shuffler = random.Random(setup.seed)
    events = _write_films(setup, shuffler)
    others = _write_other_files(setup, shuffler)
    return {preset: _find_events(setup, preset, events, others) for preset in _PRESETS}


def _write_films(setup: _MomentsSetup, shuffler: random.Random) -> list[_Event]:
    """Write films of shots in a random order, with events between them. Return the events."""
    captions = dict(chain.from_iterable(table.items() for table in setup.captioned.values()))
    long_enough = [clip for clip in captions if _seconds(clip) >= _EVENT_SECONDS]
    event_count = setup.sizes.films * _EVENTS_PER_FILM
    if len(long_enough) < event_count:
        raise InputError(f"the tables need {event_count} clips of {_EVENT_SECONDS} s or more")
    event_clips = iter(shuffler.sample(long_enough, event_count))
    shots = cycle(shuffler.sample(setup.footage, len(setup.footage)))

    events: list[_Event] = []
    for number in range(setup.sizes.films):
        film = setup.scratch / f"film-{number}.mp4"
        clips = [*islice(shots, setup.sizes.shots), *islice(event_clips, _EVENTS_PER_FILM)]
        shuffler.shuffle(clips)
        pictures: list[Image] = []
        for clip in clips:
            if clip not in captions:
                pictures += _pictures(clip, 0, _seconds(clip))
                continue
            middle = _pictures(clip, (_seconds(clip) - _EVENT_SECONDS) / 2, _EVENT_SECONDS)
            own_clip = setup.scratch / f"event-{len(events)}.mp4"
            write_video(own_clip, middle, _RATE)
            words = captions[clip][:_CAPTIONS_PER_EVENT]
            events.append(_Event(words, str(film), len(pictures) / _RATE, str(own_clip)))
            pictures += middle
        write_video(film, pictures, _RATE, options={"preset": "veryfast"})
    return events


def _write_other_files(setup: _MomentsSetup, shuffler: random.Random) -> list[str]:
    """Return some clips of the footage, and photos that are taken from the rest."""
    clips = cycle(shuffler.sample(setup.footage, len(setup.footage)))
    others = list(dict.fromkeys(islice(clips, setup.sizes.clips)))
    for number, clip in enumerate(islice(clips, setup.sizes.photos)):
        photo = setup.scratch / f"photo-{number}.jpg"
        [picture] = _pictures(clip, _seconds(clip) / 2, 1 / _RATE)
        picture.save(photo, quality=90)
        others.append(str(photo))
    return others


def _seconds(clip: str) -> float:
    with open_media(clip) as media:
        return media.timeline.duration_us / MICROSECONDS


def _pictures(clip: str, start_seconds: float, seconds: float) -> list[Image]:
    """Return a stretch of a clip at the films' size and rate."""
    moments_us = (start_seconds + np.arange(round(seconds * _RATE)) / _RATE) * MICROSECONDS
    with open_media(clip) as media:
        times_us = media.timeline.on_screen_at(moments_us).tolist()
        distinct = sorted(set(times_us))
        resized = (picture.resize(_SIZE) for picture in media.pictures(distinct))
        by_time = dict(zip(distinct, resized, strict=True))
    return [by_time[time_us] for time_us in times_us]


def _find_events(
    setup: _MomentsSetup, preset: Preset, events: list[_Event], others: list[str]
) -> Figures:
    """Index the films, the events' own clips and the other files, and search with each caption."""
    films = {event.film for event in events}
    own_clips = {event.own_clip for event in events}
    store = setup.scratch / f"events-{preset}"
    with Engine(store, model=setup.model, preset=preset, progress=True) as engine:
        film_frames = engine.index(sorted(films)).frames_encoded
        with snapshot(store) as reader:
            film_scenes = reader.info()["windows"]
        engine.index([*sorted(own_clips), *others])

        as_clip = np.zeros((len(events), _CAPTIONS_PER_EVENT), bool)
        film_ranks = np.zeros(as_clip.shape, int)
        for row, event in enumerate(events):
            for column, caption in enumerate(event.captions):
                hits = engine.search(caption, _HITS, moments=True)
                without_film_events = (
                    hit for hit in hits if not any(each.has_frame_of(hit) for each in events)
                )
                without_own_clips = (hit for hit in hits if hit.path not in own_clips)
                as_clip[row, column] = next(without_film_events).path == event.own_clip
                film_ranks[row, column] = event.rank_among(without_own_clips)
    return {
        "first_captions": _count_found(as_clip[:, 0], film_ranks[:, 0]),
        "all_captions": _count_found(as_clip, film_ranks),
        "film_frames": film_frames,
        "film_scenes": film_scenes,
    }


def _count_found(as_clip: NDArray[np.bool_], film_ranks: NDArray[np.int_]) -> Figures:
    """Count the queries that find their event first as a clip, and how those fare in the film."""
    return {
        "as_clip": int(as_clip.sum()),
        "still_first": int((film_ranks[as_clip] == 1).sum()),
        "in_first_three": int((film_ranks[as_clip] <= 3).sum()),
        "first_only_in_film": int((film_ranks[~as_clip] == 1).sum()),
    }


# Whole clips.


def _whole_clips(setup: _MomentsSetup) -> Figures:
    """Measure R@1 among all captioned clips, by the best scene and by the whole file's mean."""
    clips = [clip for table in setup.captioned.values() for clip in table]
    figures = {}
    with Engine(setup.scratch / "clips", model=setup.model, progress=True) as engine:
        engine.index(clips)
        means = engine.embed(clips)
        for name, table in setup.captioned.items():
            answers = np.array([clip for clip, captions in table.items() for _ in captions])
            queries = engine.embed_texts(chain.from_iterable(table.values()))
            by_mean = np.array(means.paths)[(queries @ means.vectors.T).argmax(axis=1)]
            by_scene = np.array([engine.search(vector=query, k=1)[0].path for query in queries])
            figures[name] = {
                "clips": len(table),
                "queries": len(queries),
                "by_mean": round(100 * float(np.mean(by_mean == answers)), 1),
                "by_scene": round(100 * float(np.mean(by_scene == answers)), 1),
            }
    return figures


SCENARIOS: dict[str, Callable[[_MomentsSetup], object]] = {"events": _events, "clips": _whole_clips}


def tables(report: Figures) -> Iterator[ReportTable]:
    if events := report.get("events"):
        header = [
            "preset",
            "still first",
            "by all captions",
            "in the first three",
            "scenes / frames",
        ]
        rows = [
            [
                preset,
                "{still_first} of {as_clip}".format(**figures["first_captions"]),
                "{still_first} of {as_clip}".format(**figures["all_captions"]),
                "{in_first_three} of {as_clip}".format(**figures["all_captions"]),
                "{film_scenes} / {film_frames}".format(**figures),
            ]
            for preset, figures in events.items()
        ]
        yield ReportTable("Brief events", header, rows)
    if clips := report.get("clips"):
        header = ["captions", "clips", "queries", "R@1 by the mean", "R@1 by the best scene"]
        rows = [[name, *map(str, figures.values())] for name, figures in clips.items()]
        yield ReportTable("Whole clips", header, rows)
