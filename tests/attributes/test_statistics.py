"""The intervals that the attribute scores take from `reelvec.evals.statistics`."""

import numpy as np
import pytest

from reelvec.evals.statistics import clustered_shares, share_interval

Z = 1.959964


def test_the_ends_solve_wilsons_equation_on_a_size_that_is_not_rounded():
    """3 of 4, 1 of 4 and 4 of 4 give the share 2/3 the variance 7/144: that of 32/7 trials."""
    hits = [True, True, True, False, True, False, False, False, True, True, True, True]
    for end in share_interval(hits, list("aaaabbbbcccc")):
        assert (end - 2 / 3) ** 2 == pytest.approx(Z**2 * end * (1 - end) / (32 / 7))


def test_a_group_with_no_trials_could_have_any_share():
    shares = clustered_shares(np.array([1, 0]), np.array([2, 0]), np.array([0, 1]), 2)
    assert shares.share.tolist() == [0.5, 0]
    assert shares.low[1] == 0
    assert shares.high[1] == 1
