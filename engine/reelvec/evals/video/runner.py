"""Take rows through their items."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING

from reelvec.errors import ReelvecError, StoreError
from reelvec.evals.video import metrics
from reelvec.evals.video.bank import Bank
from reelvec.evals.video.clock import Clock
from reelvec.evals.video.faults import on_model_fault
from reelvec.evals.video.metrics import Prediction, Scores
from reelvec.evals.video.predict import Made, Predictor
from reelvec.evals.video.row import Row, Setting
from reelvec.evals.video.tasks import TaskItem
from reelvec.io.cache import ResultCache
from reelvec.progress import Progress

if TYPE_CHECKING:
    from reelvec.evals.video.caption_metrics import CaptionJudge


class Runner:
    def __init__(
        self, bank: Bank, clock: Clock, memo: ResultCache, progress: Progress, stack: ExitStack
    ) -> None:
        self._memo = memo
        self.bank, self.clock, self.progress, self._stack = bank, clock, progress, stack
        self._wanted_by: dict[str, list[Row]] = defaultdict(list)

    def look_ahead(self, rows: Sequence[Row]) -> None:
        """From here on, a video is read for all of these rows at once."""
        for row in rows:
            for path in row.paths(row.items):
                self._wanted_by[path].append(row)

    def due(self, row: Row, items: Sequence[TaskItem]) -> dict[str, Sequence[Row]]:
        """Return the videos that must still be read, and the rows that want each."""
        wants = {path: [row, *self._wanted_by.get(path, ())] for path in row.paths(items)}
        return {path: rows for path, rows in wants.items() if self.bank.is_due(path, rows)}

    def predictors(self, row: Row) -> list[Predictor]:
        self._drop_broken(row)
        return [Predictor(row, name, self.bank, self.clock, self.progress) for name in row.encoders]

    def count_done(self, row: Row, most: int) -> int:
        """Count the row's next items that need no encoding, up to `most`."""
        predictors = [] if row.task.kind == "recognition" else self.predictors(row)
        items = row.items[row.taken : row.taken + most]
        for count, item in enumerate(items):
            if self.due(row, [item]) or not all(each.is_ready(item) for each in predictors):
                return count
        return len(items)

    def advance(self, row: Row, count: int) -> None:
        """Score `count` more items. If time runs out or a model fails, the results stay."""
        start = self.clock.worked - self.bank.captioning_seconds
        try:
            with self.recording_faults(row):
                self._advance(row, min(row.taken + count, len(row.items)))
        finally:
            row.seconds += self.clock.worked - self.bank.captioning_seconds - start

    @contextmanager
    def recording_faults(self, row: Row) -> Iterator[None]:
        """A row's fault is its own, unless it is the store's."""
        try:
            yield
        except StoreError:
            raise
        except ReelvecError as error:
            row.found.problem = str(error)
        self._drop_broken(row)

    def try_scoring(self, row: Row, items: Sequence[TaskItem]) -> None:
        """Do the work of scoring items that need no encoding, and keep nothing."""
        for made in self._predict(row, items).values():
            self._score(row, made)

    def _advance(self, row: Row, stop: int) -> None:
        if due := self.due(row, row.items[row.taken : stop]):
            with self.progress.stage(row.task.name, len(due), "videos") as advance:
                self.bank.fill(due, advance)
        # Each new video changes the gallery, and so the rank of every earlier query.
        first = 0 if row.task.kind == "retrieval" else row.taken
        items = [item for item in row.items[first:stop] if row.path(item) not in self.bank.failed]
        made = self._predict(row, items) if items else {}
        scoring = self.clock.worked
        scored = {
            setting: self._score(row, (row.made.get(setting, []) if first else []) + new)
            for setting, new in made.items()
        }
        row.scoring_seconds = self.clock.worked - scoring
        for setting, (scores, predictions) in scored.items():
            row.scores[setting], row.made[setting] = scores, predictions
        row.taken = stop

    def _drop_broken(self, row: Row) -> None:
        for name, model in [*row.encoders.items(), *row.captioners.items()]:
            if model in self.bank.broken:
                row.drop(name, self.bank.broken[model])

    def _predict(self, row: Row, items: Sequence[TaskItem]) -> Made:
        self._drop_broken(row)
        made = {
            Setting(name, sampling.frames): [
                Prediction(item, self.bank.caption(captioner, row.path(item), sampling))
                for item in items
            ]
            for name, captioner in row.captioners.items()
            for sampling in row.samplings
        }
        for predictor in self.predictors(row):
            with on_model_fault(partial(row.drop, predictor.model)):
                _ = predictor.encoder.frame_gflops  # now, within the budget
                made |= predictor.predict(items)
            self._memo.commit()
        return made

    def _score(self, row: Row, made: list[Prediction]) -> tuple[Scores, list[Prediction]]:
        if row.task.kind == "caption":
            return self._judge.score(made)
        return metrics.score(row.task.kind, made, len(row.found.split.answers)), made

    @cached_property
    def _judge(self) -> "CaptionJudge":
        try:
            from reelvec.evals.video.caption_metrics import CaptionJudge
        except ImportError as error:
            cause = "caption metrics need pycocoevalcap, from the cpu extra or the gpu extra"
            raise ReelvecError(f"{cause}; the captions are kept") from error
        with self.clock.loading():
            return self._stack.enter_context(closing(CaptionJudge(self._memo)))
