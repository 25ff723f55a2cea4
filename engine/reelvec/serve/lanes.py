"""Bounded queues, each with threads that take whatever is waiting as one batch.

Nothing waits for a batch to fill: a lone request starts at once, and those that come meanwhile
make the next batch.
"""

import asyncio
import heapq
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from reelvec.serve.errors import too_busy
from reelvec.system import lower_priority

T = TypeVar("T")
R = TypeVar("R")
_URGENT, _PLAIN = 0, 1
_ITEMS_A_TURN = 32


@dataclass(eq=False)
class _Request:
    results: list[Any]
    left: int
    done: asyncio.Future[list[Any]]


@dataclass(order=True)
class _Waiting:
    rank: tuple[int, int, int]  # urgency, turn, arrival
    item: Any = field(compare=False)
    request: _Request = field(compare=False)
    place: int = field(compare=False)
    weight: int = field(compare=False)


class Lane(Generic[T, R]):
    """`work` gives a result for each item; one that is an exception fails that item's request.

    Urgent items have a queue's worth of room of their own, and go first. A `background` lane runs
    at a low priority, as do the threads and processes that it starts.
    """

    def __init__(
        self,
        name: str,
        work: Callable[[list[T]], Sequence[R | Exception]],
        capacity: int,
        batch_size: int = 1,
        threads: int = 1,
        background: bool = False,
        on_batch: Callable[[str, int], None] = lambda *_: None,
    ) -> None:
        self.name, self._work, self._on_batch = name, work, on_batch
        self._capacity, self._batch_size = capacity, batch_size
        self._queue: list[_Waiting] = []
        self._counts = [0, 0]  # by urgency
        self._turn, self._seconds_each = 0, 0.0
        self._changed, self._closed = threading.Condition(), False
        self._order = itertools.count()
        self._threads = [
            threading.Thread(target=self._serve, args=(background,), daemon=True)
            for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def __len__(self) -> int:
        return len(self._queue)

    def check_room(self, urgent: bool = False) -> None:
        """A request is taken whole while there is any room."""
        if self._counts[_URGENT if urgent else _PLAIN] >= self._capacity:
            raise too_busy(self.name, len(self) * self._seconds_each / len(self._threads))

    async def run(self, items: Sequence[T], urgent: bool = False) -> list[R]:
        if not items:
            return []
        request = _Request(
            [None] * len(items), len(items), asyncio.get_running_loop().create_future()
        )
        urgency = _URGENT if urgent else _PLAIN
        with self._changed:
            self.check_room(urgent)
            # A large request takes turns with others, and counts for half of the room at most.
            for place, item in enumerate(items):
                rank = urgency, self._turn + 1 + place // _ITEMS_A_TURN, next(self._order)
                weight = int(len(items) - place <= max(1, self._capacity // 2))
                heapq.heappush(self._queue, _Waiting(rank, item, request, place, weight))
                self._counts[urgency] += weight
            self._changed.notify(len(items))
        try:
            return await request.done
        except asyncio.CancelledError:
            with self._changed:
                self._counts[urgency] -= sum(w.weight for w in self._queue if w.request is request)
                self._queue = sorted(w for w in self._queue if w.request is not request)
            raise

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _serve(self, background: bool) -> None:
        if background:
            lower_priority()
        while batch := self._take():
            self._on_batch(self.name, len(batch))
            start = time.perf_counter()
            try:
                results = self._work([waiting.item for waiting in batch])
            except Exception as error:  # noqa: BLE001 (each request raises it)
                results = [error] * len(batch)
            each = (time.perf_counter() - start) / len(batch)
            self._seconds_each = 0.8 * (self._seconds_each or each) + 0.2 * each
            if not self._closed:
                batch[0].request.done.get_loop().call_soon_threadsafe(_deliver, batch, results)

    def _take(self) -> list[_Waiting]:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            batch: list[_Waiting] = []
            # Urgent items do not share a batch with others, which would make it longer.
            while self._queue and len(batch) < self._batch_size and not self._closed:
                if batch and self._queue[0].rank[0] != batch[0].rank[0]:
                    break
                batch.append(heapq.heappop(self._queue))
                self._counts[batch[-1].rank[0]] -= batch[-1].weight
                self._turn = max(self._turn, batch[-1].rank[1])
            return batch


def _deliver(batch: list[_Waiting], results: Sequence[object]) -> None:
    for waiting, result in zip(batch, results, strict=True):
        request = waiting.request
        request.results[waiting.place], request.left = result, request.left - 1
        if not request.left and not request.done.done():  # not sooner: its files are still in use
            errors = (own for own in request.results if isinstance(own, Exception))
            if error := next(errors, None):
                request.done.set_exception(error)
            else:
                request.done.set_result(request.results)
