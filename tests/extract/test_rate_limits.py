"""A server's rate limit is waited out, unless waiting cannot help."""

import threading
import time

import pytest

from reelvec.extract.chat import throttle
from reelvec_bench.fixtures.servers import MockResponse
from support.products import RETRY_AT_ONCE, gives_its_number, run, write_products


class TokenBucket:
    """A server's answers, of which there are `per_second`. Its 429 names no pause."""

    def __init__(self, per_second):
        self._per_second = per_second
        self._tokens = 0
        self._last_time = time.monotonic()
        self._lock = threading.Lock()

    def __call__(self, request):
        with self._lock:
            now = time.monotonic()
            self._tokens = min(4, self._tokens + (now - self._last_time) * self._per_second)
            self._last_time = now
            if self._tokens < 1:
                return MockResponse("slow down", 429)
            self._tokens -= 1
        return gives_its_number(request)


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_a_low_limit_costs_no_product_and_few_requests(tmp_path, server, monkeypatch, api):
    monkeypatch.setattr(throttle, "_FIRST_PAUSE_SECONDS", 0.05)
    server.answer = TokenBucket(per_second=40)
    folder = write_products(tmp_path / "products", 40, images=1)
    report = run(folder, server, reader=api, retries=0).report
    assert report.outcomes["done"] == 40
    assert report.usage.requests == 40
    assert len(server.requests) < 5 * 40


def test_a_limit_that_never_lifts_stops_the_run_and_is_not_cached(products, server):
    server.answer = lambda _: MockResponse("slow down", 429, headers=RETRY_AT_ONCE)
    assert "still so after 12 pauses" in run(products, server).report.stopped
    server.answer = gives_its_number
    assert run(products, server).report.outcomes["done"] == 3


def test_a_limit_for_the_day_stops_the_run_at_once(products, server):
    server.answer = lambda _: MockResponse("slow down", 429, headers={"retry-after": "7200"})
    assert "a pause of 120 minutes" in run(products, server, concurrency=1).report.stopped
    assert len(server.requests) == 1
