"""Turns a query vector into hits: indexes propose windows, and the store has the last word.

An index knows nothing of items. It may propose a deleted file's window, or one that a filter
rejects, and an approximate index's scores are rough. So each candidate is looked up in the store
and scored exactly, and the indexes are asked for more until no further window could be a hit.
"""

import logging
import math
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reelvec.errors import InputError
from reelvec.media.sampling import MICROSECONDS
from reelvec.results import Hit
from reelvec.runtimes.encoder import Encoder
from reelvec.runtimes.selection import cpu_plan
from reelvec.search.approximate import CANDIDATES_PER_HIT, ApproximateIndex, IvfIndex
from reelvec.search.exact import Candidates, ExactIndex, FindGpu, file_state
from reelvec.store.filters import (
    NO_FILTER,
    Filter,
    check_prefix,
    fit_filter,
    passing_window_ids,
    passing_windows,
)
from reelvec.store.reader import StoreReader, snapshot
from reelvec.store.records import COMPACTIONS_SETTING, IndexRecord, StoredWindow
from reelvec_kernels import unit_length

_FEW_WINDOWS = 1000  # if fewer pass a filter, all are simply scored
_MANY_WINDOWS = 5000  # if this many pass, the indexes are first asked with no regard to the filter
_UNFILTERED_ROUNDS = 3  # how often they are asked so
_FIRST_DEPTH = 10  # a search's depth is how many hits it looks for
_GROWTH = 4  # of a search's depth, and of the count of candidates, from one round to the next
_MEMORY_SHARE = 0.125  # of the machine's; a larger approximate index stays mapped


@dataclass(frozen=True)
class Query:
    """One search, with its arguments checked.

    Attributes:
        vector: What to look for, at unit length.
        k: How many hits to return.
        moments: Whether every window may be a hit. Otherwise an item appears once, at its best.
        only: The filter that an item must pass.
        min_score: The lowest cosine that counts as a hit.
        offset: How many of the best hits to skip.
    """

    vector: NDArray[np.float32]
    k: int
    moments: bool = False
    only: Filter = NO_FILTER
    min_score: float = -math.inf
    offset: int = 0


class _ScoredWindow(NamedTuple):
    """A stored window, and its exact cosine to the query."""

    score: float
    window: StoredWindow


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
    """An engine's two searchers, the exact one and the default one, each made when first needed."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._searchers: dict[bool, Searcher] = {}  # by whether they are exact

    def close(self) -> None:
        with self.lock:
            self._searchers.clear()

    def search(self, store: StoreReader, encoder: Encoder, query: Query, exact: bool) -> list[Hit]:
        """Return a query's hits.

        Take `lock` before the snapshot, so that no snapshot is older than the indexes in memory.
        """
        if exact not in self._searchers:
            backend = cpu_plan(encoder.request, "").search.name
            self._searchers[exact] = Searcher(backend, encoder.search_gpu, exact)
        hits = self._searchers[exact].search(store, query)
        if not hits:
            check_prefix(store, query.only.prefix)
        return hits


class Searcher:
    """Searches one store, for one caller at a time.

    It keeps its indexes between queries, and adds what was written since. The store's approximate
    index, if it has one and `exact` is off, covers the older windows. The rest are in memory.
    """

    def __init__(self, backend: str, find_gpu: FindGpu = lambda: None, exact: bool = False) -> None:
        self._backend = backend
        self._find_gpu = find_gpu
        self._is_exact = exact or backend != "faiss"
        self._approximate: ApproximateIndex | None = None
        self._in_memory: ExactIndex  # made by the first `_catch_up`
        self._store_version: object = None  # what the two indexes were made from
        self._search_count = 0

    def search(self, store: StoreReader, query: Query) -> list[Hit]:
        """Return `k` of the best items or, with `moments`, windows. Ties go by path, then time."""
        if self._search_count == 0 and not store.index_record():  # a large store would take seconds
            store.check_items()
        self._search_count += 1
        query = replace(query, only=fit_filter(store, query.only))
        wanted = query.offset + query.k
        page = self._find_in_stable_order(store, query, wanted)[query.offset : wanted]
        return [_make_hit(store, scored, query) for scored in sorted(page, key=_best_first)]

    def _find_in_stable_order(
        self, store: StoreReader, query: Query, wanted: int
    ) -> list[_ScoredWindow]:
        """Return at least `wanted` hits, if there are as many, in an order that all pages share.

        A deeper approximate search may find hits that an earlier page missed. So depths are fixed,
        and each adds its new hits after those of the one before: pages never overlap.
        """
        is_approximate = store.index_record() and not self._is_exact
        depth = _FIRST_DEPTH if is_approximate else wanted
        found: dict[tuple[int, int], _ScoredWindow] = {}
        while True:
            best = self._best_windows(store, query, depth)
            for scored in best:
                moment = scored.window.id if query.moments else 0
                found.setdefault((scored.window.item, moment), scored)
            if len(found) >= wanted or len(best) < depth:
                return list(found.values())
            depth *= _GROWTH

    def _best_windows(self, store: StoreReader, query: Query, depth: int) -> list[_ScoredWindow]:
        """Return the `depth` best hits in order, scoring candidates until none could be better."""
        ranked: list[_ScoredWindow] = []
        for ids, score_bound in self._candidate_rounds(store, query, depth):
            ranked = _rank(store, query, ids)
            is_complete = len(ranked) >= depth and ranked[depth - 1].score >= score_bound
            if is_complete or score_bound < query.min_score:
                break
        return [scored for scored in ranked[:depth] if scored.score >= query.min_score]

    def _candidate_rounds(
        self, store: StoreReader, query: Query, depth: int
    ) -> Iterator[tuple[list[int], float]]:
        """Yield ever more window ids, each time with about the best score that any other may have.

        Windows of deleted files, further windows of one file, and a filter use candidates up.
        """
        among = None  # the only windows that the indexes may propose
        is_broad_filter = False
        if query.only != NO_FILTER:
            passing = passing_window_ids(store, query.only, _MANY_WINDOWS)
            is_broad_filter = len(passing) >= _MANY_WINDOWS
            if not is_broad_filter:
                among = list(set(passing))
        if among is not None and len(among) < _FEW_WINDOWS:
            yield among, -math.inf
            return

        self._catch_up(store)
        count = CANDIDATES_PER_HIT * depth
        rounds = 0
        while True:
            if is_broad_filter and rounds == _UNFILTERED_ROUNDS:
                # What passes the filter lies far from the query.
                among = passing_window_ids(store, query.only)
                count = CANDIDATES_PER_HIT * depth
            answers = self._ask_indexes(query, count, among)
            ids = [window for answer in answers for window in answer.ids]
            bounds = [_score_bound(store, query, answer) for answer in answers if answer.has_more]
            yield ids, max(bounds, default=-math.inf)
            if not bounds:
                return
            count *= _GROWTH
            rounds += 1

    def _ask_indexes(self, query: Query, count: int, among: list[int] | None) -> list[Candidates]:
        answers = []
        if len(self._in_memory) > 0:
            answers.append(self._in_memory.candidates(query.vector, count, among))
        if self._approximate:
            answers.append(self._approximate.candidates(query.vector, count, among))
        return answers

    def _catch_up(self, store: StoreReader) -> None:
        """Add the store's new windows to the indexes, or make them anew if more has changed."""
        settings = store.known_settings()
        record = None if self._is_exact else store.index_record()
        # A restore may write the index's file anew, or bring it only after the database.
        index_file = file_state(record.path(store.folder)) if record else None
        version = settings.store_id, store.setting(COMPACTIONS_SETTING), record, index_file
        # Mapping makes a lone search quick, but a copy over a mapped file kills those who read it.
        reads_file_whole = record is not None and self._search_count > 1 and _fits_in_memory(record)
        is_mapped = self._approximate is not None and self._approximate.ivf.is_mapped
        is_current = (
            self._store_version == version
            and not (reads_file_whole and is_mapped)
            and self._in_memory.agrees_with(store)
        )
        self._store_version = None  # so that an interrupted update is not used again
        if not is_current:
            self._approximate = None  # or two would be in memory at once
            if record:
                self._approximate = _open_approximate(store, record, reads_file_whole)
            covered = self._approximate.record.covers if self._approximate else 0
            dimension = settings.card.dimension
            self._in_memory = ExactIndex(self._backend, dimension, self._find_gpu, after=covered)
        self._in_memory.add_new_windows(store)
        self._store_version = version


