"""The benchmarks of search and of the server run, at their smallest sizes."""

import pytest

from reelvec_bench.benchmarks import search, serve


@pytest.mark.slow
def test_the_serve_benchmark_runs(tiny):
    scenarios = ["throughput", "latency", "overload"]
    report = serve.run_serve(tiny, scenarios, seconds=1, texts=64)
    assert report["overload"]["right"] > 0
    assert report["overload"]["other"] == 0
    assert len(list(serve.tables(report))) == 3


@pytest.mark.slow
def test_the_search_benchmark_runs():
    report = search.run_search([2000], width=16, queries=10, writes=100)
    assert report["sizes"][0]["recall"] == 1
    assert len(list(search.tables(report))) == 2
