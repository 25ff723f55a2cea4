"""The approximate index of a large store: compressed copies of its windows, and their file.

A search narrows the windows down in three steps, each more precise than the one before:

1. A `Shortlister` picks a thousand or so, from up to 64 bytes a window. Only a very large store
   has any: one for texts and one for examples, since the two kinds of query lie far apart.
2. `ByteCodes` score the shortlist, or all that passes a filter, from a byte for each dimension.
3. The caller scores the few best exactly, from the store.

A *row* is a window's position in the index. Rows are in the order of the windows' ids. FAISS is
optional and slow to load, so it is imported only where it is used.
"""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from reelvec.search.exact import Candidates, Integers, Vectors, Wanted

Parts = dict[str, NDArray[Any]]  # the arrays in an index's file, by name

RECALL_AT = 10  # the count of hits for which a shortlister's probes are measured
_ROWS_PER_PROBE = 5  # a shortlist is this many times as long as the count of its probes
_ROWS_PER_HIT = 8  # as the best rows may be of only a few files
_FILES_PER_HIT = 2
_KIND_MARGIN = 2  # standard deviations, as real texts are more varied than the made-up ones
_LONGEST_SHORTLIST = 0.125  # as a share of the rows; beyond it, scoring them all is faster
_GATHERED_ROWS = 512  # so few stay in the processor's cache
_BLOCK_ROWS = 16_384
_PROJECTED_WIDTH = 256
_UNSEEN_VARIANCE = 0.5  # as a share of the training queries' own, for queries unlike any of them
_SAMPLES_PER_LIST = 40
_TRAINING_ITERATIONS = 8
_ALIGNMENT = 64
_LONE_QUERY_SCAN = 11  # FAISS's own choice groups queries by list, and takes 1.5x as long for one


class ByteCodes:
    """Vectors at one byte for each dimension, which divides that dimension's range evenly.

    Attributes:
        ranges: Each dimension's lowest value, and the width of its range, [2, D].
        codes: The bytes, [rows, D].
    """

    def __init__(self, ranges: Vectors, codes: NDArray[np.uint8]) -> None:
        import faiss

        self.ranges = ranges
        self.codes = codes
        self._rounding_errors = ranges[1] / 255 / math.sqrt(12)  # standard deviations
        self._quantizer = faiss.ScalarQuantizer(codes.shape[1], faiss.ScalarQuantizer.QT_8bit)
        faiss.copy_array_to_vector(ranges.ravel(), self._quantizer.trained)
        # Its few bytes are never freed: setting `thisown` corrupts the types of FAISS's wrapper.
        self._scanner = self._quantizer.select_InvertedListScanner(
            faiss.METRIC_INNER_PRODUCT, None, False, None, False
        )

    def put(self, first_row: int, vectors: Vectors) -> None:
        self.codes[first_row : first_row + len(vectors)] = self._quantizer.compute_codes(vectors)

    def vectors(self, rows: Integers | slice) -> Vectors:
        """Return the vectors that some rows stand for, [N, D]."""
        decoded: Vectors = self._quantizer.decode(self.codes[rows])
        return decoded

    def can_hold(self, vectors: Vectors) -> bool:
        """Say whether each vector loses less by being cut to the ranges than by being rounded."""
        lowest, widths = self.ranges
        cut_off = vectors - np.clip(vectors, lowest, lowest + widths)
        return bool(np.linalg.norm(cut_off, axis=1).max() <= np.linalg.norm(self._rounding_errors))

    def score_error(self, query: Vectors) -> float:
        """Return how far a rough score may be from the exact one: three standard deviations."""
        return 3 * float(np.linalg.norm(query * self._rounding_errors))

    def best(self, query: Vectors, count: int, rows: Integers | None) -> tuple[Vectors, Integers]:
        """Return up to `count` rough scores, best first, and their rows. Of `rows`, or of all."""
        from faiss import swig_ptr

        count = max(1, min(count, len(self.codes)))
        scores = np.full(count, -np.inf, np.float32)  # these two are a heap, which FAISS fills
        found = np.full(count, -1, np.int64)
        heap = swig_ptr(scores), swig_ptr(found), count
        query = np.ascontiguousarray(query, np.float32)
        self._scanner.set_query(swig_ptr(query))
        for block_rows, codes in self._blocks(rows):
            self._scanner.scan_codes(len(codes), swig_ptr(codes), swig_ptr(block_rows), *heap)
        order = np.argsort(-scores)[: np.count_nonzero(found >= 0)]
        return scores[order], found[order]

    def _blocks(self, rows: Integers | None) -> Iterator[tuple[Integers, NDArray[np.uint8]]]:
        """Yield rows with their codes side by side in memory, as FAISS needs them."""
        if rows is None:
            yield np.arange(len(self.codes)), self.codes
            return
        for start in range(0, len(rows), _GATHERED_ROWS):
            block_rows = rows[start : start + _GATHERED_ROWS]
            yield block_rows, self.codes.take(block_rows, axis=0)


