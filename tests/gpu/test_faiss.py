from types import SimpleNamespace

import numpy as np
import pytest

from reelvec.runtimes import verdicts
from reelvec.runtimes.base import Backend
from reelvec_kernels import top_k, unit_length

VECTORS = unit_length(np.random.default_rng(0).normal(size=(3000, 24)))


@pytest.fixture
def index(gpu, need, monkeypatch):
    need("faiss")
    import faiss

    from reelvec.search import exact as _faiss

    if gpu.index is None:
        monkeypatch.setattr("reelvec.runtimes.gpus.free_bytes", lambda index: 1 << 40)
        resources = SimpleNamespace(setTempMemory=lambda size: None)
        monkeypatch.setattr(faiss, "StandardGpuResources", lambda: resources, raising=False)
        monkeypatch.setattr(
            faiss, "index_cpu_to_gpu", lambda _, __, cpu: faiss.clone_index(cpu), raising=False
        )
    monkeypatch.setattr(_faiss, "GPU_ROWS", 1000)
    return _faiss.FaissIndex(24, lambda: gpu.index or 0)


def is_right(index, rows, count):
    query = VECTORS[rows - 1]
    want = top_k(query[None], VECTORS[:rows], count)[0][0]
    return np.allclose(VECTORS[index.nearest(query, count)] @ query, want, atol=1e-6)


def test_the_copy_comes_with_the_second_large_search_and_follows_additions(index, monkeypatch):
    index.add(VECTORS[:500])
    assert is_right(index, 500, 5) and is_right(index, 500, 5)
    index.add(VECTORS[500:2500])
    assert is_right(index, 2500, 5) and index._copy is None
    assert is_right(index, 2500, 5) and index._copy is not None
    index.add(VECTORS[2500:])
    monkeypatch.setattr(index, "_index", SimpleNamespace(ntotal=3000))
    assert is_right(index, 3000, 2048)


def test_the_cpu_answers_past_the_limit_on_k_and_when_the_gpu_is_full(index, monkeypatch):
    def full(*_):
        raise RuntimeError("cudaMalloc error out of memory")

    index.add(VECTORS)
    assert is_right(index, 3000, 5) and is_right(index, 3000, 5)
    monkeypatch.setattr(index._copy, "nearest", full)
    assert is_right(index, 3000, 2049) and index._copy is not None
    assert is_right(index, 3000, 5) and index._copy is None


def test_faiss_is_not_started_on_a_gpu_where_it_would_abort(index, monkeypatch):
    monkeypatch.setattr("reelvec.runtimes.gpus.free_bytes", lambda index: 100 << 20)
    monkeypatch.setattr("faiss.StandardGpuResources", lambda: pytest.fail("it was started"))
    index.add(VECTORS)
    assert is_right(index, 3000, 5) and is_right(index, 3000, 5)


def test_its_trial_passes(index, gpu, tiny):
    verdict = verdicts.run_trial("faiss", Backend("torch", gpu=gpu), tiny)
    assert verdict.passed, verdict.detail
