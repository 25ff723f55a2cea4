"""Turns a query vector into hits: indexes propose windows, and the store has the last word.

An index knows nothing of items. It may propose a deleted file's window, or one that a filter
rejects, and an approximate index's scores are rough. So each candidate is looked up in the store
and scored exactly, and the indexes are asked for more until no further window could be a hit.
"""

import itertools
import logging
import math
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reelvec.errors import InputError
from reelvec.media.sampling import MICROSECONDS
from reelvec.results import Hit
from reelvec.runtimes.encoder import Encoder
from reelvec.runtimes.selection import cpu_plan
from reelvec.search.approximate import open_index
from reelvec.search.compressed import CompressedIndex
from reelvec.search.exact import Candidates, ExactIndex, FindGpu, Integers, Vectors, Wanted
from reelvec.store.database import file_state
from reelvec.store.filters import NO_FILTER, Filter, FittedFilter, check_prefix
from reelvec.store.kept_snapshot import KeptSnapshot, ResultT
from reelvec.store.reader import StoreReader, snapshot
from reelvec.store.records import COMPACTIONS_SETTING, IndexRecord, StoredWindow
from reelvec_kernels import unit_length

_CHECKED_WINDOWS = 50_000  # in a larger store, checking the items would take up to seconds
_FEW_WINDOWS = 1000  # if fewer pass a filter, no index is loaded for them
_MANY_ITEMS = 20_000  # if this many pass, the indexes are first asked with no regard to the filter
_UNFILTERED_ROUNDS = 2  # how often they are asked so
_SPARE_HITS = 1.4  # times as many as should give enough that pass, so that one round mostly does
_LEAST_SHARE = 0.05  # of the items; a sample of them tells no smaller share from none
_FIRST_DEPTH = 10  # a search's depth is how many hits it looks for
_GROWTH = 4  # of a search's depth, and of the hits that indexes are asked for, in each round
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


class _PassingItems:
    """What a search knows beforehand of the items that pass its filter.

    Attributes:
        filter: The filter, which has the last word on each candidate.
        share: About what share of all items they are.
        samplings: Theirs, each once. It is None if they are so many that listing them is slow.
    """

    def __init__(self, store: StoreReader, only: Filter) -> None:
        self.filter = FittedFilter(store, only)
        self.share = 1.0
        self.samplings: Integers | None = None
        if only == NO_FILTER:
            return
        breadth = self.filter.breadth()
        self.share = max(breadth.share, _LEAST_SHARE)
        if breadth.items < _MANY_ITEMS or breadth.share < _LEAST_SHARE:
            samplings = self.filter.samplings(_MANY_ITEMS)
            if len(samplings) < _MANY_ITEMS:
                self.samplings = _distinct(samplings)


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
        self._lock = threading.Lock()
        self._snapshot = KeptSnapshot()
        self._searchers: dict[bool, Searcher] = {}  # by whether they are exact

    def close(self) -> None:
        with self._lock:
            self._searchers.clear()
            self._snapshot.close()

    def read(self, folder: Path, action: Callable[[StoreReader], ResultT]) -> ResultT:
        """Return what an action makes of a snapshot. It may be run twice.

        Actions take turns, so that no snapshot is older than the indexes in memory.
        """
        with self._lock:
            return self._snapshot.read(folder, action, undo=self._searchers.clear)

    def search(self, store: StoreReader, encoder: Encoder, query: Query, exact: bool) -> list[Hit]:
        """Return a query's hits. Call it from an action that is given to `read`."""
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
        self._approximate: CompressedIndex | None = None
        self._in_memory: ExactIndex  # made by the first `_catch_up`
        self._store_version: object = None  # what the two indexes were made from
        self._search_count = 0

    def search(self, store: StoreReader, query: Query) -> list[Hit]:
        """Return `k` of the best items or, with `moments`, windows. Ties go by path, then time."""
        if self._search_count == 0 and not store.has_windows(_CHECKED_WINDOWS):
            store.check_items()
        self._search_count += 1
        passing = _PassingItems(store, query.only)
        wanted = query.offset + query.k
        page = self._find_in_stable_order(store, query, passing, wanted)[query.offset : wanted]
        seconds = best_frame_seconds(store, [scored.window for scored in page], query.vector)
        page.sort(key=_best_first)
        return [_make_hit(store, scored, seconds[scored.window.id]) for scored in page]

    def _find_in_stable_order(
        self, store: StoreReader, query: Query, passing: _PassingItems, wanted: int
    ) -> list[_ScoredWindow]:
        """Return at least `wanted` hits, if there are as many, in an order that all pages share.

        A deeper approximate search may find hits that an earlier page missed. So depths are fixed,
        and each adds its new hits after those of the one before: pages never overlap.
        """
        is_approximate = store.index_record() and not self._is_exact
        depth = _FIRST_DEPTH if is_approximate else wanted
        found: dict[tuple[int, int], _ScoredWindow] = {}
        while True:
            best = self._best_windows(store, query, passing, depth)
            for scored in best:
                moment = scored.window.id if query.moments else 0
                found.setdefault((scored.window.item, moment), scored)
            if len(found) >= wanted or len(best) < depth:
                return list(found.values())
            depth *= _GROWTH

    def _best_windows(
        self, store: StoreReader, query: Query, passing: _PassingItems, depth: int
    ) -> list[_ScoredWindow]:
        """Return the `depth` best hits in order, scoring candidates until none could be better."""
        ranked: list[_ScoredWindow] = []
        for ids, score_bound in self._candidate_rounds(store, query, passing, depth):
            ranked = _rank(query, passing.filter.windows(ids))
            is_complete = len(ranked) >= depth and ranked[depth - 1].score >= score_bound
            if is_complete or score_bound < query.min_score:
                break
        return [scored for scored in ranked[:depth] if scored.score >= query.min_score]

    def _candidate_rounds(
        self, store: StoreReader, query: Query, passing: _PassingItems, depth: int
    ) -> Iterator[tuple[list[int], float]]:
        """Yield ever more window ids, each time with about the best score that any other may have.

        Windows of deleted files, further windows of one file, and a filter use candidates up.
        """
        among = passing.samplings  # the only ones whose windows the indexes may propose
        is_broad_filter = query.only != NO_FILTER and among is None
        if among is not None and len(among) < _FEW_WINDOWS and not self._approximate:
            ids = store.sampling_window_ids(among.tolist(), _FEW_WINDOWS)
            if len(ids) < _FEW_WINDOWS:
                yield ids, -math.inf
                return

        self._catch_up(store)
        hits = math.ceil(depth * _SPARE_HITS / passing.share) if is_broad_filter else depth
        for round_number in itertools.count():
            if is_broad_filter and round_number == _UNFILTERED_ROUNDS:
                # What passes the filter lies far from the query.
                among = _distinct(passing.filter.samplings())
                hits = depth
            answers = self._ask_indexes(store, query, Wanted(hits, query.moments, among))
            ids = [window for answer in answers for window in answer.ids]
            bounds = [answer.bound for answer in answers if answer.has_more]
            yield ids, max(bounds, default=-math.inf)
            if not bounds:
                return
            hits *= _GROWTH

    def _ask_indexes(self, store: StoreReader, query: Query, wanted: Wanted) -> list[Candidates]:
        answers = []
        if len(self._in_memory) > 0:
            answers.append(self._in_memory.candidates(store, query.vector, wanted))
        if self._approximate:
            answers.append(self._approximate.candidates(query.vector, wanted))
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
        is_mapped = self._approximate is not None and self._approximate.is_mapped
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
            covered = record.covers if record and self._approximate else 0
            dimension = settings.card.dimension
            self._in_memory = ExactIndex(self._backend, dimension, self._find_gpu, after=covered)
        self._in_memory.add_new_windows(store)
        self._store_version = version


