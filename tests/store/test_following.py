"""Metadata follows a file's content. test_random_histories.py mixes these events at random."""

import os
import shutil
from unittest.mock import Mock

import pytest

from reelvec import Engine, maintenance
from reelvec.indexing.run import IndexRun
from support.clips import write_clip
from support.stores import (
    PRIVATE,
    PUBLIC,
    metadata_by_name,
    metadata_by_path,
    next_tick,
    on_any_disk,
    save_photo,
    write_photo,
)


class RunDied(Exception):
    """Stands for a crash in the middle of a run."""


@on_any_disk
@pytest.mark.parametrize("overwrite", [os.replace, shutil.copy])
def test_another_photo_under_a_name_does_not_get_its_metadata(library, overwrite):
    next_tick()
    overwrite("lib/2.png", "lib/1.png")
    library.index("lib")
    assert metadata_by_path(library.store)["lib/1.png"] == {}


def test_an_older_photo_from_outside_does_not_get_a_names_metadata(library):
    write_photo("downloads/old.png", 3)
    next_tick()
    library.index("lib")
    os.replace("downloads/old.png", "lib/1.png")
    library.index("lib")
    assert metadata_by_path(library.store)["lib/1.png"] == {}


@on_any_disk
@pytest.mark.parametrize("edit", [write_photo, save_photo])
def test_an_edited_photo_keeps_its_metadata(library, edit):
    edit("lib/1.png", 3)
    library.index("lib")
    assert metadata_by_path(library.store)["lib/1.png"] == PUBLIC


def test_an_edited_photo_keeps_its_metadata_when_a_copy_was_put_aside_first(library):
    shutil.copy2("lib/1.png", "lib/before.png")
    write_photo("lib/1.png", 3)
    library.index("lib")
    assert metadata_by_path(library.store)["lib/1.png"] == PUBLIC


@on_any_disk
@pytest.mark.parametrize("runs", [[["lib", "old"]], ["lib", "old"], ["old", "lib"]], ids=str)
def test_a_reused_name_gets_no_metadata_in_any_order_of_runs(library, runs):
    os.renames("lib/1.png", "old/1.png")
    write_photo("lib/1.png", 3)
    for paths in runs:
        library.index(paths)
    assert metadata_by_path(library.store) == {
        "lib/1.png": {},
        "lib/2.png": {},
        "old/1.png": PUBLIC,
    }


@on_any_disk
def test_a_new_row_for_a_name_leaves_its_earlier_photos_metadata_alone(library):
    os.rename("lib/1.png", "lib/3.png")
    os.rename("lib/2.png", "lib/1.png")
    library.index("lib", metadata={"1.png": PRIVATE})
    assert metadata_by_path(library.store) == {"lib/1.png": PRIVATE, "lib/3.png": PUBLIC}


@on_any_disk
def test_a_copy_gets_the_metadata_when_the_original_goes(library):
    shutil.copy("lib/1.png", "lib/copy.png")
    library.index("lib")
    assert metadata_by_path(library.store)["lib/copy.png"] == {}
    os.remove("lib/1.png")
    library.index("lib")
    assert metadata_by_path(library.store)["lib/copy.png"] == PUBLIC


@on_any_disk
def test_equal_files_keep_their_own_metadata_on_another_disk(library):
    shutil.copy("lib/1.png", "lib/twin.png")
    library.index("lib", metadata={"twin.png": PRIVATE})
    shutil.copytree("lib", "disk")
    shutil.rmtree("lib")
    library.index("disk")
    expected = {"disk/1.png": PUBLIC, "disk/2.png": {}, "disk/twin.png": PRIVATE}
    assert metadata_by_path(library.store) == expected


def test_a_library_that_is_restored_from_a_backup_keeps_its_metadata(library):
    shutil.copytree("lib", "backup")
    shutil.rmtree("lib")
    next_tick()
    shutil.copytree("backup", "lib")
    assert library.index("lib").unchanged == 2
    assert metadata_by_path(library.store) == {"lib/1.png": PUBLIC, "lib/2.png": {}}


