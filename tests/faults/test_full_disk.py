"""Readers need no free space. A cap on the size of files stands in for a full disk."""

import resource
import shutil
from functools import partial

import pytest
from pyarrow import parquet

from reelvec.store.writer import open_writer
from support.stores import cli_json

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


def test_an_export_from_a_full_disk_has_the_work_that_is_only_in_the_log(store, videos, tmp_path):
    with open_writer(store) as writer:
        with writer.transaction():
            writer.hide(str(videos / "a.mp4"))
        stopped = shutil.copytree(store, tmp_path / "stopped")
    out = tmp_path / "rescue.parquet"
    cli_json("store", "export", "--store", stopped, "-o", out, preexec_fn=NO_ROOM)
    paths = parquet.read_table(out)["path"].to_pylist()
    assert sorted(paths) == [str(videos / "b.mp4"), str(videos / "c.mp4")]
