"""Exact search through a copy of the vectors on a GPU, against NumPy."""

from unittest.mock import Mock

import numpy as np
import pytest

from reelvec import Engine
from reelvec.runtimes import Backend, _gpu_search
from reelvec.runtimes._gpu_search import GpuIndexCopy
from reelvec.runtimes.trials import try_backend
from reelvec.search import exact
from reelvec_kernels import top_k, unit_length

VECTORS = unit_length(np.random.default_rng(0).normal(size=(3000, 24)))
OUT_OF_MEMORY = RuntimeError("CUDA out of memory")


@pytest.fixture(params=["numpy", "faiss"])
def matrix(request, gpu, need, monkeypatch):
    """An empty matrix that goes to the GPU from 1,000 rows on."""
    if request.param == "faiss":
        need("faiss")
    monkeypatch.setattr(exact, "GPU_ROWS", 1000)
    return exact.MirroredMatrix(request.param, 24, lambda: gpu)


def search_and_check(matrix, rows=3000, count=5):
    """Search a matrix of the first `rows` vectors for its last one, and compare with NumPy."""
    query = VECTORS[rows - 1]
    [want], _ = top_k(query[None], VECTORS[:rows], count)
    got = VECTORS[matrix.nearest(query, count)] @ query
    assert np.allclose(got, want, atol=1e-6)


@pytest.mark.parametrize("count", [1, 19, 989, 3000])
def test_rows_are_the_references_with_ties_and_nan_in_any_block(gpu, count, monkeypatch):
    monkeypatch.setattr(_gpu_search, "_SMALL_BLOCK_ROWS", 500)
    # Small whole numbers tie often, and their sums are exact in any order.
    vectors = np.random.default_rng(1).integers(-2, 3, (3000, 24)).astype(np.float32)
    vectors[[3, 2000]] = np.nan
    first, *later = np.split(vectors, [111, 1200, 1201, 1900])
    copy = GpuIndexCopy(first, gpu)
    for block in later:
        copy.add(block)
    assert [len(block) for block in copy._blocks] == [1200, 700, 1100]
    _, [want] = top_k(vectors[:1], vectors, count)
    assert np.array_equal(copy.nearest(vectors[0], count), want)


def test_the_copy_comes_with_the_second_large_search_and_follows_additions(matrix, monkeypatch):
    matrix.add(VECTORS[:500])
    search_and_check(matrix, rows=500)
    search_and_check(matrix, rows=500)

    matrix.add(VECTORS[500:2500])
    search_and_check(matrix, rows=2500)
    assert matrix._copy is None
    search_and_check(matrix, rows=2500)
    assert matrix._copy is not None

    matrix.add(VECTORS[2500:])
    monkeypatch.setattr(matrix, "_on_host", None)  # only the copy can search
    search_and_check(matrix, count=3000)


@pytest.mark.parametrize("method", ["add", "nearest"])
def test_the_cpu_answers_once_the_gpu_is_full(matrix, method, monkeypatch):
    matrix.add(VECTORS[:2500])
    search_and_check(matrix, rows=2500)
    search_and_check(matrix, rows=2500)
    monkeypatch.setattr(matrix._copy, method, Mock(side_effect=OUT_OF_MEMORY))
    matrix.add(VECTORS[2500:])
    search_and_check(matrix)
    assert matrix._copy is None


def test_no_copy_takes_a_gpus_last_memory(matrix, monkeypatch):
    monkeypatch.setattr(_gpu_search, "free_bytes", lambda index: 100 << 20)
    matrix.add(VECTORS)
    search_and_check(matrix)
    search_and_check(matrix)
    assert matrix._copy is None


def test_its_trial_passes(gpu, model):
    verdict = try_backend("search", Backend("torch", gpu=gpu), model)
    assert verdict.passed, verdict.detail


def test_an_engine_finds_the_same_hits_on_the_gpu(gpu, tiny, videos, tmp_path, monkeypatch):
    monkeypatch.setattr(exact, "GPU_ROWS", 1)
    with Engine(tmp_path / "store", model=tiny, frames=4, runtime="torch") as engine:
        engine.index(videos)
        assert engine.plan.search.name == "torch"
        nearest = Mock(wraps=GpuIndexCopy.nearest)
        monkeypatch.setattr(GpuIndexCopy, "nearest", lambda *arguments: nearest(*arguments))
        on_cpu = engine.search("a dog", exact=True)
        assert not nearest.called
        assert engine.search("a dog", exact=True) == on_cpu
        assert nearest.called
