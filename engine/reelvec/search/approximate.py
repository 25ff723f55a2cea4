"""Approximate search for large stores: the index, and how the writer keeps it up to date.

The index is FAISS's inverted lists of 8-bit codes, in a file beside the database. A search visits
only the lists nearest to its query; their number is its *probes*. Each update measures recall
against exact search, and records the fewest probes that reach `TARGET_RECALL`. It does so for two
kinds of query: an "example", which is like a stored vector, and a "text", which lies far from all
of them and needs many more lists.

A small store has no such index. New windows are searched exactly until there are enough to add,
and the lists are trained again only when the store has doubled or halved. FAISS is optional and
slow to load, so it is imported only where it is used.
"""

import math
import os
import uuid
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import ModelError, StoreError
from reelvec.io.writing import file_sha256
from reelvec.progress import Progress
from reelvec.runtimes.encoder import Encoder
from reelvec.search.exact import Candidates
from reelvec.store.records import INDEX_SETTING, IndexRecord, hash_head
from reelvec.store.writer import StoreWriter

MIN_WINDOWS = 50_000  # fewer are searched exactly in a few milliseconds
WINDOWS_PER_UPDATE = 5000
TARGET_RECALL = 0.99
CANDIDATES_PER_HIT = 2  # the store scores them exactly, and the best become hits
_RECALL_AT = 10
_EXAMPLE_COUNT = 200
_TEXT_SUBJECTS = "a man,a woman,a child,two people,a crowd,a dog,a bird,a car,a robot,a team"
_TEXT_SCENES = (
    "cooking,on a beach,in the snow,at night,playing football,singing,in an office,on a map"
)
_SAMPLES_PER_LIST = 40  # the fewest that FAISS trains on
_TRAINING_ITERATIONS = 8
_FILE_NAME = "search-{}.faiss"
_FILE_PATTERN = _FILE_NAME.format("[0-9a-f]" * 32)  # the folder may hold files of the user's too


class IvfIndex:
    """FAISS's inverted lists, labelled with window ids. A damaged file raises `RuntimeError`."""

    def __init__(self, index: Any, is_mapped: bool = False) -> None:
        self._index = index
        self.is_mapped = is_mapped
        self.lists: int = index.nlist

    @classmethod
    def trained(cls, sample: NDArray[np.float32], lists: int) -> Self:
        """Return an empty index whose lists and codes are trained on some vectors [N, D]."""
        import faiss

        _, width = sample.shape
        quantizer = faiss.IndexFlatIP(width)
        index = faiss.IndexIVFScalarQuantizer(
            quantizer, width, lists, faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT
        )
        index.by_residual = False
        index.cp.niter = _TRAINING_ITERATIONS
        index.cp.spherical = True
        index.cp.min_points_per_centroid = 1
        index.sq.rangestat_arg = 0.1  # room for later vectors beyond the sample's range
        index.train(sample)
        return cls(index)

    @classmethod
    def open(cls, path: Path, in_memory: bool = False) -> Self:
        """Map an index's file, so that only the lists that searches visit are ever read.

        One that is read `in_memory` instead can be changed, and outlasts what happens to its file.
        """
        import faiss

        with path.open("rb") as file:
            if in_memory:
                return cls(faiss.read_index(faiss.PyCallbackIOReader(file.read)))
            # FAISS takes only names in UTF-8.
            name = str(path) if str(path).isascii() else f"/dev/fd/{file.fileno()}"
            return cls(faiss.read_index(name, faiss.IO_FLAG_MMAP_IFC), is_mapped=True)

    @property
    def rows(self) -> int:
        return int(self._index.ntotal)

    @property
    def head_size(self) -> int:
        """The bytes of its file before the lists, or a few more: centroids, ranges and sizes."""
        return int((self.lists + 2) * (4 * self._index.d + 16) + 4096)

    def add(self, ids: list[int], vectors: NDArray[np.float32]) -> None:
        self._index.add_with_ids(vectors, np.array(ids, np.int64))

    def keep_only(self, ids: NDArray[np.int64]) -> None:
        import faiss

        kept = faiss.IDSelectorBatch(ids)
        self._index.remove_ids(faiss.IDSelectorNot(kept))

    def save(self, path: Path) -> None:
        import faiss

        with path.open("wb") as file:
            faiss.write_index(self._index, faiss.PyCallbackIOWriter(file.write))
            file.flush()
            os.fsync(file.fileno())

    def nearest(
        self, queries: NDArray[np.float32], count: int, probes: int, among: list[int] | None = None
    ) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """Return rough scores and window ids [queries, count]. Short rows are padded with id -1."""
        import faiss

        options = faiss.SearchParametersIVF()
        options.nprobe = min(probes, self.lists)
        if among is not None:
            selector = faiss.IDSelectorBatch(np.array(among, np.int64))  # it must outlive the call
            options.sel = selector
        scores, ids = self._index.search(queries, count, params=options)
        return scores, ids


