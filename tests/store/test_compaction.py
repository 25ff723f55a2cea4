"""Compaction drops what no result needs, and seals what is known of the files that are gone."""

import hashlib
import os
import shutil
from pathlib import Path

import pytest

from reelvec import Engine, maintenance
from reelvec.store.database import FILE_NAME
from support.clips import write_clip
from support.commands import cli_json
from support.stores import (
    PUBLIC,
    IndexCounts,
    counts,
    dump,
    execute,
    found_paths,
    metadata_by_name,
    metadata_by_path,
    problems,
    save_photo,
)


def test_compaction_leaves_what_a_fresh_store_has(engine, videos, tiny, tmp_path):
    write_clip(videos / "long.mp4", 7, frames=70, rate=1)
    with Engine(engine.store, model=tiny, frames=3) as earlier:
        earlier.index(videos, metadata={"a.mp4": {"x": 1}})
    (videos / "a.mp4").unlink()
    write_clip(videos / "b.mp4", 9)
    engine.index(videos)
    hits = engine.search("a dog", moments=True)
    with Engine(tmp_path / "fresh", model=tiny, frames=4) as fresh:
        fresh.index(videos)

    assert cli_json("store", "compact", "--store", engine.store)["items_dropped"] == 1
    assert dump(engine.store) == dump(fresh.store)
    assert engine.search("a dog", moments=True) == hits
    assert cli_json("store", "verify", "--store", engine.store)["ok"]
    assert counts(engine.index(videos)) == IndexCounts(unchanged=3)


@pytest.mark.parametrize(("forget", "metadata"), [(False, PUBLIC), (True, {})])
def test_metadata_waits_for_its_file_through_compaction(library, forget, metadata):
    os.renames("lib/1.png", "other/1.png")
    library.index("lib")
    maintenance.compact(library.store, forget=forget)
    library.index("other")
    assert metadata_by_path(library.store)["other/1.png"] == metadata


@pytest.mark.parametrize("trace", [b"public", b"lib/1.png"])
def test_compaction_erases_a_deleted_file_and_its_earlier_versions(library, trace):
    save_photo("lib/1.png", 3)
    library.index("lib")
    os.remove("lib/1.png")
    library.index("lib")
    maintenance.compact(library.store)
    assert not any(trace in file.read_bytes() for file in library.store.iterdir())


def test_compaction_erases_the_key_to_what_it_seals(library):
    digest = hashlib.sha256(Path("lib/1.png").read_bytes()).digest()
    os.remove("lib/1.png")
    library.index("lib")
    maintenance.compact(library.store)
    assert digest not in (library.store / FILE_NAME).read_bytes()


@pytest.mark.parametrize(
    "merges", [[["store", "new"]], ["store", "new"], ["new", "store"]], ids=str
)
def test_a_merge_opens_what_one_store_sealed_with_anothers_file(library, merges):
    os.renames("lib/1.png", "other/1.png")
    library.index("lib")
    maintenance.compact(library.store)
    shutil.copytree(library.store, "store")
    shutil.rmtree(library.store)
    library.index("other")
    shutil.copytree(library.store, "new")
    for sources in merges:
        maintenance.merge("all", sources)
    assert metadata_by_path("all") == {"lib/2.png": {}, "other/1.png": PUBLIC}


def test_an_old_backup_does_not_revive_a_deleted_file_after_compaction(library):
    shutil.copytree(library.store, "backup")
    save_photo("lib/1.png", 3)
    library.index("lib")
    os.remove("lib/1.png")
    library.index("lib")
    maintenance.compact(library.store)
    maintenance.merge(library.store, "backup")
    assert found_paths(library.store) == ["lib/2.png"]


def test_a_damaged_seal_costs_only_its_metadata(library):
    os.renames("lib/1.png", "other/1.png")
    library.index("lib")
    maintenance.compact(library.store)
    execute(library.store, "UPDATE departures SET sealed = zeroblob(100)")
    library.index("other")
    assert metadata_by_path(library.store)["other/1.png"] == {}


def test_removing_a_deleted_file_lets_compaction_erase_its_metadata(library):
    save_photo("lib/1.png", 3)
    library.index("lib")
    os.remove("lib/1.png")
    library.index("lib")
    maintenance.remove(library.store, "lib/1.png")
    maintenance.compact(library.store)
    assert b"public" not in (library.store / FILE_NAME).read_bytes()


@pytest.mark.parametrize("how", ["deleted", "removed"])
def test_a_merge_carries_what_has_left_its_compacted_source(library, how):
    maintenance.merge("all", library.store)
    if how == "removed":
        maintenance.remove(library.store, "lib/1.png")
    else:
        os.remove("lib/1.png")
        library.index("lib")
    maintenance.compact(library.store)
    assert maintenance.merge("all", library.store).removed == 1
    assert found_paths("all") == ["lib/2.png"]


@pytest.mark.parametrize("removed_from", ["shard", "merged"])
def test_a_removal_outlasts_compaction_between_merges(engine, videos, tmp_path, removed_from):
    merged = tmp_path / "merged"
    store = engine.store if removed_from == "shard" else merged
    engine.index(videos, shard="1/1", metadata={"a.mp4": {"secret": 1}, "b.mp4": {"x": 1}})
    maintenance.merge(merged, [engine.store])
    maintenance.remove(store, [str(videos / "a.mp4")])
    assert maintenance.compact(store)["frames_dropped"] == 4
    assert b"secret" not in (store / FILE_NAME).read_bytes()

    maintenance.merge(merged, [engine.store])
    assert metadata_by_name(merged) == {"b.mp4": {"x": 1}, "c.mp4": {}}
    assert problems(store) == []
    with Engine(store) as later:
        assert later.index(videos).added == 0
        assert later.index(videos / "a.mp4").added == 1
