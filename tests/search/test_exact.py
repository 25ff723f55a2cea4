import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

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

PIXELS = Preprocess(8, 8, None, False, "bicubic", (0.5,) * 3, (0.5,) * 3)
CARD = ModelCard("a/b", "a/b", "", "space", 9, PIXELS, TextFormat("own", 4))
QUERY = np.full(9, 1 / 3, np.float32)


def frames_of(content):
    """Return [windows, 2, 9] vectors that fp16 holds exactly."""
    shape = (1 + content % 4, 2, 9)
    return np.random.default_rng(content).normal(size=shape).astype(np.float16).astype(np.float32)


def put(writer, path, content):
    digest, vectors = bytes([content]), frames_of(content)
    frames = vectors.reshape(-1, 9)
    writer.add_frames(digest, CARD.recipe, "test", range(len(frames)), frames)
    windows = [Window(2 * n, 2 * n + 2, (2 * n, 2 * n + 1)) for n in range(len(vectors))]
    writer.put_item(path, Stamp(1, 1), digest, writer.add_sampling(digest, CARD.recipe, 2, windows))


def cosine(vectors):
    return vectors @ QUERY / np.linalg.norm(vectors, axis=-1)


def brute_force(files, k, moments):
    hits = []
    for path, content in files.items():
        found = [
            (-cosine(pair.mean(axis=0)), path, 2 * n + int(cosine(pair).argmax()))
            for n, pair in enumerate(frames_of(content))
        ]
        hits += found if moments else [min(found)]
    return sorted(hits)[:k]


@pytest.mark.parametrize("backend", ["faiss", "numpy"])
@given(
    st.lists(st.tuples(st.sampled_from("abcdef"), st.none() | st.integers(0, 15)), max_size=14),
    st.integers(1, 12),
    st.booleans(),
)
def test_search_equals_brute_force_through_any_history(backend, changes, k, moments):
    searcher, files = Searcher(backend), {}
    with TemporaryDirectory() as folder, open_writer(Path(folder)) as writer:
        writer.adopt(CARD, 2)
        for path, content in changes:
            with writer.transaction():
                if content is None:
                    writer.hide(path)
                    files.pop(path, None)
                else:
                    put(writer, path, content)
                    files[path] = content
            with snapshot(Path(folder)) as reader:
                hits = searcher.search(reader, Query(QUERY, k, moments))
            want = brute_force(files, k, moments)
            assert [(hit.path, round(hit.seconds * 1e6)) for hit in hits] == [w[1:] for w in want]
            assert [hit.score for hit in hits] == pytest.approx([-w[0] for w in want], abs=1e-6)
        assert find_problems(writer) == []


def test_a_hit_in_a_long_video_names_the_moment(engine, videos):
    red, blue = (Image.new("RGB", (64, 48), colour) for colour in ("red", "blue"))
    write_video(videos / "long.mp4", [red if 66 <= s < 96 else blue for s in range(128)], rate=1)
    red.save(videos.parent / "red.png")
    assert engine.index(videos).frames_encoded == 12 + 16
    hits = engine.search(like=videos.parent / "red.png", k=10**12)
    assert (len(hits), Path(hits[0].path).name) == (4, "long.mp4")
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
    for paths, in_place in ((videos, True), (videos / "c.mp4", False)):
        count = Engine(other := tmp_path / f"other{in_place}", model=tiny).index(paths).added
        if not in_place:
            shutil.rmtree(engine.store)
        shutil.copytree(other, engine.store, dirs_exist_ok=True)
        assert len(engine.search("a dog")) == count
    engine.close()
    with snapshot(engine.store) as reader:
        assert (find_problems(reader), reader.info()["files"]) == ([], 1)


def test_a_bad_example_is_named(engine, videos):
    engine.index(videos)
    with pytest.raises(MediaError, match=r"gone\.mp4: no such file"):
        engine.search(like="gone.mp4")
