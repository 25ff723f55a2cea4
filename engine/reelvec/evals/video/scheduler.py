"""`SuiteScheduler`, the one owner of a run's clock. It decides how far each task gets.

It runs the tasks in one of three ways:

- With no budget, each task takes all its items in one step.
- With a budget, the tasks take turns in steps that are sized from the steps before, so that all
  get equal time.
- A dry run times a little of each task's work, which is kept, and scales that up to an estimate.

The work itself never looks at the time. It is generators (see `models`), and the scheduler ends a
step by no longer pulling from them.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from reelvec.evals.video.models import WORKING, Activity, Work
from reelvec.evals.video.predict import DualEncoderPredictor, Predictor
from reelvec.evals.video.runner import TaskResult, TaskRunner
from reelvec.evals.video.tasks import TaskItem
from reelvec.evals.video.video_cache import PendingVideos
from reelvec.io.cache import ResultCache
from reelvec.progress import Progress
from reelvec.runtimes.text import PackedTextEncoder
from reelvec.system import usable_cores

_T = TypeVar("_T")
_COMMIT_SECONDS = 2  # bounds what a kill loses of work too quick to commit after each batch

# Under a budget
_STEP_GROWTH = 4  # a step has at most this many times the new items of the one before
_FIRST_LOOKAHEAD = 16  # how many items a first step checks for work that is done already
_MIN_ITEM_SECONDS = 1e-3  # an item's least cost, once a step has overrun
_NEAR_ZERO_SECONDS = 1e-6

# In a dry run
_VIDEO_BATCH_SECONDS = 2.0  # a batch that takes this long gives a rate that can be trusted
_TEXT_BATCH_SECONDS = 0.5
_FIRST_TEXT_BATCH = 16
_REHEARSED_ITEMS = 32
_REHEARSAL_REPEATS = 9


class RunResults(NamedTuple):
    """Every task's result, and whether the run was cut short."""

    tasks: list[TaskResult]
    interrupted: bool  # by Ctrl-C, after which the results hold the finished steps


class SuiteScheduler:
    """Runs a suite's tasks within its budget, which counts from when the scheduler is made."""

    def __init__(self, budget_seconds: float, dry_run: bool, progress: Progress) -> None:
        self.clock = RunClock(math.inf if dry_run else budget_seconds)
        self._dry_run = dry_run
        self._progress = progress

    @property
    def task_progress(self) -> Progress:
        """The tasks' progress bars. A budget hides them, since its steps would fill a terminal."""
        return Progress() if self.clock.has_budget else self._progress

    def run(self, runners: Sequence[TaskRunner], cache: ResultCache) -> RunResults:
        """Run the tasks that can run, and return the results of all."""
        executor = _WorkExecutor(self.clock, cache)
        runnable = [runner for runner in runners if runner.can_run]
        estimator = _TimeEstimator(executor)
        interrupted = False
        try:
            if self._dry_run:
                estimator.estimate(runnable)
            elif self.clock.has_budget:
                self._run_within_budget(runnable, executor)
            else:
                self._run_whole(runnable, executor)
        except KeyboardInterrupt:
            interrupted = True
        results = [
            runner.result(executor.task_seconds[runner.name], estimator.seconds.get(runner.name))
            for runner in runners
        ]
        return RunResults(results, interrupted)

    def while_budget_lasts(self, values: Iterable[_T]) -> Iterator[_T]:
        """Yield values until the whole budget is spent, for the reports' optional work."""
        for value in values:
            if self.clock.elapsed >= self.clock.budget_seconds:
                return
            yield value

    def _run_whole(self, runners: Sequence[TaskRunner], executor: "_WorkExecutor") -> None:
        for runner in runners:
            runner.announce_videos()
        for runner in runners:
            executor.run(runner.advance(runner.items_left), runner.name)

    def _run_within_budget(self, runners: Sequence[TaskRunner], executor: "_WorkExecutor") -> None:
        """Give each step to the task that has had the least time, until none has time for more."""
        clock = self.clock
        tasks = [_BudgetedTask(runner, executor) for runner in runners]
        shown_seconds = 0.0
        with self._progress.stage("Scoring", round(clock.budget_seconds), "s") as advance:
            while waiting := [task for task in tasks if task.can_step_within(clock.seconds_left)]:
                task = min(waiting, key=lambda task: task.seconds_spent + task.least_step_seconds)
                task.take_step(clock.seconds_left / len(waiting), clock)
                elapsed = clock.elapsed
                advance(elapsed - shown_seconds)
                shown_seconds = elapsed