@dataclass
class Shortlister:
    """Picks the rows that are worth scoring, for queries of one kind.

    It projects the windows onto the directions in which such queries tell them apart, and keeps
    them in FAISS's inverted lists at 4 bits for two directions. A search visits only the lists
    that score best. Their number is its *probes*.

    Attributes:
        lists: FAISS's `IndexIVFPQFastScan`, labelled with rows.
        window_map: The projection of a window, less the mean of the windows, [D, P].
        query_map: The projection of a query, [D, P]. The product of the two ranks as a score does.
        window_mean: That mean, [D].
    """

    lists: Any
    window_map: Vectors
    query_map: Vectors
    window_mean: Vectors

    @classmethod
    def trained(cls, codes: ByteCodes, queries: Vectors, random: np.random.Generator) -> Self:
        """Return an empty shortlister that suits these windows, and queries like these."""
        import faiss

        row_count = len(codes.codes)
        list_count = round(math.sqrt(row_count))
        sample_size = min(row_count, list_count * _SAMPLES_PER_LIST)
        sample = codes.vectors(random.choice(row_count, sample_size, replace=False))
        mean = sample.mean(axis=0)
        sample -= mean
        window_map, query_map = _projections(sample, queries)
        width = window_map.shape[1]
        centroids = faiss.IndexFlat(width, faiss.METRIC_L2)
        lists = faiss.IndexIVFPQFastScan(
            centroids, width, list_count, width // 2, 4, faiss.METRIC_INNER_PRODUCT
        )
        lists.by_residual = True
        lists.cp.spherical = False
        lists.cp.niter = _TRAINING_ITERATIONS
        lists.cp.min_points_per_centroid = lists.pq.cp.min_points_per_centroid = 1  # or it warns
        lists.train(sample @ window_map)
        return cls(lists, window_map, query_map, mean)

    def add_new_rows(self, codes: ByteCodes) -> None:
        import faiss

        # A window joins the list that is nearest, but a query visits those that score best.
        self.lists.quantizer.metric_type = faiss.METRIC_L2
        for start in range(self.lists.ntotal, len(codes.codes), _BLOCK_ROWS):
            vectors = codes.vectors(slice(start, start + _BLOCK_ROWS))
            self.lists.add((vectors - self.window_mean) @ self.window_map)
        self.lists.quantizer.metric_type = faiss.METRIC_INNER_PRODUCT

    def shortlist(self, query: Vectors, probes: int, hits: int) -> Integers | None:
        """Return the rows among which a query's best hits probably are, or None for all rows."""
        probes = round(probes * math.sqrt(max(1, hits / RECALL_AT)))
        length = max(probes * _ROWS_PER_PROBE, 2 * hits * _ROWS_PER_HIT)
        if length > self.lists.ntotal * _LONGEST_SHORTLIST:
            return None
        self.lists.nprobe = min(probes, self.lists.nlist)
        self.lists.implem = _LONE_QUERY_SCAN
        projected = np.einsum("d,dp->p", query, self.query_map)  # `@` would wake BLAS's threads
        _, [rows] = self.lists.search(projected[None], length)
        found: Integers = rows[rows >= 0]  # FAISS pads a short answer with -1
        return found


