"""`SuiteReport`, and how it is made from the tasks' results: its lines, and its comparisons.

The fields of these classes, in their order, are the keys of `results.json`.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np

from reelvec.evals.statistics import AdditiveMetric, Interval, holm, paired_test
from reelvec.evals.video.models import ModelDescription
from reelvec.evals.video.predict import ModelVariant
from reelvec.evals.video.runner import TaskResult
from reelvec.evals.video.suite import Suite, TaskSpec
from reelvec.evals.video.tasks import HEADLINE_METRICS, paper_figures
from reelvec.models.names import paper_name
from reelvec.results import Failure
from reelvec.system import describe_machine

SAMPLE_NOTE = "a sample"
_SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class ReportLine:
    """One model on one task, at one frame count and with one option or none."""

    task: str
    kind: str
    model: str | None  # None if the task has no model
    frames: int
    option: str | None
    listed: int  # items in the annotation files
    found: int  # of those, the ones whose video is there
    videos: int  # that the listed items name
    in_vocabulary: int | None  # for open QA, the listed items that can be answered
    headline: str  # the name of the leading metric
    problem: str | None
    notes: list[str]
    seconds: float  # for all the lines of the task together
    estimated_seconds: float | None
    scored: int = 0
    scored_videos: int = 0
    coverage: float = 0.0  # the share of the listed items that were scored
    complete: bool = False
    metrics: dict[str, float] = field(default_factory=dict)  # fractions, but for the median rank
    intervals: dict[str, Interval] = field(default_factory=dict)
    baselines: dict[str, dict[str, float]] = field(default_factory=dict)  # chance and majority
    paper: dict[str, float] | None = None  # set only for a run at the paper's own settings
    gflops_per_video: float | None = None


@dataclass(frozen=True)
class Comparison:
    """A paired test of two models on the same items, or of an option against the same without."""

    task: str
    metric: str
    frames: int | None  # None for the mean of several tasks, each at its highest count
    model: str
    option: str | None
    rival: str
    items: int
    videos: int
    difference: float  # the model's metric less the rival's, as a fraction
    interval: Interval
    p_value: float
    adjusted_p_value: float = 1.0  # for all the comparisons of these two
    is_clear: bool = False


@dataclass(frozen=True)
class WorkDone:
    """What a run had to compute, as against what it found kept."""

    videos_decoded: int
    frames_encoded: int
    texts_encoded: int
    captions_written: int
    loading_seconds: float
    seconds: float


@dataclass(frozen=True)
class SuiteReport:
    """The outcome of a run: its scores and comparisons, what failed, and what it ran with."""

    rows: list[ReportLine]
    comparisons: list[Comparison]  # a pair's are neighbours, with the mean of its tasks first
    failed: list[Failure]  # the videos that could not be read
    missing: dict[str, list[str]]  # by task, the listed videos that are not there
    damaged: list[str]  # what is wrong with each bad annotation file
    dry_run: bool
    interrupted: bool
    work: WorkDone
    models: dict[str, ModelDescription]  # by label
    prompts: dict[str, str]  # by task
    seed: int
    budget_seconds: float | None
    date: str
    machine: dict[str, Any]
    versions: dict[str, str]

    @property
    def has_scores(self) -> bool:
        return any(line.scored for line in self.rows)

    def to_dict(self) -> dict[str, Any]:
        """Return it as plain data. Unlike `asdict`, this does not copy `missing`, which is long."""
        return vars(self) | {
            "rows": [asdict(line) for line in self.rows],
            "comparisons": [asdict(comparison) for comparison in self.comparisons],
            "failed": [asdict(failure) for failure in self.failed],
            "work": asdict(self.work),
            "models": {label: asdict(model) for label, model in self.models.items()},
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "SuiteReport":
        """Read what `evaluate` returns, or what `results.json` holds."""
        values = {each.name: data[each.name] for each in fields(cls)}
        values["rows"] = [ReportLine(**line) for line in data["rows"]]
        values["comparisons"] = [Comparison(**each) for each in data["comparisons"]]
        values["failed"] = [Failure(**failure) for failure in data["failed"]]
        values["work"] = WorkDone(**data["work"])
        values["models"] = {label: ModelDescription(**m) for label, m in data["models"].items()}
        return cls(**values)


def build_report(
    suite: Suite,
    results: Sequence[TaskResult],
    failed_videos: Mapping[str, str],
    work: WorkDone,
    interrupted: bool,
) -> SuiteReport:
    """Make the report of a run. `failed_videos` holds the reasons, by path."""
    lines: list[ReportLine] = []
    for result in results:
        lines += _lines_of(result)
    # A model lists its backends only where it has scores, so those descriptions come last and win.
    models: dict[str, ModelDescription] = {}
    for result in sorted(results, key=lambda result: bool(result.variants)):
        models.update(result.models)
    task_data = [result.spec.data for result in results]
    damaged = [data.problem for data in task_data if data.is_damaged and data.problem]
    has_budget = math.isfinite(suite.budget_seconds) and not suite.dry_run
    return SuiteReport(
        rows=lines,
        comparisons=_compare(results),
        failed=[Failure(path, reason) for path, reason in sorted(failed_videos.items())],
        missing={data.task.name: data.missing_videos for data in task_data if data.paths},
        damaged=list(dict.fromkeys(damaged)),
        dry_run=suite.dry_run,
        interrupted=interrupted,
        work=work,
        models=models,
        prompts={data.task.name: data.task.prompt for data in task_data if data.task.prompt},
        seed=suite.seed,
        budget_seconds=suite.budget_seconds if has_budget else None,
        **describe_machine(),
    )


def _lines_of(result: TaskResult) -> Iterator[ReportLine]:
    """Yield a line for each variant of each model of a task, with the failed models last."""
    spec = result.spec
    task_line = _task_line(result)
    labels: Sequence[str | None] = [*result.models, *result.model_problems] or spec.models
    for label in labels or [None]:
        # Where nothing could be scored, one line for each frame count says why.
        options = spec.options if label in result.models or result.variants else (None,)
        for sampling, option in product(spec.samplings, options):
            line = replace(
                task_line,
                model=label,
                frames=sampling.frames,
                option=option,
                problem=result.problem or _model_problem(result, label),
            )
            variant = ModelVariant(label or "", sampling.frames, option)
            yield _with_scores(line, result, variant) if variant in result.variants else line


def _task_line(result: TaskResult) -> ReportLine:
    """Return what all the lines of a task share."""
    spec = result.spec
    listed = spec.data.split.items
    notes = list(spec.notes)
    missing = spec.data.missing_videos
    if spec.data.paths and missing:
        notes.append(f"{len(missing):,} of its videos are missing, such as {missing[0]}")
    estimate = result.estimated_seconds
    return ReportLine(
        task=spec.task.name,
        kind=spec.task.kind,
        model=None,
        frames=spec.task.frames,
        option=None,
        listed=len(listed),
        found=sum(item.video in spec.data.paths for item in listed),
        videos=len({item.video for item in listed}),
        in_vocabulary=sum(map(spec.is_answerable, listed)) if spec.task.kind == "qa" else None,
        headline=HEADLINE_METRICS[spec.task.kind],
        problem=None,
        notes=notes,
        seconds=round(result.seconds, 2),
        estimated_seconds=None if estimate is None else round(estimate, 2),
    )


def _model_problem(result: TaskResult, label: str | None) -> str | None:
    """Return why a model failed, in words that name it."""
    if label is None or label not in result.model_problems:
        return None
    cause = result.model_problems[label]
    return cause if label in cause else f"{label}: {cause}"


def _with_scores(line: ReportLine, result: TaskResult, variant: ModelVariant) -> ReportLine:
    predictions, scores = result.variants[variant]
    scored_videos = len({prediction.item.video for prediction in predictions})
    is_complete = len(predictions) == line.listed

    notes = [*line.notes, *scores.notes]
    if line.kind == "retrieval" and scored_videos < line.videos:
        gallery = f"{scored_videos:,} of {line.videos:,} videos"
        notes.insert(0, f"a partial gallery of {gallery}, which is easier")
    elif not is_complete:
        notes.insert(0, SAMPLE_NOTE)

    headline = line.headline
    if headline not in scores.metrics:  # no question of the sample is in the vocabulary
        headline = next(iter(scores.metrics))
    frame_gflops = result.frame_gflops.get(variant.model)
    return replace(
        line,
        headline=headline,
        notes=notes,
        scored=len(predictions),
        scored_videos=scored_videos,
        coverage=len(predictions) / line.listed,
        complete=is_complete,
        metrics=scores.metrics,
        intervals=scores.intervals,
        baselines={"chance": scores.chance, "majority": scores.majority},
        paper=_comparable_paper_figures(result.spec, variant) if is_complete else None,
        gflops_per_video=None if frame_gflops is None else round(frame_gflops * variant.frames, 3),
    )


def _comparable_paper_figures(spec: TaskSpec, variant: ModelVariant) -> dict[str, float] | None:
    """Return the paper's figures for a model, if the task ran just as it did in the paper."""
    if not spec.task.is_standard or spec.data.split.deviations:
        return None
    if variant.frames != spec.task.frames or variant.option:
        return None
    return paper_figures(spec.task.name).get(paper_name(variant.model) or "")


