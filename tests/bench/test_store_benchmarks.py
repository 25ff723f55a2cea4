"""The benchmarks of search and of the server run, at their smallest sizes."""

import numpy as np
import pytest

from reelvec_bench.benchmarks import search, serve
from reelvec_bench.fixtures.footage import write_clips
from reelvec_kernels import unit_length


@pytest.mark.slow
def test_the_serve_benchmark_runs(tiny):
    scenarios = ["throughput", "latency", "overload"]
    report = serve.run_serve(tiny, scenarios, seconds=1, texts=64)
    assert report["overload"]["right"] > 0
    assert report["overload"]["other"] == 0
    assert len(list(serve.tables(report))) == 3


@pytest.mark.slow
def test_the_search_benchmark_runs(tiny, tmp_path):
    write_clips(tmp_path / "clips", 5)
    report = search.run_search(
        tmp_path / "clips", ["a dog", "a cat"], [2000], str(tiny), writes=100
    )
    [store] = report["sizes"]
    assert store["text"]["recall"] == 1
    assert store["filtered_text"]["recall"] == 1
    assert store["narrow_range"]["recall"] == store["broad_range"]["recall"] == 1
    assert store["adding_videos"]["found"]
    assert len(list(search.tables(report))) == 2


def test_a_library_from_few_clips_varies_in_more_dimensions_than_they_do():
    photos = unit_length(np.random.default_rng(0).normal(size=(10, 1, 64)) + 2)
    scenes = np.concatenate(list(search.SceneGenerator(photos, 5000).files(5000, seed=1)))
    assert len(scenes) == 5000
    assert scenes.mean(axis=0) == pytest.approx(photos.mean(axis=(0, 1)), abs=0.02)
    variances = np.linalg.eigvalsh(np.cov(scenes.T))
    assert variances[-9:].sum() < 0.5 * variances.sum()  # the photos have all of theirs in nine
