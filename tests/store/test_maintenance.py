"""Compact, merge, export, import, metadata, and the older format."""

import json
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow as arrow
import pytest
from pyarrow import parquet

from reelvec import Engine, InputError, StoreError, maintenance
from reelvec.indexing.metadata import read_metadata
from support.clips import write_clip
from support.commands import cli, cli_json
from support.stores import counts, dump, execute


def names(hits):
    return sorted(hit["path"].rpartition("/")[2] for hit in hits)


def test_compaction_leaves_what_a_fresh_store_has(engine, videos, tiny, tmp_path):
    write_clip(videos / "long.mp4", 7, frames=70, rate=1)
    Engine(engine.store, model=tiny, frames=3).index(videos, metadata={"a.mp4": {"x": 1}})
    (videos / "a.mp4").unlink()
    write_clip(videos / "b.mp4", 9)
    engine.index(videos)
    before = engine.search("a dog", moments=True)
    assert cli_json("store", "compact", "--store", engine.store)["items_dropped"] == 1
    Engine(tmp_path / "fresh", model=tiny, frames=4).index(videos)
    assert dump(engine.store) == dump(tmp_path / "fresh")
    assert engine.search("a dog", moments=True) == before
    assert cli_json("store", "verify", "--store", engine.store)["ok"]
    assert counts(engine.index(videos)) == (0, 3, 0, 0)


def test_shards_merge_to_the_store_of_one_run(engine, videos, tiny, tmp_path):
    for seed in range(3, 9):
        write_clip(videos / f"{seed}.mp4", seed)
    (videos / "bad.mp4").write_bytes(b"not a video")
    shutil.copy(videos / "a.mp4", videos / "copy.mp4")
    shards, merged = [tmp_path / f"shard{n}" for n in (1, 2, 3)], tmp_path / "merged"

    def run_all():
        facts = {"a.mp4": {"camera": "one"}}
        engine.index(videos, metadata=facts)
        for number, shard in enumerate(shards, 1):
            Engine(shard, model=tiny, frames=4).index(videos, shard=f"{number}/3", metadata=facts)
        return cli_json("store", "merge", *shards, "--store", merged)

    assert run_all()["added"] == 10 == sum(len(dump(s)["items"]) for s in shards) - 1
    assert dump(merged) == dump(engine.store)
    (videos / "b.mp4").unlink()
    write_clip(videos / "c.mp4", 20)
    report = run_all()
    assert (report["added"], report["unchanged"], report["removed"]) == (1, 8, 1)
    assert dump(merged) == dump(engine.store)
    assert names(cli_json("search", "a", "--store", merged, "--where", "camera=one")) == ["a.mp4"]
    parts = [engine.embed(videos, shard=f"{number}/2").paths for number in (0, 1)]
    assert sorted(parts[0] + parts[1]) == engine.embed(videos).paths


def test_another_models_vectors_are_refused(engine, videos, other_tiny, tmp_path):
    engine.index(videos)
    Engine(other := tmp_path / "other", model=other_tiny).index(videos)
    maintenance.export_vectors(other, file := tmp_path / "other.parquet")
    before = dump(engine.store)
    with pytest.raises(StoreError, match="cannot be compared"):
        maintenance.merge(engine.store, [other])
    with pytest.raises(InputError, match="not the store's"):
        maintenance.import_vectors(engine.store, file)
    with pytest.raises(InputError, match="other stores"):
        maintenance.merge(engine.store, [engine.store])
    assert dump(engine.store) == before


def test_vectors_go_out_and_come_back(engine, videos, tmp_path):
    write_clip(videos / "long.mp4", 7, frames=70, rate=1)
    engine.index(videos, metadata={"long.mp4": {"tags": ["x", "y"]}})
    file, other = tmp_path / "out.parquet", tmp_path / "other"
    assert cli_json("store", "export", "--store", engine.store, "-o", file)["rows"] == 6
    table = parquet.read_table(file)
    assert (table.column_names[:2], len(set(table["id"].to_pylist()))) == (["id", "vector"], 6)
    assert cli_json("store", "import", file, "--store", other)["added"] == 4
    assert counts(maintenance.import_vectors(other, file)) == (0, 4, 0, 0)
    assert counts(maintenance.import_vectors(engine.store, file)) == (0, 4, 0, 0)
    for options in ({}, {"moments": True}, {"where": {"tags": "y"}}):
        ours, theirs = (Engine(store).search("a", **options) for store in (engine.store, other))
        assert [(h.path, h.score, h.metadata) for h in ours] == [
            (h.path, h.score, h.metadata) for h in theirs
        ]
    shutil.rmtree(videos)
    assert Engine(other).index([], prune=True).removed == 0  # they are no files
    assert maintenance.merge(tmp_path / "third", [other]).added == 4
    assert cli_json("store", "verify", "--store", other)["ok"]


