"""A query vector to hits: the index proposes windows, and the store has the last word."""

from array import array
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from reelvec.media.sampling import MICROSECONDS
from reelvec.results import Hit
from reelvec.search.index import VectorIndex, open_index
from reelvec.store.reader import Reader, StoredWindow
from reelvec_kernels import unit_length


class Searcher:
    """Keeps an index between queries, and adds what was written since. One caller at a time."""

    def __init__(self, backend: str, find_gpu: Callable[[], int | None] = lambda: None) -> None:
        self._backend, self._find_gpu = backend, find_gpu
        self._index: VectorIndex | None = None
        self._store_id = ""
        self._ids = array("q")  # window id by index row

    def search(self, store: Reader, query: NDArray[np.float32], k: int, moments: bool) -> list[Hit]:
        """Return the `k` best files or, with `moments`, windows. Ties go by path, then time."""
        index = self._catch_up(store)
        ranked: list[tuple[float, StoredWindow]] = []
        count = 0
        # Windows of deleted files, and further windows of one file, use up proposals.
        while len(ranked) < k and count < len(self._ids):
            count = min(max(4 * count, 2 * k), len(self._ids))
            windows = store.active_windows([self._ids[row] for row in index.nearest(query, count)])
            ranked = [(float(window.vector @ query), window) for window in windows]
            ranked.sort(key=lambda pair: (-pair[0], pair[1].path, pair[1].start_us))
            if not moments:
                best: dict[str, tuple[float, StoredWindow]] = {}
                for pair in ranked:
                    best.setdefault(pair[1].path, pair)
                ranked = list(best.values())
        return [
            Hit(window.path, score, _best_moment(store, window, query))
            for score, window in ranked[:k]
        ]

    def _catch_up(self, store: Reader) -> VectorIndex:
        settings = store.settings()
        assert settings
        newest = self._ids[-1] if self._ids else 0
        index, self._index = self._index, None  # an interrupted update is not used again
        if index is None or settings.store_id != self._store_id or store.newest_window() < newest:
            index = open_index(self._backend, settings.card.dimension, self._find_gpu)
            self._store_id, self._ids, newest = settings.store_id, array("q"), 0
        for ids, vectors in store.windows_after(newest):
            index.add(vectors)
            self._ids.extend(ids)
        self._index = index
        return index


def _best_moment(store: Reader, window: StoredWindow, query: NDArray[np.float32]) -> float:
    times_us, frames = store.window_frames(window.id)
    if frames is None:
        return window.start_us / MICROSECONDS
    return times_us[int(np.argmax(unit_length(frames) @ query))] / MICROSECONDS