class RunClock:
    """A run's time: how much has passed, how much went on loading, and how much is left."""

    def __init__(self, budget_seconds: float) -> None:
        self.budget_seconds = budget_seconds
        self.has_budget = math.isfinite(budget_seconds)
        self.loading_seconds = 0.0
        self._start = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def seconds_left(self) -> float:
        """The time left for work. The end of the budget is kept back for writing the reports."""
        if not self.has_budget:
            return math.inf
        report_seconds = min(self.budget_seconds / 10, 3 + self.budget_seconds / 200)
        return self.budget_seconds - report_seconds - self.elapsed

    @contextmanager
    def loading(self) -> Iterator[None]:
        start = self.elapsed
        try:
            yield
        finally:
            self.loading_seconds += self.elapsed - start


@dataclass
class _WorkTiming:
    """How long some work took. Loading is left out, since it says nothing of an item's cost."""

    seconds: float = 0.0
    scoring_seconds: float = 0.0  # the part of `seconds` that cannot be cut short
    was_stopped: bool = False


class _WorkExecutor:
    """Pulls `Work` batch by batch, charges each batch's time, and stops when the time is up."""

    def __init__(self, clock: RunClock, cache: ResultCache) -> None:
        self.task_seconds: dict[str, float] = defaultdict(float)
        self._clock = clock
        self._cache = cache
        self._last_commit = clock.elapsed

    def run(
        self, work: Work[object], task: str | None = None, max_seconds: float = math.inf
    ) -> _WorkTiming:
        """Run work at the cost of `task`, until it ends or passes `max_seconds` or the budget."""
        timing = _WorkTiming()
        activity = WORKING
        batch_start = self._clock.elapsed
        try:
            with closing(work):
                for next_activity in work:
                    now = self._clock.elapsed
                    self._charge(now - batch_start, activity, task, timing)
                    batch_start = now
                    activity = next_activity
                    self._commit_if_due(now)
                    is_time_up = timing.seconds > max_seconds or self._clock.seconds_left <= 0
                    if is_time_up and activity.kind == "working":
                        timing.was_stopped = True
                        break
        finally:
            self._charge(self._clock.elapsed - batch_start, activity, task, timing)
        return timing

    def _charge(
        self, seconds: float, activity: Activity, task: str | None, timing: _WorkTiming
    ) -> None:
        """Add a batch's time to the run's loading, or else to `timing` and the tasks that pay."""
        if activity.kind == "loading":
            self._clock.loading_seconds += seconds
            return
        timing.seconds += seconds
        if activity.kind == "scoring":
            timing.scoring_seconds += seconds
        if activity.charged_to:
            for name in activity.charged_to:
                self.task_seconds[name] += seconds / len(activity.charged_to)
        elif task is not None:
            self.task_seconds[task] += seconds

    def _commit_if_due(self, now: float) -> None:
        if now - self._last_commit > _COMMIT_SECONDS:
            self._cache.commit()
            self._last_commit = now


