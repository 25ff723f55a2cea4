"""The scores of captions: BLEU, METEOR and CIDEr, through pycocoevalcap.

Its tokenizer and its METEOR need Java. Without Java, METEOR is left out and a simpler tokenizer
stands in. The chance baseline gives each video a caption of another, and the majority baseline
gives every video the most frequent caption.
"""

import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocoevalcap.bleu.bleu_scorer import BleuScorer
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.tokenizer import ptbtokenizer

from reelvec.errors import ReelvecError
from reelvec.evals.statistics import MIN_BOOTSTRAP_VIDEOS, AdditiveMetric, Interval, bootstrap
from reelvec.evals.video.metrics import Prediction, Scores
from reelvec.io.cache import ResultCache

_References = tuple[str, ...]  # one video's reference captions, tokenized
_BLEU_METRICS = ("bleu1", "bleu2", "bleu3", "bleu4", "b4")  # the last is the mean of the others
_MAX_CIDER = 10
_NO_JAVA_NOTE = "METEOR is missing, since it needs Java; BLEU and CIDEr use a simpler tokenizer"
_CONTRACTION = re.compile(
    r"(?<=\w)(n't|'(?:s|m|d|re|ve|ll))\b|(?<=\bcan)(not)\b|(?<=\b[gw][oa]n)(na)\b"
)
_TOKEN = re.compile(r"'(?:s|m|d|re|ve|ll)\b|\w+(?:(?:[-/'&]|(?<=\d)[.,:](?=\d))\w+)*|[$%&+/=#*@]")


class _CorpusScores(NamedTuple):
    """The metrics of a set of captions, and each caption's part in them, for the intervals."""

    metrics: dict[str, float]  # of all the captions together
    bleu_counts: NDArray[np.float64]  # [captions, 10], as `_bleu_from_counts` takes them
    by_caption: dict[str, NDArray[np.float64]]  # each caption's METEOR and CIDEr


class CaptionScorer:
    """Scores captions. It keeps METEOR's Java process from one call to the next."""

    def __init__(self, cache: ResultCache) -> None:
        self._java = shutil.which("java")
        self._meteor = _CachedMeteor(cache) if self._java else None
        self._tokenized: dict[str, str] = {}  # by the text

    def close(self) -> None:
        if self._meteor:
            self._meteor.close()

    def score(self, predictions: Sequence[Prediction]) -> tuple[Scores, list[Prediction]]:
        """Return the scores, and the predictions with a loss that is the negative of CIDEr."""
        texts = [prediction.value or "" for prediction in predictions]
        items = [prediction.item for prediction in predictions]
        self._tokenize([*texts, *(text for item in items for text in item.choices)])
        captions = [self._tokenized[text] for text in texts]
        references = [tuple(map(self._tokenized.__getitem__, item.choices)) for item in items]
        recordings = [item.recording for item in items]

        corpus = self._score_corpus(captions, references)
        scores = Scores(
            kind="caption",
            headline=AdditiveMetric(recordings, corpus.bleu_counts, _b4_from_counts),
            metrics=corpus.metrics,
            intervals=_intervals(corpus, recordings),
            chance=self._chance_baseline(references),
            majority=self._majority_baseline(references),
            notes=[] if self._java else [_NO_JAVA_NOTE],
        )
        ciders = corpus.by_caption["cider"].tolist()
        with_losses = [
            replace(prediction, loss=-cider)
            for prediction, cider in zip(predictions, ciders, strict=True)
        ]
        return scores, with_losses

    def _chance_baseline(self, references: list[_References]) -> dict[str, float]:
        if len(references) < 2:
            return {}
        next_videos_references = references[1:] + references[:1]
        captions = [texts[0] for texts in next_videos_references]
        return self._score_corpus(captions, references).metrics

    def _majority_baseline(self, references: list[_References]) -> dict[str, float]:
        if len(references) < MIN_BOOTSTRAP_VIDEOS:  # it would simply be one video's own caption
            return {}
        video_counts: Counter[str] = Counter()
        for texts in references:
            video_counts.update(sorted(set(texts)))  # sorted, so that ties break alike in every run
        [(most_frequent, _)] = video_counts.most_common(1)
        return self._score_corpus([most_frequent] * len(references), references).metrics

    def _score_corpus(self, captions: list[str], references: list[_References]) -> _CorpusScores:
        metrics, bleu_counts = _bleu(captions, references)
        by_caption = {}
        # pycocoevalcap takes a list of texts for each video, by an id.
        candidates = {number: [caption] for number, caption in enumerate(captions)}
        if self._meteor:
            metrics["meteor"], by_caption["meteor"] = self._meteor.score(candidates, references)
        listed_references = {number: list(texts) for number, texts in enumerate(references)}
        cider, by_caption["cider"] = Cider().compute_score(listed_references, candidates)
        metrics["cider"] = float(cider)
        return _CorpusScores(metrics, bleu_counts, by_caption)

    def _tokenize(self, texts: Iterable[str]) -> None:
        """Tokenize, in one call to Java, the texts that have not been met yet."""
        new_texts = [text for text in dict.fromkeys(texts) if text not in self._tokenized]
        if not new_texts:
            return
        # "|||" separates METEOR's fields, and any line break would shift the later captions.
        lines = [" ".join(text.replace("|", " ").split()) for text in new_texts]
        if self._java:
            tokenized = _tokenize_with_java(self._java, lines)
        else:
            tokenized = [_tokenize_simply(line) for line in lines]
        self._tokenized.update(zip(new_texts, tokenized, strict=True))