def _projections(windows: Vectors, queries: Vectors) -> tuple[Vectors, Vectors]:
    """Return the maps of centred windows and of queries that keep most of their products.

    The space is stretched along each direction by as much as the queries extend along it. A
    distance between two windows then is the mean difference of their scores. Of that space, the
    directions in which the windows vary most are kept.
    """
    width = windows.shape[1]
    unseen = _UNSEEN_VARIANCE * max(float(queries.var(axis=0).sum()), 1e-3) / width
    extents, axes = np.linalg.eigh(queries.T @ queries / len(queries) + unseen * np.eye(width))
    stretch = axes * np.sqrt(extents)
    shrink = axes / np.sqrt(extents)
    _, directions = np.linalg.eigh(stretch.T @ (windows.T @ windows) @ stretch)  # weakest first
    pair_count = min(_PROJECTED_WIDTH, width) // 2
    # Neighbouring directions share 4 bits, so the strongest is put beside the weakest, and so on.
    strong = np.arange(width - 1, width - pair_count - 1, -1)
    weak = strong[::-1] - pair_count
    kept = directions[:, np.column_stack([strong, weak]).ravel()]
    return (stretch @ kept).astype(np.float32), (shrink @ kept).astype(np.float32)


class _Leaders(NamedTuple):
    """The rows that score best for a query. All scores are rough, and the best comes first."""

    rows: Integers
    scores: Vectors
    hit_scores: Vectors  # one for each row, or for each file
    best_left_out: float  # no row that was passed over scores more; -inf if there is none


