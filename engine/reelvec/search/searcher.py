"""A query vector to hits: indexes propose windows, and the store has the last word."""

import logging
import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reelvec.errors import InputError
from reelvec.media.sampling import MICROSECONDS
from reelvec.results import Hit
from reelvec.runtimes.encoder import Encoder
from reelvec.runtimes.selection import cpu_plan
from reelvec.search.exact import Tail, file_state, open_index
from reelvec.search.upkeep import RESCORED
from reelvec.store.filters import ALL, Filter, check_prefix, fit_filter
from reelvec.store.index_record import IndexRecord
from reelvec.store.integrity import COMPACTED_SETTING
from reelvec.store.reader import StoreReader, snapshot
from reelvec.store.records import StoredWindow
from reelvec_kernels import unit_length

if TYPE_CHECKING:
    from reelvec.search._ivf import IvfIndex

_FEW = 1000  # windows that pass a filter and are simply all scored
_MANY = 5000  # from this many on, the index is first asked with no regard to the filter
_BLIND_ROUNDS = 3
_FIRST_DEPTH = 10
_MEMORY_SHARE = 0.125  # of the machine's; a larger approximate index stays mapped
_Ranked = tuple[float, StoredWindow]


@dataclass(frozen=True)
class Query:
    vector: NDArray[np.float32]
    k: int
    moments: bool = False
    only: Filter = ALL
    min_score: float = -math.inf
    offset: int = 0


def unit_query(given: ArrayLike | None, width: int) -> NDArray[np.float32]:
    """Return a user's query vector at unit length, or raise `InputError`."""
    with np.errstate(over="ignore"):
        vector = np.asarray(given, np.float32)
        length = np.linalg.norm(vector)
    if vector.shape != (width,) or not 0 < length < math.inf:
        raise InputError(f"the query must be {width} finite numbers, and not all zero")
    unit: NDArray[np.float32] = unit_length(vector[None])[0]
    return unit


class StoreSearch:
    """An engine's exact and approximate searchers, each made when first needed."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._searchers: dict[bool, Searcher] = {}  # by whether they are exact

    def close(self) -> None:
        with self.lock:
            self._searchers.clear()

    def search(self, store: StoreReader, encoder: Encoder, query: Query, exact: bool) -> list[Hit]:
        """Return a query's hits. Take `lock` before the snapshot, so that none is ever older."""
        if exact not in self._searchers:
            backend = cpu_plan(encoder.request, "").search.name
            self._searchers[exact] = Searcher(backend, encoder.search_gpu, exact)
        hits = self._searchers[exact].search(store, query)
        if not hits:
            check_prefix(store, query.only.prefix)
        return hits


