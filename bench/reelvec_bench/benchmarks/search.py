"""`reelvec bench search`: search in a large store, against exact search over vectors in memory.

The store's scenes are generated from the statistics of real frames. The queries are real captions,
which the model's own text tower encodes, and further generated scenes as examples.
"""

import json
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as arrow
from numpy.typing import NDArray
from pyarrow import parquet

from reelvec import Engine
from reelvec.errors import InputError
from reelvec.media.files import Stamp
from reelvec.media.sampling import MICROSECONDS, Window
from reelvec.progress import Progress
from reelvec.search.approximate import update_index
from reelvec.store.database import FILE_NAME
from reelvec.store.kept_snapshot import REST_SECONDS
from reelvec.store.reader import snapshot
from reelvec.store.writer import StoreWriter, open_writer
from reelvec_bench.fixtures.footage import write_clips
from reelvec_bench.harness import Harness, percentiles_ms, python_command, run_command, time_call
from reelvec_bench.report import Figures, ReportTable
from reelvec_kernels import unit_length

_Vectors = NDArray[np.float32]
_K = 10
_REPEATS = 5
_EXACT_QUERIES = 6  # in each repeat, since exact search is slow
_SETTLE_SECONDS = 0.3  # for the last rival's threads to stop spinning
_FOLDS = 5
_MAX_SOURCE_FILES = 2000
_MAX_SCENES = 9  # of one file
_SCENES_PER_TOPIC = 125  # on average, which is 25 files
_TOPIC_SHARE = _FILE_SHARE = 0.375  # of a scene's variance
_SCENE_SHARE = 0.25
_FRAMES_PER_SCENE = 3
_FILES_PER_BLOCK = 2000
_VIEWS_LIMIT = 1_000_003  # a prime, over which the files' `views` are spread evenly
_RANGE_SHARES = {"narrow_range": 0.01, "broad_range": 0.5}  # of the files, that pass
_ADDED_VIDEOS = 4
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