class ApproximateIndex(NamedTuple):
    """A store's index, opened for searches, with the record of how to search it."""

    ivf: IvfIndex
    record: IndexRecord

    def candidates(
        self, query: NDArray[np.float32], count: int, among: list[int] | None
    ) -> Candidates:
        """Return about the `count` best windows, of all or `among` some.

        A query is first taken for an example. If its hits are poor, it is asked again as a text.
        """
        ivf = self.ivf
        wanted = min(count, ivf.rows)
        for kind in ("example", "text"):
            probes = self._probes(kind, count, is_filtered=among is not None)
            [scores], [ids] = ivf.nearest(query[None], wanted, probes, among)
            tenth_score = scores[min(_RECALL_AT, wanted) - 1]
            if probes >= ivf.lists or tenth_score >= self.record.near_score:
                break
        found = ids[ids >= 0].tolist()
        if ids[-1] >= 0 and count < ivf.rows:
            return Candidates(found, has_more=True, last_id=int(ids[-1]))
        return Candidates(found, has_more=probes < ivf.lists, last_id=None)

    def _probes(self, kind: str, count: int, is_filtered: bool) -> int:
        """Return how many lists to visit: more for a larger `count`, and all for a filter."""
        if is_filtered or count >= self.ivf.rows:
            return self.ivf.lists
        depth = max(1, count / CANDIDATES_PER_HIT / _RECALL_AT)
        return round(self.record.probes[kind] * math.pow(depth, 0.75))