class Searcher:
    """Keeps its indexes between queries, and adds what was written since. One caller at a time.

    The store's approximate index, if it has one, covers the older windows; the rest are in memory.
    """

    def __init__(
        self, backend: str, find_gpu: Callable[[], int | None] = lambda: None, exact: bool = False
    ) -> None:
        self._backend, self._find_gpu = backend, find_gpu
        self._exact = exact or backend != "faiss"
        self._version: object = None
        self._base: tuple[IvfIndex, IndexRecord] | None = None
        self._tail: Tail
        self._is_checked = False
        self._searches = 0

    def search(self, store: StoreReader, query: Query) -> list[Hit]:
        """Return `k` of the best files or, with `moments`, windows. Ties go by path, then time.

        A deeper approximate search may find hits that an earlier page missed. So depths are fixed,
        and each adds its new hits after those of the one before: pages never overlap.
        """
        if not self._is_checked and not store.index_record():  # a large store would take seconds
            store.check_items()
        self._is_checked = True
        self._searches += 1
        query = replace(query, only=fit_filter(store, query.only))
        wanted = query.offset + query.k
        found: dict[tuple[int, int], _Ranked] = {}
        depth = _FIRST_DEPTH if store.index_record() and not self._exact else wanted
        while True:
            ranked = self._rank(store, replace(query, k=depth))
            for pair in ranked:
                found.setdefault((pair[1].item, pair[1].id if query.moments else 0), pair)
            if len(found) >= wanted or len(ranked) < depth:
                break
            depth *= 4
        return [
            Hit(
                w.path,
                score,
                _best_moment(store, w, query.vector),
                w.item,
                store.parsed(w.metadata),
            )
            for score, w in sorted(list(found.values())[query.offset : wanted], key=_order)
        ]

    def _rank(self, store: StoreReader, query: Query) -> list[_Ranked]:
        ranked: list[_Ranked] = []
        for ids, bound in self._proposals(store, query):
            windows = store.active_windows(ids, query.only)
            ranked = sorted(((float(w.vector @ query.vector), w) for w in windows), key=_order)
            if not query.moments:
                ranked = sorted({p[1].item: p for p in reversed(ranked)}.values(), key=_order)
            is_full = len(ranked) >= query.k and ranked[query.k - 1][0] >= bound
            if is_full or bound < query.min_score:
                break
        return [pair for pair in ranked[: query.k] if pair[0] >= query.min_score]

    def _proposals(self, store: StoreReader, query: Query) -> Iterator[tuple[list[int], float]]:
        """Yield ever more windows, and about the best score that any other could have.

        Windows of deleted files, further windows of one file, and a filter use proposals up.
        """
        passing = None if query.only == ALL else store.matching_windows(query.only, _MANY)
        among = list(set(passing)) if passing is not None and len(passing) < _MANY else None
        if among is not None and len(among) < _FEW:
            yield among, -math.inf
            return
        self._catch_up(store)
        count, rounds = RESCORED * query.k, 0
        while True:
            if passing and not among and rounds == _BLIND_ROUNDS:
                among, count = store.matching_windows(query.only), RESCORED * query.k
            ids, lasts = self._nearest(query, count, among)
            yield ids, max((_score(store, last, query) for last in lasts), default=-math.inf)
            if not lasts:
                return
            count, rounds = 4 * count, rounds + 1

    def _nearest(
        self, query: Query, count: int, among: list[int] | None
    ) -> tuple[list[int], list[int | None]]:
        """Return proposals, and the last from each index that has more; None if that is unknown."""
        ids: list[int] = []
        lasts: list[int | None] = []
        if self._tail:
            found = self._tail.nearest(query.vector, len(self._tail) if among else count)
            ids += (found[np.isin(found, among)] if among else found)[:count].tolist()
            lasts += ids[-1:] if len(ids) == count else []
        if self._base:
            index, record = self._base
            vector, wanted = query.vector[None], min(count, index.rows)
            for kind in ("example", "text"):
                # More hits lie in more lists. Those that pass a filter may lie in any.
                probes = round(record.probes[kind] * max(1, count / RESCORED / 10) ** 0.75)
                probes = index.lists if among or count >= index.rows else probes
                [scores], [own] = index.nearest(vector, wanted, probes, among)
                if probes >= index.lists or scores[min(9, wanted - 1)] >= record.near_score:
                    break
            ids += own[own >= 0].tolist()
            if own[-1] >= 0 and count < index.rows:
                lasts.append(int(own[-1]))
            elif probes < index.lists:
                lasts.append(None)
        return ids, lasts

    def _catch_up(self, store: StoreReader) -> None:
        settings = store.settings()
        assert settings
        record = None if self._exact else store.index_record()
        # A restore may write the index's file anew, or bring it only after the database.
        index_file = file_state(record.path(store.folder)) if record else None
        version = settings.store_id, store.setting(COMPACTED_SETTING), record, index_file
        # Mapping makes a lone search quick, but a copy over a mapped file kills those who read it.
        in_memory = record is not None and self._searches > 1 and _fits_in_memory(record)
        must_unmap = in_memory and self._base is not None and self._base[0].is_mapped
        is_current = self._version == version and not must_unmap and self._tail.agrees_with(store)
        self._version = None  # an interrupted update is not used again
        if not is_current:
            self._base = None  # or two would be in memory at once
            self._base = _open_base(store, record, in_memory) if record else None
            index = open_index(self._backend, settings.card.dimension, self._find_gpu)
            self._tail = Tail(index, after=self._base[1].covers if self._base else 0)
        self._tail.add_new_windows(store)
        self._version = version


def _order(pair: _Ranked) -> tuple[float, str, int]:
    return -pair[0], pair[1].path, pair[1].start_us


def _fits_in_memory(record: IndexRecord) -> bool:
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return record.size < memory_bytes * _MEMORY_SHARE


def _open_base(
    store: StoreReader, record: IndexRecord, in_memory: bool
) -> "tuple[IvfIndex, IndexRecord] | None":
    """Without it a search is exact: slower, and still right."""
    from reelvec.search._ivf import IvfIndex

    with suppress(OSError, RuntimeError, MemoryError):
        if record.is_whole(store.folder):
            return IvfIndex.open(record.path(store.folder), in_memory), record
    if record == _latest_record(store):
        logging.getLogger(__name__).warning(record.complaint(store.folder))
    return None


def _latest_record(store: StoreReader) -> IndexRecord | None:
    """A writer deletes the index that it replaces, though an older snapshot names it."""
    with snapshot(store.folder) as now:
        return now.index_record()


def _score(store: StoreReader, window: int | None, query: Query) -> float:
    query_text = "SELECT vector, checksum FROM windows WHERE id = ?"
    row = store.connection.execute(query_text, (window,)).fetchone()
    return float(np.frombuffer(store.checked(*row), "<f4") @ query.vector) if row else math.inf


def _best_moment(store: StoreReader, window: StoredWindow, query: NDArray[np.float32]) -> float:
    times_us, frames = ([], None) if window.is_imported else store.window_frames(window.id)
    if frames is None:
        return window.start_us / MICROSECONDS
    return times_us[int(np.argmax(unit_length(frames) @ query))] / MICROSECONDS
