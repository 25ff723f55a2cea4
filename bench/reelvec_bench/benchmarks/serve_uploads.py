"""The `uploads` scenario of `reelvec bench serve`: PUT against `index`, and searches beside it.

The clips are added three times, each time to a new store and after one clip to warm up: by `index`,
over HTTP, and over HTTP while a client searches. So the two rates are taken with no other work.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import quote, urlsplit

from reelvec import Engine
from reelvec.errors import ReelvecError
from reelvec_bench.fixtures.servers import served
from reelvec_bench.harness import new_folder, percentiles_ms, time_call
from reelvec_bench.report import Figures

_UPLOADERS = 16
_IDLE_SEARCHES = 40  # before the uploads, and as many after them
_SEARCH_PAUSE_SECONDS = 0.1


def measure_uploads(model: str, clips: Sequence[str], warm_up: str, scratch: Path) -> Figures:
    """Return both rates, and a search's latency on an idle server and during uploads."""
    with Engine(new_folder(scratch), model=model) as engine:
        engine.index(warm_up)
        start = time.perf_counter()
        report = engine.index(clips)
        index_seconds = time.perf_counter() - start
    if report.failed:
        raise ReelvecError(f"{report.failed[0].path}: {report.failed[0].reason}")

    with _warm_server(model, warm_up, scratch) as url:
        upload_seconds = time_call(_upload_all, url, clips)

    with _warm_server(model, warm_up, scratch) as url, ThreadPoolExecutor(1) as pool:
        idle = _time_searches(url, lambda count: count >= _IDLE_SEARCHES)
        uploading = pool.submit(time_call, _upload_all, url, clips)
        busy = _time_searches(url, lambda count: count > 0 and uploading.done())
        searched_upload_seconds = uploading.result()
        idle += _time_searches(url, lambda count: count >= _IDLE_SEARCHES)

    idle_ms, busy_ms = percentiles_ms(idle), percentiles_ms(busy)
    return {
        "clips": len(clips),
        "uploaders": _UPLOADERS,
        "clips_per_second": {
            "index": round(len(clips) / index_seconds, 3),
            "uploads": round(len(clips) / upload_seconds, 3),
            "uploads beside searches": round(len(clips) / searched_upload_seconds, 3),
        },
        "share": round(index_seconds / upload_seconds, 3),
        "busy_searches": len(busy),
        "idle_search_ms": idle_ms,
        "busy_search_ms": busy_ms,
        "p95_ratio": round(busy_ms["p95"] / idle_ms["p95"], 2),
    }


@contextmanager
def _warm_server(model: str, warm_up: str, scratch: Path) -> Iterator[str]:
    with served("--writable", "--store", new_folder(scratch), "--model", model) as server:
        _upload(server.url, warm_up)
        yield server.url


def _upload_all(url: str, clips: Sequence[str]) -> None:
    with ThreadPoolExecutor(_UPLOADERS) as pool:
        list(pool.map(partial(_upload, url), clips))


def _upload(url: str, clip: str) -> None:
    path = f"/items/{quote(clip, safe='')}"
    _call(url, "PUT", path, HTTPStatus.CREATED, Path(clip).read_bytes())


def _time_searches(url: str, is_enough: Callable[[int], bool]) -> list[float]:
    """Search by ever new texts, with a pause after each, and return the latencies."""
    latencies: list[float] = []
    while not is_enough(len(latencies)):
        path = "/search?q=" + quote(f"{len(latencies)} people walk a dog in the park")
        latencies.append(time_call(_call, url, "GET", path, HTTPStatus.OK))
        time.sleep(_SEARCH_PAUSE_SECONDS)
    return latencies


def _call(url: str, method: str, path: str, status: int, body: bytes | None = None) -> None:
    with closing(HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request(method, path, body)
        reply = connection.getresponse()
        text = reply.read().decode()
    if reply.status != status:
        raise ReelvecError(f"{method} {path} gave {reply.status}: {text[:200]}")
