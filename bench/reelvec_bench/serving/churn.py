"""Search a server while other processes add, delete and compact."""

import asyncio
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from reelvec_bench.footage import write_clips
from reelvec_bench.measure import run_command
from reelvec_bench.serving.client import Connection
from reelvec_bench.serving.process import served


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
