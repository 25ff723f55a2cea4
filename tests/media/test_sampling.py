from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from reelvec.media.decode_plan import plan_runs
from reelvec.media.sampling import WINDOW_US, Sampling, Timeline, distinct_times


def timeline(holds_us):
    *times, duration = accumulate(holds_us, initial=0)
    return Timeline(np.array(times), duration)


timelines = st.lists(st.integers(1000, 20_000_000), min_size=1, max_size=40).map(timeline)


@given(timelines, st.integers(1, 40), st.sampled_from([None, WINDOW_US]))
def test_each_sample_is_the_frame_on_screen_at_its_spans_middle(line, frames, window_us):
    windows = Sampling(frames, window_us).windows(line)
    picked = [time for window in windows for time in window.times_us]
    ends = dict(pairwise([*line.times_us.tolist(), line.duration_us]))
    assert len(picked) == frames * len(windows)
    for span, time in enumerate(picked):
        middle = Fraction(line.duration_us * (2 * span + 1), 2 * len(picked))
        assert time - 1 <= middle < ends[time]
    assert distinct_times(windows) == sorted(set(picked))


@given(timelines)
def test_windows_are_equal_and_as_few_as_the_limit_allows(line):
    windows = Sampling(2, WINDOW_US).windows(line)
    lengths = [window.end_us - window.start_us for window in windows]
    assert (windows[0].start_us, windows[-1].end_us) == (0, line.duration_us)
    assert all(one.end_us == other.start_us for one, other in pairwise(windows))
    assert max(lengths) - min(lengths) <= 1
    assert max(lengths) <= WINDOW_US
    assert (len(windows) - 1) * WINDOW_US < line.duration_us


@given(st.integers(1, 300), st.integers(1, 32), st.sampled_from([30, Fraction(30000, 1001), 24]))
def test_rounding_to_microseconds_never_moves_a_sample(length, frames, rate):
    times = [round(Fraction(n * 1_000_000) / rate) for n in range(length + 1)]
    [window] = Sampling(frames).windows(Timeline(np.array(times[:-1]), times[-1]))
    expected = [length * (2 * span + 1) // (2 * frames) for span in range(frames)]
    assert [times.index(time) for time in window.times_us] == expected


def test_a_still_is_one_window_of_one_frame():
    [window] = Sampling(3, WINDOW_US).windows(Timeline(np.array([0]), 0))
    assert window.times_us == (0, 0, 0)


@given(st.integers(1, 20), st.sets(st.integers(0, 99), min_size=1))
def test_plans_decode_exactly_the_needed_gop_prefixes(gop, wanted):
    runs = plan_runs(np.arange(100), np.arange(0, 100, gop), sorted(wanted))
    decoded = [number for run in runs for number in range(run.first, run.last + 1)]
    assert decoded == sorted({n for last in wanted for n in range(last - last % gop, last + 1)})
    assert [number for run in runs for number in run.wanted] == sorted(wanted)


def test_a_frame_shown_before_its_keyframe_starts_from_the_gop_before():
    stamps, keyframes = np.array([0, 1, 4, 2, 3, 5]), np.array([0, 2])
    assert [(run.first, run.last) for run in plan_runs(stamps, keyframes, [3])] == [(0, 3)]
    assert [(run.first, run.last) for run in plan_runs(stamps, keyframes, [5])] == [(2, 5)]
