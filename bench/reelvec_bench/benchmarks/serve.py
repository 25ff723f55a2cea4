"""The server's rate and latency against the bare encoder's, and its conduct past its capacity."""

import asyncio
import itertools
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from reelvec import Engine, maintenance
from reelvec.models.model import Model
from reelvec.progress import Progress
from reelvec.runtimes.encoder import Encoder
from reelvec.runtimes.selection import Request
from reelvec_bench.benchmarks.search import Topics, write_parquet
from reelvec_bench.fixtures.footage import write_clips
from reelvec_bench.fixtures.models import quieten_transformers, save_tiny_clip
from reelvec_bench.fixtures.servers import served
from reelvec_bench.measure import percentiles_ms, run_command
from reelvec_bench.running import run_scenarios
from reelvec_bench.serving.client import Connection

SCENARIOS = ("throughput", "latency", "overload", "changes")
_CLIENTS, _LAPS = 32, 3


@dataclass
class _Bench:
    model: str
    folder: Path
    seconds: float
    count: int  # texts in a lap
    rows: int

    @cached_property
    def texts(self) -> list[str]:
        return [f"{n} people walk a dog in the park" for n in range(self.count)]

    @cached_property
    def bare(self) -> Any:
        """The tokenizer and the tower, and nothing else."""
        model = Model(self.model, Progress())
        encoder = Encoder(model, Request(), Progress())
        runtime = encoder.runtime(encoder.device_plan.backends[0])
        return lambda texts: runtime.encode_tokens(model.tokenize(texts))

    def throughput(self) -> dict[str, Any]:
        """The bare encoder counts at its best batch size."""
        rates: dict[str, list[float]] = {}
        seconds: list[float] = []
        with served("--model", self.model) as server:
            self.bare(self.texts[:32])
            for _ in range(_LAPS):
                for size in (8, 32):
                    start = time.perf_counter()
                    for at in range(0, self.count, size):
                        self.bare(self.texts[at : at + size])
                    rates.setdefault(f"bare {size}", []).append(
                        self.count / (time.perf_counter() - start)
                    )
                start = time.perf_counter()
                seconds += asyncio.run(_closed_loop(server.url, self.texts, _CLIENTS))
                rates.setdefault("server", []).append(self.count / (time.perf_counter() - start))
        medians = {name: statistics.median(own) for name, own in rates.items()}
        share = medians["server"] / max(medians["bare 8"], medians["bare 32"])
        laps = {name: np.round(own, 1).tolist() for name, own in rates.items()}
        return {
            "texts_per_second": laps,
            "share": round(share, 3),
            "latency_ms": percentiles_ms(seconds),
        }

    def latency(self) -> dict[str, Any]:
        bare, ours = list[float](), list[float]()
        with served("--model", self.model) as server:
            self.bare(self.texts[:1])
            for _ in range(_LAPS):
                for text in (texts := self.texts[:100]):
                    start = time.perf_counter()
                    self.bare([text])
                    bare.append(time.perf_counter() - start)
                ours += asyncio.run(_closed_loop(server.url, texts, 1))
        return {"bare_ms": percentiles_ms(bare), "server_ms": percentiles_ms(ours)}

    def overload(self) -> dict[str, Any]:
        """Requests arrive on a clock, whatever becomes of the earlier ones."""
        expected = Engine(model=self.model).embed_texts(self.texts)
        with served("--model", self.model) as server:
            start = time.perf_counter()
            asyncio.run(_closed_loop(server.url, self.texts, _CLIENTS))
            rate = 3 * self.count / (time.perf_counter() - start)
            flood = _flood(server.url, self.texts, expected, rate, self.seconds, server.process.pid)
            return {"offered_per_second": round(rate, 1), "seconds": self.seconds} | asyncio.run(
                flood
            )

    def changes(self) -> dict[str, Any]:
        model, store = save_tiny_clip(self.folder / "tiny"), self.folder / "store"
        blocks = Topics(Engine(model=model).card.dimension).blocks(self.rows)
        maintenance.import_vectors(store, write_parquet(self.folder / "v.parquet", blocks), model)
        return {"rows": self.rows} | search_during_changes(self.folder, store, rounds=6)


async def _closed_loop(url: str, texts: Sequence[str], clients: int) -> list[float]:
    remaining, seconds = iter(texts), []

    async def client() -> None:
        async with Connection(url) as connection:
            for text in remaining:
                start = time.perf_counter()
                answer = await connection.embed(text)
                assert answer.status == 200, answer
                seconds.append(time.perf_counter() - start)

    await asyncio.gather(*(client() for _ in range(clients)))
    return seconds


