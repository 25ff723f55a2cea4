"""Damage to a store, a shard or the model cache is named and repaired, and changes no result."""

import os
import random
import shutil
from contextlib import suppress

import numpy as np
import pytest

from reelvec import Engine, StoreError, maintenance
from support.clips import write_clip
from support.commands import cli, cli_json
from support.stores import dump, every_hit, execute

PAGE_BYTES = 16384
SECTOR_BYTES = 4096
TRIALS = int(os.environ.get("REELVEC_DAMAGES", "12"))


@pytest.fixture(scope="module")
def sound(tiny, tmp_path_factory):
    """A folder with 60 clips, every tenth of them long, and their store."""
    folder = tmp_path_factory.mktemp("sound")
    for seed in range(60):
        length = {"frames": 70, "rate": 1} if seed % 10 == 0 else {}
        write_clip(folder / f"clips/{seed}.mp4", seed, **length)
    with Engine(folder / "store", model=tiny, frames=8) as engine:
        engine.index(folder / "clips")
    return folder


def every_window(store):
    return every_hit(store, moments=True)


def spoil(file, chance):
    """Damage a database as disks and broken copies do: blank or garble a block, or cut it short.

    The first two pages are spared, as they hold the schema and the settings.
    """
    data = bytearray(file.read_bytes())
    kind = chance.choice(["zeros", "noise", "cut"])
    size = chance.choice([SECTOR_BYTES, PAGE_BYTES])
    start = chance.randrange(2 * PAGE_BYTES, len(data), size)
    if kind == "cut":
        del data[start:]
    else:
        data[start : start + size] = chance.randbytes(size) if kind == "noise" else bytes(size)
    file.write_bytes(data)


@pytest.mark.slow
def test_lost_sectors_are_named_and_repaired(sound, tiny, tmp_path):
    right = every_window(sound / "store")
    store = tmp_path / "store"
    repairs = 0
    with Engine(store, model=tiny) as engine:
        for seed in range(TRIALS):
            shutil.rmtree(store, ignore_errors=True)
            shutil.copytree(sound / "store", store)
            spoil(store / "reelvec.sqlite", random.Random(seed))
            with suppress(StoreError):
                assert every_window(store) == right, seed

            damaged_copy, lost = maintenance.repair(store)
            if damaged_copy:
                repairs += 1
            missing = {hit.path for hit in right} - {hit.path for hit in every_window(store)}
            named = {failure.path for failure in lost}
            if str(store) not in named:  # which says that any item may be lost
                assert missing <= named, seed

            engine.index(sound / "clips")
            assert every_window(store) == right, seed
            assert maintenance.repair(store) == maintenance.Repair(None, []), seed
    print(f"{repairs} of {TRIALS} needed repair")
    assert repairs > TRIALS / 3


@pytest.mark.parametrize(("table", "frames_lost"), [("frames", 1), ("windows", 0)])
def test_one_flipped_bit_in_a_vector_costs_that_file_alone(engine, videos, table, frames_lost):
    engine.index(videos, metadata={"a.mp4": {"camera": "one"}, "b.mp4": {"camera": "one"}})
    hits = engine.search("a dog")
    whole = dump(engine.store)
    [(blob,)] = execute(engine.store, f"SELECT vector FROM {table} WHERE id = 1")
    flipped = bytes([blob[0] ^ 1]) + blob[1:]
    execute(engine.store, f"UPDATE {table} SET vector = ? WHERE id = 1", flipped)
    with pytest.raises(StoreError, match=r"damaged: .* `reelvec store repair`"):
        engine.search("a dog")

    report = cli_json("store", "repair", "--store", engine.store, status=3)
    [lost] = report["failed"]
    assert engine.search("a dog") == [hit for hit in hits if hit.path != lost["path"]]
    assert os.path.isfile(f"{report['damaged_copy']}/reelvec.sqlite")

    assert engine.index(videos).frames_encoded == frames_lost
    assert dump(engine.store) == whole
    assert [hit.id for hit in engine.search("a dog")] == [hit.id for hit in hits]
    assert len(engine.search("a dog", where={"camera": "one"})) == 2


def test_a_store_past_repair_is_left_as_it_is(tmp_path):
    file = tmp_path / "reelvec.sqlite"
    file.write_bytes(b"garbage" * 1000)
    assert "past repair" in cli("store", "repair", "--store", tmp_path, status=1).stderr
    assert file.read_bytes() == b"garbage" * 1000
    assert sorted(os.listdir(tmp_path)) == ["reelvec.sqlite", "writer.lock"]


def test_the_users_own_files_in_a_stores_folder_are_kept(engine, videos):
    engine.index(videos)
    clip = write_clip(engine.store / "repair/tap.mp4", 1)
    other_index = engine.store / "search-mine.faiss"
    other_index.touch()
    execute(engine.store, "UPDATE frames SET vector = zeroblob(48) WHERE id = 1")
    assert maintenance.repair(engine.store).lost
    assert clip.exists()
    assert other_index.exists()


@pytest.mark.parametrize("damaged", ["shard", "library"])
def test_what_a_repair_loses_is_no_deletion_to_a_merge(engine, videos, tmp_path, damaged):
    engine.index(videos)
    library = tmp_path / "library"
    maintenance.merge(library, [engine.store])
    store = engine.store if damaged == "shard" else library
    execute(store, "UPDATE frames SET vector = zeroblob(48) WHERE id = 1")
    assert len(maintenance.repair(store).lost) == 1
    maintenance.merge(library, [engine.store])
    assert len(every_hit(library)) == 3


@pytest.mark.parametrize("part", ["vector", "header"])
def test_a_damaged_shard_is_named_and_the_others_are_merged(tiny, videos, tmp_path, part):
    shards = [tmp_path / name for name in "abc"]
    with Engine(tmp_path / "store", model=tiny, frames=2) as engine:
        for shard in shards:
            engine.index(videos / f"{shard.name}.mp4")
            engine.store.rename(shard)
    execute(shards[1], "UPDATE frames SET vector = zeroblob(48) WHERE id = 1")
    if part == "header":
        (shards[1] / "reelvec.sqlite").write_bytes(b"garbage" * 1000)
    report = maintenance.merge(tmp_path / "all", shards)
    assert report.added == 2
    assert [failure.path for failure in report.failed] == [str(shards[1])]


def blank_second_half(file):
    """Damage a file as decay does: its size and its time stay."""
    status = file.stat()
    data = file.read_bytes()
    file.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["image.onnx.data", "tokenizer"])
def test_a_damaged_export_is_made_again(tiny, videos, model_cache, name, caplog):
    def vectors():
        with Engine(model=tiny, frames=2) as engine:
            return np.concatenate([engine.embed(videos).vectors, engine.embed_texts("a dog")])

    right = vectors()
    for file in model_cache.rglob(name):
        if file.stat().st_size < 1e6:  # a tiny model's
            blank_second_half(file)
    assert np.array_equal(vectors(), right)
    assert "is damaged, and is made again" in caplog.text
