"""The approximate index against exact search, with its thresholds lowered."""

import json
import os
import shutil

import numpy as np
import pytest

from reelvec import InputError, maintenance
from reelvec.io.writing import file_sha256
from reelvec.search import approximate, compressed, searcher
from reelvec.store.reader import snapshot
from reelvec.store.records import INDEX_SETTING
from reelvec.store.writer import open_writer
from reelvec_bench.benchmarks.search import write_parquet
from reelvec_kernels import unit_length
from support.stores import problems


def draw(rows, seed):
    """Return unit vectors around a common mean, which vary more in some dimensions."""
    spread = np.random.default_rng(seed).normal(size=(rows, 24)) / np.sqrt(np.arange(1, 25))
    return unit_length(spread + 0.5)


ROWS = 6000
VECTORS = draw(3 * ROWS, 0)  # row n is imported with the id "vn"
QUERIES = draw(60, 1)


@pytest.fixture(scope="module", autouse=True)
def low_thresholds():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(approximate, "MIN_WINDOWS", 2000)
        patch.setattr(approximate, "MIN_SHORTLISTED_WINDOWS", 4000)
        patch.setattr(approximate, "WINDOWS_PER_UPDATE", 500)
        patch.setattr(approximate, "_TEST_QUERIES", 50)
        patch.setattr(approximate, "_TRAINING_TEXTS", 50)
        patch.setattr(searcher, "_FEW_WINDOWS", 40)
        patch.setattr(searcher, "_MANY_ITEMS", 400)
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


def hide_rows(store, numbers):
    with open_writer(store) as writer, writer.transaction():
        for number in numbers:
            writer.hide(f"v{number}")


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
    assert import_rows(engine.store, 1500, 2500).probes == {}
    assert recall(engine, range(2500)) == 1

    first = import_rows(engine.store, 2500, ROWS)
    assert first.probes.keys() == {"example", "text"}
    assert min(first.recall.values()) >= 0.99
    assert recall(engine, range(ROWS)) >= 0.98
    assert recall(engine, range(ROWS), exact=True) == 1

    assert import_rows(engine.store, ROWS, ROWS + 100) == first
    assert engine.search(vector=VECTORS[ROWS + 50], k=1)[0].path == f"v{ROWS + 50}"

    grown = import_rows(engine.store, ROWS + 100, ROWS + 600)
    assert grown.rows == ROWS + 600
    assert grown.trained_on == ROWS
    assert recall(engine, range(ROWS + 600), k=100) >= 0.98

    assert import_rows(engine.store, ROWS + 600, 2 * ROWS).trained_on == 2 * ROWS
    assert len(list(engine.store.glob("*.faiss"))) == 1


@pytest.mark.parametrize("kind", ["example", "text"])
def test_a_shortlist_finds_what_exact_search_does(large, kind, monkeypatch):
    texts = [f"{count} {things}" for count in range(2, 12) for things in ("otters", "old maps")]
    queries = QUERIES if kind == "example" else large.embed_texts(texts)
    scored_rows = []
    best = compressed.ByteCodes.best

    def count_rows(codes, query, count, rows):
        scored_rows.append(ROWS if rows is None else len(rows))
        return best(codes, query, count, rows)

    monkeypatch.setattr(compressed.ByteCodes, "best", count_rows)
    assert recall(large, range(ROWS), queries) >= 0.98
    assert sum(scored_rows) < len(queries) * ROWS / 5


def test_a_query_that_is_neither_text_nor_example_misses_nothing(large):
    away_from_both = -large.embed_texts("a dog") - QUERIES
    assert recall(large, range(ROWS), unit_length(away_from_both)) == 1


@pytest.mark.parametrize(
    ("shares", "kind"), [((1, 0), "example"), ((0, 1), "text"), ((1, 1), None), ((1, 0.5), None)]
)
def test_a_blend_of_a_text_and_an_example_is_of_neither_kind(shares, kind):
    noise = np.random.default_rng(0).normal(scale=0.03, size=(2, 500, 768))
    examples, texts = unit_length(np.eye(2, 768)[:, None] + noise)  # as far apart as SigLIP2's
    queries = {"example": examples[1:], "text": texts[1:]}
    index = compressed.CompressedIndex(None, None, None, queries)
    query = unit_length(shares[0] * examples[0] + shares[1] * texts[0])
    assert index._kind_of(query) == kind


@pytest.mark.parametrize("moments", [False, True])
def test_files_that_the_codes_cannot_tell_apart_are_ranked_exactly(engine, tiny, tmp_path, moments):
    alike = unit_length(QUERIES[0] + 0.01 * VECTORS[:500])
    file = write_parquet(tmp_path / "alike.parquet", iter([alike]), first=ROWS)
    maintenance.import_vectors(engine.store, file, tiny)
    assert import_rows(engine.store, 0, 2000).rows == 2500
    for query in unit_length(QUERIES[0] + 0.1 * QUERIES[1:11]):
        hits = engine.search(vector=query, moments=moments)
        assert hits == engine.search(vector=query, moments=moments, exact=True)


