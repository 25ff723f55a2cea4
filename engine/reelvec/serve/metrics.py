"""Prometheus metrics. A route is named by its pattern, so that no client can add labels."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("reelvec_requests", "Requests", ["route", "status"], registry=own)
        self.seconds = Histogram(
            "reelvec_request_seconds",
            "Time to the last byte",
            ["route"],
            buckets=_SECONDS,
            registry=own,
        )
        self.waiting = Gauge("reelvec_queue_depth", "Items that wait", ["lane"], registry=own)
        self.batches = Histogram(
            "reelvec_batch_size",
            "Items in a batch",
            ["lane"],
            buckets=(1, 2, 4, 8, 16, 64, 256),
            registry=own,
        )

    def count_batch(self, lane: str, size: int) -> None:
        self.batches.labels(lane).observe(size)


class Measured:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.perf_counter(), 500

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, watch)
        finally:
            if scope["type"] == "http":
                route = getattr(scope.get("route"), "path", "other")
                self._metrics.requests.labels(route, status).inc()
                self._metrics.seconds.labels(route).observe(time.perf_counter() - start)
