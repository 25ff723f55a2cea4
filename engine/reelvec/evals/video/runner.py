"""`TaskRunner`, which takes one task through its items: a `TaskSpec` in, a `TaskResult` out."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from reelvec.errors import ReelvecError, StoreError
from reelvec.evals.video.metrics import Prediction, Scores, score_ranks
from reelvec.evals.video.models import (
    LOADING,
    SCORING,
    ModelDescription,
    OpenModel,
    SuiteModel,
    TaskModels,
    Work,
    describe_model,
    on_model_fault,
)
from reelvec.evals.video.predict import (
    CaptionPredictor,
    DualEncoderPredictor,
    ModelVariant,
    Predictions,
    Predictor,
)
from reelvec.evals.video.suite import TaskSpec
from reelvec.evals.video.tasks import TaskItem
from reelvec.evals.video.video_cache import PendingVideos, VideoCache, VideoNeeds
from reelvec.io.cache import ResultCache
from reelvec.progress import Progress
from reelvec.runtimes.captioner import Captioner

if TYPE_CHECKING:
    from reelvec.evals.video.caption_metrics import CaptionScorer


class ScoredPredictions(NamedTuple):
    """One variant's predictions on a task, and their scores."""

    predictions: list[Prediction]
    scores: Scores


@dataclass(frozen=True)
class TaskResult:
    """What came of one task. A model that failed on the way keeps the scores that it had."""

    spec: TaskSpec
    variants: Mapping[ModelVariant, ScoredPredictions]  # those that have scores
    models: Mapping[str, ModelDescription]  # by label: those that have not failed
    model_problems: Mapping[str, str]  # by label: why each of the others failed
    frame_gflops: Mapping[str, float | None]  # by label: the cost of one frame
    problem: str | None  # why the task as a whole did not run, or stopped
    seconds: float
    estimated_seconds: float | None  # in a dry run


class PredictionScorer:
    """Scores the predictions of any kind of task. All the tasks share it, and its Java process."""

    def __init__(self, cache: ResultCache) -> None:
        self._cache = cache
        self._caption_scorer: CaptionScorer | None = None

    def close(self) -> None:
        if self._caption_scorer:
            self._caption_scorer.close()

    def score(self, spec: TaskSpec, predictions: list[Prediction]) -> Work[ScoredPredictions]:
        if spec.task.kind != "caption":
            scores = score_ranks(spec.task.kind, predictions, len(spec.answers))
            return ScoredPredictions(predictions, scores)
        if self._caption_scorer is None:
            yield LOADING
            self._caption_scorer = self._load_caption_scorer()
            yield SCORING
        scores, predictions_with_losses = self._caption_scorer.score(predictions)
        return ScoredPredictions(predictions_with_losses, scores)

    def _load_caption_scorer(self) -> "CaptionScorer":
        try:
            from reelvec.evals.video.caption_metrics import CaptionScorer
        except ImportError as error:
            cause = "caption metrics need pycocoevalcap, from the cpu extra or the gpu extra"
            raise ReelvecError(f"{cause}; the captions are kept") from error
        return CaptionScorer(self._cache)


@dataclass(frozen=True)
class RunResources:
    """What the tasks of a run share."""

    videos: VideoCache
    cache: ResultCache
    scorer: PredictionScorer
    progress: Progress