def test_vectors_beyond_the_ranges_of_the_codes_are_found(engine, tiny, tmp_path):
    alike = unit_length(1 + 0.01 * VECTORS[:3000])
    file = write_parquet(tmp_path / "alike.parquet", iter([alike]), first=ROWS)
    maintenance.import_vectors(engine.store, file, tiny)
    assert import_rows(engine.store, 0, 600).rows == 3600
    for query in -QUERIES[:10]:
        assert engine.search(vector=query) == engine.search(vector=query, exact=True)


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({"prefix": "v123"}, lambda n: str(n).startswith("123")),
        ({"where": {"hundredth": 7}}, lambda n: n % 100 == 7),
        ({"where": {"hundredth": list(range(10))}}, lambda n: n % 100 < 10),
        ({"where": {"hundredth": {"gt": 98}}}, lambda n: n % 100 == 99),
        ({"where": {"hundredth": {"lt": 50, "ne": 7}}}, lambda n: n % 100 < 50 and n % 100 != 7),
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
    hide_rows(large.store, range(0, ROWS, 3))
    assert recall(large, kept) >= 0.98
    report = maintenance.compact(large.store)
    assert report["windows_dropped"] == 2000
    assert index_record(large.store).rows == 4000
    assert report["bytes"] < 0.8 * report["bytes_before"]
    assert recall(large, kept) >= 0.98


def test_a_store_that_was_compacted_to_few_windows_is_not_far_behind(engine, tiny):
    import_rows(engine.store, 0, 2100, tiny)
    hide_rows(engine.store, range(200))
    maintenance.compact(engine.store)
    with open_writer(engine.store) as writer:
        assert not approximate.is_far_behind(writer)


def test_a_large_store_with_no_index_is_far_behind(large):
    with open_writer(large.store) as writer, writer.transaction():
        writer.put_setting(INDEX_SETTING, None)
        assert approximate.is_far_behind(writer)


def write_earlier_index(store):
    """Give a store of `ROWS` vectors the index that it would have had before format 5."""
    import faiss

    index = faiss.index_factory(24, "IVF16,SQ8", faiss.METRIC_INNER_PRODUCT)
    index.by_residual = False
    index.train(VECTORS[:ROWS])
    index.add_with_ids(VECTORS[:ROWS], np.arange(1, ROWS + 1))
    path = index_record(store).path(store)
    faiss.write_index(index, str(path))
    record = {"file": path.name, "size": path.stat().st_size, "sha256": file_sha256(path)}
    record |= {"kind": "IVF16,SQ8", "covers": ROWS, "rows": ROWS, "trained_on": ROWS}
    record |= {"near_score": 0.7, "probes": {"example": 4, "text": 9}, "recall": {"text": 0.99}}
    with open_writer(store) as writer, writer.transaction():
        writer.put_setting(INDEX_SETTING, json.dumps(record))


def test_an_index_of_the_earlier_kind_is_searched(large, monkeypatch):
    write_earlier_index(large.store)
    monkeypatch.delattr(searcher.ExactIndex, "candidates")
    assert recall(large, range(ROWS)) == 1


def test_a_writer_replaces_an_index_of_the_earlier_kind(large):
    write_earlier_index(large.store)
    assert not import_rows(large.store, ROWS, ROWS + 1).is_of_earlier_kind


def test_a_shortlister_that_has_decayed_costs_only_speed(large):
    path = index_record(large.store).path(large.store)
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(b"IwPf", b"\0\0\0\0"))  # how FAISS's lists begin
    os.utime(path, ns=(status.st_mtime_ns, status.st_mtime_ns))
    assert problems(large.store)
    assert recall(large, range(ROWS)) == 1


def test_decayed_codes_are_noticed_once_the_index_is_in_memory(large, caplog):
    path = index_record(large.store).path(large.store)
    status = path.stat()
    path.write_bytes(path.read_bytes()[:-30_000] + bytes(30_000))
    os.utime(path, ns=(status.st_mtime_ns, status.st_mtime_ns))
    large.search(vector=QUERIES[0])
    assert recall(large, range(ROWS)) == 1
    assert "is missing or damaged" in caplog.text


def spoil(path, damage):
    data = path.read_bytes()
    mtime_ns = path.stat().st_mtime_ns
    if damage == "gone":
        path.unlink()
    elif damage == "cut":
        path.write_bytes(data[:-1])
    elif damage == "zeroed":
        path.write_bytes(bytes(len(data)))
    elif damage == "codes":
        path.write_bytes(data[:-30_000] + bytes(30_000))
    else:
        path.write_bytes(data[:500] + bytes(4000) + data[4500:])
        os.utime(path, ns=(mtime_ns, mtime_ns))  # decay leaves the time as it was


@pytest.mark.parametrize("damage", ["gone", "cut", "zeroed", "codes", "ranges"])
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
