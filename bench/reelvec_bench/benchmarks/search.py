"""`reelvec bench search`: search in a large store, against exact search over vectors in memory.

The vectors are generated, and imported into the store from a Parquet file.
"""

import json
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as arrow
from numpy.typing import NDArray
from pyarrow import parquet

from reelvec import Engine, maintenance
from reelvec.media.files import Stamp
from reelvec.media.sampling import Window
from reelvec.store.reader import snapshot
from reelvec.store.writer import open_writer
from reelvec_bench.fixtures.footage import write_clips
from reelvec_bench.fixtures.models import TINY_VISION, quieten_transformers, save_random_clip
from reelvec_bench.harness import Harness, percentiles_ms, python_command, run_command, time_call
from reelvec_bench.report import Figures, ReportTable
from reelvec_kernels import top_k, unit_length

_Vectors = NDArray[np.float32]
_BLOCK_ROWS = 20_000
_K = 10
_REPEATS = 5
_EXACT_QUERIES = 6  # in each repeat, since exact search is slow
_FEW_QUERIES = 20
_SETTLE_SECONDS = 0.3  # for the last rival's threads to stop spinning
_ADDED_VIDEOS = 100
_FRAMES_PER_VIDEO = 16
_ROWS_PER_VIDEO = 20  # in the database: its frames, and what lists them
_VIDEOS_PER_COMMIT = 100
# It measures memory in a new process, which holds nothing else. Mapped pages of the index count.
_MEMORY_SCRIPT = """
import json, sys, numpy, psutil, reelvec, faiss

engine = reelvec.Engine(sys.argv[1])
queries = numpy.load(sys.argv[2])
process = psutil.Process()

def mapped_or_read():
    return process.memory_info().rss + process.io_counters().read_chars

assert engine.card  # which loads it before the count starts
before = mapped_or_read()
engine.search(vector=queries[0])
first = mapped_or_read() - before
for query in queries:
    engine.search(vector=query)
print(json.dumps({"first_search_mb": first / 1e6, "memory_mb": process.memory_info().rss / 1e6}))
"""


