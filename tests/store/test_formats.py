"""Stores that earlier versions wrote. Add one for each new format, and never change the others."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest

from reelvec import Engine, maintenance
from reelvec.media.files import Stamp
from reelvec.store.database import FILE_NAME, FORMAT_VERSION
from reelvec.store.following import settle
from reelvec.store.integrity import find_problems
from reelvec.store.reader import snapshot
from reelvec.store.writer import open_writer
from support.stores import dump, execute

RELEASED = Path(__file__).with_name("released")


def content(store):
    with snapshot(store) as reader, Engine(store) as engine:
        assert find_problems(reader) == []
        hits = engine.search(vector=np.arange(24), k=100, moments=True)
        tagged = engine.search(vector=np.arange(24), where={"camera": "north"})
        info = reader.info()
    return {
        "hits": [[hit.path, round(hit.score, 4), hit.seconds, hit.metadata] for hit in hits],
        "tagged": [hit.path for hit in tagged],
        "counts": [info[name] for name in ("files", "fast_files", "failed_files", "frame_vectors")],
    }


def unpacked(version, store):
    store.mkdir()
    packed = (RELEASED / f"format-{version}.sqlite.gz").read_bytes()
    (store / FILE_NAME).write_bytes(gzip.decompress(packed))
    return store


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("way", ["upgrade", "merge", "repair"])
def test_a_deleted_files_metadata_outlasts_its_format(version, way, tmp_path):
    store = unpacked(version, tmp_path / "store")
    gone = b"/tmp/clips/gone.mp4"
    execute(store, "UPDATE items SET metadata = ? WHERE path = ?", '{"a": 1}', gone)
    execute(store, "UPDATE changes SET metadata_ns = 1 WHERE NOT metadata_ns AND item = 4")
    [(digest,)] = execute(store, "SELECT sha256 FROM contents WHERE id = 3")
    if way == "merge":
        maintenance.merge(tmp_path / "merged", store)
        store = tmp_path / "merged"
    elif way == "repair":
        execute(store, "UPDATE windows SET vector = zeroblob(96) WHERE id = 1")
        assert maintenance.repair(store).damaged_copy
    maintenance.compact(store)
    with open_writer(store) as writer:
        with writer.transaction():
            writer.put_item("/moved.mp4", Stamp(1, 1), digest, failure=("not read yet", ""))
        settle(writer)
        assert writer.item("/moved.mp4").metadata == '{"a": 1}'


@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
def test_a_released_store_opens_whole_and_takes_writes(version, tmp_path):
    store = unpacked(version, tmp_path / "store")
    expected, rows = json.loads((RELEASED / f"format-{version}.json").read_bytes()), dump(store)
    assert content(store) == expected
    assert execute(store, "PRAGMA user_version") == [(version,)]
    maintenance.merge(tmp_path / "merged", [store])
    assert content(tmp_path / "merged")["hits"] == expected["hits"]
    assert maintenance.repair(store) == (None, [])
    assert execute(store, "PRAGMA user_version") == [(FORMAT_VERSION,)]
    assert (content(store), dump(store)) == (expected, rows)
    assert maintenance.remove(store, ["imported"]).removed == 1
    maintenance.compact(store)
    assert content(store)["hits"] == [hit for hit in expected["hits"] if hit[0] != "imported"]
