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
from support.stores import dump, execute

PAGE, SECTOR = 16384, 4096
TRIALS = int(os.environ.get("REELVEC_DAMAGES", "40"))


@pytest.fixture(scope="module")
def sound(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    for seed in range(60):
        write_clip(folder / f"clips/{seed}.mp4", seed, *((70, 1) if seed % 10 == 0 else ()))
    with Engine(folder / "store", model=tiny, frames=8) as engine:
        engine.index(folder / "clips")
    return folder


def every_hit(store):
    with Engine(store) as engine:
        return engine.search(vector=np.arange(24), k=1000, moments=True)


def spoil(file, chance):
    """Do as disks and broken copies do. The first two pages hold the schema and the settings."""
    data, kind = bytearray(file.read_bytes()), chance.choice(["zeros", "noise", "cut"])
    size = chance.choice([SECTOR, PAGE])
    at = chance.randrange(2 * PAGE, len(data), size)
    data[at : at + size] = chance.randbytes(size) if kind == "noise" else bytes(size)
    file.write_bytes(data[:at] if kind == "cut" else data)


def test_lost_sectors_are_named_and_repaired(sound, tmp_path):
    right, store, repairs = every_hit(sound / "store"), tmp_path / "store", 0
    for seed in range(TRIALS):
        shutil.rmtree(store, ignore_errors=True)
        spoil(shutil.copytree(sound / "store", store) / "reelvec.sqlite", random.Random(seed))
        with suppress(StoreError):
            assert every_hit(store) == right, seed
        copy, lost = maintenance.repair(store)
        repairs += copy is not None
        missing = {hit.path for hit in right} - {hit.path for hit in every_hit(store)}
        named = {failure.path for failure in lost}
        assert missing <= named or str(store) in named, seed
        with Engine(store) as engine:
            engine.index(sound / "clips")
        assert every_hit(store) == right, seed
        assert maintenance.repair(store) == (None, []), seed
    print(f"{repairs} of {TRIALS} needed repair")
    assert repairs > TRIALS / 3


@pytest.mark.parametrize("table", ["frames", "windows"])
def test_one_flipped_bit_in_a_vector_costs_that_file_alone(engine, videos, table):
    engine.index(videos, metadata={"a.mp4": {"camera": "one"}, "b.mp4": {"camera": "one"}})
    hits, whole = engine.search("a dog"), dump(engine.store)
    [(blob,)] = execute(engine.store, f"SELECT vector FROM {table} WHERE id = 1")
    execute(
        engine.store, f"UPDATE {table} SET vector = ? WHERE id = 1", bytes([blob[0] ^ 1]) + blob[1:]
    )
    with pytest.raises(StoreError, match=r"damaged: .* `reelvec store repair`"):
        engine.search("a dog")
    report = cli_json("store", "repair", "--store", engine.store, status=3)
    [lost] = report["failed"]
    assert engine.search("a dog") == [hit for hit in hits if hit.path != lost["path"]]
    assert os.path.isfile(f"{report['damaged_copy']}/reelvec.sqlite")
    assert engine.index(videos).frames_encoded == (table == "frames")
    assert dump(engine.store) == whole
    assert [hit.id for hit in engine.search("a dog")] == [hit.id for hit in hits]
    assert len(engine.search("a dog", where={"camera": "one"})) == 2


def test_a_store_past_repair_is_left_as_it_is(tmp_path):
    (file := tmp_path / "reelvec.sqlite").write_bytes(b"garbage" * 1000)
    assert "past repair" in cli("store", "repair", "--store", tmp_path, status=1).stderr
    assert file.read_bytes() == b"garbage" * 1000
    assert sorted(os.listdir(tmp_path)) == ["reelvec.sqlite", "writer.lock"]


def test_the_users_own_files_in_a_stores_folder_are_kept(engine, videos):
    engine.index(videos)
    own = [write_clip(engine.store / "repair/tap.mp4", 1), engine.store / "search-mine.faiss"]
    own[1].touch()
    execute(engine.store, "UPDATE frames SET vector = zeroblob(48) WHERE id = 1")
    assert maintenance.repair(engine.store).lost
    assert all(file.exists() for file in own)


@pytest.mark.parametrize("damaged", ["shard", "library"])
def test_what_a_repair_loses_is_no_deletion_to_a_merge(engine, videos, tmp_path, damaged):
    engine.index(videos)
    maintenance.merge(library := tmp_path / "library", [engine.store])
    store = engine.store if damaged == "shard" else library
    execute(store, "UPDATE frames SET vector = zeroblob(48) WHERE id = 1")
    assert len(maintenance.repair(store).lost) == 1
    maintenance.merge(library, [engine.store])
    assert len(every_hit(library)) == 3


@pytest.mark.parametrize("part", ["vector", "header"])
def test_a_damaged_shard_is_named_and_the_others_are_merged(tiny, videos, tmp_path, part):
    shards = [tmp_path / name for name in "abc"]
    for shard in shards:
        Engine(shard, model=tiny, frames=2).index(videos / f"{shard.name}.mp4")
    execute(shards[1], "UPDATE frames SET vector = zeroblob(48) WHERE id = 1")
    if part == "header":
        (shards[1] / "reelvec.sqlite").write_bytes(b"garbage" * 1000)
    report = maintenance.merge(tmp_path / "all", shards)
    assert (report.added, [failure.path for failure in report.failed]) == (2, [str(shards[1])])


@pytest.mark.parametrize("name", ["image.onnx.data", "tokenizer"])
def test_a_damaged_export_is_made_again(tiny, videos, model_cache, name, caplog):
    def vectors():
        with Engine(model=tiny, frames=2) as engine:
            return np.concatenate([engine.embed(videos).vectors, engine.embed_texts("a dog")])

    right = vectors()
    spoilt = {file: file.stat() for file in model_cache.rglob(name) if file.stat().st_size < 1e6}
    for file, status in spoilt.items():  # as decay does it: the size and the time stay
        data = file.read_bytes()
        file.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert np.array_equal(vectors(), right)
    assert "is damaged, and is made again" in caplog.text
