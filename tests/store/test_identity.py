"""Metadata and removals follow a file's content. test_random_lives.py mixes these at random."""

import hashlib
import os
import shutil
import time
from pathlib import Path

import pytest
from PIL import Image

from reelvec import Engine, maintenance
from reelvec.indexing.run import IndexRun
from reelvec.media.files import birth_of
from reelvec.store.database import FILE_NAME
from support.stores import execute

PUBLIC = {"public": "yes"}


def photo(name, shade):
    """Write in place, as `cp` does."""
    time.sleep(0.012)  # a file system's clock moves in steps
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8), (shade, 90, 30)).save(name, "PNG")


def save(name, shade):
    """Write a new file and rename it, as most editors do."""
    photo("draft", shade)
    os.replace("draft", name)


def found(store):
    with Engine(store) as engine:
        hits = engine.search(vector=range(24), k=100)
    return {os.path.relpath(hit.path): hit.metadata for hit in hits}


@pytest.fixture(scope="module")
def shared_engine(tiny, tmp_path_factory):
    with Engine(tmp_path_factory.mktemp("identity") / "store", model=tiny, frames=1) as engine:
        yield engine


@pytest.fixture(params=["births"])
def library(request, shared_engine, tmp_path, monkeypatch):
    """An engine that has indexed lib/1.png, which is public, and lib/2.png."""
    monkeypatch.chdir(tmp_path)
    if request.param == "no births":
        for module in ("run", "exclusion", "missing"):
            monkeypatch.setattr(f"reelvec.indexing.{module}.birth_of", lambda _: None)
    elif birth_of(".") is None:
        pytest.skip("this file system does not say when a file was created")
    shutil.rmtree(shared_engine.store, ignore_errors=True)
    photo("lib/1.png", 1)
    photo("lib/2.png", 2)
    shared_engine.index("lib", metadata={"1.png": PUBLIC})
    return shared_engine


on_any_disk = pytest.mark.parametrize("library", ["births", "no births"], indirect=True)


@on_any_disk
@pytest.mark.parametrize("overwrite", [os.replace, shutil.copy])
def test_another_photo_under_a_name_does_not_get_its_metadata(library, overwrite):
    time.sleep(0.012)
    overwrite("lib/2.png", "lib/1.png")
    library.index("lib")
    assert found(library.store)["lib/1.png"] == {}


def test_nor_does_an_older_photo_from_outside_the_library(library):
    photo("downloads/old.png", 3)
    time.sleep(0.012)
    library.index("lib")
    os.replace("downloads/old.png", "lib/1.png")
    library.index("lib")
    assert found(library.store)["lib/1.png"] == {}


@on_any_disk
@pytest.mark.parametrize("edit", [photo, save])
def test_an_edited_photo_keeps_its_metadata(library, edit):
    edit("lib/1.png", 3)
    library.index("lib")
    assert found(library.store)["lib/1.png"] == PUBLIC


def test_so_it_does_when_a_copy_was_put_aside_first(library):
    shutil.copy2("lib/1.png", "lib/before.png")
    photo("lib/1.png", 3)
    library.index("lib")
    assert found(library.store)["lib/1.png"] == PUBLIC


@on_any_disk
@pytest.mark.parametrize("runs", [[["lib", "old"]], ["lib", "old"], ["old", "lib"]], ids=str)
def test_a_name_that_is_used_again_is_a_newcomers_in_any_order_of_runs(library, runs):
    os.renames("lib/1.png", "old/1.png")
    photo("lib/1.png", 3)
    for paths in runs:
        library.index(paths)
    assert found(library.store) == {"lib/1.png": {}, "lib/2.png": {}, "old/1.png": PUBLIC}


@on_any_disk
def test_a_new_row_for_a_name_leaves_its_earlier_photos_metadata_alone(library):
    os.rename("lib/1.png", "lib/3.png")
    os.rename("lib/2.png", "lib/1.png")
    library.index("lib", metadata={"1.png": {"public": "no"}})
    assert found(library.store) == {"lib/1.png": {"public": "no"}, "lib/3.png": PUBLIC}


