"""A file that `store remove` took out stays out, whatever happens to it, until it is named."""

import os
import shutil

import pytest

from reelvec import maintenance
from support.stores import (
    PUBLIC,
    execute,
    found_paths,
    metadata_by_path,
    next_tick,
    on_any_disk,
    save_photo,
    write_photo,
)

CHANGES = {
    "nothing": lambda: None,
    "touched": lambda: os.utime("lib/1.png", (1, 1)),
    "renamed": lambda: os.rename("lib/1.png", "lib/3.png"),
    "copied": lambda: shutil.copy("lib/1.png", "lib/3.png"),
    "edited": lambda: write_photo("lib/1.png", 3),
    "saved": lambda: save_photo("lib/1.png", 3),
}


@on_any_disk
@pytest.mark.parametrize("change", CHANGES)
def test_a_removed_file_stays_out(library, change):
    maintenance.remove(library.store, "lib/1.png")
    maintenance.compact(library.store)
    CHANGES[change]()
    report = library.index("lib", metadata={"2.png": {}})
    assert found_paths(library.store) == ["lib/2.png"]
    assert report.frames_encoded == 0
    assert report.passed_over == {"removed files": len(os.listdir("lib")) - 1}


@pytest.mark.parametrize("changes", ["copied saved", "saved copied", "edited copied"])
def test_a_removed_file_that_is_both_copied_and_edited_stays_out(library, changes):
    maintenance.remove(library.store, "lib/1.png")
    for change in changes.split():
        CHANGES[change]()
    os.rename("lib/3.png", "lib/0.png")  # so that the copy is listed first
    library.index("lib")
    assert found_paths(library.store) == ["lib/2.png"]


@on_any_disk
@pytest.mark.parametrize("change", ["touched", "edited", "saved"])
def test_a_file_that_has_changed_since_its_index_stays_out_once_removed(library, change):
    CHANGES[change]()
    next_tick()
    next_tick()
    maintenance.remove(library.store, "lib/1.png")
    library.index("lib")
    assert found_paths(library.store) == ["lib/2.png"]


@on_any_disk
@pytest.mark.parametrize("archived", ["lib/0.png", "lib/9.png"])
def test_a_new_photo_under_a_removed_ones_earlier_name_comes_in(library, archived):
    maintenance.remove(library.store, "lib/1.png")
    os.rename("lib/1.png", archived)
    write_photo("lib/1.png", 3)
    library.index("lib")
    assert found_paths(library.store) == ["lib/1.png", "lib/2.png"]


def test_a_copy_of_a_new_photo_under_a_removed_ones_earlier_name_comes_in(library):
    maintenance.remove(library.store, "lib/1.png")
    os.rename("lib/1.png", "lib/9.png")
    write_photo("lib/1.png", 3)
    shutil.copy("lib/1.png", "lib/0.png")
    library.index("lib")
    assert found_paths(library.store) == ["lib/0.png", "lib/1.png", "lib/2.png"]


@on_any_disk
def test_removing_a_duplicate_leaves_the_other_in_when_both_move(library):
    shutil.copy("lib/1.png", "lib/duplicate.png")
    library.index("lib")
    maintenance.remove(library.store, "lib/duplicate.png")
    os.rename("lib", "moved")
    library.index("moved")
    assert metadata_by_path(library.store) == {"moved/1.png": PUBLIC, "moved/2.png": {}}


@on_any_disk
def test_naming_a_removed_file_brings_it_back_for_good(library):
    maintenance.remove(library.store, "lib/1.png")
    maintenance.merge("all", library.store)
    library.index("lib/1.png")
    os.rename("lib", "moved")
    library.index("moved")
    maintenance.merge("all", library.store)
    assert metadata_by_path("all") == {"moved/1.png": PUBLIC, "moved/2.png": {}}


def test_a_removed_file_stays_out_of_an_import(library):
    maintenance.export_vectors(library.store, "v.parquet")
    maintenance.remove(library.store, "lib/1.png")
    [failure] = maintenance.import_vectors(library.store, "v.parquet").failed
    assert "was removed" in failure.reason
    assert found_paths(library.store) == ["lib/2.png"]


def test_a_removed_file_stays_out_after_a_repair(library):
    maintenance.remove(library.store, "lib/1.png")
    execute(library.store, "UPDATE frames SET vector = zeroblob(48)")
    assert maintenance.repair(library.store).lost
    library.index("lib")
    assert found_paths(library.store) == ["lib/2.png"]
