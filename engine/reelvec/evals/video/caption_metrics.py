"""BLEU, METEOR and CIDEr through pycocoevalcap, whose tokenizer and METEOR need Java."""

import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocoevalcap.bleu.bleu_scorer import BleuScorer
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.tokenizer import ptbtokenizer

from reelvec.errors import ReelvecError
from reelvec.evals.statistics import MIN_BOOTSTRAP_VIDEOS, AdditiveMetric, bootstrap
from reelvec.evals.video.metrics import Prediction, Scores
from reelvec.io.cache import ResultCache

_BLEUS = ("bleu1", "bleu2", "bleu3", "bleu4", "b4")
_NO_JAVA = "METEOR is missing, since it needs Java; BLEU and CIDEr use a simpler tokenizer"
_CONTRACTIONS = re.compile(
    r"(?<=\w)(n't|'(?:s|m|d|re|ve|ll))\b|(?<=\bcan)(not)\b|(?<=\b[gw][oa]n)(na)\b"
)
_TOKEN = re.compile(r"'(?:s|m|d|re|ve|ll)\b|\w+(?:(?:[-/'&]|(?<=\d)[.,:](?=\d))\w+)*|[$%&+/=#*@]")


class CaptionJudge:
    """Keeps METEOR's Java process from one call to the next, and its work in the memo."""

    def __init__(self, memo: ResultCache) -> None:
        self._memo = memo
        self._java = shutil.which("java")
        self._tokens: dict[str, str] = {}
        self._meteor: Any = None
        if self._java:
            self._meteor = Meteor()
            self._ask_meteor, self._meteor._stat = self._meteor._stat, self._meteor_counts
            with suppress(OSError):  # met again, and named, on the first real caption
                self._ask_meteor("a", ["a"])  # it answers once it has loaded its tables

    def close(self) -> None:
        if self._meteor:
            self._meteor.meteor_p.kill()
            self._meteor.meteor_p.wait()

    def score(self, made: Sequence[Prediction]) -> tuple[Scores, list[Prediction]]:
        """Also return the predictions with their losses.

        The chance baseline gives each video a caption of another; the majority one gives every
        video the most frequent caption.
        """
        captions, items = [entry.value or "" for entry in made], [entry.item for entry in made]
        self._tokenize([*captions, *(text for item in items for text in item.choices)])
        references = [tuple(self._tokens[text] for text in item.choices) for item in items]
        [(common, _)] = Counter(text for texts in references for text in set(texts)).most_common(1)
        scores = Scores("caption", notes=[] if self._java else [_NO_JAVA])
        videos = [item.recording for item in items]
        others = [texts[0] for texts in references[1:] + references[:1]]
        scores.chance = self._measure(others, references)[0] if len(made) > 1 else {}
        if len(made) >= MIN_BOOTSTRAP_VIDEOS:  # of fewer, it is simply one of their captions
            scores.majority = self._measure([common] * len(made), references)[0]
        scores.metrics, counts, singles = self._measure(
            [self._tokens[caption] for caption in captions], references
        )
        scores.headline = AdditiveMetric(videos, counts, lambda sums: _bleus(sums)[:, -1])
        low, high = bootstrap(lambda rows: _bleus(counts[rows].sum(axis=0)), videos).tolist()
        scores.intervals = dict(zip(_BLEUS, zip(low, high, strict=True), strict=True))
        for name, values in singles.items():
            # A corpus's METEOR is near its captions' mean, whose interval is moved onto it.
            bounds = bootstrap(lambda rows, values=values: values[rows].mean(), videos)  # type: ignore[misc]
            low, high = np.maximum(bounds + scores.metrics[name] - values.mean(), 0).tolist()
            scores.intervals[name] = low, high
        if len(set(videos)) < MIN_BOOTSTRAP_VIDEOS:
            scores.intervals = {name: (0, 10 if name == "cider" else 1) for name in scores.metrics}
        losses = (-singles["cider"]).tolist()
        return scores, [replace(entry, loss=loss) for entry, loss in zip(made, losses, strict=True)]

    def _measure(
        self, captions: list[str], references: list[tuple[str, ...]]
    ) -> tuple[dict[str, float], NDArray[np.float64], dict[str, NDArray[np.float64]]]:
        """Return the corpus's metrics, each caption's BLEU counts, and its other scores."""
        bleu = BleuScorer(n=4)
        for caption, texts in zip(captions, references, strict=True):
            bleu += (caption, list(texts))
        values = bleu.compute_score(option="closest", verbose=0)[0]
        metrics = dict(zip(_BLEUS, [*values, sum(values) / 4], strict=True))
        counts = [
            [*c["correct"], *c["guess"], c["testlen"], _closest(c["reflen"], c["testlen"])]
            for c in bleu.ctest
        ]
        given, singles = dict(enumerate([caption] for caption in captions)), {}
        if self._meteor:
            try:
                overall, each = self._meteor.compute_score(dict(enumerate(references)), given)
            except (OSError, ValueError) as error:
                self._meteor.lock.release()  # or its finaliser would wait for ever
                raise ReelvecError("METEOR's Java process failed; it needs 2 GB") from error
            metrics["meteor"], singles["meteor"] = overall, np.array(each)
        overall, each = Cider().compute_score(dict(enumerate(map(list, references))), given)
        metrics["cider"], singles["cider"] = float(overall), each
        return metrics, np.array(counts, float), singles

    def _meteor_counts(self, caption: str, references: tuple[str, ...]) -> str:
        counts: str = self._memo.get("meteor", caption, references)
        if not counts:
            counts = self._ask_meteor(caption, references)
            self._memo.put(counts, "meteor", caption, references)
        return counts

    def _tokenize(self, texts: Iterable[str]) -> None:
        if new := [text for text in dict.fromkeys(texts) if text not in self._tokens]:
            # "|||" separates METEOR's fields, and any line break would shift the later captions.
            cleaned = [" ".join(text.replace("|", " ").split()) for text in new]
            tokens = _by_java(self._java, cleaned) if self._java else map(simple_tokens, cleaned)
            self._tokens.update(zip(new, tokens, strict=True))


