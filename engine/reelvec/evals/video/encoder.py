"""A dual encoder in the suite, with its store of frame vectors and its remembered texts."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import ModelError
from reelvec.evals.video.clock import Clock
from reelvec.io.cache import ResultCache
from reelvec.media.sampling import DEFAULT_FRAMES
from reelvec.models.model import Model
from reelvec.models.names import digest_of
from reelvec.progress import Advance, Progress
from reelvec.runtimes.encoder import Encoder
from reelvec.runtimes.selection import Request
from reelvec.runtimes.text import TextEncoder
from reelvec.store.frames import StoredFrames
from reelvec.store.writer import open_writer

_COMMIT_SECONDS = 2


class SuiteModel:
    """Its towers load when there is first something to encode."""

    def __init__(
        self, name: str, request: Request, memo: ResultCache, clock: Clock, progress: Progress
    ) -> None:
        self.model, self.memo, self._clock = Model(name, progress), memo, clock
        self.name, self.card = self.model.name, self.model.card
        self.encoder = Encoder(self.model, request, progress)
        self.texts_encoded, self._is_loaded = 0, False
        # A run that names a backend is there to measure it, and takes no other's vectors.
        is_named = (request.device, request.runtime) != ("auto", "auto")
        self.backends = self.planned_backends if is_named else None
        self.key = digest_of([self.card.recipe, asdict(self.card.text), self.backends])

    @property
    def planned_backends(self) -> list[str]:
        return sorted({backend.name for backend in self.encoder.plan.backends})

    def open_store(self, folder: Path, stack: ExitStack) -> None:
        store = stack.enter_context(open_writer(folder / digest_of(self.card.recipe)))
        with store.transaction():
            store.adopt(self.card, DEFAULT_FRAMES)
        frames = StoredFrames(store, self.card.recipe, self.backends)
        self.frames = stack.enter_context(closing(frames))

    def load_image_tower(self) -> None:
        """Left to the pipeline, a tower that gives no numbers would fail each video for all."""
        if self._is_loaded:
            return
        with self._clock.loading():
            for backend in self.encoder.plan.backends:
                (runtime := self.encoder.runtime(backend)).load_image_tower()
            shape = 1, self.card.preprocess.height, self.card.preprocess.width, 3
            vector = runtime.encode_images(np.full(shape, 128, np.uint8))
        if not np.abs(vector).max() <= np.finfo(np.float16).max:
            raise ModelError("its frame vectors are not finite in 16 bits")
        self._is_loaded = True

    @cached_property
    def text_encoder(self) -> TextEncoder:
        encoder = self.encoder.text_encoder(packed=True)
        with self._clock.loading():
            encoder.embed([""])
        return encoder

    @cached_property
    def frame_gflops(self) -> float:
        """The image tower's arithmetic for one frame: a cost that is the same on every machine."""
        if (count := self.memo.get("operations", self.card.recipe)) is None:
            with self._clock.loading():
                count = self.model.load().frame_operations()
            self.memo.put(count, "operations", self.card.recipe)
        return float(count / 1e9)

    def missing_texts(self, texts: Sequence[str]) -> list[str]:
        return [text for text in dict.fromkeys(texts) if not self.memo.get("text", self.key, text)]

    def text_vectors(self, texts: Sequence[str], progress: Progress) -> NDArray[np.float32]:
        if missing := sorted(self.missing_texts(texts)):  # neighbours then share their prefixes
            step = self.text_encoder.batch_size
            with progress.stage("Encoding texts", len(missing), "texts") as advance:
                for start in range(0, len(missing), step):
                    batch = missing[start : start + step]
                    vectors = self.text_encoder.embed(batch)
                    for text, vector in zip(batch, vectors, strict=True):
                        self.memo.put(vector.tobytes(), "text", self.key, text)
                    self.memo.commit()
                    self._counting(advance)(len(batch))  # last, since time may be up
        data = b"".join(self.memo.get("text", self.key, text) for text in texts)
        return np.frombuffer(data, np.float32).reshape(len(texts), self.card.dimension)

    def answer_vectors(
        self, leads: Sequence[str], answers: Sequence[str], progress: Progress
    ) -> Iterator[Any]:
        """These are too many to keep: the caller remembers what it makes of each."""
        if not leads:
            return
        committed = self._clock.elapsed
        with progress.stage("Answering", len(leads), "questions") as advance:
            counting = self._counting(lambda count: advance(count / len(answers)))
            for vectors in self.text_encoder.embed_answers(leads, answers, counting):
                yield vectors
                if self._clock.elapsed - committed > _COMMIT_SECONDS:
                    self.memo.commit()
                    committed = self._clock.elapsed

    def _counting(self, advance: Advance) -> Advance:
        def count(texts: float) -> None:
            self.texts_encoded += int(texts)
            advance(texts)
            self._clock.check()

        return count
