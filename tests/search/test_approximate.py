"""The approximate index against exact search, with its thresholds lowered."""

import os
import shutil

import numpy as np
import pytest

from reelvec import InputError, maintenance
from reelvec.search import approximate, searcher
from reelvec.store.reader import snapshot
from reelvec.store.writer import open_writer
from reelvec_bench.benchmarks.search import Topics, write_parquet
from support.stores import problems

ROWS = 6000
TOPICS = Topics(24, 30)
VECTORS = TOPICS.draw(3 * ROWS, 0)  # row n is imported with the id "vn"
QUERIES = TOPICS.draw(60, 1)


@pytest.fixture(scope="module", autouse=True)
def low_thresholds():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(approximate, "MIN_WINDOWS", 2000)
        patch.setattr(approximate, "WINDOWS_PER_UPDATE", 500)
        patch.setattr(searcher, "_FEW_WINDOWS", 40)
        patch.setattr(searcher, "_MANY_WINDOWS", 400)
        yield


@pytest.fixture(scope="module")
def large_store(tiny, tmp_path_factory):
    store = tmp_path_factory.mktemp("large") / "store"
    import_rows(store, 0, ROWS, tiny)
    return store


@pytest.fixture
def large(large_store, engine):
    """An engine whose store has the first `ROWS` vectors, and an approximate index of them."""
    shutil.copytree(large_store, engine.store)
    return engine


def import_rows(store, start, stop, model=None):
    """Import a range of the vectors, and return the store's record of its index."""
    file = write_parquet(store.with_name("v.parquet"), iter([VECTORS[start:stop]]), start)
    assert not maintenance.import_vectors(store, file, model).failed
    return index_record(store)


def index_record(store):
    with snapshot(store) as reader:
        return reader.index_record()


def recall(engine, among, queries=QUERIES, k=10, **options):
    """Return the share of the true best, `among` the rows that may be hits, that searches find."""
    among = np.array(among)
    found = 0
    for query in queries:
        hits = engine.search(vector=query, k=k, **options)
        truth = among[np.argsort(-VECTORS[among] @ query)[:k]]
        numbers = [int(hit.path.removeprefix("v")) for hit in hits]
        assert len(numbers) == len(truth)
        assert np.isin(numbers, among).all()
        assert [hit.score for hit in hits] == pytest.approx(VECTORS[numbers] @ query, abs=1e-5)
        found += len(set(numbers) & set(truth)) / len(truth)
    return found / len(queries)


@pytest.mark.slow
def test_the_index_comes_with_size_grows_and_is_trained_again(engine, tiny):
    assert import_rows(engine.store, 0, 1500, tiny) is None
    first = import_rows(engine.store, 1500, ROWS)
    lists = int(first.kind.removeprefix("IVF").removesuffix(",SQ8"))
    assert first.probes["example"] < lists / 3
    assert min(first.recall.values()) >= 0.99
    assert recall(engine, range(ROWS)) >= 0.98
    assert recall(engine, range(ROWS), engine.embed_texts(list("abcdefgh"))) >= 0.95
    assert recall(engine, range(ROWS), exact=True) == 1

    assert import_rows(engine.store, ROWS, ROWS + 100) == first
    assert engine.search(vector=VECTORS[ROWS + 50], k=1)[0].path == f"v{ROWS + 50}"

    grown = import_rows(engine.store, ROWS + 100, ROWS + 600)
    assert grown.rows == ROWS + 600
    assert grown.trained_on == ROWS
    assert recall(engine, range(ROWS + 600), k=100) >= 0.98

    assert import_rows(engine.store, ROWS + 600, 2 * ROWS).trained_on == 2 * ROWS
    assert len(list(engine.store.glob("*.faiss"))) == 1


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({"prefix": "v123"}, lambda n: str(n).startswith("123")),
        ({"where": {"hundredth": 7}}, lambda n: n % 100 == 7),
        ({"where": {"hundredth": list(range(10))}}, lambda n: n % 100 < 10),
        (
            {"where": {"hundredth": ["1", 2.0]}, "prefix": "v6"},
            lambda n: n % 100 in (1, 2) and str(n)[0] == "6",
        ),
    ],
)
def test_filters_return_a_full_k(large, options, passes):
    import_rows(large.store, ROWS, ROWS + 300)
    assert recall(large, list(filter(passes, range(ROWS + 300))), **options) >= 0.97


def test_a_filter_that_lies_far_from_the_query(large):
    far = np.argsort(VECTORS[:ROWS] @ QUERIES[0])[:1000]
    large.index([], metadata={f"v{number}": {"far": True} for number in far})
    assert recall(large, far, QUERIES[:1], where={"far": True}) == 1
    assert large.search(vector=QUERIES[0], where={"far": False}) == []


def test_paging_and_the_score_floor(large):
    hits = large.search(vector=QUERIES[0], k=12, exact=True)
    assert large.search(vector=QUERIES[0], k=4, offset=8, exact=True) == hits[8:]
    assert large.search(vector=QUERIES[0], k=500, min_score=hits[4].score) == hits[:5]
    assert len(large.search(vector=QUERIES[0], k=10**9)) == ROWS
    for query in QUERIES:
        paths = set()
        for offset in range(0, 50, 10):
            paths.update(hit.path for hit in large.search(vector=query, offset=offset))
        assert len(paths) == 50
    with pytest.raises(InputError, match="24 finite numbers"):
        large.search(vector=[1, 2])


def test_deleted_rows_never_show_before_or_after_compaction(large):
    kept = [number for number in range(ROWS) if number % 3]
    with open_writer(large.store) as writer, writer.transaction():
        for number in range(0, ROWS, 3):
            writer.hide(f"v{number}")
    assert recall(large, kept) >= 0.98
    report = maintenance.compact(large.store)
    assert report["windows_dropped"] == 2000
    assert index_record(large.store).rows == 4000
    assert report["bytes"] < 0.8 * report["bytes_before"]
    assert recall(large, kept) >= 0.98


def spoil(path, damage):
    data = path.read_bytes()
    mtime_ns = path.stat().st_mtime_ns
    if damage == "gone":
        path.unlink()
    elif damage == "cut":
        path.write_bytes(data[:-1])
    elif damage == "zeroed":
        path.write_bytes(bytes(len(data)))
    elif damage == "lists":
        path.write_bytes(data[:-30_000] + bytes(30_000))
    else:
        path.write_bytes(data[:500] + bytes(4000) + data[4500:])
        os.utime(path, ns=(mtime_ns, mtime_ns))  # decay leaves the time as it was


@pytest.mark.parametrize("damage", ["gone", "cut", "zeroed", "lists", "centroids"])
def test_a_damaged_index_costs_only_speed_and_is_rebuilt(engine, tiny, damage, caplog):
    store = engine.store
    rows = approximate.MIN_WINDOWS
    spoil(import_rows(store, 0, rows, tiny).path(store), damage)
    assert recall(engine, range(rows)) == 1
    assert caplog.text.count("is missing or damaged") == 1
    assert "search index" in problems(store)[0]
    maintenance.repair(store)
    assert index_record(store)
    assert problems(store) == []


def test_an_index_that_a_killed_run_left_is_deleted(large):
    record = index_record(large.store)
    (large.store / f"search-{0:032x}.faiss").write_bytes(b"half")
    assert import_rows(large.store, ROWS, ROWS + 1) == record
    assert [file.name for file in large.store.glob("*.faiss")] == [record.file]
