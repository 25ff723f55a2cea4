"""One model's predictions for a task's items, made from what the `VideoCache` has kept.

There is a predictor for each kind of model, and a task's runner needs only what `Predictor` lists.
A dual encoder predicts by comparing a video's pooled frame vectors with the vectors of texts.
It works in batches, so a large task's scores are never held whole.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from reelvec.evals.video.metrics import Prediction
from reelvec.evals.video.models import WORKING, OpenModel, SuiteModel, Work
from reelvec.evals.video.suite import TaskSpec
from reelvec.evals.video.tasks import TaskItem
from reelvec.evals.video.video_cache import VideoCache
from reelvec.io.cache import ResultCache
from reelvec.media.sampling import Sampling
from reelvec.models.names import digest_of
from reelvec.progress import Progress
from reelvec.runtimes.captioner import Captioner
from reelvec.runtimes.encoder import open_scorer
from reelvec.runtimes.prompts import label_words
from reelvec_kernels import pool_videos, unit_length

_VIDEOS_PER_BATCH = 512
_SCORES_PER_BATCH = 1 << 22
# A ranking holds one candidate more than is scored, which shows whether the last place is a tie.
_TOP_5_RANKING = 6
_TOP_1_RANKING = 2
_TIE_TOLERANCE = 1e-7  # equal vectors' products can differ by this much in fp32
_RETRIEVAL_TIE_TOLERANCE = 1e-9  # relative, in fp64

_QUERY_POOL_TEMPERATURE = 0.1
_DUAL_SOFTMAX_TEMPERATURE = 0.01
_LEAST_LENGTH = 1e-12  # a lone label is its own mean, and has no direction left
_ENSEMBLE_PROMPTS = (
    "{}",
    "a video of {}",
    "a photo of {}",
    "someone is {}",
    "people doing {}",
    "a frame from a clip about {}",
    "a home video showing {}",
)


class ModelVariant(NamedTuple):
    """One model at one frame count, with one option or none. It is one line of a report."""

    model: str  # its label
    frames: int
    option: str | None = None


Predictions = dict[ModelVariant, list[Prediction]]
_Ranking = list[tuple[int, float]]  # the best candidates' indices and scores, the best first


class Predictor(Protocol):
    """Makes one model's predictions for one task, in each of the task's variants."""

    @property
    def model(self) -> OpenModel: ...

    @property
    def frame_gflops(self) -> float | None:
        """The cost of one frame, if it is known. It is counted by the first `predict`."""

    def is_ready(self, item: TaskItem) -> bool:
        """Say whether the model has no more to compute for an item, once its video is read."""

    def predict(self, items: Sequence[TaskItem]) -> Work[Predictions]:
        """Return a prediction for each item, whose video must have been read."""


class CaptionPredictor:
    """A captioner's predictions, which are the captions that were written as videos were read."""

    frame_gflops = None

    def __init__(self, spec: TaskSpec, label: str, model: Captioner, videos: VideoCache) -> None:
        self.model = model
        self._spec = spec
        self._label = label
        self._videos = videos

    def is_ready(self, item: TaskItem) -> bool:
        return True

    def predict(self, items: Sequence[TaskItem]) -> Work[Predictions]:
        yield from ()  # nothing here is slow
        predictions = {}
        for sampling in self._spec.samplings:
            predictions[ModelVariant(self._label, sampling.frames)] = [
                Prediction(item, self._videos.caption(self.model, self._spec.path(item), sampling))
                for item in items
            ]
        return predictions