@dataclass
class CompressedIndex:
    """A store's approximate index. It serves one caller at a time.

    Attributes:
        ids: Each row's window id.
        samplings: Each row's sampling, which the windows of one file share.
        codes: Each row's vector.
        queries: By kind, the queries [N, D] that its shortlister was trained and measured on.
        probes: By kind, the probes that find ten hits. A kind with none scores every row.
        shortlisters: By kind, those that are loaded. Get one from `shortlister`.
        unread: The parts of its file that no search has needed yet.
        is_mapped: Whether searches read its file as they go.
    """

    ids: Integers
    samplings: Integers
    codes: ByteCodes
    queries: dict[str, Vectors] = field(default_factory=dict)
    probes: dict[str, int] = field(default_factory=dict)
    shortlisters: dict[str, Shortlister] = field(default_factory=dict)
    unread: "PartReader | None" = None
    is_mapped: bool = False

    # Searching.

    def candidates(self, query: Vectors, wanted: Wanted) -> Candidates:
        """Return the windows that may be among the wanted hits, going by their rough scores."""
        if wanted.samplings is None:
            among = self._shortlist(query, wanted.hits)
            is_shortlist = among is not None
        else:
            among = self._rows_of(wanted.samplings)
            is_shortlist = False
        error = self.codes.score_error(query)
        leaders = self._leading_rows(query, among, wanted.hits)
        if not wanted.moments:
            leaders = self._leading_files(query, leaders, wanted.hits, error)
        rows = leaders.rows
        best_left_out = leaders.best_left_out
        if len(leaders.hit_scores) >= wanted.hits:
            # The last hit may be overrated by one error, and its rival underrated by another.
            least_rival = float(leaders.hit_scores[wanted.hits - 1]) - 2 * error
            rows = rows[leaders.scores >= least_rival]
            best_left_out = max(best_left_out, least_rival)
        ids = self.ids[rows].tolist()
        if best_left_out == -math.inf:
            return Candidates(ids, has_more=is_shortlist, bound=math.inf)
        return Candidates(ids, has_more=True, bound=best_left_out + error)

    def file_scores(self, query: Vectors, among: Integers | None, hits: int) -> Vectors:
        """Return the rough scores of the best files that have one of some rows, or of all files."""
        leaders = self._leading_rows(query, among, hits)
        return self._leading_files(query, leaders, hits, error=0).hit_scores[:hits]

    def _leading_rows(self, query: Vectors, among: Integers | None, hits: int) -> _Leaders:
        count = hits * _ROWS_PER_HIT
        scores, rows = self.codes.best(query, count, among)
        best_left_out = float(scores[-1]) if len(rows) == count else -math.inf
        return _Leaders(rows, scores, scores, best_left_out)

    def _leading_files(
        self, query: Vectors, leaders: _Leaders, hits: int, error: float
    ) -> _Leaders:
        """Return the rows that may be the best of their file, for the files of the leading rows.

        All rows of those files are scored, as a shortlist may lack a file's best one.
        """
        samplings = self.samplings[leaders.rows]
        firsts = np.sort(np.unique(samplings, return_index=True)[1])
        kept, left_out = np.split(firsts, [hits * _FILES_PER_HIT])
        best_left_out = float(leaders.scores[left_out].max(initial=leaders.best_left_out))

        all_rows = self._rows_of(samplings[kept])
        scores, rows = self.codes.best(query, len(all_rows), all_rows)
        _, bests, files = np.unique(self.samplings[rows], return_index=True, return_inverse=True)
        may_be_best = scores >= scores[bests][files] - 2 * error
        file_scores = scores[np.sort(bests)]
        return _Leaders(rows[may_be_best], scores[may_be_best], file_scores, best_left_out)

    def _rows_of(self, samplings: Integers) -> Integers:
        """Return all the rows of some distinct samplings."""
        rows, starts = self._rows_by_sampling
        samplings = samplings[samplings < len(starts) - 1]
        firsts = starts[samplings]
        counts = starts[samplings + 1] - firsts
        rows_before = np.cumsum(counts) - counts
        found: Integers = rows[np.repeat(firsts - rows_before, counts) + np.arange(counts.sum())]
        return found

    @cached_property
    def _rows_by_sampling(self) -> tuple[Integers, Integers]:
        """The rows in the order of their samplings, and where each sampling's begin among them."""
        starts = np.concatenate([[0], np.cumsum(np.bincount(self.samplings))])
        return np.argsort(self.samplings, kind="stable"), starts

    def _shortlist(self, query: Vectors, hits: int) -> Integers | None:
        """Return the rows to score, or None for all, as for a query of no known kind."""
        kind = self._kind_of(query)
        if kind is None or kind not in self.probes:
            return None
        shortlister = self.shortlister(kind)
        return shortlister.shortlist(query, self.probes[kind], hits) if shortlister else None

    def _kind_of(self, query: Vectors) -> str | None:
        """Return the kind of queries that a query is like, if any. A blend of two is of neither.

        It must be about as near to each kind's mean as the queries of its own kind are.
        """
        if not self.queries:
            return None
        nearness = np.einsum("kd,d->k", self._mean_queries, query)
        kinds = list(self.queries)
        for number in map(int, np.argsort(-nearness)):
            least, most = self._usual_nearness[kinds[number]]
            if np.all((least <= nearness) & (nearness <= most)):
                return kinds[number]
        return None

    @cached_property
    def _mean_queries(self) -> Vectors:
        return np.array([queries.mean(axis=0) for queries in self.queries.values()])

    @cached_property
    def _usual_nearness(self) -> dict[str, tuple[Vectors, Vectors]]:
        """By kind, the least and the greatest product of such a query with each mean query."""
        ranges = {}
        for kind, queries in self.queries.items():
            nearness = np.einsum("kd,nd->nk", self._mean_queries, queries)
            margin = _KIND_MARGIN * nearness.std(axis=0)
            ranges[kind] = nearness.min(axis=0) - margin, nearness.max(axis=0) + margin
        return ranges

    # The file.

    def shortlister(self, kind: str) -> Shortlister | None:
        """Return a kind's shortlister, which is read when first needed. A damaged one is none."""
        import faiss

        if kind not in self.shortlisters and self.unread:
            names = ("lists", "window_map", "query_map", "window_mean")
            try:
                lists, *maps = (self.unread.pop(f"{kind} {name}") for name in names)
            except ValueError:
                return None
            self.shortlisters[kind] = Shortlister(faiss.deserialize_index(lists), *maps)
        return self.shortlisters.get(kind)

    def save(self, path: Path) -> int:
        """Write the index, whose shortlisters must be loaded. Return the size of its first line."""
        import faiss

        parts: Parts = {"ranges": self.codes.ranges, "ids": self.ids, "samplings": self.samplings}
        for kind, shortlister in self.shortlisters.items():
            parts[f"{kind} queries"] = self.queries[kind]
            parts[f"{kind} lists"] = faiss.serialize_index(shortlister.lists)
            parts[f"{kind} window_map"] = shortlister.window_map
            parts[f"{kind} query_map"] = shortlister.query_map
            parts[f"{kind} window_mean"] = shortlister.window_mean
        return _write_parts(path, parts | {"codes": self.codes.codes})

    @classmethod
    def open(cls, path: Path, probes: dict[str, int], in_memory: bool) -> Self:
        """Map an index's file, so that only what searches need is read. Raises `ValueError`.

        One that is read `in_memory` instead outlasts what happens to its file, and its codes are
        checked too.
        """
        parts = PartReader(path, in_memory)
        codes = ByteCodes(parts.pop("ranges"), parts.pop("codes", is_checked=in_memory))
        kinds = [kind for kind in ("example", "text") if f"{kind} queries" in parts]
        queries = {kind: parts.pop(f"{kind} queries") for kind in kinds}
        ids = parts.pop("ids")
        samplings = parts.pop("samplings")
        return cls(ids, samplings, codes, queries, probes, unread=parts, is_mapped=not in_memory)

    @classmethod
    def from_inverted_lists(cls, path: Path, ids: Integers, samplings: Integers) -> Self:
        """Read the file of a store before format 5, which has the same codes in FAISS's lists.

        `ids` and `samplings` are those of the store's windows that the file covers.
        """
        import faiss
        from faiss.contrib.inspect_tools import get_invlist

        with path.open("rb") as file:
            index = faiss.read_index(faiss.PyCallbackIOReader(file.read))
        codes = np.zeros((len(ids), index.d), np.uint8)
        for number in range(index.nlist):
            list_ids, list_codes = get_invlist(index.invlists, number)
            rows = np.searchsorted(ids, list_ids)
            is_stored = np.searchsorted(ids, list_ids, side="right") > rows
            codes[rows[is_stored]] = list_codes[is_stored]
        ranges = faiss.vector_to_array(index.sq.trained).reshape(2, -1)
        return cls(ids, samplings, ByteCodes(ranges, codes))