class Topics:
    """A source of unit vectors that cluster as embeddings do, in topics around a common mean.

    The topics are of unequal size. Within one, vectors vary along a tenth of the dimensions, and
    a little along all.
    """

    def __init__(self, width: int, count: int = 1000) -> None:
        random = np.random.default_rng(0)
        self._width = width
        mean = unit_length(random.normal(size=(1, width)))
        self._centres = 0.6 * mean + 0.55 * unit_length(random.normal(size=(count, width)))
        self._axes = unit_length(random.normal(size=(max(2, width // 10), width)))
        sizes = 1 / np.sqrt(np.arange(1, count + 1))
        self._shares = sizes / sizes.sum()

    def draw(self, rows: int, seed: int) -> _Vectors:
        """Return unit vectors [rows, width]."""
        random = np.random.default_rng(seed)
        axes = len(self._axes)
        vectors = self._centres[random.choice(len(self._centres), rows, p=self._shares)]
        vectors += random.standard_normal((rows, axes), np.float32) @ (self._axes * 0.5 / axes**0.5)
        vectors += random.standard_normal(vectors.shape, np.float32) * (0.3 / self._width**0.5)
        return unit_length(vectors)

    def blocks(self, rows: int) -> Iterator[_Vectors]:
        """Yield `rows` vectors a block at a time, the same ones on every call."""
        for start in range(0, rows, _BLOCK_ROWS):
            yield self.draw(min(_BLOCK_ROWS, rows - start), seed=1000 + start)


def write_parquet(path: Path, blocks: Iterator[_Vectors], first: int = 0) -> Path:
    """Write vectors for a store to import, numbered from `first`.

    Number 107 has the id "v107", and the metadata `hundredth`, which is 107 modulo 100.
    """
    writer = None
    start = first
    for block in blocks:
        rows, width = block.shape
        numbers = np.arange(start, start + rows)
        start += rows
        vectors = arrow.FixedSizeListArray.from_arrays(block.ravel(), width)
        ids = [f"v{number}" for number in numbers]
        table = arrow.table({"id": ids, "vector": vectors, "hundredth": numbers % 100})
        if writer is None:
            writer = parquet.ParquetWriter(path, table.schema, use_dictionary=False)
        writer.write_table(table)
    assert writer
    writer.close()
    return path


@dataclass(frozen=True)
class _SearchSetup:
    """The scenarios' inputs. `width` is the vectors', and `store_sizes` are in rows, ascending."""

    scratch: Path
    model: Path
    store_sizes: Sequence[int]
    width: int
    queries: int
    written_videos: int


def run_search(
    sizes: Sequence[int],
    width: int = 768,
    queries: int = 200,
    writes: int = 20_000,
    out: Path | None = None,
) -> Figures:
    """Measure a store of each of `sizes` rows, and the writer on `writes` videos."""
    quieten_transformers()
    with Harness(SCENARIOS, [], out) as harness:
        model = save_random_clip(harness.scratch / "model", TINY_VISION, width)
        harness.report |= {"width": width, "queries": queries}
        setup = _SearchSetup(harness.scratch, model, sorted(sizes), width, queries, writes)
        report = harness.run(setup)
    query_ms = [store["query_ms"]["mean"] for store in report["sizes"]]
    return report | {"growth": round(query_ms[-1] / query_ms[0], 2)}


def _stores(setup: _SearchSetup) -> list[Figures]:
    """Measure a store of each size, and delete it before the next, to spare the disk."""
    folder = setup.scratch / "run"
    results = []
    for rows in setup.store_sizes:
        folder.mkdir()
        results.append(_measure_store(setup, folder, rows))
        shutil.rmtree(folder)
    return results


def _measure_store(setup: _SearchSetup, folder: Path, rows: int) -> Figures:
    topics = Topics(setup.width)
    store = folder / "store"
    file = write_parquet(folder / "vectors.parquet", topics.blocks(rows))
    start = time.perf_counter()
    maintenance.import_vectors(store, file, setup.model, progress=True)
    figures: Figures = {"rows": rows, "import_seconds": round(time.perf_counter() - start, 1)}
    file.unlink()
    with Engine(store, frames=4) as engine:
        figures |= _measure_queries(engine, topics, rows, setup)
        figures |= _measure_memory(store, topics.draw(10 * setup.queries, seed=2), folder)
        figures["matrix_mb"] = rows * setup.width * 4 / 1e6
        figures |= _add_videos(engine, store, folder)
    return figures


def _measure_queries(engine: Engine, topics: Topics, rows: int, setup: _SearchSetup) -> Figures:
    """Measure speed and recall for three kinds of query, with all the vectors in memory."""
    matrix = np.empty((rows, setup.width), np.float32)  # filled in place, to hold it only once
    for start, block in zip(range(0, rows, _BLOCK_ROWS), topics.blocks(rows), strict=True):
        matrix[start : start + len(block)] = block
    queries = topics.draw(setup.queries, seed=1)  # none is in the store, or was used to tune it
    figures = _race_exact_search(engine, matrix, queries)
    figures["recall"] = _measure_recall(engine, matrix, queries)["recall"]
    texts = engine.embed_texts([f"query number {number}" for number in range(_FEW_QUERIES)])
    figures["far_queries"] = _measure_recall(engine, matrix, texts)
    few = queries[:_FEW_QUERIES]
    figures["one_percent_filter"] = _measure_recall(engine, matrix, few, hundredth=7)
    return figures


def _race_exact_search(engine: Engine, matrix: _Vectors, queries: _Vectors) -> Figures:
    """Time the engine against the faster of a BLAS product on all cores and FAISS's flat scan."""
    import faiss

    rivals: dict[str, Callable[[Any], object]] = {
        "numpy": lambda query: np.argpartition(matrix @ query, -_K)[-_K:],
        "faiss": lambda query: faiss.knn(query[None], matrix, _K, faiss.METRIC_INNER_PRODUCT),
        "ours": lambda query: engine.search(vector=query, k=_K),
    }

    def take_turn(name: str) -> list[float]:
        time.sleep(_SETTLE_SECONDS)
        chosen = queries if name == "ours" else queries[:_EXACT_QUERIES]
        return [time_call(rivals[name], query) for query in chosen]

    for name in rivals:
        take_turn(name)  # to warm up
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(_REPEATS):
        for name in rivals:
            seconds[name] += take_turn(name)
    our_ms = percentiles_ms(seconds.pop("ours"))
    exact_ms = {name: percentiles_ms(runs)["mean"] for name, runs in seconds.items()}
    speedup = round(min(exact_ms.values()) / our_ms["mean"], 1)
    return {"query_ms": our_ms, "exact_ms": exact_ms, "speedup": speedup}


def _measure_recall(
    engine: Engine, matrix: _Vectors, queries: _Vectors, hundredth: int | None = None
) -> Figures:
    """Measure recall@10 and latency, among all rows or among those with that `hundredth`."""
    numbers = np.arange(len(matrix))
    where = {}
    if hundredth is not None:
        numbers = numbers[hundredth::100]
        matrix = matrix[numbers]
        where["hundredth"] = hundredth
    _, best_rows = top_k(queries, matrix, _K)
    found = 0
    seconds = []
    for query, true_numbers in zip(queries, numbers[best_rows], strict=True):
        start = time.perf_counter()
        hits = engine.search(vector=query, k=_K, where=where)
        seconds.append(time.perf_counter() - start)
        found += len({hit.path for hit in hits} & {f"v{number}" for number in true_numbers})
    return {"recall": round(found / best_rows.size, 4), "query_ms": percentiles_ms(seconds)}


def _measure_memory(store: Path, queries: _Vectors, folder: Path) -> Figures:
    queries_file = folder / "queries.npy"
    np.save(queries_file, queries)
    printed = run_command(python_command("-c", _MEMORY_SCRIPT, store, queries_file))
    return {name: round(megabytes, 1) for name, megabytes in json.loads(printed).items()}


def _add_videos(engine: Engine, store: Path, folder: Path) -> Figures:
    """Index some videos, and check that they are found with no rebuild of the index."""
    with snapshot(store) as reader:
        index_before = reader.index_record()
    clips = write_clips(folder / "clips", _ADDED_VIDEOS)
    start = time.perf_counter()
    added = engine.index(clips).added
    seconds = time.perf_counter() - start
    with snapshot(store) as reader:
        index_after = reader.index_record()
    [best_hit] = engine.search(like=clips[-1], k=1)
    return {
        "index": index_before.describe() if index_before else "exact",
        "adding_videos": {
            "added": added,
            "seconds": round(seconds, 1),
            "index_kept": index_after == index_before,
            "found": best_hit.score > 0.999,
        },
    }


def _writer(setup: _SearchSetup) -> Figures:
    """Measure how many videos a second the store's one writer can commit."""
    card = Engine(model=setup.model).card
    recipe = card.recipe
    store = setup.scratch / "writer"
    random = np.random.default_rng(0)
    times_us = range(_FRAMES_PER_VIDEO)
    window = Window(0, _FRAMES_PER_VIDEO, tuple(times_us))
    vectors = random.standard_normal((_FRAMES_PER_VIDEO, card.dimension), np.float32)
    with open_writer(store) as writer:
        start = time.perf_counter()
        for first in range(0, setup.written_videos, _VIDEOS_PER_COMMIT):
            with writer.transaction():
                for number in range(first, first + _VIDEOS_PER_COMMIT):
                    digest = random.bytes(32)
                    writer.add_frames(digest, recipe, "bench", times_us, vectors)
                    sampling = writer.add_sampling(digest, recipe, _FRAMES_PER_VIDEO, [window])
                    writer.put_item(f"/videos/{number}.mp4", Stamp(1, 1), digest, sampling)
        rate = setup.written_videos / (time.perf_counter() - start)
    store_bytes = sum(file.stat().st_size for file in store.iterdir())
    return {
        "videos_per_second": round(rate),
        "rows_per_second": round(_ROWS_PER_VIDEO * rate),
        "bytes_a_video": round(store_bytes / setup.written_videos),
    }


SCENARIOS: dict[str, Callable[[_SearchSetup], object]] = {"sizes": _stores, "writer": _writer}


def tables(report: Figures) -> Iterator[ReportTable]:
    rows = [
        [
            f"{store['rows']:,}",
            str(store["query_ms"]["mean"]),
            f"{store['speedup']}x",
            str(store["recall"]),
            f"{store['memory_mb']:.0f}",
            f"{store['matrix_mb']:.0f}",
        ]
        for store in report["sizes"]
    ]
    header = ["vectors", "ms a query", "against exact", "recall@10", "memory MB", "matrix MB"]
    yield ReportTable("Search", header, rows, [f"query time grows {report['growth']}x"])
    rate = report["writer"]["videos_per_second"]
    yield ReportTable.of_figures("The writer", {"videos a second": rate})
