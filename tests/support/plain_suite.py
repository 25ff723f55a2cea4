"""The paper's method as a plain script: every prompt encoded whole, every video read anew."""

from functools import cache

import numpy as np

from reelvec import read_frames
from support.reference import TransformersReference


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


class Plain:
    def __init__(self, name):
        self.reference = TransformersReference(name)
        self.video = cache(self._video)

    def _video(self, path, frames):
        return unit(self.reference.video(read_frames(path, frames).pixels))

    def scores(self, paths, texts, frames):
        """Return cosines [videos, texts]."""
        batches = [self.reference.texts(texts[n : n + 32]) for n in range(0, len(texts), 32)]
        videos = np.array([self.video(str(path), frames) for path in paths])
        return videos @ unit(np.concatenate(batches)).T

    def choose(self, path, prompt, answers, frames):
        texts = [prompt.replace("{}", answer) for answer in answers]
        return answers[self.scores([path], texts, frames).argmax()]

    def ranks(self, paths, queries, frames):
        """`queries` are (the right video's place in `paths`, text)."""
        scores = self.scores(paths, [text for _, text in queries], frames).T
        return [int((row >= row[at]).sum()) for row, (at, _) in zip(scores, queries, strict=True)]