class _CachedMeteor:
    """pycocoevalcap's METEOR, with the costly statistics of each caption kept in the cache."""

    def __init__(self, cache: ResultCache) -> None:
        self._cache = cache
        self._meteor = Meteor()
        self._ask_for_statistics = self._meteor._stat
        self._meteor._stat = self._statistics
        with suppress(OSError):  # met again, and named, on the first real caption
            self._ask_for_statistics("a", ["a"])  # it answers once it has loaded its tables

    def close(self) -> None:
        self._meteor.meteor_p.kill()
        self._meteor.meteor_p.wait()

    def score(
        self, candidates: dict[int, list[str]], references: list[_References]
    ) -> tuple[float, NDArray[np.float64]]:
        """Return the corpus's score, and each caption's."""
        try:
            corpus, by_caption = self._meteor.compute_score(dict(enumerate(references)), candidates)
        except (OSError, ValueError) as error:
            self._meteor.lock.release()  # or its finaliser would wait for ever
            raise ReelvecError("METEOR's Java process failed; it needs 2 GB") from error
        return corpus, np.array(by_caption)

    def _statistics(self, caption: str, references: _References) -> str:
        statistics: str = self._cache.get("meteor", caption, references)
        if not statistics:
            statistics = self._ask_for_statistics(caption, references)
            self._cache.put(statistics, "meteor", caption, references)
        return statistics


def _intervals(corpus: _CorpusScores, recordings: Sequence[str]) -> dict[str, Interval]:
    """Return each metric's bootstrap interval, or its whole range if the videos are too few."""
    if len(set(recordings)) < MIN_BOOTSTRAP_VIDEOS:
        return {name: (0, _MAX_CIDER if name == "cider" else 1) for name in corpus.metrics}

    def resampled_bleu(indices: NDArray[np.int64]) -> NDArray[np.float64]:
        return _bleu_from_counts(corpus.bleu_counts[indices].sum(axis=0))

    lows, highs = bootstrap(resampled_bleu, recordings).tolist()
    intervals = dict(zip(_BLEU_METRICS, zip(lows, highs, strict=True), strict=True))
    for name, values in corpus.by_caption.items():
        intervals[name] = _interval_around(corpus.metrics[name], values, recordings)
    return intervals


def _interval_around(
    corpus_score: float, caption_scores: NDArray[np.float64], recordings: Sequence[str]
) -> Interval:
    """Return the interval of the captions' mean, moved onto the corpus's score, which is near."""
    bounds = bootstrap(lambda indices: caption_scores[indices].mean(), recordings)
    low, high = np.maximum(bounds + corpus_score - caption_scores.mean(), 0).tolist()
    return low, high


def _bleu(
    captions: list[str], references: list[_References]
) -> tuple[dict[str, float], NDArray[np.float64]]:
    """Return the corpus's BLEU metrics, and the counts of each caption that they come from."""
    scorer = BleuScorer(n=4)
    for caption, texts in zip(captions, references, strict=True):
        scorer += (caption, list(texts))
    values, _ = scorer.compute_score(option="closest", verbose=0)
    metrics = dict(zip(_BLEU_METRICS, [*values, sum(values) / 4], strict=True))
    counts = []
    for entry in scorer.ctest:
        reference_length = _closest_length(entry["reflen"], entry["testlen"])
        counts.append([*entry["correct"], *entry["guess"], entry["testlen"], reference_length])
    return metrics, np.array(counts, float)


def _closest_length(reference_lengths: list[int], caption_length: int) -> int:
    """Return the reference length that is nearest to a caption's. The shorter wins a tie."""
    return min(reference_lengths, key=lambda length: (abs(length - caption_length), length))


def _bleu_from_counts(counts: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return BLEU-1 to 4 and their mean, [..., 5], from counts [..., 10] summed over captions."""
    matched_ngrams = counts[..., :4]
    all_ngrams = counts[..., 4:8]
    caption_length = counts[..., 8:9]
    reference_length = counts[..., 9:]
    precisions = (matched_ngrams + 1e-15) / (all_ngrams + 1e-9)
    brevity_penalty = np.exp(np.minimum(0.0, 1 - reference_length / (caption_length + 1e-9)))
    values = brevity_penalty * np.cumprod(precisions, axis=-1) ** (1 / np.arange(1, 5))
    return np.concatenate([values, values.mean(axis=-1, keepdims=True)], axis=-1)


def _b4_from_counts(counts: NDArray[np.float64]) -> NDArray[np.float64]:
    return _bleu_from_counts(counts)[:, -1]


def _tokenize_simply(text: str) -> str:
    """Tokenize by the Penn Treebank's rules, as far as plain captions need them."""
    lowered = text.lower().replace("’", "'")
    spaced = _CONTRACTION.sub(lambda match: f" {match[0]}", lowered)
    return " ".join(_TOKEN.findall(spaced))


def _tokenize_with_java(java: str, lines: list[str]) -> list[str]:
    """Run the tokenizer that pycocoevalcap ships, and drop the punctuation as it does.

    Its own wrapper is not used: that writes into its installation, which may be read-only.
    """
    jar = Path(ptbtokenizer.__file__).with_name(ptbtokenizer.STANFORD_CORENLP_3_4_1_JAR)
    main_class = "edu.stanford.nlp.process.PTBTokenizer"
    command = [java, "-cp", str(jar), main_class, "-preserveLines", "-lowerCase"]
    text = "".join(f"{line}\n" for line in lines)
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=False)
    output_lines = done.stdout.split("\n")[: len(lines)]
    if done.returncode or len(output_lines) != len(lines):
        raise ReelvecError(f"Java cannot run the caption tokenizer: {done.stderr.strip()[:200]}")

    punctuation = set(ptbtokenizer.PUNCTUATIONS)
    tokenized = []
    for line in output_lines:
        words = [word for word in line.rstrip().split(" ") if word not in punctuation]
        tokenized.append(" ".join(words))
    return tokenized
