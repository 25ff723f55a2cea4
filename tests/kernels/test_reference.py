"""The NumPy reference of pooling and ranking, against float64 and a full sort."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from reelvec_kernels import pool, top_k


def matrices(width, elements):
    return arrays(np.float32, st.tuples(st.integers(1, 20), st.just(width)), elements=elements)


@given(matrices(7, st.integers(-60_000, 60_000)))
def test_pooling_is_the_mean_of_raw_vectors_at_unit_length(frames):
    halves = frames.astype(np.float16)
    mean = halves.astype(np.float64).mean(axis=0)
    expected = mean / np.linalg.norm(mean) if mean.any() else mean
    assert pool(halves).dtype == np.float32
    assert np.allclose(pool(halves), expected, atol=1e-6)


@given(matrices(3, st.integers(-2, 2)), matrices(3, st.integers(-2, 2)), st.integers(1, 25))
def test_top_k_equals_a_stable_sort_with_many_ties(queries, candidates, k):
    products = queries @ candidates.T
    expected = np.argsort(-products, axis=1, kind="stable")[:, :k]
    scores, rows = top_k(queries, candidates, k)
    assert np.array_equal(rows, expected)
    assert np.array_equal(scores, np.take_along_axis(products, expected, axis=1))