class _BudgetedTask:
    """One task under a budget, with what its steps so far say of its costs.

    A step pays for its new items, and then for scoring the whole sample again, which cannot be cut
    short. Items that an earlier run did cost almost nothing, so a later run goes on past them.
    """

    def __init__(self, runner: TaskRunner, executor: _WorkExecutor) -> None:
        self._runner = runner
        self._executor = executor
        self._last_new_items = 0
        self._item_seconds = 0.0  # to decode and encode one new item
        self._scoring_seconds = 0.0  # of the last whole step

    @property
    def seconds_spent(self) -> float:
        return self._executor.task_seconds[self._runner.name]

    @property
    def least_step_seconds(self) -> float:
        """The expected time of a step of one item."""
        return self._item_seconds + self._scoring_seconds_with(1)

    def can_step_within(self, seconds: float) -> bool:
        runner = self._runner
        return runner.can_run and runner.items_left > 0 and self.least_step_seconds < seconds

    def take_step(self, share_seconds: float, clock: RunClock) -> None:
        """Score more items, in a part of this task's share of the time that is left."""
        runner = self._runner
        # Half the share, so that a wrong guess can be mended; more where scoring is costly.
        step_seconds = min(max(share_seconds / 2, 4 * self._scoring_seconds), 0.9 * share_seconds)
        seconds_for_items = step_seconds - self._scoring_seconds
        new_items = self._count_affordable_new_items(seconds_for_items)

        # Items that are done already come along. If no other is in sight, they are the whole step.
        lookahead = self._count_affordable_ready_items(seconds_for_items)
        ready_items = runner.count_ready_items(lookahead)
        step_items = ready_items if ready_items == lookahead else ready_items + new_items
        step_items = min(step_items, runner.items_left)

        max_seconds = min(
            max(share_seconds, 2 * self._item_seconds),
            clock.seconds_left - self._scoring_seconds_with(step_items),
        )
        timing = self._executor.run(runner.advance(step_items), runner.name, max_seconds)
        if timing.was_stopped:
            self._learn_from_overrun(timing, new_items)
            return
        self._scoring_seconds = timing.scoring_seconds
        if ready_items < step_items:  # ready items say nothing of what a new one costs
            measured = (timing.seconds - timing.scoring_seconds) / new_items
            self._item_seconds = max(measured, self._item_seconds / _STEP_GROWTH)
            self._last_new_items = new_items

    def _learn_from_overrun(self, timing: _WorkTiming, new_items: int) -> None:
        """Raise an item's expected cost after a stopped step: the next has fewer, and more time."""
        runner = self._runner
        # Recognition's start goes on its classes' texts, which say nothing of an item's cost.
        is_encoding_classes = runner.spec.task.kind == "recognition" and not runner.items_taken
        measured = 0 if is_encoding_classes else timing.seconds / new_items
        self._item_seconds = max(measured, 2 * self._item_seconds, _MIN_ITEM_SECONDS)
        self._last_new_items = new_items // _STEP_GROWTH**2

    def _count_affordable_new_items(self, seconds: float) -> int:
        cost = max(self._item_seconds + self._scoring_seconds_per_item, _NEAR_ZERO_SECONDS)
        most = min(_STEP_GROWTH * self._last_new_items, self._runner.items_left)
        return max(1, min(int(seconds / cost), most))

    def _count_affordable_ready_items(self, seconds: float) -> int:
        cost = max(self._scoring_seconds_per_item, _NEAR_ZERO_SECONDS)
        most = max(_FIRST_LOOKAHEAD, _STEP_GROWTH * self._runner.items_taken)
        return max(1, min(int(seconds / cost), most))

    @property
    def _scoring_seconds_per_item(self) -> float:
        return self._scoring_seconds / max(self._runner.items_taken, 1)

    def _scoring_seconds_with(self, more_items: int) -> float:
        """Return the expected time to score the sample, once it has this many more items."""
        return self._scoring_seconds_per_item * (self._runner.items_taken + more_items)


class _MeasuredRate(NamedTuple):
    """The cost of one unit of work, such as a video or a text, and of all that are left."""

    seconds_per_unit: float
    seconds_left: float  # for the units that the measuring did not do