def _rank(store: StoreReader, query: Query, ids: list[int]) -> list[_ScoredWindow]:
    """Score the candidates that pass the filter, best first. Unless `moments`, one per item."""
    windows = passing_windows(store, query.only, ids)
    ranked = [_ScoredWindow(float(window.vector @ query.vector), window) for window in windows]
    ranked.sort(key=_best_first)
    if query.moments:
        return ranked
    best_by_item: dict[int, _ScoredWindow] = {}
    for scored in ranked:
        best_by_item.setdefault(scored.window.item, scored)
    return list(best_by_item.values())


def _best_first(scored: _ScoredWindow) -> tuple[float, str, int]:
    return -scored.score, scored.window.path, scored.window.start_us


def _score_bound(store: StoreReader, query: Query, answer: Candidates) -> float:
    """Return about the best score of the windows that an index has not proposed yet."""
    vector = None if answer.last_id is None else store.window_vector(answer.last_id)
    return math.inf if vector is None else float(vector @ query.vector)


def _make_hit(store: StoreReader, scored: _ScoredWindow, query: Query) -> Hit:
    window = scored.window
    return Hit(
        path=window.path,
        score=scored.score,
        seconds=_best_frame_time_us(store, window, query) / MICROSECONDS,
        id=window.item,
        metadata=store.parse_json(window.metadata),
        start_seconds=window.start_us / MICROSECONDS,
        end_seconds=window.end_us / MICROSECONDS,
    )


def _best_frame_time_us(store: StoreReader, window: StoredWindow, query: Query) -> int:
    """Return the time of the window's frame that fits the query best. With no frames, its start."""
    if window.is_imported:
        return window.start_us
    times_us, frames = store.window_frames(window.id)
    if frames is None:
        return window.start_us
    best_time_us = times_us[int(np.argmax(unit_length(frames) @ query.vector))]
    return max(best_time_us, window.start_us)  # a frame may have come on screen before its scene


def _fits_in_memory(record: IndexRecord) -> bool:
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return record.size < memory_bytes * _MEMORY_SHARE


def _open_approximate(
    store: StoreReader, record: IndexRecord, in_memory: bool
) -> ApproximateIndex | None:
    """Open the store's index, or warn that it is damaged. Without it, a search is only slower."""
    with suppress(OSError, RuntimeError, MemoryError):
        if record.is_whole(store.folder):
            return ApproximateIndex(IvfIndex.open(record.path(store.folder), in_memory), record)
    # A writer deletes the index that it replaces, though an older snapshot names it. That is fine.
    with snapshot(store.folder) as latest:
        if latest.index_record() == record:
            logging.getLogger(__name__).warning(record.damage_message(store.folder))
    return None
