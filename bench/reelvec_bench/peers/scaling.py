"""Whether indexing and searching grow no faster than their work. The encoder is tiny."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from reelvec.engine import Engine
from reelvec.errors import ReelvecError
from reelvec_bench.fixtures import footage
from reelvec_bench.fixtures.models import save_tiny_clip
from reelvec_bench.measure import race

FEW_FILES, _FACTOR, _KINDS, _QUERIES = 1000, 10, 50, 100


def growth(repeats: int, scratch: Path) -> dict[str, Any]:
    model, counts = save_tiny_clip(scratch / "tiny"), (FEW_FILES, _FACTOR * FEW_FILES)
    clips = footage.write_clips(scratch / "kinds", min(_KINDS, FEW_FILES))
    for count in counts:
        (scratch / str(count)).mkdir()
        for clip in clips:
            footage.distinct_copies(clip, count // len(clips), scratch / str(count) / clip.stem)
    engines: dict[int, Engine] = {}

    def index(count: int) -> None:
        engines[count] = Engine(mkdtemp(dir=scratch), model=model, frames=4, device="cpu")
        with engines[count] as engine:
            if engine.index(scratch / str(count)).added != count:
                raise ReelvecError("some generated clips were not indexed")

    def again(count: int) -> None:
        if engines[count].index(scratch / str(count)).unchanged != count:
            raise ReelvecError("some generated clips were indexed twice")

    def search(count: int) -> None:
        for number in range(_QUERIES):
            engines[count].search(f"query {number}")

    Engine(model=model, device="cpu").embed(clips[0])  # exports
    results: dict[str, Any] = {}
    steps: dict[str, Callable[[int], None]] = {"index": index, "re-index": again, "search": search}
    for name, step in steps.items():
        rivals = {str(count): partial(step, count) for count in counts}
        few, many = race(rivals, repeats, warm_up=step is not index).values()
        seconds = {str(count): t.to_json() for count, t in zip(counts, (few, many), strict=True)}
        results[name] = {"seconds": seconds, "growth": round(many.median / few.median, 2)}
    return results
