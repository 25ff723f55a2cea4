"""`reelvec bench serve`: the server against the bare encoder, overloaded, and as its store changes.

The server runs in a process of its own. Its clients run here, on one event loop.
"""

import asyncio
import base64
import json
import math
import statistics
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

import numpy as np
import psutil
from numpy.typing import NDArray

from reelvec import maintenance
from reelvec.models.model import EmbeddingModel
from reelvec.progress import Progress
from reelvec.runtimes.encoder import Encoder
from reelvec.runtimes.selection import Request
from reelvec_bench.benchmarks.search import write_parquet
from reelvec_bench.benchmarks.serve_uploads import measure_uploads
from reelvec_bench.fixtures.footage import short_clips, write_clips
from reelvec_bench.fixtures.models import TINY_WIDTH, quieten_transformers, save_tiny_clip
from reelvec_bench.fixtures.servers import ServerProcess, served
from reelvec_bench.harness import (
    Harness,
    new_folder,
    percentiles_ms,
    reelvec_command,
    run_command,
    time_call,
)
from reelvec_bench.report import Figures, ReportTable, shown_name

_CLIENTS = 32
_REPEATS = 3
_BARE_BATCH_SIZES = (8, 32)
_LATENCY_TEXTS = 100
_OVERLOAD_FACTOR = 3
_MEMORY_SAMPLES = 50
_RIGHT_COSINE = 0.99999
_CHANGE_ROUNDS = 6
_CLIPS_PER_ROUND = 10


class _HttpReply(NamedTuple):
    """The server's reply, with its headers' names in lower case and its JSON body parsed."""

    status: int
    headers: dict[str, str]
    body: Any

    @property
    def vector(self) -> NDArray[np.float32]:
        """The first embedding, in a reply to `_BareClient.embed`."""
        return np.frombuffer(base64.b64decode(self.body["data"][0]["embedding"]), "<f4")


class _BareClient:
    """One HTTP connection. A full client would take a tenth of a small machine from the server."""

    def __init__(self, url: str) -> None:
        self._address = urlsplit(url)

    async def __aenter__(self) -> Self:
        address = self._address
        self._reader, self._writer = await asyncio.open_connection(address.hostname, address.port)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._writer.close()

    async def embed(self, text: str) -> _HttpReply:
        return await self.post("/v1/embeddings", {"input": text, "encoding_format": "base64"})

    async def post(self, path: str, fields: object) -> _HttpReply:
        body = json.dumps(fields)
        request = (
            f"POST {path} HTTP/1.1\r\n"
            f"host: {self._address.netloc}\r\n"
            f"content-length: {len(body)}\r\n"
            f"content-type: application/json\r\n\r\n{body}"
        )
        self._writer.write(request.encode())
        head = await self._reader.readuntil(b"\r\n\r\n")
        status_line, *header_lines = head.decode().strip().split("\r\n")
        _, status, *_ = status_line.split()
        headers = {}
        for line in header_lines:
            name, _, value = line.partition(": ")
            headers[name.lower()] = value
        data = await self._reader.readexactly(int(headers["content-length"]))
        return _HttpReply(int(status), headers, json.loads(data))


@dataclass(frozen=True)
class _ServeSetup:
    """The scenarios' inputs: the model to serve, the texts to send it, and the runs' sizes."""

    scratch: Path
    model: str
    texts: list[str]
    overload_seconds: float
    store_rows: int
    clip_paths: Sequence[str]
    clip_count: int

    @cached_property
    def encoder(self) -> Encoder:
        """The model on the backend that a server takes."""
        model = EmbeddingModel(self.model, Progress())
        return Encoder(model, Request(texts_apart=True), Progress())

    def bare_encoder(self, texts: Sequence[str]) -> object:
        """Run the tokenizer and the text tower, and nothing else."""
        runtime = self.encoder.runtime(self.encoder.text_backend)
        return runtime.encode_tokens(self.encoder.model.tokenize(texts))


def run_serve(
    model: str,
    names: Sequence[str],
    seconds: float,
    texts: int = 320,
    rows: int = 100_000,
    out: Path | None = None,
    paths: Sequence[str] = (),
    clip_count: int = 24,
) -> Figures:
    """Measure with `texts` texts a repeat, an overload of `seconds` and a store of `rows`.

    The uploads are `clip_count` of the clips in `paths`, or else generated ones.
    """
    quieten_transformers()
    sentences = [f"{number} people walk a dog in the park" for number in range(texts)]
    with Harness(SCENARIOS, names, out) as harness:
        harness.report["model"] = shown_name(model)
        setup = _ServeSetup(harness.scratch, model, sentences, seconds, rows, paths, clip_count)
        return harness.run(setup)


