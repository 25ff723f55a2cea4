"""A merge of stores gives what one store would have, and the later of two records wins."""

import shutil

import pytest

from reelvec import Engine, InputError, StoreError, maintenance
from support.clips import write_clip
from support.commands import cli_json
from support.stores import dump, found_names, metadata_by_name


@pytest.fixture
def shard_engines(tiny, tmp_path):
    engines = [Engine(tmp_path / f"shard{number}", model=tiny, frames=4) for number in (1, 2, 3)]
    yield engines
    for engine in engines:
        engine.close()


@pytest.mark.slow
def test_shards_merge_to_the_store_of_one_run(engine, shard_engines, videos, tmp_path):
    for seed in range(3, 9):
        write_clip(videos / f"{seed}.mp4", seed)
    (videos / "bad.mp4").write_bytes(b"not a video")
    shutil.copy(videos / "a.mp4", videos / "copy.mp4")
    shards = [shard_engine.store for shard_engine in shard_engines]
    merged = tmp_path / "merged"

    def index_and_merge():
        metadata = {"a.mp4": {"camera": "one"}}
        engine.index(videos, metadata=metadata)
        for number, shard_engine in enumerate(shard_engines, 1):
            shard_engine.index(videos, shard=f"{number}/3", metadata=metadata)
        return cli_json("store", "merge", *shards, "--store", merged)

    assert index_and_merge()["added"] == 10
    assert sum(len(dump(shard)["items"]) for shard in shards) == 11  # with the bad file
    assert dump(merged) == dump(engine.store)

    (videos / "b.mp4").unlink()
    write_clip(videos / "c.mp4", 20)
    report = index_and_merge()
    assert report["added"] == 1
    assert report["unchanged"] == 8
    assert report["removed"] == 1
    assert dump(merged) == dump(engine.store)
    [hit] = cli_json("search", "a", "--store", merged, "--where", "camera=one")
    assert hit["path"] == str(videos / "a.mp4")


def test_shards_share_the_files_of_an_embedding_out(engine, videos):
    for seed in range(3, 9):
        write_clip(videos / f"{seed}.mp4", seed)
    first = engine.embed(videos, shard="0/2").paths
    second = engine.embed(videos, shard="1/2").paths
    assert sorted(first + second) == engine.embed(videos).paths


def test_the_later_record_of_a_path_wins(engine, videos, tmp_path):
    merged = tmp_path / "merged"
    engine.index(videos, metadata={"a.mp4": {"public": True}})
    maintenance.merge(merged, [engine.store])
    (videos / "b.mp4").unlink()
    Engine(merged).index(videos, metadata={"a.mp4": {"public": False}})
    maintenance.merge(merged, [engine.store])
    assert metadata_by_name(merged) == {"a.mp4": {"public": False}, "c.mp4": {}}

    engine.index(videos, metadata={"a.mp4": {}})
    assert cli_json("store", "remove", videos / "c.mp4", "--store", engine.store)["removed"] == 1
    maintenance.merge(merged, [engine.store])
    assert metadata_by_name(merged) == {"a.mp4": {}}


def test_another_models_vectors_are_refused(engine, videos, other_tiny, tmp_path):
    engine.index(videos)
    before = dump(engine.store)
    with Engine(tmp_path / "other", model=other_tiny) as other:
        other.index(videos)
    maintenance.export_vectors(other.store, tmp_path / "other.parquet")
    with pytest.raises(StoreError, match="cannot be compared"):
        maintenance.merge(engine.store, [other.store])
    with pytest.raises(InputError, match="not the store's"):
        maintenance.import_vectors(engine.store, tmp_path / "other.parquet")
    assert dump(engine.store) == before


def test_a_store_is_not_merged_into_itself(library):
    with pytest.raises(InputError, match="other stores"):
        maintenance.merge(library.store, [library.store])
    assert found_names(library.store) == ["1.png", "2.png"]