def simple_tokens(text: str) -> str:
    """The Penn Treebank's rules, as far as plain captions need them."""
    spaced = _CONTRACTIONS.sub(lambda match: f" {match[0]}", text.lower().replace("’", "'"))
    return " ".join(_TOKEN.findall(spaced))


def _by_java(java: str, lines: list[str]) -> list[str]:
    """pycocoevalcap's own wrapper writes into its installation, which may be read-only."""
    jar = Path(ptbtokenizer.__file__).with_name(ptbtokenizer.STANFORD_CORENLP_3_4_1_JAR)
    program = "edu.stanford.nlp.process.PTBTokenizer"
    command = [java, "-cp", str(jar), program, "-preserveLines", "-lowerCase"]
    text = "".join(f"{line}\n" for line in lines)
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=False)
    rows = done.stdout.split("\n")[: len(lines)]
    if done.returncode or len(rows) != len(lines):
        raise ReelvecError(f"Java cannot run the caption tokenizer: {done.stderr.strip()[:200]}")
    dropped = set(ptbtokenizer.PUNCTUATIONS)
    return [
        " ".join(word for word in row.rstrip().split(" ") if word not in dropped) for row in rows
    ]


def _closest(lengths: list[int], length: int) -> int:
    return min(lengths, key=lambda other: (abs(other - length), other))


def _bleus(counts: NDArray[np.float64]) -> NDArray[np.float64]:
    """From counts [..., 10] to BLEU-1 to 4 and their mean."""
    precisions = (counts[..., :4] + 1e-15) / (counts[..., 4:8] + 1e-9)
    brevity = np.exp(np.minimum(0.0, 1 - counts[..., 9:] / (counts[..., 8:9] + 1e-9)))
    values = brevity * np.cumprod(precisions, axis=-1) ** (1 / np.arange(1, 5))
    return np.concatenate([values, values.mean(axis=-1, keepdims=True)], axis=-1)
