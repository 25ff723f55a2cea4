"""Exact search against brute force, and engines whose store changes under them."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from reelvec import Engine, MediaError, StoreError
from reelvec.media.files import Stamp
from reelvec.media.preprocess import Preprocess
from reelvec.media.sampling import Window
from reelvec.media.writing import write_video
from reelvec.models.card import ModelCard, TextFormat
from reelvec.search.searcher import Query, Searcher
from reelvec.store.integrity import find_problems
from reelvec.store.reader import snapshot
from reelvec.store.writer import open_writer
from support.stores import problems

PIXELS = Preprocess(8, 8, None, False, "bicubic", (0.5,) * 3, (0.5,) * 3)
CARD = ModelCard("a/b", "a/b", "", "space", 9, PIXELS, TextFormat("own", 4))
QUERY = np.full(9, 1 / 3, np.float32)


def frames_of(content):
    """Return [windows, 2, 9] vectors that fp16 holds exactly."""
    shape = (1 + content % 4, 2, 9)
    return np.random.default_rng(content).normal(size=shape).astype(np.float16).astype(np.float32)


def put_file(writer, path, content):
    digest = bytes([content])
    vectors = frames_of(content)
    frames = vectors.reshape(-1, 9)
    writer.add_frames(digest, CARD.recipe, "test", range(len(frames)), frames)
    windows = [Window(2 * n, 2 * n + 2, (2 * n, 2 * n + 1)) for n in range(len(vectors))]
    sampling = writer.add_sampling(digest, CARD.recipe, 2, windows)
    writer.put_item(path, Stamp(1, 1), digest, sampling)


def cosine(vectors):
    return vectors @ QUERY / np.linalg.norm(vectors, axis=-1)


class TrueHit(NamedTuple):
    """Such hits sort as a search's do."""

    negated_score: float
    path: str
    time_us: int


def brute_force(files, k, moments):
    hits = []
    for path, content in files.items():
        windows = []
        for number, frames in enumerate(frames_of(content)):
            best_time_us = 2 * number + int(cosine(frames).argmax())
            windows.append(TrueHit(-cosine(frames.mean(axis=0)), path, best_time_us))
        hits += windows if moments else [min(windows)]
    return sorted(hits)[:k]


# A path, and its new content or None for a deletion.
any_change = st.tuples(st.sampled_from("abcdef"), st.none() | st.integers(0, 15))


@pytest.mark.parametrize("backend", ["faiss", "numpy"])
@given(changes=st.lists(any_change, max_size=14), k=st.integers(1, 12), moments=st.booleans())
def test_search_equals_brute_force_through_any_history(backend, changes, k, moments):
    searcher = Searcher(backend)
    files = {}
    with TemporaryDirectory() as folder, open_writer(Path(folder)) as writer:
        writer.adopt(CARD, 2)
        for path, content in changes:
            with writer.transaction():
                if content is None:
                    writer.hide(path)
                    files.pop(path, None)
                else:
                    put_file(writer, path, content)
                    files[path] = content
            with snapshot(Path(folder)) as reader:
                hits = searcher.search(reader, Query(QUERY, k, moments))
            truth = brute_force(files, k, moments)
            true_scores = [-hit.negated_score for hit in truth]
            assert [hit.path for hit in hits] == [hit.path for hit in truth]
            assert [round(hit.seconds * 1e6) for hit in hits] == [hit.time_us for hit in truth]
            assert [hit.score for hit in hits] == pytest.approx(true_scores, abs=1e-6)
        assert find_problems(writer) == []


def test_a_hit_in_a_long_video_names_the_moment(engine, videos):
    red = Image.new("RGB", (64, 48), "red")
    blue = Image.new("RGB", (64, 48), "blue")
    pictures = [red if 66 <= second < 96 else blue for second in range(128)]
    write_video(videos / "long.mp4", pictures, rate=1)
    red.save(videos.parent / "red.png")
    assert engine.index(videos).frames_encoded == 12 + 16
    hits = engine.search(like=videos.parent / "red.png", k=10**12)
    assert len(hits) == 4
    assert Path(hits[0].path).name == "long.mp4"
    assert 66 <= hits[0].seconds < 96
    assert len(engine.search("anything", k=99, moments=True)) == 7


def test_a_store_that_was_made_anew_is_noticed(engine, videos):
    engine.index(videos / "a.mp4")
    engine.search("a dog")
    shutil.rmtree(engine.store)
    with pytest.raises(StoreError, match="there is no store"):
        engine.search("a dog")
    engine.index([videos / "b.mp4", videos / "c.mp4"])
    assert engine.search(like=videos / "b.mp4", k=1)[0].score > 0.9999


def test_a_store_that_is_swapped_under_an_engine_is_seen_whole(engine, videos, tiny, tmp_path):
    engine.index(videos / "a.mp4")
    engine.search("a dog")
    engine.index(videos / "b.mp4")
    with Engine(tmp_path / "other", model=tiny) as other:
        other.index(videos)
        shutil.copytree(other.store, engine.store, dirs_exist_ok=True)
        assert len(engine.search("a dog")) == 3

        shutil.rmtree(other.store)
        other.index(videos / "c.mp4")
        shutil.rmtree(engine.store)
        shutil.copytree(other.store, engine.store)
        assert len(engine.search("a dog")) == 1

    engine.close()
    assert problems(engine.store) == []
    with snapshot(engine.store) as reader:
        assert reader.info()["files"] == 1


def test_a_bad_example_is_named(engine, videos):
    engine.index(videos)
    with pytest.raises(MediaError, match=r"gone\.mp4: no such file"):
        engine.search(like="gone.mp4")
