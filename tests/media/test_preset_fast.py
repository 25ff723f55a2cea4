"""The preset fast: what it leaves out, what it must keep, and how it stays apart from exact."""

import json
import sqlite3
from contextlib import closing
from typing import NamedTuple
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from reelvec import Engine, InputError, maintenance
from reelvec.media.fast import read_in_parallel
from reelvec.media.reader import open_media
from reelvec.media.writing import write_video
from reelvec.models import probes
from reelvec.store.integrity import find_problems
from reelvec.store.reader import snapshot
from support.clips import write_clip
from support.commands import cli


class WindowRow(NamedTuple):
    start_us: int
    end_us: int
    times_us: list[int]
    vector: bytes


def stored_windows(store):
    with snapshot(store) as reader:
        assert find_problems(reader) == []
        rows = reader.connection.execute("SELECT start_us, end_us, times_us, vector FROM windows")
        return [
            WindowRow(start, end, json.loads(times), vector) for start, end, times, vector in rows
        ]


def store_info(store):
    with snapshot(store) as reader:
        return reader.info()


def index(store, paths, **settings):
    with Engine(store, **settings) as engine:
        return engine.index(paths)


def embed(paths, store=None, **settings):
    with Engine(store, **settings) as engine:
        return engine.embed(paths).vectors


def slide(word):
    picture = Image.new("RGB", (640, 360), "white")
    ImageDraw.Draw(picture).text((60, 60), f"Plan for {word}", "black", ImageFont.load_default(24))
    return picture


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    """Two slides that differ in a word, from 0 s and 70 s. A dot shows from 41.2 to 44.2 s."""
    first = slide("May")
    second = slide("June")
    with_dot = slide("May")
    ImageDraw.Draw(with_dot).ellipse((400, 200, 416, 216), "red")
    path = tmp_path_factory.mktemp("talk") / "talk.mp4"
    pictures = [first] * 206 + [with_dot] * 15 + [first] * 129 + [second] * 150
    write_video(path, pictures, 5, options={"preset": "veryfast", "g": "100"})
    return path


def test_a_still_is_encoded_once_and_a_small_change_is_noticed(tiny, talk, tmp_path):
    assert index(tmp_path, talk, model=tiny, preset="fast").frames_encoded == 4
    times_us = {time_us for window in stored_windows(tmp_path) for time_us in window.times_us}
    _, event_us, _, second_slide_us = sorted(times_us)
    assert 41.2e6 <= event_us < 44.2e6
    assert second_slide_us == pytest.approx(71e6, abs=2e6)


def test_a_resumed_run_and_any_number_of_cores_give_the_same_windows(
    tiny, talk, tmp_path, monkeypatch
):
    index(tmp_path, talk, model=tiny, preset="fast", runtime="onnxruntime")
    uninterrupted = stored_windows(tmp_path)
    with closing(sqlite3.connect(tmp_path / "reelvec.sqlite")) as database:
        database.executescript(  # as if the run had stopped after two frames
            "DELETE FROM changes; DELETE FROM arrivals; DELETE FROM items;"
            "DELETE FROM windows; DELETE FROM samplings;"
            "DELETE FROM frames WHERE id NOT IN (SELECT id FROM frames ORDER BY time_us LIMIT 2)"
        )
    monkeypatch.setenv("REELVEC_CORES", "1")
    assert index(tmp_path, talk, runtime="onnxruntime").frames_encoded == 2
    assert stored_windows(tmp_path) == uninterrupted


def test_a_dim_figure_in_a_dark_scene_is_kept(tiny, tmp_path):
    night = Image.new("RGB", (320, 180), (4, 4, 4))
    figure = night.copy()
    ImageDraw.Draw(figure).rectangle((100, 30, 170, 160), (12, 12, 12))
    write_video(tmp_path / "night.mp4", [night] * 150 + [figure] * 15 + [night] * 135, 5)
    report = index(tmp_path / "store", tmp_path / "night.mp4", model=tiny, preset="fast")
    assert report.frames_encoded == 3


@pytest.fixture(scope="module")
def large_video(tmp_path_factory):
    """Four GOPs of 720p, which are costly enough to be shared among threads."""
    path = tmp_path_factory.mktemp("large") / "large.mp4"
    pictures = (
        picture.resize((1280, 720), Image.Resampling.BOX) for picture in probes.footage(120)
    )
    write_video(path, pictures, 30, options={"preset": "ultrafast", "g": "30"})
    return str(path)


def test_several_threads_read_the_pictures_that_one_does(large_video):
    reopen = Mock(side_effect=lambda: open_media(large_video))
    with open_media(large_video) as media:
        times_us = media.timeline.times_us[::2].tolist()
        by_one = list(media.pictures(times_us, side=90))
        by_three = list(read_in_parallel(media, reopen, times_us, side=90, threads=3))
    assert reopen.call_count == 2
    assert by_three == by_one


