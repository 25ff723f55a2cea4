"""Every call that takes one value or many reads a lone one as one."""

import os
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from reelvec import Engine, InputError, maintenance
from reelvec.evals.video import Suite
from reelvec.extract import Model, Settings

WAYS_TO_NAME_ONE_PATH = {
    "str": str,
    "bytes": os.fsencode,
    "Path": Path,
    "list": lambda name: [Path(name)],
    "iterator": lambda name: iter([str(name)]),
}
each_spelling = pytest.mark.parametrize(
    "spell", WAYS_TO_NAME_ONE_PATH.values(), ids=WAYS_TO_NAME_ONE_PATH
)


@pytest.fixture
def numbered_store(tiny, tmp_path):
    """A store with the ids "1", "2" and "12", so that splitting the last would name the others."""
    vectors = np.eye(3, 24).tolist()
    table = pyarrow.table({"id": ["1", "2", "12"], "vector": vectors})
    parquet.write_table(table, tmp_path / "v.parquet")
    maintenance.import_vectors(tmp_path / "numbered", tmp_path / "v.parquet", tiny)
    return tmp_path / "numbered"


def stored_ids(store):
    return sorted(hit.path for hit in Engine(store).search(vector=np.ones(24)))


@each_spelling
def test_one_name_removes_one_item(numbered_store, spell):
    maintenance.remove(numbered_store, spell("12"))
    assert stored_ids(numbered_store) == ["1", "2"]


@pytest.mark.parametrize("names", [12, ["1", 2], ["1", ""], ["1", None]])
def test_a_name_that_is_no_text_removes_nothing(numbered_store, names):
    with pytest.raises(InputError):
        maintenance.remove(numbered_store, names)
    assert stored_ids(numbered_store) == ["1", "12", "2"]


@each_spelling
def test_one_source_is_merged(numbered_store, tmp_path, spell):
    assert maintenance.merge(os.fsencode(tmp_path / "all"), spell(numbered_store)).added == 3


def test_a_path_in_bytes_is_one_path(engine, videos):
    assert engine.index(os.fsencode(videos / "a.mp4")).added == 1


def test_a_files_bytes_are_no_path(engine, videos):
    with pytest.raises(InputError, match="cannot be a path"):
        engine.index((videos / "a.mp4").read_bytes())


@pytest.mark.parametrize("labels", [b"dog", Path("labels.txt"), ["dog", 7]])
def test_labels_must_be_strings(engine, videos, labels):
    with pytest.raises(InputError, match="must be a string"):
        engine.classify(videos, labels)


def test_a_lone_frame_count_becomes_a_list():
    assert Suite(datasets="mine.csv", frames=4).frames == [4]


def test_a_lone_dataset_in_bytes_becomes_a_list():
    assert Suite(datasets=b"mine.csv").datasets == [Path("mine.csv")]


def test_a_lone_reading_model_becomes_a_list():
    model = Model("some", url="http://127.0.0.1:1/v1")
    assert Settings(models=model).models == [model]