def is_far_behind(store: StoreWriter) -> bool:
    """Say whether a long run should stop to update the index. That is ever rarer as it grows."""
    record = store.index_record()
    covered = record.covers if record else 0
    return store.newest_window() - covered >= max(MIN_WINDOWS, covered // 2)


def update_index(
    store: StoreWriter, encoder: Encoder, progress: Progress, compacted: bool = False
) -> None:
    """Make, extend, retrain or drop the store's index, if its windows call for that.

    `compacted` says that windows may have been dropped, so that the index is always written anew.
    """
    _delete_unrecorded_files(store)  # those of a run that was killed
    record = store.index_record()
    if not _needs_update(store, record, compacted):
        return
    ids = store.window_ids()
    try:
        new_record_json = None
        if len(ids) >= MIN_WINDOWS:
            reusable = record if record and _can_extend(store, record, len(ids)) else None
            new_record_json = _build_index(store, ids, reusable, encoder, progress).to_json()
        with store.transaction():
            store.put_setting(INDEX_SETTING, new_record_json)
    except OSError as error:
        cause = f"{error.strerror}; the vectors are kept, and searches are slower until it is made"
        raise StoreError(f"cannot write the search index of {store.folder}: {cause}") from error
    finally:
        _delete_unrecorded_files(store)


def _needs_update(store: StoreWriter, record: IndexRecord | None, compacted: bool) -> bool:
    if record is None:
        is_due = store.newest_window() >= MIN_WINDOWS
    else:
        new_windows = store.newest_window() - record.covers
        is_due = compacted or new_windows >= WINDOWS_PER_UPDATE or not record.is_whole(store.folder)
    return is_due and find_spec("faiss") is not None


def _can_extend(store: StoreWriter, record: IndexRecord, window_count: int) -> bool:
    """Say whether an index is sound, and its lists still suit the store's size."""
    has_similar_size = 0.5 <= window_count / record.trained_on < 2
    return has_similar_size and record.is_whole(store.folder, by_hash=True)


def _delete_unrecorded_files(store: StoreWriter) -> None:
    record = store.index_record()
    for path in store.folder.glob(_FILE_PATTERN):
        if not record or path.name != record.file:
            path.unlink(missing_ok=True)  # those who have it mapped go on reading it


def _build_index(
    store: StoreWriter,
    ids: NDArray[np.int64],
    earlier: IndexRecord | None,
    encoder: Encoder,
    progress: Progress,
) -> IndexRecord:
    """Write a new file with the windows `ids`, starting from the `earlier` index if it is given."""
    random = np.random.default_rng(0)
    examples = _sample_windows(store, ids, _EXAMPLE_COUNT, random)
    recall_tests = {"example": _RecallTest(examples, are_stored=True)}
    with suppress(ModelError):  # then texts visit every list
        recall_tests["text"] = _RecallTest(encoder.embed_texts(_test_texts()), are_stored=False)

    with progress.stage("Updating the search index", len(ids), "windows") as advance:
        if earlier:
            index = IvfIndex.open(earlier.path(store.folder), in_memory=True)
            index.keep_only(ids)
        else:
            lists = _list_count(len(ids))
            sample = _sample_windows(store, ids, lists * _SAMPLES_PER_LIST, random)
            index = IvfIndex.trained(sample, lists)
            del sample  # it is large, and is not to stay in memory beside the index
        covered = earlier.covers if earlier else 0
        for block_ids, vectors in store.windows_after(0):
            for test in recall_tests.values():
                test.score_exactly(vectors)
            first_new = int(np.searchsorted(block_ids, covered, side="right"))
            if first_new < len(block_ids):
                index.add(block_ids[first_new:], vectors[first_new:])
            advance(len(block_ids))

    probes = {"text": index.lists}
    recall = {}
    for kind, test in recall_tests.items():
        probes[kind], recall[kind] = test.fewest_probes(store, index)
    path = store.folder / _FILE_NAME.format(uuid.uuid4().hex)
    index.save(path)
    status = path.stat()
    return IndexRecord(
        file=path.name,
        size=status.st_size,
        sha256=file_sha256(path),
        kind=f"IVF{index.lists},SQ8",
        covers=store.newest_window(),
        rows=index.rows,
        near_score=_near_score(recall_tests),
        trained_on=earlier.trained_on if earlier else len(ids),
        probes=probes,
        recall=recall,
        mtime_ns=status.st_mtime_ns,
        head_size=index.head_size,
        head_hash=hash_head(path, index.head_size),
    )


def _list_count(window_count: int) -> int:
    """Return about 2√n, at which ranking the lists and scanning a few cost about the same."""
    return max(1, min(round(2 * math.sqrt(window_count)), window_count // _SAMPLES_PER_LIST))


def _sample_windows(
    store: StoreWriter, ids: NDArray[np.int64], count: int, random: np.random.Generator
) -> NDArray[np.float32]:
    """Return the vectors of up to `count` windows, drawn at random."""
    chosen = random.choice(ids, min(count, len(ids)), replace=False)
    return store.window_vectors(sorted(chosen.tolist()))


def _test_texts() -> list[str]:
    scenes = _TEXT_SCENES.split(",")
    return [f"{subject} {scene}" for subject in _TEXT_SUBJECTS.split(",") for scene in scenes]


class _RecallTest:
    """Queries of one kind with their exact scores, against which an index's recall is measured.

    If the queries `are_stored` vectors, each finds itself. That says nothing, and is not counted.
    """

    def __init__(self, queries: NDArray[np.float32], are_stored: bool) -> None:
        self._queries = queries
        self._self_hits = 1 if are_stored else 0
        self._kept = _RECALL_AT + self._self_hits
        self._best_scores = np.full((len(queries), self._kept), -np.inf, np.float32)  # in no order

    def score_exactly(self, vectors: NDArray[np.float32]) -> None:
        """Take a block of the store's windows into account."""
        scores = np.concatenate([self._best_scores, self._queries @ vectors.T], axis=1)
        self._best_scores = np.partition(scores, -self._kept)[:, -self._kept :]

    def tenth_scores(self) -> NDArray[np.float32]:
        """Return the score of each query's tenth true hit."""
        scores: NDArray[np.float32] = self._best_scores.min(axis=1)
        return scores

    def fewest_probes(self, store: StoreWriter, index: IvfIndex) -> tuple[int, float]:
        """Return the fewest probes that reach the target, and their recall@10."""
        probes = 4
        while True:
            recall = self._recall(store, index, probes)
            if recall >= TARGET_RECALL or probes >= index.lists:
                return min(probes, index.lists), round(recall, 4)
            probes = round(probes * 1.5)

    def _recall(self, store: StoreWriter, index: IvfIndex, probes: int) -> float:
        """Return the share of the true ten best that a search finds. A tie counts as found."""
        count = CANDIDATES_PER_HIT * _RECALL_AT + self._self_hits
        _, candidates = index.nearest(self._queries, count, probes)
        found = 0
        for query, tenth, ids in zip(self._queries, self.tenth_scores(), candidates, strict=True):
            if real_ids := ids[ids >= 0].tolist():
                scores = store.window_vectors(real_ids) @ query
                good_hits = int((scores >= tenth - 1e-6).sum()) - self._self_hits
                found += max(0, min(_RECALL_AT, good_hits))
        return found / _RECALL_AT / len(self._queries)


def _near_score(recall_tests: dict[str, _RecallTest]) -> float:
    """Return the tenth hit's score below which a query counts as a text, and not as an example.

    It is a little below every test example's, unless it must be higher to pass every test text's.
    """
    near_score = 0.9 * recall_tests["example"].tenth_scores().min()
    if "text" in recall_tests:
        near_score = max(near_score, recall_tests["text"].tenth_scores().max() + 0.01)
    return float(near_score)
