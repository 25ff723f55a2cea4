"""A store refuses a second writer, and any model whose vectors are not comparable with its own."""

import json
import shutil
from pathlib import Path

import pytest

from reelvec import Engine, StoreError
from reelvec.store.writer import open_writer
from support.stores import IndexCounts, counts, dump, found_names


@pytest.mark.slow
def test_another_model_is_refused_and_another_runtime_is_not(engine, videos, other_tiny):
    engine.index(videos / "a.mp4")
    before = dump(engine.store)
    other = Engine(engine.store, model=other_tiny, runtime="torch")
    with pytest.raises(StoreError, match="cannot be compared"):
        other.index(videos)
    with pytest.raises(StoreError, match="cannot be compared"):
        other.search("a dog")
    assert dump(engine.store) == before
    with Engine(engine.store, runtime="torch") as same:
        assert counts(same.index(videos)) == IndexCounts(added=2, unchanged=1, frames_encoded=8)


def test_weights_swapped_under_the_same_name_are_refused(tiny, other_tiny, videos, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    with Engine(tmp_path / "store", model=folder) as engine:
        engine.index(videos)
    shutil.copy(Path(other_tiny, "model.safetensors"), folder)
    with pytest.raises(StoreError, match="an earlier version"):
        Engine(tmp_path / "store").search("a dog")


def test_a_second_writer_is_refused_while_readers_go_on(engine, videos):
    engine.index(videos)
    with open_writer(engine.store) as writer, writer.transaction():
        writer.hide(str(videos / "a.mp4"))
        with pytest.raises(StoreError, match="another writer"):
            engine.index(videos)
        assert len(found_names(engine.store)) == 3
    assert len(found_names(engine.store)) == 2


def test_the_same_weights_with_other_preprocessing_are_refused(engine, tiny, videos, tmp_path):
    engine.index(videos)
    settings = shutil.copytree(tiny, tmp_path / "model") / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"image_mean": [0.1] * 3}))
    with pytest.raises(StoreError, match="cannot be compared"):
        Engine(engine.store, model=settings.parent).index(videos)
