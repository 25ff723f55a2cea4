"""The intervals and the paired test, against exact results and by their coverage."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

from reelvec.evals import statistics
from reelvec.evals.statistics import AdditiveMetric, holm, paired_test, share_interval


def distinct_videos(count):
    return [str(number) for number in range(count)]


def compare_hits(ours, theirs, videos=None):
    """Return the difference, its interval and the p-value. By default each item is a video."""
    videos = distinct_videos(len(ours)) if videos is None else list(map(str, videos))
    return paired_test(AdditiveMetric.of_hits(ours, videos), AdditiveMetric.of_hits(theirs, videos))


def test_the_interval_is_wilsons_for_independent_items():
    hits = [True] * 74 + [False] * 29
    assert share_interval(hits, distinct_videos(103)) == pytest.approx((0.625, 0.796), abs=1e-3)


def test_the_items_of_one_video_count_as_one():
    low, _ = share_interval([True] * 50, ["one video"] * 50)
    assert low < 0.25


def test_the_interval_covers_the_truth_when_a_videos_items_go_together():
    generator = np.random.default_rng(0)
    videos = np.repeat(np.arange(40), 25)
    covered = []
    for _ in range(400):
        hit_rates = generator.beta(0.6, 1.4, 40)  # of each video, with a mean of 0.3
        hits = generator.random(1000) < hit_rates[videos]
        low, high = share_interval(hits, videos)
        covered.append(low <= 0.3 <= high)
    assert 0.92 <= np.mean(covered) <= 0.98


@pytest.mark.parametrize(("won", "lost"), [(0, 0), (3, 0), (9, 2), (20, 35)])
def test_with_one_item_a_video_the_test_is_mcnemars(won, lost):
    agreed = [0, 1] * 20
    ours = [1] * won + [0] * lost + agreed
    theirs = [0] * won + [1] * lost + agreed
    difference, (low, high), p_value = compare_hits(ours, theirs)

    tail = sum(math.comb(won + lost, n) for n in range(min(won, lost) + 1)) / 2 ** (won + lost)
    assert p_value == pytest.approx(min(2 * tail, 1), rel=0.1)
    assert difference == pytest.approx((won - lost) / len(ours))
    assert low < difference < high


def test_with_several_items_a_video_it_is_the_exact_permutation_test():
    generator = np.random.default_rng(1)
    videos = np.repeat(np.arange(12), generator.integers(1, 20, 12))
    ours = generator.random(len(videos)) < 0.6
    theirs = generator.random(len(videos)) < 0.45
    _, _, p_value = compare_hits(ours, theirs, videos)

    leads = np.bincount(videos, ours.astype(float) - theirs)
    every_swap = np.array(list(itertools.product([1, -1], repeat=12)))
    exact = np.mean(abs(every_swap @ leads) >= abs(leads.sum()))
    assert p_value == pytest.approx(exact, rel=0.1)


@pytest.mark.parametrize("lead", [0.012, 0.025, 0.06, 0.97])
def test_the_interval_covers_a_lead_that_few_videos_show(lead):
    coverage = 0
    for won in range(81):
        probability = math.comb(80, won) * lead**won * (1 - lead) ** (80 - won)
        if probability > 1e-3:
            _, (low, high), _ = compare_hits(np.arange(80) < won, [0] * 80)
            if low <= lead <= high:
                coverage += probability
    assert coverage >= 0.95


def test_a_small_task_leaves_the_mean_of_the_tasks_unsure():
    counts = np.vstack([np.ones((5, 2)) / 5, np.ones((500, 2)) / 500])
    mean_of_tasks = replace(AdditiveMetric.of_hits([], distinct_videos(505)), counts=counts)
    _, (_, high), _ = paired_test(mean_of_tasks, mean_of_tasks)
    assert high > 0.1  # one video of the five is that much of the mean


def test_many_items_prove_a_difference_only_if_they_are_of_many_videos():
    ours = [1] * 300
    theirs = [0] * 300
    _, _, p_value = compare_hits(ours, theirs)
    assert p_value < 0.001

    _, interval, p_value = compare_hits(ours, theirs, videos=np.arange(300) % 3)
    assert interval == (-1, 1)
    assert p_value == pytest.approx(0.25, rel=0.1)


def test_equal_models_are_told_apart_one_time_in_twenty(monkeypatch):
    monkeypatch.setattr(statistics, "_HALVES", 500)
    generator = np.random.default_rng(0)
    videos = np.repeat(np.arange(30), 10)

    def random_hits():
        return generator.random(300) < generator.beta(1, 1, 30)[videos]

    told_apart = []
    covers_zero = []
    for _ in range(400):
        _, (low, high), p_value = compare_hits(random_hits(), random_hits(), videos)
        told_apart.append(p_value < 0.05)
        covers_zero.append(low <= 0 <= high)
    assert 0.02 <= np.mean(told_apart) <= 0.07
    assert np.mean(covers_zero) >= 0.95


def test_holms_adjustment():
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])
