"""Which frames are sampled, exactly and by the preset fast, and which packets they need."""

from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reelvec.media.sampling import (
    EVENT_US,
    MICROSECONDS,
    WINDOW_US,
    Sampling,
    Timeline,
    distinct_times,
    sample_times,
    without_repeats,
)
from reelvec.media.video import plan_runs

FRAME_US = 40_000  # at 25 frames a second


def uneven_timeline(durations_us):
    *times_us, duration_us = accumulate(durations_us, initial=0)
    return Timeline(np.array(times_us), duration_us)


def even_timeline(frames, keyframes=()):
    keyframes_us = np.array(sorted(keyframes), np.int64) * FRAME_US
    return Timeline(np.arange(frames) * FRAME_US, frames * FRAME_US, keyframes_us)


UNEVEN_TIMELINES = st.lists(st.integers(1000, 20_000_000), min_size=1, max_size=40).map(
    uneven_timeline
)


@st.composite
def timelines_with_keyframes(draw):
    frames = draw(st.integers(1, 4000))
    return even_timeline(frames, draw(st.sets(st.integers(0, frames - 1), max_size=60)))


def assert_cover(windows, timeline):
    assert windows[0].start_us == 0
    assert windows[-1].end_us == timeline.duration_us
    for window, following in pairwise(windows):
        assert window.end_us == following.start_us


@given(UNEVEN_TIMELINES, st.integers(1, 40), st.sampled_from([None, WINDOW_US]))
def test_each_sample_is_the_frame_on_screen_at_its_spans_middle(timeline, frames, window_us):
    windows = Sampling(frames, window_us).windows(timeline)
    samples = sample_times(windows)
    leaves_screen = dict(pairwise([*timeline.times_us.tolist(), timeline.duration_us]))
    assert len(samples) == frames * len(windows)
    for span, time_us in enumerate(samples):
        middle_us = Fraction(timeline.duration_us * (2 * span + 1), 2 * len(samples))
        assert time_us - 1 <= middle_us < leaves_screen[time_us]
    assert distinct_times(windows) == sorted(set(samples))


@given(UNEVEN_TIMELINES)
def test_windows_are_equal_and_as_few_as_the_limit_allows(timeline):
    windows = Sampling(2, WINDOW_US).windows(timeline)
    lengths = [window.end_us - window.start_us for window in windows]
    assert_cover(windows, timeline)
    assert max(lengths) - min(lengths) <= 1
    assert max(lengths) <= WINDOW_US
    assert (len(windows) - 1) * WINDOW_US < timeline.duration_us


@given(st.integers(1, 300), st.integers(1, 32), st.sampled_from([30, Fraction(30000, 1001), 24]))
def test_rounding_to_microseconds_never_moves_a_sample(length, frames, rate):
    *times_us, end_us = (round(Fraction(n * MICROSECONDS) / rate) for n in range(length + 1))
    [window] = Sampling(frames).windows(Timeline(np.array(times_us), end_us))
    expected = [length * (2 * span + 1) // (2 * frames) for span in range(frames)]
    assert [times_us.index(time_us) for time_us in window.times_us] == expected


def test_a_still_is_one_window_of_one_frame():
    [window] = Sampling(3, WINDOW_US).windows(Timeline(np.array([0]), 0))
    assert window.times_us == (0, 0, 0)


@given(timelines_with_keyframes(), st.integers(11, 16))
def test_fast_samples_stay_in_their_spans_and_leave_no_gap_for_an_event(timeline, frames):
    samples = sample_times(Sampling(frames, WINDOW_US, fast=True).windows(timeline))
    span_us = timeline.duration_us / len(samples)
    for span, time_us in enumerate(samples):
        assert span * span_us - FRAME_US <= time_us < (span + 1) * span_us
    assert max(np.diff([0, *samples, timeline.duration_us])) <= EVENT_US + FRAME_US


@pytest.mark.parametrize(
    ("seconds", "most_frames", "expected"), [(1, 16, 4), (11, 16, 6), (99, 16, 16), (9, 2, 2)]
)
def test_a_short_clip_gets_fewer_fast_samples(seconds, most_frames, expected):
    [window] = Sampling(most_frames, fast=True).windows(even_timeline(25 * seconds))
    assert len(window.times_us) == expected


@pytest.mark.parametrize(
    ("keyframes", "fast", "expected_seconds"),
    [
        ([90], True, [1, 3.6, 5, 7]),
        ([0, 90], True, [0, 3, 5, 7]),  # 3.6 would be too long after 0
        ([90], False, [1, 3, 5, 7]),
    ],
)
def test_a_fast_sample_moves_to_a_keyframe_in_its_span(keyframes, fast, expected_seconds):
    [window] = Sampling(4, fast=fast).windows(even_timeline(200, keyframes))
    assert [time_us / MICROSECONDS for time_us in window.times_us] == expected_seconds


@given(st.integers(60, 4000))
def test_with_a_keyframe_every_two_seconds_fast_decodes_little_else(seconds):
    timeline = even_timeline(25 * seconds, list(range(0, 25 * seconds, 50)))
    samples = sample_times(Sampling(16, WINDOW_US, fast=True).windows(timeline))
    frames_past_keyframes = np.array(samples) % (2 * MICROSECONDS) // FRAME_US
    assert frames_past_keyframes.mean() < 0.5


@given(timelines_with_keyframes(), st.randoms(use_true_random=False))
def test_windows_without_repeats_cover_the_video_and_lose_no_frame(timeline, random):
    windows = Sampling(16, WINDOW_US, fast=True).windows(timeline)
    kept = []
    repeats = {}
    for time_us in distinct_times(windows):
        if kept and random.random() < 0.7:
            repeats[time_us] = kept[-1]
        else:
            kept.append(time_us)
    replaced = without_repeats(windows, repeats)
    assert distinct_times(replaced) == kept
    assert_cover(replaced, timeline)


@given(st.integers(1, 20), st.sets(st.integers(0, 99), min_size=1))
def test_plans_decode_exactly_the_needed_start_of_each_gop(gop, wanted):
    needed = set()
    for packet in wanted:
        keyframe = packet - packet % gop
        needed.update(range(keyframe, packet + 1))
    runs = plan_runs(np.arange(100), np.arange(0, 100, gop), sorted(wanted))
    decoded = [number for run in runs for number in range(run.first, run.last + 1)]
    assert decoded == sorted(needed)
    assert [number for run in runs for number in run.wanted] == sorted(wanted)


@pytest.mark.parametrize(("wanted", "first"), [(3, 0), (5, 2)])
def test_only_a_frame_shown_before_its_keyframe_starts_from_the_gop_before(wanted, first):
    stamps = np.array([0, 1, 4, 2, 3, 5])
    [run] = plan_runs(stamps, keyframes=np.array([0, 2]), wanted=[wanted])
    assert run.first == first
    assert run.last == wanted
