"""One answer per file, from the pipeline and from frames that a store holds already."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from reelvec.media.files import Listing, stored_path
from reelvec.media.order import Order
from reelvec.media.preprocess import Preprocess
from reelvec.media.revisions import CURRENT_REVISION
from reelvec.media.sampling import Sampling
from reelvec.pipeline import Hash, Job, Runner
from reelvec.progress import Progress
from reelvec.results import Failure
from reelvec.store.reader import Reader

T = TypeVar("T")
# Several files' raw frame vectors [N, D] and their offsets [files + 1], to an answer for each.
Reduce = Callable[[NDArray[np.float32], NDArray[np.int64]], Iterable[T]]


@dataclass(frozen=True)
class Answers(Generic[T]):
    """`values[i]` belongs to `paths[i]`. They are not `whole` after Ctrl-C."""

    paths: list[str]
    values: list[T]
    failed: list[Failure]
    passed_over: dict[str, int]
    whole: bool
    bad_content: set[str]


def reduce_files(
    listing: Listing,
    reduce: Reduce[T],
    *,
    preprocess: Preprocess,
    recipe: str,
    sampling: Sampling,
    pipeline: Runner,
    store: Reader | None,
    progress: Progress,
) -> Answers[T]:
    """Answers follow the listing's order. The store, if any, is only read."""
    store_lock = threading.Lock()
    encoded: dict[Job, dict[int, NDArray[np.float32]]] = defaultdict(dict)
    answers: dict[str, T] = {}
    bad_content = set(listing.empty)

    def admit(job: Job, _: Hash) -> list[Order]:
        known: set[int] = set()
        if store:
            path = stored_path(job.path)
            with store_lock:
                item = store.item(path)
                # Until `index` has checked them, earlier readers' frames may be of another picture.
                is_current = item and item.revision == CURRENT_REVISION and not item.failure
                if item and item.digest and is_current and item.is_as_indexed(job.stamp):
                    job.digest, known = item.digest, store.frame_times(item.digest, recipe)
        return [Order((sampling,), preprocess, known)]

    def collect(job: Job) -> list[NDArray[np.float32]]:
        assert job.windows
        vectors, times = encoded.pop(job, {}), job.windows[0][0].times_us
        if store and job.digest and (stored := [time for time in times if time not in vectors]):
            with store_lock:
                rows = store.frame_vectors(job.digest, recipe, stored).astype(np.float32)
            vectors |= dict(zip(stored, rows, strict=True))
        job.windows = None
        return [vectors[time] for time in times]

    def finish(jobs: list[Job]) -> None:
        for job in jobs:
            if job.error:
                encoded.pop(job, None)
                listing.failed.append(Failure(job.path, job.error.reason))
                if job.error.lasting:
                    bad_content.add(job.path)
        if good := [job for job in jobs if not job.error]:
            frames = list(map(collect, good))
            rows = np.stack([row for own in frames for row in own])
            values = reduce(rows, np.cumsum([0, *map(len, frames)]))
            answers.update(zip((job.path for job in good), values, strict=True))

    jobs, whole = [Job(path, stamp) for path, stamp in listing.files.items()], True
    try:
        with (
            progress.stage("Embedding", len(jobs), "files") as advance,
            closing(pipeline.run(jobs, admit)) as run,
        ):
            for handover in run:
                for frame in handover.frames:
                    encoded[frame.job][frame.time_us] = frame.vector
                finish(handover.finished)
                advance(handover.files_done)
    except KeyboardInterrupt:
        whole = False
    done = [path for path in listing.order if path in answers]
    values = [answers[path] for path in done]
    passed_over = listing.count_passed_over()
    return Answers(done, values, sorted(listing.failed), passed_over, whole, bad_content)
