"""A bounded queue whose threads take whatever is waiting as one batch.

Nothing waits for a batch to fill. A lone request starts at once, and those that arrive meanwhile
make the next batch.

Two rules keep a large request from starving the others. Its items are spread over turns of 32, and
a later request joins the next turn. And however large it is, it counts for at most half of the
queue's capacity.
"""

import asyncio
import heapq
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from reelvec.system import lower_priority

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")
_URGENT = 0  # the lower priority number goes first
_NORMAL = 1
_ITEMS_PER_TURN = 32


class QueueFull(Exception):
    """A queue has no room. `wait_seconds` estimates how long its waiting items will take."""

    def __init__(self, queue_name: str, wait_seconds: float) -> None:
        super().__init__(f"too many {queue_name} are waiting")
        self.queue_name = queue_name
        self.wait_seconds = wait_seconds


@dataclass(eq=False)
class _Submission:
    """One call of `BatchingQueue.run`, whose results may come from several batches."""

    results: list[Any]
    unfinished: int
    future: asyncio.Future[list[Any]]

    def set_result(self, position: int, result: object) -> None:
        """Record one item's result. After the last one, wake the caller."""
        self.results[position] = result
        self.unfinished -= 1
        # Even an error waits for the other items, since the caller then deletes their files.
        if self.unfinished or self.future.done():
            return
        error = next((result for result in self.results if isinstance(result, Exception)), None)
        if error:
            self.future.set_exception(error)
        else:
            self.future.set_result(self.results)


@dataclass(order=True)
class _QueuedItem:
    """An item in the queue. Items leave in the order of the first three fields."""

    priority: int
    turn: int
    arrival: int
    item: Any = field(compare=False)
    submission: _Submission = field(compare=False)
    position: int = field(compare=False)  # among the submission's items
    takes_room: bool = field(compare=False)


class BatchingQueue(Generic[ItemT, ResultT]):
    """A queue through which coroutines hand items to worker threads, and await the results.

    Args:
        name: What errors and metrics call the items, such as "texts".
        process_batch: Returns a result for each item of a batch. A result that is an exception
            fails only that item's request.
        capacity: How many items may wait. Urgent items have as much room again.
        batch_size: The most items in one batch.
        threads: How many batches may run at once.
        background: Whether the threads run at a low priority. So do any threads and processes that
            they start.
        on_batch: Is told the queue's name and the size of each batch.
    """

    def __init__(
        self,
        name: str,
        process_batch: Callable[[list[ItemT]], Sequence[ResultT | Exception]],
        capacity: int,
        *,
        batch_size: int = 1,
        threads: int = 1,
        background: bool = False,
        on_batch: Callable[[str, int], None] = lambda name, size: None,
    ) -> None:
        self.name = name
        self._process_batch = process_batch
        self._capacity = capacity
        self._batch_size = batch_size
        self._thread_count = threads
        self._is_background = background
        self._on_batch = on_batch
        self._seconds_per_item = 0.0  # a moving average

        self._changed = threading.Condition()  # guards the fields below
        self._heap: list[_QueuedItem] = []
        self._room_taken = {_URGENT: 0, _NORMAL: 0}
        self._current_turn = {_URGENT: 0, _NORMAL: 0}
        self._arrivals = itertools.count()
        self._is_closed = False
        for _ in range(threads):
            threading.Thread(target=self._work, daemon=True).start()

    def __len__(self) -> int:
        """Return how many items are waiting."""
        return len(self._heap)

    def check_room(self, urgent: bool = False) -> None:
        """Raise `QueueFull` if there is no room. While there is any, a request is taken whole."""
        if self._room_taken[_URGENT if urgent else _NORMAL] >= self._capacity:
            raise QueueFull(self.name, len(self) * self._seconds_per_item / self._thread_count)

    async def run(self, items: Sequence[ItemT], urgent: bool = False) -> list[ResultT]:
        """Return the items' results in order, or raise the first item's error.

        Urgent items go before all others. If the caller is cancelled, its waiting items are
        dropped.
        """
        if not items:
            return []
        future = asyncio.get_running_loop().create_future()
        submission = _Submission([None] * len(items), len(items), future)
        with self._changed:
            self.check_room(urgent)
            self._add(items, submission, _URGENT if urgent else _NORMAL)
            self._changed.notify(len(items))
        try:
            return await submission.future
        except asyncio.CancelledError:
            with self._changed:
                self._drop(submission)
            raise

    def close(self) -> None:
        """Let the threads end once their current batches are done."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _add(self, items: Sequence[ItemT], submission: _Submission, priority: int) -> None:
        # It is the last items that take room, so that the room is held until the request's end.
        first_to_take_room = len(items) - max(1, self._capacity // 2)
        for position, item in enumerate(items):
            turn = self._current_turn[priority] + 1 + position // _ITEMS_PER_TURN
            takes_room = position >= first_to_take_room
            arrival = next(self._arrivals)
            queued = _QueuedItem(priority, turn, arrival, item, submission, position, takes_room)
            heapq.heappush(self._heap, queued)
            if takes_room:
                self._room_taken[priority] += 1

    def _drop(self, submission: _Submission) -> None:
        kept = []
        for queued in self._heap:
            if queued.submission is submission:
                self._free_room(queued)
            else:
                kept.append(queued)
        heapq.heapify(kept)
        self._heap = kept

    def _free_room(self, queued: _QueuedItem) -> None:
        if queued.takes_room:
            self._room_taken[queued.priority] -= 1

    def _work(self) -> None:
        """Process batches until the queue is closed. Each worker thread runs this."""
        if self._is_background:
            lower_priority()
        while batch := self._take_batch():
            self._on_batch(self.name, len(batch))
            start = time.perf_counter()
            try:
                results = self._process_batch([queued.item for queued in batch])
            except Exception as error:  # noqa: BLE001 (each request raises it)
                results = [error] * len(batch)
            seconds = (time.perf_counter() - start) / len(batch)
            self._seconds_per_item = 0.8 * (self._seconds_per_item or seconds) + 0.2 * seconds
            if not self._is_closed:
                event_loop = batch[0].submission.future.get_loop()
                event_loop.call_soon_threadsafe(_deliver, batch, results)

    def _take_batch(self) -> list[_QueuedItem]:
        """Wait for items and return the next batch, or nothing if the queue is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._heap or self._is_closed)
            if self._is_closed:
                return []
            # Urgent items share no batch with others, which would make it take longer.
            priority = self._heap[0].priority
            batch: list[_QueuedItem] = []
            while (
                self._heap and self._heap[0].priority == priority and len(batch) < self._batch_size
            ):
                queued = heapq.heappop(self._heap)
                self._free_room(queued)
                self._current_turn[priority] = max(self._current_turn[priority], queued.turn)
                batch.append(queued)
            return batch


def _deliver(batch: list[_QueuedItem], results: Sequence[object]) -> None:
    """Hand a batch's results to their callers. This runs on the event loop."""
    for queued, result in zip(batch, results, strict=True):
        queued.submission.set_result(queued.position, result)
