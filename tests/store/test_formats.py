"""Stores of earlier formats open whole, and databases that are no such store are left alone.

released/ has a small store of each format. Add one for a new format; never change the others.
"""

import gzip
import json
from pathlib import Path

import pytest

from reelvec import InputError, StoreError, maintenance
from reelvec.media.files import Stamp
from reelvec.store.database import FILE_NAME, FORMAT_VERSION
from reelvec.store.following import settle_metadata
from reelvec.store.reader import snapshot
from reelvec.store.records import ItemFailure
from reelvec.store.writer import open_writer
from support.stores import downgrade_to_format_4, dump, every_hit, execute, problems

RELEASED = Path(__file__).with_name("released")


def unpack_released(version, store):
    store.mkdir()
    packed = (RELEASED / f"format-{version}.sqlite.gz").read_bytes()
    (store / FILE_NAME).write_bytes(gzip.decompress(packed))
    return store


def what_users_see(store):
    """Return a sound store's hits and counts, as the JSON files in released/ have them."""
    assert problems(store) == []
    hits = every_hit(store, moments=True)
    with snapshot(store) as reader:
        info = reader.info()
    return {
        "hits": [[hit.path, round(hit.score, 4), hit.seconds, hit.metadata] for hit in hits],
        "tagged": [hit.path for hit in every_hit(store, where={"camera": "north"})],
        "counts": [info[name] for name in ("files", "fast_files", "failed_files", "frame_vectors")],
    }


def but_for_scenes(seen):
    """Leave out the scores and times of the one long clip, whose scenes are not its windows."""
    hits = {
        path: metadata if path.endswith(" clip.mp4") else [score, seconds, metadata]
        for path, score, seconds, metadata in seen["hits"]
    }
    return seen | {"hits": hits}


def format_on_disk(store):
    [(version,)] = execute(store, "PRAGMA user_version")
    return version


@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
def test_a_released_store_opens_whole_and_takes_writes(version, tmp_path):
    store = unpack_released(version, tmp_path / "store")
    expected = json.loads((RELEASED / f"format-{version}.json").read_bytes())
    rows = dump(store)
    assert what_users_see(store) == expected
    assert format_on_disk(store) == version

    maintenance.merge(tmp_path / "merged", [store])
    assert maintenance.repair(store) == maintenance.Repair(damaged_copy=None, lost=[])
    assert format_on_disk(store) == FORMAT_VERSION
    upgraded = what_users_see(store)
    assert but_for_scenes(upgraded) == but_for_scenes(expected)
    assert dump(store) | {"windows": None} == rows | {"windows": None}
    assert what_users_see(tmp_path / "merged")["hits"] == upgraded["hits"]

    assert maintenance.remove(store, ["imported"]).removed == 1
    maintenance.compact(store)
    other_hits = [[path, *rest] for path, *rest in upgraded["hits"] if path != "imported"]
    assert what_users_see(store)["hits"] == other_hits


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("way", ["upgrade", "merge", "repair"])
def test_a_deleted_files_metadata_outlasts_its_format(version, way, tmp_path):
    store = unpack_released(version, tmp_path / "store")
    gone = b"/tmp/clips/gone.mp4"  # the item 4, with the content 3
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
            writer.put_item("/moved.mp4", Stamp(1, 1), digest, failure=ItemFailure("not read yet"))
        settle_metadata(writer)
        assert writer.item("/moved.mp4").metadata == '{"a": 1}'


def downgrade_to_format_1(store):
    downgrade_to_format_4(store)
    for table in ("tags", "changes", "arrivals", "departures", "removals"):
        execute(store, f"DROP TABLE {table}")
    execute(store, "DROP INDEX items_by_content")
    execute(store, "ALTER TABLE contents DROP COLUMN revision")
    for table in ("frames", "windows"):
        execute(store, f"ALTER TABLE {table} DROP COLUMN checksum")
    execute(store, "PRAGMA user_version = 1")


def test_a_store_of_format_1_is_read_as_it_is_and_upgraded_by_a_writer(engine, videos, tmp_path):
    engine.index(videos)
    hits = every_hit(engine.store)
    rows = dump(engine.store)
    downgrade_to_format_1(engine.store)

    assert every_hit(engine.store) == hits
    with pytest.raises(InputError, match="the store has no metadata"):
        every_hit(engine.store, where={"a": 1})
    assert format_on_disk(engine.store) == 1
    assert maintenance.merge(tmp_path / "merged", [engine.store]).added == 3

    engine.index(videos, metadata={"b.mp4": {"a": 1}})
    assert format_on_disk(engine.store) == FORMAT_VERSION
    assert dump(engine.store) == rows
    assert len(every_hit(engine.store, where={"a": 1})) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("PRAGMA user_version = 99", "upgrade reelvec"),
        ("PRAGMA application_id = 1", "not a reelvec store"),
    ],
)
def test_a_newer_or_a_foreign_database_is_refused(library, change, message):
    execute(library.store, change)
    with pytest.raises(StoreError, match=message):
        library.index("lib")


def test_a_garbled_database_is_left_alone(library):
    garbage = b"garbage" * 1000
    (library.store / FILE_NAME).write_bytes(garbage)
    with pytest.raises(StoreError, match="damaged"):
        library.index("lib")
    assert (library.store / FILE_NAME).read_bytes() == garbage