def _throughput(setup: _ServeSetup) -> Figures:
    """Measure the rate of many clients, against the bare encoder at its best batch size."""
    texts = setup.texts

    def encode_all(batch_size: int) -> None:
        for start in range(0, len(texts), batch_size):
            setup.bare_encoder(texts[start : start + batch_size])

    bare_rates: dict[int, list[float]] = {size: [] for size in _BARE_BATCH_SIZES}
    server_rates = []
    latencies = []
    with served("--model", setup.model) as server:
        setup.bare_encoder(texts[: max(_BARE_BATCH_SIZES)])  # to warm up
        for _ in range(_REPEATS):
            for size in _BARE_BATCH_SIZES:
                bare_rates[size].append(len(texts) / time_call(encode_all, size))
            start = time.perf_counter()
            latencies += _embed_by_clients(server.url, texts, _CLIENTS)
            server_rates.append(len(texts) / (time.perf_counter() - start))
    best_bare_rate = max(statistics.median(rates) for rates in bare_rates.values())
    rates = {f"bare {size}": bare_rates[size] for size in bare_rates} | {"server": server_rates}
    return {
        "texts_per_second": {name: np.round(runs, 1).tolist() for name, runs in rates.items()},
        "share": round(statistics.median(server_rates) / best_bare_rate, 3),
        "latency_ms": percentiles_ms(latencies),
    }


def _latency(setup: _ServeSetup) -> Figures:
    """Measure one client's wait for one text, against the bare encoder's."""
    texts = setup.texts[:_LATENCY_TEXTS]
    bare_seconds = []
    server_seconds = []
    with served("--model", setup.model) as server:
        setup.bare_encoder(texts[:1])  # to warm up
        for _ in range(_REPEATS):
            bare_seconds += [time_call(setup.bare_encoder, [text]) for text in texts]
            server_seconds += _embed_by_clients(server.url, texts, clients=1)
    return {"bare_ms": percentiles_ms(bare_seconds), "server_ms": percentiles_ms(server_seconds)}


def _embed_by_clients(url: str, texts: Sequence[str], clients: int) -> list[float]:
    """Embed the texts, and return the latencies. Each client has one request open at a time."""
    unsent = iter(texts)
    latencies = []

    async def run_client() -> None:
        async with _BareClient(url) as client:
            for text in unsent:
                start = time.perf_counter()
                reply = await client.embed(text)
                assert reply.status == 200, reply
                latencies.append(time.perf_counter() - start)

    async def run_all() -> None:
        await asyncio.gather(*(run_client() for _ in range(clients)))

    asyncio.run(run_all())
    return latencies


def _overload(setup: _ServeSetup) -> Figures:
    """Send three times what the server can take. Each reply should be right, or a refusal."""
    expected = setup.encoder.embed_texts(setup.texts)
    with served("--model", setup.model) as server:
        seconds = time_call(_embed_by_clients, server.url, setup.texts, _CLIENTS)
        rate = _OVERLOAD_FACTOR * len(setup.texts) / seconds
        figures = asyncio.run(_flood(server, setup, expected, rate))
    return {"offered_per_second": round(rate, 1), "seconds": setup.overload_seconds, **figures}


async def _flood(
    server: ServerProcess, setup: _ServeSetup, expected: NDArray[np.float32], rate: float
) -> Figures:
    """Send `rate` requests a second by the clock, whatever becomes of the earlier ones."""
    outcomes = Counter(right=0, refused=0, other=0)
    latencies = []

    async def send(text_number: int) -> None:
        start = time.perf_counter()
        try:
            async with _BareClient(server.url) as client:
                reply = await client.embed(setup.texts[text_number])
        except (OSError, EOFError):
            outcomes["other"] += 1
            return
        if reply.status == 200 and reply.vector @ expected[text_number] > _RIGHT_COSINE:
            outcomes["right"] += 1
            latencies.append(time.perf_counter() - start)
        elif reply.status == 429 and "retry-after" in reply.headers:
            outcomes["refused"] += 1
        else:
            outcomes["other"] += 1

    requests = math.ceil(rate * setup.overload_seconds)
    process = psutil.Process(server.process.pid)
    megabytes: list[float] = []
    start = time.perf_counter()
    async with asyncio.TaskGroup() as tasks:
        for sent in range(requests):
            await asyncio.sleep(start + sent / rate - time.perf_counter())
            tasks.create_task(send(sent % len(setup.texts)))
            if sent >= len(megabytes) * requests / _MEMORY_SAMPLES:
                megabytes.append(process.memory_info().rss / 1e6)
    peaks = [round(float(max(fifth)), 1) for fifth in np.array_split(megabytes, 5)]
    return {**outcomes, "latency_ms": percentiles_ms(latencies), "memory_mb_by_fifth": peaks}


def _changes(setup: _ServeSetup) -> Figures:
    """Run `search_during_changes` on a large store, with a tiny model."""
    model = save_tiny_clip(setup.scratch / "tiny")
    store = setup.scratch / "store"
    shape = setup.store_rows, TINY_WIDTH
    blocks = iter([np.random.default_rng(0).standard_normal(shape, np.float32)])
    maintenance.import_vectors(store, write_parquet(setup.scratch / "v.parquet", blocks), model)
    return {"rows": setup.store_rows} | search_during_changes(setup.scratch, store, _CHANGE_ROUNDS)