class PartReader:
    """The arrays in an index's file. Its first line lists their names, types, shapes and hashes."""

    def __init__(self, path: Path, in_memory: bool) -> None:
        self._parts: dict[str, tuple[NDArray[Any], str]] = {}
        with path.open("rb") as file:
            head = file.readline()
            offset = len(head)
            for name, dtype, shape, digest in json.loads(head):
                offset += -offset % _ALIGNMENT
                file.seek(offset)
                if in_memory:
                    part = np.fromfile(file, dtype, math.prod(shape)).reshape(shape)
                else:
                    part = np.asarray(np.memmap(file, dtype, "r", offset, tuple(shape)))
                self._parts[name] = part, digest
                offset += part.nbytes

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    def pop(self, name: str, is_checked: bool = True) -> NDArray[Any]:
        """Hand an array over. Raises `ValueError` if it is missing or has changed."""
        part, digest = self._parts.pop(name, (None, ""))
        if part is None or (is_checked and xxh3_64_hexdigest(part.data) != digest):
            raise ValueError(f"the part {name!r} is damaged")
        return part


def _write_parts(path: Path, parts: Parts) -> int:
    """Write a file for a `PartReader`, and return the size of its first line."""
    parts = {name: np.ascontiguousarray(part) for name, part in parts.items()}
    table = [
        (name, part.dtype.str, part.shape, xxh3_64_hexdigest(part.data))
        for name, part in parts.items()
    ]
    with path.open("wb") as file:
        head_size = file.write(json.dumps(table).encode() + b"\n")
        for part in parts.values():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            file.write(part.data)
        file.flush()
        os.fsync(file.fileno())
    return head_size