@on_any_disk
def test_a_copy_gets_the_metadata_when_the_original_goes(library):
    shutil.copy("lib/1.png", "lib/copy.png")
    library.index("lib")
    assert found(library.store)["lib/copy.png"] == {}
    os.remove("lib/1.png")
    library.index("lib")
    assert found(library.store)["lib/copy.png"] == PUBLIC


@on_any_disk
def test_equal_files_keep_their_own_metadata_on_another_disk(library):
    shutil.copy("lib/1.png", "lib/twin.png")
    library.index("lib", metadata={"twin.png": {"public": "no"}})
    shutil.copytree("lib", "disk")
    shutil.rmtree("lib")
    library.index("disk")
    expected = {"disk/1.png": PUBLIC, "disk/2.png": {}, "disk/twin.png": {"public": "no"}}
    assert found(library.store) == expected


def test_a_library_that_is_restored_from_a_backup_keeps_its_metadata(library):
    shutil.copytree("lib", "backup")
    shutil.rmtree("lib")
    time.sleep(0.012)
    shutil.copytree("backup", "lib")
    assert library.index("lib").unchanged == 2
    assert found(library.store) == {"lib/1.png": PUBLIC, "lib/2.png": {}}


@pytest.mark.parametrize("is_name_reused", [False, True])
def test_a_photo_that_is_renamed_and_edited_keeps_its_metadata(library, is_name_reused):
    os.rename("lib/1.png", "lib/3.png")
    photo("lib/3.png", 3)
    if is_name_reused:
        photo("lib/1.png", 4)
    library.index("lib")
    assert [name for name, facts in found(library.store).items() if facts] == ["lib/3.png"]


@on_any_disk
def test_a_row_for_a_replaced_file_that_the_run_does_not_read_is_refused(library):
    os.rename("lib/2.png", "lib/3.png")
    photo("lib/2.png", 3)
    [failure] = library.index([], metadata={"lib/2.png": PUBLIC}).failed
    assert "replaced since it was indexed" in failure.reason
    library.index("lib")
    assert found(library.store)["lib/3.png"] == {}


def test_a_hard_link_takes_nothing_from_an_edited_photo(library):
    os.link("lib/1.png", "lib/link.png")
    library.index("lib")
    save("lib/1.png", 3)
    library.index("lib")
    assert found(library.store)["lib/1.png"] == PUBLIC


@pytest.mark.parametrize(("forget", "metadata"), [(False, PUBLIC), (True, {})])
def test_metadata_waits_for_its_file_through_compaction(library, forget, metadata):
    os.renames("lib/1.png", "other/1.png")
    library.index("lib")
    maintenance.compact(library.store, forget=forget)
    library.index("other")
    assert found(library.store)["other/1.png"] == metadata


@pytest.mark.parametrize("trace", [b"public", b"lib/1.png"])
def test_compaction_erases_a_deleted_file_and_its_earlier_versions(library, trace):
    save("lib/1.png", 3)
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
    assert found("all") == {"lib/2.png": {}, "other/1.png": PUBLIC}


def test_an_old_backup_does_not_revive_a_deleted_file_after_compaction(library):
    shutil.copytree(library.store, "backup")
    save("lib/1.png", 3)
    library.index("lib")
    os.remove("lib/1.png")
    library.index("lib")
    maintenance.compact(library.store)
    maintenance.merge(library.store, "backup")
    assert list(found(library.store)) == ["lib/2.png"]


def test_a_damaged_seal_costs_only_its_metadata(library):
    os.renames("lib/1.png", "other/1.png")
    library.index("lib")
    maintenance.compact(library.store)
    execute(library.store, "UPDATE departures SET sealed = zeroblob(100)")
    library.index("other")
    assert found(library.store)["other/1.png"] == {}


