"""The preset fast: what it leaves out, what it must keep, and how it stays apart from exact."""

import json
import sqlite3
from contextlib import closing
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont

from reelvec import Engine, InputError, maintenance
from reelvec.media.fast import read_in_parallel
from reelvec.media.reader import open_media
from reelvec.media.sampling import EVENT_US, WINDOW_US, Sampling, Timeline
from reelvec.media.writing import write_video
from reelvec.models import probes
from reelvec.store.integrity import find_problems
from reelvec.store.reader import snapshot
from support.clips import write_clip

STEP_US = 40_000


@st.composite
def timelines(draw):
    frames = draw(st.integers(1, 4000))
    keys = draw(st.sets(st.integers(0, frames - 1), max_size=60))
    return Timeline(np.arange(frames) * STEP_US, frames * STEP_US, np.array(sorted(keys)) * STEP_US)


@given(timelines(), st.integers(11, 16))
def test_samples_stay_in_their_spans_and_leave_no_gap_for_an_event(line, frames):
    times = [t for w in Sampling(frames, WINDOW_US, fast=True).windows(line) for t in w.times_us]
    span = line.duration_us / len(times)
    assert all(n * span - STEP_US <= time < (n + 1) * span for n, time in enumerate(times))
    assert max(np.diff([0, *times, line.duration_us])) <= EVENT_US + STEP_US


@pytest.mark.parametrize(
    ("seconds", "cap", "count"), [(1, 16, 4), (11, 16, 6), (99, 16, 16), (9, 2, 2)]
)
def test_a_short_clip_gets_fewer_frames(seconds, cap, count):
    line = Timeline(np.arange(25 * seconds) * STEP_US, seconds * 10**6)
    assert len(Sampling(cap, fast=True).windows(line)[0].times_us) == count


def test_only_a_keyframe_in_a_samples_own_span_takes_its_place():
    line = Timeline(np.arange(200) * STEP_US, 8_000_000, np.array([0, 3_600_000]))
    assert Sampling(4, fast=True).windows(line)[0].times_us == (0, 3_000_000, 5_000_000, 7_000_000)
    line = Timeline(line.times_us, 8_000_000, np.array([3_600_000]))
    assert Sampling(4, fast=True).windows(line)[0].times_us[:2] == (1_000_000, 3_600_000)
    assert Sampling(4).windows(line)[0].times_us[:2] == (1_000_000, 3_000_000)


@given(timelines(), st.randoms(use_true_random=False))
def test_windows_cut_at_stills_cover_the_video_and_lose_no_frame(line, random):
    sampling = Sampling(16, WINDOW_US, fast=True)
    windows, alike, kept = sampling.windows(line), {}, []
    for time in sorted({time for window in windows for time in window.times_us}):
        if kept and random.random() < 0.7:
            alike[time] = kept[-1]
        else:
            kept.append(time)
    cut = sampling.without_repeats(windows, alike)
    assert sorted({time for window in cut for time in window.times_us}) == kept
    assert (cut[0].start_us, cut[-1].end_us) == (0, line.duration_us)
    assert all(a.end_us == b.start_us for a, b in pairwise(cut))


def slide(word):
    picture = Image.new("RGB", (640, 360), "white")
    ImageDraw.Draw(picture).text((60, 60), f"Plan for {word}", "black", ImageFont.load_default(24))
    return picture


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    """Two slides that differ in a word; a small figure shows from 41.2 s to 44.2 s."""
    first, second, event = slide("May"), slide("June"), slide("May")
    ImageDraw.Draw(event).ellipse((400, 200, 416, 216), "red")
    path = tmp_path_factory.mktemp("talk") / "talk.mp4"
    pictures = [first] * 412 + [event] * 30 + [first] * 258 + [second] * 300
    write_video(path, pictures, 10, options={"preset": "veryfast", "g": "100"})
    return path


def stored_windows(folder):
    with snapshot(folder) as reader:
        assert find_problems(reader) == []
        rows = reader.connection.execute("SELECT start_us, end_us, times_us, vector FROM windows")
        return [(start / 1e6, end / 1e6, json.loads(times), v) for start, end, times, v in rows]


def test_a_still_is_encoded_once_and_a_brief_event_gets_its_own_window(tiny, talk, tmp_path):
    with Engine(tmp_path, model=tiny, preset="fast") as engine:
        assert engine.index(talk).frames_encoded == 4
        windows = stored_windows(tmp_path)
        assert len(windows) == 4
        [hit] = engine.search(vector=np.frombuffer(windows[1][3], np.float32), k=1)
    assert 41.2 <= hit.seconds < 44.2
    assert windows[3][0] == pytest.approx(70, abs=2)


def test_a_resumed_run_and_any_number_of_cores_give_the_same_windows(
    tiny, talk, tmp_path, monkeypatch
):
    Engine(tmp_path, model=tiny, preset="fast", runtime="onnxruntime").index(talk)
    whole = stored_windows(tmp_path)
    with closing(sqlite3.connect(tmp_path / "reelvec.sqlite")) as database:
        database.executescript(
            "DELETE FROM changes; DELETE FROM arrivals; DELETE FROM items;"
            "DELETE FROM windows; DELETE FROM samplings;"
            "DELETE FROM frames WHERE time_us > 43e6 AND id > 2"
        )
    monkeypatch.setenv("REELVEC_CORES", "1")
    assert Engine(tmp_path, runtime="onnxruntime").index(talk).frames_encoded == 2
    assert stored_windows(tmp_path) == whole