def test_only_keyframes_lose_the_loop_filter(tmp_path):
    path = str(tmp_path / "blocky.mp4")
    pictures = (picture.resize((1280, 720)) for picture in probes.footage(24))
    options = {"preset": "ultrafast", "g": "24", "crf": "40", "x264-params": "deblock=1"}
    write_video(tmp_path / "blocky.mp4", pictures, 30, options=options)

    def is_filtered(time_us):
        with open_media(path) as media, open_media(path) as plain:
            fast = read_in_parallel(media, None, [time_us], side=720, threads=1)
            return list(fast) == list(plain.pictures([time_us]))

    assert not is_filtered(0)
    assert is_filtered(100_000)


def test_a_frame_that_is_shrunk_as_it_is_converted_is_the_same_picture(large_video):
    with open_media(large_video) as media:
        [shrunk] = media.pictures([0], side=90)
        [whole] = media.pictures([0])
    assert shrunk.size == (160, 90)
    assert np.abs(np.asarray(whole.resize(shrunk.size), float) - shrunk).mean() < 3


def test_fast_vectors_are_near_exact_ones_for_clips_and_large_photos(tiny, tmp_path):
    write_clip(tmp_path / "a.mp4")
    probes.picture(0).resize((2000, 1500)).save(tmp_path / "b.jpg")
    exact = embed(tmp_path, model=tiny, preset="exact")
    fast = embed(tmp_path, model=tiny, preset="fast")
    assert (exact * fast).sum(axis=1).min() > 0.99
    with open_media(str(tmp_path / "b.jpg")) as media:
        [picture] = media.pictures([0], side=224)
    assert picture.size == (1000, 750)


def test_exact_vectors_serve_a_fast_run_and_never_the_other_way(tiny, videos, tmp_path):
    store = tmp_path / "store"

    def check_index(paths, preset, *, added, frames_encoded, store_preset):
        report = index(store, paths, model=tiny, preset=preset)
        assert report.added == added
        assert report.frames_encoded == frames_encoded
        assert store_info(store)["preset"] == store_preset

    check_index(videos / "a.mp4", None, added=1, frames_encoded=16, store_preset="exact")
    check_index(videos / "b.mp4", "fast", added=1, frames_encoded=4, store_preset="fast")
    check_index(videos, None, added=1, frames_encoded=4, store_preset="fast")
    (videos / "a.mp4").rename(videos / "moved.mp4")
    check_index(videos, None, added=1, frames_encoded=0, store_preset="fast")

    without_store = embed(videos, model=tiny)
    assert np.allclose(embed(videos, store, preset="exact"), without_store, atol=1e-3)
    check_index(videos, "exact", added=2, frames_encoded=32, store_preset="exact")


def test_an_open_engine_follows_its_stores_preset(tiny, videos, tmp_path):
    store = tmp_path / "store"
    index(store, videos / "a.mp4", model=tiny, preset="fast")
    with Engine(store) as engine:
        assert engine.index(videos / "b.mp4").frames_encoded == 4
        index(store, videos / "a.mp4", preset="exact")
        assert engine.index(videos / "c.mp4").frames_encoded == 16
    info = store_info(store)
    assert info["preset"] == "exact"
    assert info["fast_files"] == 1


@pytest.fixture
def fast_store(tiny, videos, tmp_path):
    assert index(tmp_path / "fast", videos, model=tiny, preset="fast").added == 3
    return tmp_path / "fast"


def test_a_run_says_that_it_takes_the_preset_from_its_store(fast_store, videos):
    assert "the store's preset, fast" in cli("index", videos, "--store", fast_store).stderr
    assert "preset" not in cli("index", videos, "--store", fast_store, "--preset", "fast").stderr


def test_merging_and_importing_keep_the_preset(fast_store, videos, tmp_path):
    merged = tmp_path / "merged"
    maintenance.merge(merged, [fast_store])
    maintenance.export_vectors(fast_store, tmp_path / "fast.parquet")
    maintenance.import_vectors(merged, tmp_path / "fast.parquet")
    assert index(merged, videos).frames_encoded == 0


def test_a_merge_keeps_exact_vectors_and_an_import_keeps_fast_ones_fast(
    fast_store, tiny, videos, tmp_path
):
    def fast_files_after_export(store):
        export = store.with_suffix(".parquet")
        imported = tmp_path / f"imported-{store.name}"
        maintenance.export_vectors(store, export)
        maintenance.import_vectors(imported, export)
        return store_info(imported)["fast_files"]

    exact_store = tmp_path / "exact"
    index(exact_store, videos, model=tiny, preset="exact")
    assert maintenance.merge(exact_store, [fast_store]).unchanged == 3
    assert fast_files_after_export(exact_store) == 0
    assert fast_files_after_export(fast_store) == 3


def test_an_unknown_preset_is_refused():
    with pytest.raises(InputError, match="choose from exact, fast"):
        Engine(preset="quick")


def test_the_preset_is_refused_with_dali():
    with pytest.raises(InputError, match="needs the decoder pyav"):
        Engine(preset="fast", decoder="dali")
