"""The approximate index against exact search, with its thresholds lowered."""

import os

import numpy as np
import pytest

from reelvec import Engine, InputError, maintenance
from reelvec.search import approximate, searcher
from reelvec.store.reader import snapshot
from reelvec.store.writer import open_writer
from reelvec_bench.benchmarks.search import Topics, write_parquet
from support.stores import problems

ROWS = 6000
TOPICS = Topics(24, 30)
VECTORS = TOPICS.draw(3 * ROWS, 0)  # row n is imported with the id "vn"
QUERIES = TOPICS.draw(60, 1)


@pytest.fixture
def add(tiny, tmp_path, monkeypatch):
    """Imports a range of the vectors, and returns the store's record of its index."""
    monkeypatch.setattr(approximate, "MIN_WINDOWS", 2000)
    monkeypatch.setattr(approximate, "WINDOWS_PER_UPDATE", 500)
    monkeypatch.setattr(searcher, "_FEW_WINDOWS", 40)
    monkeypatch.setattr(searcher, "_MANY_WINDOWS", 400)

    def add(start, stop):
        file = write_parquet(tmp_path / "v.parquet", iter([VECTORS[start:stop]]), start)
        assert not maintenance.import_vectors(tmp_path / "store", file, tiny).failed
        return index_record(tmp_path / "store")

    return add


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


def test_the_index_comes_with_size_grows_and_is_trained_again(add, engine):
    assert add(0, 1500) is None
    first = add(1500, ROWS)
    lists = int(first.kind.removeprefix("IVF").removesuffix(",SQ8"))
    assert first.probes["example"] < lists / 3
    assert min(first.recall.values()) >= 0.99
    assert recall(engine, range(ROWS)) >= 0.98
    assert recall(engine, range(ROWS), engine.embed_texts(list("abcdefgh"))) >= 0.95
    assert recall(engine, range(ROWS), exact=True) == 1

    assert add(ROWS, ROWS + 100) == first
    assert engine.search(vector=VECTORS[ROWS + 50], k=1)[0].path == f"v{ROWS + 50}"

    grown = add(ROWS + 100, ROWS + 600)
    assert grown.rows == ROWS + 600
    assert grown.trained_on == ROWS
    assert recall(engine, range(ROWS + 600), k=100) >= 0.98

    assert add(ROWS + 600, 2 * ROWS).trained_on == 2 * ROWS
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
def test_filters_return_a_full_k(add, engine, options, passes):
    add(0, ROWS)
    add(ROWS, ROWS + 300)
    assert recall(engine, list(filter(passes, range(ROWS + 300))), **options) >= 0.97


def test_a_filter_that_lies_far_from_the_query(add, engine):
    add(0, ROWS)
    far = np.argsort(VECTORS[:ROWS] @ QUERIES[0])[:1000]
    engine.index([], metadata={f"v{number}": {"far": True} for number in far})
    assert recall(engine, far, QUERIES[:1], where={"far": True}) == 1
    assert engine.search(vector=QUERIES[0], where={"far": False}) == []


def test_paging_and_the_score_floor(add, engine):
    add(0, ROWS)
    hits = engine.search(vector=QUERIES[0], k=12, exact=True)
    assert engine.search(vector=QUERIES[0], k=4, offset=8, exact=True) == hits[8:]
    assert engine.search(vector=QUERIES[0], k=500, min_score=hits[4].score) == hits[:5]
    assert len(engine.search(vector=QUERIES[0], k=10**9)) == ROWS
    for query in QUERIES:
        paths = set()
        for offset in range(0, 50, 10):
            paths.update(hit.path for hit in engine.search(vector=query, offset=offset))
        assert len(paths) == 50
    with pytest.raises(InputError, match="24 finite numbers"):
        engine.search(vector=[1, 2])


def test_deleted_rows_never_show_before_or_after_compaction(add, engine):
    add(0, ROWS)
    kept = [number for number in range(ROWS) if number % 3]
    with open_writer(engine.store) as writer, writer.transaction():
        for number in range(0, ROWS, 3):
            writer.hide(f"v{number}")
    assert recall(engine, kept) >= 0.98
    report = maintenance.compact(engine.store)
    assert report["windows_dropped"] == 2000
    assert index_record(engine.store).rows == 4000
    assert report["bytes"] < 0.8 * report["bytes_before"]
    assert recall(engine, kept) >= 0.98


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
        path.write_bytes(data[:-90_000] + bytes(90_000))
    else:
        path.write_bytes(data[:500] + bytes(4000) + data[4500:])
        os.utime(path, ns=(mtime_ns, mtime_ns))  # decay leaves the time as it was


@pytest.mark.parametrize("damage", ["gone", "cut", "zeroed", "lists", "centroids"])
def test_a_damaged_index_costs_only_speed_and_is_rebuilt(add, tmp_path, damage, caplog):
    store = tmp_path / "store"
    spoil(add(0, ROWS).path(store), damage)
    assert recall(Engine(store), range(ROWS)) == 1
    assert caplog.text.count("is missing or damaged") == 1
    assert "search index" in problems(store)[0]
    maintenance.repair(store)
    assert index_record(store)
    assert problems(store) == []


def test_an_index_that_a_killed_run_left_is_deleted(add, tmp_path):
    first = add(0, ROWS)
    (tmp_path / f"store/search-{0:032x}.faiss").write_bytes(b"half")
    assert add(ROWS, ROWS + 1) == first
    assert [file.name for file in tmp_path.glob("store/*.faiss")] == [first.file]
