"""Keep a store's approximate index in step with its windows, and measure what it finds.

A small store has none. New windows are searched exactly until there are enough to add, and the
lists are trained again only when the store has doubled or halved.
"""

import uuid
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import ModelError, StoreError
from reelvec.io.writing import file_sha256
from reelvec.progress import Progress
from reelvec.runtimes.encoder import Encoder
from reelvec.store.index_record import (
    INDEX_FILE,
    INDEX_FILES,
    INDEX_SETTING,
    IndexRecord,
    hash_head,
)
from reelvec.store.writer import StoreWriter

if TYPE_CHECKING:
    from reelvec.search._ivf import IvfIndex

APPROXIMATE_ROWS = 50_000  # fewer are searched exactly in a few milliseconds
TAIL_ROWS = 5000
TARGET_RECALL = 0.99
RESCORED = 2  # proposals for each hit that is wanted
_K, _EXAMPLES = 10, 200
_WHO = "a man,a woman,a child,two people,a crowd,a dog,a bird,a car,a robot,a team"
_WHAT = "cooking,on a beach,in the snow,at night,playing football,singing,in an office,on a map"


def is_far_behind(store: StoreWriter) -> bool:
    """Say whether a long run should stop to update the index. That is ever rarer as it grows."""
    covers = record.covers if (record := store.index_record()) else 0
    return store.newest_window() - covers >= max(APPROXIMATE_ROWS, covers // 2)


def update_index(
    store: StoreWriter, encoder: Encoder, progress: Progress, compacted: bool = False
) -> None:
    _drop_other_files(store)  # those of a run that was killed
    record = store.index_record()
    is_sound = bool(record and record.is_whole(store.folder, by_hash=compacted))
    if record and is_sound and not compacted and store.newest_window() - record.covers < TAIL_ROWS:
        return
    if not find_spec("faiss") or (not record and store.newest_window() < APPROXIMATE_ROWS):
        return
    rows = store.connection.execute("SELECT id FROM windows INDEXED BY windows_by_sampling")
    ids, made = np.sort(np.fromiter((window for (window,) in rows), np.int64)), None
    try:
        if len(ids) >= APPROXIMATE_ROWS:
            fits = record and 0.5 <= len(ids) / record.trained_on < 2
            reusable = fits and record and record.is_whole(store.folder, by_hash=True)
            made = _build(store, ids, record if reusable else None, encoder, progress)
        with store.transaction():
            store.put_setting(INDEX_SETTING, made.to_json() if made else None)
    except OSError as error:
        cause = f"{error.strerror}; the vectors are kept, and searches are slower until it is made"
        raise StoreError(f"cannot write the search index of {store.folder}: {cause}") from error
    finally:
        _drop_other_files(store)


def _drop_other_files(store: StoreWriter) -> None:
    current = store.index_record()
    for path in store.folder.glob(INDEX_FILES):
        if not current or path.name != current.file:
            path.unlink(missing_ok=True)  # those who have it mapped go on reading it


def _build(
    store: StoreWriter,
    ids: NDArray[np.int64],
    old: IndexRecord | None,
    encoder: Encoder,
    progress: Progress,
) -> IndexRecord:
    from reelvec.search._ivf import IvfIndex, samples_for

    random = np.random.default_rng(0)

    def sample(count: int) -> list[int]:
        return sorted(random.choice(ids, min(count, len(ids)), replace=False).tolist())

    examples = sample(_EXAMPLES)
    queries = {"example": store.window_vectors(examples)}
    texts = [f"{who} {what}" for who in _WHO.split(",") for what in _WHAT.split(",")]
    with suppress(ModelError):  # then texts visit every list
        queries["text"] = encoder.embed_texts(
            texts
        )  # far from all videos, they need many more lists
    truth = _Truth(np.concatenate(list(queries.values())))
    with progress.stage("Updating the search index", len(ids), "windows") as advance:
        if old:
            index = IvfIndex.open(old.path(store.folder), in_memory=True)
            index.keep_only(ids)
        else:
            index = IvfIndex.trained(store.window_vectors(sample(samples_for(len(ids)))), len(ids))
        for block, vectors in store.windows_after(0):
            truth.add(vectors)
            start = int(np.searchsorted(block, old.covers if old else 0, side="right"))
            if start < len(block):
                index.add(block[start:], vectors[start:])
            advance(len(block))
    # A stored vector finds itself, which says nothing.
    floors = {
        "example": truth.scores[: len(examples), _K],
        "text": truth.scores[len(examples) :, _K - 1],
    }
    tuned = {k: _tune(store, index, own, floors[k], k == "example") for k, own in queries.items()}
    index.save(path := store.folder / INDEX_FILE.format(uuid.uuid4().hex))
    return IndexRecord(
        file=path.name,
        size=path.stat().st_size,
        sha256=file_sha256(path),
        kind=f"IVF{index.lists},SQ8",
        covers=store.newest_window(),
        rows=index.rows,
        near_score=float(max([0.9 * floors["example"].min(), *(floors["text"] + 0.01)])),
        trained_on=old.trained_on if old else len(ids),
        probes={"text": index.lists} | {kind: probes for kind, (probes, _) in tuned.items()},
        recall={kind: recall for kind, (_, recall) in tuned.items()},
        mtime_ns=path.stat().st_mtime_ns,
        head_size=index.head_size,
        head_hash=hash_head(path, index.head_size),
    )


class _Truth:
    """Exact search's best scores for each query, best first, from blocks of vectors."""

    def __init__(self, queries: NDArray[np.float32]) -> None:
        self._queries = queries
        self.scores = np.full((len(queries), _K + 1), -np.inf, np.float32)

    def add(self, vectors: NDArray[np.float32]) -> None:
        both = np.concatenate([self.scores, self._queries @ vectors.T], axis=1)
        self.scores = -np.sort(-np.partition(both, -_K - 1)[:, -_K - 1 :])


def _tune(
    store: StoreWriter,
    index: "IvfIndex",
    queries: NDArray[np.float32],
    floors: NDArray[np.float32],
    own: bool,
) -> tuple[int, float]:
    """Return the fewest lists that reach the target, and their recall@10. Ties count as found."""
    probes = 4
    while True:
        found = 0
        proposals = index.nearest(queries, RESCORED * _K + own, probes)[1]
        for query, floor, ids in zip(queries, floors, proposals, strict=True):
            scores = (
                store.window_vectors(ids[ids >= 0].tolist()) @ query if ids[0] >= 0 else floors[:0]
            )
            found += max(0, min(_K, int((scores >= floor - 1e-6).sum()) - own))
        recall = found / _K / len(queries)
        if recall >= TARGET_RECALL or probes >= index.lists:
            return min(probes, index.lists), round(recall, 4)
        probes = round(probes * 1.5)