def test_removing_a_deleted_file_lets_compaction_erase_its_metadata(library):
    save("lib/1.png", 3)
    library.index("lib")
    os.remove("lib/1.png")
    library.index("lib")
    maintenance.remove(library.store, "lib/1.png")
    maintenance.compact(library.store)
    assert b"public" not in (library.store / FILE_NAME).read_bytes()


def test_metadata_follows_a_move_after_an_export(library):
    maintenance.export_vectors(library.store, "v.parquet")
    shutil.rmtree(library.store)
    maintenance.import_vectors(library.store, "v.parquet")
    os.rename("lib", "moved")
    library.index("moved")
    assert found(library.store) == {"moved/1.png": PUBLIC, "moved/2.png": {}}


def test_metadata_that_only_the_merged_store_has_follows_a_swap_in_its_source(library):
    maintenance.merge("all", library.store)
    Engine("all").index([], metadata={"lib/1.png": {"public": "no"}})
    for old, new in (("1", "0"), ("2", "1"), ("0", "2")):
        os.rename(f"lib/{old}.png", f"lib/{new}.png")
    library.index("lib")
    maintenance.merge("all", library.store)
    assert found("all") == {"lib/1.png": {}, "lib/2.png": {"public": "no"}}


def test_a_run_that_dies_shows_no_wrong_metadata_and_the_next_ends_it(library, monkeypatch):
    os.rename("lib/1.png", "lib/3.png")
    photo("lib/1.png", 3)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("reelvec.indexing.run.settle", lambda _: 1 / 0)
        library.index("lib")
    assert found(library.store)["lib/1.png"] == {}
    library.index("lib")
    assert found(library.store) == {"lib/1.png": {}, "lib/2.png": {}, "lib/3.png": PUBLIC}


@on_any_disk
def test_a_run_that_dies_between_a_moved_file_and_its_names_newcomer_leaks_nothing(
    library, monkeypatch
):
    os.rename("lib/1.png", "lib/0.png")
    photo("lib/1.png", 3)
    encode = IndexRun._encode

    def die_after_the_moved_file(run, jobs, *rest):
        encode(run, [job for job in jobs if job.path.endswith("0.png")], *rest)
        raise ZeroDivisionError

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(IndexRun, "_encode", die_after_the_moved_file)
        library.index("lib")
    library.index("lib")
    assert found(library.store) == {"lib/0.png": PUBLIC, "lib/1.png": {}, "lib/2.png": {}}


def test_a_merge_gives_a_copy_no_metadata_that_its_original_has_given_up(library):
    maintenance.merge("all", library.store)
    os.rename("lib/1.png", "lib/3.png")
    library.index("lib", metadata={"3.png": {"public": "no"}})
    shutil.copy("lib/3.png", "lib/copy.png")
    library.index("lib")
    maintenance.merge("all", library.store)
    assert PUBLIC not in found("all").values()


CHANGES = {
    "nothing": lambda: None,
    "touched": lambda: os.utime("lib/1.png", (1, 1)),
    "renamed": lambda: os.rename("lib/1.png", "lib/3.png"),
    "copied": lambda: shutil.copy("lib/1.png", "lib/3.png"),
    "edited": lambda: photo("lib/1.png", 3),
    "saved": lambda: save("lib/1.png", 3),
}


@on_any_disk
@pytest.mark.parametrize("change", CHANGES)
def test_a_removed_file_stays_out(library, change):
    maintenance.remove(library.store, "lib/1.png")
    maintenance.compact(library.store)
    CHANGES[change]()
    report = library.index("lib", metadata={"2.png": {}})
    assert (list(found(library.store)), report.frames_encoded) == (["lib/2.png"], 0)
    assert report.passed_over == {"removed files": len(os.listdir("lib")) - 1}


