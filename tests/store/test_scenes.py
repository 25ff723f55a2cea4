"""Where scenes are cut, how users see them, and how a store from before them gets its own."""

import shutil
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pyarrow import parquet

from reelvec import Engine, MediaError, maintenance
from reelvec.media.sampling import MICROSECONDS, WINDOW_US, Sampling, Timeline, sample_times
from reelvec.store.scenes import MAX_SCENE_US, cut_scenes
from reelvec_bench.fixtures.footage import distinct_copies
from support.clips import write_shots
from support.stores import dump, every_hit, execute, index_as_format_4, metadata_by_name, problems

WIDTH = 256
SAMPLE_US = 2 * MICROSECONDS
FILM = [("blue", 26), ("red", 4), ("blue", 10), ("white", 24)]
FILM_SCENES = [(0, 26), (26, 30), (30, 40), (40, 64)]


def windows_of(sample_count):
    """Return one window with a sample for every two seconds."""
    timeline = Timeline(np.arange(sample_count) * SAMPLE_US, sample_count * SAMPLE_US)
    return Sampling(sample_count).windows(timeline)


def shots(lengths, spread=0.8, noise=0.25, seed=0):
    """Return vectors as a model gives them: around a common mean, and near their shot's."""
    random = np.random.default_rng(seed)
    centres = random.normal(size=WIDTH) + spread * random.normal(size=(len(lengths), WIDTH))
    vectors = np.repeat(centres, lengths, axis=0)
    return vectors + noise * random.normal(size=vectors.shape)


def scene_lengths(vectors):
    return [len(scene.times_us) for scene in cut_scenes(windows_of(len(vectors)), vectors)]


def spans(scenes):
    return [(scene.start_seconds, scene.end_seconds) for scene in scenes]


# The rule.


@given(st.integers(1, 5000), st.integers(1, 20), st.floats(0, 2), st.integers(0, 99))
def test_scenes_tile_the_video_and_keep_every_sample(frame_count, frames, noise, seed):
    timeline = Timeline(np.arange(frame_count) * 40_000, frame_count * 40_000)
    windows = Sampling(frames, WINDOW_US).windows(timeline)
    scenes = cut_scenes(windows, shots([len(sample_times(windows))], noise=noise, seed=seed))
    assert sample_times(scenes) == sample_times(windows)
    assert scenes[0].start_us == 0
    assert scenes[-1].end_us == timeline.duration_us
    assert all(scene.end_us == following.start_us for scene, following in pairwise(scenes))
    assert max(scene.end_us - scene.start_us for scene in scenes) <= MAX_SCENE_US


@given(
    st.lists(st.integers(4, 16), min_size=1, max_size=8), st.floats(0.25, 1.2), st.integers(0, 99)
)
def test_shots_are_found_however_far_apart_a_model_puts_them(lengths, spread, seed):
    assert scene_lengths(shots(lengths, spread, noise=spread / 4, seed=seed)) == lengths


def test_an_event_of_one_sample_is_a_scene():
    assert scene_lengths(shots([9, 1, 9])) == [9, 1, 9]


def test_a_montage_is_cut_at_every_sample():
    assert scene_lengths(shots([1] * 20)) == [1] * 20


def test_a_still_stretch_does_not_make_the_lively_one_after_it_look_like_cuts():
    noise = np.repeat([0, 0.25], [48, 16])[:, None]
    assert scene_lengths(shots([48, 16], noise=noise)) == [16, 16, 16, 16]


def test_a_backends_rounding_cuts_no_still_video():
    vectors = shots([16], noise=0)
    vectors[7] += 0.1 * np.random.default_rng(1).normal(size=WIDTH)
    assert scene_lengths(vectors) == [16]


def test_one_frame_is_one_scene_however_long_it_stays():
    windows = Sampling(16, WINDOW_US).windows(Timeline(np.array([0]), 10 * WINDOW_US))
    assert len(cut_scenes(windows, shots([160], noise=0))) == 1


# Through the engine.


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    return write_shots(tmp_path_factory.mktemp("films") / "film.mp4", FILM)


@pytest.fixture(scope="module")
def module_engine(tiny, tmp_path_factory):
    with Engine(tmp_path_factory.mktemp("scenes") / "store", model=tiny) as engine:
        yield engine


@pytest.fixture
def red(tmp_path):
    Image.new("RGB", (64, 48), "red").save(tmp_path / "red.png")
    return tmp_path / "red.png"