class DualEncoderPredictor:
    """A dual encoder's predictions for recognition, multiple choice, open QA or retrieval.

    Text vectors are kept, except in open QA, where each question has one for every answer. There,
    each item's best answers are kept instead.
    """

    def __init__(
        self,
        spec: TaskSpec,
        label: str,
        model: SuiteModel,
        videos: VideoCache,
        cache: ResultCache,
        progress: Progress,
    ) -> None:
        self.model = model
        self.frame_gflops: float | None = None
        self._spec = spec
        self._videos = videos
        self._cache = cache
        self._progress = progress
        self._vocabulary_key = digest_of(list(spec.answers))
        self._samplings: dict[ModelVariant, Sampling] = {}
        for sampling in spec.samplings:
            for option in spec.options:
                self._samplings[ModelVariant(label, sampling.frames, option)] = sampling

    def is_ready(self, item: TaskItem) -> bool:
        if self._spec.task.kind == "qa":
            return not self.unanswered([item])
        return not self.model.missing_texts(self.texts([item]))

    def predict(self, items: Sequence[TaskItem]) -> Work[Predictions]:
        # Counted now and not for the report, so that it falls within the budget.
        self.frame_gflops = yield from self.model.count_frame_gflops()
        yield WORKING
        kind = self._spec.task.kind
        if kind == "qa":
            yield from self._rank_unanswered(items)
        else:
            yield from self.encode_texts(self.texts(items))
        self._cache.commit()

        predictions = {}
        for variant in self._samplings:
            if kind == "recognition":
                predictions[variant] = yield from self._recognise(items, variant)
            elif kind == "choice":
                predictions[variant] = yield from self._choose(items, variant)
            elif kind == "retrieval":
                predictions[variant] = yield from self._retrieve(items, variant)
            else:
                predictions[variant] = [self._kept_answer(item, variant) for item in items]
        return predictions

    def texts(self, items: Sequence[TaskItem]) -> list[str]:
        """Return the texts whose vectors are needed and kept for these items."""
        task = self._spec.task
        if task.kind == "retrieval":
            return [item.text for item in items]
        texts = []
        if task.kind == "recognition":
            for option in self._spec.options:
                for name in self._spec.answers:
                    texts += self._class_texts(name, option)
        else:
            for item in items:
                texts += [task.fill(item.text, choice) for choice in item.choices]
        return texts

    def encode_texts(self, texts: Sequence[str]) -> Work[None]:
        return self.model.encode_texts(texts, self._progress)

    # Recognition and multiple choice

    def _recognise(
        self, items: Sequence[TaskItem], variant: ModelVariant
    ) -> Work[list[Prediction]]:
        classes = self._spec.answers
        class_means = [
            self.model.text_vectors(self._class_texts(name, variant.option)).mean(axis=0)
            for name in classes
        ]
        class_vectors = unit_length(np.array(class_means))
        predictions = []
        for start in range(0, len(items), _VIDEOS_PER_BATCH):
            yield WORKING
            batch = items[start : start + _VIDEOS_PER_BATCH]
            rankings = self._rank(batch, variant, class_vectors, _TOP_5_RANKING)
            for item, ranking in zip(batch, rankings, strict=True):
                right_index = self._spec.answer_indices[item.answer]
                predictions.append(_to_prediction(item, classes, right_index, ranking))
        return predictions

    def _class_texts(self, name: str, option: str | None) -> list[str]:
        """Return the texts whose mean vector stands for a class."""
        words = label_words(name)
        texts = [self._spec.task.fill("", words)]
        if option == "ensemble":
            texts += [prompt.format(words) for prompt in _ENSEMBLE_PROMPTS]
        elif option == "descriptions":
            texts += self._spec.descriptions[name]
        return texts

    def _choose(self, items: Sequence[TaskItem], variant: ModelVariant) -> Work[list[Prediction]]:
        predictions = []
        for item in items:
            yield WORKING
            choices = list(dict.fromkeys(item.choices))
            texts = [self._spec.task.fill(item.text, choice) for choice in choices]
            [ranking] = self._rank([item], variant, self.model.text_vectors(texts), _TOP_5_RANKING)
            predictions.append(_to_prediction(item, choices, choices.index(item.answer), ranking))
        return predictions

    # Open QA

    def unanswered(self, items: Sequence[TaskItem]) -> dict[str, list[TaskItem]]:
        """Return the answerable items with no kept answer, by the prompt before their answer."""
        by_prompt = defaultdict(list)
        for item in filter(self._spec.is_answerable, items):
            if not all(self._kept_ranking(item, variant) for variant in self._samplings):
                by_prompt[self._question_prompt(item)].append(item)
        return by_prompt

    def rank_answers(
        self, items: Sequence[TaskItem], answer_vectors: Any
    ) -> dict[ModelVariant, list[_Ranking]]:
        """Rank one question's answers for each of the items that ask it."""
        return {
            variant: self._rank(items, variant, answer_vectors, _TOP_1_RANKING)
            for variant in self._samplings
        }

    def _rank_unanswered(self, items: Sequence[TaskItem]) -> Work[None]:
        """Rank and keep the answers that are not kept yet. A repeated question is encoded once."""
        by_prompt = self.unanswered(items)

        def keep_rankings(prompt: str, answer_vectors: Any) -> None:
            its_items = by_prompt[prompt]
            for variant, rankings in self.rank_answers(its_items, answer_vectors).items():
                for item, ranking in zip(its_items, rankings, strict=True):
                    self._cache.put(ranking, *self._answer_key(item, variant))

        prompts = sorted(by_prompt, key=len)
        answers = self._spec.answers
        yield from self.model.encode_answers(prompts, answers, keep_rankings, self._progress)

    def _kept_answer(self, item: TaskItem, variant: ModelVariant) -> Prediction:
        if not self._spec.is_answerable(item):
            return Prediction(item, None)
        right_index = self._spec.answer_indices[item.answer]
        ranking = self._kept_ranking(item, variant)
        return _to_prediction(item, self._spec.answers, right_index, ranking)

    def _kept_ranking(self, item: TaskItem, variant: ModelVariant) -> _Ranking:
        if self._videos.content_key(self._spec.path(item)) is None:
            return []
        return self._cache.get(*self._answer_key(item, variant)) or []

    def _answer_key(self, item: TaskItem, variant: ModelVariant) -> tuple[object, ...]:
        return (
            "answer",
            self.model.cache_key,
            self._question_prompt(item),
            self._vocabulary_key,
            self._videos.content_key(self._spec.path(item)),
            self._samplings[variant],
            variant.option,
        )

    def _question_prompt(self, item: TaskItem) -> str:
        return self._spec.task.fill(item.text, "")

    # Retrieval

    def _retrieve(self, items: Sequence[TaskItem], variant: ModelVariant) -> Work[list[Prediction]]:
        """Rank the gallery, which is the videos of these items, for each item's query."""
        item_of_video = {item.video: item for item in items}
        columns = {video: column for column, video in enumerate(item_of_video)}
        gallery = yield from self._gallery(list(item_of_video.values()), variant)
        batch_size = max(1, _SCORES_PER_BATCH // len(gallery))
        batches = [items[start : start + batch_size] for start in range(0, len(items), batch_size)]

        # Dual softmax multiplies each score by its share of its video's weights over all queries.
        weight_totals = np.zeros(len(gallery))
        if variant.option == "dual-softmax":
            for batch in batches:
                yield WORKING
                weight_totals += _softmax_weights(self._scores(batch, gallery)).sum(axis=0)

        predictions = []
        for batch in batches:
            yield WORKING
            scores = self._scores(batch, gallery)
            if variant.option == "dual-softmax":
                scores *= _softmax_weights(scores) / weight_totals
            predictions += _retrieval_predictions(batch, scores, columns)
        return predictions

    def _gallery(
        self, items: Sequence[TaskItem], variant: ModelVariant
    ) -> Work[NDArray[np.floating[Any]]]:
        """Return the videos' vectors [videos, D], or for `query-pool` [videos, frames, D]."""
        videos = []
        for item in items:
            yield WORKING
            frames, offsets = self._frames([item], variant)
            if variant.option == "query-pool":
                videos.append(frames)
            else:
                normalise_frames = variant.option == "frame-norm"
                videos.extend(pool_videos(frames, offsets, normalise_frames=normalise_frames))
        return np.array(videos, np.float32 if variant.option == "query-pool" else np.float64)

    def _scores(self, items: Sequence[TaskItem], gallery: NDArray[Any]) -> NDArray[np.float64]:
        """Return the cosines [queries, videos]."""
        queries = self.model.text_vectors([item.text for item in items])
        is_pooled = gallery.ndim == 2
        if is_pooled:
            return np.asarray(queries @ gallery.T)
        return np.array([_query_pooled(frames, queries) for frames in gallery], np.float64).T

    # What the kinds of task share

    def _rank(
        self, items: Sequence[TaskItem], variant: ModelVariant, text_vectors: Any, count: int
    ) -> list[_Ranking]:
        """Return the `count` best texts for each item's video. `text_vectors` may be on a GPU."""
        frames, offsets = self._frames(items, variant)
        if variant.option == "centred":
            text_vectors = _centred(text_vectors)
        if variant.option == "query-pool":
            if not isinstance(text_vectors, np.ndarray):
                text_vectors = text_vectors.cpu().numpy()
            videos = np.split(frames, len(items))
            all_scores = np.array([_query_pooled(video, text_vectors) for video in videos])
            indices = np.argsort(-all_scores, axis=1, kind="stable")[:, :count]
            scores = np.take_along_axis(all_scores, indices, axis=1)
        else:
            gpu = self.model.encoder.plan.scoring_gpu
            scorer = open_scorer(text_vectors, count, gpu, variant.option == "frame-norm")
            scores, indices = scorer(frames, offsets)
        return [
            list(zip(its_indices, its_scores, strict=True))
            for its_indices, its_scores in zip(indices.tolist(), scores.tolist(), strict=True)
        ]

    def _frames(
        self, items: Sequence[TaskItem], variant: ModelVariant
    ) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """Return the raw frame vectors of the items' videos, and the offsets between videos."""
        sampling = self._samplings[variant]
        paths = [self._spec.path(item) for item in items]
        videos = [self._videos.frame_vectors(self.model, path, sampling) for path in paths]
        offsets = np.arange(len(items) + 1) * sampling.frames
        return np.concatenate(videos, dtype=np.float32), offsets


def _to_prediction(
    item: TaskItem, candidates: Sequence[str], right_index: int, ranking: _Ranking
) -> Prediction:
    """Turn a ranking into a prediction. A candidate that ties with the right one ranks above it."""
    best_index, best_score = ranking[0]
    scores = dict(ranking)
    right_score = scores.get(right_index, min(scores.values()))
    rank = sum(score >= right_score - _TIE_TOLERANCE for score in scores.values())
    # In the last place of a ranking that was cut short, more candidates may tie with it.
    is_whole_ranking = len(ranking) == len(candidates)
    is_rank_known = right_index in scores and (is_whole_ranking or rank < len(ranking))
    return Prediction(
        item,
        value=candidates[best_index],
        rank=rank if is_rank_known else None,
        loss=best_score - right_score,
    )


def _retrieval_predictions(
    items: Sequence[TaskItem], scores: NDArray[np.float64], columns: dict[str, int]
) -> list[Prediction]:
    """Turn scores [queries, videos] into predictions. A tie ranks above the right video."""
    videos = list(columns)
    right_columns = [columns[item.video] for item in items]
    right_scores = scores[np.arange(len(items)), right_columns]
    tie_scores = right_scores - _RETRIEVAL_TIE_TOLERANCE * np.abs(right_scores)
    ranks = (scores >= tie_scores[:, None]).sum(axis=1).tolist()
    return [
        Prediction(item, videos[best_column], rank, loss=rank)
        for item, best_column, rank in zip(items, scores.argmax(axis=1), ranks, strict=True)
    ]


def _centred(texts: Any) -> Any:
    """Return vectors [N, D] less their mean, at unit length. They are an array or a tensor."""
    offsets = texts - texts.mean(0)
    lengths = (offsets * offsets).sum(1) ** 0.5
    return offsets / lengths.clip(min=_LEAST_LENGTH)[:, None]


def _query_pooled(frames: NDArray[np.float32], texts: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return one video's cosine to each text, with its frames weighted by their likeness to it."""
    frames = unit_length(frames)
    likeness = texts @ frames.T  # [texts, frames]
    weights = np.exp(likeness / _QUERY_POOL_TEMPERATURE)
    # The length of each weighted sum of frames, without making the [texts, D] sums themselves.
    lengths = np.sqrt((weights @ (frames @ frames.T) * weights).sum(axis=1))
    return np.asarray((weights * likeness).sum(axis=1) / lengths)


def _softmax_weights(scores: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.exp(scores / _DUAL_SOFTMAX_TEMPERATURE)
