"""Vectors go out to Parquet and come back unchanged. A bad row costs only itself."""

import shutil

import numpy as np
import pyarrow as arrow
import pytest
from pyarrow import parquet

from reelvec import Engine, maintenance
from support.clips import write_clip
from support.commands import cli, cli_json
from support.stores import IndexCounts, counts, every_hit, problems


@pytest.fixture
def exported(engine, videos, tmp_path):
    """The export of the engine's store: three clips, and a video of three windows."""
    write_clip(videos / "long.mp4", 7, frames=70, rate=1)
    engine.index(videos, metadata={"long.mp4": {"tags": ["x", "y"]}})
    file = tmp_path / "out.parquet"
    assert cli_json("store", "export", "--store", engine.store, "-o", file)["rows"] == 6
    return file


def hits_without_times(store, **options):
    """An imported window has no frames, so its hit names no moment."""
    return [(hit.path, hit.score, hit.metadata) for hit in every_hit(store, **options)]


def test_an_export_has_a_row_with_an_id_for_each_window(exported):
    table = parquet.read_table(exported)
    assert table.column_names[:2] == ["id", "vector"]
    assert len(set(table["id"].to_pylist())) == 6


def test_vectors_go_out_and_come_back(engine, exported, videos, tmp_path):
    other = tmp_path / "other"
    assert cli_json("store", "import", exported, "--store", other)["added"] == 4
    assert counts(maintenance.import_vectors(other, exported)) == IndexCounts(unchanged=4)
    assert counts(maintenance.import_vectors(engine.store, exported)) == IndexCounts(unchanged=4)
    for options in ({}, {"moments": True}, {"where": {"tags": "y"}}):
        assert hits_without_times(other, **options) == hits_without_times(engine.store, **options)

    shutil.rmtree(videos)
    assert Engine(other).index([], prune=True).removed == 0  # they are no files
    assert maintenance.merge(tmp_path / "third", [other]).added == 4
    assert problems(other) == []


def test_a_videos_windows_may_come_back_in_any_order(engine, exported, tmp_path):
    parquet.write_table(parquet.read_table(exported).take([5, 0, 3, 1, 4, 2]), exported)
    assert not maintenance.import_vectors(tmp_path / "other", exported).failed
    original = every_hit(engine.store, moments=True)
    imported = every_hit(tmp_path / "other", moments=True)
    assert [hit.score for hit in imported] == [hit.score for hit in original]


def test_bad_rows_of_an_import_cost_only_themselves(tiny, tmp_path):
    good = np.arange(24.0).tolist()
    rows = [
        (1, good),
        (2, good[:5]),
        (3, [0.0] * 24),
        (4, [np.nan] * 24),
        (5, None),
        (None, good),
        (1, good[::-1]),
        (8, good),
    ]
    file = tmp_path / "v.parquet"
    store = tmp_path / "store"
    table = arrow.Table.from_pylist([{"ID": name, "Vector": vector} for name, vector in rows])
    parquet.write_table(table, file)
    report = cli_json("store", "import", file, "--store", store, "--model", tiny, status=3)
    assert report["added"] == 2
    assert len(report["failed"]) == 6
    hits = Engine(store).search(vector=good)
    assert [hit.path for hit in hits] == ["1", "8"]
    assert [hit.score for hit in hits] == pytest.approx([1, 1], abs=5e-6)


def test_vectors_of_another_width_are_refused(library):
    parquet.write_table(arrow.table({"id": [1], "vector": [[1.0, 2.0]]}), "v.parquet")
    refusal = cli("store", "import", "v.parquet", "--store", library.store, status=2)
    assert "2 wide" in refusal.stderr


def test_a_damaged_file_is_named_and_makes_no_store(tmp_path):
    file = tmp_path / "v.parquet"
    file.write_bytes(b"PAR1 and no more")
    refusal = cli("store", "import", file, "--store", tmp_path / "store", status=2)
    assert "v.parquet" in refusal.stderr
    assert not (tmp_path / "store").exists()
