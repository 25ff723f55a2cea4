"""The predictions of each kind of task, from stored frame vectors. Scores are never held whole."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reelvec.evals.video import options
from reelvec.evals.video.bank import Bank
from reelvec.evals.video.clock import Clock
from reelvec.evals.video.metrics import Prediction
from reelvec.evals.video.row import Row, Setting
from reelvec.evals.video.tasks import TaskItem
from reelvec.media.sampling import Sampling
from reelvec.models.names import digest_of
from reelvec.progress import Progress
from reelvec.runtimes.prompts import label_words
from reelvec_kernels import open_scorer, pool_videos, unit_length

Made = dict[Setting, list[Prediction]]
Best = list[tuple[int, float]]  # rows and their scores, best first
_TIE = 1e-7  # equal vectors' products can differ by this much in fp32
_VIDEOS_PER_CALL, _SCORES_PER_CALL = 512, 1 << 22


class Predictor:
    """One model on one row, at each of its frame counts and options."""

    def __init__(self, row: Row, model: str, bank: Bank, clock: Clock, progress: Progress) -> None:
        self.model, self.encoder = model, row.encoders[model]
        self._row, self._bank, self._clock, self._progress = row, bank, clock, progress
        self._settings = {
            Setting(model, sampling.frames, option): sampling
            for sampling in row.samplings
            for option in row.options
        }
        self._answers_key = digest_of(list(row.found.split.answers))

    def predict(self, items: Sequence[TaskItem]) -> Made:
        kind = self._row.task.kind
        if kind == "qa":
            return self._answer(items)
        self.encoder.text_vectors(self.encoder.missing_texts(self.texts(items)), self._progress)
        way = {"recognition": self._recognise, "retrieval": self._retrieve, "choice": self._choose}
        return {
            s: list(way[kind](items, sampling, s.option)) for s, sampling in self._settings.items()
        }

    def texts(self, items: Sequence[TaskItem]) -> list[str]:
        """Return the texts whose vectors are needed and kept."""
        task = self._row.task
        if task.kind == "recognition":
            return [t for o in self._row.options for texts in self._class_texts(o) for t in texts]
        if task.kind == "retrieval":
            return [item.text for item in items]
        return [task.fill(item.text, choice) for item in items for choice in item.choices]

    def is_ready(self, item: TaskItem) -> bool:
        if self._row.task.kind == "qa":
            return not self.open_questions([item])
        return not self.encoder.missing_texts(self.texts([item]))

    def open_questions(self, items: Sequence[TaskItem]) -> dict[str, list[TaskItem]]:
        """Return the items that are not answered yet, by the text that leads up to their answer."""
        groups: dict[str, list[TaskItem]] = {}
        for item in filter(self._row.is_answerable, items):
            if not all(self._recall(item, setting) for setting in self._settings):
                groups.setdefault(self._row.task.fill(item.text, ""), []).append(item)
        return groups

    def rank_answers(self, items: Sequence[TaskItem], texts: Any) -> dict[Setting, list[Best]]:
        settings = self._settings.items()
        return {s: self._rank(items, sampling, s.option, texts, 2) for s, sampling in settings}

    def _recognise(
        self, items: Sequence[TaskItem], sampling: Sampling, option: str | None
    ) -> Iterator[Prediction]:
        row, names = self._row, self._row.found.split.answers
        classes = unit_length(
            np.array([self._vectors(t).mean(0) for t in self._class_texts(option)])
        )
        for start in range(0, len(items), _VIDEOS_PER_CALL):
            batch = items[start : start + _VIDEOS_PER_CALL]
            for item, best in zip(
                batch, self._rank(batch, sampling, option, classes, 6), strict=True
            ):
                yield _judged(item, names, row.answer_rows[item.answer], best)

    def _choose(
        self, items: Sequence[TaskItem], sampling: Sampling, option: str | None
    ) -> Iterator[Prediction]:
        for item in items:
            choices = list(dict.fromkeys(item.choices))
            texts = self._vectors([self._row.task.fill(item.text, choice) for choice in choices])
            [best] = self._rank([item], sampling, option, texts, 6)
            yield _judged(item, choices, choices.index(item.answer), best)

    def _answer(self, items: Sequence[TaskItem]) -> Made:
        row, groups = self._row, self.open_questions(items)
        answers, leads = row.found.split.answers, sorted(groups, key=len)
        vectors = self.encoder.answer_vectors(leads, answers, self._progress)
        for lead, texts in zip(leads, vectors, strict=True):
            for setting, ranked in self.rank_answers(groups[lead], texts).items():
                for item, best in zip(groups[lead], ranked, strict=True):
                    self.encoder.memo.put(best, *self._key(item, setting))
        return {
            setting: [
                _judged(item, answers, row.answer_rows[item.answer], self._recall(item, setting))
                if row.is_answerable(item)
                else Prediction(item, None)
                for item in items
            ]
            for setting in self._settings
        }

    def _retrieve(
        self, items: Sequence[TaskItem], sampling: Sampling, option: str | None
    ) -> Iterator[Prediction]:
        """A video that scores as well as the right one ranks above it."""
        gallery = {item.video: item for item in items}
        names, columns = list(gallery), {video: at for at, video in enumerate(gallery)}
        if option == "query-pool":
            videos = [self._frames([item], sampling)[0] for item in gallery.values()]
        else:
            unit = option == "frame-norm"
            videos = [
                pool_videos(*self._frames([item], sampling), normalise_frames=unit)[0]
                for item in gallery.values()
            ]
        step = max(1, _SCORES_PER_CALL // len(gallery))
        batches = [items[start : start + step] for start in range(0, len(items), step)]

        def scores_of(batch: Sequence[TaskItem]) -> NDArray[np.float64]:
            self._clock.check()
            texts = self._vectors([item.text for item in batch])
            if option == "query-pool":
                return np.array([options.query_pooled(v, texts) for v in videos], np.float64).T
            return texts @ np.array(videos, np.float64).T

        if option == "dual-softmax":
            totals = sum(options.softmax_weights(scores_of(b)).sum(axis=0) for b in batches)
        for batch in batches:
            scores = scores_of(batch)
            if option == "dual-softmax":
                scores *= options.softmax_weights(scores) / totals
            own = scores[np.arange(len(batch)), [columns[item.video] for item in batch]]
            ranks = (scores >= (own - 1e-9 * np.abs(own))[:, None]).sum(axis=1).tolist()
            for item, first, rank in zip(batch, scores.argmax(axis=1), ranks, strict=True):
                yield Prediction(item, names[first], rank, rank)

    def _rank(
        self, items: Sequence[TaskItem], sampling: Sampling, option: str | None, texts: Any, k: int
    ) -> list[Best]:
        frames, offsets = self._frames(items, sampling)
        if option == "query-pool":
            texts = texts if isinstance(texts, np.ndarray) else texts.cpu().numpy()
            every = np.array([options.query_pooled(v, texts) for v in np.split(frames, len(items))])
            rows = np.argsort(-every, axis=1, kind="stable")[:, :k]
            scores = np.take_along_axis(every, rows, axis=1)
        else:
            gpu = self.encoder.encoder.plan.scoring_gpu
            scores, rows = open_scorer(texts, k, gpu, option == "frame-norm")(frames, offsets)
        return list(map(list, map(zip, rows.tolist(), scores.tolist())))

    def _frames(
        self, items: Sequence[TaskItem], sampling: Sampling
    ) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        self._clock.check()
        videos = [self._bank.frames(self.encoder, self._row.path(item), sampling) for item in items]
        return np.concatenate(videos, dtype=np.float32), np.arange(len(items) + 1) * sampling.frames

    def _class_texts(self, option: str | None) -> list[list[str]]:
        texts = []
        for name in self._row.found.split.answers:
            words = label_words(name)
            more = [form.format(words) for form in options.ENSEMBLE] if option == "ensemble" else []
            more += self._row.descriptions[name] if option == "descriptions" else []
            texts.append([self._row.task.fill("", words), *more])
        return texts

    def _vectors(self, texts: Sequence[str]) -> NDArray[np.float32]:
        return self.encoder.text_vectors(texts, self._progress)

    def _recall(self, item: TaskItem, setting: Setting) -> Best:
        seen = self._bank.has_seen(self._row.path(item))
        return (seen and self.encoder.memo.get(*self._key(item, setting))) or []

    def _key(self, item: TaskItem, setting: Setting) -> tuple[object, ...]:
        question = self._row.task.fill(item.text, ""), self._answers_key
        video = self._bank.digest(self._row.path(item)), self._settings[setting]
        return "answer", self.encoder.key, *question, *video, setting.option


def _judged(item: TaskItem, names: Sequence[str], right: int, best: Best) -> Prediction:
    """The last of a list that was cut short only tells whether it ties with the one before."""
    scores, (first, top) = dict(best), best[0]
    own = scores.get(right, best[-1][1])
    rank = sum(score >= own - _TIE for score in scores.values())
    is_known = right in scores and (rank < len(best) or len(best) == len(names))
    return Prediction(item, names[first], rank if is_known else None, top - own)
