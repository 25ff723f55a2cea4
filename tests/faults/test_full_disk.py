"""Readers need no free space. A cap on the size of files stands in for a full disk."""

import resource
import shutil
import sqlite3
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest
from pyarrow import parquet

from reelvec import Engine
from reelvec.errors import StoreError
from reelvec.store.database import store_errors
from reelvec.store.writer import open_writer
from support.commands import cli_json

# SQLite's index of its log takes 32 KiB, and an export of three clips less than this.
NO_ROOM = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (16384, 16384))


@pytest.fixture
def store(engine, videos):
    engine.index(videos)
    engine.search("a dog")  # so that the model's cache is whole
    engine.close()
    return engine.store


def test_a_store_on_a_full_disk_is_searched(store):
    assert len(cli_json("search", "a dog", "--store", store, preexec_fn=NO_ROOM)) == 3


def test_a_search_needs_no_room_for_a_card_in_the_model_cache(
    store, model_cache, tmp_path, monkeypatch
):
    expected = Engine(store).search("a dog")
    earlier = shutil.copytree(model_cache, tmp_path / "cache") / "v1"
    (earlier / "cards-2").rename(earlier / "cards")
    (earlier / "cards-2").touch()  # no folder can be made here, even by root
    monkeypatch.setenv("REELVEC_CACHE", str(earlier.parent))
    assert Engine(store).search("a dog") == expected


@pytest.mark.parametrize(
    ("free_in_tmpdir", "blamed"), [(0, "set TMPDIR"), (2, "cannot write to the store")]
)
def test_the_error_names_the_disk_that_is_full(tmp_path, monkeypatch, free_in_tmpdir, blamed):
    def usage(path):
        return SimpleNamespace(free=1 if path == tmp_path else free_in_tmpdir)

    monkeypatch.setenv("SQLITE_TMPDIR", "/dev")  # it is on no disk that holds a store
    monkeypatch.setattr(shutil, "disk_usage", usage)
    with (
        closing(sqlite3.connect(":memory:")) as connection,
        pytest.raises(StoreError, match=blamed),
        store_errors(tmp_path),
    ):
        connection.executescript("PRAGMA max_page_count = 1; CREATE TABLE one (value)")


def test_an_export_from_a_full_disk_has_the_work_that_is_only_in_the_log(store, videos, tmp_path):
    with open_writer(store) as writer:
        with writer.transaction():
            writer.hide(str(videos / "a.mp4"))
        stopped = shutil.copytree(store, tmp_path / "stopped")
    out = tmp_path / "rescue.parquet"
    cli_json("store", "export", "--store", stopped, "-o", out, preexec_fn=NO_ROOM)
    paths = parquet.read_table(out)["path"].to_pylist()
    assert sorted(paths) == [str(videos / "b.mp4"), str(videos / "c.mp4")]
