"""Clustered unit vectors, shaped as embeddings are: topics of unequal size around a common mean."""

import json
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as arrow
from numpy.typing import NDArray
from pyarrow import parquet

from reelvec import Engine, maintenance
from reelvec.media.files import Stamp
from reelvec.media.sampling import Window
from reelvec.models.card import ModelCard
from reelvec.store.reader import snapshot
from reelvec.store.writer import open_writer
from reelvec.system import describe_machine
from reelvec_bench.fixtures.footage import write_clips
from reelvec_bench.fixtures.models import TINY_VISION, quieten_transformers, save_random_clip
from reelvec_bench.measure import percentiles_ms, run_command
from reelvec_kernels import top_k, unit_length

_BLOCK = 20_000


class Topics:
    """Within a topic, vectors vary along a tenth of the dimensions, and a little along all."""

    def __init__(self, width: int, count: int = 1000) -> None:
        random, self._width = np.random.default_rng(0), width
        mean = unit_length(random.normal(size=(1, width)))
        self._centres = 0.6 * mean + 0.55 * unit_length(random.normal(size=(count, width)))
        self._axes = unit_length(random.normal(size=(max(2, width // 10), width)))
        self._shares = (shares := 1 / np.sqrt(np.arange(1, count + 1))) / shares.sum()

    def draw(self, rows: int, seed: int) -> NDArray[np.float32]:
        random, axes = np.random.default_rng(seed), len(self._axes)
        vectors = self._centres[random.choice(len(self._centres), rows, p=self._shares)]
        vectors += random.standard_normal((rows, axes), np.float32) @ (self._axes * 0.5 / axes**0.5)
        vectors += random.standard_normal(vectors.shape, np.float32) * (0.3 / self._width**0.5)
        return unit_length(vectors)

    def blocks(self, rows: int) -> Iterator[NDArray[np.float32]]:
        for start in range(0, rows, _BLOCK):
            yield self.draw(min(_BLOCK, rows - start), 1000 + start)


def write_parquet(path: Path, blocks: Iterator[NDArray[np.float32]], first: int = 0) -> Path:
    """Row n has the id vn, and the metadata `hundredth`: n modulo 100."""
    writer = None
    for block in blocks:
        numbers = np.arange(first, first := first + len(block))
        vectors = arrow.FixedSizeListArray.from_arrays(block.ravel(), block.shape[1])
        ids = [f"v{number}" for number in numbers]
        table = arrow.table({"id": ids, "vector": vectors, "hundredth": numbers % 100})
        writer = writer or parquet.ParquetWriter(path, table.schema, use_dictionary=False)
        writer.write_table(table)
    assert writer
    writer.close()
    return path


# MERGED: Search in a large store, against exact search over the same vectors in memory.

_K, _LAPS = 10, 5
# A new process, so that it holds nothing else. Mapped pages of the index count as its memory.
_GAUGE = """
import json, sys, numpy, psutil, reelvec, faiss
engine, queries, me = reelvec.Engine(sys.argv[1]), numpy.load(sys.argv[2]), psutil.Process()
def taken(): return me.memory_info().rss + me.io_counters().read_chars
engine.card
before = taken()
engine.search(vector=queries[0])
first = taken() - before
for query in queries: engine.search(vector=query)
print(json.dumps({"first_search_mb": first / 1e6, "memory_mb": me.memory_info().rss / 1e6}))
"""


def run_search(
    sizes: Sequence[int], width: int = 768, queries: int = 200, writes: int = 20_000
) -> dict[str, Any]:
    quieten_transformers()
    report = describe_machine() | {"width": width, "queries": queries}
    with TemporaryDirectory(prefix="reelvec-bench-") as scratch:
        model = save_random_clip(Path(scratch, "model"), TINY_VISION, width)
        runs = [
            _one_size(Path(scratch, "run"), model, rows, width, queries) for rows in sorted(sizes)
        ]
        report["writer"] = _writer_rate(Path(scratch, "writer"), Engine(model=model).card, writes)
    growth = runs[-1]["query_ms"]["mean"] / runs[0]["query_ms"]["mean"]
    return report | {"sizes": runs, "growth": round(growth, 2)}


def _one_size(folder: Path, model: Path, rows: int, width: int, count: int) -> dict[str, Any]:
    folder.mkdir()
    topics, store = Topics(width), folder / "store"
    file, start = (
        write_parquet(folder / "vectors.parquet", topics.blocks(rows)),
        time.perf_counter(),
    )
    maintenance.import_vectors(store, file, model, progress=True)
    result: dict[str, Any] = {"rows": rows, "import_seconds": round(time.perf_counter() - start, 1)}
    file.unlink()
    matrix = np.empty((rows, width), np.float32)
    for number, block in enumerate(topics.blocks(rows)):
        matrix[(at := number * 20_000) : at + len(block)] = block
    queries = topics.draw(count, seed=1)  # none is in the store, or was used to tune it
    with Engine(store, frames=4) as engine:
        result |= _race(engine, matrix, queries)
        texts = engine.embed_texts([f"query number {n}" for n in range(20)])
        result["far_queries"] = _measure(engine, matrix, texts)
        result["one_percent_filter"] = _measure(engine, matrix, queries[:20], hundredth=7)
        del matrix
        np.save(folder / "queries.npy", topics.draw(10 * count, seed=2))
        command = [sys.executable, "-P", "-c", _GAUGE, str(store), str(folder / "queries.npy")]
        result |= {name: round(mb, 1) for name, mb in json.loads(run_command(command)).items()}
        result |= {"matrix_mb": rows * width * 4 / 1e6} | _add_videos(engine, folder)
    shutil.rmtree(folder)
    return result


def _race(engine: Engine, matrix: Any, queries: Any) -> dict[str, Any]:
    """Exact search is the faster of a BLAS product on all cores and FAISS's flat scan."""
    import faiss

    rivals: dict[str, Callable[[Any], object]] = {
        "numpy": lambda query: np.argpartition(matrix @ query, -_K)[-_K:],
        "faiss": lambda query: faiss.knn(query[None], matrix, _K, faiss.METRIC_INNER_PRODUCT),
        "ours": lambda query: engine.search(vector=query, k=_K),
    }
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for lap in range(-1, _LAPS):  # the first warms up
        for name, search in rivals.items():
            time.sleep(0.3)  # for the last rival's threads to stop spinning
            for query in queries if name == "ours" else queries[:6]:
                start = time.perf_counter()
                search(query)
                seconds[name] += [time.perf_counter() - start] if lap >= 0 else []
    ours = percentiles_ms(seconds.pop("ours"))
    exact = {name: percentiles_ms(own)["mean"] for name, own in seconds.items()}
    speedup = round(min(exact.values()) / ours["mean"], 1)
    recall = _measure(engine, matrix, queries)["recall"]
    return {"query_ms": ours, "exact_ms": exact, "speedup": speedup, "recall": recall}


def _measure(engine: Engine, matrix: Any, queries: Any, **where: int) -> dict[str, Any]:
    numbers = np.arange(len(matrix))[slice(where["hundredth"], None, 100) if where else slice(None)]
    truths = numbers[top_k(queries, matrix[numbers] if where else matrix, _K)[1]]
    found, seconds = 0, []
    for query, truth in zip(queries, truths, strict=True):
        start = time.perf_counter()
        hits = engine.search(vector=query, k=_K, where=where)
        seconds.append(time.perf_counter() - start)
        found += len({hit.path for hit in hits} & {f"v{number}" for number in truth})
    return {"recall": round(found / truths.size, 4), "query_ms": percentiles_ms(seconds)}


def _add_videos(engine: Engine, folder: Path) -> dict[str, Any]:
    assert engine.store
    with snapshot(engine.store) as reader:
        before = reader.index_record()
    clips, start = write_clips(folder / "clips", 100), time.perf_counter()
    added, seconds = engine.index(clips).added, time.perf_counter() - start
    with snapshot(engine.store) as reader:
        is_kept = reader.index_record() == before
    found = engine.search(like=clips[-1], k=1)[0].score > 0.999
    about = {"added": added, "seconds": round(seconds, 1), "index_kept": is_kept, "found": found}
    return {"index": before.describe() if before else "exact", "adding_videos": about}


def _writer_rate(folder: Path, card: ModelCard, videos: int) -> dict[str, Any]:
    """What the one writer does for a 16-frame video, synced every 100 videos."""
    random, window = np.random.default_rng(0), Window(0, 16, tuple(range(16)))
    frames, recipe = random.standard_normal((16, card.dimension), np.float32), card.recipe
    with open_writer(folder) as writer:
        start = time.perf_counter()
        for first in range(0, videos, 100):
            with writer.transaction():
                for number in range(first, first + 100):
                    digest = random.bytes(32)
                    writer.add_frames(digest, recipe, "bench", range(len(frames)), frames)
                    sampling = writer.add_sampling(digest, recipe, 16, [window])
                    writer.put_item(f"/videos/{number}.mp4", Stamp(1, 1), digest, sampling)
        rate = videos / (time.perf_counter() - start)
    size = sum(file.stat().st_size for file in folder.iterdir()) / videos
    return {
        "videos_per_second": round(rate),
        "rows_per_second": round(20 * rate),
        "bytes_a_video": round(size),
    }


def tables(report: dict[str, Any]) -> list[str]:
    lines = [
        f"{run['rows']:,} vectors: {run['query_ms']['mean']} ms a query, {run['speedup']}x exact "
        f"search, recall@10 {run['recall']}, {run['memory_mb']:.0f} MB to the matrix's "
        f"{run['matrix_mb']:.0f}"
        for run in report["sizes"]
    ]
    rate = report["writer"]["videos_per_second"]
    return [
        *lines,
        f"query time grows {report['growth']}x; the writer takes {rate} videos a second",
    ]