def _rank(query: Query, windows: list[StoredWindow]) -> list[_ScoredWindow]:
    """Score some windows, best first. Unless `moments`, an item keeps only its best."""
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


def _distinct(numbers: Integers) -> Integers:
    """Return numbers that are all positive, each once. `np.unique` takes several times as long."""
    ordered = np.sort(numbers)
    distinct: Integers = ordered[np.diff(ordered, prepend=0) > 0]
    return distinct


def _make_hit(store: StoreReader, scored: _ScoredWindow, seconds: float) -> Hit:
    window = scored.window
    return Hit(
        path=window.path,
        score=scored.score,
        seconds=seconds,
        id=window.item,
        metadata=store.parse_json(window.metadata),
        start_seconds=window.start_us / MICROSECONDS,
        end_seconds=window.end_us / MICROSECONDS,
    )


def best_frame_seconds(
    store: StoreReader, windows: list[StoredWindow], query: Vectors
) -> dict[int, float]:
    """Return, by id, when each window shows its frame that fits the query best, or else begins."""
    times_us: dict[int, int] = {}
    if ids := [window.id for window in windows if not window.is_imported]:
        places, frames = store.frames_of_windows(ids)
        scores = np.einsum("nd,d->n", unit_length(frames), query)
        for frame in np.argsort(-scores, kind="stable"):
            window_id, time_us = places[frame]
            times_us.setdefault(window_id, time_us)
    # A frame may have come on screen before its scene.
    return {
        window.id: max(times_us.get(window.id, 0), window.start_us) / MICROSECONDS
        for window in windows
    }


def _fits_in_memory(record: IndexRecord) -> bool:
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return record.size < memory_bytes * _MEMORY_SHARE


def _open_approximate(
    store: StoreReader, record: IndexRecord, in_memory: bool
) -> CompressedIndex | None:
    """Open the store's index, or warn that it is damaged. Without it, a search is only slower."""
    if index := open_index(store, record, in_memory):
        return index
    # A writer deletes the index that it replaces, though an older snapshot names it. That is fine.
    with snapshot(store.folder) as latest:
        if latest.index_record() == record:
            logging.getLogger(__name__).warning(record.damage_message(store.folder))
    return None
