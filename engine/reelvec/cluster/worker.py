"""One actor's work: its own models and pipeline, over the files that it is handed."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import MediaError, ModelError
from reelvec.media.files import Stamp
from reelvec.media.order import Order
from reelvec.media.sampling import Window
from reelvec.models.card import ModelCard
from reelvec.models.model import Model
from reelvec.pipeline import Hash, Job, Pipeline
from reelvec.progress import Progress
from reelvec.runtimes.pool import RuntimePool
from reelvec.runtimes.request import Request

# Given a file's number and hash, the driver says what it wants of it: it alone knows the store.
Ask = Callable[[int, bytes], Sequence[Order] | None]


class Task(NamedTuple):
    number: int
    path: str
    stamp: Stamp
    digest: bytes | None


class Outcome(NamedTuple):
    number: int
    windows: list[list[Window]] | None
    error: MediaError | None
    frames: list[tuple[int, NDArray[np.float32], str, int]]  # a `Frame` less its job


class Worker:
    def __init__(self, cards: Sequence[ModelCard], request: Request, cores: int) -> None:
        os.environ["REELVEC_CORES"] = str(cores)
        models = [Model(card.pinned_name, Progress()) for card in cards]
        for model, card in zip(models, cards, strict=True):
            if model.card.recipe != card.recipe:
                raise ModelError(f"a worker has other weights under the name {card.name}")
        self._pipeline = Pipeline([RuntimePool(request, model, Progress()) for model in models])

    def work(self, tasks: Sequence[Task], ask: Ask) -> list[Outcome]:
        numbers = {Job(*task[1:]): task.number for task in tasks}
        outcomes = {job: Outcome(number, None, None, []) for job, number in numbers.items()}

        def admit(job: Job, hash_file: Hash) -> Sequence[Order] | None:
            return ask(numbers[job], job.digest or hash_file())

        with closing(self._pipeline.run(list(numbers), admit)) as run:
            for handover in run:
                for frame in handover.frames:
                    outcomes[frame.job].frames.append(frame[1:])
        return [own._replace(windows=job.windows, error=job.error) for job, own in outcomes.items()]