class _Contenders(NamedTuple):
    """The two sides of a comparison. With an option, the rival is the same model without it."""

    model: str
    option: str | None
    rival: str


class _Meeting(NamedTuple):
    """Two contenders' headline metrics on one task, at one frame count."""

    spec: TaskSpec
    frames: int
    ours: AdditiveMetric
    theirs: AdditiveMetric


def _compare(results: Sequence[TaskResult]) -> list[Comparison]:
    meetings: dict[_Contenders, list[_Meeting]] = defaultdict(list)
    for result in results:
        for contenders, meeting in _meetings_on(result):
            meetings[contenders].append(meeting)
    comparisons = []
    for contenders, their_meetings in meetings.items():
        comparisons += _compare_contenders(contenders, their_meetings)
    return comparisons


def _meetings_on(result: TaskResult) -> Iterator[tuple[_Contenders, _Meeting]]:
    """Pair every two models of a task, and then each option with its model's plain scores."""
    # A model that failed on the way has a smaller sample, or gallery, than the rest.
    headlines = {
        variant: scored.scores.headline
        for variant, scored in result.variants.items()
        if scored.scores.headline and variant.model not in result.model_problems
    }
    plain = [variant for variant in headlines if not variant.option]
    pairs = [(one, other) for one, other in combinations(plain, 2) if one.frames == other.frames]
    pairs += [(variant, variant._replace(option=None)) for variant in headlines if variant.option]
    for ours, theirs in pairs:
        contenders = _Contenders(ours.model, ours.option, theirs.model)
        yield contenders, _Meeting(result.spec, ours.frames, headlines[ours], headlines[theirs])