def test_several_threads_read_the_pictures_that_one_does(tmp_path):
    path = tmp_path / "large.mp4"
    frames = (picture.resize((1280, 720)) for picture in probes.footage(120))
    write_video(path, frames, 30, options={"preset": "ultrafast", "g": "30"})
    opened = []

    def reopen():
        opened.append(1)
        return open_media(str(path))

    with open_media(str(path)) as media:
        times = media.timeline.times_us[::2].tolist()
        want = list(map(np.asarray, media.pictures(times, 90)))
        read = partial(read_in_parallel, media, reopen, times, 90, 3)
        assert np.array_equal(list(map(np.asarray, read())), want)
        assert (len(opened), want[0].shape) == (2, (90, 160, 3))
        whole = next(media.pictures(times[:1])).resize((160, 90))
        assert np.abs(np.asarray(whole, float) - want[0]).mean() < 3


def test_fast_vectors_are_near_exact_ones_for_clips_and_large_photos(tiny, tmp_path):
    write_clip(tmp_path / "a.mp4")
    probes.picture(0).resize((2000, 1500)).save(tmp_path / "b.jpg")
    exact, fast = (Engine(model=tiny, preset=p).embed(tmp_path).vectors for p in ("exact", "fast"))
    assert (exact * fast).sum(axis=1).min() > 0.99
    with open_media(str(tmp_path / "b.jpg")) as media:
        assert next(media.pictures([0], 224)).size == (1000, 750)


def test_exact_vectors_serve_a_fast_run_and_never_the_other_way(tiny, videos, tmp_path):
    def index(path, preset=None):
        with Engine(tmp_path / "store", model=tiny, preset=preset) as engine:
            report = engine.index(path)
        with snapshot(tmp_path / "store") as reader:
            return report.added, report.frames_encoded, reader.info()["preset"]

    assert index(videos / "a.mp4") == (1, 16, "exact")
    assert index(videos / "b.mp4", "fast") == (1, 4, "fast")
    assert index(videos) == (1, 4, "fast")
    (videos / "a.mp4").rename(videos / "moved.mp4")
    assert index(videos) == (1, 0, "fast")
    want = Engine(model=tiny).embed(videos).vectors
    got = Engine(tmp_path / "store", preset="exact").embed(videos).vectors
    assert np.allclose(got, want, atol=1e-3)
    assert index(videos, "exact") == (2, 32, "exact")


def test_merging_and_importing_keep_the_preset(tiny, videos, tmp_path):
    Engine(tmp_path / "a", model=tiny, preset="fast").index(videos)
    maintenance.merge(tmp_path / "b", [tmp_path / "a"])
    maintenance.export_vectors(tmp_path / "a", tmp_path / "a.parquet")
    maintenance.import_vectors(tmp_path / "b", tmp_path / "a.parquet")
    assert Engine(tmp_path / "b").index(videos).frames_encoded == 0


def test_a_wrong_preset_is_refused():
    with pytest.raises(InputError, match="choose from exact, fast"):
        Engine(preset="quick")
    with pytest.raises(InputError, match="needs the decoder pyav"):
        Engine(preset="fast", decoder="dali")


def test_a_dim_figure_in_a_dark_scene_is_kept(tiny, tmp_path):
    night, figure = (Image.new("RGB", (320, 180), (4, 4, 4)) for _ in range(2))
    ImageDraw.Draw(figure).rectangle((100, 30, 170, 160), (12, 12, 12))
    write_video(tmp_path / "night.mp4", [night] * 150 + [figure] * 15 + [night] * 135, 5)
    engine = Engine(tmp_path / "store", model=tiny, preset="fast")
    assert engine.index(tmp_path / "night.mp4").frames_encoded == 3


def test_an_open_engine_follows_its_stores_preset(tiny, videos, tmp_path):
    Engine(tmp_path / "store", model=tiny, preset="fast").index(videos / "a.mp4")
    with Engine(tmp_path / "store") as engine:
        assert engine.index(videos / "b.mp4").frames_encoded == 4
        Engine(tmp_path / "store", preset="exact").index(videos / "a.mp4")
        assert engine.index(videos / "c.mp4").frames_encoded == 16
    with snapshot(tmp_path / "store") as reader:
        assert (reader.info()["preset"], reader.info()["fast_files"]) == ("exact", 1)


def test_a_merge_keeps_exact_vectors_and_an_import_keeps_fast_ones_fast(tiny, videos, tmp_path):
    for preset in ("exact", "fast"):
        Engine(tmp_path / preset, model=tiny, preset=preset).index(videos)
    assert maintenance.merge(tmp_path / "exact", [tmp_path / "fast"]).unchanged == 3
    for preset, count in (("exact", 0), ("fast", 3)):
        maintenance.export_vectors(tmp_path / preset, file := tmp_path / f"{preset}.parquet")
        maintenance.import_vectors(tmp_path / f"new-{preset}", file)
        with snapshot(tmp_path / f"new-{preset}") as reader:
            assert reader.info()["fast_files"] == count