@pytest.mark.parametrize("preset", ["exact", "fast"])
def test_a_search_finds_a_brief_event_with_its_range(tiny, film, red, tmp_path, preset):
    with Engine(tmp_path / "store", model=tiny, preset=preset) as engine:
        engine.index(film)
        [hit] = engine.search(like=red)
        moments = engine.search(like=red, moments=True)
    assert spans([hit]) == [(26, 30)]
    assert hit.score > 0.999
    assert sorted(spans(moments)) == FILM_SCENES
    assert all(each.start_seconds <= each.seconds < each.end_seconds for each in moments)


def test_a_short_clip_has_scenes_too(engine, tmp_path):
    clip = write_shots(tmp_path / "clip.mp4", [("red", 1), ("blue", 3)])
    assert spans(engine.scenes(clip)) == [(0, 1), (1, 4)]


def test_a_photo_is_one_scene_with_its_embedding(engine, red):
    [scene] = engine.scenes(red)
    assert spans([scene]) == [(0, 0)]
    assert scene.vector == pytest.approx(engine.embed(red).vectors[0], abs=1e-3)


def test_scenes_of_a_bad_file_raise_with_its_name(engine, tmp_path):
    (tmp_path / "bad.mp4").write_text("no video")
    with pytest.raises(MediaError, match=r"bad\.mp4"):
        engine.scenes(tmp_path / "bad.mp4")


def test_an_export_has_the_scenes_that_the_engine_gives_with_no_store(engine, film, tmp_path):
    scenes = engine.scenes(film)
    assert not engine.store.exists()
    engine.index(film)
    maintenance.export_vectors(engine.store, tmp_path / "scenes.parquet")
    rows = parquet.read_table(tmp_path / "scenes.parquet").to_pylist()
    assert [(row["start_seconds"], row["end_seconds"]) for row in rows] == spans(scenes)
    for row, scene in zip(rows, scenes, strict=True):
        assert row["vector"] == pytest.approx(scene.vector, abs=1e-6)


# Stores from before scenes.


@pytest.fixture
def earlier_store(engine, film, tmp_path):
    """A store of three films in equal windows, with metadata. The films are gone."""
    films = distinct_copies(film, 3, tmp_path / "films")
    metadata = {f"{number}.mp4": {"number": number} for number in range(3)}
    index_as_format_4(engine, films, metadata=metadata)
    shutil.rmtree(films)
    return engine.store


def spans_of_film(store, name="0.mp4"):
    return sorted(spans(hit for hit in every_hit(store, moments=True) if hit.path.endswith(name)))


def test_an_earlier_store_is_read_with_its_equal_windows(earlier_store):
    assert spans_of_film(earlier_store) == [(0, 32), (32, 64)]


@pytest.mark.parametrize("writer", ["index", "compact", "remove", "repair"])
def test_the_first_writer_cuts_scenes_from_the_stored_frames(engine, earlier_store, writer):
    metadata = metadata_by_name(earlier_store)
    if writer == "index":
        engine.index([])
    elif writer == "remove":
        maintenance.remove(earlier_store, "no such item")
    else:
        getattr(maintenance, writer)(earlier_store)
    assert spans_of_film(earlier_store) == FILM_SCENES
    assert metadata_by_name(earlier_store) == metadata
    assert problems(earlier_store) == []


def test_a_merge_cuts_an_earlier_stores_scenes_and_leaves_it_as_it_is(earlier_store, tmp_path):
    rows = dump(earlier_store)
    maintenance.merge(tmp_path / "merged", earlier_store)
    assert spans_of_film(tmp_path / "merged") == FILM_SCENES
    assert dump(earlier_store) == rows


def test_an_upgraded_store_equals_a_new_one(engine, film):
    engine.index(film)
    rows = dump(engine.store)
    shutil.rmtree(engine.store)
    index_as_format_4(engine, film)
    assert engine.index(film).frames_encoded == 0
    assert dump(engine.store) == rows


def test_a_running_engine_follows_an_upgrade(engine, earlier_store, red):
    engine.search(like=red)
    maintenance.remove(earlier_store, "no such item")
    assert spans(engine.search(like=red)) == [(26, 30)] * 3


def test_a_damaged_frame_holds_up_only_its_own_files_scenes(earlier_store):
    execute(earlier_store, "UPDATE frames SET vector = zeroblob(48) WHERE id = 1")
    maintenance.remove(earlier_store, "no such item")
    assert execute(earlier_store, "SELECT count(*) FROM samplings WHERE has_scenes") == [(2,)]
    assert len(maintenance.repair(earlier_store).lost) == 1


def test_imported_vectors_stay_as_they_are(engine, earlier_store, tmp_path):
    maintenance.export_vectors(earlier_store, tmp_path / "windows.parquet")
    maintenance.import_vectors(tmp_path / "imported", tmp_path / "windows.parquet")
    maintenance.compact(tmp_path / "imported")
    assert spans_of_film(tmp_path / "imported") == [(0, 32), (32, 64)]