class TaskRunner:
    """Scores one task's items in steps, in the spec's order, with all its models on each step.

    The scheduler chooses each step's size. A step that it stops changes no score, but the vectors
    and captions that the step made are kept for the next.
    """

    def __init__(self, spec: TaskSpec, models: TaskModels, resources: RunResources) -> None:
        self.spec = spec
        self.items_taken = 0  # how many of the spec's first items the scores cover
        self.videos = resources.videos
        self._resources = resources
        self._problem = spec.data.problem
        self._model_problems = dict(models.problems)
        self._variants: dict[ModelVariant, ScoredPredictions] = {}
        self._predictors = {
            label: self._make_predictor(label, model) for label, model in models.opened.items()
        }

    @property
    def name(self) -> str:
        return self.spec.task.name

    @property
    def items_left(self) -> int:
        return len(self.spec.items) - self.items_taken

    @property
    def can_run(self) -> bool:
        """Whether it has items, a working model and no problem."""
        return bool(self.spec.items and self._predictors and not self._problem)

    @property
    def needs(self) -> VideoNeeds:
        """What its working models need of each video."""
        models = [predictor.model for predictor in self._predictors.values()]
        return VideoNeeds(
            task=self.name,
            samplings=self.spec.samplings,
            dual_encoders=[model for model in models if isinstance(model, SuiteModel)],
            captioners=[model for model in models if isinstance(model, Captioner)],
        )

    def advance(self, count: int) -> Work[None]:
        """Take one step: score the next `count` items, together with all the earlier ones."""
        with self.recording_task_fault():
            yield from self._advance(min(self.items_taken + count, len(self.spec.items)))

    def result(self, seconds: float, estimated_seconds: float | None) -> TaskResult:
        """Return what has been scored so far, with the times that the scheduler has for it."""
        models = {}
        frame_gflops = {}
        for label, predictor in self._predictors.items():
            models[label] = describe_model(predictor.model, has_scores=bool(self._variants))
            frame_gflops[label] = predictor.frame_gflops
        return TaskResult(
            spec=self.spec,
            variants=dict(self._variants),
            models=models,
            model_problems=dict(self._model_problems),
            frame_gflops=frame_gflops,
            problem=self._problem,
            seconds=seconds,
            estimated_seconds=estimated_seconds,
        )

    def announce_videos(self) -> None:
        """Have whichever task first decodes one of this task's videos do so for this one too."""
        self.videos.expect(self.spec.paths_to_read(self.spec.items), self.needs)

    def pending_videos(
        self, items: Sequence[TaskItem], *, with_expected: bool = True
    ) -> PendingVideos:
        """Return the videos of these items that must still be read."""
        paths = self.spec.paths_to_read(items)
        return self.videos.pending(paths, self.needs, with_expected=with_expected)

    def count_ready_items(self, at_most: int) -> int:
        """Count how many of the next items, in a row, need nothing decoded or encoded."""
        items = self.spec.items[self.items_taken : self.items_taken + at_most]
        # Recognition's texts are its classes', and so are no part of an item's cost.
        has_texts_per_item = self.spec.task.kind != "recognition"
        predictors = self.working_predictors().values()
        for count, item in enumerate(items):
            if self.pending_videos([item]):
                return count
            if has_texts_per_item and not all(each.is_ready(item) for each in predictors):
                return count
        return len(items)

    def rehearse_scoring(self, items: Sequence[TaskItem]) -> Work[None]:
        """Predict and score items that are ready, and keep no score. A dry run times this."""
        predictions = yield from self._predict(items)
        yield from self._score(predictions)

    def working_predictors(self) -> dict[str, Predictor]:
        """Return the predictors by label, less those whose models have failed by now."""
        self._drop_failed_models()
        return dict(self._predictors)

    @contextmanager
    def recording_task_fault(self) -> Iterator[None]:
        """Catch an error as this task's problem, so that the other tasks go on."""
        try:
            yield
        except StoreError:  # it would fail every task
            raise
        except ReelvecError as error:
            self._problem = str(error)
        self._drop_failed_models()

    def recording_fault_of(self, label: str) -> AbstractContextManager[None]:
        """Catch an error as one model's problem, and go on with this task without the model."""
        return on_model_fault(partial(self._drop_model, label))

    def _make_predictor(self, label: str, model: OpenModel) -> Predictor:
        if isinstance(model, Captioner):
            return CaptionPredictor(self.spec, label, model, self.videos)
        resources = self._resources
        return DualEncoderPredictor(
            self.spec, label, model, self.videos, resources.cache, resources.progress
        )

    def _advance(self, end: int) -> Work[None]:
        """Read, predict and score the items up to `end`. The scores change only at the finish."""
        spec = self.spec
        pending = self.pending_videos(spec.items[self.items_taken : end])
        if pending:
            with self._resources.progress.stage(self.name, len(pending), "videos") as advance:
                yield from self.videos.read(pending, advance)

        # In retrieval each new video changes the gallery, and so the rank of every earlier query.
        start = 0 if spec.task.kind == "retrieval" else self.items_taken
        failed = self.videos.failed_videos
        items = [item for item in spec.items[start:end] if spec.path(item) not in failed]
        predictions = yield from self._predict(items)
        if start > 0:
            for variant in predictions.keys() & self._variants.keys():
                predictions[variant] = self._variants[variant].predictions + predictions[variant]

        scored = yield from self._score(predictions)
        self._variants.update(scored)
        self.items_taken = end

    def _predict(self, items: Sequence[TaskItem]) -> Work[Predictions]:
        predictions: Predictions = {}
        if not items:
            return predictions
        for label, predictor in self.working_predictors().items():
            with self.recording_fault_of(label):
                its_predictions = yield from predictor.predict(items)
                predictions.update(its_predictions)
        return predictions

    def _score(self, predictions: Predictions) -> Work[dict[ModelVariant, ScoredPredictions]]:
        yield SCORING
        scored = {}
        for variant, its_predictions in predictions.items():
            scored[variant] = yield from self._resources.scorer.score(self.spec, its_predictions)
        return scored

    def _drop_failed_models(self) -> None:
        """Go on without the models that have failed while videos were read, for any task."""
        for label, predictor in list(self._predictors.items()):
            if predictor.model in self.videos.failed_models:
                self._drop_model(label, self.videos.failed_models[predictor.model])

    def _drop_model(self, label: str, cause: str) -> None:
        self._model_problems[label] = cause
        self._predictors.pop(label, None)
