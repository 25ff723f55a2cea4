"""A change of the default model leaves existing stores as they are."""

import numpy as np
import pyarrow as arrow
import pytest
from pyarrow import parquet

from reelvec import Engine, InputError, maintenance
from support.clips import write_clip

DEFAULT_MODEL = "reelvec.pipeline.loader.DEFAULT_MODEL"


@pytest.fixture
def store(tiny, other_tiny, videos, tmp_path, monkeypatch):
    """A store that was made while `tiny` was the default. Now `other_tiny` is."""
    monkeypatch.setattr(DEFAULT_MODEL, tiny)
    with Engine(tmp_path / "store", frames=2) as engine:
        engine.index(videos)
    monkeypatch.setattr(DEFAULT_MODEL, other_tiny)
    return engine.store


def test_a_store_is_searched_with_its_own_model(store, tiny):
    assert Engine(store).search("a dog") == Engine(store, model=tiny).search("a dog")


def test_a_store_grows_with_its_own_model(store, tiny, videos):
    clip = write_clip(videos / "new.mp4", 7)
    with Engine(store) as engine:
        engine.index(videos)
        [vector] = engine.embed(clip).vectors
    [want] = Engine(model=tiny, frames=2).embed(clip).vectors
    assert np.allclose(vector, want, atol=1e-3)


def test_bare_vectors_are_not_taken_for_the_default_models(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(DEFAULT_MODEL, tiny)
    file = tmp_path / "bare.parquet"
    parquet.write_table(arrow.table({"id": ["a"], "vector": [[1.0] * 24]}), file)
    with pytest.raises(InputError, match="name it with --model"):
        maintenance.import_vectors(tmp_path / "new", file)
