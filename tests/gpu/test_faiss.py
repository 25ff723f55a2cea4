"""Exact search through a copy of the FAISS index on a GPU. The stand-in's copy is on the CPU."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from reelvec.runtimes import Backend
from reelvec.runtimes.trials import try_backend
from reelvec_kernels import top_k, unit_length
from support.stand_in import STAND_IN

VECTORS = unit_length(np.random.default_rng(0).normal(size=(3000, 24)))


@pytest.fixture
def index(gpu, need, monkeypatch):
    """An empty index that goes to the GPU from 1,000 rows on."""
    need("faiss")
    import faiss

    from reelvec.search import exact

    def copy_on_the_cpu(resources, gpu_index, original):
        return faiss.clone_index(original)

    if gpu is STAND_IN:
        resources = SimpleNamespace(setTempMemory=lambda size: None)
        monkeypatch.setattr("reelvec.runtimes.gpus.free_bytes", lambda index: 1 << 40)
        monkeypatch.setattr(faiss, "StandardGpuResources", lambda: resources, raising=False)
        monkeypatch.setattr(faiss, "index_cpu_to_gpu", copy_on_the_cpu, raising=False)
    monkeypatch.setattr(exact, "GPU_ROWS", 1000)
    return exact.FaissIndex(24, lambda: gpu.index)


def search_and_check(index, rows=3000, count=5):
    """Search an index of the first `rows` vectors for its last one, and compare with NumPy."""
    query = VECTORS[rows - 1]
    [want], _ = top_k(query[None], VECTORS[:rows], count)
    got = VECTORS[index.nearest(query, count)] @ query
    assert np.allclose(got, want, atol=1e-6)


def test_the_copy_comes_with_the_second_large_search_and_follows_additions(index, monkeypatch):
    index.add(VECTORS[:500])
    search_and_check(index, rows=500)
    search_and_check(index, rows=500)

    index.add(VECTORS[500:2500])
    search_and_check(index, rows=2500)
    assert index._copy is None
    search_and_check(index, rows=2500)
    assert index._copy is not None

    index.add(VECTORS[2500:])
    monkeypatch.setattr(index, "_index", SimpleNamespace(ntotal=3000))  # only the copy can search
    search_and_check(index, count=2048)


def test_the_cpu_answers_past_the_limit_on_k_and_when_the_gpu_is_full(index, monkeypatch):
    index.add(VECTORS)
    search_and_check(index)
    search_and_check(index)
    full = Mock(side_effect=RuntimeError("cudaMalloc error out of memory"))
    monkeypatch.setattr(index._copy, "nearest", full)

    search_and_check(index, count=2049)
    assert index._copy is not None
    search_and_check(index)
    assert index._copy is None


def test_faiss_is_not_started_on_a_gpu_where_it_would_abort(index, monkeypatch):
    monkeypatch.setattr("reelvec.runtimes.gpus.free_bytes", lambda index: 100 << 20)
    monkeypatch.setattr("faiss.StandardGpuResources", lambda: pytest.fail("it was started"))
    index.add(VECTORS)
    search_and_check(index)
    search_and_check(index)
    assert index._copy is None


def test_its_trial_passes(index, gpu, model):
    verdict = try_backend("faiss", Backend("torch", gpu=gpu), model)
    assert verdict.passed, verdict.detail
