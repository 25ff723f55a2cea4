"""The paper's method as a plain script, which the suite's predictions must equal."""

from functools import cache

import numpy as np

from reelvec import read_frames
from support.reference import TransformersReference

_TEXTS_PER_BATCH = 32


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


class PlainSuite:
    """Scores with transformers in fp32. It encodes every prompt whole, and uses no store."""

    def __init__(self, model):
        self.reference = TransformersReference(model)
        self.video_vector = cache(self._encode_video)

    def scores(self, paths, texts, frames):
        """Return the cosines [videos, texts]."""
        text_batches = [
            self.reference.texts(texts[start : start + _TEXTS_PER_BATCH])
            for start in range(0, len(texts), _TEXTS_PER_BATCH)
        ]
        videos = np.array([self.video_vector(str(path), frames) for path in paths])
        return videos @ unit(np.concatenate(text_batches)).T

    def choose(self, path, prompt, answers, frames):
        """Return the answer that fits a video best, in the place of `{}` in the prompt."""
        texts = [prompt.replace("{}", answer) for answer in answers]
        return answers[self.scores([path], texts, frames).argmax()]

    def ranks(self, paths, queries, frames):
        """Return the right video's rank for each query, which is (its index in `paths`, text)."""
        scores = self.scores(paths, [text for _, text in queries], frames)
        ranks = []
        for video_scores, (right_index, _) in zip(scores.T, queries, strict=True):
            ranks.append(int((video_scores >= video_scores[right_index]).sum()))
        return ranks

    def _encode_video(self, path, frames):
        return unit(self.reference.video(read_frames(path, frames).pixels))