class _TimeEstimator:
    """Estimates the time that each task still needs: for its videos, its texts and its scoring."""

    def __init__(self, executor: _WorkExecutor) -> None:
        self.seconds: dict[str, float] = {}  # by task
        self._executor = executor
        self._counted_videos: set[str] = set()

    def estimate(self, runners: Sequence[TaskRunner]) -> None:
        for runner in runners:
            if runner.needs.dual_encoders:
                runner.announce_videos()
        for runner in runners:
            with runner.recording_task_fault():
                self.seconds[runner.name] = self._task_seconds(runner)

    def _task_seconds(self, runner: TaskRunner) -> float:
        if runner.needs.captioners:
            seconds = self._caption_seconds(runner)
        else:
            seconds = self._frame_seconds(runner)
        for label, predictor in runner.working_predictors().items():
            if isinstance(predictor, DualEncoderPredictor):
                with runner.recording_fault_of(label):
                    seconds += self._text_seconds(runner, predictor)
        return seconds + self._scoring_seconds(runner)

    def _frame_seconds(self, runner: TaskRunner) -> float:
        """Estimate decoding and encoding. A video counts for the first task that needs it."""
        pending = runner.pending_videos(runner.spec.items)
        paths = [path for path in pending if path not in self._counted_videos]
        self._counted_videos.update(paths)
        read = _reader_of(runner, pending)
        cores = usable_cores()
        if paths and not runner.videos.videos_decoded:
            self._executor.run(read(paths[:cores]))  # not timed, since it starts the decoders
            paths = paths[cores:]
        return self._measure(paths, read, cores, _VIDEO_BATCH_SECONDS).seconds_left

    def _caption_seconds(self, runner: TaskRunner) -> float:
        pending = runner.pending_videos(runner.spec.items, with_expected=False)
        read = _reader_of(runner, pending)
        batch_size = max(captioner.batch_size for captioner in runner.needs.captioners)
        return self._measure(list(pending), read, batch_size, _VIDEO_BATCH_SECONDS).seconds_left

    def _text_seconds(self, runner: TaskRunner, predictor: DualEncoderPredictor) -> float:
        if runner.spec.task.kind == "qa":
            return self._answer_seconds(runner, predictor)
        texts = predictor.model.missing_texts(predictor.texts(runner.spec.items))
        rate = self._measure(texts, predictor.encode_texts, _FIRST_TEXT_BATCH, _TEXT_BATCH_SECONDS)
        return rate.seconds_left

    def _answer_seconds(self, runner: TaskRunner, predictor: DualEncoderPredictor) -> float:
        """Estimate open QA's texts. Nothing of this is kept, so all of it is still to do."""
        prompts = list(predictor.unanswered(runner.spec.items))
        if not prompts:
            return 0.0
        self._executor.run(predictor.model.load_text_tower())
        tower = predictor.model.text_tower
        answers = runner.spec.answers
        # A padded tower takes too long over all of a question's answers.
        is_packed = isinstance(tower, PackedTextEncoder)
        tried_answers = answers if is_packed else answers[: tower.batch_size]
        stand_in_items = _ready_items(runner, [])[:1]

        def answer(batch: Sequence[str]) -> Work[None]:
            yield WORKING
            for answer_vectors in tower.embed_answers(batch, tried_answers):
                if stand_in_items:
                    predictor.rank_answers(stand_in_items, answer_vectors)

        rate = self._measure(prompts, answer, 1, _TEXT_BATCH_SECONDS)
        return rate.seconds_per_unit * len(prompts) * len(answers) / len(tried_answers)

    def _scoring_seconds(self, runner: TaskRunner) -> float:
        """Estimate predicting and scoring, as a fixed cost and a cost for each item."""
        items = _ready_items(runner, list(runner.working_predictors().values()))
        if not items:
            return 0.0
        cold = self._executor.run(runner.rehearse_scoring(items)).seconds
        warm = self._executor.run(runner.rehearse_scoring(items)).seconds
        repeated = self._executor.run(runner.rehearse_scoring(items * _REHEARSAL_REPEATS)).seconds
        sample_seconds = max(repeated - warm, 0) / (_REHEARSAL_REPEATS - 1)
        if runner.needs.captioners:  # METEOR's work on a caption is done once, and then kept
            sample_seconds += max(cold - warm, 0)
        other_items = len(runner.spec.items) - len(items)
        return warm + sample_seconds / len(items) * other_items

    def _measure(
        self,
        units: Sequence[str],
        do_batch: Callable[[Sequence[str]], Work[None]],
        batch_size: int,
        enough_seconds: float,
    ) -> _MeasuredRate:
        """Do the first units, in batches that double until one is long enough to give a rate."""
        done = 0
        seconds = 0.0
        seconds_per_unit = 0.0
        while done < len(units) and seconds < enough_seconds:
            batch = units[done : done + batch_size]
            seconds = self._executor.run(do_batch(batch)).seconds
            seconds_per_unit = seconds / len(batch)
            done += len(batch)
            batch_size *= 2
        return _MeasuredRate(seconds_per_unit, seconds_per_unit * (len(units) - done))


def _reader_of(runner: TaskRunner, pending: PendingVideos) -> Callable[[Sequence[str]], Work[None]]:
    """Return a function that reads some of the pending videos."""
    return lambda paths: runner.videos.read({path: pending[path] for path in paths})


def _ready_items(runner: TaskRunner, predictors: Sequence[Predictor]) -> list[TaskItem]:
    """Return those of a task's first items that are read, and are ready for these predictors."""
    spec = runner.spec
    items = [item for item in spec.items[:_REHEARSED_ITEMS] if spec.is_answerable(item)]
    pending = runner.pending_videos(items, with_expected=False)
    ready = []
    for item in items:
        path = spec.path(item)
        is_read = path not in pending and path not in runner.videos.failed_videos
        if is_read and all(predictor.is_ready(item) for predictor in predictors):
            ready.append(item)
    return ready
