"""Rows to the lines of a report."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from reelvec.evals.statistics import Interval
from reelvec.evals.video.paper import HEADLINES, paper_figures
from reelvec.evals.video.row import Row, Setting
from reelvec.evals.video.tasks import TASKS
from reelvec.models.names import paper_name


@dataclass
class Line:
    """One model on one task. Metrics are fractions. `paper` is set only for a like run."""

    task: str
    kind: str
    model: str | None
    frames: int
    option: str | None
    listed: int  # items in the annotation files
    found: int  # of them, those whose video is there
    videos: int  # that the listed items name
    in_vocabulary: int | None
    headline: str
    problem: str | None
    notes: list[str]
    seconds: float  # for all the lines of the task together
    estimated_seconds: float | None
    scored: int = 0
    scored_videos: int = 0
    coverage: float = 0.0
    complete: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, Interval] = field(default_factory=dict)
    baselines: dict[str, dict[str, float]] = field(default_factory=dict)
    paper: dict[str, float] | None = None
    gflops_per_video: float | None = None


def lines_of(row: Row) -> Iterator[Line]:
    task, split = row.task, row.found.split
    shared = {
        "listed": len(split.items),
        "found": sum(item.video in row.found.paths for item in split.items),
        "videos": len({item.video for item in split.items}),
    }
    known = sum(map(row.is_answerable, split.items)) if task.kind == "qa" else None
    notes = [*split.changes, *row.found.notes]
    if row.found.paths and (missing := row.found.missing):
        notes.append(f"{len(missing):,} of its videos are missing, such as {missing[0]}")
    labels: list[str | None] = [*row.encoders, *row.captioners, *row.problems]
    for model in labels or [None]:
        for frames in row.frame_counts:
            for option in row.options if model in row.encoders or row.made else [None]:
                line = Line(
                    task.name,
                    task.kind,
                    model,
                    frames,
                    option,
                    **shared,  # type: ignore[arg-type]
                    in_vocabulary=known,
                    headline=HEADLINES[task.kind],
                    problem=row.found.problem or _problem_of(model, row),
                    notes=list(notes),
                    seconds=round(row.seconds, 2),
                    estimated_seconds=row.estimated_seconds and round(row.estimated_seconds, 2),
                )
                if model and (setting := Setting(model, frames, option)) in row.scores:
                    _add_scores(line, row, setting)
                yield line


def _problem_of(model: str | None, row: Row) -> str | None:
    if not (model and (cause := row.problems.get(model))):
        return None
    return cause if model in cause else f"{model}: {cause}"


def _add_scores(line: Line, row: Row, setting: Setting) -> None:
    made, scores = row.made[setting], row.scores[setting]
    line.scored, line.scored_videos = len(made), len({entry.item.video for entry in made})
    line.coverage, line.complete = line.scored / line.listed, line.scored == line.listed
    line.metrics, line.intervals = scores.metrics, scores.intervals
    line.baselines = {"chance": scores.chance, "majority": scores.majority}
    line.notes += scores.notes
    if line.headline not in line.metrics:  # no question of the sample is in the vocabulary
        line.headline = next(iter(line.metrics))
    if line.kind == "retrieval" and line.scored_videos < line.videos:
        gallery = f"{line.scored_videos:,} of {line.videos:,} videos"
        line.notes.insert(0, f"a partial gallery of {gallery}, which is easier")
    elif not line.complete:
        line.notes.insert(0, "a sample")
    if encoder := row.encoders.get(setting.model):
        line.gflops_per_video = round(encoder.frame_gflops * setting.frames, 3)
    is_usual = setting[1:] == (row.task.frames, None) and not row.found.split.changes
    if line.complete and is_usual and row.task in TASKS.values():
        line.paper = paper_figures(line.task).get(paper_name(setting.model) or "")