def test_bad_rows_of_an_import_cost_only_themselves(tiny, tmp_path):
    good = np.arange(24.0).tolist()
    vectors = [good, good[:5], [0.0] * 24, [np.nan] * 24, None, good, good[::-1], good]
    ids = [1, 2, 3, 4, 5, None, 1, 8]
    parquet.write_table(arrow.table({"ID": ids, "Vector": vectors}), file := tmp_path / "v.parquet")
    report = cli_json("store", "import", file, "--store", tmp_path / "s", "--model", tiny, status=3)
    assert (report["added"], len(report["failed"])) == (2, 6)
    hits = Engine(tmp_path / "s").search(vector=good)
    assert [(hit.path, round(hit.score, 5)) for hit in hits] == [("1", 1), ("8", 1)]
    parquet.write_table(arrow.table({"id": [1], "vector": [[1.0, 2.0]]}), file)
    assert "2 wide" in cli("store", "import", file, "--store", tmp_path / "s", status=2).stderr
    file.write_bytes(b"PAR1 and no more")
    assert "v.parquet" in cli("store", "import", file, "--store", tmp_path / "t", status=2).stderr
    assert not (tmp_path / "t").exists()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.csv", "path,camera,year\nvideos/a.mp4,one,2024\nvideos/b.mp4,two,2024\n"),
        (
            "m.csv",
            "\ufeffOur clips\r\ncamera;File Name;year\r\none;a.mp4;2024\r\ntwo;videos\\b.mp4;2024",
        ),
        (
            "m.jsonl",
            "\n".join(
                json.dumps({"path": f"{n}.mp4", "camera": c, "year": 2024})
                for n, c in (("a", "one"), ("b", "two"))
            ),
        ),
    ],
    ids=["clean", "messy", "lines"],
)
def test_metadata_filters_and_follows_a_moved_file(engine, videos, tmp_path, name, text):
    (file := tmp_path / name).write_text(text, "utf-8", newline="")
    assert not engine.index(videos, metadata=read_metadata(file)).failed

    def found(**where):
        return sorted(hit.path.rpartition("/")[2] for hit in engine.search("a", where=where))

    assert found(year=2024) == found(camera=["one", "two"]) == ["a.mp4", "b.mp4"]
    assert (found(Year="2024", camera="two\xa0"), found(camera="One")) == (["b.mp4"], [])
    (videos / "a.mp4").rename(videos / "moved.mp4")
    engine.index(videos)
    assert found(camera="one") == ["moved.mp4"]
    report = engine.index(videos, metadata={"moved.mp4": {"camera": "three"}, "typo.mp4": {}})
    assert (found(camera="one"), found(camera="three")) == ([], ["moved.mp4"])
    assert "typo.mp4" in report.failed[0].reason


def described(store):
    return {hit.path.rpartition("/")[2]: hit.metadata for hit in Engine(store).search("a")}


def test_metadata_stays_with_its_content_through_renames(engine, videos, tmp_path):
    engine.index(videos, metadata={f"{name}.mp4": {"was": name} for name in "abc"})
    (videos / "b.mp4").rename(videos / "d.mp4")
    (videos / "a.mp4").rename(videos / "b.mp4")
    write_clip(videos / "c.mp4", 30)
    engine.index(videos)
    write_clip(videos / "a.mp4", 31)
    engine.index(videos)
    expected = {"a.mp4": {}, "b.mp4": {"was": "a"}, "c.mp4": {"was": "c"}, "d.mp4": {"was": "b"}}
    assert described(engine.store) == expected
    engine.index(videos.rename(tmp_path / "moved"))
    engine.index([], prune=True)
    assert described(engine.store) == expected


