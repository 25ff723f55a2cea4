"""The batching queue: its order, its room, and callers that leave."""

import asyncio
import threading
from contextlib import closing

import pytest

from reelvec.serve.batching import BatchingQueue, QueueFull


class HeldWorker:
    """Processes batches of texts into capitals, but holds each until `release` is set."""

    def __init__(self):
        self.batches = []
        self.started = threading.Event()
        self.release = threading.Event()

    def __call__(self, items):
        self.batches.append(items)
        self.started.set()
        self.release.wait(30)
        return [ValueError(item) if item == "bad" else item.upper() for item in items]

    def items(self):
        return [item for batch in self.batches for item in batch]


def run_behind_a_busy_worker(requests, *, urgent=(), cancelled=(), **queue_options):
    """Queue named requests while the worker is busy, and then let it go on.

    Return the worker, and each request's results or error by its name.
    """
    worker = HeldWorker()

    async def submit_all(queue):
        first = asyncio.create_task(queue.run(["first"]))
        await asyncio.to_thread(worker.started.wait, 30)
        tasks = {
            name: asyncio.create_task(queue.run(items, urgent=name in urgent))
            for name, items in requests.items()
        }
        await asyncio.sleep(0)  # each task queues its items
        for name in cancelled:
            tasks[name].cancel()
        await asyncio.sleep(0)
        worker.release.set()
        await first
        outcomes = await asyncio.gather(*tasks.values(), return_exceptions=True)
        return dict(zip(tasks, outcomes, strict=True))

    with closing(BatchingQueue("texts", worker, **queue_options)) as queue:
        return worker, asyncio.run(submit_all(queue))


@pytest.fixture(scope="module")
def crowded():
    requests = {
        "pair": ["a", "b"],
        "bad": ["bad"],
        "split": ["c", "d"],
        "late": ["e"],
        "query": ["query"],
    }
    return run_behind_a_busy_worker(requests, urgent=["query"], capacity=4, batch_size=4)


def test_waiting_items_are_batched_and_urgent_ones_go_first_and_alone(crowded):
    worker, _ = crowded
    assert worker.batches == [["first"], ["query"], ["a", "b", "bad", "c"], ["d"]]


def test_each_request_gets_its_own_results_even_from_two_batches(crowded):
    _, outcomes = crowded
    assert outcomes["pair"] == ["A", "B"]
    assert outcomes["split"] == ["C", "D"]


def test_an_items_error_fails_its_request(crowded):
    _, outcomes = crowded
    assert isinstance(outcomes["bad"], ValueError)


def test_a_full_queue_refuses_all_but_urgent_items(crowded):
    _, outcomes = crowded
    assert isinstance(outcomes["late"], QueueFull)
    assert outcomes["query"] == ["QUERY"]


def test_a_large_request_leaves_room_and_takes_turns():
    requests = {"large": ["large"] * 100, "small": ["small"]}
    worker, outcomes = run_behind_a_busy_worker(requests, capacity=20)
    assert outcomes["large"] == ["LARGE"] * 100
    assert worker.items().index("small") < 70


def test_the_items_of_a_cancelled_request_are_dropped():
    requests = {"gone": ["gone"] * 5, "kept": ["kept"]}
    worker, _ = run_behind_a_busy_worker(requests, cancelled=["gone"], capacity=20)
    assert worker.items() == ["first", "kept"]


def test_urgent_items_do_not_use_up_a_later_requests_turn():
    may_go_on = threading.Semaphore(0)
    order = []

    def process(items):
        may_go_on.acquire(timeout=30)
        order.extend(items)
        return items

    async def submit_all(queue):
        large = asyncio.create_task(queue.run(["large"] * 320))
        for _ in range(10):
            urgent = asyncio.create_task(queue.run(["urgent"], urgent=True))
            while not urgent.done():
                may_go_on.release()
                await asyncio.wait([urgent], timeout=0.02)
        small = asyncio.create_task(queue.run(["small"]))
        await asyncio.sleep(0)
        may_go_on.release(400)
        await asyncio.gather(large, small)

    with closing(BatchingQueue("texts", process, capacity=1000, batch_size=1)) as queue:
        asyncio.run(submit_all(queue))
    assert order.index("small") < 160