@pytest.mark.parametrize("is_name_reused", [False, True])
def test_a_photo_that_is_renamed_and_edited_keeps_its_metadata(library, is_name_reused):
    os.rename("lib/1.png", "lib/3.png")
    write_photo("lib/3.png", 3)
    if is_name_reused:
        write_photo("lib/1.png", 4)
    library.index("lib")
    described = [path for path, metadata in metadata_by_path(library.store).items() if metadata]
    assert described == ["lib/3.png"]


def test_a_hard_link_takes_nothing_from_an_edited_photo(library):
    os.link("lib/1.png", "lib/link.png")
    library.index("lib")
    save_photo("lib/1.png", 3)
    library.index("lib")
    assert metadata_by_path(library.store)["lib/1.png"] == PUBLIC


def test_metadata_follows_a_move_after_an_export(library):
    maintenance.export_vectors(library.store, "v.parquet")
    shutil.rmtree(library.store)
    maintenance.import_vectors(library.store, "v.parquet")
    os.rename("lib", "moved")
    library.index("moved")
    assert metadata_by_path(library.store) == {"moved/1.png": PUBLIC, "moved/2.png": {}}


def test_metadata_that_only_the_merged_store_has_follows_a_swap_in_its_source(library):
    maintenance.merge("all", library.store)
    Engine("all").index([], metadata={"lib/1.png": PRIVATE})
    for old, new in (("1", "0"), ("2", "1"), ("0", "2")):
        os.rename(f"lib/{old}.png", f"lib/{new}.png")
    library.index("lib")
    maintenance.merge("all", library.store)
    assert metadata_by_path("all") == {"lib/1.png": {}, "lib/2.png": PRIVATE}


def test_a_run_that_dies_shows_no_wrong_metadata_and_the_next_settles(library, monkeypatch):
    os.rename("lib/1.png", "lib/3.png")
    write_photo("lib/1.png", 3)
    with monkeypatch.context() as patch, pytest.raises(RunDied):
        patch.setattr("reelvec.indexing.run.settle_metadata", Mock(side_effect=RunDied))
        library.index("lib")
    assert metadata_by_path(library.store)["lib/1.png"] == {}
    library.index("lib")
    assert metadata_by_path(library.store) == {
        "lib/1.png": {},
        "lib/2.png": {},
        "lib/3.png": PUBLIC,
    }


@on_any_disk
def test_a_run_that_dies_between_a_moved_file_and_its_names_newcomer_leaks_nothing(
    library, monkeypatch
):
    os.rename("lib/1.png", "lib/0.png")
    write_photo("lib/1.png", 3)
    encode = IndexRun._encode

    def die_after_the_moved_file(run, files):
        encode(run, [file for file in files if file.path.endswith("0.png")])
        raise RunDied

    with monkeypatch.context() as patch, pytest.raises(RunDied):
        patch.setattr(IndexRun, "_encode", die_after_the_moved_file)
        library.index("lib")
    library.index("lib")
    assert metadata_by_path(library.store) == {
        "lib/0.png": PUBLIC,
        "lib/1.png": {},
        "lib/2.png": {},
    }


def test_a_merge_gives_a_copy_no_metadata_that_its_original_has_given_up(library):
    maintenance.merge("all", library.store)
    os.rename("lib/1.png", "lib/3.png")
    library.index("lib", metadata={"3.png": PRIVATE})
    shutil.copy("lib/3.png", "lib/copy.png")
    library.index("lib")
    maintenance.merge("all", library.store)
    assert PUBLIC not in metadata_by_path("all").values()


def test_metadata_stays_with_its_content_through_renames(engine, videos, tmp_path):
    engine.index(videos, metadata={f"{name}.mp4": {"was": name} for name in "abc"})
    (videos / "b.mp4").rename(videos / "d.mp4")
    (videos / "a.mp4").rename(videos / "b.mp4")
    write_clip(videos / "c.mp4", 30)
    engine.index(videos)
    write_clip(videos / "a.mp4", 31)
    engine.index(videos)
    expected = {"a.mp4": {}, "b.mp4": {"was": "a"}, "c.mp4": {"was": "c"}, "d.mp4": {"was": "b"}}
    assert metadata_by_name(engine.store) == expected

    engine.index(videos.rename(tmp_path / "moved"))
    engine.index([], prune=True)
    assert metadata_by_name(engine.store) == expected
