"""Which of two models is better on the same items, and whether chance could explain it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, combinations

import numpy as np

from reelvec.evals.statistics import AdditiveMetric, Interval, holm, paired_test
from reelvec.evals.video.paper import HEADLINES
from reelvec.evals.video.row import Row, Setting

LEVEL = 0.05
_Meeting = tuple[Row, Setting, Setting]


@dataclass
class Comparison:
    """`difference` is the model's headline metric less the rival's, as a fraction.

    With an `option`, the rival is the same model without it.
    """

    task: str
    metric: str
    frames: int | None  # None for the mean of several rows, each at its highest count
    model: str
    option: str | None
    rival: str
    items: int
    videos: int
    difference: float
    interval: Interval
    p_value: float
    adjusted_p_value: float = 1.0  # for all the lines on which these two meet
    is_clear: bool = False


def compare(rows: Sequence[Row]) -> list[Comparison]:
    """Those of one pair of models are neighbours, with the mean of their rows first."""
    pairs: dict[tuple[str, str | None, str], list[_Meeting]] = {}
    for row, one, other in chain.from_iterable(map(_meetings, rows)):
        pairs.setdefault((one.model, one.option, other.model), []).append((row, one, other))
    found = []
    for pair, meetings in pairs.items():
        lines = [
            _line(
                row.task.name,
                HEADLINES[row.task.kind],
                one.frames,
                pair,
                *_tallies(row, one, other),
            )
            for row, one, other in meetings
        ]
        # BLEU is no mean over items, so captions are not pooled.
        last = {row: (one, other) for row, one, other in meetings if row.task.kind != "caption"}
        if len(last) > 1:
            lines.insert(
                0, _line(f"the mean of {len(last)} rows", "mean", None, pair, *_pooled(last))
            )
        for line, adjusted in zip(lines, holm([line.p_value for line in lines]), strict=True):
            line.adjusted_p_value, line.is_clear = adjusted, adjusted < LEVEL
        found += lines
    return found


def _meetings(row: Row) -> list[_Meeting]:
    # A model that failed on the way has a smaller sample, or gallery, than the rest.
    settings = [s for s, own in row.scores.items() if own.headline and s.model not in row.problems]
    return [
        (row, one, other)
        for one, other in combinations(settings, 2)
        if one.frames == other.frames and not (one.option or other.option)
    ] + [(row, one, Setting(one.model, one.frames)) for one in settings if one.option]


def _tallies(row: Row, *settings: Setting) -> list[AdditiveMetric]:
    return [tally for setting in settings if (tally := row.scores[setting].headline)]


def _pooled(rows: dict[Row, tuple[Setting, Setting]]) -> Iterator[AdditiveMetric]:
    """Rows weigh the same, and a file that several of them use is one video."""
    for side in zip(*(_tallies(row, *pair) for row, pair in rows.items()), strict=True):
        videos = [
            row.found.paths.get(video) or f"{row.task.dataset}:{video}"  # or it is a recording
            for row, own in zip(rows, side, strict=True)
            for video in own.videos
        ]
        yield AdditiveMetric(
            videos, np.vstack([own.counts / len(own.videos) for own in side]), side[0].metric
        )


def _line(
    task: str,
    metric: str,
    frames: int | None,
    pair: tuple[str, str | None, str],
    *sides: AdditiveMetric,
) -> Comparison:
    ours, theirs = sides
    items, videos, result = len(ours.videos), len(set(ours.videos)), paired_test(ours, theirs)
    return Comparison(task, metric, frames, pair[0], pair[1], pair[2], items, videos, *result)
