"""An engine that has searched a store still finds everything after a backup is restored."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from reelvec import maintenance
from reelvec.search import approximate, exact
from reelvec.store import kept_snapshot
from reelvec.store.database import FILE_NAME
from reelvec_bench.benchmarks.search import write_parquet
from reelvec_kernels import unit_length

VECTORS = unit_length(np.random.default_rng(0).normal(size=(2000, 24)).astype(np.float32))


def swap_the_folder(backup, store):
    store.rename(store.with_name("old"))
    shutil.copytree(backup, store)


def copy_over(backup, store):
    shutil.copytree(backup, store, dirs_exist_ok=True)


def rename_over(backup, store):
    for file in backup.iterdir():
        shutil.copy2(file, store / "partial").replace(store / file.name)


def restore_with_sqlite(backup, store):
    with (
        closing(sqlite3.connect(backup / FILE_NAME)) as source,
        closing(sqlite3.connect(store / FILE_NAME)) as target,
    ):
        source.backup(target)


WAYS = [swap_the_folder, copy_over, rename_over, restore_with_sqlite]


@pytest.fixture(autouse=True, params=[0, 60], ids=["kept connection", "new connections"])
def rest_seconds(request, monkeypatch):
    """Takes a store to be at rest as soon as it is written, or never."""
    monkeypatch.setattr(kept_snapshot, "REST_SECONDS", request.param)


@pytest.fixture
def add(tiny, tmp_path, monkeypatch):
    """Imports these rows of the vectors. From 500 on, a store has an approximate index."""
    monkeypatch.setattr(approximate, "MIN_WINDOWS", 500)

    def add(store, rows):
        file = write_parquet(tmp_path / "v.parquet", iter([VECTORS[rows]]), rows[0])
        assert not maintenance.import_vectors(store, file, tiny).failed

    return add


def count_missed(engine, rows):
    """Count the rows whose own vector, as a query, does not find them."""
    best_hits = [engine.search(vector=VECTORS[row], k=1)[0] for row in rows]
    return sum(hit.score < 0.999 for hit in best_hits)


@pytest.mark.parametrize("backed_up", [100, 600], ids=["exact", "approximate"])
@pytest.mark.parametrize("restore", WAYS)
def test_windows_that_take_the_ids_of_lost_ones_are_found(
    add, engine, tmp_path, restore, backed_up
):
    add(engine.store, range(backed_up))
    backup = shutil.copytree(engine.store, tmp_path / "backup")
    add(engine.store, [*range(1000, 1050), 1999])
    assert count_missed(engine, range(1000, 1050)) == 0
    restore(backup, engine.store)
    add(engine.store, [*range(1100, 1150), 1999])  # as many as before, and the same last one
    assert count_missed(engine, range(1100, 1150)) == 0


@pytest.mark.parametrize("restore", WAYS)
def test_a_larger_backup_is_whole_after_a_write_beside_an_idle_engine(
    add, engine, tmp_path, restore
):
    add(engine.store, range(10))
    backup = shutil.copytree(engine.store, tmp_path / "backup")
    add(backup, range(10, 400))
    engine.search(vector=VECTORS[0])
    add(engine.store, range(1000, 1010))
    restore(backup, engine.store)
    add(engine.store, range(400, 410))
    assert count_missed(engine, range(0, 410, 5)) == 0


def test_an_index_that_comes_after_its_database_is_taken_up(add, engine, tmp_path, monkeypatch):
    add(engine.store, range(600))
    [index_file] = engine.store.glob("*.faiss")
    late = index_file.rename(tmp_path / "late")
    engine.search(vector=VECTORS[0])
    late.rename(index_file)
    monkeypatch.delattr(
        exact.ExactIndex, "candidates"
    )  # no window is left to be searched in memory
    assert count_missed(engine, range(20)) == 0


def test_an_engine_in_use_maps_no_file_that_a_restore_would_cut_short(add, engine):
    add(engine.store, range(600))
    [index_file] = engine.store.glob("*.faiss")
    mappings = Path("/proc/self/maps")
    engine.search(vector=VECTORS[0])
    assert str(index_file) in mappings.read_text()
    engine.search(vector=VECTORS[0])
    assert str(index_file) not in mappings.read_text()


def test_a_store_at_rest_is_not_read_again_for_each_search(add, engine, monkeypatch):
    add(engine.store, range(100))
    count_missed(engine, range(3))
    monkeypatch.delattr(exact, "_hash_windows")
    assert count_missed(engine, range(3, 20)) == 0