def test_in_a_merge_the_later_record_wins(engine, videos, tmp_path):
    engine.index(videos, metadata={"a.mp4": {"public": True}})
    maintenance.merge(library := tmp_path / "library", [engine.store])
    (videos / "b.mp4").unlink()
    Engine(library).index(videos, metadata={"a.mp4": {"public": False}})
    maintenance.merge(library, [engine.store])
    assert described(library) == {"a.mp4": {"public": False}, "c.mp4": {}}
    engine.index(videos, metadata={"a.mp4": {}})
    assert cli_json("store", "remove", videos / "c.mp4", "--store", engine.store)["removed"] == 1
    maintenance.merge(library, [engine.store])
    assert described(library) == {"a.mp4": {}}


@pytest.mark.parametrize("deleted_in", ["shard", "library"])
def test_a_deletion_outlasts_compaction_between_merges(engine, videos, tmp_path, deleted_in):
    engine.index(videos, shard="1/1", metadata={"a.mp4": {"secret": 1}, "b.mp4": {"x": 1}})
    maintenance.merge(library := tmp_path / "library", [engine.store])
    store = engine.store if deleted_in == "shard" else library
    maintenance.remove(store, [str(videos / "a.mp4")])
    assert maintenance.compact(store)["frames_dropped"] == 4
    assert b"secret" not in (store / "reelvec.sqlite").read_bytes()
    maintenance.merge(library, [engine.store])
    assert described(library) == {"b.mp4": {"x": 1}, "c.mp4": {}}
    assert cli_json("store", "verify", "--store", store)["ok"]
    assert Engine(store).index(videos).added == 0
    assert Engine(store).index(videos / "a.mp4").added == 1


def test_a_videos_windows_may_come_back_in_any_order(engine, videos, tmp_path):
    write_clip(videos / "long.mp4", 7, frames=70, rate=1)
    engine.index(videos)
    maintenance.export_vectors(engine.store, file := tmp_path / "v.parquet")
    parquet.write_table(parquet.read_table(file).take([5, 0, 3, 1, 4, 2]), file)
    assert not maintenance.import_vectors(tmp_path / "other", file).failed
    ours, theirs = (Engine(s).search("a", moments=True) for s in (engine.store, tmp_path / "other"))
    assert [hit.score for hit in ours] == [hit.score for hit in theirs]


def test_a_web_file_leaves_on_a_404_and_not_in_an_outage(engine, videos):
    class Files(SimpleHTTPRequestHandler):
        def send_head(self):
            return self.send_error(503) if (videos / "down").exists() else super().send_head()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=videos)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert engine.index(f"http://127.0.0.1:{server.server_port}/a.mp4").added == 1
        (videos / "a.mp4").rename(videos / "down")
        assert engine.index([], prune=True).removed == 0
        (videos / "down").unlink()
        assert engine.index([], prune=True).removed == 1
        server.shutdown()


def test_a_list_file_and_a_prefix(videos, tiny, tmp_path):
    write_clip(tmp_path / "videos-2/d.mp4", 4)
    (listed := tmp_path / "files.txt").write_bytes(b'videos/a.mp4\r\n\r\n"videos-2"\r\n')
    store = ["--store", tmp_path / "store"]
    assert cli_json("index", "--list", listed, "--model", tiny, *store)["added"] == 2
    assert names(cli_json("search", "a", "--prefix", videos, *store)) == ["a.mp4"]


def test_a_store_of_format_1_is_read_as_it_is_and_migrated_by_a_writer(engine, videos):
    engine.index(videos)
    hits, before = engine.search("a dog"), dump(engine.store)
    engine.close()
    for table in ("tags", "changes", "arrivals", "departures", "removals"):
        execute(engine.store, f"DROP TABLE {table}")
    execute(engine.store, "DROP INDEX items_by_content")
    execute(engine.store, "ALTER TABLE contents DROP COLUMN revision")
    for table in ("frames", "windows"):
        execute(engine.store, f"ALTER TABLE {table} DROP COLUMN checksum")
    execute(engine.store, "PRAGMA user_version = 1")
    assert engine.search("a dog") == hits
    with pytest.raises(InputError, match="the store has no metadata"):
        engine.search("a dog", where={"a": 1})
    assert execute(engine.store, "PRAGMA user_version") == [(1,)]
    assert maintenance.merge(videos.parent / "merged", [engine.store]).added == 3
    engine.index(videos, metadata={"b.mp4": {"a": 1}})
    assert (execute(engine.store, "PRAGMA user_version"), dump(engine.store)) == ([(4,)], before)
    assert len(engine.search("a dog", where={"a": 1})) == 1