class SceneGenerator:
    """A source of files whose scenes are spread as some real frames are.

    A scene is the frames' mean, plus a normal draw each for its topic, its file and itself. Topics
    are of unequal size. The shares of the three are from real clips: two UCF101 recordings of one
    class have half of their variance in common.
    """

    def __init__(self, clips: Sequence[_Vectors], scene_count: int) -> None:
        """`clips` has the frames [N, D] of each real file, and alike files are neighbours in it."""
        frames = np.concatenate(clips)
        variances = _held_out_variances(clips)
        variances *= frames.var(axis=0).sum() / variances.sum()
        self.dimensions = float(variances.sum() ** 2 / (variances**2).sum())  # the effective count
        self._mean = frames.mean(axis=0)
        self._axes = (_principal_axes(frames) * np.sqrt(variances)).T.astype(np.float32)
        topic_count = max(1, scene_count // _SCENES_PER_TOPIC)
        self._topics = self._draw(np.random.default_rng(0), topic_count, _TOPIC_SHARE)
        sizes = 1 / np.sqrt(np.arange(1, topic_count + 1))
        self._topic_shares = sizes / sizes.sum()

    def files(self, scene_count: int, seed: int) -> Iterator[_Vectors]:
        """Yield each file's scenes, as unit vectors [N, D], until there are that many."""
        random = np.random.default_rng(seed)
        while scene_count > 0:
            topics = random.choice(self._topics, _FILES_PER_BLOCK, p=self._topic_shares)
            centres = topics + self._draw(random, _FILES_PER_BLOCK, _FILE_SHARE)
            sizes = random.integers(1, _MAX_SCENES + 1, _FILES_PER_BLOCK)
            scenes = np.repeat(centres, sizes, axis=0)[:scene_count]
            scenes += self._draw(random, len(scenes), _SCENE_SHARE)
            files = np.split(unit_length(self._mean + scenes @ self._axes), np.cumsum(sizes))
            yield from filter(len, files)
            scene_count -= len(scenes)

    def _draw(self, random: np.random.Generator, rows: int, variance: float) -> _Vectors:
        return random.standard_normal((rows, len(self._mean)), np.float32) * np.float32(
            variance**0.5
        )


def _principal_axes(frames: _Vectors) -> NDArray[np.float64]:
    """Return the directions in which frames vary, as columns, the strongest first."""
    return np.linalg.eigh(np.cov(frames.T))[1][:, ::-1]


def _held_out_variances(clips: Sequence[_Vectors]) -> NDArray[np.float64]:
    """Return how much clips vary along each principal axis of other clips, the most first.

    A few clips vary along few of their own axes, which would flatter any index.
    """
    variances = []
    for fold in np.array_split(np.arange(len(clips)), _FOLDS):
        others = np.concatenate([clip for number, clip in enumerate(clips) if number not in fold])
        held_out = np.concatenate([clips[number] for number in fold]) - others.mean(axis=0)
        variances.append(np.mean((held_out @ _principal_axes(others)) ** 2, axis=0))
    return np.sort(np.mean(variances, axis=0))[::-1]


def _read_clips(store: Path) -> list[_Vectors]:
    """Return the unit frames of a store's files, by path. An imported vector stands for a frame."""
    clips = {}
    with snapshot(store) as reader:
        by_path = groupby(reader.item_windows(), attrgetter("path"))
        for path, windows in islice(by_path, _MAX_SOURCE_FILES):
            frames = []
            for window in windows:
                _, stored = reader.window_frames(window.id)
                frames.append(window.vector[None] if stored is None else unit_length(stored))
            clips[path] = np.concatenate(frames)
    if len(clips) < _FOLDS:
        raise InputError(f"the statistics need {_FOLDS} files or more, and there are {len(clips)}")
    return [clips[path] for path in sorted(clips)]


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
    """The scenarios' inputs. `source` has the real frames, and the sizes are in scenes."""

    scratch: Path
    source: Engine
    clips: list[_Vectors]
    texts: _Vectors
    store_sizes: Sequence[int]
    written_videos: int


def run_search(
    source: Path,
    captions: Sequence[str],
    sizes: Sequence[int],
    model: str | None = None,
    writes: int = 20_000,
    out: Path | None = None,
) -> Figures:
    """Measure a store of each of `sizes` scenes, and the writer on `writes` videos.

    `source` is a store, which is only read, or a folder of clips.
    """
    with Harness(SCENARIOS, [], out) as harness:
        is_store = (source / FILE_NAME).exists()
        store = source if is_store else harness.scratch / "source"
        with Engine(store, model=model, progress=True) as engine:
            if not is_store:
                engine.index(source)
            clips = _read_clips(store)
            texts = engine.embed_texts(captions)
            harness.report |= {"model": engine.card.name, "clips": len(clips), "texts": len(texts)}
            setup = _SearchSetup(harness.scratch, engine, clips, texts, sorted(sizes), writes)
            return harness.run(setup)


def _stores(setup: _SearchSetup) -> list[Figures]:
    """Measure a store of each size, and delete it before the next, to spare the disk."""
    folder = setup.scratch / "run"
    results = []
    for rows in setup.store_sizes:
        generator = SceneGenerator(setup.clips, rows)
        figures = {"rows": rows, "effective_dimensions": round(generator.dimensions)}
        figures |= _write_store(setup, folder / "store", generator.files(rows, seed=1))
        examples = [scenes[0] for scenes in generator.files(_MAX_SCENES * len(setup.texts), seed=2)]
        figures |= _measure_store(folder, setup.texts, np.array(examples[: len(setup.texts)]))
        results.append(figures)
        shutil.rmtree(folder)
    return results


def _write_store(setup: _SearchSetup, store: Path, files: Iterator[_Vectors]) -> Figures:
    """Write files as `index` would, and then the search index. File 107 has `hundredth` 7."""
    card = setup.source.card
    numbered = enumerate(files)
    with open_writer(store) as writer:
        with writer.transaction():
            writer.adopt(card, _FRAMES_PER_VIDEO)
        while block := list(islice(numbered, _FILES_PER_BLOCK)):
            with writer.transaction():
                for number, scenes in block:
                    frames = np.repeat(scenes, _FRAMES_PER_SCENE, axis=0)
                    _put_video(writer, card.recipe, number, frames, _FRAMES_PER_SCENE)
                    metadata = {"hundredth": number % 100, "views": _views_of(number)}
                    writer.put_metadata(_path_of(number), metadata)
        seconds = time_call(update_index, writer, setup.source.loader.current(), Progress(True))
        info = writer.info()
    return {"files": info["files"], "index": info["search"], "index_seconds": round(seconds, 1)}


def _put_video(writer: StoreWriter, recipe: str, number: int, frames: _Vectors, step: int) -> None:
    """Write a file that has a frame each second, and a scene for each `step` of them."""
    digest = np.random.default_rng(number).bytes(32)
    times_us = range(0, len(frames) * MICROSECONDS, MICROSECONDS)
    groups = [times_us[start : start + step] for start in range(0, len(frames), step)]
    scenes = [Window(group.start, group.stop, tuple(group)) for group in groups]
    writer.add_frames(digest, recipe, "bench", times_us, frames)
    sampling = writer.add_sampling(digest, recipe, _FRAMES_PER_VIDEO, scenes)
    writer.put_item(_path_of(number), Stamp(1, 1), digest, sampling)


def _path_of(number: int) -> str:
    return f"/videos/{number}.mp4"


def _views_of(number: Any) -> Any:
    """Return the `views` of a file, or of an array of them. Neighbours in a range lie far apart."""
    return number * 618_034 % _VIEWS_LIMIT


def _range_searches(texts: _Vectors, share: float) -> list[dict[str, Any]]:
    """Return a search for each text, each with another range that this share of the files pass."""
    width = round(share * _VIEWS_LIMIT)
    lows = np.random.default_rng(0).integers(_VIEWS_LIMIT - width, size=len(texts)).tolist()
    return [
        {"vector": text, "where": {"views": {"gte": low, "lt": low + width}}}
        for text, low in zip(texts, lows, strict=True)
    ]


def _passing(numbers: NDArray[np.int64], where: dict[str, Any]) -> NDArray[np.int64]:
    """Return those of some files that pass one of this benchmark's filters."""
    passes = np.ones(len(numbers), bool)
    if "hundredth" in where:
        passes &= numbers % 100 == where["hundredth"]
    if "views" in where:
        views = _views_of(numbers)
        passes &= (where["views"]["gte"] <= views) & (views < where["views"]["lt"])
    return numbers[passes]


def _measure_store(folder: Path, texts: _Vectors, examples: _Vectors) -> Figures:
    store = folder / "store"
    with Engine(store) as engine:
        figures = _measure_queries(engine, texts, examples)
        figures |= _measure_memory(store, np.concatenate([texts, examples]), folder)
    with Engine(store, frames=1) as engine:
        return figures | {"adding_videos": _add_videos(engine, store, folder)}


def _measure_queries(engine: Engine, texts: _Vectors, examples: _Vectors) -> Figures:
    """Measure each kind of query. Each filtered one has another filter than the one before."""
    assert engine.store
    matrix, files = _read_scenes(engine.store)
    filters = [{"hundredth": number % 100} for number in range(len(texts))]
    searches: dict[str, list[dict[str, Any]]] = {
        "text": [{"vector": text} for text in texts],
        "filtered_text": [{"vector": t, "where": f} for t, f in zip(texts, filters, strict=True)],
        **{kind: _range_searches(texts, share) for kind, share in _RANGE_SHARES.items()},
        "example": [{"vector": example} for example in examples],
    }
    figures = _race_exact_search(engine, matrix, searches)
    for kind, options in searches.items():
        figures[kind]["recall"] = _measure_recall(engine, matrix, files, options)
    encoder = engine.loader.current()
    tower_seconds = [time_call(encoder.embed_query, f"a dog, {number}") for number in range(_K + 1)]
    figures["text_tower_ms"] = percentiles_ms(tower_seconds[1:])["mean"]
    return figures | {"matrix_mb": round(matrix.nbytes / 1e6)}


def _read_scenes(store: Path) -> tuple[_Vectors, NDArray[np.int64]]:
    """Return all the vectors that `_write_store` wrote, and the number of each one's file."""
    with snapshot(store) as reader:
        _, samplings = reader.window_samplings()
        row_type = np.dtype((np.float32, reader.known_settings().card.dimension))
        rows = (vector for block in reader.windows_after(0) for vector in block.vectors)
        return np.fromiter(rows, row_type, len(samplings)), samplings - 1


def _race_exact_search(
    engine: Engine, matrix: _Vectors, searches: dict[str, list[dict[str, Any]]]
) -> Figures:
    """Time the engine against the faster of a BLAS product on all cores and FAISS's flat scan."""
    import faiss

    exact_rivals: dict[str, Callable[[_Vectors], object]] = {
        "numpy": lambda query: np.argpartition(matrix @ query, -_K)[-_K:],
        "faiss": lambda query: faiss.knn(query[None], matrix, _K, faiss.METRIC_INNER_PRODUCT),
    }

    def take_turn(name: str) -> list[float]:
        time.sleep(_SETTLE_SECONDS)
        if name in searches:
            return [time_call(lambda given: engine.search(**given), one) for one in searches[name]]
        queries = [options["vector"] for options in searches["text"][:_EXACT_QUERIES]]
        return [time_call(exact_rivals[name], query) for query in queries]

    time.sleep(REST_SECONDS)
    seconds: dict[str, list[float]] = {name: [] for name in [*exact_rivals, *searches]}
    for name in seconds:
        take_turn(name)  # to warm up
    for _ in range(_REPEATS):
        for name in seconds:
            seconds[name] += take_turn(name)
    exact_ms = {name: percentiles_ms(seconds[name])["mean"] for name in exact_rivals}
    figures: Figures = {"exact_ms": exact_ms}
    for kind in searches:
        our_ms = percentiles_ms(seconds[kind])
        speedup = round(min(exact_ms.values()) / our_ms["mean"], 1)
        figures[kind] = {"query_ms": our_ms, "speedup": speedup}
    return figures


def _measure_recall(
    engine: Engine, matrix: _Vectors, files: NDArray[np.int64], searches: list[dict[str, Any]]
) -> float:
    """Return the share of the true ten best files that searches find, each at its best scene."""
    first_rows = np.flatnonzero(np.diff(files, prepend=-1))
    found = expected = 0
    for start in range(0, len(searches), 100):
        batch = searches[start : start + 100]
        scene_scores = np.array([options["vector"] for options in batch]) @ matrix.T
        for options, scores in zip(batch, scene_scores, strict=True):
            file_scores = np.maximum.reduceat(scores, first_rows)
            numbers = _passing(np.arange(len(file_scores)), options.get("where", {}))
            best = numbers[np.argsort(-file_scores[numbers])[:_K]]
            truth = {_path_of(number): file_scores[number] for number in best}
            hits = engine.search(**options)
            assert len(hits) == len(truth), "a search must return a full k"
            found += sum(abs(hit.score - truth.get(hit.path, np.inf)) < 1e-5 for hit in hits)
            expected += len(truth)
    return round(found / expected, 4)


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
    added = engine.index(clips).added
    with snapshot(store) as reader:
        index_after = reader.index_record()
    [best_hit] = engine.search(like=clips[-1], k=1)
    is_found = Path(best_hit.path).parent == clips[-1].parent
    return {"added": added, "index_kept": index_after == index_before, "found": is_found}


def _writer(setup: _SearchSetup) -> Figures:
    """Measure how many videos a second the store's one writer can commit."""
    card = setup.source.card
    store = setup.scratch / "writer"
    random = np.random.default_rng(0)
    frames = random.standard_normal((_FRAMES_PER_VIDEO, card.dimension), np.float32)
    with open_writer(store) as writer:
        start = time.perf_counter()
        for first in range(0, setup.written_videos, _VIDEOS_PER_COMMIT):
            with writer.transaction():
                for number in range(first, first + _VIDEOS_PER_COMMIT):
                    _put_video(writer, card.recipe, number, frames, _FRAMES_PER_VIDEO)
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
            kind.replace("_", " "),
            str(store[kind]["query_ms"]["mean"]),
            f"{store[kind]['speedup']}x",
            str(store[kind]["recall"]),
        ]
        for store in report["sizes"]
        for kind in ("text", "filtered_text", *_RANGE_SHARES, "example")
        if kind in store
    ]
    notes = [
        f"{store['rows']:,} scenes take {store['memory_mb']:.0f} MB of memory, and their matrix "
        f"{store['matrix_mb']}; encoding a text takes a further {store['text_tower_ms']} ms"
        for store in report["sizes"]
    ]
    header = ["scenes", "query", "ms", "against exact", "recall@10"]
    yield ReportTable("Search", header, rows, notes)
    rate = report["writer"]["videos_per_second"]
    yield ReportTable.of_figures("The writer", {"videos a second": rate})