class _ChangingLibrary:
    """A folder of clips that gains and loses files, with a store that other processes update.

    `present` holds the files that a search must find, and `deleted` those that it must not: a
    file counts as deleted once `index` has seen it go. Both sets are replaced and never changed,
    so that another thread can hold on to them.
    """

    def __init__(self, folder: Path, store: Path, rounds: int) -> None:
        self.folder = folder.resolve() / "library"
        self.folder.mkdir()
        self.present: frozenset[str] = frozenset()
        self.deleted: frozenset[str] = frozenset()
        self.is_finished = threading.Event()
        self._store = store
        clips = write_clips(folder / "stock", _CLIPS_PER_ROUND * rounds)
        self._arrivals = [clips[number::rounds] for number in range(rounds)]

    def change(self) -> None:
        """In each round, delete half of the files, add new ones, index, and compact."""
        try:
            for arriving in self._arrivals:
                leaving = set(sorted(self.present)[::2])
                self.present -= leaving
                for path in leaving:
                    Path(path).unlink()
                added = {str(clip.rename(self.folder / clip.name)) for clip in arriving}
                run_command(reelvec_command("index", self.folder, "--store", self._store))
                self.deleted |= leaving
                self.present |= added
                run_command(reelvec_command("store", "compact", "--store", self._store))
        finally:
            self.is_finished.set()


def search_during_changes(folder: Path, store: Path, rounds: int) -> Figures:
    """Search a served store while other processes add, delete and compact, and count mistakes."""
    library = _ChangingLibrary(folder, store, rounds)
    counts = Counter(searches=0, failed=0, deleted_files_returned=0, files_missed=0)

    async def keep_searching(url: str, prefix: str | None) -> None:
        async with _BareClient(url) as client:
            while not library.is_finished.is_set():
                deleted_before = library.deleted
                present_before = library.present
                reply = await client.post("/search", {"q": "a", "k": 200, "prefix": prefix})
                counts["searches"] += 1
                if reply.status == 200:
                    paths = {hit["path"] for hit in reply.body}
                else:
                    paths = set()
                    counts["failed"] += 1
                counts["deleted_files_returned"] += len(paths & deleted_before)
                if prefix:  # without one, the store's other rows may crowd the files out
                    counts["files_missed"] += len((present_before & library.present) - paths)
                await asyncio.sleep(0.02)

    async def search_both_ways(url: str) -> None:
        await asyncio.gather(keep_searching(url, None), keep_searching(url, str(library.folder)))

    with served("--store", store) as server, ThreadPoolExecutor(1) as pool:
        changes = pool.submit(library.change)
        asyncio.run(search_both_ways(server.url))
        changes.result()
    return {"rounds": rounds, "deleted": len(library.deleted), **counts}


def _uploads(setup: _ServeSetup) -> Figures:
    """Run `measure_uploads`, with one more clip to warm up on."""
    warm_up, *clips = short_clips(setup.clip_paths, setup.clip_count + 1, new_folder(setup.scratch))
    return measure_uploads(setup.model, clips, warm_up, setup.scratch)


SCENARIOS = {
    "throughput": _throughput,
    "latency": _latency,
    "overload": _overload,
    "changes": _changes,
    "uploads": _uploads,
}


def tables(report: Figures) -> Iterator[ReportTable]:
    if throughput := report.get("throughput"):
        note = f"{throughput['share']:.1%} of the bare encoder's rate"
        yield _latency_table(f"{_CLIENTS} clients", {"server": throughput["latency_ms"]}, [note])
    if latency := report.get("latency"):
        latencies = {"server": latency["server_ms"], "bare call": latency["bare_ms"]}
        yield _latency_table("One client", latencies)
    if overload := report.get("overload"):
        figures = {
            "right": overload["right"],
            "refused": overload["refused"],
            "other": overload["other"],
            "MB in each fifth of the run": ", ".join(map(str, overload["memory_mb_by_fifth"])),
        }
        yield ReportTable.of_figures("At three times its capacity", figures)
    if changes := report.get("changes"):
        figures = {
            "searches": changes["searches"],
            "failed": changes["failed"],
            "deleted files returned": changes["deleted_files_returned"],
            "files missed": changes["files_missed"],
        }
        yield ReportTable.of_figures("During indexing and compaction", figures)
    if uploads := report.get("uploads"):
        latencies = {"idle": uploads["idle_search_ms"], "during uploads": uploads["busy_search_ms"]}
        notes = [
            f"Uploads reach {uploads['share']:.1%} of the rate of `index`",
            f"During them, a search takes {uploads['p95_ratio']} times as long at p95",
        ]
        yield _latency_table("Searches beside uploads", latencies, notes)


def _latency_table(title: str, latencies: Figures, notes: Sequence[str] = ()) -> ReportTable:
    rows = [
        [name, str(ms["p50"]), str(ms["p95"]), str(ms["p99"])] for name, ms in latencies.items()
    ]
    return ReportTable(title, ["", "p50 ms", "p95 ms", "p99 ms"], rows, notes)