async def _flood(
    url: str, texts: Sequence[str], expected: Any, rate: float, seconds: float, pid: int
) -> dict[str, Any]:
    counts, memory, waits = Counter(right=0, refused=0, other=0), list[float](), list[float]()

    async def one(number: int) -> None:
        start = time.perf_counter()
        try:
            async with Connection(url) as connection:
                answer = await connection.embed(texts[number])
        except (OSError, EOFError):
            counts["other"] += 1
            return
        is_right = answer.status == 200 and answer.vector @ expected[number] > 0.99999
        is_refused = answer.status == 429 and "retry-after" in answer.headers
        counts["right" if is_right else "refused" if is_refused else "other"] += 1
        waits.extend([time.perf_counter() - start] if is_right else [])

    start, server = time.perf_counter(), psutil.Process(pid)
    async with asyncio.TaskGroup() as group:
        for sent in itertools.takewhile(lambda n: n < rate * seconds, itertools.count()):
            await asyncio.sleep(start + sent / rate - time.perf_counter())
            group.create_task(one(sent % len(texts)))
            if sent >= len(memory) * rate * seconds / 50:
                memory.append(server.memory_info().rss / 1e6)
    fifths = [round(float(max(own)), 1) for own in np.array_split(memory, 5)]
    return {**counts, "latency_ms": percentiles_ms(waits), "memory_mb_by_fifth": fifths}


def run_serve(
    model: str, names: Sequence[str], seconds: float, texts: int = 320, rows: int = 100_000
) -> dict[str, Any]:
    """With no `names`, run every scenario. `seconds` is how long the overload lasts."""
    quieten_transformers()
    report = run_scenarios(SCENARIOS, names, lambda at: _Bench(model, at, seconds, texts, rows))
    return report | {"model": Path(model).name if Path(model).is_dir() else model}


def tables(report: dict[str, Any]) -> Iterator[str]:
    def spread(ms: dict[str, float]) -> str:
        return "p50 {p50}, p95 {p95}, p99 {p99} ms".format(**ms)

    if own := report.get("throughput"):
        yield f"32 clients: {own['share']:.1%} of the bare encoder; {spread(own['latency_ms'])}"
    if own := report.get("latency"):
        yield f"one client: {spread(own['server_ms'])}; the bare call: {spread(own['bare_ms'])}"
    if own := report.get("overload"):
        yield (
            "at three times its capacity: {right} right, {refused} refused, {other} other; "
            "memory {memory_mb_by_fifth} MB"
        ).format(**own)
    if own := report.get("changes"):
        yield (
            "during indexing and compaction: {searches} searches, {failed} failed, "
            "{deleted_files_returned} deleted files, {files_missed} missed"
        ).format(**own)


# MERGED: Search a server while other processes add, delete and compact.


def search_during_changes(folder: Path, store: Path, rounds: int) -> dict[str, Any]:
    """`store` may be large. A file counts as deleted once `index` has seen it go."""
    clips = [str(Path(clip).resolve()) for clip in write_clips(folder / "stock", 10 * rounds)]
    (library := folder.resolve() / "library").mkdir()
    gone: set[str] = set()
    present: set[str] = set()
    counts, done = Counter[str](), threading.Event()

    def reelvec(*words: object) -> None:
        run_command(
            [sys.executable, "-P", "-m", "reelvec", *map(str, words), "--store", str(store)]
        )

    def change() -> None:
        nonlocal gone, present
        try:
            for number in range(rounds):
                leaving = set(sorted(present)[::2])
                present = present - leaving
                for path in leaving:
                    Path(path).unlink()
                new = {str(Path(c).rename(library / Path(c).name)) for c in clips[number::rounds]}
                reelvec("index", library)
                gone, present = gone | leaving, present | new
                reelvec("store", "compact")
        finally:
            done.set()

    async def search(url: str, prefix: str | None) -> None:
        async with Connection(url) as connection:
            while not done.is_set():
                was_gone, was_present = gone, present
                answer = await connection.post("/search", {"q": "a", "k": 200, "prefix": prefix})
                paths = {hit["path"] for hit in answer.body} if answer.status == 200 else set()
                counts["searches"] += 1
                counts["failed"] += answer.status != 200
                counts["deleted_files_returned"] += len(paths & was_gone)
                counts["files_missed"] += len(was_present & present - paths) if prefix else 0
                await asyncio.sleep(0.02)

    async def both(url: str) -> None:
        await asyncio.gather(search(url, None), search(url, str(library)))

    with served("--store", store) as server, ThreadPoolExecutor(1) as pool:
        changes = pool.submit(change)
        asyncio.run(both(server.url))
        changes.result()
    return {"rounds": rounds, "deleted": len(gone), **counts}
