"""Every call that takes one value or many reads a lone one as one."""

import os
from pathlib import Path

import numpy as np
import pyarrow as arrow
import pytest
from pyarrow import parquet

from reelvec import Engine, InputError, maintenance

SPELLINGS = [str, os.fsencode, Path, lambda name: [Path(name)], lambda name: iter([str(name)])]
each_spelling = pytest.mark.parametrize("spell", SPELLINGS)


@pytest.fixture
def numbered(tiny, tmp_path):
    vectors = np.eye(3, 24).tolist()
    table = arrow.table({"id": ["1", "2", "12"], "vector": vectors})
    parquet.write_table(table, tmp_path / "v.parquet")
    maintenance.import_vectors(tmp_path / "numbered", tmp_path / "v.parquet", tiny)
    return tmp_path / "numbered"


def ids(store):
    return sorted(hit.path for hit in Engine(store).search(vector=np.ones(24)))


@each_spelling
def test_one_name_removes_one_item(numbered, spell):
    maintenance.remove(numbered, spell("12"))
    assert ids(numbered) == ["1", "2"]


@pytest.mark.parametrize("names", [12, ["1", 2], ["1", ""], ["1", None]])
def test_a_name_that_is_no_text_removes_nothing(numbered, names):
    with pytest.raises(InputError):
        maintenance.remove(numbered, names)
    assert ids(numbered) == ["1", "12", "2"]


@each_spelling
def test_one_source_is_merged(numbered, tmp_path, spell):
    assert maintenance.merge(os.fsencode(tmp_path / "all"), spell(numbered)).added == 3


def test_a_path_in_bytes_is_one_path(engine, videos):
    assert engine.index(os.fsencode(videos / "a.mp4")).added == 1


def test_a_files_bytes_are_no_path(engine, videos):
    with pytest.raises(InputError, match="cannot be a path"):
        engine.embed((videos / "a.mp4").read_bytes())


@pytest.mark.parametrize("labels", [b"dog", Path("labels.txt"), ["dog", 7]])
def test_labels_must_be_strings(engine, videos, labels):
    with pytest.raises(InputError, match="must be a string"):
        engine.classify(videos, labels)