@pytest.mark.parametrize("changes", ["copied saved", "saved copied", "edited copied"])
def test_a_removed_file_that_is_both_copied_and_edited_stays_out(library, changes):
    maintenance.remove(library.store, "lib/1.png")
    for change in changes.split():
        CHANGES[change]()
    os.rename("lib/3.png", "lib/0.png")  # so that the copy is listed first
    library.index("lib")
    assert list(found(library.store)) == ["lib/2.png"]


@on_any_disk
@pytest.mark.parametrize("change", ["touched", "edited", "saved"])
def test_a_file_that_has_changed_since_its_index_stays_out_once_removed(library, change):
    CHANGES[change]()
    time.sleep(0.024)
    maintenance.remove(library.store, "lib/1.png")
    library.index("lib")
    assert list(found(library.store)) == ["lib/2.png"]


@on_any_disk
@pytest.mark.parametrize("archived", ["lib/0.png", "lib/9.png"])
def test_a_new_photo_under_a_removed_ones_earlier_name_comes_in(library, archived):
    maintenance.remove(library.store, "lib/1.png")
    os.rename("lib/1.png", archived)
    photo("lib/1.png", 3)
    library.index("lib")
    assert sorted(found(library.store)) == ["lib/1.png", "lib/2.png"]


@on_any_disk
def test_removing_a_duplicate_leaves_the_other_in_when_both_move(library):
    shutil.copy("lib/1.png", "lib/duplicate.png")
    library.index("lib")
    maintenance.remove(library.store, "lib/duplicate.png")
    os.rename("lib", "moved")
    library.index("moved")
    assert found(library.store) == {"moved/1.png": PUBLIC, "moved/2.png": {}}


@on_any_disk
def test_naming_a_removed_file_brings_it_back_for_good(library):
    maintenance.remove(library.store, "lib/1.png")
    maintenance.merge("all", library.store)
    library.index("lib/1.png")
    os.rename("lib", "moved")
    library.index("moved")
    maintenance.merge("all", library.store)
    assert found("all") == {"moved/1.png": PUBLIC, "moved/2.png": {}}


def test_a_removed_file_stays_out_of_an_import(library):
    maintenance.export_vectors(library.store, "v.parquet")
    maintenance.remove(library.store, "lib/1.png")
    [failure] = maintenance.import_vectors(library.store, "v.parquet").failed
    assert "was removed" in failure.reason
    assert list(found(library.store)) == ["lib/2.png"]


def test_a_removed_file_stays_out_after_a_repair(library):
    maintenance.remove(library.store, "lib/1.png")
    execute(library.store, "UPDATE frames SET vector = zeroblob(48)")
    assert maintenance.repair(library.store).lost
    library.index("lib")
    assert list(found(library.store)) == ["lib/2.png"]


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
    assert list(found("all")) == ["lib/2.png"]


def test_a_row_is_tried_only_against_the_folders_that_hold_its_name(library, monkeypatch):
    for number in range(40):
        os.makedirs(f"many/{number}/DCIM", exist_ok=True)
        shutil.copy("lib/2.png", f"many/{number}/DCIM/{number}.png")
    tried = []
    monkeypatch.setattr(
        "reelvec.indexing.metadata.stored_path",
        lambda path: tried.append(path) or os.path.realpath(path),
    )
    rows = {f"DCIM/{number}.png": PUBLIC for number in range(40)}
    assert not library.index(Path("many").iterdir(), metadata=rows).failed
    assert len(tried) <= 3 * len(rows)


@pytest.mark.parametrize("name", ["link/3.png", "../outside/3.png", "link\\3.png"])
def test_a_row_is_found_through_a_link_in_one_of_several_folders(library, name):
    photo("deep/outside/3.png", 3)
    os.mkdir("deep/second")
    os.symlink("../outside", "deep/second/link")
    library.index(["lib", "deep/second"], metadata={name: PUBLIC})
    assert found(library.store)["deep/outside/3.png"] == PUBLIC
