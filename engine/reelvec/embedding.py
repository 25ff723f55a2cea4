"""One vector per file, from the pipeline and from frames that a store holds already."""

import threading
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from reelvec.media.decoder import Decoder
from reelvec.media.files import list_media, stored_path
from reelvec.media.sampling import Sampling
from reelvec.models.card import ModelCard
from reelvec.pipeline import Job, Pipeline
from reelvec.progress import Progress
from reelvec.results import Embeddings, Failure, Interrupted
from reelvec.store.reader import Reader
from reelvec_kernels import pool


def embed_files(
    paths: Iterable[str],
    card: ModelCard,
    frames: int,
    pipeline: Pipeline,
    store: Reader | None,
    progress: Progress,
) -> Embeddings:
    """Rows follow the order of `paths`. The store, if any, is only read."""
    listing, recipe = list_media(paths), card.recipe
    store_lock = threading.Lock()
    encoded: dict[Job, dict[int, NDArray[np.float32]]] = defaultdict(dict)
    pooled: dict[str, NDArray[np.float32]] = {}

    def admit(job: Job, _: Decoder) -> bool:
        with store_lock:
            item = store.item(stored_path(job.path)) if store else None
            if store and item and item.digest and item.stamp == job.stamp:
                job.digest, job.known_us = item.digest, store.frame_times(item.digest, recipe)
        return True

    def finish(job: Job) -> None:
        vectors = encoded.pop(job, {})
        if job.error:
            listing.failed.append(Failure(job.path, job.error.reason))
            return
        assert job.windows
        times = job.windows[0].times_us
        if store and job.digest and (stored := [time for time in times if time not in vectors]):
            with store_lock:
                rows = store.frame_vectors(job.digest, recipe, stored).astype(np.float32)
            vectors |= dict(zip(stored, rows, strict=True))
        pooled[job.path] = pool(np.stack([vectors[time] for time in times]))
        job.windows, job.known_us = None, ()

    def result() -> Embeddings:
        done = [path for path in listing.order if path in pooled]
        vectors = np.array([pooled[path] for path in done], np.float32)
        return Embeddings(done, vectors.reshape(len(done), card.dimension), sorted(listing.failed))

    jobs = [Job(path, stamp) for path, stamp in listing.files.items()]
    try:
        with (
            progress.stage("Embedding", len(jobs), "files") as advance,
            closing(pipeline.run(jobs, Sampling(frames), card.preprocess, admit)) as run,
        ):
            for handover in run:
                for job, time_us, vector in handover.frames:
                    encoded[job][time_us] = vector
                for job in handover.finished:
                    finish(job)
                advance(handover.files_done)
    except KeyboardInterrupt:
        raise Interrupted(result()) from None
    return result()