def _compare_contenders(contenders: _Contenders, meetings: list[_Meeting]) -> list[Comparison]:
    """Test the mean of their tasks and each meeting, and adjust for the number of those tests."""

    def test(
        task: str, metric: str, frames: int | None, ours: AdditiveMetric, theirs: AdditiveMetric
    ) -> Comparison:
        difference, interval, p_value = paired_test(ours, theirs)
        return Comparison(
            task=task,
            metric=metric,
            frames=frames,
            model=contenders.model,
            option=contenders.option,
            rival=contenders.rival,
            items=len(ours.videos),
            videos=len(set(ours.videos)),
            difference=difference,
            interval=interval,
            p_value=p_value,
        )

    tests = []
    # Each task's last meeting is at its highest frame count. BLEU is no mean over items, so
    # captions are not pooled.
    pooled = {each.spec.task: each for each in meetings if each.spec.task.kind != "caption"}
    if len(pooled) > 1:
        our_mean = _mean_of_tasks([(each.spec, each.ours) for each in pooled.values()])
        their_mean = _mean_of_tasks([(each.spec, each.theirs) for each in pooled.values()])
        tests.append(test(f"the mean of {len(pooled)} rows", "mean", None, our_mean, their_mean))
    for spec, frames, ours, theirs in meetings:
        tests.append(test(spec.task.name, HEADLINE_METRICS[spec.task.kind], frames, ours, theirs))

    adjusted_p_values = holm([each.p_value for each in tests])
    return [
        replace(each, adjusted_p_value=adjusted, is_clear=adjusted < _SIGNIFICANCE_LEVEL)
        for each, adjusted in zip(tests, adjusted_p_values, strict=True)
    ]


def _mean_of_tasks(headlines: Sequence[tuple[TaskSpec, AdditiveMetric]]) -> AdditiveMetric:
    """Pool hit rates. Each task weighs the same, and a file that several use is one video."""
    videos = []
    counts = []
    for spec, headline in headlines:
        for video in headline.videos:
            # A recording, which stands for all the clips cut from it, has no file.
            videos.append(spec.data.paths.get(video) or f"{spec.task.dataset}:{video}")
        counts.append(headline.counts / len(headline.videos))
    return replace(headline, videos=videos, counts=np.vstack(counts))
